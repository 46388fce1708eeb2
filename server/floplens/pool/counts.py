"""One count of a file, seen from the host: it outlives any worker that the user's code takes down."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from floplens.config.options import Options
from floplens.pool import crashes
from floplens.pool.workers import Pool, Worker
from floplens.protocol import wire
from floplens.protocol.decoding import decode
from floplens.protocol.results import Failure, Result
from floplens.source import project, text
from floplens.source.outline import Outline
from floplens.source.scenario import GIVEN, Scenario, Task


class Cancelled(Exception):
    pass


def tracer(pool: Pool, outline: Outline, buffers: text.Buffers) -> Callable[[Scenario, Options], Result]:
    """Counts one scenario of that file at a time."""
    return lambda scenario, options: (
        Count(outline, options, [("", scenario)], False, buffers).run(pool).results[0]
    )


def is_users(path: str, source: str) -> bool:
    return path == source or (os.path.isabs(path) and not project.is_installed(text.canonical(path)))


@dataclass
class Count:
    outline: Outline
    options: Options
    tasks: Sequence[Task]
    discover: bool = True
    """Also look for scenarios for the classes that the tasks leave out."""
    buffers: text.Buffers = field(default_factory=dict)
    kept: Sequence[Result] = ()
    """From the last count, so that its scenarios are used again."""
    on_result: Callable[[Result], object] = lambda result: None

    results: list[Result] = field(default_factory=list)
    not_models: set[str] = field(default_factory=set)
    files: set[str] = field(default_factory=set)
    """Those whose change could change the results."""
    _worker: Worker | None = None
    _cancelled: bool = False
    _tasks_done: int = 0

    def cancel(self) -> None:
        """From any thread."""
        self._cancelled = True
        if worker := self._worker:
            worker.kill()

    def run(self, pool: Pool) -> "Count":
        """Raises Cancelled, or Unusable."""
        pool.edited.update(filter(project.is_installed, self.buffers))
        finished, silent_deaths = False, 0
        while not finished:
            worker = self._worker = pool.take()
            imports: list[str] = []
            done: wire.Message = {}
            begun: list[Task] = []
            try:
                if self._cancelled:
                    raise Cancelled
                worker.send(self._request())
                done = self._follow(worker, imports, begun)
                if self._cancelled:
                    raise Cancelled
                if done.get("fault"):
                    finished = self._blame(
                        begun, Failure(f"FlopLens failed here. {done['fault']}", ours=True)
                    )
                elif not done:
                    in_users_code = partial(is_users, source=self.outline.home.path)
                    failure = crashes.explain(worker.scratch, self.options.timeout_s, in_users_code)
                    # With no stack left behind, something else may have killed it: try once more.
                    unexplained = failure.exception == crashes.SILENT_END
                    silent_deaths = silent_deaths + 1 if unexplained else 0
                    if silent_deaths != 1:
                        finished, silent_deaths = self._blame(begun, failure), 0
                else:
                    finished = not done.get("outdated")
                    self.files.update(done.get("files", ()))
            finally:
                self._worker = None
                pool.retire(worker, done.get("learned", ""), imports)
            if done.get("outdated"):
                pool.stop()
        return self

    def _request(self) -> wire.Message:
        settled = {name for result in self.results for name in (result.anchor, *result.covers)}
        return {
            "do": "count",
            "home": self.outline.home,
            "buffers": dict(self.buffers),
            "options": self.options,
            "classes": self.outline.classes,
            "tasks": self.tasks[self._tasks_done :],
            "discover": self.discover,
            "kept": [result._replace(trace=None) for result in self.kept],
            "settled": sorted(settled | self.not_models | self.outline.comments.off),
        }

    def _follow(self, worker: Worker, imports: list[str], begun: list[Task]) -> wire.Message:
        """The last message, which is empty if the worker died."""
        while (message := worker.receive()) is not None:
            event = message["event"]
            if event == "done":
                return message
            if event == "begin":
                begun.append((message["anchor"], decode(message["scenario"], Scenario)))
            elif event == "importing":
                imports.append(message["module"])
            elif event == "not a model":
                self.not_models.add(message["name"])
            elif event == "unloadable":
                self._blame(begun, decode(message["failure"], Failure))
            else:
                self._add(decode(message["result"], Result))
        return {}

    def _add(self, result: Result) -> None:
        self._tasks_done = min(self._tasks_done + 1, len(self.tasks))
        self.results.append(result)
        self.on_result(result)

    def _blame(self, begun: list[Task], failure: Failure) -> bool:
        """Gives the failure to the model that was running. Returns whether nothing is left to try."""
        home = self.outline.home
        loading = len(begun) < 2
        anchor, failed = (
            begun[-1]
            if not loading
            else (self.tasks or [("", Scenario(home.module.rpartition(".")[2] or "source"))])[0]
        )
        if failure.file is None:
            lines = {definition.name: definition.line for definition in self.outline.classes}
            failure = failure._replace(file=home.path, line=failed.line or lines.get(anchor))
        repeated = any((result.anchor, result.scenario) == (anchor, failed) for result in self.results)
        if not repeated:
            failure = failure._replace(
                ours=failure.ours or (failed.origin != GIVEN and failed.input is None and not loading)
            )
            covers = next((result.covers for result in self.kept if result.scenario == failed), ())
            evidence = next((result.evidence for result in self.kept if result.scenario == failed), "")
            self._add(
                Result(
                    anchor or failed.model.partition("(")[0], anchor, failed, failure, None, covers, evidence
                )
            )
        return loading or repeated or not (self.discover or self._tasks_done < len(self.tasks))
