"""Tensors that have a shape and no memory.

A phantom is an ordinary CPU tensor whose storage points into address space that is reserved but never
backed. Unlike a meta tensor, it mixes with small real tensors in autograd, autocast and device checks.
No kernel runs on it; code that reads it regardless sees zeros instead of crashing.
"""

import ctypes
import mmap
import sys
from collections.abc import Sequence
from operator import mul

import torch

from floplens.worker import private
from floplens.worker.tracing import dlpack

Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
"""Shape, stride and type."""

_CPU = torch.device("cpu")
_SPACING = 512
_descriptions: dict[Layout, dlpack.Description] = {}


def _reserve() -> mmap.mmap:
    if sys.platform == "win32":
        # Windows charges a mapping to the page file whether or not it is touched.
        return mmap.mmap(-1, 2**28)
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
    for bits in range(42, 28, -2):
        try:
            return mmap.mmap(-1, 2**bits, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
        except OSError:
            continue
    return mmap.mmap(-1, 2**28)


_arena = _reserve()
_START = ctypes.addressof(ctypes.c_char.from_buffer(_arena))
_END = _START + len(_arena)
_WRAP = _START + len(_arena) // 4
_next = _START


def make(layout: Layout) -> torch.Tensor:
    """In a storage of its own, of the smallest size that holds it."""
    # Storages overlap, but each starts at its own address: libraries find tied weights by `data_ptr()`.
    global _next
    _next = _next + _SPACING if _next < _WRAP else _START
    description = _descriptions.get(layout)
    if description is None:
        shape, stride, dtype = layout
        if dtype not in dlpack.CODES or 0 in shape:
            with private.without_dispatch_modes():
                memory = private.storage_at(_next, _CPU, _span(shape, stride) * dtype.itemsize)
                return torch.empty(0, dtype=dtype).set_(memory, 0, shape, stride)
        description = _descriptions[layout] = dlpack.Description(shape, stride, dtype)
    return description.at(_next)


def layout_of(tensor: torch.Tensor) -> Layout:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


def is_phantom(memory: torch.UntypedStorage) -> bool:
    return _START <= memory.data_ptr() < _END


def _span(shape: Sequence[int], stride: Sequence[int]) -> int:
    return 0 if 0 in shape else sum(map(mul, shape, stride)) - sum(stride) + 1


def span_bytes(tensor: torch.Tensor) -> int:
    """The size of the smallest storage that holds it."""
    return _span(tensor.shape, tensor.stride()) * tensor.element_size()
