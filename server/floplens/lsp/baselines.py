"""Counts each open model as its baseline has it, whenever nothing else is waiting to be counted."""

import asyncio
import logging
import os
from collections.abc import Callable
from functools import partial

from floplens.analysis.model import Model
from floplens.compare import git, snapshots
from floplens.compare.baseline import Baseline
from floplens.compare.earlier import Earlier
from floplens.compare.snapshots import Snapshot
from floplens.lsp.document import Document, Entry
from floplens.lsp.scheduler import LONGEST_PAUSE_S, Scheduler
from floplens.pool.counts import Cancelled
from floplens.pool.workers import Unusable
from floplens.source import project
from floplens.source.notebooks import is_notebook

PINNED = "the pinned baseline"
MOST_SNAPSHOTS = 3
MOST_MODELS = 32

log = logging.getLogger(__name__)


class Baselines:
    def __init__(
        self, scheduler: Scheduler, on_change: Callable[[Document], None], on_problem: Callable[[], None]
    ) -> None:
        self._scheduler, self._on_change, self._on_problem = scheduler, on_change, on_problem
        self._waiting: dict[str, None] = {}
        self._task: asyncio.Task[None] | None = None
        self._snapshots: dict[tuple[git.Commit, str, str], Snapshot | str] = {}
        """Or why it cannot be made."""
        self._pins: list[Snapshot] = []
        self._earlier: dict[Snapshot, Earlier] = {}
        self._models: dict[tuple[object, ...], Model | None] = {}

    def request(self, document: Document) -> None:
        self._waiting[document.uri] = None
        if self._task is None or self._task.done():
            self._task = asyncio.ensure_future(self._work())

    def _pin_of(self, document: Document) -> Snapshot | None:
        return next((pin for pin in self._pins if project.is_within(document.path, pin.top)), None)

    def is_pinned(self, document: Document) -> bool:
        return self._pin_of(document) is not None

    async def pin(self, document: Document, pinned: bool) -> None:
        """Takes the project as it is now for its files' baseline, or lets go of it. Raises ValueError."""
        old, documents = self._pin_of(document), self._scheduler.documents
        if pinned and document.outline is not None:
            folder, buffers = snapshots.reach(document.outline.home), self._scheduler.buffers(document)
            buffers |= {each.path: each.text for each in documents.values() if is_notebook(each.path)}
            read = [path for other in documents.values() for path in other.reads.files]
            scratch = self._scheduler.pool.scratch()
            self._pins.append(await asyncio.to_thread(snapshots.of_present, folder, buffers, read, scratch))
        if old is not None and old in self._pins:
            self._pins.remove(old)
            self._forget(old)
        for other in documents.values():
            if other.pinned or self.is_pinned(other):
                other.pinned = self.is_pinned(other)
                for entry in other.everything():
                    entry.baseline = None
                self._on_change(other)
                self.request(other)

    def _forget(self, snapshot: Snapshot) -> None:
        snapshot.remove()
        self._earlier.pop(snapshot, None)

    def _changed_commit(self, document: Document, unsaved: set[str]) -> git.Commit | None:
        """None if nothing that the file could depend on differs from it."""
        commit, reads = git.commit(document.path, document.settings.baseline), document.reads
        changed = {*unsaved, *commit.changed_since()}
        if document.path in changed or not changed.isdisjoint(reads.files):
            return commit
        # The file that built the model then may be gone.
        return commit if reads.sought and not all(map(os.path.exists, changed)) else None

    async def _snapshot(self, document: Document) -> Snapshot | None:
        """Raises ValueError."""
        if pin := self._pin_of(document):
            return pin
        if (
            document.settings.baseline.lower() == "off"
            or not document.outline
            or not document.outline.home.first
        ):
            return None
        try:
            commit = await asyncio.to_thread(
                self._changed_commit, document, set(self._scheduler.buffers(document))
            )
        except git.GitError:
            if document.settings.baseline != "HEAD":  # a folder without git is no mistake
                raise
            return None
        if commit is None:
            return None
        key = commit, snapshots.reach(document.outline.home), document.path * is_notebook(document.path)
        if key not in self._snapshots:
            if len(self._snapshots) >= MOST_SNAPSHOTS:
                old = self._snapshots.pop(next(iter(self._snapshots)))
                if isinstance(old, Snapshot):
                    self._forget(old)
            try:
                scratch = self._scheduler.pool.scratch()
                self._snapshots[key] = await asyncio.to_thread(snapshots.of_commit, *key[:2], scratch, key[2])
            except (OSError, ValueError) as error:
                self._snapshots[key] = str(error)
        if isinstance(snapshot := self._snapshots[key], str):
            raise ValueError(snapshot)
        return snapshot

    async def _model(self, document: Document, entry: Entry, snapshot: Snapshot) -> Model | None:
        assert document.outline is not None
        result, now = entry.result, entry.model
        position = next((at for at, e in enumerate(document.anchored(result.anchor)) if e is entry), 0)
        choice = document.choices.of(document.outline).get(result.anchor)
        picked = choice is not None and choice.scenario is not None
        key = (
            snapshot,
            document.path,
            result.anchor,
            position,
            picked,
            result.scenario.call,
            now.options,
            repr(now.target),
        )
        if key not in self._models:
            earlier = self._earlier.setdefault(snapshot, Earlier(snapshot.path_of))
            question = partial(earlier.model, document.outline, now, position, picked)
            self._models[key] = await self._scheduler.when_free(question)
            if len(self._models) > MOST_MODELS:
                del self._models[next(iter(self._models))]
        return self._models.get(key)

    async def _compare(self, document: Document) -> None:
        entries = [
            entry for entry in document.everything() if entry.model.ok and not document.is_stale(entry)
        ]
        snapshot, problem = None, None
        try:
            snapshot = await self._snapshot(document) if entries else None
        except ValueError as error:
            problem = f"There is no baseline: {error}"
        if entries and problem != document.baseline_problem:
            document.baseline_problem = problem
            self._on_change(document)
            self._on_problem()
        commit = next((key[0].id for key, made in self._snapshots.items() if made is snapshot), "")
        for entry in entries:
            before = entry.baseline and entry.baseline.model
            if snapshot is not None and not os.path.isdir(snapshot.folder):
                return
            model = await self._model(document, entry, snapshot) if snapshot else None
            if model is not before:
                label = PINNED if document.pinned else document.settings.baseline
                entry.baseline = Baseline(label, model, entry.model, commit) if model else None
                self._on_change(document)

    async def _work(self) -> None:
        while self._waiting:
            await asyncio.sleep(LONGEST_PAUSE_S)
            uri = next(iter(self._waiting))
            del self._waiting[uri]
            try:
                if document := self._scheduler.documents.get(uri):
                    await self._compare(document)
            except Cancelled:
                self._waiting[uri] = None
            except (OSError, ValueError, Unusable) as error:
                log.warning("no baseline: %s", error)
