"""The inlay hints after the code of a line."""

import io
import tokenize
from collections.abc import Iterator
from contextlib import suppress

from floplens.lsp import annotations, labels, shares
from floplens.lsp.annotations import Annotation
from floplens.lsp.document import Document
from floplens.render import runs, units

MOST_CHARACTERS = 43
"""VS Code cuts a line's hints there."""
ARROW = "→ "
"""Sets a hint off from the code where the theme gives it no colour of its own."""
NEGLIGIBLE = 0.0001
"""Of a script's step. Beneath it a line gets no figures, lest `loss.backward()` seem to be free."""
REMARKABLE_WAIT = 0.1
"""Of a line's time, from which its wait for communication is shown."""


def code_of(line: str) -> str:
    """All that stands before a hint: the line without its comment."""
    with suppress(tokenize.TokenError, SyntaxError):  # the statement goes on in other lines
        for token in tokenize.generate_tokens(io.StringIO(line).readline) if "#" in line else ():
            if token.type == tokenize.COMMENT:
                return line[: token.start[1]].rstrip()
    return line


def _text(parts: dict[str, str], spare: list[str]) -> str:
    room = MOST_CHARACTERS - len(ARROW)
    text = " · ".join(labels.fitted(parts, spare, room))
    return text and ARROW + (text if len(text) <= room else "…" + text[1 - room :])


def _caveats(document: Document, annotation: Annotation) -> str:
    entry, figures, line = annotation
    own, run = figures.of_line(line), entry.run
    marks = ["peak"] * bool(run and run.fit and runs.line_of(run, run.memory) == line)
    marks += ["uncounted"] * bool(own.uncounted)
    marks += ["assumed"] * any(place == line for place, _ in figures.assumptions)
    return " · ".join(marks + ["stale"] * document.is_stale(entry))


def _of_line(document: Document, annotation: Annotation) -> str:
    """A share stands after the kind of figure that it is a share of, and the other kind gives way first."""
    entry, figures, line = annotation
    own, model, metrics = figures.of_line(line), entry.model, document.settings.metrics
    cost, by = own.cost, shares.yardstick(document, entry)
    name, unit = ("macs", "MACs") if "macs" in metrics and "flops" not in metrics else ("flops", "FLOPs")
    work = time = ""
    if amount := getattr(cost, name):
        work = "≥" * bool(cost.uncounted) + units.quantity(amount, unit)
    elif cost.bytes_written and not cost.uncounted:
        work = f"moves {units.size(cost.bytes_read + cost.bytes_written)}"
    part, waiting_s = shares.share(entry, cost, by), cost.exposed_s + cost.waiting_s
    is_shown = part >= shares.LEAST_SHOWN
    if by == "forecast_s" and 0 < part < NEGLIGIBLE:
        work = ""
    if by == "measured_s" and model.measurement and cost.measured_s is not None and (work or is_shown):
        time = f"{units.duration(cost.measured_s)} on {labels.device(model.measurement.device)}"
    elif "time" in metrics and model.has_times and (work or is_shown):
        time = f"~{units.duration(cost.forecast_s)}"
    share = f"{units.share(part, 1)} of {'FLOPs' if by == 'flops' else 'time'}" * is_shown
    waits = model.has_times and waiting_s >= REMARKABLE_WAIT * cost.forecast_s > 0
    first, second = ({"work": work}, {"time": time})[:: 1 if by == "flops" else -1]
    parts = {
        "shape": units.shape(own.shape) if own.shape is not None else "",
        **first,
        "share": share,
        **second,
        "waiting": f"~{units.duration(waiting_s)} waiting" * waits,
        "caveats": _caveats(document, annotation),
    }
    return _text(parts, [*second, *first, "share", "waiting"] if share else [*second, *first, "waiting"])


def _of_definition(document: Document, annotation: Annotation) -> str:
    entry, figures, line = annotation
    cost = figures.of_layers(figures.definitions[line])
    if entry.measured_revision != document.revision:
        cost = cost._replace(measured_s=None)
    parts = {
        "params": f"{units.count(cost.params)} params",
        "work": "≥" * bool(cost.uncounted) + units.quantity(cost.flops, "FLOPs"),
        "time": "stale" if document.is_stale(entry) else labels.time(cost, entry.model),
    }
    return _text(parts, ["params"]) if cost.params or cost.macs else ""


def hints(document: Document, first: int, last: int) -> Iterator[tuple[int, str]]:
    """Each line from `first` to `last` that has one, with its text."""
    settings = document.settings
    running = annotations.running(document) if settings.line_hints else {}
    defining = annotations.definitions(document) if settings.layer_figures == "hint" else {}
    for line, annotation in (defining | running).items():
        describe = _of_line if line in running else _of_definition
        if first <= line <= last and (text := describe(document, annotation)):
            yield line, text
