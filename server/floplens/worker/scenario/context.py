"""One request's view of the user's code: its files, their namespaces, and what had to be guessed in them."""

import ast
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from floplens.config.options import Options
from floplens.protocol import wire
from floplens.source import project, vocabulary
from floplens.source.project import Home
from floplens.source.scenario import Scenario
from floplens.worker.load.loader import Sources
from floplens.worker.process.runtime import Runtime
from floplens.worker.scenario import variations
from floplens.worker.scenario.evaluation import Names
from floplens.worker.scenario.subject import Subject


class Context:
    module: ModuleType

    def __init__(self, runtime: Runtime, request: wire.Message, note: Callable[[str], None]) -> None:
        self.runtime = runtime
        self.home: Home = request["home"]
        self.buffers: dict[str, str] = request["buffers"]
        self.options: Options = request["options"]
        self.guessed_globals = False
        self._note = note
        guarded = lambda: runtime.guard.set_to(self.options.guard and runtime.counting)  # noqa: E731
        self.sources = Sources(self.home, self.buffers, guarded, note, self._stand_in)
        self._names: dict[str, Names] = {}

    def load(self) -> None:
        self.runtime.attach(self.sources)
        self.sources.enter_project()
        self.runtime.guard.active = self.options.guard and self.runtime.counting
        self.module = self.sources.load()

    def _stand_in(self, name: str, node: ast.Assign, error: BaseException | None) -> Any:
        """A size that the script computes from data which is not here."""
        if error is None:
            self.guessed_globals = True
            self._note(
                f"{ast.unparse(node)} from line {node.lineno} is a guess, since its branch did not run"
            )
            return ast.literal_eval(node.value)
        from_data = isinstance(error, (OSError, ImportError)) or isinstance(error.__context__, OSError)
        counts = any(isinstance(n, ast.Name) and n.id == "len" for n in ast.walk(node.value))
        value = vocabulary.size_for(name) or (vocabulary.USUAL_COUNT if counts else None)
        if not from_data or value is None:
            return None
        self.guessed_globals = True
        self._note(f"{name} = {value} is a guess, since line {node.lineno} needs data: {error}")
        return value

    def module_name(self, path: str) -> str:
        """The name under which another file of the project can be imported."""
        home = project.home_of(path, self.home.root)
        for folder in (*self.home.first, *self.home.last):
            if project.is_within(path, folder):
                name = home.module if folder == home.first[0] else project.module_name(path, folder)
                if project.find_module(name, [*self.home.first, *self.home.last]) == path:
                    return name
        return project.module_name(path, self.home.root)

    def names(self, path: str | None = None) -> Names:
        path = path or self.home.path
        if path not in self._names:
            module = (
                self.module if path == self.home.path else importlib.import_module(self.module_name(path))
            )
            self._names[path] = Names(module, self.sources.complete)
        return self._names[path]

    def subject(self, scenario: Scenario) -> Subject:
        subject = self.names(scenario.within).subject(scenario)
        for what, value in scenario.variations:
            variations.apply(subject, what, value)
        return subject
