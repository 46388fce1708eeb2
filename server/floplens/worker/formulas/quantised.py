"""Products with packed or quantised weights, from torch, torch.ao and bitsandbytes."""

from dataclasses import replace

from floplens.protocol.trace import Geometry
from floplens.worker.formulas.elementwise import each
from floplens.worker.formulas.operands import (
    TABLE,
    Counted,
    Formula,
    Operands,
    counts,
    sums,
    tensors_in,
    whole,
)


@counts("""linear mkldnn_linear _weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu
    _weight_int4pack_mm_with_scales_and_zeros _dyn_quant_matmul_4bit _mixed_dtypes_linear
    _sparse_semi_structured_linear quantized::linear quantized::linear_relu quantized::linear_dynamic
    quantized::linear_relu_dynamic quantized::linear_dynamic_fp16 quantized::linear_relu_dynamic_fp16
    quantized::linear_leaky_relu quantized::linear_tanh bitsandbytes::gemm_4bit bitsandbytes::gemv_4bit
    bitsandbytes::int8_linear_matmul bitsandbytes::int8_scaled_mm floplens::packed_linear""")
def _packed_linear(call: Operands) -> Counted:
    """However the weight is packed, each output is a sum over the input's last axis."""
    count, columns, depth = call.out.numel(), call.out.shape[-1], call[0].shape[-1]
    packed_bias = "W_prepack" in call.names and len(call["W_prepack"]) > 1
    biased = count * (call.get("bias") is not None or packed_bias)
    geometry = Geometry(1, count // max(columns, 1), columns, depth)
    return sums("matmul", count, count * depth, biased, geometry=geometry)


@counts("bitsandbytes::int8_mixed_scaled_mm")
def _with_outliers(call: Operands) -> Counted:
    """It reads the input in 16 bits only for the outliers, which are taken to be none."""
    return replace(_packed_linear(call), read=whole(call.values[1:]))


def _packed_convolution(transposed: bool) -> Formula:
    def formula(call: Operands) -> Counted:
        packed = next(value for value in call.values if isinstance(value, list))
        weight, bias = (*packed, None)[:2]
        names, values = ["input", "weight", "bias", "transposed"], [call[0], weight, bias, transposed]
        return TABLE["convolution"](replace(call, names=names, values=values))

    return formula


for _rank in (1, 2, 3):
    for _ending in ("", "_relu", "_dynamic", "_add", "_add_relu"):
        TABLE[f"quantized::conv{_rank}d{_ending}"] = _packed_convolution(False)
        TABLE[f"quantized::conv_transpose{_rank}d{_ending}"] = _packed_convolution(True)


@counts("""quantized::embedding_byte quantized::embedding_4bit quantized::embedding_bag_byte
    quantized::embedding_bag_4bit""")
def _packed_rows(call: Operands) -> Counted:
    table = next(tensors_in(call.values))
    picked = min(call["indices"].numel() * table.shape[-1], table.numel())
    return Counted("gather", 2 * picked, read=[(table, picked), *whole(call["indices"])])


for _flops, _names in {
    0: "quantized::cat quantized::dropout",
    1: """quantized::add quantized::mul quantized::add_scalar quantized::mul_scalar quantized::relu6
        quantized::leaky_relu quantized::elu quantized::max_pool1d quantized::max_pool2d""",
    2: """quantized::add_relu quantized::mul_relu bitsandbytes::dequantize_4bit
        bitsandbytes::dequantize_blockwise bitsandbytes::int8_vectorwise_dequant
        bitsandbytes::int8_mm_dequant""",
    3: "bitsandbytes::int8_vectorwise_quant bitsandbytes::int8_double_quant bitsandbytes::quantize_blockwise",
    4: """quantized::batch_norm quantized::batch_norm2d quantized::batch_norm2d_relu quantized::batch_norm3d
        quantized::hardswish quantized::sigmoid""",
    6: "bitsandbytes::quantize_4bit",
    7: "quantized::layer_norm quantized::group_norm quantized::instance_norm",
}.items():
    counts(_names)(each(_flops))
