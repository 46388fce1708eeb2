"""Runs a statement that may set a model up, and stops it as soon as it turns out to be the script."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import nn

from floplens.source.effects import SCRIPT_WORDS

MAX_STEPS = 1_000_000
"""Calls, and lines of the user's. That is work and not time, so the machine's load has no say."""
_ENDINGS = {"_call_impl": "runs a model", "backward": "trains", "_next_data": "loads data"}


class IsScript(BaseException):
    """Not an Exception, so that the user's handlers let it through."""


@contextmanager
def watching(is_users: Callable[[str], bool], has_model: bool = False) -> Iterator[None]:
    """With `has_model` the code is at work on one, so it may build layers and take its time."""
    steps = 0

    def on_event(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal steps
        steps += 1
        if steps > MAX_STEPS * (10 if has_model else 1):
            raise IsScript("it does too much work for a setting")
        if event != "call":
            return on_event
        code = frame.f_code
        if code.co_name in _ENDINGS:
            raise IsScript(f"it {_ENDINGS[code.co_name]}")
        if not (is_users(code.co_filename) or code.co_filename == "<string>"):
            return None
        if words := SCRIPT_WORDS.intersection(code.co_names):
            raise IsScript(f"it leads to `{min(words)}`")
        if code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), nn.Module) and not has_model:
            raise IsScript("it builds a model of its own")
        return on_event

    with tracing_with(on_event):
        yield


@contextmanager
def tracing_with(function: Any) -> Iterator[None]:
    before = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(before)
