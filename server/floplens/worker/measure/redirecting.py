"""Lets code that names a GPU run on a machine that has none, by sending it to the device that there is."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from floplens.worker.machine import patches, patching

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
            func in (Tensor.cuda, Tensor.pin_memory)
            or kwargs.get("pin_memory")
            or (func is Tensor.type and ".cuda." in str(second))
        )
        if not self._is_other(named) and not (only_on_cuda and self.device.type != "cuda"):
            return func(*args, **kwargs)
        self.needed = True
        kwargs = redirected(kwargs, self.device)
        redirect = REDIRECTS.get(func)
        return redirect(func, self.device, args, kwargs) if redirect else func(*args, **kwargs)


def install(undo: ExitStack, device: torch.device) -> None:
    """Covers what a function mode does not see: default devices, legacy types and `torch.cuda` itself."""
    start = DeviceContext.__init__
    patching.replace(
        undo, DeviceContext, "__init__", lambda self, named: start(self, _instead_of(named, device))
    )
    patching.apply(undo, patches.GPU)
