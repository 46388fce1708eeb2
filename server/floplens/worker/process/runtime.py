"""What a worker sets up once, and the limits under which it runs each request."""

import contextvars
import faulthandler
import gc
import os
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from types import ModuleType
from typing import IO, NoReturn

import torch

from floplens.config.formulas import FORMULAS
from floplens.protocol import wire
from floplens.source import project
from floplens.worker.load import watchdog
from floplens.worker.load.guard import Guard
from floplens.worker.load.libraries import Libraries
from floplens.worker.load.loader import Sources
from floplens.worker.load.scripts import Scripts
from floplens.worker.machine import modes, patches, patching, stand_ins
from floplens.worker.machine.files import disk
from floplens.worker.process import system
from floplens.worker.process.channel import Channel
from floplens.worker.process.reuse import Baseline, Lasting
from floplens.worker.tracing import shape_cache
from floplens.worker.tracing.simulation import Stopped

MAX_RESTORING_S = 3
MAX_IMPORT_S = 600
IDLE_BEFORE_WARMING_S = 0.05


class Runtime:
    channel: Channel
    guard: Guard
    _crash_file: IO[str]
    _alarm: system.Alarm

    def __init__(self, job: ModuleType, counting: bool) -> None:
        """`job` has `warm_up` and `handle`. A request may name another module to handle it."""
        self.counting = counting
        self.undo = ExitStack()
        self.leaving = ExitStack()
        """What is to be closed if the process is used again."""
        self._job, self._folder = job, os.getcwd()
        self._deadline: float | None = None
        self._added: list[tuple[Sequence[patching.Patch], bool]] = []
        if counting:
            torch.set_num_threads(1)  # threads do not survive a fork, and the real tensors are small
            sys.meta_path.insert(0, stand_ins.StandIns())
            os.environ["DS_ACCELERATOR"] = (
                "cuda"  # DeepSpeed picks one as it is imported, and sees no GPU then
            )
        self.libraries = Libraries(self._patch)
        self._patch(None)
        job.warm_up()  # it imports much of torch, which uv and others install without bytecode
        sys.dont_write_bytecode = True

    def _patch(self, module: str | None) -> None:
        own = [*patches.OFFLINE, *patches.FILES, *patches.EAGER, *patches.UNWRAPPED * (not self.counting)]
        patching.apply(self.undo, own, always=True, only=module)
        patching.apply(
            self.undo, [*patches.GROUPS, *[*patches.GPU, *patches.TRACING] * self.counting], only=module
        )
        for added, always in self._added:
            patching.apply(self.undo, added, always, only=module)

    def add_patches(self, added: Sequence[patching.Patch], always: bool = False) -> None:
        """For good, on top of those that every worker has."""
        self._added.append((added, always))
        patching.apply(self.undo, added, always)

    def prepare(self, request: wire.Message) -> None:
        """Takes in what earlier workers learned."""
        for learned in request["learned"]:
            shape_cache.import_learned(learned)
        sys.dont_write_bytecode = False
        self.libraries.preload(request["imports"], request["edited"])
        sys.dont_write_bytecode = True
        if self.counting and request["imports"]:
            self._job.warm_up()

    def serve(self, channel: Channel, is_kept: bool = False) -> NoReturn:
        """With `is_kept` it makes itself ready for another count after each, or else ends."""
        self.channel = channel
        scratch = os.path.join(channel.scratch, str(os.getpid()))
        os.makedirs(scratch, exist_ok=True)
        tempfile.tempdir = os.environ["TMPDIR"] = scratch
        self._crash_file = open(os.path.join(scratch, "crash.txt"), "w")  # noqa: SIM115
        faulthandler.enable(self._crash_file)
        self._alarm = system.Alarm(self._crash_file)
        self.guard = Guard(scratch)
        self.guard.install()
        channel.before_cleaning_up = self._let_go_of_scratch
        channel.send("ready", pid=os.getpid(), scratch=scratch)
        if self.counting:
            system.limit_resources()
            if self._is_idle():
                self._job.warm_up()  # takes a forked child's page faults ahead of time
        else:
            gc.enable()
        baseline: Baseline | None = None
        while True:
            if is_kept and baseline is None and self._is_idle():
                baseline = self._baseline()
            request = channel.next_request()
            if request["do"] == "prepare":
                self.prepare(request)
                baseline = baseline if baseline and not baseline.imported() else None
                self.guard.unseen = ""
                channel.send("ready")
            elif request["do"] == "count" and is_kept:
                baseline = baseline or self._baseline()
                contextvars.Context().run(self._answer, request, baseline)
                self._restore(baseline)
            elif request["do"] != "cancel":
                self._answer(request)

    def _is_idle(self) -> bool:
        return not self.channel.has_request(IDLE_BEFORE_WARMING_S)

    def _answer(self, request: wire.Message, baseline: Baseline | None = None) -> None:
        try:
            job = import_module(request["job"]) if "job" in request else self._job
            answer = job.handle(self, request)
        except BaseException:
            answer = {"fault": traceback.format_exc()}
        self.guard.lift()
        self.stop_clock()
        if baseline:
            with suppress(OSError), disk.aside():
                os.chdir(self._folder)  # on Windows, the caller could not remove the project's
        for name in set(baseline.imported()).intersection(sys.builtin_module_names) if baseline else ():
            self.channel.send("importing", module=name)  # they have no file, so no loader has told of them
        if baseline and self.guard.unseen:
            answer["spent"] = True  # so the host ends it now, with any program that it has started
        self.channel.send("done", learned=shape_cache.export_learned(), **answer)
        FORMULAS.clear()

    def _baseline(self) -> Baseline | None:
        """None where a library has something that defeats it. The worker can still count once."""
        self.guard.altered = None
        try:
            return Baseline(spared=[self.channel, self.guard, self._alarm, disk])
        except Exception:
            return None
        finally:
            self.guard.altered, self.guard.unseen = [], ""

    def _restore(self, baseline: Baseline | None) -> None:
        """The user's objects die here, so their `__del__` has the guard and the clock."""
        guard, alarm = self.guard, self._alarm
        try:
            alarm.set(MAX_RESTORING_S)
            if baseline is None:
                raise Lasting("its first state could not be noted")
            if guard.unseen:
                raise Lasting(f"the code has caused {guard.unseen}")
            with guard.insisting():
                self.leaving.close()
                baseline.restore(guard.altered or [])
            disk.stop()
            for entry in list(os.scandir(guard.scratch)):
                if entry.path != os.path.realpath(self._crash_file.name):
                    (shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.remove)(entry.path)
            if os.path.getsize(self._crash_file.name):
                raise Lasting("it has come close to a crash")
            alarm.cancel()
        except BaseException as error:
            self.channel.send("spent", message=str(error) if isinstance(error, Lasting) else repr(error))
            system.end()
        self.channel.send("ready")

    def _let_go_of_scratch(self) -> None:
        """Windows removes no file that is open."""
        self.guard.lift()
        faulthandler.disable()
        nothing = os.open(os.devnull, os.O_WRONLY)
        for descriptor in (1, 2, self._crash_file.fileno()):
            os.dup2(nothing, descriptor)

    def protect(self, guarded: bool, beside: str) -> None:
        """From here on the user's code runs. A relative path is also tried in the folder `beside`."""
        disk.start(self.guard.scratch, beside)
        disk.is_protected, self.guard.active = guarded, guarded and self.counting
        if self.guard.active:
            self.guard.confine([self.channel.scratch, "/dev"])

    def start_clock(self, seconds: float) -> None:
        """When it runs out, the stack goes to the crash file and the process ends, whatever it is doing."""
        self._deadline = time.monotonic() + seconds
        self._alarm.set(max(seconds, 0.01))

    def stop_clock(self) -> None:
        self._deadline = None
        self._alarm.cancel()

    def ask(self, event: str, **question: object) -> wire.Message:
        """The wait for the host's answer is no part of the code's time."""
        left_s = self.seconds_left()
        self.stop_clock()
        self.channel.send(event, **question)
        answer = self.channel.next_request()
        if answer["do"] == "cancel":
            raise Stopped
        self.start_clock(left_s)
        return answer

    def seconds_left(self) -> float:
        return MAX_IMPORT_S if self._deadline is None else self._deadline - time.monotonic()

    def attach(self, sources: Sources | Scripts) -> None:
        """The user's files go to `sources`. Installed packages import with no clock, guard or simulation."""

        @contextmanager
        def importing(name: str) -> Iterator[None]:
            if sources.inside_library:
                yield
                return
            self.channel.send("importing", module=name)
            left = self.seconds_left()
            self.start_clock(MAX_IMPORT_S)
            sources.inside_library, sys.dont_write_bytecode = True, False
            try:
                with (
                    self.guard.set_to(False),
                    modes.suspended(),
                    watchdog.tracing_with(None),
                    stand_ins.hidden(),
                ):
                    yield
            finally:
                sources.inside_library, sys.dont_write_bytecode = False, True
                self.start_clock(left)

        self.libraries.importing = importing
        self.libraries.users_loader = sources.loader_for

    def has_imported(self, paths: list[str]) -> bool:
        """Whether one of these installed files was imported ahead of time, and so cannot run again."""
        installed = {path for path in paths if project.is_installed(path)}
        names = (project.home_of(path).module for path in installed)
        return any(name in sys.modules and not name.startswith("torch.") for name in names)
