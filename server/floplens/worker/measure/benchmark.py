"""Measures one model: the whole first, then its memory, its layers and lines, and its transfers."""

import gc
import statistics
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from floplens.protocol.measurement import Measurement
from floplens.protocol.trace import PHASES, Line
from floplens.worker.machine import wrappers
from floplens.worker.measure import attribution, timing
from floplens.worker.measure.attribution import Stretches, Timeline
from floplens.worker.measure.backends import is_out_of_memory
from floplens.worker.measure.steps import Phases, Step, Watcher
from floplens.worker.measure.transfers import Transfers

UPDATE_EVERY_S = 0.5

Update = Callable[[str, float, Measurement | None], None]


class Benchmark:
    def __init__(
        self,
        step: Step,
        lines: Collection[Line],
        before_run: Callable[[], None],
        update: Update,
        clock: timing.Clock = time.perf_counter,
    ) -> None:
        """`lines` are those to time. `before_run` may raise, to cancel."""
        self._step, self._backend = step, step.backend
        self._lines = lines
        self._before_run, self._update, self._clock = before_run, update, clock
        self._found = Measurement(self._backend.label, 0.0, 0.0, 0, False)

    def run(self) -> Measurement:
        self._update("Warming up", 0.2, None)
        gc.collect()
        timing.warm_up(self._timed, self._clock)
        self._time_whole()
        # Before any watched run, whose blocks would stay in the allocator's cache.
        with self._extra("Following memory", 0.6):
            self._follow_memory()
        with self._extra("Timing layers and lines", 0.7):
            self._time_parts()
        with self._extra("Looking for copies and waits", 0.95):
            self._find_transfers()
        if any(type(m) is wrappers.OptimizedModule for m in self._step.subject.model.modules()):
            self._note("torch.compile is left out: this is the time in eager mode.")
        return self._found._replace(final=True)

    def _note(self, note: str) -> None:
        self._found = self._found._replace(notes=[*self._found.notes, note])

    @contextmanager
    def _extra(self, doing: str, fraction: float) -> Iterator[None]:
        """Code that cannot bear being watched keeps its total."""
        self._update(doing, fraction, self._found)
        try:
            yield
        except Exception as error:
            self._backend.synchronize()  # raises if the device is lost
            reason = "it ran out of memory" if is_out_of_memory(error) else f"{type(error).__name__}: {error}"
            self._note(f"{doing} failed: {reason.splitlines()[0][:200]}")

    def _timed(self, watcher: Watcher | None = None) -> float:
        self._before_run()
        return self._step.timed(watcher)

    def _time_whole(self) -> None:
        phases: list[list[float]] = []

        def run() -> float:
            stamps = Phases(self._backend) if self._step.options.train else None
            seconds = self._timed(stamps)
            phases.append(stamps.times() if stamps else [])
            return seconds

        def take(summary: timing.Summary) -> None:
            medians = [statistics.median(times) for times in zip(*phases, strict=True)]
            scale = summary.median_s / (sum(medians) or 1.0)
            self._found = self._found._replace(
                total_s=summary.median_s,
                spread_s=summary.spread_s,
                runs=summary.runs,
                stable=summary.stable,
                phases=[(name, scale * seconds) for name, seconds in zip(PHASES, medians, strict=False)],
            )

        start, told = self._clock(), None
        for times in timing.until_stable(run, self._clock):
            if told is None or self._clock() - told >= UPDATE_EVERY_S:
                told = self._clock()
                take(timing.summarise(times))
                self._update("Timing", 0.3 + 0.3 * min((told - start) / timing.WHOLE.most_s, 1), self._found)
        take(timing.summarise(times))
        if self._step.skipped_optimizer:
            self._note("Gradients overflow float16, so the scaler skipped the optimizer's step.")

    def _time_parts(self) -> None:
        model = self._step.subject.model
        runs: list[Stretches] = []

        def run() -> float:
            self._step.reset()
            watch = self._backend.stopwatch()
            timeline = Timeline(watch, model, self._lines)
            with timeline.watching():
                self._timed(timeline)
            runs.append(watch.times())
            return sum(runs[-1].values())

        *_, times = timing.series(run, self._clock, timing.PARTS, lambda _: True)
        parents, includes_waits = attribution.parents_in(model), self._backend.stopwatch().includes_waits
        layers, lines, own = attribution.divide(self._found.total_s, runs, parents, includes_waits)
        self._found = self._found._replace(
            layers=layers,
            lines=[(*line, seconds) for line, seconds in lines.items()],
            own_lines=[(*line, seconds) for line, seconds in own.items()],
            watched_s=statistics.median(times),
        )

    def _follow_memory(self) -> None:
        step, total_s = self._step, self._found.total_s
        self._before_run()
        step.reset()
        usage = self._backend.usage(lambda: step.run(Watcher()), step.resident_bytes())
        self._found = self._found._replace(
            peak_bytes=usage.peak_bytes,
            reserved_bytes=usage.reserved_bytes,
            launch_overhead_s=None if usage.idle_share is None else usage.idle_share * total_s,
        )
        self._before_run()
        step.reset()
        if (busy_s := self._backend.busy_s(lambda: step.run(Watcher()))) is not None:
            self._found = self._found._replace(launch_overhead_s=max(total_s - busy_s, 0.0))

    def _find_transfers(self) -> None:
        self._before_run()
        self._step.reset()
        files = {file for file, _ in self._lines}
        transfers = Transfers(self._backend, self._step.resident(), files.__contains__)
        with transfers.watching():
            self._step.run(Watcher())
        self._found = self._found._replace(events=transfers.events())
