"""The difference between two reports, as Markdown."""

from collections.abc import Iterator, Sequence

from floplens.compare.changes import FIGURES, Comparison, show
from floplens.render import units
from floplens.render.exports.markup import code, table

MOST_CHANGES = 30


def _signed(amount: int, shown: str) -> str:
    return ("+" if amount > 0 else "−") + shown if amount else ""


def _comparison(comparison: Comparison, title: str, earlier: str, breaches: Sequence[str]) -> Iterator[str]:
    before, after = comparison.before, comparison.after
    yield f"### {code(title)}"
    yield from (f"**Over budget:** {code(breach)}" for breach in breaches)
    if comparison.obstacle:
        yield f"Not compared with {code(earlier)}: {code(comparison.obstacle)}"
    if after.error is not None:
        return
    premises = ", ".join(f"{name} {code(value)}" for name, value in after.premises.items())
    yield f"{premises[:1].upper()}{premises[1:]}." + " The scenario is guessed." * after.is_guessed
    yield from (f"It may need more memory: {code(doubt)}" for doubt in after.doubts)
    sides = [after] if before is None or comparison.obstacle else [before, after]
    rows = [
        [
            heading,
            *(show(figure, side.totals[figure]).replace("~", r"\~") for side in sides),
            comparison.growth(figure).replace("<", r"\<"),
        ]
        for figure, heading in FIGURES.items()
    ]
    yield table(["", *[code(earlier)][: len(sides) - 1], "Now", "Change"], rows)
    if sides[0].model != after.model:
        yield f"It was built as {code(sides[0].model)}, and is now {code(after.model)}."
    if uncounted := sorted({name for side in sides for name in side.uncounted}):
        yield f"These are lower bounds: there is no formula for {code(', '.join(uncounted))}."
    if changes := comparison.changes:
        rows = [
            [
                code(change.label) + f" ×{change.times}" * (change.times > 1),
                change.status,
                code(change.description),
                _signed(change.params, units.count(abs(change.params))),
                _signed(change.flops, units.brief(abs(change.flops))),
            ]
            for change in changes[:MOST_CHANGES]
        ]
        yield table(["Layer", "", "", "Params", "FLOPs"], rows, left=3)
        if len(changes) > MOST_CHANGES:
            yield f"And {len(changes) - MOST_CHANGES} smaller changes."
    elif not comparison.obstacle:
        yield "No layer has changed."


def difference(comparisons: Sequence[Comparison], earlier: str, breaches: Sequence[Sequence[str]]) -> str:
    """`earlier` names the earlier side, and `breaches` are each comparison's."""
    names, parts = [comparison.after.name for comparison in comparisons], list[str]()
    for comparison, name, own in zip(comparisons, names, breaches, strict=True):
        parts += _comparison(
            comparison, comparison.after.model if names.count(name) > 1 else name, earlier, own
        )
    return "\n\n".join(parts or ["No nn.Module class is defined here."]) + "\n"
