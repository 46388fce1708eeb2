"""Lets code that names a GPU run on a machine that has none, by sending it to the device that there is."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from floplens.worker.patching import patch

_CPU = torch.device("cpu")

Redirect = Callable[[Any, torch.device, Any, dict[str, Any]], Any]


def _to(function: Any, device: torch.device, args: Any, kwargs: dict[str, Any]) -> Any:
    if len(args) > 1 and isinstance(args[1], (str, int, torch.device)) and not isinstance(args[1], bool):
        args = (args[0], _instead_of(args[1], device), *args[2:])
    return function(*args, **kwargs)


def _cuda(function: Any, device: torch.device, args: Any, kwargs: dict[str, Any]) -> Any:
    return args[0].to(device)


def _type(function: Any, device: torch.device, args: Any, kwargs: dict[str, Any]) -> Any:
    if len(args) > 1 and isinstance(args[1], str) and ".cuda." in args[1]:
        return function(args[0], args[1].replace(".cuda.", ".")).to(device)
    return function(*args, **kwargs)


REDIRECTS: dict[Any, Redirect] = {
    Tensor.to: _to,
    Tensor.cuda: _cuda,
    Tensor.type: _type,
    Tensor.pin_memory: lambda function, device, args, kwargs: args[0],
    Tensor.record_stream: lambda function, device, args, kwargs: None,
}


def _instead_of(named: Any, device: torch.device) -> Any:
    return named if named is None or named == _CPU or str(named).startswith("cpu") else device


def redirected(kwargs: dict[str, Any], device: torch.device) -> dict[str, Any]:
    kwargs = dict(kwargs)
    kwargs.pop("pin_memory", None)
    if "device" in kwargs:
        kwargs["device"] = _instead_of(kwargs["device"], device)
    return kwargs


class Redirecting(TorchFunctionMode):
    """Replaces every accelerator that a call names with `device`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.needed = False
        """Whether any call has named another device."""

    def _is_other(self, named: Any) -> bool:
        if isinstance(named, bool) or not isinstance(named, (str, int, torch.device)):
            return False
        device = torch.device("cuda", named) if isinstance(named, int) else torch.device(named)
        same = device.type == self.device.type and device.index in (None, self.device.index or 0)
        return not same and device.type != "cpu"

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        second = args[1] if len(args) > 1 else None
        named = kwargs.get("device", second if func in (Tensor.to, Tensor.cuda) else None)
        only_on_cuda = (
            func in (Tensor.cuda, Tensor.pin_memory, Tensor.record_stream)
            or kwargs.get("pin_memory")
            or (func is Tensor.type and ".cuda." in str(second))
        )
        if not self._is_other(named) and not (only_on_cuda and self.device.type != "cuda"):
            return func(*args, **kwargs)
        self.needed = True
        kwargs = redirected(kwargs, self.device)
        redirect = REDIRECTS.get(func)
        return redirect(func, self.device, args, kwargs) if redirect else func(*args, **kwargs)


class _Idle(nullcontext):  # type: ignore[type-arg]
    """A stream or an event, with nothing ever to wait for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def _nothing(self, *args: Any, **kwargs: Any) -> "_Idle":
        return self

    record = record_event = wait = wait_event = wait_stream = synchronize = query = _nothing

    def elapsed_time(self, other: object) -> float:
        return 1.0


class _AnyGenerator(type):
    """Stands for `torch.Generator`, whose own constructor would wake the GPU's driver."""

    original = torch.Generator

    def __call__(cls, device: Any = "cpu") -> torch.Generator:
        return cls.original(_instead_of(device, cls.device))

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.original, name)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.original)


def install(undo: ExitStack, device: torch.device) -> None:
    """Covers what a function mode does not see: default devices, legacy types and `torch.cuda` itself."""
    start = DeviceContext.__init__
    patch(undo, DeviceContext, "__init__", lambda self, named: start(self, _instead_of(named, device)))
    for name in ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool"):
        patch(undo, torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))
    for name in ("synchronize", "set_device", "empty_cache", "reset_peak_memory_stats"):
        patch(undo, torch.cuda, name, lambda *args, **kwargs: None)
    for name in ("current_device", "memory_allocated", "max_memory_allocated", "memory_reserved"):
        patch(undo, torch.cuda, name, lambda *args, **kwargs: 0)
    patch(undo, torch.cuda, "is_bf16_supported", lambda *args, **kwargs: True)
    patch(undo, torch.cuda, "get_device_capability", lambda *args, **kwargs: (8, 0))
    for name in ("range_push", "range_pop", "mark"):
        patch(undo, torch.cuda.nvtx, name, lambda *args, **kwargs: None)
    for name in ("stream", "current_stream", "default_stream"):
        patch(undo, torch.cuda, name, _Idle)
    # Libraries derive from these classes and look at their bases, so the classes themselves stay.
    for cls in (torch.cuda.Stream, torch.cuda.Event):
        patch(undo, cls, "__new__", staticmethod(_Idle))
    for name in ("__init__", "__enter__", "__exit__"):
        patch(undo, torch.cuda.device, name, lambda *args, **kwargs: None)
    patch(undo, torch, "Generator", _AnyGenerator("Generator", (), {"device": device}))
    gpu = SimpleNamespace(name="GPU", major=8, minor=0, total_memory=80 * 2**30, multi_processor_count=108)
    patch(undo, torch.cuda, "get_device_properties", lambda *args, **kwargs: gpu)
    patch(undo, torch.cuda, "get_device_name", lambda *args, **kwargs: gpu.name)
    patch(undo, torch.cuda, "mem_get_info", lambda *args, **kwargs: (gpu.total_memory, gpu.total_memory))
