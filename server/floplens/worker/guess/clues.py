"""Which size a failure had and which it wanted, read from shapes and values and never from wording."""

import ast
import linecache
import traceback
from collections.abc import Iterator
from math import prod
from types import FrameType
from typing import Any, NamedTuple

from floplens.source import text
from floplens.worker.scenario.failures import mismatch
from floplens.worker.tracing.failed_calls import FailedCall, failed_calls

_PRODUCTS = frozenset(("mm", "bmm", "addmm", "baddbmm", "mv"))
_RESHAPES = frozenset(("view", "reshape", "_unsafe_view"))


class Clue(NamedTuple):
    got: int
    wanted: int
    broadcasts: bool = False
    """A size of 1 would pass too, without being right."""


def frames_of(error: BaseException | None) -> list[tuple[FrameType, int]]:
    """Those of its traceback, with their lines, that are not the tracer's."""
    frames = traceback.walk_tb(error.__traceback__) if error else ()
    skipped = ("floplens.", "torch.overrides", "torch._ops")
    return [
        (frame, line) for frame, line in frames if not frame.f_globals.get("__name__", "").startswith(skipped)
    ]


def _reshaped(call: FailedCall) -> Iterator[Clue]:
    target = list(call.plain[0]) if call.plain and not isinstance(call.plain[0], int) else call.plain
    shape, sides = call.operands[0].shape, [side for side in target if isinstance(side, int) and side > 0]
    yield Clue(prod(shape), prod(sides))
    yield from (
        Clue(got, wanted)
        for got, wanted in zip(reversed(shape), reversed(target), strict=False)
        if wanted > 1
    )


def _from_call(call: FailedCall) -> Iterator[Clue]:
    shapes = [operand.shape for operand in call.operands]
    if (wrong := mismatch(call)) is not None:
        yield Clue(wrong.got, wrong.expected)
    elif call.name in _RESHAPES and shapes:
        yield from _reshaped(call)
    elif call.name in ("split", "split_with_sizes") and call.plain and not isinstance(call.plain[0], int):
        yield from (Clue(side, sum(call.plain[0])) for side in shapes[0][1:])
    elif call.name == "expand" and call.plain and not isinstance(call.plain[0], int):
        for a, b in zip(reversed(shapes[0]), reversed(call.plain[0]), strict=False):
            yield from (Clue(a, b), Clue(b, a)) if min(a, b) > 1 else ()
    elif len(shapes) > 1:
        left, right = call.operands[-2:] if call.name in _PRODUCTS else call.operands[:2]
        if call.name in _PRODUCTS and left.shape and right.shape:
            pairs = [
                (left.shape[-1], right.shape[-min(2, len(right.shape))]),
                *zip(left.shape[:-2], right.shape[:-2], strict=False),
            ]
        else:
            pairs = [
                (a, b)
                for other in shapes[1:]
                for a, b in zip(reversed(shapes[0]), reversed(other), strict=False)
            ]
            pairs = [pair for pair in pairs if min(pair) > 1 or call.name in ("cat", "stack")]
        for a, b in pairs:
            yield from [Clue(a, b, True)] * (not left.weight) + [Clue(b, a, True)] * (not right.weight)


def _tests_at(frame: FrameType, line: int) -> Iterator[ast.Compare]:
    """The comparisons that led to an `assert` or a `raise` on that line."""
    path = frame.f_code.co_filename
    try:
        tree = text.parse("".join(linecache.getlines(path)), path)
    except SyntaxError:
        return
    for node in ast.walk(tree):
        if getattr(node, "lineno", line + 1) <= line <= (getattr(node, "end_lineno", 0) or 0):
            test: ast.AST | None = None
            if isinstance(node, ast.Call) and "assert" in text.last_name(node.func):
                test = node
            elif isinstance(node, ast.Assert) or (
                isinstance(node, ast.If)
                and any(isinstance(s, ast.Raise) and s.lineno <= line for s in node.body)
            ):
                test = node.test
            yield from (part for part in ast.walk(test) if isinstance(part, ast.Compare)) if test else ()


def _evaluate(node: ast.expr, frame: FrameType) -> Any:
    try:
        return eval(compile(ast.Expression(node), "<test>", "eval"), frame.f_globals, frame.f_locals)
    except Exception:
        return None


def _from_test(test: ast.Compare, frame: FrameType) -> Iterator[Clue]:
    if isinstance(test.left, ast.BinOp) and isinstance(test.left.op, ast.Mod):
        size, step = _evaluate(test.left.left, frame), _evaluate(test.left.right, frame)
        if type(size) is int and type(step) is int and step > 0:
            yield Clue(size, -(-size // step) * step)
        return
    values = [_evaluate(side, frame) for side in (test.left, test.comparators[0])]
    sides = [list(value) if isinstance(value, (tuple, list)) else [value] for value in values]
    for a, b in zip(reversed(sides[0]), reversed(sides[1]), strict=False):
        if type(a) is int and type(b) is int:
            yield from (Clue(a, b), Clue(b, a))


def clues(error: BaseException) -> list[Clue]:
    found = [Clue(*error.floplens_sizes)] if hasattr(error, "floplens_sizes") else []
    calls = failed_calls(error)
    for call in calls[::-1][:1] + calls[:1]:
        found += _from_call(call)
    if not calls or isinstance(error, (AssertionError, ValueError)):
        for frame, line in frames_of(error)[-3:]:
            found += [clue for test in _tests_at(frame, line) for clue in _from_test(test, frame)]
    return [
        clue for clue in dict.fromkeys(found) if clue.got != clue.wanted and min(clue.got, clue.wanted) > 0
    ][:6]
