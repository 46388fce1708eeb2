"""Runs operators without running them: small known tensors are computed, and the rest only get shapes."""

import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from floplens.config.formulas import FORMULAS
from floplens.config.options import Gpu
from floplens.protocol.trace import DEVICE, HOST, LINK, PAGED, Assumption, Kernel, Line
from floplens.worker import formulas
from floplens.worker.formulas.operands import tensors_in
from floplens.worker.tracing import phantom, private, shape_cache
from floplens.worker.tracing.assumptions import Answers
from floplens.worker.tracing.layers import Layers
from floplens.worker.tracing.operators import Operator
from floplens.worker.tracing.process import Process
from floplens.worker.tracing.recording import Recording
from floplens.worker.tracing.shape_cache import SHAPES, Fresh, Same
from floplens.worker.tracing.sites import LineRun
from floplens.worker.tracing.storages import (
    KNOWN,
    MADE_UP,
    META,
    TOO_LARGE,
    UNKNOWN,
    Storage,
    StorageTracker,
    dense_parts,
)
from floplens.worker.tracing.streams import HOST_STREAM

# How much of what can be computed is computed.
SMALL, GENEROUS, EVERYTHING = range(3)
_REAL_BYTES = {SMALL: (2**16, 2**20), GENEROUS: (2**26, 2**28), EVERYTHING: (2**28, 2**28)}
"""The largest real tensor of floating type, and of another."""
MAX_SMALL_MACS = 2**25
MAX_REAL_TOTAL_BYTES = 2**31
REMARKABLE_BYTES = 2**20

_AS_THEY_ARE = (int, str, type(None), torch.dtype, torch.memory_format, torch.layout)
_IN_SCRIPT = "The script reads values here, which are made up. A condition on them is false."
_TF32_KINDS = ("matmul", "convolution", "recurrent")
_default_dtype = torch.get_default_dtype


class NeedsValues(BaseException):
    """The code asked for values that were left out only for their size. The run starts again."""


class NotDense(Exception):
    """An operand is sparse, nested or quantised."""


@dataclass
class Observation:
    """What happens during one call of a torch function, while the replay cache learns it."""

    made: list[Storage] = field(default_factory=list)
    computed: int = 0
    """How many operators ran for real."""
    shaped: bool = False
    """An operator was given only its shapes."""
    wrote_values: bool = False
    zeroed: bool = False
    is_unusual: bool = False
    tf32: dict[str, bool] = field(default_factory=dict)
    """Whether it was allowed, for each kind of kernel that asked."""


class Stopped(BaseException):
    """Nobody wants the figures any more."""


class _Current(threading.local):
    simulation: "Simulation | None" = None


current = _Current()


@lru_cache(maxsize=4096)
def _variant(kernel: Kernel, dtype: str, runs_on: int) -> Kernel:
    return kernel._replace(dtype=dtype, runs_on=runs_on)


class Simulation:
    def __init__(self, gpu: Gpu | None, protective: bool = False) -> None:
        self.gpu = gpu
        self.protective = protective
        """Never write to a tensor that was made outside the simulation."""
        self.storages = StorageTracker()
        self.answers = Answers()
        self.generator = torch.Generator()
        """In the place of torch's own, which belongs to the whole process."""
        self.seeds_python = True
        """Whether Python's and NumPy's generators may be seeded, which no other thread must be using."""
        self.recording: Recording | None = None
        self.layers: Layers | None = None
        self.notes: dict[str, Line | None] = {}
        """What was assumed outside any recording, with its line if it has one."""
        self.shows_gpu = False
        """Whether the code is told that it runs on CUDA. If not, the host's memory is the target's."""
        self.process = Process()
        self.asked_for_gpu = False
        self.products_in_tf32: bool | None = None
        """None leaves it to the code."""
        self.default_memory: list[int] = []
        """The stack of `with torch.device(...)`."""
        self.doubles: dict[int, Any] = {}
        """By the id of a live model's layer or tensor, what runs in its place."""
        self.on_import: Callable[[str], None] = lambda name: None
        self.is_stopped: Callable[[], bool] = bool
        """Once it says so, building or calling a layer raises Stopped."""
        self.checks_made_up_indices = False
        self.peak_from_row = 0
        """Where the code has last reset the statistics of memory."""

        # Of the call that is under way.
        self.line: LineRun | None = None
        self.destination: int | None = None
        """The memory that it names."""
        self.arguments: Sequence[Any] = ()
        self.observation: Observation | None = None

        # Of one try at a model.
        self.pure_names: dict[Any, str] = {}
        """Of the functions that may be replayed, and the empty string for the others."""
        self.last_choice: tuple[Storage, Storage, int] | None = None
        """The scores of the last top-k, the best of them, and k."""
        self.is_decoding = False
        """Whether the last made-up choice was one of tokens."""
        self.last_choice_at = -1
        """The row after the last choice of any kind."""
        self.autocast_weights: dict[int, tuple[Tensor, Tensor]] = {}
        self.unpacked: dict[int, tuple[object, list[Tensor]]] = {}

        self.realism = SMALL
        self.show_gpu(True)

    def show_gpu(self, wanted: bool) -> None:
        self.shows_gpu = wanted and self.gpu is not None and self.gpu.platform != "mps"
        self.storages.host = HOST if self.shows_gpu else DEVICE
        self.set_realism(self.realism)

    def set_realism(self, realism: int) -> None:
        self.realism = realism
        self.float_limit, self.other_limit = _REAL_BYTES[realism]
        self.real_budget = MAX_REAL_TOTAL_BYTES
        self.record_into(self.recording, self.layers)

    def record_into(self, recording: Recording | None, layers: Layers | None) -> None:
        self.recording, self.layers, self.line = recording, layers, None
        if recording is not None and not recording.rows:
            self.peak_from_row = 0
        gpu = self.gpu and (self.gpu.capability, self.gpu.platform, self.shows_gpu)
        allowed = self.realism == SMALL and not (recording and recording.trains)
        self.replay_key = f"{recording is None}{gpu}{self.protective}" if allowed else ""
        """The simulation's part in the key of a replay; empty while none applies."""

    def end_try(self) -> None:
        """Forgets all that one try at building and running a model has left."""
        for table in (self.pure_names, self.autocast_weights, self.unpacked):
            table.clear()
        self.last_choice, self.is_decoding = None, False
        self.set_realism(self.realism)

    def note(self, message: str, line: Line) -> None:
        self.notes[message] = line

    def assume(self, message: str, about_data: bool = False, may_hide_memory: bool = False) -> None:
        if self.observation is not None:
            self.observation.is_unusual = True
        if self.recording is None:
            self.notes[message] = None
        else:
            site = self.recording.sites.locate(sys._getframe(1)).site
            self.recording.assumptions[Assumption(site.index, message, about_data, None, may_hide_memory)] = (
                None
            )

    @property
    def is_in_script(self) -> bool:
        """Whether a dry run is outside its models, where values are read to be logged or checked."""
        return self.layers is not None and not self.layers.open and self.layers.recording.is_from_start

    def assume_values(self, message: str) -> None:
        self.assume(_IN_SCRIPT if self.is_in_script else message, about_data=True)

    # Values

    def is_real(self, tensor: Tensor) -> bool:
        return self.storages.state(tensor) <= MADE_UP

    def values_known(self, *tensors: Tensor) -> bool:
        """Whether the code can be given these tensors' values. Call it only if it has asked for them."""
        state = max(self.storages.state(tensor) for tensor in tensors)
        if state == TOO_LARGE and self.realism == SMALL:
            raise NeedsValues
        if state == MADE_UP:
            self.assume_values("This depends on the data. Indices were taken to be evenly spread.")
        return state <= MADE_UP

    def state_by_size(self, uninitialised: bool, float_bytes: int, other_bytes: int, macs: int = 0) -> int:
        """KNOWN if results of this size are to be computed."""
        if uninitialised and self.realism != EVERYTHING:
            fits = float_bytes <= 2**12 and other_bytes <= self.other_limit
        elif macs > MAX_SMALL_MACS and self.realism == SMALL:
            fits = False
        elif fits := float_bytes <= self.float_limit and other_bytes <= self.other_limit:
            if self.realism != SMALL:
                self.real_budget -= float_bytes + other_bytes + macs // 8
            fits = self.real_budget >= 0 or max(float_bytes, other_bytes) <= 2**12
        return KNOWN if fits else UNKNOWN if uninitialised and float_bytes else TOO_LARGE

    # Memory

    def memory_for_new(self) -> int:
        """Where a factory puts its result. Inside one of torch's functions, that is with its operands."""
        if self.destination is not None:
            return self.destination
        if self.arguments and (operand := next(tensors_in(self.arguments), None)) is not None:
            return self.storages.memory(operand)
        if private.running_node() is not None and not self.arguments:
            return DEVICE
        return self.default_memory[-1] if self.default_memory else self.storages.host

    def _memory_for(self, operator: Operator, tensors: list[Tensor], storages: list[Storage]) -> int:
        """Where its results go. A tensor that meets one on the GPU, as it could not, is taken there."""
        if not storages or (operator.takes_device and self.destination is not None):
            return self.memory_for_new()
        memory = storages[0].memory
        if all(storage.memory == memory for storage in storages) or operator.name == "copy":
            return memory
        if all(storage.memory != DEVICE for storage in storages):
            return HOST
        for tensor, storage in zip(tensors, storages, strict=True):
            if (
                storage.memory not in (DEVICE, PAGED)
                and tensor.dim()
                and (tensor.is_floating_point() or not operator.indexes)
            ):
                self._bring_to_device(storage)
        return DEVICE

    def _bring_to_device(self, storage: Storage) -> None:
        if self.observation is not None:
            self.observation.is_unusual = True
        if self.recording is not None:
            if storage.memory == HOST and storage.nbytes >= REMARKABLE_BYTES:
                self.assume("A tensor on the CPU meets one on the GPU here. It was taken to be on the GPU.")
            self.recording.bring_to_device(storage)
        storage.memory = DEVICE

    # Operators

    def _scan(self, values: Any, key: list[Any], tensors: list[Tensor], storages: list[Storage]) -> None:
        live = self.storages.live
        for value in values:
            kind = type(value)
            if kind in _AS_THEY_ARE:
                key.append(value)
            elif isinstance(value, Tensor):
                try:
                    storage = live.get(value.untyped_storage()._cdata) or self.storages.of(value)
                    key.append((value.shape, value.stride(), value.dtype, storage.weight))
                except (NotImplementedError, RuntimeError):
                    raise NotDense from None
                tensors.append(value)
                storages.append(storage)
            elif kind is list or kind is tuple:
                key.append("[")
                self._scan(value, key, tensors, storages)
                key.append("]")
            elif kind is float or kind is bool or kind is complex:
                key.append((kind, value))  # 1, 1.0 and True are equal, but promote differently
            elif kind is torch.ScriptObject:
                raise NotDense
            else:
                key.append(kind.__name__)

    def compute(self, operator: Operator, args: Any, kwargs: Any, facts: tuple[Any, ...] = ()) -> Any:
        """Runs an operator whose results' shapes follow from its operands'. `facts` go to its formula."""
        key: list[Any] = [operator.key, _default_dtype(), facts, FORMULAS.get(operator.qualified_name)]
        tensors: list[Tensor] = []
        storages: list[Storage] = []
        self._scan(args, key, tensors, storages)
        if kwargs:
            key.extend(kwargs)
            self._scan(kwargs.values(), key, tensors, storages)
        signature = tuple(key)
        if (shapes := SHAPES.get(signature)) is None:
            if any(tensor.is_quantized for tensor in tensors):
                raise NotDense
            weights = [storage.weight for storage in storages]
            shapes = shape_cache.learn(signature, operator, args, kwargs, weights, facts)

        state, weight = KNOWN, bool(storages) and not operator.shape_only
        for storage in storages[operator.shape_only or operator.overwrites :]:
            if storage.state > state:
                state = storage.state
            weight = weight and storage.weight
        if operator.run_for_real is None:
            state = UNKNOWN
        elif operator.random and self.realism != EVERYTHING:
            state = max(state, MADE_UP if operator.random_integers else UNKNOWN)
        if state <= MADE_UP:
            # A sum over an expanded scalar has small operands and a small result, and any amount of work.
            sizes, work = (shapes.float_bytes, shapes.other_bytes), shapes.kernel.work
            macs = max(work.macs, work.flops // 2)
            state = max(state, self.state_by_size(operator.uninitialised, *sizes, macs))
        memory = self._memory_for(operator, tensors, storages)
        written = (
            [(t, self.storages.of(t)) for t in operator.written(args, kwargs)] if operator.mutated else []
        )
        if written:
            state = self._write(operator, written, state)
        if (observation := self.observation) is not None:
            is_real = state <= MADE_UP
            observation.computed += is_real
            observation.shaped |= not is_real
            observation.wrote_values |= is_real and bool(written)
            observation.zeroed |= is_real and operator.uninitialised
            observation.is_unusual |= not operator.builtin or (is_real and not operator.is_repeatable)
        made: list[Storage] = []
        if state <= MADE_UP and operator.run_for_real is not None:
            result = operator.run_for_real(self.generator, args, kwargs)
            made = self.keep(result, state, memory, zeroed=operator.uninitialised)
        else:
            result = self._make(shapes.result, tensors, state, memory, made)
        for storage in made if weight else ():
            storage.weight = True
        if self.recording is not None:
            kernel = self._as_run(shapes.kernel, memory, storages, operator.name in ("copy", "_to_copy"))
            self.record(kernel, result, storages, made, [storage for _, storage in written])
            if kernel.runs_on == LINK:
                self._after_transfer(self.recording, operator, args, kwargs)
        return result

    def _after_transfer(self, recording: Recording, operator: Operator, args: Any, kwargs: Any) -> None:
        if self.observation is not None:
            self.observation.is_unusual = True
        if not operator.values(args, kwargs)[operator.names.index("non_blocking")]:
            recording.streams.hold(HOST_STREAM, recording.streams.mark(recording.streams.current))

    def _write(self, operator: Operator, written: list[tuple[Tensor, Storage]], state: int) -> int:
        """Gives the mutated operands their new state, and returns that of the results."""
        for tensor, storage in written:
            if storage.state > state:
                renewed = operator.overwrites and storage.nbytes == tensor.nbytes and tensor.is_contiguous()
                if not renewed or not tensor.is_cpu or phantom.is_phantom(tensor.untyped_storage()):
                    state = max(state, TOO_LARGE) if renewed else storage.state
            if storage.foreign and self.protective:
                state = UNKNOWN
        for _, storage in written:
            storage.state = state
        return state

    def uses_tf32(self, kind: str) -> bool:
        is_chosen = kind == "matmul" and self.products_in_tf32 is not None
        return bool(self.products_in_tf32) if is_chosen else private.tf32_allowed(kind)

    def _as_run(self, kernel: Kernel, memory: int, operands: list[Storage], copies: bool) -> Kernel:
        """The kernel in the place where it runs, and in the type in which it computes there."""
        if copies and operands and {memory, operands[-1].memory} == {DEVICE, HOST}:
            return _variant(kernel, kernel.dtype, LINK)
        if memory != DEVICE:
            return _variant(kernel, kernel.dtype, HOST) if memory != META else formulas.NOTHING
        if kernel.dtype == "float32" and kernel.kind in _TF32_KINDS and self.gpu is not None:
            uses_tf32 = self.uses_tf32(kernel.kind)
            if self.observation is not None:
                self.observation.tf32[kernel.kind] = uses_tf32
            if uses_tf32:
                return _variant(kernel, "tf32", DEVICE)
        return kernel

    def record(
        self,
        kernel: Kernel,
        result: Any = None,
        operands: Sequence[Storage] = (),
        made: Sequence[Storage] = (),
        changed: Sequence[Storage] = (),
    ) -> None:
        recording, line, sources = self.recording, self.line, 0
        if recording is None or line is None:
            return
        for storage in operands:
            sources |= storage.sources
            if storage.recording is not recording:
                recording.adopt(storage)
            if storage.parameter >= 0:
                line.site.parameters.add(storage.parameter)
        for storage in (*made, *changed):
            storage.sources = sources
        reads, writes = [each.number for each in operands], [each.number for each in (*made, *changed)]
        if recording.streams.in_flight:
            recording.streams.before_using((*reads, *writes))
        recording.add(kernel, line, reads, writes, result)

    def account(self, operator: Operator, args: Any, kwargs: Any, result: Any, state: int) -> Any:
        """Records an operator that was run outside `compute`, with the result that it was given."""
        parts = [part for tensor in tensors_in([args, list(kwargs.values())]) for part in dense_parts(tensor)]
        storages = list(map(self.storages.of, parts))
        memory = self._memory_for(operator, parts, storages)
        self.keep(result, state, memory)
        if self.recording is not None:
            made = [each for tensor in tensors_in(result) for each in self.storages.all_of(tensor)]
            made = [each for each in made if each.recording is self.recording and each not in storages]
            tensors = tensors_in([args, list(kwargs.values())])
            weights = {id(t) for t in tensors if any(each.weight for each in self.storages.all_of(t))}
            kernel = self._as_run(operator.kernel(args, kwargs, result, weights), memory, [], False)
            self.record(kernel, result, storages, made)
        return result

    # Results

    def allocate(self, untyped: torch.UntypedStorage, nbytes: int, state: int, memory: int) -> Storage:
        storage = self.storages.add(untyped, nbytes, state, memory)
        if self.observation is not None:
            self.observation.made.append(storage)
        if self.recording is not None:
            self.recording.enter(storage, len(self.recording.rows))
        return storage

    def keep(self, result: Any, state: int, memory: int | None = None, zeroed: bool = False) -> list[Storage]:
        """Starts to follow the storages of a real result, and returns those that are new."""
        made = []
        for tensor in tensors_in(result):
            for part in dense_parts(tensor):
                untyped = part.untyped_storage()
                storage, nbytes = self.storages.live.get(untyped._cdata), private.storage_nbytes(untyped)
                if storage is None:
                    memory = self.memory_for_new() if memory is None else memory
                    made.append(self.allocate(untyped, nbytes, state, memory))
                    if zeroed:
                        private.clear(untyped)
                else:
                    storage.nbytes = nbytes
        return made

    def _make(
        self, described: Any, tensors: list[Tensor], state: int, memory: int, made: list[Storage]
    ) -> Any:
        kind = type(described)
        if kind is Fresh:
            layout, operand = described
            tensor, untyped = phantom.make(layout)
            made.append(self.allocate(untyped, layout.nbytes, state if layout.nbytes else KNOWN, memory))
            return tensor if operand < 0 else tensors[operand].set_(untyped, 0, layout.shape, layout.stride)
        if kind is Same:
            return tensors[described.operand]
        if kind is tuple or kind is list:
            return kind(self._make(item, tensors, state, memory, made) for item in described)
        return described

    def phantom(self, shape: Any, dtype: torch.dtype, state: int = UNKNOWN) -> Tensor:
        """A new contiguous tensor without values."""
        return self.phantom_like(torch.empty(shape, dtype=dtype, device="meta"), state)

    def phantom_like(self, model: Tensor, state: int = UNKNOWN) -> Tensor:
        made: Tensor = self._make(Fresh(phantom.layout_of(model)), [], state, self.memory_for_new(), [])
        return made
