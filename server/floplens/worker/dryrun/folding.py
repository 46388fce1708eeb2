"""Lets a few traced turns of a loop stand for all of them."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from floplens.protocol.runs import Growth
from floplens.protocol.trace import CACHE, DEVICE, NEVER, Kernel
from floplens.worker.dryrun.models import Models, Position
from floplens.worker.tracing.storages import Storage

TURNS_TO_FOLD = 3
"""Enough to see how each size grows, with or without a cache."""
_NOT_CACHED = ("int64", "int32", "bool")

Turn = tuple[Position, Position]


class Course(NamedTuple):
    """Of a generation, as seen from its last traced step."""

    context: int
    growing: int
    """For how many more steps the context grows, before a window stops it."""

    def value(self, values: Sequence[int], steps: float, squares: float | None = None) -> int:
        """From those of the last three steps, t `steps` later. A mean needs that of t(t + 1) / 2 too."""
        first, second, last = values
        before, now = second - first, last - second
        if now <= 0:
            return last
        if 0 < before <= now:
            return round(
                last
                + steps * now
                + (steps * (steps + 1) / 2 if squares is None else squares) * (now - before)
            )
        return round(last * (self.context + steps) / self.context)  # it is padded, and has just jumped


def repeat(models: Models, turn: Turn, times: int) -> None:
    """Multiplies what its rows, calls and lines stand for."""
    recording, (start, end), numbers = models.recording, turn, dict[int, int]()
    for at in range(start.row, end.row):
        number, *rest = recording.rows[at]
        if number not in numbers:
            kernel = recording.kernels[number]
            numbers[number] = recording.kernel_number(kernel._replace(repeats=kernel.repeats * times))
        recording.rows[at] = (numbers[number], *rest)  # type: ignore[assignment]
    for at in range(start.call, end.call):
        models.calls[at] = models.calls[at]._replace(repeats=models.calls[at].repeats * times)
    for run in recording.sites.runs[start.line_run : end.line_run]:
        run.repeats *= times


def _kernels(models: Models, turn: Turn) -> list[Kernel]:
    recording = models.recording
    return [recording.kernels[recording.row(at).kernel] for at in range(turn[0].row, turn[1].row)]


def _made(models: Models, turn: Turn) -> list[Any]:
    return models.recording.allocations[turn[0].allocation : turn[1].allocation]


def are_alike(models: Models, turns: Sequence[Turn]) -> bool:
    """Whether they run the same operators, at whatever sizes."""
    forms = {(tuple(k.name for k in _kernels(models, turn)), len(_made(models, turn))) for turn in turns}
    return len(forms) == 1


def collected(models: Models, turns: Sequence[Turn]) -> list[Storage]:
    """What the last of three turns has made, and like the first's will outlast the loop."""
    first, last = _made(models, turns[0]), _made(models, turns[-1])
    if len(first) != len(last):
        return [each for each in last if each.end == NEVER] if any(e.end == NEVER for e in first) else []
    return [new for old, new in zip(first, last, strict=True) if old.end == NEVER and new.end == NEVER]


def _live_bytes(models: Models, turn: Turn) -> list[int]:
    first, end = turn[0].row, turn[1].row
    changes = [0] * (end - first + 1)
    for each in models.recording.allocations[: turn[1].allocation]:
        if each.end > first and each.memory == DEVICE:
            changes[min(max(each.start, first), end) - first] += each.nbytes
            changes[min(each.end, end) - first] -= each.nbytes
    return list(accumulate(changes))[:-1]


def growth(models: Models, turns: Sequence[Turn], left: int) -> list[Growth]:
    """At the last of all steps: where a step holds the most, and where that grows fastest."""
    before, now = (_live_bytes(models, turn) for turn in turns[-2:])
    points = [Growth(b + (b - a) * left, b - a) for a, b in zip(before, now, strict=True)]
    return list({max(points), max(points, key=lambda point: point[::-1])}) if points else []


def grow(models: Models, turns: Sequence[Turn], left: int, course: Course | None, mark: int) -> None:
    """Gives the last of three turns the memory of the one that comes `left` later, and marks what grows."""
    kept = collected(models, turns)
    if are_alike(models, turns):
        for each in zip(*(_made(models, turn) for turn in turns), strict=True):
            first, second, last = sizes = [allocation.nbytes for allocation in each]
            if not isinstance(each[2], Storage) or not (course or last - second == second - first > 0):
                continue
            along = course or Course(1, left)
            each[2].nbytes = along.value(sizes, min(left, along.growing))
            each[2].sources |= mark * (each[2].nbytes != last and each[2].end == NEVER)
            if turns[2][0].row < each[1].end < NEVER:  # the last turn replaces it
                each[1].nbytes = max(along.value(sizes, min(left - 1, along.growing)), second)
    for storage in kept:
        storage.nbytes *= left + 1
        storage.sources |= mark


def average(models: Models, turns: Sequence[Turn], done: int, left: int, course: Course) -> None:
    """Gives the last of three steps the mean kernels of all: `done` up to it, and `left` more."""
    offsets = [min(offset, course.growing) for offset in range(1 - done, left + 1)]
    steps, squares = sum(offsets) / len(offsets), sum(t * (t + 1) / 2 for t in offsets) / len(offsets)

    def mean(*values: Any) -> Any:
        if isinstance(values[0], tuple):
            return type(values[0])(*map(mean, *values))
        return max(course.value(values, steps, squares), 0) if type(values[0]) is int else values[-1]

    recording, means = models.recording, dict[object, int]()
    for at, kernels in enumerate(zip(*(_kernels(models, t) for t in turns), strict=True), turns[-1][0].row):
        if kernels not in means:
            means[kernels] = recording.kernel_number(mean(*kernels))
        recording.rows[at] = recording.row(at)._replace(kernel=means[kernels])


def mark_cache(models: Models, turns: Sequence[Turn]) -> None:
    """It is what one step of a generation writes, and the model reads in the next."""
    recording, written = models.recording, set[int]()
    for number, (start, end) in enumerate(turns):
        rows = list(map(recording.row, range(start.row, end.row)))
        own = {
            n for row in rows if recording.kernels[row.kernel].dtype not in _NOT_CACHED for n in row.writes
        }
        read = {n for row in rows if row.call for n in row.reads}
        given = own & read  # a beam search reorders the cache between the calls
        read.update(n for row in rows if not row.call and not given.isdisjoint(row.writes) for n in row.reads)
        for storage in map(recording.allocations.__getitem__, written & read):
            # A copy of a weight in another type is not written again.
            if isinstance(storage, Storage) and (not storage.weight or storage.number in own) and number:
                storage.role = CACHE
        written |= own
    for before, last in pairwise(_made(models, turn) for turn in turns[-2:]):
        for old, new in zip(before, last, strict=True) if len(before) == len(last) else ():
            if old.role == CACHE and isinstance(new, Storage):
                new.role = CACHE
