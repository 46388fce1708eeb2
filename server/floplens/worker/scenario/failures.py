"""Says what went wrong, and on which of the user's lines."""

import os
import traceback
from collections.abc import Callable
from typing import NamedTuple

from floplens.protocol.results import Failure, Related, Repair
from floplens.protocol.trace import Trace
from floplens.render import units
from floplens.worker.tracing.assumptions import EndlessLoop
from floplens.worker.tracing.failed_calls import FailedCall, Operand, failed_calls
from floplens.worker.tracing.recording import TooManyOperators

MAX_MESSAGE_CHARACTERS = 600


class Mismatch(NamedTuple):
    """An operand whose size on one axis is not the one that a weight calls for."""

    operand: Operand
    axis: int
    expected: int
    what: str

    @property
    def got(self) -> int:
        return self.operand.shape[self.axis]


def mismatch(call: FailedCall) -> Mismatch | None:
    """Reads it from the operands' shapes, so that it does not depend on the wording of torch's errors."""
    name, operands = call.name, call.operands
    if len(operands) < 2 or not operands[0].shape or not operands[1].shape:
        return None
    source, weight = operands[0], operands[1].shape
    found = None
    if name == "linear":
        found = Mismatch(source, -1, weight[-1], "features")
    elif name.startswith("conv") and len(weight) - 1 <= len(source.shape) <= len(weight):
        groups = next((value for value in reversed(call.plain) if isinstance(value, int)), 1)
        expected = weight[0] if "transpose" in name else weight[1] * groups
        found = Mismatch(source, 1 - len(weight), expected, "channels")
    elif name in ("batch_norm", "instance_norm", "group_norm", "prelu") and len(source.shape) > 1:
        found = Mismatch(source, 1, weight[0], "channels")
    elif name in ("layer_norm", "rms_norm"):
        found = Mismatch(source, -1, weight[-1], "features")
    return found if found and found.got != found.expected else None


def plain_message(error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name:
        return f"The model needs the package `{error.name}`, which is not installed in this interpreter"
    if isinstance(error, SystemExit):
        return f"The code called sys.exit({'' if error.code is None else repr(error.code)})"
    if isinstance(error, EOFError):
        return "The code waits for input, and nobody can give it any"
    if isinstance(error, MemoryError):
        return "The code allocated more memory than counting allows"
    try:
        text = (error.msg if isinstance(error, SyntaxError) else str(error)).strip()
    except Exception:
        text = ""
    if len(text) > MAX_MESSAGE_CHARACTERS:
        text = text[:MAX_MESSAGE_CHARACTERS] + "…"
    if isinstance(error, (TooManyOperators, EndlessLoop)):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _blame(error: BaseException, is_users: Callable[[str], bool]) -> list[tuple[str, int]]:
    """The user's lines that led to it, innermost last."""
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename and os.path.exists(error.filename):
        return [*(place for place in places if is_users(place[0])), (error.filename, error.lineno or 1)]
    found = [place for place in places if is_users(place[0])]
    return found or (_blame(error.__cause__, is_users) if error.__cause__ else [])


def _origin(trace: Trace, operand: Operand) -> Related | None:
    site = trace.rows.site[operand.row] if 0 <= operand.row < len(trace.rows.site) else -1
    line = trace.line_of(site)
    return line and Related(*line, f"{units.shape(operand.shape)} comes from here")


def describe(error: BaseException, trace: Trace | None, is_users: Callable[[str], bool]) -> Failure:
    lines = _blame(error, is_users)
    file, line = lines[-1] if lines else (None, None)
    message = plain_message(error)
    calls = failed_calls(error)
    related: list[Related | None] = []
    repair = None
    if calls and trace is not None and not isinstance(error, PermissionError):
        call, wrong = calls[-1], mismatch(calls[-1])
        number = getattr(error, "floplens_layer", 0)
        layer = trace.layers[number] if number < len(trace.layers) else trace.layers[0]
        leaf = not layer.children or layer.type == "MultiheadAttention"
        name = f"{layer.path} ({layer.description})" if layer.path else layer.description
        given = [operand for operand in call.operands if not operand.weight] or call.operands
        related += [_origin(trace, operand) for operand in given[:3]]
        if wrong is not None:
            subject = name if leaf else call.name
            got = f"{wrong.got} in {units.shape(wrong.operand.shape)}"
            message = f"{subject} expects {wrong.expected} {wrong.what}, but got {got}"
        elif given:
            shapes = " and ".join(units.shape(operand.shape) for operand in given[:3])
            message = (
                f"{name if leaf and layer.path else call.name.strip('_')} cannot take {shapes}. {message}"
            )
        if leaf and layer.made_at:
            made = trace.files[layer.made_at[0][0]], layer.made_at[0][1]
            related.append(Related(*made, f"{layer.description} is defined here"))
            if wrong is not None:
                repair = Repair(*made, layer.type, wrong.expected, wrong.got)
    return Failure(
        message,
        file,
        line,
        [r for r in dict.fromkeys(related) if r],
        lines[:-1][-8:],
        repair,
        exception=type(error).__name__,
    )
