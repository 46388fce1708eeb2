"""The open files, and what each change means for their figures."""

import asyncio
import os
from pathlib import Path
from typing import Any

from lsprotocol import types
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path

from floplens.config import settings as configuration
from floplens.config.settings import Settings
from floplens.lsp import diagnostics
from floplens.lsp.baselines import Baselines
from floplens.lsp.document import Document
from floplens.lsp.lenses import start_of
from floplens.lsp.scheduler import Scheduler
from floplens.protocol import editor
from floplens.source import project, text
from floplens.source.scenario import FOUND

REFRESH_PAUSE_S = 0.03
"""Results that arrive within it share one refresh."""


def path_of(uri: str) -> str | None:
    path = to_fs_path(uri) if uri.startswith("file:") else None
    return path and text.canonical(path)


class Workspace:
    def __init__(self, server: LanguageServer) -> None:
        self.server = server
        self.documents: dict[str, Document] = {}
        self.editor_settings: dict[str, Any] = {}
        self.scheduler = Scheduler(self.documents, self.changed, self._status)
        self.baselines = Baselines(self.scheduler, self.changed)
        self.scheduler.on_counted = self._counted
        self._changed: dict[str, Document] = {}
        self._files_with_mistakes: set[str] = set()
        self._problem: str | None = None
        self._is_silent = False

    def get(self, uri: str) -> Document | None:
        """The document, unless FlopLens is switched off for it."""
        document = self.documents.get(uri)
        if document is None or not document.settings.enabled:
            return None
        root = document.workspace or (document.outline.home.root if document.outline else "")
        return (
            None
            if document.settings.exclude and document.settings.excludes(document.path, root)
            else document
        )

    def units(self, content: str) -> int:
        return int(self.server.workspace.position_codec.client_num_units(content))

    def _folders(self) -> list[str]:
        workspace = self.server.workspace
        uris = [folder.uri for folder in workspace.folders.values()] or [workspace.root_uri or ""]
        return sorted(filter(None, map(path_of, uris)), key=len, reverse=True)

    def _settings(self, path: str, folder: str | None) -> Settings:
        return configuration.apply(configuration.for_file(path, folder), self.editor_settings)

    def open(self, uri: str, content: str) -> None:
        folders, path = self._folders(), path_of(uri)
        folder = next((folder for folder in folders if path and project.is_within(path, folder)), None)
        allowed = path is not None and (folder is not None or project.is_installed(path))
        if path is None:  # not saved yet
            path = os.path.join(
                next(iter(folders), os.getcwd()), "".join(filter(str.isalnum, uri))[-40:] + ".py"
            )
        settings = self._settings(path, folder or next(iter(folders), None))
        document = self.documents[uri] = Document(uri, path, folder, settings, allowed)
        document.pinned = self.baselines.is_pinned(document)
        document.update(content, self.scheduler.buffers(document))
        self._report_mistakes()
        self.recount(document, "open")
        if document.unsaved:
            self._recount_dependents(document.path, "type")

    def edit(self, uri: str, content: str) -> None:
        document = self.documents.get(uri)
        if document is not None:
            if document.update(content, self.scheduler.buffers(document)):
                self.recount(document, "type")
                self._recount_dependents(document.path, "type")
            else:
                self.changed(document)

    def save(self, uri: str) -> None:
        if document := self.documents.get(uri):
            document.update(document.text, self.scheduler.buffers(document))
            self.baselines.request(document)
            for other in self.documents.values():
                if other.settings.count_on == "save" and other.counted_revision != other.revision:
                    self.recount(other, "save")

    def close(self, uri: str) -> None:
        if document := self.documents.pop(uri, None):
            self.scheduler.cancel(document)
            self.server.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, []))
            if document.unsaved:
                self._recount_dependents(document.path, "save")

    def fall_silent(self) -> None:
        """The editor is about to close the channel."""
        for document in self.documents.values():
            self.scheduler.cancel(document)
        self.documents.clear()
        self._changed.clear()
        self._is_silent = True

    def changed_on_disk(self, paths: list[str]) -> None:
        if any(os.path.basename(path) == "HEAD" for path in paths):  # git's log of commits and checkouts
            for document in self.documents.values():
                self.baselines.request(document)
            paths = [path for path in paths if os.path.basename(path) != "HEAD"]
        if any(os.path.basename(path) == "pyproject.toml" for path in paths):
            self.configure(self.editor_settings)
        for path in set(paths) - {document.path for document in self.documents.values()}:
            self._recount_dependents(path, "save")

    def configure(self, values: dict[str, Any]) -> None:
        self.editor_settings = values
        for document in self.documents.values():
            old, folder = document.settings, document.workspace or next(iter(self._folders()), None)
            new = document.settings = self._settings(document.path, folder)
            affecting = [(s.options(None), s.target, s.devices, s.scenarios) for s in (old, new)]
            if affecting[0] != affecting[1] or document.counted_revision != document.revision:
                self.recount(document, "open")
            else:
                self.baselines.request(document)
                self.changed(document)
        self._report_mistakes()

    def recount(self, document: Document, cause: str) -> None:
        """`cause` is "type", "save", "open" or "command". Whatever it is, the old figures turn stale."""
        document.revision += 1
        document.allowed |= cause == "command"
        count_on = document.settings.count_on
        wanted = cause == "command" or count_on == "type" or (count_on == "save" and cause != "type")
        if wanted and document.allowed and document.has_models and self.get(document.uri):
            self.scheduler.request(document)
        else:
            self.scheduler.cancel(document)
            if not document.has_models:
                document.entries = []
        self.changed(document, quietly=self.scheduler.is_busy_with(document) and cause == "type")

    def _recount_dependents(self, path: str, cause: str) -> None:
        for other in list(self.documents.values()):
            # A model that failed may need a file that it has not yet been able to load.
            failing = any(not entry.model.ok for entry in other.entries) and cause == "save"
            if other.path != path and (path in other.depends_on or failing):
                for entry in other.entries:
                    scenario = entry.result.scenario
                    if not entry.result.covers or (scenario.origin == FOUND and cause == "save"):
                        entry.model.result = entry.result._replace(evidence="")
                self.recount(other, cause)
            elif other.path != path and self.scheduler.is_busy_with(other):
                other.changed_meanwhile.add(path)

    def _counted(self, document: Document) -> None:
        """Which files a count reads is known only at its end, and one of them may have changed by then."""
        missed, document.changed_meanwhile = document.changed_meanwhile, set()
        if missed & document.depends_on:
            self.recount(document, "open")
        else:
            self.baselines.request(document)

    def changed(self, document: Document, quietly: bool = False) -> None:
        """Has the editor ask again. After typing it does so by itself, so `quietly` tells only the panel."""
        if self._is_silent:
            return
        if quietly:
            self.server.protocol.notify("floplens/changed", {"uri": document.uri})
            return
        if not self._changed:
            asyncio.get_running_loop().call_later(REFRESH_PAUSE_S, self._refresh)
        self._changed[document.uri] = document

    def _refresh(self) -> None:
        changed, self._changed = self._changed, {}
        for uri in changed.keys() & self.documents.keys():
            document = self.get(uri)
            found = diagnostics.diagnostics(document, self.units) if document else []
            self.server.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, found))
            self.server.protocol.notify("floplens/changed", {"uri": uri})
        able = self.server.client_capabilities.workspace
        if able and any(
            document.has_models or document.counted_revision >= 0 for document in changed.values()
        ):
            if able.code_lens and able.code_lens.refresh_support:
                self.server.workspace_code_lens_refresh(None)
            if able.inlay_hint and able.inlay_hint.refresh_support:
                self.server.workspace_inlay_hint_refresh(None)

    def _report_mistakes(self) -> None:
        mistakes = {mistake for document in self.documents.values() for mistake in document.settings.mistakes}
        files = {mistake.file for mistake in mistakes if mistake.file}
        for file in files | self._files_with_mistakes:
            own = sorted(mistake for mistake in mistakes if mistake.file == file)
            found = [
                types.Diagnostic(
                    start_of(m.line or 1), m.message, types.DiagnosticSeverity.Error, source="FlopLens"
                )
                for m in own
            ]
            self.server.text_document_publish_diagnostics(
                types.PublishDiagnosticsParams(Path(file).as_uri(), found)
            )
        self._files_with_mistakes = files
        self._status(False, "", None)

    def _status(self, busy: bool, message: str, problem: str | None) -> None:
        mistakes = (
            str(mistake) for document in self.documents.values() for mistake in document.settings.mistakes
        )
        problem = problem or next(mistakes, None)
        if problem and problem != self._problem:
            self.server.window_log_message(types.LogMessageParams(types.MessageType.Error, problem))
        self._problem = problem
        if not self._is_silent:
            self.server.protocol.notify(
                "floplens/status", editor.Status(busy=busy, message=message, problem=problem)
            )
