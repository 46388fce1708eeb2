"""Answers the questions that code asks of values nobody knows, and remembers having done so."""

import ast
import linecache
import os
import re
import sys
from collections import Counter
from functools import lru_cache
from types import FrameType
from typing import NamedTuple

import torch

import floplens
from floplens.protocol.trace import Line

MAX_REPEATS = 500
"""A `while` loop that one assumed answer keeps going gets the other after this many turns."""
STOPPED = f"A loop depends on the data. It was stopped after {MAX_REPEATS} turns."

_NOT_THE_ASKER = tuple(os.path.dirname(package.__file__ or "") + os.sep for package in (torch, floplens))

_ROUNDS = re.compile(r"\b(int|round|floor)\(")


class EndlessLoop(BaseException):
    """Not an Exception, so that the user's handlers let it through."""


class Answer(NamedTuple):
    line: Line
    is_condition: bool
    """Whether it chose a branch. Other answers are sizes and counts, which a real run knows better."""


class Condition(NamedTuple):
    ordinary: bool = False
    """The tensor's truth in the ordinary case: that which makes an `if` false and an `assert` true."""
    in_while: bool = False
    in_open_loop: bool = False
    """Its `while` has no bound of its own, so only values can end it."""


class _Question(NamedTuple):
    line: Line
    condition: Condition
    frame_tag: object


def _question() -> _Question:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_NOT_THE_ASKER):
        frame = frame.f_back
    if frame is None:
        return _Question(("", 0), Condition(), None)
    file, line = frame.f_code.co_filename, frame.f_lineno
    conditions = _conditions("".join(linecache.getlines(file)))
    return _Question((file, line), conditions.get(line, Condition()), frame.f_trace)


def _leaves(test: ast.expr, negated: bool) -> list[tuple[ast.expr, bool]]:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _leaves(test.operand, not negated)
    if isinstance(test, ast.BoolOp):
        return [leaf for value in test.values for leaf in _leaves(value, negated)]
    return [(test, negated)]


def _calls_method(node: ast.expr) -> bool:
    return any(isinstance(n, ast.Call) and isinstance(n.func, ast.Attribute) for n in ast.walk(node))


@lru_cache(maxsize=32)
def _conditions(source: str) -> dict[int, Condition]:
    found: dict[int, Condition] = {}
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return found
    for node in ast.walk(tree):  # outer loops first
        if isinstance(node, ast.While):
            orders = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
            is_open = not any(isinstance(part, orders) for part in ast.walk(node.test))
            for line in range(node.lineno, (node.end_lineno or node.lineno) + 1):
                found[line] = Condition(False, True, is_open)
    for node in ast.walk(tree):
        if isinstance(node, (ast.If, ast.While, ast.IfExp, ast.Assert)):
            leaves = _leaves(node.test, isinstance(node, ast.Assert))
            # Of several operands, the tensor is most likely the last that calls a method.
            _, negated = ([leaf for leaf in leaves if _calls_method(leaf[0])] or leaves)[-1]
            first = node.test.lineno if isinstance(node, ast.IfExp) else node.lineno
            for line in range(first, (node.test.end_lineno or first) + 1):
                found[line] = found.get(line, Condition())._replace(ordinary=negated)
    return found


class Answers:
    def __init__(self) -> None:
        self.reversed: set[Line] = set()
        """Where the ordinary answer made the code fail, or kept it from ending."""
        self.given: list[Answer] = []
        self.stopping = False
        """Whether the last answer was meant to end a loop."""
        self._turns: Counter[tuple[Line, object]] = Counter()

    def _is_last_turn(self, question: _Question) -> bool:
        self._turns[question.line, question.frame_tag] += 1
        turns = self._turns[question.line, question.frame_tag]
        if turns > 2 * MAX_REPEATS:
            raise EndlessLoop("This loop depends on the data, and no assumed value has ended it")
        self.stopping = turns % MAX_REPEATS == 0
        return self.stopping

    def condition(self) -> tuple[bool, str]:
        question = _question()
        ordinary, in_while = question.condition.ordinary, question.condition.in_while
        self.given.append(Answer(question.line, not in_while))
        if in_while and self._is_last_turn(question):
            return ordinary == (question.line in self.reversed), STOPPED
        if question.line in self.reversed:
            failure = "kept its loop going" if in_while else "made the code fail"
            return not ordinary, f"A condition depends on the data. The other outcome {failure}."
        return ordinary, "A condition depends on the data. It was taken to be false; an assertion, to hold."

    def number(self, dtype: torch.dtype) -> tuple[int | float, str]:
        """Neither zero nor large, so that it passes for a length, a divisor or a probability."""
        question = _question()
        self.given.append(Answer(question.line, False))
        stops = question.condition.in_while and self._is_last_turn(question)
        other = stops or question.line in self.reversed
        fraction = 1.0 if _ROUNDS.search(linecache.getline(*question.line)) else 0.5
        is_float = dtype.is_floating_point or dtype.is_complex
        value = (0.0 if other else fraction) if is_float else int(not other)
        return value, STOPPED if stops else f"A number depends on the data. It was taken to be {value}."

    def stops_made_up_loop(self) -> bool:
        """Whether made-up values, such as tokens that never are the last, have kept a loop going too long."""
        question = _question()
        return question.condition.in_open_loop and self._is_last_turn(question)

    def size(self) -> None:
        """Notes that a result's size had to be assumed."""
        self.given.append(Answer(_question().line, False))

    def forget(self) -> None:
        self.given.clear()
        self._turns.clear()
