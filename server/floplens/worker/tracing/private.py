"""The private parts of torch that a simulation depends on, apart from operator schemas and module tables."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from itertools import product
from operator import or_
from types import FunctionType
from typing import Any

import torch
from torch import _prims_common
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

_C: Any = torch._C
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd
_PYTHON_KEYS = (_C.DispatchKey.Python, _C.DispatchKey.PythonTLSSnapshot, _C.DispatchKey.PreDispatch)
_FAKE = _C._TorchDispatchModeKey.FAKE
_OUR_KEY_NAME = "DeferredInit"
"""A dispatch key above autograd that torch itself leaves empty. Only a simulation's thread includes it."""
_OUR_KEY = _C._dispatch_key_parse(_OUR_KEY_NAME)
_OUR_KEYS = _C.DispatchKeySet(_OUR_KEY)

storage_at: Callable[[int, torch.device, int], torch.UntypedStorage] = _C._construct_storage_from_data_pointer
storage_nbytes: Callable[[torch.UntypedStorage], int] = _C.StorageBase.nbytes
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
running_node: Callable[[], Any] = _C._current_autograd_node
transforms_active: Callable[[], bool] = _C._are_functorch_transforms_active
without_dispatch_modes: Callable[[], Any] = _C._DisableTorchDispatch
without_function_modes: Callable[[], Any] = _C.DisableTorchFunction
with_function_modes: Callable[[], Any] = _C._EnableTorchFunction
function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack
suggest_memory_format: Callable[[torch.Tensor], torch.memory_format] = _prims_common.suggest_memory_format
nested_from_list: object = torch._nested_tensor_from_tensor_list
parse_move: object = _C._nn._parse_to
function_modes_on: Callable[[], bool] = _C._is_torch_function_mode_enabled
subclasses_on: Callable[[], bool] = _C._is_torch_function_enabled
pop_function_mode: Callable[[], Any] = _C._pop_torch_function_stack
push_function_mode: Callable[[Any], None] = _C._push_on_torch_function_stack
function_mode_count: Callable[[], int] = _C._len_torch_function_stack
dispatch_mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
parameter_hooks: dict[int, Any] = torch.nn.modules.module._global_parameter_registration_hooks
NO_TORCH_FUNCTION: object = _C._disabled_torch_function_impl
HigherOrderOperator: type = torch._ops.HigherOrderOperator
OPERATOR_TYPES = (type(torch.ops), torch._ops._OpNamespace, torch._ops.OpOverloadPacket)
_is_autocasting, _is_inference_mode = _C._is_any_autocast_enabled, _C.is_inference_mode_enabled
_fp32_precision = getattr(_C, "_get_fp32_precision_getter", None)
_PRECISION_NAMES = {"matmul": "matmul", "convolution": "conv", "recurrent": "rnn"}
_is_excluded, _PYTHON = _C._dispatch_tls_is_dispatch_key_excluded, _C.DispatchKey.Python
_default_dtype = _C.get_default_dtype


class _Guards(threading.local):
    def __init__(self) -> None:
        keys = reduce(or_, map(_C.DispatchKeySet, _PYTHON_KEYS), _OUR_KEYS)
        self.without_dispatch_modes = _C._ExcludeDispatchKeyGuard(keys)


ready = _Guards()
"""As the function, in a third of the time. It must not be entered twice at once."""


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """It is entered without setting torch's flags of the whole process, which other threads read."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __enter__(self) -> "DispatchMode":
        _C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _C._pop_torch_dispatch_stack(None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first operator imports torch._dynamo, which takes seconds.
        return False


@contextmanager
def without_modes() -> Iterator[None]:
    with without_function_modes(), _python_dispatch._disable_current_modes(), without_our_kernels():
        yield


@contextmanager
def without_callers_modes() -> Iterator[None]:
    """Takes off those that are on, and leaves room for others."""
    with ExitStack() as undo:
        for _ in range(function_mode_count()):
            undo.callback(push_function_mode, pop_function_mode())
        undo.enter_context(_python_dispatch._disable_current_modes())
        yield


def is_faking() -> bool:
    """Whether torch is working out shapes for itself, as `export` and DTensor do."""
    return _C._get_dispatch_mode(_FAKE) is not None


def surroundings() -> tuple[object, ...]:
    """What decides, beside its arguments, which operators a function of torch's runs."""
    return (
        _is_autocasting() or transforms_active() or forward_ad._current_level >= 0,
        dispatch_mode_count(),
        _default_dtype(),
        _is_inference_mode(),
    )


def is_plain() -> bool:
    """Whether no autocast, transform or further dispatch mode stands between a function and its operators."""
    is_altered = _is_autocasting() or transforms_active() or forward_ad._current_level >= 0
    return not is_altered and dispatch_mode_count() == 1 and not _is_excluded(_PYTHON)


def is_tracing() -> bool:
    """Whether an operator called now would reach a dispatch mode."""
    return bool(dispatch_mode_count()) and not _is_excluded(_PYTHON)


def tf32_allowed(kind: str) -> bool:
    """For "matmul", "convolution" or "recurrent", in whichever of torch's two ways it was set."""
    if _fp32_precision is None:
        return bool(_C._get_cublas_allow_tf32() if kind == "matmul" else _C._get_cudnn_allow_tf32())
    return bool(_fp32_precision("cuda", _PRECISION_NAMES[kind]) == "tf32")


def attention_order() -> list[int]:
    """The numbers of the enabled `SDPBackend`s, in the order in which torch tries them."""
    math, flash, efficient, cudnn = range(4)
    order = getattr(_C, "_get_sdp_priority_order", lambda: (flash, efficient, math, cudnn))()
    enabled = {
        math: _C._get_math_sdp_enabled(),
        flash: _C._get_flash_sdp_enabled(),
        efficient: _C._get_mem_efficient_sdp_enabled(),
        cudnn: _C._get_cudnn_sdp_enabled(),
    }
    return [number for number in order if enabled.get(number)]


def cudnn_version() -> tuple[int, ...] | None:
    """That torch was built with, if any."""
    return tuple(_C._cudnn.getCompileVersion()) if hasattr(_C, "_cudnn") else None


def shapes_from_fake_tensors(name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """For an operator on meta tensors that only those know, as torch 2.4's kernels of attention."""
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

    with _C._PreserveDispatchKeyGuard(), FakeTensorMode(allow_non_fake_inputs=True):
        _C._dispatch_tls_set_dispatch_key_excluded(_C.DispatchKey.Python, False)
        results = aten(name)(*args, **kwargs)
    return tuple(
        torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="meta")
        if isinstance(each, FakeTensor)
        else each
        for each in results
    )


def clear(storage: Any) -> None:
    storage.fill_(0)


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Without the wrappers of `vmap` and `grad`, which have no storage."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def is_composite(operator: Any) -> bool:
    """Whether torch implements it only by calling other operators."""
    name, has = operator.name(), _C._dispatch_has_kernel_for_dispatch_key
    return bool(_C._dispatch_has_kernel(name) and has(name, _COMPOSITE) and not has(name, "CPU"))


def run_composite(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return operator._op_dk(_COMPOSITE, *args, **kwargs)


def runs_on_cpu(operator: Any) -> bool:
    name = operator.name()
    return not _C._dispatch_has_kernel(name) or _C._dispatch_has_computed_kernel_for_dispatch_key(name, "CPU")


def eager_kernel(operator: Any) -> Callable[..., Any] | None:
    """A higher-order operator as torch runs it in Python, less its assertion that no mode is on."""
    kernel = operator.py_kernels.get(_C.DispatchKey.CompositeExplicitAutograd)
    if not isinstance(kernel, FunctionType):
        return None
    names = {**kernel.__globals__, "_get_current_dispatch_mode": lambda: None}
    unchecked = FunctionType(kernel.__code__, names, None, kernel.__defaults__, kernel.__closure__)
    unchecked.__kwdefaults__ = kernel.__kwdefaults__
    return unchecked


def operators_with_kernel(key: str) -> set[str]:
    names = _C._dispatch_get_registrations_for_dispatch_key(key)
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


def aten(name: str) -> Any:
    base, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, base), overload or "default")


def let_through_our_key() -> object:
    """Every operator that has no kernel of ours, for as long as the result lives."""
    library = _C._dispatch_library("IMPL", "_", _OUR_KEY_NAME)
    library.fallback_fallthrough(_OUR_KEY_NAME)
    return library


def register_our_kernels(kernels: Mapping[str, Callable[..., Any]]) -> object:
    """They come before autograd in a thread `with_our_kernels`, for as long as the result lives."""
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in kernels.items():
        library.impl(name, kernel, _OUR_KEY_NAME)
    return library


def destroy_libraries(libraries: Iterable[Any]) -> None:
    """Takes their operators and kernels out of the dispatcher."""
    for library in reversed(list(libraries)):
        kernels = [each.split("/") for each in library._op_impls] if library.m is not None else []
        library._destroy()
        # The C++ holds on to a kernel in Python until another takes its place.
        for namespace, name, key in kernels:
            other = _C._dispatch_library("IMPL", namespace, "")
            other.impl(name, key or "CompositeImplicitAutograd", int)
            other.reset()


def operator_names() -> set[str]:
    return set(_C._dispatch_get_all_op_names())


def python_kernels() -> set[str]:
    return set(torch.library._impls)


_SWITCHES = """_get_cublas_allow_tf32 _get_cudnn_allow_tf32 _get_deterministic_fill_uninitialized_memory
    _get_math_sdp_allow_fp16_bf16_reduction _get_sdp_priority_order _get_qengine _get_nnpack_enabled
    _get_autograd_fallback_mode _get_dtensor_allow_implicit_replication _is_fwd_grad_enabled
    _is_multithreading_enabled _is_view_replay_enabled is_autocast_cache_enabled""".split()


def native_settings() -> list[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """The getter and the setter of each further switch that bears on which operators run."""
    named = [(name, name.replace("get_", "set_").replace("is_", "set_")) for name in _SWITCHES]
    named += [
        (f"_get_{kernel}_sdp_enabled", f"_set_sdp_use_{kernel}") for kernel in ("cudnn", "overrideable")
    ]
    pairs = [
        (getattr(_C, get), getattr(_C, put)) for get, put in named if hasattr(_C, get) and hasattr(_C, put)
    ]
    for device in ("cpu", "cuda"):
        pairs.append((partial(_C.get_autocast_dtype, device), partial(_C.set_autocast_dtype, device)))
        pairs.append((partial(_C.is_autocast_enabled, device), partial(_C.set_autocast_enabled, device)))
    if _fp32_precision is not None:
        kinds = product(("cuda", "mkldnn"), ("all", *_PRECISION_NAMES.values()))
        for kind in (("generic", "all"), *kinds):
            pairs.append((partial(_fp32_precision, *kind), partial(_C._set_fp32_precision_setter, *kind)))
    return pairs


def native_modes() -> tuple[object, ...]:
    """What a `with` block that was never left would leave on this thread."""
    return (
        repr(_C._dispatch_tls_local_include_set()),
        repr(_C._dispatch_tls_local_exclude_set()),
        function_mode_count(),
        subclasses_on(),
        surroundings(),
        is_faking(),
        _C._autograd._profiler_enabled(),
        _C._autograd._saved_tensors_hooks_is_enabled(),
        (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()),
        torch.sparse.check_sparse_tensor_invariants.is_enabled(),
    )


def with_our_kernels() -> Any:
    return _C._IncludeDispatchKeyGuard(_OUR_KEY)


def without_our_kernels() -> Any:
    return _C._ExcludeDispatchKeyGuard(_OUR_KEYS)


def without_cuda_autocast() -> Any:
    return _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_C.DispatchKey.AutocastCUDA))


def run_backward(loss: torch.Tensor) -> None:
    """`loss.backward()`, without the half second that its checks take to import sympy."""
    gradient = torch.ones_like(loss)
    torch.autograd.graph._engine_run_backward(
        (loss,), (gradient,), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def finished_work(result: object) -> Any:
    """What a collective returns. The dispatcher takes it `boxed()`."""
    future: torch.futures.Future[object] = torch.futures.Future()
    future.set_result(result)
    return _C._distributed_c10d._create_work_from_future(future)


def process_group(group: Any) -> Any:
    """From what an operator gets: it may be boxed, or a name."""
    groups = _C._distributed_c10d
    if isinstance(group, str):
        return groups._resolve_process_group(group)
    return groups.ProcessGroup.unbox(group) if isinstance(group, torch.ScriptObject) else group


def is_sum(reduction: Any) -> bool:
    """Likewise."""
    if isinstance(reduction, torch.ScriptObject):
        return bool(hasattr(reduction, "op") and reduction.op() == 0)
    return bool(reduction == "sum")
