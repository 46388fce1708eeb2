"""A report as plain data: what `Report.to_dict()` returns."""

from collections.abc import Sequence
from typing import Any

from floplens.analysis import tree
from floplens.analysis.costs import Cost, Figures
from floplens.analysis.model import Model
from floplens.protocol.trace import PHASES
from floplens.render import advice
from floplens.source.classes import Definition

SCHEMA = 1


def _memory(model: Model, figures: Figures) -> dict[str, Any]:
    memory = figures.memory
    file, line = figures.trace.line_of(memory.site) or (None, None)
    return {
        "peak_bytes": memory.peak_bytes,
        **{f"{part}_bytes": nbytes for part, nbytes in memory.parts().items()},
        "host_peak_bytes": memory.host_peak_bytes,
        "peak_at": {"file": file, "line": line, "phase": PHASES[memory.phase]},
        "fit": model.fit and model.fit._asdict(),
        "largest_batch": model.largest_batch,
    }


def of_model(model: Model, with_lines: bool = True) -> dict[str, Any]:
    result, failure, figures = model.result, model.result.failure, model.figures
    scenario = result.scenario
    plain: dict[str, Any] = {
        "name": result.name,
        "status": "ok" if model.ok else "error",
        "error": failure and {"message": failure.message, "file": failure.file, "line": failure.line},
        "scenario": {
            "model": scenario.model,
            "input": scenario.input,
            "origin": scenario.origin,
            "method": scenario.method,
            "input_shapes": model.input_shapes,
            "setup": list(scenario.setup),
            "precision": scenario.precision,
            "sources": [{"file": source.file, "line": source.line} for source in scenario.sources],
        },
        "train": model.options.train,
        "precision": model.options.precision,
        "optimizer": model.options.optimizer,
        "target": model.target.name,
        "uncounted": [],
        "assumptions": [],
        "advice": [],
        # What ran before a failure is no total, and must not pass for one.
        "total": dict.fromkeys(Cost().to_dict()),
        "memory": {"peak_bytes": None},
        "measurement": model.measurement and model.measurement.to_dict(),
        "layers": [],
        "lines": [],
    }
    if figures is None or not model.ok:
        return plain
    layers = figures.trace.layers
    lines = ((line, figures.of_line(line)) for line in sorted(figures.sites_by_line) if with_lines)
    return plain | {
        "uncounted": figures.uncounted,
        "assumptions": [
            {"message": message, "file": line and line[0], "line": line and line[1]}
            for line, message in figures.assumptions
        ],
        "advice": [
            {
                "kind": piece.kind,
                "message": advice.message(piece, model),
                **dict(zip(("file", "line"), piece.line, strict=True)),
                "saved_s": piece.saved_s,
                "params": piece.params,
            }
            for piece in model.advice()
        ],
        "total": figures.total.to_dict(),
        "memory": _memory(model, figures),
        **{
            name: [trial._asdict() for trial in trials]
            for name in ("remedies", "sweep")
            if (trials := getattr(model, name))
        },
        "layers": [
            {
                "path": layers[row.layer].path,
                "type": layers[row.layer].type,
                "description": layers[row.layer].description,
                "calls": row.calls,
                "output_shapes": [list(shape) for shape in row.shapes],
                "buffer_elements": layers[row.layer].buffer_elements,
                "cost": row.cost.to_dict(),
            }
            for row in tree.rows(figures, with_hidden=True)
        ],
        "lines": [
            {
                "file": file,
                "line": line,
                "calls": own.calls,
                "uncounted": own.uncounted,
                "cost": own.cost.to_dict(),
            }
            for (file, line), own in lines
        ],
    }


def of_report(models: Sequence[Model], classes: Sequence[Definition]) -> dict[str, Any]:
    ran = {name for model in models if model.ok for name in model.result.covers}
    return {
        "schema": SCHEMA,
        "models": [of_model(model) for model in models],
        "classes": [
            {
                "name": cls.name.rpartition(".")[2],
                "line": cls.line,
                "status": "ok" if cls.name in ran else "error",
            }
            for cls in classes
        ],
    }
