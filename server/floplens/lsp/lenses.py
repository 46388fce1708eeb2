"""The lenses on scripts, classes, factories and the definitions of layers.

A row of them reads: a problem, the input, the figures, and then what can be run.
"""

import os
from collections.abc import Iterator, Sequence

from lsprotocol import types

from floplens.analysis.costs import Cost, Figures
from floplens.compare.changes import FIGURES
from floplens.config.settings import USUAL_METRICS
from floplens.lsp import annotations, labels
from floplens.lsp.annotations import Annotation
from floplens.lsp.document import Document, Entry, Instances
from floplens.render import runs, units
from floplens.source.scenario import GIVEN, GUESSED

PROFILE, EDIT_SCENARIO, SHOW_PANEL, COUNT = (
    f"floplens.{name}" for name in ("profile", "editScenario", "showPanel", "count")
)
ROW_CHARACTERS = 82
"""For all but the commands at a row's end. What does not fit is in the hover and the panel."""
INPUT_CHARACTERS = 26


def start_of(line: int) -> types.Range:
    return types.Range(types.Position(line - 1, 0), types.Position(line - 1, 0))


def _command(title: str, command: str, document: Document, name: str, **more: str) -> types.Command:
    return types.Command(
        labels.one_line(title, 220), command, arguments=[{"uri": document.uri, "name": name, **more}]
    )


def _time(document: Document, entry: Entry, cost: Cost, with_device: bool) -> str:
    stale = entry.measured_revision != document.revision and not document.is_stale(entry)
    return labels.time(cost, entry.model, with_device, stale)


def _room(*others: str) -> int:
    return ROW_CHARACTERS - sum(len(text) + len(" | ") for text in others if text)


def _joined(
    document: Document, entry: Entry, parts: dict[str, str], spare: Sequence[str] = (), *others: str
) -> str:
    """The `spare` parts give way to the `others` in its row, unless the user has chosen the figures."""
    spare = spare if tuple(document.settings.metrics) == USUAL_METRICS else ()
    return " | ".join(labels.fitted(parts, spare, _room(*others))) + " (stale)" * document.is_stale(entry)


def _problem(what: str, message: str, *others: str) -> str:
    return labels.one_line(f"{what}: {message}", max(_room(*others), 60))


def _shapes(shapes: Sequence[Sequence[int]]) -> str:
    texts = [units.shapes(shapes, most) for most in (3, 2, 1)]
    return next((text for text in texts if len(text) <= INPUT_CHARACTERS), texts[-1])


def _totals(document: Document, name: str, entry: Entry, scenario: str) -> Iterator[types.Command]:
    model, figures = entry.model, entry.model.figures
    assert figures is not None and model.fit is not None
    growths = {each: entry.baseline.comparison.growth(each) for each in FIGURES} if entry.baseline else {}
    if figures.total.measured_s is not None or not model.has_times:
        growths.pop("time", None)  # it is that of the forecast
    growths["memory"] = growths.get("peak", "")
    peak, time = f"peak {units.size(figures.memory.peak_bytes)}", _time(document, entry, figures.total, True)
    parts = labels.figures(figures.total, document.settings.metrics, peak, time, growths)
    largest, problem = model.largest_batch, ""
    if model.fit.verdict != "fits":
        problem = f"⚠ {model.fit.verdict.capitalize()}" + f", batch {largest} fits" * bool(largest)
        yield _command(problem, SHOW_PANEL, document, name)
    elif model.options.train and "memory" in parts:
        parts["fit"] = "fits" + f" up to batch {largest}" * bool(largest)
    parts["assumed"] = f"{len(figures.assumptions)} assumed" * bool(figures.assumptions)
    parts["baseline"] = f"no baseline {document.settings.baseline}" * bool(document.baseline_problem)
    if scenario:
        yield _command(scenario, EDIT_SCENARIO, document, name)
    mode = "Training: " * model.options.train
    spare = ["params", "time"] if problem else ["params", "memory"] if mode else ["memory", "params"]
    title = _joined(document, entry, parts, spare, problem, scenario, mode[:-3])
    yield _command(mode + title, SHOW_PANEL, document, name)


def input_shapes(entry: Entry) -> str:
    shapes = entry.model.input_shapes
    return units.shapes(shapes) or labels.one_line(entry.result.scenario.input or "no input", 40)


def _scenario_title(entry: Entry) -> str:
    scenario = entry.result.scenario
    if entry.result.failure and entry.result.failure.ours:
        return "Give it a scenario…"
    shapes = _shapes(entry.model.input_shapes) or labels.one_line(input_shapes(entry), INPUT_CHARACTERS)
    origin = labels.one_line(scenario.label_of_input, INPUT_CHARACTERS)
    return shapes + f" ({origin})" * (scenario.origin != GIVEN)


def _of_model(document: Document, name: str, entry: Entry) -> Iterator[types.Command]:
    failure, scenario = entry.result.failure, entry.result.scenario
    if failure is None and scenario.is_invented:
        names = ", ".join(each for each in scenario.ours if each != "input")
        yield _command(f"Give {labels.one_line(names, 50)} to see figures…", EDIT_SCENARIO, document, name)
        return
    title = _scenario_title(entry)
    if failure is None:
        yield from _totals(document, name, entry, title)
    elif (failure.ours or document.blames(entry)) and not entry.is_unfinished:
        problem = _problem("No figures yet" if failure.ours else "⚠ Fails", failure.message, title)
        yield _command(problem, SHOW_PANEL, document, name)
        yield _command(title, EDIT_SCENARIO, document, name)
    elif entry.earlier is not None:
        yield from _totals(document, name, entry.earlier, _scenario_title(entry.earlier))
    else:
        yield _command("No figures yet", SHOW_PANEL, document, name)
        if not entry.is_unfinished:
            yield _command(title, EDIT_SCENARIO, document, name)


def _part(
    document: Document, name: str, inner: Instances, whole: str, before: str
) -> tuple[str, dict[str, str]]:
    """The title for a class's layers in a larger model, and where a click on it leads."""
    entry, figures, layers = inner
    cost = figures.of_layers(layers)
    growths = entry.baseline.of_class(name, cost) if entry.baseline else None
    parts = labels.figures(cost, document.settings.metrics, "", _time(document, entry, cost, False), growths)
    share = f"{units.share(cost.flops, figures.total.flops)} of {labels.one_line(whole, 20)}'s"
    parts["flops"] = f"{parts['flops']}, {share}" if "flops" in parts else f"{share} FLOPs"
    parts["count"] = f"all {len(layers)}" * (len(layers) > 1)
    return _joined(document, entry, parts, ["params"], before), {"path": figures.trace.layers[layers[0]].path}


def _of_instances(document: Document, name: str, inner: Instances) -> Iterator[types.Command]:
    entry, figures, layers = inner
    scenario = entry.result.scenario
    if scenario.is_invented:
        yield from _of_model(document, entry.result.anchor or name, entry)
    elif layers == [0]:
        title = f"{labels.one_line(scenario.model, INPUT_CHARACTERS)}: {_scenario_title(entry)}"
        yield from _totals(document, name, entry, title)
    else:
        shapes = _shapes(figures.calls_by_layer[layers[0]][0].inputs) or "input"
        shapes += " (guessed)" * (scenario.origin == GUESSED)
        title, place = _part(document, name, inner, entry.result.anchor or entry.result.name, shapes)
        yield _command(shapes, EDIT_SCENARIO, document, name)
        yield _command(title, SHOW_PANEL, document, name, **place)


def _in_run(document: Document, name: str, inner: Instances) -> types.Command:
    entry, stage = inner.entry, inner.entry.result.anchor
    where = f"{stage} of {os.path.basename(document.dry_run.script)}"
    where += " (guessed batch)" * bool(entry.run and entry.run.result.is_guessed)
    title, place = _part(document, name, inner, "the step", where)
    return _command(f"{where}: {title}", SHOW_PANEL, document, stage, **place)


def _of_run(document: Document) -> Iterator[types.Command]:
    """They stand at the top of a script, and of each file that shows its figures."""
    shown, stages = document.dry_run, document.stages
    is_its_script = shown.script == document.path

    def command(title: str, name: str) -> types.Command:
        return types.Command(title, f"floplens.{name}", arguments=[{"uri": document.uri}])

    if stages and (run := stages[0].run) is not None:
        first, owner = stages[0], "" if is_its_script else f"Dry run of {os.path.basename(shown.script)}: "
        commands = "▶ Dry run | Arguments…" * is_its_script
        if run.failure is not None and not run.result.is_guessed:
            parts = {"problem": _problem("⚠ Fails", run.failure.message, owner, commands)}
        else:
            assert first.model.figures is not None
            total = first.model.figures.total
            time = labels.at_least(total, f"~{units.duration(total.forecast_s)}")
            stage = f"{first.result.anchor.lower()} {time if first.model.has_times else labels.NO_TIME}"
            verdict = runs.verdict(run)
            if len(verdict) > _room(owner, stage, "▶ Dry run" * is_its_script):
                verdict = runs.verdict(run, with_sizes=False)
            parts = {"verdict": verdict, "stage": stage}
        yield _command(owner + _joined(document, first, parts), SHOW_PANEL, document, first.result.anchor)
    if is_its_script or (not stages and document.outline and document.outline.is_script):
        yield command("Dry run…" if is_its_script and shown.activity else "▶ Dry run", "dryRun")
        yield command("Arguments…", "changeDryRun")
    if stages:
        yield command("Clear", "clearDryRun")


def _of_class(document: Document, name: str, busy: bool) -> Iterator[types.Command]:
    if in_run := document.instances(name, document.stages):
        yield _in_run(document, name, in_run)
        return
    own, inner = document.anchored(name), document.instances(name)
    if own:
        yield from _of_model(document, name, own[0])
    elif inner:
        yield from _of_instances(document, name, inner)
    elif busy:
        yield _command("Counting…", SHOW_PANEL, document, name)
    elif failed := next((entry for entry in document.entries if not entry.model.ok), None):
        failure = failed.result.failure
        is_told = failure and not failed.is_unfinished and (failure.ours or document.blames(failed))
        offer = "Give it a scenario…"
        title = _problem("No figures", failure.message, offer) if failure and is_told else "No figures yet"
        yield _command(title, SHOW_PANEL, document, name)
        yield _command(offer, EDIT_SCENARIO, document, name)
    if not busy and document.counted_revision != document.revision and not document.broken:
        yield _command(
            "Count" if document.allowed else "Count (runs this file's definitions)", COUNT, document, name
        )


def of_factory(document: Document, name: str, part: str) -> types.Command:
    """Its row has two lenses before its figures are known, so the second stands for all after the first."""
    entry = next(iter(document.anchored(name)), None)
    if entry is None and part == "first":
        return _command("input", EDIT_SCENARIO, document, name)
    if entry is None:
        counts = document.allowed and document.settings.count_on != "command"
        return _command("Counting…" if counts else "Count", SHOW_PANEL if counts else COUNT, document, name)
    first, *rest = _of_model(document, name, entry)
    if part == "first":
        return first
    title = " | ".join(each.title for each in rest) or "Show panel"
    return _command(title, rest[0].command if rest else SHOW_PANEL, document, name)


def _has_finished(figures: Figures, layers: list[int]) -> bool:
    return all(any(call.outputs for call in figures.calls_by_layer.get(at, ())) for at in layers)


def layer_title(document: Document, annotation: Annotation) -> str | None:
    """None for layers with neither parameters nor MACs."""
    entry, figures, line = annotation
    layers = figures.definitions[line]
    cost = figures.of_layers(layers)
    if not cost.params and not cost.macs:
        return None
    if not any(layer in figures.calls_by_layer for layer in figures.beneath(layers)):
        read = {number for site in figures.trace.sites for number in site.parameters}
        used = any(not read.isdisjoint(figures.trace.layers[at].parameters) for at in figures.beneath(layers))
        why = (
            "its work is on the line that uses them"
            if used
            else "not called"
            if entry.model.ok
            else "not reached"
        )
        return _joined(document, entry, {"params": f"{units.count(cost.params)} params", "why": why})
    if not entry.model.ok and not cost.output_bytes and not cost.flops:
        why = "fails" if document.blames(entry) else "not reached"
        return _joined(document, entry, {"why": why, "params": f"{units.count(cost.params)} params"})
    metrics = [
        m for m in document.settings.metrics if m != "macs" or "flops" not in document.settings.metrics
    ]
    memory = f"out {units.size(cost.output_bytes)}" if cost.output_bytes else ""
    growths = entry.baseline.of_definition(figures, layers) if entry.baseline else {}
    parts = labels.figures(cost, metrics, memory, _time(document, entry, cost, False), growths)
    parts["new"] = "new" * (growths is None)
    parts["count"] = f"all {len(layers)}" * (len(layers) > 1)
    parts["failure"] = "work up to the failure" * (not entry.model.ok and not _has_finished(figures, layers))
    return _joined(document, entry, parts, ["memory"])


def lenses(document: Document, busy: bool) -> Iterator[types.CodeLens]:
    yield from (types.CodeLens(start_of(1), command) for command in _of_run(document))
    for cls in document.classes:
        line = document.line_of(cls)
        if line is not None and (cls.certain or document.counted_revision >= 0 or not busy):
            row = *_of_class(document, cls.name, busy), _command("▶ Profile", PROFILE, document, cls.name)
            yield from (types.CodeLens(start_of(line), command) for command in row)
    # A class's further scenarios stand on their comments.
    for entry in document.entries:
        name, line = entry.result.anchor, entry.result.scenario.line
        if line and entry is not document.anchored(name)[0] and document.outline:
            own = [s.line for owner, s in document.outline.comments.scenarios if owner == name]
            at = document.anchored(name).index(entry)
            if at < len(own) and not document.broken:
                yield from (
                    types.CodeLens(start_of(own[at]), command) for command in _of_model(document, name, entry)
                )
    # In a script without classes, the dry run has the model's real figures.
    has_factories = document.classes or not document.stages
    headed: set[int] = set()
    for factory in document.outline.factories if document.outline and has_factories else ():
        if (line := document.line_of(factory)) is not None:
            headed.add(line)
            # The editor resolves only the lenses on the screen, and that is when a factory is traced.
            for part in ("first", "rest"):
                yield types.CodeLens(
                    start_of(line), data={"uri": document.uri, "name": factory.name, "part": part}
                )
            yield types.CodeLens(start_of(line), _command("▶ Profile", PROFILE, document, factory.name))
    if document.settings.layer_figures == "lens":
        for line, annotation in sorted(annotations.definitions(document).items()):
            if line not in headed and (title := layer_title(document, annotation)):
                result, layer = annotation.entry.result, annotation.figures.definitions[annotation.line][0]
                path = annotation.figures.trace.layers[layer].path
                yield types.CodeLens(
                    start_of(line),
                    _command(title, SHOW_PANEL, document, result.anchor or result.name, path=path),
                )
