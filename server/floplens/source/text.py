"""Reads and parses Python files the way the interpreter does, with unsaved buffers in front of the disk."""

import ast
import io
import os
import tokenize
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache

from floplens.source import notebooks

MAX_SOURCE_BYTES = 16 * 2**20
LONG_PATH = "\\\\?\\"

Buffers = Mapping[str, str]
"""Text by canonical path."""


def canonical(path: str | os.PathLike[str]) -> str:
    """Without the mark that Windows wants on a long path."""
    return os.path.realpath(path).replace(LONG_PATH + "UNC", "\\").removeprefix(LONG_PATH)


def normalise(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def of_cells(cells: Iterable[str | None]) -> str:
    return notebooks.joined(cell and normalise(cell) for cell in cells)


@lru_cache(maxsize=8)
def _read_notebook(path: str, modified_ns: int, nbytes: int) -> str:
    if nbytes > notebooks.MAX_NOTEBOOK_BYTES:
        raise OSError(f"{path} is larger than the limit of {notebooks.MAX_NOTEBOOK_BYTES >> 20} MiB")
    with open(path, "rb") as file:
        try:
            return of_cells(notebooks.cells_in(file.read()))
        except ValueError as error:
            raise OSError(f"{path} is no notebook that can be read: {error}") from None


def read(path: str, buffers: Buffers | None = None) -> str:
    """Raises OSError, or SyntaxError if the file is not text. A notebook is read as a script."""
    if buffers and path in buffers:
        return buffers[path]
    if notebooks.is_notebook(path):
        facts = os.stat(path)
        return notebooks.runnable(_read_notebook(path, facts.st_mtime_ns, facts.st_size))
    with open(path, "rb") as file:
        data = file.read(MAX_SOURCE_BYTES + 1)
    if len(data) > MAX_SOURCE_BYTES:
        raise OSError(f"{path} is larger than the limit of {MAX_SOURCE_BYTES >> 20} MiB")
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise SyntaxError("the file is UTF-16, which Python cannot read. Save it as UTF-8", (path, 1, 1, ""))
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        source = normalise(data.decode(encoding))
    except (UnicodeDecodeError, SyntaxError) as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        message = "the file is not UTF-8 and declares no encoding that fits. Save it as UTF-8"
        raise SyntaxError(message, (path, line, 1, "")) from None
    return notebooks.runnable(source) if path.endswith(".py") and "%%" in source else source


def line_name(path: str, line: int, buffers: Buffers | None = None) -> str:
    """As the file's author sees it."""
    with suppress(OSError):
        if notebooks.is_notebook(path):
            return "cell {}, line {}".format(*notebooks.cell_of(read(path, buffers), line))
    return f"line {line}"


@lru_cache(maxsize=64)
def _parser(path: str) -> Callable[[str], ast.Module]:
    """A tree takes many times its text's memory, so each file keeps only its latest."""
    return lru_cache(maxsize=1)(lambda text: parse_afresh(text, path))


def parse(text: str, path: str) -> ast.Module:
    """The tree is shared, so leave it unchanged. Raises only SyntaxError."""
    return _parser(path)(text)


def parse_afresh(text: str, path: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text, path)
    except (ValueError, RecursionError, MemoryError) as error:
        raise SyntaxError(str(error) or "the code is nested too deeply", (path, 1, 1, "")) from None


def parse_file(path: str, buffers: Buffers | None = None) -> ast.Module | None:
    """None if it cannot be read or parsed."""
    try:
        return parse(read(path, buffers), path)
    except (OSError, SyntaxError):
        return None


def dotted(node: ast.AST | None) -> str:
    """`a.b.c` for a chain of names, else the empty string."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute) and (owner := dotted(node.value)):
        return f"{owner}.{node.attr}"
    return ""


def last_name(node: ast.AST | None) -> str:
    """`c` for `a.b().c`."""
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""
