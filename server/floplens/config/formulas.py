"""The formulas that users have given for their own operators."""

from collections.abc import Callable, Mapping

Formula = Callable[..., int | Mapping[str, int]]

FORMULAS: dict[str, Formula] = {}
"""By the operator's name, such as "mylib::fused_mlp"."""
