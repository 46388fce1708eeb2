"""Packages that need a GPU to install or to import, as far as counting needs them."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from floplens.worker.machine.stand_ins import flash_attn, triton, xformers
from floplens.worker.tracing.simulation import current

MODULES: dict[str, Mapping[str, Any]] = flash_attn.MODULES | xformers.MODULES | triton.MODULES
"""The names in each."""
_ONLY_IF_ABSENT = ("triton",)


class StandIns(MetaPathFinder, Loader):
    """Where a package is not installed, only the user's code gets it: libraries keep their own fallbacks."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name not in MODULES:
            return None
        real, package = PathFinder.find_spec(name, path), name.partition(".")[0]
        if name == package:
            if package in _ONLY_IF_ABSENT if real else current.simulation is None or _wants_the_truth():
                return None
        elif getattr(sys.modules.get(package), "__loader__", None) is not self:
            return None
        spec = ModuleSpec(name, self, is_package=True)
        spec.submodule_search_locations = list(real.submodule_search_locations or ()) if real else []
        return spec

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(MODULES[module.__name__])
        for name in MODULES:
            if name.rpartition(".")[0] == module.__name__:
                __import__(name)


@contextmanager
def hidden() -> Iterator[None]:
    """From a library that is being imported. Many take a Triton that can be imported to be whole."""
    names = [name for name in MODULES if name.startswith(_ONLY_IF_ABSENT) and name in sys.modules]
    ours = {name: sys.modules.pop(name) for name in names if _is_stand_in(sys.modules[name])}
    try:
        yield
    finally:
        sys.modules.update(ours)


def _is_stand_in(module: object) -> bool:
    return isinstance(getattr(module, "__loader__", None), StandIns)


def _wants_the_truth() -> bool:
    """torch does, and code that only looks for a package, since either may go on to any part of it."""
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__", "").startswith(("floplens.", "importlib._", "_frozen_importlib")):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith(("importlib.util", "torch."))
