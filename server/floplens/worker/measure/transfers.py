"""Finds the lines that copy between host and device, or make the host wait for the device.

On the CPU neither happens. There it finds the reads that would wait on a GPU: those of tensors that
come from the model's weights or its input.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from floplens.render import units
from floplens.worker.formulas.operands import tensors_in
from floplens.worker.machine.patching import replace
from floplens.worker.measure.backends import Backend
from floplens.worker.measure.operators import AfterOperators
from floplens.worker.tracing import private

_TO_HOST, _TO_DEVICE = "to the host", "to the device"
_READ, _SIZE, _ASKED = "a value is read", "a size depends on values", "the code asks for it"
_OTHER = "an operator needs a result"
_READERS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__)
_MAKERS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_INDEXERS = ("aten::index", "aten::index_put", "aten::index_put_")


class Transfers:
    def __init__(self, backend: Backend, resident: Iterable[Tensor], is_users: Callable[[str], bool]) -> None:
        self._backend = backend
        self._is_users = is_users
        self._on_cpu = backend.device.type == "cpu"
        self._derived: Any = WeakIdKeyDictionary(dict.fromkeys(resident))
        self._counts: Counter[tuple[str, int, str]] = Counter()
        self._bytes: Counter[tuple[str, int, str]] = Counter()

    def _is_on_device(self, tensor: Tensor) -> bool:
        return tensor in self._derived if self._on_cpu else tensor.device.type != "cpu"

    def _add(self, what: str, nbytes: int = 0) -> None:
        frame: FrameType | None = sys._getframe()
        while frame is not None and not self._is_users(frame.f_code.co_filename):
            frame = frame.f_back
        if frame is not None:
            key = (frame.f_code.co_filename, frame.f_lineno, what)
            self._counts[key] += 1
            self._bytes[key] += nbytes

    def operator(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        name, operands = function._schema.name, list(tensors_in((args, tuple(kwargs.values()))))
        if name in ("aten::_to_copy", "aten::copy_"):
            source, target = operands[-1], result
            if (source.device.type == "cpu") != (target.device.type == "cpu"):
                self._add(_TO_HOST if target.device.type == "cpu" else _TO_DEVICE, _nbytes(target))
        if not any(map(self._is_on_device, operands)):
            return
        if torch.Tag.data_dependent_output in function.tags:
            self._add(_READ)
        elif name in _INDEXERS:
            by_mask = any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
            # One value put under a mask becomes a `masked_fill_`.
            if by_mask and (name == "aten::index" or args[2].numel() > 1):
                self._add(_SIZE)
        elif torch.Tag.dynamic_output_shape in function.tags and kwargs.get("output_size") is None:
            self._add(_SIZE)
        if self._on_cpu:
            # A packed sequence keeps its batch sizes on the host.
            on_device = result[0] if name == "aten::_pack_padded_sequence" else result
            self._derived.update(dict.fromkeys(tensors_in(on_device)))

    def function(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Sees what becomes no operator."""
        if self._on_cpu and function is Tensor.cpu and self._is_on_device(args[0]):
            self._add(_TO_HOST, _nbytes(args[0]))
            result = args[0].view_as(args[0]) if args[0].layout == torch.strided else args[0].clone()
            del self._derived[result]
            return result
        if function in _READERS and self._is_on_device(args[0]):
            self._add(_READ)
            with private.without_dispatch_modes():
                return function(*args, **kwargs)
        result = function(*args, **kwargs)
        if function in _MAKERS and args and not isinstance(args[-1], Tensor) and result.device.type != "cpu":
            self._add(_TO_DEVICE, _nbytes(result))
        return result

    @contextmanager
    def watching(self) -> Iterator[None]:
        def asking(wait: Callable[..., Any]) -> Callable[..., Any]:
            def asked(*args: Any, **kwargs: Any) -> Any:
                self._add(_ASKED)
                return wait(*args, **kwargs)

            return asked

        with ExitStack() as undo:
            for owner in (torch.cuda, torch.cuda.Stream, torch.cuda.Event, torch.mps):
                replace(undo, owner, "synchronize", asking(owner.synchronize))
            undo.enter_context(self._backend.reporting_waits(lambda: self._add(_OTHER)))
            with _Functions(self), AfterOperators(self.operator):
                yield

    def events(self) -> list[tuple[str, int, str]]:
        """File, line and message."""
        explained = {(file, line) for file, line, what in self._counts if what != _OTHER}
        found = []
        for (file, line, what), count in sorted(self._counts.items()):
            if what == _OTHER and (file, line) in explained:
                continue
            times = f" ({count} times a run)" if count > 1 else ""
            if what in (_TO_HOST, _TO_DEVICE):
                verb = "On a GPU this would copy" if self._on_cpu else "Copies"
                message = f"{verb} {units.size(self._bytes[file, line, what])} {what}{times}"
            else:
                waits = (
                    "On a GPU the host would wait here" if self._on_cpu else "The host waits for the device"
                )
                message = f"{waits}, because {what}{times}"
            found.append((file, line, message))
        return found


def _nbytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


class _Functions(TorchFunctionMode):
    def __init__(self, transfers: Transfers) -> None:
        super().__init__()
        self.transfers = transfers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.transfers.function(func, args, kwargs or {})
