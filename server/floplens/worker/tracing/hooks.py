"""Tells the recording when a layer is called, and remembers where each layer was built."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch.utils.checkpoint as checkpoint
from torch import Tensor, nn

from floplens.worker.patching import patch
from floplens.worker.tracing import leaves, purity
from floplens.worker.tracing.simulation import current

MADE_AT = "_floplens_made_at"
_MODULES_OWN = vars(nn.modules.module)


def own_forward(cls: type) -> object:
    """The function that `cls` runs as `forward`, whether or not it is being watched."""
    return purity.unwatched(inspect.getattr_static(cls, "forward", None))


def _watched(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        recording = current.simulation and current.simulation.recording
        if not recording:
            return function(module, *args, **kwargs)
        if recording.open and recording.open[-1] is module:
            result = function(module, *args, **kwargs)
        else:
            result = recording.call_layer(module, sys._getframe(), function, args, kwargs)
        recording.finished.add((type(module), function))
        return result

    return forward


def watch_forward(undo: ExitStack, modules: Iterable[nn.Module]) -> None:
    """Makes `layer.forward(x)`, which skips torch's hooks, a call of the layer too."""
    for cls in {base for kind in set(map(type, modules)) for base in kind.__mro__ if base is not nn.Module}:
        function = vars(cls).get("forward")
        if isinstance(function, FunctionType):
            patch(undo, cls, "forward", _watched(function))


@functools.cache
def _constructors(cls: type) -> frozenset[CodeType]:
    functions = (inspect.unwrap(vars(base)["__init__"]) for base in cls.__mro__ if "__init__" in vars(base))
    return frozenset(function.__code__ for function in functions if hasattr(function, "__code__"))


def lines_to_owner(frame: FrameType | None, own: set[CodeType]) -> tuple[tuple[str, int], ...]:
    """The lines between a layer's `own` constructors and that of its owner, the last included."""
    lines: list[tuple[str, int]] = []
    while frame is not None and len(lines) < 12:
        code = frame.f_code
        if code in own:
            own.remove(code)
            lines.clear()
        else:
            lines.append((code.co_filename, frame.f_lineno))
            if code.co_name == "__init__":
                break
        frame = frame.f_back
    return tuple(lines)


def install(undo: ExitStack) -> None:
    call_impl: Any = nn.Module._call_impl
    start = nn.Module.__init__

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        simulation = current.simulation
        if simulation is None or (recording := simulation.recording) is None:
            return call_impl(module, *args, **kwargs)
        frame = sys._getframe(1)
        if frame.f_globals is _MODULES_OWN:
            frame = frame.f_back or frame
        if len(args) == 1 and not kwargs and simulation.repeats and recording.open:
            if type(args[0]) is Tensor and not len(module._modules):
                return leaves.call(simulation, recording, module, frame, call_impl, args[0])
        return recording.call_layer(module, frame, call_impl, args, kwargs)

    @functools.wraps(start)
    def build(module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        start(module, *args, **kwargs)
        if current.simulation is not None:
            # In the instance's dict, so that a deep copy of the layer has it too.
            own = set(_constructors(type(module)))  # type: ignore[arg-type]
            module.__dict__[MADE_AT] = lines_to_owner(sys._getframe(1), own)

    patch(undo, nn.Module, "_call_impl", call)
    patch(undo, nn.Module, "__init__", build)

    def replayed(function: Callable[..., Any]) -> Callable[..., Any]:
        recording = current.simulation and current.simulation.recording
        return recording.replay_of(function, sys._getframe(1)) if recording else function

    open_frame: Any = checkpoint._CheckpointFrame.__init__
    reentrant: Any = checkpoint.CheckpointFunction.forward
    patch(
        undo,
        checkpoint._CheckpointFrame,
        "__init__",
        lambda self, f, *rest: open_frame(self, replayed(f), *rest),
    )
    patch(
        undo,
        checkpoint.CheckpointFunction,
        "forward",
        staticmethod(lambda ctx, f, *rest: reentrant(ctx, replayed(f), *rest)),
    )
