"""Reads a notebook, or a script with `# %%` cells, as plain Python in which every line keeps its place."""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

MAX_NOTEBOOK_BYTES = 2**28
"""Most of one is the pictures that its cells have shown."""

_MARKER = re.compile(r"^(#[ \t]*%%(?:[ \t].*)?)$", re.MULTILINE)
_START = "# %% cell "
_SKIPPED = "#skipped "
_RUNS_PYTHON = re.compile(r"%%(time|capture|prun|px)\b")
_MAGIC = re.compile(r"(\s*)([\w., ]+=\s*)?([%!]|\?|[\w.*]+\?+\s*$)")
_CHANGES_STATE = re.compile(r"%(run|cd|env|set_env|load|store)\s+\S")
_DEFINES_MODEL = re.compile(r"^class \w+ *\(.*Module|^\s+def forward\b", re.MULTILINE)
_BINDS = re.compile(r"(?:(?<=^class )|(?<=^def )|^(?=[\w.]+ *=(?!=)))\w+", re.MULTILINE)


class Skipped(NamedTuple):
    line: int
    message: str
    is_needed: bool
    """It may change what the other cells build."""
    may_hide_memory: bool


def is_notebook(path: str) -> bool:
    return path.lower().endswith(".ipynb")


def joined(cells: Iterable[str | None]) -> str:
    """Each under a line of its own. None stands for one that is not code."""
    return "".join(
        f"{_START}{number}\n" + ("" if cell is None else _MARKER.sub("#", cell) + "\n")
        for number, cell in enumerate(cells, 1)
    )


def cells_in(content: bytes) -> list[str | None]:
    """Raises ValueError."""
    try:
        cells = json.loads(content)["cells"]
        return ["".join(cell["source"]) if cell["cell_type"] == "code" else None for cell in cells]
    except (KeyError, TypeError, RecursionError):
        raise ValueError("it has no cells of format 4") from None


def file_of(script: str) -> bytes:
    """A notebook that reads as that script."""
    codes = re.split(f"^{_START}.*\n", script, flags=re.MULTILINE)[1:]
    cells = [{"cell_type": "code" if code else "raw", "source": code[:-1]} for code in codes]
    return json.dumps({"cells": cells}).encode()


def cell_of(script: str, line: int) -> tuple[int, int]:
    """For a line of a notebook's script, its cell and its line in that, each counted from 1."""
    starts = [at for at, each in enumerate(script.split("\n")[:line], 1) if each.startswith(_START)] or [0]
    return len(starts), max(line - starts[-1], 1)


def _error(code: str) -> SyntaxError | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(code)
    except SyntaxError as error:
        return error
    except (ValueError, RecursionError, MemoryError):
        return SyntaxError()
    return None


def _without_magic(line: str) -> str | None:
    """None if it is no line of IPython's. What `%time` runs stays in its columns."""
    if (found := _MAGIC.match(line)) is None:
        return None
    indent, target, rest = found[1], found[2] or "", line[found.start(3) :]
    if rest.startswith("%time "):
        return indent + target + ("pass; " if not target else " " * 6) + rest[6:]
    code = f"{target}None" if target else "pass"
    return f"{indent}{code}  {_SKIPPED if _CHANGES_STATE.match(rest) else '# '}{rest}"


@lru_cache(maxsize=1024)
def _as_python(cell: str) -> tuple[str, bool]:
    """With whether it parses. Python's parser finds each magic, so none is seen in a string or a formula."""
    lines = cell.split("\n")
    first = next((at for at, line in enumerate(lines) if line.strip() and not line.startswith("#")), 0)
    if lines[first].startswith("%%"):
        end = first + 1 if _RUNS_PYTHON.match(lines[first]) else len(lines)
        lines[first:end] = [f"#{line}" if line else "" for line in lines[first:end]]
    while error := _error("\n".join(lines)):
        at = min(error.lineno or 1, len(lines)) - 1
        if (line := _without_magic(lines[at])) is None:
            return "\n".join(lines), False
        lines[at], goes_on = line, lines[at].endswith("\\")
        while goes_on and (at := at + 1) < len(lines):
            lines[at], goes_on = f"#{lines[at]}", lines[at].endswith("\\")
    return "\n".join(lines), True


@lru_cache(maxsize=16)
def runnable(script: str, edited: tuple[str, ...] = ()) -> str:
    """Magics and shell lines become comments, and so does a cell that does not parse.

    Its mistake stays if it has one of the classes `edited`, or the only model, for that is the one to report.
    """
    if len(parts := _MARKER.split(script)) == 1 or not _error(script):
        return script
    cells = list(map(_as_python, parts[::2]))
    has_model = any(parses and _DEFINES_MODEL.search(code) for code, parses in cells)
    for at, (code, parses) in enumerate(cells):
        is_edited = not set(edited).isdisjoint(re.findall(r"^class (\w+)", code, re.MULTILINE))
        stays = parses or is_edited or (not has_model and _DEFINES_MODEL.search(code))
        parts[2 * at] = code if stays else re.sub(r"^(?=.)", _SKIPPED, code, flags=re.MULTILINE)
    return "".join(parts)


def skipped(script: str) -> Iterator[Skipped]:
    """What `runnable` has left out that is more than display or the shell's."""
    if _SKIPPED not in script:
        return
    words = set(re.findall(r"\w+", re.sub(f"{_SKIPPED}.*", "", script)))
    for found in re.finditer(rf"(?:^{_SKIPPED}.*\n*)+|(?<=  ){_SKIPPED}(%.*)", script, re.MULTILINE):
        line = script.count("\n", 0, found.start()) + 1
        if found[1]:
            yield Skipped(
                line, f"`{found[1].split()[0]}` was skipped, as magics do not run", True, "%run" in found[1]
            )
        else:
            is_needed = not words.isdisjoint(_BINDS.findall(found[0].replace(_SKIPPED, "")))
            works = bool(re.search(r"\.(backward|fit|train|generate)\(", found[0]))
            yield Skipped(
                line, "This cell has a syntax error, and was skipped", is_needed, is_needed or works
            )
