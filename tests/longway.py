"""Traces a model with and without the shortcuts: the replay cache and the rules for shapes."""

import os
from contextlib import ExitStack

import pytest

from floplens.config.options import Options
from floplens.hardware.datasheets import DEVICES
from floplens.worker.machine import modes, patches, patching
from floplens.worker.scenario import retries
from floplens.worker.scenario.subject import Subject
from floplens.worker.tracing import private, shape_cache, shape_rules
from floplens.worker.tracing.inventory import Scope
from floplens.worker.tracing.simulation import Simulation

EVERYTHING = Scope(
    lambda path: "floplens" not in path and f"{os.sep}torch{os.sep}" not in path and "longway" not in path,
    bool,
)


def trace(make, target="a100", **options):
    """`make` returns the model and its inputs. A dict after them holds those that go by name."""

    def subject():
        model, *inputs = make()
        by_name = inputs.pop() if inputs and isinstance(inputs[-1], dict) else {}
        return Subject(model, tuple(inputs), by_name)

    gpu = DEVICES[target].gpu if target != "cpu" else None
    with ExitStack() as undo:
        patching.apply(undo, [*patches.GPU, *patches.TRACING, *patches.EAGER, *patches.GUEST])
        with modes.simulating(Simulation(gpu)) as simulation:
            outcome = retries.count(simulation, subject, Options(gpu=gpu, **options), EVERYTHING)
    if outcome.error:
        raise outcome.error
    return outcome.trace


def comparable(found):
    columns = found.rows._replace(
        kernel=[found.kernels[number] for number in found.rows.kernel],
        reads=[sorted(each) for each in found.rows.reads],
        writes=[sorted(each) for each in found.rows.writes],
    )
    return found._replace(kernels=None, rows=list(zip(*columns, strict=True)))._asdict()


def check_shortcuts(make, **options):
    traces = []
    for at in range(3):  # the long way, learning, and with all of it known
        with pytest.MonkeyPatch.context() as changes:
            if at < 2:
                shape_cache.forget()
                shape_cache.export_learned()
            elif learned := shape_cache.export_learned():
                shape_cache.import_learned(learned)  # as the next worker gets them
            if at == 0:
                changes.setattr(private, "is_plain", lambda: False)
                changes.setattr(shape_cache, "RULES", shape_rules.CORRECTIONS)
            traces.append(comparable(trace(make, **options)))
    for name, expected in traces[0].items():
        for quick in traces[1:]:
            assert quick[name] == expected, name
