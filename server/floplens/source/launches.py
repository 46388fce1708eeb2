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
_STARTS = re.compile(r"\.(py|sh)\b| -m ")
_SHELL_SCRIPT = re.compile(
    r"(cd +(?P<folder>\S+) && )?(\w+=\S* +)*((ba)?sh +|source +)?(?P<path>[\w./-]+\.sh)(?P<arguments>( .*)?)"
)
_OTHER_ARGUMENTS = re.compile(r"""["']?\$(?:[@*]|\{[@*](?::(\d+))?})["']?""")
_LOOP = re.compile(r"""^\s*for\s+(\w+)\s+in\s+("[^"]*"|'[^']*'|[^\s;]+)""")
_VARIABLE = re.compile(r"\$\{(\w+)(?::?-([^}]*))?\}|\$(\w+)")
_IN_A_CHAIN = re.compile(r"""(?:"[^"]*"|'[^']*'|[^;])+""")
_CHANGE_OF_FOLDER = re.compile(r"""cd +("[^"]*"|'[^']*'|\S+)""")
_SHELLS_PART = re.compile(r"""\s+([12&]?>>?\s*\S+|\|.*|&\s*$|#.*)""")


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


def _lines(text: str, arguments: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Each command by itself, with the values that the file gives its variables, or a loop gives first."""
    values: dict[str, str] = {}
    joined, first, left = "", 1, list(arguments)

    def value(match: re.Match[str]) -> str:
        known = values | {str(number): word for number, word in enumerate(left, 1)}
        return known.get(match[1] or match[3], match[0] if match[2] is None else match[2])

    for number, line in enumerate(text.splitlines(), 1):
        first, joined = first if joined else number, f"{joined} {line.strip()}"
        if joined.endswith(("\\", "^")):
            joined = joined[:-1]
            continue
        for part in _IN_A_CHAIN.findall(joined.replace("&&", ";")) * (joined.lstrip()[:1] != "#"):
            whole = _OTHER_ARGUMENTS.sub(lambda m: commands.join(left[int(m[1] or 1) - 1 :]), part)
            whole = _VARIABLE.sub(value, whole)
            if assignment := _ASSIGNMENT.match(whole) or _LOOP.match(whole):
                values[assignment[1]] = assignment[2].strip("\"'")
            elif whole.strip() == "shift":
                del left[:1]
            else:
                yield first, _SHELLS_PART.sub("", whole).strip().removeprefix("$ ")
        joined = ""


@lru_cache(maxsize=256)
def _commands(file: str, modified: int, arguments: tuple[str, ...]) -> list[tuple[int, list[str]]]:
    """Those that may start a script: each after the last `cd`, if there was one, and as it is."""
    found, moves = [], [""]
    with suppress(OSError), open(file, encoding="utf-8-sig", errors="replace") as opened:
        content = opened.read(MAX_LAUNCHER_BYTES)
        is_page = file.lower().endswith(".md")
        for number, line in _lines(_IN_A_SENTENCE.sub(r"\1", content) if is_page else content, arguments):
            if _CHANGE_OF_FOLDER.fullmatch(line):
                moves = [f"{line} && ", ""]
            elif _STARTS.search(line):
                found.append((number, [move + line for move in moves]))
    return found


@lru_cache(maxsize=4096)
def _parsed(line: str) -> commands.Command:
    return commands.parse(commands.split(line))


def _started(line: str, folder: str) -> list[tuple[commands.Command, str]]:
    """The command with its script, if that is there."""
    with suppress(ValueError):
        command = _parsed(line)
        named = command.script.replace(".", os.sep) if command.is_module else command.script
        endings = (".py", f"{os.sep}__main__.py") if command.is_module else ("",)
        paths = (os.path.join(folder, command.folder, named + ending) for ending in endings)
        return [(command, os.path.realpath(path)) for path in paths if os.path.isfile(path)][:1]
    return []


def _unwrapped(line: str, folder: str) -> list[str]:
    """If it starts a shell script, the lines of that, with its arguments."""
    if shell := _SHELL_SCRIPT.fullmatch(line):
        path = os.path.join(folder, shell["folder"] or "", shell["path"])
        with suppress(ValueError):
            given = tuple(commands.split(shell["arguments"]))
            inner = _commands(path, os.stat(path).st_mtime_ns, given) if os.path.isfile(path) else []
            return [(shell[1] or "") + ways[-1] for _, ways in inner]
    return [line]


def documented(root: str, launchers: Iterable[str]) -> Iterator[Found]:
    """The commands in those files that run a script, from the project's root or a folder on the way there."""
    for file in filter(os.path.isfile, launchers):
        above = [str(folder) for folder in Path(file).parents if is_within(str(folder), root)]
        for number, ways in _commands(file, os.stat(file).st_mtime_ns, ()):
            for line, folder in product(ways, (root, *above)):
                if started := [each for own in _unwrapped(line, folder) for each in _started(own, folder)]:
                    yield from (Found(str(command), folder, file, number, path) for command, path in started)
                    break


def starting(script: str, root: str, launchers: list[str]) -> Iterator[Found]:
    """Those that run that script, and that leave nothing to a shell."""
    return (each for each in documented(root, launchers) if each.script == script and "$" not in each.command)
