"""A report as Markdown."""

from collections.abc import Iterator, Sequence

from floplens.analysis.model import Model
from floplens.analysis.runs import Run
from floplens.render import runs, wording
from floplens.render.exports.markup import code, escaped, table

MOST_LINES = 20


def _model(model: Model, depth: int | None, base: str | None) -> Iterator[str]:
    scenario, figures = model.result.scenario, model.figures
    yield f"## {code(model.result.name)}"
    yield f"{code(scenario.expression())} ({scenario.label}), {wording.mode(model)}"
    if figures is None or not model.ok:
        yield f"**No figures:** {code(wording.failure(model, base))}"
        return
    facts = (*wording.totals(model, figures, base), *wording.remarks(model, figures, base))
    yield table(["Total", ""], [[name, code(value)] for name, value in facts], left=2)
    layers = list(wording.layers(model, figures, depth))
    rows = [
        [
            code(path) + repeats,
            code(description),
            *(cell.replace("~", r"\~") for cell in cells),
        ]
        for _, path, _, description, repeats, cells in layers
    ]
    first, *rest = (escaped(wording.printable(heading)) for heading in wording.headings(model))
    yield table([first, "Kind", *rest], rows, left=3)
    if any(each.row.repeat > 1 for each in layers):
        yield f"{wording.SUMS}."
    if model.result.stage:
        headings, *lines = wording.costliest_lines(figures, MOST_LINES, base)
        cells = [
            [code(line), *(cell.replace("~", r"\~").replace("<", r"\<") for cell in rest)]
            for line, *rest in lines
        ]
        yield table([escaped(wording.printable(heading)) for heading in headings], cells, left=2)


def render(models: Sequence[Model], depth: int | None, base: str | None, run: Run | None = None) -> str:
    parts = [part for model in models for part in _model(model, depth, base)]
    if run is not None:
        facts = [[escaped(wording.printable(name)), code(value)] for name, value in runs.summary(run, base)]
        parts[:0] = [f"# Dry run of {code(str(run.launch.command))}", table(["Run", ""], facts, left=2)]
    return "\n\n".join(parts or ["No nn.Module class is defined here."]) + "\n"
