"""Follows every storage: what is known of its values, and when it lives."""

import weakref
from typing import Any

import torch

# What is known of a storage's values. A result is in the worst state of its operands.
KNOWN = 0
MADE_UP = 1
"""Real memory, but the values stand in for data: random token ids, evenly spread routing."""
TOO_LARGE = 2
"""They could be computed, and are if the code turns out to need them."""
UNKNOWN = 3

FOREIGN_REAL_BYTES = 2**20
ALIVE = 2**62
ORDINARY = (torch.Tensor, torch.nn.Parameter)


class Block(weakref.ref[torch.UntypedStorage]):
    """One storage. `born` and `died` are rows of the recording `owner`; -1 is before the first."""

    __slots__ = (
        "born",
        "died",
        "foreign",
        "key",
        "nbytes",
        "owner",
        "parameter",
        "sources",
        "state",
        "weight",
    )
    key: int
    nbytes: int
    state: int
    weight: bool
    parameter: int
    sources: int
    """A bit for each of the model's input tensors that it was computed from."""
    foreign: bool
    owner: Any
    born: int
    died: int


class Ledger:
    def __init__(self) -> None:
        self.blocks: dict[int, Block] = {}
        self.rows: list[int] = []
        """The current recording's rows, whose length is the clock."""
        self._on_death = self._release

    def _release(self, block: Block) -> None:
        block.died = len(self.rows)
        if self.blocks.get(block.key) is block:
            del self.blocks[block.key]

    def add(self, storage: torch.UntypedStorage, nbytes: int, state: int, weight: bool = False) -> Block:
        block = Block(storage, self._on_death)
        block.key = storage._cdata
        block.nbytes = nbytes
        block.state = state
        block.weight = weight
        block.parameter = block.born = -1
        block.sources = 0
        block.foreign = False
        block.owner = None
        block.died = ALIVE
        self.blocks[block.key] = block
        return block

    def of(self, tensor: torch.Tensor) -> Block:
        """The block of a dense tensor, which may have been made out of our sight."""
        storage = tensor.untyped_storage()
        block = self.blocks.get(storage._cdata)
        if block is None:
            nbytes = storage.nbytes()
            state = UNKNOWN if not tensor.is_cpu else KNOWN if nbytes <= FOREIGN_REAL_BYTES else TOO_LARGE
            block = self.add(storage, nbytes, state)
            block.foreign = True
        return block

    def all_of(self, tensor: torch.Tensor) -> list[Block]:
        return list(map(self.of, dense_parts(tensor)))

    def state(self, tensor: torch.Tensor) -> int:
        return max((block.state for block in self.all_of(tensor)), default=UNKNOWN)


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
