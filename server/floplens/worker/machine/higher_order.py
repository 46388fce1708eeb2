"""Operators that take functions, such as `cond`, `scan` and `map`. They run as torch runs them in Python."""

from math import ceil
from typing import Any

import torch
from torch import Tensor

from floplens.worker.machine.fused import FlexAttention
from floplens.worker.tracing import private
from floplens.worker.tracing.simulation import Simulation


def _density(simulation: Simulation, queries: int, keys: int, block_mask: tuple[Any, ...]) -> float:
    """The share of the blocks of scores that the mask leaves. Its tuple has lengths only in newer torch."""
    tables = [item for item in block_mask if item is None or isinstance(item, Tensor)]
    partial_counts, _, full_counts, *_ = tables
    *_, rows, columns = (item for item in block_mask if isinstance(item, int))
    counts = [each for each in (partial_counts, full_counts) if each is not None]
    with private.without_modes():
        if not simulation.values_known(*counts):
            simulation.assume(
                "The block mask is not known here, so the time is that of attention in full.", True
            )
            return 1.0
        blocks = sum(float(each[..., : ceil(queries / rows)].sum(-1).double().mean()) for each in counts)
    return min(blocks / (ceil(queries / rows) * ceil(keys / columns)), 1.0)


def _flex_attention(simulation: Simulation, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    _, block_mask, *_ = rest
    simulation.assume("FlexAttention counts as compiled. Its score function and its mask's are not counted.")
    density = _density(simulation, query.shape[2], key.shape[2], block_mask)
    result, statistics = FlexAttention.apply(query, key, value, density)
    has_maxima = hasattr(torch.nn.attention.flex_attention, "AuxOutput")
    return result, statistics, *[statistics.detach()] * has_maxima


def run(simulation: Simulation, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call it with both modes on. Autograd then records the operators inside, and not the operator itself."""
    if operator.name() == "flex_attention":
        return _flex_attention(simulation, *args)
    kernel = private.eager_kernel(operator)
    if kernel is None:
        raise NotImplementedError(
            f"the higher-order operator {operator.name()} runs only once it is compiled"
        )
    return kernel(*args, **kwargs)
