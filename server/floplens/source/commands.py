"""A launch line as people have it, read as the script that it starts."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_PYTHON = re.compile(r"(python[\d.]*|py)(\.exe)?", re.IGNORECASE)
_PASSING_ON = (["env"], ["nohup"], ["exec"], ["time"], ["uv", "run"], ["poetry", "run"])
_LAUNCHERS = (
    ["torchrun"],
    ["-m", "torch.distributed.run"],
    ["-m", "torch.distributed.launch"],
    ["accelerate", "launch"],
    ["-m", "accelerate.commands.launch"],
    ["accelerate-launch"],
    ["deepspeed"],
)
_FAMILIES = ("accelerate", "deepspeed", "torch.distributed.launch")
_OF_THE_SHELL = frozenset(("|", "||", "&", "&&", ";", ">", ">>", "<", "2>&1"))
_SWITCHES = frozenset("standalone use_env multi_gpu cpu use_fsdp use_deepspeed debug q quiet".split())
"""Options of the launchers that take no value. Others show that by what follows them."""


class Command(NamedTuple):
    words: Sequence[str]
    """As they were given."""
    script: str
    """A path, or a module's name."""
    is_module: bool
    arguments: Sequence[str]
    environment: Mapping[str, str]
    launcher: str = ""
    """"torchrun" or one of `_FAMILIES`, if one starts it."""
    launcher_options: Mapping[str, str] = {}
    """By their names with underscores."""
    folder: str = ""
    """Into which it changes first."""
    launcher_words: Sequence[str] = ()
    """Its options as they were given."""

    def __str__(self) -> str:
        return join(self.words)

    def value_of(self, argument: str) -> tuple[int, int]:
        """Where among `words` the script's argument has its number, and that. Raises ValueError."""
        name, words = re.escape(argument.lstrip("-")), list(self.words)
        for at in reversed(range(len(words) - len(self.arguments), len(words))):
            joined = re.fullmatch(rf"[-+]*{name}=(\d+)", words[at])
            if joined or (re.fullmatch(rf"-+{name}", words[at - 1]) and words[at].isdecimal()):
                return at, int(joined[1] if joined else words[at])
        raise ValueError(f"the command gives {argument} no whole number to start from. Add one to it")

    @property
    def numbered_arguments(self) -> list[str]:
        """The names of those that have a whole number."""
        joined = (re.fullmatch(r"[-+]*([\w.-]+)=\d+", word) for word in self.arguments)
        apart = (name for name, value in pairwise(self.arguments) if name[:1] == "-" and value.isdecimal())
        return [
            *(name.lstrip("-") for name in apart if "=" not in name),
            *(each[1] for each in joined if each),
        ]

    def with_value(self, argument: str, value: int) -> "Command":
        at, words = self.value_of(argument)[0], list(self.words)
        words[at] = words[at].rstrip("0123456789") + str(value)
        return parse(words)


def split(line: str) -> list[str]:
    """As a shell would, but on Windows a backslash is part of a path. Raises ValueError."""
    line = re.sub(r"\\\r?\n", " ", line)
    try:
        return shlex.split(line.replace("\\", "\\\\") if os.sep == "\\" else line)
    except ValueError as error:
        raise ValueError(f"the command cannot be read: {str(error).lower()}") from None


def join(words: Sequence[str]) -> str:
    return " ".join(word if word == "&&" else shlex.quote(word) for word in words)


def _take(rest: list[str], starts: Sequence[list[str]]) -> list[str]:
    """Removes whichever of them it starts with, and returns that."""
    for start in starts:
        if [*map(os.path.basename, rest[: len(start)])] == start:
            del rest[: len(start)]
            return start
    return []


def _take_options(rest: list[str]) -> dict[str, str]:
    options = {}
    while rest and rest[0].startswith("-") and rest[0] not in ("-m", "--module"):
        written, has_value, value = rest.pop(0).partition("=")
        name = written.lstrip("-").replace("-", "_")
        is_switch = name in _SWITCHES or not rest or re.fullmatch(r"-[-a-z].*|.*\.(py|ipynb)", rest[0])
        options[name] = value if has_value else "true" if is_switch else rest.pop(0)
    return options


def parse(words: Sequence[str]) -> Command:
    """Raises ValueError."""
    rest, environment, folder = list(words), {}, ""
    if rest[:1] == ["cd"] and rest[2:3] == ["&&"]:
        folder, rest = rest[1], rest[3:]
    if operator := next((word for word in rest if word in _OF_THE_SHELL), None):
        raise ValueError(f"a dry run has no shell, so the command cannot have `{operator}`")
    while rest:
        if assignment := _ASSIGNMENT.fullmatch(rest[0]):
            environment[assignment[1]] = assignment[2]
            del rest[0]
        elif not _take(rest, _PASSING_ON):
            break
    if rest and _PYTHON.fullmatch(os.path.basename(rest[0])):
        del rest[0]
        while rest and rest[0].startswith("-") and rest[0] not in ("-m", "-c"):
            del rest[: 2 if rest[0] in ("-W", "-X") else 1]
    started_by = _take(rest, _LAUNCHERS)
    launcher = (
        next((name for name in _FAMILIES if name in started_by[-1] + started_by[0]), "torchrun")
        if started_by
        else ""
    )
    before = list(rest)
    options = _take_options(rest) if launcher else {}
    taken = tuple(before[: len(before) - len(rest)])
    is_module = bool(_take(rest, (["-m"], ["--module"])))
    if not rest or rest[0].startswith("-"):
        raise ValueError("name the script to run, as in `train.py --batch 32` or `-m package.train`")
    if rest[0] in ("bash", "sh", "srun", "sbatch") or rest[0].endswith((".sh", ".slurm")):
        raise ValueError(f"{rest[0]} is no Python script. Give the python or torchrun line that it runs")
    return Command(
        tuple(words), rest[0], is_module, tuple(rest[1:]), environment, launcher, options, folder, taken
    )
