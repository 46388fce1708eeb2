"""Looks through a run's events for what could be done for less. In doubt, each search stays silent."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from floplens.protocol.trace import (
    FORWARD,
    NEVER,
    OUTPUT,
    TRANSPOSED,
    Finding,
    Geometry,
    Kernel,
    Layer,
    Trace,
    Work,
)

ALIGNMENT = 8

# What a fused kernel can do to the scores, before and after their softmax.
_ON_SCORES = frozenset("mul div add sub masked_fill where _to_copy clone".split())
_ON_WEIGHTS = frozenset("native_dropout _to_copy clone".split())
_PRODUCTS = ("bmm", "baddbmm", "mm")


class Findings:
    """Follows the allocations of the forward pass. Views do not show there, since they share storage."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._forward_rows = trace.forward_rows

    def all(self) -> list[Finding]:
        return [
            *self._attention(),
            *self._biases(),
            *self._waits(),
            *self.trace.findings,
            *self._misaligned(),
        ]

    def _kernel(self, row: int) -> Kernel:
        return self.trace.kernels[self.trace.rows.kernel[row]]

    def _name(self, row: int) -> str:
        return self._kernel(row).name.removeprefix("aten::")

    def _layer(self, row: int) -> Layer:
        return self.trace.layers[self.trace.calls[self.trace.rows.call[row]].layer]

    def _line(self, row: int) -> tuple[int, int] | None:
        site = self.trace.rows.site[row]
        return (self.trace.sites[site].file, self.trace.sites[site].line) if site >= 0 else None

    def _rows_of(self, *endings: str) -> list[int]:
        wanted = {n for n, kernel in enumerate(self.trace.kernels) if kernel.name.endswith(endings)}
        numbers = self.trace.rows.kernel
        return [row for row in range(self._forward_rows if wanted else 0) if numbers[row] in wanted]

    @cached_property
    def _readers(self) -> dict[int, list[int]]:
        readers = defaultdict(list)
        for row in range(self._forward_rows):
            for allocation in self.trace.rows.reads[row]:
                readers[allocation].append(row)
        return readers

    def _result(self, row: int) -> int | None:
        """The first allocation that the row makes."""
        return next(
            (at for at in self.trace.rows.writes[row] if self.trace.allocations[at].start == row), None
        )

    def _escapes(self, allocation: int) -> bool:
        """Whether the model returns it, or keeps it after the call."""
        record = self.trace.allocations[allocation]
        return record.role == OUTPUT or record.end == NEVER

    # Attention

    def _only_reader(self, allocation: int, allowed: frozenset[str]) -> tuple[list[int], int] | None:
        """The operators that change it in place, and the one other that reads it."""
        readers = [row for row in self._readers[allocation] if not self._is_discarded_mean(row)]
        in_place = [
            row for row in readers if (name := self._name(row)).endswith("_") and name[:-1] in allowed
        ]
        others = [row for row in readers if row not in in_place]
        return (in_place, others[0]) if len(others) == 1 and not self._escapes(allocation) else None

    def _is_discarded_mean(self, row: int) -> bool:
        """As in `nn.MultiheadAttention`, which averages its weights unless it is told not to."""
        result = self._result(row) if self._name(row) == "mean" else None
        return result is not None and not self._readers.get(result) and not self._escapes(result)

    def _back_to_product(self, row: int, depth: int = 0) -> list[int]:
        for allocation in self.trace.rows.reads[row]:
            maker = self.trace.allocations[allocation].start
            only = self._only_reader(allocation, _ON_SCORES) if maker >= 0 and depth < 8 else None
            if only is not None:
                in_place, _ = only
                if self._name(maker) in _PRODUCTS:
                    return [maker, *in_place]
                if self._name(maker) in _ON_SCORES and (before := self._back_to_product(maker, depth + 1)):
                    return [*before, maker, *in_place]
        return []

    def _on_to_product(self, row: int) -> list[int]:
        rows: list[int] = []
        while (result := self._result(row)) is not None and (only := self._only_reader(result, _ON_WEIGHTS)):
            in_place, row = only
            rows += [*in_place, row]
            if self._name(row) not in _ON_WEIGHTS:
                return rows if self._name(row) in _PRODUCTS else []
        return []

    def _attention(self) -> Iterator[Finding]:
        for row in self._rows_of("::_softmax", "::_safe_softmax"):
            layer, line = self._layer(row), self._line(row)
            built_in = layer.builtin == "MultiheadAttention"
            if line is None or not (built_in or layer.is_users):
                continue
            before, after = self._back_to_product(row), self._on_to_product(row)
            fused = before and after and _fused(*map(self._kernel, (before[0], row, after[-1])))
            if fused:
                subject, scores = layer.builtin * built_in, self._kernel(before[0]).work.bytes_written
                yield Finding("fused-attention", *line, subject, 0, scores, [*before, row, *after], fused)

    # Biases

    def _feeds_batch_norm(self, row: int, norms: set[int]) -> bool:
        """Directly, so that the bias lies along the axis of the channels."""
        result = self._result(row)
        readers = self._readers.get(result, []) if result is not None else []
        if result is None or len(readers) != 1 or readers[0] not in norms or self._escapes(result):
            return False
        maker, norm = (self.trace.calls[self.trace.rows.call[at]] for at in (row, readers[0]))
        is_turned = self._kernel(readers[0]).geometry.layout == TRANSPOSED
        has_more_axes = self._name(row) == "addmm" and any(len(shape) > 2 for shape in maker.outputs)
        return maker.outputs == norm.inputs and not is_turned and not has_more_axes

    def _biases(self) -> Iterator[Finding]:
        norms = self._rows_of("native_batch_norm", "_legit", "_legit_no_training")
        in_layers = {row for row in norms if "BatchNorm" in self._layer(row).type}
        rows_by_layer = defaultdict(list)
        for row in self._rows_of("::convolution", "::addmm") if in_layers else ():
            work, layer = self._kernel(row).work, self._layer(row)
            if work.flops > 2 * work.macs and layer.made_at and layer.builtin.startswith(("Conv", "Linear")):
                rows_by_layer[layer.path].append(row)
        for rows in rows_by_layer.values():
            for row in rows if all(self._feeds_batch_norm(row, in_layers) for row in rows) else ():
                kernel, layer = self._kernel(row), self._layer(row)
                count = kernel.geometry.batch * kernel.geometry.columns * (row == rows[0])
                plain = kernel._replace(launches=1, work=kernel.work._replace(flops=2 * kernel.work.macs))
                file, line = layer.made_at[0]
                yield Finding("bias-before-norm", file, line, layer.type, count, 0, [row], plain)

    def _waits(self) -> Iterator[Finding]:
        waits = {number for number, kernel in enumerate(self.trace.kernels) if kernel.kind == "sync"}
        for row in range(self._forward_rows) if waits else ():
            if (
                self.trace.rows.kernel[row] in waits
                and self._layer(row).is_users
                and (line := self._line(row))
            ):
                yield Finding("synchronisation", *line, rows=[row])

    def _misaligned(self) -> Iterator[Finding]:
        """The products of each layer whose weight has a side that tensor cores cannot load whole."""
        trace, odd = self.trace, dict[int, int]()
        for number, kernel in enumerate(trace.kernels):
            if (
                kernel.kind == "matmul"
                and kernel.weight_bytes
                and kernel.dtype in ("float16", "bfloat16", "tf32")
            ):
                sides = kernel.geometry.columns, kernel.geometry.depth
                if (side := max((side for side in sides if side % ALIGNMENT), default=0)) > 1:
                    odd[number] = side
        rows = list(zip(trace.rows.kernel, trace.rows.call, trace.rows.phase, strict=True)) if odd else []
        by_call = {call: odd[number] for number, call, phase in rows if phase == FORWARD and number in odd}
        for row, (number, call, _) in enumerate(rows):
            kernel, layer = trace.kernels[number], self._layer(row)
            if call in by_call and kernel.kind == "matmul" and layer.made_at and not layer.children:
                side, sizes = by_call[call], kernel.geometry._asdict()
                names = [name for name in ("rows", "columns", "depth") if sizes[name] == side]
                padded = Geometry._make((sizes | dict.fromkeys(names, aligned(side))).values())
                file, line = layer.made_at[0]
                yield Finding(
                    "tensor-cores", file, line, str(side), 0, 0, [row], kernel._replace(geometry=padded)
                )


def aligned(side: int) -> int:
    return side + -side % ALIGNMENT


def _fused(first: Kernel, softmax: Kernel, second: Kernel) -> Kernel | None:
    """The one kernel for two products around a softmax, if they are attention."""
    scoring, mixing = first.geometry, second.geometry
    heads, queries, keys, width = scoring.batch, scoring.rows, scoring.columns, scoring.depth
    scores = heads * queries * keys
    agree = (softmax.geometry.elements, softmax.geometry.row_length) == (scores, keys)
    # A product with a weight is a classifier or a router, and no attention.
    if (
        not (agree and scores and (mixing.batch, mixing.depth) == (heads, keys))
        or softmax.geometry.layout == TRANSPOSED
        or first.weight_bytes
        or second.weight_bytes
    ):
        return None
    item, value_width = first.work.bytes_written // scores, mixing.rows * mixing.columns // queries
    macs = first.work.macs + second.work.macs
    read = item * heads * (queries * width + keys * (width + value_width))
    work = Work(macs, 2 * macs + softmax.work.flops, 0, read, second.work.bytes_written)
    return Kernel("attention", "attention", first.dtype, work, Geometry(heads, queries, keys, width))
