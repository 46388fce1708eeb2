"""Picks the kernel of `scaled_dot_product_attention` as the user's torch would on the target's GPU.

The conditions are those of ATen/native/transformers/cuda/sdp_utils.cpp. The kernels are torch's own
operators, so their shapes, gradients and sharding rules are too.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from floplens.config.options import Gpu
from floplens.worker.machine.cuda import running
from floplens.worker.tracing import private
from floplens.worker.tracing.operators import ON_THE_CPU
from floplens.worker.tracing.shape_rules import CORRECTIONS

MATH, FLASH, EFFICIENT, CUDNN = range(4)
"""The values of `SDPBackend`."""

_aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_ALIGNMENT = 8
_VERSION = tuple(map(int, torch.__version__.split(".")[:2]))


class Attention(NamedTuple):
    """The fields of torch's `SDPAParams`."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout: float = 0.0
    is_causal: bool = False
    enable_gqa: bool = False

    @property
    def trains(self) -> bool:
        return torch.is_grad_enabled() and any(t.requires_grad for t in (self.query, self.key, self.value))


def _suits_any(call: Attention, groups_heads: bool) -> bool:
    query, key, value = operands = call.query, call.key, call.value
    if any(t.dim() != 4 or t.dtype != query.dtype for t in operands) or query.shape[3] != key.shape[3]:
        return False
    if query.is_nested:
        return query.layout is torch.jagged  # torch checks the rest of those in Python
    if any(t.stride(-1) != 1 or not t.numel() or len(t) != len(query) for t in operands):
        return False
    heads, key_heads = query.shape[1], key.shape[1]
    grouped = heads % key_heads == 0 and (call.enable_gqa or (key_heads == 1 and _VERSION >= (2, 14)))
    return key.shape[1:3] == value.shape[1:3] and (heads == key_heads or (grouped and groups_heads))


def suits_flash(call: Attention, gpu: Gpu) -> bool:
    query, width = call.query, call.query.shape[-1]
    has_little_shared_memory = gpu.capability in ((8, 6), (8, 7), (8, 9)) or gpu.capability[0] == 12
    return (
        gpu.capability >= (8, 0)
        and query.dtype in _HALVES
        and call.attn_mask is None
        and width == call.value.shape[-1] <= 256
        and _suits_any(call, groups_heads=True)
        and not (call.is_causal and not query.is_nested and query.shape[2] != call.key.shape[2])
        and not (
            has_little_shared_memory and call.trains and width > 192 and (width <= 224 or call.dropout > 0)
        )
    )


def suits_efficient(call: Attention, gpu: Gpu) -> bool:
    dtype, from_ampere = call.query.dtype, gpu.capability >= (8, 0)
    alignment = 8 if dtype in _HALVES else 4 if from_ampere else 1
    return (
        (dtype in (torch.float32, torch.float16) or (dtype is torch.bfloat16 and from_ampere))
        and call.query.shape[-1] % alignment == call.value.shape[-1] % alignment == 0
        and _suits_any(call, groups_heads=_VERSION >= (2, 14) and gpu.platform == "cuda")
    )


def suits_cudnn(call: Attention, gpu: Gpu) -> bool:
    return (
        gpu.platform == "cuda"
        and gpu.capability >= (8, 0)
        and call.query.dtype in _HALVES
        and not call.query.is_nested
        and all(t.shape[-1] % _ALIGNMENT == 0 and t.shape[-1] <= 128 for t in (call.query, call.value))
        and (call.attn_mask is None or not call.attn_mask.requires_grad)
        and 16 * call.dropout % 1 == 0
        and _suits_any(call, groups_heads=True)
        and call.key.shape[2] > 1
    )


_SUITS: dict[int, Callable[[Attention, Gpu], bool]] = {
    MATH: lambda call, gpu: True,
    FLASH: suits_flash,
    EFFICIENT: suits_efficient,
    CUDNN: suits_cudnn,
}


def backend(call: Attention, gpu: Gpu) -> int:
    order, cudnn = private.attention_order(), private.cudnn_version()
    has_new_cudnn = _VERSION >= (2, 14) if cudnn is None else cudnn > (9, 15, 0)
    if CUDNN in order and has_new_cudnn and gpu.capability[0] in (9, 10):
        order.insert(0, CUDNN)
    for number in order:
        if _SUITS[number](call, gpu):
            return number
    raise RuntimeError(f"none of the enabled kernels of attention takes these operands on {gpu.name}")


def asked(number: int) -> Callable[..., bool]:
    """For `can_use_flash_attention` and its kin."""

    def can_use(original: Any, params: Any, debug: bool = False) -> bool:
        gpu = running().gpu
        call = Attention._make(getattr(params, name, False) for name in Attention._fields)
        return gpu is not None and number in private.attention_order() and _SUITS[number](call, gpu)

    return can_use


def flash(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, causal: bool, scale: Any = None
) -> Tensor:
    width = query.shape[-1]
    if width % _ALIGNMENT:
        query, key, value = (pad(operand, (0, -width % _ALIGNMENT)) for operand in (query, key, value))
    result: Tensor = _aten._scaled_dot_product_flash_attention(
        query, key, value, dropout, causal, scale=scale
    )[0]
    return result[..., :width] if width % _ALIGNMENT else result


def efficient(call: Attention, scale: Any = None) -> Tensor:
    mask, keys = call.attn_mask, call.key.shape[2]
    if mask is not None:
        if any(step % _ALIGNMENT for step in mask.stride()[:-1]) or mask.stride(-1) != 1:
            mask = pad(mask, (0, _ALIGNMENT - mask.shape[-1] % _ALIGNMENT))[..., : mask.shape[-1]]
        mask = mask.expand(*call.query.shape[:3], keys)
    operands = call.query, call.key, call.value, mask, call.trains, call.dropout, call.is_causal
    result: Tensor = _aten._scaled_dot_product_efficient_attention(*operands, scale=scale)[0]
    return result


def scaled_dot_product(plain: Callable[[], Any], *args: Any, scale: Any = None, **options: Any) -> Any:
    gpu, call = running().gpu, Attention(*args, **options)
    query, key, value, mask, dropout, causal, grouped = call
    if gpu is None or (causal and mask is not None) or query.is_nested:
        return plain()
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, query.new_zeros(()), float("-inf"))
    chosen = backend(call._replace(attn_mask=mask), gpu)
    if chosen == FLASH or (chosen == CUDNN and _VERSION < (2, 5)):  # that one cannot tell its shapes
        return flash(query, key, value, dropout, causal, scale)
    if chosen == EFFICIENT:
        return efficient(call._replace(attn_mask=mask), scale)
    if chosen == CUDNN:
        mask = None if mask is None else mask.expand(*query.shape[:3], key.shape[2])
        operands = query, key, value, mask, call.trains, dropout, causal
        return _aten._scaled_dot_product_cudnn_attention(*operands, scale=scale)[0]
    options = {"enable_gqa": True} if grouped else {}
    return _aten._scaled_dot_product_attention_math(
        query, key, value, mask, dropout, causal, scale=scale, **options
    )[0]


def _on_the_cpu(name: str) -> Callable[..., Any]:
    """Small known operands get their attention computed. The kernel's other results are zeros."""

    def run(*args: Any, **kwargs: Any) -> Any:
        operator = private.aten(name)
        given = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False))
        shapes = CORRECTIONS.get(f"aten::{name}.", operator)
        shaped = shapes(*(arg.to("meta") if isinstance(arg, Tensor) else arg for arg in args), **kwargs)
        results = [
            torch.zeros_like(each, device="cpu") if isinstance(each, Tensor) else each for each in shaped
        ]
        query = given["query"]
        key, value = (
            given[n].repeat_interleave(query.shape[1] // given[n].shape[1], 1) for n in ("key", "value")
        )
        operands = query, key, value, given.get("attn_bias"), 0.0, given.get("is_causal", False)
        results[0].copy_(_aten._scaled_dot_product_attention_math(*operands, **kwargs)[0])
        return tuple(results)

    return run


for _kernel in ("flash", "efficient", "cudnn"):
    ON_THE_CPU[f"_scaled_dot_product_{_kernel}_attention"] = _on_the_cpu(
        f"_scaled_dot_product_{_kernel}_attention"
    )
