"""The shape cache one level up: what a whole call of a torch function does to a simulation.

`F.linear` is four operators, and each is a trip from C++ back into Python. Where autograd has nothing to
record, the first call with a signature is watched, and `repeats.py` gives later ones its rows and storages
directly. A call that depends on values, or that is unusual in any way, gets no recipe and takes the long way.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from floplens import custom
from floplens.records import Kernel
from floplens.worker import private
from floplens.worker.tracing import phantom, plans, purity
from floplens.worker.tracing.ledger import ALIVE, MADE_UP, ORDINARY, Block
from floplens.worker.tracing.simulation import Simulation, Watch

TRIVIAL: set[Any] = set()
"""Functions that have turned out to run no operator."""
_IDLE = frozenset("to type_as float half bfloat16 contiguous dropout".split())
"""If one of these runs no operator and returns its operand, it has done nothing."""


class Made(NamedTuple):
    """A storage. Rows count from the call's first."""

    nbytes: int
    state: int
    weight: bool
    born: int
    died: int | None
    """None if a result has it."""
    layout: phantom.Layout | None
    """Of that result, unless the function itself gives it."""


@dataclass(eq=False, slots=True)
class Recipe:
    """A tensor and its storage are named by their place among the operands and then all that was made."""

    runs: bool
    """The function itself gives the results, which are views or small and known."""
    zeroed: bool
    kernels: list[Kernel]
    reads: list[tuple[int, list[int]]]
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


def watched(
    simulation: Simulation,
    signature: Hashable,
    function: Any,
    args: Any,
    kwargs: dict[str, Any],
    tensors: list[Tensor],
    blocks: list[Block],
) -> Any:
    """Makes the call, and learns its recipe. `tensors` are its operands, and `blocks` their storages."""
    recording = simulation.recording
    first = len(recording.row_kernel) if recording else 0
    before = [(block.state, block.nbytes) for block in blocks]
    watch = simulation.watch = Watch()
    try:
        result = function(*args, **kwargs)
    finally:
        simulation.watch = None
    has_tensors = isinstance(result, (Tensor, tuple, list)) or (result is None and bool(tensors))
    if not has_tensors or type(result) is torch.Size:
        TRIVIAL.add(function)  # it asks about metadata, or sets a flag
    elif not custom.FORMULAS and purity.name_if_pure(function):  # it may have changed since
        recipe: Recipe | tuple[()] = ()
        try:
            if not watch.is_unusual and "out" not in kwargs and private.is_plain():
                is_idle = function.__name__ in _IDLE and not watch.computed and result is tensors[0]
                runs = not watch.shaped and not is_idle
                recipe = _recipe(simulation, watch, runs, first, result, tensors, blocks, before)
        except (Unusual, LookupError, RuntimeError):
            pass
        plans.learn_recipe(signature, recipe)
    return result


def _recipe(
    simulation: Simulation,
    watch: Watch,
    runs: bool,
    first: int,
    result: Any,
    tensors: list[Tensor],
    blocks: list[Block],
    before: list[tuple[int, int]],
) -> Recipe:
    recording = simulation.recording
    container = type(result) if type(result) in (tuple, list) else None
    places = {id(block): at for at, block in enumerate((*blocks, *watch.made))}
    results: list[int] = []
    layouts: dict[int, phantom.Layout] = {}
    for output in result if container else [result]:
        if output is None:
            results.append(-1)
            continue
        if type(output) not in ORDINARY:
            raise Unusual
        block = simulation.ledger.blocks[output.untyped_storage()._cdata]
        at = places[id(block)]
        results.append(at)
        if at < len(blocks):
            if not runs and output is not tensors[at]:
                raise Unusual
        elif output.requires_grad or any(output is tensor for tensor in tensors):
            raise Unusual
        elif not runs:
            is_whole = phantom.span_bytes(output) == block.nbytes and at not in layouts
            if block.state <= MADE_UP or not is_whole:
                raise Unusual
            layouts[at] = phantom.layout_of(output)
    made = []
    for at, block in enumerate(watch.made, len(blocks)):
        if (block.died == ALIVE) != (at in results):
            raise Unusual  # it keeps more than it returns
        died = None if block.died == ALIVE else block.died - first
        made.append(Made(block.nbytes, block.state, block.weight, block.born - first, died, layouts.get(at)))
    if runs:
        needs_values = watch.computed > 1 or (bool(made) and (container is not None or len(made) > 1))
    else:
        needs_values = watch.wrote_values
    states = []
    for at, (state, nbytes) in enumerate(before):
        tensor, block = tensors[at], blocks[at]
        # Whether a storage's values can come back is not in the signature, and nor is a conjugate's bit.
        if block.state < state or block.nbytes != nbytes or tensor.is_complex() or not tensor.is_cpu:
            raise Unusual
        # C++ may read a known tensor's integers without running an operator.
        needs_values |= watch.shaped and state <= MADE_UP and not tensor.is_floating_point()
        if block.state != state:
            states.append((at, block.state))
    if needs_values:
        raise Unusual
    rows = range(first, len(recording.row_kernel) if recording else 0)
    kernels = [recording.kernels[recording.row_kernel[row]] for row in rows] if recording else []
    operands = recording.operands if recording else {}
    reads = [(row - first, [places[id(block)] for block in operands[row]]) for row in rows if row in operands]
    touched = sorted({at for _, read in reads for at in read if at < len(blocks)})
    shown = simulation.visit.result if kernels and simulation.visit else None
    return Recipe(
        runs, runs and watch.zeroed, kernels, reads, touched, made, states, results, container, shown
    )
