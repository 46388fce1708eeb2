"""Whether a run fits in a device's memory."""

from typing import Literal, NamedTuple

from floplens.hardware.device import Device

CONTEXT_BYTES = 2**30
"""The CUDA context, with its kernels and the libraries' workspaces."""
RESERVE = 0.1
"""What the caching allocator holds beyond the live tensors, as a share of the peak."""

Verdict = Literal["fits", "fits so far", "marginal", "does not fit"]


class Fit(NamedTuple):
    verdict: Verdict
    """"fits" with both allowances, "marginal" with only the context's, else "does not fit".

    A dry run "fits so far" where a part of the script that could need more has not been seen.
    """
    context_bytes: int
    reserve_bytes: int
    capacity_bytes: int


def room_for_tensors(device: Device) -> int:
    """The highest peak that fits."""
    return int((device.memory_bytes - CONTEXT_BYTES * device.is_gpu) / (1 + RESERVE))


def fit(peak_bytes: int, device: Device) -> Fit:
    context = CONTEXT_BYTES * device.is_gpu
    barely: Verdict = "marginal" if peak_bytes + context <= device.memory_bytes else "does not fit"
    verdict: Verdict = "fits" if peak_bytes <= room_for_tensors(device) else barely
    return Fit(verdict, context, round(RESERVE * peak_bytes), device.memory_bytes)
