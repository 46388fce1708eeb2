"""Which of torch's functions depend on their arguments alone."""

import os
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch

_MODULES = ("torch.nn.functional", "torch.functional", "torch.nn.init", "torch._tensor")
_COMPILED = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)
_TORCH = os.path.dirname(torch.__file__) + os.sep
_NAMESPACES = (vars(torch), vars(torch.Tensor))


def _is_torchs_own(value: Any, seen: set[Any]) -> bool:
    """With all that it may call by name, since a project can put a function of its own into torch."""
    if not isinstance(value, FunctionType):
        return (
            not callable(value) or isinstance(value, (*_COMPILED, type)) or "torch" in type(value).__module__
        )
    if value in seen:
        return True
    seen.add(value)
    if not value.__code__.co_filename.startswith(_TORCH):
        home = value.__globals__.get("__name__", "")  # `functools.wraps` would disguise `__module__`
        return home == "typing" or (
            home.startswith("floplens.") and _is_torchs_own(getattr(value, "__wrapped__", None), seen)
        )
    if value.__module__ not in _MODULES:
        return True
    namespaces = (value.__globals__, *_NAMESPACES)
    named = (names[name] for name in value.__code__.co_names for names in namespaces if name in names)
    return all(_is_torchs_own(callee, seen) for callee in named)


def is_torchs_own(value: Any) -> bool:
    return _is_torchs_own(value, set())


def name_if_pure(function: Any) -> str:
    """A name that is the same in every process, or the empty string."""
    if isinstance(function, _COMPILED):
        owner = getattr(function, "__module__", None) or "torch"
        return f"{owner}.{function.__qualname__}" if owner.startswith("torch") else ""
    if isinstance(function, FunctionType) and function.__module__ in _MODULES:
        if function.__name__ != "backward" and _is_torchs_own(function, set()):
            return f"{function.__module__}.{function.__name__}.{function.__code__.co_firstlineno}"
    return ""
