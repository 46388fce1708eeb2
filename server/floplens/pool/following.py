"""Follows a project's entry points to a source's classes, each in a worker of its own."""

import ast
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from floplens.config.options import Options
from floplens.config.runs import launch_of
from floplens.pool.workers import Pool, Worker
from floplens.protocol.decoding import decode
from floplens.protocol.following import Followed
from floplens.protocol.reads import Reads, stamp
from floplens.source import text
from floplens.source.entries import Entries
from floplens.source.launches import MAIN_BLOCK, Entry
from floplens.source.outline import Outline

MOST_FOR_A_CLASS = 3
"""Of each tier: scripts, the source's own main block, and functions."""
MOST_FOR_A_FILE = 9
MOST_KEPT = 200


class _Kept(NamedTuple):
    followed: Followed
    reads: Reads
    buffers: dict[str, str | None]
    """Of each file that it read, the unsaved text."""


def _skeleton(source: Outline) -> str:
    """The source without what its models do, on which no argument to them depends. With its lines."""
    tree, names = text.parse(source.text, source.home.path), {each.name for each in source.classes}
    models = [node for node in tree.body if isinstance(node, ast.ClassDef) and node.name in names]
    kept = [node for node in tree.body if node not in models]
    methods: list[Any] = [each for node in models for each in node.body]
    heads = [ast.dump(each if getattr(each, "decorator_list", True) else each.args) for each in methods]
    lines = [node.lineno for node in kept if not isinstance(node, (ast.Import, ast.ImportFrom))]
    return str((list(map(ast.dump, kept)), heads, lines, sorted(names)))


class Follower:
    """For one count. What it learns stays with the pool until a file that it read changes."""

    def __init__(
        self,
        pool: Pool,
        source: Outline,
        buffers: text.Buffers,
        options: Options,
        runs: Sequence[Entry],
        on_worker: Callable[[Worker], None],
    ) -> None:
        self._pool, self._source, self._buffers, self._on_worker = pool, source, buffers, on_worker
        self._options = Options(gpu=options.gpu, timeout_s=options.timeout_s)
        self._entries = Entries(source, buffers, runs)
        self._to: dict[str, list[Entry]] = {}
        self._consulted: dict[str, Followed] = {}
        self._reads = Reads()

    @property
    def reads(self) -> Reads:
        if not any(self._to.values()):
            return Reads({}, [name.lower() for name in self._to])
        looked_at = {entry.script for entries in self._to.values() for entry in entries}
        files = {path: stamp(path) for path in (*looked_at, *self._entries.launchers)}
        return Reads(files, [name.lower() for name in self._to]).with_those_of(self._reads)

    @cached_property
    def _skeleton(self) -> str:
        return _skeleton(self._source)

    def _known(self, key: object) -> _Kept | None:
        kept = self._pool.followed.get(key)
        if not isinstance(kept, _Kept) or kept.reads.changed():
            return None
        return kept if all(self._buffers.get(path) == was for path, was in kept.buffers.items()) else None

    def follow(self, name: str, least: int, may_run: bool) -> tuple[Entry, Followed] | bool:
        """The first entry of that tier that builds the class, or else whether any is still to be run."""
        if name not in self._to:
            self._to[name] = self._entries.to(name)
        entries = [
            entry for entry in self._to[name] if max(entry.rank, MAIN_BLOCK - 1) == max(least, MAIN_BLOCK - 1)
        ]
        # Other arguments seldom get a script further, so each script has its turn first.
        firsts = list({entry.script: entry for entry in reversed(entries)}.values())
        entries = sorted(entries, key=lambda entry: entry not in firsts and entry is not entries[1])
        sizing: tuple[Entry, Followed] | bool = False
        for entry in entries[:MOST_FOR_A_CLASS]:
            own = str(entry._replace(written=None, rank=0))
            if own not in self._consulted and len(self._consulted) < MOST_FOR_A_FILE:
                key = own, self._source.home.path, self._skeleton, self._options
                if (kept := self._known(key)) is None:
                    if not may_run:
                        return True
                    kept = self._run(entry, key)
                self._consulted[own], self._reads = kept.followed, self._reads.with_those_of(kept.reads)
            followed = self._consulted.get(own, Followed())
            calls = [each.model for each in followed.built if name in each.contains]
            if followed.is_late or any(calls):
                return entry, followed
            sizing = sizing or (bool(calls) and (entry, followed))
        return sizing

    def _run(self, entry: Entry, key: object) -> _Kept:
        try:
            launch = launch_of(entry.words, entry.folder, 1, 1)
        except ValueError:
            return _Kept(Followed(), Reads(), {})
        request = {
            "do": "follow",
            "job": "floplens.worker.follow.job",
            "home": self._source.home,
            "classes": [each.name for each in self._source.classes],
            "buffers": dict(self._buffers),
            "options": self._options,
            "launch": launch,
            "entry": entry,
        }
        worker, followed, imports, message = self._pool.take(), Followed(is_late=True), [], None
        try:
            self._on_worker(worker)
            worker.send(request)
            while (message := worker.receive()) is not None and message["event"] != "done":
                imports += [message["module"]] if message["event"] == "importing" else []
                followed = decode(message["followed"], Followed) if "followed" in message else followed
        finally:
            self._pool.retire(worker, (message or {}).get("learned", ""), imports)
        self._on_worker(worker)  # so that one which was cancelled is not taken to have crashed
        read = (
            Reads(*message["reads"]).files
            if message and "reads" in message
            else {entry.script: stamp(entry.script)}
        )
        files = {path: was for path, was in read.items() if path != self._source.home.path}
        followed = decode(message["followed"], Followed) if message and "followed" in message else followed
        kept = _Kept(followed, Reads(files), {path: self._buffers.get(path) for path in files})
        self._pool.followed[key] = kept
        for old in list(self._pool.followed)[:-MOST_KEPT]:
            self._pool.followed.pop(old, None)
        return kept
