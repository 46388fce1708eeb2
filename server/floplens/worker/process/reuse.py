"""Makes a worker what it was before a count, where no fork can give a fresh one.

Python's objects are put back. What native code holds is put back where it has a setter, or else checked.
"""

import _thread
import abc
import atexit
import gc
import locale
import os
import signal
import sys
from collections.abc import Iterable
from functools import partial
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch

from floplens.source.project import is_installed
from floplens.source.text import canonical
from floplens.worker.load.shared_state import SETTINGS, Setting, SharedState
from floplens.worker.process import system
from floplens.worker.process.snapshot import Snapshot, identity
from floplens.worker.tracing import private, shape_cache

MAX_GROWTH_BYTES = 2**30
_CODE = (FunctionType, type, ModuleType)
_TIDY = ("weakref", "_weakrefset", "floplens.")
"""What these do when an object dies changes nothing that was there before."""


class Lasting(Exception):
    """The process is not what it was, or cannot be shown to be."""


def _settings() -> list[Setting]:
    return [
        *private.native_settings(),
        *SETTINGS,
        (sys.getrecursionlimit, sys.setrecursionlimit),
        (sys.gettrace, sys.settrace),
        (gc.isenabled, lambda _: gc.disable()),
        (partial(locale.setlocale, locale.LC_ALL), partial(locale.setlocale, locale.LC_ALL)),
        *((partial(signal.getsignal, each), partial(signal.signal, each)) for each in signal.valid_signals()),
    ]


def _next_descriptor() -> int:
    os.close(descriptor := os.open(os.devnull, os.O_RDONLY))
    return descriptor


def _readings() -> dict[str, object]:
    """What cannot be put back, by the words for it."""
    return {
        "the open files": _next_descriptor(),
        "the members of abstract classes": abc.get_cache_token(),
        "a timer": sys.platform != "win32" and signal.getitimer(signal.ITIMER_REAL),
        "torch's operators": private.operator_names(),
        "torch's modes": private.native_modes(),
    }


def _stays(name: str, module: object) -> bool:
    """Whether it is a library's. The project's own modules are simply forgotten."""
    names = vars(module) if issubclass(type(module), ModuleType) else {}
    if not isinstance(file := names.get("__file__"), str):
        return name in sys.builtin_module_names
    return "__floplens_lazy__" not in names and (not file.endswith(".py") or is_installed(canonical(file)))


def _free(young: list[Any]) -> bool:
    """Lets go of them. Returns whether that ran code which may have changed something."""
    callees = set()

    def note(frame: FrameType, event: str, argument: object) -> None:
        if event == "call":
            callees.add(str(frame.f_globals.get("__name__")))

    sys.setprofile(note)
    try:
        young.clear()
        gc.collect()
    finally:
        sys.setprofile(None)
    return not all(name.startswith(_TIDY) for name in callees)


class Baseline:
    """The process as it is when this is made, before any of the user's code has run."""

    def __init__(self, spared: Iterable[object]) -> None:
        self._settings, self._readings = SharedState(_settings()), _readings()
        self._modules, self._threads = set(sys.modules), _thread._count()
        self._kernels = private.python_kernels()
        # torch's C++ keeps bare pointers to the operators' objects, which are made when first needed.
        self._snapshot = Snapshot(
            sys.modules, [*spared, *shape_cache.TABLES], [Baseline, *private.OPERATOR_TYPES]
        )
        self._peak_bytes = system.peak_memory_bytes()
        gc.freeze()  # from here on the collector lists only what is new

    def imported(self) -> list[str]:
        """The libraries' modules that have been imported since."""
        return [name for name in sys.modules.keys() - self._modules if _stays(name, sys.modules[name])]

    def restore(self, altered: list[object]) -> None:
        """Raises Lasting, or any other error. `altered` have had their code, defaults or class replaced."""
        if imported := self.imported():
            raise Lasting(f"{min(imported)} was imported")
        if _thread._count() != self._threads:
            raise Lasting("a thread is still running")
        young = gc.get_objects()
        if not set(map(identity, altered)) <= set(map(identity, young) if altered else ()):
            raise Lasting("a library's function or class was altered")
        altered.clear()
        private.destroy_libraries(each for each in young if issubclass(type(each), torch.library.Library))
        if private.python_kernels() != self._kernels:
            raise Lasting("a kernel was registered")
        shape_cache.keep_only_learned()
        self._put_back()
        atexit._clear()
        if _free(young):
            self._put_back()
            gc.collect()
        for each in gc.get_objects():
            if issubclass(type(each), _CODE) and not issubclass(type(each), private.OPERATOR_TYPES):
                raise Lasting(f"native code holds on to {getattr(each, '__qualname__', each.__name__)}")
        for what, reading in _readings().items():
            if reading != self._readings[what]:
                raise Lasting(f"{what} changed")
        if system.peak_memory_bytes() > self._peak_bytes + MAX_GROWTH_BYTES:
            raise Lasting("it has grown")
        gc.freeze()

    def _put_back(self) -> None:
        environment = dict(os.environ)
        self._snapshot.put_back()
        for name in environment.keys() - os.environ.keys():
            os.unsetenv(name)
        for name, value in os.environ.items() - environment.items():
            os.putenv(name, value)
        # torch has two ways of setting TF32, and each changes the other.
        for _ in range(3):
            if self._settings.is_unchanged():
                return
            self._settings.restore()
        raise Lasting("a setting cannot be put back")
