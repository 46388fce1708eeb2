"""Writes live values as the Python that makes them again, among the names of the source."""

import dataclasses
import dis
import enum
import inspect
import math
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping
from functools import partial
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from floplens.source import project, text
from floplens.source.inlining import HOLE
from floplens.source.project import Home
from floplens.worker.follow.tolerance import Absent

MAX_DEPTH = 8
MAX_ITEMS = 2000


def spelled_tensor(tensor: Tensor) -> str:
    shape = ", ".join(map(str, tensor.shape)) or "()"
    if not tensor.is_floating_point():
        return f"torch.ones({shape}, dtype={tensor.dtype})"
    return f"torch.randn({shape}{f', dtype={tensor.dtype}' * (tensor.dtype != torch.float32)})"


class Speller:
    def __init__(self, home: Home, layer: Callable[[nn.Module], str | None]) -> None:
        """`layer` gives the call that has built one."""
        self._home, self._layer = home, layer
        self.is_wanted: Callable[[str], bool] = lambda field: True
        """Of a config's fields."""

    def path_of(self, definition: Any) -> str:
        return text.canonical(getattr(sys.modules.get(definition.__module__), "__file__", None) or "")

    def name(self, definition: Any) -> str:
        module, name = getattr(definition, "__module__", None), getattr(definition, "__qualname__", "<")
        for public, owner in (("nn", nn), ("F", nn.functional), ("torch", torch)):
            if getattr(owner, own := getattr(definition, "__name__", ""), None) is definition:
                return f"{'torch.nn.functional' if public == 'F' else public}.{own}"
        if "<" in name or module is None:
            return HOLE
        path = self.path_of(definition)
        if path == self._home.path or module == "builtins":
            return str(name)
        is_projects = os.path.isfile(path) and not project.is_installed(path)
        return (
            f"import_module({project.importable_name(path, self._home) if is_projects else module!r}).{name}"
        )

    def call(self, callee: str, args: Any, kwargs: Mapping[str, Any], depth: int = 0) -> str:
        named = (f"{name}={self.value(each, depth + 1)}" for name, each in kwargs.items())
        return f"{callee}({', '.join([*(self.value(each, depth + 1) for each in args), *named])})"

    def call_of_frame(self, frame: FrameType) -> str:
        """A hole, unless a module that can be imported defines its function, which keeps its arguments."""
        code, (names, rest, more, values) = frame.f_code, inspect.getargvalues(frame)
        function = frame.f_globals.get(code.co_name)
        assigned = {
            each.argval for each in dis.get_instructions(code) if each.opname.startswith("STORE_FAST")
        }
        if getattr(function, "__code__", None) is not code or rest or assigned & {*names, more}:
            return HOLE
        named = {name: values[name] for name in names} | (values[more] if more else {})
        return (
            HOLE if frame.f_globals["__name__"] == "__main__" else self.call(self.name(function), (), named)
        )

    def _fields(self, fields: Mapping[Any, Any], depth: int, prunes: bool = True) -> dict[Any, str]:
        """Those that cannot be written are left out, so that only code that needs one fails."""
        wanted = (key for key in fields if not prunes or not isinstance(key, str) or self.is_wanted(key))
        spelled = {key: self.value(fields[key], depth + 1) for key in wanted}
        return {key: each for key, each in spelled.items() if HOLE not in each}

    def _keywords(self, callee: str, fields: Mapping[str, Any], depth: int, prunes: bool = True) -> str:
        own = self._fields(
            {k: v for k, v in fields.items() if k.isidentifier() and k[0] != "_"}, depth, prunes
        )
        return f"{callee}({', '.join(f'{key}={each}' for key, each in own.items())})"

    def value(self, value: Any, depth: int = 0) -> str:
        kind = type(value)
        if isinstance(value, Absent) or depth > MAX_DEPTH:
            return HOLE
        if isinstance(value, enum.Enum):
            return f"{self.name(kind)}.{value.name}"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        if kind.__module__ == "numpy":
            is_array = kind.__name__ == "ndarray"
            shape = f"import_module('numpy').ones({value.shape}, '{value.dtype}')" if is_array else ""
            return shape or self.value(value.item(), depth) if hasattr(value, "item") else HOLE
        if kind in (int, float, bool, str, bytes, range, type(None)) or isinstance(value, torch.dtype):
            return repr(value)
        if isinstance(value, (torch.device, os.PathLike)):
            return f"torch.device({str(value)!r})" if isinstance(value, torch.device) else repr(str(value))
        if isinstance(value, Tensor):
            return spelled_tensor(value)
        if isinstance(value, nn.Module):
            return self._layer(value) or HOLE
        if isinstance(value, partial):
            return self.call("partial", (value.func, *value.args), value.keywords, depth)
        if inspect.isclass(value) or inspect.isroutine(value):
            return self.name(value)
        return self._container(value, depth)

    def _container(self, value: Any, depth: int) -> str:
        kind, maker = type(value), self.name(type(value))
        if kind.__module__.startswith("omegaconf."):
            plain = sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=True)
            return f"import_module('omegaconf').OmegaConf.create({self.value(plain, depth)})"
        if isinstance(value, (list, tuple, set, Mapping)) and len(value) > MAX_ITEMS:
            return HOLE
        if isinstance(value, Mapping):
            fields = self._fields(value, depth, prunes=not all(str(key).isdecimal() for key in value))
            plain = "{" + ", ".join(f"{self.value(key)}: {each}" for key, each in fields.items()) + "}"
            is_usual = kind.__module__ in ("builtins", "collections") or HOLE in maker
            return plain if is_usual else f"{maker}({plain})"
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self.call(maker, value, {}, depth)
        if isinstance(value, (list, tuple, set)):
            items = ", ".join(self.value(each, depth + 1) for each in value)
            return f"({items}{',' * (len(value) == 1)})" if isinstance(value, tuple) else f"[{items}]"
        if dataclasses.is_dataclass(value) and HOLE not in maker:
            given = {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.init}
            usual = {each.name: each.default for each in dataclasses.fields(value)}
            changed = {name: each for name, each in given.items() if repr(each) != repr(usual[name])}
            return self.call(maker, (), changed, depth)
        if hasattr(kind, "to_diff_dict"):  # a config of transformers
            return self._keywords(maker, value.to_diff_dict(), depth, prunes=False)
        is_projects = not project.is_installed(self.path_of(kind))
        if kind in (Namespace, SimpleNamespace) or (is_projects and not callable(value)):
            names = (name for name in dir(value) if name[0] != "_")
            fields = {name: inspect.getattr_static(value, name, None) for name in names}
            fields = {n: each for n, each in fields.items() if not inspect.isroutine(each)}
            return self._keywords("Namespace", fields, depth)
        return HOLE
