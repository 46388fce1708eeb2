"""Puts a simulation between the code and torch: a mode for its functions, and one for its operators."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from floplens.protocol.trace import FREE
from floplens.worker.formulas import find
from floplens.worker.formulas.operands import tensors_in
from floplens.worker.machine import collectives, devices, higher_order, kernels, large_groups
from floplens.worker.machine.cuda import running
from floplens.worker.tracing import initialisers, irregular, private, reading, replay, values, views
from floplens.worker.tracing.failed_calls import note_call
from floplens.worker.tracing.operators import Operator
from floplens.worker.tracing.replay_learning import TRIVIAL
from floplens.worker.tracing.simulation import NotDense, Simulation, current
from floplens.worker.tracing.storages import KNOWN, ORDINARY

_META = torch.device("meta")
_ADD = torch.ops.aten.add.Tensor
_WITHOUT_EFFECT = "detach _nested_tensor_size _nested_tensor_strides _nested_tensor_storage_offsets".split()
"""C++ calls the last three where an exception would abort the process."""


# Operators


def _view(simulation: Simulation, operator: Operator, args: Any, kwargs: Any) -> Any:
    result = operator.function(*args, **kwargs)
    if simulation.recording is not None and simulation.line is not None:
        simulation.recording.add_view(simulation.line, result)
    return result


def _constant(simulation: Simulation, operator: Operator, args: Any, kwargs: Any) -> Any:
    """`torch.tensor(...)` makes its result unseen, and then announces it."""
    simulation.keep(args[0], KNOWN)
    simulation.record(FREE, args[0])
    return operator.function(*args, **kwargs)


def _unrecorded(simulation: Simulation, operator: Operator, args: Any, kwargs: Any) -> Any:
    return operator.function(*args, **kwargs)


def _primitive(simulation: Simulation, operator: Operator, args: Any, kwargs: Any) -> Any:
    """torch runs these on meta tensors to work out a shape for itself."""
    for_shape = any(tensor.is_meta for tensor in tensors_in(args))
    return (_unrecorded if for_shape else Simulation.compute)(simulation, operator, args, kwargs)


def _composite(simulation: Simulation, operator: Operator, args: Any, kwargs: Any) -> Any:
    """Only inference mode, tensor subclasses and nested tensors let these through whole."""
    if any(tensor.is_nested for tensor in tensors_in(args)):
        raise NotDense
    with _Operators(simulation):
        return private.run_composite(operator.function, *args, **kwargs)


def _classify(function: Any) -> Operator:
    operator = Operator(function)
    if operator.name in _WITHOUT_EFFECT or function.namespace in ("profiler", "prim"):
        operator.run = _unrecorded
    elif function.namespace == "prims":
        operator.run = _primitive
    elif function.namespace in collectives.NAMESPACES:
        operator.run = collectives.run
    elif operator.name == "lift_fresh":
        operator.run = _constant
    elif private.is_composite(function):
        operator.run = _composite
    elif operator.is_view and not find(function):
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


_OPERATORS: dict[Any, Operator] = {}
_REPEATABLE = (Simulation.compute, _view, _constant)


class _Operators(private.DispatchMode):
    def __init__(self, simulation: Simulation) -> None:
        super().__init__()
        self.simulation = simulation

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if private.function_modes_on():  # in backward, which no function call of torch's encloses
            with private.without_function_modes():
                return self.__torch_dispatch__(func, types, args, kwargs)
        simulation, kwargs = self.simulation, kwargs or {}
        if private.dispatch_mode_count() and private.is_faking():
            return func(*args, **kwargs)
        if types and any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            if (args := large_groups.local_operands(func, args, kwargs)) is None:
                return NotImplemented  # the subclass turns it into operators on plain tensors
        operator = _OPERATORS.get(func)
        if operator is None:
            operator = _OPERATORS[func] = _classify(func)
        device = kwargs.get("device") if kwargs else None
        # The code's own devices never get here, so a meta tensor is torch working out a shape for itself.
        if operator.run is _unrecorded or device == _META:
            return func(*args, **kwargs)
        if device is not None and device != devices.CPU:  # from a subclass, past the function mode
            kwargs["device"] = devices.CPU
        if simulation.observation is not None and operator.run not in _REPEATABLE:
            simulation.observation.is_unusual = True
        if simulation.recording is not None:
            simulation.line = simulation.recording.locate(sys._getframe())
            if func is _ADD:
                simulation.recording.before_sum(args[0])
        try:
            try:
                return operator.run(simulation, operator, args, kwargs)
            except NotDense:
                pass
            if simulation.observation is not None:
                simulation.observation.is_unusual = True
            return irregular.run(simulation, operator, args, kwargs)
        except Exception as error:
            note_call(simulation, error, operator.name, args)
            raise


# Functions


@contextmanager
def _back_in_users_code(simulation: Simulation) -> Iterator[None]:
    """torch takes the function mode off while one of its functions runs, which may call the user's."""
    before = simulation.destination, simulation.arguments
    simulation.destination, simulation.arguments = None, ()
    try:
        with private.with_function_modes(), ExitStack() as modes:
            if not any(type(mode) is _Functions for mode in private.function_modes()):
                modes.enter_context(_Functions(simulation))
            yield
    finally:
        simulation.destination, simulation.arguments = before


def in_users_code(original: Any, *args: Any, **kwargs: Any) -> Any:
    with _back_in_users_code(running()):
        return original(*args, **kwargs)


def saved_tensor_hooks(original: Any, *hooks: Callable[[Any], Any]) -> None:
    def entering(hook: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda saved: in_users_code(hook, saved) if current.simulation else hook(saved)

    original(*map(entering, hooks))


def _higher_order(simulation: Simulation, function: Any, args: Any, kwargs: Any) -> Any:
    with _back_in_users_code(simulation):
        return higher_order.run(simulation, function, args, kwargs)


def _as_it_is(simulation: Simulation, function: Any, args: Any, kwargs: Any) -> Any:
    """A bare number is a GPU's, also to a build of torch that has no CUDA."""
    if args and type(args[0]) is int:
        args = torch.device("cuda", args[0]), *args[1:]
    if type(kwargs.get("device")) is int:
        kwargs = {**kwargs, "device": torch.device("cuda", kwargs["device"])}
    return function(*args, **kwargs)


_NAMING_DEVICES = (torch.device, private.parse_move)
_FUNCTIONS: dict[Any, devices.Handler] = {
    **reading.HANDLERS,
    **initialisers.HANDLERS,
    **devices.HANDLERS,
    **views.HANDLERS,
    **dict.fromkeys(_NAMING_DEVICES, _as_it_is),
}


class _Functions(TorchFunctionMode):
    """Sees what never becomes an operator. It also keeps torch's layers off their fused fast paths."""

    def __init__(self, simulation: Simulation) -> None:
        super().__init__()
        self.simulation = simulation

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and types not in _PLAIN and _has_own_handler(types):
            return NotImplemented  # it runs with this mode still on, and then comes back
        simulation = self.simulation
        if simulation.doubles:
            args, kwargs = _substituted(simulation.doubles, args, kwargs)
        run = _FUNCTIONS.get(func)
        try:
            if run is None:
                if func in TRIVIAL and not kwargs:
                    return func(*args)
                run = _higher_order if private.HigherOrderOperator in type(func).__mro__ else replay.call
            simulation.arguments = args
            if not kwargs:
                return run(simulation, func, args, {})
            if "pin_memory" in kwargs:
                kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"}
            if kwargs.get("device") is None or run is _as_it_is:
                return run(simulation, func, args, kwargs)
            memory = simulation.destination = devices.memory_named(simulation, kwargs["device"])
            return devices.moved(
                simulation, run(simulation, func, args, {**kwargs, "device": devices.CPU}), memory
            )
        except Exception as error:
            if run is not _higher_order and func is not Tensor.backward:
                note_call(simulation, error, getattr(func, "__name__", ""), (*args, *(kwargs or {}).values()))
            raise
        finally:
            simulation.destination, simulation.arguments = None, ()


_PLAIN = ((Tensor,), (nn.Parameter,))


def _has_own_handler(types: Any) -> bool:
    own = (kind is not Tensor and kind.__torch_function__ is not private.NO_TORCH_FUNCTION for kind in types)
    return any(own) and private.subclasses_on()


def _substituted(doubles: dict[int, Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A closure of a live model may still hold the model's own tensors."""

    def of(value: Any) -> Any:
        if type(value) in (list, tuple) and value and isinstance(value[0], Tensor):
            return type(value)(map(of, value))
        return doubles.get(id(value), value) if isinstance(value, Tensor) else value

    return tuple(map(of, args)), kwargs and {name: of(value) for name, value in kwargs.items()}


def straight_to_our_mode(original: Any, function: Any, relevant: Any, /, *args: Any, **kwargs: Any) -> Any:
    """torch's functions that are written in Python come here, to have their arguments sorted by type."""
    if private.function_modes_on() and all(each is None or type(each) in ORDINARY for each in relevant):
        mode = private.pop_function_mode()
        try:
            if type(mode) is _Functions:
                return mode.__torch_function__(function, (), args, kwargs)
        finally:
            private.push_function_mode(mode)
    return original(function, relevant, *args, **kwargs)


@contextmanager
def simulating(simulation: Simulation) -> Iterator[Simulation]:
    """For the calling thread. It needs the patches of `patches.py`."""
    kernels.register()
    current.simulation = simulation
    try:
        with _Functions(simulation), _Operators(simulation), private.with_our_kernels():
            yield simulation
    finally:
        current.simulation = None


@contextmanager
def suspended() -> Iterator[None]:
    """Runs code for real in the middle of a simulation."""
    simulation, current.simulation = current.simulation, None
    try:
        with private.without_callers_modes(), private.without_our_kernels():
            yield
    finally:
        current.simulation = simulation


def importing(original: Any, *args: Any) -> Any:
    simulation, before = running(), set(sys.modules)
    try:
        return for_real(original, *args)
    finally:
        for name in sys.modules.keys() - before:
            simulation.on_import(name)


def for_real(original: Any, *args: Any, **kwargs: Any) -> Any:
    with suspended():
        return original(*args, **kwargs)
