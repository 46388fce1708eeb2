"""What an optimizer's step costs, as torch implements it on the target.

A step does the same to every parameter, so a table of its passes stands in for tracing it.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from floplens.protocol.trace import Kernel, Work


class Pass(NamedTuple):
    """One elementwise operator over all the parameters. It writes one tensor."""

    name: str
    reads: int
    flops: int


class Trained(NamedTuple):
    """A parameter that has a gradient."""

    nbytes: int
    updated_elements: int
    updated_bytes: int
    """Less than all of it if the gradient is sparse."""
    memory: int


class Optimizer(NamedTuple):
    states: int
    """Tensors of each parameter's size that it keeps."""
    passes: Sequence[Pass]
    has_denominator: bool = False


_ADAM = (
    Pass("lerp", 2, 3),
    Pass("mul", 1, 1),
    Pass("addcmul", 3, 3),
    Pass("sqrt", 1, 1),
    Pass("div", 1, 1),
    Pass("add", 1, 1),
    Pass("addcdiv", 3, 3),
)
_DESCEND = Pass("add", 2, 2)
OPTIMIZERS = {
    "adamw": Optimizer(2, (Pass("mul", 1, 1), *_ADAM), has_denominator=True),
    "adam": Optimizer(2, _ADAM, has_denominator=True),
    "sgd": Optimizer(0, (_DESCEND,)),
    "sgd-momentum": Optimizer(1, (Pass("mul", 1, 1), Pass("add", 2, 1), _DESCEND)),
    "none": Optimizer(0, ()),
}
UNSCALE = Pass("unscale", 1, 2)
"""What the gradient scaler adds under float16 autocast."""

# The limits of one multi-tensor launch, from ATen/native/cuda/MultiTensorApply.cuh.
_TENSORS_A_LAUNCH = {1: 110, 2: 64, 3: 48}
_ELEMENTS_A_LAUNCH = 320 * 65536


def kernels(passes: Sequence[Pass], sizes: Sequence[Trained], foreach: bool) -> list[Kernel]:
    elements, nbytes = sum(each.updated_elements for each in sizes), sum(each.updated_bytes for each in sizes)
    made = []
    for name, reads, flops in passes if sizes else ():
        work = Work(
            0, flops * elements, flops * elements, reads * nbytes, nbytes, 0, reads * elements, elements
        )
        grouped = max(-(-len(sizes) // _TENSORS_A_LAUNCH[reads]), -(-elements // _ELEMENTS_A_LAUNCH))
        operator = f"optimizer::{'_foreach_' * foreach}{name}"
        made.append(
            Kernel(operator, "elementwise", "float32", work, launches=grouped if foreach else len(sizes))
        )
    return made


def temporaries(optimizer: Optimizer, trained: Sequence[Trained], foreach: bool) -> list[int]:
    """Adam's denominators: all at once with `foreach`, else two for one parameter beside the last one's."""
    sizes = [each.updated_bytes for each in trained if optimizer.has_denominator]
    if foreach or not sizes:
        return sizes
    return max(([before, size, size] for before, size in pairwise([0, *sizes])), key=sum)
