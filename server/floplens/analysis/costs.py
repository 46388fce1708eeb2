"""Adds a trace's rows up by layer and by line. Everything here is a pure function of the trace."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from floplens.analysis import fusion, timeline
from floplens.analysis.communication import Communication
from floplens.analysis.meetings import exchanges
from floplens.analysis.memory import Memory, kept_bytes, memory_of
from floplens.hardware import forecast
from floplens.hardware.device import Device
from floplens.hardware.forecast import Time
from floplens.protocol.measurement import Measurement
from floplens.protocol.trace import (
    BACKWARD,
    HOST,
    LINK,
    OPTIMIZER,
    PHASES,
    Call,
    Line,
    Shape,
    Trace,
    Work,
)

HOST_SHARE = 0.05
"""Work on a GPU's host is remarked on where a line spends this much of the run's time on it."""


class Cost(NamedTuple):
    macs: int = 0
    flops: int = 0
    madds: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    dma_input: int = 0
    dma_weights: int = 0
    dma_output: int = 0
    uncounted: int = 0
    """How many operators beneath it have no formula. If any, the other figures are lower bounds."""
    backward_flops: int = 0
    backward_s: float = 0.0
    optimizer_s: float = 0.0
    arithmetic_s: float = 0.0
    memory_s: float = 0.0
    launch_s: float = 0.0
    communication_s: float = 0.0
    exposed_s: float = 0.0
    """The part of that which computing does not hide."""
    waiting_s: float = 0.0
    """For ranks that do other work, as in a pipeline's bubble."""
    # The fields above are sums over operators; those below are not.
    params: int = 0
    trainable_params: int = 0
    weight_bytes: int = 0
    output_bytes: int = 0
    output_elements: int = 0
    input_bytes: int = 0
    measured_s: float | None = None

    @property
    def work(self) -> Work:
        return Work._make(getattr(self, name) for name in Work._fields)

    @property
    def dmas(self) -> int:
        return self.dma_input + self.dma_weights + self.dma_output

    @property
    def forecast_s(self) -> float:
        return self.arithmetic_s + self.memory_s + self.launch_s + self.exposed_s + self.waiting_s

    @property
    def bound(self) -> str:
        parts = {
            "memory": self.memory_s,
            "launches": self.launch_s,
            "arithmetic": self.arithmetic_s,
            "communication": self.exposed_s,
            "other ranks": self.waiting_s,
        }
        return max(parts, key=parts.__getitem__)

    def to_dict(self) -> dict[str, int | float | None]:
        return {name: getattr(self, name) for name in REPORTED}


REPORTED = """params trainable_params macs flops madds bytes_read bytes_written dmas output_bytes forecast_s
    measured_s dma_input dma_weights dma_output output_elements input_bytes communication_s exposed_s
    waiting_s""".split()
_SUMMED = Cost._fields.index("params")


class LineFigures(NamedTuple):
    calls: int
    shape: Shape | None
    cost: Cost
    uncounted: list[str]


class Figures:
    def __init__(
        self,
        trace: Trace,
        target: Device,
        measurement: Measurement | None = None,
        peers: Sequence[Trace] = (),
    ) -> None:
        self.trace = trace = fusion.fused(trace)
        self.target = target
        self.measurement = measurement
        self._keys = [
            kernel * len(PHASES) + phase
            for kernel, phase in zip(trace.rows.kernel, trace.rows.phase, strict=True)
        ]
        for row, _, _ in exchanges(trace):  # each has figures of its own
            self._keys[row] = ~row
        self.communication = Communication(trace, target, peers)
        self._vectors: dict[int, tuple[Any, ...]] = {}
        self._lines: dict[Line, LineFigures] = {}

    @cached_property
    def times(self) -> list[Time]:
        """What each kernel adds to the run, each time that it runs."""
        return timeline.kernel_times(self.trace, self.target)

    @cached_property
    def starved_s(self) -> float:
        """In which the GPU waits for its host."""
        runs = ((self.trace.kernels[number], self.times[number], n) for number, n in self.kernel_runs.items())
        own = (n * (time.launch_s - forecast.gaps_s(kernel)) for kernel, time, n in runs)
        return max(sum(own), 0.0) if self.target.is_gpu else 0.0

    @cached_property
    def kernel_runs(self) -> dict[int, int]:
        """How often each kernel runs."""
        counts = Counter(self.trace.rows.kernel)
        return {number: count * self.trace.kernels[number].repeats for number, count in counts.items()}

    @cached_property
    def memory(self) -> Memory:
        return memory_of(self.trace)

    @cached_property
    def _kept_bytes(self) -> Counter[int]:
        return kept_bytes(self.trace, self.memory.row)

    def _vector(self, key: int) -> tuple[float, ...]:
        if key not in self._vectors and key < 0:
            row, share = ~key, self.communication.shares[~key]
            phase, added_s = self.trace.rows.phase[row], share.exposed_s + share.waiting_s
            launching: Any = self._vector(self.trace.rows.kernel[row] * len(PHASES) + phase)
            own = Cost(*launching)
            self._vectors[key] = own._replace(
                backward_s=own.backward_s + added_s * (phase == BACKWARD),
                optimizer_s=own.optimizer_s + added_s * (phase == OPTIMIZER),
                **share._asdict(),
            )[:_SUMMED]
        elif key not in self._vectors:
            number, phase = divmod(key, len(PHASES))
            kernel, time, backward = self.trace.kernels[number], self.times[number], phase == BACKWARD
            phases = (kernel.work.flops * backward, sum(time) * backward, sum(time) * (phase == OPTIMIZER))
            once = (*kernel.work, int(kernel.kind == "uncounted"), *phases, *time, 0.0, 0.0, 0.0)
            self._vectors[key] = once if kernel.repeats == 1 else tuple(kernel.repeats * x for x in once)
        return self._vectors[key]

    def _sum(self, keys: Counter[int], parameters: Iterable[int]) -> Cost:
        vectors = [
            self._vector(key) if n == 1 else [n * x for x in self._vector(key)] for key, n in keys.items()
        ]
        own = [self.trace.parameters[number] for number in parameters]
        return Cost(*map(sum, zip(*vectors, strict=True)))._replace(
            params=sum(parameter.elements for parameter in own),
            trainable_params=sum(parameter.elements for parameter in own if parameter.trainable),
            weight_bytes=sum(parameter.nbytes for parameter in own),
        )

    @cached_property
    def uncounted(self) -> list[str]:
        return sorted({kernel.name for kernel in self.trace.kernels if kernel.kind == "uncounted"})

    @cached_property
    def total(self) -> Cost:
        own = [call for call in self.trace.calls if call.parent < 0]
        cost = self._with_calls(self._sum(Counter(self._keys), self._parameters([0])), own)
        return cost._replace(measured_s=self.measurement and self.measurement.total_s)

    # Layers

    @cached_property
    def parents(self) -> list[list[int]]:
        """A shared layer has several; the first is the one in its path."""
        layers = self.trace.layers
        parents: list[list[int]] = [[] for _ in layers]
        for number, layer in enumerate(layers):
            for child in layer.children:
                parents[child].insert(
                    0 if layers[child].path.rpartition(".")[0] == layer.path else len(parents[child]), number
                )
        return parents

    @cached_property
    def _credited(self) -> list[frozenset[int]]:
        """For each call, the layers that it runs beneath: its callers, and containers in between."""
        credited: list[frozenset[int]] = []
        for call in self.trace.calls:
            above = credited[call.parent] if call.parent >= 0 else frozenset([0])
            routes = [[call.layer]]
            for route in routes:
                parents = self.parents[route[-1]]
                if route[-1] in above or not parents or not above.isdisjoint(parents):
                    credited.append(above.union(route))
                    break
                routes += [[*route, parent] for parent in parents if parent not in route]
            else:
                credited.append(above | {call.layer})
        return credited

    @cached_property
    def _keys_by_layer(self) -> dict[int, list[int]]:
        by_call: dict[int, list[int]] = defaultdict(list)
        for call, key in zip(self.trace.rows.call, self._keys, strict=True):
            by_call[call].append(key)
        by_layer: dict[int, list[int]] = defaultdict(list)
        for call, keys in by_call.items():
            for layer in self._credited[call] if call < len(self._credited) else [0]:
                by_layer[layer] += keys
        return by_layer

    @cached_property
    def calls_by_layer(self) -> dict[int, list[Call]]:
        calls: dict[int, list[Call]] = defaultdict(list)
        for call in self.trace.calls:
            if not call.recomputed:
                calls[call.layer].append(call)
        return calls

    def beneath(self, layers: Iterable[int]) -> set[int]:
        """These layers and all that they contain."""
        found, waiting = set(), list(layers)
        while waiting:
            if (number := waiting.pop()) not in found:
                found.add(number)
                waiting += self.trace.layers[number].children
        return found

    def _parameters(self, layers: Iterable[int]) -> set[int]:
        return {number for layer in self.beneath(layers) for number in self.trace.layers[layer].parameters}

    @staticmethod
    def _with_calls(cost: Cost, calls: Sequence[Call]) -> Cost:
        return cost._replace(
            output_bytes=sum(call.output_bytes * call.repeats for call in calls),
            output_elements=sum(call.output_elements * call.repeats for call in calls),
            input_bytes=sum(call.input_bytes * call.repeats for call in calls),
        )

    def outermost(self, layers: Iterable[int]) -> list[int]:
        """Those that no other of them contains."""
        given = list(dict.fromkeys(layers))
        inner = self.beneath(child for layer in given for child in self.trace.layers[layer].children)
        return [layer for layer in given if layer not in inner] or given[:1]

    def instances(self, name: str) -> list[int]:
        """The outermost layers that ran and are of that class of the source."""
        having = (at for at, layer in enumerate(self.trace.layers) if name in layer.classes)
        return self.outermost(at for at in having if at in self.calls_by_layer)

    def of_layers(self, layers: Sequence[int]) -> Cost:
        """Of layers that do not contain one another, together."""
        keys = Counter(key for layer in layers for key in self._keys_by_layer.get(layer, ()))
        calls = [call for layer in layers for call in self.calls_by_layer.get(layer, ())]
        cost = self._with_calls(self._sum(keys, self._parameters(layers)), calls)
        if self.measurement is None:
            return cost
        times = [self.measurement.layers.get(self.trace.layers[layer].path) for layer in layers]
        known = [time for time in times if time is not None]
        return cost._replace(
            measured_s=self.measurement.total_s if 0 in layers else sum(known) if known else None
        )

    @cached_property
    def definitions(self) -> dict[Line, list[int]]:
        """The layers that each line builds, without those inside them."""
        built: dict[Line, list[int]] = defaultdict(list)
        for number, layer in enumerate(self.trace.layers):
            for file, line in layer.made_at if number else ():
                built[self.trace.files[file], line].append(number)
        return {line: self.outermost(layers) for line, layers in built.items()}

    # Lines

    @cached_property
    def sites_by_line(self) -> dict[Line, list[int]]:
        """The sites that are a line, or beneath it. A recursive line has each of them once."""
        above: list[frozenset[Line]] = []
        sites: dict[Line, list[int]] = defaultdict(list)
        for number, site in enumerate(self.trace.sites):
            above.append(
                (above[site.parent] if site.parent >= 0 else frozenset())
                | {(self.trace.files[site.file], site.line)}
            )
            for line in above[-1]:
                sites[line].append(number)
        return dict(sites)

    @cached_property
    def _keys_by_site(self) -> dict[int, Counter[int]]:
        by_site: dict[int, Counter[int]] = defaultdict(Counter)
        for (site, key), count in Counter(zip(self.trace.rows.site, self._keys, strict=True)).items():
            by_site[site][key] = count
        return by_site

    def _of_sites(self, sites: Sequence[int]) -> tuple[Counter[int], Cost]:
        keys: Counter[int] = Counter()
        for site in sites:
            keys.update(self._keys_by_site.get(site, {}))
        return keys, self._sum(
            keys, {number for site in sites for number in self.trace.sites[site].parameters}
        )

    @cached_property
    def _measured_lines(self) -> dict[Line, float]:
        lines = self.measurement.lines if self.measurement else ()
        return {(file, line): seconds for file, line, seconds in lines}

    @cached_property
    def _measured_own(self) -> dict[Line, float]:
        lines = self.measurement.own_lines if self.measurement else ()
        return {(file, line): seconds for file, line, seconds in lines}

    def of_line(self, line: Line) -> LineFigures:
        if line not in self._lines:
            beneath = self.sites_by_line[line]
            own = [self.trace.sites[site] for site in beneath if self.trace.line_of(site) == line]
            keys, cost = self._of_sites(beneath)
            kernels = (
                (self.trace.kernels[key // len(PHASES)] for key in keys if key >= 0) if cost.uncounted else ()
            )
            self._lines[line] = LineFigures(
                sum(site.calls for site in own),
                next((site.shape for site in reversed(own) if site.shape is not None), None),
                cost._replace(
                    output_bytes=sum(site.output_bytes for site in own),
                    measured_s=self._measured_lines.get(line) if self.measurement else None,
                ),
                sorted({kernel.name for kernel in kernels if kernel.kind == "uncounted"}),
            )
        return self._lines[line]

    def kept_by_line(self, line: Line) -> int:
        """The bytes that it keeps alive for backward."""
        return sum(self._kept_bytes[site] for site in self.sites_by_line[line])

    def own_of_line(self, line: Line) -> Cost:
        """Without the work of the user's lines beneath it."""
        own = [site for site in self.sites_by_line[line] if self.trace.line_of(site) == line]
        return self._of_sites(own)[1]._replace(measured_s=self._measured_own.get(line))

    def _lines_off_the_gpu(self) -> list[Line | None]:
        """Those whose time on the host, or in transfers, is worth a remark."""
        off = {number for number, kernel in enumerate(self.trace.kernels) if kernel.runs_on in (HOST, LINK)}
        seconds: dict[Line | None, float] = defaultdict(float)
        for number, site in zip(self.trace.rows.kernel, self.trace.rows.site, strict=True) if off else ():
            if number in off and self.trace.kernels[number].work.bytes_written >= 2**20:
                seconds[self.trace.line_of(site)] += sum(self.times[number])
        return [line for line, spent_s in seconds.items() if spent_s >= HOST_SHARE * self.total.forecast_s]

    @cached_property
    def assumptions(self) -> list[tuple[Line | None, str]]:
        recorded = (
            (each.line or self.trace.line_of(each.site), each.message) for each in self.trace.assumptions
        )
        message = "This runs on the host, or copies between it and the GPU. Its time assumes a usual server."
        off_the_gpu = ((line, message) for line in self._lines_off_the_gpu())
        return list(
            dict.fromkeys(
                [*recorded, *((None, each) for each in self.communication.assumptions()), *off_the_gpu]
            )
        )
