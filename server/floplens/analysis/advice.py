"""Advice on a model's lines, each piece with what it would save."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from floplens.analysis.costs import Figures
from floplens.analysis.findings import Findings
from floplens.hardware.forecast import LAUNCH_S
from floplens.protocol.trace import FREE, Finding, Line

LEAST_SHARE = 0.01
"""Of the step's time. A rewrite that saves less is not worth the reader's attention."""
MOST_LINES = 24
MISTAKES = ("unused-parameters", "plain-list")
"""These are likely to be bugs; the others only cost time."""
_ONLY_FOR_TIME = ("fused-attention", "tensor-cores")
_ONLY_ON_GPU = ("synchronisation", "tensor-cores")


class Advice(NamedTuple):
    kind: str
    line: Line
    findings: Sequence[Finding]
    saved_s: float
    """Forecast, for the target."""

    @property
    def params(self) -> int:
        return sum(finding.params for finding in self.findings)


def _seconds_with(figures: Figures, found: Sequence[Finding]) -> float:
    """The forecast of the same run with the findings' operators replaced."""
    trace = figures.trace
    kernels, numbers = [*trace.kernels, FREE], list(trace.rows.kernel)
    for finding in found:
        for row in finding.rows:
            numbers[row] = len(trace.kernels)
        if finding.instead is not None:
            instead = finding.instead._replace(repeats=kernels[trace.rows.kernel[finding.rows[0]]].repeats)
            if instead != kernels[-1]:
                kernels.append(instead)
            numbers[finding.rows[0]] = len(kernels) - 1
    other = trace._replace(kernels=kernels, rows=trace.rows._replace(kernel=numbers))
    return Figures(other, figures.target).total.forecast_s


def advise(figures: Figures) -> list[Advice]:
    trace, target, total_s = figures.trace, figures.target, figures.total.forecast_s
    grouped: dict[tuple[str, int, int], list[Finding]] = defaultdict(list)
    for finding in Findings(trace).all():
        if target.is_gpu or finding.kind not in _ONLY_ON_GPU:
            grouped[finding.kind, finding.file, finding.line].append(finding)
    advice = []
    for (kind, file, line), found in list(grouped.items())[:MOST_LINES]:
        saved_s = max(total_s - _seconds_with(figures, found), 0) if found[0].rows else 0.0
        if kind == "synchronisation":  # after each wait the GPU has nothing to do until the next launch
            saved_s += len(found) * (target.launch_s or LAUNCH_S)
        if saved_s >= LEAST_SHARE * total_s or kind not in _ONLY_FOR_TIME:
            advice.append(Advice(kind, (trace.files[file], line), found, saved_s))
    return sorted(advice, key=lambda piece: (piece.kind not in MISTAKES, -piece.saved_s))
