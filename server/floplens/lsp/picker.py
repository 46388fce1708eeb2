"""What the scenario picker offers for a class, and the comment that would keep its scenario."""

from floplens.lsp import linemap
from floplens.lsp.document import Document, Entry
from floplens.protocol import editor
from floplens.render import units
from floplens.source import commands, launches
from floplens.source.comments import COMMENT
from floplens.source.entries import Entries
from floplens.source.scenario import Scenario, shapes_in


def owner(document: Document, name: str) -> str:
    """A base class that shows the figures of its subclass shares that one's choice."""
    inner = None if document.anchored(name) else document.instances(name)
    is_base = inner and inner.layers == [0] and inner.entry.result.anchor != name
    return (inner.entry.result.anchor if inner and is_base else "") or name


def _current(document: Document, name: str) -> tuple[Scenario, Entry | None]:
    """The class's own; for one inside another model, as much as can be told from there."""
    if own := document.anchored(name):
        return own[0].result.scenario, own[0]
    inner = document.instances(name)
    if inner is None:
        return Scenario(name), None
    if inner.layers == [0] and not inner.entry.result.scenario.within:
        return inner.entry.result.scenario, inner.entry
    shapes = inner.figures.calls_by_layer[inner.layers[0]][0].inputs
    inputs = ", ".join(map(units.shape, filter(None, shapes))).replace("×", "x")
    return Scenario(name, inputs or None), inner.entry


def _comment(document: Document, name: str, scenario: Scenario) -> editor.Comment:
    """It takes the place of the class's first one, which is the one that its lens shows."""
    source = document.outline
    assert source is not None
    lines = source.text.split("\n")
    written = next((s.line for owner, s in source.comments.scenarios if owner == name), None)
    start = end = written or next(
        (d.first_line for d in (*source.classes, *source.factories) if d.name == name), 1
    )
    while written and (match := COMMENT.match(lines[end - 1])) and (end == start or match[1]):
        end += 1
    indent = lines[start - 1][: len(lines[start - 1]) - len(lines[start - 1].lstrip())]
    if shapes := shapes_in(scenario.input or ""):
        scenario = scenario._replace(input=", ".join(map(str, shapes)))
    uri, line = document.place((linemap.between(source.text, document.text).to_new(start) or start) - 1)
    return {
        "uri": uri,
        "line": line,
        "replaces": end - start,
        "text": "".join(f"{indent}{code}\n" for code in scenario.comment_lines()),
    }


def variants(document: Document, name: str) -> dict[str, launches.Entry]:
    return Entries(document.outline, {}, ()).variants(name) if document.outline else {}


def scenarios(document: Document, asked: str) -> editor.Scenarios:
    assert document.outline is not None
    name = owner(document, asked)
    current, entry = _current(document, name)
    choices = [
        (s.model, s.input, "From a comment") for of, s in document.outline.comments.scenarios if of == name
    ]
    if entry and entry.result.anchor == name:
        choices += [(entry.result.defaults, None, "The class's own defaults")] * bool(entry.result.defaults)
        others = (model for model in entry.result.choices if model != entry.result.defaults)
        choices += [(model, None, "From the author's code") for model in others]
    shown = editor.Scenario(model=current.model, input=current.input or "", origin=current.origin)
    return {
        "current": shown if entry else None,
        "choices": [
            {"label": Scenario(model, inputs).expression(), "detail": detail, "model": model, "input": inputs}
            for model, inputs, detail in choices
        ],
        "variants": [
            {"name": label, "command": commands.join(entry.words)}
            for label, entry in variants(document, name).items()
        ],
        "comment": _comment(document, name, current),
    }
