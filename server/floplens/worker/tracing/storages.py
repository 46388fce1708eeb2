"""Follows every storage: where it lies, what is known of its values, and when it lives."""

import weakref
from typing import Any

import torch

from floplens.protocol.trace import DEVICE, HOST, NEVER, OTHER
from floplens.worker.tracing import private

# What is known of a storage's values. A result is in the worst state of its operands.
KNOWN = 0
MADE_UP = 1
"""Real memory, but the values stand in for data: random token ids, evenly spread routing."""
TOO_LARGE = 2
"""They could be computed, and are if the code turns out to need them."""
UNKNOWN = 3

META = -1
"""Beside DEVICE and HOST: the code has put it on the meta device, where it takes no memory."""

FOREIGN_REAL_BYTES = 2**20
ORDINARY = (torch.Tensor, torch.nn.Parameter)


class Storage(weakref.ref[torch.UntypedStorage]):
    """It has the fields of an `Allocation`, as of the last recording that met it."""

    __slots__ = """key nbytes state memory weight parameter sources foreign pinned recording number start end
        role""".split()
    key: int
    nbytes: int
    state: int
    memory: int
    weight: bool
    """It is a parameter or a buffer, or was made from them alone."""
    parameter: int
    sources: int
    """A bit for each of the model's input tensors that it was computed from."""
    foreign: bool
    """It was made out of our sight."""
    pinned: bool
    """The code has asked for it to be on the host."""
    recording: Any
    number: int
    start: int
    end: int
    role: int


class StorageTracker:
    def __init__(self) -> None:
        self.live: dict[int, Storage] = {}
        self.rows: list[Any] = []
        """The current recording's, whose length is the clock."""
        self.host = HOST
        """The memory of a tensor on `cpu`. On a machine that shows no GPU it is the target's own."""
        self._on_death = self._release

    def _release(self, storage: Storage) -> None:
        storage.end = len(self.rows)
        if self.live.get(storage.key) is storage:
            del self.live[storage.key]

    def add(self, untyped: torch.UntypedStorage, nbytes: int, state: int, memory: int) -> Storage:
        storage = Storage(untyped, self._on_death)
        key = untyped._cdata
        self.live[key] = storage
        storage.key, storage.nbytes, storage.state = key, nbytes, state
        storage.memory, storage.recording, storage.sources = memory, None, 0
        storage.weight = storage.foreign = storage.pinned = False
        storage.parameter = storage.number = storage.start = -1
        storage.end, storage.role = NEVER, OTHER
        return storage

    def of(self, tensor: torch.Tensor) -> Storage:
        """That of a dense tensor, which may have been made out of our sight."""
        untyped = tensor.untyped_storage()
        storage = self.live.get(untyped._cdata)
        if storage is None:
            nbytes = private.storage_nbytes(untyped)
            state = UNKNOWN if not tensor.is_cpu else KNOWN if nbytes <= FOREIGN_REAL_BYTES else TOO_LARGE
            storage = self.add(untyped, nbytes, state, self.host if tensor.is_cpu else DEVICE)
            storage.foreign = True
        return storage

    def all_of(self, tensor: torch.Tensor) -> list[Storage]:
        if type(tensor) in ORDINARY and tensor.layout is torch.strided:
            return [self.of(tensor)]
        return list(map(self.of, dense_parts(tensor)))

    def state(self, tensor: torch.Tensor) -> int:
        return max((storage.state for storage in self.all_of(tensor)), default=UNKNOWN)

    def memory(self, tensor: torch.Tensor) -> int:
        """Where it lies, whatever kind of tensor it is. Call it with no function mode on."""
        if type(tensor) in ORDINARY:
            try:
                return self.of(tensor).memory
            except RuntimeError:
                pass  # it is sparse, or inside `vmap`
        with private.without_dispatch_modes():
            parts = self.all_of(private.unwrapped(tensor))
        return max(parts, key=lambda part: part.nbytes).memory if parts else self.host


def dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensors that own its memory. Call it with no mode on."""
    layout = tensor.layout
    if layout is torch.strided and (type(tensor) in ORDINARY or not hasattr(tensor, "__tensor_flatten__")):
        return [tensor]
    if hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [part for item in inner if isinstance(item, torch.Tensor) for part in dense_parts(item)]
    if layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return []
