"""Keeps each file's figures and baselines on disk, and shows them while a new window waits for torch.

The file is counted all the same: that warms the workers for the first edit, and mends what no key can see.
"""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from floplens import files
from floplens.analysis.model import Model
from floplens.compare import git
from floplens.compare.baseline import Baseline
from floplens.hardware.device import Device
from floplens.lsp.arrivals import UNCONFIRMED
from floplens.lsp.document import Document, Entry
from floplens.lsp.scheduler import Scheduler
from floplens.pool.counts import Count
from floplens.protocol.reads import Reads, stamp
from floplens.protocol.results import Result
from floplens.source import listing
from floplens.source.entries import ENDINGS
from floplens.source.project import Home
from floplens.store import cache

PAUSE_S = 2.0
"""After the last change to its figures, so that writing them never competes with typing."""

log = logging.getLogger(__name__)


class _Shown(NamedTuple):
    result: Result
    is_factorys: bool
    texts: Mapping[str, str]
    baseline: Result | None
    commit: str
    """Of the baseline."""


class _Figures(NamedTuple):
    entries: Sequence[_Shown]
    not_models: Sequence[str]
    project: str
    """The digest of its other files, any of which may have become the author's way to build a model."""


def _key(count: Count) -> object:
    asked = (
        [(anchor, each.call) for anchor, each in count.tasks],
        [(s.within, s.call) for s in count.elsewhere],
    )
    runs = [([*run.words], run.folder, run.config) for run in count.runs]
    return count.outline.home, count.options, asked, runs, sorted(count.outline.comments.off)


def _project(home: Home, reads: Reads) -> str:
    paths = listing.project_files(home.root, home.path, ENDINGS).files if reads.sought else ()
    return files.digest([(path, stamp(path)) for path in paths if path not in reads.files])


class Reopening:
    def __init__(self, scheduler: Scheduler, on_change: Callable[[Document], None]) -> None:
        self._scheduler, self._on_change = scheduler, on_change
        self._due: dict[Document, asyncio.TimerHandle] = {}
        self._thread = ThreadPoolExecutor(1, "floplens-keep")

    def keep_soon(self, document: Document) -> None:
        if timer := self._due.get(document):
            timer.cancel()
        self._due[document] = asyncio.get_running_loop().call_later(PAUSE_S, self.keep_now, document)

    def keep_now(self, document: Document) -> None:
        """If they are due, and up to date."""
        if (timer := self._due.pop(document, None)) is None:
            return
        timer.cancel()
        entries = [each for each in document.everything() if each.model.ok and not document.is_stale(each)]
        count, reads, buffers = document.count, document.reads, self._scheduler.buffers(document)
        if not entries or count is None or document.counted_revision != document.revision:
            return
        shown = [
            _Shown(
                each.result,
                each not in document.entries,
                {path: text for path, text in each.texts.items() if path in reads.files},
                each.baseline.model.result if each.baseline else None,
                each.baseline.commit if each.baseline else "",
            )
            for each in entries
        ]
        known = cache.premises(reads, [each.path for each in document.open_files.values()], buffers)
        not_models = sorted(document.not_models)

        def keep() -> None:
            cache.keep(
                _key(count), known, buffers, _Figures(shown, not_models, _project(count.outline.home, reads))
            )

        self._thread.submit(keep)

    def close(self) -> None:
        self._thread.shutdown()

    @staticmethod
    def _recalled(
        document: Document, count: Count, target: Device
    ) -> tuple[list[tuple[Entry, bool]], _Figures] | None:
        if (found := cache.recall(_key(count), count.buffers, _Figures)) is None:
            return None
        figures, reads, commit, label = *found, None, document.settings.baseline
        revision = (
            document.revision if figures.project == _project(count.outline.home, reads) else UNCONFIRMED
        )
        if any(each.commit for each in figures.entries) and not document.pinned:
            with suppress(git.GitError):
                commit = git.commit(document.path, label).id
        entries = []
        for each in figures.entries:
            entry = Entry(Model(each.result, count.options, target), revision, each.texts)
            if each.baseline and each.commit == commit:
                entry.baseline = Baseline(
                    label, Model(each.baseline, count.options, target), entry.model, commit
                )
            entries.append((entry, each.is_factorys))
        return entries, figures

    async def recall(self, document: Document) -> None:
        revision = document.revision
        with suppress(ValueError):  # its count will name the setting
            target = await asyncio.to_thread(self._scheduler.calibrations.target, document.settings)
            count = self._scheduler.count_of(document, "", target)
            # After whatever is still being written.
            loop = asyncio.get_running_loop()
            found = await loop.run_in_executor(self._thread, self._recalled, document, count, target)
            if found is not None and document.revision == revision:
                document.entries = [entry for entry, is_factorys in found[0] if not is_factorys]
                document.factory_entries = {e.result.anchor: e for e, is_factorys in found[0] if is_factorys}
                document.not_models = set(found[1].not_models)
                log.info("recalled %s", document.path)
                self._on_change(document)
