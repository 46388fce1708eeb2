"""Tells the recording when a layer is built, called or run again by a checkpoint."""

import sys
from typing import Any

from torch import nn

from floplens.worker.machine.cuda import running
from floplens.worker.tracing.layers import note_where_built
from floplens.worker.tracing.simulation import Stopped, current

_CALLER = 2
"""The depth of the frame that has called a patched function."""


def call_layer(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    simulation: Any = current.simulation
    if simulation.is_stopped():
        raise Stopped
    if simulation.doubles:
        module = simulation.doubles.get(id(module), module)
    if simulation.layers is None:
        return original(module, *args, **kwargs)
    return simulation.layers.call(original, module, args, kwargs, sys._getframe(_CALLER + 1))


def build_layer(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    if running().is_stopped():
        raise Stopped
    original(module, *args, **kwargs)
    note_where_built(module, sys._getframe(_CALLER))


def checkpoint(original: Any, context: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    layers = running().layers
    return original(
        context, layers.recomputed(function, sys._getframe()) if layers else function, *args, **kwargs
    )
