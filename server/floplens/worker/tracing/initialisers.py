"""`torch.nn.init` while a model is built on shapes, when a random initialiser has nothing to fill."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from floplens.worker import private
from floplens.worker.patching import patch
from floplens.worker.tracing.ledger import KNOWN, ORDINARY, UNKNOWN
from floplens.worker.tracing.simulation import EVERYTHING, Simulation, current

RANDOM = (nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_, Tensor.uniform_, Tensor.normal_)
"""Those that a function mode sees."""


def skip(simulation: Simulation, function: Any, args: Any, kwargs: Any) -> Any:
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
    if not simulation or simulation.recording or type(tensor) not in ORDINARY:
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


def install(undo: ExitStack) -> None:
    for name in ("_no_grad_normal_", "_no_grad_uniform_"):
        patch(undo, nn.init, name, _random(getattr(nn.init, name)))
    for name in ("constant_", "_no_grad_fill_"):
        patch(undo, nn.init, name, _constant(getattr(nn.init, name)))
    patch(undo, nn.init, "_no_grad_zero_", _constant(nn.init._no_grad_zero_, 0))
    # It samples until all values are in range, which is a loop on unknown values.
    patch(undo, nn.init, "_no_grad_trunc_normal_", _random(nn.init._no_grad_trunc_normal_, nn.init.normal_))
