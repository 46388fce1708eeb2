"""Looks through a run for what `advice.py` reports. In doubt, each search stays silent."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from inspect import unwrap
from math import prod
from types import CodeType, FunctionType

from torch import nn

from floplens.records import TRANSPOSED, Finding, Kernel, Layer, Work
from floplens.worker.tracing import hooks
from floplens.worker.tracing.dataflow import Dataflow
from floplens.worker.tracing.ledger import Block
from floplens.worker.tracing.recording import VIEW

# What a fused kernel can do to the scores, before and after their softmax.
_ON_SCORES = frozenset("mul div add sub masked_fill where _to_copy clone".split())
_ON_WEIGHTS = frozenset("native_dropout _to_copy clone".split())
_COLLECTIONS = frozenset((list, tuple, dict))
_PRODUCTS = ("bmm", "baddbmm", "mm")
_PLAIN_FORWARDS = {hooks.own_forward(cls) for cls in (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)} | {
    hooks.own_forward(cls) for cls in (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
}
_REACH_ANY_ATTRIBUTE = frozenset("getattr children named_children _modules __dict__ get_submodule".split())


def _code_of(member: object) -> CodeType | None:
    if isinstance(member, (staticmethod, classmethod, property)):
        member = member.fget if isinstance(member, property) else member.__func__
    if not isinstance(member, FunctionType):
        return None
    return getattr(unwrap(member), "__code__", None) if vars(member) else member.__code__


def _words(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)


class Findings:
    def __init__(self, flow: Dataflow, layers: Sequence[Layer], is_users: Callable[[str], bool]) -> None:
        self.flow, self.recording, self.layers = flow, flow.recording, layers

        is_users = cache(is_users)

        @cache
        def methods(cls: type) -> list[CodeType]:
            """Those that the user wrote."""
            bases = (base for base in cls.__mro__[:-1] if not base.__module__.startswith("torch."))
            codes = (_code_of(member) for base in bases for member in vars(base).values())
            return [code for code in codes if code is not None and is_users(code.co_filename)]

        self._methods: Callable[[type], list[CodeType]] = methods

    def all(self) -> list[Finding]:
        return [*self._attention(), *self._biases(), *self._waits(), *self._unused(), *self._unregistered()]

    def _kernel(self, row: int) -> Kernel:
        return self.recording.kernels[self.recording.row_kernel[row]]

    def _layer_of(self, row: int) -> int:
        return self.recording.calls[self.recording.row_call[row]].layer

    def _line_of(self, row: int) -> tuple[int, int] | None:
        site = self.recording.row_site[row]
        place = self.recording.lines.places[site] if site >= 0 else None
        return (place.file, place.line) if place else None

    def _is_users(self, row: int) -> bool:
        """Whether the layer that ran it is the user's, and not a library's that they call."""
        return bool(self._methods(type(self.recording.modules[self._layer_of(row)])))

    # Attention

    def _only_reader(self, block: Block, allowed: frozenset[str]) -> tuple[list[int], int] | None:
        """The operators that change it in place, and the one other that reads it."""
        flow = self.flow
        readers = [row for row in flow.readers(block) if not self._is_discarded_mean(row)]
        in_place = [row for row in readers if flow.name(row).endswith("_") and flow.name(row)[:-1] in allowed]
        others = [row for row in readers if row not in in_place]
        return (in_place, others[0]) if len(others) == 1 and not flow.escapes(block) else None

    def _is_discarded_mean(self, row: int) -> bool:
        """As in `nn.MultiheadAttention`, which averages its weights unless it is told not to."""
        result = self.flow.result(row) if self.flow.name(row) == "mean" else None
        return result is not None and not self.flow.readers(result) and not self.flow.escapes(result)

    def _back_to_product(self, row: int, depth: int = 0) -> list[int]:
        for block in self.flow.operands.get(row, ()):
            only = self._only_reader(block, _ON_SCORES) if block.born >= 0 and depth < 8 else None
            if only is not None:
                name = self.flow.name(block.born)
                if name in _PRODUCTS:
                    return [block.born, *only[0]]
                if name in _ON_SCORES and (before := self._back_to_product(block.born, depth + 1)):
                    return [*before, block.born, *only[0]]
        return []

    def _on_to_product(self, row: int) -> list[int]:
        rows: list[int] = []
        while (block := self.flow.result(row)) and (only := self._only_reader(block, _ON_WEIGHTS)):
            row = only[1]
            rows += [*only[0], row]
            if self.flow.name(row) not in _ON_WEIGHTS:
                return rows if self.flow.name(row) in _PRODUCTS else []
        return []

    def _attention(self) -> Iterator[Finding]:
        for row in self.flow.rows_of("::_softmax", "::_safe_softmax"):
            before, after, line = self._back_to_product(row), self._on_to_product(row), self._line_of(row)
            built_in = isinstance(self.recording.modules[self._layer_of(row)], nn.MultiheadAttention)
            if not before or not after or line is None or not (built_in or self._is_users(row)):
                continue
            first, softmax, second = (self._kernel(at) for at in (before[0], row, after[-1]))
            heads, queries, keys, width = first.dims[:4]
            scores = heads * queries * keys
            agree = softmax.dims[::2] == (scores, keys) and (second.dims[0], second.dims[3]) == (heads, keys)
            # A product with a weight is a classifier or a router, and no attention.
            if (
                not agree
                or softmax.dims[1] == TRANSPOSED
                or first.work.dma_weights
                or second.work.dma_weights
            ):
                continue
            item = first.work.bytes_written // scores
            value_width = prod(second.dims[1:3]) // queries
            macs = first.work.macs + second.work.macs
            read = item * heads * (queries * width + keys * (width + value_width))
            work = Work(macs, 2 * macs + softmax.work.flops, 0, read, second.work.bytes_written)
            fused = Kernel("attention", "attention", first.dtype, work, (heads, queries, keys, width, 0))
            subject = "MultiheadAttention" if built_in else ""
            yield Finding("fused-attention", *line, subject, 0, item * scores, [*before, row, *after], fused)

    # Biases

    def _feeds_batch_norm(self, row: int, norms: set[int]) -> bool:
        """Directly, so that the bias lies along the axis of the channels."""
        result = self.flow.result(row)
        readers = self.flow.readers(result) if result else []
        if result is None or len(readers) != 1 or readers[0] not in norms or self.flow.escapes(result):
            return False
        return all(self._kernel(at) != VIEW for at in range(row, readers[0]))

    def _biases(self) -> Iterator[Finding]:
        norms = set(self.flow.rows_of("native_batch_norm", "_legit", "_legit_no_training"))
        norms = {row for row in norms if "BatchNorm" in self.layers[self._layer_of(row)].type}
        rows_by_layer = defaultdict(list)
        for row in self.flow.rows_of("::convolution", "::addmm") if norms else ():
            rows_by_layer[self._layer_of(row)].append(row)
        for number, rows in rows_by_layer.items():
            module, layer = self.recording.modules[number], self.layers[number]
            bias = module._parameters.get("bias")
            if bias is None or not layer.made_at or hooks.own_forward(type(module)) not in _PLAIN_FORWARDS:
                continue
            if all(self._feeds_batch_norm(row, norms) for row in rows):
                for row in rows:
                    kernel, count = self._kernel(row), bias.numel() * (row == rows[0])
                    plain = kernel._replace(launches=1, work=kernel.work._replace(flops=2 * kernel.work.macs))
                    file, line = layer.made_at[0]
                    yield Finding("bias-before-norm", file, line, layer.type, count, 0, [row], plain)

    def _waits(self) -> Iterator[Finding]:
        recording = self.recording
        waits = {number for number, kernel in enumerate(recording.kernels) if kernel.kind == "sync"}
        for row in range(recording.forward_rows) if waits else ():
            if recording.row_kernel[row] in waits and self._is_users(row) and (line := self._line_of(row)):
                yield Finding("synchronisation", *line, rows=[row])

    # Parameters

    def _of_layer(self, kind: str, module: nn.Module, name: str) -> Iterator[Finding]:
        trained = [tensor for tensor in module.parameters() if tensor.requires_grad]
        number = self.recording.lines.file_number
        lines = [(number(file), line) for file, line in vars(module).get(hooks.MADE_AT, ())]
        if trained and (own := [line for line in lines if line[0] >= 0]):
            elements = sum(tensor.numel() for tensor in trained)
            yield Finding(kind, *own[-1], name, elements, sum(tensor.nbytes for tensor in trained))

    def _unused(self) -> Iterator[Finding]:
        """What another input, mode or method could reach is in use, so no method may even name it."""
        modules, called = self.recording.modules, {call.layer for call in self.recording.calls}
        owners = [at for at in called if self._methods(type(modules[at]))]
        named = {
            word
            for cls in set(map(type, modules))
            for code in self._methods(cls)
            if "init" not in code.co_name and "reset" not in code.co_name
            for word in _words(code)
        }
        read = {number for place in self.recording.lines.places for number in place.parameters}

        def is_used(layer: int) -> bool:
            own = self.layers[layer]
            return layer in called or not read.isdisjoint(own.parameters) or any(map(is_used, own.children))

        for owner in owners:
            methods = self._methods(type(modules[owner]))
            suspects = [(n, child) for n, child in modules[owner]._modules.items() if n not in named]
            # A base class's `forward` may name it, and so may a loop over the children.
            if not suspects or not any(code.co_name == "forward" for code in methods):
                continue
            if all(_REACH_ANY_ATTRIBUTE.isdisjoint(_words(code)) for code in methods):
                for name, child in suspects:
                    if child is not None and not is_used(self.recording.layer_number(child)):
                        yield from self._of_layer("unused-parameters", child, name)

    def _unregistered(self) -> Iterator[Finding]:
        """A list of one is left alone: that is how a layer is hidden on purpose."""
        modules = self.recording.modules
        for module in modules:
            for name, value in vars(module).items() if self._methods(type(module)) else ():
                if type(value) in _COLLECTIONS and len(value) > 1 and name != "_modules":
                    for item in value.values() if isinstance(value, dict) else value:
                        if isinstance(item, nn.Module) and id(item) not in self._registered:
                            yield from self._of_layer("plain-list", item, name)

    @cached_property
    def _registered(self) -> set[int]:
        modules = self.recording.modules
        return {id(modules[at]) for at, layer in enumerate(self.layers) if "<" not in layer.path}
