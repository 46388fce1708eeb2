"""A report as one HTML page, which has no script and loads nothing."""

from collections.abc import Iterator, Sequence
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from floplens.analysis.costs import Figures
from floplens.analysis.model import Model
from floplens.analysis.runs import Run
from floplens.render import runs, units, wording

MOST_LINES = 20
DEEPEST = 64
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def _tag(name: str, /, *content: Element | str, **attributes: str) -> Element:
    """All text goes through the tree, which escapes it."""
    element = Element(name, {key.rstrip("_").replace("_", "-"): value for key, value in attributes.items()})
    for part in content:
        if isinstance(part, Element):
            element.append(part)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + wording.printable(part)
        else:
            element.text = (element.text or "") + wording.printable(part)
    return element


def _row(label: Sequence[Element | str], cells: Sequence[str], share: float, depth: int = 0) -> Element:
    style = f"--share: {100 * share:.1f}%; padding-left: {0.5 + depth}rem"
    return _tag("tr", _tag("td", *label, style=style), *(_tag("td", cell) for cell in cells))


def _table(headings: Sequence[str], rows: Sequence[Element]) -> Element:
    return _tag("table", _tag("tr", *(_tag("th", heading) for heading in headings)), *rows, class_="figures")


def _facts(facts: Sequence[wording.Fact]) -> Element:
    return _tag("table", *(_tag("tr", _tag("th", name), _tag("td", value)) for name, value in facts))


def _layers(model: Model, figures: Figures) -> Element:
    total = figures.total.flops or 1
    rows = [
        _row(
            [name, " ", _tag("small", description), _tag("b", repeats)],
            cells,
            row.cost.flops / total,
            row.depth,
        )
        for row, _, name, description, repeats, cells in wording.layers(model, figures, DEEPEST)
    ]
    return _table(wording.headings(model), rows)


def _lines(model: Model, figures: Figures, base: str | None) -> Element:
    costs = [(figures.own_of_line(line), line) for line in figures.sites_by_line]
    total = figures.total.flops or 1
    rows = [
        _row(
            [wording.place(*line, base)],
            [
                units.shape(figures.of_line(line).shape or ()),
                str(figures.of_line(line).calls),
                units.brief(cost.flops),
                units.share(cost.flops, total),
                f"~{units.duration(cost.forecast_s)}",
            ],
            cost.flops / total,
        )
        for cost, line in sorted(costs, key=lambda pair: -pair[0].flops)[:MOST_LINES]
        if cost.flops
    ]
    return _table(["Line", "Output", "Runs", "Own FLOPs", "% FLOPs", f"On {model.target.label}"], rows)


def _memory(figures: Figures) -> Element:
    memory, end = figures.memory, len(figures.trace.rows.kernel) or 1
    steps = [
        (100 * at.row / end, 100 - 100 * at.live_bytes / (memory.peak_bytes or 1)) for at in memory.timeline
    ]
    outline = [(0.0, 100.0), *steps, (100.0, steps[-1][1] if steps else 100.0), (100.0, 100.0)]
    area = _tag("polygon", points=" ".join(f"{x:.2f},{y:.2f}" for x, y in outline))
    return _tag(
        "svg", area, viewBox="0 0 100 100", preserveAspectRatio="none", role="img", aria_label="Memory"
    )


def _model(model: Model, base: str | None) -> Iterator[Element]:
    scenario, figures = model.result.scenario, model.figures
    yield _tag("h1", model.result.name)
    yield _tag(
        "p",
        _tag("code", scenario.expression()),
        _tag("small", f" ({scenario.label}), {wording.mode(model)}"),
    )
    if figures is None or not model.ok:
        yield _tag("p", _tag("b", "No figures: "), wording.failure(model, base))
        return
    yield _facts([*wording.totals(model, figures, base), *wording.remarks(model, figures, base)])
    peak = _tag("small", f"from 0 to {units.size(figures.memory.peak_bytes)}, operator by operator")
    yield from (_tag("h2", "Memory over the step ", peak), _memory(figures))
    yield from (_tag("h2", "Costliest lines"), _lines(model, figures, base))
    yield from (
        _tag("h2", "Layers ", _tag("small", wording.SUMS)),
        _layers(model, figures),
    )


def render(models: Sequence[Model], base: str | None, run: Run | None = None) -> str:
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        _tag("meta", name="viewport", content="width=device-width"),
        _tag("title", f"FlopLens: {', '.join(model.result.name for model in models)}"),
        _tag("style", files(__package__).joinpath("page.css").read_text(encoding="utf-8")),
    )
    start = (
        [_tag("h1", "Dry run of ", _tag("code", str(run.launch.command))), _facts(runs.summary(run, base))]
        if run
        else []
    )
    body = _tag("body", *start, *(part for model in models for part in _model(model, base)))
    return f"<!DOCTYPE html>\n{tostring(_tag('html', head, body, lang='en'), 'unicode', method='html')}\n"
