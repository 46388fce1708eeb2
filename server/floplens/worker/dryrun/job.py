"""A counting worker's other job: one attempt at the dry run of a script."""

import builtins
import os
import re
import sys
import traceback
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import Dataset

import floplens
from floplens.config.runs import Launch
from floplens.protocol import wire
from floplens.protocol.results import Failure
from floplens.protocol.runs import OUTPUT_FILE, Attempt, RunResult
from floplens.protocol.trace import Line
from floplens.render import units
from floplens.worker.dryrun import absent, guessed, launchers, patches, rewriting
from floplens.worker.dryrun.loops import NeedsWholeLoops
from floplens.worker.dryrun.post import ThroughHost
from floplens.worker.dryrun.progress import Finished
from floplens.worker.dryrun.watch import Watch
from floplens.worker.load.scripts import Scripts, keep_output
from floplens.worker.machine import modes
from floplens.worker.process.runtime import Runtime
from floplens.worker.scenario import failures, retries
from floplens.worker.tracing.assumptions import EndlessLoop
from floplens.worker.tracing.failed_calls import failed_calls
from floplens.worker.tracing.inventory import Scope
from floplens.worker.tracing.process import Process
from floplens.worker.tracing.recording import TooManyOperators
from floplens.worker.tracing.simulation import GENEROUS, NeedsValues, Simulation

MAX_REVERSALS = 3
_OURS = os.path.dirname(floplens.__file__) + os.sep
_NEEDS_PEERS = re.compile(r"RANK\b|WORLD_SIZE|world.size|requested gpu|\d GPUs", re.IGNORECASE)
_ONE_GPU = "The dry run had one GPU. For more, give it a launch line of torchrun, or set `gpus`."
_FAILURES = (Exception, SystemExit, TooManyOperators, EndlessLoop)


def _print_as_python_would(error: BaseException) -> None:
    told = traceback.TracebackException.from_exception(error)
    told.stack[:] = [frame for frame in told.stack if not frame.filename.startswith(_OURS)]
    sys.stderr.writelines(told.format())


class Job:
    def __init__(self, runtime: Runtime, request: wire.Message) -> None:
        self.runtime, self.request = runtime, request
        self.launch: Launch = request["launch"]
        self.attempt: Attempt = request["attempt"]
        self.simulation = Simulation(request["options"].gpu)
        rewrite = (
            rewriting.with_failures_skipped if self.attempt.skips_failures else rewriting.with_watched_loops
        )
        self.scripts = Scripts(self.launch.path, request["buffers"], rewrite)
        self.scope = Scope(self.scripts.is_users, self._is_users_class)
        self.next_attempt: Attempt | None = None
        self._skipped: dict[tuple[str, int], str] = {}
        self._model: nn.Module | None = None
        self._hints = guessed.Hints()
        self._is_guessed = False
        self.simulation.process = Process(self.launch.cluster, request["rank"], ThroughHost(runtime))
        self.simulation.answers.reversed.update(self.attempt.reversed)
        if self.attempt.computes_more:
            self.simulation.set_realism(GENEROUS)
        self.watch = self._new_watch()

    def _is_users_class(self, cls: type) -> bool:
        path = getattr(sys.modules.get(cls.__module__), "__file__", "")
        return issubclass(cls, nn.Module) and (cls.__module__ == "__main__" or self.scripts.is_users(path))

    def _new_watch(self) -> Watch:
        watch = Watch(self.simulation, self.scope, self.attempt)
        watch.progress.on_step = self._on_step
        vars(watch.loops)["skip"] = self._skip
        setattr(builtins, rewriting.HELPER, watch.loops)
        return watch

    def _on_step(self) -> None:
        """What follows training may hang or crash, so its figures go ahead."""
        progress = self.watch.progress
        self.runtime.channel.send("update", message=f"Step {len(progress.trainings[-1].marks)}")
        if progress.is_over and not self._is_guessed:
            draft = wire.encode({"result": self.watch.result()}).decode()  # the host seldom needs to parse it
            self.runtime.channel.send("draft", text=draft)

    def _prepare(self) -> None:
        runtime, request = self.runtime, self.request
        runtime.add_patches(patches.COMMAND_LINE, always=True)
        runtime.add_patches(patches.for_dry_run(lambda: self.watch))
        runtime.add_patches(self._hints.sizes.patches() * self.attempt.skips_failures, always=True)
        register_optimizer_step_pre_hook(lambda *call: self.watch.progress.before_step(*call))
        register_optimizer_step_post_hook(lambda *call: self.watch.progress.after_step(*call))
        keep_output(os.path.join(runtime.guard.scratch, OUTPUT_FILE))
        runtime.attach(self.scripts)
        self.scripts.enter(self.launch.command, self.launch.folder)
        runtime.protect(request["options"].guard, "")
        runtime.channel.send("update", message="Running the script")
        runtime.start_clock(request["options"].timeout_s)

    def run(self) -> RunResult:
        self._prepare()
        with modes.simulating(self.simulation):
            retries.start_afresh(self.simulation)
            self.watch.progress.start()
            is_complete = True
            try:
                launchers.prepare(self.launch, self.simulation.process)
                names = self.scripts.run(self.launch.command)  # noqa: F841  (it holds the script's tensors)
                if self._skipped:
                    self._train_on_guess()
            except Finished:
                is_complete = False
            except NeedsValues:
                self.next_attempt = self.attempt._replace(computes_more=True)
                return RunResult()
            except NeedsWholeLoops:
                self.next_attempt = self._with_whole(self.watch.loops.worth_running_whole)
                return RunResult()
            except _FAILURES as error:
                if not (isinstance(error, SystemExit) and error.code in (None, 0)):
                    return self._failed(error)
            self._look_for_late_training()
            return self._result()._replace(is_complete=is_complete)

    def _look_for_late_training(self) -> None:
        progress, message = self.watch.progress, "No step was reached here, and later turns may train."
        lines = set() if progress.steps else self.watch.loops.may_train
        for line in lines:
            progress.assume(message, line, may_hide_memory=True)
        if not lines <= set(self.attempt.whole_loops):
            self.next_attempt = self._with_whole(lines)

    def _result(self) -> RunResult:
        self.runtime.guard.lift()
        return self.watch.result()._replace(is_guessed=self._is_guessed)

    def _with_whole(self, loops: set[Line]) -> Attempt:
        return self.attempt._replace(whole_loops=sorted({*self.attempt.whole_loops, *loops}))

    def _failed(self, error: BaseException) -> RunResult:
        """It also says what to try next, where the failure may be our own doing."""
        if isinstance(error, SystemExit) and isinstance(error.__context__, Exception):
            error = error.__context__ if not isinstance(error.code, str) else error
        attempt, progress, answers = self.attempt, self.watch.progress, self.simulation.answers
        if not isinstance(error, SystemExit):
            _print_as_python_would(error)
        repository, lacks = absent.repository(error), absent.data(error)
        result = self._result()
        failure = failures.describe(error, result.trace, self.scope.has_file)
        untried = [
            a.line for a in answers.given[-1:] if a.line not in attempt.reversed and not failed_calls(error)
        ]
        if (
            self.simulation.process.cluster.ranks == 1
            and not result.stages
            and _NEEDS_PEERS.search(str(error))
        ):
            failure = failure._replace(message=f"{failure.message}\n{_ONE_GPU}")
        if repository:
            message = f"The config or the tokenizer of {repository} is not in the Hugging Face cache"
            return result._replace(failure=failure._replace(message=message), missing_repository=repository)
        if lacks is not None and not progress.steps:
            failure = Failure(
                f"The script's data is not here: {lacks}", failure.file, failure.line, exception="absent"
            )
            if not attempt.skips_failures:
                self.next_attempt = attempt._replace(skips_failures=True)
        elif not progress.is_over and self.watch.loops.worth_running_whole:
            self.next_attempt = self._with_whole(self.watch.loops.worth_running_whole)
        elif not progress.is_over and untried and len(attempt.reversed) < MAX_REVERSALS:
            self.next_attempt = attempt._replace(reversed=[*attempt.reversed, *untried])
        in_model, has_read = (
            hasattr(error, "floplens_layer"),
            any(a.about_data for a in progress.recording.assumptions),
        )
        is_after = has_read and not (in_model or progress.optimizers or progress.backwards or lacks)
        return result._replace(failure=failure, has_done_its_work=result.has_done_its_work or is_after)

    # Without data

    def _skip(self, line: int, guess: str = "", value: int | None = None) -> int | None:
        """A statement has failed. One in a model is not passed over: half a model gives wrong figures."""
        frame, error = sys._getframe(1), sys.exc_info()[1]
        assert error is not None
        if isinstance(frame.f_locals.get("self"), (nn.Module, Dataset)) or self._is_guessed:
            raise error
        self._skipped[frame.f_code.co_filename, line] = guess
        self.watch.loops.skips += 1
        self._model = guessed.largest_model(self.watch) or self._model
        self._hints.look(self.scope, self._skipped)
        if self._model is not None and self.watch.progress.optimizers and not guess:
            self._train_on_guess()
            raise Finished
        return value

    def _train_on_guess(self) -> None:
        before, simulation = self.watch.progress, self.simulation
        if (model := guessed.largest_model(self.watch) or self._model) is None:
            return
        self._is_guessed, own = True, set(map(id, model.parameters()))
        held = {
            each: {id(p) for group in each.param_groups for p in group["params"]}
            for each in before.optimizers.values()
        }
        optimizer = next((each for each, weights in held.items() if weights & own), None)
        simulation.record_into(None, None)
        make = guessed.find_input(self.runtime, self.request, simulation, self.scope, model, self._hints)
        self.watch = self._new_watch()
        progress = self.watch.progress
        for module in before.models.living.values():
            progress.models.built(module)
        progress.start()
        progress.recording.sites.anchor(sys._getframe(), progress.recording.sites.nowhere)
        guessed.train(self.watch, make, optimizer or torch.optim.AdamW(model.parameters()))
        shapes = units.shapes(progress.models.model_calls[-1].shapes, 1)
        size = "but its size is the script's" if self._hints.batch else "and so is its size"
        message = f"The batch of {shapes} is a guess, {size}. The script's loss and autocast have not run."
        progress.assume(message, may_hide_memory=True)
        if optimizer is None:
            progress.assume("The optimizer is taken to be AdamW.")
        for line, guess in self._skipped.items():
            progress.assume(
                f"{guess} is a guess." if guess else "This failed without the data, and was left out.", line
            )


def handle(runtime: Runtime, request: wire.Message) -> dict[str, Any]:
    job = Job(runtime, request)
    result = job.run()
    sys.stdout.flush()
    return {"result": result, "next": job.next_attempt, "reads": job.scripts.reads()}
