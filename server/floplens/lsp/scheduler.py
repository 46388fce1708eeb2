"""Counts open files one at a time. A new revision cancels the work on the old one."""

import asyncio
import contextlib
import logging
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from floplens.analysis.model import Model
from floplens.analysis.whatif import Tracer, WhatIf
from floplens.config import tasks
from floplens.config.options import Options
from floplens.hardware.device import Device
from floplens.lsp.arrivals import Arrivals
from floplens.lsp.calibrations import Calibrations
from floplens.lsp.document import Document, Entry
from floplens.pool.counts import Cancelled, Count
from floplens.pool.engines import Engine
from floplens.pool.workers import KEPT, Pool, Unusable
from floplens.protocol.reads import Reads, stamp
from floplens.protocol.results import Result
from floplens.source.launches import Entry as Way
from floplens.source.scenario import Scenario

IDLE_S = 15 * 60
"""After this long with nothing to count, the workers stop."""
SHORTEST_PAUSE_S, KEYSTROKE_S, LONGEST_PAUSE_S = 0.005, 0.08, 0.3

LARGEST_BATCH = "largest batch"
"""In the place of a factory's name, which it cannot be."""

Answer = TypeVar("Answer")
log = logging.getLogger(__name__)


class Scheduler:
    def __init__(
        self,
        documents: dict[str, Document],
        on_change: Callable[[Document], None],
        on_status: Callable[[bool, str, str | None], None],
    ) -> None:
        self.documents = documents
        self.pool = Pool(sys.executable, KEPT)
        self.engine = Engine(self.pool)
        self.calibrations = Calibrations(self.engine, lambda: bool(self._waiting or self._running))
        self._on_change, self._on_status = on_change, on_status
        self._thread = ThreadPoolExecutor(1, "floplens-count")
        self._waiting: dict[tuple[str, str], float] = {}
        """When each document, or factory of one, is due."""
        self._running: tuple[str, str] | None = None
        self._started: Count | None = None
        """Of the running job, once it has started one."""
        self._asking: Count | None = None
        self._yielding: Count | None = None
        self.users_runs: Callable[[], list[Way]] = list
        self.on_counted: Callable[[Document], None] = lambda document: None
        self._wake = asyncio.Event()
        self._progress = asyncio.Event()
        self._loop: asyncio.Task[None] | None = None

    def request(self, document: Document, factory: str = "") -> None:
        """Counts the document's classes, or with `factory` that function's model."""
        key = (document.uri, factory)
        if not factory:
            self.cancel(document)
        elif key in self._waiting or self._running == key:
            return
        if self._yielding:
            self._yielding.cancel()
        # A slow model waits for a pause in the typing. A wait that is shorter than a keystroke saves nothing.
        pause_s = min(document.count_s / 10, LONGEST_PAUSE_S)
        self._waiting[key] = time.monotonic() + (pause_s if pause_s > KEYSTROKE_S else SHORTEST_PAUSE_S)
        self._wake.set()
        self._loop = self._loop or asyncio.ensure_future(self._work())

    def refresh(self, document: Document, factory: str) -> None:
        """Counts a factory that is being looked at, if it is out of date and the settings allow it."""
        counts = document.settings.count_on == "type" or document.counted_revision == document.revision
        has_scenario = any(entry.result.anchor == factory for entry in document.entries)
        is_due = all(entry.revision != document.revision for entry in document.anchored(factory))
        if document.allowed and counts and is_due and not has_scenario and not document.broken:
            self.request(document, factory)

    def cancel(self, document: Document) -> None:
        self._waiting = {key: due for key, due in self._waiting.items() if key[0] != document.uri}
        if self._asking and self._asking.outline.home.path == document.path:
            self._asking.cancel()
        if self._running and self._running[0] == document.uri and self._started:
            self._started.cancel()

    def is_busy_with(self, document: Document) -> bool:
        keys = filter(None, (*self._waiting, self._running))
        return any(uri == document.uri and factory != LARGEST_BATCH for uri, factory in keys)

    async def finished(self, document: Document) -> None:
        while self.is_busy_with(document):
            self._progress.clear()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._progress.wait(), 1)

    def buffers(self, document: Document) -> dict[str, str]:
        """The unsaved text of every open file; during a syntax error, the last that parsed."""
        wanted = [document] if document.settings.count_on == "save" else self.documents.values()
        return {other.path: other.outline.text for other in wanted if other.unsaved and other.outline}

    async def _work(self) -> None:
        while True:
            self._wake.clear()
            # The file last edited goes first, and factories last.
            key = min(self._waiting, key=lambda k: (bool(k[1]), -self._waiting[k] * (not k[1])), default=None)
            delay = IDLE_S if key is None else self._waiting[key] - time.monotonic()
            if delay > 0:
                try:
                    await asyncio.wait_for(self._wake.wait(), delay)
                except asyncio.TimeoutError:
                    if key is None:
                        await asyncio.get_running_loop().run_in_executor(self._thread, self.pool.stop)
                        await self._wake.wait()
                continue
            assert key is not None
            del self._waiting[key]
            self._running, problem = key, None
            try:
                document = self.documents[key[0]]
                await (
                    self._find_largest_batch(document)
                    if key[1] == LARGEST_BATCH
                    else self._count(document, key[1])
                )
            except Cancelled:
                pass
            except (Unusable, ValueError) as error:
                problem = str(error)
            except Exception as error:
                log.exception("counting failed")
                problem = f"FlopLens failed: {error!r}"
            self._running = self._started = None
            self._progress.set()
            if problem or not self._waiting:
                self._on_status(False, "", problem)

    def count_of(self, document: Document, factory: str, target: Device) -> Count:
        """All that it would be asked now. Raises ValueError."""
        assert document.outline is not None
        settings, choices, buffers = document.settings, document.choices, self.buffers(document)
        outline, given = tasks.given(document.outline, settings)
        count = Count(outline, settings.options(target.gpu), [], not factory, buffers, with_choices=True)
        if factory:
            count.tasks = [(factory, outline.scenario_of(factory))]
        else:
            count.tasks = choices.tasks(outline, given)
            count.runs = [*choices.variants(document.path), *self.users_runs(), *settings.entries]
            count.elsewhere = list(choices.containing(outline.home, document.workspace, buffers))
        return count

    async def _count(self, document: Document, factory: str) -> None:
        loop, settings, revision = asyncio.get_running_loop(), document.settings, document.revision
        if document.outline is None:
            return
        self._on_status(True, f"Counting {factory or document.outline.home.module}", None)
        self.pool.warm()
        target = await loop.run_in_executor(self._thread, self.calibrations.target, settings)
        if document.reopening is not None:
            await document.reopening
        if document.revision != revision or document.uri not in self.documents:
            return
        count = self.count_of(document, factory, target)
        texts = {other.path: other.outline.text for other in self.documents.values() if other.outline}
        arrivals = Arrivals(document, factory, count.options, target, texts, self._on_change)
        count.kept = arrivals.kept
        count.on_result = lambda result: loop.call_soon_threadsafe(arrivals.take, result)
        if arrivals.wants_drafts:
            count.on_draft = lambda result: loop.call_soon_threadsafe(arrivals.take_draft, result)
        chosen = document.choices.paths(document.workspace or count.outline.home.root)
        self._started, reads = count, Reads({path: stamp(path) for path in chosen})
        await loop.run_in_executor(self._thread, count.run, self.pool)
        log.info("counted %s %s in %.2f s", document.path, factory, time.monotonic() - arrivals.started)
        if document.revision != revision:
            return
        arrivals.finish(count, reads)
        if not factory and document.active in document.factory_entries:
            self.refresh(document, document.active or "")
        if settings.train:
            self._waiting[document.uri, LARGEST_BATCH] = time.monotonic() + LONGEST_PAUSE_S
        self.on_counted(document)

    async def when_free(self, work: Callable[[Callable[[Count], Count]], Answer]) -> Answer:
        """For work that gives way to all other. Raises Cancelled if there is some, or once there is."""

        def run(count: Count) -> Count:
            self._yielding = count
            if self._waiting or self._running:
                raise Cancelled
            return count.run(self.pool)

        if self._waiting or self._running:
            raise Cancelled
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work, run)
        finally:
            self._yielding = None
            self._wake.set()  # the workers' idle time starts anew

    async def ask(
        self, document: Document, entry: Entry, question: Callable[[Model, Tracer], Answer]
    ) -> Answer:
        """For a question that takes further traces, between which other work gets its turn.

        Raises Cancelled if the document changes.
        """
        outline, buffers, counts = document.outline, self.buffers(document), list[Count]()
        is_wanted = True
        assert outline is not None

        def trace(scenario: Scenario, options: Options) -> Result:
            count = self._asking = Count(outline, options, [("", scenario)], False, buffers)
            counts[:] = [count]
            if not is_wanted or document.revision != entry.revision or document.uri not in self.documents:
                raise Cancelled
            return count.run(self.pool).results[0]

        try:
            return await asyncio.to_thread(
                question, entry.model, lambda *args: self._thread.submit(trace, *args).result()
            )
        finally:
            is_wanted = False
            for count in counts:
                count.cancel()

    async def _find_largest_batch(self, document: Document) -> None:
        for entry in list(document.everything()):
            if entry.model.ok and not document.is_stale(entry) and entry.model.largest_batch is None:
                largest = await self.ask(document, entry, lambda *args: WhatIf(*args).largest_batch())
                entry.model.largest_batch = largest
                self._on_change(document)

    def close(self) -> None:
        for count in (self._asking, self._yielding, self._started):
            if count:
                count.cancel()
        self.engine.stop()
        self.pool.shut_down()
        self._thread.shutdown(wait=True, cancel_futures=True)
        self.pool.close()
