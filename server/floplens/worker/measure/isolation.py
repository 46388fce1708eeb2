"""Keeps one run of the user's code from reaching the next in a process that lives on."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import ModuleType

from floplens.source import project, text
from floplens.worker.process.runtime import Runtime
from floplens.worker.scenario.context import Context


class Isolation:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._installed: dict[str, tuple[ModuleType, str]] = {}
        """Installed files that ran as the user's, with their text. Their packages hold on to them."""
        self.lasting = False
        """Whether a run has changed the process for good."""

    def is_outdated(self, buffers: text.Buffers) -> bool:
        """Whether a file that cannot run again here is no longer what it was."""
        try:
            if any(text.read(file, buffers) != source for file, (_, source) in self._installed.items()):
                return True
        except (OSError, SyntaxError):
            return True
        return self._runtime.has_imported([file for file in buffers if file not in self._installed])

    @contextmanager
    def contained(self, context: Context) -> Iterator[None]:
        """Undoes what the code does to torch's settings, to libraries and to the import system."""
        libraries, sources = self._runtime.libraries, context.sources
        sources.loaded.update({path: module for path, (module, _) in self._installed.items()})
        importlib.invalidate_caches()
        before = libraries.importing, libraries.users_loader, list(sys.path), os.getcwd()
        try:
            yield
        finally:
            self.lasting |= not context.restore()
            libraries.importing, libraries.users_loader, sys.path[:], folder = before
            os.chdir(folder)
            for path in filter(project.is_installed, sources.loaded):
                with suppress(OSError, SyntaxError):
                    self._installed[path] = sources.loaded[path], text.read(path, sources.buffers)
            for module in sources.unload():
                vars(module).clear()  # a library's cache may hold a class, and with it every global tensor
