"""Tells a function of each operator that has run."""

from collections.abc import Callable
from typing import Any

from floplens.worker.tracing import private


class AfterOperators(private.DispatchMode):
    def __init__(self, tell: Callable[[Any, Any, Any, Any], None]) -> None:
        """`tell` gets the operator, its arguments, its keyword arguments and its result."""
        super().__init__()
        self._tell = tell

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._tell(func, args, kwargs or {}, result)
        return result
