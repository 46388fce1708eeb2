"""The loss of a training step when the scenario gives none."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from floplens.worker.tracing.nesting import tensors_within


def _ancestors(tensors: list[Tensor]) -> set[Any]:
    seen: set[Any] = set()
    waiting = [tensor.grad_fn for tensor in tensors]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(parent for parent, _ in node.next_functions)
    return seen


def default_loss(output: Any) -> Tensor | None:
    """The model's own loss if it returns one, else the sum of its outputs that need gradients."""
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(named, Tensor) and named.requires_grad:
        return named.sum() if named.dim() else named
    found = {id(tensor): tensor for tensor in tensors_within(output)}
    terms = [tensor for tensor in found.values() if tensor.requires_grad and tensor.is_floating_point()]
    scalars = [tensor for tensor in terms if tensor.dim() == 0]
    if scalars and len(scalars) < len(terms):
        # `(logits, loss)` has its loss; in `(output, auxiliary_loss)` the output still needs one.
        covered = _ancestors(scalars)
        terms = [tensor for tensor in terms if tensor.dim() == 0 or tensor.grad_fn not in covered]
    sums = [tensor.sum() if tensor.dim() else tensor for tensor in terms]
    return sum(sums[1:], sums[0]) if sums else None
