"""Recipes for whole calls of torch's commonest layers, whose `forward` is one call of a function.

The first call with a signature runs as any other. If all that it did came from one recipe, later calls follow
that recipe without running `forward`. A hook, or a change to the layer's code, rules this out.
"""

import marshal
from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter, itemgetter
from types import FrameType, FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn

from floplens import custom
from floplens.records import Call
from floplens.worker import private
from floplens.worker.tracing import plans, purity, repeats
from floplens.worker.tracing.ledger import Block
from floplens.worker.tracing.recipes import Recipe, Unusual
from floplens.worker.tracing.recording import Recording
from floplens.worker.tracing.simulation import Simulation

LAYERS = frozenset(
    getattr(nn, name)
    for name in """Linear Conv1d Conv2d Conv3d BatchNorm1d BatchNorm2d BatchNorm3d LayerNorm GroupNorm RMSNorm
    ReLU ReLU6 LeakyReLU GELU SiLU Hardswish Sigmoid Tanh Dropout""".split()
)
_FUNCTIONS = vars(nn.functional)
_NO_WORK = Recipe(False, False, [], [], [], [], [], [0], None, None)


class Code(NamedTuple):
    """What a class's `forward` reads, by the names in its code."""

    name: str
    forward: object
    attributes: tuple[str, ...]
    methods: Callable[[type], object]
    functions: Callable[[dict[str, Any]], object]
    as_read: tuple[object, object]
    """What those two gave when they were found to be torch's own."""


class Whole(NamedTuple):
    recipe: Recipe
    order: list[int]
    """Where each of the recipe's operands is among the layer's input, parameters and buffers."""
    sizes: tuple[Any, ...]
    """The fields of the Call, from its inputs on."""


def _unwatched(function: Any) -> Any:
    return getattr(function, "_floplens_original", function)


def _read(cls: type[nn.Module]) -> Code | None:
    names, methods = ["forward"], []
    for name in names:
        member = getattr(cls, name, None)
        if isinstance(member, FunctionType):
            methods.append(name)
            member = _unwatched(member)
            if not purity.is_in_torch(member):
                return None
            names += [other for other in dict.fromkeys(member.__code__.co_names) if other not in names]
        elif member is not None:
            return None  # such as a property in the place of the weight
    functions = [name for name in names if callable(_FUNCTIONS.get(name)) and name != "_pair"]
    if not functions or not all(purity.name_if_pure(_FUNCTIONS[name]) for name in functions):
        return None
    of_class, of_functional = attrgetter(*methods), itemgetter(*functions)
    as_read = of_class(cls), of_functional(_FUNCTIONS)
    return Code(cls.__name__, _unwatched(cls.forward), tuple(names), of_class, of_functional, as_read)


def call(
    simulation: Simulation, recording: Recording, layer: nn.Module, frame: FrameType, run: Any, source: Tensor
) -> Any:
    """`run(layer, source)` for one of LAYERS, called from `frame`."""
    cls, own = type(layer), vars(layer)
    try:
        code = simulation.layer_code[cls]
    except KeyError:
        code = simulation.layer_code[cls] = _read(cls)
    if (
        code is None
        or not private.calls_forward_plainly(own)
        or (code.methods(cls), code.functions(_FUNCTIONS)) != code.as_read
    ):
        return recording.call_layer(layer, frame, run, (source,), {})
    tensors: list[Tensor] = []
    blocks: list[Block] = []
    with private.without_function_modes():
        try:
            # Marshalling tells 1 from 1.0, and refuses all but plain values.
            settings = marshal.dumps([*map(own.get, code.attributes)], 2)
            parameters, buffers = own["_parameters"], own["_buffers"]
            key = [code.name, simulation.repeats, private.surroundings(), settings, *parameters, *buffers]
            repeats.scan(
                simulation.ledger.blocks,
                (source, *parameters.values(), *buffers.values()),
                key,
                tensors,
                blocks,
            )
            signature = (*key, source.untyped_storage().nbytes())
        except (Unusual, KeyError, RuntimeError, ValueError):
            signature = ()
        whole = plans.RECIPES.get(signature)
        if whole is not None:
            recipe, order, sizes = whole
            visit, outer = recording.lines.locate(frame), recording.call
            recording.call = len(recording.calls)
            start = recording.layer_number(layer), outer, visit.place.index, False
            recording.calls.append(Call._make(start + sizes))
            recording.finished.add((cls, code.forward))
            try:
                operands = [*map(tensors.__getitem__, order)], [*map(blocks.__getitem__, order)]
                return repeats.follow(simulation, recipe, visit, None, *operands)
            finally:
                recording.call = outer
    del tensors
    marks = len(recording.calls), len(recording.row_kernel), len(recording.followed)
    result = recording.call_layer(layer, frame, run, (source,), {})
    if signature and not custom.FORMULAS:
        with private.without_function_modes():
            if whole := _learn(recording, marks, source, result, blocks):
                plans.learn_recipe(signature, whole)
    return result


def _learn(
    recording: Recording, marks: tuple[int, int, int], source: Tensor, result: Any, blocks: list[Block]
) -> Whole | None:
    """`marks` are how many calls, rows and followed recipes there were before the call."""
    call, first, followed = marks
    steps = [step for step in recording.followed[followed:] if step[1].kernels]
    kernels = [recording.kernels[number] for number in recording.row_kernel[first:]]
    if len(steps) == 1 and steps[0][1].kernels == kernels and not steps[0][1].runs:
        _, recipe, named = steps[0]
        places = {id(block): at for at, block in enumerate(blocks)}
        operands = named[: len(named) - len(recipe.made)]
        if len(places) < len(blocks) or not all(id(block) in places for block in operands):
            return None
        order = [places[id(block)] for block in operands]
    elif result is source and [kernel.name for kernel in kernels] == ["pass"]:
        recipe, order = replace(_NO_WORK, kernels=kernels), [0]
    else:
        return None
    return Whole(replace(recipe, shown=(result.shape, result.dtype)), order, recording.calls[call][4:])
