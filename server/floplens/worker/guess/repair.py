"""Searches for an input that runs, going on from whichever guess has got furthest."""

import heapq
import itertools
import linecache
import re
from collections.abc import Callable, Sequence
from math import prod, sqrt

from torch import nn

from floplens.worker.guess.changes import (
    Chosen,
    TensorIndex,
    other_ranks,
    places,
    repairs,
    replaced,
    scaled,
    spatial,
    time_first,
    to_match,
    with_axes,
)
from floplens.worker.guess.clues import Clue, clues, frames_of
from floplens.worker.guess.facts import Facts
from floplens.worker.guess.guesses import FLOAT, Argument, Guess, Option, render
from floplens.worker.guess.trial import Found

MAX_TRIES = 400
MAX_COST = 8
"""How far-fetched a guess may be that got no further than the one that it came from."""
MAX_ELEMENTS = 2**30
OTHER_SIDES = (256, 32, 64, 128, 512)
USUAL_SIDES = (28, 32, 48, 64, 84, 96, 112, 128, 160, 192, 224, 227, 256, 299, 384, 416, 448, 512)
WAVES = (16000, 64000)
"""Lengths for a single channel that has run out of samples."""


def _failing_lines(found: Found) -> list[tuple[str, int]]:
    return [(frame.f_code.co_filename, line) for frame, line in frames_of(found.error)]


def _failing_layer(found: Found) -> nn.Module | None:
    return found.step.layers.modules[getattr(found.error, "floplens_layer", 0)] if found.step else None


class InputSearch:
    def __init__(
        self,
        arguments: Sequence[Argument],
        facts: Facts,
        run: Callable[[Chosen], Found],
        may_go_on: Callable[[], bool],
        keeps_length: bool = False,
    ) -> None:
        """With `keeps_length`, the first argument always has an axis of the model's own length."""
        self._keeps_length = keeps_length
        self.arguments = arguments
        self._facts = facts
        self._run, self._may_go_on = run, may_go_on
        self._tried: dict[str, Found] = {}
        self._waiting: list[tuple[tuple[int, int], int, Chosen]] = []
        self._order = itertools.count()
        self._solved: set[object] = set()

    def _try(self, chosen: Chosen) -> Found:
        text = render(self.arguments, chosen)
        if text not in self._tried:
            self._tried[text] = self._run(chosen)
        return self._tried[text]

    def _has_one_token(self, chosen: Chosen) -> bool:
        """Where the first guess was a sequence. One token passes most tests of shapes, and means nothing."""
        for first, now in zip(self.arguments[0].options[0].tensors, chosen[0].tensors, strict=False):
            if first.shape[:2] == (1, self._facts.length) and len(first.shape) == len(now.shape):
                return now.shape[:2] == (1, 1) and now.shape[2:] == first.shape[2:] and not now.fixed
        return False

    def _has_scripts_length(self, first: Option) -> bool:
        """And its whole shape, if the script gives that."""
        facts = self._facts
        return (
            first in facts.scripts if facts.scripts else any(facts.length in t.shape for t in first.tensors)
        )

    def _offer(self, progress: int, cost: int, chosen: Chosen) -> None:
        if chosen and self._has_one_token(chosen):
            return
        if self._keeps_length and not self._has_scripts_length(chosen[0]):
            return
        if all(0 < prod(t.shape) <= MAX_ELEMENTS or t.fixed for _, t in places(chosen)):
            heapq.heappush(self._waiting, ((-progress, cost), next(self._order), chosen))

    def find(self) -> tuple[Found, Chosen]:
        """The input that runs, or the one that got furthest."""
        first = tuple(argument.options[0] for argument in self.arguments)
        best, expanded = (self._try(first), first), set[Chosen]()
        self._offer(0, 0, first)
        while self._waiting and len(self._tried) < MAX_TRIES and (self._may_go_on() or not expanded):
            (parent, cost), _, chosen = heapq.heappop(self._waiting)
            if chosen in expanded:
                continue
            expanded.add(chosen)
            found = self._try(chosen)
            if found.error is None:
                return self._keeping_the_batch(found, chosen)
            if found.progress > best[0].progress:
                best = found, chosen
            if isinstance(found.error, (ImportError, NameError, PermissionError)) and not isinstance(
                found.error, UnboundLocalError
            ):
                return found, chosen
            # A dead end must not use up all the tries: the more is tried beneath it, the less it leads.
            self._expand(chosen, found, 0 if found.progress > -parent else cost + 3)
        return best

    def _suspects(self, chosen: Chosen, found: Found) -> list[TensorIndex]:
        """The tensors from which the failing operands were computed, the last first; failing that, all."""
        every = [place for place, _ in places(chosen)]
        known = found.step is not None and found.step.input_count == len(every)
        return [place for bit, place in enumerate(every) if known and found.sources >> bit & 1][::-1] or every

    def _for_failing_layer(self, found: Found) -> list[Guess]:
        """What the layer that failed would take."""
        layer = _failing_layer(found)
        is_leaf = layer is not None and (not layer._modules or isinstance(layer, nn.MultiheadAttention))
        return [option.tensors[0] for option in self._facts.for_module(layer)] if layer and is_leaf else []

    def _expand(self, chosen: Chosen, found: Found, cost: int) -> None:
        assert found.error is not None
        if cost > MAX_COST:
            return
        progress, hints, suspects = found.progress, clues(found.error), self._suspects(chosen, found)
        tensors, direct = dict(places(chosen)), False
        if isinstance(layer := _failing_layer(found), nn.RNNBase) and not layer.batch_first:
            if any(clue.wanted == 1 for clue in hints):  # its state is for one sample
                self._offer(progress, cost - 1, (time_first(chosen[0]), *chosen[1:]))
        for position, clue in enumerate(hints):
            for extra, repaired in repairs(chosen, clue, suspects, hasattr(found.error, "floplens_sizes")):
                direct |= extra <= 0 and repaired != chosen
                self._offer(progress, cost + extra + position // 2, repaired)
        main = next(
            (tensors[p] for p in sorted(suspects) if spatial(tensors[p]) and not tensors[p].fixed), None
        )
        if main is not None and progress > 2:
            key = (tuple(_failing_lines(found)), progress, len(main.shape))
            between_inputs = bool(hints) and hints[0].broadcasts and len(suspects) > 1
            if hints and not direct and not between_inputs and key not in self._solved:
                self._solved.add(key)
                if (solved := self._solve_side(chosen, main, found, hints[0])) is not None:
                    self._offer(progress, -1, solved)
            for position, side in enumerate(OTHER_SIDES if len(main.shape) > 3 else ()):
                self._offer(progress, cost + 4 + position, scaled(chosen, main, side))
        if not hints and progress > 2 and (wave := tensors.get((0, 0))) and not wave.fixed:
            for position, length in enumerate(
                WAVES if wave.kind == FLOAT and prod(wave.shape[:-1]) == 1 else ()
            ):
                self._offer(
                    progress,
                    cost + 1 + position,
                    replaced(chosen, (0, 0), with_axes(wave, [len(wave.shape) - 1], length)),
                )
        wanted = self._for_failing_layer(found)
        for rank, place in enumerate(suspects[:4]):
            tensor = tensors[place]
            if wanted and (tensor.kind, len(tensor.shape)) not in [(t.kind, len(t.shape)) for t in wanted]:
                self._offer(
                    progress, cost + rank + 1, replaced(chosen, place, wanted[0]._replace(fixed=tensor.fixed))
                )
            others = [other for at, other in tensors.items() if at != place]
            alike = [
                *(to_match(tensor, others) if place != (0, 0) else ()),
                *other_ranks(tensor, self._facts.length),
            ]
            for position, other in enumerate(() if tensor.fixed else alike):
                self._offer(progress, cost + 3 + rank + position // 2, replaced(chosen, place, other))
        self._offer_other_options(chosen, found, cost, {argument for argument, _ in suspects}, bool(hints))

    def _offer_other_options(
        self, chosen: Chosen, found: Found, cost: int, suspects: set[int], has_clue: bool
    ) -> None:
        named = set(
            re.findall(r"\w+", " ".join(linecache.getline(*place) for place in _failing_lines(found)))
        )
        for at, argument in enumerate(self.arguments):
            left_out, is_named = not chosen[at].template, argument.name in named
            if left_out and not is_named and has_clue:
                continue
            likely = at in suspects or (is_named and not chosen[at].tensors)
            penalty = 2 if likely else 5 + 3 * left_out
            # Another kind of first argument is a fresh start, of which this guess's progress says little.
            fresh_start = at == 0 and found.progress > 3 and has_clue
            for position, option in enumerate(argument.options[: 5 if left_out else None]):
                changed = (*chosen[:at], option, *chosen[at + 1 :])
                if left_out and position == 1:  # its twins may all be needed at once
                    pairs = zip(self.arguments, chosen, strict=True)
                    twins = (
                        option if each.options[:2] == argument.options[:2] else own for each, own in pairs
                    )
                    self._offer(found.progress, cost + penalty + position, tuple(twins))
                self._offer(found.progress // (1 + fresh_start), cost + penalty + position, changed)

    def _solve_side(self, chosen: Chosen, main: Guess, failed: Found, clue: Clue) -> Chosen | None:
        """A map with which the failing operator gets the size that it wants: a usual one, or the smallest."""
        axes = spatial(main)
        side, ratio = main.shape[axes[-1]], clue.wanted / clue.got

        def verdict(size: int) -> int:
            """Below zero if too small, above if too large."""
            found = self._try(scaled(chosen, main, size))
            if found.error is None:
                return int(self._batch_grew(found))
            if (
                _failing_lines(found) == _failing_lines(failed)
                and found.progress == failed.progress
                and (now := clues(found.error))
            ):
                return 1 if now[0].got > now[0].wanted else -1
            return 0 if found.progress > failed.progress else -1

        estimates = [side * ratio, side * sqrt(ratio)][: len(axes)]
        if len(axes) == 2 and min(clue.got, clue.wanted) > 2:  # a class token or two may be among them
            estimates += [side * sqrt((clue.wanted - extra) / (clue.got - extra)) for extra in (1, 2)]
        low = max(int(min(estimates) / 2), 2) if clue.broadcasts else 1
        high = side if ratio < 1 else min(int(2 * max(estimates)) + 32, 2**20 if len(axes) == 1 else 2048)
        while low < high and self._may_go_on():
            middle = (low + high) // 2
            low, high = (middle + 1, high) if verdict(middle) < 0 else (low, middle)
        usual = [self._facts.sides[1], *(each for each in USUAL_SIDES if each >= low)][:2]
        sizes = [
            *(each for each in usual if len(axes) == 2 and low <= each < 2 * low),
            low,
            *(round(size) for size in estimates if 1 <= size <= 4096 and abs(size - round(size)) < 1e-6),
        ]
        return next((scaled(chosen, main, size) for size in sizes if verdict(size) == 0), None)

    @staticmethod
    def _batch_of(found: Found) -> tuple[int, int]:
        """The first axis of the model's input and of its output."""
        call = found.step.layers.calls[0] if found.step and found.step.layers.calls else None
        if (
            call is None
            or not call.inputs
            or not call.outputs
            or len(call.inputs[0]) < 3
            or len(call.outputs[0]) != 2
        ):
            return 1, 1
        return call.inputs[0][0], call.outputs[0][0]

    def _batch_grew(self, found: Found) -> bool:
        before, after = self._batch_of(found)
        return after > before

    def _keeping_the_batch(self, found: Found, chosen: Chosen) -> tuple[Found, Chosen]:
        """`view(-1, features)` takes many sizes of image, by turning one sample into several."""
        main = next((t for _, t in places(chosen) if len(t.shape) > 3 and spatial(t) and not t.fixed), None)
        if main is not None and self._batch_grew(found):
            low, high = 1, main.shape[spatial(main)[-1]]
            while low < high and self._may_go_on():
                middle = (low + high) // 2
                other = self._try(scaled(chosen, main, middle))
                hints = clues(other.error) if other.error else []
                too_small = other.error is not None and not (hints and hints[0].got > hints[0].wanted)
                low, high = (middle + 1, high) if too_small else (low, middle)
            smaller = scaled(chosen, main, low)
            if self._try(smaller).error is None and not self._batch_grew(self._try(smaller)):
                return self._try(smaller), smaller
        return found, chosen
