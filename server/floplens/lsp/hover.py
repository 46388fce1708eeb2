"""The breakdown that a hover gives for a class, a layer or a line."""

from collections.abc import Sequence
from urllib.parse import quote

from floplens.analysis import confidence
from floplens.analysis.costs import Cost, Figures
from floplens.compare.changes import show
from floplens.lsp import annotations, labels
from floplens.lsp.annotations import Annotation
from floplens.lsp.document import Document, Entry
from floplens.lsp.labels import markdown
from floplens.lsp.places import Places
from floplens.protocol.trace import PHASES
from floplens.render import runs, units, wording
from floplens.source.text import line_name

Rows = list[tuple[str, str]]


def _rows(entry: Entry, cost: Cost, total: Cost | None) -> Rows:
    def share(figure: str, what: str) -> str:
        whole = getattr(total, figure) if total and total is not cost else 0
        return f" · {units.share(getattr(cost, figure), whole)} of {what}" if whole else ""

    arithmetic = [
        units.quantity(*figure)
        for figure in ((cost.flops, "FLOPs"), (cost.macs, "MACs"), (cost.madds, "MAdds"))
    ]
    frozen = (
        f" ({units.count(cost.trainable_params)} trainable)" if cost.trainable_params != cost.params else ""
    )
    dmas = " · ".join(
        f"{part} {units.count(getattr(cost, f'dma_{part}'))}" for part in ("input", "weights", "output")
    )
    rows = [("Arithmetic", labels.at_least(cost, " · ".join(arithmetic)) + share("flops", "all FLOPs"))]
    if cost.backward_flops:
        time = f", ~{units.duration(cost.backward_s)}" * entry.model.has_times
        rows.append(("Backward", f"{units.quantity(cost.backward_flops, 'FLOPs')} of that{time}"))
    if cost.params:
        rows.append(
            ("Weights", f"{units.count(cost.params)} params{frozen} · {units.size(cost.weight_bytes)}")
        )
    if cost.input_bytes:
        rows.append(("Input", units.size(cost.input_bytes)))
    if cost.output_bytes:
        elements = f" · {units.count(cost.output_elements)} elements" if cost.output_elements else ""
        rows.append(("Output", units.size(cost.output_bytes) + elements))
    rows.append(("Traffic", f"{units.size(cost.bytes_read)} read · {units.size(cost.bytes_written)} written"))
    rows.append(("DMAs", f"{units.count(cost.dmas)}: {dmas}"))
    if not entry.model.has_times:
        rows.append(("Forecast", "None until the target is calibrated"))
    elif cost.forecast_s:
        time = f"~{units.duration(cost.forecast_s)} on {markdown(entry.model.target.label)}"
        low_s, high_s = confidence.range_of(confidence.KERNEL, cost.forecast_s, entry.model.target)
        is_ranged = total not in (None, cost) and cost.bound != "launches"
        likely = f" · likely {wording.span(low_s, high_s)}" if low_s and high_s and is_ranged else ""
        rows.append(("Forecast", f"{time}, bound by {cost.bound}{likely}" + share("forecast_s", "the time")))
    if cost.communication_s and entry.model.has_times:
        rows.append(("Communication", wording.hiding(cost.communication_s, cost.exposed_s)))
    if cost.waiting_s and entry.model.has_times:
        rows.append(("Waiting", f"~{units.duration(cost.waiting_s)} for other ranks"))
    if cost.measured_s is not None and entry.model.measurement:
        time = f"{units.duration(cost.measured_s)} on {markdown(entry.model.measurement.device)}"
        rows.append(("Measured", time + share("measured_s", "the time")))
    return rows


def _page(document: Document, entry: Entry, title: str, rows: Rows, notes: Sequence[str]) -> str:
    notes = list(notes)
    if entry.run is not None:
        notes.append(f"{entry.result.anchor}, in the dry run of {entry.run.launch.command}")
    if document.is_stale(entry):
        notes.append("Stale: these figures are from before the last edit.")
    elif entry.model.measurement and entry.measured_revision != document.revision:
        notes.append("The measured time is from before the last edit.")
    table = "\n".join(
        [f"| FlopLens | {title} |", "|:--|:--|", *(f"| {name} | {value} |" for name, value in rows)]
    )
    return "\n\n".join([table, *map(markdown, dict.fromkeys(notes))])


def _uncounted(names: Sequence[str]) -> list[str]:
    return [f"Not counted, for lack of a formula: {', '.join(names)}"] if names else []


def _of_layers(document: Document, entry: Entry, figures: Figures, layers: Sequence[int]) -> str:
    first, cost = figures.trace.layers[layers[0]], figures.of_layers(layers)
    calls = [call for layer in layers for call in figures.calls_by_layer.get(layer, ())]
    title = f"{markdown(first.path)} {markdown(first.description)}" + f", and {len(layers) - 1} more" * (
        len(layers) > 1
    )
    rows: Rows = []
    if calls:
        times = f" (the first of {len(calls)} calls; the figures are their sum)" if len(calls) > 1 else ""
        rows.append(
            (
                "Shapes",
                " → ".join(units.shapes(side) or "none" for side in (calls[0].inputs, calls[0].outputs))
                + times,
            )
        )
    rows += _rows(entry, cost, figures.total if entry.model.ok else None)
    if buffers := sum(figures.trace.layers[layer].buffer_bytes for layer in figures.beneath(layers)):
        rows.append(("Buffers", units.size(buffers)))
    return _page(document, entry, title, rows, _uncounted(figures.uncounted if cost.uncounted else ()))


def _of_line(document: Document, annotation: Annotation) -> str:
    entry, figures, line = annotation
    own, memory, measurement = figures.of_line(line), figures.memory, entry.model.measurement
    title = f"This line in {markdown(entry.result.name)}" + f", summed over {own.calls} runs" * (
        own.calls > 1
    )
    rows = (
        [("Shape", units.shape(own.shape) + " (the last run)" * (own.calls > 1))]
        if own.shape is not None
        else []
    )
    rows += _rows(entry, own.cost, figures.total if entry.model.ok else None)
    if entry.model.options.train and entry.model.ok:
        rows.append(("Kept", f"{units.size(figures.kept_by_line(line))} for backward"))
    notes = [message for place, message in figures.assumptions if place == line] + _uncounted(own.uncounted)
    notes += [message for *place, message in getattr(measurement, "events", ()) if tuple(place) == line]
    if entry.run is not None and entry.run.fit is not None:
        notes += [f"{name}: {text}" for name, text in runs.at_line(entry.run, line)]
    elif figures.trace.line_of(memory.site) == line and entry.model.ok:
        notes.append(f"Memory peaks here, at {units.size(memory.peak_bytes)}, in {PHASES[memory.phase]}.")
    return _page(document, entry, title, rows, notes)


def _of_model(document: Document, entry: Entry) -> str:
    figures, result = entry.model.figures, entry.result
    scenario = [("Scenario", f"{markdown(result.scenario.expression())} ({result.scenario.label})")]
    scenario += [("Then", markdown(step)) for step in wording.preparation(entry.model)]
    places = Places(document, entry)
    for source in result.scenario.sources:
        name, place = places.name((source.file, source.line)), places.now((source.file, source.line))
        at = "" if "#" in place["uri"] else f"#L{place['line'] + 1}"  # a cell is named by its fragment
        link = f"[{markdown(name)}]({quote(place['uri'], safe=':/%#')}{at})"
        scenario.append(("From", f"{link} {markdown(labels.one_line(source.text, 80))}"))
    if figures is None or result.failure:
        return _page(
            document,
            entry,
            markdown(result.name),
            scenario,
            [result.failure.message] if result.failure else [],
        )
    memory = figures.memory
    line = figures.trace.line_of(memory.site)
    where = f"in {PHASES[memory.phase]}" + (
        f" on {line_name(*line, entry.texts)}" if line and line[0] == document.path else ""
    )
    rows = [
        *scenario,
        *_rows(entry, figures.total, None),
        ("Peak", f"{units.size(memory.peak_bytes)} {where}: {wording.memory_parts(memory, ' · ')}"),
    ]
    if entry.baseline and entry.baseline.comparison.differs and (before := entry.baseline.comparison.before):
        were = (show(name, value) + " params" * (name == "params") for name, value in before.totals.items())
        rows.append(("Before", f"{markdown(' · '.join(were))}, in {markdown(entry.baseline.label)}"))
    notes = [wording.fit(entry.model), *[wording.sureness(figures)] * entry.model.has_times]
    notes += _uncounted(figures.uncounted)
    notes += [f"{places.name(at)}: {message}" if at else message for at, message in figures.assumptions[:8]]
    notes += [document.baseline_problem] if document.baseline_problem else []
    notes += entry.model.measurement.notes if entry.model.measurement else ()
    return _page(
        document,
        entry,
        markdown(result.name) + ", one training step" * entry.model.options.train,
        rows,
        notes,
    )


def hover(document: Document, line: int) -> str | None:
    for definition in (*document.classes, *(document.outline.factories if document.outline else ())):
        if document.line_of(definition) == line:
            if in_run := document.instances(definition.name, document.stages):
                return _of_layers(document, *in_run)
            if own := document.anchored(definition.name):
                return _of_model(document, own[0])
            inner = document.instances(definition.name)
            return inner and (
                _of_model(document, inner.entry) if inner.layers == [0] else _of_layers(document, *inner)
            )
    if annotation := annotations.running(document).get(line):
        return _of_line(document, annotation)
    if annotation := annotations.definitions(document).get(line):
        return _of_layers(
            document, annotation.entry, annotation.figures, annotation.figures.definitions[annotation.line]
        )
    return None
