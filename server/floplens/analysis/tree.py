"""A model's layers as the rows of a table: in order, with repeats marked and hidden layers left out."""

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


def rows(figures: Figures, with_hidden: bool = False) -> list[Row]:
    """Depth first. A shared layer has one row, under the parent in its path."""
    layers, found = figures.trace.layers, []
    waiting = [(0, -1, 0)]
    while waiting:
        number, parent, depth = waiting.pop()
        calls = figures.calls_by_layer.get(number, [])
        shapes = list(calls[0].outputs) if calls else []
        found.append(Row(number, parent, depth, figures.of_layers([number]), len(calls), shapes, 1))
        children = [
            child for child in layers[number].children if child and figures.parents[child][0] == number
        ]
        waiting += [
            (c, len(found) - 1, depth + 1) for c in reversed(children) if with_hidden or not layers[c].hidden
        ]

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
