"""What every table of a model says, as plain text: its layers, its totals and the remarks on them."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from floplens.analysis import confidence, tree
from floplens.analysis.communication import collectives
from floplens.analysis.costs import Cost, Figures
from floplens.analysis.fit import Fit
from floplens.analysis.memory import Memory
from floplens.analysis.model import Model
from floplens.protocol.trace import INPUT, PHASES, rounded
from floplens.render import advice, units
from floplens.source import notebooks, text

MOST_ROWS = 60
"""Without a depth, a table goes as deep as it can within this many rows."""

_STAGES = {
    "train": "training step",
    "prefill": "prefill",
    "decode": "mean decoding step",
    "forward": "forward pass",
}

SUMS = "A row marked ×n, and each row beneath it, is the sum over n blocks that are alike"

Fact = tuple[str, str]


class LayerRow(NamedTuple):
    row: tree.Row
    """With the cost of all that it stands for."""
    path: str
    name: str
    description: str
    repeats: str
    cells: Sequence[str]
    """Under the headings after the first."""


def printable(words: object) -> str:
    """Without the control characters by which a name could command a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else "�" for c in str(words))


def place(file: str | None, line: int | None, base: str | None = None) -> str:
    if file is None:
        return ""
    name = file.rpartition(f"-packages{os.sep}")[2].removeprefix((base or os.getcwd()) + os.sep)
    with suppress(OSError):
        if line and notebooks.is_notebook(file):
            return "{}, cell {}:{}".format(name, *notebooks.cell_of(text.read(file), line))
    return f"{name}:{line}" if line else name


def mode(model: Model) -> str:
    if model.result.stage:
        return f"{_STAGES[model.result.stage]} of a dry run"
    options = model.options.under(model.result.scenario)
    step = f"training step with {options.optimizer}" if options.train else "inference"
    return ", ".join(filter(None, [step, options.precision]))


def preparation(model: Model) -> list[str]:
    """What its scenario does beyond building and calling, a line each."""
    scenario = model.result.scenario
    precision = (
        [f"runs in {scenario.precision}"] if scenario.precision and not model.options.precision else []
    )
    return [*(" ".join(code.split()) for code in scenario.setup), *precision]


def headings(model: Model) -> list[str]:
    timed = f"Measured on {model.measurement.device}" if model.measurement else f"On {model.target.label}"
    return ["Layer", "Output", "Params", "MACs", "FLOPs", "% FLOPs", "Traffic", timed]


def _visible(rows: Sequence[tree.Row], depth: int | None) -> dict[int, list[int]]:
    """The rows that are shown, each with those at its place in all of a run of identical blocks."""
    children: dict[int, list[int]] = defaultdict(list)
    for at, row in enumerate(rows):
        children[row.parent].append(at)
    shown, waiting = {}, [[0]]
    while waiting:
        alike = waiting.pop()
        shown[alike[0]] = alike
        for start, child in reversed(list(enumerate(children[alike[0]]))):
            if repeat := rows[child].repeat:
                waiting.append([each for at in alike for each in children[at][start : start + repeat]])
    if depth is None:
        depths = [rows[at].depth for at in shown]
        fitting = (d for d in range(1, max(depths) + 1) if sum(each <= d for each in depths) <= MOST_ROWS)
        depth = max(fitting, default=1)
    return {at: alike for at, alike in shown.items() if rows[at].depth <= depth}


def layers(model: Model, figures: Figures, depth: int | None) -> Iterator[LayerRow]:
    """A run of identical blocks is one row. It and the rows beneath it have sums, as in the panel."""
    rows, all_layers, paths = tree.rows(figures), figures.trace.layers, {-1: ""}
    for at, alike in _visible(rows, depth).items():
        row, members = rows[at], [rows[each].layer for each in alike]
        layer, cost = all_layers[row.layer], figures.of_layers(members) if len(members) > 1 else row.cost
        above = all_layers[rows[row.parent].layer].path if row.parent >= 0 else ""
        name = layer.path.removeprefix(above).lstrip(".")
        name += f"–{all_layers[members[row.repeat - 1]].path.rpartition('.')[2]}" * (row.repeat > 1)
        paths[at] = ".".join(filter(None, [paths[row.parent], name]))
        time = cost.measured_s if model.measurement else cost.forecast_s
        counts = ["≥" * bool(cost.uncounted) + units.brief(n) for n in (cost.macs, cost.flops)]
        yield LayerRow(
            row._replace(cost=cost),
            paths[at],
            name,
            layer.description,
            f" ×{row.repeat}" * (row.repeat > 1) + f" ({row.calls} calls)" * (row.calls > 1),
            [
                units.shapes(row.shapes, 1),
                *("" if figure == "0" else figure for figure in (units.count(cost.params), *counts)),
                units.share(cost.flops, figures.total.flops) if cost.flops else "",
                units.size(cost.bytes_read + cost.bytes_written) if cost.bytes_written else "",
                "~" * (not model.measurement) + units.duration(time) if time else "",
            ],
        )


def costliest_lines(figures: Figures, most: int, base: str | None = None) -> list[list[str]]:
    """The headings, and then a row for each, by the time of its own operators."""
    costs = sorted(
        ((figures.own_of_line(line), line) for line in figures.sites_by_line),
        key=lambda pair: -pair[0].forecast_s,
    )
    communicates = bool(figures.total.communication_s)
    rows = [
        [
            place(*line, base),
            units.shape(shape) if (shape := figures.of_line(line).shape) is not None else "",
            f"{figures.of_line(line).calls:,}",
            "≥" * bool(cost.uncounted) + units.brief(cost.flops),
            f"~{units.duration(cost.forecast_s)}",
            units.share(cost.forecast_s, figures.total.forecast_s),
            *[f"~{units.duration(cost.exposed_s)}" * bool(cost.exposed_s)] * communicates,
        ]
        for cost, line in costs[:most]
        if cost.forecast_s
    ]
    first = ["Line", "Output", "Runs", "Own FLOPs", f"On {figures.target.label}", "Share of time"]
    return [[*first, *["Exposed communication"] * communicates], *rows]


def _sizes(figures: Figures, total: Cost, has_one_input: bool) -> Iterator[Fact]:
    trace = figures.trace
    leaves = [call for call in trace.calls if not trace.layers[call.layer].children and not call.recomputed]
    outputs = (
        sum(c.output_elements * c.repeats for c in leaves),
        sum(c.output_bytes * c.repeats for c in leaves),
    )
    buffers = (
        sum(layer.buffer_elements for layer in trace.layers),
        sum(layer.buffer_bytes for layer in trace.layers),
    )
    for name, (elements, nbytes) in {
        "Input": (
            trace.input_elements,
            sum(rounded(each.nbytes) for each in trace.allocations if each.role == INPUT),
        ),
        "Layer outputs": outputs,
        "Weights": (total.params, total.weight_bytes),
        **({"Buffers": buffers} if buffers[0] else {}),
    }.items():
        if name != "Input" or has_one_input:
            yield name, f"{elements:,} elements, {units.size(nbytes)}"


def memory_parts(memory: Memory, separator: str) -> str:
    parts = separator.join(
        f"{part} {units.size(nbytes)}" for part, nbytes in memory.parts().items() if nbytes
    )
    offloads = memory.host_peak_bytes >= max(2**20, 0.01 * memory.peak_bytes)
    return parts + f". The host holds up to {units.size(memory.host_peak_bytes)} more" * offloads


def allowances(fit: Fit) -> str:
    """What the verdict adds to the peak."""
    if not fit.device.is_gpu:
        return ""
    text = f"The driver and the context take {units.size(fit.context_bytes)}"
    if fit.verdict != "does not fit":
        text += f", and the allocator reserves {units.size(fit.reserved_bytes)} in all"
    if fit.is_fragmented:
        text += (
            ". Its blocks are too broken up; it fits with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
        )
    if fit.settings.others:
        text += f". The allocator's {' and '.join(fit.settings.others)} is left out"
    return text


def verdict(model: Model) -> str:
    assert model.fit is not None
    sizes = f"peak {units.size(model.fit.peak_bytes)} of {units.size(model.fit.capacity_bytes)}"
    return f"{model.fit.verdict.capitalize()} on {model.target.label}: {sizes}"


def fit(model: Model) -> str:
    if model.fit is None:
        return ""
    largest = model.largest_batch
    batch = {None: "", 0: "No batch fits"}.get(largest, f"The largest batch that fits is {largest}")
    return ". ".join(filter(None, (verdict(model), allowances(model.fit), batch)))


def span(low_s: float, high_s: float) -> str:
    return f"{units.duration(low_s)} to {units.duration(high_s)}"


def sureness_in_brief(figures: Figures) -> str:
    work, low_s, high_s, _ = confidence.of(figures)
    likely = f"likely {span(low_s, high_s)}" if low_s and high_s else "no range is known"
    return likely + ", and the host decides it" * (work == confidence.HOST)


def sureness(figures: Figures) -> str:
    """Of the whole forecast."""
    work, low_s, high_s, host_share = confidence.of(figures)
    if low_s is None or high_s is None:
        unlike = work if figures.target.platform == "cuda" else "work on such a device"
        text = f"No range is known: no timings of {unlike} were compared"
    else:
        text = f"Likely {span(low_s, high_s)}, going by four in five published timings of {work}"
    if work == confidence.HOST:
        waits = f"the GPU waits for launches {units.share(host_share, 1)} of the time"
        return f"The host decides it: {waits}, so the CPU's speed counts most. {text}"
    return text


def hiding(communication_s: float, exposed_s: float) -> str:
    whole = f"~{units.duration(communication_s)}"
    if not 0.005 * communication_s < exposed_s < 0.995 * communication_s:
        return f"{whole}, all {'exposed' if exposed_s > communication_s / 2 else 'hidden'}"
    return f"{whole}, of which ~{units.duration(exposed_s)} is exposed"


def communication(figures: Figures, waiting: str = "Waiting") -> Iterator[Fact]:
    total = figures.total
    if total.communication_s:
        share = f" ({units.share(total.exposed_s, total.forecast_s)} of the time)" * bool(total.exposed_s)
        yield "Communication", hiding(total.communication_s, total.exposed_s) + share
    for sent in sorted(collectives(figures.communication), key=lambda each: -each.communication_s):
        among = f"{sent.ranks:,} ranks" + f" on {sent.nodes:,} nodes" * (sent.nodes > 1)
        amount = f"{units.size(sent.bytes)} in {sent.calls:,} call{'s' * (sent.calls != 1)}"
        yield "", f"{sent.operator} among {among}: {amount}, {hiding(sent.communication_s, sent.exposed_s)}"
    if total.waiting_s >= 0.001 * total.forecast_s > 0:
        share = units.share(total.waiting_s, total.forecast_s)
        yield waiting, f"~{units.duration(total.waiting_s)} for other ranks ({share} of the time)"


def totals(model: Model, figures: Figures, base: str | None = None) -> list[Fact]:
    total, memory = figures.total, figures.memory
    bound = "at least " * bool(total.uncounted)
    counts = ((total.flops, "FLOPs"), (total.macs, "MACs"), (total.madds, "MAdds"))
    line = figures.trace.line_of(memory.site)
    forecast = f"~{units.duration(total.forecast_s)} on {model.target.label}, bound by {total.bound}"
    if model.options.train:
        forecast += (
            f" (backward ~{units.duration(total.backward_s)}, optimizer ~{units.duration(total.optimizer_s)})"
        )
    rows = [
        (
            "Parameters",
            f"{total.params:,} ({total.trainable_params:,} trainable, "
            f"{total.params - total.trainable_params:,} not)",
        ),
        *_sizes(figures, total, not model.result.stage),
        ("Arithmetic", bound + ", ".join(units.quantity(*count) for count in counts)),
        (
            "Traffic",
            f"{bound}{units.size(total.bytes_read)} read, {units.size(total.bytes_written)} written, "
            f"{units.quantity(total.dmas, 'DMAs')}",
        ),
        (
            "Its own peak" if model.result.stage else "Peak memory",
            f"{units.size(memory.peak_bytes)} in {PHASES[memory.phase]}"
            f"{f' at {place(*line, base)}' if line else ''}: {memory_parts(memory, ', ')}",
        ),
        *[("Fit", fit(model))] * (not model.result.stage),
        ("Forecast", forecast),
        *[("", sureness(figures))] * (not model.result.stage),
        *(() if model.result.stage else communication(figures)),
    ]
    if measured := model.measurement:
        runs = (
            f"± {units.duration(measured.spread_s)} on {measured.device}, the median of {measured.runs} runs"
        )
        rows += [
            ("Measured", f"{units.duration(measured.total_s)} {runs}"),
            *(("", note) for note in measured.notes),
        ]
    return rows


def remarks(model: Model, figures: Figures, base: str | None = None) -> Iterator[Fact]:
    yield from (("Set-up", step) for step in preparation(model))
    for where, message in figures.assumptions if not model.result.stage else ():
        yield "Assumed", f"{place(*where, base)}: {message}" if where else message
    for line in figures.sites_by_line if figures.uncounted else ():
        if figures.own_of_line(line).uncounted:
            yield "Uncounted", f"{place(*line, base)}: {', '.join(figures.of_line(line).uncounted)}"
    if figures.uncounted:
        yield "Uncounted", f"{', '.join(figures.uncounted)}: no formula. See floplens.formula"
    for piece in model.advice():
        yield "Advice", f"{place(*piece.line, base)}: {advice.message(piece, model)} ({piece.kind})"


def failure(model: Model, base: str | None = None) -> str:
    failed = model.result.failure
    return ": ".join(filter(None, [place(failed.file, failed.line, base), failed.message])) if failed else ""
