"""The peak of a run and what it consists of, from its allocations."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from floplens.protocol.trace import (
    BACKWARD,
    CACHE,
    DEVICE,
    FORWARD,
    GRADIENT,
    HOST,
    INPUT,
    OPTIMIZER_STATE,
    OTHER,
    WEIGHT,
    Allocation,
    Trace,
    rounded,
)

TIMELINE_POINTS = 400
PARTS = ("weights", "inputs", "gradients", "optimizer", "cache", "activations", "temporaries")
_PART_BY_ROLE = {
    INPUT: "inputs",
    GRADIENT: "gradients",
    OPTIMIZER_STATE: "optimizer",
    WEIGHT: "weights",
    CACHE: "cache",
}


class Moment(NamedTuple):
    row: int
    live_bytes: int
    site: int
    phase: int


class Memory(NamedTuple):
    """The target's peak, and what it consists of."""

    peak_bytes: int
    weights_bytes: int
    inputs_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    cache_bytes: int
    activations_bytes: int
    temporaries_bytes: int
    row: int
    site: int
    phase: int
    timeline: Sequence[Moment]
    """Thinned out so as to keep each stretch's highest point."""
    host_peak_bytes: int
    """Of the tensors that a GPU's host holds."""

    def parts(self) -> dict[str, int]:
        return {part: getattr(self, f"{part}_bytes") for part in PARTS}


def _sized(trace: Trace, memory: int) -> Iterator[tuple[Allocation, int]]:
    rounds = trace.on_gpu and memory == DEVICE
    for allocation in trace.allocations:
        if allocation.memory == memory:
            yield allocation, rounded(allocation.nbytes) if rounds else allocation.nbytes


def _live_bytes(sized: Sequence[tuple[Allocation, int]], rows: int) -> list[int]:
    changes = [0] * (rows + 1)
    for allocation, nbytes in sized:
        start, end = allocation.start if allocation.start > 0 else 0, allocation.end
        if start < rows and start < end:
            changes[start] += nbytes
            changes[end if end < rows else rows] -= nbytes
    return list(accumulate(changes[:rows]))


def _is_kept(allocation: Allocation, backward_row: int, rows: int) -> bool:
    """Whether forward made it and it is still there when backward starts."""
    return 0 <= allocation.start < backward_row < min(allocation.end, rows)


def _backward_row(trace: Trace, row: int) -> int:
    """The start of the backward that the row is in or leads up to, else of the one before it."""
    phases = trace.rows.phase
    if row >= len(phases) or BACKWARD not in phases:
        return len(phases)
    if phases[row] == FORWARD and BACKWARD in phases[row:]:
        return phases.index(BACKWARD, row)
    while phases[row] != BACKWARD and row:
        row -= 1
    while row and phases[row - 1] == BACKWARD:
        row -= 1
    return row


def kept_bytes(trace: Trace, peak_row: int) -> Counter[int]:
    """What each site keeps alive for backward."""
    kept: Counter[int] = Counter()
    backward_row, sites = _backward_row(trace, peak_row), trace.rows.site
    for allocation, nbytes in _sized(trace, DEVICE) if backward_row < len(sites) else ():
        if _is_kept(allocation, backward_row, len(sites)):
            kept[sites[allocation.start]] += nbytes
    return kept


def most_bytes(trace: Trace, memory: int, role: int, rows: Iterable[int] | None = None) -> int:
    """That allocations of one role take at once, in any row or in any of those."""
    sized = [(each, nbytes) for each, nbytes in _sized(trace, memory) if each.role == role]
    live = _live_bytes(sized, len(trace.rows.site) + 1) if sized else []
    return max(live if rows is None or not live else map(live.__getitem__, rows), default=0)


def memory_of(trace: Trace, limit_bytes: int | None = None) -> Memory:
    """With a limit, it takes for the peak the first row that is over it."""
    sites, phases = trace.rows.site or [-1], trace.rows.phase or [FORWARD]
    rows, sized = len(sites), list(_sized(trace, DEVICE))
    live = _live_bytes(sized, rows)
    peak_row = live.index(max(live))
    if limit_bytes is not None:
        peak_row = next((row for row, nbytes in enumerate(live) if nbytes > limit_bytes), peak_row)
    backward_row = _backward_row(trace, peak_row)

    parts = dict.fromkeys(PARTS, 0)
    for allocation, nbytes in sized:
        if allocation.start <= peak_row < allocation.end:
            if allocation.role in _PART_BY_ROLE:
                parts[_PART_BY_ROLE[allocation.role]] += nbytes
            elif allocation.start < 0 and allocation.role == OTHER:
                parts["weights"] += nbytes
            else:
                parts["activations" if _is_kept(allocation, backward_row, rows) else "temporaries"] += nbytes

    stretch = -(-rows // TIMELINE_POINTS)
    highest = (live.index(max(live[at : at + stretch]), at) for at in range(0, rows, stretch))
    on_host = list(_sized(trace, HOST)) if len(sized) < len(trace.allocations) else []
    return Memory(
        peak_bytes=live[peak_row],
        **{f"{part}_bytes": nbytes for part, nbytes in parts.items()},
        row=peak_row,
        site=sites[peak_row],
        phase=phases[peak_row],
        timeline=[Moment(at, live[at], sites[at], phases[at]) for at in highest],
        host_peak_bytes=max(_live_bytes(on_host, rows)) if on_host else 0,
    )
