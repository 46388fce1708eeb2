"""The project's files that importing a source would run, and those of them that act on others."""

import ast
import os
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from floplens.source import project, text
from floplens.source.classes import Imported, top_level
from floplens.source.project import Home
from floplens.source.statements import imported_by, is_main_guard, one_by_one, statements

MAX_FILES_FOLLOWED = 1000


class ProjectImports(NamedTuple):
    files: frozenset[str] = frozenset()
    acting: frozenset[str] = frozenset()
    """Their import patches something, or imports a file that does."""


def files_of(importer: str, folders: Sequence[str], source: Imported) -> list[str]:
    """What one import runs of the project: its packages, its module, and a submodule that it names."""
    parts = [*filter(None, source.module.split(".")), *filter(None, [source.name.strip("*")])]
    names = [".".join(parts[:at]) for at in range(not source.level, len(parts) + 1)]
    if not source.level and not any(
        os.path.exists(os.path.join(folder, parts[0] + ending))
        for folder in folders
        for ending in ("", ".py")
    ):
        return []
    return [path for name in names if (path := project.find_import(importer, name, source.level, folders))]


def _imported(tree: ast.Module, path: str, folders: Sequence[str]) -> frozenset[str]:
    nodes = top_level([node for node in tree.body if not is_main_guard(node)])
    imports = (part for n in nodes if isinstance(n, (ast.Import, ast.ImportFrom)) for part in one_by_one(n))
    return frozenset(file for node in imports for file in files_of(path, folders, imported_by(node))) - {path}


@lru_cache(maxsize=4 * MAX_FILES_FOLLOWED)
def _examine(
    path: str, folders: tuple[str, ...], source: str | None, modified: int
) -> tuple[frozenset[str], bool]:
    try:
        tree = text.parse_afresh(text.read(path) if source is None else source, path)
    except (OSError, SyntaxError):
        return frozenset(), False
    own = statements(tree, lambda imported: bool(files_of(path, folders, imported)))
    acts = any(s.effects.is_outward and not s.in_main and not s.effects.is_script for s in own)
    return _imported(tree, path, folders), acts


def project_imports(home: Home, buffers: text.Buffers) -> ProjectImports:
    folders = (*home.first, *home.last)
    tree = text.parse_file(home.path, buffers) if folders else None
    waiting = list(_imported(tree, home.path, folders)) if tree else []
    examined: dict[str, tuple[frozenset[str], bool]] = {}
    while waiting and len(examined) < MAX_FILES_FOLLOWED:
        path = waiting.pop()
        if path not in examined and path != home.path and os.path.isfile(path):
            examined[path] = _examine(path, folders, buffers.get(path), os.stat(path).st_mtime_ns)
            waiting += examined[path][0]
    acting = {path for path, (_, acts) in examined.items() if acts}
    while new := {path for path, (inner, _) in examined.items() if inner & acting} - acting:
        acting |= new
    return ProjectImports(frozenset(examined), frozenset(acting))
