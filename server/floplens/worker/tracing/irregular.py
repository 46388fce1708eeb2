"""Operators on tensors that are not plain strided ones: sparse, nested and quantised."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from floplens.worker.formulas.operands import stored, tensors_in
from floplens.worker.tracing import private, quantised
from floplens.worker.tracing.operators import Operator
from floplens.worker.tracing.shape_cache import MAX_PROBE_BYTES
from floplens.worker.tracing.simulation import Simulation
from floplens.worker.tracing.storages import KNOWN, MADE_UP, UNKNOWN, dense_parts

_PRODUCTS = {"mm": (0, 1), "bmm": (0, 1), "mv": (0, 1), "addmm": (1, 2), "_sparse_addmm": (1, 2)}
_WRAPPING = frozenset(("_sparse_coo_tensor_with_dims_and_tensors", "sparse_compressed_tensor"))
MAKERS = _WRAPPING | frozenset(
    """_sparse_coo_tensor_with_dims _to_sparse _to_sparse_csr _to_sparse_csc _to_sparse_bsr _to_sparse_bsc
    quantize_per_tensor quantize_per_channel quantize_per_tensor_dynamic _empty_affine_quantized
    _empty_per_channel_affine_quantized _make_per_tensor_quantized_tensor _make_per_channel_quantized_tensor
    _nested_tensor_from_mask _nested_tensor_from_tensor_list""".split()
)
"""They take dense operands, or none, and return such a tensor."""


def _sparse(simulation: Simulation, shape: torch.Size, entries: int, dtype: torch.dtype) -> Tensor:
    indices = simulation.phantom((len(shape), entries), torch.int64)
    values = simulation.phantom((entries,), dtype)
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False, is_coalesced=True)


def _by_shape(simulation: Simulation, operator: Operator, args: Any, kwargs: Any) -> Tensor | None:
    """The result of a sparse operator on unknown values, where its shape is plain to see."""
    if operator.name in _PRODUCTS and not operator.mutated:
        left, right = (args[position] for position in _PRODUCTS[operator.name])
        if left.layout is torch.strided or right.layout is torch.strided:
            shaped = [torch.empty(side.shape, dtype=side.dtype, device="meta") for side in (left, right)]
            return simulation.phantom_like(shaped[0] @ shaped[1])
    source = args[0] if args else None
    if not isinstance(source, Tensor) or source.is_quantized or source.is_nested:
        return None
    if operator.name == "_to_dense":
        return simulation.phantom(source.shape, source.dtype)
    if operator.name == "_coalesce":
        return _sparse(simulation, source.shape, stored(source), source.dtype)
    if operator.name.startswith("_to_sparse"):
        if source.layout is torch.strided:
            simulation.answers.size()
            simulation.assume("Which entries are zero depends on the data. None was taken to be.", True)
        return _sparse(simulation, source.shape, stored(source), source.dtype)
    return None


def run(simulation: Simulation, operator: Operator, args: Any, kwargs: Any) -> Any:
    operands = list(tensors_in([args, list(kwargs.values())]))
    state = max(map(simulation.storages.state, operands), default=KNOWN)
    if operator.name.startswith("_to_sparse") and state > MADE_UP:
        simulation.values_known(*operands)
    result = None
    if state > MADE_UP or (operator.name in _PRODUCTS and max(t.numel() for t in operands) > 2**24):
        result = _by_shape(simulation, operator, args, kwargs)
    if result is None:
        nbytes = sum(
            private.storage_nbytes(part.untyped_storage())
            for tensor in operands
            for part in dense_parts(tensor)
        )
        if state > MADE_UP and nbytes > MAX_PROBE_BYTES and operator.name not in _WRAPPING:
            raise NotImplementedError(
                f"{operator.function} on sparse, nested or quantised tensors has to run to show its result's "
                f"shape, and its operands are larger than the limit of {MAX_PROBE_BYTES >> 20} MiB"
            )
        targets = operator.written(args, kwargs)
        storages = [storage for target in targets for storage in simulation.storages.all_of(target)]
        for storage in storages:
            storage.state = max(storage.state, state)
        if (
            any(storage.state == UNKNOWN and storage.nbytes for storage in storages)
            and targets[0].layout is torch.strided
        ):
            result = targets[0]
        else:
            # Unknown operands read as zeros, which is as good as any value for a shape.
            result = operator.function(*args, **kwargs)
            if operator.function.namespace == "quantized" and "prepack" not in operator.name:
                state = UNKNOWN  # packed weights have lost what was known of their values
    if simulation.recording is not None and any(type(a) is torch.ScriptObject for a in tree_leaves(args)):
        args = tree_map_only(torch.ScriptObject, partial(quantised.unpacked, simulation), args)
        if simulation.gpu is not None:
            simulation.assume(
                "Layers of torch.ao run only on a CPU. They count as if the GPU could run them."
            )
    return simulation.account(operator, args, kwargs, result, state)
