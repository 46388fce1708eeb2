"""The editor's dry run. Once the user has asked for one, it follows their edits until it is cleared."""

import asyncio
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from floplens.analysis.deadlocks import DEADLOCK
from floplens.analysis.model import Model
from floplens.analysis.reruns import Rerun
from floplens.analysis.runs import Run
from floplens.config import settings as configuration
from floplens.config.options import Options
from floplens.config.runs import Launch
from floplens.config.settings import Settings
from floplens.hardware.device import Device
from floplens.lsp.document import Document, Entry, ShownRun
from floplens.lsp.scheduler import IDLE_S, Scheduler
from floplens.pool.counts import Cancelled
from floplens.pool.runs import DryRun
from floplens.pool.workers import Pool, Unusable
from floplens.protocol.decoding import decode
from floplens.protocol.reads import Reads
from floplens.protocol.results import Result
from floplens.protocol.runs import RunResult
from floplens.render import runs
from floplens.source import project
from floplens.source.notebooks import is_notebook
from floplens.source.scenario import Scenario
from floplens.store import cache, records

PAUSE_S = 1.5
"""After the last edit, before it runs again."""
_KIND = "runs"

Answer = TypeVar("Answer")


class Asked(NamedTuple):
    words: list[str]
    folder: str


class _Kept(NamedTuple):
    results: Sequence[RunResult]
    texts: Mapping[str, str]


def _key(launch: Launch, options: Options) -> object:
    return list(launch.command.words), launch.folder, launch.cluster, options


class Runs:
    def __init__(
        self,
        scheduler: Scheduler,
        settings: Callable[[], Mapping[str, Any]],
        on_change: Callable[[Document], None],
    ) -> None:
        """`settings` are the editor's."""
        self.shown = ShownRun()
        self.reads = Reads()
        self.on_update: Callable[[str], object] = lambda message: None
        self.on_shown: Callable[[], None] = lambda: None
        self._documents, self._calibrations = scheduler.documents, scheduler.calibrations
        self._settings, self._on_change = settings, on_change
        # Its own workers, so that typing never waits for a run.
        self._pool, self._thread = Pool(sys.executable), ThreadPoolExecutor(1, "floplens-run")
        self._asked: Asked | None = None
        self._premises: object = None
        self._running: DryRun | None = None
        self._revision = 0
        self._made: dict[str, Launch] = {}
        """By script. They say at what size its classes are meant."""
        scheduler.users_runs = lambda: [launch.entry for launch in reversed(self._made.values())]
        self._timer: asyncio.TimerHandle | None = None
        self._following: asyncio.Future[None] | None = None

    @property
    def run(self) -> Run | None:
        return self.shown.entries[0].run if self.shown.entries else None

    def _refresh(self, also: Any = ()) -> None:
        for document in list(self._documents.values()):
            if document.path in (self.shown.script, *self.shown.files, *also):
                document.had_run = True
                self._on_change(document)

    def _later(self, seconds: float, action: Callable[[], object]) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, action)

    def _rest(self) -> None:
        self._later(IDLE_S, lambda: self._thread.submit(self._pool.stop))

    def cancel(self) -> None:
        self._revision += 1
        if self._running is not None:
            self._running.cancel()
        if self.shown.activity:
            self.shown.activity = ""
            self._refresh()
        self._rest()

    def clear(self) -> None:
        self.cancel()
        before, self._asked, self.reads = (self.shown.script, *self.shown.files), None, Reads()
        for script in self._made:
            records.write(_KIND, script, "", None)
        vars(self.shown).update(vars(ShownRun()))
        self._thread.submit(self._pool.stop)
        self._refresh(before)

    def close(self) -> None:
        self._revision += 1
        if self._running is not None:
            self._running.cancel()
        self._pool.shut_down()
        self._thread.shutdown(wait=True)
        self._pool.close()

    def resume(self, folders: Sequence[str], opened: str) -> None:
        """Takes up the runs that an earlier window made in those folders, once a file of theirs opens.

        It shows the last. A notebook may have another interpreter, and so another server.
        """
        if self._asked is not None:
            return
        for script, _, asked in records.read(_KIND, lambda r: decode([r["words"], r["folder"]], Asked)):
            is_near = any(project.is_within(script, folder) for folder in folders)
            if script == opened or (is_near and not (is_notebook(script) or is_notebook(opened))):
                with suppress(ValueError):  # the script has gone
                    self._made[script], self._asked = self._resolve(asked)[0], asked
        if self._asked is not None:
            self._following = asyncio.ensure_future(self._follow(is_resumed=True))

    def _resolve(self, asked: Asked) -> tuple[Launch, Settings]:
        """The editor's time limit is that of a count."""
        own = {name: value for name, value in self._settings().items() if name != "timeout"}
        return configuration.for_run(*asked, own)

    def _buffers(self) -> dict[str, str]:
        return {d.path: d.outline.text for d in self._documents.values() if d.unsaved and d.outline}

    async def _in_thread(
        self, settings: Settings, work: Callable[[Rerun], Answer], fetch: bool = False
    ) -> Answer:
        loop, revision = asyncio.get_running_loop(), self._revision
        buffers = self._buffers()

        def rerun(launch: Launch, target: Device) -> Run:
            options = settings.options(target.gpu)
            tell = lambda message: loop.call_soon_threadsafe(self.on_update, message)  # noqa: E731
            self._running = running = DryRun(launch, options, buffers, tell, fetch)
            if revision != self._revision:
                raise Cancelled
            results = running.run(self._pool)
            self.reads = (
                running.reads.with_those_of(self.reads.renewed()) if results[0].failure else running.reads
            )
            return Run(launch, results, options, target, settings.advice)

        answer = await loop.run_in_executor(self._thread, work, rerun)
        if revision != self._revision:
            raise Cancelled
        self._rest()
        return answer

    async def start(self, asked: Asked, fetch: bool = False, is_resumed: bool = False) -> Run:
        """One that is resumed comes from the disk, if it is up to date there.

        Raises ValueError, Unusable or Cancelled.
        """
        launch, settings = self._resolve(asked)
        self.cancel()
        before, shown, revision = (self.shown.script, *self.shown.files), self.shown, self._revision
        if launch.path != shown.script:
            shown.entries, shown.files, self.reads = [], [launch.path], Reads()
        self._asked, self._premises = asked, _premises(launch, settings)
        shown.script, shown.is_stale, shown.activity = launch.path, True, "Running"
        self._refresh(before)
        texts: Mapping[str, str] = {
            each.path: each.outline.text for each in self._documents.values() if each.outline
        }

        buffers = self._buffers()

        def work(rerun: Rerun) -> Run:
            nonlocal texts
            target = self._calibrations.target(settings)
            key = _key(launch, options := settings.options(target.gpu))
            if found := is_resumed and cache.recall(key, buffers, _Kept):
                (results, texts), self.reads = found
                run = Run(launch, results, options, target, settings.advice)
            elif is_resumed and settings.count_on == "command":
                raise Cancelled
            else:
                run = rerun(launch, target)
                if run.failure is None:
                    read = {path: text for path, text in texts.items() if path in self.reads.files}
                    known = cache.premises(self.reads, read, read)
                    self._thread.submit(cache.keep, key, known, buffers, _Kept(run.results, read))
            runs.summary(run)  # so that its figures are worked out on this thread
            return run

        try:
            run = await self._in_thread(settings, work, fetch)
        finally:
            if revision == self._revision:
                shown.activity = ""
                self._refresh()
        self._made.pop(launch.path, None)
        self._made[launch.path] = launch
        records.write(_KIND, launch.path, "", asked._asdict())
        self._show(run, texts)
        self._calibrations.follow([run.target])
        self.on_shown()
        return run

    def _show(self, run: Run, texts: Mapping[str, str]) -> None:
        shown, before, failure = self.shown, self.shown.files, run.failure
        entries: list[Entry] = []
        for each in run.stages:
            name = runs.title(each)
            count = sum(entry.result.stage == each.stage.kind for entry in entries)
            anchor = f"{name} {count + 1}" if count else name
            entries.append(
                Entry(
                    replace(each.model, result=each.model.result._replace(anchor=anchor)), 0, texts, run=run
                )
            )
        if failure is not None and not run.result.is_guessed and failure.exception != DEADLOCK:
            result = Result(
                os.path.basename(run.launch.path), "Dry run", Scenario(str(run.launch.command)), failure
            )
            earlier = shown.entries[0].good if shown.entries else None
            entries = [Entry(Model(result, run.options, run.target), 0, texts, earlier, run=run)]
        looked_at = shown.entries[0].result.anchor if shown.entries else ""
        shown.entries, shown.is_stale = (
            sorted(entries, key=lambda entry: entry.result.anchor != looked_at),
            False,
        )
        traces = filter(None, (entry.shown.result.trace for entry in entries))
        ran = {trace.files[site.file] for trace in traces for site in trace.sites}
        shown.files = {run.launch.path, *ran, *filter(None, [failure and failure.file])}
        self._refresh(before)

    def look_at(self, entry: Entry) -> None:
        """The lines follow the stage that the panel shows."""
        if self.shown.entries[0] is not entry:
            self.shown.entries.sort(key=lambda other: other is not entry)
            self._refresh()

    async def vary(self, question: Callable[[Run, Settings, Rerun], Answer]) -> Answer:
        """For a question that takes further dry runs. Raises as `start` does."""
        run, reads = self.run, self.reads
        if run is None or self._asked is None or run.failure is not None or self.shown.is_stale:
            raise ValueError("The script must run before it can be varied")
        settings = self._resolve(self._asked)[1]
        try:
            return await self._in_thread(settings, lambda rerun: question(run, settings, rerun))
        finally:
            self.reads = reads if run is self.run else self.reads

    def file_changed(self, path: str, runs_again: bool = True) -> None:
        if self._asked is not None and (path in self.reads.files or path in self.shown.files):
            self._outdate(runs_again)

    def settings_changed(self) -> None:
        if self._asked is not None:
            with suppress(ValueError):
                if _premises(*self._resolve(self._asked)) != self._premises:
                    self._outdate(True)

    def target_changed(self) -> None:
        self._outdate(True)

    def _outdate(self, runs_again: bool) -> None:
        self.cancel()
        self.reads, self.shown.is_stale = self.reads.renewed(), True
        self._refresh()
        if runs_again:
            self._later(PAUSE_S, lambda: setattr(self, "_following", asyncio.ensure_future(self._follow())))

    async def _follow(self, is_resumed: bool = False) -> None:
        if self._asked is not None:
            with suppress(Cancelled, ValueError, Unusable):
                await self.start(self._asked, is_resumed=is_resumed)


def _premises(launch: Launch, settings: Settings) -> object:
    return launch, settings.target, settings.devices, settings.guard, settings.network_gbps
