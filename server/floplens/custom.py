"""Formulas that users give for their own operators."""

from collections.abc import Callable, Mapping
from typing import TypeVar

Formula = Callable[..., int | Mapping[str, int]]
AnyFormula = TypeVar("AnyFormula", bound=Formula)

FORMULAS: dict[str, Formula] = {}
LISTENERS: list[Callable[[str], None]] = []
"""Each is told the name of an operator that gets a formula."""


def formula(operator: object) -> Callable[[AnyFormula], AnyFormula]:
    """Registers the decorated function as the cost of `operator`.

    `operator` is a name such as "mylib::fused_mlp", or the operator itself. The function gets the
    operator's arguments, with tensors that have shapes but no values. It returns the MACs, or a dict with
    any of `macs`, `flops`, `madds`, `bytes_read` and `bytes_written`.
    """
    name = _name_of(operator)

    def register(function: AnyFormula) -> AnyFormula:
        FORMULAS[name] = function
        for listener in LISTENERS:
            listener(name)
        return function

    return register


def _name_of(operator: object) -> str:
    if isinstance(operator, str) and "::" in operator:
        return operator.partition(".")[0]
    # A custom_op, an operator with all its overloads, and one overload each keep the name elsewhere.
    for attribute in ("_qualname", "_qualified_op_name", "_name"):
        name = getattr(operator, attribute, None)
        if isinstance(name, str) and "::" in name:
            return name.partition(".")[0]
    raise ValueError(f"expected an operator or a name such as 'mylib::fused_mlp', not {operator!r}")
