"""A report as Markdown."""

from collections.abc import Iterator, Sequence

from floplens.analysis.model import Model
from floplens.render import wording
from floplens.render.exports.markup import code, escaped, table


def _model(model: Model, depth: int | None, base: str | None) -> Iterator[str]:
    scenario, figures = model.result.scenario, model.figures
    yield f"## {code(model.result.name)}"
    yield f"{code(scenario.expression())} ({scenario.origin}), {wording.mode(model)}"
    if figures is None or not model.ok:
        yield f"**No figures:** {code(wording.failure(model, base))}"
        return
    facts = (*wording.totals(model, figures, base), *wording.remarks(model, figures, base))
    yield table(["Total", ""], [[name, code(value)] for name, value in facts], left=2)
    rows = [
        [
            code(figures.trace.layers[row.layer].path) + repeats,
            code(description),
            *(cell.replace("~", r"\~") for cell in cells),
        ]
        for row, _, description, repeats, cells in wording.layers(model, figures, depth)
    ]
    first, *rest = (escaped(wording.printable(heading)) for heading in wording.headings(model))
    yield table([first, "Kind", *rest], rows, left=3)


def render(models: Sequence[Model], depth: int | None, base: str | None) -> str:
    parts = [part for model in models for part in _model(model, depth, base)]
    return "\n\n".join(parts or ["No nn.Module class is defined here."]) + "\n"
