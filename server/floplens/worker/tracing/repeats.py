"""Finds the recipe of a call by its signature, and follows it. Most of a trace's time is spent here."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from floplens.worker import private
from floplens.worker.tracing import phantom, plans, purity, recipes
from floplens.worker.tracing.ledger import Block
from floplens.worker.tracing.lines import Visit
from floplens.worker.tracing.recipes import Recipe, Unusual
from floplens.worker.tracing.simulation import Simulation

MAX_LISTED = 16
_AS_THEY_ARE = frozenset((int, str, type(None), type(...), torch.dtype, torch.memory_format, torch.device))
_is_grad_enabled = torch.is_grad_enabled


class _Gone:
    """In the place of a Block, for a storage that lived only inside a call."""

    __slots__ = ("born", "died", "nbytes", "owner", "sources", "state")
    weight, parameter = False, -1
    born: int
    died: int
    nbytes: int


def _kinship(tensor: Tensor, block: Block, tensors: list[Tensor], blocks: list[Block]) -> bytes:
    """Which earlier operands are the same tensor, and which share its storage."""
    return bytes([other is tensor for other in tensors] + [other is block for other in blocks])


def scan(
    known: dict[int, Block], values: Any, key: list[Any], tensors: list[Tensor], blocks: list[Block]
) -> None:
    """Adds the values to a signature. Raises Unusual, KeyError or RuntimeError if one cannot be in any."""
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is Parameter:
            block = known[value.untyped_storage()._cdata]
            if (trained := value.requires_grad) and _is_grad_enabled():
                raise Unusual
            key += value.shape, value.stride(), value.dtype, trained, block.state, block.weight, block.foreign
            for earlier in blocks:
                if earlier is block:  # `query is key` changes what runs
                    key.append(_kinship(value, block, tensors, blocks))
                    break
            tensors.append(value)
            blocks.append(block)
        elif kind in _AS_THEY_ARE:
            key.append(value)
        elif kind is float or kind is bool:
            key += kind, value
        elif kind is slice:
            ends = kind, value.start, value.stop, value.step
            if not _AS_THEY_ARE.issuperset(map(type, ends[1:])):
                raise Unusual
            key += ends
        elif (kind is tuple or kind is list or kind is torch.Size) and len(value) <= MAX_LISTED:
            key += kind, len(value)
            scan(known, value, key, tensors, blocks)
        else:
            raise Unusual


def call(simulation: Simulation, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`function(*args, **kwargs)`, from a function mode's handler."""
    name = simulation.pure_names.get(function)
    if name is None:
        name = simulation.pure_names[function] = purity.name_if_pure(function)
    if not name or not simulation.repeats:
        return function(*args, **kwargs)
    key = [name, simulation.repeats, private.surroundings("attention" in name)]
    tensors: list[Tensor] = []
    blocks: list[Block] = []
    try:
        scan(simulation.ledger.blocks, args, key, tensors, blocks)
        if kwargs:
            key += kwargs
            scan(simulation.ledger.blocks, kwargs.values(), key, tensors, blocks)
    except (Unusual, KeyError, RuntimeError):
        name = ""
    if not name:
        return function(*args, **kwargs)
    signature = tuple(key)
    recipe = plans.RECIPES.get(signature)
    if recipe is None:
        return recipes.watched(simulation, signature, function, args, kwargs, tensors, blocks)
    if not recipe:
        return function(*args, **kwargs)
    result = None
    if recipe.runs:
        with private.ready.without_dispatch_modes:
            result = function(*args, **kwargs)
            if recipe.zeroed:
                private.zero(result.untyped_storage())
    recording = simulation.recording
    visit = recording.lines.locate(sys._getframe(2)) if recording is not None and recipe.kernels else None
    return follow(simulation, recipe, visit, result, tensors, blocks)


def follow(
    simulation: Simulation,
    recipe: Recipe,
    visit: Visit | None,
    result: Any,
    tensors: list[Any],
    blocks: list[Any],
) -> Any:
    """`result` is that of the function, if the recipe has it run."""
    recording, first, sources = simulation.recording, 0, 0
    if recording is not None and visit is not None:
        simulation.visit = visit
        first = recording.add_all(recipe, visit)
        recording.followed.append((first, recipe, blocks))
        for at in recipe.touched:
            block = blocks[at]
            sources |= block.sources
            if block.owner is not recording:
                recording.adopt(block)
            if block.parameter >= 0:
                visit.place.parameters.add(block.parameter)
    for at, state in recipe.states:
        blocks[at].state = state
    for nbytes, state, weight, born, died, layout in recipe.made:
        if died is None:
            tensor = phantom.make(layout) if layout else result
            block = simulation.ledger.add(tensor.untyped_storage(), nbytes, state, weight)
        else:
            tensor, block = None, _Gone()
            block.nbytes, block.died = nbytes, first + died
        if recording is not None:
            block.owner, block.born, block.sources = recording, first + born, sources
            recording.blocks.append(block)
        blocks.append(block)
        tensors.append(tensor)
    if recipe.runs:
        return result
    if recipe.container is None:
        at = recipe.results[0]
        return tensors[at] if at >= 0 else None
    tensors.append(None)
    return recipe.container(map(tensors.__getitem__, recipe.results))
