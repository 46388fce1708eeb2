"""Triton, for the systems on which it cannot be installed. No kernel's body ever runs."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from floplens.worker.machine.triton import launch


class Kernel:
    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self.arg_names = list(inspect.signature(fn).parameters)

    def __getitem__(self, grid: object) -> Callable[..., None]:
        return partial(launch, None, self)


class _Anything:
    """A type, a constant or a function of the language, which only signatures and bodies name."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass


def _jit(fn: Any = None, **options: Any) -> Any:
    return _jit if fn is None else Kernel(fn)


def _tuning(*args: Any, **kwargs: Any) -> Callable[[Kernel], Kernel]:
    return lambda kernel: kernel


def _in_language(name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return _Anything


MODULES: dict[str, Any] = {
    "triton": {
        "__version__": "3.8.0",
        "jit": _jit,
        "autotune": _tuning,
        "heuristics": _tuning,
        "Config": _Anything,
        "cdiv": lambda size, block: -(-size // block),
        "next_power_of_2": lambda size: 1 << max(size - 1, 0).bit_length(),
    },
    "triton.language": {"__getattr__": _in_language},
}
