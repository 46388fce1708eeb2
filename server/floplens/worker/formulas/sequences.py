"""Attention and recurrent layers, as the fused kernels that run them."""

from dataclasses import replace
from math import isqrt, prod

from torch import Tensor

from floplens.protocol.trace import Geometry
from floplens.worker.formulas.operands import (
    Counted,
    Formula,
    Operands,
    counts,
    elements,
    sums,
    tensors_in,
    whole,
)

CELL_FLOPS = {"lstm": 13, "gru": 10, "rnn_tanh": 2, "rnn_relu": 2}
"""For each hidden unit and step, beside the products and biases: joining the gates and activating them."""


def _density(call: Operands, keys: int, causal: bool) -> float:
    """The share of the scores, or of those under the diagonal, that a block mask or a window leaves."""
    window = call.get("window_size")
    left, right = window if isinstance(window, list) else (window, None)
    left, right = call.get("window_size_left", left), 0 if causal else call.get("window_size_right", right)
    if left is None or left < 0 or right is None or right < 0:
        return float(call.get("density", 1.0))
    hidden = sum(
        max(1 - (side + 1) / max(keys, 1), 0) ** 2 for side in ((left,) if causal else (left, right))
    )
    return float(1 - (hidden if causal else hidden / 2))


def _attention(backward: bool, heads_last: bool = False) -> Formula:
    def formula(call: Operands) -> Counted:
        query, key, value = (call.get(name, call.get(name[0])) for name in ("query", "key", "value"))
        packed = "sequences" in call.facts
        axis = -3 if heads_last or packed else -2
        width, value_width = query.shape[-1], value.shape[-1]
        queries, keys = query.shape[axis], key.shape[axis]
        rows = prod(query.shape[:-1])
        heads, scores = rows // max(queries, 1), rows * keys
        if packed:
            sequences = call.facts["sequences"]
            pairs = call.facts.get("pairs", queries * keys // sequences)
            # The forecast takes them as sequences of one length that have as many scores in all.
            scores, heads, queries = heads * pairs, heads * sequences, isqrt(pairs // sequences) or 1
            keys = queries
        masked = any(isinstance(call.get(name), Tensor) for name in ("attn_mask", "attn_bias", "bias"))
        causal = any(call.get(name) for name in ("is_causal", "causal", "custom_mask_type"))
        density = _density(call, keys, causal)
        geometry = Geometry(heads, queries, keys, (width + value_width) // 2, causal=causal, density=density)
        macs = scores * (width + value_width)
        if backward:
            count = scores + query.numel() + key.numel() + value.numel()
            return sums("attention", count, 2 * macs, 5 * scores, geometry=geometry, launches=2)
        softmax = (4 + masked) * scores - rows
        return sums("attention", scores + rows * value_width, macs, softmax, geometry=geometry)

    return formula


for _kernel in ("flash", "efficient", "cudnn"):
    counts(f"_scaled_dot_product_{_kernel}_attention")(_attention(False))
    counts(f"_scaled_dot_product_{_kernel}_attention_backward")(_attention(True))
for _name in (
    "floplens::flex_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_fused_attention_overrideable",
):
    counts(_name)(_attention(False))
    counts(f"{_name}_backward")(_attention(True))
counts("_scaled_dot_product_attention_math_for_mps _cudnn_attention_forward")(_attention(False))
counts("_cudnn_attention_backward")(_attention(True))
counts("""_flash_attention_forward _efficient_attention_forward torch_attn::_varlen_attn
    torch_attn::_varlen_attn_out flash_attn::_flash_attn_forward flash_attn::_flash_attn_varlen_forward""")(
    _attention(False, heads_last=True)
)
counts("""_flash_attention_backward _efficient_attention_backward torch_attn::_varlen_attn_backward
    flash_attn::_flash_attn_backward flash_attn::_flash_attn_varlen_backward""")(
    _attention(True, heads_last=True)
)


def _multi_head(query: Tensor, key: Tensor, heads: int) -> tuple[int, int, int]:
    """Sums, MACs and other arithmetic of four projections around attention."""
    width = query.shape[-1]
    projected = 2 * (query.numel() + key.numel())
    rows = query.numel() // width * heads
    scores = rows * key.shape[-2]
    macs = projected * width + 2 * query.numel() * key.shape[-2]
    return projected + scores + query.numel(), macs, projected + 4 * scores - rows


@counts("_native_multi_head_attention")
def _native_attention(call: Operands) -> Counted:
    width = call[0].shape[-1]
    dims = (1, call.n // width, width, width)
    return sums(
        "matmul", *_multi_head(call[0], call[1], call["num_head"]), geometry=Geometry(*dims), launches=7
    )


@counts("_transformer_encoder_layer_fwd")
def _encoder_layer(call: Operands) -> Counted:
    count, macs, other = _multi_head(call[0], call[0], call["num_heads"])
    hidden, width = call["ffn_weight_1"].shape
    tokens = call.n // width
    count += tokens * (hidden + width)
    macs += 2 * tokens * hidden * width
    other += tokens * (2 * hidden + width) + (2 + 2 * 7) * call.n
    return sums("matmul", count, macs, other, geometry=Geometry(1, tokens, width, width), launches=13)


def _recurrent_sizes(call: Operands) -> tuple[int, int, int, int]:
    """Tokens, sums for each token, MACs for each token, and other arithmetic for each token."""
    tokens = prod(call["source"].shape[:-1])
    matrices = [weight for weight in call["weights"] if weight.dim() == 2]
    biases = sum(weight.numel() for weight in call["weights"] if weight.dim() == 1)
    cells, _, hidden = call["state"][-1].shape
    count = sum(matrix.shape[0] for matrix in matrices)
    return tokens, count, elements(matrices), biases + cells * hidden * CELL_FLOPS[call["cell"]]


def _recurrent_geometry(call: Operands) -> Geometry:
    """As a product that is repeated: steps of all cells, batch, gates, hidden units."""
    cells, batch, hidden = call["state"][-1].shape
    return Geometry(cells * call["steps"], batch, call["weights"][0].shape[0], hidden)


@counts("floplens::recurrent")
def _recurrent(call: Operands) -> Counted:
    tokens, count, macs, other = _recurrent_sizes(call)
    return sums(
        "recurrent", tokens * count, tokens * macs, tokens * other, geometry=_recurrent_geometry(call)
    )


@counts("floplens::recurrent_backward")
def _recurrent_backward(call: Operands) -> Counted:
    """Each product has two gradients, less those that nothing asks for."""
    tokens, count, macs, other = _recurrent_sizes(call)
    weights = call["weights"]
    cells, batch, _ = call["state"][0].shape
    for_source, for_state, *for_weights = call["needed"]
    each = len(weights) // cells
    total = tokens * macs
    total += tokens * elements(
        [w for w, needed in zip(weights, for_weights, strict=True) if needed and w.dim() == 2]
    )
    if not for_source:
        total -= tokens * call["directions"] * weights[0].numel()
    if not for_state:
        total -= batch * elements(weights[1::each])
    return sums(
        "recurrent", 2 * tokens * count, total, 2 * tokens * other, geometry=_recurrent_geometry(call)
    )


def _quantised_recurrent(cell: str) -> Formula:
    def formula(call: Operands) -> Counted:
        """The packed weights of each cell come as a list of its matrices and biases."""
        source, state = call[0], call["hx"] if cell == "lstm" else [call["hx"]]
        steps = (
            len(call["batch_sizes"])
            if "batch_sizes" in call.names
            else source.shape[int(call["batch_first"])]
        )
        named = {"source": source, "state": state, "weights": [*tensors_in(call["params"])], "cell": cell}
        return _recurrent(replace(call, names=[*named, "steps"], values=[*named.values(), steps]))

    return formula


counts("quantized_lstm")(_quantised_recurrent("lstm"))
counts("quantized_gru")(_quantised_recurrent("gru"))


@counts("mkldnn_rnn_layer")
def _one_lstm_layer(call: Operands) -> Counted:
    tokens, (gates, hidden) = prod(call[0].shape[:-1]), call[2].shape
    other = 2 * gates * call["has_biases"] + hidden * CELL_FLOPS["lstm"]
    dims = (call[0].shape[0], call[0].shape[1], gates, hidden)
    return sums(
        "recurrent",
        2 * tokens * gates,
        tokens * elements(call[1], call[2]),
        tokens * other,
        geometry=Geometry(*dims),
    )


def _fused_cell(cell: str, passes: int) -> Formula:
    def formula(call: Operands) -> Counted:
        state = call.get("cx", call.get("hx", call[0]))
        return Counted("elementwise", passes * CELL_FLOPS[cell] * state.numel(), read=whole(call.read))

    return formula


counts("_thnn_fused_lstm_cell")(_fused_cell("lstm", 1))
counts("_thnn_fused_gru_cell")(_fused_cell("gru", 1))
counts("_thnn_fused_lstm_cell_backward_impl")(_fused_cell("lstm", 2))
counts("_thnn_fused_gru_cell_backward")(_fused_cell("gru", 2))
