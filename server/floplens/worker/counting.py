"""A counting worker's job: find a scenario for each class of a file, run it on shapes, and report."""

import gc
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from floplens.config.options import Gpu, Options
from floplens.protocol import wire
from floplens.protocol.results import Result
from floplens.source import scenario as scenarios
from floplens.source.classes import Definition
from floplens.source.scenario import GIVEN, GUESSED, Scenario
from floplens.worker.guess.search import Search
from floplens.worker.guess.trial import Found, Trials
from floplens.worker.machine import modes
from floplens.worker.process.runtime import Runtime
from floplens.worker.scenario import failures, retries, variations
from floplens.worker.scenario.context import Context
from floplens.worker.scenario.subject import Subject
from floplens.worker.tracing.inventory import Scope
from floplens.worker.tracing.simulation import Simulation

# These mean a mistake in the code, whatever the input.
_CERTAIN = (NameError, SyntaxError, ImportError, SystemExit, RecursionError)
_ANY_GPU = Gpu("GPU", 2**36, (9, 0))


def warm_up() -> None:
    """A throwaway trace. The first one imports torch's meta kernels, which takes seconds.

    It runs no backward: autograd would start a thread for each accelerator, and then refuse a forked child.
    """

    def make() -> Subject:
        layers = [
            nn.Conv2d(3, 32, 3),
            nn.BatchNorm2d(32),
            nn.ReLU(),
            nn.Flatten(2),
            nn.Linear(900, 64),
            nn.GELU(),
        ]
        return Subject(nn.Sequential(*layers, nn.LayerNorm(64)), (torch.randn(2, 3, 32, 32),), {})

    with modes.simulating(Simulation(_ANY_GPU)) as simulation:
        outcome = retries.count(simulation, make, Options(), Scope(lambda _: False, lambda _: False))
    wire.encode({"trace": outcome.trace})


class Job:
    def __init__(self, runtime: Runtime, request: wire.Message, simulation: Simulation) -> None:
        self.runtime = runtime
        self.request = request
        self.simulation = simulation
        self.context = Context(runtime, request, simulation.assume)
        self.definitions: Sequence[Definition] = request["classes"]
        self.trials = Trials(self.context, simulation)
        self.search = Search(self.trials, self.definitions)
        self.settled: set[str] = set(request["settled"])
        """Classes for which no scenario is to be looked for."""

    def run(self) -> None:
        self._begin("", Scenario(self.context.home.module.rpartition(".")[2] or "source"))
        try:
            self.context.load()
        except (Exception, SystemExit) as error:
            self.runtime.channel.send(
                "unloadable", failure=failures.describe(error, None, self.trials.scope.has_file)
            )
            return
        for anchor, scenario in self.request["tasks"]:
            self._given(anchor, scenario)
        if self.request["discover"]:
            self._discover(self.request["kept"])

    def _begin(self, anchor: str, scenario: Scenario) -> None:
        """Tells the host what to blame if this process dies, and gives that model its time."""
        self.runtime.channel.send("begin", anchor=anchor, scenario=scenario)
        self.runtime.start_clock(self.context.options.timeout_s)

    def _given(self, anchor: str, scenario: Scenario) -> None:
        self._begin(anchor, scenario)
        if scenario.is_built and scenario.input is not None and scenarios.shapes_in(scenario.input) is None:
            result = self._count(anchor, scenario)
        else:
            digest = f"{scenario.call}{self.search.digest(anchor)}"
            kept = self.request["kept"]
            earlier = next(
                (r for r in kept if r.evidence == digest and r.anchor == anchor and r.covers), None
            )
            if earlier is not None:
                result = self._again(earlier._replace(scenario=earlier.scenario._replace(line=scenario.line)))
            else:
                result = self._outcome(anchor, self.search.complete(scenario))._replace(evidence=digest)
        self._report(result)
        if result.failure is not None:
            self.settled |= self.search.inside(anchor)

    def _discover(self, kept: Sequence[Result]) -> None:
        names = [definition.name for definition in self.definitions]
        for earlier in kept:
            wanted = (set(earlier.covers) or {earlier.anchor}) - self.settled
            if earlier.scenario.line or not wanted & set(names) or earlier.anchor in self.settled:
                continue
            if earlier.evidence == self.search.digest(earlier.anchor, whole=not earlier.covers):
                self._begin(earlier.anchor, earlier.scenario)
                self._report(self._again(earlier) if earlier.covers else earlier)
        for name in self.search.roots_first():
            if name in self.settled:
                continue
            self._begin(name, Scenario(name, origin=GUESSED))
            if self.search.is_model(name):
                found = self.search.for_class(name)
                anchor = found.anchor if found.anchor is not None else name
                result = self._outcome(anchor, found)
                old = next((r for r in kept if r.anchor == anchor and r.covers and not r.scenario.line), None)
                if result.failure is not None and old is not None and name in old.covers:
                    result = self._again(old)  # half-typed evidence must not cost the class its scenario
                else:
                    result = result._replace(evidence=self.search.digest(anchor, whole=not result.covers))
                self._report(result)
                gc.collect(0)
            else:
                self.runtime.channel.send("not a model", name=name)
            self.settled.add(name)

    def _outcome(self, anchor: str, found: Found) -> Result:
        if found.error is None:
            self.runtime.start_clock(self.context.options.timeout_s)
            result = self._count(anchor, found.scenario)
        else:
            trace = found.step.trace() if found.step else None
            failure = failures.describe(found.error, trace, self.trials.scope.has_file)
            result = Result(
                self.search.class_of(anchor or found.scenario.model), anchor, found.scenario, failure, trace
            )
        if result.failure is not None:
            ours = found.scenario.origin != GIVEN and not isinstance(found.error, _CERTAIN)
            result = result._replace(failure=result.failure._replace(ours=ours))
        return result._replace(choices=found.choices)

    def _again(self, earlier: Result) -> Result:
        """A scenario that has worked is kept even when it fails, so that a mistake shows as one."""
        result = self._count(earlier.anchor, earlier.scenario)
        covers = earlier.covers if result.failure else result.covers
        return result._replace(evidence=earlier.evidence, choices=earlier.choices, covers=covers)

    def _count(self, anchor: str, scenario: Scenario) -> Result:
        context, scope = self.context, self.trials.scope
        outcome = retries.count(self.simulation, lambda: context.subject(scenario), context.options, scope)
        step = outcome.step
        name = type(step.subject.model).__name__ if step else self.search.class_of(anchor or scenario.model)
        if context.guessed_globals:
            scenario = scenario._replace(origin=GUESSED)
        if outcome.error is not None or step is None:
            failure = failures.describe(outcome.error or RuntimeError(), outcome.trace, scope.has_file)
            return Result(name, anchor, scenario, failure, outcome.trace)
        covers = sorted(self.trials.covered(step))
        return Result(
            name, anchor, scenario, None, outcome.trace, covers, sizes=variations.sizes(step.subject)
        )

    def _report(self, result: Result) -> None:
        self.settled.update(result.covers, [result.anchor])
        if result.failure is not None and result.failure.file is None:
            lines = {definition.name: definition.line for definition in self.definitions}
            line = result.scenario.line or lines.get(result.anchor)
            result = result._replace(failure=result.failure._replace(file=self.context.home.path, line=line))
        self.runtime.channel.send("result", result=result)


def handle(runtime: Runtime, request: wire.Message) -> dict[str, Any]:
    if runtime.has_imported(list(request["buffers"])):
        return {"outdated": True}
    simulation = Simulation(request["options"].gpu)
    job = Job(runtime, request, simulation)
    with modes.simulating(simulation):
        job.run()
    return {"files": [*job.context.sources.loaded, *job.search.files_read]}
