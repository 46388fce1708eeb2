"""Finds the user's lines beneath which an operator runs, and how often each has run.

Holding a frame would keep its tensors alive and spoil the memory figures. So each frame of interest
carries a tag in its `f_trace` slot instead. That tells two calls of a function apart, and lets a walk
up the stack stop at the first frame that it has seen before.
"""

from collections.abc import Callable
from functools import cache
from math import prod
from types import FrameType
from typing import Any

from torch import nn

from floplens.protocol.trace import Site, rounded

_CALLS_LAYERS = vars(nn.modules.module)


class SiteNode:
    """A `Site` while the run is under way. The root is no line."""

    __slots__ = ("children", "file", "index", "line", "parameters", "parent")

    def __init__(self, index: int, parent: int, file: int, line: int) -> None:
        self.index = index
        self.parent = parent
        self.file = file
        self.line = line
        self.children: dict[tuple[int, int], SiteNode] = {}
        self.parameters: set[int] = set()


class LineRun:
    """One execution of a line, with the last result that came out beneath it.

    It has no constructor, since one is made for every line that runs.
    """

    site: SiteNode
    parent: "LineRun | None" = None
    instruction = clock = -1
    result: Any = None
    repeats = 1


class FrameTag:
    """The line from which a frame was called. `file` is -1 unless the frame is the user's."""

    __slots__ = ("caller", "debugger", "file", "runs")

    def __init__(self, caller: LineRun, file: int, debugger: Any) -> None:
        self.caller = caller
        self.file = file
        self.debugger = debugger
        self.runs: dict[int, LineRun] = {}

    def __call__(self, frame: FrameType, event: str, argument: Any) -> "FrameTag":
        """Python calls the slot only while something traces, such as a debugger that had it before."""
        if self.debugger is not None:
            self.debugger = self.debugger(frame, event, argument) or self.debugger
        return self


class Sites:
    def __init__(self, is_users: Callable[[str], bool]) -> None:
        self.files: list[str] = []
        self.nodes: list[SiteNode] = []
        self.runs: list[LineRun] = []
        self.nowhere = LineRun()
        self.nowhere.site = SiteNode(-1, -1, -1, 0)
        self.counting = True
        self.watched_files: set[str] = set()
        self.on_watched_frame: Callable[[FrameType, FrameTag], None] = lambda frame, tag: None
        """Gets each new frame in `watched_files`, unless torch has called it as a layer."""
        self._is_users = is_users
        self._numbers: dict[Any, int] = {None: -1}

    def file_number(self, path: str) -> int:
        """Its index in `files`, or -1 if it is not the user's."""
        number = self._numbers.get(path)
        if number is None:
            number = self._numbers[path] = len(self.files) if self._is_users(path) else -1
            if number >= 0:
                self.files.append(path)
        return number

    def anchor(self, frame: FrameType, run: LineRun) -> FrameTag:
        """Makes all that `frame` calls run beneath `run`."""
        previous = frame.f_trace
        tag = frame.f_trace = FrameTag(run, -1, previous.debugger if type(previous) is FrameTag else previous)
        return tag

    def locate(self, frame: FrameType | None) -> LineRun:
        unseen = []
        while frame is not None:
            tag = frame.f_trace
            if type(tag) is FrameTag:
                called = tag.file >= 0
                run = self._run_of(tag, frame.f_lineno, frame.f_lasti) if called else tag.caller
                break
            unseen.append(frame)
            frame = frame.f_back
        else:
            run, called = self.nowhere, False
        numbers, above = self._numbers, None
        while unseen:
            frame = unseen.pop()
            # Reading `f_code` fires an audit hook, so the globals sort out the libraries' frames first.
            names = frame.f_globals
            path = names.get("__file__")
            file = numbers.get(path)
            if file is None:
                file = self.file_number(path) if isinstance(path, str) else -1
            if file >= 0 and frame.f_code.co_filename != path:
                file = -1
            is_watched = above is not _CALLS_LAYERS and path in self.watched_files
            if called or is_watched or file >= 0:
                tag = frame.f_trace = FrameTag(run, file, frame.f_trace)
                if is_watched:
                    self.on_watched_frame(frame, tag)
                if called := file >= 0:
                    run = self._run_of(tag, frame.f_lineno, frame.f_lasti)
            above = names
        return run

    def _run_of(self, tag: FrameTag, line: int, instruction: int) -> LineRun:
        """The user's frame has just made a new call: on the same pass over its line, or on the next."""
        run = tag.runs.get(line)
        if run is None or instruction <= run.instruction:
            above = tag.caller.site
            if above.line == line and above.file == tag.file:
                return tag.caller  # a comprehension, a lambda or a recursive call
            site = above.children.get((tag.file, line))
            if site is None:
                site = above.children[tag.file, line] = SiteNode(len(self.nodes), above.index, tag.file, line)
                self.nodes.append(site)
            run = tag.runs[line] = LineRun()
            run.site, run.parent = site, tag.caller
            if self.counting:
                self.runs.append(run)
        run.instruction = instruction
        return run

    def records(self, first: int = 0, end: int | None = None) -> list[Site]:
        """Of those runs of lines."""
        count = len(self.nodes)
        calls, nbytes, clocks = [0] * count, [0] * count, [-1] * count
        shapes: list[Any] = [None] * count
        size = cache(lambda result: rounded(prod(result[0]) * result[1].itemsize))
        for run in reversed(self.runs[first:end]):
            at, parent, clock, result = run.site.index, run.parent, run.clock, run.result
            calls[at] += run.repeats
            if result is not None:
                nbytes[at] += size(result) * run.repeats
                if clock > clocks[at]:
                    clocks[at], shapes[at] = clock, result[0]
                if parent is not None and clock > parent.clock:
                    parent.clock, parent.result = clock, result
        return [
            Site(
                node.parent, node.file, node.line, calls[at], shapes[at], nbytes[at], sorted(node.parameters)
            )
            for at, node in enumerate(self.nodes)
        ]
