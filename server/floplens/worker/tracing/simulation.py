"""Runs operators without running them: small known tensors are computed, and the rest only get shapes."""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from floplens.records import FORWARD, Assumption, Kernel
from floplens.worker import formulas, private
from floplens.worker.formulas.operands import tensors_in
from floplens.worker.tracing import phantom, plans
from floplens.worker.tracing.assumptions import Oracle
from floplens.worker.tracing.ledger import KNOWN, MADE_UP, TOO_LARGE, UNKNOWN, Block, Ledger, dense_parts
from floplens.worker.tracing.lines import Visit
from floplens.worker.tracing.operators import Operator
from floplens.worker.tracing.plans import PLANS, Fresh, Same
from floplens.worker.tracing.recording import Recording

# How much of what can be computed is computed.
SMALL, GENEROUS, EVERYTHING = range(3)
_REAL_BYTES = {SMALL: (2**16, 2**20), GENEROUS: (2**26, 2**28), EVERYTHING: (2**28, 2**28)}
"""The largest real tensor of floating type, and of another."""
MAX_REAL_TOTAL_BYTES = 2**31

_AS_THEY_ARE = (int, str, type(None), torch.dtype, torch.memory_format, torch.layout)
_default_dtype = torch.get_default_dtype


class NeedsValues(BaseException):
    """The code asked for values that were left out only for their size. The run starts again."""


class NotDense(Exception):
    """An operand is sparse, nested or quantised."""


@dataclass
class Watch:
    """What happens during one call of a torch function."""

    made: list[Block] = field(default_factory=list)
    computed: int = 0
    """How many operators ran for real."""
    shaped: bool = False
    """An operator was given only its shapes."""
    wrote_values: bool = False
    zeroed: bool = False
    is_unusual: bool = False


class _Current(threading.local):
    simulation: "Simulation | None" = None


current = _Current()


class Simulation:
    def __init__(self, on_gpu: bool, protective: bool = False) -> None:
        self.on_gpu = on_gpu
        self.protective = protective
        """Never write to a tensor that was made outside the simulation."""
        self.ledger = Ledger()
        self.oracle = Oracle()
        self.recording: Recording | None = None
        self.visit: Visit | None = None
        """Where the current operator was called."""
        self.notes: dict[str, None] = {}
        """What was assumed outside any recording."""
        self.sources = 0
        """Of the current operator's operands."""
        self.last_choice: tuple[Block, Block, int] | None = None
        """The scores of the last top-k, the best of them, and k."""
        self.watch: Watch | None = None
        self.dispatched = 0
        """How many operators have taken the long way."""
        self.pure_names: dict[Any, str] = {}
        """Of the functions and layers that may be repeated, and the empty string for the others."""
        self.closed: dict[type, Any] = {}
        """What `leaves.py` has found of each class in this recording."""
        self.checks_made_up_indices = False
        self.autocast_weights: dict[int, tuple[Tensor, Tensor]] = {}
        self.has_cuda_autocast = False
        self.undo = ExitStack()
        """Closed when the simulation ends."""
        self.set_realism(SMALL)

    def set_realism(self, realism: int) -> None:
        self.realism = realism
        self.float_limit, self.other_limit = _REAL_BYTES[realism]
        self.real_budget = MAX_REAL_TOTAL_BYTES
        self.record_into(self.recording)

    def record_into(self, recording: Recording | None) -> None:
        self.recording, self.visit = recording, None
        self.closed.clear()
        allowed = self.realism == SMALL and not (recording and recording.keeps_gradients)
        self.repeats = f"{recording is None}{self.on_gpu}{self.protective}" if allowed else ""
        """The simulation's part in the signature of a recipe; empty while none applies."""

    def assume(self, message: str) -> None:
        if self.watch is not None:
            self.watch.is_unusual = True
        if self.recording is None:
            self.notes[message] = None
        else:
            visit = self.recording.lines.locate(sys._getframe(1))
            self.recording.assumptions[Assumption(visit.place.index, message)] = None

    def is_real(self, tensor: Tensor) -> bool:
        return self.ledger.state(tensor) <= MADE_UP

    def values_known(self, *tensors: Tensor) -> bool:
        """Whether the code can be given these tensors' values. Call it only if it has asked for them."""
        state = max(self.ledger.state(tensor) for tensor in tensors)
        if state == TOO_LARGE and self.realism == SMALL:
            raise NeedsValues
        if state == MADE_UP:
            self.assume("This depends on the data. Indices were taken to be evenly spread.")
        return state <= MADE_UP

    def _scan(self, values: Any, key: list[Any], tensors: list[Tensor], blocks: list[Block]) -> None:
        known = self.ledger.blocks
        for value in values:
            kind = type(value)
            if kind in _AS_THEY_ARE:
                key.append(value)
            elif isinstance(value, Tensor):
                try:
                    block = known.get(value.untyped_storage()._cdata) or self.ledger.of(value)
                    key.append((value.shape, value.stride(), value.dtype, block.weight))
                except (NotImplementedError, RuntimeError):
                    raise NotDense from None
                tensors.append(value)
                blocks.append(block)
            elif kind is list or kind is tuple:
                key.append("[")
                self._scan(value, key, tensors, blocks)
                key.append("]")
            elif kind is float or kind is bool or kind is complex:
                key.append((kind, value))  # 1, 1.0 and True are equal, but promote differently
            else:
                key.append(kind.__name__)

    def compute(
        self, operator: Operator, args: Any, kwargs: Any, real: Callable[[], Any] | None = None
    ) -> Any:
        """Runs an operator whose result's shape follows from its operands' shapes."""
        key: list[Any] = [operator.key, _default_dtype()]
        tensors: list[Tensor] = []
        blocks: list[Block] = []
        self._scan(args, key, tensors, blocks)
        if kwargs:
            key.extend(kwargs)
            self._scan(kwargs.values(), key, tensors, blocks)
        signature = tuple(key)
        plan = PLANS.get(signature) or plans.learn(
            signature, operator, args, kwargs, [b.weight for b in blocks]
        )

        recording, state, weight = self.recording, KNOWN, bool(blocks)
        for block in blocks[operator.shape_only or operator.overwrites :]:
            if block.state > state:
                state = block.state
            weight = weight and block.weight
        if operator.random and self.realism != EVERYTHING:
            state = max(state, MADE_UP if operator.random_integers else UNKNOWN)
        if recording is not None:
            self.touch(recording, blocks)
        if state <= MADE_UP:
            sizes = plan.float_bytes, plan.other_bytes
            state = max(state, self.state_by_size(operator.uninitialised, *sizes, plan.kernel.work.macs))
        if operator.mutated:
            state = self._write(operator, args, kwargs, state)
        weight = weight and not operator.shape_only
        if (watch := self.watch) is not None:
            is_real = state <= MADE_UP
            watch.computed += is_real
            watch.shaped |= not is_real
            watch.wrote_values |= is_real and bool(operator.mutated)
            watch.zeroed |= is_real and operator.uninitialised
            watch.is_unusual |= not operator.builtin or (is_real and not operator.key.startswith("aten::"))
        if state <= MADE_UP:
            result = real() if real else operator.function(*args, **kwargs)
            self.keep(result, state, weight, zeroed=operator.uninitialised)
        else:
            result = self._make(plan.result, tensors, state, weight)
        if recording is not None:
            self.record(plan.kernel, result)
        return result

    def state_by_size(self, uninitialised: bool, float_bytes: int, other_bytes: int, macs: int = 0) -> int:
        """KNOWN if results of this size are to be computed."""
        if uninitialised and self.realism != EVERYTHING:
            fits = float_bytes <= 2**12 and other_bytes <= self.other_limit
        elif fits := float_bytes <= self.float_limit and other_bytes <= self.other_limit:
            if self.realism != SMALL:
                self.real_budget -= float_bytes + other_bytes + macs // 8
            fits = self.real_budget >= 0 or max(float_bytes, other_bytes) <= 2**12
        return KNOWN if fits else UNKNOWN if uninitialised and float_bytes else TOO_LARGE

    def _write(self, operator: Operator, args: Any, kwargs: Any, state: int) -> int:
        """Gives the mutated operands their new state, and returns that of the results."""
        targets = [(tensor, self.ledger.of(tensor)) for tensor in operator.written(args, kwargs)]
        for tensor, block in targets:
            if block.state > state:
                renewed = (
                    operator.overwrites
                    and block.nbytes == phantom.span_bytes(tensor)
                    and tensor.is_contiguous()
                )
                if not renewed or not tensor.is_cpu or phantom.is_phantom(tensor.untyped_storage()):
                    state = max(state, TOO_LARGE) if renewed else block.state
            if block.foreign and self.protective:
                state = UNKNOWN
        for _, block in targets:
            block.state = state
        return state

    def touch(self, recording: Recording, blocks: list[Block]) -> None:
        self.sources = 0
        if recording.phase == FORWARD:
            recording.operands[len(recording.row_kernel)] = blocks
        for block in blocks:
            self.sources |= block.sources
            if block.owner is not recording:
                recording.adopt(block)
            if block.parameter >= 0 and self.visit is not None:
                self.visit.place.parameters.add(block.parameter)

    def record(self, kernel: Kernel, result: Any) -> None:
        if self.recording is not None and self.visit is not None:
            self.recording.add(kernel, self.visit, result)

    def allocate(self, storage: torch.UntypedStorage, nbytes: int, state: int, weight: bool = False) -> None:
        block = self.ledger.add(storage, nbytes, state, weight)
        if self.watch is not None:
            self.watch.made.append(block)
        if self.recording is not None:
            block.sources = self.sources
            self.recording.born(block)

    def keep(self, result: Any, state: int, weight: bool = False, zeroed: bool = False) -> None:
        """Enters the storages of a real result in the ledger."""
        for tensor in tensors_in(result):
            for part in dense_parts(tensor):
                storage = part.untyped_storage()
                block = self.ledger.blocks.get(storage._cdata)
                if block is None:
                    self.allocate(storage, storage.nbytes(), state, weight)
                    if zeroed:
                        private.zero(storage)
                else:
                    block.nbytes = storage.nbytes()

    def _make(self, described: Any, tensors: list[Tensor], state: int, weight: bool) -> Any:
        kind = type(described)
        if kind is Fresh:
            layout, nbytes, operand = described
            tensor = phantom.make(layout)
            storage = tensor.untyped_storage()
            self.allocate(storage, nbytes, state if nbytes else KNOWN, weight)
            return tensor if operand < 0 else tensors[operand].set_(storage, 0, *layout[:2])
        if kind is Same:
            return tensors[described.operand]
        if kind is tuple or kind is list:
            return kind(self._make(item, tensors, state, weight) for item in described)
        return described

    def phantom(self, shape: Any, dtype: torch.dtype, state: int = UNKNOWN) -> Tensor:
        """A new contiguous tensor without values."""
        return self.phantom_like(torch.empty(shape, dtype=dtype, device="meta"), state)

    def phantom_like(self, model: Tensor, state: int = UNKNOWN) -> Tensor:
        described = Fresh(phantom.layout_of(model), phantom.span_bytes(model))
        made: Tensor = self._make(described, [], state, False)
        return made

    def account(self, operator: Operator, args: Any, kwargs: Any, result: Any, state: int) -> Any:
        """Records an operator that was run outside `compute`, with the result that it was given."""
        operands = [(t, self.ledger.all_of(t)) for t in tensors_in([args, list(kwargs.values())])]
        self.keep(result, state)
        if self.recording is not None:
            self.touch(self.recording, [block for _, blocks in operands for block in blocks])
            weights = {id(tensor) for tensor, blocks in operands if blocks and blocks[-1].weight}
            call = operator.operands(args, kwargs, result, weights)
            self.record(formulas.kernel(operator.function, call, args, kwargs), result)
        return result
