"""Numbers and shapes as people read them. This is the only place that rounds."""

from collections.abc import Sequence


def _scaled(value: float, step: int, prefixes: Sequence[str]) -> tuple[str, str]:
    """Three significant digits, and the prefix that goes with them."""
    index = 0
    while abs(value) >= 999.5 and index < len(prefixes) - 1:
        value /= step
        index += 1
    if index == 0 and value == int(value):
        return str(int(value)), prefixes[0]
    decimals = 0 if abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2
    return f"{value:.{decimals}f}", prefixes[index]


def count(value: float) -> str:
    """25.6M, 8.03B"""
    return "".join(_scaled(value, 1000, ("", "K", "M", "B", "T")))


def quantity(value: float, unit: str) -> str:
    """4.09 GMACs"""
    number, prefix = _scaled(value, 1000, ("", "K", "M", "G", "T", "P", "E"))
    return f"{number} {prefix}{unit}"


def brief(value: float) -> str:
    """4.09G"""
    return quantity(value, "").replace(" ", "")


def growth(before: float, after: float) -> str:
    """+3.1%, −50%, 12.0-fold; empty if they are the same."""
    if abs(after - before) <= 1e-12 * abs(before):
        return ""
    if not before:
        return "was 0"
    if after >= 10 * before:
        return f"{count(after / before)}-fold"
    return ("+" if after > before else "−") + share(abs(after - before), before)


def size(nbytes: float) -> str:
    """1.20 GiB"""
    return " ".join(_scaled(nbytes, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB")))


def duration(seconds: float) -> str:
    """4.10 ms"""
    return " ".join(_scaled(round(seconds * 1e6, 6), 1000, ("µs", "ms", "s")))


def share(part: float, whole: float) -> str:
    """15%, 2.4%, <0.1%"""
    percent = 100 * part / whole if whole else 0.0
    if 0 < percent < 0.1:
        return "<0.1%"
    return f"{percent:.1f}%" if 0 < percent < 9.95 else f"{percent:.0f}%"


def shape(dims: Sequence[int]) -> str:
    """1×3×224×224"""
    return "×".join(map(str, dims)) or "scalar"


def shapes(several: Sequence[Sequence[int]], most: int = 3) -> str:
    return ", ".join([*map(shape, several[:most]), *["…"] * (len(several) > most)])
