"""Makes a tensor over given memory in one step, and without an operator, which a dispatch mode would see.

The layout of the description is DLPack's, as in the `include/ATen/dlpack.h` that torch installs.
"""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p

import torch

from floplens.worker.private import from_capsule

_CPU = 1
_NAME = b"dltensor"
CODES = {
    **dict.fromkeys((torch.int8, torch.int16, torch.int32, torch.int64), 0),
    torch.uint8: 1,
    **dict.fromkeys((torch.float16, torch.float32, torch.float64), 2),
    torch.bfloat16: 4,
    torch.bool: 6,
}
_capsule = ctypes.pythonapi["PyCapsule_New"]  # indexing gives a function object that is ours alone
_capsule.restype = ctypes.py_object


class Description(ctypes.Structure):
    """A `DLManagedTensor` with no deleter."""

    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("axes", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("stride", POINTER(c_int64)),
        ("offset", c_uint64),
        ("context", c_void_p),
        ("deleter", c_void_p),
    )

    def __init__(self, shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> None:
        array, bits = c_int64 * len(shape), 8 * dtype.itemsize
        super().__init__(None, (_CPU, 0), len(shape), CODES[dtype], bits, 1, array(*shape), array(*stride))
        self._pointer = ctypes.byref(self)
        # torch looks for the deleter when a tensor dies, which may be while Python shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def at(self, address: int) -> torch.Tensor:
        self.data = address
        return from_capsule(_capsule(self._pointer, _NAME, None))
