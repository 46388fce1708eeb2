"""Stops counted code from changing files, reaching the network or starting programs by accident.

It listens to Python's audit events, so native code goes past it. It is no sandbox. A change to a file
reaches it only by a way that `machine/files.py` has not led to scratch.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from floplens.source.project import is_within
from floplens.source.text import canonical
from floplens.worker.load import landlock
from floplens.worker.machine.files import WRITING, disk

_PATHS_CHANGED = {
    **dict.fromkeys(
        """os.remove os.rmdir os.mkdir os.chmod os.chown os.truncate os.utime os.setxattr os.removexattr
        os.chflags shutil.rmtree""".split(),
        (0,),
    ),
    **dict.fromkeys(("os.rename", "os.link"), (0, 1)),
    "os.symlink": (1,),
}
_REFUSED = {
    **dict.fromkeys(
        """socket.connect socket.bind socket.sendto socket.sendmsg socket.getaddrinfo socket.gethostbyname
        socket.gethostbyaddr""".split(),
        "reach the network",
    ),
    **dict.fromkeys(
        """subprocess.Popen os.system os.exec os.fork os.forkpty os.posix_spawn os.spawn os.startfile
        _winapi.CreateProcess""".split(),
        "start a program",
    ),
    **dict.fromkeys(("os.kill", "os.killpg"), "signal a process"),
}
_ALTERING = ("object.__setattr__", "object.__delattr__")
_UNSEEN = ("ctypes.dlopen", "ctypes.dlsym", "sys.addaudithook")
_WATCHED = frozenset(("open", *_PATHS_CHANGED, *_REFUSED, *_ALTERING, *_UNSEEN))


class Refused(PermissionError):
    def __init__(self, action: str, advice: str = "") -> None:
        super().__init__(f"code may not {action} while it is being counted{advice}")


class Guard:
    def __init__(self, scratch: str) -> None:
        self.scratch = os.path.realpath(scratch)
        self.active = self.is_confined = False
        self.altered: list[object] | None = None
        """If it is a list: the functions, classes and instances whose code, defaults or class were set."""
        self.unseen = ""
        """The last event after which nobody can tell what the process is like."""

    def install(self) -> None:
        def audit(event: str, args: tuple[Any, ...]) -> None:
            if event not in _WATCHED:
                return
            if event in _ALTERING:
                if self.altered is not None:
                    self.altered.append(args[0])
            elif event in _UNSEEN or (event in _REFUSED and not self.active):
                self.unseen = event
            elif self.active:
                self._check(event, args)

        sys.addaudithook(audit)

    def confine(self, folders: list[str]) -> None:
        """For good, where the system can: native code too changes no file outside them."""
        if not self.is_confined:
            unseen = self.unseen
            with disk.aside():
                self.is_confined = landlock.allow_changes_only_in(folders)
            self.unseen = unseen

    def lift(self) -> None:
        self.active = disk.is_protected = False

    def _check(self, event: str, args: tuple[Any, ...]) -> None:
        if event in _REFUSED:
            raise Refused(_REFUSED[event], ". The setting `guard` lifts this")
        if event == "open":
            if args[2] & WRITING:
                self._check_path(args[0])
        elif not (event == "os.mkdir" and os.path.isdir(args[0])):
            # Relative to a descriptor, as `shutil.rmtree` works once its own path has passed.
            if not (event in ("os.remove", "os.rmdir") and args[1] not in (None, -1)):
                for position in _PATHS_CHANGED[event]:
                    self._check_path(args[position])

    def _check_path(self, path: Any) -> None:
        if isinstance(path, int):
            return
        name = os.fsdecode(path)
        with disk.aside():
            real = canonical(name)
        if name != os.devnull and real != self.scratch and not is_within(real, self.scratch):
            raise Refused(f"change {name} in this way")

    @contextmanager
    def insisting(self) -> Iterator[None]:
        before, disk.is_protected = disk.is_protected, True
        try:
            with self.set_to(True):
                yield
        finally:
            disk.is_protected = before

    @contextmanager
    def set_to(self, active: bool) -> Iterator[None]:
        before, self.active = self.active, active
        try:
            yield
        finally:
            self.active = before
