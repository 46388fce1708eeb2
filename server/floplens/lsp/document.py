"""An open file: its text, and the latest figures for it."""

import ast
import asyncio
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from floplens.analysis.costs import Figures
from floplens.analysis.model import Model
from floplens.analysis.runs import Run
from floplens.compare.baseline import Baseline
from floplens.config.settings import Settings
from floplens.hardware.device import Device
from floplens.lsp import linemap
from floplens.lsp.cells import Cells, Message
from floplens.lsp.choices import Choices
from floplens.pool.counts import Count
from floplens.protocol import editor
from floplens.protocol.graph_breaks import Explanations
from floplens.protocol.reads import Reads
from floplens.protocol.results import Result
from floplens.source import notebooks, shapes
from floplens.source import text as texts
from floplens.source.classes import Definition
from floplens.source.outline import Outline, outline


@dataclass(eq=False)
class Entry:
    """A model as it was counted for one revision."""

    model: Model
    revision: int
    texts: Mapping[str, str]
    """The open files as they were then."""
    earlier: "Entry | None" = None
    """The last one that ran to its end, if this one did not."""
    measured_revision: int = -1
    baseline: Baseline | None = None
    is_unfinished: bool = False
    """Its class is still being written."""
    run: Run | None = None
    """The dry run of which it is a stage."""

    @property
    def result(self) -> Result:
        return self.model.result

    @property
    def good(self) -> "Entry | None":
        return self if self.model.ok else self.earlier

    @property
    def shown(self) -> "Entry":
        """Whose figures stand on the lines: after a failure, the lines before it keep theirs."""
        return self.earlier if self.earlier and self.result.trace is None else self


@dataclass(eq=False)
class ShownRun:
    """The one dry run whose figures stand in the script and in the files that it runs."""

    script: str = ""
    entries: list[Entry] = field(default_factory=list)
    """One for each stage, of which the first has the lines."""
    files: Collection[str] = ()
    is_stale: bool = False
    activity: str = ""
    """While it runs."""


class Explained(NamedTuple):
    """The graph breaks that the user last asked for."""

    found: Explanations
    texts: Mapping[str, str]
    """The open files as they were then."""
    is_stale: Callable[[], bool] = lambda: False


class Instances(NamedTuple):
    """The layers of one class in a model that contains it."""

    entry: Entry
    figures: Figures
    layers: list[int]


@dataclass(eq=False)
class Document:
    uri: str
    path: str
    workspace: str | None
    settings: Settings
    allowed: bool
    """Whether its code may run without an explicit command."""
    choices: Choices
    open_files: Mapping[str, "Document"]
    dry_run: ShownRun
    cells: Cells | None = None
    """Of a notebook, whose text is the script that they make."""
    text: str = ""
    outline: Outline | None = None
    """Of the last text that parsed."""
    broken: bool = False
    """The text has a syntax error."""
    unsaved: bool = False
    revision: int = 0
    """Grows with every change that could change its figures, in it or elsewhere."""
    entries: list[Entry] = field(default_factory=list)
    factory_entries: dict[str, Entry] = field(default_factory=dict)
    active: str | None = None
    """The anchor of the model whose figures the lines show first."""
    not_models: set[str] = field(default_factory=set)
    reads: Reads = field(default_factory=Reads)
    """What its last counts have read."""
    changed_meanwhile: dict[str, str] = field(default_factory=dict)
    """Other files that changed while it was being counted, with their content."""
    count: Count | None = None
    """The last that came to its end."""
    counted_revision: int = -1
    count_s: float = 0.0
    pinned: bool = False
    had_run: bool = False
    """Whether it has ever shown a dry run."""
    baseline_problem: str | None = None
    failing_before: set[str] | None = None
    """During a burst of typing, the anchors of the models that failed before it."""
    marked: Sequence[str] = ()
    """The URIs that have its diagnostics."""
    reopening: "asyncio.Future[None] | None" = None
    """Looks for its figures on disk. Its first count waits for that."""
    _meaning: object = None

    def update(self, text: str, buffers: texts.Buffers) -> bool:
        """Takes new text. Returns whether its code or a scenario has changed."""
        self.text = texts.normalise(text)
        if "%%" in self.text:
            self.text = notebooks.runnable(self.text, tuple(cls.name for cls in self.classes))
        self.compare_with_disk()
        try:
            if len(self.text) > texts.MAX_SOURCE_BYTES:
                raise SyntaxError
            self.outline = outline(self.path, self.text, buffers, self.workspace)
            comments = self.outline.comments
            scenarios = [(owner, scenario._replace(line=0)) for owner, scenario in comments.scenarios]
            tree = texts.parse(self.text, self.path)
            skipped = [
                each.message
                for each in notebooks.skipped(self.text)
                if each.is_needed or each.may_hide_memory
            ]
            meaning = ast.dump(tree), scenarios, comments.off, shapes.comments_in(tree, self.text), skipped
        except (SyntaxError, RecursionError):
            self.broken = True
            return False
        self.choices.drop_overruled(self.outline)
        factories = {factory.name for factory in self.outline.factories}
        self.factory_entries = {name: e for name, e in self.factory_entries.items() if name in factories}
        changed, self._meaning, self.broken = meaning != self._meaning, meaning, False
        return changed

    def place(self, line: int) -> tuple[str, int]:
        """Where the editor has that line of its text, with lines counted from 0."""
        return self.cells.place(line) if self.cells else (self.uri, line)

    def file_line(self, line: int) -> editor.FileLine:
        uri, at = self.place(line)
        if self.cells is None or uri == self.uri:
            return {"uri": uri, "line": at}
        return {"uri": uri, "line": at, "cell": self.cells.uris.index(uri) + 1}

    def lines_in(self, uri: str) -> range:
        """Those of its text that the editor shows under that URI, counted from 0."""
        return self.cells.lines(uri) if self.cells and uri != self.uri else range(self.text.count("\n") + 1)

    def for_editor(self, message: Message) -> Message:
        return self.cells.for_editor(message) if self.cells else message

    def compare_with_disk(self) -> None:
        try:
            self.unsaved = self.text != texts.read(self.path)
        except (OSError, SyntaxError):
            self.unsaved = True

    def depends_on(self, path: str, content: str) -> bool:
        """Whether that file was read, or would be now that it has this content."""
        if path in self.reads.files:
            return True
        lower = content.lower()
        return any(word in lower for word in self.reads.sought)

    def saved_classes(self) -> Collection[str]:
        try:
            saved = texts.read(self.path) if self.unsaved else self.text
        except (OSError, SyntaxError):
            return ()
        names = set(re.findall(r"\bclass\s+(\w+)", saved))
        return [cls.name for cls in self.classes if cls.name.rpartition(".")[2] in names]

    def blames(self, entry: Entry) -> bool:
        """Whether its failure is shown as a mistake. One that is new waits for a pause in the typing."""
        failure = entry.result.failure
        is_held = self.failing_before is not None and entry.result.anchor not in self.failing_before
        return failure is not None and not (failure.ours or entry.is_unfinished or is_held)

    @property
    def classes(self) -> list[Definition]:
        """Those that get a lens. One whose bases could not be followed waits for the worker's word."""
        if self.outline is None:
            return []
        off = self.outline.comments.off | {
            s.owner for s in self.settings.scenarios if s.path == self.path and not s.scenario
        }
        return [cls for cls in self.outline.classes if cls.name not in self.not_models | off]

    @property
    def has_models(self) -> bool:
        return self.outline is not None and bool(self.outline.classes or self.outline.comments.scenarios)

    @property
    def has_lenses(self) -> bool:
        return self.has_models or self.had_run or bool(self.outline and self.outline.is_script)

    def is_stale(self, entry: Entry) -> bool:
        return self.broken or (
            self.dry_run.is_stale or entry not in self.dry_run.entries
            if entry.run
            else entry.revision != self.revision
        )

    def lines_of(self, entry: Entry) -> linemap.LineMap:
        return linemap.between(entry.texts.get(self.path, self.text), self.text)

    def line_of(self, definition: Definition) -> int | None:
        return linemap.between(self.outline.text, self.text).to_new(definition.line) if self.outline else None

    @property
    def stages(self) -> list[Entry]:
        """Of the dry run, if that has run this file."""
        return self.dry_run.entries if self.path in self.dry_run.files else []

    def ranked(self) -> list[Entry]:
        """Its own models. Where several have a line, the first one's figures stand on it."""
        active = [self.factory_entries[self.active]] if self.active in self.factory_entries else []
        return active + sorted(self.entries, key=lambda entry: entry.result.anchor != self.active)

    def anchored(self, name: str) -> list[Entry]:
        own = [entry for entry in self.entries if entry.result.anchor == name]
        return own or ([self.factory_entries[name]] if name in self.factory_entries else [])

    def instances(self, name: str, among: Sequence[Entry] | None = None) -> Instances | None:
        for entry in self.ranked() if among is None else among:
            shown = entry.good
            figures = shown and shown.model.figures
            if shown and figures and name in shown.result.covers:
                if layers := figures.instances(name):
                    return Instances(shown, figures, layers)
        return None

    def entry_for(self, name: str | None, line: int | None = None) -> Entry | None:
        """The model that a name, or else a line, belongs to; failing both, the main one."""
        if name is None and line is not None and self.outline is not None:
            around = [
                d for d in (*self.classes, *self.outline.factories) if d.first_line <= line <= d.last_line
            ]
            name = around[-1].name if around else None
        ranked = self.ranked()
        if name is not None:
            inner = self.instances(name)
            containing = (e for e in ranked if inner and inner.entry in (e, e.earlier))
            named = (entry for entry in ranked if entry.result.name == name)
            if found := next(iter(self.anchored(name)), None) or next(containing, None) or next(named, None):
                return found
        return next(iter(ranked), None)

    def stage_for(self, name: str | None) -> Entry | None:
        """That of the dry run which a name stands for, or which runs the class of that name."""
        named = (entry for entry in self.stages if name in (None, entry.result.anchor))
        return next(named, None) or next((e for e in self.stages if name in e.shown.result.covers), None)

    def everything(self) -> Iterator[Entry]:
        yield from self.entries
        yield from self.factory_entries.values()

    def targets(self) -> Iterator[Device]:
        """Of its figures that are up to date."""
        return (entry.model.target for entry in self.everything() if entry.revision == self.revision)

    def renewed(self, entry: Entry, old: Entry | None) -> Entry:
        """Lets a new entry keep what is still worth showing of the one that it replaces."""
        good = old and old.good
        if not entry.model.ok:
            entry.earlier = good
        elif good is not None:
            if good.baseline is not None:
                entry.baseline = good.baseline.beside(entry.model)
            self.pass_measurement(good, entry)
        return entry

    def pass_measurement(self, old: Entry, new: Entry) -> None:
        measurement = old.model.measurement
        if measurement is not None and old.model.options.step == new.model.options.step:
            moved = linemap.between(old.texts.get(self.path, ""), new.texts.get(self.path, ""))
            lines = [(f, moved.to_new(n) if f == self.path else n, time) for f, n, time in measurement.lines]
            measurement = measurement._replace(lines=[(f, n, time) for f, n, time in lines if n])
            new.model = replace(new.model, measurement=measurement)
            new.measured_revision = old.measured_revision
