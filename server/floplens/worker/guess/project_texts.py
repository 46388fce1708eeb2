"""The text of the project's files, for the search, and a note of what was looked for in them."""

import os
from contextlib import suppress
from functools import cached_property

from floplens.protocol.reads import Reads, Stamp, stamp
from floplens.source import project, text
from floplens.worker.machine.files import disk
from floplens.worker.process.runtime import MAX_IMPORT_S
from floplens.worker.scenario.context import Context

MAX_CODE_BYTES = 2**19
MAX_CONFIG_BYTES = 2**15


class ProjectTexts:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._stamps: dict[str, Stamp] = {}
        self._found: dict[str, dict[str, str]] = {}
        self.limit = ""
        """The one that the listing hit, if any."""

    @cached_property
    def _texts(self) -> dict[str, tuple[str, str]]:
        """Each also in lower case."""
        texts = {}
        if project.is_installed(self._context.home.path):
            return {}
        runtime = self._context.runtime
        answer, left_s = runtime.ask("listing"), runtime.seconds_left()
        runtime.start_clock(MAX_IMPORT_S)  # a slow disk is no part of the code's time
        self.limit = answer["limit"]
        with disk.aside():
            for path in answer["files"]:
                with suppress(OSError, SyntaxError):
                    if os.path.getsize(path) < (
                        MAX_CODE_BYTES if path.endswith((".py", ".md")) else MAX_CONFIG_BYTES
                    ):
                        self._stamps[path] = stamp(path)
                        source = text.read(path, self._context.buffers)
                        texts[path] = source, source.lower()
        runtime.start_clock(left_s)
        return texts

    def mentioning(self, word: str) -> dict[str, str]:
        """By path, the nearest first. Letter case does not matter."""
        word = word.lower()
        if word not in self._found:
            self._found[word] = {
                path: source for path, (source, lower) in self._texts.items() if word in lower
            }
        return self._found[word]

    @property
    def reads(self) -> Reads:
        files = {path: self._stamps[path] for found in self._found.values() for path in found}
        return Reads(files, list(self._found))
