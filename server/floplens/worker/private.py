"""The private parts of torch that tracing depends on, apart from operator schemas and module internals."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

_C: Any = torch._C
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd

storage_at: Callable[[int, torch.device, int], torch.UntypedStorage] = _C._construct_storage_from_data_pointer
from_capsule: Callable[[object], torch.Tensor] = _C._from_dlpack
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
running_node: Callable[[], Any] = _C._current_autograd_node
transforms_active: Callable[[], bool] = _C._are_functorch_transforms_active
parse_schema: Callable[[str], Any] = _C.parse_schema
without_dispatch_modes: Callable[[], Any] = _C._DisableTorchDispatch
without_function_modes: Callable[[], Any] = _C.DisableTorchFunction
function_modes_on: Callable[[], bool] = _C._is_torch_function_mode_enabled
pop_function_mode: Callable[[], Any] = _C._pop_torch_function_stack
push_function_mode: Callable[[Any], None] = _C._push_on_torch_function_stack
FALLTHROUGH: Any = torch.library.fallthrough_kernel
_is_autocasting, _is_inference_mode = _C._is_any_autocast_enabled, _C.is_inference_mode_enabled
_dispatch_mode_count, _function_mode_count = _C._len_torch_dispatch_stack, _C._len_torch_function_stack
_default_dtype = _C.get_default_dtype
_module = torch.nn.modules.module


class _Guards(threading.local):
    def __init__(self) -> None:
        keys = (_C.DispatchKey.Python, _C.DispatchKey.PythonTLSSnapshot, _C.DispatchKey.PreDispatch)
        self.without_dispatch_modes = _C._ExcludeDispatchKeyGuard(reduce(or_, map(_C.DispatchKeySet, keys)))


ready = _Guards()
"""As the function, in a third of the time. It must not be entered twice at once."""


class DispatchMode(_python_dispatch.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first operator imports torch._dynamo, which takes seconds.
        return False


@contextmanager
def without_modes() -> Iterator[None]:
    with without_function_modes(), _python_dispatch._disable_current_modes():
        yield


def surroundings(attends: bool = False) -> tuple[object, ...]:
    """What decides, beside its arguments, which operators a function of torch's runs."""
    return (
        _is_autocasting() or transforms_active() or forward_ad._current_level >= 0,
        _dispatch_mode_count(),
        _default_dtype(),
        _is_inference_mode(),
        attends
        and (_C._get_flash_sdp_enabled(), _C._get_mem_efficient_sdp_enabled(), _C._get_cudnn_sdp_enabled()),
    )


def is_plain() -> bool:
    """Whether no autocast, transform or further dispatch mode stands between a function and its operators."""
    return not surroundings()[0] and _dispatch_mode_count() == 1 and is_tracing()


def has_registration_hooks() -> bool:
    return bool(
        _module._global_parameter_registration_hooks
        or _module._global_buffer_registration_hooks
        or _module._global_module_registration_hooks
    )


def calls_forward_plainly(attributes: dict[str, Any]) -> bool:
    """Whether the layer with this `__dict__` has no hooks, and one function mode alone sees what it calls."""
    return (
        not (
            attributes["_forward_hooks"]
            or attributes["_forward_pre_hooks"]
            or attributes["_backward_hooks"]
            or attributes["_backward_pre_hooks"]
            or _module._global_forward_hooks
            or _module._global_forward_pre_hooks
            or _module._global_backward_hooks
            or _module._global_backward_pre_hooks
        )
        and _function_mode_count() == 1
        and function_modes_on()
    )


def as_parameter(tensor: torch.Tensor) -> torch.Tensor:
    return torch.Tensor._make_subclass(torch.nn.Parameter, tensor, True)


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Without the wrappers of `vmap` and `grad`, which have no storage."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def zero(storage: Any) -> None:
    storage.fill_(0)


def is_composite(operator: Any) -> bool:
    """Whether torch implements it only by calling other operators."""
    name, has = operator.name(), _C._dispatch_has_kernel_for_dispatch_key
    return bool(_C._dispatch_has_kernel(name) and has(name, _COMPOSITE) and not has(name, "CPU"))


def run_composite(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return operator._op_dk(_COMPOSITE, *args, **kwargs)


def operators_with_kernel(key: str) -> set[str]:
    names = _C._dispatch_get_registrations_for_dispatch_key(key)
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


def aten(name: str) -> Any:
    base, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, base), overload or "default")


def override(undo: ExitStack, key: str, kernels: dict[str, Callable[..., Any]]) -> None:
    """Registers kernels for ATen operators under a dispatch key."""
    library = torch.library.Library("aten", "IMPL")
    undo.callback(library._destroy)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, kernel in kernels.items():
            library.impl(name, kernel, key)


def without_cpu_autocast() -> Any:
    return _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_C.DispatchKey.AutocastCPU))


def run_backward(loss: torch.Tensor) -> None:
    """`loss.backward()`, but with function modes left on for the Python that runs inside it."""
    gradient = torch.ones_like(loss)
    torch.autograd.graph._engine_run_backward(
        (loss,), (gradient,), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def is_tracing() -> bool:
    """Whether an operator called now would reach a dispatch mode."""
    excluded = _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.Python)
    return bool(_dispatch_mode_count()) and not excluded
