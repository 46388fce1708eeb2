"""Plays a run through the host's queue and the GPU's streams, to find what each kernel adds to its time."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from operator import mul
from typing import NamedTuple

from floplens.hardware import forecast
from floplens.hardware.device import Device
from floplens.hardware.efficiencies import EFFICIENCIES
from floplens.hardware.forecast import Time
from floplens.protocol.trace import LINK, Trace, Wait


class Exposure(NamedTuple):
    """The shares of two kinds of time that nothing hides."""

    launches: float
    """Of the time by which the host is slower than the kernels that it issues."""
    transfers: float


def _play(trace: Trace, hosts_s: Sequence[float], devices_s: Sequence[float]) -> Exposure:
    """The host issues kernels ahead of the GPU, so long ones hide the launches that follow them.

    Kernels share the GPU's processors and so take turns, whatever their streams. A transfer runs beside
    them, unless a stream or a wait orders the two.
    """
    transfers = [kernel.runs_on == LINK for kernel in trace.kernels]
    synchronises = [kernel.kind == "sync" for kernel in trace.kernels]
    waits: dict[int, list[Wait]] = defaultdict(list)
    for wait in trace.waits:
        waits[wait.row].append(wait)
    stream_s = [0.0] * (max([*trace.rows.stream, *(wait.stream for wait in trace.waits)], default=0) + 1)
    engine_s, ends_s = [0.0, 0.0], list[float]()
    host_s = latest_s = idle_s = 0.0
    for number, stream in zip(trace.rows.kernel, trace.rows.stream, strict=True):
        for wait in waits.get(len(ends_s), ()) if waits else ():
            if wait.stream < 0:
                host_s = max(host_s, ends_s[wait.awaited_row])
            else:
                stream_s[wait.stream] = max(stream_s[wait.stream], ends_s[wait.awaited_row])
        issue_s, run_s, end_s = hosts_s[number], devices_s[number], stream_s[stream]
        if issue_s or run_s:  # every operator of a run passes here, and `max` is slow
            engine = transfers[number]
            host_s += issue_s
            if run_s:
                end_s = (end_s if end_s > engine_s[engine] else engine_s[engine]) + run_s
            if host_s > end_s:
                idle_s += max(host_s - max(end_s, latest_s), 0.0)
                end_s = host_s
            stream_s[stream], latest_s = end_s, end_s if end_s > latest_s else latest_s
            if run_s:
                engine_s[engine] = end_s
        if synchronises[number]:
            host_s = max(host_s, end_s)
        ends_s.append(end_s)
    busy_s, surplus_s = [0.0, 0.0], 0.0
    for number, count in Counter(trace.rows.kernel).items():
        busy_s[transfers[number]] += count * devices_s[number]
        surplus_s += count * max(hosts_s[number] - devices_s[number], 0.0)
    computing_s, transferring_s = busy_s
    return Exposure(
        idle_s / surplus_s if surplus_s else 1.0,
        max(latest_s - computing_s - idle_s, 0.0) / transferring_s if transferring_s else 1.0,
    )


def kernel_times(
    trace: Trace, device: Device, efficiencies: Mapping[str, float] = EFFICIENCIES
) -> list[Time]:
    """For each of the trace's kernels. Summed over the rows, they are the time of the run."""
    times = list(map(forecast.forecaster(device, efficiencies), trace.kernels))
    if not device.is_gpu:
        return times
    hosts_s = [forecast.host_s(kernel, device) for kernel in trace.kernels]
    repeats = [kernel.repeats for kernel in trace.kernels]
    exposure = _play(trace, list(map(mul, hosts_s, repeats)), list(map(mul, map(sum, times), repeats)))

    def added(time: Time, host_s: float, runs_on: int) -> Time:
        idle_s = exposure.launches * max(host_s - sum(time), 0.0)
        share = exposure.transfers if runs_on == LINK else 1.0
        return Time(share * time.arithmetic_s, share * time.memory_s, share * time.launch_s + idle_s)

    return list(map(added, times, hosts_s, (kernel.runs_on for kernel in trace.kernels)))
