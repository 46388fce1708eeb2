"""Gives the arguments of a call other sizes, and keeps all else about them."""

import ast
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from floplens.source.inlining import expression
from floplens.source.scenario import arguments_text
from floplens.source.text import dotted

Shape = tuple[int, ...]

_TAKE_SIDES = ("torch.randn", "torch.rand", "torch.zeros", "torch.ones", "torch.empty")
_FACTORIES = (*_TAKE_SIDES, "torch.randint", "torch.full", "torch.arange")


def _factories(node: ast.AST) -> Iterator[ast.Call]:
    if isinstance(node, ast.Call) and dotted(node.func) in _FACTORIES:
        yield node
    else:
        yield from (call for child in ast.iter_child_nodes(node) for call in _factories(child))


def _following(shape: Shape, old: Shape, new: Shape, has_batch: bool) -> Shape:
    """Each axis follows the axis of the main input that has its size, the nearest from the end first."""
    sides = list(shape)
    for axis, side in enumerate(shape):
        if axis == 0 and has_batch and side == old[0]:
            sides[0] = new[0]
        elif side > 1 or len(shape) == 1 or shape == old:
            same = [at for at in range(1, len(old)) if old[at] == side]
            sides[axis] = (
                new[min(same, key=lambda at: abs(len(old) - at - len(shape) + axis))] if same else side
            )
    return tuple(sides)


def _set_shape(call: ast.Call, shape: Shape) -> None:
    name, sides = dotted(call.func), expression(repr(shape))
    by_name = next((keyword for keyword in call.keywords if keyword.arg == "size"), None)
    if by_name is not None:
        by_name.value = sides
    elif name in (*_TAKE_SIDES, "torch.arange"):
        call.args = [ast.Constant(side) for side in shape] or [sides]
    else:
        call.args[0 if name == "torch.full" else -1] = sides


def resized(arguments: str, shapes: Sequence[Shape], evaluate: Callable[[str], Any]) -> str | None:
    """The first tensors get `shapes`, and the others follow. None if the text does not show their sizes."""
    whole = expression(f"_({arguments}\n)")
    calls = list(_factories(whole))
    olds = [tuple(evaluate(ast.unparse(call)).shape) for call in calls]
    if not isinstance(whole, ast.Call) or list(map(len, olds[: len(shapes)])) != list(map(len, shapes)):
        return None
    for at, (call, old) in enumerate(zip(calls, olds, strict=True)):
        has_batch = dotted(call.func) != "torch.arange"
        new = shapes[at] if at < len(shapes) else _following(old, olds[0], shapes[0], has_batch)
        if new != old:
            _set_shape(call, new)
        if dotted(call.func) == "torch.full" and isinstance(value := call.args[-1], ast.Constant):
            if type(value.value) is int and value.value > 1:  # the sequences' lengths
                call.args[-1] = ast.Constant(_following((value.value,), olds[0], shapes[0], False)[0])
    return arguments_text(whole)
