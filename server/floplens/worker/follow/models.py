"""Watches a script build the source's classes, and call them."""

import inspect
import linecache
import os
import re
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial, wraps
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves

from floplens.protocol.following import Built
from floplens.source import project, text, vocabulary
from floplens.source.inlining import HOLE
from floplens.source.project import Home
from floplens.source.scenario import Source
from floplens.worker.follow.spelling import Speller
from floplens.worker.follow.tolerance import ABSENT, Absent
from floplens.worker.follow.values import values_in
from floplens.worker.guess.preparing import AMP

TIMMS_FACTORY = "timm.models._factory timm.models.factory"
"""Its module, from version 0.8 and before."""
MOST_SOURCES = 3
FEWEST_WORDS = 20
"""A vocabulary that is smaller was made from no data."""


@dataclass(eq=False)
class _Construction:
    layer: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    parent: "_Construction | None"
    """That was being built when this one was, or that has been given it."""
    sources: list[Source] = field(default_factory=list)
    contains: dict[str, None] = field(default_factory=dict)
    inputs: list[str] = field(default_factory=list)
    had_gradients: bool = False
    """When it got those."""
    precision: str | None = None
    values: dict[str, str] = field(default_factory=dict)
    arguments: dict[str, str] = field(default_factory=dict)
    attributes: Collection[str] = ()
    """That it had once it was built."""
    layers: list[nn.Module] | None = None
    """Likewise, if no other was being built then."""
    factory: tuple[str, list[Source]] | None = None
    """The call of a function that has changed its layers, or those of its arguments, and where that is."""
    doubt: Source | None = None

    def with_parents(self) -> Iterator["_Construction"]:
        own: _Construction | None = self
        while own is not None:
            yield own
            own = own.parent


def _frames() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe()))


def _layers_of(layer: nn.Module) -> list[nn.Module]:
    return list(layer.modules()) if "_modules" in vars(layer) else []


def _without_timms(start: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """An older timm took some arguments for itself, which today's hands on to a class that has none such."""
    if not any(frame.f_globals.get("__name__") in TIMMS_FACTORY.split() for frame in _frames()):
        return kwargs
    taken = inspect.getfullargspec(start)
    return {
        name: each for name, each in kwargs.items() if taken.varkw or name in taken.args + taken.kwonlyargs
    }


class Models:
    def __init__(self, home: Home, classes: Collection[str], is_users: Callable[[str], bool]) -> None:
        self._home, self._classes, self._is_users = home, classes, is_users
        self._made: dict[int, _Construction] = {}
        self._ours: list[_Construction] = []
        """Of each of the source's classes, the first; and the first that is no part of another."""
        self._speller = Speller(home, self._as_argument)
        self._watched: set[type] = set()
        self.building: list[_Construction] = []
        self.lacks_data = False
        self.missing_packages: set[str] = set()
        self._compared_at: dict[CodeType, int] = {}
        self.on_built: Callable[[], None] = lambda: None
        self.on_called: Callable[[], None] = lambda: None

    @property
    def has_any(self) -> bool:
        return bool(self._ours)

    def have_all_been_called(self, with_gradients: bool) -> bool:
        return all(own.inputs and own.had_gradients >= with_gradients for own in self._ours)

    def users_frames(self) -> list[FrameType]:
        return [frame for frame in _frames() if self._is_users(frame.f_code.co_filename)]

    def _name_of(self, cls: type) -> str:
        is_sources = cls.__qualname__ in self._classes and self._speller.path_of(cls) == self._home.path
        return cls.__qualname__ if is_sources else ""

    def create(self, cls: type[nn.Module], *args: Any, **kwargs: Any) -> nn.Module:
        """In the place of `nn.Module.__new__`."""
        if cls not in self._watched:
            self._watched.add(cls)
            start = cls.__init__
            watched = wraps(start)(lambda layer, /, *args, **kwargs: self._build(start, layer, args, kwargs))
            cls.__init__ = watched  # type: ignore[method-assign,assignment]
        return object.__new__(cls)

    def _build(self, start: Any, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if id(layer) in self._made:  # it is the call of a base class
            return start(layer, *args, **kwargs)  # type: ignore[no-any-return]
        parent = self.building[-1] if self.building else None
        kwargs = kwargs if parent else _without_timms(start, kwargs)
        own = self._made[id(layer)] = _Construction(layer, args, kwargs, parent)
        names = [name for cls in type(layer).__mro__ if (name := self._name_of(cls))]
        own.contains.update(dict.fromkeys(names))
        given = (self._made.get(id(each)) for each in (*args, *kwargs.values()))
        for part in (each for each in given if each and each.parent is None and each is not own):
            if parent is None and not project.is_installed(self._speller.path_of(type(layer))):
                part.parent = own
                own.contains.update(part.contains)
        for each in own.with_parents() if names else ():
            each.contains.update(own.contains)
        if parent is None or names:
            own.sources, own.doubt = self._sources(), self._doubt()
        alike = [each for each in self._ours if type(each.layer) is type(layer)]
        self._ours += [own] * bool(names and (not alike or (parent is None and all(a.parent for a in alike))))
        self.building.append(own)
        try:
            start(layer, *args, **kwargs)
        finally:
            own.attributes = set(vars(layer))
            self.building.pop()
            own.layers = None if self.building else _layers_of(layer)
            if own.contains and not self.building:
                own.values = values_in(self.users_frames()[:MOST_SOURCES])
                self.on_built()

    def returned(self, layer: object, frame: FrameType) -> None:
        """Its constructor's call does not give a model that the function of that frame has changed."""
        own = self._made.get(id(layer))
        if own is None or not own.contains or own.parent or self.building:
            return
        parts = (each for each in self._made.values() if each.layers and own in each.with_parents())
        changed = [each for each in parts if each.layers != _layers_of(each.layer)]
        if changed and HOLE not in (call := self._speller.call_of_frame(frame)):
            own.factory = call, self._sources(1)
            for each in changed:
                each.layers = _layers_of(each.layer)

    def _sources(self, skipped: int = 0) -> list[Source]:
        places = [(frame.f_code.co_filename, frame.f_lineno) for frame in self.users_frames()[skipped:]]
        return [
            Source(*place, linecache.getline(*place).strip())
            for place in [*dict.fromkeys(places)][:MOST_SOURCES]
        ]

    def compared(self, frame: FrameType) -> None:
        """Its code has compared an absent value, as code does that picks a variant by its name."""
        self._compared_at[frame.f_code] = frame.f_lineno

    def _doubt(self) -> Source | None:
        code = next((each.f_code for each in self.users_frames() if each.f_code in self._compared_at), None)
        if code is None:
            return None
        path, line = code.co_filename, self._compared_at[code]
        where = f"{text.line_name(path, line)} of {os.path.basename(path)}"
        words = f"The script may build another variant: {where} chooses by a value "
        words += "that could not be followed."
        if self.missing_packages:
            words += f" Not installed: {', '.join(sorted(self.missing_packages))}."
        return Source(path, line, words)

    def called(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        own = self._made.get(id(layer))
        if own is None or not own.contains or self.building:
            return
        if own.inputs and own.had_gradients >= torch.is_grad_enabled():
            return  # a batch for training takes the place of one for validation, which often comes first
        with suppress(Exception):
            spelled = self._speller.call("", args, kwargs)[1:-1]
            leaves = set(map(type, tree_leaves((args, kwargs))))
            if HOLE in spelled or (Absent in leaves and "torch." not in spelled):
                named = dict(zip(inspect.signature(layer.forward).parameters, args, strict=False)) | kwargs
                texts = {name: self._speller.value(each) for name, each in named.items()}
                known = {name: each for name, each in texts.items() if HOLE not in each and each != "{}"}
                own.arguments = own.arguments or known
            elif spelled:
                # The script may have converted the model in a way that a scenario does not repeat.
                own.inputs = list(dict.fromkeys([spelled, re.sub(r", dtype=torch\.b?float\d+", "", spelled)]))
                own.had_gradients = torch.is_grad_enabled()
                is_on = torch.is_autocast_enabled("cuda")
                own.precision = AMP.get(torch.get_autocast_dtype("cuda")) if is_on else None
                self.on_called()

    def handed_over(self, *args: Any, **kwargs: Any) -> None:
        """To a function that is absent. A profiler takes the input, or its shape without the batch."""
        layer, *rest = *args, *kwargs.values(), None
        sample = next((each for each in rest if isinstance(each, (Tensor, tuple))), ())
        if isinstance(layer, nn.Module) and isinstance(sample, tuple) and sample and type(sample[0]) is int:
            sample = torch.empty(sample if sample[0] == 1 and len(sample) != 3 else (1, *sample))
        if isinstance(layer, nn.Module):
            self.called(layer, (sample,) if isinstance(sample, Tensor) else sample or (), {})

    def _known(self, is_empty: bool, name: str, value: Any) -> Any:
        """The value, unless it is a count of data that is not here. `is_empty` is of some weight."""
        is_words = vocabulary.size_for(name) == vocabulary.USUAL_WORDS
        if (
            self.lacks_data
            and type(value) is int
            and (is_empty or is_words or vocabulary.FROM_DATA.search(name))
        ):
            return value if value >= (FEWEST_WORDS if is_words else 1) else ABSENT
        return value

    def _call_of(self, layer: nn.Module) -> str | None:
        if (own := self._made.get(id(layer))) is None or HOLE in (callee := self._speller.name(type(layer))):
            return None
        names = [*inspect.signature(type(layer).__init__).parameters][1:] + [""] * len(own.args)
        is_empty = own.attributes and any(
            not each.numel() for each in layer.parameters() if not is_lazy(each)
        )
        known = partial(self._known, bool(is_empty))
        named = {name: known(name, value) for name, value in own.kwargs.items()}
        return self._speller.call(callee, list(map(known, names, own.args)), named)

    def _as_argument(self, layer: nn.Module) -> str | None:
        """With the attributes that it has been given since."""
        if (call := self._call_of(layer)) is None:
            return None
        added = {
            n: v for n, v in vars(layer).items() if n not in self._made[id(layer)].attributes and n[0] != "_"
        }
        update = self._speller.call("vars(layer).update", (), added)
        return f"(lambda layer: {update} or layer)({call})" if added and HOLE not in update else call

    def _words(self, whole: _Construction) -> set[str] | None:
        """Of the code of a model's layers. None if that hands a config on whole, field by field."""
        parts = (each for each in self._made.values() if whole in each.with_parents())
        kinds = {cls for each in parts for cls in type(each.layer).__mro__}
        paths = {path for cls in kinds if self._is_users(path := self._speller.path_of(cls))}
        code = "".join(line for path in paths for line in linecache.getlines(path))
        if re.search(r"\*\*(?!kwargs)[A-Za-z_]|\.items\(\)|\bvars\(|getattr\(", code):
            return None
        return set(re.findall(r"\w+", code))

    def found(self) -> list[Built]:
        wholes = dict.fromkeys(each for own in self._ours for each in [*own.with_parents()][::-1])
        found = []
        for each in wholes:
            words = self._words(each)
            self._speller.is_wanted = lambda name, words=words: words is None or name in words  # type: ignore[misc]
            with suppress(Exception):
                inspect.signature(type(each.layer).__init__).bind(None, *each.args, **each.kwargs)
                model, given = self._call_of(each.layer), len(each.args) + len(each.kwargs)
                ways = [each.factory] if each.factory else []
                if model and (HOLE not in model or model.count(HOLE) < given):
                    ways.append((model, each.sources))
                name, ways = self._name_of(type(each.layer)), ways or [("", each.sources)]
                known = each.inputs, each.precision, each.values, each.arguments, each.doubt
                found += [Built(name, call, [*each.contains], sources, *known) for call, sources in ways]
        self._speller.is_wanted = lambda name: True
        return found
