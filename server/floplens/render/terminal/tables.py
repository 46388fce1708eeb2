"""A report as rich tables. The user's words go in as `Text`, so that none is read as markup."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from floplens.analysis.costs import Figures
from floplens.analysis.model import Model, Planning, Trial
from floplens.analysis.runs import Run
from floplens.protocol.graph_breaks import Explanation, Explanations
from floplens.render import graph_breaks, plans, runs, units, wording
from floplens.render.wording import Fact, place
from floplens.source.scenario import GUESSED

EMPHASISED_SHARE = 0.1
WIDE = 100
MOST_LINES = 8
_ONLY_WHEN_WIDE = ("MACs", "Traffic")


def plain(words: object, style: str = "") -> Text:
    return Text(wording.printable(words), style)


@dataclass
class _Layers:
    model: Model
    figures: Figures
    depth: int | None

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Table]:
        figures, (first, *rest) = self.figures, wording.headings(self.model)
        shown = [options.max_width >= WIDE or heading not in _ONLY_WHEN_WIDE for heading in rest]
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
        for heading in (first, rest[0]):
            table.add_column(heading, overflow="fold")
        for heading in compress(rest[1:], shown[1:]):
            table.add_column(
                plain(heading.replace("Measured on ", "Measured on\n")), justify="right", no_wrap=True
            )
        for row, _, name, description, repeats, cells in wording.layers(self.model, figures, self.depth):
            label = plain("  " * max(row.depth - 1, 0) + name)
            label.append_text(plain(" " * bool(row.depth) + description, "dim" if row.depth else "bold"))
            label.append(repeats, "cyan")
            is_leaf = not figures.trace.layers[row.layer].children
            costly = is_leaf and row.cost.flops >= EMPHASISED_SHARE * figures.total.flops > 0
            styles = ("bold yellow" if costly and heading == "% FLOPs" else "" for heading in rest)
            table.add_row(label, *compress(map(Text, cells, styles), shown))
        yield table


@dataclass
class _Code:
    """Its lines are not folded, so that it can be pasted."""

    text: str

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        yield Segment(wording.printable(self.text) + "\n")


def _facts(facts: Iterable[Fact], remarks: Iterable[Fact]) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for name, value in facts:
        grid.add_row(plain(name), plain(value))
    for name, value in remarks:
        grid.add_row(Text(name, "yellow"), plain(value))
    return grid


def _footer(model: Model, figures: Figures) -> Table:
    return _facts(wording.totals(model, figures), wording.remarks(model, figures))


def _trials(heading: str, trials: Sequence[Trial], model: Model) -> Table:
    table = Table(heading, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    saves = heading == "Remedy"
    for title in (
        "FLOPs",
        "Time" if heading == "GPU" else f"On {model.target.label}",
        "Peak",
        "Saves" * saves,
    ):
        table.add_column(plain(title), justify="right", no_wrap=True)
    table.add_column("Fit", overflow="fold")
    for label, _, flops, peak, saved, seconds, verdict, error in trials:
        if flops is None or peak is None or saved is None or seconds is None:
            table.add_row(label, "", "", "", "", plain(error, "dim"))
        else:
            figures = (
                units.brief(flops),
                f"~{units.duration(seconds)}",
                units.size(peak),
            )
            table.add_row(label, *figures, units.size(saved) if saves else "", verdict)
    return table


def _planning(planning: Planning, model: Model) -> Iterator[RenderableType]:
    yield from ("", plain(plans.verdict(planning, model), f"bold {'green' if planning.best else 'red'}"), "")
    table = Table(plans.HEADINGS[0], box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in plans.HEADINGS[1:]:
        table.add_column(heading, justify="right", no_wrap=True)
    for plan in planning.plans:
        if plan.error is None:
            table.add_row(plan.label, *plans.cells(plan), style="" if plan.verdict == "fits" else "dim")
    yield from (table, Text(plans.KEY, "dim"), "") if table.rows else ()
    failed = [("Failed", f"{plan.label}: {plan.error}") for plan in planning.plans if plan.error]
    yield _facts((), [*failed, *(("Assumed", each) for each in planning.assumptions)])
    if code := plans.code(planning, model):
        yield from ("", _Code(code))


def _explanation(explained: Explanation) -> Iterator[RenderableType]:
    colour = "red" if explained.failure else "green" if graph_breaks.is_whole(explained) else "yellow"
    yield from ("", plain(graph_breaks.verdict(explained), f"bold {colour}"))
    if explained.breaks:
        yield _facts([(place(*each.line), graph_breaks.message(each)) for each in explained.breaks], ())


def _model(model: Model, depth: int | None) -> Iterator[RenderableType]:
    result = model.result
    yield Text.assemble(plain(result.name, "bold"), f"  {wording.mode(model)}")
    yield Text.assemble(plain(result.scenario.expression(), "cyan"), (f"  ({result.scenario.label})", "dim"))
    for source in result.scenario.sources:
        yield plain(f"  from {place(source.file, source.line)}: {source.text[:WIDE]}", "dim")
    if failure := result.failure:
        yield Text.assemble(
            ("No figures: " if failure.ours else "Error: ", "bold red"),
            plain(wording.failure(model)),
        )
        yield from (plain(f"  {place(file, line)}: {note}", "dim") for file, line, note in failure.related)
        if failure.ours:
            yield plain("The scenario is our own guess. Correct it in a comment above the class:", "dim")
            yield from (plain(f"  {line}") for line in result.scenario.comment_lines())
    elif model.planning is not None:
        yield from _planning(model.planning, model)
    elif model.figures is not None:
        yield from ("", _Layers(model, model.figures, depth), "", _footer(model, model.figures))
        for heading, trials in (("Remedy", model.remedies), ("Sweep", model.sweep)):
            yield from ("", _trials(heading, trials, model)) if trials else ()
    if model.graph_breaks is not None:
        yield from _explanation(model.graph_breaks)


def _side_by_side(models: Sequence[Model]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    table.add_column("Model", overflow="fold")
    for title in ("Input", "Params", "MACs", "FLOPs", "Peak", f"On {models[0].target.label}"):
        table.add_column(plain(title), justify="right")
    for model in models:
        if model.ok and model.figures is not None:
            total, scenario = model.figures.total, model.result.scenario
            cells = (
                scenario.model + " (guessed)" * (scenario.origin == GUESSED),
                units.shapes(model.input_shapes, 1),
                units.count(total.params),
                *("≥" * bool(total.uncounted) + units.brief(n) for n in (total.macs, total.flops)),
                units.size(model.figures.memory.peak_bytes),
                f"~{units.duration(total.forecast_s)}",
            )
            table.add_row(*map(plain, cells))
    return table


def render(models: Sequence[Model], depth: int | None) -> RenderableType:
    parts = [part for at, model in enumerate(models) for part in (*[""] * bool(at), *_model(model, depth))]
    if sum(model.ok and not model.planning for model in models) > 1:
        parts += ["", _side_by_side(models)]
    return Group(*parts) if parts else Text("No nn.Module class is defined here.")


def _run(run: Run, depth: int | None, explained: Explanations | None) -> Iterator[RenderableType]:
    yield Text.assemble(("Dry run  ", "bold"), plain(run.launch.command, "cyan"))
    if run.failure is not None:
        yield Text.assemble(("Error: ", "bold red"), plain(runs.failure(run)))
        yield from (
            plain(f"  {place(file, line)}: {note}", "dim") for file, line, note in run.failure.related
        )
        yield from (plain(f"  called from {place(*line)}", "dim") for line in run.failure.callers[::-1])
    if run.fit is not None:
        colour = {"fits": "green", "does not fit": "red"}.get(run.fit.verdict, "yellow")
        yield from (
            "",
            plain(runs.verdict(run), f"bold {colour}"),
            "",
            _facts(runs.facts(run), runs.remarks(run)),
        )
    if explained is not None:
        yield from (part for each in explained.compiled for part in _explanation(each))
        yield from ("", plain(remark, "bold")) if (remark := graph_breaks.remark(explained)) else ()
    if run.on_other_gpus:
        yield from ("", _trials("GPU", run.on_other_gpus, run.stages[0].model))
    if run.remedies:
        yield from ("", _trials("Remedy", run.remedies, run.stages[0].model))
    for each in run.stages if depth != 0 else ():
        heading = Text.assemble(plain(each.model.result.name, "bold"), f"  {wording.mode(each.model)}")
        yield from ("", heading, "", _Layers(each.model, each.figures, depth), "", _lines(each.figures))
        yield from ("", _footer(each.model, each.figures))


def _lines(figures: Figures) -> Table:
    headings, *rows = wording.costliest_lines(figures, MOST_LINES)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for at, heading in enumerate(headings):
        table.add_column(plain(heading), justify="right" if at > 1 else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    return table


def render_run(run: Run, depth: int | None, explained: Explanations | None = None) -> RenderableType:
    """A depth of 0 leaves the stages' tables out."""
    return Group(*_run(run, depth, explained))


def console(**options: Any) -> Console:
    """As wide as the terminal; in a pipe or a notebook, wide enough not to wrap."""
    made = Console(highlight=False, **options)
    if not made.is_terminal and "COLUMNS" not in os.environ:
        made.width = 160
    return made


def as_text(report: RenderableType) -> str:
    quiet = console(color_system=None, force_terminal=False, force_jupyter=False)
    with quiet.capture() as captured:
        quiet.print(report)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())
