"""`floplens.formula`: the cost of an operator that FlopLens does not know."""

from collections.abc import Callable
from typing import TypeVar

from floplens.config.formulas import FORMULAS, Formula

AnyFormula = TypeVar("AnyFormula", bound=Formula)


def formula(operator: object) -> Callable[[AnyFormula], AnyFormula]:
    """Registers the decorated function as the cost of `operator`.

    `operator` is a name such as "mylib::fused_mlp", the operator itself, or a Triton kernel. The function
    gets its arguments, with tensors that have shapes but no values. It returns the MACs, or a dict with
    any of `macs`, `flops`, `madds`, `bytes_read` and `bytes_written`.
    """
    name = _name_of(operator)

    def register(function: AnyFormula) -> AnyFormula:
        FORMULAS[name] = function
        return function

    return register


def _name_of(operator: object) -> str:
    if isinstance(operator, str) and "::" in operator:
        return operator.partition(".")[0]
    if hasattr(operator, "arg_names"):
        while hasattr(operator, "fn"):  # through Triton's autotuner and its other wrappers
            operator = operator.fn
        return f"triton::{operator.__name__}"  # type: ignore[attr-defined]
    # A custom_op, an operator with all its overloads, and one overload each keep the name elsewhere.
    for attribute in ("_qualname", "_qualified_op_name", "_name"):
        name = getattr(operator, attribute, None)
        if isinstance(name, str) and "::" in name:
            return name.partition(".")[0]
    raise ValueError(f"expected an operator or a name such as 'mylib::fused_mlp', not {operator!r}")
