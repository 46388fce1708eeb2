"""Ends a loop once its turns repeat, and counts the rest from those that ran."""

import itertools
import sys
import traceback
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor

from floplens.protocol.trace import FORWARD, Line
from floplens.worker.dryrun import folding
from floplens.worker.dryrun.accumulation import Accumulation
from floplens.worker.dryrun.folding import TURNS_TO_FOLD, Turn
from floplens.worker.dryrun.generation import Decoding, Generation, window_of
from floplens.worker.dryrun.models import SHORTENED, ModelCall
from floplens.worker.dryrun.progress import Progress
from floplens.worker.tracing.simulation import current

MAX_UNLIKE_TURNS = 8
MAX_ITEMS = 2**17
MAX_ROWS_OF_WHOLE_LOOP = 300_000

Item = TypeVar("Item")


class NeedsWholeLoops(BaseException):
    """What a loop that was cut short has collected goes on into training. The run starts again."""


class Loop:
    """One execution of a loop: the user's, or one of a library that tells us of its turns."""

    def __init__(self, loops: "Loops", line: Line | None, total: int | None) -> None:
        self.loops, self.progress, self.line, self.total = loops, loops.progress, line, total
        self.frame = 0
        """The id of that in which it runs."""
        self.accumulates = False
        self.calls_models = True
        """Whether the calls during its turns are its own. Those of a generator may be its consumer's."""
        self.yields = False
        self.is_listed = False
        """Whether it goes through a list, as a sweep does, and not through a range, as epochs do."""
        self.done = 0
        self.skipped = 0
        self.lists: dict[int, tuple[list[Any], int]] = {}
        """Those that this turn adds to, with their lengths before it."""
        self._idle = 0
        """Turns before the first with a model, as where a library reads a batch ahead."""
        self.began = self.ticked = next(loops.clock)
        self._turns: list[Turn] = []
        """Those in which a model ran."""
        self.decoding = Decoding(self.progress, self._turns, line)
        self._first = self._start = self.progress.here()
        self._operators = self.progress.recording.operators
        self._skips = loops.skips
        self._trainings, self._optimizers = len(self.progress.trainings), self.progress.optimizers_built
        self._left: Any = None
        self._gaps: list[float] = []
        self._is_folded = False
        self._mark = 0
        """For the `sources` of what it has collected."""

    # For `while left < right`

    def left_is(self, value: Item) -> Item:
        self._left = value if type(value) is int else None
        return value

    def right_is(self, value: Item, includes_end: bool) -> Item:
        if self._left is not None and type(value) is int:
            self._gaps = [*self._gaps[-1:], abs(value - self._left) + includes_end]
            if (pace := self._gaps[0] - self._gaps[-1]) > 0:
                self.total = self.done + int(-(-self._gaps[-1] // pace))
        return value

    # Turns

    @property
    def has_stepped(self) -> bool:
        return len(self.progress.steps) > self._first.step

    @property
    def _share(self) -> float:
        """Of its turns, those in which a model runs."""
        return len(self._turns) / (self.done - self._idle)

    def _end_turn(self) -> bool:
        """Whether anything happened in it."""
        self.done, self.ticked = self.done + 1, next(self.loops.clock)
        if self._operators == self.progress.recording.operators:
            return False
        start, self._start, self._operators = (
            self._start,
            self.progress.here(),
            self.progress.recording.operators,
        )
        if self._start.model_call > start.model_call:
            self._idle = self._idle if self._turns else self.done - 1
            self._turns.append((start, self._start))
        return True

    def goes_on(self) -> bool:
        """Call it between two turns."""
        try:
            return self._goes_on()
        finally:
            self.lists.clear()

    def _goes_on(self) -> bool:
        loops, progress = self.loops, self.progress
        if not self._end_turn() or not self.calls_models or loops.is_consumer(self):
            return self._skips == loops.skips
        if self._start.step > self._first.step:
            return self._trains_anew() or not progress.is_over or loops.owes_turn(self)
        if self._start.backward > self._first.backward or not self._can_fold():
            return self._skips == loops.skips
        self._fold(None if self.total is None else self.total - self.done)
        return False

    def _trains_anew(self) -> bool:
        """Whether this turn held a whole training, and the next may hold another that is unlike it."""
        progress, before = self.progress, (self._trainings, self._optimizers)
        self._trainings, self._optimizers = len(progress.trainings), progress.optimizers_built
        is_sweep = self.is_listed or self._optimizers > before[1]
        if not (is_sweep and progress.is_over and self._trainings > before[0]) or self.done == self.total:
            return False
        if self.done > 1 and progress.has_trained_alike():
            progress.assume("Each turn trains anew. Two were alike, and stand for the rest.", self.line)
            return False
        progress.expect_training()
        return True

    def micro_batches_to_skip(self) -> int:
        """The second stands for all but the first, which starts the gradients, and the last, which syncs."""
        if not (self.accumulates and self.total and self.done == len(self._turns) == 2 < self.total - 1):
            return 0
        first, second = map(self.progress.models.signatures_in, self._turns)
        if first != second or self._start.step > self._first.step:
            return 0
        folding.repeat(self.progress.models, self._turns[1], self.total - 2)
        return self.total - 3

    def _can_fold(self) -> bool:
        turns, models = self._turns[-TURNS_TO_FOLD:], self.progress.models
        if len(turns) < TURNS_TO_FOLD or turns[-1][1] != self._start:
            return False
        rows_since = self._start.row - self._turns[TURNS_TO_FOLD - 1][1].row
        if self.line in self.loops.whole and rows_since <= MAX_ROWS_OF_WHOLE_LOOP:
            return False
        if self.total is not None and self.total <= self.done:
            return False
        if (steps := self.decoding.steps()) is not None:
            is_regular = len(steps) >= TURNS_TO_FOLD and folding.are_alike(models, turns)
            return is_regular or len(steps) >= MAX_UNLIKE_TURNS
        if any(call.has_gradients for call in models.calls_in(turns[-1])) and self._keeps_graph(turns):
            return False
        before, last = map(models.signatures_in, turns[-2:])
        return (before == last and self._share == 1) or len(self._turns) >= MAX_UNLIKE_TURNS

    def _keeps_graph(self, turns: list[Turn]) -> bool:
        """Whether what a model made in the first turn is still there, as it is for a backward to come."""
        recording = self.progress.recording
        kept = (each for each in recording.allocations[turns[0][0].allocation : turns[0][1].allocation])
        return any(
            each.end > self._start.row and recording.row(each.start).call
            for each in kept
            if each.start < self._start.row
        )

    def _fill_lists(self, left: int) -> bool:
        """With what the last turn has added, so that the code after the loop gets the right sizes."""
        added = [(items, items[length:]) for items, length in self.lists.values() if length]
        if not added or any(len(new) * left > MAX_ITEMS for _, new in added):
            return False
        for items, new in added:
            items += new * left
        return True

    def _fold(self, left: int | None) -> None:
        """With `left` turns to go, if that is known."""
        progress, models, turns = self.progress, self.progress.models, self._turns[-TURNS_TO_FOLD:]
        self._is_folded, self.skipped, steps = True, left or 0, self.decoding.steps()
        if left is None:
            message = f"This loop's length is not known. Its first {self.done} turns are counted."
            progress.assume(message, self.line, steps is not None or bool(folding.collected(models, turns)))
        is_filled = left is not None and self._fill_lists(round(left * self._share))
        if left != 0 and self.frame and self.line is not None:
            rows = (turns[-1][1].row - turns[-1][0].row) * (left or 0)
            self.loops.cut[self.line] = max(self.loops.cut.get(self.line, 0), rows)
        self._mark = 0 if is_filled or not self.frame else SHORTENED
        if steps is not None:
            self._fold_generation(steps, left or 0)
            return
        makes_its_data = self.frame and self.loops.last_batch_row < turns[0][0].row
        if makes_its_data and self.line and progress.optimizers and torch.is_grad_enabled():
            self.loops.may_train.add(self.line)
        if len(set(map(models.signatures_in, self._turns))) > 2:
            message = (
                f"This loop's batches differ in size. All after the first {self.done} count as that one."
            )
            progress.assume(message, self.line, may_hide_memory=True)
        share = self._share
        folding.grow(models, turns, round((left or 0) * share), None, self._mark)
        folding.repeat(models, turns[-1], round((left or 0) * share) + 1)

    def _fold_generation(self, steps: Sequence[Turn], left: int) -> None:
        self.loops.generations.append(self.decoding.fold(steps, left, self.loops.last_window, self._mark))

    def close(self) -> None:
        """A generation that ends before it can be cut is one all the same."""
        if not self._is_folded and self.progress.models.model_calls[self._first.model_call :]:
            self._end_turn()
            if self._turns and self.calls_models and self._start.backward == self._first.backward:
                if (steps := self.decoding.steps()) is not None:
                    self._fold_generation(steps, 0)
        self._is_folded = True


class Loops:
    """What the code that `rewriting.py` has changed calls."""

    def __init__(self, progress: Progress, whole: Collection[Line]) -> None:
        self.progress, self.whole = progress, whole
        self.running: list[Loop] = []
        """The user's, outermost first."""
        self.cut: dict[Line, int] = {}
        """The rows that each has been spared."""
        self.may_train: set[Line] = set()
        """Those that were cut where an optimizer stood ready, as in filling a replay buffer."""
        self.generations: list[Generation] = []
        self.accumulation = Accumulation(progress, whole, self.cut)
        self.clock = itertools.count()
        self.skips = 0
        """How many failing statements have been passed over."""
        self.last_window: int | None = None
        self.last_batch_row = -1
        """Where a DataLoader last gave one."""
        self._length: int | None = None
        self._is_listed = False
        self._periodic: dict[Line, bool] = {}
        """Whether each condition of that kind has held yet."""
        self._has_paid = False
        progress.loop_line = lambda: self._innermost.line if self._innermost else None
        progress.models.on_call = self._on_call

    @property
    def _innermost(self) -> Loop | None:
        """A generator's loop only feeds another."""
        return next((loop for loop in reversed(self.running) if not loop.yields), None)

    @property
    def _is_in_model(self) -> bool:
        """Or in anything else whose loops are to be left alone."""
        recording = self.progress.recording
        is_watched = current.simulation is not None and current.simulation.recording is recording
        return bool(self.progress.models.open) or recording.phase != FORWARD or not is_watched

    @property
    def worth_running_whole(self) -> set[Line]:
        return {line for line, rows in self.cut.items() if rows <= MAX_ROWS_OF_WHOLE_LOOP}

    def _on_call(self, call: ModelCall) -> None:
        if call.sources & SHORTENED and call.has_gradients:
            if self.worth_running_whole:
                raise NeedsWholeLoops
            message = "This input comes from a loop that was cut short, so the real one may be larger."
            self.progress.assume(message, self.progress.users_line(), may_hide_memory=True)
        models = self.progress.models
        if call.length > 1:
            self.last_window = window_of(models.modules[call.layer])
        if any(not loop.calls_models for loop in self.running):
            frames = {id(frame) for frame, _ in traceback.walk_stack(None)}
            for loop in self.running:
                loop.calls_models |= loop.frame in frames

    def is_consumer(self, loop: Loop) -> bool:
        """Whether the turns that it sees are those of another loop, which knows more about them."""
        if loop.frame:
            return any(
                other.yields and other.calls_models for other in self.running[self.running.index(loop) + 1 :]
            )
        return False

    def owes_turn(self, loop: Loop) -> bool:
        """One more, in which all that the loop does only now and then is done."""
        owes, self._has_paid = not self._has_paid and not all(self._periodic.values()), True
        return owes and bool(loop.frame)

    def sized(self, items: Item) -> Item:
        if hasattr(type(items), "__len__") and not isinstance(items, Tensor):
            with suppress(Exception):
                self._length = len(items)  # type: ignore[arg-type]
                self._is_listed = isinstance(items, (list, tuple))
        return items

    def over(self, items: Iterable[Any], line: int, yields: bool, accumulates: bool) -> Iterable[Any]:
        total, is_listed, self._length, self._is_listed = self._length, self._is_listed, None, False
        if self._is_in_model:
            return items
        total = len(items) if isinstance(items, Tensor) and items.dim() else total
        loop = self._start(total, line, yields, accumulates)
        loop.is_listed = is_listed
        return self.turns(loop, iter(items))

    def repeat(self, line: int, yields: bool, accumulates: bool) -> Iterable[Loop]:
        loop = self._start(None, line, yields, False)
        return itertools.repeat(loop) if self._is_in_model else self.turns(loop, itertools.repeat(loop))

    def _start(self, total: int | None, line: int, yields: bool, accumulates: bool) -> Loop:
        frame = sys._getframe(2)
        loop = Loop(self, (frame.f_code.co_filename, line), total)
        loop.frame, loop.accumulates, loop.yields, loop.calls_models = (
            id(frame),
            accumulates,
            yields,
            not yields,
        )
        return loop

    def turns(self, loop: Loop, items: Iterator[Any]) -> Iterator[Any]:
        self.running.append(loop)
        try:
            while True:
                try:
                    yield next(items)  # with no name for it here, which would keep it alive
                except StopIteration:
                    return
                if not loop.goes_on():
                    return
                for _ in range(loop.micro_batches_to_skip() if loop.accumulates else 0):
                    next(items)
        finally:
            self.running.remove(loop)
            loop.close()

    def collecting(self, items: Any) -> Any:
        """The code is about to add to it."""
        if type(items) is list and self.running and self.running[-1].frame == id(sys._getframe(1)):
            # One that is empty may belong to this turn alone, and must not be kept alive.
            self.running[-1].lists.setdefault(id(items), (items or [], len(items)))
        return items

    def counter(self, count: Any, period: Any, line: int) -> Any:
        """The code is about to test its remainder, to see whether it is time for a step."""
        return self.counter_at((sys._getframe(1).f_code.co_filename, line), count, period)

    def counter_at(self, place: Line, count: Any, period: Any) -> Any:
        loop = self._innermost
        if loop is None or self._is_in_model or not type(count) is type(period) is int:
            return count
        return self.accumulation.counter(place, count, period, loop.total)

    def periodic(self, holds: Any, line: int) -> Any:
        """Once the steps repeat, such a condition holds at its next turn, so that evaluation is seen."""
        frame = sys._getframe(1)
        if type(holds) is not bool or not any(loop.frame == id(frame) for loop in self.running):
            return holds
        place = frame.f_code.co_filename, line
        is_due = self.progress.is_over and not self._periodic.get(place) and self._trains_in(id(frame))
        self._periodic[place] = self._periodic.get(place, False) or holds or is_due
        return holds or is_due

    def _trains_in(self, frame: int) -> bool:
        innermost = next(loop for loop in reversed(self.running) if loop.frame == frame)
        return innermost.has_stepped
