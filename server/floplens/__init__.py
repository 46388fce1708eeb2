"""What each layer and line of a PyTorch model costs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from floplens.version import __version__

if TYPE_CHECKING:
    from floplens.api.formula import formula
    from floplens.api.report import Report
    from floplens.api.session import Session
    from floplens.api.summary import summary

__all__ = ["Report", "Session", "__version__", "formula", "summary"]

# Loaded on first use: the daemon must not import torch, and a worker needs none of the rest.
_LAZY = ("Report", "Session", "formula", "summary")


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(f"floplens.api.{name.lower()}"), name)
    raise AttributeError(f"module 'floplens' has no attribute {name!r}")
