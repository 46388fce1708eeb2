"""Finds the user's lines beneath which an operator runs, and how often each has run.

Holding a frame would keep its tensors alive and spoil the memory figures. So each frame of interest
carries a mark in its `f_trace` slot instead. That tells two calls of a function apart, and lets a walk
up the stack stop at the first frame that it has seen before.
"""

from collections.abc import Callable
from types import FrameType
from typing import Any


class Place:
    """A line as reached from the line of its parent; the root is no line."""

    __slots__ = ("children", "file", "index", "line", "parameters", "parent")

    def __init__(self, index: int, parent: int, file: int, line: int) -> None:
        self.index = index
        self.parent = parent
        self.file = file
        self.line = line
        self.children: dict[tuple[int, int], Place] = {}
        self.parameters: set[int] = set()


class Visit:
    """One execution of a line, with the last result that came out beneath it.

    It has no constructor, since one is made for every line that runs.
    """

    place: Place
    parent: "Visit | None" = None
    instruction = clock = -1
    result: Any = None


class Mark:
    """On a frame: the visit from which it was called. `file` is -1 unless the frame is the user's."""

    __slots__ = ("debugger", "file", "visit", "visits")

    def __init__(self, visit: Visit, file: int, debugger: Any) -> None:
        self.visit = visit
        self.file = file
        self.debugger = debugger
        self.visits: dict[int, Visit] = {}

    def __call__(self, frame: FrameType, event: str, argument: Any) -> "Mark":
        """Python calls the slot only under a debugger or a coverage tool, which had it before."""
        if self.debugger is not None:
            self.debugger = self.debugger(frame, event, argument) or self.debugger
        return self


class Lines:
    def __init__(self, is_users: Callable[[str], bool]) -> None:
        self.files: list[str] = []
        self.places: list[Place] = []
        self.visits: list[Visit] = []
        self.nowhere = Visit()
        self.nowhere.place = Place(-1, -1, -1, 0)
        self.counting = True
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

    def anchor(self, frame: FrameType, visit: Visit) -> Mark:
        """Makes all that `frame` calls run beneath `visit`."""
        previous = frame.f_trace
        mark = Mark(visit, -1, previous.debugger if isinstance(previous, Mark) else previous)
        frame.f_trace = mark
        return mark

    def locate(self, frame: FrameType | None) -> Visit:
        if frame is not None and type(mark := frame.f_trace) is Mark:
            return self.visit(mark, frame.f_lineno, frame.f_lasti) if mark.file >= 0 else mark.visit
        unseen = []
        while frame is not None:
            mark = frame.f_trace
            if type(mark) is Mark:
                called = mark.file >= 0
                visit = self.visit(mark, frame.f_lineno, frame.f_lasti) if called else mark.visit
                break
            unseen.append(frame)
            frame = frame.f_back
        else:
            visit, called = self.nowhere, False
        numbers = self._numbers
        for frame in reversed(unseen):
            # Reading `f_code` fires an audit hook, so the globals sort out the libraries' frames first.
            path = frame.f_globals.get("__file__")
            file = numbers.get(path)
            if file is None:
                file = self.file_number(path) if isinstance(path, str) else -1
            if file >= 0 and frame.f_code.co_filename == path:
                mark = frame.f_trace = Mark(visit, file, frame.f_trace)
                visit, called = self.visit(mark, frame.f_lineno, frame.f_lasti), True
            elif called:
                frame.f_trace = Mark(visit, -1, frame.f_trace)
                called = False
        return visit

    def visit(self, mark: Mark, line: int, instruction: int) -> Visit:
        """The user's frame has just made a new call: on the same pass over its line, or on the next."""
        visit = mark.visits.get(line)
        if visit is None or instruction <= visit.instruction:
            above = mark.visit.place
            if above.line == line and above.file == mark.file:
                return mark.visit  # a comprehension, a lambda or a recursive call
            place = above.children.get((mark.file, line))
            if place is None:
                place = above.children[mark.file, line] = Place(
                    len(self.places), above.index, mark.file, line
                )
                self.places.append(place)
            visit = mark.visits[line] = Visit()
            visit.place, visit.parent = place, mark.visit
            if self.counting:
                self.visits.append(visit)
        visit.instruction = instruction
        return visit
