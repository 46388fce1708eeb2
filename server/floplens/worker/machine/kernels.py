"""Sends operators to the kernels that the target would run, ahead of autograd.

They are registered under a dispatch key that only a simulation's thread includes. So they are also reached
from inside torch's own layers, and never by another thread.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from floplens.worker.machine import attention, autocast, fused
from floplens.worker.machine.cuda import running
from floplens.worker.tracing import private
from floplens.worker.tracing.simulation import current


def _dropout(plain: Callable[[], Any], source: Tensor, rate: float, train: bool) -> Any:
    if running().gpu and train and 0 < rate < 1 and source.numel():
        return torch.native_dropout(source, rate, train)[0]
    return plain()


def _one_hot(plain: Callable[[], Any], indices: Tensor, classes: int = -1) -> Any:
    # Only the CPU's version reads the values, to check them.
    if classes < 1 or indices.dtype is not torch.int64 or private.transforms_active():
        return plain()
    return indices.new_zeros(*indices.shape, classes).scatter_(-1, indices.unsqueeze(-1), 1)


_CHOICES: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": attention.scaled_dot_product,
    "dropout": _dropout,
    "one_hot": _one_hot,
    "rms_norm": fused.rms_norm,
    **{
        f"{cell}.{form}": partial(fused.recurrent, cell, form == "data")
        for cell in fused.RESERVE_UNITS
        for form in ("input", "data")
    },
}
"""Each gets what torch would run on the CPU, and then the operator's arguments."""


def _kernel(name: str) -> Callable[..., Any]:
    operator, choose, cast = private.aten(name), _CHOICES.get(name), autocast.rule(name)

    def plain(*args: Any, **kwargs: Any) -> Any:
        with private.without_our_kernels():
            return operator(*args, **kwargs)

    def chosen(*args: Any, **kwargs: Any) -> Any:
        if choose is None or private.transforms_active():
            return plain(*args, **kwargs)
        return choose(partial(plain, *args, **kwargs), *args, **kwargs)

    def run(*args: Any, **kwargs: Any) -> Any:
        with private.without_function_modes():
            if current.simulation is None or not private.is_tracing():
                return plain(*args, **kwargs)
            if cast is not None and autocast.is_on():
                return cast(chosen, *args, **kwargs)
            return chosen(*args, **kwargs)

    return run


@cache
def register() -> object:
    return private.let_through_our_key(), private.register_our_kernels(
        {name: _kernel(name) for name in _CHOICES}
    )


@cache
def _register_autocast() -> object:
    return private.register_our_kernels(
        {name: _kernel(name) for name in autocast.OPERATORS - _CHOICES.keys()}
    )


def switch_autocast(original: Any, *args: Any) -> None:
    """Its kernels slow every product a little, so they wait until some code wants them."""
    original(*args)
    if autocast.is_on():
        _register_autocast()
