"""Whether a file is a script worth a dry run, and the lines with which its project starts it."""

import ast
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from floplens.source import commands

LAUNCHERS = (".sh", ".slurm", ".sbatch", ".bat", ".md", "makefile")
MAX_LAUNCHER_BYTES = 2**18
_FRAMEWORK = re.compile(
    r"^\s*(import|from)\s+(torch|transformers|diffusers|lightning|pytorch_lightning|trl|accelerate)\b", re.M
)
_WORK = re.compile(
    r"\.(backward|fit|train|generate|from_pretrained|step|parse_args)\(|\b(pipeline|generate|train)\(|hydra\.main"
)
_ASSIGNMENT = re.compile(r"""^\s*(?:export\s+)?(\w+)=("[^"]*"|'[^']*'|\S*)\s*(?:#.*)?$""")
_VARIABLE = re.compile(r"\$\{(\w+)(?::?-([^}]*))?\}|\$(\w+)")
_SHELLS_PART = re.compile(r"""\s+("?\$[@*]"?|[12&]?>>?\s*\S+|\|.*|&\s*$|#.*)""")


class Found(NamedTuple):
    command: str
    folder: str
    file: str
    line: int


def is_script(source: str, tree: ast.Module) -> bool:
    """It does work when it is run, and some of that is training or generation."""

    def runs(node: ast.stmt) -> bool:
        is_guard = isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)
        is_call = isinstance(node, (ast.Expr, ast.Assign)) and isinstance(node.value, ast.Call)
        works = is_call and (isinstance(node, ast.Expr) or bool(_WORK.search(ast.unparse(node))))
        return (
            is_guard
            or isinstance(node, (ast.For, ast.While, ast.With))
            or (works and "register" not in ast.unparse(node))
        )

    return bool(_WORK.search(source) and _FRAMEWORK.search(source)) and any(map(runs, tree.body))


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Continued ones joined, with the values that the file gives its variables."""
    values: dict[str, str] = {}
    joined, first = "", 1
    for number, line in enumerate(text.splitlines(), 1):
        first, joined = first if joined else number, f"{joined} {line.strip()}"
        if joined.endswith(("\\", "^")):
            joined = joined[:-1]
            continue
        whole = _VARIABLE.sub(lambda m: values.get(m[1] or m[3], m[0] if m[2] is None else m[2]), joined)
        if assignment := _ASSIGNMENT.match(whole):
            values[assignment[1]] = assignment[2].strip("\"'")
        else:
            yield first, _SHELLS_PART.sub("", whole).strip().removeprefix("$ ")
        joined = ""


def starting(script: str, root: str, launchers: list[str]) -> Iterator[Found]:
    """The commands in those files that run that script, from the project's root or from their own folder."""
    stem = Path(script).stem if Path(script).stem != "__main__" else Path(script).parent.name
    for file in launchers:
        with suppress(OSError), open(file, encoding="utf-8-sig", errors="replace") as opened:
            for number, line in _lines(opened.read(MAX_LAUNCHER_BYTES)):
                if stem in line and "$" not in line:
                    with suppress(ValueError):
                        command = commands.parse(commands.split(line))
                        named = command.script.replace(".", os.sep) if command.is_module else command.script
                        endings = (".py", f"{os.sep}__main__.py") if command.is_module else ("",)
                        for folder in dict.fromkeys((root, os.path.dirname(file))):
                            paths = (
                                os.path.join(folder, command.folder, named + ending) for ending in endings
                            )
                            if script in map(os.path.realpath, paths):
                                yield Found(str(command), folder, file, number)
                                break
