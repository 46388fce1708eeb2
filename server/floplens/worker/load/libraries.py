"""Imports installed packages: normally, with our changes applied, and ahead of time where that helps."""

import importlib
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from floplens.source.text import canonical


class _Held(BaseException):
    """A package reached a file that is being edited."""


class _Wrapped(Loader):
    """Runs another loader inside a context, and then steps out of the way."""

    def __init__(self, libraries: "Libraries", spec: ModuleSpec) -> None:
        self.libraries = libraries
        self.loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        if spec.name in self.libraries.unfinished:
            return self.libraries.unfinished.pop(spec.name)
        with self.libraries.importing(spec.name):
            module: ModuleType | None = self.loader.create_module(spec)
        return module

    def exec_module(self, module: ModuleType) -> None:
        libraries, spec = self.libraries, module.__spec__
        assert spec is not None
        spec.loader = module.__loader__ = self.loader
        try:
            with libraries.importing(spec.name):
                self.loader.exec_module(module)
                libraries.on_imported(spec.name)
        except _Held:
            # Its finished submodules refer to this very object, so the next try runs in it again.
            libraries.unfinished[spec.name] = module
            raise


class LastResort(MetaPathFinder):
    """Finds what the author may have put on the path by hand, or installed in editable mode.

    On `sys.path`, even at its end, a `utils.py` would hide a folder `utils` that has no `__init__.py`.
    """

    def __init__(self, folders: Sequence[str]) -> None:
        self._folders = list(folders)

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, self._folders) if path is None else None


class Libraries(MetaPathFinder):
    def __init__(self, on_imported: Callable[[str], None]) -> None:
        self.on_imported = on_imported
        self.unfinished: dict[str, ModuleType] = {}
        self.importing: Callable[[str], AbstractContextManager[Any]] = lambda name: nullcontext()
        self.users_loader: Callable[[str], Loader | None] = lambda path: None
        self._held: frozenset[str] = frozenset()
        self._finding: set[str] = set()
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name in self._finding:
            return None
        self._finding.add(name)
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._finding.remove(name)
        if (
            spec is None
            or not spec.has_location
            or not spec.origin
            or not hasattr(spec.loader, "exec_module")
        ):
            return spec
        origin = canonical(spec.origin)
        if origin in self._held:
            raise _Held
        loader = self.users_loader(origin)
        if loader is None:
            spec.loader = _Wrapped(self, spec)
        else:
            spec.loader, spec.origin = loader, origin
        return spec

    def preload(self, names: Iterable[str], edited: Iterable[str]) -> None:
        """Imports what earlier runs needed, up to the files in `edited`, which each run loads anew."""
        self._held = frozenset(edited)
        try:
            for name in names:
                try:
                    importlib.import_module(name)
                except (Exception, SystemExit, _Held):
                    continue  # the run that needs it will meet the failure, and report it
        finally:
            self._held = frozenset()
