"""Limits that a change must keep within: `flops=+5%`, `params=130M`, `peak=24GiB`, `time=5ms`."""

import re
from typing import NamedTuple

from floplens.compare.changes import FIGURES, Comparison, show
from floplens.config.options import choose

_COUNTS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12, "p": 1e15}
_SIZES = {"": 1, "b": 1} | {
    f"{prefix}{unit}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for unit, base in (("ib", 1024), ("b", 1000))
}
_UNITS = {"peak": _SIZES, "time": {"s": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6}}
_NEED_FORMULAS = ("flops", "macs", "time")
_EXAMPLES = "flops=+5%, params=130M, peak=24GiB or time=5ms"


class Budget(NamedTuple):
    written: str
    figure: str
    amount: float
    is_growth: bool
    is_percent: bool

    def breach(self, comparison: Comparison) -> str | None:
        """A limit that cannot be checked counts as broken. A model that is new has not grown."""
        before, after = comparison.before, comparison.after
        if after.error is None and self.is_growth and before is None:
            return None
        if after.error is not None or comparison.doubt or (self.is_growth and comparison.obstacle):
            return f"{self.written} cannot be checked. {comparison.obstacle}"
        was = before.totals[self.figure] if before and self.is_growth else 0
        limit = was + (was * self.amount / 100 if self.is_percent else self.amount)
        now = after.totals[self.figure]
        if now <= limit * (1 + 1e-12):
            if self.figure in _NEED_FORMULAS and after.uncounted:
                return (
                    f"{self.written} cannot be checked. There is no formula for {', '.join(after.uncounted)}."
                )
            if self.figure == "peak" and after.doubts:
                return f"{self.written} cannot be checked. {after.doubts[0]}"
            return None
        shown, allowed = show(self.figure, now), show(self.figure, limit)
        return f"{shown} is over the budget {self.written}, which allows {allowed}."


def parse(written: str) -> Budget:
    """Raises ValueError."""
    parts = re.fullmatch(r"\s*(\w+)\s*=\s*(\+?)(\d+\.?\d*(?:e\d+)?|\.\d+)\s*(\S*)\s*", written.lower())
    if parts is None:
        raise ValueError(f"a budget looks like {_EXAMPLES}, not {written!r}")
    figure, unit = choose("figure", parts[1], FIGURES), re.sub("(flop|mac)s?$", "", parts[4])
    scales = {**_UNITS.get(figure, _COUNTS), "%": 1}
    if unit not in scales:
        raise ValueError(
            f"the unit in the budget {written!r} must be one of {', '.join(filter(None, scales))}"
        )
    return Budget(
        written.strip(), figure, float(parts[3]) * scales[unit], bool(parts[2]) or unit == "%", unit == "%"
    )
