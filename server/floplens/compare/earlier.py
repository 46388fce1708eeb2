"""Counts a model as an earlier version of its project builds it, on the input that it has now."""

from collections.abc import Callable

from floplens.analysis.model import Model
from floplens.config import settings, tasks
from floplens.config.options import Options
from floplens.pool.counts import Count
from floplens.protocol.results import Failure, Result
from floplens.source import text
from floplens.source.outline import outline
from floplens.source.scenario import GIVEN, Scenario


class Earlier:
    def __init__(self, path: str, moved: Callable[[str], str | None], root: str) -> None:
        """`moved` gives the earlier copy of a file or folder of today's, such as `path` and `root`."""
        self._moved = moved
        self._found: dict[Options, list[Result]] = {}
        self._path = moved(path)
        self._root = moved(root)

    def model(self, now: Model, position: int, picked: bool, run: Callable[[Count], Count]) -> Model | None:
        """None if it did not exist.

        A change of the arguments that build it is a change too, so they are those of the earlier comment
        or call, unless the user has `picked` these. `position` is among its class's scenarios.
        """
        if self._path is None:
            return None
        anchor, scenario, options = now.result.anchor, now.result.scenario, now.options
        try:
            source = outline(self._path, text.read(self._path), {}, self._root)
        except (OSError, SyntaxError) as error:
            return Model(now.result._replace(failure=Failure(str(error)), trace=None), options, now.target)
        source, given = tasks.given(source, settings.for_file(self._path))
        classes = [definition.name for definition in source.classes]
        if anchor and anchor not in (*classes, *(factory.name for factory in source.factories)):
            return None
        written = [own for owner, own in given if owner == anchor][position:]
        built: Scenario = scenario._replace(within=scenario.within and self._moved(scenario.within))
        if written and not picked:
            built = written[0]
        elif not picked and scenario.origin != GIVEN and anchor in ("", *classes):
            if options not in self._found:
                self._found[options] = run(Count(source, options, given)).results
            wanted = (anchor, now.result.name)
            found = next((r for r in self._found[options] if (r.anchor, r.name) == wanted), None)
            if found is not None and found.scenario.input == scenario.input:
                return Model(found, options, now.target)
            built = found.scenario if found is not None and found.failure is None else built
        same_call = built._replace(input=scenario.input, method=scenario.method, loss=scenario.loss)
        return Model(
            run(Count(source, options, [(anchor, same_call)], False)).results[0], options, now.target
        )
