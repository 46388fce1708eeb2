"""Lets four micro-batches stand for all, where a remainder says when to step: `(i + 1) % n == 0`.

As the remainder goes from 2 to 3, a whole turn has passed that is neither the first of its step nor the last,
wherever in the loop it is taken. That turn gets the repeats, and all counters of that period jump ahead.
"""

from collections.abc import Collection
from typing import NamedTuple

from floplens.protocol.trace import Line
from floplens.worker.dryrun import folding
from floplens.worker.dryrun.models import Position
from floplens.worker.dryrun.progress import UNEVEN_TURNS, Progress

TRACED = 4
LEAST_TURNS = TRACED * (UNEVEN_TURNS + 2)
"""An epoch must hold all the steps that are traced, or its end would cut one in the wrong place."""


class _Tick(NamedTuple):
    value: int
    at: Position


def _are_micro_batches(ticks: list[_Tick]) -> bool:
    """Whether the two turns between them call as many models, and the second has a backward but no step."""
    if len(ticks) < 3 or ticks[2].value - ticks[0].value != 2:
        return False
    first, second, third = (tick.at for tick in ticks)
    are_alike = third.model_call - second.model_call == second.model_call - first.model_call
    return are_alike and third.backward > second.backward and third.step == second.step


class Accumulation:
    def __init__(self, progress: Progress, whole: Collection[Line], cut: dict[Line, int]) -> None:
        """`whole` and `cut` are those of `Loops`."""
        self._progress, self._whole, self._cut = progress, whole, cut
        self._period = 0
        """The first to have jumped. A second would multiply the same turn again."""
        self._ahead = 0
        self._seen: dict[object, list[_Tick]] = {}
        """The last three of each counter."""

    def ahead_of(self, count: int, period: int) -> int:
        return count + self._ahead * (period == self._period)

    def counter(self, place: Line, count: int, period: int, turns: float | None) -> int:
        """`count`, with the micro-batches that were skipped. `turns` is the length of the epoch."""
        if place in self._whole:
            return count
        seen = self._seen.setdefault((place, period), [])
        if period > TRACED and self._period in (0, period) and not (seen and seen[-1].value == count):
            if seen and count < seen[-1].value:  # it starts again, and so do the others
                self._ahead = 0
                for each in self._seen.values():
                    each.clear()
            seen[:] = [*seen[-2:], _Tick(count, self._progress.here())]
            is_long = turns is None or turns >= max(period, LEAST_TURNS)
            if is_long and (count + self._ahead) % period == TRACED - 1 and _are_micro_batches(seen):
                turn, skipped = (seen[1].at, seen[2].at), period - TRACED
                folding.repeat(self._progress.models, turn, 1 + skipped)
                self._period, self._ahead = period, self._ahead + skipped
                self._cut[place] = (turn[1].row - turn[0].row) * skipped
        return self.ahead_of(count, period)
