"""Scenario comments, and the definitions that they stand above."""

import ast
import difflib
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from floplens.source import scenario
from floplens.source.classes import Definition, Function, class_nodes, definition, top_level
from floplens.source.scenario import Scenario

COMMENT = re.compile(r"\s*#+\s*floplens\s*(?:\.\s*(\w+)\s*)?:(.*)", re.IGNORECASE)
_KINDS = ("setup", "loss", "precision")


class Problem(NamedTuple):
    line: int
    message: str


class Comments(NamedTuple):
    scenarios: list[tuple[str, Scenario]]
    """Each with the name of the class or function below it."""
    off: set[str]
    problems: list[Problem]


def _owner(number: int, lines: Sequence[str], definitions: Sequence[Definition]) -> str | None:
    following = next(
        (at for at in range(number + 1, len(lines) + 1) if lines[at - 1].strip()[:1] not in ("", "#")), 0
    )
    return next((d.name for d in definitions if d.first_line <= following <= d.line), None)


def _extended(last: Scenario, kind: str, code: str) -> Scenario:
    if kind not in _KINDS:
        nearest = difflib.get_close_matches(kind, _KINDS, n=1)
        advice = (
            f"Did you mean floplens.{nearest[0]}?"
            if nearest
            else "There are floplens.setup, floplens.loss and floplens.precision."
        )
        raise ValueError(f"floplens.{kind} is not a kind of comment. {advice}")
    if kind == "loss":
        scenario.parse_expression(code, "the loss")
        return last._replace(loss=code)
    if kind == "precision":
        if code.lower() not in scenario.PRECISIONS:
            raise ValueError(f"the precision is one of {', '.join(scenario.PRECISIONS)}, not {code!r}")
        return last._replace(precision=code.lower())
    try:
        ast.parse(code)
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"the set-up is not Python: {getattr(error, 'msg', error)}") from None
    return last._replace(setup=(*last.setup, code))


def _with_blocks(matches: Sequence[tuple[int, re.Match[str]]]) -> Iterator[tuple[int, str, str]]:
    """The line, kind and code of each. Set-up that opens a block takes in the set-up lines that follow."""
    at = 0
    while at < len(matches):
        (number, match), at = matches[at], at + 1
        kind, lines = (match[1] or "").lower(), [match[2].rstrip()]
        while kind == "setup" and lines[0].endswith(":") and at < len(matches):
            if matches[at][0] != number + len(lines) or (matches[at][1][1] or "").lower() != kind:
                break
            lines.append(matches[at][1][2].rstrip())
            at += 1
        yield number, kind, textwrap.dedent("\n".join(lines)).strip()


def read(text: str, tree: ast.Module) -> Comments:
    comments = Comments([], set(), [])
    if "floplens" not in text.lower():
        return comments
    lines = text.split("\n")
    matches = [(number, match) for number, line in enumerate(lines, 1) if (match := COMMENT.match(line))]
    quoted = "'''" in text or '"""' in text
    strings = [
        range(node.lineno + 1, node.end_lineno + 1)
        for node in (ast.walk(tree) if matches and quoted else ())
        if isinstance(node, (ast.Constant, ast.JoinedStr))
        and node.end_lineno
        and node.end_lineno > node.lineno
    ]
    definitions = [definition(name, node) for name, node in class_nodes(tree.body)]
    definitions += [
        definition(node.name, node) for node in top_level(tree.body) if isinstance(node, Function)
    ]
    for number, kind, code in _with_blocks(matches):
        if any(number in span for span in strings):
            continue
        owner = _owner(number, lines, definitions)
        try:
            if owner is None:
                raise ValueError("a scenario belongs directly above a class or a function that builds one")
            if kind:
                own = bool(comments.scenarios) and comments.scenarios[-1][0] == owner
                last = comments.scenarios[-1][1] if own else Scenario(owner, line=number)
                comments.scenarios[len(comments.scenarios) - own :] = [(owner, _extended(last, kind, code))]
            elif code.partition("#")[0].strip().lower() == "off":
                comments.off.add(owner)
            else:
                comments.scenarios.append((owner, scenario.parse(code)._replace(line=number)))
        except ValueError as error:
            comments.problems.append(Problem(number, str(error)))
    return comments
