"""Results' shapes that we work out ourselves, because torch's meta kernel is slow or too strict.

A rule gets meta tensors. It returns None to leave the call to the meta kernel, which also words the errors.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from floplens.worker.tracing.private import shapes_from_fake_tensors, suggest_memory_format

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def _int4_product(source: Tensor, packed: Tensor, *rest: Any) -> Tensor:
    return source.new_empty(len(source), len(packed) * (8 if packed.dim() == 4 else 1))


def _grouped_product(
    left: Tensor, right: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    if left.shape[-1] != right.shape[-2] or left.dtype != right.dtype:
        raise RuntimeError(
            f"{list(left.shape)} of {left.dtype} cannot multiply {list(right.shape)} of {right.dtype}"
        )
    groups = {(2, 2): [offs], (3, 3): [left]}.get((left.dim(), right.dim()), [])
    return left.new_empty(*map(len, groups), left.shape[-2], right.shape[-1], dtype=out_dtype)


def _int8_rows(source: Tensor, threshold: float = 0.0) -> Any:
    """Which columns are outliers depends on the data. They are few, and none is taken to be."""
    outliers = source.new_empty(0, dtype=torch.int64) if threshold else None
    scales = source.new_empty(source.numel() // source.shape[-1], dtype=torch.float32)
    return torch.empty_like(source, dtype=torch.int8), scales, outliers


def _int8_mixed_product(source: Tensor, rows: Tensor, weight: Tensor, *rest: Any, **options: Any) -> Any:
    return source.new_empty(*rows.shape[:-1], len(weight)), source.new_empty(0)


def _is_ordinary(source: Any) -> bool:
    return isinstance(source, Tensor) and source.dtype in _FLOATS and source.is_contiguous()


def _in_place(source: Tensor, *others: Any, **options: Any) -> Tensor | None:
    """The other operands are real numbers, or contiguous tensors of its shape and type."""
    for other in others:
        if type(other) not in (int, float):
            if not _is_ordinary(other) or other.shape != source.shape or other.dtype != source.dtype:
                return None
    return source if _is_ordinary(source) and not options else None


def _elementwise(source: Any, *others: Any, **options: Any) -> Tensor | None:
    is_ordinary = _is_ordinary(source) and _in_place(source, *others, **options) is not None
    return source.new_empty(source.shape) if is_ordinary else None


def _batch_norm(source: Tensor, *rest: Any) -> Any:
    vectors = rest[:4]
    if _is_ordinary(source) and source.dim() > 1 and source.numel() > source.shape[1] > 0:
        if all(vector is not None and vector.shape == source.shape[1:2] for vector in vectors):
            statistics = (source.new_empty(source.shape[1], dtype=torch.float32) for _ in range(2))
            return source.new_empty(source.shape), *statistics
    return None


def _any_convolution(source: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    """cuDNN and oneDNN give channels last if either operand has them so. The meta kernel never does."""
    result: Tensor = torch.ops.aten.convolution(source, weight, *rest)
    formats = {suggest_memory_format(source), suggest_memory_format(weight)} - {torch.contiguous_format}
    return torch.empty_like(result, memory_format=formats.pop()) if formats else result


def _convolution(source: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    result = _plain_convolution(source, weight, *rest)
    return _any_convolution(source, weight, *rest) if result is None else result


def _plain_convolution(source: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Tensor | None:
    *windows, transposed, _, groups = rest
    axes = weight.dim() - 2
    if transposed or not _is_ordinary(source) or source.dim() != axes + 2 or not weight.is_contiguous():
        return None
    if source.stride(1) == 1 or (weight.stride(1) == 1 and weight.stride(-1) != 1):
        return None  # with a side of 1, they may be channels last as well
    if any(len(window) != axes for window in windows) or min(*windows[0], *windows[2], groups) < 1:
        return None
    sides = [
        (side + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
        for side, taps, stride, padding, dilation in zip(
            source.shape[2:], weight.shape[2:], *windows, strict=True
        )
    ]
    fits = source.shape[1] == weight.shape[1] * groups and min(*sides, *source.shape, *weight.shape) > 0
    return source.new_empty(source.shape[0], weight.shape[0], *sides) if fits else None


_ELEMENTWISE = """add.Tensor sub.Tensor mul.Tensor div.Tensor relu. gelu. silu. sigmoid. tanh. neg. rsqrt.
    hardswish.""".split()

CORRECTIONS: dict[str, Callable[..., Any]] = {
    "aten::_weight_int4pack_mm.": _int4_product,
    "aten::convolution.": _any_convolution,
    "aten::_grouped_mm.": _grouped_product,
    "bitsandbytes::int8_vectorwise_quant.": _int8_rows,
    "bitsandbytes::int8_mixed_scaled_mm.": _int8_mixed_product,
}
"""Their meta kernels refuse good operands, lay results out otherwise, or need a compiler's symbolic sizes."""

if torch.__version__ < "2.5":
    for _name in """_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention
        _flash_attention_forward _efficient_attention_forward""".split():
        CORRECTIONS[f"aten::{_name}."] = partial(shapes_from_fake_tensors, _name)

RULES: dict[str, Callable[..., Any]] = {
    **CORRECTIONS,
    # These meta kernels take up to a millisecond, and nearly every edit gives them new shapes.
    "aten::convolution.": _convolution,
    "aten::native_batch_norm.": _batch_norm,
    **{f"aten::{name}": _elementwise for name in _ELEMENTWISE},
    **{f"aten::{name.replace('.', '_.')}": _in_place for name in _ELEMENTWISE},
}
"""By `Operator.key`."""
