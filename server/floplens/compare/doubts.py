"""Changes that a comparison may have missed, so that "nothing has changed" is not said by accident."""

import ast
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from floplens.analysis.model import Model
from floplens.source import text
from floplens.source.listing import CONFIGURATION
from floplens.source.outline import Outline
from floplens.source.scenario import GIVEN

_SIZE = re.compile(r"""(\w+)["']?[ \t]*[:=][ \t]*["']?(\[?\d+(?:, *\d+)*\]?)(?![\w.])""")


def _sizes(path: str) -> set[tuple[str, str]]:
    return set(_SIZE.findall(Path(path).read_text(errors="replace"))) if os.path.isfile(path) else set()


def _constructors_words(source: Outline) -> set[str]:
    """The arguments, fields and keys that they use."""
    functions = (
        n for n in ast.walk(text.parse(source.text, source.home.path)) if isinstance(n, ast.FunctionDef)
    )
    nodes = [node for function in functions if function.name == "__init__" for node in ast.walk(function)]
    return {
        *(node.arg for node in nodes if isinstance(node, ast.arg)),
        *(node.attr for node in nodes if isinstance(node, ast.Attribute)),
        *(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)),
    }


def missed(
    source: Outline,
    now: Model,
    differs: bool,
    changed: Mapping[str, tuple[str, str]],
    opened: Collection[str],
) -> str | None:
    """`changed` has each changed file's earlier and later copy, and `opened` what the earlier code read."""
    if read := next((path for path in sorted(changed) if path in opened), None):
        return f"The earlier code reads {os.path.basename(read)} as it is now, and that file has changed."
    if differs or now.result.scenario.origin == GIVEN:
        return None
    for path, (before, after) in sorted(changed.items()):
        if path.lower().endswith(CONFIGURATION) and before not in opened:
            old, new = _sizes(before), _sizes(after)
            keys = {key for key, _ in new - old} & {key for key, _ in old} & _constructors_words(source)
            if keys:
                return (
                    f"{os.path.basename(path)} changes {', '.join(sorted(keys))}, but the scenario does not "
                    "read that file. Give one that does."
                )
    return None
