"""xformers' memory-efficient attention, as the operator of torch's that runs the same kernel."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor


class AttentionBias:
    """A mask that the kernel applies without a tensor."""

    causal = False


class LowerTriangularMask(AttentionBias):
    causal = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass


@dataclass
class BlockDiagonalMask(AttentionBias):
    queries: list[int]
    keys: list[int]
    causal: bool = False
    _batch_sizes: list[int] | None = None

    @classmethod
    def from_seqlens(cls, q_seqlen: Any, kv_seqlen: Any = None, **options: Any) -> "BlockDiagonalMask":
        return cls(list(map(int, q_seqlen)), list(map(int, kv_seqlen or q_seqlen)), cls.causal)

    @classmethod
    def from_tensor_list(cls, tensors: list[Tensor]) -> tuple["BlockDiagonalMask", Tensor]:
        mask = cls.from_seqlens([tensor.shape[1] for tensor in tensors for _ in range(len(tensor))])
        mask._batch_sizes = list(map(len, tensors))
        return mask, torch.cat([tensor.flatten(0, 1) for tensor in tensors]).unsqueeze(0)

    def make_causal(self) -> "BlockDiagonalMask":
        return replace(self, causal=True)

    def split(self, tensor: Tensor) -> list[Tensor]:
        batches = self._batch_sizes or [1] * len(self.queries)
        ends = accumulate(batches)
        sizes = [sum(self.queries[end - batch : end]) for batch, end in zip(batches, ends, strict=True)]
        parts = tensor[0].split(sizes)
        return [part.unflatten(0, (batch, -1)) for part, batch in zip(parts, batches, strict=True)]


class BlockDiagonalCausalMask(BlockDiagonalMask):
    causal = True


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any = None,
    p: float = 0.0,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Its operands have no axis for heads, one, or one for groups and one for the heads in each."""
    shape = (*query.shape[:-1], value.shape[-1])
    operands = [t.unsqueeze(2) if t.dim() == 3 else t.flatten(2, -2) for t in (query, key, value)]
    packing: list[Any] = [None] * 4
    if isinstance(attn_bias, BlockDiagonalMask):
        sides = attn_bias.queries, attn_bias.keys
        offsets = (
            torch.tensor([0, *accumulate(side)], dtype=torch.int32, device=query.device) for side in sides
        )
        packing = [*offsets, *map(max, sides)]
    bias = attn_bias if isinstance(attn_bias, Tensor) else None
    causal = isinstance(attn_bias, AttentionBias) and attn_bias.causal
    trains = torch.is_grad_enabled() and any(operand.requires_grad for operand in operands)
    result: Tensor = torch.ops.aten._efficient_attention_forward(
        *operands, bias, *packing, p, int(causal), trains
    )[0]
    return result.reshape(shape)


_MASKS = {
    **{each.__name__: each for each in (AttentionBias, BlockDiagonalMask, BlockDiagonalCausalMask)},
    **dict.fromkeys(("LowerTriangularMask", "LowerTriangularFromBottomRightMask"), LowerTriangularMask),
}
_ATTENTION = {
    **_MASKS,
    **dict.fromkeys(
        ("memory_efficient_attention", "memory_efficient_attention_forward"), memory_efficient_attention
    ),
    # The choices of a kernel, which all count alike.
    **dict.fromkeys(("MemoryEfficientAttentionFlashAttentionOp", "MemoryEfficientAttentionCutlassOp")),
}
MODULES: dict[str, Any] = {
    "xformers": {"__version__": "0.0.33"},
    "xformers.ops": {**_ATTENTION, "unbind": torch.unbind},
    "xformers.ops.fmha": _ATTENTION,
    "xformers.ops.fmha.attn_bias": _MASKS,
}
