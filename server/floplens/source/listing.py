"""Lists a project's code, pages and configuration, and stays out of its data. Only the host has pathspec."""

import heapq
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

MAX_FILES = 5000
MAX_FOLDERS = 5000
MAX_ENTRIES = 20_000
"""Of one folder."""
SEARCHED = (".py", ".md", ".json", ".yaml", ".yml")
CONFIGURATION = (".json", ".yaml", ".yml", ".toml", ".cfg", ".ini", ".gin")
_MANY = 200
_SKIPPED = frozenset(("node_modules", "site-packages", "__pycache__", "build", "dist", "wandb"))
_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")

_Rules = tuple[tuple[str, GitIgnoreSpec], ...]
"""Each .gitignore above a folder, outermost first, with its own folder."""


class Listing(NamedTuple):
    files: list[str]
    limit: str
    """The one that was hit, if any."""


class _Folder(NamedTuple):
    files: Sequence[str]
    folders: Sequence[str]
    entries: int
    has_rules: bool


@lru_cache(maxsize=MAX_FOLDERS)
def _large_folders(folder: str, endings: tuple[str, ...]) -> dict[int, _Folder]:
    """The last scan of that folder, by its time."""
    return {}


def _scan(folder: str, endings: tuple[str, ...]) -> _Folder:
    known, modified = _large_folders(folder, endings), os.stat(folder).st_mtime_ns
    if modified in known:
        return known[modified]
    with os.scandir(folder) as scanning:
        entries = {entry.name: entry.is_dir(follow_symlinks=False) for entry in islice(scanning, MAX_ENTRIES)}
    files = sorted(name for name, is_dir in entries.items() if not is_dir and name.lower().endswith(endings))
    folders = sorted(n for n, is_dir in entries.items() if is_dir and n[0] != "." and n not in _SKIPPED)
    found = _Folder(files, folders, len(entries), ".gitignore" in entries)
    known.clear()
    if len(entries) > _MANY:  # a small one is quick, and may change twice in one tick of the clock
        known[modified] = found
    return found


def _is_ignored(path: str, rules: _Rules) -> bool:
    for folder, spec in reversed(rules):
        verdict = spec.check_file(path[len(folder) + 1 :]).include
        if verdict is not None:
            return verdict
    return False


def project_files(root: str, near: str, endings: tuple[str, ...] = SEARCHED) -> Listing:
    """Those nearest to the file `near` come first. Where there are too many, code is kept before the rest."""
    found: list[tuple[bool, int, str]] = []
    waiting: list[tuple[int, str, _Rules]] = [(0, root, ())]
    visited, limit = 0, ""
    while waiting and visited < MAX_FOLDERS:
        remoteness, folder, rules = heapq.heappop(waiting)
        visited += 1
        with suppress(OSError):
            files, folders, entries, has_rules = _scan(folder, endings)
            if has_rules:
                with suppress(ValueError):
                    lines = Path(folder, ".gitignore").read_text("utf-8-sig", "replace").splitlines()
                    rules += ((folder, GitIgnoreSpec.from_lines(lines)),)
            limit = f"{MAX_ENTRIES:,} entries in a folder" if entries == MAX_ENTRIES else limit
            # A folder with no code, or with a crowd of entries, is most likely data.
            remoteness += 1 + 2 * (not any(name.endswith(".py") for name in files)) + 20 * (entries > _MANY)
            paths = (os.path.join(folder, name) for name in files)
            found += [(not p.endswith(".py"), remoteness, p) for p in paths if not _is_ignored(p, rules)]
            for path in (os.path.join(folder, name) for name in folders):
                is_own = near.startswith(path + os.sep)
                is_environment = entries <= _MANY and any(Path(path, mark).exists() for mark in _ENVIRONMENT)
                if is_own or not (is_environment or _is_ignored(path + os.sep, rules)):
                    heapq.heappush(waiting, (0 if is_own else remoteness, path, rules))
    limit = (
        f"{MAX_FOLDERS:,} folders" if waiting else f"{MAX_FILES:,} files" if len(found) > MAX_FILES else limit
    )
    kept = sorted(path for _, _, path in sorted(found)[:MAX_FILES])
    kept.sort(key=lambda path: (-len(os.path.commonpath([path, near])), path.count(os.sep)))
    return Listing(kept, limit)
