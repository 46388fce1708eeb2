"""Makes a DataLoader's batches in this process: real samples, put together on the virtual machine."""

import copy
import statistics
import time
from functools import partial
from typing import Any, NamedTuple

from floplens.protocol.runs import Loading
from floplens.worker.dryrun.loops import Loop, Loops
from floplens.worker.machine import modes
from floplens.worker.machine.cuda import running
from floplens.worker.tracing import private
from floplens.worker.tracing.nesting import tensors_within

SAMPLES_READ = 8
LARGE_SAMPLE_BYTES = 2**16
"""Where the first samples of a batch are this large and all of one shape, they stand for the rest."""
ROWS_PREPARED, MAX_ROWS = 2048, 2**20


class _Batch(NamedTuple):
    row: int
    samples: int
    reading_s: float
    workers: int


def _as_they_are(samples: Any) -> Any:
    return samples


class Batches:
    def __init__(self, loops: Loops) -> None:
        self._loops = loops
        self._rows: list[tuple[int, int]] = []
        self._batches: list[_Batch] = []
        self._workers = 0

    def start(self, original: Any, loader: Any) -> Any:
        alone = copy.copy(loader)
        vars(alone).update(num_workers=0, timeout=0, pin_memory=False, persistent_workers=False)
        batches = modes.for_real(original, alone)
        vars(batches)["_next_index"] = partial(modes.for_real, next, batches._sampler_iter)
        try:
            total = len(loader)
        except (TypeError, ValueError, NotImplementedError):
            total = None
        vars(batches)["floplens"] = (
            Loop(self._loops, self._loops.progress.loop_line(), total),
            loader.num_workers,
        )
        return batches

    def next(self, original: Any, batches: Any) -> Any:
        """Where none of the user's loops takes the batches, a library's does, and it ends when they do."""
        loops, progress = self._loops, self._loops.progress
        if "floplens" not in vars(batches):
            return original(batches)
        loop, self._workers = vars(batches)["floplens"]
        if batches._num_yielded and not any(each.ticked > loop.began for each in loops.running):
            is_training = loop.has_stepped and not (progress.is_over and progress.trainings[-1].overrun)
            if not loop.goes_on() and not is_training:
                raise StopIteration
        first = loops.last_batch_row = len(progress.recording.rows)
        try:
            return original(batches)
        finally:
            self._rows.append((first, len(progress.recording.rows)))

    def _read(self, original: Any, fetcher: Any, indices: Any) -> Any:
        """A data set that uses the GPU itself can only run on the virtual one."""
        if not vars(fetcher).get("floplens_needs_machine"):
            try:
                return modes.for_real(original, fetcher, indices)
            except (RuntimeError, AssertionError, TypeError):
                if not hasattr(fetcher.dataset, "__getitem__"):
                    raise
                vars(fetcher)["floplens_needs_machine"] = True
        return original(fetcher, indices)

    def _can_repeat(self, samples: Any) -> bool:
        with private.without_modes():
            tensors = [tensors_within(sample) for sample in samples] if isinstance(samples, list) else [[]]
            shapes = {tuple(tensor.shape for tensor in own) for own in tensors}
            is_image = any(each.nbytes >= LARGE_SAMPLE_BYTES and each.dim() > 1 for each in tensors[0])
        return len(shapes) == 1 and is_image and self._loops.progress.simulation.shows_gpu

    def fetch(self, original: Any, fetcher: Any, indices: Any) -> Any:
        collate, fetcher.collate_fn, began_s = fetcher.collate_fn, _as_they_are, time.perf_counter()
        in_parts = (
            fetcher.auto_collation and not hasattr(fetcher, "dataset_iter") and len(indices) > SAMPLES_READ
        )
        share = 1.0
        try:
            samples = self._read(original, fetcher, indices[:SAMPLES_READ] if in_parts else indices)
            if in_parts and self._can_repeat(samples):
                samples = [samples[at % SAMPLES_READ] for at in range(len(indices))]
                share = SAMPLES_READ / len(indices)
            elif in_parts:
                began_s = time.perf_counter()
                samples = self._read(original, fetcher, indices)
        finally:
            fetcher.collate_fn = collate
        row, seconds = len(self._loops.progress.recording.rows), (time.perf_counter() - began_s) / share
        self._batches.append(
            _Batch(row, len(indices) if fetcher.auto_collation else 0, seconds, self._workers)
        )
        return collate(samples)

    def samples_in(self, first_row: int, end_row: int) -> int:
        return sum(each.samples for each in self._batches if first_row <= each.row < end_row)

    def record(self, rows: tuple[int, int]) -> Loading:
        """With the times of the batches that are read in those rows."""
        own = [each for each in self._batches if rows[0] <= each.row <= rows[1]] or self._batches[-1:]
        if not own:
            return Loading(self._rows)
        return Loading(self._rows, statistics.median(each.reading_s for each in own), own[-1].workers)


def first_rows(original: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
    """`map` and `filter` of Hugging Face's data sets. What the first rows give is repeated."""
    kwargs, rows = {**kwargs, "num_proc": None}, len(dataset)
    if rows <= ROWS_PREPARED:
        return modes.for_real(original, dataset, *args, **kwargs)
    running().assume(
        f"Only the first {ROWS_PREPARED:,} rows of the data are prepared. They stand for the rest."
    )
    with modes.suspended():
        done = original(dataset.select(range(ROWS_PREPARED)), *args, **kwargs)
        count = min(len(done) * rows // ROWS_PREPARED, MAX_ROWS)
        return done.select([at % len(done) for at in range(count)], keep_in_memory=True)
