"""A measurement's figures as sentences."""

import os

from floplens.protocol.measurement import Measurement
from floplens.render import units

MOST_EVENT_NOTES = 5
DISTORTED_ABOVE = 1.25


def explained(found: Measurement, on_gpu: bool) -> Measurement:
    """With a sentence for each figure, ahead of the notes that it has."""
    notes = [*_timing_notes(found, on_gpu), *_memory_notes(found), *_rate_notes(found)]
    notes += [
        f"{os.path.basename(file)}:{line}: {message}."
        for file, line, message in found.events[:MOST_EVENT_NOTES]
    ]
    if len(found.events) > MOST_EVENT_NOTES:
        notes.append(f"{len(found.events) - MOST_EVENT_NOTES} more copies or waits are on other lines.")
    return found._replace(notes=[*notes, *found.notes])


def _timing_notes(found: Measurement, on_gpu: bool) -> list[str]:
    notes = []
    if found.final and not found.stable:
        runs = "one run" if found.runs == 1 else f"{found.runs} runs"
        notes.append(f"The time budget ended after {runs}, before the median had settled.")
    if found.phases:
        parts = ", ".join(f"{name} {units.duration(seconds)}" for name, seconds in found.phases)
        notes.append(f"The step: {parts}.")
    if (overhead := found.launch_overhead_s) is not None:
        what = "Launch overhead, while the GPU is idle" if on_gpu else "Python between operators, at most"
        notes.append(
            f"{what}: {units.duration(overhead)}, {units.share(overhead, found.total_s)} of the time."
        )
    if found.watched_s and found.total_s and found.watched_s > DISTORTED_ABOVE * found.total_s:
        notes.append(
            f"Runs that timed layers and lines took {found.watched_s / found.total_s:.1f} times as long. "
            "Those times are scaled back to the total, so the short ones are rough."
        )
    return notes


def _memory_notes(found: Measurement) -> list[str]:
    parts = [
        f"{units.size(nbytes)} {what}"
        for nbytes, what in (
            (found.peak_bytes, "measured"),
            (found.predicted_peak_bytes, "predicted"),
            (found.reserved_bytes, "held by the allocator"),
        )
        if nbytes is not None
    ]
    return [f"Peak memory: {', '.join(parts)}."] if found.peak_bytes or found.reserved_bytes else []


def _rate_notes(found: Measurement) -> list[str]:
    parts = [
        units.quantity(rate.achieved, unit)
        + (
            f" ({units.share(rate.achieved, rate.peak)} of the peak {units.quantity(rate.peak, unit)})"
            if rate.peak
            else ""
        )
        for rate, unit in ((found.flops, "FLOP/s"), (found.bandwidth, "B/s"))
        if rate and rate.achieved
    ]
    return [f"Achieved {' and '.join(parts)}."] if parts else []
