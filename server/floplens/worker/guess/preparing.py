"""Makes what the author's script does to a model, and the autocast around its call, part of a scenario."""

import os
import re
from contextlib import suppress

import torch
from torch import nn

from floplens.source import text
from floplens.source.evidence import Use
from floplens.source.inlining import HOLE
from floplens.source.scenario import Scenario, Source
from floplens.worker.load.watchdog import IsScript
from floplens.worker.scenario.context import Context
from floplens.worker.scenario.evaluation import Names
from floplens.worker.scenario.failures import plain_message
from floplens.worker.tracing.simulation import NeedsValues

_GLOBAL_ELSEWHERE = re.compile(r"import_module\('[\w.]+'\)\.\w+\b(?![.(\[])")
AMP = {torch.bfloat16: "amp-bf16", torch.float16: "amp-fp16"}
_UNKNOWN = "one of its values could not be followed"


def written_out(code: str, names: Names) -> str:
    """With the plain values of other files' globals in the place of their names."""

    def value_of(match: re.Match[str]) -> str:
        with suppress(Exception, SystemExit):
            value = names.evaluate(match[0])
            if type(value) in (int, float, bool, str, type(None)) and len(repr(value)) < 60:
                return repr(value)
        return match[0]

    return _GLOBAL_ELSEWHERE.sub(value_of, code)


def _skipped(step: Source, reason: str, context: Context) -> Source:
    where = f"{text.line_name(step.file, step.line, context.buffers)} of {os.path.basename(step.file)}"
    return step._replace(text=f"What {where} does to the model was skipped: {reason}")


def _precision_in(region: str, names: Names) -> str | None:
    with names.evaluate(region):
        devices = filter(torch.is_autocast_enabled, ("cuda", "cpu"))
        return next((AMP.get(torch.get_autocast_dtype(device)) for device in devices), None)


def prepared(context: Context, scenario: Scenario, model: nn.Module, use: Use) -> tuple[Scenario, nn.Module]:
    """Set-up that the user has written takes the place of the author's."""
    names, setup, notes = context.names(scenario.within), list(scenario.setup), list(scenario.notes)
    for step in () if setup else use.steps:
        if HOLE in step.text:
            notes.append(_skipped(step, _UNKNOWN, context))
            continue
        try:
            with context.watching(has_model=True):
                model = names.set_up(model, code := written_out(step.text, names))
            setup.append(code)
        except IsScript:
            break
        except NeedsValues:
            setup.append(step.text)
        except (Exception, SystemExit) as error:
            notes.append(_skipped(step, plain_message(error).partition("\n")[0], context))
    precision = scenario.precision or use.precision
    if use.autocast is not None and precision is None:
        try:
            precision = _precision_in(use.autocast.text, names)
        except Exception as error:
            notes.append(
                _skipped(
                    use.autocast, _UNKNOWN if HOLE in use.autocast.text else plain_message(error), context
                )
            )
    return scenario._replace(setup=tuple(setup), precision=precision, notes=notes, sources=use.sources), model
