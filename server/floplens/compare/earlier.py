"""Counts a model as an earlier version of its project builds it, on the input that it has now."""

import re
from collections.abc import Callable, Mapping
from difflib import SequenceMatcher

from floplens.analysis.model import Model
from floplens.config import settings, tasks
from floplens.config.options import Options
from floplens.pool.counts import Count
from floplens.protocol.results import Failure, Result
from floplens.source import text
from floplens.source.outline import Outline, outline
from floplens.source.relations import Relations
from floplens.source.scenario import GIVEN, Scenario


def _models(source: Outline | None) -> dict[str, list[str]]:
    """The words of each class that no other contains, and of each definition with a scenario."""
    if source is None:
        return {}
    names = {owner for owner, _ in source.comments.scenarios}
    names.update(Relations(text.parse(source.text, source.home.path), source.classes).roots())
    lines, definitions = source.text.split("\n"), (*source.classes, *source.factories)
    return {d.name: " ".join(lines[d.line - 1 : d.last_line]).split() for d in definitions if d.name in names}


def _outline(path: str | None, root: str | None) -> Outline | None:
    try:
        return outline(path, text.read(path), {}, root) if path else None
    except (OSError, SyntaxError):
        return None


class Earlier:
    def __init__(self, moved: Callable[[str], str | None], changed: Mapping[str, str] = {}) -> None:
        """`moved` gives the earlier copy of a file or folder of today's.

        `changed` has the other files that a model may come from: where each is now, by its earlier copy.
        """
        self._moved, self._changed = moved, changed
        self._found: dict[tuple[str, Options], list[Result]] = {}
        self.opened: set[str] = set()
        """The files that the earlier code has read."""

    def _former(self, today: Outline, then: Outline | None, name: str) -> tuple[Outline, str] | None:
        """A model that is new has taken the place of one that is gone: the one that reads most like it."""
        if then and (not name or name in [d.name for d in (*then.classes, *then.factories)]):
            return then, name
        root, own = self._moved(today.home.root), _models(today)
        files = [(_outline(was, root), _outline(now, None)) for was, now in self._changed.items()]
        gone = [
            (source, other, words)
            for source, now in [(then, today), *files]
            for other, words in (_models(source).items() if source else ())
            if source and other not in _models(now) and (source is then or then is None or other == name)
        ]

        def likeness(candidate: tuple[Outline, str, list[str]]) -> tuple[bool, float]:
            return candidate[1] == name, SequenceMatcher(None, candidate[2], own.get(name, [])).ratio()

        return max(gone, key=likeness)[:2] if gone else None

    def model(
        self, today: Outline, now: Model, position: int, picked: bool, run: Callable[[Count], Count]
    ) -> Model | None:
        """None if it did not exist.

        A change of the arguments that build it is a change too, so they are those of the earlier comment
        or call, unless the user has `picked` these. `position` is among its class's scenarios.
        """

        def results(count: Count) -> list[Result]:
            self.opened |= run(count).opened
            return count.results

        name, scenario, options = now.result.anchor, now.result.scenario, now.options
        path, then = self._moved(today.home.path), None
        try:
            then = outline(path, text.read(path), {}, self._moved(today.home.root)) if path else None
        except (OSError, SyntaxError) as error:
            return Model(now.result._replace(failure=Failure(str(error)), trace=None), options, now.target)
        if (former := self._former(today, then, name)) is None:
            return None
        source, anchor = former
        source, given = tasks.given(source, settings.for_file(source.home.path))
        written = [own for owner, own in given if owner == anchor][position:]
        built: Scenario = scenario._replace(
            model=re.sub(rf"\b{re.escape(name)}\b", anchor, scenario.model) if name else scenario.model,
            within=scenario.within and self._moved(scenario.within),
        )
        is_searched = scenario.origin != GIVEN or anchor != name
        if written and not picked:
            built = written[0]
        elif not picked and is_searched and anchor in ("", *(cls.name for cls in source.classes)):
            key = source.home.path, options
            if key not in self._found:
                self._found[key] = results(Count(source, options, given))
            same = (
                r for r in self._found[key] if r.anchor == anchor and (anchor or r.name == now.result.name)
            )
            found = next(same, None)
            if found is not None and found.scenario.input == scenario.input:
                return Model(found, options, now.target)
            built = found.scenario if found is not None and found.failure is None else built
        same_call = built._replace(
            input=scenario.input, resizes=None, method=scenario.method, loss=scenario.loss
        )
        return Model(results(Count(source, options, [(anchor, same_call)], False))[0], options, now.target)
