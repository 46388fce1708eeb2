"""The settings with which a script goes on once it has built a model, such as `args.lora_rank`."""

import ast
import linecache
from collections.abc import Iterable
from contextlib import suppress
from types import FrameType

from floplens.source import text
from floplens.source.effects import root_name

MOST_CHARACTERS = 200


def _still_to_run(frame: FrameType) -> list[ast.expr]:
    """The names, attributes and items in the rest of its code."""
    path, code = frame.f_code.co_filename, frame.f_code
    last = max(line or 0 for _, _, line in code.co_lines())
    nodes = ast.walk(text.parse("".join(linecache.getlines(path)), path))
    named = (node for node in nodes if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)))
    return [node for node in named if frame.f_lineno <= node.lineno <= last]


def values_in(frames: Iterable[FrameType]) -> dict[str, str]:
    """As Python, by their text. Only plain values, and none that the code goes on to assign."""
    found: dict[str, str] = {}
    for frame in frames:
        nodes = _still_to_run(frame)
        assigned = {ast.unparse(node) for node in nodes if not isinstance(vars(node)["ctx"], ast.Load)}
        kept = (node for node in nodes if root_name(node) not in assigned)
        for code in {*map(ast.unparse, kept)} - assigned - found.keys():
            with suppress(Exception):
                written = "" if "(" in code else repr(eval(code, frame.f_globals, frame.f_locals))
                if len(written) < MOST_CHARACTERS:
                    found[code] = repr(ast.literal_eval(written))
    return found
