"""Fits the forecast's efficiencies to published timings, and says how well they carry over.

    python scripts/fit_forecast.py TIMINGS.json [--write] [--compare OTHER.json] [--traces FOLDER]

A file of timings is a list of {"name", "source", "model", "input", "precision", "target", "published_ms"},
with "train" if it is a training step. The letters at the start of a name are the model's family.
"""

import argparse
import hashlib
import json
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import floplens
from floplens.analysis import timeline
from floplens.hardware import efficiencies, forecast
from floplens.hardware.datasheets import DEVICES
from floplens.hardware.demands import Demand
from floplens.hardware.forecast import Time
from floplens.protocol.decoding import decode
from floplens.protocol.trace import Trace

Array = NDArray[np.float64]

FOLDS = 5
FAMILY_LETTERS = 5
ROBUST_ABOVE = 0.1
"""Errors larger than this count by their size and not by its square, so that odd timings do little harm."""
STEPS = 30


class Prior(NamedTuple):
    """What to believe of an efficiency where the timings say little."""

    value: float
    doubt: float
    """The standard deviation of its logarithm."""
    most: float
    meaning: str


def _traffic(value: float, meaning: str) -> Prior:
    return Prior(value, 0.25 if value >= 0.75 else 0.8, 0.95, f"of the bandwidth: {meaning}")


def _product(value: float, meaning: str) -> Prior:
    return Prior(value, 0.25 if value >= 0.75 else 0.8, 1.0, f"of a large product's rate: {meaning}")


def _lanes(value: float, meaning: str) -> Prior:
    return Prior(value, 0.8, 1.0, f"for each lane and clock: {meaning}")


PRIORS = {
    "matmul": _product(0.9, "products on tensor cores"),
    "matmul_unaligned": _product(0.6, "those whose rows are no multiple of 16 bytes"),
    "matmul_fp32": _product(0.9, "products and attention without tensor cores"),
    "convolution": _product(0.85, "convolutions with a window"),
    "pointwise": _product(0.8, "1×1 convolutions"),
    "grouped": _product(0.6, "grouped convolutions"),
    "attention": _product(0.85, "fused attention"),
    "dense": _traffic(0.88, "elementwise, operands laid out alike"),
    "strided": _traffic(0.8, "with gaps or broadcasts; pools and gathers"),
    "transposed": _traffic(0.5, "with operands along different axes"),
    "matmul_traffic": _traffic(0.85, "products"),
    "convolution_traffic": _traffic(0.85, "convolutions"),
    "transposing": _traffic(0.85, "to and from channels last, around a convolution"),
    "depthwise_traffic": _traffic(0.8, "depthwise convolutions"),
    "attention_traffic": _traffic(0.8, "fused attention"),
    "recurrent": _traffic(0.8, "a recurrent layer's gates and weights"),
    "norm": _traffic(0.75, "norms"),
    "softmax": _traffic(0.75, "softmax"),
    "reduction": _traffic(0.8, "sums and the like"),
    "cache": _lanes(0.3, "bytes from the cache"),
    "elementwise_flop": _lanes(0.7, "elementwise FLOPs"),
    "indexing": _lanes(0.04, "elements whose addresses must be worked out"),
    "attention_score": _lanes(0.3, "scores through attention's softmax"),
    "depthwise_tap": _lanes(0.5, "MACs of a depthwise 3×3 or 5×5"),
    "depthwise_wide_tap": _lanes(0.15, "MACs of any other depthwise window"),
    "depthwise_output": _lanes(0.05, "outputs of a depthwise convolution"),
    "norm_row": _lanes(1e-4, "rows of a norm"),
    "softmax_row": _lanes(2e-3, "rows of a softmax"),
    "reduction_row": _lanes(1e-2, "results of a reduction"),
    "window_tap": _lanes(0.1, "FLOPs of pools, sorts and the rest"),
    "window_output": _lanes(0.01, "outputs of pools and gathers"),
}


class Case(NamedTuple):
    name: str
    target: str
    precision: str | None
    trace: Trace
    published_s: float

    @property
    def family(self) -> str:
        return re.split("[^a-z]", self.name.lower())[0][:FAMILY_LETTERS]

    def time(self, fitted: Mapping[str, float]) -> Time:
        """By the product's own forecast."""
        times = timeline.kernel_times(self.trace, DEVICES[self.target], fitted)
        return Time(*np.bincount(self.trace.rows.kernel, minlength=len(times)) @ np.array(times))

    def error(self, fitted: Mapping[str, float]) -> float:
        return sum(self.time(fitted)) / self.published_s - 1


def load(file: Path, session: floplens.Session, folder: Path | None) -> list[Case]:
    """Counts each model once for all devices that would pick the same kernels."""
    cases, traces = [], {}
    for entry in json.loads(file.read_text(encoding="utf-8")):
        call: dict[str, Any] = {
            key: entry.get(key) for key in ("source", "model", "input", "precision", "train")
        }
        key = hashlib.sha256(json.dumps([call, DEVICES[entry["target"]].capability]).encode()).hexdigest()[
            :20
        ]
        kept = folder and folder / f"{key}.json"
        if kept and kept.exists():
            traces[key] = decode(json.loads(kept.read_text(encoding="utf-8")), Trace)
        elif key not in traces:
            result = session.profile(**call, target=entry["target"])._models[0].result
            if result.failure or result.trace is None:
                raise SystemExit(
                    f"{entry['name']} cannot be counted: {result.failure and result.failure.message}"
                )
            traces[key] = result.trace
            if kept:
                kept.parent.mkdir(parents=True, exist_ok=True)
                kept.write_text(json.dumps(result.trace), encoding="utf-8")
        cases.append(
            Case(entry["name"], entry["target"], call["precision"], traces[key], entry["published_ms"] / 1e3)
        )
    return cases


class Problem:
    """The forecast as matrices, with a row for each kernel of each case and a column for each efficiency."""

    def __init__(self, cases: Sequence[Case]) -> None:
        columns = {name: number for number, name in enumerate(PRIORS)}
        rows: list[Array] = []
        self._starts, launches = [], []
        start = {name: prior.value for name, prior in PRIORS.items()}
        for case in cases:
            device, trace = DEVICES[case.target], case.trace
            demand = Demand(device)
            self._starts.append(len(rows))
            for number, count in Counter(trace.rows.kernel).items():
                row = np.zeros((2, len(columns)))
                for side, demands in enumerate(demand.of(trace.kernels[number])):
                    for name, seconds in demands:
                        row[side, columns[name]] += count * seconds
                rows.append(row)
            launches.append(case.time(start).launch_s)
        self._arithmetic, self._memory = np.stack(rows, axis=1)
        self._launch_s = np.array(launches)
        self._published = np.log([case.published_s for case in cases])

    def _errors(self, logs: Array) -> tuple[Array, Array]:
        """Of the logarithm of each case's time, and their derivatives."""
        order, slowness = forecast.OVERLAP, np.exp(-logs)
        arithmetic, memory = self._arithmetic @ slowness, self._memory @ slowness
        times = (arithmetic**order + memory**order) ** (1 / order) + 1e-30
        totals = np.add.reduceat(times, self._starts) + self._launch_s
        shares = self._arithmetic * ((arithmetic / times) ** (order - 1))[:, None]
        shares += self._memory * ((memory / times) ** (order - 1))[:, None]
        slopes = -np.add.reduceat(shares, self._starts) * slowness / totals[:, None]
        return np.log(totals) - self._published, slopes

    def fit(self, included: Sequence[bool]) -> dict[str, float]:
        """Reweighted Gauss-Newton steps from the priors, within the bounds."""
        start = np.log([prior.value for prior in PRIORS.values()])
        most = np.log([prior.most for prior in PRIORS.values()])
        firmness = np.array([prior.doubt**-2 for prior in PRIORS.values()])
        logs = start.copy()
        for _ in range(STEPS):
            errors, slopes = self._errors(logs)
            weights = np.array(included) / (ROBUST_ABOVE * np.hypot(ROBUST_ABOVE, errors))
            gradient = slopes.T @ (weights * errors) + firmness * (logs - start)
            curvature = slopes.T @ (slopes * weights[:, None]) + np.diag(firmness)
            free = (logs < most) | (gradient > 0)
            logs[free] -= np.clip(np.linalg.solve(curvature[np.ix_(free, free)], gradient[free]), -0.3, 0.3)
            logs = np.minimum(logs, most)
        return {name: float(f"{value:.3g}") for name, value in zip(PRIORS, np.exp(logs), strict=True)}


def show(title: str, errors: Iterable[float]) -> None:
    ranked = sorted(map(abs, errors))
    median, high = statistics.median(ranked), ranked[int(0.9 * (len(ranked) - 1))]
    tail = f", 90th percentile {high:6.1%}" * (len(ranked) >= 10)
    print(f"{title:<44}{len(ranked):>4} timings, median {median:6.1%}{tail}")


def validate(cases: Sequence[Case], problem: Problem) -> None:
    """Each error is of a fit that saw nothing of the case's family, or of its device, or of either."""
    families = sorted({case.family for case in cases})
    folds = [families.index(case.family) % FOLDS for case in cases]

    def left_out(fold: int | None, target: str | None) -> list[float]:
        marks = [(own == fold, case.target == target) for case, own in zip(cases, folds, strict=True)]
        wanted = (fold is not None, target is not None)
        if wanted not in marks:
            return []
        fitted = problem.fit([not any(mark) for mark in marks])
        return [case.error(fitted) for case, mark in zip(cases, marks, strict=True) if mark == wanted]

    show(
        f"Families left out ({len(families)}, in {FOLDS} folds)",
        (e for n in range(FOLDS) for e in left_out(n, None)),
    )
    targets = sorted({case.target for case in cases})
    by_device = {target: left_out(None, target) for target in targets}
    show("Device left out", (error for errors in by_device.values() for error in errors))
    for target, errors in by_device.items():
        show(f"  {target}", errors)
    show("Family and device left out", (e for n in range(FOLDS) for t in targets for e in left_out(n, t)))


def write(fitted: Mapping[str, float]) -> None:
    entries = [f'    "{name}": {value},  # {PRIORS[name].meaning}\n' for name, value in fitted.items()]
    heading = (
        '"""How well GPUs meet each demand in `demands.py`. `scripts/fit_forecast.py` writes this file."""'
    )
    Path(efficiencies.__file__).write_text(
        f"{heading}\n\nEFFICIENCIES = {{\n{''.join(entries)}}}\n", encoding="utf-8"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("timings", type=Path)
    parser.add_argument("--write", action="store_true", help="replace the efficiencies that FlopLens uses")
    parser.add_argument("--compare", type=Path, help="timings to compare with, which the fit does not see")
    parser.add_argument(
        "--traces", type=Path, help="a folder for the counts; empty it when a formula changes"
    )
    options = parser.parse_args()
    with floplens.Session() as session:
        cases = load(options.timings, session, options.traces)
        others = load(options.compare, session, options.traces) if options.compare else []
    problem = Problem(cases)
    fitted = problem.fit([True] * len(cases))
    show("Fitted to all", (case.error(fitted) for case in cases))
    validate(cases, problem)
    for case in others:
        print(f"  {case.name:<42}{case.published_s * 1e3:9.2f} ms {case.error(fitted):+6.0%}")
    if others:
        show("Compared, not fitted", (case.error(fitted) for case in others))
    if options.write:
        write(fitted)


if __name__ == "__main__":
    main()
