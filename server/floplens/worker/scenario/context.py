"""One request's view of the user's code: its files, their namespaces, and what had to be guessed in them."""

import ast
import importlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch

from floplens.config.options import Options
from floplens.protocol import wire
from floplens.protocol.trace import Line
from floplens.source import project, text, vocabulary
from floplens.source.project import Home
from floplens.source.scenario import Scenario
from floplens.worker.load import watchdog
from floplens.worker.load.lazy import CannotReload, Surroundings
from floplens.worker.load.loader import Sources
from floplens.worker.load.shared_state import SharedState
from floplens.worker.machine.files import disk
from floplens.worker.process.runtime import Runtime
from floplens.worker.scenario import variations
from floplens.worker.scenario.evaluation import Names
from floplens.worker.scenario.subject import Subject
from floplens.worker.tracing.simulation import Simulation


class Context:
    module: ModuleType
    _shared: SharedState

    def __init__(self, runtime: Runtime, request: wire.Message, simulation: Simulation) -> None:
        self.runtime, self.simulation = runtime, simulation
        self.home: Home = request["home"]
        self.buffers: dict[str, str] = request["buffers"]
        self.options: Options = request["options"]
        self.reloads: bool = request.get("reloads", True)
        """Whether the project's files can run more than once in a process."""
        self.guessed_globals = False
        self.is_clean = True
        """No model has been built since the files were loaded."""
        guarded = lambda: runtime.guard.set_to(self.options.guard and runtime.counting)  # noqa: E731
        surroundings = Surroundings(
            simulation.note,
            self._stand_in,
            self.at_top_level,
            lambda *args: self._shared.before_setting(*args),
        )
        self.sources = Sources(self.home, self.buffers, request["acting"], guarded, surroundings)

    def load(self) -> None:
        self.runtime.attach(self.sources)
        self.sources.enter_project()
        self._shared = SharedState()
        self.runtime.protect(self.options.guard, next(iter(self.home.first), ""))
        self.module = self.sources.load()

    def restore(self) -> bool:
        """Undoes what the code has done outside its own modules. False if some of that stays."""
        disk.forget_changes()
        return "_shared" not in vars(self) or self._shared.restore()

    def clean(self) -> None:
        """Puts the project into the state that a first import leaves. Raises CannotReload."""
        if self.is_clean or not self.reloads:
            return
        self.simulation.process.leaving.close()
        if not self.restore():
            raise CannotReload
        if self.sources.unload():
            self.simulation.notes.clear()
            self.guessed_globals = False
        self.module = self.sources.load()
        self.is_clean = True

    @contextmanager
    def at_top_level(self, watched: bool) -> Iterator[None]:
        """A statement runs when its name is first needed, even inside `forward`, but is no part of that."""
        simulation = self.simulation
        with ExitStack() as undo:
            if simulation.recording is not None:
                undo.callback(simulation.record_into, simulation.recording, simulation.layers)
                simulation.record_into(None, None)
                undo.enter_context(torch.enable_grad())
                for device in filter(torch.is_autocast_enabled, ("cuda", "cpu")):
                    undo.enter_context(torch.autocast(device, enabled=False))
            if watched:
                undo.enter_context(self.watching())
            yield

    @contextmanager
    def watching(self, has_model: bool = False) -> Iterator[None]:
        """Nobody has asked for this code to run, so it has the guard even where that is lifted."""
        with self.runtime.guard.insisting(), watchdog.watching(self.sources.is_users, has_model):
            yield

    def _stand_in(self, name: str, line: Line, node: ast.Assign, error: BaseException | None) -> Any:
        """A size that the script computes from data which is not here."""
        where = text.line_name(line[0], node.lineno, self.buffers)
        if error is None:
            self.guessed_globals = True
            message = f"{ast.unparse(node)} from {where} is a guess, since its branch did not run"
            self.simulation.note(message, line)
            return ast.literal_eval(node.value)
        from_data = isinstance(error, (OSError, ImportError)) or isinstance(error.__context__, OSError)
        counts = any(isinstance(n, ast.Name) and n.id == "len" for n in ast.walk(node.value))
        value = vocabulary.size_for(name) or (vocabulary.USUAL_COUNT if counts else None)
        if not from_data or value is None:
            return None
        self.guessed_globals = True
        self.simulation.note(f"{name} = {value} is a guess, since {where} needs data: {error}", line)
        return value

    def module_name(self, path: str) -> str:
        return project.importable_name(path, self.home)

    def _module_at(self, path: str | None) -> ModuleType:
        return (
            self.module
            if path is None or path == self.home.path
            else importlib.import_module(self.module_name(path))
        )

    def names(self, path: str | None = None) -> Names:
        """They stay good when the files are loaded anew."""
        self._module_at(path)
        return Names(
            partial(self._module_at, path), self.sources.complete, partial(setattr, self, "is_clean", False)
        )

    def subject(self, scenario: Scenario) -> Subject:
        self.clean()
        names = self.names(scenario.within)
        subject = names.subject(scenario)
        variations.apply(subject, dict(scenario.variations), names)
        return subject
