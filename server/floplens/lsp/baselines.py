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

PINNED = "the pinned baseline"
MOST_SNAPSHOTS = 3
MOST_MODELS = 32
_NOT_CONFIGURATION = (".py", ".md")

log = logging.getLogger(__name__)


class Baselines:
    def __init__(self, scheduler: Scheduler, on_change: Callable[[Document], None]) -> None:
        self._scheduler, self._on_change = scheduler, on_change
        self._waiting: dict[str, None] = {}
        self._task: asyncio.Task[None] | None = None
        self._snapshots: dict[tuple[git.Commit, str], Snapshot | None] = {}
        self._pins: dict[str, Snapshot] = {}
        """By the path of the document."""
        self._earlier: dict[tuple[Snapshot, str], Earlier] = {}
        self._models: dict[tuple[object, ...], Model | None] = {}

    def request(self, document: Document) -> None:
        self._waiting[document.uri] = None
        if self._task is None or self._task.done():
            self._task = asyncio.ensure_future(self._work())

    def is_pinned(self, document: Document) -> bool:
        return document.path in self._pins

    async def pin(self, document: Document, pinned: bool) -> None:
        """Takes the project as it is now for the document's baseline, or lets go of it. Raises ValueError."""
        old = self._pins.pop(document.path, None)
        if old is not None:
            self._forget(old)
        if pinned and document.outline is not None:
            folder, buffers = snapshots.reach(document.outline.home), self._scheduler.buffers(document)
            self._pins[document.path] = await asyncio.to_thread(
                snapshots.of_present, folder, buffers, self._scheduler.pool.scratch()
            )
        document.pinned = self.is_pinned(document)
        for entry in document.everything():
            entry.baseline = None
        self._on_change(document)
        self.request(document)

    def _forget(self, snapshot: Snapshot) -> None:
        snapshot.remove()
        self._earlier = {key: value for key, value in self._earlier.items() if key[0] is not snapshot}

    def _changed_commit(self, document: Document, unsaved: set[str]) -> git.Commit | None:
        """None if nothing that the file could depend on differs from it."""
        commit, sources = (
            git.commit(document.path, document.settings.baseline),
            {document.path, *document.depends_on},
        )
        if not unsaved.isdisjoint(sources):
            return commit
        for path in commit.changed_since():
            if path in sources or (path.endswith(snapshots.COPIED) and not path.endswith(_NOT_CONFIGURATION)):
                return commit
        return None

    async def _snapshot(self, document: Document) -> Snapshot | None:
        if document.path in self._pins:
            return self._pins[document.path]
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
        except git.GitError as error:
            if document.settings.baseline != "HEAD":  # a folder without git is no mistake
                log.warning("no baseline: %s", error)
            return None
        if commit is None:
            return None
        key = commit, snapshots.reach(document.outline.home)
        if key not in self._snapshots:
            if len(self._snapshots) >= MOST_SNAPSHOTS and (
                old := self._snapshots.pop(next(iter(self._snapshots)))
            ):
                self._forget(old)
            self._snapshots[key] = None  # one that cannot be made is not tried again
            self._snapshots[key] = await asyncio.to_thread(
                snapshots.of_commit, *key, self._scheduler.pool.scratch()
            )
        return self._snapshots[key]

    async def _model(self, document: Document, entry: Entry, snapshot: Snapshot) -> Model | None:
        assert document.outline is not None
        result, now = entry.result, entry.model
        position = next((at for at, e in enumerate(document.anchored(result.anchor)) if e is entry), 0)
        picked = result.anchor in document.chosen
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
            earlier = self._earlier.setdefault(
                (snapshot, document.path),
                Earlier(document.path, snapshot.path_of, document.outline.home.root),
            )
            self._models[key] = await self._scheduler.when_free(partial(earlier.model, now, position, picked))
            if len(self._models) > MOST_MODELS:
                del self._models[next(iter(self._models))]
        return self._models.get(key)

    async def _compare(self, document: Document) -> None:
        entries = [
            entry for entry in document.everything() if entry.model.ok and not document.is_stale(entry)
        ]
        snapshot = await self._snapshot(document) if entries else None
        for entry in entries:
            before = entry.baseline and entry.baseline.model
            if snapshot is not None and not os.path.isdir(snapshot.folder):
                return
            model = await self._model(document, entry, snapshot) if snapshot else None
            if model is not before:
                label = PINNED if document.pinned else document.settings.baseline
                entry.baseline = Baseline(label, model, entry.model) if model else None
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
