"""Puts the results of one count into their document, as they arrive."""

import time
from collections.abc import Callable, Mapping

from floplens.analysis.model import Model
from floplens.config.options import Options
from floplens.hardware.targets import Device
from floplens.lsp.document import Document, Entry
from floplens.lsp.unfinished import is_unfinished
from floplens.pool.counts import Count
from floplens.protocol.reads import Reads
from floplens.protocol.results import Result

UNCONFIRMED = -1
"""The revision of a draft, which is thereby shown as stale."""


class Arrivals:
    def __init__(
        self,
        document: Document,
        factory: str,
        options: Options,
        target: Device,
        texts: Mapping[str, str],
        on_change: Callable[[Document], None],
    ) -> None:
        self._document, self._revision, self._factory = document, document.revision, factory
        self._options, self._target, self._texts, self._on_change = options, target, texts, on_change
        self._previous = document.anchored(factory) if factory else list(document.entries)
        self._fresh: list[Entry] = []
        self._first_s: float | None = None
        self.started = time.monotonic()
        good = [entry.good for entry in self._previous if entry.good]
        self.kept = [entry.result for entry in good if not entry.is_unfinished]
        is_edited = any(entry.texts.get(document.path) != texts.get(document.path) for entry in good)
        self.wants_drafts = is_edited or not self._previous

    def _replacing(self, result: Result, revision: int) -> Entry | None:
        """An entry in the place of the one before it. None if the document has moved on."""
        document = self._document
        if document.revision != self._revision or document.outline is None:
            return None
        self._first_s = self._first_s or time.monotonic() - self.started
        old = next((entry for entry in self._previous if entry.result.anchor == result.anchor), None)
        self._previous = [entry for entry in self._previous if entry is not old]
        entry = Entry(Model(result, self._options, self._target), revision, self._texts)
        entry.is_unfinished = is_unfinished(result, document.outline, document.saved_classes)
        return document.renewed(entry, old)

    def _show(self) -> None:
        if self._factory:
            self._document.factory_entries[self._factory] = [*self._fresh, *self._previous][0]
        else:
            self._document.entries = self._fresh + self._previous
        self._on_change(self._document)

    def take(self, result: Result) -> None:
        if entry := self._replacing(result, self._revision):
            self._fresh.append(entry)
            self._show()

    def take_draft(self, result: Result) -> None:
        """The figures of the last scenario, which the search has yet to confirm."""
        at = next((at for at, e in enumerate(self._previous) if e.result.anchor == result.anchor), 0)
        if entry := self._replacing(result, UNCONFIRMED):
            self._previous.insert(at, entry)
            self._show()

    def finish(self, count: Count, also_read: Reads) -> None:
        document, reads = self._document, count.reads.with_those_of(also_read)
        if self._factory:
            document.reads = document.reads.with_those_of(reads)
            return
        # A count that failed may have ended before it came to the file that will mend it.
        has_failed = not all(entry.model.ok for entry in self._fresh)
        document.reads = reads.with_those_of(document.reads.renewed()) if has_failed else reads
        is_first = document.counted_revision < 0
        # The first count also waits for torch to load, which says nothing of the model.
        document.count_s = 0.0 if is_first else self._first_s or 0.0
        has_changed = is_first or bool(self._previous) or document.not_models != count.not_models
        document.entries = self._fresh + ([] if count.is_loadable else self._previous)
        document.count, document.not_models, document.counted_revision = (
            count,
            count.not_models,
            self._revision,
        )
        if has_changed:
            self._on_change(document)
