"""Whether a file is a script worth a dry run, and the lines with which its project starts it."""

import ast
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

from floplens.source import commands
from floplens.source.project import is_within
from floplens.source.scenario import Source

LAUNCHERS = (".sh", ".slurm", ".sbatch", ".bat", ".md", "makefile")
MAX_LAUNCHER_BYTES = 2**18
_FRAMEWORK = re.compile(
    r"^\s*(import|from)\s+(torch|transformers|diffusers|lightning|pytorch_lightning|trl|accelerate)\b", re.M
)
_WORK = re.compile(
    r"\.(backward|fit|train|generate|from_pretrained|step|parse_args)\(|\b(pipeline|generate|train)\(|hydra\.main"
)
_IN_A_SENTENCE = re.compile(r"^[^`\n]*`+ ?((?:\w+=\S+ )*(?:python|torchrun)[^`\n]+)`.*", re.MULTILINE)
_ASSIGNMENT = re.compile(r"""^\s*(?:export\s+)?(\w+)=("[^"]*"|'[^']*'|\S*)\s*(?:#.*)?$""")
_STARTS = re.compile(r"\.py\b| -m ")
_LOOP = re.compile(r"""^\s*for\s+(\w+)\s+in\s+("[^"]*"|'[^']*'|[^\s;]+)""")
_VARIABLE = re.compile(r"\$\{(\w+)(?::?-([^}]*))?\}|\$(\w+)")
_SHELLS_PART = re.compile(r"""\s+("?\$[@*]"?|[12&]?>>?\s*\S+|\|.*|&\s*$|#.*)""")


class Found(NamedTuple):
    command: str
    folder: str
    file: str
    line: int
    script: str


# From the most trusted to the least: the ranks of an `Entry`.
USERS_RUN, DOCUMENTED, PROFILING, DEFAULTS, OTHER_SCRIPT, MAIN_BLOCK, FUNCTION = range(7)


class Entry(NamedTuple):
    """A way into the project."""

    words: Sequence[str]
    folder: str
    script: str
    rank: int
    config: str = ""
    """For a script that needs one which its command does not name."""
    call: str = ""
    """A function, or a class's method, to call once the script has been imported."""
    written: Source | None = None
    """Where the project gives the command."""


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
    """Continued ones joined, with the values that the file gives its variables, or a loop gives first."""
    values: dict[str, str] = {}
    joined, first = "", 1
    for number, line in enumerate(text.splitlines(), 1):
        first, joined = first if joined else number, f"{joined} {line.strip()}"
        if joined.endswith(("\\", "^")):
            joined = joined[:-1]
            continue
        whole = _VARIABLE.sub(lambda m: values.get(m[1] or m[3], m[0] if m[2] is None else m[2]), joined)
        if assignment := _ASSIGNMENT.match(whole) or _LOOP.match(whole):
            values[assignment[1]] = assignment[2].strip("\"'")
        else:
            yield first, _SHELLS_PART.sub("", whole).strip().removeprefix("$ ")
        joined = ""


@lru_cache(maxsize=256)
def _commands(file: str, modified: int) -> list[tuple[int, commands.Command]]:
    found = []
    with suppress(OSError), open(file, encoding="utf-8-sig", errors="replace") as opened:
        content = opened.read(MAX_LAUNCHER_BYTES)
        for number, line in _lines(
            _IN_A_SENTENCE.sub(r"\1", content) if file.lower().endswith(".md") else content
        ):
            with suppress(ValueError):
                found += [(number, commands.parse(commands.split(line)))] if _STARTS.search(line) else []
    return found


def documented(root: str, launchers: Iterable[str]) -> Iterator[Found]:
    """The commands in those files that run a script, from the project's root or a folder on the way there."""
    for file in filter(os.path.isfile, launchers):
        above = [str(folder) for folder in Path(file).parents if is_within(str(folder), root)]
        for number, command in _commands(file, os.stat(file).st_mtime_ns):
            named = command.script.replace(".", os.sep) if command.is_module else command.script
            for folder, ending in product((root, *above), (".py", f"{os.sep}__main__.py", "")):
                path = os.path.join(folder, command.folder, named + ending)
                if bool(ending) == command.is_module and os.path.isfile(path):
                    yield Found(str(command), folder, file, number, os.path.realpath(path))
                    break


def starting(script: str, root: str, launchers: list[str]) -> Iterator[Found]:
    """Those that run that script, and that leave nothing to a shell."""
    return (each for each in documented(root, launchers) if each.script == script and "$" not in each.command)
