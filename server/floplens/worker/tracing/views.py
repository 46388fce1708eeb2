"""Functions that can only return views. They need neither the dispatch mode nor a cache."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, strided

from floplens.worker.tracing import private, replay
from floplens.worker.tracing.simulation import Simulation

_BASIC = frozenset((int, slice, type(None), type(...), tuple))
_ENDS = frozenset((int, type(None)))


def _is_basic(value: Any) -> bool:
    """Whether it is an axis, a size or an index that holds no tensor."""
    kind = type(value)
    if kind is slice:
        return type(value.start) in _ENDS and type(value.stop) in _ENDS and type(value.step) in _ENDS
    return all(map(_is_basic, value)) if kind is tuple else kind in _BASIC


def _view(simulation: Simulation, function: Any, args: Any, kwargs: Any) -> Any:
    source, recording = args[0], simulation.recording
    is_dense = type(source) is Tensor and source.layout is strided and not source.is_nested
    is_basic = _ENDS.issuperset(map(type, args[1:])) or _is_basic(args[1:])
    if kwargs or not (is_dense and is_basic and simulation.replay_key and private.is_plain()):
        return replay.call(simulation, function, args, kwargs)
    with private.ready.without_dispatch_modes:
        result = function(*args)
    if recording is not None:
        recording.add_view(recording.sites.locate(sys._getframe(2)), result)
    return result


_NAMES = "__getitem__ view transpose permute unsqueeze squeeze expand chunk split unbind".split()
HANDLERS: dict[Any, Callable[[Simulation, Any, Any, Any], Any]] = {
    getattr(Tensor, name): _view for name in _NAMES
}
"""For the function mode."""
