"""Reads a documented command line, which may have placeholders and leave out what is required."""

import argparse
import importlib.util
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from floplens.worker.follow.tolerance import ABSENT

_CONFIG = re.compile(r"conf|cfg|ya?ml|^opts?$|recipe|hparams|exp_file", re.IGNORECASE)


def value_or_default(original: Any, parser: Any, action: argparse.Action, words: list[str]) -> Any:
    with suppress(argparse.ArgumentError, OSError):
        if not any("$" in word for word in words):
            return original(parser, action, words)
    return argparse.SUPPRESS


def parsed(config: str, original: Any, parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
    """What is required and not given is the first of its choices, or the project's config, or absent.

    The project's config also takes the place of a default one that is not there.
    """
    required = [action for action in parser._actions if action.required]
    for each in (*required, *parser._mutually_exclusive_groups):
        vars(each)["required"] = False
    namespace, rest = original(parser, *args, **kwargs)
    for action in parser._actions:
        is_config = config and _CONFIG.search(action.dest) and action.nargs is None
        value = getattr(namespace, action.dest, True)
        is_default = isinstance(value, str) and value == action.default
        if (
            is_config
            and is_default
            and str(value).endswith(Path(config).suffix)
            and not os.path.exists(value)
        ):
            setattr(namespace, action.dest, config)
        elif value is None and (
            action in required or (action.dest in ("config", "cfg") and not action.choices)
        ):
            first = next(iter(action.choices)) if action.choices else config if is_config else ABSENT
            setattr(namespace, action.dest, first if action in required or is_config else None)
    return namespace, rest


class _WithConfigFile(argparse.ArgumentParser):
    """A line `name = value` of the file is an option, which the command line overrules."""

    def add_argument(self, *names: str, is_config_file: bool = False, **options: Any) -> Any:
        vars(action := super().add_argument(*names, **options))["is_config_file"] = is_config_file
        return action

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        given = self.parse_known_args(args)[0]
        paths = (getattr(given, each.dest) for each in self._actions if vars(each).get("is_config_file"))
        lines = (line for path in filter(None, paths) for line in Path(path).read_text("utf-8").splitlines())
        entries = filter(None, (re.match(r"\s*(\w+)\s*[=:]([^#]*)", line) for line in lines))
        words = [[f"--{each[1]}", *re.findall(r"[^\s,\[\]]+", each[2])] for each in entries]
        flat = [word for own in words if own[1:] != ["False"] for word in own if word != "True"]
        return self.parse_known_args([*flat, *(sys.argv[1:] if args is None else args)], namespace)[0]


def stand_in_for_configargparse() -> None:
    """Without its parser a script has no sizes at all."""
    if importlib.util.find_spec("configargparse") is None:
        module = sys.modules["configargparse"] = ModuleType("configargparse")
        vars(module).update(ArgumentParser=_WithConfigFile, ArgParser=_WithConfigFile)


def without_newer_ones(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Gives a factory of timm's registry, to which timm then passes no argument that is None."""
    factory = original(*args, **kwargs)
    return lambda **given: factory(**{name: value for name, value in given.items() if value is not None})
