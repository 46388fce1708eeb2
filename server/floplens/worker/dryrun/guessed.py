"""Trains the model and the optimizer that a script has built, on a batch of our own, where its data is absent."""

import re
import sys
import traceback
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import nn

from floplens.protocol import wire
from floplens.source.project import home_of
from floplens.source.scenario import GUESSED, Scenario
from floplens.worker.dryrun.watch import Watch
from floplens.worker.guess.calling import Caller
from floplens.worker.guess.trial import Trials
from floplens.worker.process.runtime import Runtime
from floplens.worker.scenario import variations
from floplens.worker.scenario.context import Context
from floplens.worker.scenario.subject import Subject
from floplens.worker.tracing import private
from floplens.worker.tracing.inventory import Scope
from floplens.worker.tracing.simulation import Simulation

USUAL_BATCH = 32
SEARCH_S = 10.0
MAX_STEPS = 12
_BATCH = re.compile(r"(per_device_)?(train_|micro_)?(batch(_?size)?|bs|bsz)", re.IGNORECASE)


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


def _named_values(scope: Scope) -> Iterator[tuple[str, Any]]:
    """The script's variables and their fields, as those of its parsed arguments."""
    frames = [frame for frame, _ in traceback.walk_stack(None) if scope.has_file(frame.f_code.co_filename)]
    for names in (*(frame.f_locals for frame in frames), vars(sys.modules["__main__"])):
        for name, value in list(names.items()):
            yield name, value
            if isinstance(value, dict) or type(value).__name__.endswith(("Namespace", "Config", "Arguments", "Args")):
                fields = value if hasattr(value, "items") else getattr(value, "__dict__", {})
                yield from ((key, fields[key]) for key in list(fields) if isinstance(key, str) and _BATCH.fullmatch(key))


def batch_size(scope: Scope) -> tuple[int, str]:
    """And the name under which the script has it, if it does."""
    named = ((value, name) for name, value in _named_values(scope) if type(value) is int and value > 0)
    return next(((value, name) for value, name in named if _BATCH.fullmatch(name)), (USUAL_BATCH, ""))


def find_input(runtime: Runtime, request: wire.Message, simulation: Simulation, scope: Scope, model: nn.Module) -> Any:
    """A function that makes the model's input at a given batch size. Raises what the likeliest input does."""
    options = request["options"]._replace(train=True)
    context = _Built(runtime, {**request, "home": home_of(request["path"]), "acting": (), "options": options}, simulation)
    context.module = ModuleType("script")
    vars(context.module)["model"] = model
    trials = Trials(context, simulation)
    trials.scope = scope
    trials.allow(SEARCH_S)
    found = Caller(trials, Scenario("model", origin=GUESSED), model).find([])
    if isinstance(found.error, BaseException):
        raise found.error

    def make(batch: int) -> Subject:
        subject = context.names().subject(found.scenario, model)
        variations.apply(subject, "batch", batch)
        return subject

    return make


def train(watch: Watch, make: Any, batch: int, optimizer: torch.optim.Optimizer) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for _ in range(MAX_STEPS):
        subject = make(batch)
        subject.model.to(device).train()
        subject.map_inputs(lambda tensor: tensor.to(device))
        optimizer.zero_grad()
        subject.loss_of(subject.call()).backward()
        optimizer.step()
        if watch.progress.is_over:
            return
