"""Turns a scenario's text into a model and its input, in the namespace of the source."""

import builtins
import importlib
import importlib.util
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import lru_cache, partial
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from floplens.source.scenario import Scenario
from floplens.worker.scenario.subject import Subject

SCENARIO_FILE = "<scenario>"

_ALWAYS_THERE = {
    "torch": torch,
    "nn": nn,
    "F": nn.functional,
    "partial": partial,
    "SimpleNamespace": SimpleNamespace,
    "Namespace": Namespace,
    "import_module": importlib.import_module,
}


class Names(dict[str, Any]):
    """The source's names, then torch, nn and a few helpers, then any module that can be imported."""

    def __init__(self, module: ModuleType, complete: Callable[[], bool]) -> None:
        super().__init__(__import__=builtins.__import__, _arguments=lambda *args, **kwargs: (args, kwargs))
        self.module = module
        self._complete = complete

    def __missing__(self, name: str) -> Any:
        try:
            # A library may give these names to something else, such as a decorator.
            if name not in ("torch", "nn") or "__floplens_lazy__" in vars(self.module):
                return getattr(self.module, name)
        except AttributeError:
            pass
        if name in _ALWAYS_THERE:
            return _ALWAYS_THERE[name]
        if name in sys.modules or (not hasattr(builtins, name) and importlib.util.find_spec(name)):
            return importlib.import_module(name)
        return vars(builtins)[name]

    def evaluate(self, code: str, mode: str = "eval", **local: Any) -> Any:
        return eval(_compiled(code, mode), {"__builtins__": self, **local})

    def build(self, scenario: Scenario) -> nn.Module:
        try:
            model = self.evaluate(scenario.model)
        except (LookupError, AssertionError, ValueError, AttributeError, TypeError, RuntimeError):
            # It may have looked in a registry for something that nothing has asked for by name.
            if not self._complete():
                raise
            model = self.evaluate(scenario.model)
        if not isinstance(model, nn.Module):
            raise TypeError(f"{scenario.model} gives {type(model).__name__}, not an nn.Module")
        for code in scenario.setup:
            self.evaluate(code, "exec", model=model)
        return model

    def subject(self, scenario: Scenario, model: nn.Module | None = None) -> Subject:
        model = self.build(scenario) if model is None else model
        args, kwargs = self.evaluate(f"_arguments({scenario.input}\n)", model=model)
        loss = scenario.loss
        own_loss = (lambda output: self.evaluate(loss, model=model, output=output)) if loss else None
        return Subject(model, args, kwargs, scenario.method, own_loss)


@lru_cache(maxsize=256)
def _compiled(code: str, mode: str) -> CodeType:
    compiled: CodeType = compile(code.strip(), SCENARIO_FILE, mode, dont_inherit=True)
    return compiled
