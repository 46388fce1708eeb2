"""Markdown in which the user's words stay words."""

import re
from collections.abc import Sequence

from floplens.render.wording import printable


def escaped(text: str) -> str:
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", text)


def code(text: str) -> str:
    """GitHub turns `@name`, `#1` and addresses into links despite backslashes, but not inside code."""
    line = " ".join(printable(text).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    pad = " " * (len(fence) > 1)
    return f"{fence}{pad}{line}{pad}{fence}" if line else ""


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Lined up, so that it also reads well as it is. Columns after the first `left` are figures."""
    cells = [[re.sub(r"\\*\|", r"\\|", cell) for cell in row] for row in (headings, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    rule = ["-" * (width - 1) + ("-" if at < left else ":") for at, width in enumerate(widths)]
    lines = (
        " | ".join(
            cell.ljust(widths[at]) if at < left else cell.rjust(widths[at]) for at, cell in enumerate(row)
        )
        for row in (cells[0], rule, *cells[1:])
    )
    return "\n".join(f"| {line} |" for line in lines)
