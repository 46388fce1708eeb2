"""Keeps one run of the user's code from reaching the next in a process that lives on."""

import importlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import nn

from floplens.source import project, text
from floplens.worker.load.loader import Sources
from floplens.worker.process.runtime import Runtime

_Setting = tuple[Callable[[], Any], Callable[[Any], Any]]


def _attribute(owner: object, name: str) -> _Setting:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _switch(name: str) -> _Setting:
    cuda = torch.backends.cuda
    return getattr(cuda, f"{name}_enabled"), getattr(cuda, f"enable_{name}")


_SETTINGS: list[_Setting] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_default_device, lambda _: torch.set_default_device(None)),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    *(
        _attribute(torch.backends.cudnn, name)
        for name in ("enabled", "benchmark", "deterministic", "allow_tf32")
    ),
    _attribute(torch.backends.mkldnn, "enabled"),
    *map(_switch, ("flash_sdp", "mem_efficient_sdp", "math_sdp")),
    (os.getcwd, os.chdir),
    (lambda: list(sys.path), lambda entries: sys.path.__setitem__(slice(None), entries)),
]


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
    def contained(self, sources: Sources) -> Iterator[None]:
        """Undoes what the code in `sources` does to torch's settings and to the import system."""
        libraries = self._runtime.libraries
        sources.loaded.update({path: module for path, (module, _) in self._installed.items()})
        importlib.invalidate_caches()
        with ExitStack() as undo:
            for read, write in [
                *_SETTINGS,
                _attribute(libraries, "importing"),
                _attribute(libraries, "users_loader"),
            ]:
                undo.callback(self._restore, read, write, read())
            undo.callback(self._unload, sources)
            yield

    def _restore(self, read: Callable[[], Any], write: Callable[[Any], Any], value: Any) -> None:
        try:
            if read() != value:
                write(value)
        except (RuntimeError, OSError):
            self.lasting = True  # as when code mixes torch's two ways of setting TF32

    def _unload(self, sources: Sources) -> None:
        for path in [path for path in sources.loaded if project.is_installed(path)]:
            module = sources.loaded.pop(path)
            with suppress(OSError, SyntaxError):
                self._installed[path] = module, text.read(path, sources.buffers)
        self.lasting |= _has_patched(sources.loaded)
        sources.unload()
        for module in sources.loaded.values():
            vars(module).clear()  # a library's cache may hold a class, and with it every global tensor
        sources.loaded.clear()


def _has_patched(loaded: Mapping[str, ModuleType]) -> bool:
    """Whether the user's definitions have been put into a library's module or class that they name."""
    names = {module.__name__ for module in loaded.values()}

    def is_users(value: Any) -> bool:
        if issubclass(type(value), ModuleType):
            return vars(value).get("__name__") in names
        if isinstance(value, type):
            return value.__module__ in names
        return type(value) is type(_has_patched) and value.__code__.co_filename in loaded

    def holders(values: Any, kinds: tuple[type, ...]) -> list[Any]:
        return [value for value in values if issubclass(type(value), kinds) and not is_users(value)]

    named = [value for module in loaded.values() for value in vars(module).values()]
    owners = holders([torch, nn, nn.functional, *named], (ModuleType, type))
    owners += holders([value for owner in owners for value in vars(owner).values()], (type,))
    hooks = [table for name, table in vars(nn.modules.module).items() if name.startswith("_global_")]
    return any(hook for hook in hooks if isinstance(hook, dict)) or any(
        is_users(value) for owner in owners for value in vars(owner).values()
    )
