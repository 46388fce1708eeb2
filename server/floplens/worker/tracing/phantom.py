"""Tensors that have a shape and no memory.

A phantom is an ordinary CPU tensor whose storage points into address space that is reserved but never
backed. Unlike a meta tensor, it mixes with small real tensors in autograd, autocast and device checks.
No kernel runs on it; code that reads it regardless sees zeros instead of crashing.
"""

import ctypes
import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from math import prod
from operator import mul
from typing import NamedTuple

import torch

from floplens.worker.tracing import private

_CPU = torch.device("cpu")
_SPACING = 512


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int
    """Of the smallest storage that holds it."""


_LEAST_BYTES = 2**28
_COMMIT, _RESERVE, _READ_AND_WRITE = 0x1000, 0x2000, 4


def _reserve() -> tuple[object, int, int]:
    """What keeps the space, its address, and how many bytes of it can be read."""
    if sys.platform == "win32":
        # Windows charges all that can be read to the page file, touched or not. The rest is only kept
        # free, so that code which goes beyond crashes, and harms no other data.
        allocate = ctypes.WinDLL("kernel32").VirtualAlloc
        allocate.restype = ctypes.c_void_p
        allocate.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_ulong, ctypes.c_ulong
        reserved = allocate(None, 2**36, _RESERVE, _READ_AND_WRITE)
        if start := allocate(reserved, _LEAST_BYTES, _COMMIT, _READ_AND_WRITE):
            return None, start, _LEAST_BYTES
        raise MemoryError("Windows has no memory left to commit")
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
    for bits in range(42, 28, -2):
        with suppress(OSError):
            arena = mmap.mmap(-1, 2**bits, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
            break
    else:
        arena = mmap.mmap(-1, _LEAST_BYTES)
    return arena, ctypes.addressof(ctypes.c_char.from_buffer(arena)), len(arena)


_arena, _START, _size = _reserve()
_END, _WRAP = _START + _size, _START + _size // 4
_next = _START


@cache
def _empty(dtype: torch.dtype) -> torch.Tensor:
    """Its `new` takes half the time of `torch.empty`."""
    return torch.empty(0, dtype=dtype)


def make(layout: Layout) -> tuple[torch.Tensor, torch.UntypedStorage]:
    """With a storage of its own. Call it with no function mode on."""
    # Storages overlap, but each starts at its own address: libraries find tied weights by `data_ptr()`.
    global _next
    _next = _next + _SPACING if _next < _WRAP else _START
    shape, stride, dtype, nbytes = layout
    storage = private.storage_at(_next, _CPU, nbytes)
    with private.ready.without_dispatch_modes:
        return _empty(dtype).new().set_(storage, 0, shape, stride), storage


def layout_of(tensor: torch.Tensor) -> Layout:
    shape, stride = tuple(tensor.shape), tensor.stride()
    return Layout(shape, stride, tensor.dtype, _span(shape, stride) * tensor.element_size())


@lru_cache(maxsize=1024)
def contiguous(shape: tuple[int, ...], dtype: torch.dtype) -> Layout:
    stride = tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Layout(shape, stride, dtype, prod(shape) * dtype.itemsize)


def is_phantom(memory: torch.UntypedStorage) -> bool:
    return _START <= memory.data_ptr() < _END


def _span(shape: Sequence[int], stride: Sequence[int]) -> int:
    return 0 if 0 in shape else sum(map(mul, shape, stride)) - sum(stride) + 1
