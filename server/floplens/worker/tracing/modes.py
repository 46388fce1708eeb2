"""Puts a simulation between the user's code and torch."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from floplens.worker import devices, private, wrappers
from floplens.worker.formulas import find
from floplens.worker.formulas.operands import tensors_in
from floplens.worker.patching import patch
from floplens.worker.tracing import (
    autocast,
    blueprints,
    flex,
    fused,
    hooks,
    initialisers,
    irregular,
    repeats,
    threads,
    values,
)
from floplens.worker.tracing.ledger import KNOWN
from floplens.worker.tracing.operators import Operator
from floplens.worker.tracing.recipes import TRIVIAL
from floplens.worker.tracing.recording import VIEW
from floplens.worker.tracing.simulation import NotDense, Simulation, current

_CPU, _META = torch.device("cpu"), torch.device("meta")
FLEX_MODULE = "torch.nn.attention.flex_attention"


def _view(simulation: Simulation, operator: Operator, args: Any, kwargs: Any) -> Any:
    result = operator.function(*args, **kwargs)
    simulation.record(VIEW, result)
    return result


def _constant(simulation: Simulation, operator: Operator, args: Any, kwargs: Any) -> Any:
    """`torch.tensor(...)` makes its result unseen, and then announces it."""
    simulation.keep(args[0], KNOWN)
    return _view(simulation, operator, args, kwargs)


def _unrecorded(simulation: Simulation, operator: Operator, args: Any, kwargs: Any) -> Any:
    return operator.function(*args, **kwargs)


def _primitive(simulation: Simulation, operator: Operator, args: Any, kwargs: Any) -> Any:
    """torch runs these on meta tensors to work out a shape for itself."""
    for_shape = any(tensor.is_meta for tensor in tensors_in(args))
    return (_unrecorded if for_shape else Simulation.compute)(simulation, operator, args, kwargs)


def _classify(function: Any) -> Operator:
    operator = Operator(function)
    if operator.name == "detach" or function.namespace in ("profiler", "prim"):
        operator.run = _unrecorded
    elif function.namespace == "prims":
        operator.run = _primitive
    elif operator.name == "lift_fresh":
        operator.run = _constant
    elif private.is_composite(function):
        # Only inference mode lets these through whole.
        whole = fused.kernel(function)
        operator.run = lambda simulation, _, args, kwargs: _within(simulation, whole, args, kwargs)
    elif operator.is_view:
        operator.run = _view
    elif operator.name in irregular.MAKERS or function.namespace == "quantized":
        operator.run = irregular.run
    elif operator.name in values.HANDLERS:
        operator.run = values.HANDLERS[operator.name]
    elif not operator.returns_tensors and not operator.mutated and operator.builtin and not find(function):
        operator.run = _unrecorded  # a question about metadata
    else:
        operator.run = Simulation.compute
    return operator


def _within(simulation: Simulation, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with _Operators(simulation):
        return function(*args, **kwargs)


_OPERATORS: dict[Any, Operator] = {}
_REPEATABLE = (Simulation.compute, _view, _constant)


class Operand(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    weight: bool
    row: int
    """That made its storage, or -1."""
    sources: int


class FailedCall(NamedTuple):
    name: str
    operands: list[Operand]
    plain: list[Any]
    """The numbers and lists of numbers among its arguments."""


def _note_call(simulation: Simulation, error: BaseException, name: str, args: Any) -> None:
    """Leaves the failed call on the error, after those that it made."""
    operands = []
    with private.without_modes():
        for tensor in tensors_in(args):
            blocks = (
                [] if tensor.is_nested or private.transforms_active() else simulation.ledger.all_of(tensor)
            )
            if blocks:
                row = blocks[-1].born if blocks[-1].owner is simulation.recording else -1
                operands.append(
                    Operand(tuple(tensor.shape), tensor.dtype, blocks[-1].weight, row, blocks[-1].sources)
                )
    plain = [v for v in args if isinstance(v, (int, list, tuple)) and next(tensors_in(v), None) is None]
    error.__dict__.setdefault("floplens_calls", []).append(FailedCall(name, operands, plain))


def failed_calls(error: BaseException | None) -> list[FailedCall]:
    """Innermost first."""
    return getattr(error, "floplens_calls", [])


class _Operators(private.DispatchMode):
    def __init__(self, simulation: Simulation) -> None:
        super().__init__()
        self.simulation = simulation

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if private.function_modes_on():  # in backward, which no function call of torch's encloses
            with private.without_function_modes():
                return self.__torch_dispatch__(func, types, args, kwargs)
        if types and any(kind is not Tensor and kind is not nn.Parameter for kind in types):
            plain = Tensor.__torch_dispatch__
            if any(kind.__torch_dispatch__ is not plain for kind in types):
                return NotImplemented  # the subclass turns it into operators on plain tensors
        operator = _OPERATORS.get(func)
        if operator is None:
            operator = _OPERATORS[func] = _classify(func)
        simulation, kwargs = self.simulation, kwargs or {}
        simulation.dispatched += 1
        # The user's devices have been redirected, so a move to meta is torch working out a shape for itself.
        if operator.run is _unrecorded or (
            kwargs and operator.name == "_to_copy" and kwargs.get("device") == _META
        ):
            return func(*args, **kwargs)
        if simulation.watch is not None and operator.run not in _REPEATABLE:
            simulation.watch.is_unusual = True
        if simulation.recording is not None:
            simulation.visit = simulation.recording.locate(sys._getframe())
        try:
            try:
                return operator.run(simulation, operator, args, kwargs)
            except NotDense:
                pass
            if simulation.watch is not None:
                simulation.watch.is_unusual = True
            return irregular.run(simulation, operator, args, kwargs)
        except Exception as error:
            _note_call(simulation, error, operator.name, args)
            raise


def _read_all(simulation: Simulation, function: Any, args: Any, kwargs: Any) -> Any:
    """`tolist` and `numpy` read memory without running an operator."""
    tensor = args[0]
    with private.without_dispatch_modes():
        if not simulation.is_real(tensor) and simulation.recording is not None:
            simulation.visit = simulation.recording.locate(sys._getframe())
            simulation.record(values.SYNCHRONISATION, None)
        if not simulation.values_known(tensor):
            if tensor.numel() > values.MAX_STAND_IN_ELEMENTS:
                raise RuntimeError(
                    f"the code reads all {tensor.numel():,} values of a tensor that has only a shape"
                )
            tensor = torch.full(
                tensor.shape, values.assumed_scalar(simulation, tensor.dtype), dtype=tensor.dtype
            )
        if function is not Tensor.tolist and simulation.recording is not None and tensor is not args[0]:
            simulation.assume("Work that is done in NumPy is not counted.")
        return function(tensor, *args[1:], **kwargs)


def _print(simulation: Simulation, function: Any, args: Any, kwargs: Any) -> Any:
    with private.without_dispatch_modes():
        if simulation.is_real(args[0]):
            return function(*args, **kwargs)
    return f"tensor(..., size={tuple(args[0].shape)})"


def _copy(simulation: Simulation, function: Any, args: Any, kwargs: Any) -> Any:
    """`deepcopy` would allocate the whole storage."""
    tensor, memo = args
    if id(tensor) not in memo:
        memo[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return memo[id(tensor)]


def _redirected(simulation: Simulation, function: Any, args: Any, kwargs: Any) -> Any:
    def run(*args: Any, **kwargs: Any) -> Any:
        return repeats.call(simulation, function, args, kwargs)

    return devices.REDIRECTS[function](run, _CPU, args, kwargs)


def _gumbel_softmax(simulation: Simulation, function: Any, args: Any, kwargs: Any) -> Any:
    """A hard sample is a choice of one, which its straight-through sum would hide."""
    result = function(*args, **kwargs)
    if kwargs.get("hard") and not private.transforms_active():
        with private.without_modes(), torch.no_grad():
            values.make_one_hot(simulation, result, kwargs.get("dim", -1))
    return result


def _is_cuda(simulation: Simulation, function: Any, args: Any, kwargs: Any) -> bool:
    """No, which keeps code on its plain PyTorch path, unless the code then fails."""
    asker = sys._getframe(2)
    if simulation.oracle.is_on_gpu(asker):
        simulation.assume("The code insists on a GPU, so the tensor was taken to be on one.")
        return True
    return False


_FUNCTIONS: dict[Any, Callable[[Simulation, Any, Any, Any], Any]] = {
    **dict.fromkeys((Tensor.tolist, Tensor.numpy, Tensor.__array__), _read_all),
    **dict.fromkeys((Tensor.__repr__, Tensor.__format__), _print),
    **initialisers.HANDLERS,
    Tensor.__deepcopy__: _copy,
    nn.functional.gumbel_softmax: _gumbel_softmax,
    Tensor.is_cuda.__get__: _is_cuda,  # type: ignore[attr-defined]
    **dict.fromkeys(devices.REDIRECTS, _redirected),
}


class _Functions(TorchFunctionMode):
    """Sees what never becomes an operator. It also keeps torch's layers off their fused fast paths."""

    def __init__(self, simulation: Simulation) -> None:
        super().__init__()
        self.simulation = simulation

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run: Any = _FUNCTIONS.get(func) or (func not in TRIVIAL and repeats.call)
        try:
            if not kwargs:
                return run(self.simulation, func, args, {}) if run else func(*args)
            if "device" in kwargs or "pin_memory" in kwargs:
                kwargs = devices.redirected(kwargs, _CPU)
            if "generator" in kwargs:
                kwargs = {**kwargs, "generator": None}
            return run(self.simulation, func, args, kwargs) if run else func(*args, **kwargs)
        except Exception as error:
            _note_call(
                self.simulation, error, getattr(func, "__name__", ""), (*args, *(kwargs or {}).values())
            )
            raise


def _straight_to_our_mode(original: Callable[..., Any]) -> Callable[..., Any]:
    """torch's functions that are written in Python call this, which sorts their arguments by type first."""

    @functools.wraps(original)
    def handle(function: Any, relevant: Any, /, *args: Any, **kwargs: Any) -> Any:
        if private.function_modes_on():
            mode = private.pop_function_mode()
            try:
                if type(mode) is _Functions:
                    if (result := mode.__torch_function__(function, (), args, kwargs)) is not NotImplemented:
                        return result
            finally:
                private.push_function_mode(mode)
        return original(function, relevant, *args, **kwargs)

    return handle


def assume(message: str) -> None:
    if current.simulation is not None:
        current.simulation.assume(message)


def install() -> ExitStack:
    """Changes torch so that simulations can run, until the result is closed."""
    with ExitStack() as undo:
        handle = _straight_to_our_mode(torch.overrides.handle_torch_function)
        for module in (torch.overrides, nn.functional):
            patch(undo, module, "handle_torch_function", handle)
        hooks.install(undo)
        blueprints.install(undo)
        fused.install(undo)
        autocast.install(undo)
        devices.install(undo, _CPU)
        wrappers.install(undo, assume)
        threads.install(undo, _entering)
        initialisers.install(undo)
        if FLEX_MODULE in sys.modules:
            flex.install(undo, sys.modules[FLEX_MODULE])
        return undo.pop_all()


@contextmanager
def _entering(simulation: Simulation) -> Iterator[None]:
    current.simulation = simulation
    try:
        with _Functions(simulation), _Operators(simulation):
            yield
    finally:
        current.simulation = None


@contextmanager
def simulating(simulation: Simulation) -> Iterator[Simulation]:
    """Needs `install`."""
    with simulation.undo, _entering(simulation):
        yield simulation


@contextmanager
def suspended() -> Iterator[None]:
    """Runs code for real in the middle of a simulation."""
    simulation, current.simulation = current.simulation, None
    try:
        with private.without_modes():
            yield
    finally:
        current.simulation = simulation
