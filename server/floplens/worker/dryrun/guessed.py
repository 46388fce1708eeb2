"""Where a script's data is absent, trains the model and optimizer that it has built on a batch of our own."""

import linecache
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import nn

from floplens.protocol import wire
from floplens.protocol.trace import Line
from floplens.source.evidence import NO_USE
from floplens.source.project import home_of
from floplens.source.scenario import GUESSED, Scenario
from floplens.worker.dryrun.watch import Watch
from floplens.worker.guess.calling import Caller
from floplens.worker.guess.sizes import Sizes
from floplens.worker.guess.trial import Trials
from floplens.worker.process.runtime import Runtime
from floplens.worker.scenario import variations
from floplens.worker.scenario.context import Context
from floplens.worker.scenario.subject import Subject
from floplens.worker.tracing import private
from floplens.worker.tracing.inventory import Scope
from floplens.worker.tracing.simulation import Simulation

USUAL_BATCH = 32
SEARCH_WORK = 80_000
MAX_STEPS = 12
_BATCH = re.compile(r"(per_device_)?(train_|micro_)?(batch(_?size)?|bs|bsz)", re.IGNORECASE)
_LENGTH = re.compile(r"block_size|bptt|(max_)?(seq(uence)?|context)_len(gth)?|max_length", re.IGNORECASE)
_HOLDERS = ("Namespace", "Config", "Arguments", "Args")


class _Built(Context):
    """Its only name is `model`, and nothing of it can be loaded anew."""

    def clean(self) -> None:
        pass


def largest_model(watch: Watch) -> nn.Module | None:
    models = watch.progress.models
    with private.without_modes():
        models.mark_weights()
        whole = [module for module in models.living.values() if "_modules" in vars(module)]
        sizes = {id(m): sum(p.numel() for p in m.parameters()) for m in whole if models.owner_of(m) is m}
    return models.living[max(sizes, key=sizes.__getitem__)] if any(sizes.values()) else None


class Hints:
    """What the script says of its batch."""

    def __init__(self) -> None:
        self.batch: int | None = None
        self.length: int | None = None
        """Not from `sizes`, which may be the longest that a model's config allows."""
        self.sizes = Sizes()

    def look(self, scope: Scope, skipped: Iterable[Line]) -> None:
        """At the script's variables as they are now, and at the statements that have failed."""
        frames = (
            frame for frame, _ in traceback.walk_stack(None) if scope.has_file(frame.f_code.co_filename)
        )
        scopes = [*(frame.f_locals for frame in frames), vars(sys.modules["__main__"])]
        for names in scopes:
            self.sizes.of_variables(names)
        sizes = [(name, value) for name, value in _named_values(scopes) if type(value) is int and value > 0]
        code = "".join(line for file, at in skipped for line in linecache.getlines(file)[at - 1 : at + 3])
        sizes += [("batch_size", int(written)) for written in re.findall(r"batch_size *= *(\d+)", code)]
        self.batch = next((size for name, size in sizes if _BATCH.fullmatch(name)), self.batch)
        self.length = next((size for name, size in sizes if _LENGTH.fullmatch(name)), self.length)


def _named_values(scopes: Iterable[Mapping[str, Any]]) -> Iterator[tuple[str, Any]]:
    """The variables and their fields, as those of parsed arguments."""
    for name, value in [item for names in scopes for item in names.items()]:
        yield name, value
        if isinstance(value, dict) or type(value).__name__.endswith(_HOLDERS):
            fields = value if hasattr(value, "items") else getattr(value, "__dict__", {})
            keys = (key for key in list(fields) if _BATCH.fullmatch(str(key)) or _LENGTH.fullmatch(str(key)))
            yield from ((key, fields[key]) for key in keys)


def find_input(
    runtime: Runtime,
    request: wire.Message,
    simulation: Simulation,
    scope: Scope,
    model: nn.Module,
    known: Hints,
) -> Callable[[], Subject]:
    """A function that makes a batch. Raises what the likeliest input does."""
    options = request["options"]._replace(train=True)
    own = {**request, "home": home_of(request["launch"].path), "acting": (), "options": options}
    context = _Built(runtime, own, simulation)
    context.module = ModuleType("script")
    vars(context.module)["model"] = model
    trials = Trials(context, simulation)
    trials.scope = scope
    trials.allow(SEARCH_WORK)
    sizes = {
        name: own for name, own in known.sizes.found.items() if name != "seq_len" or own == [known.length]
    }
    found = Caller(trials, Scenario("model", origin=GUESSED), model, NO_USE._replace(sizes=sizes)).find(())
    if found.error is not None:
        raise found.error

    def make() -> Subject:
        subject = context.names().subject(found.scenario, model)
        if known.length and "length" in variations.sizes(subject):
            variations.resize(subject, "length", known.length)
        variations.resize(subject, "batch", known.batch or USUAL_BATCH)
        return subject

    return make


def train(watch: Watch, make: Callable[[], Subject], optimizer: torch.optim.Optimizer) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def closure(subject: Subject) -> Any:
        optimizer.zero_grad()
        loss = subject.loss_of(subject.call())
        loss.backward()
        return loss.detach()

    for _ in range(MAX_STEPS):
        subject = make()
        subject.model.to(device).train()
        subject.map_inputs(lambda tensor: tensor.to(device))
        optimizer.step(partial(closure, subject))
        if watch.progress.is_over:
            return
