"""A model as the side panel gets it. Its lines count from 0, as LSP's do."""

from collections import Counter
from typing import cast

from floplens.analysis import tree
from floplens.analysis.costs import Cost, Figures
from floplens.analysis.runs import Run
from floplens.compare.baseline import Baseline
from floplens.compare.changes import FIGURES
from floplens.hardware.calibration import Uncalibrated
from floplens.lsp import lenses, shares
from floplens.lsp.document import Document, Entry
from floplens.lsp.places import Places
from floplens.protocol import editor
from floplens.protocol.trace import PHASES
from floplens.render import advice, runs, units, wording

MOST_LAYERS = 3000
"""Beyond it, repeated layers are sent only as their sums."""
MOST_CHANGES = 1000


def _cost(cost: Cost, figures: Figures | None) -> editor.Cost:
    is_provisional = figures is not None and isinstance(figures.target, Uncalibrated)
    return cast(editor.Cost, cost.to_dict() | ({"forecast_s": None} if is_provisional else {}))


def _main_dtype(figures: Figures) -> str:
    flops: Counter[str] = Counter()
    for number, count in figures.kernel_runs.items():
        flops[figures.trace.kernels[number].dtype] += count * figures.trace.kernels[number].work.flops
    return max(flops, key=flops.__getitem__, default="float32")


def _layers(figures: Figures, places: Places, baseline: Baseline | None) -> list[editor.Layer]:
    trace, made = figures.trace, list[editor.Layer]()
    rows = tree.folded(figures) if len(trace.layers) > MOST_LAYERS else tree.rows(figures)
    for row in rows:
        layer = trace.layers[row.layer]
        parent = trace.layers[rows[row.parent].layer] if row.parent >= 0 else None
        # Of a container's lines, the last is where the container is made, and not the layer.
        is_listed = parent is not None and layer.made_at and layer.made_at[-1] in parent.made_at
        made_at = layer.made_at[:1] if is_listed else layer.made_at[-1:]
        built = next(((trace.files[file], line) for file, line in made_at), None)
        name = layer.path.removeprefix(parent.path if parent else "").lstrip(".") or layer.type
        made.append(
            {
                "path": layer.path,
                "name": name,
                "description": layer.description,
                "parent": row.parent,
                "calls": row.calls,
                "cost": _cost(row.cost, figures),
                "shape": units.shapes(row.shapes),
                "place": places(built) or (made[row.parent]["place"] if parent else None),
                "repeat": 1 if row.members else row.repeat,
            }
        )
        if row.members:
            made[-1]["folded"] = {"siblings": row.repeat, "members": len(row.members)}
            if row.repeat > 1:
                made[-1]["name"] += "–" + trace.layers[row.members[row.repeat - 1]].path.rpartition(".")[2]
        if baseline and not baseline.comparison.obstacle:
            were = (baseline.comparison.earlier.get(trace.layers[n].path) for n in row.members or [row.layer])
            flops = [was.flops for was in were if was]
            made[-1]["earlier_flops"] = sum(flops) if flops else None
    return made


def _memory(figures: Figures, places: Places) -> editor.Memory:
    memory, line_of = figures.memory, figures.trace.line_of
    return {
        "peak_bytes": memory.peak_bytes,
        "weights_bytes": memory.weights_bytes,
        "inputs_bytes": memory.inputs_bytes,
        "gradients_bytes": memory.gradients_bytes,
        "optimizer_bytes": memory.optimizer_bytes,
        "cache_bytes": memory.cache_bytes,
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


def _baseline(document: Document, entry: Entry, layers: list[editor.Layer]) -> editor.Baseline | None:
    if entry.baseline is None:
        nothing = cast(editor.Growth, dict.fromkeys(FIGURES, ""))
        label, problem = document.settings.baseline, document.baseline_problem
        return {"label": label, "obstacle": problem, "growth": nothing, "changes": []} if problem else None
    comparison, places = entry.baseline.comparison, {layer["path"]: layer["place"] for layer in layers}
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
            for change in comparison.changes[:MOST_CHANGES]
        ],
    }


def _run(run: Run, entry: Entry, places: Places) -> editor.ShownRun:
    base, has_figures = run.launch.folder, run.fit is not None
    own = (each for each in run.stages if each.model.result.trace is entry.result.trace)
    return {
        "script": places.now((run.launch.path, 1))["uri"],
        "command": str(run.launch.command),
        "rate": next((runs.rate(e) for e in own if e.model.has_times), ""),
        "facts": [{"name": name, "text": text} for name, text in runs.facts(run, base)],
        "place": places(runs.line_of(run, run.overflow or run.memory)) if has_figures else None,
        "doubts": [{"message": message, "place": places(line)} for line, message in run.doubts]
        if (run.stages and not run.failure) or run.result.is_guessed
        else [],
        "arguments": run.launch.command.numbered_arguments,
    }


def view(document: Document, entry: Entry) -> editor.View:
    """After a failure it has the last figures that were whole, marked stale."""
    failure, shown = entry.result.failure, entry.earlier or entry
    model, places = shown.model, Places(document, shown)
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
    others = sorted(document.stages, key=lambda e: e.result.anchor) if entry.run else document.everything()
    names = dict.fromkeys(other.result.anchor or other.result.name for other in others)
    own_places = Places(document, entry)
    failed_at = (failure.file, failure.line) if failure and failure.file and failure.line else None
    plain: editor.View = {
        "uri": document.uri,
        "name": entry.result.anchor or entry.result.name,
        "models": [{"name": name, "line": lines.get(name, 0)} for name in names],
        "stale": document.is_stale(shown),
        "status": "error" if failure else "ok",
        "error": {"message": failure.message, "place": own_places(failed_at)} if failure else None,
        "origins": [
            {"message": note, "place": own_places((file, line))}
            for file, line, note in (failure.related if failure else ())
        ],
        "scenario": {
            "model": scenario.model,
            "input": scenario.input or "",
            "origin": scenario.origin,
            "label": scenario.label_of_input,
            "shapes": lenses.input_shapes(entry),
            "preparation": wording.preparation(entry.model),
            "sources": [{"message": s.text, "place": own_places((s.file, s.line))} for s in scenario.sources],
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
            "is_calibrated": model.has_times,
        },
        "total": _cost(Cost(), None),
        "yardstick": shares.yardstick(document, shown),
        "uncounted": [],
        "assumptions": [],
        "advice": [],
        "layers": [],
        "lines": [],
        "memory": None,
        "fit": None,
        "sureness": None,
        "measurement": None,
        "baseline": None,
        "pinned": document.pinned,
        "run": _run(entry.run, entry, own_places) if entry.run else None,
    }
    if entry.run and entry.run.fit:
        plain["fit"] = {
            "verdict": entry.run.fit.verdict,
            "text": runs.verdict(entry.run),
            "details": "",
            "largest_batch": None,
        }
    if entry.run and entry.run.failure and not failure:
        absent = entry.run.failure
        plain["error"] = {
            "message": absent.message,
            "place": own_places((absent.file, absent.line) if absent.file and absent.line else None),
        }
    if figures is None or model.fit is None:
        return plain
    layers = _layers(figures, places, shown.baseline)
    if plain["name"] in lines:
        layers[0]["place"] = document.file_line(lines[plain["name"]])
    return {
        **plain,
        "total": _cost(figures.total, figures),
        "uncounted": figures.uncounted,
        "assumptions": [{"message": message, "place": places(line)} for line, message in figures.assumptions],
        "advice": [
            {"message": advice.message(piece, model), "place": places(piece.line)}
            for piece in model.advice(document.settings.advice)
        ],
        "baseline": _baseline(document, shown, layers),
        "layers": layers,
        "lines": [
            {
                "place": places.now(line),
                "text": places.text(line),
                "calls": figures.of_line(line).calls,
                "cost": _cost(figures.of_line(line).cost, figures),
                "own": _cost(figures.own_of_line(line), figures),
            }
            for line in sorted(figures.sites_by_line)
        ],
        "memory": _memory(figures, places),
        "fit": plain["fit"]
        if entry.run
        else {
            "verdict": model.fit.verdict,
            "text": wording.verdict(model),
            "details": wording.allowances(model.fit),
            "largest_batch": model.largest_batch,
        },
        "sureness": {"brief": wording.sureness_in_brief(figures), "text": wording.sureness(figures)}
        if model.has_times and figures.total.forecast_s
        else None,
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
