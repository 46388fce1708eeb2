"""Finds layers that nothing uses or that nothing trains. That takes the model's code as well as its run."""

from collections.abc import Iterator, Sequence
from functools import cache
from types import CodeType

from torch import nn

from floplens.protocol.trace import Finding, Layer
from floplens.worker.tracing.inventory import Scope
from floplens.worker.tracing.layers import Layers, where_built

_COLLECTIONS = frozenset((list, tuple, dict))
_OF_EVERY_LAYER = frozenset(vars(nn.Module()))
_REACH_ANY_ATTRIBUTE = frozenset("getattr children named_children _modules __dict__ get_submodule".split())


def _words(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)


class IdleLayers:
    def __init__(self, layers: Layers, records: Sequence[Layer], scope: Scope) -> None:
        self.layers, self.records = layers, records
        self._methods = cache(scope.methods)

    def all(self) -> list[Finding]:
        return [*self._unused(), *self._unregistered()]

    def _of_layer(self, kind: str, module: nn.Module, name: str) -> Iterator[Finding]:
        trained = [tensor for tensor in module.parameters() if tensor.requires_grad]
        number = self.layers.recording.sites.file_number
        lines = [(number(file), line) for file, line in where_built(module) if number(file) >= 0]
        if trained and lines:
            elements = sum(tensor.numel() for tensor in trained)
            yield Finding(
                kind, *lines[-1], name, elements, sum(t.numel() * t.element_size() for t in trained)
            )

    def _unused(self) -> Iterator[Finding]:
        """What another input, mode or method could reach is in use, so no method may even name it."""
        modules, called = self.layers.modules, {call.layer for call in self.layers.calls}
        named = {
            word
            for cls in set(map(type, modules))
            for code in self._methods(cls)
            if "init" not in code.co_name and "reset" not in code.co_name
            for word in _words(code)
        }
        read = {number for site in self.layers.recording.sites.nodes for number in site.parameters}

        def is_used(layer: int) -> bool:
            own = self.records[layer]
            return layer in called or not read.isdisjoint(own.parameters) or any(map(is_used, own.children))

        for owner in (modules[at] for at in called if self.records[at].is_users):
            methods = self._methods(type(owner))  # type: ignore[arg-type]
            suspects = [(name, child) for name, child in owner._modules.items() if name not in named]
            # A base class's `forward` may name it, and so may a loop over the children.
            if not suspects or not any(code.co_name == "forward" for code in methods):
                continue
            if all(_REACH_ANY_ATTRIBUTE.isdisjoint(_words(code)) for code in methods):
                for name, child in suspects:
                    if child is not None and not is_used(self.layers.number_of(child)):
                        yield from self._of_layer("unused-parameters", child, name)

    def _unregistered(self) -> Iterator[Finding]:
        """A list of one is left alone: that is how a layer is hidden on purpose."""
        pairs = list(zip(self.layers.modules, self.records, strict=True))
        registered = {id(module) for module, record in pairs if "<" not in record.path}
        for module, record in pairs:
            for name in sorted(vars(module).keys() - _OF_EVERY_LAYER) if record.is_users else ():
                if type(value := vars(module)[name]) in _COLLECTIONS and len(value) > 1:
                    for item in value.values() if isinstance(value, dict) else value:
                        if isinstance(item, nn.Module) and id(item) not in registered:
                            yield from self._of_layer("plain-list", item, name)
