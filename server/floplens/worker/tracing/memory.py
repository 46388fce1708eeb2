"""The peak of a run and what it consists of, from the lives of its storages."""

from collections import Counter
from itertools import accumulate
from typing import NamedTuple

from floplens.records import FORWARD, OPTIMIZER, Memory
from floplens.worker.tracing.ledger import Block
from floplens.worker.tracing.recording import Recording, rounded

TIMELINE_POINTS = 400


class Roles(NamedTuple):
    """What the step knows of the storages, and what the optimizer adds to them."""

    inputs: set[int]
    gradients: set[int]
    """The ids of blocks."""
    optimizer_bytes: int = 0
    optimizer_temporary_bytes: int = 0


def _is_kept(recording: Recording, block: Block) -> bool:
    """Whether forward made it and it is still there when backward starts."""
    return 0 <= block.born < recording.backward_row < block.died


def kept_bytes(recording: Recording, on_gpu: bool) -> Counter[int]:
    """By site."""
    kept: Counter[int] = Counter()
    for block in recording.blocks if recording.backward_row >= 0 else ():
        if _is_kept(recording, block):
            kept[recording.row_site[block.born]] += rounded(block.nbytes) if on_gpu else block.nbytes
    return kept


def measure(recording: Recording, roles: Roles, on_gpu: bool) -> Memory:
    rows = max(len(recording.row_kernel), 1)
    sites, phases = recording.row_site or [-1], recording.row_phase or [FORWARD]
    sized = [(block, rounded(block.nbytes) if on_gpu else block.nbytes) for block in recording.blocks]
    changes = [0] * (rows + 1)
    changes[0] = roles.optimizer_bytes
    for block, nbytes in sized:
        born, died = block.born if block.born > 0 else 0, block.died
        if born < rows and born < died:
            changes[born] += nbytes
            changes[died if died < rows else rows] -= nbytes
    live = list(accumulate(changes[:rows]))
    if phases[-1] == OPTIMIZER:
        live[-1] += roles.optimizer_temporary_bytes
    peak = max(live)
    row = live.index(peak)

    weights = inputs = gradients = activations = 0
    for block, nbytes in sized:
        if block.born <= row < block.died:
            if id(block) in roles.inputs:
                inputs += nbytes
            elif block.born < 0:
                weights += nbytes
            elif id(block) in roles.gradients:
                gradients += nbytes
            elif _is_kept(recording, block):
                activations += nbytes
    parts = (weights, inputs, gradients, roles.optimizer_bytes, activations)

    stretch = -(-rows // TIMELINE_POINTS)
    highest = (live.index(max(live[at : at + stretch]), at) for at in range(0, rows, stretch))
    timeline = [(at, live[at], sites[at], phases[at]) for at in highest]
    return Memory(peak, *parts, peak - sum(parts), sites[row], phases[row], timeline)
