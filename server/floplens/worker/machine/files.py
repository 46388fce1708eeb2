"""The disk as the user's code sees it: it reads the real files, and its changes go to a copy in scratch."""

import errno
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from floplens.files import digest
from floplens.protocol.reads import Stamp, stamp
from floplens.source.project import is_installed, is_within
from floplens.source.text import LONG_PATH, canonical
from floplens.worker.machine.patching import Replacement

MAX_COPIED_BYTES = 2**28
MAX_RECORDED_READS = 2000
MAX_PLAIN_PATH = 247
"""Of a folder on Windows. A copy's path is longer than its file's."""
WRITING = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_TRUNC
_SYSTEM = ("/dev/", "/proc/", "/sys/")

# What a call does to the file that it names.
LOOK, READ, CHANGE, REPLACE = range(4)


def _error(number: int, path: Any) -> OSError:
    return OSError(number, os.strerror(number), path)


class Disk:
    """One for each process. Until `start` it passes every path on as it is."""

    def __init__(self) -> None:
        self.scratch = ""
        self.is_protected = False
        self.reads: dict[str, Stamp] = {}
        """By real path, the state in which the code found each file and folder."""
        self.saved: dict[str, object] = {}
        """By the path of its copy, what was saved as a checkpoint. Weights have no values to write."""
        self._beside = ""
        self._copies = ""
        self._numbers = count()
        self._removed: set[str] = set()
        self._is_changed = self._is_aside = self._refuses_losses = False

    def start(self, scratch: str, beside: str) -> None:
        """A relative path that leads nowhere is also tried in the folder `beside`."""
        self.scratch, self._beside, self.reads = os.path.realpath(scratch), beside, {}
        self.forget_changes()

    def stop(self) -> None:
        self.forget_changes()
        self.scratch, self.reads = "", {}

    def forget_changes(self) -> None:
        if self._is_changed:
            with self.aside():
                shutil.rmtree(self._copies, ignore_errors=True)
        self._copies = os.path.join(self.scratch, f"disk{next(self._numbers)}")
        self._removed, self.saved, self._is_changed = set(), {}, False

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For our own use of the real disk."""
        before, self._is_aside = self._is_aside, True
        try:
            yield
        finally:
            self._is_aside = before

    @contextmanager
    def refusing_losses(self) -> Iterator[None]:
        """For a model's call. A set-up may well replace its outputs, but a layer should destroy nothing."""
        before, self._refuses_losses = self._refuses_losses, True
        try:
            yield
        finally:
            self._refuses_losses = before

    def _check_loss(self, path: Any, real: str, action: str) -> None:
        if self._refuses_losses and os.path.isfile(real) and os.path.getsize(real):
            raise PermissionError(f"A call of the model would {action} {path}. The file is left as it is")

    def _copy_of(self, real: str) -> str:
        drive, rest = os.path.splitdrive(real)
        copy = os.path.join(self._copies, drive.replace(":", "").strip(os.sep), rest.lstrip(os.sep))
        return LONG_PATH + copy if drive and len(copy) > MAX_PLAIN_PATH else copy

    def _is_removed(self, real: str) -> bool:
        return any(real == gone or is_within(real, gone) for gone in self._removed)

    def _real(self, path: Any) -> str | None:
        """None for what is not ours to handle: a descriptor, a stream, a device or a file in scratch."""
        if self._is_aside or not self.scratch or not isinstance(path, (str, bytes, os.PathLike)) or not path:
            return None
        name = os.fsdecode(path)
        if name == os.devnull or "://" in name or (name.startswith(_SYSTEM) and "/shm/" not in name):
            return None
        with self.aside():
            real = canonical(name)
        return None if real == self.scratch or is_within(real, self.scratch) else real

    def _record(self, real: str, use: int) -> None:
        if isinstance(self.reads.get(real, False), bool) and len(self.reads) < MAX_RECORDED_READS:
            if not is_installed(real + os.sep):
                self.reads[real] = os.path.exists(real) if use == LOOK else stamp(real)

    def path(self, path: Any, use: int) -> Any:
        """The path to use in the place of one that the code names."""
        real = self._real(path)
        if real is None:
            return path
        with self.aside():
            copy = self._copy_of(real)
            if use >= CHANGE:
                return self._for_writing(path, real, use) if self.is_protected else path
            if self._is_changed and (self._is_removed(real) or os.path.isfile(copy)):
                return copy
            self._record(real, use)
            if os.path.lexists(path):
                return path
            if self._is_changed and os.path.exists(copy):
                return copy
            other = os.path.join(self._beside, os.fsdecode(path))
            if self._beside and os.path.exists(other):
                self._record(os.path.realpath(other), use)
                return other
            return path

    def _for_writing(self, path: Any, real: str, use: int) -> str:
        copy, folder = self._copy_of(real), os.path.dirname(real)
        if use == REPLACE:
            self._check_loss(path, real, "overwrite")
        if os.path.isdir(folder) and not self._is_removed(folder):
            os.makedirs(os.path.dirname(copy), exist_ok=True)
        elif not os.path.isdir(os.path.dirname(copy)):
            raise _error(errno.ENOENT, path)
        self._is_changed = True
        if os.path.isdir(real) and not self._is_removed(real):
            os.makedirs(copy, exist_ok=True)
        elif use == CHANGE and os.path.isfile(real) and not (os.path.exists(copy) or self._is_removed(real)):
            if os.path.getsize(real) > MAX_COPIED_BYTES:
                raise PermissionError(
                    f"{path} is opened for changing, and is over the limit of {MAX_COPIED_BYTES >> 20} MiB "
                    "for the copy that would take the changes"
                )
            shutil.copyfile(real, copy)
        return copy

    def is_copy(self, path: Any) -> bool:
        return bool(self._copies) and isinstance(path, str) and is_within(canonical(path), self._copies)

    def remove(self, path: Any) -> bool:
        """A file, or a folder with all that is in it. False if the real call is to do it."""
        real = self._real(path) if self.is_protected else None
        if real is not None:
            os.stat(path)
            with self.aside(), suppress(FileNotFoundError):
                self._check_loss(path, real, "delete")
                self._is_changed = True
                self._removed.add(real)
                (shutil.rmtree if os.path.isdir(self._copy_of(real)) else os.remove)(self._copy_of(real))
        return real is not None

    def entries(self, scan: Any, path: Any) -> list[Any] | None:
        """What a folder holds now, or None if the code has not changed it."""
        real = self._real(path) if self._is_changed else None
        if real is None:
            return None
        with self.aside():
            copy = self._copy_of(real)
            if not os.path.isdir(copy) and not any(os.path.dirname(gone) == real for gone in self._removed):
                return None
            folders = [folder for folder in (path, copy) if os.path.isdir(folder)]
            found = {
                entry.name: entry
                for folder in folders
                for entry in scan(folder)
                if folder == copy or not self._is_removed(os.path.join(real, entry.name))
            }
        return list(found.values())


disk = Disk()
_scandir = os.scandir


def naming(name: str, use: int | Callable[..., int], position: int = 0) -> Replacement:
    """For a function whose argument `name` is a path. `use` may be a function of the arguments after it."""

    def call(original: Any, *args: Any, **kwargs: Any) -> Any:
        by_position = len(args) > position
        if kwargs.get("dir_fd") is not None or not (by_position or name in kwargs):
            return original(*args, **kwargs)
        path = args[position] if by_position else kwargs.pop(name)
        how = use if isinstance(use, int) else use(*args[position + 1 :], **kwargs)
        return original(*args[:position], disk.path(path, how), *args[position + 1 :], **kwargs)

    return call


def by_mode(mode: str = "r", *args: Any, **kwargs: Any) -> int:
    letters = set(mode) if isinstance(mode, str) else set()
    return REPLACE if "w" in letters else CHANGE if letters & set("ax+") else READ


def by_flags(flags: int = 0, *args: Any, **kwargs: Any) -> int:
    return REPLACE if flags & os.O_TRUNC and flags & os.O_CREAT else CHANGE if flags & WRITING else READ


def by_sharing(shared: bool = False, *args: Any, **kwargs: Any) -> int:
    return CHANGE if shared else READ


def make_folder(original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    if kwargs.get("dir_fd") is None and disk.is_protected:
        if os.path.exists(os.path.abspath(path)):
            raise _error(errno.EEXIST, path)
        path = disk.path(path, REPLACE)
    original(path, *args, **kwargs)


def remove(original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    if kwargs.get("dir_fd") is not None or not disk.remove(path):
        original(path, *args, **kwargs)


def remove_tree(original: Any, path: Any, ignore_errors: bool = False, *args: Any, **kwargs: Any) -> None:
    with suppress(OSError) if ignore_errors else nullcontext():
        if not disk.remove(path):
            with disk.aside():
                original(path, ignore_errors, *args, **kwargs)


def rename(original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
    if not disk.is_protected or kwargs:
        original(src, dst, **kwargs)
        return
    os.stat(src)
    old, new = disk.path(src, CHANGE), disk.path(dst, REPLACE)
    original(old, new)
    if old in disk.saved:
        disk.saved[new] = disk.saved.pop(old)
    with suppress(FileNotFoundError):
        disk.remove(src)


def link(original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
    """A second name for a real file would let changes through, so it is one for the copy."""
    if disk.is_protected and not kwargs:
        os.stat(src)
        src, dst = disk.path(src, CHANGE), disk.path(dst, REPLACE)
    original(src, dst, **kwargs)
    if src in disk.saved:
        disk.saved[dst] = disk.saved[src]


def copy_in_python(original: Any, src: str, dst: str, *args: Any) -> None:
    shutil.copyfile(src, dst)
    shutil.copystat(src, dst)


def list_folder(original: Any, path: Any = os.curdir) -> Any:
    read, entries = disk.path(path or os.curdir, READ), disk.entries(_scandir, path or os.curdir)
    return original(path and read) if entries is None else [entry.name for entry in entries]


class _Entries:
    """What `os.scandir` returns."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_Entries":
        return self

    __enter__ = __iter__

    def __next__(self) -> Any:
        return next(self._entries)

    def close(self, *exception: object) -> None:
        pass

    __exit__ = close


def scan_folder(original: Any, path: Any = os.curdir) -> Any:
    read, entries = disk.path(path or os.curdir, READ), disk.entries(original, path or os.curdir)
    return original(path and read) if entries is None else _Entries(entries)


def sqlite_database(original: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
    """A small database is copied, so that it can be changed. A large one is opened for reading."""
    name = os.fsdecode(database)
    if not disk.is_protected or name in ("", ":memory:") or "mode=memory" in name or ":memory:" in name:
        return original(database, *args, **kwargs)
    is_uri = kwargs.pop("uri", False) and name.startswith("file:")
    path = disk.path(re.sub("^/(?=[A-Za-z]:)", "", unquote(urlsplit(name).path)) if is_uri else name, READ)
    if os.path.isfile(path) and os.path.getsize(path) > MAX_COPIED_BYTES:
        return original(f"{Path(path).absolute().as_uri()}?immutable=1", *args, uri=True, **kwargs)
    if os.path.isfile(f"{path}-wal"):
        disk.path(f"{path}-wal", CHANGE)
    return original(disk.path(path, CHANGE), *args, **kwargs)


def file_lock(original: Any, lock: Any, lock_file: Any, *args: Any, **kwargs: Any) -> None:
    """What it guards is changed only in scratch, so the lock is there too, under a name that is short."""
    name = os.path.join(disk.scratch, f"{digest(os.path.abspath(lock_file))}.lock")
    original(lock, name if disk.is_protected else lock_file, *args, **kwargs)


def lmdb_environment(original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    """Even a reader would write to its lock file."""
    if not disk.is_protected:
        return original(path, *args, **kwargs)
    data = os.path.join(path, "data.mdb") if kwargs.get("subdir", True) else path
    if kwargs.get("readonly"):
        read = disk.path(data, READ)
        return original(read if data is path else os.path.dirname(read), *args, **{**kwargs, "lock": False})
    if os.path.exists(data):
        disk.path(data, CHANGE)
    return original(disk.path(path, CHANGE), *args, **kwargs)
