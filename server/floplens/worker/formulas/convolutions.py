"""Convolutions of any rank, plain or transposed, and their gradients."""

from math import prod

from torch import Tensor

from floplens.protocol.trace import Geometry
from floplens.worker.formulas.operands import TABLE, Counted, Formula, Operands, counts, elements, sums, whole


def _as_product(
    source: Tensor, weight: Tensor, result: Tensor, transposed: bool
) -> tuple[int, int, int, int]:
    """As a product: groups, positions, output channels in a group, products in a sum."""
    rank = weight.dim() - 2
    channels_in, channels_out = source.shape[-rank - 1], result.shape[-rank - 1]
    groups = (channels_out if transposed else channels_in) // max(weight.shape[1], 1) or 1
    positions = (
        source.numel() // max(channels_in, 1) if transposed else result.numel() // max(channels_out, 1)
    )
    return groups, positions, channels_out // groups, channels_in // groups * prod(weight.shape[2:])


def _window(call: Operands, source: Tensor, weight: Tensor) -> tuple[int, int, bool]:
    """What decides the kernel that runs it: taps, stride, and whether channels are the innermost axis."""
    channels_last = any(t.dim() > 3 and t.stride(1) == 1 and not t.is_contiguous() for t in (source, weight))
    return prod(weight.shape[2:]), max(call.get("stride") or [1]), channels_last


def _kind(weight: Tensor, groups: int) -> str:
    return "depthwise" if groups > 1 and weight.shape[1] == 1 else "convolution"


def _forward(always_transposed: bool) -> Formula:
    def formula(call: Operands) -> Counted:
        source, weight, bias, result = call[0], call[1], call.get("bias"), call.out
        transposed = always_transposed or call.get("transposed", False)
        dims = groups, positions, channels, depth = _as_product(source, weight, result, transposed)
        count = groups * positions * channels
        constants = 5 * (weight.dim() - 2) if transposed else 0
        dmas = (depth * result.numel(), elements(weight, bias) + constants, result.numel())
        window = _window(call, source, weight)
        counted = sums(
            _kind(weight, groups), count, count * depth, geometry=Geometry(*dims, *window), dmas=dmas
        )
        if bias is not None:
            counted.flops += result.numel()
            counted.madds = 2 * counted.macs
            counted.launches = 2
        return counted

    return formula


counts("""convolution _convolution convolution_overrideable cudnn_convolution miopen_convolution
    miopen_depthwise_convolution mkldnn_convolution _mps_convolution _conv_depthwise2d conv_depthwise3d
    _slow_conv2d_forward slow_conv3d_forward slow_conv_dilated2d slow_conv_dilated3d
    _nnpack_spatial_convolution cudnn_convolution_relu cudnn_convolution_add_relu""")(_forward(False))
counts("""cudnn_convolution_transpose miopen_convolution_transpose _mps_convolution_transpose
    slow_conv_transpose2d slow_conv_transpose3d""")(_forward(True))


@counts("convolution_backward convolution_backward_overrideable _slow_conv2d_backward")
def _backward(call: Operands) -> Counted:
    """The input's gradient and the weight's each cost what the forward pass did."""
    gradient, source, weight = call[0], call[1], call[2]
    for_input, for_weight, for_bias = call["output_mask"]
    dims = _as_product(source, weight, gradient, call.get("transposed", False))
    count = for_input * source.numel() + for_weight * weight.numel()
    return sums(
        _kind(weight, Geometry(*dims).batch),
        count,
        (for_input + for_weight) * prod(dims),
        for_bias * gradient.numel(),
        geometry=Geometry(*dims, *_window(call, source, weight)),
        read=whole(gradient, [weight] * for_input, [source] * for_weight),
        launches=for_input + for_weight + for_bias,
    )


@counts("conv_tbc")
def _time_first(call: Operands) -> Counted:
    width, channels_in, channels_out = call[1].shape
    count, depth = call.out.numel(), width * channels_in
    dims = (1, count // channels_out, channels_out, depth)
    dmas = (depth * count, elements(call[1], call[2]), count)
    return sums("convolution", count, count * depth, count, geometry=Geometry(*dims), dmas=dmas)


def _deformable(call: Operands) -> Counted:
    """Each tap is first sampled from four neighbours."""
    counted = TABLE["convolution"](call)
    assert counted.geometry is not None
    sampling = 7 * counted.geometry.batch * counted.geometry.rows * counted.geometry.depth
    counted.flops += sampling
    counted.madds = (counted.madds or 0) + sampling
    return counted


TABLE["torchvision::deform_conv2d"] = _deformable


@counts("torchvision::_deform_conv2d_backward")
def _deformable_backward(call: Operands) -> Counted:
    dims = groups, positions, _, depth = _as_product(call[1], call[2], call[0], False)
    count = call[1].numel() + call[2].numel()
    return sums(
        "convolution",
        count,
        2 * prod(dims),
        14 * groups * positions * depth,
        geometry=Geometry(*dims),
        launches=4,
    )
