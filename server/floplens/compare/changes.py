"""The difference between two counts of a model, whether they are fresh or come from saved reports."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from floplens.analysis.model import Model
from floplens.compare.matching import Node, children_of, match
from floplens.protocol.editor import ChangeStatus
from floplens.render import document, units
from floplens.source import commands
from floplens.source.scenario import GUESSED

FIGURES = {"params": "Parameters", "flops": "FLOPs", "macs": "MACs", "peak": "Peak memory", "time": "Time"}


def show(figure: str, value: float) -> str:
    if figure == "time":
        return f"~{units.duration(value)}"
    if figure in ("flops", "macs"):
        return units.quantity(value, FIGURES[figure])
    return units.size(value) if figure == "peak" else units.count(value)


class Side(NamedTuple):
    """What a comparison needs of one count."""

    name: str
    model: str
    error: str | None
    premises: Mapping[str, str]
    """What must be the same on both sides."""
    totals: Mapping[str, float]
    nodes: Sequence[Node]
    uncounted: Sequence[str]
    is_guessed: bool = False
    doubts: Sequence[str] = ()
    """Why its real peak may be higher."""


def _figures(
    total: Mapping[str, Any], memory: Mapping[str, Any], holder: Mapping[str, Any]
) -> tuple[dict[str, float], list[Node]]:
    totals = {name: total[name] for name in ("params", "flops", "macs")}
    nodes = [
        Node(
            layer["path"],
            layer["type"],
            layer["description"],
            layer["cost"]["params"],
            layer["cost"]["flops"],
        )
        for layer in holder["layers"]
    ]
    return totals | {"peak": memory["peak_bytes"], "time": total["forecast_s"]}, nodes


def side(model: Mapping[str, Any]) -> Side:
    """From a model of `Report.to_dict()`."""
    scenario, total = model["scenario"], model["total"]
    premises = {
        "input": units.shapes(scenario["input_shapes"], 8) or str(scenario["input"] or "none"),
        "mode": f"training step with {model['optimizer']}" if model["train"] else "inference",
        "precision": model["precision"] or "as written",
        "target": model["target"],
    }
    if model["error"]:
        return Side(model["name"], scenario["model"], str(model["error"]["message"]), premises, {}, (), ())
    totals, nodes = _figures(total, model["memory"], model)
    is_guessed = scenario["origin"] == GUESSED
    return Side(
        model["name"], scenario["model"], None, premises, totals, nodes, model["uncounted"], is_guessed
    )


def sides_of_run(run: Mapping[str, Any]) -> list[Side]:
    """From the `run` of `Report.to_dict()`: the costliest stage of each kind. The peak is the whole run's."""
    command = commands.join(run["command"])
    premises = {"target": run["target"], "number of GPUs": str(run["gpus"] * run["nodes"])}
    if run["error"]:
        return [Side("run", command, str(run["error"]["message"]), premises, {}, (), ())]
    doubts = [each["message"] for each in run["assumptions"] if each["may_need_more"]]
    return [
        Side(
            kind,
            command,
            None,
            premises,
            *_figures(stage["cost"], run["memory"], stage),
            run["uncounted"],
            False,
            doubts,
        )
        for kind in dict.fromkeys(stage["kind"] for stage in run["stages"])
        for stage in [next(stage for stage in run["stages"] if stage["kind"] == kind)]
    ]


def side_of(model: Model) -> Side:
    return side(document.of_model(model, with_lines=False))


class Change(NamedTuple):
    status: ChangeStatus
    path: str
    """Where it is now; for a removed layer, where it was."""
    label: str
    """The path, with `*` for the numbers if it stands for several alike."""
    description: str
    times: int
    params: int
    flops: int
    """By how much all of them together have grown."""


def _own(node: Node, children: Mapping[str, Sequence[Node]]) -> tuple[int, int]:
    inner = children.get(node.path, ())
    return node.params - sum(n.params for n in inner), node.flops - sum(n.flops for n in inner)


class Comparison:
    def __init__(self, before: Side | None, after: Side, doubt: str | None = None) -> None:
        """`before` is None for a model that is new. `doubt` is a change that the counts may have missed."""
        self.before, self.after, self.doubt = before, after, doubt

    @cached_property
    def obstacle(self) -> str | None:
        """Why the two cannot be compared."""
        before, after = self.before, self.after
        if after.error is not None:
            return f"It fails: {after.error}"
        if before is None:
            return "It is new."
        if before.error is not None:
            return f"It failed before: {before.error}"
        differing = (
            f"The {name} was {was}, and is now {after.premises[name]}."
            for name, was in before.premises.items()
            if was != after.premises[name]
        )
        return " ".join(differing) or self.doubt

    @cached_property
    def earlier(self) -> dict[str, Node]:
        return match(self.before.nodes, self.after.nodes) if self.before and not self.obstacle else {}

    def growth(self, figure: str) -> str:
        """Empty if there is none."""
        if self.before is None or self.obstacle:
            return ""
        return units.growth(self.before.totals[figure], self.after.totals[figure])

    def _each_change(self, before: Side) -> Iterator[Change]:
        old, new = children_of(before.nodes), children_of(self.after.nodes)
        survivors = {node.path for node in self.earlier.values()}
        for node in self.after.nodes:
            was = self.earlier.get(node.path)
            if was is None:
                if node.path.rpartition(".")[0] in self.earlier:
                    yield Change("added", node.path, "", node.description, 1, node.params, node.flops)
                continue
            params, flops = (now - then for now, then in zip(_own(node, new), _own(was, old), strict=True))
            is_leaf = node.path not in new and was.path not in old
            if params or flops or (is_leaf and node.description != was.description):
                description = node.description if is_leaf else f"{node.type}, outside its layers"
                if is_leaf and was.description != description:
                    description = f"{description}, was {was.description}"
                yield Change("changed", node.path, "", description, 1, params, flops)
            for gone in old.get(was.path, ()):
                if gone.path not in survivors:
                    yield Change("removed", gone.path, "", gone.description, 1, -gone.params, -gone.flops)

    @cached_property
    def changes(self) -> list[Change]:
        """The largest first. What a layer gains only through those inside it is no change of its own."""
        alike: dict[Change, list[Change]] = {}
        for change in self._each_change(self.before) if self.before and not self.obstacle else ():
            pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", change.path)
            alike.setdefault(change._replace(path=pattern), []).append(change)
        folded = [
            same[0]._replace(
                label=key.path if len(same) > 1 else same[0].path or self.after.name,
                times=len(same),
                params=same[0].params * len(same),
                flops=same[0].flops * len(same),
            )
            for key, same in alike.items()
        ]
        return sorted(folded, key=lambda change: (-abs(change.flops), -abs(change.params)))

    @property
    def differs(self) -> bool:
        return bool(self.changes) or any(map(self.growth, FIGURES))

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.after.name,
            "obstacle": self.obstacle,
            "before": dict(self.before.totals) if self.before and self.before.totals else None,
            "after": dict(self.after.totals) or None,
            "changes": [change._asdict() for change in self.changes],
        }
