"""Tells a main block's smoke test from the author's real model."""

import ast
from collections.abc import Callable

from torch import nn
from torch.nn.parameter import is_lazy

from floplens.source.evidence import Use
from floplens.source.inlining import HOLE
from floplens.source.statements import is_main_guard

A_TOY = 20
"""Has this many times fewer parameters than its class's defaults give."""


def is_in_main_block(use: Use, path: str, tree: ast.Module) -> bool:
    blocks = [range(node.lineno, (node.end_lineno or 0) + 1) for node in tree.body if is_main_guard(node)]
    return any(each.line in block for each in use.sources if each.file == path for block in blocks)


def _parameters(model: object) -> int:
    own = model.parameters() if isinstance(model, nn.Module) else ()
    return sum(each.numel() for each in own if not is_lazy(each))


def is_far_smaller(call: str, defaults: str, build: Callable[[str], object]) -> bool:
    """`defaults` is the call with the class's own, or empty if it has none."""
    if HOLE in call or defaults in ("", call):
        return False
    return 0 < A_TOY * _parameters(build(call)) < _parameters(build(defaults))
