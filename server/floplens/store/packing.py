"""Records as msgpack. The extension bundles msgpack without its compiled part, so columns go as bytes."""

from array import array
from itertools import accumulate, chain, pairwise
from typing import Any

import msgpack

_SHORTEST_COLUMN = 16
_INTEGERS, _FLAGS, _LARGE, _COLUMNS, _RAGGED = range(5)
_SEQUENCES = (list, tuple)


def _column(items: Any) -> Any:
    kinds = set(map(type, items))
    if kinds == {bool}:
        return msgpack.ExtType(_FLAGS, bytes(items))
    if kinds == {int} and -(2**63) <= min(items) <= max(items) < 2**63:
        return msgpack.ExtType(_INTEGERS, array("q", items).tobytes())
    if all(issubclass(kind, _SEQUENCES) for kind in kinds):
        lengths = list(map(len, items))
        if 0 < min(lengths) == max(lengths) and hasattr(items[0], "_fields"):
            return [msgpack.ExtType(_COLUMNS, b""), *map(_plain, zip(*items, strict=True))]
        return [msgpack.ExtType(_RAGGED, b""), _plain(lengths), _plain(list(chain.from_iterable(items)))]
    return list(map(_plain, items))


def _plain(value: Any) -> Any:
    if isinstance(value, _SEQUENCES):
        return _column(value) if len(value) >= _SHORTEST_COLUMN else list(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    is_large = type(value) is int and abs(value) >= 2**63
    return msgpack.ExtType(_LARGE, str(value).encode()) if is_large else value


def _extension(code: int, data: bytes) -> Any:
    if code == _INTEGERS:
        return array("q", data).tolist()
    return (
        list(map(bool, data))
        if code == _FLAGS
        else int(data)
        if code == _LARGE
        else msgpack.ExtType(code, data)
    )


def _list(items: list[Any]) -> list[Any]:
    if not items or not isinstance(items[0], msgpack.ExtType):
        return items
    if items[0].code == _COLUMNS:
        return list(map(list, zip(*items[1:], strict=True)))
    return [items[2][start:end] for start, end in pairwise(accumulate(items[1], initial=0))]


def pack(value: Any) -> bytes:
    return bytes(msgpack.packb(_plain(value), unicode_errors="surrogatepass"))


def unpack(data: bytes) -> Any:
    """With a list for each tuple, as from JSON. Raises ValueError."""
    return msgpack.unpackb(data, ext_hook=_extension, list_hook=_list, unicode_errors="surrogatepass")
