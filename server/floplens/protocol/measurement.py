"""What the measuring engine reports of real runs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Rate(NamedTuple):
    """For each second."""

    achieved: float
    peak: float | None = None


class Calibration(NamedTuple):
    label: str
    memory_bytes: int
    bandwidth: float
    """Bytes a second, read and written together, of a large elementwise operator."""
    rates: Mapping[str, float]
    """FLOP/s of a large matrix product, by precision."""
    launch_s: float
    units: int = 0
    cache_bytes: int = 0
    disturbed: bool = False
    """The machine was busy, so these may be the figures of one thread."""
    capability: tuple[int, int] = (8, 0)


class Measurement(NamedTuple):
    device: str
    total_s: float
    """The median of whole runs with no hooks."""
    spread_s: float
    """Their interquartile range."""
    runs: int
    final: bool
    layers: Mapping[str, float] = {}
    lines: Sequence[tuple[str, int, float]] = ()
    notes: Sequence[str] = ()
    """Sentences to show as they are. They cover the fields below."""
    stable: bool = True
    """Whether the median settled before the time budget was spent."""
    phases: Sequence[tuple[str, float]] = ()
    """Of a training step."""
    watched_s: float | None = None
    """All that was timed in a run for layers and lines. If it exceeds `total_s`, they are scaled down."""
    launch_overhead_s: float | None = None
    """The part of `total_s` in which no kernel ran."""
    peak_bytes: int | None = None
    reserved_bytes: int | None = None
    predicted_peak_bytes: int | None = None
    flops: Rate | None = None
    bandwidth: Rate | None = None
    events: Sequence[tuple[str, int, str]] = ()
    """File, line and message of each copy between host and device, and of each wait for the device."""
    own_lines: Sequence[tuple[str, int, float]] = ()
    """As `lines`, but each without the user's lines beneath it."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "device": self.device,
            "spread_s": self.spread_s,
            "runs": self.runs,
            "stable": self.stable,
            "phases": {f"{name}_s": seconds for name, seconds in self.phases} or None,
            "launch_overhead_s": self.launch_overhead_s,
            "peak_bytes": self.peak_bytes,
            "reserved_bytes": self.reserved_bytes,
            "predicted_peak_bytes": self.predicted_peak_bytes,
            "flops_per_s": self.flops and self.flops._asdict(),
            "bytes_per_s": self.bandwidth and self.bandwidth._asdict(),
            "events": [{"file": file, "line": line, "message": text} for file, line, text in self.events],
            "notes": list(self.notes),
        }
