"""The short texts of lenses and hints, and how the user's own words are kept from being read as markup."""

import re
from collections.abc import Iterable, Mapping, Sequence

from floplens.analysis.costs import Cost
from floplens.analysis.model import Model
from floplens.render import units
from floplens.render.exports.markup import escaped

NO_TIME = "time needs calibration"


def one_line(text: str, most: int = 110) -> str:
    """For a lens, where `$(name)` would become an icon."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text).split()).replace("$(", "$\u200b(")
    return line if len(line) <= most else line[: most - 1] + "…"


def markdown(text: str) -> str:
    return escaped(one_line(text, 2000))


def at_least(cost: Cost, figure: str) -> str:
    return f"at least {figure}" if cost.uncounted else figure


def device(name: str, most: int = 12) -> str:
    """As people say it: RTX 4090, for torch's NVIDIA GeForce RTX 4090."""
    short = re.sub(r"^((NVIDIA|GeForce|Tesla|AMD|Radeon|Instinct|Apple) )+", "", name)
    return one_line(short if len(short) <= most else re.split(r"(?<=\d)[ -]", short)[0], most)


def time(cost: Cost, model: Model, with_device: bool = False, measured_is_stale: bool = False) -> str:
    """A forecast carries `~`. A measured time does not, and always names its device."""
    if model.has_times:
        forecast = f"~{units.duration(cost.forecast_s)}" + f" on {model.target.label}" * with_device
    else:
        forecast = NO_TIME * with_device
    if cost.measured_s is None or model.measurement is None:
        return forecast
    measured, where = units.duration(cost.measured_s), device(model.measurement.device)
    if measured_is_stale:
        return " | ".join(filter(None, (forecast, f"{measured} on {where} (stale)")))
    return f"{measured} measured on {where}"


def figures(
    cost: Cost, metrics: Sequence[str], memory: str, timing: str, growths: Mapping[str, str] | None = None
) -> dict[str, str]:
    """By metric."""
    grown = {metric: f" ({growth})" for metric, growth in (growths or {}).items() if growth}
    if "flops" in metrics:
        grown.pop("macs", None)
    parts = {
        "params": f"{units.count(cost.params)} params",
        "flops": at_least(cost, units.quantity(cost.flops, "FLOPs")),
        "macs": at_least(cost, units.quantity(cost.macs, "MACs")),
        "memory": memory,
        "time": timing,
        "dmas": at_least(cost, units.quantity(cost.dmas, "DMAs")),
    }
    return {metric: parts[metric] + grown.get(metric, "") for metric in metrics if parts[metric]}


def fitted(parts: Mapping[str, str], spare: Iterable[str], room: int) -> list[str]:
    """Leaves out the `spare` parts, in that order, until the rest fit with three characters between them."""
    kept = {name: text for name, text in parts.items() if text}
    for name in spare:
        if sum(len(text) + 3 for text in kept.values()) - 3 > room:
            kept.pop(name, None)
    return list(kept.values())
