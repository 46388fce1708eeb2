"""What the user has picked in the editor. It belongs to the model, and so outlasts the tab and the window."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from floplens.config import settings, tasks
from floplens.protocol.decoding import decode
from floplens.source import project, text
from floplens.source import scenario as scenarios
from floplens.source.imports import project_imports
from floplens.source.launches import USERS_RUN, Entry
from floplens.source.outline import Outline, outline
from floplens.source.project import Home
from floplens.source.scenario import Scenario, Task
from floplens.store import records

_KIND = "choices"
_WRITTEN = ("model", "input", "method", "setup", "loss", "precision", "resizes")
"""The fields of a scenario that are the user's."""


class Choice(NamedTuple):
    """Each half that is None comes from the file's own scenario, or from the search."""

    comments: tuple[str, ...]
    """The class's at that time. What the user writes down later comes before the choice."""
    scenario: Scenario | None = None
    input: str | None = None


def _comments(source: Outline, name: str) -> tuple[str, ...]:
    own = (scenario for owner, scenario in source.comments.scenarios if owner == name)
    return tuple(json.dumps([getattr(scenario, field) for field in _WRITTEN]) for scenario in own)


def _parsed(record: Mapping[str, Any]) -> tuple[Choice | None, Entry | None]:
    choice, variant = record.get("choice"), record.get("variant")
    if choice is not None:
        scenario = choice["scenario"] and decode(Scenario(**choice["scenario"]), Scenario)
        choice = decode((choice["comments"], scenario, choice["input"]), Choice)
    return choice, variant and decode(Entry(**variant, rank=USERS_RUN), Entry)


def _first(given: Sequence[Task], name: str) -> Scenario:
    return next((scenario for owner, scenario in given if owner == name), Scenario(name))._replace(line=0)


class Choices:
    def __init__(self) -> None:
        self._by_path: dict[str, dict[str, Choice]] = defaultdict(dict)
        self._variants: dict[str, dict[str, Entry]] = defaultdict(dict)
        self._unwritten: set[str | None] = set()
        self.load()

    def load(self, path: str | None = None) -> None:
        """Those of that file, which another window may have changed, or else all."""
        if path in self._unwritten:
            return
        for held in (self._by_path, self._variants):
            held.pop(path or "", None)
        for source, name, (choice, variant) in records.read(_KIND, _parsed, path):
            self._by_path[source].update({name: choice} if choice else {})
            self._variants[source].update({name: variant} if variant else {})

    def _save(self, path: str, name: str) -> None:
        fields: dict[str, Any] = {}
        if choice := self._by_path[path].get(name):
            scenario = choice.scenario and {field: getattr(choice.scenario, field) for field in _WRITTEN}
            fields["choice"] = {**choice._asdict(), "scenario": scenario}
        if variant := self._variants[path].get(name):
            fields["variant"] = {key: value for key, value in variant._asdict().items() if key != "rank"}
        # An untitled file's name is that of the next one too.
        if not (os.path.exists(path) and records.write(_KIND, path, name, fields or None)):
            self._unwritten.add(path)

    def paths(self, root: str) -> list[str]:
        """The files of that project that have any."""
        return sorted(
            path for path, chosen in self._by_path.items() if chosen and project.is_within(path, root)
        )

    def of(self, source: Outline) -> Mapping[str, Choice]:
        """By class or factory."""
        chosen, defined = self._by_path[source.home.path], (*source.classes, *source.factories)
        return {
            d.name: chosen[d.name]
            for d in defined
            if d.name in chosen and chosen[d.name].comments == _comments(source, d.name)
        }

    def drop_overruled(self, source: Outline) -> None:
        """A comment that is later deleted does not bring a choice back."""
        chosen = self._by_path[source.home.path]
        for name in {d.name for d in (*source.classes, *source.factories)} - self.of(source).keys():
            if chosen.pop(name, None):
                self._save(source.home.path, name)

    def choose(
        self, source: Outline, given: Sequence[Task], name: str, model: str | None, inputs: str | None
    ) -> None:
        """None leaves that half as it is, and an empty input is to be looked for. Raises ValueError."""
        choice = self.of(source).get(name, Choice(_comments(source, name)))
        if model:
            typed = scenarios.parse(model)
            same = (s for owner, s in given if (owner, s.model, s.input or "") == (name, typed.model, inputs))
            if (written := next(same, None)) is not None:
                choice, inputs = Choice(choice.comments, written._replace(line=0)), None
            elif inputs is not None or typed.input is not None:
                choice = Choice(choice.comments, typed)
            else:
                before = choice.scenario or _first(given, name)
                choice = choice._replace(scenario=before._replace(model=typed.model))
        if inputs:
            choice = choice._replace(input=scenarios.check_input(inputs))
        self._by_path[source.home.path][name] = choice
        self._save(source.home.path, name)

    def variants(self, path: str) -> list[Entry]:
        return list(self._variants[path].values())

    def choose_variant(self, path: str, name: str, entry: Entry) -> None:
        self.forget(path, name)
        self._variants[path][name] = entry._replace(rank=USERS_RUN)
        self._save(path, name)

    def forget(self, path: str, name: str) -> None:
        self._variants[path].pop(name, None)
        self._by_path[path].pop(name, None)
        self._save(path, name)

    def tasks(self, source: Outline, given: Sequence[Task]) -> list[Task]:
        """A choice takes the place of its class's own scenarios."""
        chosen, found = self.of(source), list[Task]()
        for name, choice in chosen.items():
            scenario = choice.scenario or _first(given, name)
            found.append((name, scenario.with_input(choice.input) if choice.input else scenario))
        return [*found, *(task for task in given if task[0] not in chosen)]

    def containing(self, home: Home, workspace: str | None, buffers: text.Buffers) -> Iterator[Scenario]:
        """Those made in the files that import this one."""
        for other in self.paths(workspace or home.root):
            try:
                source = outline(other, text.read(other, buffers), buffers, workspace)
            except (OSError, SyntaxError):
                continue
            if other != home.path and home.path in project_imports(source.home, buffers).files:
                _, given = tasks.given(source, settings.for_file(other, workspace))
                for _, scenario in self.tasks(source, given)[: len(self.of(source))]:
                    yield scenario._replace(within=other)
