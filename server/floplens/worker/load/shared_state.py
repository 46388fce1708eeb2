"""What the user's code can change outside its own modules, and how that is put back."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import nn

_ABSENT = object()
_Owner = TypeVar("_Owner")
Setting = tuple[Callable[[], Any], Callable[[Any], Any]]


def _attribute(owner: object, name: str) -> Setting:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _switch(name: str) -> Setting:
    cuda = torch.backends.cuda
    return getattr(cuda, f"{name}_enabled"), getattr(cuda, f"enable_{name}")


def _table(table: Any) -> Setting:
    def write(entries: dict[Any, Any]) -> None:
        table.clear()
        table.update(entries)

    return partial(dict, table), write


SETTINGS: list[Setting] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (lambda: torch.get_default_device(), lambda _: torch.set_default_device(None)),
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
    *(
        _table(hooks)
        for name, hooks in vars(nn.modules.module).items()
        if name.startswith("_global_") and isinstance(hooks, dict)
    ),
    _attribute(nn.modules.module, "_global_is_full_backward_hook"),
    _table(os.environ),
    (os.getcwd, os.chdir),
    (lambda: list(sys.path), lambda entries: sys.path.__setitem__(slice(None), entries)),
]


class SharedState:
    """As it is when this is made."""

    def __init__(self, settings: Sequence[Setting] = SETTINGS) -> None:
        self._settings, self._values = settings, [read() for read, _ in settings]
        self._patched: dict[tuple[Any, str], object] = {}

    def before_setting(self, owner: _Owner, name: str) -> _Owner:
        """The user's code is about to set or delete that attribute."""
        if issubclass(type(owner), (ModuleType, type)):
            if lazy := vars(owner).get("__floplens_lazy__"):
                lazy.settle_readers({name})
            else:
                self._patched.setdefault((owner, name), vars(owner).get(name, _ABSENT))
        return owner

    def is_unchanged(self) -> bool:
        try:
            return [read() for read, _ in self._settings] == self._values
        except (RuntimeError, OSError):
            return False

    def restore(self) -> bool:
        """False if something stays changed, as when code mixes torch's two ways of setting TF32."""
        while self._patched:
            (owner, name), value = self._patched.popitem()
            if vars(owner).get(name, _ABSENT) is not value:
                delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)
        is_whole = True
        for (read, write), value in zip(self._settings, self._values, strict=True):
            try:
                if read() != value:
                    write(value)
            except (RuntimeError, OSError):
                is_whole = False
        return is_whole
