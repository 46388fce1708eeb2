"""Runs the first steps of a script for real, in a measuring engine that ends with it."""

import os
import statistics
import sys
import time
from contextlib import ExitStack, nullcontext
from itertools import pairwise
from typing import Any

from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from floplens.config.runs import Launch
from floplens.protocol import wire
from floplens.protocol.runs import OUTPUT_FILE, RunMeasurement, StageTime
from floplens.worker.dryrun import launchers, patches
from floplens.worker.dryrun.progress import Finished
from floplens.worker.load import landlock
from floplens.worker.load.scripts import Scripts, keep_output
from floplens.worker.machine.files import disk
from floplens.worker.machine.patching import Patch
from floplens.worker.measure import backends, redirecting
from floplens.worker.measure.backends import Backend
from floplens.worker.process.runtime import Runtime
from floplens.worker.scenario import failures
from floplens.worker.tracing import private
from floplens.worker.tracing.nesting import tensors_within
from floplens.worker.tracing.simulation import Simulation, current

WARM_UP, TIMED = 3, 5
"""Steps. The peak on a CPU is that of the first kind, since recording it slows them."""


class _Clock:
    """Times one stage: from each step, or each call of a model on the stage's input, to the next."""

    def __init__(self, backend: Backend, request: wire.Message) -> None:
        self._backend, self._shape = backend, tuple(request["shape"])
        self.stages: dict[str, int] = request["stages"]
        self.starts_s: list[float] = []
        self.calls_s: list[float] = []
        self.warm = ExitStack()
        self._optimizer: object = None
        self._has_optimizer, self._depth, self._is_timed = False, 0, False

    def _now_s(self) -> float:
        self._backend.synchronize()
        return time.perf_counter()

    def _mark(self) -> None:
        if len(self.starts_s) == WARM_UP - 1:
            self.warm.close()
        self.starts_s.append(self._now_s())
        if len(self.starts_s) >= WARM_UP + TIMED and "forward" not in self.stages:
            raise Finished

    def build_optimizer(self, original: Any, *args: Any, **kwargs: Any) -> None:
        self._has_optimizer = True
        original(*args, **kwargs)

    def after_step(self, optimizer: object, *call: Any) -> None:
        self._optimizer = self._optimizer or optimizer
        if optimizer is self._optimizer:
            self._mark()

    def backward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not self._has_optimizer and kwargs.get("accumulate_grad") and private.running_node() is None:
            self._mark()
        return result

    def call(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._depth or next(module.parameters(), None) is None:
            return original(module, *args, **kwargs)
        has_input = any(each.shape == self._shape for each in tensors_within((args, kwargs)))
        is_timed = has_input or ("prefill" in self.stages and bool(self.starts_s))
        if is_timed:
            self._mark()
        self._depth += 1
        try:
            result = original(module, *args, **kwargs)
        finally:
            self._depth -= 1
        if is_timed and "forward" in self.stages:
            self.calls_s.append(self._now_s() - self.starts_s[-1])
            if len(self.calls_s) >= WARM_UP + TIMED:
                raise Finished
        return result

    def times(self) -> list[StageTime]:
        between = [later - earlier for earlier, later in pairwise(self.starts_s)]
        warm = between[WARM_UP - 1 :] or between[-1:]
        runs = {
            "train": warm,
            "prefill": between[:1],
            "decode": warm if len(between) > 1 else [],
            "forward": self.calls_s[WARM_UP:] or self.calls_s[-1:],
        }
        own = ((number, runs[kind]) for kind, number in self.stages.items())
        return [StageTime(number, statistics.median(times), len(times)) for number, times in own if times]


def _watch(runtime: Runtime, clock: _Clock) -> None:
    if "train" in clock.stages:
        register_optimizer_step_post_hook(clock.after_step)
        own = [
            Patch(
                "torch.optim",
                "Optimizer.__init__",
                clock.build_optimizer,
                "Without one, a backward is a step",
            ),
            Patch("torch.autograd", "_engine_run_backward", clock.backward, "Likewise"),
        ]
    else:
        own = [Patch("torch.nn", "Module._call_impl", clock.call, "A hook would slow every layer")]
    runtime.add_patches([*patches.COMMAND_LINE, *own], always=True)
    runtime.add_patches(patches.PROGRAMS)


def handle(runtime: Runtime, request: wire.Message) -> dict[str, Any]:
    if request["device"] == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    try:
        backend = backends.select(request["device"])
    except backends.NoSuchDevice as error:
        return {"no_device": str(error)}
    if request["needed_bytes"] > (free_bytes := backend.memory()[0]):
        return {"free_bytes": free_bytes, "label": backend.label}
    launch: Launch = request["launch"]
    clock, scripts = _Clock(backend, request), Scripts(launch.path, request["buffers"], lambda tree: tree)
    current.simulation, device = Simulation(None), backend.device
    if device.type != "cuda":
        redirecting.install(runtime.undo, device)
    _watch(runtime, clock)
    keep_output(os.path.join(runtime.guard.scratch, OUTPUT_FILE))
    runtime.attach(scripts)
    scripts.enter(launch.command, launch.folder)
    launchers.prepare(launch, current.simulation.process)
    runtime.protect(request["options"].guard, "")
    if request["options"].guard:
        with disk.aside():
            landlock.allow_changes_only_in(
                [runtime.channel.scratch, "/dev", "/proc"]
            )  # the driver names threads
    runtime.start_clock(request["options"].timeout_s)
    backend.enter()
    usage = clock.warm.enter_context(backend.following_memory())
    try:
        with (
            clock.warm,
            redirecting.Redirecting(device)
            if request["for_gpu"] and device.type != "cuda"
            else nullcontext(),
        ):
            scripts.run(launch.command)
    except Finished:
        pass
    except (Exception, SystemExit) as error:
        if not clock.times():
            return {"failure": failures.describe(error, None, scripts.is_users), "spent": True}
    sys.stdout.flush()
    return {"measurement": RunMeasurement(backend.label, clock.times(), *usage()[:2]), "spent": True}
