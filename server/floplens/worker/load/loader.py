"""Loads one source file, and the project files that it imports, under their real module names."""

import importlib
import importlib.util
import linecache
import os
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from functools import cache
from importlib.abc import Loader
from types import ModuleType
from typing import Any

from floplens.source import imports, project, text
from floplens.source.notebooks import is_notebook
from floplens.source.project import Home
from floplens.worker.load.lazy import LazyModule, Surroundings
from floplens.worker.load.libraries import LastResort
from floplens.worker.load.program import Program

_ESSENTIAL = frozenset((*sys.stdlib_module_names, "torch", "floplens", "numpy", "__main__"))


def forget_shadowed(folders: Sequence[str]) -> None:
    """A project's own `datasets` or `timm` comes before an installed one that is already imported."""
    names = {os.path.splitext(entry)[0] for folder in folders for entry in os.listdir(folder)}
    shadowed = {n for n in (names & sys.modules.keys()) - _ESSENTIAL if project.find_module(n, folders)}
    for name in [name for name in sys.modules if name.partition(".")[0] in shadowed] if shadowed else ():
        del sys.modules[name]


class Sources(Loader):
    def __init__(
        self,
        home: Home,
        buffers: text.Buffers,
        acting: Collection[str],
        guarded: Callable[[], AbstractContextManager[Any]],
        surroundings: Surroundings,
    ) -> None:
        """`acting` are the project's files that must run if they are imported, used or not."""
        self.home = home
        self.buffers = buffers
        self.loaded: dict[str, ModuleType] = {}
        """By path."""
        self.inside_library = False
        self._acting, self._guarded, self._surroundings = acting, guarded, surroundings
        self._programs: dict[str, Program] = {}
        self._lazy: list[LazyModule] = []
        self._completed = 0
        self._modules_before: set[str] = set()

    @property
    def files(self) -> Collection[str]:
        """All that have been loaded, even if they are not now."""
        return self._programs.keys()

    def is_users(self, path: str) -> bool:
        return path == self.home.path or path in self.loaded or path in self._programs

    def loader_for(self, path: str) -> Loader | None:
        mine = path == self.home.path or path in self.buffers or not project.is_installed(path)
        if not mine or not path.endswith(".py"):
            return None
        # An installed package runs whole, since it may put another object in its own place in `sys.modules`.
        whole = self.inside_library or os.path.basename(path) == "__init__.py"
        untouched = project.is_installed(path) and path not in self.buffers and whole
        return None if untouched else self

    def get_source(self, name: str) -> str:
        return text.read(sys.modules[name].__file__ or "", self.buffers)

    def exec_module(self, module: ModuleType) -> None:
        path = module.__file__ or ""
        self.loaded[path] = module
        if path not in self._programs:
            source = text.read(path, self.buffers)
            linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
            folders = (*self.home.first, *self.home.last)
            is_installed = project.is_installed(path)
            files_of = cache(lambda name: [] if is_installed else imports.files_of(path, folders, name))
            self._programs[path] = Program(path, source, text.parse(source, path), files_of, self._acting)
        program = self._programs[path]
        with self._guarded():
            if self.inside_library and project.is_installed(path):
                # Its own package imports it, and expects all of it.
                exec(compile(program.tree, path, "exec", dont_inherit=True), vars(module))
            else:
                self._lazy.append(LazyModule(module, program, self._surroundings))
                self._lazy[-1].start()

    def enter_project(self) -> None:
        """Sets the import path and the working folder, as if the user had started Python there."""
        first = [folder for folder in self.home.first if os.path.isdir(folder)]
        packages = (
            at for at, entry in enumerate(sys.path) if entry.endswith(("site-packages", "dist-packages"))
        )
        at = next(packages, len(sys.path))
        sys.path[at:at] = first
        sys.meta_path.append(LastResort(self.home.last))
        sys.argv[:] = [self.home.path]
        if first:
            os.chdir(os.path.dirname(self.home.path) if is_notebook(self.home.path) else self.home.root)
        forget_shadowed(first)
        self._modules_before = set(sys.modules)

    def load(self) -> ModuleType:
        path, name = self.home.path, self.home.module
        top = name.partition(".")[0]
        if not project.is_installed(path) and (top in _ESSENTIAL or not top):
            name = f"_{name}_"  # a file called types.py must not replace the real one
        elif "." in name:
            importlib.import_module(name.rpartition(".")[0])
        elif project.is_installed(path) and path not in self.buffers:
            importlib.import_module(name)
        module = sys.modules.get(name)
        if module is not None and text.canonical(getattr(module, "__file__", None) or "") == path:
            if path in self.loaded or path not in self.buffers:
                return module
        if path.endswith("__init__.py") and project.is_installed(path) and path not in self.buffers:
            return importlib.import_module(name)
        folders = [os.path.dirname(path)] if path.endswith("__init__.py") else None
        spec = importlib.util.spec_from_file_location(
            name, path, loader=self, submodule_search_locations=folders
        )
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        self.exec_module(module)
        package, _, leaf = name.rpartition(".")
        lazy = vars(sys.modules[package]).get("__floplens_lazy__") if package in sys.modules else None
        if package in sys.modules and not (lazy and leaf in lazy.steps):
            setattr(sys.modules[package], leaf, module)
        return module

    def complete(self) -> bool:
        """Runs all the definitions of all project files reached so far. False if there were none to run."""
        before = self._completed
        while self._completed < len(self._lazy):
            self._completed += 1
            self._lazy[self._completed - 1].complete()
        return self._completed > before

    def unload(self) -> list[ModuleType]:
        """Forgets the project's modules, so that they run anew. An installed one stays in its package."""
        paths = [path for path in self.loaded if not project.is_installed(path)]
        modules = [self.loaded.pop(path) for path in paths]
        folders, known = [*self.home.first, *self.home.last], set(map(id, modules))
        for name in sys.modules.keys() - self._modules_before:
            module = sys.modules[name]
            places = getattr(vars(module).get("__path__"), "_path", ()) if type(module) is ModuleType else ()
            is_namespace = any(
                project.is_within(place, folder) and not project.is_installed(place + os.sep)
                for place in places
                for folder in folders
            )
            if id(module) in known or is_namespace:
                del sys.modules[name]
            else:
                self._modules_before.add(name)
        self._lazy, self._completed = [lazy for lazy in self._lazy if id(lazy.module) not in known], 0
        return modules
