"""Finds the tensors in whatever a layer takes or returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

_PLAIN = (type(None), int, float, str, torch.dtype, torch.device, nn.Module, type)
_DEEPEST = 12


def tensors_within(value: object) -> list[Tensor]:
    """Those in any nesting of sequences, mappings and objects."""
    return _gather(value, [], set(), 0)


def _gather(value: object, found: list[Tensor], seen: set[int], depth: int) -> list[Tensor]:
    if isinstance(value, Tensor):
        found.append(value)
    elif not isinstance(value, _PLAIN) and depth < _DEEPEST and (identity := id(value)) not in seen:
        seen.add(identity)
        for item in _items(value):
            _gather(item, found, seen, depth + 1)
    return found


def _items(value: Any) -> Any:
    if isinstance(value, (tuple, list, set, frozenset)):
        return value
    if isinstance(value, Mapping):
        return value.values()
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if callable(value) or isinstance(value, type(torch)):
        return ()
    slots = getattr(type(value), "__slots__", ())
    return [*getattr(value, "__dict__", {}).values(), *(getattr(value, name, None) for name in slots)]
