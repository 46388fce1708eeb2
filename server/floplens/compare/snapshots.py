"""A copy of a project's code and configuration as they were at one moment, in which a model can run."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from floplens.compare.git import Commit
from floplens.source import notebooks, project
from floplens.source.listing import CONFIGURATION, project_files
from floplens.source.project import Home
from floplens.source.text import canonical

COPIED = (".py", ".txt", ".md", *CONFIGURATION)
"""Any other file is copied only if it has changed, or if a model has read it."""
MAX_FILE_BYTES = 2**21
MAX_FILES = 20_000
MAX_TOTAL_BYTES = 2**27


def reach(home: Home) -> str:
    """The folder that holds all that the file can import from its project."""
    return os.path.commonpath([home.root, *home.first])


class Snapshot:
    """What is not copied, such as data, submodules and generated code, is linked to as it is today."""

    def __init__(self, top: str, scratch: str, files: Iterable[tuple[str, bytes]]) -> None:
        self.top = top
        self._holder = tempfile.mkdtemp(dir=scratch)
        # The project may itself be a package, and so keeps its name.
        self.folder = os.path.join(canonical(self._holder), os.path.basename(top) or "top")
        folders = {self.folder}
        os.makedirs(os.path.join(self.folder, ".git"))
        for name, content in files:
            path = Path(os.path.normpath(os.path.join(self.folder, name)))
            if path.is_relative_to(self.folder):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
                folders.update(str(folder) for folder in path.parents if folder.is_relative_to(self.folder))
        for folder in folders:
            self._link_the_rest(folder)

    def _link_the_rest(self, folder: str) -> None:
        original = os.path.join(self.top, os.path.relpath(folder, self.folder))
        present = set(os.listdir(folder))
        for name in os.listdir(original) if os.path.isdir(original) else ():
            # A package of today's must not hide the module that it once was.
            if present.isdisjoint((name, f"{name}.py")) and name != "__pycache__":
                target = os.path.abspath(os.path.join(original, name))
                with suppress(OSError):  # Windows allows links only in developer mode
                    os.symlink(target, os.path.join(folder, name), os.path.isdir(target))

    def path_of(self, path: str) -> str | None:
        """Its copy, if it was there."""
        if path != self.top and not project.is_within(path, self.top):
            return None
        copy = os.path.normpath(os.path.join(self.folder, os.path.relpath(path, self.top)))
        return copy if os.path.exists(copy) and canonical(copy) == copy else None

    def remove(self) -> None:
        shutil.rmtree(self._holder, ignore_errors=True)


def _check_size(folder: str, sizes: list[int]) -> None:
    if len(sizes) > MAX_FILES or sum(sizes) > MAX_TOTAL_BYTES:
        raise ValueError(
            f"{folder} has more than the limit of {MAX_FILES:,} files or {MAX_TOTAL_BYTES >> 20} MiB "
            "of code and configuration that a comparison copies"
        )


def of_commit(commit: Commit, folder: str, scratch: str, source: str = "") -> Snapshot:
    """`source` is copied whatever its kind and size, as a notebook must be. Raises ValueError."""
    folder = folder if project.is_within(folder, commit.top) else commit.top
    changed = {os.path.relpath(path, commit.top).replace(os.sep, "/") for path in commit.changed_since()}
    files = [
        (name, blob, size)
        for name, blob, size in commit.files(folder)
        if ((name.lower().endswith(COPIED) or name in changed) and size <= MAX_FILE_BYTES)
        or os.path.normpath(os.path.join(commit.top, name)) == source
    ]
    _check_size(folder, [size for _, _, size in files])
    contents = commit.contents([blob for _, blob, _ in files])
    return Snapshot(commit.top, scratch, zip((name for name, _, _ in files), contents, strict=True))


def of_present(folder: str, buffers: Mapping[str, str], read: Iterable[str], scratch: str) -> Snapshot:
    """The files on disk, under the unsaved ones. Raises ValueError."""
    paths = [*project_files(folder, folder, COPIED).files, *(p for p in read if project.is_within(p, folder))]
    sizes = {path: os.path.getsize(path) for path in paths if os.path.isfile(path)}
    sizes = {path: size for path, size in sizes.items() if size <= MAX_FILE_BYTES}
    _check_size(folder, list(sizes.values()))
    contents = {path: Path(path).read_bytes() for path in sizes}
    for path, source in buffers.items():
        is_notebook = notebooks.is_notebook(path)
        contents[path] = notebooks.file_of(source) if is_notebook else source.encode(errors="replace")
    return Snapshot(
        folder, scratch, ((os.path.relpath(path, folder), data) for path, data in contents.items())
    )
