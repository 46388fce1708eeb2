"""Makes and fills tensors while a model is built, when no cost is recorded and random values are left out."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from floplens.worker.tracing import phantom, private, purity, replay
from floplens.worker.tracing.simulation import EVERYTHING, SMALL, Simulation, current
from floplens.worker.tracing.storages import KNOWN, ORDINARY, UNKNOWN

_FACTORY_OPTIONS = frozenset(("dtype", "device"))
_INTEGERS = frozenset([int])
_PLAIN_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int64)


def _allocate(simulation: Simulation, function: Any, args: Any, kwargs: Any) -> Any:
    """`empty`, `zeros` and `ones`."""
    shape = args[0] if len(args) == 1 and type(args[0]) is tuple else args
    dtype = kwargs.get("dtype") or torch.get_default_dtype()
    if (
        simulation.recording is not None
        or not simulation.replay_key
        or not (
            args
            and _INTEGERS.issuperset(map(type, shape))
            and min(shape, default=1) > 0
            and prod(shape) < 2**56
        )
        or not (_FACTORY_OPTIONS.issuperset(kwargs) and dtype in _PLAIN_TYPES)
        or not private.is_plain()
    ):
        return replay.call(simulation, function, args, kwargs)
    nbytes, uninitialised = prod(shape) * dtype.itemsize, function is _empty
    float_bytes = nbytes * dtype.is_floating_point
    state = simulation.state_by_size(uninitialised, float_bytes, nbytes - float_bytes)
    if state == KNOWN:
        with private.without_dispatch_modes():
            tensor = (_zeros if uninitialised else function)(*args, **kwargs)
        untyped = tensor.untyped_storage()
    else:
        tensor, untyped = phantom.make(phantom.contiguous(shape, dtype))
    simulation.arguments = ()
    simulation.allocate(untyped, nbytes, state, simulation.memory_for_new())
    return tensor


def _skip(simulation: Simulation, function: Any, args: Any, kwargs: Any) -> Any:
    if simulation.recording is not None or simulation.realism == EVERYTHING:
        return function(*args, **kwargs)
    tensor = args[0] if args else kwargs["tensor"]
    _forget_values(simulation, tensor)
    return tensor


def random_fill(original: Callable[..., Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    simulation = current.simulation
    if simulation is None or simulation.realism == EVERYTHING or not private.is_tracing():
        return original(tensor, *args, **kwargs)
    if simulation.recording is not None and "trunc" not in original.__name__:
        return original(tensor, *args, **kwargs)
    if simulation.recording is not None:
        with torch.no_grad():
            return tensor.normal_()  # one pass, where the truncated one would loop on unknown values
    if simulation.observation is not None:
        simulation.observation.shaped = True
    with private.without_function_modes():
        _forget_values(simulation, tensor)
    return tensor


def skip_reset(original: Callable[..., None], layer: nn.Module) -> None:
    """For torch's layers whose `reset_parameters` does nothing but draw them at random."""
    simulation, tensors = current.simulation, list(map(layer._parameters.get, ("weight", "bias")))
    if not simulation or not _is_quick(simulation) or type(tensors[0]) is not nn.Parameter:
        return original(layer)
    with private.without_function_modes():
        for tensor in tensors:
            if tensor is not None:
                _forget_values(simulation, tensor)
    return None


def build_for_real(
    original: Callable[..., None], layer: nn.Module, width: Any, *args: Any, **kwargs: Any
) -> None:
    """A batch norm makes and fills five small tensors, which takes longer to watch than to do."""
    simulation = current.simulation
    is_own = type(layer).__module__.startswith("torch.nn.") and kwargs.get("device") is None and len(args) < 5
    if not (
        simulation
        and _is_quick(simulation)
        and is_own
        and type(width) is int
        and 0 < 8 * width <= simulation.float_limit
    ):
        return original(layer, width, *args, **kwargs)
    with private.without_function_modes(), private.without_dispatch_modes():
        original(layer, width, *args, **kwargs)
        simulation.keep([*layer._parameters.values(), *layer._buffers.values()], KNOWN)
    return None


def build_linear(
    original: Callable[..., None], layer: nn.Module, *args: Any, bias: bool = True, **kwargs: Any
) -> None:
    """Most of a transformer's layers, and each takes ten trips through torch's Python."""
    simulation = current.simulation
    if not (
        simulation
        and type(layer) is nn.Linear
        and len(args) == 2
        and not kwargs
        and _INTEGERS.issuperset(map(type, args))
        and 0 < args[0] < 2**28 > args[1] > 0
        and _is_quick(simulation)
        and _builds_as_usual(simulation)
    ):
        return original(layer, *args, **kwargs, **({} if bias is True else {"bias": bias}))
    nn.Module.__init__(layer)
    vars(layer).update(in_features=args[0], out_features=args[1])
    dtype, memory = torch.get_default_dtype(), simulation.memory_for_new()
    with private.without_function_modes():
        layer._parameters.update(weight=None, bias=None)
        for name, shape in (("weight", args[::-1]), ("bias", args[1:]))[: 2 if bias else 1]:
            tensor, untyped = phantom.make(layout := phantom.contiguous(shape, dtype))
            simulation.allocate(untyped, layout.nbytes, UNKNOWN, memory)
            with private.ready.without_dispatch_modes:
                layer._parameters[name] = nn.Parameter(tensor)
    return None


def _builds_as_usual(simulation: Simulation) -> bool:
    """Libraries replace these for a while, as Accelerate does to build a model without weights."""
    used = nn.Linear.reset_parameters, nn.Module.register_parameter, nn.Module.__setattr__, torch.empty
    if used not in simulation.pure_names:
        simulation.pure_names[used] = "usual" * all(map(purity.is_torchs_own, used))
    return bool(simulation.pure_names[used]) and not private.parameter_hooks


def _is_quick(simulation: Simulation) -> bool:
    """Whether a model is being built for its shapes alone, under no mode but ours."""
    is_alone = private.function_mode_count() == 1 and private.is_plain()
    return is_alone and simulation.recording is None and simulation.realism == SMALL


def _forget_values(simulation: Simulation, tensor: Tensor) -> None:
    for storage in simulation.storages.all_of(tensor):
        storage.state = UNKNOWN


def _is_known(simulation: Simulation | None, tensor: Tensor) -> bool:
    """While a model is being built. Call it with no function mode on."""
    if not simulation or simulation.recording or type(tensor) not in ORDINARY or private.transforms_active():
        return False
    storage = (
        simulation.storages.live.get(tensor.untyped_storage()._cdata)
        if tensor.layout is torch.strided
        else None
    )
    return storage is not None and storage.state == KNOWN and not storage.foreign


def constant_fill(original: Callable[..., Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Known values stay known, so nothing has to see them being filled."""
    if not kwargs and {int, float}.issuperset(map(type, args)):
        with private.without_function_modes():
            if _is_known(current.simulation, tensor):
                with private.without_dispatch_modes():
                    tensor.detach().fill_(args[0] if args else 0)
                return tensor
    return original(tensor, *args, **kwargs)


_empty, _zeros = torch.empty, torch.zeros
HANDLERS: dict[Any, Callable[[Simulation, Any, Any, Any], Any]] = {
    **dict.fromkeys((torch.empty, torch.zeros, torch.ones), _allocate),
    **dict.fromkeys((nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_), _skip),
    **dict.fromkeys((Tensor.uniform_, Tensor.normal_), _skip),
}
"""For the function mode."""
