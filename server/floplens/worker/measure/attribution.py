"""Times layers and lines where they run, and on CUDA without ever waiting for the device.

Each time that the run moves to another layer or line, a stamp goes into the device's stream of work. The
stretch up to the next stamp belongs to that stack. In backward, each autograd node returns to the stack
that made it. No module hook is used, since hooks take torch's layers off their fused paths.
"""

import statistics
import sys
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint as checkpoint
from torch import Tensor, nn

from floplens.protocol.trace import Line
from floplens.worker.machine.patching import replace
from floplens.worker.measure.steps import Watcher
from floplens.worker.measure.stopwatch import Stopwatch
from floplens.worker.tracing import private
from floplens.worker.tracing.descriptions import type_name
from floplens.worker.tracing.layers import forward_codes
from floplens.worker.tracing.nesting import tensors_within


class Stack(NamedTuple):
    """The layers and the lines beneath which something runs, outermost first."""

    layers: tuple[str, ...] = ()
    lines: tuple[Line, ...] = ()


Stretches = dict[Stack, float]


class Timeline(Watcher):
    """Of one run, inside `watching`."""

    def __init__(self, watch: Stopwatch, model: nn.Module, lines: Collection[Line]) -> None:
        """Each of the watch's stretches is labelled with its stack."""
        self._watch = watch
        self._model = model
        self._lines = lines
        self._files = {file for file, _ in lines}
        self._paths: dict[int, str] = {id(module): path for path, module in model.named_modules()}
        self._forwards = forward_codes(model.modules())
        self._strays: list[nn.Module] = []
        self._open: list[nn.Module] = []
        self._stack = Stack()
        self._node_numbers: list[int] = []
        self._node_stacks: list[Stack] = []
        self._hooked: set[int] = set()

    def _move(self, stack: Stack) -> None:
        if stack != self._stack:
            self._stamp(stack)

    def _stamp(self, stack: Stack) -> None:
        self._stack = stack
        self._node_numbers.append(private.next_node_number())
        self._node_stacks.append(stack)
        self._watch.start(stack)

    # The step

    def forward_begins(self) -> None:
        self._stamp(Stack())
        sys.settrace(self._frame_starts)

    def backward_begins(self, loss: Tensor) -> None:
        self._hook_nodes(loss)

    def optimizer_begins(self) -> None:
        sys.settrace(None)
        self._stamp(Stack())

    def step_ends(self) -> None:
        sys.settrace(None)
        self._watch.start(None)

    # Lines

    def _frame_starts(self, frame: FrameType, event: str, argument: Any) -> Any:
        code, outer, is_layer = frame.f_code, self._stack, False
        if code in self._forwards:  # code may call `layer.forward(x)` itself
            module = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
            is_layer = isinstance(module, nn.Module) and self._enter(module)
        file, above = code.co_filename, self._stack
        frame.f_trace_lines = file in self._files

        def follow(frame: FrameType, event: str, argument: Any) -> Any:
            line = (file, frame.f_lineno)
            if event == "line" and line in self._lines:
                self._move(Stack(above.layers, (*above.lines, line)))
            elif event == "return" and is_layer:
                self._leave(outer)
            elif event != "exception":
                self._move(above)
            return follow

        return follow if is_layer or frame.f_trace_lines else None

    # Layers

    def _path(self, module: nn.Module) -> str:
        """One that runs without being registered is named for its caller, as in a count."""
        if id(module) not in self._paths:
            caller = self._stack.layers[-1] if self._stack.layers else ""
            prefix, taken = f"{caller}.<{type_name(module)}".lstrip("."), set(self._paths.values())
            names = (f"{prefix} {n}>" if n > 1 else f"{prefix}>" for n in range(1, len(taken) + 2))
            for path, inner in module.named_modules(prefix=next(n for n in names if n not in taken)):
                self._paths.setdefault(id(inner), path)
            self._strays.append(module)  # so that no other gets its id
        return self._paths[id(module)]

    def _enter(self, module: nn.Module) -> bool:
        """False if it is the innermost open layer already."""
        if self._open and self._open[-1] is module:
            return False
        self._open.append(module)
        self._stamp(Stack((*self._stack.layers, self._path(module)), self._stack.lines))
        return True

    def _leave(self, outer: Stack) -> None:
        self._open.pop()
        self._stamp(outer)

    def _as_layer(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            outer = self._stack
            entered = self._enter(module)
            try:
                return function(module, *args, **kwargs)
            finally:
                if entered:
                    self._leave(outer)

        return call

    # Backward

    def _hook_nodes(self, outputs: Any) -> None:
        self._watch.start(None)
        waiting: list[Any] = [tensor.grad_fn for tensor in tensors_within(outputs)]
        while waiting:
            node = waiting.pop()
            # A leaf's node only stores the gradient, and stays with the node before it.
            if node is None or hasattr(node, "variable") or node._sequence_nr() in self._hooked:
                continue
            self._hooked.add(node._sequence_nr())
            made = max(bisect_right(self._node_numbers, node._sequence_nr()) - 1, 0)
            node.register_prehook(lambda _, stack=self._node_stacks[made]: self._move(stack))
            waiting += [parent for parent, _ in node.next_functions]
        self._stamp(self._stack)

    def _replayed(self, function: Callable[..., Any], has_own_graph: bool) -> Callable[..., Any]:
        """A checkpointed function runs again beneath the stack on which it first ran."""
        stack = self._stack

        def replay(*args: Any, **kwargs: Any) -> Any:
            before = self._stack
            self._move(stack)
            try:
                result = function(*args, **kwargs)
                if has_own_graph and torch.is_grad_enabled():
                    self._hook_nodes(result)
                return result
            finally:
                self._move(before)

        return replay

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.callback(sys.settrace, sys.gettrace())
            # A GPU's backward would run on a thread of its own, which numbers nodes apart and is not traced.
            undo.enter_context(torch.autograd.set_multithreading_enabled(False))
            replace(undo, nn.Module, "_call_impl", self._as_layer(nn.Module._call_impl))
            start: Any = checkpoint._CheckpointFrame.__init__
            reentrant: Any = checkpoint.CheckpointFunction.forward
            replace(
                undo,
                checkpoint._CheckpointFrame,
                "__init__",
                lambda frame, function, *rest: start(frame, self._replayed(function, False), *rest),
            )
            replace(
                undo,
                checkpoint.CheckpointFunction,
                "forward",
                staticmethod(
                    lambda context, function, *rest: reentrant(context, self._replayed(function, True), *rest)
                ),
            )
            yield


def parents_in(model: nn.Module) -> dict[str, list[str]]:
    """By path. A shared layer has several."""
    paths = {id(module): path for path, module in model.named_modules()}
    parents: dict[str, list[str]] = defaultdict(list)
    for path, module in model.named_modules():
        for child in module.children():
            parents[paths[id(child)]].append(path)
    return parents


def _credited(called: Sequence[str], parents: dict[str, list[str]]) -> set[str]:
    """The called layers, and the containers between them that are never called."""
    above = {""}
    for layer in called:
        routes = [[layer]]
        for route in routes:
            owners = parents.get(route[-1], [])
            if route[-1] in above or not owners or not above.isdisjoint(owners):
                above.update(route)
                break
            routes += [[*route, owner] for owner in owners if owner not in route]
        above.add(layer)
    return above


def divide(
    total_s: float, runs: Sequence[Stretches], parents: dict[str, list[str]], includes_waits: bool
) -> tuple[dict[str, float], dict[Line, float], dict[Line, float]]:
    """Shares `total_s` out by each stack's median, so that children add up to their parent.

    The last of the three has each line's time without that of the lines beneath it.
    Times of kernels alone are never stretched: what they leave of the total belongs to the root.
    """
    stacks = dict.fromkeys(stack for run in runs for stack in run)
    medians = {stack: statistics.median(run.get(stack, 0.0) for run in runs) for stack in stacks}
    if not includes_waits:
        medians[Stack()] = medians.get(Stack(), 0.0) + max(total_s - sum(medians.values()), 0.0)
    scale = total_s / (sum(medians.values()) or 1.0)
    layers: Counter[str] = Counter()
    lines: Counter[Line] = Counter()
    own: Counter[Line] = Counter()
    for stack, seconds in medians.items():
        layers.update(dict.fromkeys(_credited(stack.layers, parents), seconds * scale))
        lines.update(dict.fromkeys(stack.lines, seconds * scale))
        own.update(dict.fromkeys(stack.lines[-1:], seconds * scale))
    return dict(layers), dict(lines), dict(own)
