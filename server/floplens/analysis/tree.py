"""A model's layers as the rows of a table: in order, with repeats marked and hidden layers left out."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from floplens.analysis.costs import Cost, Figures
from floplens.protocol.trace import Shape


class Row(NamedTuple):
    layer: int
    parent: int
    """The index of its parent's row."""
    depth: int
    cost: Cost
    calls: int
    shapes: list[Shape]
    repeat: int
    """The length of the run of identical siblings that it starts, or 0 if it continues one."""
    members: Sequence[int] = ()
    """In a folded tree, the layers whose figures it sums."""


def _children(figures: Figures, number: int, with_hidden: bool) -> list[int]:
    layers = figures.trace.layers
    own = (child for child in layers[number].children if child and figures.parents[child][0] == number)
    return [child for child in own if with_hidden or not layers[child].hidden]


def _row(figures: Figures, layers: Sequence[int], parent: int, depth: int) -> Row:
    calls = figures.calls_by_layer.get(layers[0], [])
    shapes = list(calls[0].outputs) if calls else []
    return Row(
        layers[0], parent, depth, figures.of_layers(layers), sum(call.repeats for call in calls), shapes, 1
    )


def folded(figures: Figures) -> list[Row]:
    """Numbered siblings of one structure share their rows, though their work may differ, as experts' does."""
    layers, order, children = figures.trace.layers, [0], dict[int, list[int]]()
    for number in order:
        children[number] = _children(figures, number, with_hidden=False)
        order += children[number]
    kinds: dict[object, int] = {}
    structure: dict[int, tuple[str, int]] = {}
    for number in reversed(order):
        layer = layers[number]
        parts = layer.description, tuple(structure[child] for child in children[number])
        structure[number] = (
            layer.path.rpartition(".")[2].rstrip("0123456789"),
            kinds.setdefault(parts, len(kinds)),
        )
    found: list[Row] = []
    waiting = [([0], -1, 0, 1)]
    while waiting:
        members, parent, depth, repeat = waiting.pop()
        found.append(_row(figures, members, parent, depth)._replace(repeat=repeat, members=members))
        alike = groupby(enumerate(children[members[0]]), lambda child: structure[child[1]])
        runs = [[at for at, _ in run] for _, run in alike]
        waiting += [
            ([children[member][at] for member in members for at in run], len(found) - 1, depth + 1, len(run))
            for run in reversed(runs)
        ]
    return found


def rows(figures: Figures, with_hidden: bool = False) -> list[Row]:
    """Depth first. A shared layer has one row, under the parent in its path."""
    layers, found = figures.trace.layers, []
    waiting = [(0, -1, 0)]
    while waiting:
        number, parent, depth = waiting.pop()
        found.append(_row(figures, [number], parent, depth))
        waiting += [(c, len(found) - 1, depth + 1) for c in reversed(_children(figures, number, with_hidden))]

    starts: dict[int, int] = {}

    def likeness(row: Row) -> object:
        layer = layers[row.layer]
        return (
            layer.path.rstrip("0123456789"),
            layer.description,
            len(layer.children),
            row.cost.work,
            row.cost.params,
            row.cost.trainable_params,
            row.shapes,
        )

    for at, row in enumerate(found):
        start = starts.get(row.parent)
        # Only numbered layers fold: `q`, `k` and `v` may be alike, but each has a name worth showing.
        numbered = layers[row.layer].path[-1:].isdigit()
        if start is not None and numbered and likeness(found[start]) == likeness(row):
            found[start] = found[start]._replace(repeat=found[start].repeat + 1)
            found[at] = row._replace(repeat=0)
        elif numbered:
            starts[row.parent] = at
        else:
            starts.pop(row.parent, None)
    return found
