"""An open notebook's cells, and the way between their lines and those of the one script that they make."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, TypeVar

import attrs
from lsprotocol import types
from pygls.workspace import PositionCodec

from floplens.source import text

_PYTHON = ("python", "ipython", "")
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]*\Z")

Message = TypeVar("Message")


class Cells:
    def __init__(self, params: types.DidOpenNotebookDocumentParams) -> None:
        self.uri = params.notebook_document.uri
        self.uris: list[str] = []
        self._cells = list(params.notebook_document.cells)
        self._items = {item.uri: attrs.evolve(item) for item in params.cell_text_documents}
        self._join()

    def _code(self, cell: types.NotebookCell) -> str | None:
        item = self._items.get(cell.document)
        is_code = item and cell.kind == types.NotebookCellKind.Code and item.language_id in _PYTHON
        return text.normalise(item.text) if item and is_code else None

    def _join(self) -> None:
        codes = list(map(self._code, self._cells))
        self.script, self.uris = text.of_cells(codes), [cell.document for cell in self._cells]
        self._lengths = [0 if code is None else code.count("\n") + 1 for code in codes]
        # Each cell comes after a line of its own.
        self._starts = list(accumulate((length + 1 for length in self._lengths), initial=1))

    def _edit(self, uri: str, changes: Sequence[Any], codec: PositionCodec) -> None:
        """pygls would end lines at a form feed too, which the editor does not."""
        item = self._items[uri]
        for change in changes:
            start, end = 0, len(item.text)
            if span := getattr(change, "range", None):
                lines = _LINE.findall(item.text)
                ends = (codec.position_from_client_units(lines, each) for each in (span.start, span.end))
                start, end = (sum(map(len, lines[: each.line])) + each.character for each in ends)
            item.text = item.text[:start] + change.text + item.text[end:]

    def change(self, cells: types.NotebookDocumentCellChanges, codec: PositionCodec) -> None:
        if structure := cells.structure:
            first = structure.array.start
            self._cells[first : first + structure.array.delete_count] = structure.array.cells or ()
            for item in structure.did_close or ():
                self._items.pop(item.uri, None)
            self._items.update((item.uri, attrs.evolve(item)) for item in structure.did_open or ())
        changed = {cell.document: cell for cell in cells.data or ()}
        self._cells = [changed.get(cell.document, cell) for cell in self._cells]
        for content in cells.text_content or ():
            self._edit(content.document.uri, content.changes, codec)
        self._join()

    def lines(self, uri: str) -> range:
        """Those of the script that are that cell's, counted from 0."""
        at = self.uris.index(uri)
        return range(self._starts[at], self._starts[at] + self._lengths[at])

    def place(self, line: int) -> tuple[str, int]:
        """The cell and the line in it. The line above a cell, or a cell without code, means the next code."""
        at = bisect_right(self._starts, line + 1) - 1
        coded = [each for each, length in enumerate(self._lengths) if length]
        if not coded:
            return self.uri, 0
        at = next((each for each in coded if each >= at), coded[-1])
        return self.uris[at], min(max(line - self._starts[at], 0), self._lengths[at] - 1)

    def for_editor(self, value: Message) -> Message:
        """A part of a message, with each place in the script as one in a cell."""
        changed: Any = value
        if isinstance(value, types.Position):
            changed = types.Position(self.place(value.line)[1], value.character)
        elif isinstance(value, types.Location):
            if value.uri == self.uri:
                changed = types.Location(self.place(value.range.start.line)[0], self.for_editor(value.range))
        elif isinstance(value, types.WorkspaceEdit):
            edits = (value.changes or {})[self.uri]
            changed = types.WorkspaceEdit({self.place(edits[0].range.start.line)[0]: self.for_editor(edits)})
        elif isinstance(value, list):
            changed = list(map(self.for_editor, value))
        elif attrs.has(type(value)):
            fields = attrs.asdict(changed, recurse=False)
            changed = attrs.evolve(changed, **{name: self.for_editor(each) for name, each in fields.items()})
        return changed  # type: ignore[no-any-return]
