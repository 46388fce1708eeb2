"""A report as CSV: one row for each model, layer and line, in base units."""

import csv
import io
from collections.abc import Iterator, Sequence
from typing import Any

from floplens.analysis.costs import REPORTED
from floplens.analysis.model import Model
from floplens.analysis.runs import Run
from floplens.render import document, runs, wording

COLUMNS = ["model", "kind", "name", "description", "calls", *REPORTED, "peak_bytes", "note"]


def _cell(value: Any) -> Any:
    """A spreadsheet would run a text that starts like a formula."""
    if not isinstance(value, str):
        return value
    line = wording.printable(value.replace("\n", " "))
    return f"'{line}" if line.lstrip().startswith(("=", "+", "-", "@")) else line


def _rows(model: Model, base: str | None) -> Iterator[dict[str, Any]]:
    plain, scenario = document.of_model(model), model.result.scenario
    remarks = wording.remarks(model, model.figures, base) if model.figures and model.ok else ()
    notes = [f"{scenario.origin} scenario, {wording.mode(model)}, on {model.target.label}."]
    notes += [f"{kind}: {message}" for kind, message in remarks if kind != "Advice"]
    notes += [f"Error: {wording.failure(model, base)}"] * (not model.ok)
    yield {
        "kind": "total",
        "description": scenario.expression(),
        **plain["total"],
        "peak_bytes": plain["memory"]["peak_bytes"],
        "note": " ".join(notes),
    }
    for layer in plain["layers"][1:]:
        yield {"kind": "layer", "name": layer["path"], **layer, **layer["cost"]}
    for line in plain["lines"]:
        note = f"Uncounted: {', '.join(line['uncounted'])}" if line["uncounted"] else ""
        name = wording.place(line["file"], line["line"], base)
        yield {"kind": "line", "name": name, "calls": line["calls"], **line["cost"], "note": note}


def render(models: Sequence[Model], base: str | None, run: Run | None = None) -> str:
    output = io.StringIO()
    # Every text is quoted, since where the separator is `;` an unquoted one could start a new cell.
    writer = csv.writer(output, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(COLUMNS)
    rows: list[dict[str, Any]] = []
    for name, note in runs.summary(run, base) if run else ():
        peak_bytes = run.memory.peak_bytes if run and name == "Verdict" else None
        rows.append({"kind": "run", "name": name, "peak_bytes": peak_bytes, "note": note})
    for model in models:
        name = ": ".join(filter(None, [model.result.stage, model.result.name]))
        rows += ({"model": name, **row} for row in _rows(model, base))
    writer.writerows([_cell(row.get(column)) for column in COLUMNS] for row in rows)
    return output.getvalue()
