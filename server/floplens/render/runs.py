"""What every report of a dry run says first: whether it fits, and how long its stages take."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

from floplens.analysis.memory import Memory
from floplens.analysis.runs import Largest, Run, StageFigures
from floplens.protocol.trace import PHASES, Line
from floplens.render import units, wording
from floplens.render.wording import Fact, place

MOST_PLACES = 6


def machine(run: Run) -> str:
    ranks = run.cluster.ranks
    return f"{ranks:,} × {run.target.label}" if ranks > 1 else run.target.label


def line_of(run: Run, memory: Memory) -> Line | None:
    return run.result.trace.line_of(memory.site) if run.result.trace else None


def _moment(run: Run, memory: Memory, base: str | None) -> str:
    line, first_call = line_of(run, memory), min((each.rows[0] for each in run.result.stages), default=0)
    is_early = memory.row < first_call and not (
        memory.activations_bytes or memory.phase or memory.gradients_bytes
    )
    phase = "" if is_early else f"in {PHASES[memory.phase]} "
    return f"{phase}at {place(*line, base)}" if line else phase.strip()


def verdict(run: Run, with_sizes: bool = True) -> str:
    """A few words, for a lens or a heading."""
    if run.fit is None:
        return "No figures"
    sizes = f"{units.size(run.memory.peak_bytes)} of {units.size(run.fit.capacity_bytes)}"
    guess = " with a guessed batch" * run.result.is_guessed
    return f"{run.fit.verdict.capitalize()} on {machine(run)}{guess}" + f": {sizes}" * with_sizes


def rate(each: StageFigures) -> str:
    tokens, samples = each.per_second(each.stage.tokens), each.per_second(each.stage.samples)
    return (
        f"{units.count(tokens)} tokens/s"
        if tokens
        else f"{units.count(samples)} samples/s"
        if samples
        else ""
    )


def title(each: StageFigures) -> str:
    names = {
        "train": "Training step",
        "prefill": "First token",
        "decode": "Each further token",
        "forward": "Forward",
    }
    return names[each.stage.kind]


def _several(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def _stage(run: Run, each: StageFigures) -> str:
    stage, share = each.stage, each.share_of_peak
    time = f"{'≥ ' * bool(each.figures.total.uncounted)}~{units.duration(each.forecast_s)}"
    parts = [time, rate(each), f"{units.share(share, 1)} of the peak rate" if share else ""]
    parts[1] += " on this rank" * bool(parts[1] and run.result.has_joined)
    amount = _several(stage.tokens, "token") if stage.tokens else _several(stage.samples, "sample")
    what = {
        "train": f"{amount} a step" if stage.samples else "",
        "prefill": f"a prompt of {amount}" if stage.tokens else "",
        "decode": f"the mean of {stage.repeats:,}, in ~{units.duration(stage.repeats * each.forecast_s)}",
        "forward": f"{each.model.result.name} on {units.shapes(each.model.input_shapes, 1)}",
    }[stage.kind]
    if stage.repeats > 1 and stage.kind in ("prefill", "forward"):
        what += f", {stage.repeats:,} times"
    text = ", ".join(filter(None, parts)) + (f" ({what})" if what else "")
    for time_of in run.measurement.times if run.measurement else ():
        if time_of.stage == each.number and run.measurement:
            median = f"{units.duration(time_of.median_s)}, the median of {time_of.runs}"
            text += f". Measured on {run.measurement.device}: {median}"
    return text


def _memory(run: Run, base: str | None) -> Iterator[Fact]:
    assert run.fit is not None
    memory, fit = run.memory, run.fit
    if (overflow := run.overflow) is not None:
        held = wording.memory_parts(overflow._replace(host_peak_bytes=0), ", ")
        yield "Runs out", f"{_moment(run, overflow, base)}, holding {held}".strip(", ")
    yield (
        "Peak memory",
        f"{units.size(memory.peak_bytes)} {_moment(run, memory, base)}: {wording.memory_parts(memory, ', ')}",
    )
    if run.measurement and run.measurement.peak_bytes is not None:
        reserved = run.measurement.reserved_bytes
        held = f", and the allocator held {units.size(reserved)}" if reserved else ""
        yield "", f"Measured on {run.measurement.device}: {units.size(run.measurement.peak_bytes)}{held}"
    if allowances := wording.allowances(fit):
        grows = fit.verdict != "does not fit" and any(stage.growth for stage in run.result.stages)
        yield "", allowances + ". A growing cache makes it reserve more while there is room" * grows
        if run.result.has_joined:
            yield "", "NCCL's buffers, about 0.5 GiB for each process group, are not counted"
    if paged := run.most_bytes["paged"]:
        yield (
            "Paged",
            f"{units.size(paged)} of optimizer state beside that. Where it has no room it moves to the host, "
            "in time that is not counted",
        )
    if cache := run.most_bytes["cache"]:
        context_tokens = max(stage.context for stage in run.result.stages)
        yield (
            "Key-value cache",
            f"{units.size(cache)}" + f" at {context_tokens:,} tokens" * bool(context_tokens),
        )
    if (longest := run.longest_context) is not None:
        yield (
            "Longest context",
            f"about {longest:,} tokens, by generating on from this prompt. A longer prompt needs more",
        )


def _ranks(run: Run) -> Iterator[Fact]:
    if len(run.pipeline) > 1 or len({each.peak_bytes for each in run.traced}) > 1:
        peaks = ", ".join(f"{each.rank}: {units.size(each.peak_bytes)}" for each in run.traced)
        stages = f" The pipeline lies on {len(run.pipeline)} of them." * (len(run.pipeline) > 1)
        yield (
            "Ranks",
            f"The figures are those of rank {run.result.rank}. Peaks of the ranks traced: {peaks}.{stages}",
        )


def at_line(run: Run, line: Line) -> Iterator[Fact]:
    """What happens to its memory there."""
    for name, memory in (("Memory runs out here", run.overflow), ("Memory peaks here", run.memory)):
        if memory is not None and line_of(run, memory) == line:
            yield name, f"{units.size(memory.peak_bytes)}, of which {wording.memory_parts(memory, ', ')}"


def _loading(run: Run) -> str:
    loading, step, parts = run.result.loading, run.first("train"), []
    if step is not None and step.copying_s:
        parts.append(f"~{units.duration(step.copying_s)} a step to copy to the GPU")
    if loading.batch_s is not None and step is not None:
        workers = {0: "and the loader has no workers", 1: "for the loader's one worker"}.get(
            loading.workers, f"which {loading.workers} workers share"
        )
        parts.append(f"{units.duration(loading.batch_s)} to read a batch on this machine, {workers}")
    return "; ".join(parts) + ". That is no part of the step's time" * bool(parts)


def facts(run: Run, base: str | None = None) -> Iterator[Fact]:
    if run.fit is not None:
        yield from _memory(run, base)
        yield from _ranks(run)
    for each in run.stages:
        yield title(each), _stage(run, each)
        if each is run.first(each.stage.kind):
            yield "", wording.sureness(each.figures)
        yield from wording.communication(each.figures, "Bubble" if len(run.pipeline) > 1 else "Waiting")
    if loading := _loading(run):
        yield "Loading", loading
    if failed := run.not_measured:
        yield "Not measured", ": ".join(filter(None, [place(failed.file, failed.line, base), failed.message]))
    elif run.measurement:
        yield (
            "Measured",
            "Only the first steps ran, with random weights. A step's time includes the wait for its batch",
        )
    if run.largest is not None:
        yield f"Largest {run.largest.argument}", largest(run.largest)


def largest(found: Largest) -> str:
    return found.obstacle or (
        f"{found.value:,} fits, and one more does not" if found.value else "No value fits"
    )


def remarks(run: Run, base: str | None = None) -> Iterator[Fact]:
    """Each once, with all its lines."""
    lines: dict[str, list[Line]] = defaultdict(list)
    for line, message in run.assumptions:
        lines[message] += [line] if line else []
    doubts = {each.message for each in run.doubts} if run.has_figures else set()
    for message, own in lines.items():
        by_file = groupby(sorted(own)[:MOST_PLACES], itemgetter(0))
        places = [f"{place(file, None, base)}:{', '.join(str(n) for _, n in same)}" for file, same in by_file]
        where = "; ".join(places) + ", …" * (len(own) > MOST_PLACES)
        yield "May need more" if message in doubts else "Assumed", f"{where}: {message}" if where else message
    if run.uncounted:
        yield "Uncounted", f"{', '.join(run.uncounted)}: no formula. See floplens.formula"


def failure(run: Run, base: str | None = None) -> str:
    failed = run.failure
    return ": ".join(filter(None, [place(failed.file, failed.line, base), failed.message])) if failed else ""


def summary(run: Run, base: str | None = None) -> list[Fact]:
    """All that a document says ahead of the stages."""
    found = [("Error", failure(run, base))] if run.failure else []
    if run.fit is not None:
        found += [("Verdict", verdict(run)), *facts(run, base), *remarks(run, base)]
    trials = [
        *((f"On {each.label}", each) for each in run.on_other_gpus),
        *((each.label, each) for each in run.remedies),
    ]
    for name, trial in trials:
        figures = f"{units.size(trial.peak_bytes or 0)}, ~{units.duration(trial.forecast_s or 0)}"
        found.append((name, trial.error or f"{trial.verdict}: {figures}"))
    return found
