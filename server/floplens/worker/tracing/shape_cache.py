"""The shape cache: what an operator returns and costs for operands of given shapes.

Meta kernels are mostly Python and slow, so each signature meets one only once, within a trace and
across edits.
"""

import base64
import pickle
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from floplens.config.formulas import FORMULAS
from floplens.protocol.trace import Kernel
from floplens.worker.formulas.operands import tensors_in
from floplens.worker.tracing import private
from floplens.worker.tracing.operators import Operator
from floplens.worker.tracing.phantom import Layout, layout_of
from floplens.worker.tracing.shape_rules import RULES

MAX_ENTRIES = 20_000
MAX_PROBE_BYTES = 2**28
"""An operator with no meta kernel runs on zeros to show its shapes, if its operands are no larger."""

# Their meta kernels promote types that the real ones refuse to mix.
_ONE_DTYPE = frozenset(("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "convolution"))


class Fresh(NamedTuple):
    """A result in new storage, or with `operand` an `out=` operand that grows to this size."""

    layout: Layout
    operand: int = -1


class Same(NamedTuple):
    """A result that is one of the tensor operands, counted from the left."""

    operand: int


class Shapes(NamedTuple):
    result: Any
    """The result, with a Fresh or a Same for each tensor."""
    kernel: Kernel
    float_bytes: int
    other_bytes: int
    """The largest new result of floating type, and of another."""


SHAPES: dict[Hashable, Shapes] = {}
REPLAYS: dict[Hashable, Any] = {}
"""See `replay.py`. An empty one marks a call that cannot have any."""
_learned: dict[Hashable, Shapes] = {}
_learned_replays: dict[Hashable, Any] = {}
_of_the_project: list[Hashable] = []
TABLES = (SHAPES, REPLAYS)


def forget() -> None:
    SHAPES.clear()
    REPLAYS.clear()


def keep_only_learned() -> None:
    """Forgets the shapes that an edit could change. Call it before any other count in this process."""
    while _of_the_project:
        SHAPES.pop(_of_the_project.pop(), None)
    if len(SHAPES) + len(REPLAYS) > MAX_ENTRIES:
        forget()


def learn_replay(key: Hashable, replay: Any) -> None:
    REPLAYS[key] = _learned_replays[key] = replay


def export_learned() -> str:
    """What was learned since the last call, for a later worker."""
    both = _learned, _learned_replays
    try:
        return base64.b64encode(pickle.dumps(both)).decode() if any(both) else ""
    except (pickle.PicklingError, TypeError):
        return ""
    finally:
        _learned.clear()
        _learned_replays.clear()


def import_learned(text: str) -> None:
    if len(SHAPES) + len(REPLAYS) > MAX_ENTRIES:
        forget()
    learned, replays = pickle.loads(base64.b64decode(text))
    SHAPES.update(learned)
    REPLAYS.update(replays)


def _convert(value: Any, device: str, made: list[Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensor = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)
        if device == "cpu":
            private.clear(tensor.untyped_storage())
        made.append(tensor)
        return tensor
    if isinstance(value, (list, tuple)):
        return [_convert(item, device, made) for item in value]
    if isinstance(value, torch.Generator):
        return None
    return torch.device(device) if isinstance(value, torch.device) else value


def _run_on(device: str, operator: Operator, args: Any, kwargs: Any) -> tuple[Any, Any, list[Tensor], Any]:
    made: list[Tensor] = []
    args = _convert(args, device, made)
    kwargs = {name: _convert(value, device, made) for name, value in kwargs.items()}
    if "device" in operator.names[len(args) :]:
        kwargs["device"] = torch.device(device)
    kwargs.pop("pin_memory", None)
    rule = RULES.get(operator.key)
    result = rule(*args, **kwargs) if rule else None
    return args, kwargs, made, operator.function(*args, **kwargs) if result is None else result


def _lacks_meta_kernel(error: Exception) -> bool:
    # torch raises a plain RuntimeError for a custom_op without a fake kernel, and for `item()` on meta.
    text = str(error).lower()
    return (
        isinstance(error, NotImplementedError)
        or "fake impl" in text
        or "fake kernel" in text
        or "meta tensor" in text
    )


def _describe(value: Any, made: list[Tensor], given: list[Tensor], fresh: list[Fresh]) -> Any:
    if isinstance(value, (list, tuple)):
        items = [_describe(item, made, given, fresh) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if not isinstance(value, Tensor):
        return value
    operand = next((position for position, tensor in enumerate(made) if tensor is value), -1)
    if operand >= 0 and value.shape == given[operand].shape:
        return Same(operand)
    fresh.append(Fresh(layout_of(value), operand))
    return fresh[-1]


def learn(
    key: Hashable, operator: Operator, args: Any, kwargs: Any, weights: list[bool], facts: Any
) -> Shapes:
    given = list(tensors_in([args, list(kwargs.values())]))
    if (
        operator.name in _ONE_DTYPE
        and len({tensor.dtype for tensor in given}) > 1
        and "out_dtype" not in operator.names
    ):
        types = " and ".join(dict.fromkeys(str(tensor.dtype).removeprefix("torch.") for tensor in given))
        raise RuntimeError(f"the operands must have the same dtype, but got {types}")
    try:
        args, kwargs, made, result = _run_on("meta", operator, args, kwargs)
    except (NotImplementedError, RuntimeError) as error:
        if not _lacks_meta_kernel(error):
            raise
        if sum(layout_of(tensor).nbytes for tensor in given) > MAX_PROBE_BYTES:
            raise NotImplementedError(
                f"{operator.function} cannot tell its result's shape without running, and its operands are "
                "too large to run. Give it a fake kernel with torch.library.register_fake"
            ) from None
        args, kwargs, made, result = _run_on("cpu", operator, args, kwargs)
    marked = {id(tensor) for tensor, weight in zip(made, weights, strict=True) if weight}
    kernel = operator.kernel(args, kwargs, result, marked, facts)
    fresh: list[Fresh] = []
    described = _describe(result, made, given, fresh)
    largest = {True: 0, False: 0}
    for layout in (each.layout for each in fresh):
        is_float = layout.dtype.is_floating_point or layout.dtype.is_complex
        largest[is_float] = max(largest[is_float], layout.nbytes)
    shapes = SHAPES[key] = Shapes(described, kernel, largest[True], largest[False])
    if operator.builtin and operator.qualified_name not in FORMULAS:
        _learned[key] = shapes
    else:
        _of_the_project.append(key)
    return shapes
