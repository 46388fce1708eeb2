"""The cost of one operator at one set of shapes. `docs/figures.md` states the rules."""

import sys
from collections.abc import Mapping
from typing import Any

import torch

from floplens.config.formulas import FORMULAS
from floplens.protocol.trace import Kernel, Work
from floplens.worker.formulas import (  # noqa: F401  (each fills the table)
    convolutions,
    elementwise,
    movement,
    products,
    quantised,
    reductions,
    sequences,
    updates,
    windows,
)
from floplens.worker.formulas.operands import TABLE, Counted, Formula, Operands, Touched, whole
from floplens.worker.formulas.traversal import traversal

_USER_FIGURES = ("macs", "flops", "madds", "bytes_read", "bytes_written")
NOTHING = Kernel("nothing", "free", "float32", Work(), launches=0)


def table_name(operator: Any) -> str:
    """`add` for aten::add_.Tensor; operators of other libraries keep their namespace."""
    name: str = operator._schema.name.removeprefix("aten::")
    return name[:-1] if name.endswith("_") and not name.endswith("__") else name


def find(operator: Any) -> Formula | None:
    name = table_name(operator)
    if name in ("max", "min") and torch.Tag.pointwise in operator.tags:
        return elementwise.each(1)
    if name in TABLE:
        return TABLE[name]
    if "::" in name:
        return None
    if torch.Tag.pointwise in operator.tags or name.startswith("special_"):
        return elementwise.each(1)
    if name.endswith("_copy"):
        return movement.copy
    return elementwise.for_each_tensor(name)


def _from_user(name: str, args: Any, kwargs: Any) -> Counted | None:
    if name not in FORMULAS:
        return None
    answer = FORMULAS[name](*args, **kwargs)
    figures = dict(answer) if isinstance(answer, Mapping) else {"macs": answer}
    for key, value in figures.items():
        if key not in _USER_FIGURES:
            raise ValueError(
                f"the formula for {name} returned {key!r}; it may give {', '.join(_USER_FIGURES)}"
            )
        if not isinstance(value, (int, float)) or not 0 <= value < float("inf"):
            raise ValueError(f"the formula for {name} returned {value!r} for {key}, which is not a count")
    given = {key: round(value) for key, value in figures.items()}
    macs = given.pop("macs", 0)
    flops = given.pop("flops", 2 * macs)
    return Counted("matmul" if macs else "elementwise", flops, macs, given.pop("madds", None), traffic=given)


def _from_torch(operator: Any, call: Operands, args: Any, kwargs: Any) -> Counted | None:
    """Libraries tell torch's own counter about their operators; it counts products only, two for a MAC."""
    counter = sys.modules.get("torch.utils.flop_counter")
    formula = counter.flop_registry.get(operator.overloadpacket) if counter else None
    if formula is None or operator.namespace == "aten":
        return None
    result = call.outputs[0] if len(call.outputs) == 1 else tuple(call.outputs)
    flops = int(formula(*args, **kwargs, out_val=result))
    return Counted("matmul", flops, flops // 2)


def _nbytes(touched: Touched) -> int:
    # An entry of a sparse tensor comes with its coordinates.
    return sum(n * (t.element_size() + (0 if t.layout == torch.strided else 16)) for t, n in touched)


def kernel(operator: Any, call: Operands, args: Any, kwargs: Any) -> Kernel:
    formula = find(operator)
    counted = (
        _from_user(operator._schema.name, args, kwargs)
        or (formula(call) if formula else _from_torch(operator, call, args, kwargs))
        or Counted("uncounted")
    )
    return _kernel(operator._schema.name.removeprefix("floplens::"), counted, call)


def launched(name: str, call: Operands, args: Any, kwargs: Any) -> Kernel:
    """A kernel that is no operator of torch's. Without the user's formula it has only its traffic."""
    return _kernel(name, _from_user(name, args, kwargs) or Counted("uncounted"), call)


def _kernel(name: str, counted: Counted, call: Operands) -> Kernel:
    read = whole(call.read) if counted.read is None else counted.read
    written = whole(call.written) if counted.written is None else counted.written
    weights = sum(n for tensor, n in read if id(tensor) in call.weights)
    dmas = counted.dmas or (sum(n for _, n in read) - weights, weights, sum(n for _, n in written))
    # A product computes in the type of its first operand, however its weights are stored.
    operands = [tensor for tensor, _ in read or written]
    main = operands[0] if counted.macs and operands else max(operands, key=torch.Tensor.numel, default=None)
    dtype = main.dtype if main is not None else torch.float32
    complex_flops = 6 * counted.macs * dtype.is_complex
    work = Work(
        counted.macs,
        counted.flops + complex_flops,
        (counted.flops if counted.madds is None else counted.madds) + complex_flops,
        counted.traffic.get("bytes_read", _nbytes(read)),
        counted.traffic.get("bytes_written", _nbytes(written)),
        *dmas,
    )
    geometry = counted.geometry or traversal(counted.kind, call)
    weight_bytes = _nbytes([(tensor, n) for tensor, n in read if id(tensor) in call.weights])
    return Kernel(
        name, counted.kind, str(dtype).removeprefix("torch."), work, geometry, counted.launches, weight_bytes
    )
