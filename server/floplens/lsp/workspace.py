"""The open files, and what each change means for their figures."""

import asyncio
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lsprotocol import types
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path

from floplens.config import settings as configuration
from floplens.config.settings import Settings
from floplens.hardware.calibration import Uncalibrated
from floplens.hardware.device import Device
from floplens.lsp import diagnostics
from floplens.lsp.baselines import Baselines
from floplens.lsp.cells import Cells
from floplens.lsp.choices import Choices
from floplens.lsp.document import Document, Explained
from floplens.lsp.lenses import start_of
from floplens.lsp.reopening import Reopening
from floplens.lsp.runs import Runs
from floplens.lsp.scheduler import Scheduler
from floplens.protocol import editor
from floplens.protocol.trace import Line
from floplens.source import project, text
from floplens.source.imports import project_imports
from floplens.source.listing import project_files

REFRESH_PAUSE_S = 0.03
"""Results that arrive within it share one refresh."""
TYPING_PAUSE_S = 1.5
"""A new failure is shown only after it."""
POLL_S = 2.0
LAST_COUNT_S = 0.2


def path_of(uri: str) -> str | None:
    path = to_fs_path(uri) if uri.startswith("file:") else None
    return path and text.canonical(path)


def _content(path: str) -> str:
    try:
        return text.read(path)
    except (OSError, SyntaxError):
        return ""


class Workspace:
    def __init__(self, server: LanguageServer) -> None:
        self.server = server
        self.documents: dict[str, Document] = {}
        self.editor_settings: dict[str, Any] = {}
        self.scheduler = Scheduler(self.documents, self.changed, self._status)
        self.baselines = Baselines(self.scheduler, self._compared, self._report_mistakes)
        self.reopening = Reopening(self.scheduler, self.changed)
        self.scheduler.on_counted = self._counted
        self.calibrations = self.scheduler.calibrations
        self.calibrations.on_change = lambda: self._status(*self._work)
        self.calibrations.on_known = self._calibrated
        self.explained: Explained | None = None
        self.choices = Choices()
        self.runs = Runs(self.scheduler, lambda: self.editor_settings, self.changed)
        self.runs.on_shown = self._start_polling
        self._packages = project.installed_packages()
        self._polling: asyncio.Future[None] | None = None
        self._typing: dict[str, asyncio.TimerHandle] = {}
        self._changed: dict[str, Document] = {}
        self._files_with_mistakes: set[str] = set()
        self._problem: str | None = None
        self._work: tuple[bool, str, str | None] = (False, "", None)
        """What the scheduler last said of itself."""
        self._is_silent = False

    def get(self, uri: str) -> Document | None:
        """The document, or the notebook of a cell, unless FlopLens is switched off for it."""
        document = self.documents.get(uri) or next(
            (each for each in self.documents.values() if each.cells and uri in each.cells.uris), None
        )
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

    def open(self, uri: str, content: str, cells: Cells | None = None) -> None:
        folders, path = self._folders(), path_of(uri)
        folder = next((folder for folder in folders if path and project.is_within(path, folder)), None)
        allowed = path is not None and (folder is not None or project.is_installed(path))
        if path is None:  # not saved yet
            path = os.path.join(
                next(iter(folders), os.getcwd()),
                "".join(filter(str.isalnum, uri))[-40:] + (".ipynb" if cells else ".py"),
            )
        settings = self._settings(path, folder or next(iter(folders), None))
        self.choices.load(path)
        document = Document(
            uri, path, folder, settings, allowed, self.choices, self.documents, self.runs.shown, cells
        )
        self.documents[uri] = document
        document.pinned = self.baselines.is_pinned(document)
        document.update(content, self.scheduler.buffers(document))
        self._report_mistakes()
        if document.unsaved:
            self.runs.file_changed(document.path, settings.count_on == "type")
            self._recount_dependents(document.path, document.text, "type")
        if self.get(uri):
            self.runs.resume(folders, path)
        self.recount(document, "open")
        if document.has_models and self.get(uri):
            document.reopening = asyncio.ensure_future(self.reopening.recall(document))

    def edit(self, uri: str, content: str) -> None:
        document = self.documents.get(uri)
        if document is not None:
            if document.update(content, self.scheduler.buffers(document)):
                self.runs.file_changed(document.path, document.settings.count_on == "type")
                self._recount_dependents(document.path, document.text, "type")
                self.recount(document, "type")
            else:
                self.reopening.keep_soon(document)
                self.changed(document)
            if uri in self._typing:
                self._typing[uri].cancel()
            else:
                document.failing_before = {e.result.anchor for e in document.entries if document.blames(e)}
            self._typing[uri] = asyncio.get_running_loop().call_later(TYPING_PAUSE_S, self._pause, document)

    def _pause(self, document: Document) -> None:
        if timer := self._typing.pop(document.uri, None):
            timer.cancel()
            document.failing_before = None
            if any(entry.model.all_advice or not entry.model.ok for entry in document.everything()):
                self.changed(document)

    def save(self, uri: str) -> None:
        if document := self.documents.get(uri):
            document.update(document.text, self.scheduler.buffers(document))
            self._pause(document)
            self.baselines.request(document)
            if document.settings.count_on == "save" and self.runs.shown.is_stale:
                self.runs.file_changed(document.path)
            for other in self.documents.values():
                if other.settings.count_on == "save" and other.counted_revision != other.revision:
                    self.recount(other, "save")

    def close(self, uri: str) -> None:
        if document := self.documents.get(uri):
            self.reopening.keep_now(document)
            del self.documents[uri]
            self.scheduler.cancel(document)
            self._publish(document, [])
            self._pause(document)
            document.compare_with_disk()
            if document.unsaved:
                self.runs.file_changed(document.path)
                self._recount_dependents(document.path, _content(document.path), "save")
            if document.baseline_problem:
                self._report_mistakes()

    async def fall_silent(self) -> None:
        """The editor is about to close the channel. A count that has shown its figures is about to end."""
        for document in list(self.documents.values()):
            if document.entries and not any(map(document.is_stale, document.entries)):
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self.scheduler.finished(document), LAST_COUNT_S)
            self.reopening.keep_now(document)
            self.scheduler.cancel(document)
        self.documents.clear()
        self.calibrations.cancel()
        self._changed.clear()
        self._is_silent = True

    def changed_on_disk(self, paths: list[str]) -> None:
        if any(os.path.basename(path) == "HEAD" for path in paths):  # git's log of commits and checkouts
            for document in self.documents.values():
                self.baselines.request(document)
            paths = [path for path in paths if os.path.basename(path) != "HEAD"]
        if any(os.path.basename(path) == "pyproject.toml" for path in paths):
            self.configure(self.editor_settings)
        others = set(paths)
        for document in self.documents.values():
            if document.path in others:
                others.remove(document.path)
                document.compare_with_disk()
        homes = [d.outline.home for d in self.documents.values() if d.outline and d.has_models and others]
        searched = {
            path for root in {home.root for home in homes} for path in project_files(root, root).files
        }
        for path in others:
            self._recount_dependents(path, _content(path) if path in searched else "", "save")

    def configure(self, values: dict[str, Any]) -> None:
        self.editor_settings = values
        self.runs.settings_changed()
        for document in self.documents.values():
            old, folder = document.settings, document.workspace or next(iter(self._folders()), None)
            new = document.settings = self._settings(document.path, folder)
            affecting = [
                (s.options(None), s.target, s.devices, s.scenarios, s.network_gbps) for s in (old, new)
            ]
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

    def _recount_dependents(self, path: str, content: str, cause: str) -> None:
        for other in list(self.documents.values()):
            # A model that failed may need a module that it has not yet been able to find.
            failing = cause == "save" and path.endswith(".py") and any(not e.model.ok for e in other.entries)
            if other.path != path and (failing or other.depends_on(path, content)):
                self.recount(other, cause)
            elif other.path != path and self.scheduler.is_busy_with(other):
                other.changed_meanwhile[path] = content

    def choice_changed(self, document: Document) -> None:
        """It also holds in the files of the model's parts."""
        assert document.outline is not None
        imported = project_imports(document.outline.home, self.scheduler.buffers(document)).files
        for other in list(self.documents.values()):
            if other.path in imported:
                self.recount(other, "open")
        self.recount(document, "command")

    def _counted(self, document: Document) -> None:
        """Which files a count reads is known only at its end, and one of them may have changed by then."""
        missed, document.changed_meanwhile = document.changed_meanwhile, {}
        if any(document.depends_on(*change) for change in missed.items()):
            self.recount(document, "open")
        else:
            self.baselines.request(document)
        self.reopening.keep_soon(document)
        self.calibrations.follow(document.targets())
        self._start_polling()

    def _compared(self, document: Document) -> None:
        self.reopening.keep_soon(document)
        self.changed(document)

    def _retarget(self, is_affected: Callable[[Device], bool]) -> None:
        """Figures that are up to date are counted again, whatever `countOn` says. Others will be anyway."""
        for document in list(self.documents.values()):
            if any(map(is_affected, document.targets())):
                self.recount(document, "command")
        if (run := self.runs.run) and not self.runs.shown.is_stale and is_affected(run.target):
            self.runs.target_changed()

    def _calibrated(self) -> None:
        declined = self.scheduler.engine.declined
        self._retarget(lambda target: isinstance(target, Uncalibrated) and target.device not in declined)

    async def calibrate(self, document: Document) -> None:
        """Measures its target anew. Raises ValueError."""
        await self.calibrations.forget(document.settings)
        target = await asyncio.to_thread(self.calibrations.target, document.settings)
        self.calibrations.follow([target])
        self._retarget(lambda shown: shown.name == target.name and not isinstance(shown, Uncalibrated))

    def show_graph_breaks(self, explained: Explained | None) -> None:
        self.explained = explained
        for document in self.documents.values():
            self.changed(document)

    def place(self, line: Line) -> editor.FileLine:
        document = next((each for each in self.documents.values() if each.path == line[0]), None)
        return (
            document.file_line(line[1] - 1)
            if document
            else {"uri": Path(line[0]).as_uri(), "line": line[1] - 1}
        )

    def _start_polling(self) -> None:
        self._polling = self._polling or asyncio.ensure_future(self._poll())

    async def _poll(self) -> None:
        """The editor reports only some kinds of file, and only those of the workspace."""
        while self.documents:
            await asyncio.sleep(POLL_S)
            counted = [(d, d.reads) for d in self.documents.values() if d.counted_revision == d.revision]
            packages = await asyncio.to_thread(project.installed_packages)
            upgraded, self._packages = packages != self._packages, packages
            for document in list(self.documents.values()) if upgraded else ():
                self.recount(document, "open")
            for path in await asyncio.to_thread(self.runs.reads.changed):
                if all(path != other.path for other in self.documents.values()):
                    self.runs.file_changed(path)
            for document, reads in counted:
                changed = await asyncio.to_thread(reads.changed)
                is_current = document.reads is reads and document.counted_revision == document.revision
                if is_current and changed - {other.path for other in self.documents.values()}:
                    self.recount(document, "save")
        self._polling = None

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

    def _publish(self, document: Document, found: Sequence[types.Diagnostic]) -> None:
        by_uri: dict[str, list[types.Diagnostic]] = {uri: [] for uri in document.marked}
        for each in found:
            by_uri.setdefault(document.place(each.range.start.line)[0], []).append(document.for_editor(each))
        document.marked = [uri for uri, own in by_uri.items() if own]
        for uri, diagnosed in (by_uri if document.cells else {document.uri: [], **by_uri}).items():
            self.server.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, diagnosed))

    def _refresh(self) -> None:
        changed, self._changed = self._changed, {}
        if self.explained and changed:  # a change in one file makes the breaks of another stale
            broken = {each.line[0] for own in self.explained.found.compiled for each in own.breaks}
            changed |= {uri: each for uri, each in self.documents.items() if each.path in broken}
        for uri in changed.keys() & self.documents.keys():
            document = self.get(uri)
            found = diagnostics.diagnostics(document, self.units) if document else []
            if document and self.explained:
                found += diagnostics.of_graph_breaks(document, self.explained, self.units)
            self._publish(self.documents[uri], found)
            self.server.protocol.notify("floplens/changed", {"uri": uri})
        able = self.server.client_capabilities.workspace
        if able and any(
            document.has_lenses or document.counted_revision >= 0 for document in changed.values()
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
        self._work, calibrating = (busy, message, problem), self.calibrations.running
        mistakes = (m for d in self.documents.values() for m in (*d.settings.mistakes, d.baseline_problem))
        problem = problem or next((str(mistake) for mistake in mistakes if mistake), None)
        if problem and problem != self._problem:
            self.server.window_log_message(types.LogMessageParams(types.MessageType.Error, problem))
        self._problem = problem
        if not self._is_silent:
            device = calibrating.device if calibrating else None
            status = editor.Status(busy=busy, message=message, problem=problem, calibrating=device)
            self.server.protocol.notify("floplens/status", status)
