"""The settings: defaults, under `[tool.floplens]` of the project, under the editor's or the caller's."""

import fnmatch
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from floplens.config.options import (
    ADVICE,
    DEFAULT_TIMEOUT_S,
    OPTIMIZERS,
    Cluster,
    Gpu,
    Options,
    choose,
    whole,
)
from floplens.config.runs import RUN_TIMEOUT_S, Launch, NamedRun, launch_of, named_run
from floplens.source import project
from floplens.source import scenario as scenarios
from floplens.source.launches import Entry
from floplens.source.scenario import PRECISIONS, Scenario
from floplens.source.text import canonical

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

METRICS = ("params", "flops", "macs", "memory", "time", "dmas")
USUAL_METRICS = ("params", "flops", "memory", "time")


class Mistake(NamedTuple):
    message: str
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message}" if self.file else self.message


class Stored(NamedTuple):
    """A scenario from `pyproject.toml`."""

    path: str
    owner: str
    scenario: Scenario | None
    """None for "off"."""


@dataclass(frozen=True)
class Settings:
    enabled: bool = True
    target: str | None = None
    precision: str | None = None
    train: bool = False
    optimizer: str = "adamw"
    timeout: float = DEFAULT_TIMEOUT_S
    guard: bool = True
    device: str | None = None
    gpus: int = 1
    nodes: int = 1
    network_gbps: float | None = None
    count_on: str = "type"
    exclude: Sequence[str] = ()
    layer_figures: str = "lens"
    line_hints: bool = True
    metrics: Sequence[str] = USUAL_METRICS
    advice: Mapping[str, bool] = field(default_factory=dict)
    baseline: str = "HEAD"
    devices: Mapping[str, Any] = field(default_factory=dict)
    scenarios: Sequence[Stored] = ()
    runs: Mapping[str, NamedRun] = field(default_factory=dict)
    mistakes: Sequence[Mistake] = ()

    @property
    def cluster(self) -> Cluster:
        return Cluster(self.gpus, self.nodes)

    @property
    def entries(self) -> list[Entry]:
        """Of the named runs, those whose scripts are there."""
        found = []
        for run in self.runs.values():
            with suppress(ValueError):
                found.append(launch_of(run.words, run.folder, 1, 1).entry)
        return found

    def options(self, gpu: Gpu | None) -> Options:
        return Options(
            self.train, self.precision, self.optimizer, gpu, self.timeout, self.guard, self.cluster
        )

    @property
    def measuring_device(self) -> str | None:
        return self.device or ("cpu" if self.target == "cpu" else None)

    def excludes(self, path: str, root: str) -> bool:
        relative = Path(os.path.relpath(path, root) if Path(path).is_relative_to(root) else path)
        places = [relative.as_posix(), *(folder.as_posix() for folder in relative.parents), *relative.parts]
        patterns = {p.strip("/") for pattern in self.exclude for p in (pattern, pattern.removeprefix("**/"))}
        return any(fnmatch.fnmatch(place, pattern) for place in places for pattern in patterns)


def _of_type(kind: type, described: str) -> Callable[[str, Any], Any]:
    def check(name: str, value: Any) -> Any:
        if not isinstance(value, kind):
            raise ValueError(f"{name} must be {described}, not {value!r}")
        return value

    return check


_flag, _string, _table = _of_type(bool, "true or false"), _of_type(str, "a string"), _of_type(dict, "a table")


def _strings(name: str, value: Any) -> list[str]:
    return [
        _string(f"each entry of {name}", item) for item in (value if isinstance(value, list) else [value])
    ]


def _seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 < value < 10**6:
        raise ValueError(f"{name} must be a positive number of seconds, not {value!r}")
    return float(value)


def _gigabits(name: str, value: Any) -> float | None:
    """0 leaves it to the target."""
    with suppress(TypeError, ValueError):
        if not isinstance(value, bool) and (float(value) == 0 or 1e-3 <= float(value) <= 1e7):
            return float(value) or None
    raise ValueError(
        f"{name} must be a number of gigabits a second for each node, such as 400, not {value!r}"
    )


def _advice(name: str, value: Any) -> dict[str, bool]:
    if isinstance(value, bool):
        return dict.fromkeys(ADVICE, value)
    return {
        choose("advice", _key(kind).replace("_", "-"), ADVICE): _flag(f"{name}.{kind}", wanted)
        for kind, wanted in _table(name, value).items()
    }


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("enabled", "train", "guard", "line_hints"), _flag),
    **dict.fromkeys(("target", "device"), lambda name, value: _string(name, value).strip().lower() or None),
    "precision": lambda name, value: choose(name, value, PRECISIONS) if value != "" else None,
    "optimizer": lambda name, value: choose(name, value, OPTIMIZERS),
    "count_on": lambda name, value: choose(name, value, ("type", "save", "command")),
    "layer_figures": lambda name, value: choose(name, value, ("lens", "hint", "off")),
    "metrics": lambda name, value: [choose("metric", item, METRICS) for item in _strings(name, value)],
    "timeout": _seconds,
    **dict.fromkeys(("gpus", "nodes"), whole),
    "network_gbps": _gigabits,
    "exclude": _strings,
    "devices": _table,
    "advice": _advice,
    "baseline": lambda name, value: _string(name, value).strip() or "off",
}
_EDITOR_ONLY = ("interpreter", "mark_costliest", "trace")


def _key(name: str) -> str:
    """`count_on` for countOn, count-on and COUNT_ON."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()


def apply(
    settings: Settings,
    values: Mapping[str, Any],
    locate: Callable[[str], tuple[str, int] | None] | None = None,
) -> Settings:
    """Lays `values` over it. One that is wrong is left out, and added to the mistakes."""
    changes: dict[str, Any] = {}
    mistakes = list(settings.mistakes)
    for name, value in values.items():
        if value is not None and _key(name) not in _EDITOR_ONLY:
            try:
                key = choose("setting", _key(name), _CHECKS)
                changes[key] = _CHECKS[key](name, value)
            except ValueError as error:
                mistakes.append(Mistake(str(error), *((locate and locate(name)) or (None, None))))
    changes["advice"] = {**settings.advice, **changes.get("advice", {})}
    return replace(settings, **changes, mistakes=mistakes)


def _stored(entry: Any, folder: Path) -> Stored:
    given = {
        choose("key of a scenario", key, ("file", "class", "scenario", "setup", "loss", "precision")): value
        for key, value in _table("a scenario", entry).items()
    }
    if not {"file", "scenario"} <= given.keys():
        raise ValueError("a scenario needs both `file` and `scenario`")
    path, code = canonical(folder / _string("file", given["file"])), _string("scenario", given["scenario"])
    if not os.path.isfile(path):
        raise ValueError(f"the scenario's file {given['file']} does not exist")
    if code.strip().lower() == "off":
        return Stored(path, _string("class", given.get("class")), None)
    loss = given.get("loss") and _string("loss", given["loss"])
    precision = _CHECKS["precision"]("precision", given.get("precision", ""))
    scenario = scenarios.parse(code)._replace(
        setup=tuple(_strings("setup", given.get("setup", []))), loss=loss, precision=precision
    )
    return Stored(path, _string("class", given.get("class", scenario.model.partition("(")[0])), scenario)


def _read(file: Path) -> Settings | None:
    try:
        source = file.read_bytes().decode("utf-8-sig")
        if "floplens" not in source.lower():
            return None
        tools = tomllib.loads(source).get("tool", {})
    except (OSError, UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        line = re.search(r"line (\d+)", str(error))
        return Settings(
            mistakes=[Mistake(f"the file cannot be read: {error}", str(file), int(line[1]) if line else 1)]
        )
    values = next(
        (
            dict(table)
            for name, table in tools.items()
            if name.lower() == "floplens" and isinstance(table, dict)
        ),
        None,
    )
    if values is None:
        return None
    lines = source.splitlines()
    start = next((at for at, line in enumerate(lines) if "tool.floplens" in line.lower()), 0)

    def locate(word: str, skipped: int = 0) -> tuple[str, int]:
        found = [
            at
            for at, line in enumerate(lines)
            if at >= start and re.match(rf"\W*(tool\.floplens\.(runs\.)?)?{re.escape(word)}\b", line)
        ]
        return str(file), (found[min(skipped, len(found) - 1)] if found else start) + 1

    entries, named, runs = values.pop("scenarios", []), values.pop("runs", {}), {}
    settings, stored, mistakes = apply(Settings(), values, locate), [], []
    for position, entry in enumerate(entries if isinstance(entries, list) else [entries]):
        try:
            stored.append(_stored(entry, file.parent))
        except ValueError as error:
            mistakes.append(Mistake(str(error), *locate("scenarios", position)))
    for name, entry in named.items() if isinstance(named, dict) else [("runs", None)]:
        try:
            runs[name] = named_run(entry, str(file.parent))
        except ValueError as error:
            mistakes.append(Mistake(str(error), *locate(name)))
    return replace(settings, scenarios=stored, runs=runs, mistakes=[*settings.mistakes, *mistakes])


def for_file(path: str, workspace: str | None = None) -> Settings:
    """From the nearest `pyproject.toml` above the file that has our table, or else the workspace's."""
    folders = [*Path(path).parents, *([Path(workspace)] if workspace else [])]
    files = (folder / "pyproject.toml" for folder in folders)
    return next(filter(None, (_read(file) for file in files if file.is_file())), Settings())


def for_run(
    words: Sequence[str], folder: str, values: Mapping[str, Any], gpus: object = None, nodes: object = None
) -> tuple[Launch, Settings]:
    """`words` are a command, or the name of a run with more arguments for it. Raises ValueError."""
    own = for_file(os.path.join(os.path.abspath(folder), "any.py"))
    is_name = bool(words) and not os.path.isfile(os.path.join(folder, words[0]))
    named = next(
        (run for name, run in own.runs.items() if is_name and name.lower() == words[0].lower()), None
    )
    usual = apply(own, values).cluster
    if named is None:
        if is_name and own.mistakes:
            raise ValueError("\n".join(map(str, own.mistakes)))
        launch = launch_of(words, folder, gpus, nodes, usual)
    else:
        counts = (named.gpus if gpus is None else gpus, named.nodes if nodes is None else nodes)
        launch = launch_of([*named.words, *words[1:]], named.folder, *counts, usual)
    settings = own if named or project.is_installed(launch.path) else for_file(launch.path, folder)
    settings = replace(settings, timeout=max(settings.timeout, RUN_TIMEOUT_S))
    chosen = {**values, "target": values.get("target") or (named and named.target)}
    if (settings := apply(settings, chosen)).mistakes:
        raise ValueError("\n".join(map(str, settings.mistakes)))
    return launch, settings
