"""A layer in a few words, such as `Conv2d 3→64 k7 s2`."""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn

_modules: Any = nn.modules


def _sides(value: Any) -> str:
    sides = list(value) if isinstance(value, (tuple, list)) else [value]
    return str(sides[0]) if len(set(sides)) == 1 else "×".join(map(str, sides))


def _unless_one(letter: str, value: Any) -> str:
    return "" if value is None or _sides(value) == "1" else f" {letter}{_sides(value)}"


def _convolution(m: Any) -> str:
    rest = _unless_one("s", m.stride) + _unless_one("d", m.dilation) + _unless_one("g", m.groups)
    return f"{m.in_channels}→{m.out_channels} k{_sides(m.kernel_size)}{rest}"


def _recurrent(m: Any) -> str:
    return f"{m.input_size}→{m.hidden_size}{_unless_one('×', m.num_layers)}{' bi' * m.bidirectional}"


_DETAILS: list[tuple[Any, Callable[[Any], str]]] = [
    (nn.Linear, lambda m: f"{m.in_features}→{m.out_features}"),
    (nn.Bilinear, lambda m: f"{m.in1_features},{m.in2_features}→{m.out_features}"),
    (_modules.conv._ConvNd, _convolution),
    ((nn.Embedding, nn.EmbeddingBag), lambda m: f"{m.num_embeddings}×{m.embedding_dim}"),
    (_modules.batchnorm._NormBase, lambda m: str(m.num_features)),
    ((nn.LayerNorm, nn.RMSNorm), lambda m: "×".join(map(str, m.normalized_shape))),
    (nn.GroupNorm, lambda m: f"{m.num_channels} g{m.num_groups}"),
    (nn.MultiheadAttention, lambda m: f"{m.embed_dim} h{m.num_heads}"),
    (nn.RNNBase, _recurrent),
    (nn.RNNCellBase, lambda m: f"{m.input_size}→{m.hidden_size}"),
    (
        (_modules.pooling._MaxPoolNd, _modules.pooling._AvgPoolNd),
        lambda m: f"k{_sides(m.kernel_size)}{_unless_one('s', m.stride)}",
    ),
    (
        (_modules.pooling._AdaptiveAvgPoolNd, _modules.pooling._AdaptiveMaxPoolNd),
        lambda m: f"→{_sides(m.output_size)}",
    ),
    (nn.Upsample, lambda m: f"×{_sides(m.scale_factor)}" if m.scale_factor else f"→{_sides(m.size)}"),
    (_modules.dropout._DropoutNd, lambda m: f"p{m.p:.2g}"),
]


@cache
def _detail(cls: type) -> Callable[[Any], str] | None:
    return next((detail for kinds, detail in _DETAILS if issubclass(cls, kinds)), None)


def type_name(module: nn.Module) -> str:
    scripted = module.__dict__.get("_c") is not None and getattr(module, "original_name", None)
    return str(scripted or type(module).__name__)


def describe(module: nn.Module, name: str) -> str:
    detail = _detail(type(module))  # type: ignore[arg-type]
    try:
        return f"{name} {detail(module)}" if detail else name
    except (AttributeError, TypeError, ValueError):
        return name  # a subclass need not set what its base does
