"""Quantised weights as the parameters that they stand for, and as the bytes that they really take."""

from collections.abc import Iterator
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from floplens.worker.formulas.operands import tensors_in
from floplens.worker.tracing.nesting import tensors_within
from floplens.worker.tracing.simulation import Simulation, current

WEIGHT_NAMES = ("weight", "qweight")
"""Under these names, a buffer of a narrow type is a layer's weight, as in AWQ, GPTQ and gpt-fast."""
_SIDES = (("in_features", "out_features"), ("infeatures", "outfeatures"))


def _contents(state: Any) -> Iterator[Any]:
    for item in state if isinstance(state, (tuple, list)) else ():
        yield from _contents(item) if isinstance(item, (tuple, list)) else (item,)


def _weights_in(packed: Any) -> list[Tensor]:
    parts = list(_contents(packed.__getstate__())) if packed._has_method("__getstate__") else []
    # A recurrent cell holds its biases both by themselves and inside its two packed matrices.
    inner = [weight for part in parts if isinstance(part, torch.ScriptObject) for weight in _weights_in(part)]
    return inner or [
        tensor for tensor in tensors_in(parts) if tensor.is_quantized or tensor.is_floating_point()
    ]


def unpacked(simulation: Simulation, packed: Any) -> list[Tensor]:
    """Tensors without values for the weights and biases that torch.ao hides in an object of C++."""
    if hash(packed) not in simulation.unpacked:
        tensors = [
            simulation.phantom(each.shape, torch.int8 if each.is_quantized else each.dtype)
            for each in _weights_in(packed)
        ]
        for tensor in tensors:
            simulation.storages.of(tensor).weight = True
        simulation.unpacked[hash(packed)] = packed, tensors
    return simulation.unpacked[hash(packed)][1]


def is_narrow(tensor: Tensor) -> bool:
    return not tensor.is_complex() and (tensor.element_size() == 1 or not tensor.is_floating_point())


def elements(module: nn.Module, tensor: Tensor) -> int:
    """How many weights it stands for, if several are packed into each of its elements."""
    if (state := getattr(tensor, "quant_state", None)) is not None and getattr(state, "shape", None):
        return int(prod(state.shape))
    if (
        tensor.dim() > 1
        and is_narrow(tensor)
        and any(getattr(module, n, None) is tensor for n in WEIGHT_NAMES)
    ):
        for names in _SIDES:
            if all(type(vars(module).get(name)) is int for name in names):
                return int(prod(vars(module)[name] for name in names))
    return tensor.numel()


def scales(module: nn.Module, tensor: Tensor) -> list[Tensor]:
    """The tensors that bitsandbytes keeps beside a weight, on it or in its layer's `state`."""
    if type(tensor) is nn.Parameter or hasattr(tensor, "__tensor_flatten__"):
        return []
    beside = tensors_within([vars(tensor), getattr(vars(module).get("state"), "SCB", None)])
    return [each for each in beside if each.untyped_storage()._cdata != tensor.untyped_storage()._cdata]


def _is_building() -> bool:
    return current.simulation is not None and current.simulation.recording is None


def skip_calibration(original: Any, observer: nn.Module, source: Tensor) -> Any:
    return source if _is_building() else original(observer, source)


def unit_scales(original: Any, observer: nn.Module, lowest: Tensor, highest: Tensor) -> Any:
    if not _is_building():
        return original(observer, lowest, highest)
    count = max(lowest.numel(), 1)
    return torch.ones(count), torch.zeros(count, dtype=torch.int64)
