"""Matrix products of every kind: vector, batched, grouped, sparse, scaled and integer."""

from math import prod

import torch
from torch import Tensor

from floplens.protocol.trace import Geometry
from floplens.worker.formulas.operands import (
    TABLE,
    Counted,
    Formula,
    Operands,
    counts,
    elements,
    stored,
    sums,
    whole,
)


def _is_sparse(tensor: Tensor) -> bool:
    return tensor.layout != torch.strided


def _product(call: Operands, left: Tensor, right: Tensor, bias: Tensor | None) -> Counted:
    count, depth = call.out.numel(), left.shape[-1]
    rows = left.shape[-2] if left.dim() > 1 else 1
    columns = right.shape[-1] if right.dim() > 1 else 1
    batch = prod(left.shape[:-2])
    biased = count if bias is not None and call.get("beta", 1) != 0 else 0
    if _is_sparse(left) and _is_sparse(right):
        # Which entries meet depends on their places, so take them to be evenly spread.
        return sums("sparse", 0, stored(left) * stored(right) // max(depth, 1), biased)
    if _is_sparse(left) or _is_sparse(right):
        macs = stored(left) * columns if _is_sparse(left) else stored(right) * rows
        return sums("sparse", min(count, macs), macs, biased)
    return sums(
        "matmul",
        count,
        batch * rows * columns * depth,
        biased,
        geometry=Geometry(batch, rows, columns, depth),
    )


@counts("mm bmm mv dot vdot _int_mm _sparse_sparse_matmul hspmm _sparse_mm_reduce_impl")
def _plain(call: Operands) -> Counted:
    return _product(call, call[0], call[1], None)


@counts("addmm baddbmm addbmm addmv _sparse_addmm sspaddmm")
def _added(call: Operands) -> Counted:
    return _product(call, call[1], call[2], call[0])


@counts("_addmm_activation")
def _activated(call: Operands) -> Counted:
    counted = _added(call)
    counted.flops += call.out.numel()
    counted.madds = (counted.madds or 0) + call.out.numel()
    return counted


@counts("addr")
def _outer(call: Operands) -> Counted:
    # A sum of one product is a plain multiplication, as in `torch.outer`.
    return Counted("elementwise", 2 * call.out.numel())


@counts("sparse_sampled_addmm")
def _sampled(call: Operands) -> Counted:
    count = stored(call[0])
    return sums("sparse", count, count * call[1].shape[-1], count)


@counts("_scaled_mm _scaled_mm_v2")
def _scaled(call: Operands) -> Counted:
    packed = 2 if "float4" in str(call[0].dtype) else 1
    rows, columns, depth = call[0].shape[0], call[1].shape[1], call[0].shape[1] * packed
    count = rows * columns
    biased = count * (call.get("bias") is not None)
    return sums("matmul", count, count * depth, biased, geometry=Geometry(1, rows, columns, depth))


@counts("_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2")
def _grouped(call: Operands) -> Counted:
    """Each row (or column, or step of the sum) belongs to one group, so it meets one matrix."""
    left, right = call[0], call[1]
    rows, depth, columns = left.shape[-2], left.shape[-1], right.shape[-1]
    count = call.out.numel()
    if left.dim() == right.dim() == 3:
        groups = left.shape[0]
    elif left.dim() == right.dim() == 2:
        groups = call.out.shape[0]
        depth = depth // groups or 1
    elif left.dim() == 2:
        groups = right.shape[0]
        rows = rows // groups or 1
    else:
        groups = left.shape[0]
        columns = columns // groups or 1
    macs = left.numel() * right.shape[-1] if left.dim() == 2 else count * depth
    read = whole(call.read)
    if (left.dim(), right.dim()) == (2, 3) and left.shape[0] < groups:
        # With fewer rows than groups, most matrices stay unread.
        read = [(t, n * left.shape[0] // groups if t is right else n) for t, n in read]
    biased = count * (call.get("bias") is not None)
    return sums("matmul", count, macs, biased, geometry=Geometry(groups, rows, columns, depth), read=read)


@counts(
    """torch_nn::_linear_cross_entropy_batch_chunked
    torch_nn::_linear_cross_entropy_batch_chunked_no_reduction"""
)
def _linear_cross_entropy(call: Operands) -> Counted:
    """With a reduction, the forward pass also makes the gradients that are asked for."""
    (rows, depth), columns = call[0].shape, call[1].shape[0]
    products = 1 + call.get("compute_input_grad", False) + call.get("compute_linear_weight_grad", False)
    count, dims = rows * columns, (products, rows, columns, depth)
    return sums("matmul", products * count, products * count * depth, 3 * count, geometry=Geometry(*dims))


@counts("_sparse_mm_reduce_impl_backward")
def _sparse_backward(call: Operands) -> Counted:
    macs = sum(call["output_mask"]) * stored(call[0]) * call[1].shape[-1]
    return sums("sparse", 0, macs)


@counts("_trilinear")
def _trilinear(call: Operands) -> Counted:
    """nn.Bilinear and its gradients: two products, the larger of which meets the whole weight."""
    shapes = []
    for operand, added in zip(call.values[:3], call.values[3:6], strict=True):
        sizes = iter(operand.shape)
        shapes.append([1 if axis in added else next(sizes) for axis in range(operand.dim() + len(added))])
    full = [max(sizes) for sizes in zip(*shapes, strict=True)]
    summed_first = [axis for axis in call["sumdim"] if axis in call["expand3"]]
    second = prod(size for axis, size in enumerate(full) if axis not in summed_first)
    first = prod(max(a, b) for a, b in zip(shapes[0], shapes[1], strict=True))
    count = call.out.numel()
    macs = first + second
    return sums("matmul", count, macs, geometry=Geometry(1, count, 1, macs // max(count, 1)), launches=2)


def _distances(passes: int) -> Formula:
    def formula(call: Operands) -> Counted:
        points, pairs = call.get("x1", call.get("self")), call.get("grad", call.out)
        return Counted("reduction", 3 * passes * pairs.numel() * points.shape[-1])

    return formula


TABLE.update(dict.fromkeys(("_cdist_forward", "_pdist_forward"), _distances(1)))
TABLE.update(dict.fromkeys(("_cdist_backward", "_pdist_backward"), _distances(2)))


@counts("_euclidean_dist")
def _euclidean(call: Operands) -> Counted:
    """One product, whose operands carry two more columns for the squared norms."""
    count, depth = call.out.numel(), call[0].shape[-1] + 2
    *batch, rows, columns = call.out.shape
    return sums(
        "matmul",
        count,
        count * depth,
        count + 2 * (call[0].numel() + call[1].numel()),
        geometry=Geometry(prod(batch), rows, columns, depth),
    )


@counts("matmul linear")
def _of_nested(call: Operands) -> Counted:
    """Other tensors turn these into `mm` and its kin."""
    count, depth = call.out.numel(), call[0].shape[-1]
    geometry = Geometry(1, count // call.out.shape[-1], call.out.shape[-1], depth)
    return sums("matmul", count, count * depth, count * (call.get("bias") is not None), geometry=geometry)


@counts("matmul_backward linear_backward")
def _of_nested_backward(call: Operands) -> Counted:
    gradient, source = call.get("grad", call.get("grad_output")), call["self"]
    wanted = sum(call.get("mask", call.get("output_mask"))[:2])
    geometry = Geometry(wanted, gradient.numel() // gradient.shape[-1], gradient.shape[-1], source.shape[-1])
    return sums(
        "matmul", elements(call.outputs), wanted * gradient.numel() * source.shape[-1], geometry=geometry
    )


def _factorisation(cubes: float) -> Formula:
    """The leading term for m×n matrices with m ≥ n: `cubes` × m × n²."""

    def formula(call: Operands) -> Counted:
        sides = call[0].shape[-2:]
        return Counted("solver", round(cubes * call[0].numel() * min(sides)))

    return formula


for _cubes, _names in (
    (1 / 3, "linalg_cholesky_ex cholesky linalg_ldl_factor_ex"),
    (2 / 3, "linalg_lu_factor_ex linalg_lu _linalg_det _linalg_slogdet cholesky_inverse"),
    (4 / 3, "geqrf linalg_householder_product"),
    (2, "linalg_inv_ex linalg_lstsq"),
    (8 / 3, "linalg_qr"),
    (9, "_linalg_eigh"),
    (10, "linalg_eigvals _linalg_eigvals"),
    (12, "linalg_matrix_exp"),
    (21, "_linalg_svd linalg_pinv"),
    (25, "linalg_eig"),
):
    counts(_names)(_factorisation(_cubes))


@counts("linalg_solve_triangular triangular_solve")
def _substitution(call: Operands) -> Counted:
    return Counted("solver", call.out.numel() * call.get("A", call[0]).shape[-1])


@counts("cholesky_solve _cholesky_solve_helper linalg_lu_solve linalg_ldl_solve")
def _two_substitutions(call: Operands) -> Counted:
    return Counted("solver", 2 * call.out.numel() * call.out.shape[-2])


@counts("_linalg_solve_ex")
def _solve(call: Operands) -> Counted:
    side = call[0].shape[-1]
    return Counted("solver", 2 * call[0].numel() * side // 3 + 2 * call.out.numel() * side)
