"""Connects the workspace to the protocol."""

import gc
import logging
import signal
import sys
from collections.abc import Callable
from typing import Any

from lsprotocol import types
from pygls.lsp.server import LanguageServer
from pygls.protocol import LanguageServerProtocol

from floplens.lsp import diagnostics, hints, hover, lenses
from floplens.lsp.cells import Cells
from floplens.lsp.document import Document
from floplens.lsp.graph_breaks import GraphBreaks
from floplens.lsp.questions import Questions
from floplens.lsp.requests import Requests
from floplens.lsp.run_requests import RunRequests
from floplens.lsp.workspace import Workspace, path_of
from floplens.version import __version__


class _Protocol(LanguageServerProtocol):
    def _handle_notification(self, method_name: str, params: Any) -> None:
        # pygls 2.1 files a future for each notification and never drops it: a kilobyte for each keystroke.
        before = set(self._request_futures)
        super()._handle_notification(method_name, params)
        for key in self._request_futures.keys() - before:
            if self._request_futures[key].done():
                del self._request_futures[key]


class _Server(LanguageServer):
    def report_server_error(self, error: Exception, source: Any) -> None:
        """pygls has logged it already, and would also raise a pop-up."""


def _markdown(value: str) -> types.MarkupContent:
    return types.MarkupContent(types.MarkupKind.Markdown, value)


def _follow_documents(server: LanguageServer, workspace: Workspace) -> None:
    @server.feature(types.INITIALIZE)
    def initialize(params: types.InitializeParams) -> None:
        if isinstance(params.initialization_options, dict):
            workspace.editor_settings = params.initialization_options

    @server.feature(types.SHUTDOWN)
    async def shut_down(params: None) -> None:
        await workspace.fall_silent()

    @server.feature(types.WORKSPACE_DID_CHANGE_CONFIGURATION)
    def configure(params: types.DidChangeConfigurationParams) -> None:
        if isinstance(params.settings, dict) and isinstance(params.settings.get("floplens"), dict):
            workspace.configure(params.settings["floplens"])

    @server.feature(types.TEXT_DOCUMENT_DID_OPEN)
    def opened(params: types.DidOpenTextDocumentParams) -> None:
        workspace.open(params.text_document.uri, params.text_document.text)

    @server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
    def edited(params: types.DidChangeTextDocumentParams) -> None:
        uri = params.text_document.uri
        workspace.edit(uri, server.workspace.get_text_document(uri).source)

    @server.feature(types.TEXT_DOCUMENT_DID_SAVE)
    def saved(params: types.DidSaveTextDocumentParams) -> None:
        workspace.save(params.text_document.uri)

    @server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
    def closed(params: types.DidCloseTextDocumentParams) -> None:
        workspace.close(params.text_document.uri)

    @server.feature(types.WORKSPACE_DID_CHANGE_WATCHED_FILES)
    def changed_on_disk(params: types.DidChangeWatchedFilesParams) -> None:
        workspace.changed_on_disk([path for change in params.changes if (path := path_of(change.uri))])


def _follow_notebooks(server: LanguageServer, workspace: Workspace) -> None:
    @server.feature(types.NOTEBOOK_DOCUMENT_DID_OPEN)
    def opened(params: types.DidOpenNotebookDocumentParams) -> None:
        cells = Cells(params)
        workspace.open(cells.uri, cells.script, cells)

    @server.feature(types.NOTEBOOK_DOCUMENT_DID_CHANGE)
    def edited(params: types.DidChangeNotebookDocumentParams) -> None:
        document = workspace.documents.get(params.notebook_document.uri)
        if document and (cells := document.cells) and params.change.cells:
            before = cells.script, cells.uris
            cells.change(params.change.cells, server.workspace.position_codec)
            if before != (cells.script, cells.uris):  # and not only a cell's state, as when it runs
                workspace.edit(cells.uri, cells.script)

    @server.feature(types.NOTEBOOK_DOCUMENT_DID_SAVE)
    def saved(params: types.DidSaveNotebookDocumentParams) -> None:
        workspace.save(params.notebook_document.uri)

    @server.feature(types.NOTEBOOK_DOCUMENT_DID_CLOSE)
    def closed(params: types.DidCloseNotebookDocumentParams) -> None:
        workspace.close(params.notebook_document.uri)


def _answer_questions(server: LanguageServer, workspace: Workspace) -> None:
    def located(uri: str, line: int) -> tuple[Document, int] | None:
        """With that line's number in its text."""
        document = workspace.get(uri)
        return (document, document.lines_in(uri).start + line + 1) if document else None

    @server.feature(types.TEXT_DOCUMENT_CODE_LENS, types.CodeLensOptions(resolve_provider=True))
    def code_lenses(params: types.CodeLensParams) -> list[types.CodeLens]:
        if (document := workspace.get(uri := params.text_document.uri)) is None:
            return []
        every = lenses.lenses(document, workspace.scheduler.is_busy_with(document))
        return [
            document.for_editor(lens) for lens in every if document.place(lens.range.start.line)[0] == uri
        ]

    @server.feature(types.CODE_LENS_RESOLVE)
    def resolve_lens(lens: types.CodeLens) -> types.CodeLens:
        document = workspace.get(lens.data["uri"]) if lens.data else None
        if document is not None and lens.data:
            workspace.scheduler.refresh(document, lens.data["name"])
            lens.command = lenses.of_factory(document, lens.data["name"], lens.data["part"])
        return lens

    @server.feature(types.TEXT_DOCUMENT_INLAY_HINT, types.InlayHintOptions(resolve_provider=True))
    def inlay_hints(params: types.InlayHintParams) -> list[types.InlayHint]:
        if (document := workspace.get(uri := params.text_document.uri)) is None:
            return []
        lines, own = document.text.split("\n"), document.lines_in(uri)
        asked = own[params.range.start.line : params.range.end.line + 1]
        return [
            types.InlayHint(
                types.Position(line - 1 - own.start, workspace.units(hints.code_of(lines[line - 1]))),
                label,
                padding_left=True,
                padding_right=True,
                data={"uri": uri},
            )
            for line, label in sorted(hints.hints(document, asked.start + 1, asked.stop))
        ]

    @server.feature(types.INLAY_HINT_RESOLVE)
    def resolve_hint(hint: types.InlayHint) -> types.InlayHint:
        found = located(hint.data["uri"], hint.position.line) if hint.data else None
        if text := found and hover.hover(*found):
            hint.tooltip = _markdown(text)
        return hint

    @server.feature(types.TEXT_DOCUMENT_HOVER)
    def hovered(params: types.HoverParams) -> types.Hover | None:
        found = located(params.text_document.uri, params.position.line)
        text = found and hover.hover(*found)
        return types.Hover(_markdown(text)) if text else None

    @server.feature(types.TEXT_DOCUMENT_CODE_ACTION, types.CodeActionOptions([types.CodeActionKind.QuickFix]))
    def code_actions(params: types.CodeActionParams) -> list[types.CodeAction]:
        found = located(params.text_document.uri, params.range.start.line)
        return found[0].for_editor(list(diagnostics.quick_fixes(*found, workspace.units))) if found else []


def _register(server: LanguageServer, name: str, handler: Callable[[Any], Any]) -> None:
    # pygls marks the function that it is given, which a bound method does not allow.
    async def answer(params: Any) -> Any:
        result = handler(params)
        return await result if hasattr(result, "__await__") else result

    server.feature(f"floplens/{name}")(answer)


def serve() -> None:
    """Speaks LSP on the standard streams until the editor ends it."""
    logging.basicConfig(stream=sys.stderr, level=logging.WARNING, format="%(message)s")
    logging.getLogger("floplens").setLevel(logging.INFO)
    logging.getLogger("pygls").setLevel(logging.ERROR)  # it warns of each cancellation that comes too late
    # It also reports each edit to its own copy of a cell, which we do not use.
    logging.getLogger("pygls.workspace").setLevel(logging.CRITICAL)
    # Whole texts, because pygls would apply an edit by other rules for line ends than the editor's.
    whole = types.TextDocumentSyncKind.Full
    notebooks = types.NotebookDocumentSyncOptions(
        [types.NotebookDocumentFilterWithNotebook("jupyter-notebook")], True
    )
    server = _Server("floplens", __version__, whole, notebooks, protocol_cls=_Protocol)
    workspace = Workspace(server)
    requests = Requests(workspace)
    _follow_documents(server, workspace)
    _follow_notebooks(server, workspace)
    _answer_questions(server, workspace)
    for name in (
        "view",
        "shares",
        "count",
        "targets",
        "measure",
        "scenarios",
        "timeline",
        "export",
        "pin",
        "calibrate",
    ):
        _register(server, name, getattr(requests, name))
    for name in ("remedies", "sweep", "plan"):
        _register(server, name, getattr(Questions(requests), name))
    _register(server, "setScenario", requests.set_scenario)
    of_runs, breaks = RunRequests(workspace), GraphBreaks(requests)
    for name, handler in {
        "cancelCalibration": requests.cancel_calibration,
        "graphBreaks": breaks.find,
        "clearGraphBreaks": breaks.clear,
        "launches": of_runs.launches,
        "run": of_runs.run,
        "varyRun": of_runs.vary_run,
        "runOutput": of_runs.run_output,
        "clearRun": of_runs.clear_run,
    }.items():
        _register(server, name, handler)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    # A trace arrives as tens of thousands of lists, and replaces as many. That is to start no collection.
    gc.freeze()
    gc.set_threshold(200_000)
    try:
        server.start_io()
    finally:
        breaks.close()
        workspace.runs.close()
        workspace.scheduler.close()
        workspace.reopening.close()
