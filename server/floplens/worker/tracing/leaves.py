"""Recipes for whole calls of the layers that `closed.py` vouches for, such as a Linear or a norm.

Once a call has run on recipes alone, later ones with its signature follow those without running `forward`,
and make no tensor but the result. A hook on the layer rules this out.
"""

import marshal
from dataclasses import replace
from itertools import repeat
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn

from floplens.records import Call
from floplens.worker import private
from floplens.worker.tracing import closed, phantom, plans, repeats
from floplens.worker.tracing.ledger import ALIVE, Block
from floplens.worker.tracing.lines import Mark
from floplens.worker.tracing.recipes import Recipe, Unusual
from floplens.worker.tracing.recording import Recording
from floplens.worker.tracing.simulation import Simulation

_ABSENT = repeat(...)


class Stage(NamedTuple):
    recipe: Recipe
    operands: list[int]
    """Their places among the storages of the input, the parameters, the buffers and all that was made."""
    line: int
    """In `forward`, or 0 if that is not the user's."""


class Whole(NamedTuple):
    stages: list[Stage]
    sizes: tuple[Any, ...]
    """The fields of the Call, from its inputs on."""
    shown: Any


class _Start(NamedTuple):
    """How many of each a recording had before a call."""

    calls: int
    rows: int
    followed: int


def call(
    simulation: Simulation, recording: Recording, layer: nn.Module, frame: FrameType, run: Any, source: Tensor
) -> Any:
    """`run(layer, source)`, called from `frame`."""
    cls, own = type(layer), vars(layer)
    if cls not in simulation.closed:
        # A project's module gets its globals when they are first used, so the first call is left alone.
        result = recording.call_layer(layer, frame, run, (source,), {})
        code = closed.of(cls)
        simulation.closed[cls] = code, recording.lines.file_number(code.path) if code and code.path else -1
        return result
    code, file = simulation.closed[cls]
    if code is None or not private.calls_forward_plainly(own) or not code.holds():
        return recording.call_layer(layer, frame, run, (source,), {})
    blocks: list[Block] = []
    with private.without_function_modes():
        try:
            # Marshalling tells 1 from 1.0, and refuses all but plain values.
            settings = marshal.dumps([*map(own.get, code.attributes, _ABSENT)], 2)
            parameters, buffers = own["_parameters"], own["_buffers"]
            key = [code.name, file < 0, simulation.repeats, private.surroundings(), settings]
            key += *parameters, *buffers
            tensors = source, *parameters.values(), *buffers.values()
            repeats.scan(simulation.ledger.blocks, tensors, key, [], blocks)
            signature = (*key, blocks[0].nbytes)
        except (Unusual, KeyError, RuntimeError, ValueError):
            signature = ()
        if whole := plans.RECIPES.get(signature):
            return _follow(simulation, recording, whole, layer, frame, file, source, blocks)
    start = _Start(len(recording.calls), len(recording.row_kernel), len(recording.followed))
    dispatched = simulation.dispatched
    result = recording.call_layer(layer, frame, run, (source,), {})
    if signature and whole is None and simulation.dispatched == dispatched and type(result) is Tensor:
        with private.without_function_modes():
            try:
                whole = _learn(recording, start, file, source, result, blocks)
            except (Unusual, KeyError, RuntimeError):
                whole = ()
        plans.learn_recipe(signature, whole)
    return result


def _follow(
    simulation: Simulation,
    recording: Recording,
    whole: Whole,
    layer: nn.Module,
    frame: FrameType,
    file: int,
    result: Tensor,
    blocks: list[Block],
) -> Tensor:
    """`result` comes as the input, and stays that unless a stage makes another."""
    visit, outer = recording.lines.locate(frame), recording.call
    forward = Mark(visit, file, None) if file >= 0 else None
    recording.call = len(recording.calls)
    recording.calls.append(
        Call._make((recording.layer_number(layer), outer, visit.place.index, False, *whole.sizes))
    )
    try:
        for at, (recipe, places, line) in enumerate(whole.stages):
            named = [*map(blocks.__getitem__, places)]
            inner = recording.lines.visit(forward, line, at) if forward and line else visit
            made = repeats.follow(simulation, recipe, inner, None, [], named)
            blocks += named[len(places) :]
            if made is not None:
                result = made
    finally:
        recording.call = outer
    recording.show(visit, whole.shown)
    return result


def _learn(
    recording: Recording, start: _Start, file: int, source: Tensor, result: Tensor, blocks: list[Block]
) -> Whole:
    kernels = [recording.kernels[number] for number in recording.row_kernel[start.rows :]]
    followed = recording.followed[start.followed :]
    this, shown = recording.calls[start.calls], (result.shape, result.dtype)
    if result is source and not followed and [kernel.name for kernel in kernels] == ["pass"]:
        passing = Recipe(False, False, kernels, [], [], [], [], [-1], None, shown)
        return Whole([Stage(passing, [], 0)], this[4:], shown)
    places = {id(block): at for at, block in enumerate(blocks)}
    from_recipes = [kernel for _, recipe, _ in followed for kernel in recipe.kernels]
    if len(places) < len(blocks) or kernels != from_recipes:
        raise Unusual
    returned = None if result is source else recording.ledger.of(result)
    stages = []
    for first, recipe, named in followed:
        count = len(named) - len(recipe.made)
        if recipe.runs and (recipe.reads or recipe.made or count > 1):
            raise Unusual  # it computes values, or may read them
        made, results = list(recipe.made), [-1]
        for at, block in enumerate(named[count:]):
            places[id(block)] = len(places)
            if block is returned and made[at].layout == phantom.layout_of(result):
                results, returned = [at], None
            elif block.died == ALIVE:
                raise Unusual
            else:
                made[at] = made[at]._replace(died=block.died - first, layout=None)
        site, line = recording.row_site[first], 0
        if site != this.site:
            place = recording.lines.places[site]
            if (place.parent, place.file) != (this.site, file):
                raise Unusual  # a project has put a function of its own into torch
            line = place.line
        recipe = replace(recipe, runs=False, made=made, results=results, container=None)
        stages.append(Stage(recipe, [places[id(block)] for block in named[:count]], line))
    if returned is not None:
        raise Unusual
    return Whole(stages, this[4:], shown)
