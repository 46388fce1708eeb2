"""A worker's job: run one entry point, without its data or its training, and say what it builds."""

import builtins
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from inspect import Parameter, signature
from itertools import takewhile
from multiprocessing.process import BaseProcess
from typing import Any

from torch import nn

from floplens.config.runs import Launch
from floplens.protocol import wire
from floplens.protocol.following import Followed
from floplens.source import project
from floplens.source.launches import DEFAULTS, DOCUMENTED, USERS_RUN, Entry
from floplens.worker.dryrun import launchers, patches, surroundings
from floplens.worker.dryrun.progress import Finished
from floplens.worker.follow import arguments, tolerance
from floplens.worker.follow.models import TIMMS_FACTORY, Models
from floplens.worker.follow.samples import Samples
from floplens.worker.guess.sizes import Sizes
from floplens.worker.load.libraries import LastResort
from floplens.worker.load.scripts import Scripts
from floplens.worker.machine import modes
from floplens.worker.machine.patching import Patch, returning
from floplens.worker.process.runtime import Runtime
from floplens.worker.scenario import retries
from floplens.worker.tracing.assumptions import EndlessLoop
from floplens.worker.tracing.simulation import NeedsValues, Simulation

# These are of work and not of time, so the machine's load has no say.
MAX_TURNS = 200_000
MAX_TURNS_AFTER_A_MODEL = 20
"""Of each loop."""
MAX_FAILED_TURNS = 5
MAX_SKIPS = 2000
MAX_SKIPS_LOOKED_AT = 40
MAX_DATA_FILES = 400
MAX_DATA_BYTES = 2**25
_READING = ("open", "os.scandir", "os.listdir")


class Job:
    ABSENT = tolerance.ABSENT
    FAILURES = (Exception, SystemExit, NeedsValues, EndlessLoop)

    def __init__(self, runtime: Runtime, request: wire.Message) -> None:
        self.runtime, self.request = runtime, request
        self.launch: Launch = request["launch"]
        self.entry: Entry = request["entry"]
        self.scripts = Scripts(self.launch.path, request["buffers"], tolerance.tolerant)
        self.models, self.sizes = Models(request["home"], request["classes"], self.scripts.is_users), Sizes()
        self.models.on_built, self.models.on_called = self._on_built, self._on_called
        self.samples = Samples(self.sizes)
        self._spent: Counter[object] = Counter()
        self._skips_at: dict[object, int] = {}
        """By loop, at its last turn."""
        self._is_over = self._lacks_file = False

    # What the rewritten code calls

    def _spend(self, what: object, most: int) -> bool:
        self._spent[what] += 1
        return self._spent[what] <= most

    def turn(self, loop: object) -> bool:
        if self._is_over or not self._spend("turns", MAX_TURNS):
            raise Finished
        # A loop whose turns fail may never come to the statement that ends it.
        has_failed = self._skips_at.get(loop, self._spent["skips"]) < self._spent["skips"]
        self._skips_at[loop] = self._spent["skips"]
        if has_failed and not self._spend(("failed", loop), MAX_FAILED_TURNS):
            return False
        is_cut = self.models.has_any and not self.models.building
        return not is_cut or self._spend(loop, MAX_TURNS_AFTER_A_MODEL)

    def turns(self, items: Iterable[Any]) -> Iterator[Any]:
        loop = object()
        return takewhile(lambda _: self.turn(loop), items)

    def attempt(self, argument: Callable[[], Any]) -> Any:
        if sys._getframe(1).f_code.co_name == "__getitem__" and self.samples.blank is None:
            return argument()
        try:
            value = argument()
        except Exception:
            self.models.lacks_data = True
            return self.ABSENT
        is_size = type(value) is int and not {"len", "shape"}.isdisjoint(argument.__code__.co_names)
        return self.ABSENT if is_size and value <= 1 and self._lacks_file else value

    def model_in(self, variable: Callable[[], Any]) -> Any:
        with suppress(Exception):
            if isinstance(value := variable(), nn.Module):
                return value
        return self.ABSENT

    def returning(self, value: object) -> object:
        if issubclass(type(value), nn.Module):
            self.models.returned(value, sys._getframe(1))
        return value

    def skip(self) -> None:
        if self._is_over or not self._spend("skips", MAX_SKIPS):
            raise Finished
        if sys._getframe(1).f_code.co_name == "__getitem__" and self.samples.blank is None:
            raise  # Python goes by what it raises, unless it is we who ask for a sample
        error = sys.exc_info()[1]
        self._lacks_file |= isinstance(error, FileNotFoundError)
        self.models.lacks_data |= not isinstance(error, ImportError)
        if isinstance(error, ModuleNotFoundError) and error.name:
            self.models.missing_packages.add(error.name)
        if not isinstance(error, ImportError) and self._spend("looks", MAX_SKIPS_LOOKED_AT):
            self.sizes.of_variables(sys._getframe(1).f_locals)

    # What the models tell

    def result(self) -> Followed:
        return Followed(self.models.found(), self.sizes.found)

    def _on_built(self) -> None:
        for frame in self.models.users_frames():
            self.sizes.of_variables({**frame.f_globals, **frame.f_locals})
        self.runtime.channel.send("so far", followed=self.result()._replace(is_late=True))

    def _on_called(self) -> None:
        if self.models.have_all_been_called(self.entry.rank in (USERS_RUN, DOCUMENTED, DEFAULTS)):
            self._finish()

    def _finish(self, *args: Any, **kwargs: Any) -> None:
        """A script may catch even this, so every later turn and failure raises it again."""
        self._is_over = True
        raise Finished

    def _start_process(self, original: Any, process: BaseProcess) -> None:
        if not (process.daemon or self.models.has_any):
            process.run()

    def _ration_data(self, event: str, args: tuple[Any, ...]) -> None:
        if (
            event in _READING
            and self.runtime.guard.active
            and isinstance(path := args[0], (str, os.PathLike))
        ):
            if not (name := os.fspath(path)).endswith((".py", ".pyc")) and not project.is_installed(name):
                is_large = event == "open" and os.path.isfile(name) and os.path.getsize(name) > MAX_DATA_BYTES
                if is_large or not self._spend("files", MAX_DATA_FILES):
                    raise FileNotFoundError(name)

    def _patches(self) -> list[Patch]:
        # fmt: off
        return [
            *patches.ALONE,
            Patch("argparse", "ArgumentParser.parse_known_args",
                  lambda original, *args, **kwargs: arguments.parsed(
                      self.entry.config, partial(surroundings.as_it_was, original), *args, **kwargs),
                  "A page may leave arguments out"),
            Patch("argparse", "ArgumentParser._get_values", arguments.value_or_default,
                  "Or write placeholders"),
            Patch("argparse", "ArgumentParser.error", returning(None), "Or some that are gone"),
            Patch("yaml", "load", lambda original, stream, Loader=None:
                  original(stream, Loader or import_module("yaml").FullLoader), "It once needed no loader"),
            Patch(TIMMS_FACTORY, "model_entrypoint", arguments.without_newer_ones,
                  "A factory written for an older timm lacks those that it now passes"),
            Patch("multiprocessing.process", "BaseProcess.start", self._start_process,
                  "It may be the one that trains"),
            Patch("time", "sleep", returning(None), "Nothing is waited for"),
            Patch("torch.autograd", "_engine_run_backward", self._finish, "Nothing is trained"),
            Patch("cv2", "imwrite imshow namedWindow waitKey VideoCapture VideoWriter",
                  returning(self.ABSENT), "The guard does not see its files, windows and cameras"),
            Patch("torch", "save", returning(None), "Nothing is saved"),
            Patch("matplotlib.figure", "Figure.savefig", returning(None), "Likewise, and drawing is slow"),
            *self.samples.patches(),
            *self.sizes.patches(),
        ]
        # fmt: on

    def _call(self, names: dict[str, Any]) -> None:
        """A function of the script, or a method, with absent values for what it needs."""
        found: Any = names
        for name in self.entry.call.removesuffix(".__init__").split("."):
            callee = found[name] if found is names else getattr(found, name)
            needed = (
                each for each in signature(callee).parameters.values() if each.default is Parameter.empty
            )
            found = callee(*(self.ABSENT for each in needed if each.kind <= Parameter.POSITIONAL_OR_KEYWORD))
            self.sizes.of_variables({"found": found})

    def run(self) -> None:
        runtime, launch = self.runtime, self.launch
        simulation = Simulation(self.request["options"].gpu)
        runtime.add_patches(self._patches(), always=True)
        setattr(builtins, tolerance.HELPER, self)
        tolerance.Absent.on_call = self.models.handed_over
        tolerance.Absent.on_compared = self.models.compared
        nn.Module.__new__ = self.models.create  # type: ignore[method-assign,assignment]
        call: Any = nn.Module._call_impl

        def watched(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            self.models.called(layer, args, kwargs)
            return call(layer, *args, **kwargs)

        nn.Module._call_impl = watched  # type: ignore[method-assign,assignment]
        arguments.stand_in_for_configargparse()
        runtime.attach(self.scripts)
        self.scripts.enter(launch.command, launch.folder)
        sys.meta_path.append(LastResort([*self.request["home"].first, *self.request["home"].last]))
        runtime.protect(True, self.request["home"].root)
        project.is_installed(launch.path)  # its first call lists folders, which the hook would hear of
        sys.addaudithook(self._ration_data)
        runtime.start_clock(self.request["options"].timeout_s)
        with modes.simulating(simulation), suppress(BaseException):
            retries.start_afresh(simulation)
            launchers.prepare(
                launch._replace(
                    command=launch.command._replace(launcher="torchrun" * bool(launch.command.launcher))
                ),
                simulation.process,
            )
            if self.entry.call:
                self._call(vars(import_module(project.importable_name(launch.path, self.request["home"]))))
            else:
                self.sizes.of_variables(self.scripts.run(launch.command))


def handle(runtime: Runtime, request: wire.Message) -> dict[str, Any]:
    job = Job(runtime, request)
    job.run()
    runtime.guard.lift()
    return {"reads": job.scripts.reads(), "followed": job.result()}
