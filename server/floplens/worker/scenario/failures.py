"""Says what went wrong, and on which of the user's lines."""

import os
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple

from floplens.protocol.results import Failure, Related, Repair
from floplens.protocol.trace import Call, Trace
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
        if (package := error.name.partition(".")[0]) != error.name and package in sys.modules:
            return f"The code needs `{error.name}`, which this `{package}` does not have"
        return f"The code needs the package `{error.name}`, which is not installed in this interpreter"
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


def _steps_until(trace: Trace, last: int) -> list[Call]:
    """The calls that an `nn.Sequential` has made up to this one, those of nested ones included."""

    def chain(call: Call) -> int | None:
        found = None
        while call.parent >= 0 and trace.layers[trace.calls[call.parent].layer].builtin == "Sequential":
            found, call = call.parent, trace.calls[call.parent]
        return found

    if not 0 <= last < len(trace.calls) or (own := chain(trace.calls[last])) is None:
        return []
    calls = trace.calls[own + 1 : last + 1]
    return [call for call in calls if chain(call) == own and trace.layers[call.layer].builtin != "Sequential"]


def _origin(trace: Trace, operand: Operand, failed_layer: int, axis: int | None) -> Related | None:
    """The layers of an `nn.Sequential` all run on one line, so there it is the one that set the size."""

    def size(shapes: Sequence[Sequence[int]]) -> object:
        shape = tuple(shapes[0]) if shapes else ()
        return shape if axis is None else (len(shape), shape[axis:][:1])

    shape, is_made = units.shape(operand.shape), 0 <= operand.row < len(trace.rows.site)
    failed = max((at for at, call in enumerate(trace.calls) if call.layer == failed_layer), default=-1)
    steps = _steps_until(trace, failed)[:-1]
    for call in reversed(steps or _steps_until(trace, trace.rows.call[operand.row] if is_made else -1)):
        layer = trace.layers[call.layer]
        if size(call.outputs) != size([operand.shape]) or not layer.made_at:
            break
        if size(call.inputs) != size(call.outputs):
            (file, line), name = layer.made_at[0], f"{layer.path} ({layer.description})"
            change = " into ".join(units.shapes(side, 1) for side in (call.inputs, call.outputs))
            return Related(trace.files[file], line, f"{shape} comes from {name}, which turns {change}")
    place = trace.line_of(trace.rows.site[operand.row] if is_made else -1)
    return place and Related(*place, f"{shape} comes from here")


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
        axes = {wrong.operand: wrong.axis} if wrong else {}
        related += [_origin(trace, operand, number, axes.get(operand)) for operand in given[:3]]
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
