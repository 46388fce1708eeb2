"""Operators that make, copy or pick elements. Their cost is their traffic."""

import torch

from floplens.worker.formulas.operands import Counted, Operands, counts, elements, tensors_in, whole


@counts("""empty empty_like empty_strided empty_permuted new_empty new_empty_strided _efficientzerotensor
    _empty_affine_quantized _empty_per_channel_affine_quantized _local_scalar_dense _assert_async
    _assert_scalar _assert_tensor_metadata _linalg_check_errors _print record_stream
    _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors sparse_coo_tensor
    sparse_compressed_tensor _validate_compressed_sparse_indices sym_constrain_range
    sym_constrain_range_for_size _use_cudnn_ctc_loss _fused_sdp_choice resize resize_as""")
def _free(call: Operands) -> Counted:
    return Counted("free", read=[], written=[], launches=0)


@counts("""zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full scalar_tensor fill zero
    eye arange range linspace logspace tril_indices triu_indices fft_fftfreq fft_rfftfreq hann_window
    hamming_window bartlett_window blackman_window kaiser_window rand randn randint randperm rand_like
    randn_like randint_like uniform normal normal_functional random exponential cauchy geometric log_normal
    _new_zeros_with_same_feature_meta""")
def _fill(call: Operands) -> Counted:
    """Its first operand, if any, gives only the shape."""
    return Counted("fill", read=whole([t for t in call.read if t is not call.get("self")]))


@counts("copy _copy_from")
def _overwrite(call: Operands) -> Counted:
    return Counted("copy", read=whole(call.get("src", call[0])))


@counts("""clone _to_copy _lazy_clone lift_fresh_copy _reshape_copy _pin_memory cat stack _stack _chunk_cat
    repeat repeat_interleave roll flip rot90 tril triu constant_pad_nd reflection_pad1d reflection_pad2d
    reflection_pad3d replication_pad1d replication_pad2d replication_pad3d pixel_shuffle pixel_unshuffle
    channel_shuffle native_channel_shuffle im2col diag_embed block_diag complex select_backward
    slice_backward diagonal_backward select_scatter slice_scatter diagonal_scatter as_strided_scatter
    masked_fill where masked_scatter masked_scatter_backward masked_select max_unpool2d max_unpool3d
    _pack_padded_sequence lu_unpack int_repr bernoulli poisson binomial _standard_gamma _sample_dirichlet
    _to_dense _to_sparse _to_sparse_csr _to_sparse_csc _to_sparse_bsr _to_sparse_bsc _coalesce sparse_mask
    _sparse_mask_projection _convert_indices_from_coo_to_csr _convert_indices_from_csr_to_coo
    _convert_weight_to_int4pack _convert_weight_to_int4pack_for_cpu _make_per_tensor_quantized_tensor
    _make_per_channel_quantized_tensor _jagged_to_padded_dense_forward _padded_dense_to_jagged_forward
    _nested_tensor_from_tensor_list to_padded_tensor fsdp::all_gather_copy_in fsdp::split_with_sizes_copy
    fsdp::chunk_cat""")
def copy(call: Operands) -> Counted:
    return Counted("copy")


@counts("""col2im unfold_backward reflection_pad1d_backward reflection_pad2d_backward
    reflection_pad3d_backward replication_pad1d_backward replication_pad2d_backward
    replication_pad3d_backward embedding_dense_backward _transform_bias_rescale_qkv""")
def _accumulate(call: Operands) -> Counted:
    return Counted("gather", call.n)


@counts("embedding index _unsafe_index _unsafe_masked_index index_select gather take")
def _pick(call: Operands) -> Counted:
    """Reads only the rows that it picks."""
    picked = min(call.out.numel(), elements(call[0]))
    return Counted("gather", read=[(call[0], picked), *whole(call.values[1:])])


@counts("_embedding_bag _embedding_bag_forward_only")
def _bag(call: Operands) -> Counted:
    picked = call["indices"].numel() * call[0].shape[1]
    weighted = call["per_sample_weights"] is not None
    flops = max((1 + weighted) * picked - (0 if call["mode"] == 1 else call.out.numel()), 0)
    read = [(call[0], min(picked, elements(call[0]))), *whole(call.values[1:])]
    return Counted("gather", flops, read=read, written=whole(call.out))


@counts("_embedding_bag_backward _embedding_bag_dense_backward _embedding_bag_per_sample_weights_backward")
def _bag_backward(call: Operands) -> Counted:
    return Counted("gather", call["indices"].numel() * call[0].shape[-1])


@counts("embedding_renorm")
def _renormalise(call: Operands) -> Counted:
    rows = [(call[0], min(call[1].numel() * call[0].shape[1], call.n))]
    return Counted("gather", 3 * rows[0][1], read=rows + whole(call[1]), written=rows)


def _placed(call: Operands) -> int:
    """How many elements a scattering operator places."""
    target = call[0]
    if "indices" not in call.names:
        index = call["index"]
        along = "dim" in call.names and index.dim() <= 1 and target.dim() > 1
        return int(index.numel() * (target.numel() // max(target.shape[call["dim"]], 1) if along else 1))
    indices = list(tensors_in(call["indices"]))
    if any(index.dtype in (torch.bool, torch.uint8) for index in indices):
        return int(call["values"].numel() if call["values"].dim() else target.numel())
    sides = [side for side, index in zip(target.shape, call["indices"], strict=False) if index is not None]
    places = torch.Size(torch.broadcast_shapes(*(index.shape for index in indices))).numel()
    return int(places * target.numel() // max(torch.Size(sides).numel(), 1))


def _scatter(call: Operands, adds: bool) -> Counted:
    """In place, it touches only the elements that it places. Otherwise it copies the rest."""
    placed = _placed(call)
    counted = Counted("gather", placed * adds)
    if call.in_place:
        touched = [(call[0], min(placed, call.n))]
        counted.read = touched * adds + whole(call.values[1:])
        counted.written = touched
    return counted


@counts("""scatter index_copy index_fill index_put _index_put_impl _unsafe_index_put put""")
def _place(call: Operands) -> Counted:
    return _scatter(call, bool(call.get("accumulate") or call.get("reduce")))


@counts("scatter_add scatter_reduce index_add index_reduce _unsafe_masked_index_put_accumulate")
def _add_at(call: Operands) -> Counted:
    return _scatter(call, True)
