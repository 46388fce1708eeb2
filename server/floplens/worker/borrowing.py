"""Counts a live module in the user's own process, and gives it back exactly as it was."""

import copy
import inspect
import random
import sys
import threading
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from floplens.options import Options
from floplens.results import Result
from floplens.source import project, text
from floplens.source.scenario import Scenario
from floplens.worker import failures, private
from floplens.worker.patching import patch
from floplens.worker.subject import Subject
from floplens.worker.tracing import modes, retries
from floplens.worker.tracing.ledger import KNOWN, ORDINARY, TOO_LARGE, UNKNOWN
from floplens.worker.tracing.simulation import Simulation
from floplens.worker.tracing.step import Scope

_CONTAINERS = (dict, list, set, deque)
_one_at_a_time = threading.Lock()


class _Loan:
    """Swaps a model's tensors for stand-ins, and can put back all that a run may have changed."""

    def __init__(self, model: nn.Module, simulation: Simulation) -> None:
        self.simulation = simulation
        self.modules = list(model.modules())
        self._states = [(module, type(module), dict(vars(module))) for module in self.modules]
        values = (value for _, _, state in self._states for value in state.values())
        self._contents = [(value, copy.copy(value)) for value in values if isinstance(value, _CONTAINERS)]
        # A scripted module keeps these outside its dict.
        self._scripted: list[Any] = [
            (
                module,
                module.training,
                [(table, dict(table.items())) for table in (module._parameters, module._buffers)],
            )
            for module in self.modules
            if not isinstance(module._parameters, dict)
        ]
        self._stand_ins: dict[int, Tensor] = {}

    def stand_in(self, tensor: Tensor) -> Tensor:
        """A small tensor's copy, or a large one's shape."""
        if id(tensor) not in self._stand_ins:
            with private.without_modes():
                self._stand_ins[id(tensor)] = self._make(tensor)
        return self._stand_ins[id(tensor)]

    def _make(self, tensor: Tensor) -> Tensor:
        if nn.parameter.is_lazy(tensor):
            return type(tensor)(requires_grad=tensor.requires_grad, dtype=tensor.dtype)  # type: ignore[call-arg]
        simulation = self.simulation
        if tensor.layout is not torch.strided or tensor.is_quantized or type(tensor) not in ORDINARY:
            made = tensor.detach()  # the simulation never writes to what it has not made
        elif not tensor.is_meta and tensor.nbytes <= (
            simulation.float_limit if tensor.is_floating_point() else simulation.other_limit
        ):
            made = tensor.detach().to("cpu", copy=True)
            simulation.keep(made, KNOWN)
        else:
            made = simulation.phantom_like(
                tensor, UNKNOWN if tensor.is_meta or isinstance(tensor, nn.Parameter) else TOO_LARGE
            )
        if isinstance(tensor, nn.Parameter):
            made = nn.Parameter(made, tensor.requires_grad)
            vars(made).update(vars(tensor))
        return made.requires_grad_(tensor.requires_grad and tensor.is_leaf)

    def lend(self) -> None:
        self.give_back()
        self._stand_ins.clear()
        for module in self.modules:
            tables: Any = (module._parameters, module._buffers, vars(module))
            for table in tables:
                for name, value in list(table.items()):
                    if isinstance(value, Tensor):
                        table[name] = self.stand_in(value)
                    elif type(value) is list and value and all(isinstance(item, Tensor) for item in value):
                        table[name] = list(map(self.stand_in, value))
            vars(module).pop("_compiled_call_impl", None)

    def give_back(self) -> None:
        for module, cls, state in self._states:
            if type(module) is not cls:
                module.__class__ = cls  # a lazy layer changes its class when it is first called
            vars(module).clear()
            vars(module).update(state)
        for container, content in self._contents:
            container.clear()
            (container.update if isinstance(container, (dict, set)) else container.extend)(content)
        for module, training, tables in self._scripted:
            module.training = training
            for table, tensors in tables:
                for name, tensor in tensors.items():
                    table[name] = tensor


@contextmanager
def _leaving_no_trace() -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy.random"):
            undo.callback(numpy.set_state, numpy.get_state())
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
        if "torch._dynamo" in sys.modules:
            if hasattr(torch.compiler, "set_stance"):
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            else:
                patch(undo, sys.modules["torch._dynamo"].config, "disable", True)
        undo.enter_context(modes.install())
        yield


def _inputs_of_size(model: nn.Module, size: Any, dtypes: Sequence[Any] | None) -> list[list[tuple[Any, Any]]]:
    """The shapes with their types: those given, or else the likelier guess and then the other."""
    shapes = [size] if all(isinstance(side, int) for side in size) else list(size)
    if not shapes or not all(
        isinstance(s, (tuple, list)) and all(type(n) is int and n >= 0 for n in s) for s in shapes
    ):
        raise ValueError(
            f"input_size must be a shape such as (1, 3, 224, 224), or a list of shapes, not {size!r}"
        )
    if dtypes is not None:
        if len(dtypes) != len(shapes):
            raise ValueError(f"there are {len(shapes)} shapes, but {len(dtypes)} dtypes")
        return [list(zip(shapes, dtypes, strict=True))]
    floating = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.get_default_dtype())
    tries = [[(shape, floating) for shape in shapes]]
    if any(isinstance(module, (nn.Embedding, nn.EmbeddingBag)) for module in model.modules()):
        tries.append([(shape, torch.int64 if len(shape) <= 2 else floating) for shape in shapes])
    return tries


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"<{str(value.dtype).removeprefix('torch.')} {'×'.join(map(str, value.shape)) or 'scalar'}>"
    return repr(value) if isinstance(value, (int, float, bool, type(None))) else f"<{type(value).__name__}>"


def count_live(
    model: nn.Module,
    args: Any,
    kwargs: dict[str, Any],
    size: Any,
    dtypes: Sequence[Any] | None,
    options: Options,
) -> Result:
    if not isinstance(model, nn.Module):
        raise TypeError(f"summary needs an nn.Module, not {type(model).__name__}")
    try:
        own_file = (
            inspect.getsourcefile(type(model)) if not type(model).__module__.startswith("torch.") else None
        )
    except (OSError, TypeError):
        own_file = None

    @cache
    def is_users(path: str) -> bool:
        return path == own_file or not (path.startswith("<") or project.is_installed(text.canonical(path)))

    with _one_at_a_time, _leaving_no_trace():
        simulation = Simulation(options.on_gpu, protective=True)
        loan, described = _Loan(model, simulation), list[str]()

        def make() -> Subject:
            loan.lend()
            made = [
                torch.randn(s, dtype=t) if t.is_floating_point else torch.ones(s, dtype=t) for s, t in sized
            ]
            subject = Subject(model, args, kwargs)
            subject.map_inputs(loan.stand_in)
            subject.args = (*made, *subject.args)
            described[:] = [
                *map(_describe, subject.args),
                *(f"{k}={_describe(v)}" for k, v in kwargs.items()),
            ]
            return subject

        try:
            with modes.simulating(simulation):
                for sized in [[]] if size is None else _inputs_of_size(model, size, dtypes):  # noqa: B007
                    outcome = retries.count(simulation, make, options, Scope(is_users, lambda _: False))
                    if outcome.error is None:
                        break
        finally:
            loan.give_back()
    failure = failures.describe(outcome.error, outcome.trace, is_users) if outcome.error else None
    name = outcome.trace.layers[0].type if outcome.trace else type(model).__name__
    return Result(name, "", Scenario(f"{name}(…)", ", ".join(described)), failure, outcome.trace)
