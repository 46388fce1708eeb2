"""Records one run of a model: inference, or a whole training step."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from math import prod
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import Linear

from floplens.options import Options
from floplens.records import BACKWARD, OPTIMIZER, Assumption, Kernel, Rows, Site, Trace
from floplens.worker import private
from floplens.worker.subject import Subject, precision_region
from floplens.worker.tracing import hooks, inventory, memory, optimizers
from floplens.worker.tracing.dataflow import Dataflow
from floplens.worker.tracing.findings import Findings
from floplens.worker.tracing.ledger import ALIVE
from floplens.worker.tracing.recording import Recording, TooManyOperators, rounded, tensors_within
from floplens.worker.tracing.simulation import Simulation


class Scope(NamedTuple):
    """Which code is the user's."""

    has_file: Callable[[str], bool]
    has_class: Callable[[type], bool]


class Step:
    def __init__(self, simulation: Simulation, subject: Subject, options: Options, scope: Scope) -> None:
        self.simulation = simulation
        self.subject = subject
        self.options = options
        self.scope = scope
        self.recording = Recording(simulation.ledger, scope.has_file, options.train)
        self.error: BaseException | None = None
        self.roles = memory.Roles(set(), set())
        self._numbers: dict[int, int] = {}
        self._parameters: list[torch.Tensor] = []
        self.input_count = 0
        self._input_sizes = (0, 0)
        self._returned: set[int] = set()
        self._imported = False

    def run(self) -> "Step":
        """A failure is left in `error`, with all that ran before it recorded."""
        recording, model = self.recording, self.subject.model
        modules = inventory.modules_of(model)
        with private.without_modes():
            self._adopt(modules)
        recording.layer_number(model)
        with ExitStack() as undo:
            hooks.watch_forward(undo, modules)
            undo.enter_context(torch.set_grad_enabled(self.options.train))
            self.simulation.record_into(recording)
            imported = len(sys.modules)
            try:
                self._step()
                self._imported = len(sys.modules) > imported
            except (Exception, SystemExit, TooManyOperators) as error:
                self.error = error
            finally:
                self.simulation.record_into(None)
                self.simulation.autocast_weights.clear()
        return self

    def grew(self) -> bool:
        """Whether the run made parameters, as lazy layers do. The next run is then the ordinary one."""
        with private.without_modes():
            modules = inventory.modules_of(self.subject.model)
            return any(id(t) not in self._numbers for m in modules for t in inventory.parameters_of(m))

    def may_have_leaked(self) -> bool:
        """An import during the run may hold on to the frames above it, and so to their tensors."""
        end, blocks = self.recording.forward_rows, self.recording.blocks if self._imported else ()
        return any(0 <= block.born < end and block.died == ALIVE for block in blocks)

    def _adopt(self, modules: list[nn.Module]) -> None:
        ledger, recording = self.simulation.ledger, self.recording

        def adopt_weight(tensor: torch.Tensor, parameter: int) -> None:
            for block in ledger.all_of(tensor):
                block.weight, block.parameter = True, parameter
                if block.owner is not recording:
                    recording.adopt(block)

        for module in modules:
            for tensor in inventory.parameters_of(module):
                number = self._numbers.setdefault(id(tensor), len(self._parameters))
                if number == len(self._parameters):
                    self._parameters.append(tensor)
                    tensor.grad = None
                adopt_weight(tensor, number)
            for tensor in inventory.buffers_of(module):
                adopt_weight(tensor, self._numbers.get(id(tensor), -1))
        found = tensors_within((self.subject.args, self.subject.kwargs), [], set())
        inputs = list({id(tensor): tensor for tensor in found}.values())
        blocks = {id(block): block for tensor in inputs for block in ledger.all_of(tensor)}
        for block in blocks.values():
            if block.owner is not recording:
                recording.adopt(block)
        for bit, tensor in enumerate(inputs):
            for block in ledger.all_of(tensor):
                block.sources = 1 << bit
        self.input_count = len(inputs)
        self.roles.inputs.update(blocks)
        self._input_sizes = sum(t.numel() for t in inputs), sum(rounded(b.nbytes) for b in blocks.values())

    def _step(self) -> None:
        recording, subject = self.recording, self.subject
        recording.root = recording.lines.anchor(sys._getframe(), recording.lines.nowhere)
        with precision_region(self.options, "cuda" if self.simulation.on_gpu else "cpu"):
            if subject.method == "forward":
                output = subject.call()
            else:
                run: Any = lambda *args, **kwargs: subject.call()  # noqa: E731
                output = recording.call_layer(
                    subject.model, sys._getframe(), run, subject.args, subject.kwargs
                )
            recording.finished.add((type(subject.model), hooks.own_forward(type(subject.model))))
            self._note_returned(output)
            if not self.options.train:
                return
            loss = subject.loss_of(output)
        del output
        recording.phase, recording.backward_row = BACKWARD, len(recording.row_kernel)
        private.run_backward(loss)
        del loss
        recording.phase, recording.call = OPTIMIZER, 0
        with private.without_modes():
            self._optimize()

    def _note_returned(self, output: object) -> None:
        with private.without_modes():
            tensors = tensors_within(output, [], set())
            self._returned = {id(block) for t in tensors for block in self.simulation.ledger.all_of(t)}

    def _optimize(self) -> None:
        on_gpu, ledger = self.simulation.on_gpu, self.simulation.ledger
        trained = [tensor for tensor in self._parameters if tensor.grad is not None]
        gradients = [tensor.grad for tensor in trained if tensor.grad is not None]
        sizes = [(tensor.numel(), tensor.numel() * tensor.element_size()) for tensor in trained]
        allocated = [rounded(nbytes) if on_gpu else nbytes for _, nbytes in sizes]
        optimizer = optimizers.OPTIMIZERS[self.options.optimizer]
        scaled = [optimizers.UNSCALE] * (self.options.precision == "amp-fp16" and bool(optimizer.passes))
        for kernel in optimizers.kernels([*scaled, *optimizer.passes], sizes, foreach=on_gpu):
            self.recording.add(kernel, self.recording.lines.nowhere)
        self.roles = self.roles._replace(
            gradients={id(block) for gradient in gradients for block in ledger.all_of(gradient)},
            optimizer_bytes=optimizer.states * sum(allocated),
            optimizer_temporary_bytes=optimizers.temporary_bytes(optimizer, allocated, foreach=on_gpu),
        )

    def trace(self) -> Trace:
        recording, on_gpu = self.recording, self.simulation.on_gpu
        with private.without_modes():
            layers, parameters = inventory.take(
                recording, self.subject.model, self._numbers, self.scope.has_class
            )
            flow = Dataflow(recording, self._returned)
            findings = [] if self.error else Findings(flow, layers, self.scope.has_file).all()
        self._count_linear_layers_whole()
        notes = [Assumption(-1, note) for note in self.simulation.notes]
        if any("_c" in vars(module) and len(module._modules) for module in recording.modules):
            notes.append(
                Assumption(
                    -1, "TorchScript hides which inner layer does what: its outermost one has all the work."
                )
            )
        return Trace(
            recording.lines.files,
            recording.kernels,
            parameters,
            layers,
            recording.calls,
            self._sites(),
            Rows(recording.row_kernel, recording.row_call, recording.row_site, recording.row_phase),
            [*notes, *recording.assumptions],
            memory.measure(recording, self.roles, on_gpu),
            *self._input_sizes,
            findings,
        )

    def _count_linear_layers_whole(self) -> None:
        """On a strided input, Linear copies it and adds its bias apart. Its DMAs stay those of the layer."""
        recording = self.recording
        linear = {
            cls for cls in set(map(type, recording.modules)) if hooks.own_forward(cls) is Linear.forward
        }
        plain = {n for n, module in enumerate(recording.modules) if type(module) in linear}
        extra = {
            n: k
            for n, k in enumerate(recording.kernels)
            if k.name in ("aten::add", "aten::add_", "aten::clone")
        }
        variants: dict[int, int] = {}
        for row, number in enumerate(recording.row_kernel[: recording.forward_rows] if plain else ()):
            if number in extra and recording.calls[recording.row_call[row]].layer in plain:
                if number not in variants:
                    variants[number] = len(recording.kernels)
                    kernel: Kernel = extra[number]
                    recording.kernels.append(
                        kernel._replace(work=kernel.work._replace(dma_input=0, dma_output=0))
                    )
                recording.row_kernel[row] = variants[number]

    def _sites(self) -> list[Site]:
        lines = self.recording.lines
        count = len(lines.places)
        calls, nbytes, clocks = [0] * count, [0] * count, [-1] * count
        shapes: list[Any] = [None] * count
        for visit in reversed(lines.visits):
            at, parent = visit.place.index, visit.parent
            calls[at] += 1
            if visit.result is not None:
                shape, dtype = visit.result
                nbytes[at] += rounded(prod(shape) * dtype.itemsize)
                if visit.clock > clocks[at]:
                    clocks[at], shapes[at] = visit.clock, shape
                if parent is not None and visit.clock > parent.clock:
                    parent.clock, parent.result = visit.clock, visit.result
        kept = memory.kept_bytes(self.recording, self.simulation.on_gpu)
        return [
            Site(p.parent, p.file, p.line, calls[at], shapes[at], nbytes[at], list(p.parameters), kept[at])
            for at, p in enumerate(lines.places)
        ]
