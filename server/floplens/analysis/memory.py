"""The peak of a run and what it consists of, from its allocations."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from floplens.protocol.trace import (
    DEVICE,
    FORWARD,
    GRADIENT,
    HOST,
    INPUT,
    OPTIMIZER_STATE,
    WEIGHT,
    Allocation,
    Trace,
    rounded,
)

TIMELINE_POINTS = 400
PARTS = ("weights", "inputs", "gradients", "optimizer", "activations", "temporaries")
_PART_BY_ROLE = {INPUT: "inputs", GRADIENT: "gradients", OPTIMIZER_STATE: "optimizer", WEIGHT: "weights"}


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
    activations_bytes: int
    temporaries_bytes: int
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


def kept_bytes(trace: Trace) -> Counter[int]:
    """What each site keeps alive for backward."""
    kept: Counter[int] = Counter()
    backward_row, sites = trace.forward_rows, trace.rows.site
    for allocation, nbytes in _sized(trace, DEVICE) if backward_row < len(sites) else ():
        if _is_kept(allocation, backward_row, len(sites)):
            kept[sites[allocation.start]] += nbytes
    return kept


def memory_of(trace: Trace) -> Memory:
    sites, phases = trace.rows.site or [-1], trace.rows.phase or [FORWARD]
    rows, backward_row, sized = len(sites), trace.forward_rows, list(_sized(trace, DEVICE))
    live = _live_bytes(sized, rows)
    peak_row = live.index(max(live))

    parts = dict.fromkeys(PARTS, 0)
    for allocation, nbytes in sized:
        if allocation.start <= peak_row < allocation.end:
            if allocation.role in _PART_BY_ROLE:
                parts[_PART_BY_ROLE[allocation.role]] += nbytes
            elif allocation.start < 0:
                parts["weights"] += nbytes
            else:
                parts["activations" if _is_kept(allocation, backward_row, rows) else "temporaries"] += nbytes

    stretch = -(-rows // TIMELINE_POINTS)
    highest = (live.index(max(live[at : at + stretch]), at) for at in range(0, rows, stretch))
    on_host = list(_sized(trace, HOST)) if len(sized) < len(trace.allocations) else []
    return Memory(
        peak_bytes=live[peak_row],
        **{f"{part}_bytes": nbytes for part, nbytes in parts.items()},
        site=sites[peak_row],
        phase=phases[peak_row],
        timeline=[Moment(at, live[at], sites[at], phases[at]) for at in highest],
        host_peak_bytes=max(_live_bytes(on_host, rows)) if on_host else 0,
    )
