"""What a formula gets and returns, and the traffic that an operator has unless its formula says otherwise."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
from torch import Tensor

from floplens.protocol.trace import Geometry


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            if isinstance(item, Tensor):
                yield item
            elif isinstance(item, (list, tuple)):
                yield from tensors_in(item)


def stored(tensor: Tensor) -> int:
    """The elements that reading all of it touches: a broadcast or overlapping view repeats some."""
    if tensor.layout != torch.strided:
        return int(tensor._nnz())
    if tensor.is_contiguous() or tensor.numel() == 0:
        return tensor.numel()
    axes = list(zip(tensor.shape, tensor.stride(), strict=True))
    return min(prod(size for size, step in axes if step), 1 + sum((size - 1) * step for size, step in axes))


@dataclass
class Operands:
    """One call of an operator. Its tensors have shapes, but their values mean nothing."""

    values: list[Any]
    """Every argument, in the order of the schema, with defaults filled in."""
    names: list[str]
    outputs: list[Tensor]
    read: list[Tensor]
    written: list[Tensor]
    weights: set[int]
    """The ids of the operands that are parameters or buffers, or made from them alone."""
    in_place: bool
    facts: dict[str, Any]
    """What the tracer has read from the operands' values for this formula."""

    def __getitem__(self, key: int | str) -> Any:
        return self.values[key if isinstance(key, int) else self.names.index(key)]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.names else default

    @property
    def out(self) -> Tensor:
        return (self.outputs or self.written)[0]

    @property
    def n(self) -> int:
        """The elements of the first tensor operand."""
        return next(tensors_in(self.values)).numel()


Touched = list[tuple[Tensor, int]]
"""Tensors, each with the number of its elements that a kernel touches."""


@dataclass
class Counted:
    """A formula's answer. Where it leaves None, the general rule applies."""

    kind: str
    flops: int = 0
    macs: int = 0
    madds: int | None = None
    """By default the same as `flops`."""
    read: Touched | None = None
    written: Touched | None = None
    dmas: tuple[int, int, int] | None = None
    """By input, weights and output."""
    geometry: Geometry | None = None
    launches: int = 1
    traffic: dict[str, int] = field(default_factory=dict)
    """`bytes_read` and `bytes_written`, where a user's formula states them."""


Formula = Callable[[Operands], Counted]

TABLE: dict[str, Formula] = {}
"""By operator name, without the namespace for ATen and without the underscore of an in-place variant."""


def counts(names: str) -> Callable[[Formula], Formula]:
    """Registers a formula for the operators in `names`, which white space separates."""

    def register(formula: Formula) -> Formula:
        TABLE.update(dict.fromkeys(names.split(), formula))
        return formula

    return register


def whole(*values: object) -> Touched:
    return [(tensor, stored(tensor)) for tensor in tensors_in(values)]


def elements(*values: object) -> int:
    return sum(stored(tensor) for tensor in tensors_in(values))


def sums(kind: str, count: int, macs: int, biased: int = 0, **rest: Any) -> Counted:
    """`count` sums that have `macs` products in all, and `biased` additions of something else."""
    madds = max(2 * macs - count, 0) + biased
    return Counted(kind, flops=2 * macs + biased, macs=macs, madds=madds, **rest)
