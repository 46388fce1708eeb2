"""One count of a file, seen from the host: it outlives any worker that the user's code takes down."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from floplens.config.options import Options
from floplens.pool import crashes
from floplens.pool.following import Follower
from floplens.pool.workers import Pool, Worker
from floplens.protocol import wire
from floplens.protocol.decoding import decode
from floplens.protocol.reads import Reads, stamp
from floplens.protocol.results import Failure, Result
from floplens.source import notebooks, project, text
from floplens.source.imports import project_imports
from floplens.source.launches import Entry
from floplens.source.listing import project_files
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
    """The last results that ran. Their scenarios count where a new search finds none."""
    elsewhere: Sequence[Scenario] = ()
    """The user's choices for models of other files, which may contain this one's classes."""
    runs: Sequence[Entry] = ()
    """The user's own dry runs, and the variant that they have picked."""
    with_choices: bool = False
    on_result: Callable[[Result], object] = lambda result: None
    on_draft: Callable[[Result], object] | None = None
    """Gets the figures of the kept scenarios, ahead of the search."""

    results: list[Result] = field(default_factory=list)
    not_models: set[str] = field(default_factory=set)
    reads: Reads = field(default_factory=Reads)
    """All that could change the results."""
    opened: set[str] = field(default_factory=set)
    """The files that the user's code itself has read."""
    is_loadable: bool = True
    """The file itself could be imported."""
    _reloads: bool = True
    _next: Result | None = None
    _worker: Worker | None = None
    _helper: Worker | None = None
    _cancelled: bool = False
    _tasks_done: int = 0

    def cancel(self) -> None:
        """From any thread."""
        self._cancelled = True
        for worker in filter(None, (self._worker, self._helper)):
            worker.cancel()

    def _on_helper(self, worker: Worker) -> None:
        self._helper = worker
        if self._cancelled:
            raise Cancelled

    def run(self, pool: Pool) -> "Count":
        """Raises Cancelled, or Unusable."""
        pool.edited.update(filter(project.is_installed, self.buffers))
        finished, silent_deaths = False, 0
        imported = project_imports(self.outline.home, self.buffers)
        self.reads = Reads({path: stamp(path) for path in imported.files})
        follower = Follower(pool, self.outline, self.buffers, self.options, self.runs, self._on_helper)
        while not finished:
            worker = self._worker = pool.take_for_count(self.options.guard)
            imports: list[str] = []
            done: wire.Message = {}
            begun: list[Task] = []
            try:
                if self._cancelled:
                    raise Cancelled
                worker.send({**self._request(), "acting": imported.acting})
                self._next = None
                done = self._listen(worker, follower, imports, begun)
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
                    # So too where an earlier count may have had a part in a crash.
                    unexplained = failure.exception == crashes.SILENT_END or (
                        worker.is_reused and failure.exception == crashes.CRASH
                    )
                    silent_deaths = silent_deaths + 1 if unexplained else 0
                    if silent_deaths != 1:
                        finished, silent_deaths = self._blame(begun, failure), 0
                else:
                    finished = done.keys().isdisjoint(("outdated", "reloads", "next"))
                    self._reloads &= done.get("reloads", True)
                    self._next = decode(done["next"], Result) if "next" in done else None
                    self.reads = self.reads.with_those_of(Reads(*done.get("reads", ())))
                    self.opened.update(done.get("opened", ()))
            finally:
                self._worker = None
                pool.retire(worker, done.get("learned", ""), imports)
            if done.get("outdated"):
                pool.stop()
        self.reads = self.reads.with_those_of(follower.reads)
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
            "drafts": self.on_draft is not None,
            "elsewhere": self.elsewhere,
            "choices": self.with_choices,
            "reloads": self._reloads,
            "next": self._next,
            "settled": sorted(settled | self.not_models | self.outline.comments.off),
        }

    def _listen(
        self, worker: Worker, follower: Follower, imports: list[str], begun: list[Task]
    ) -> wire.Message:
        """The last message, which is empty if the worker died."""
        drafts: list[Result] = []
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
            elif event == "listing":
                home = self.outline.home
                rules = os.path.join(home.root, ".gitignore")
                self.reads = self.reads.with_those_of(Reads({rules: stamp(rules)}))
                worker.send({"do": "list", **project_files(home.root, home.path)._asdict()})
            elif event == "follow":
                answer = follower.follow(message["name"], message["rank"], message["may_run"])
                worker.send({"do": "followed", "answer": answer})
            elif event == "draft" and self.on_draft:
                drafts.append(decode(message["result"], Result))
                self.on_draft(drafts[-1])
            else:
                result, draft = decode(message["result"], Result), message["draft"]
                self._add(result if draft is None else result._replace(trace=drafts[draft].trace))
        return {}

    def _add(self, result: Result) -> None:
        skipped = (each for each in notebooks.skipped(self.outline.text) if each.is_needed)
        result = result._replace(trace=result.trace and result.trace.noting(self.outline.home.path, skipped))
        self._tasks_done = min(self._tasks_done + 1, len(self.tasks))
        self.results.append(result)
        self.on_result(result)

    def _blame(self, begun: list[Task], failure: Failure) -> bool:
        """Gives the failure to the model that was running. Returns whether nothing is left to try."""
        home = self.outline.home
        loading = len(begun) < 2
        self.is_loadable &= not loading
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
            self._add(Result(anchor or failed.model.partition("(")[0], anchor, failed, failure, None, covers))
        return loading or repeated or not (self.discover or self._tasks_done < len(self.tasks))
