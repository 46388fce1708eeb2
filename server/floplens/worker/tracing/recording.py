"""The rows, layer calls and storages of one run, while it is under way."""

import dataclasses
import sys
from bisect import bisect_right
from collections.abc import Callable, Mapping
from math import prod
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from floplens.records import BACKWARD, FORWARD, Assumption, Call, Kernel, Work
from floplens.worker import private
from floplens.worker.tracing.ledger import Block, Ledger, dense_parts
from floplens.worker.tracing.lines import Lines, Mark, Visit

if TYPE_CHECKING:
    from floplens.worker.tracing.recipes import Recipe

MAX_OPERATORS = 5_000_000
ALLOCATOR_BYTES = 512
VIEW = Kernel("view", "view", "float32", Work(), launches=0)

_OPEN = Call(0, -1, -1, False, (), 0, (), 0, 0)
"""Holds the place of a call until it ends."""
_PLAIN = (type(None), int, float, str, torch.dtype, torch.device, nn.Module, type)


class TooManyOperators(BaseException):
    """Not an Exception, so that the user's handlers let it through."""


def tensors_within(value: object, found: list[Tensor], seen: set[int], depth: int = 0) -> list[Tensor]:
    """The tensors in any nesting of sequences, mappings and objects."""
    if isinstance(value, Tensor):
        found.append(value)
    elif not isinstance(value, _PLAIN) and depth < 12 and (identity := id(value)) not in seen:
        seen.add(identity)
        for item in _items(value):
            tensors_within(item, found, seen, depth + 1)
    return found


def _items(value: Any) -> Any:
    if isinstance(value, (tuple, list, set, frozenset)):
        return value
    if isinstance(value, Mapping):
        return value.values()
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if callable(value) or isinstance(value, type(torch)):
        return ()
    slots = getattr(type(value), "__slots__", ())
    return [*getattr(value, "__dict__", {}).values(), *(getattr(value, name, None) for name in slots)]


def rounded(nbytes: int) -> int:
    return -(-nbytes // ALLOCATOR_BYTES) * ALLOCATOR_BYTES


def _extent(tensor: Tensor) -> tuple[torch.Size | None, int, list[torch.UntypedStorage]]:
    """Its shape, unless it is nested; its elements; and its storages."""
    if type(tensor) is Tensor:
        try:
            return (shape := tensor.shape), prod(shape), [tensor.untyped_storage()]
        except RuntimeError:
            pass  # it is sparse, nested or inside `vmap`
    with private.without_dispatch_modes():
        plain = private.unwrapped(tensor)
        storages = [part.untyped_storage() for part in dense_parts(plain)]
        return None if plain.is_nested else plain.shape, plain.numel(), storages


class Recording:
    def __init__(self, ledger: Ledger, is_users: Callable[[str], bool], keeps_gradients: bool) -> None:
        self.ledger = ledger
        self.lines = Lines(is_users)
        self.root: Mark | None = None
        self.phase = FORWARD
        self.kernels: list[Kernel] = []
        self.row_kernel: list[int] = []
        self.row_call: list[int] = []
        self.row_site: list[int] = []
        self.row_phase: list[int] = []
        self.blocks: list[Block] = []
        self.operands: dict[int, list[Block]] = {}
        """Of each row of the forward pass that is no view, unless it came from a recipe."""
        self.followed: list[tuple[int, Recipe, list[Block]]] = []
        """The recipes that gave rows, each with its first row and the storages that it names."""
        self.assumptions: dict[Assumption, None] = {}
        self.modules: list[nn.Module] = []
        self.calls: list[Call] = []
        self.call = 0
        """The innermost open call. Work outside any, such as the loss, is the root's."""
        self.open: list[nn.Module] = []
        self.finished: set[tuple[type, object]] = set()
        """Each class with each `forward` function that ran to its end on an instance of it."""
        self.replaying = False
        self.backward_row = -1
        self.keeps_gradients = keeps_gradients
        self._kernel_numbers: dict[int, int] = {}
        self._recipe_numbers: dict[Recipe, list[int]] = {}
        self._module_numbers: dict[int, int] = {}
        self._node_numbers: list[int] = []
        self._node_origins: list[tuple[int, Visit]] = []
        self._clock = 0
        ledger.rows = self.row_kernel

    @property
    def forward_rows(self) -> int:
        return len(self.row_kernel) if self.backward_row < 0 else self.backward_row

    def adopt(self, block: Block) -> None:
        """Counts a storage that existed before the run."""
        block.owner = self
        block.born = -1
        self.blocks.append(block)

    def born(self, block: Block) -> None:
        block.owner = self
        block.born = len(self.row_kernel)
        self.blocks.append(block)

    def locate(self, frame: FrameType | None) -> Visit:
        """The line of the operator about to run. In backward, that of the operator that caused it."""
        if self.phase == BACKWARD and not self.replaying and self.root is not None:
            node = private.running_node()
            # Nodes that accumulate gradients have no forward operator, and stay with the last that did.
            if node is not None and self._node_numbers and node._sequence_nr() < 2**62:
                at = max(bisect_right(self._node_numbers, node._sequence_nr()) - 1, 0)
                self.call, self.root.visit = self._node_origins[at]
        visit = self.lines.locate(frame)
        if self.keeps_gradients and (self.phase == FORWARD or self.replaying):
            number = private.next_node_number() - 1
            if not self._node_numbers or number > self._node_numbers[-1]:
                self._node_numbers.append(number)
                self._node_origins.append((self.call, visit))
        return visit

    def add(self, kernel: Kernel, visit: Visit, result: Any = None) -> None:
        number = self._kernel_numbers.get(id(kernel))
        if number is None:
            number = self._kernel_numbers[id(kernel)] = len(self.kernels)
            self.kernels.append(kernel)
        self.row_kernel.append(number)
        self.row_call.append(self.call)
        self.row_site.append(visit.place.index)
        self.row_phase.append(self.phase)
        if self.phase == FORWARD:
            if type(result) in (tuple, list) and result:
                result = result[0]
            if isinstance(result, Tensor):
                self._note_result(visit, result)
        if len(self.row_kernel) > MAX_OPERATORS:
            raise TooManyOperators(f"the model runs more than the limit of {MAX_OPERATORS:,} operators")

    def add_all(self, recipe: "Recipe", visit: Visit) -> int:
        """Adds its rows to the forward pass, and returns the number of the first."""
        numbers, first = self._recipe_numbers.get(recipe), len(self.row_kernel)
        if numbers is None or first + len(numbers) > MAX_OPERATORS:
            for kernel in recipe.kernels:
                self.add(kernel, visit)
            self._recipe_numbers[recipe] = self.row_kernel[first:]
        else:
            for number in numbers:
                self.row_kernel.append(number)
                self.row_call.append(self.call)
                self.row_site.append(visit.place.index)
                self.row_phase.append(FORWARD)
        self.show(visit, recipe.shown)
        return first

    def show(self, visit: Visit, shown: Any) -> None:
        """Makes a shape and a type the latest result of the line."""
        visit.clock = self._clock = self._clock + 1
        visit.result = shown

    def _note_result(self, visit: Visit, result: Tensor) -> None:
        self._clock += 1
        visit.clock = self._clock
        if not result.is_nested:
            visit.result = (result.shape, result.dtype)

    def layer_number(self, module: nn.Module) -> int:
        number = self._module_numbers.setdefault(id(module), len(self.modules))
        if number == len(self.modules):
            self.modules.append(module)
        return number

    def call_layer(self, module: nn.Module, frame: FrameType, run: Any, args: Any, kwargs: Any) -> Any:
        """Runs `run(module, ...)` as one call of that layer."""
        visit = self.lines.locate(frame)
        self.lines.anchor(sys._getframe(), visit)  # shortens the walk of each operator beneath it
        outer, number, first_row = self.call, len(self.calls), len(self.row_kernel)
        with private.without_function_modes():
            given = (*args, *kwargs.values())
            inputs = [value for value in given if isinstance(value, Tensor)] or tensors_within(
                given, [], set()
            )
            shapes, _, nbytes = self._sizes(inputs)
        del inputs, given
        start = (
            self.layer_number(module),
            outer if number else -1,
            visit.place.index,
            self.replaying,
            shapes,
            nbytes,
        )
        self.calls.append(_OPEN)
        self.call = number
        ending: tuple[Any, int, int] = ((), 0, 0)
        self.open.append(module)
        try:
            result = run(module, *args, **kwargs)
            with private.without_function_modes():
                outputs = [result] if isinstance(result, Tensor) else tensors_within(result, [], set())
                ending = self._sizes(outputs)
                if outputs:
                    if isinstance(module, _KERNEL_FREE):
                        self._pass_through(module, outputs[0], visit, first_row)
                    if self.phase == FORWARD:
                        self._note_result(visit, outputs[0])
            return result
        except Exception as error:
            error.__dict__.setdefault("floplens_layer", start[0])
            raise
        finally:
            self.calls[number] = Call._make(start + ending)
            self.open.pop()
            self.call = outer

    def _sizes(self, tensors: list[Tensor]) -> tuple[list[Any], int, int]:
        """Shapes, elements, and the allocator's bytes of the storages behind them."""
        shapes, elements, sizes = [], 0, {}
        for tensor in tensors if len(tensors) < 2 else {id(tensor): tensor for tensor in tensors}.values():
            shape, count, storages = _extent(tensor)
            if shape is not None:
                shapes.append(shape)
            elements += count
            for storage in storages:
                sizes[storage._cdata] = rounded(storage.nbytes())
        return shapes[:8], elements, sum(sizes.values())

    def _pass_through(self, module: nn.Module, result: Tensor, visit: Visit, first_row: int) -> None:
        """Some layers have DMAs by definition even when they launch no kernel."""
        if any(self.kernels[number] != VIEW for number in self.row_kernel[first_row:]):
            return
        n = result.numel()
        if isinstance(module, _DROPOUT):
            work = Work(dma_input=n, dma_weights=1, dma_output=0 if module.inplace else n)
        else:
            work = Work(dma_input=n, dma_output=n if isinstance(module, nn.Flatten) else 0)
        self.add(_DMA_KERNELS.setdefault(work, Kernel("pass", "free", "float32", work, launches=0)), visit)

    def replay_of(self, function: Callable[..., Any], frame: FrameType) -> Callable[..., Any]:
        """`function`, which a checkpoint runs again in backward, kept beneath today's layer and line."""
        call, visit = self.call, self.lines.locate(frame)

        def replay(*args: Any, **kwargs: Any) -> Any:
            if private.running_node() is None:
                return function(*args, **kwargs)
            before = self.call, self.replaying, self.lines.counting, self.open
            self.call, self.replaying, self.lines.counting, self.open = call, True, False, []
            self.lines.anchor(sys._getframe(), visit)
            try:
                return function(*args, **kwargs)
            finally:
                self.call, self.replaying, self.lines.counting, self.open = before

        return replay


_DROPOUT = nn.modules.dropout._DropoutNd
_KERNEL_FREE = (nn.Identity, nn.Flatten, _DROPOUT)
_DMA_KERNELS: dict[Work, Kernel] = {}
