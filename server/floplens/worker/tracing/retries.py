"""Runs a model until the values that its code asks for have the best answers that we can give."""

import random
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch

from floplens.options import Options
from floplens.records import Assumption, Trace
from floplens.worker.subject import Subject
from floplens.worker.tracing.assumptions import Spot
from floplens.worker.tracing.modes import failed_calls
from floplens.worker.tracing.simulation import EVERYTHING, GENEROUS, SMALL, NeedsValues, Simulation
from floplens.worker.tracing.step import Scope, Step

MAX_REAL_BYTES = 2**28
MAX_REAL_FLOPS = 10**10
"""Up to these, a model whose sizes depend on its data is run for real, with seeded weights and input."""
MAX_REVERSALS = 12


class Outcome(NamedTuple):
    step: Step | None
    """None if the model or its input could not be built."""
    error: BaseException | None
    trace: Trace | None = None


def seed() -> None:
    torch.default_generator.manual_seed(0)
    random.seed(0)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(0)


def _once(simulation: Simulation, make: Callable[[], Subject], options: Options, scope: Scope) -> Outcome:
    while True:
        simulation.oracle.forget()
        simulation.pure_names.clear()
        simulation.set_realism(simulation.realism)
        seed()
        try:
            try:
                subject = make()
                subject.prepare(options)
            except (Exception, SystemExit) as error:
                return Outcome(None, error)
            step = Step(simulation, subject, options, scope).run()
            if step.error is None and step.grew():
                step = Step(simulation, subject, options, scope).run()
            return Outcome(step, step.error)
        except NeedsValues:
            simulation.set_realism(GENEROUS)


def _failed_at(error: BaseException | None) -> object:
    last = error and error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return last and (type(error), last.tb_frame.f_code, last.tb_lineno)


def settle(simulation: Simulation, make: Callable[[], Subject], options: Options, scope: Scope) -> Outcome:
    """Runs on shapes. Where an assumed answer makes the code fail, it gives the other one."""
    oracle = simulation.oracle
    outcome = _once(simulation, make, options, scope)
    tried: set[Spot] = set()
    while outcome.error is not None and len(tried) < MAX_REVERSALS:
        recent = list(dict.fromkeys(answer.spot for answer in reversed(oracle.answers)))[:3]
        if failed_calls(outcome.error):
            # Taking another branch would only hide a shape error, but another number may mend it.
            recent = [spot for spot in recent if (spot, False) in oracle.answers]
        spot = next((spot for spot in recent if spot not in tried), None)
        if spot is None:
            break
        tried.add(spot)
        answers = list(oracle.answers)
        oracle.reversed.add(spot)
        other = _once(simulation, make, options, scope)
        if _failed_at(other.error) == _failed_at(outcome.error):
            oracle.reversed.remove(spot)
            oracle.answers[:] = answers
        else:
            outcome = other
    return outcome


def count(simulation: Simulation, make: Callable[[], Subject], options: Options, scope: Scope) -> Outcome:
    """`make` is called once for each try, and must build a fresh model and input."""
    simulation.oracle.reversed.clear()
    simulation.set_realism(SMALL)
    notes = dict(simulation.notes)
    try:
        outcome = settle(simulation, make, options, scope)
        if outcome.step is not None and outcome.step.may_have_leaked():
            outcome = settle(simulation, make, options, scope)
        if outcome.step is None:
            return outcome
        trace = outcome.step.trace()
        answers = simulation.oracle.answers
        if answers and (outcome.error or not all(a.is_condition for a in answers)) and _is_small(trace):
            simulation.notes = dict(notes)
            simulation.set_realism(EVERYTHING)
            simulation.oracle.reversed.clear()
            real = _once(simulation, make, options, scope)
            if real.step is not None and real.error is None:
                message = "This depends on the data. The figures come from one real run with seeded values."
                return real._replace(trace=_noting(real.step.trace(), trace, message))
        return outcome._replace(trace=trace)
    finally:
        simulation.notes = notes
        simulation.set_realism(SMALL)


def _is_small(trace: Trace) -> bool:
    flops = sum(trace.kernels[number].work.flops for number in trace.rows.kernel)
    return trace.memory.peak_bytes <= MAX_REAL_BYTES and flops <= MAX_REAL_FLOPS


def _noting(real: Trace, assumed: Trace, message: str) -> Trace:
    """Marks in the real run's trace the lines on which the run on shapes had to assume something."""
    sites = [
        assumed.sites[a.site] if a.site >= 0 else None for a in assumed.assumptions if "the data" in a.message
    ]
    lines = {(assumed.files[site.file], site.line) for site in sites if site}
    marked = [at for at, site in enumerate(real.sites) if (real.files[site.file], site.line) in lines]
    return real._replace(assumptions=[*real.assumptions, *(Assumption(at, message) for at in marked or [-1])])
