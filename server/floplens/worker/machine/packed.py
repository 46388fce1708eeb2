"""Linear layers whose weights a checkpoint holds in a few bits, as AWQ, GPTQ and FP8 do.

Their kernels come from packages that need a GPU to install, so a layer of ours stands in, with their tensors.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from floplens.worker.machine.fused import PackedProduct
from floplens.worker.tracing.simulation import current

_LEFT_OUT = ("modules_to_not_convert", "ignore", "ignored_layers", "llm_int8_skip_modules")


class Scheme(NamedTuple):
    bits: int
    rows: int = 1
    columns: int = 0
    """The sides of the block of weights that shares a scale. 0 is all of them."""
    has_zeros: bool = False
    scale_type: torch.dtype = torch.float16


def scheme_of(config: Any) -> Mapping[str, Any]:
    return config if isinstance(config, Mapping) else config.to_dict()


def _read(config: Mapping[str, Any]) -> Scheme:
    method = str(getattr(config.get("quant_method"), "value", config.get("quant_method"))).lower()
    if groups := config.get("config_groups"):
        weights = next(iter(groups.values()))["weights"]
        rows, columns = weights.get("block_structure") or (1, weights.get("group_size") or 0)
        return Scheme(int(weights["num_bits"]), rows, columns, not weights.get("symmetric", True))
    if "fp8" in method:
        rows, columns = config.get("weight_block_size") or (1, 0)
        return Scheme(8, rows, columns, scale_type=torch.float32)
    if method == "mxfp4":
        return Scheme(4, 1, 32, scale_type=torch.uint8)
    if method == "bitsandbytes":
        return Scheme(4, 1, 64, scale_type=torch.float32) if config.get("load_in_4bit") else Scheme(8)
    if bits := config.get("bits", config.get("w_bit")):
        return Scheme(
            int(bits), 1, max(int(config.get("group_size", config.get("q_group_size", 0))), 0), True
        )
    raise NotImplementedError(f"FlopLens does not know the sizes of weights that {method} has quantised")


class PackedLinear(nn.Linear):
    scales: Tensor
    qzeros: Tensor | None

    def __init__(self, layer: nn.Linear, scheme: Scheme) -> None:
        nn.Module.__init__(self)
        inputs, outputs = self.in_features, self.out_features = layer.in_features, layer.out_features
        blocks = -(-outputs // scheme.rows), -(-inputs // (scheme.columns or inputs))
        self.register_buffer("weight", torch.empty(outputs, -(-inputs * scheme.bits // 8), dtype=torch.uint8))
        self.register_buffer("scales", torch.empty(blocks, dtype=scheme.scale_type))
        zeros = torch.empty(-(-blocks[0] * blocks[1] * scheme.bits // 8), dtype=torch.uint8)
        self.register_buffer("qzeros", zeros if scheme.has_zeros else None)
        self.bias = layer.bias

    def forward(self, input: Tensor) -> Tensor:
        product: Tensor = PackedProduct.apply(input, self.weight, self.scales, self.bias)
        return product


def pack(model: nn.Module, config: Mapping[str, Any]) -> None:
    """Replaces the layers that the config's method would."""
    scheme, head = _read(config), getattr(model, "get_output_embeddings", lambda: None)()
    names = [name for key in _LEFT_OUT for name in config.get(key) or ()]
    patterns = [
        name[3:] if name.startswith("re:") else re.escape(name).replace(r"\*", ".*") for name in names
    ]
    unpacked = False
    for path, parent in list(model.named_modules()):
        unpacked |= any(weight.dim() == 3 and "expert" in path for weight in parent.parameters(recurse=False))
        for name, layer in list(parent.named_children()):
            is_left_out = layer is head or any(re.search(each, f"{path}.{name}") for each in patterns)
            if isinstance(layer, nn.Linear) and not is_left_out:
                setattr(parent, name, PackedLinear(layer, scheme))
    if (simulation := current.simulation) is not None:
        simulation.assume(
            f"A quantised layer counts as one product with {scheme.bits}-bit weights, whatever its kernel."
        )
        if unpacked:
            simulation.assume(
                "The experts' weights count at their full size, though the checkpoint has them quantised."
            )
