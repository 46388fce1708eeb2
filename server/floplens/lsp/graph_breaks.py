"""The request for graph breaks. They stay on their lines, and turn stale; they are never traced unasked."""

import asyncio
import sys
from collections.abc import Callable
from typing import Any

from floplens.lsp.document import Document, Explained
from floplens.lsp.requests import Requests, line_of
from floplens.pool.counts import Cancelled
from floplens.pool.graph_breaks import Explainer
from floplens.pool.workers import Unusable
from floplens.protocol import editor
from floplens.protocol.graph_breaks import Explanations
from floplens.render import graph_breaks


def _means_script(document: Document, name: str | None, line: int | None) -> bool:
    """A stage does, and so does a place in the script outside its classes and factories."""
    if name is not None:
        return any(name == stage.result.anchor for stage in document.stages)
    definitions = (*document.classes, *(document.outline.factories if document.outline else ()))
    is_inside = line is not None and any(d.first_line <= line <= d.last_line for d in definitions)
    return document.dry_run.script == document.path and bool(document.stages) and not is_inside


class GraphBreaks:
    def __init__(self, requests: Requests) -> None:
        self._requests, self._workspace = requests, requests.workspace
        self._running: Explainer | None = None

    def close(self) -> None:
        if self._running is not None:
            self._running.cancel()

    async def _ask(self, document: Document, question: Callable[[Explainer], Explanations]) -> Explained:
        loop, workspace = asyncio.get_running_loop(), self._workspace

        def show(message: str) -> None:
            progress = editor.Progress(uri=document.uri, message=message, fraction=None)
            loop.call_soon_threadsafe(workspace.server.protocol.notify, "floplens/progress", progress)

        self.close()
        opened = [each for each in workspace.documents.values() if each.outline]
        texts = {each.path: each.outline.text for each in opened if each.outline}
        buffers = {each.path: texts[each.path] for each in opened if each.unsaved}
        explainer = self._running = Explainer(sys.executable, buffers, show)
        try:
            return Explained(await asyncio.to_thread(question, explainer), texts)
        finally:
            explainer.cancel()

    async def _explain(self, document: Document, name: str | None, line: int | None) -> Explained:
        """Raises ValueError, Unusable or Cancelled."""
        if _means_script(document, name, line) and (run := self._workspace.runs.run):
            entry = document.stages[0]
            found = await self._ask(document, lambda explainer: explainer.of_script(run.launch, run.options))
            return found._replace(is_stale=lambda: document.is_stale(entry))
        counted = await self._requests.current_entry(document, name, line) if document.has_models else None
        if counted is None or document.outline is None or document.is_stale(counted):
            raise ValueError("There is no model here. For what a script compiles, dry-run it first")
        if counted.result.failure is not None:
            raise ValueError(f"The model must run first. {counted.result.failure.message}")
        home, model, revision = document.outline.home, counted.model, document.revision
        found = await self._ask(document, lambda explainer: Explanations([explainer.of_model(home, model)]))
        return found._replace(is_stale=lambda: document.revision != revision)

    async def find(self, params: Any) -> editor.GraphBreaks:
        document = self._workspace.get(params.uri)
        try:
            if document is None or document.broken:
                raise ValueError("The file has a syntax error, or FlopLens is switched off for it")
            explained = await self._explain(
                document, getattr(params, "name", None), line_of(document, params)
            )
        except Cancelled:
            return {"error": None, "verdict": "", "first": None}
        except (ValueError, Unusable) as error:
            return {"error": str(error), "verdict": "", "first": None}
        self._workspace.show_graph_breaks(explained)
        found, base = explained.found, document.workspace
        said = [
            *(graph_breaks.verdict(each, base) for each in found.compiled),
            graph_breaks.remark(found, base),
        ]
        verdict = " ".join(f"{sentence.rstrip('.')}." for sentence in said if sentence)
        first = next((each.line for own in found.compiled for each in own.breaks), None)
        return {
            "error": verdict if found.has_failed else None,
            "verdict": verdict,
            "first": first and self._workspace.place(first),
        }

    def clear(self, params: Any) -> None:
        self._workspace.show_graph_breaks(None)
