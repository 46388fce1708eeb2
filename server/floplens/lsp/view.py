"""A model as the side panel gets it. Its lines count from 0, as LSP's do."""

import linecache
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import cast

from floplens.analysis import tree
from floplens.analysis.costs import Cost, Figures
from floplens.compare.changes import FIGURES
from floplens.lsp import lenses, linemap
from floplens.lsp.document import Document, Entry
from floplens.protocol import editor
from floplens.protocol.trace import PHASES, Line
from floplens.render import advice, units, wording


class _Locator:
    """Finds where a counted line is now, in any file."""

    def __init__(self, entry: Entry, documents: Mapping[str, Document]) -> None:
        self.texts = entry.texts
        self.open = {document.path: document for document in documents.values()}
        self.lines: dict[str, list[str]] = {}

    def __call__(self, line: Line | None) -> editor.FileLine | None:
        return line and self.now(line)

    def now(self, line: Line) -> editor.FileLine:
        path, number = line
        document = self.open.get(path)
        if document is None:
            return {"uri": Path(path).as_uri(), "line": number - 1}
        now = linemap.between(self.texts.get(path, document.text), document.text).to_new(number)
        return {"uri": document.uri, "line": (now or number) - 1}

    def text(self, line: Line) -> str:
        path, number = line
        if path not in self.lines:
            linecache.checkcache(path)
            self.lines[path] = (
                self.texts[path].split("\n") if path in self.texts else linecache.getlines(path)
            )
        return "".join(self.lines[path][number - 1 : number]).strip()


def _cost(cost: Cost) -> editor.Cost:
    return cast(editor.Cost, cost.to_dict())


def _main_dtype(figures: Figures) -> str:
    flops: Counter[str] = Counter()
    for number, count in Counter(figures.trace.rows.kernel).items():
        flops[figures.trace.kernels[number].dtype] += count * figures.trace.kernels[number].work.flops
    return max(flops, key=flops.__getitem__, default="float32")


def _layers(figures: Figures, places: _Locator) -> list[editor.Layer]:
    rows, trace, made = tree.rows(figures), figures.trace, list[editor.Layer]()
    for row in rows:
        layer = trace.layers[row.layer]
        above = trace.layers[rows[row.parent].layer].path if row.parent >= 0 else ""
        built = next(((trace.files[file], line) for file, line in layer.made_at[::-1]), None)
        # Of a container's lines, the last is where the container is made, and not the layer.
        if (
            row.parent >= 0
            and layer.made_at
            and layer.made_at[-1] in trace.layers[rows[row.parent].layer].made_at
        ):
            built = trace.files[layer.made_at[0][0]], layer.made_at[0][1]
        made.append(
            {
                "path": layer.path,
                "name": layer.path.removeprefix(above).lstrip(".") or layer.type,
                "description": layer.description,
                "parent": row.parent,
                "calls": row.calls,
                "cost": _cost(row.cost),
                "shape": units.shapes(row.shapes),
                "place": places(built) or (made[row.parent]["place"] if row.parent >= 0 else None),
                "repeat": row.repeat,
            }
        )
    return made


def _memory(figures: Figures, places: _Locator) -> editor.Memory:
    memory, line_of = figures.memory, figures.trace.line_of
    return {
        "peak_bytes": memory.peak_bytes,
        "weights_bytes": memory.weights_bytes,
        "inputs_bytes": memory.inputs_bytes,
        "gradients_bytes": memory.gradients_bytes,
        "optimizer_bytes": memory.optimizer_bytes,
        "activations_bytes": memory.activations_bytes,
        "temporaries_bytes": memory.temporaries_bytes,
        "place": places(line_of(memory.site)),
        "timeline": [
            {
                "row": at.row,
                "bytes": at.live_bytes,
                "phase": PHASES[at.phase],
                "place": places(line_of(at.site)),
            }
            for at in memory.timeline
        ],
    }


def _baseline(entry: Entry, layers: list[editor.Layer]) -> editor.Baseline | None:
    """It also marks the layers that have changed."""
    if entry.baseline is None:
        return None
    comparison, places = entry.baseline.comparison, {layer["path"]: layer["place"] for layer in layers}
    for layer in layers if not comparison.obstacle else ():
        was = comparison.earlier.get(layer["path"])
        layer["earlier_flops"] = was and was.flops
    return {
        "label": entry.baseline.label,
        "obstacle": comparison.obstacle,
        "growth": cast(editor.Growth, {name: comparison.growth(name) for name in FIGURES}),
        "changes": [
            {
                "status": change.status,
                "label": change.label,
                "description": change.description,
                "times": change.times,
                "params": change.params,
                "flops": change.flops,
                "place": places.get(change.path) if change.status != "removed" else None,
            }
            for change in comparison.changes
        ],
    }


def view(document: Document, entry: Entry, documents: Mapping[str, Document]) -> editor.View:
    """After a failure it has the last figures that were whole, marked stale."""
    failure, shown = entry.result.failure, entry.earlier or entry
    model, places = shown.model, _Locator(shown, documents)
    figures, scenario, measurement = (
        model.figures if model.ok else None,
        entry.result.scenario,
        model.measurement,
    )
    definitions = {
        d.name: d for d in (*document.classes, *(document.outline.factories if document.outline else ()))
    }
    lines = {
        name: (document.line_of(definition) or definition.line) - 1
        for name, definition in definitions.items()
    }
    names = dict.fromkeys(other.result.anchor or other.result.name for other in document.everything())
    failed_at = (failure.file, failure.line) if failure and failure.file and failure.line else None
    plain: editor.View = {
        "uri": document.uri,
        "name": entry.result.anchor or entry.result.name,
        "models": [{"name": name, "line": lines.get(name, 0)} for name in names],
        "stale": document.is_stale(shown),
        "status": "error" if failure else "ok",
        "error": {"message": failure.message, "place": _Locator(entry, documents)(failed_at)}
        if failure
        else None,
        "scenario": {
            "model": scenario.model,
            "input": scenario.input or "",
            "origin": scenario.origin,
            "shapes": lenses.input_shapes(entry),
        },
        "train": model.options.train,
        "precision": model.options.precision,
        "optimizer": model.options.optimizer,
        "target": {
            "name": model.target.name,
            "label": model.target.label,
            "peak_flops": model.target.peak_flops(_main_dtype(figures) if figures else "float32"),
            "bandwidth": model.target.bandwidth,
            "memory_bytes": model.target.memory_bytes,
        },
        "total": _cost(Cost()),
        "uncounted": [],
        "assumptions": [],
        "advice": [],
        "layers": [],
        "lines": [],
        "memory": None,
        "fit": None,
        "measurement": None,
        "baseline": None,
        "pinned": document.pinned,
    }
    if figures is None or model.fit is None:
        return plain
    layers = _layers(figures, places)
    if plain["name"] in lines:
        layers[0]["place"] = {"uri": document.uri, "line": lines[plain["name"]]}
    return {
        **plain,
        "total": _cost(figures.total),
        "uncounted": figures.uncounted,
        "assumptions": [{"message": message, "place": places(line)} for line, message in figures.assumptions],
        "advice": [
            {"message": advice.message(piece, model), "place": places(piece.line)}
            for piece in model.advice(document.settings.advice)
        ],
        "baseline": _baseline(shown, layers),
        "layers": layers,
        "lines": [
            {
                "place": places.now(line),
                "text": places.text(line),
                "calls": figures.of_line(line).calls,
                "cost": _cost(figures.of_line(line).cost),
                "own": _cost(figures.own_of_line(line)),
            }
            for line in sorted(figures.sites_by_line)
        ],
        "memory": _memory(figures, places),
        "fit": {"verdict": model.fit.verdict, "text": wording.fit(model)},
        "measurement": {
            "device": measurement.device,
            "runs": measurement.runs,
            "spread_s": measurement.spread_s,
            "notes": list(measurement.notes),
            "final": measurement.final,
            "stale": shown.measured_revision != document.revision or document.broken,
        }
        if measurement
        else None,
    }
