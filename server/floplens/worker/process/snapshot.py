"""What every object in reach of the imported modules holds, and a way to make it hold that again.

So one mechanism undoes a patch of a class, an entry in a registry, a hook, a cache and a logger's handler,
whoever made it and however. Objects are compared by identity, in bulk, and none of their own code runs.
"""

import gc
import sys
import threading
from abc import ABC
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, compress, filterfalse, repeat
from operator import attrgetter, is_
from types import (
    AsyncGeneratorType,
    CellType,
    CoroutineType,
    FrameType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    TracebackType,
)
from typing import Any, NamedTuple

identity: Callable[[Any], int] = object.__hash__
"""As `id`, which would call the audit hooks."""

_CHUNK = 256
_ABSENT = object()
_CACHE = type(cache(int))
_RUNNING = (FrameType, TracebackType, GeneratorType, CoroutineType, AsyncGeneratorType)
_OPAQUE = (*_RUNNING, type(vars(ABC)["_abc_impl"]))
_mro, _namespace, _dict_offset = (
    vars(type)[name].__get__ for name in ("__mro__", "__dict__", "__dictoffset__")
)
_parts_of_function = attrgetter("__closure__", "__defaults__", "__kwdefaults__")

_Glance = tuple[list[Any], object]
"""What is to be compared by identity, and what by equality."""


class _Kind(NamedTuple):
    """One way of holding things. `glance` is the quickest way to tell that many objects are as they were."""

    read: Callable[[Any], Iterable[Any]]
    write: Callable[[Any, tuple[Any, ...]], object]
    glance: Callable[[list[Any]], _Glance]


def _is_same(now: Sequence[Any], before: Sequence[Any]) -> bool:
    return len(now) == len(before) and all(map(is_, now, before))


def _container(base: Any, fill: Callable[[Any, Any], object]) -> _Kind:
    return _Kind(
        base.__iter__,
        lambda each, items: (base.clear(each), fill(each, items)),
        lambda objects: (gc.get_referents(*objects), list(map(base.__len__, objects))),
    )


def _read_table(table: Any) -> tuple[Any, ...]:
    return (*dict.keys(table), *dict.values(table))


def _write_table(table: Any, items: tuple[Any, ...], owner: type | None = None) -> None:
    """It is never empty meanwhile, since it may be the namespace of the code that is running."""
    base: Any = OrderedDict if issubclass(type(table), OrderedDict) else dict
    wanted = dict(zip(items, items[len(items) // 2 :], strict=False))
    now = dict(dict.items(table))
    for key in now.keys() - wanted.keys():
        base.__delitem__(table, key) if owner is None else type.__delattr__(owner, key)
    for key, value in wanted.items():
        if now.get(key, _ABSENT) is not value:
            base.__setitem__(table, key, value) if owner is None else type.__setattr__(owner, key, value)
    if not _is_same(list(dict.keys(table)), list(wanted)):
        put, drop = base.__setitem__, base.__delitem__
        for key, value in wanted.items():
            drop(table, key)
            put(table, key, value)


def _glance_at_tables(tables: list[Any]) -> _Glance:
    # From Python 3.13 on, the values of an instance's table may count as the instance's referents.
    values = chain.from_iterable(map(dict.values, tables))
    keys = list(chain.from_iterable(map(dict.keys, tables)))
    return list(values) if sys.version_info >= (3, 13) else gc.get_referents(*tables), keys


def _tables_of(*classes: type) -> list[Any]:
    return gc.get_referents(*map(_namespace, classes))


def _slots(cls: type) -> list[Any]:
    if cls is CellType:
        return [vars(CellType)["cell_contents"]]
    declared = (_namespace(base) for base in _mro(cls) if "__slots__" in _namespace(base))
    return [each for names in declared for each in names.values() if type(each) is MemberDescriptorType]


def _in_slots(slots: list[Any]) -> _Kind:
    def read(each: Any) -> Iterator[Any]:
        for slot in slots:
            try:
                yield slot.__get__(each)
            except (AttributeError, ValueError):
                yield _ABSENT

    def write(each: Any, items: tuple[Any, ...]) -> None:
        for slot, now, before in zip(slots, list(read(each)), items, strict=True):
            if now is not before:
                slot.__delete__(each) if before is _ABSENT else slot.__set__(each, before)

    return _Kind(read, write, lambda objects: (gc.get_referents(*objects), None))


_TABLES = _Kind(_read_table, _write_table, _glance_at_tables)
_EMPTY_TABLES = _Kind(tuple, _write_table, lambda tables: ([], any(tables)))
_CLASSES = _Kind(
    lambda cls: _read_table(*_tables_of(cls)),
    lambda cls, items: _write_table(_tables_of(cls)[0], items, cls),
    lambda classes: _glance_at_tables(_tables_of(*classes)),
)
_KINDS = {
    dict: _TABLES,
    list: _container(list, list.extend),
    set: _container(set, set.update),
    deque: _container(deque, deque.extend),
    type: _CLASSES,
}


class _Chunk:
    def __init__(self, kind: _Kind, objects: list[Any]) -> None:
        self._kind, self._objects = kind, objects
        self._held, self._glance = list(map(tuple, map(kind.read, objects))), kind.glance(objects)

    def put_back(self) -> bool:
        """Whether there was anything to."""
        (read, write, glance), is_changed = self._kind, False
        identical, equal = glance(self._objects)
        if _is_same(identical, self._glance[0]) and equal == self._glance[1]:
            return False
        for at, (each, held) in enumerate(zip(self._objects, self._held, strict=True)):
            if not _is_same(tuple(read(each)), held):
                write(each, held)
                self._held[at], is_changed = tuple(read(each)), True  # a set may have another order now
                if sorted(map(identity, self._held[at])) != sorted(map(identity, held)):
                    raise RuntimeError(f"an object of {type(each)} cannot be put back")
        self._glance = glance(self._objects)
        return is_changed


def _attributes(objects: list[Any]) -> Iterator[Any]:
    for each in objects:
        try:
            yield vars(each) if type(each) is threading.local else object.__getattribute__(each, "__dict__")
        except Exception:
            continue  # a proxy may have anything there


def _cached_in(function: Any) -> dict[int, Any]:
    """By identity. The table of a `functools.cache` is its own affair, and can only be cleared."""
    parts = gc.get_referents(function)
    parts = [
        *(each for each in parts if type(each) is not dict),
        *chain.from_iterable(chain(each, each.values()) for each in parts if type(each) is dict),
    ]
    return dict(zip(map(identity, parts), parts, strict=True))


class _Walk:
    """Sorts all that an object leads to by its kind."""

    def __init__(self, root: object, spared: Iterable[object], spared_types: Iterable[type]) -> None:
        self.found: dict[_Kind, list[Any]] = defaultdict(list)
        self.caches: list[Any] = []
        self._seen, self._opaque = set(map(identity, spared)), set(map(identity, (*_OPAQUE, *spared_types)))
        level = [root]
        while level:
            by_type: dict[int, list[Any]] = defaultdict(list)
            fresh = dict(zip(map(identity, level), level, strict=True))
            for key, each in fresh.items():
                if key not in self._seen:
                    by_type[identity(type(each))].append(each)
            self._seen.update(fresh)
            reached = list(chain.from_iterable(map(self._take_in, by_type.values())))
            # Python stops tracking a table of plain values.
            tables = compress(reached, map(is_, map(type, reached), repeat(dict)))
            level = [*filter(gc.is_tracked, reached), *tables]

    def _take_in(self, objects: list[Any]) -> Iterable[Any]:
        """They are of one type. Returns what they lead to."""
        cls = type(objects[0])
        bases = set(map(identity, _mro(cls)))
        if not bases.isdisjoint(self._opaque):
            return ()
        if cls is FunctionType:
            own = list(map(vars, objects))
            return chain(own, chain.from_iterable(map(_parts_of_function, objects)))
        if cls is dict:
            self.found[_EMPTY_TABLES] += filterfalse(None, objects)
            objects = list(filter(None, objects))
        kinds = [kind for base, kind in _KINDS.items() if identity(base) in bases]
        for kind in [*kinds, _in_slots(slots)] if (slots := _slots(cls)) else kinds:
            self.found[kind] += objects
        if _CLASSES in kinds:
            tables = _tables_of(*objects)
            self._seen.update(map(identity, tables))
            return gc.get_referents(*objects, *tables)
        has_attributes = _dict_offset(cls) or identity(threading.local) in bases
        own = list(_attributes(objects)) if has_attributes else []
        if cls is _CACHE:
            self.caches += objects
            return chain(own, *(_cached_in(each).values() for each in objects))
        return own + gc.get_referents(*objects)


class Snapshot:
    def __init__(self, root: object, spared: Iterable[object], spared_types: Iterable[type]) -> None:
        """What is spared is left as it comes to be, with all that only it leads to."""
        walk = _Walk(root, spared, spared_types)
        self._cached = {each: _cached_in(each) for each in walk.caches}
        self._chunks = [
            _Chunk(kind, objects[start : start + _CHUNK])
            for kind, objects in walk.found.items()
            for start in range(0, len(objects), _CHUNK)
        ]

    def put_back(self) -> bool:
        """Whether there was anything to. It raises what an object raises that resists."""
        used = [each for each, held in self._cached.items() if _cached_in(each).keys() != held.keys()]
        for each in used:
            each.cache_clear()
            self._cached[each] = _cached_in(each)
        return sum(chunk.put_back() for chunk in self._chunks) + len(used) > 0
