"""What a line's cost is a share of. Hints, the editor's bars and the panel's summary all go by it."""

from floplens.analysis.costs import Cost
from floplens.lsp import annotations
from floplens.lsp.document import Document, Entry
from floplens.protocol import editor

MOST_MARKED = 3
LEAST_MARKED = 0.1
LEAST_SHOWN = 0.01


def yardstick(document: Document, entry: Entry) -> editor.Yardstick:
    """Time, but for a class's forecast, which often is only that of launching the kernels of a tiny batch."""
    measurement = entry.model.measurement
    if "time" not in document.settings.metrics:
        return "flops"
    if measurement and measurement.lines and entry.measured_revision == document.revision:
        return "measured_s"
    return "forecast_s" if entry.run and entry.model.has_times else "flops"


def share(entry: Entry, cost: Cost, by: editor.Yardstick) -> float:
    """0 after a failure, which leaves no whole."""
    figures = entry.model.figures
    whole = getattr(figures.total, by) if figures and entry.model.ok else 0
    return (getattr(cost, by) or 0) / whole if whole else 0.0


def of_lines(document: Document) -> list[editor.LineShare]:
    found: list[editor.LineShare] = []
    costliest: dict[Entry, list[object]] = {}
    for line, (entry, figures, counted) in sorted(annotations.running(document).items()):
        by = yardstick(document, entry)
        if entry not in costliest:  # among all its files
            own = {each: share(entry, figures.own_of_line(each), by) for each in figures.sites_by_line}
            first = sorted(own, key=own.__getitem__, reverse=True)[:MOST_MARKED]
            costliest[entry] = [each for each in first if own[each] >= LEAST_MARKED]
        if (part := share(entry, figures.of_line(counted).cost, by)) >= LEAST_SHOWN:
            found.append({"line": line - 1, "share": part, "is_costliest": counted in costliest[entry]})
    return found
