"""Makes and fills tensors while a model is built, when no cost is recorded and random values are left out."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from floplens.worker import private
from floplens.worker.patching import patch
from floplens.worker.tracing import phantom, repeats
from floplens.worker.tracing.dlpack import CODES
from floplens.worker.tracing.ledger import KNOWN, ORDINARY, UNKNOWN
from floplens.worker.tracing.simulation import EVERYTHING, Simulation, current

_FACTORY_OPTIONS = frozenset(("dtype", "device"))


def _allocate(simulation: Simulation, function: Any, args: Any, kwargs: Any) -> Any:
    """`empty`, `zeros` and `ones`."""
    shape = args[0] if len(args) == 1 and type(args[0]) is tuple else args
    dtype = kwargs.get("dtype") or torch.get_default_dtype()
    if (
        simulation.recording is not None
        or not simulation.repeats
        or not (args and all(type(side) is int and side > 0 for side in shape) and prod(shape) < 2**56)
        or not (_FACTORY_OPTIONS.issuperset(kwargs) and isinstance(dtype, torch.dtype) and dtype in CODES)
        or not private.is_plain()
    ):
        return repeats.call(simulation, function, args, kwargs)
    nbytes, uninitialised = prod(shape) * dtype.itemsize, function is _empty
    float_bytes = nbytes * dtype.is_floating_point
    state = simulation.state_by_size(uninitialised, float_bytes, nbytes - float_bytes)
    if state == KNOWN:
        with private.without_dispatch_modes():
            tensor = (_zeros if uninitialised else function)(*args, **kwargs)
    else:
        stride = tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))
        tensor = phantom.make((shape, stride, dtype))
    simulation.allocate(tensor.untyped_storage(), nbytes, state)
    return tensor


def _fill(simulation: Simulation, function: Any, args: Any, kwargs: Any) -> Any:
    """`zero_` and `fill_`."""
    if _is_known(simulation, args[0]) and not kwargs and {int, float}.issuperset(map(type, args[1:])):
        with private.without_dispatch_modes():
            return function(*args)
    return repeats.call(simulation, function, args, kwargs)


def _skip(simulation: Simulation, function: Any, args: Any, kwargs: Any) -> Any:
    if simulation.recording is not None or simulation.realism == EVERYTHING:
        return function(*args, **kwargs)
    tensor = args[0] if args else kwargs["tensor"]
    simulation.ledger.of(tensor).state = UNKNOWN
    return tensor


def _random(
    original: Callable[..., Tensor], instead: Callable[..., Tensor] | None = None
) -> Callable[..., Tensor]:
    def fill(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        simulation = current.simulation
        if simulation is None or simulation.realism == EVERYTHING or not private.is_tracing():
            return original(tensor, *args, **kwargs)
        if simulation.recording is not None:
            return instead(tensor) if instead else original(tensor, *args, **kwargs)
        if simulation.watch is not None:
            simulation.watch.shaped = True
        with private.without_function_modes():
            for block in simulation.ledger.all_of(tensor):
                block.state = UNKNOWN
        return tensor

    return fill


def _is_known(simulation: Simulation | None, tensor: Tensor) -> bool:
    """While a model is being built. Call it with no function mode on."""
    if not simulation or simulation.recording or type(tensor) not in ORDINARY or private.transforms_active():
        return False
    block = simulation.ledger.of(tensor) if tensor.layout is torch.strided else None
    return block is not None and block.state == KNOWN and not block.foreign


def _constant(original: Callable[..., Tensor], *fixed: int) -> Callable[..., Tensor]:
    """Known values stay known, so nothing has to see them being filled."""

    @functools.wraps(original)
    def fill(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        values = (*fixed, *args)
        if not kwargs and len(values) == 1 and type(values[0]) in (int, float):
            with private.without_function_modes():
                if _is_known(current.simulation, tensor):
                    with private.without_dispatch_modes():
                        tensor.detach().fill_(values[0])
                    return tensor
        return original(tensor, *args, **kwargs)

    return fill


_empty, _zeros = torch.empty, torch.zeros
HANDLERS: dict[Any, Callable[[Simulation, Any, Any, Any], Any]] = {
    **dict.fromkeys((torch.empty, torch.zeros, torch.ones), _allocate),
    **dict.fromkeys((Tensor.zero_, Tensor.fill_), _fill),
    **dict.fromkeys((nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_), _skip),
    **dict.fromkeys((Tensor.uniform_, Tensor.normal_), _skip),
}
"""For the function mode."""


def install(undo: ExitStack) -> None:
    for name in ("_no_grad_normal_", "_no_grad_uniform_"):
        patch(undo, nn.init, name, _random(getattr(nn.init, name)))
    for name in ("constant_", "_no_grad_fill_"):
        patch(undo, nn.init, name, _constant(getattr(nn.init, name)))
    patch(undo, nn.init, "_no_grad_zero_", _constant(nn.init._no_grad_zero_, 0))
    # It samples until all values are in range, which is a loop on unknown values.
    patch(undo, nn.init, "_no_grad_trunc_normal_", _random(nn.init._no_grad_trunc_normal_, nn.init.normal_))
