"""Turns the lists of a worker's JSON back into records. Only the host uses it, as it needs cattrs."""

from collections.abc import Sequence
from typing import Any, get_args, get_origin

import cattrs

from floplens.protocol.trace import Allocation, Call, Geometry, Layer, Parameter, Rows, Site, Work

_BULKY = (Allocation, Call, Geometry, Layer, Parameter, Rows, Site, Work)
"""They hold only plain values, and a trace has thousands, so their fields are not looked at one by one."""

_converter = cattrs.Converter()
for _record in _BULKY:
    _converter.register_structure_hook(_record, lambda plain, record: record._make(plain))


def _is_bulk(kind: Any) -> bool:
    return get_origin(kind) is Sequence and get_args(kind)[0] in _BULKY


_converter.register_structure_hook_func(_is_bulk, lambda plain, kind: [*map(get_args(kind)[0]._make, plain)])

decode = _converter.structure
