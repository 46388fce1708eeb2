"""A command with the folder in which it runs, and the machine that it asks for."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from floplens.config.options import choose
from floplens.source import commands, project, text
from floplens.source.commands import Command

RUN_TIMEOUT_S = 120.0
MAX_RANKS = 2**20
_FOR_ACCELERATE = ("mixed_precision", "gradient_accumulation_steps")
"""The options of `accelerate launch` that it passes on as variables of the same names."""
_WITHOUT_EFFECT = """num_processes num_machines machine_rank main_process_ip main_process_port multi_gpu
    gpu_ids debug num_cpu_threads_per_process dynamo_backend rdzv_backend max_restarts q quiet""".split()


class Launch(NamedTuple):
    command: Command
    folder: str
    path: str
    """Of the file that runs as `__main__`."""
    gpus: int = 1
    """In each node."""
    nodes: int = 1

    @property
    def environment(self) -> Mapping[str, str]:
        """What its launcher sets for the first rank."""
        options, ranks = self.command.launcher_options, self.gpus * self.nodes
        found = {f"ACCELERATE_{name.upper()}": options[name] for name in _FOR_ACCELERATE if name in options}
        if ranks > 1 or self.command.launcher == "torchrun":
            found |= dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK"), "0")
            found |= dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), str(ranks))
            found |= {"LOCAL_WORLD_SIZE": str(self.gpus), "GROUP_WORLD_SIZE": str(self.nodes)}
            found |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "TORCHELASTIC_RUN_ID": "none"}
        return found


class NamedRun(NamedTuple):
    """From `[tool.floplens.runs]`."""

    words: Sequence[str]
    folder: str
    target: str | None = None
    gpus: object = None
    nodes: object = None


def named_run(entry: object, folder: str) -> NamedRun:
    """A command, or a table that has one. Raises ValueError."""
    table = entry if isinstance(entry, dict) else {"command": entry}
    given = {
        choose("key of a run", key, ("command", "cwd", "target", "gpus", "nodes")): table[key]
        for key in table
    }
    command = given.get("command")
    if not isinstance(command, (str, list)):
        raise ValueError('a run needs a command, such as "train.py --batch 32"')
    words = commands.split(command) if isinstance(command, str) else list(map(str, command))
    commands.parse(words)
    counts = (_count(key, given[key]) if key in given else None for key in ("gpus", "nodes"))
    target = str(given["target"]) if "target" in given else None
    return NamedRun(words, os.path.join(folder, str(given.get("cwd", ""))), target, *counts)


def _count(what: str, given: object) -> int:
    written = str(given).rpartition(":")[2]
    if isinstance(given, bool) or not written.isdecimal() or not 1 <= int(written) <= MAX_RANKS:
        raise ValueError(f"{what} must be a whole number from 1 to {MAX_RANKS:,}, not {given!r}")
    return int(written)


def _locate(command: Command, folder: str) -> str:
    if not command.is_module:
        if not os.path.isfile(path := os.path.join(folder, command.script)):
            raise ValueError(f"there is no script {command.script} in {folder}")
        return text.canonical(path)
    added = command.environment.get("PYTHONPATH", "").split(os.pathsep)
    folders = [folder, *(os.path.join(folder, each) for each in added), *filter(None, sys.path)]
    found = project.find_module(f"{command.script}.__main__", folders) or project.find_module(
        command.script, folders
    )
    if found is None:
        raise ValueError(f"there is no module {command.script} in {folder} or in this interpreter")
    return found


def launch_of(words: Sequence[str], folder: str, gpus: object = None, nodes: object = None) -> Launch:
    """What the caller leaves as None comes from the launcher's options. Raises ValueError."""
    command = commands.parse(words)
    if not os.path.isdir(folder := text.canonical(os.path.join(folder, command.folder))):
        raise ValueError(f"there is no folder {folder}")
    options = command.launcher_options
    if command.launcher == "accelerate":
        if unknown := sorted(options.keys() - {*_FOR_ACCELERATE, *_WITHOUT_EFFECT}):
            raise ValueError(f"a dry run cannot follow --{unknown[0]} of accelerate launch. Leave it out")
    machines = _count(
        "nodes", options.get("nnodes", options.get("num_machines", 1)) if nodes is None else nodes
    )
    own = options.get("nproc_per_node") or max(
        _count("--num_processes", options.get("num_processes", 1)) // machines, 1
    )
    if gpus is None and own in ("auto", "gpu"):
        raise ValueError(
            f"--nproc-per-node {own} takes all the GPUs of a node. Say how many that is, with --gpus"
        )
    return Launch(
        command, folder, _locate(command, folder), _count("gpus", own if gpus is None else gpus), machines
    )
