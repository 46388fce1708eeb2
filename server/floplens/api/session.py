"""Profiles source files and dry-runs scripts, with workers that stay warm from one call to the next."""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from floplens.analysis import reruns
from floplens.analysis.model import Model
from floplens.analysis.planner import MOST_SIDE_BY_SIDE, Planner
from floplens.analysis.runs import Run
from floplens.analysis.whatif import WhatIf
from floplens.api.report import Report
from floplens.config import settings as configuration
from floplens.config import tasks
from floplens.config.options import AXES, USUAL_NODE, Options, choose
from floplens.config.runs import Launch
from floplens.hardware import targets
from floplens.hardware.device import Device
from floplens.pool.counts import Count, tracer
from floplens.pool.engines import Engine, MeasuringFailed
from floplens.pool.graph_breaks import Explainer
from floplens.pool.runs import DryRun
from floplens.pool.workers import Pool
from floplens.protocol.graph_breaks import Explanations
from floplens.protocol.measurement import Calibration
from floplens.protocol.results import Failure, Result
from floplens.source import commands, project, scenario, text
from floplens.source.classes import Definition
from floplens.source.outline import Outline, outline
from floplens.source.relations import Relations
from floplens.source.scenario import Scenario, Task


def locate(source: str) -> str:
    if os.path.isdir(source) and not os.path.isfile(os.path.join(source, "__init__.py")):
        raise OSError(f"{source} is a folder; name one of its .py files")
    if os.path.isfile(source):
        return text.canonical(source)
    is_name = all(part.isidentifier() for part in source.split(".")) and not source.endswith(
        (".py", ".ipynb")
    )
    path = project.find_module(source, [os.curdir, *sys.path]) if is_name else None
    if path is None:
        raise OSError(f"there is no {'module' if is_name else 'file'} {source}")
    return path


def _chosen(source: Outline, given: list[Task], model: str | None, inputs: str | None) -> list[Task]:
    """The caller's model and input, with whichever half is missing taken from the file's own scenario."""
    inputs = None if inputs is None else scenario.check_input(inputs)
    if model is None:
        return [(owner, own.with_input(inputs)) for owner, own in given]
    wanted = scenario.parse(model)
    owner = wanted.model.partition("(")[0]
    own = next((own for name, own in given if name == owner), None)
    if own is not None and not wanted.is_built and wanted.input is None:
        wanted = own
    defined = owner in {definition.name for definition in (*source.classes, *source.factories)}
    return [(owner if defined else "", wanted if inputs is None else wanted.with_input(inputs))]


def _sweep(wanted: str) -> tuple[str, list[int]]:
    axis, _, listed = wanted.partition("=")
    values = listed.replace(",", " ").split()
    if not all(value.isdecimal() and int(value) > 0 for value in values):
        raise ValueError(f"the values of a sweep must be positive whole numbers, not {listed!r}")
    return choose("sweep", axis, AXES), list(map(int, values))


class Session:
    """Use it in a `with` block, or call `close`."""

    def __init__(self) -> None:
        self._pool = Pool(sys.executable)
        self._engine = Engine(self._pool)
        self._lock = threading.Lock()
        self._on_update: Callable[[str], object] = lambda message: None
        self._finalizer = weakref.finalize(self, Session._end, self._engine, self._pool)

    @staticmethod
    def _end(engine: Engine, pool: Pool) -> None:
        engine.stop()
        pool.close()

    def close(self) -> None:
        Session._end(self._engine, self._pool)

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _target(self, settings: configuration.Settings) -> Device:
        def calibrate(device: str) -> Calibration:
            if self._engine.known_calibration(device) is None:
                self._on_update(f"Calibrating {device}")
                self._engine.calibrate(device)
                self._on_update("Counting")
            return self._engine.calibrate(device)

        return targets.chosen(settings, calibrate)

    def profile(
        self,
        source: str | os.PathLike[str],
        model: str | None = None,
        input: str | None = None,
        train: bool | None = None,
        precision: str | None = None,
        target: str | None = None,
        measure: bool = False,
        timeout_s: float | None = None,
        *,
        optimizer: str | None = None,
        device: str | None = None,
        largest_batch: bool = False,
        remedies: bool = False,
        sweep: str | None = None,
        gpus: int | None = None,
        nodes: int | None = None,
        network_gbps: float | None = None,
        graph_breaks: bool = False,
    ) -> Report:
        """The figures of the models in a `.py` file, a notebook or an importable module.

        What is left as None comes from the project's `[tool.floplens]`, or has its default. A failure in
        the user's code is part of the report; a wrong argument or setting raises ValueError.

        `largest_batch`, `remedies` and `sweep` each take further traces. `sweep` is "batch", "length" or
        "resolution", with its values if you like: "batch=1,8,64". `graph_breaks` has Dynamo trace each model.
        """
        name, swept = os.fspath(source), _sweep(sweep) if sweep else None
        failure: Failure | None = None
        try:
            path = locate(name)
        except OSError as error:
            path, failure = os.path.abspath(name), Failure(str(error))
        values = {
            "train": train,
            "precision": precision,
            "target": target,
            "timeout": timeout_s,
            "optimizer": optimizer,
            "device": device,
            "gpus": gpus,
            "nodes": nodes,
            "network_gbps": network_gbps,
        }
        settings = configuration.apply(configuration.for_file(path), values)
        if settings.mistakes:
            raise ValueError("\n".join(map(str, settings.mistakes)))
        with self._lock:
            hardware = self._target(settings)
            options = settings.options(hardware.gpu)
            try:
                if failure is None:
                    read = outline(path, text.read(path), {})
                    results, classes = self._count(read, settings, options, model, input)
            except SyntaxError as error:
                failure = Failure(f"SyntaxError: {error.msg}", path, error.lineno)
            except OSError as error:
                failure = Failure(str(error), path)
            if failure is not None:
                stem = os.path.splitext(os.path.basename(name))[0]
                unloaded = Result(
                    (model or stem).partition("(")[0], "", Scenario(model or stem, input), failure
                )
                return Report([Model(unloaded, options, hardware)])
            models = [Model(result, options, hardware, wanted_advice=settings.advice) for result in results]
            for each in models if largest_batch or remedies or swept else ():
                if each.ok:
                    asking = WhatIf(each, tracer(self._pool, read, {}))
                    each.largest_batch = asking.largest_batch() if largest_batch else None
                    each.remedies = asking.remedies() if remedies else ()
                    each.sweep = asking.sweep(*swept) if swept else ()
            for each in models if graph_breaks else ():
                if each.ok:
                    explainer = Explainer(self._pool.python, {}, self._on_update)
                    each.graph_breaks = explainer.of_model(read.home, each)
            if measure:
                where = settings.measuring_device
                models = [self._measured(read, each, where) if each.ok else each for each in models]
        return Report(models, classes)

    def plan(
        self,
        source: str | os.PathLike[str],
        model: str | None = None,
        input: str | None = None,
        *,
        gpus: int | None = None,
        nodes: int | None = None,
        fewest: bool = False,
        precision: str | None = None,
        optimizer: str | None = None,
        target: str | None = None,
        network_gbps: float | None = None,
        timeout_s: float | None = None,
    ) -> Report:
        """The ways to train a model on `nodes` nodes of `gpus` GPUs, each at its largest batch.

        With `fewest`, or where nothing gives a number of GPUs, they are for the fewest that will do. Without
        `model`, it takes the one with the most parameters. The other arguments are those of `profile`.
        """
        values: dict[str, Any] = {
            "gpus": gpus,
            "nodes": nodes,
            "network_gbps": network_gbps,
            "optimizer": optimizer,
        }
        report = self.profile(source, model, input, True, precision, target, timeout_s=timeout_s, **values)
        ran = [each for each in report._models if each.ok and each.figures]
        if not ran:
            return report
        chosen = max(ran, key=lambda each: each.figures.total.params if each.figures else 0)
        path, cluster = locate(os.fspath(source)), chosen.options.cluster
        with self._lock:
            trace = tracer(self._pool, outline(path, text.read(path), {}), {})
            planner = Planner(chosen, trace, self._on_update, min(os.cpu_count() or 1, MOST_SIDE_BY_SIDE))
            if fewest or (cluster.ranks == 1 and gpus is None):
                chosen.planning = planner.on_fewest(cluster.gpus if gpus or cluster.gpus > 1 else USUAL_NODE)
            else:
                chosen.planning = planner.on(cluster)
        return Report([chosen])

    def run(
        self,
        argv: Sequence[str | os.PathLike[str]] | str,
        cwd: str | os.PathLike[str] | None = None,
        target: str | None = None,
        gpus: int | None = None,
        nodes: int | None = None,
        timeout_s: float | None = None,
        *,
        measure: bool = False,
        device: str | None = None,
        every_gpu: bool = False,
        largest: str | None = None,
        fetch: bool = False,
        network_gbps: float | None = None,
        remedies: bool = False,
        graph_breaks: bool = False,
    ) -> Report:
        """Runs a script on the virtual GPU until its steps repeat. Nothing on the disk changes.

        `argv` is the script with its arguments, a launch line, or the name of one of `[tool.floplens.runs]`.
        A failure of the script is part of the report; a wrong argument or setting raises ValueError.
        `every_gpu` and `largest`, which names an argument of the script, each take further dry runs.
        `remedies` says what `torch.compile` would save.
        `fetch` allows it to download a Hugging Face model's config and tokenizer. `graph_breaks` takes one
        more, in which Dynamo traces what the script passes to `torch.compile`.
        """
        words = commands.split(argv) if isinstance(argv, str) else list(map(os.fsdecode, argv))
        values = {"target": target, "timeout": timeout_s, "device": device, "network_gbps": network_gbps}
        launch, settings = configuration.for_run(words, os.fspath(cwd or os.getcwd()), values, gpus, nodes)
        if largest is not None:
            launch.command.value_of(largest)

        explained: Explanations | None = None

        def rerun(launch: Launch, hardware: Device) -> Run:
            options = settings.options(hardware.gpu)
            results = DryRun(launch, options, on_update=self._on_update, fetches=fetch).run(self._pool)
            return Run(launch, results, options, hardware, settings.advice)

        with self._lock:
            run = rerun(launch, self._target(settings))
            if run.failure is None and every_gpu:
                run.on_other_gpus = reruns.on_gpus(run, targets.listed(settings.devices), rerun)
            if run.failure is None and largest is not None:
                run.largest = reruns.largest(run, largest, rerun)
            run.remedies = reruns.compiled(run) if remedies else ()
            if run.failure is None and measure:
                self._on_update("Measuring")
                try:
                    run.measurement = self._engine.measure_run(run, settings.measuring_device)
                except MeasuringFailed as error:
                    run.not_measured = error.failure
            if graph_breaks and (run.failure is None or run.stages):
                explained = Explainer(self._pool.python, {}, self._on_update).of_script(launch, run.options)
        return Report([each.model for each in run.stages], run=run, explained=explained)

    def _count(
        self,
        source: Outline,
        settings: configuration.Settings,
        options: Options,
        model: str | None,
        inputs: str | None,
    ) -> tuple[list[Result], list[Definition]]:
        source, given = tasks.given(source, settings)
        path = source.home.path
        mistaken = [
            Result("scenario", "", Scenario("scenario", line=line), Failure(message, path, line))
            for line, message in source.comments.problems
        ]
        if model is None and inputs is not None and not given:
            tree = text.parse(source.text, path)
            given = [(name, Scenario(name)) for name in Relations(tree, source.classes).roots()]
        chosen = given if model is None and inputs is None else _chosen(source, given, model, inputs)
        if not chosen and not source.classes:
            own = (each.name for each in source.factories)
            chosen = [
                (name, source.scenario_of(name).with_input(inputs and scenario.check_input(inputs)))
                for name in own
            ]
        if not chosen and not source.classes:
            return mistaken, []
        count = Count(
            source, options, chosen, discover=model is None and inputs is None, runs=settings.entries
        ).run(self._pool)
        classes = [definition for definition in source.classes if definition.name not in count.not_models]
        return count.results[:1] if model is not None else count.results + mistaken, classes

    def _measured(self, source: Outline, model: Model, device: str | None) -> Model:
        try:
            return replace(
                model, measurement=self._engine.measure(source.home, {}, model.result, model.options, device)
            )
        except MeasuringFailed as error:
            return replace(model, result=model.result._replace(failure=error.failure))
