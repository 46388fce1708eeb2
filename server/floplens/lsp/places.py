"""Finds where a line that was counted is now, in any file."""

import linecache
import os
from pathlib import Path

from floplens.lsp import linemap
from floplens.lsp.document import Document, Entry
from floplens.protocol import editor
from floplens.protocol.trace import Line


class Places:
    def __init__(self, document: Document, entry: Entry) -> None:
        self._entry = entry
        self._open = {other.path: other for other in document.open_files.values()}
        self._lines: dict[str, list[str]] = {}

    def __call__(self, line: Line | None) -> editor.FileLine | None:
        return line and self.now(line)

    def now(self, line: Line) -> editor.FileLine:
        path, number = line
        document = self._open.get(path)
        if document is None:
            return {"uri": Path(path).as_uri(), "line": number - 1}
        now = linemap.between(self._entry.texts.get(path, document.text), document.text).to_new(number)
        return document.file_line((now or number) - 1)

    def name(self, line: Line) -> str:
        now = self.now(line)
        return (
            f"cell {now['cell']}:{now['line'] + 1}"
            if "cell" in now
            else f"{os.path.basename(line[0])}:{now['line'] + 1}"
        )

    def text(self, line: Line) -> str:
        (path, number), texts = line, self._entry.texts
        if path not in self._lines:
            linecache.checkcache(path)
            self._lines[path] = texts[path].split("\n") if path in texts else linecache.getlines(path)
        return "".join(self._lines[path][number - 1 : number]).strip()
