"""A script's dry run on one target, with all that follows from it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, get_args

from floplens.analysis.costs import Figures
from floplens.analysis.fit import Fit, fit, room_for_tensors
from floplens.analysis.memory import Memory, memory_of, most_bytes
from floplens.analysis.model import Model, Trial
from floplens.analysis.stages import StageTraces
from floplens.config.options import Options
from floplens.config.runs import Launch
from floplens.hardware import forecast
from floplens.hardware.device import Device
from floplens.protocol.results import Failure, Result
from floplens.protocol.runs import Growth, Kind, Root, RunMeasurement, RunResult, Stage
from floplens.protocol.trace import CACHE, DEVICE, OPTIMIZER_STATE, PAGED, WEIGHT, Line, Trace
from floplens.source.scenario import FOUND, GUESSED, Scenario

MAX_STAGES_OF_A_KIND = 4
_WRAPPED = ("_orig_mod", "module")
_COLLECTIVES = {
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "alltoall": "all_to_all",
}


class Collective(NamedTuple):
    operator: str
    ranks: int
    calls: int
    bytes: int


class Remark(NamedTuple):
    line: Line | None
    message: str


class Largest(NamedTuple):
    argument: str
    value: int | None
    """0 if none fits, and None if it could not be found."""
    obstacle: str = ""


def _class_of(trace: Trace) -> str:
    """Of its model, inside the wrappers of `torch.compile`, DDP and FSDP."""
    layer = trace.layers[0]
    while len(layer.children) == 1 and trace.layers[layer.children[0]].path.endswith(_WRAPPED):
        layer = trace.layers[layer.children[0]]
    return layer.type


@dataclass
class StageFigures:
    stage: Stage
    number: int
    """Among the result's."""
    model: Model
    figures: Figures
    copying_s: float
    """To bring its batches to the GPU. It is no part of the forecast."""

    @property
    def forecast_s(self) -> float:
        return self.figures.total.forecast_s

    def per_second(self, count: int) -> float | None:
        return count / self.forecast_s if count and self.forecast_s else None

    @property
    def share_of_peak(self) -> float | None:
        """Its FLOPs a second, over what the datasheet gives for their types."""
        kernels = [(self.figures.trace.kernels[number], n) for number, n in self.figures.kernel_runs.items()]
        peak, rate = self.model.target.peak_for(kernels), self.per_second(self.figures.total.flops)
        return rate / peak if rate and peak else None

    @property
    def collectives(self) -> list[Collective]:
        calls: Counter[tuple[str, int]] = Counter()
        nbytes: Counter[tuple[str, int]] = Counter()
        for number, count in self.figures.kernel_runs.items():
            if (kernel := self.figures.trace.kernels[number]).kind == "collective":
                plain = kernel.name.rpartition("::")[2].replace("_", "")
                name = next((own for stem, own in _COLLECTIVES.items() if stem in plain), plain)
                calls[name, kernel.geometry.batch] += count
                nbytes[name, kernel.geometry.batch] += count * kernel.geometry.depth
        return [Collective(*key, calls[key], nbytes[key]) for key in calls]


@dataclass
class Run:
    launch: Launch
    result: RunResult
    options: Options
    target: Device
    wanted_advice: Mapping[str, bool] = field(default_factory=dict)
    measurement: RunMeasurement | None = None
    not_measured: Failure | None = None
    on_other_gpus: Sequence[Trial] = ()
    largest: Largest | None = None

    @property
    def has_figures(self) -> bool:
        return self.result.trace is not None and bool(self.result.stages)

    @property
    def failure(self) -> Failure | None:
        """One that comes after its work is only a doubt, as made-up values may have caused it."""
        result = self.result
        if result.failure is None and not result.stages:
            return Failure("The script ran to its end without calling a model", self.launch.path)
        return (
            None if result.stages and result.has_done_its_work and not result.is_guessed else result.failure
        )

    @cached_property
    def _traces(self) -> StageTraces:
        return StageTraces(self.result)

    def _model(self, stage: Stage, only: Root | None = None) -> Model:
        trace, roots = self._traces.of(stage, only), [only] if only else self._traces.roots_of(stage)
        name = _class_of(trace) if len(roots) == 1 else " and ".join(root.name for root in roots) or "Script"
        origin = GUESSED if self.result.is_guessed else FOUND
        covers = sorted({name for call in trace.calls for name in trace.layers[call.layer].classes})
        result = Result(
            name, "", Scenario(str(self.launch.command), origin=origin), None, trace, covers, stage=stage.kind
        )
        options = self.options._replace(train=stage.kind == "train", precision=None)
        return Model(result, options, self.target, wanted_advice=self.wanted_advice, fit_of_run=self.fit)

    @cached_property
    def stages(self) -> list[StageFigures]:
        """By kind, and the costliest of each first."""
        found, timed = [], forecast.forecaster(self.target)
        for number, stage in enumerate(self.result.stages if self.has_figures else ()):
            model = self._model(stage)
            assert model.figures is not None
            copying_s = sum(sum(timed(kernel)) * kernel.repeats for kernel in self._traces.copies(stage))
            found.append(StageFigures(stage, number, model, model.figures, copying_s))
        found.sort(key=lambda each: (-round(each.forecast_s, 9), -each.figures.total.flops))
        by_kind = ([each for each in found if each.stage.kind == kind] for kind in get_args(Kind))
        return [each for own in by_kind for each in own[:MAX_STAGES_OF_A_KIND]]

    def first(self, kind: Kind) -> StageFigures | None:
        return next((each for each in self.stages if each.stage.kind == kind), None)

    @cached_property
    def models(self) -> list[Model]:
        """Each root module, in the first stage that calls it."""
        found: dict[Root, Model] = {}
        for each in self.stages:
            roots = self._traces.roots_of(each.stage)
            for root in roots:
                if root not in found:
                    is_all = len(roots) == 1 and not self._trace.layers[0].parameters
                    found[root] = each.model if is_all else self._model(each.stage, root)
        return list(found.values())

    # Memory

    @property
    def _trace(self) -> Trace:
        assert self.result.trace is not None
        return self.result.trace

    @cached_property
    def memory(self) -> Memory:
        return memory_of(self._trace)

    @cached_property
    def most_bytes(self) -> dict[str, int]:
        """Each at its own largest."""
        ends = [stage.rows[1] - 1 for stage in self.result.stages if stage.kind in ("prefill", "decode")]
        starts = [stage.rows[0] for stage in self.result.stages]
        return {
            "weights": most_bytes(self._trace, DEVICE, WEIGHT, starts or None),
            "optimizer": most_bytes(self._trace, DEVICE, OPTIMIZER_STATE),
            "cache": most_bytes(self._trace, DEVICE, CACHE, ends),
            "paged": most_bytes(self._trace, PAGED, OPTIMIZER_STATE),
        }

    @cached_property
    def doubts(self) -> list[Remark]:
        """Why the real peak may be higher."""
        found = [
            Remark(self._line(each.line, each.site), each.message)
            for each in self._trace.assumptions
            if each.may_hide_memory
        ]
        if (failure := self.result.failure) is not None and not self.result.is_guessed:
            line = (failure.file, failure.line) if failure.file and failure.line else None
            found.append(
                Remark(line, f"The run ended here, and what follows is not counted. {failure.message}")
            )
        return found

    def _line(self, line: Line | None, site: int) -> Line | None:
        return line or self._trace.line_of(site)

    @cached_property
    def assumptions(self) -> list[Remark]:
        """The doubts come first."""
        if self.result.trace is None:
            return []
        recorded = (
            Remark(self._line(each.line, each.site), each.message) for each in self._trace.assumptions
        )
        of_stages = (Remark(*remark) for each in self.stages for remark in each.figures.assumptions)
        return list(dict.fromkeys([*self.doubts * self.has_figures, *recorded, *of_stages]))

    @property
    def uncounted(self) -> list[str]:
        return sorted({name for each in self.stages for name in each.figures.uncounted})

    @cached_property
    def fit(self) -> Fit | None:
        """Even a run that has failed may have shown that it does not fit."""
        if self.result.trace is None:
            return None
        found = fit(self.memory.peak_bytes, self.target)
        if found.verdict == "does not fit" or not self.doubts:
            return found if self.has_figures or found.verdict == "does not fit" else None
        return (
            found._replace(verdict="fits so far" if found.verdict == "fits" else found.verdict)
            if self.has_figures
            else None
        )

    @cached_property
    def overflow(self) -> Memory | None:
        """Where it would run out of memory, and what is held there."""
        if self.fit is None or self.fit.verdict != "does not fit":
            return None
        return memory_of(self._trace, self.fit.capacity_bytes - self.fit.context_bytes)

    @property
    def longest_context(self) -> int | None:
        """To which the costliest generation could go on from its prompt, at its batch."""
        if (decode := self.first("decode")) is None:
            return None
        stage, room, growth = decode.stage, room_for_tensors(self.target), decode.stage.growth
        attention = (kernel for kernel in decode.figures.trace.kernels if kernel.kind == "attention")
        keys = max([stage.context, 1, *(kernel.geometry.columns for kernel in attention)])
        cached, context = self.most_bytes["cache"] // keys, stage.context
        if growth and max(each.bytes_per_token for each in growth) < cached / 2:  # it is allocated beforehand
            growth, context = [Growth(live, slope + cached) for live, slope in growth], keys
        lengths = [context + (room - live) // slope for live, slope in growth if slope > 0]
        return max(min(lengths), 0) if lengths else None
