"""A counting worker's job: find a scenario for each class of a file, run it on shapes, and report."""

import gc
import json
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from floplens.config.options import Gpu, Options
from floplens.protocol import wire
from floplens.protocol.reads import Reads, stamp
from floplens.protocol.results import Result
from floplens.protocol.trace import Assumption, Trace
from floplens.source.classes import Definition
from floplens.source.scenario import GIVEN, GUESSED, Scenario, Source, Task
from floplens.worker.guess.followed import Following
from floplens.worker.guess.project_texts import ProjectTexts
from floplens.worker.guess.search import Search
from floplens.worker.guess.trial import Found, Trials
from floplens.worker.load.lazy import CannotReload
from floplens.worker.machine import modes
from floplens.worker.machine.files import disk
from floplens.worker.process.runtime import Runtime
from floplens.worker.scenario import failures, retries, variations
from floplens.worker.scenario.context import Context
from floplens.worker.scenario.subject import Subject
from floplens.worker.tracing.inventory import Scope
from floplens.worker.tracing.simulation import Simulation, Stopped

# These mean a mistake in the code, whatever the input.
_CERTAIN = (NameError, SyntaxError, ImportError, SystemExit, RecursionError)
_KEPT = Source("", 0, "This scenario is from before an edit. A new search finds none that works.")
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
    set(sys.modules)  # as each count does, which makes a forked child copy a page for almost every name


def _progress(trace: Trace | None) -> int:
    return sum(bool(call.outputs) for call in trace.calls) if trace else 0


class _Spent(BaseException):
    """This process cannot give a model a clean state. The next one starts with that model."""


class Job:
    def __init__(self, runtime: Runtime, request: wire.Message, simulation: Simulation) -> None:
        self.runtime = runtime
        self.request = request
        self.simulation = simulation
        self.context = Context(runtime, request, simulation)
        self.definitions: Sequence[Definition] = request["classes"]
        self.trials = Trials(self.context, simulation)
        self.texts = ProjectTexts(self.context)
        self.following = Following(runtime)
        self.search = Search(self.trials, self.texts, self.definitions, self.following)
        self.settled: set[str] = set(request["settled"])
        """Classes for which no scenario is to be looked for."""
        self.kept: Sequence[Result] = request["kept"]
        """The last results that ran, without their traces."""
        self._counted: dict[str, tuple[Result, bool]] = {}
        self._drafted: list[Trace | None] = []

    def run(self) -> None:
        self._begin("", Scenario(self.context.home.module.rpartition(".")[2] or "source"))
        try:
            self.context.load()
        except (Exception, SystemExit) as error:
            self.runtime.channel.send(
                "unloadable", failure=failures.describe(error, None, self.trials.scope.has_file)
            )
            return
        tasks: Sequence[Task] = self.request["tasks"]
        if (next_up := self.request["next"]) is not None:
            self._begin(next_up.anchor, next_up.scenario)
            self._report(self._count(next_up))
            tasks = tasks[bool(next_up.asked) :]
        for anchor, scenario in tasks:
            self._given(anchor, scenario)
        if self.request["discover"]:
            self._discover()

    def _begin(self, anchor: str, scenario: Scenario) -> None:
        """Tells the host what to blame if this process dies, and gives that model its time."""
        self.runtime.channel.send("begin", anchor=anchor, scenario=scenario)
        self.runtime.start_clock(self.context.options.timeout_s)

    def _draft(self, earlier: Result) -> None:
        """The last scenario gives figures at once. They stand until the search has had its say."""
        if self.request["drafts"] and self.context.reloads:
            self._begin(earlier.anchor, earlier.scenario)
            if (result := self._count(earlier)).failure is None:
                self._drafted.append(result.trace)
                self.runtime.channel.send("draft", result=result)

    def _draft_unfollowed(self) -> None:
        """What reading alone finds stands while the project's scripts are followed, which takes seconds."""
        reading = Search(self.trials, self.texts, self.definitions, None)
        name = next(name for name in reading.in_order() if name not in self.settled)
        self._begin(name, Scenario(name, origin=GUESSED))
        if self.following.is_pending(name) and self.search.is_model(name):
            found = reading.for_class(name)
            if found.error is None and found.anchor is None:
                self._draft(Result(name, name, found.scenario._replace(origin=GUESSED)))

    def _given(self, anchor: str, scenario: Scenario) -> None:
        asked = str(scenario.call)
        same = (r for r in self.kept if (r.anchor, r.asked) == (anchor, asked) and not scenario.is_whole)
        if earlier := next(same, None):
            self._draft(earlier := earlier._replace(scenario=earlier.scenario._replace(line=scenario.line)))
        self._begin(anchor, scenario)
        found = Found(scenario) if scenario.is_whole else self.search.complete(scenario)
        result = self._outcome(anchor, asked, found, earlier)
        self._report(result)
        if result.failure is not None:
            self.settled |= self.search.inside(anchor)

    def _discover(self) -> None:
        names = {definition.name for definition in self.definitions}
        kept = [r for r in self.kept if not r.asked and r.anchor not in self.settled]
        for last in kept:
            if names.intersection(last.covers) - self.settled:
                self._draft(last)
        for scenario in self.request["elsewhere"] if names - self.settled else ():
            self._begin("", scenario)
            found = self.search.in_file(scenario.within).complete(scenario)
            if found.error is None and found.step and self.trials.covered(found.step) - self.settled:
                self._report(self._outcome("", "", found, None))
        if names - self.settled and not kept and self.request["drafts"]:
            self._draft_unfollowed()
        for name in self.search.in_order() if names - self.settled else ():
            if name in self.settled:
                continue
            self._begin(name, Scenario(name, origin=GUESSED))
            if self.search.is_model(name):
                found = self.search.for_class(name)
                earlier = next((r for r in kept if name in r.covers and r.anchor not in self.settled), None)
                self._report(
                    self._outcome(name if found.anchor is None else found.anchor, "", found, earlier)
                )
                gc.collect(0)
            else:
                self.runtime.channel.send("not a model", name=name)
            self.settled.add(name)

    def _outcome(self, anchor: str, asked: str, found: Found, earlier: Result | None) -> Result:
        """The last scenario counts only where the search finds nothing, so that a mistake shows as one."""
        self.runtime.start_clock(self.context.options.timeout_s)
        name = self.search.class_of(anchor or found.scenario.model) if found.error else ""
        result = Result(name, anchor, found.scenario, asked=asked)
        if found.error is None:
            result = self._count(result)
        else:
            trace = found.step.trace() if found.step else None
            if earlier is not None and not found.is_certain:
                kept = self._count(earlier._replace(scenario=earlier.scenario._replace(notes=[_KEPT])))
                # Where another input gets further, it is the old one that is at fault.
                if kept.failure is None or _progress(kept.trace) >= _progress(trace):
                    return kept._replace(covers=kept.covers or earlier.covers)
            failure = failures.describe(found.error, trace, self.trials.scope.has_file)
            result = result._replace(failure=failure, trace=trace, covers=earlier.covers if earlier else ())
        if result.failure is not None and not found.is_certain:
            ours = found.scenario.origin != GIVEN and not isinstance(found.error, _CERTAIN)
            result = result._replace(failure=result.failure._replace(ours=ours))
        if self.request["choices"] and not found.scenario.line and anchor in self.search.relations.classes:
            result = result._replace(
                choices=self.search.choices(anchor), defaults=self.search.own_defaults(anchor)
            )
        return result

    def _count(self, wanted: Result) -> Result:
        """Fills in all that follows from running its scenario."""
        scenario = wanted.scenario
        key = json.dumps([scenario.call, scenario.within, scenario.variations, scenario.notes])
        if key not in self._counted:
            if not (self.context.is_clean or self.context.reloads):
                raise _Spent(wanted)
            self._counted[key] = self._traced(wanted.anchor, scenario), self.context.guessed_globals
        counted, guessed = self._counted[key]
        return counted._replace(
            anchor=wanted.anchor,
            scenario=scenario._replace(origin=GUESSED) if guessed else scenario,
            asked=wanted.asked,
            choices=wanted.choices,
            defaults=wanted.defaults,
        )

    def _traced(self, anchor: str, scenario: Scenario) -> Result:
        context, scope = self.context, self.trials.scope
        options = context.options.under(scenario)
        step, error, trace = retries.count(self.simulation, lambda: context.subject(scenario), options, scope)
        name = type(step.subject.model).__name__ if step else self.search.class_of(anchor or scenario.model)
        if error is not None or step is None or trace is None:
            return Result(
                name,
                anchor,
                scenario,
                failures.describe(error or RuntimeError(), trace, scope.has_file),
                trace,
            )
        notes = [
            Assumption(-1, text, line=(file, line) if line else None) for file, line, text in scenario.notes
        ]
        trace = trace._replace(assumptions=[*notes, *trace.assumptions])
        covers = sorted(self.trials.covered(step))
        sizes = variations.sizes(step.subject)
        return Result(name, anchor, scenario, None, trace, covers, sizes=sizes, code=step.subject.code)

    def _report(self, result: Result) -> None:
        self.settled.update(result.covers, [result.anchor])
        if result.failure is not None and result.failure.file is None:
            lines = {definition.name: definition.line for definition in self.definitions}
            line = result.scenario.line or lines.get(result.anchor)
            result = result._replace(failure=result.failure._replace(file=self.context.home.path, line=line))
        draft = next((at for at, trace in enumerate(self._drafted) if trace is result.trace), None)
        self.runtime.channel.send(
            "result", result=result if draft is None else result._replace(trace=None), draft=draft
        )

    def reads(self) -> Reads:
        with disk.aside():
            loaded = {path: stamp(path) for path in self.context.sources.files if path not in disk.reads}
        return Reads({**disk.reads, **loaded}).with_those_of(self.texts.reads)


def handle(runtime: Runtime, request: wire.Message) -> dict[str, Any]:
    if runtime.has_imported(list(request["buffers"])):
        return {"outdated": True}
    simulation = Simulation(request["options"].gpu)
    simulation.process.cluster = request["options"].cluster
    simulation.is_stopped = runtime.channel.cancelled.is_set
    runtime.leaving.push(simulation.process.leaving)
    job, answer = Job(runtime, request, simulation), dict[str, Any]()
    try:
        with modes.simulating(simulation):
            job.run()
    except Stopped:
        return {}
    except CannotReload:
        answer["reloads"] = False
    except _Spent as spent:
        answer["next"] = spent.args[0]
    return {
        **answer,
        "reads": job.reads(),
        "opened": [p for p, was in disk.reads.items() if isinstance(was, str)],
    }
