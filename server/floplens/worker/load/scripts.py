"""Runs a script and its project's files whole, as Python would, with their syntax trees changed."""

import ast
import io
import linecache
import os
import runpy
import sys
from collections.abc import Callable
from importlib.abc import Loader, SourceLoader
from types import CodeType, ModuleType
from typing import Any

from floplens.protocol.reads import Reads, stamp
from floplens.source import project, text
from floplens.source.commands import Command
from floplens.source.notebooks import is_notebook
from floplens.worker.load.loader import forget_shadowed
from floplens.worker.machine.files import disk


def keep_output(path: str) -> None:
    """From here on, all that this process prints goes there."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptor, stream.fileno())
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace", line_buffering=True)


class _File(SourceLoader):
    def __init__(self, scripts: "Scripts", path: str) -> None:
        self._scripts, self._path = scripts, path

    def get_filename(self, fullname: str) -> str:
        return self._path

    def get_data(self, path: str) -> bytes:
        with open(path, "rb") as file:
            return file.read()

    def get_source(self, fullname: str) -> str:
        return text.read(self._path, self._scripts.buffers)

    def get_code(self, fullname: str) -> CodeType:
        path, source = self._path, self.get_source(fullname)
        self._scripts.files.add(path)
        linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
        tree = ast.fix_missing_locations(self._scripts.change(ast.parse(source, path)))
        return compile(tree, path, "exec", dont_inherit=True)


class Scripts:
    def __init__(self, path: str, buffers: text.Buffers, change: Callable[[ast.Module], ast.Module]) -> None:
        """`path` is the file that runs as `__main__`."""
        self.path, self.buffers, self.change = path, buffers, change
        self.files = {path}
        self.inside_library = False

    def is_users(self, path: str) -> bool:
        return path in self.files

    def reads(self) -> Reads:
        """Its files, and all that they have read."""
        with disk.aside():
            return Reads({**{path: stamp(path) for path in self.files}, **disk.reads})

    def loader_for(self, path: str) -> Loader | None:
        is_ours = path == self.path or (path.endswith(".py") and not project.is_installed(path))
        return _File(self, path) if is_ours else None

    def enter(self, command: Command, folder: str) -> None:
        """Sets all that Python and the shell would have, or a notebook's kernel."""
        folder = os.path.dirname(self.path) if is_notebook(self.path) else folder
        os.chdir(folder)
        os.environ.update(command.environment, PWD=folder)
        named = command.environment.get("PYTHONPATH", os.environ.get("PYTHONPATH", "")).split(os.pathsep)
        first = [folder if command.is_module else os.path.dirname(self.path)]
        first += [path for path in map(os.path.abspath, filter(None, named)) if path not in sys.path]
        sys.path[:0] = first
        forget_shadowed(list(filter(os.path.isdir, first)))
        sys.argv[:] = [self.path if command.is_module else command.script, *command.arguments]

    def run(self, command: Command) -> Any:
        """Returns the script's globals, which hold its tensors until the end."""
        if command.is_module:
            return runpy.run_module(command.script, run_name="__main__", alter_sys=True)
        main, loader = ModuleType("__main__"), _File(self, self.path)
        main.__file__, main.__loader__, sys.modules["__main__"] = self.path, loader, main
        vars(main).update({"display": print} if is_notebook(self.path) else {})
        exec(loader.get_code("__main__"), vars(main))
        return vars(main)
