"""Turns a scenario's text into a model and its input, in the namespace of the source."""

import builtins
import importlib
import importlib.util
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import lru_cache, partial, reduce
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

    def __init__(
        self, module: Callable[[], ModuleType], complete: Callable[[], bool], before_call: Callable[[], None]
    ) -> None:
        super().__init__(__import__=builtins.__import__, _arguments=lambda *args, **kwargs: (args, kwargs))
        self._module, self._complete, self._before_call = module, complete, before_call

    def __missing__(self, name: str) -> Any:
        module = self._module()
        try:
            # A library may give these names to something else, such as a decorator.
            if name not in ("torch", "nn") or "__floplens_lazy__" in vars(module):
                return getattr(module, name)
        except AttributeError:
            pass
        if name in _ALWAYS_THERE:
            return _ALWAYS_THERE[name]
        if name in sys.modules or (not hasattr(builtins, name) and importlib.util.find_spec(name)):
            return importlib.import_module(name)
        return vars(builtins)[name]

    def evaluate(self, code: str, **local: Any) -> Any:
        if "(" in code:
            self._before_call()
        return eval(_compiled(code, "eval"), {"__builtins__": self, **local})

    def set_up(self, model: nn.Module, code: str) -> nn.Module:
        """The code may change `model`, or bind that name to another."""
        namespace = {"__builtins__": self, "model": model}
        exec(_compiled(code, "exec"), namespace)
        return _checked(namespace["model"], code)

    def build(self, scenario: Scenario) -> nn.Module:
        try:
            model = self.evaluate(scenario.model)
        except (LookupError, AssertionError, ValueError, AttributeError, TypeError, RuntimeError):
            # It may have looked in a registry for something that nothing has asked for by name.
            if not self._complete():
                raise
            model = self.evaluate(scenario.model)
        return reduce(self.set_up, scenario.setup, _checked(model, scenario.model))

    def subject(self, scenario: Scenario, model: nn.Module | None = None) -> Subject:
        model = self.build(scenario) if model is None else model
        args, kwargs = self.evaluate(f"_arguments({scenario.input}\n)", model=model)
        loss = scenario.loss
        own_loss = (lambda output: self.evaluate(loss, model=model, output=output)) if loss else None
        return Subject(model, args, kwargs, scenario.method, own_loss)


def _checked(model: object, code: str) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{code} gives {type(model).__name__}, not an nn.Module")
    return model


@lru_cache(maxsize=256)
def _compiled(code: str, mode: str) -> CodeType:
    compiled: CodeType = compile(code.strip(), SCENARIO_FILE, mode, dont_inherit=True)
    return compiled
