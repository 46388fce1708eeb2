"""Traces a model with and without the shortcuts: recipes, blueprints, closed layers and rules for shapes."""

import pytest

from floplens.options import Options
from floplens.worker import private
from floplens.worker.subject import Subject
from floplens.worker.tracing import closed, modes, plans, retries, shapes
from floplens.worker.tracing.simulation import Simulation
from floplens.worker.tracing.step import Scope

EVERYTHING = Scope(
    lambda path: "floplens" not in path and "/torch/" not in path and "longway" not in path, bool
)


def trace(make, options):
    def subject():
        model, *inputs = make()
        return Subject(model, tuple(inputs), {})

    with modes.install(), modes.simulating(Simulation(options.on_gpu)) as simulation:
        outcome = retries.count(simulation, subject, options, EVERYTHING)
    if outcome.error:
        raise outcome.error
    found = outcome.trace
    rows = list(zip([found.kernels[number] for number in found.rows.kernel], *found.rows[1:], strict=True))
    sites = [site._replace(parameters=sorted(site.parameters)) for site in found.sites]
    return found._replace(kernels=None, rows=rows, sites=sites)._asdict()


def check_shortcuts(make, **options):
    """`make` returns the model and its inputs."""
    traces = []
    for at in range(4):  # the long way, learning functions, learning layers, and with all of them known
        with pytest.MonkeyPatch.context() as changes:
            if at < 2:
                plans.forget()
                plans.export_learned()
            elif learned := plans.export_learned():
                plans.import_learned(learned)  # as the next worker gets them
            if at == 0:
                changes.setattr(private, "is_plain", lambda: False)
                changes.setattr(closed, "of", lambda cls: None)
                changes.setattr(plans, "RULES", shapes.CORRECTIONS)
            traces.append(trace(make, Options(**options)))
    for name, expected in traces[0].items():
        for quick in traces[1:]:
            assert quick[name] == expected, name
