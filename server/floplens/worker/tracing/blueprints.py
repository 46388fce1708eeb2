"""Builds torch's own layers quickly: each `nn.Linear(4096, 4096)` is a copy of the first that was seen.

Their constructors depend on their arguments alone, and spend nearly all their time on initialisers, which
have nothing to fill, and in `Module.__setattr__`.
"""

import functools
import marshal
import sys
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from floplens.worker import private
from floplens.worker.patching import patch
from floplens.worker.tracing import hooks, phantom, plans, purity
from floplens.worker.tracing.ledger import Ledger
from floplens.worker.tracing.simulation import current

LAYERS = "Linear Conv1d Conv2d Conv3d BatchNorm1d BatchNorm2d BatchNorm3d LayerNorm GroupNorm RMSNorm".split()
_PLAIN = frozenset((int, float, bool, str, type(None), torch.dtype, torch.device))
_REGISTERED = (nn.Module, Tensor)
_CONTAINERS = frozenset((dict, OrderedDict, set, list))


class Part(NamedTuple):
    """A parameter or a buffer."""

    table: str
    name: str
    layout: phantom.Layout
    nbytes: int
    state: int
    fill: float | None
    """The one value that it is full of; None for a phantom."""


class Blueprint(NamedTuple):
    attributes: dict[str, Any]
    containers: list[tuple[str, Callable[[], Any]]]
    """The attributes of which each layer needs its own, and what makes one."""
    parts: list[Part]


def _is_plain(value: object) -> bool:
    return type(value) in _PLAIN or (type(value) in (tuple, list) and all(map(_is_plain, value)))  # type: ignore[call-overload]


def _spelled(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes | str:
    """Empty unless all are plain."""
    try:
        return marshal.dumps((args, kwargs), 2)
    except ValueError:
        return repr((args, kwargs)) if _is_plain((*args, *kwargs.values())) else ""


def _draw(ledger: Ledger, layer: nn.Module) -> Blueprint | None:
    """None if someone has changed torch so that the layer holds more than numbers and plain tensors."""
    attributes, parts = dict(vars(layer)), []
    for table, kind in (("_parameters", nn.Parameter), ("_buffers", Tensor)):
        for name, tensor in attributes[table].items():
            if tensor is not None:
                if type(tensor) is not kind or vars(tensor) or tensor.requires_grad != (kind is not Tensor):
                    return None
                block = ledger.of(tensor)
                is_real = tensor.numel() and not phantom.is_phantom(tensor.untyped_storage())
                fill = tensor.detach().view(-1)[0].item() if is_real else None
                parts.append(Part(table, name, phantom.layout_of(tensor), block.nbytes, block.state, fill))
        attributes[table] = dict.fromkeys(attributes[table])
    containers: list[tuple[str, Callable[[], Any]]] = []
    for name, value in attributes.items():
        kind = type(value)
        if kind in _CONTAINERS:
            if value and not all(map(_is_plain, value.values() if isinstance(value, dict) else value)):
                return None
            containers.append((name, functools.partial(kind, value.copy()) if value else kind))
            attributes[name] = None
        elif not _is_plain(value):
            return None
    return Blueprint(attributes, containers, parts)


def _copy(ledger: Ledger, blueprint: Blueprint, attributes: dict[str, Any]) -> None:
    attributes.update(blueprint.attributes)
    for name, make in blueprint.containers:
        attributes[name] = make()
    for table, name, layout, nbytes, state, fill in blueprint.parts:
        tensor = phantom.make(layout) if fill is None else torch.full(layout[0], fill, dtype=layout[2])
        ledger.add(tensor.untyped_storage(), nbytes, state)
        attributes[table][name] = private.as_parameter(tensor) if table == "_parameters" else tensor


def _quick(cls: type, original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def build(layer: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        simulation = current.simulation
        if (
            simulation is None
            or type(layer) is not cls
            or simulation.recording is not None
            or not simulation.repeats
            or vars(layer)
            or not (arguments := _spelled(args, kwargs))
            or not private.is_plain()
            or private.has_registration_hooks()
        ):
            return original(layer, *args, **kwargs)
        name = simulation.pure_names.get(cls)
        if name is None:
            name = simulation.pure_names[cls] = purity.name_if_built_purely(cls)
        key = name, arguments, torch.get_default_dtype(), torch.is_inference_mode_enabled()
        blueprint = plans.RECIPES.get(key) if name else ()
        if not blueprint:
            original(layer, *args, **kwargs)
        with private.without_function_modes(), private.without_dispatch_modes():
            if blueprint is None and purity.name_if_built_purely(cls):  # it may have changed since
                plans.learn_recipe(key, _draw(simulation.ledger, layer) or ())
            elif blueprint:
                _copy(simulation.ledger, blueprint, vars(layer))
                vars(layer)[hooks.MADE_AT] = hooks.lines_to_owner(sys._getframe(), set())
        return None

    return build


def _quick_assignment(original: Callable[..., None]) -> Callable[..., None]:
    """`Module.__setattr__` tries five kinds of value before it gets to a number or a new layer."""

    @functools.wraps(original)
    def assign(module: nn.Module, name: str, value: Any) -> None:
        own = module.__dict__
        layers, parameters, buffers = own.get("_modules"), own.get("_parameters", ()), own.get("_buffers", ())
        if layers is not None and not (name in layers or name in parameters or name in buffers):
            if type(value) in _PLAIN or not isinstance(value, _REGISTERED):
                return super(nn.Module, module).__setattr__(name, value)
            if isinstance(value, nn.Module) and name not in own and not private.has_registration_hooks():
                layers[name] = value
                return None
        return original(module, name, value)

    return assign


def install(undo: ExitStack) -> None:
    patch(undo, nn.Module, "__setattr__", _quick_assignment(nn.Module.__setattr__))
    for name in LAYERS:
        cls = getattr(nn, name)
        patch(undo, cls, "__init__", _quick(cls, cls.__init__))
