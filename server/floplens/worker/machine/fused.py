"""Kernels that the target runs as one, and for which torch has no operator that a CPU tensor could reach.

On CPU tensors torch splits RMS norm and recurrent layers into many operators, which keep far more memory.
FlexAttention exists only once it is compiled.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from floplens.worker.machine.cuda import running

RESERVE_UNITS = {"lstm": 6, "gru": 5, "rnn_tanh": 2, "rnn_relu": 2}
"""What a recurrent kernel keeps for backward, in hidden states for each step: its gates and its outputs."""

_CUDA_FUSES_RMS_NORM = hasattr(torch.ops.aten, "_fused_rms_norm_backward")
_library = torch.library.Library("floplens", "FRAGMENT")


def _operator(schema: str, values: Callable[..., Any] | None = None) -> Callable[[Callable[..., Any]], Any]:
    """Defines it by the function that gives its shapes. `values` computes it on the CPU."""

    def define(shapes: Callable[..., Any]) -> Any:
        name = _library.define(schema)
        _library.impl(name, shapes, "Meta")
        if values is not None:
            _library.impl(name, values, "CPU")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        return getattr(torch.ops.floplens, name).default

    return define


# RMS norm


def _rms_values(source: Tensor, weight: Tensor | None, axes: int, eps: float | None) -> Any:
    return torch.rms_norm(source, source.shape[-axes:], weight, eps), torch.zeros(source.shape[:-axes])


@_operator("rms_norm(Tensor input, Tensor? weight, int axes, float? eps) -> (Tensor, Tensor)", _rms_values)
def _rms(source: Tensor, weight: Tensor | None, axes: int, eps: float | None) -> Any:
    return source.new_empty(source.shape), source.new_empty(source.shape[:-axes], dtype=torch.float32)


@_operator("rms_norm_backward(Tensor grad, Tensor input, Tensor? weight, Tensor rstd) -> (Tensor, Tensor?)")
def _rms_backward(_: Tensor, source: Tensor, weight: Tensor | None, scales: Tensor) -> Any:
    return source.new_empty(source.shape), None if weight is None else torch.empty_like(weight)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, weight: Tensor | None, axes: int, eps: float | None) -> Any:
        result, scales = _rms(source, weight, axes, eps)
        ctx.save_for_backward(source, weight, scales)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return *_rms_backward(gradients[0], *ctx.saved_tensors), None, None


def rms_norm(
    plain: Callable[[], Any], source: Tensor, shape: Any, weight: Any = None, eps: Any = None
) -> Any:
    fits = type(source) is Tensor and list(source.shape[-len(shape) :]) == list(shape)
    same = weight is None or (weight.dtype == source.dtype and list(weight.shape) == list(shape))
    if running().gpu and _CUDA_FUSES_RMS_NORM and fits and same and source.is_floating_point():
        return _RmsNorm.apply(source, weight, len(shape), eps)
    return plain()


# Recurrent layers

_RECURRENT = "Tensor source, Tensor[] state, Tensor[] weights, str cell, int steps, int directions"


def _recurrent_values(
    source: Tensor, state: list[Tensor], weights: list[Tensor], cell: str, *rest: Any
) -> Any:
    _, directions, _, batch_sizes = rest
    has_biases, layers = any(weight.dim() == 1 for weight in weights), len(state[0]) // directions
    options = state if cell == "lstm" else state[0], weights, has_biases, layers, 0.0, False, directions == 2
    run = getattr(torch, cell)
    results = (
        run(source, torch.tensor(batch_sizes), *options) if batch_sizes else run(source, *options, False)
    )
    return [*results, torch.zeros(0)]


@_operator(f"recurrent({_RECURRENT}, bool training, int[] batch_sizes) -> Tensor[]", _recurrent_values)
def _recurrent(source: Tensor, state: list[Tensor], weights: list[Tensor], cell: str, *rest: Any) -> Any:
    _, directions, training, _ = rest
    if source.shape[-1] != weights[0].shape[1]:
        raise RuntimeError(f"expected {weights[0].shape[1]} input features, but got {source.shape[-1]}")
    cells, _, hidden = state[-1].shape
    reserve = source.numel() // source.shape[-1] * cells * hidden * RESERVE_UNITS[cell] * training
    result = source.new_empty(*source.shape[:-1], directions * state[0].shape[-1])
    return [result, *(part.new_empty(part.shape) for part in state), source.new_empty(reserve)]


@_operator(f"recurrent_backward({_RECURRENT}, bool[] needed, Tensor reserve) -> Tensor[]")
def _recurrent_backward(source: Tensor, state: list[Tensor], weights: list[Tensor], *_: Any) -> Any:
    return [tensor.new_empty(tensor.shape) for tensor in (source, *state, *weights)]


class _Recurrent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cell: str, sizes: Any, training: bool, batch_sizes: Any, *tensors: Tensor) -> Any:
        ctx.layout, ctx.weights_at = (cell, *sizes), 3 if cell == "lstm" else 2
        operands = tensors[0], tensors[1 : ctx.weights_at], tensors[ctx.weights_at :]
        *results, reserve = _recurrent(*operands, *ctx.layout, training, batch_sizes)
        ctx.save_for_backward(*tensors, results[0], reserve)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        *tensors, _, reserve = ctx.saved_tensors
        at, wanted = ctx.weights_at, ctx.needs_input_grad[4:]
        needed = [wanted[0], any(wanted[1:at]), *wanted[at:]]
        made = _recurrent_backward(tensors[0], tensors[1:at], tensors[at:], *ctx.layout, needed, reserve)
        return *[None] * 4, *(gradient if want else None for gradient, want in zip(made, wanted, strict=True))


def recurrent(cell: str, packed: bool, plain: Callable[[], Any], source: Tensor, *args: Any) -> Any:
    state, weights, _, _, _, _, bidirectional = args[packed : packed + 7]
    batch_first = not packed and args[7]
    batch_sizes = args[0].tolist() if packed else []
    sizes = len(batch_sizes) or source.shape[int(batch_first)], 1 + bidirectional
    tensors = (
        source.transpose(0, 1) if batch_first else source,
        *(state if cell == "lstm" else [state]),
        *weights,
    )
    training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    result, *final = _Recurrent.apply(cell, sizes, training, batch_sizes, *tensors)
    return result.transpose(0, 1) if batch_first else result, *final


# FlexAttention

_FLEX = "Tensor query, Tensor key, Tensor value, float density"


@_operator(f"flex_attention({_FLEX}) -> (Tensor, Tensor)")
def _flex(query: Tensor, key: Tensor, value: Tensor, density: float) -> Any:
    batch, heads, length, _ = query.shape
    result = query.new_empty(batch, length, heads, value.shape[3]).transpose(1, 2)
    return result, query.new_empty(batch, heads, length, dtype=torch.float32)


@_operator(f"flex_attention_backward(Tensor grad_out, Tensor out, Tensor logsumexp, {_FLEX}) -> Tensor[]")
def _flex_backward(gradient: Tensor, result: Tensor, statistics: Tensor, *operands: Any) -> Any:
    return [torch.empty_like(operand) for operand in operands if isinstance(operand, Tensor)]


class FlexAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, density: float) -> Any:
        results = _flex(query, key, value, density)
        ctx.save_for_backward(*results, query, key, value)
        ctx.density = density
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return *_flex_backward(gradients[0], *ctx.saved_tensors, ctx.density), None


# Products with weights in a few bits


@_operator("packed_linear(Tensor input, Tensor weight, Tensor scales, Tensor? bias, int columns) -> Tensor")
def _packed(source: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, columns: int) -> Any:
    return source.new_empty(*source.shape[:-1], columns)


class PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Any:
        ctx.save_for_backward(weight, scales)
        ctx.columns = source.shape[-1]
        return _packed(source, weight, scales, bias, len(weight))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return _packed(gradients[0], *ctx.saved_tensors, None, ctx.columns), None, None, None
