"""Observes one call of a torch function, and writes down what it did to the simulation.

A call that depends on values, or that is unusual in any way, gets no replay and always takes the long way.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from floplens.protocol.trace import NEVER, Kernel
from floplens.worker.tracing import phantom, private, purity, shape_cache
from floplens.worker.tracing.simulation import Observation, Simulation
from floplens.worker.tracing.storages import MADE_UP, ORDINARY, Storage

TRIVIAL: set[Any] = {
    getattr(Tensor, name).__get__ for name in "shape dtype ndim requires_grad grad_fn".split()
}
"""Functions that run no operator. Others are added as they turn out so."""
_IDLE = frozenset("to type_as float half bfloat16 contiguous dropout".split())
"""If one of these runs no operator and returns its operand, it has done nothing."""


Picker = Callable[[Sequence[int]], Sequence[int]]
"""Takes some of a list's entries."""


def _picker(places: Sequence[int]) -> Picker:
    return (
        itemgetter(*places)
        if len(places) > 1
        else itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
    )


class Made(NamedTuple):
    """A storage. Rows count from the call's first."""

    nbytes: int
    state: int
    weight: bool
    memory: int
    start: int
    end: Any
    """None if a result has it."""
    layout: phantom.Layout | None
    """Of that result, unless the function itself gives it."""


class ReplayedRow(NamedTuple):
    kernel: Kernel
    reads: Picker
    writes: Picker


@dataclass(eq=False, slots=True)
class Replay:
    """A tensor and its storage are named by their place among the operands and then all that was made."""

    runs: bool
    """The function itself gives the results, which are views or small and known."""
    zeroed: bool
    tf32: dict[str, bool]
    operators: int
    rows: list[ReplayedRow]
    touched: list[int]
    made: list[Made]
    states: list[tuple[int, int]]
    """Operands whose state changes."""
    results: list[int]
    """-1 stands for None."""
    container: type | None
    shown: Any
    """What the line shows as its result."""


class Unusual(Exception):
    pass


class _Call(NamedTuple):
    """Its operands, their storages, and how things stood before it."""

    tensors: list[Tensor]
    storages: list[Storage]
    states: list[int]
    sizes: list[int]
    first_row: int
    operators: int


def observed(
    simulation: Simulation,
    key: Hashable,
    function: Any,
    args: Any,
    kwargs: dict[str, Any],
    tensors: list[Tensor],
    storages: list[Storage],
) -> Any:
    """Makes the call, and learns its replay. `tensors` are its operands, and `storages` theirs."""
    recording = simulation.recording
    so_far = (len(recording.rows), recording.operators) if recording else (0, 0)
    call = _Call(tensors, storages, [s.state for s in storages], [s.nbytes for s in storages], *so_far)
    observation = simulation.observation = Observation()
    try:
        result = function(*args, **kwargs)
    finally:
        simulation.observation = None
    has_tensors = isinstance(result, (Tensor, tuple, list)) or (result is None and bool(tensors))
    if not has_tensors or type(result) is torch.Size:
        TRIVIAL.add(function)  # it asks about metadata, or sets a flag
    elif purity.name_if_pure(function):  # it may have changed since
        replay: Replay | tuple[()] = ()
        try:
            if not observation.is_unusual and "out" not in kwargs and private.is_plain():
                is_idle = function.__name__ in _IDLE and not observation.computed and result is tensors[0]
                replay = _replay(
                    simulation, observation, not observation.shaped and not is_idle, result, call
                )
        except (Unusual, LookupError, RuntimeError):
            pass
        shape_cache.learn_replay(key, replay)
    return result


def _results(
    simulation: Simulation, outputs: Sequence[Any], runs: bool, call: _Call, places: dict[int, int]
) -> tuple[list[int], dict[int, phantom.Layout]]:
    """Each one's place, and the layouts of those that a replay has to make."""
    results: list[int] = []
    layouts: dict[int, phantom.Layout] = {}
    for output in outputs:
        if output is None:
            results.append(-1)
            continue
        if type(output) not in ORDINARY:
            raise Unusual
        storage = simulation.storages.live[output.untyped_storage()._cdata]
        results.append(at := places[id(storage)])
        if at < len(call.storages):
            if not runs and output is not call.tensors[at]:
                raise Unusual
        elif output.requires_grad or any(output is tensor for tensor in call.tensors):
            raise Unusual
        elif not runs:
            layout = phantom.layout_of(output)
            if storage.state <= MADE_UP or layout.nbytes != storage.nbytes or at in layouts:
                raise Unusual
            layouts[at] = layout
    return results, layouts


def _changed_states(observation: Observation, call: _Call) -> list[tuple[int, int]]:
    changed = []
    for at, (tensor, storage) in enumerate(zip(call.tensors, call.storages, strict=True)):
        state = call.states[at]
        # Whether a storage's values can come back is not in the key, and nor is a conjugate's bit.
        if (
            storage.state < state
            or storage.nbytes != call.sizes[at]
            or tensor.is_complex()
            or not tensor.is_cpu
        ):
            raise Unusual
        # C++ may read a known tensor's integers without running an operator.
        if observation.shaped and state <= MADE_UP and not tensor.is_floating_point():
            raise Unusual
        if storage.state != state:
            changed.append((at, storage.state))
    return changed


def _replay(simulation: Simulation, observation: Observation, runs: bool, result: Any, call: _Call) -> Replay:
    recording, first, named = simulation.recording, call.first_row, (*call.storages, *observation.made)
    container = type(result) if type(result) in (tuple, list) else None
    places = {id(storage): at for at, storage in enumerate(named)}
    results, layouts = _results(simulation, result if container else [result], runs, call, places)
    made = []
    for at, each in enumerate(observation.made, len(call.storages)):
        if (each.end == NEVER) != (at in results):
            raise Unusual  # it keeps more than it returns
        end = None if each.end == NEVER else each.end - first
        made.append(
            Made(each.nbytes, each.state, each.weight, each.memory, each.start - first, end, layouts.get(at))
        )
    computes_much = observation.computed > 1 or (bool(made) and (container is not None or len(made) > 1))
    if computes_much if runs else observation.wrote_values:
        raise Unusual
    rows, touched = [], set[int]()
    if recording is not None:
        place_of = {storage.number: at for at, storage in enumerate(named) if storage.recording is recording}
        for row in map(recording.row, range(first, len(recording.rows))):
            reads, writes = (tuple(place_of[number] for number in part) for part in (row.reads, row.writes))
            rows.append(ReplayedRow(recording.kernels[row.kernel], _picker(reads), _picker(writes)))
            touched.update(at for at in reads if at < len(call.storages))
    operators = recording.operators - call.operators if recording else 0
    shown = simulation.line.result if operators and simulation.line else None
    states, zeroed = _changed_states(observation, call), runs and observation.zeroed
    return Replay(
        runs,
        zeroed,
        observation.tf32,
        operators,
        rows,
        sorted(touched),
        made,
        states,
        results,
        container,
        shown,
    )
