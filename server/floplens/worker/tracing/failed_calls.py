"""Leaves the operands of a call that failed on its error, for the message and for the next guess."""

from typing import Any, NamedTuple

import torch

from floplens.worker.formulas.operands import tensors_in
from floplens.worker.tracing import private
from floplens.worker.tracing.simulation import Simulation


class Operand(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    weight: bool
    row: int
    """That made its storage, or -1."""
    sources: int


class FailedCall(NamedTuple):
    name: str
    operands: list[Operand]
    plain: list[Any]
    """The numbers and lists of numbers among its arguments."""


def note_call(simulation: Simulation, error: BaseException, name: str, args: Any) -> None:
    """Adds it after the failed calls that it made."""
    operands = []
    with private.without_modes():
        for tensor in () if private.transforms_active() else tensors_in(args):
            if not tensor.is_nested and (storages := simulation.storages.all_of(tensor)):
                own = storages[-1]
                row = own.start if own.recording is simulation.recording else -1
                operands.append(Operand(tuple(tensor.shape), tensor.dtype, own.weight, row, own.sources))
    plain = [v for v in args if isinstance(v, (int, list, tuple)) and next(tensors_in(v), None) is None]
    error.__dict__.setdefault("floplens_calls", []).append(FailedCall(name, operands, plain))


def failed_calls(error: BaseException | None) -> list[FailedCall]:
    """Innermost first."""
    return getattr(error, "floplens_calls", [])
