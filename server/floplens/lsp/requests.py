"""The requests that our own extension adds to LSP."""

import asyncio
from dataclasses import replace
from typing import Any

from floplens.api import formats
from floplens.api.report import Report
from floplens.config import tasks
from floplens.hardware import targets
from floplens.lsp import picker, shares, timeline, view
from floplens.lsp.document import Document, Entry
from floplens.lsp.places import Places
from floplens.lsp.workspace import Workspace
from floplens.pool.counts import Cancelled
from floplens.pool.engines import MeasuringFailed
from floplens.pool.workers import Unusable
from floplens.protocol import editor
from floplens.protocol.measurement import Measurement


def line_of(document: Document, params: Any) -> int | None:
    line = getattr(params, "line", None)
    return None if line is None else document.lines_in(params.uri).start + int(line) + 1


class Requests:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.scheduler = workspace.scheduler
        self._measuring: set[tuple[str, str]] = set()

    def view(self, params: Any) -> editor.View | None:
        document, name = self.workspace.get(params.uri), getattr(params, "name", None)
        if document and (stage := document.stage_for(name)):
            self.workspace.runs.look_at(stage)
            return view.view(document, stage)
        entry = document.entry_for(name, line_of(document, params)) if document else None
        if document is None or entry is None:
            return None
        if name is not None and name == entry.result.anchor:
            self._activate(document, name)
        if entry is document.factory_entries.get(entry.result.anchor):
            self.scheduler.refresh(document, entry.result.anchor)
        return view.view(document, entry)

    def shares(self, params: Any) -> list[editor.LineShare]:
        if (document := self.workspace.get(params.uri)) is None:
            return []
        every, own = shares.of_lines(document), document.lines_in(params.uri)
        return [{**each, "line": each["line"] - own.start} for each in every if each["line"] in own]

    async def timeline(self, params: Any) -> editor.Timeline | None:
        document, name = self.workspace.get(params.uri), getattr(params, "name", None)
        entry = (document.stage_for(name) or document.entry_for(name, None)) if document else None
        if document is None or entry is None or entry.model.figures is None or not entry.model.ok:
            return None
        stretch = getattr(params, "start_s", 0.0), getattr(params, "end_s", None)
        return await asyncio.to_thread(
            timeline.stretch, entry.model.figures, Places(document, entry), *stretch
        )

    def _activate(self, document: Document, name: str) -> None:
        """The lines follow the model that the user looks at."""
        if document.active != name:
            before = document.ranked()[:1]
            document.active = name
            if document.ranked()[:1] != before:
                self.workspace.changed(document)

    def count(self, params: Any) -> None:
        if document := self.workspace.get(params.uri):
            self.workspace.recount(document, "command")
            if self._is_factory(document, name := getattr(params, "name", "")):
                self.scheduler.request(document, name)

    @staticmethod
    def _is_factory(document: Document, name: str | None) -> bool:
        return document.outline is not None and any(
            factory.name == name for factory in document.outline.factories
        )

    def targets(self, params: Any) -> list[editor.Target]:
        custom = {
            name: table
            for d in self.workspace.documents.values()
            for name, table in d.settings.devices.items()
        }
        return [{"name": device.name, "label": device.label} for device in targets.listed(custom)]

    async def current_entry(self, document: Document, name: str | None, line: int | None) -> Entry | None:
        if document.counted_revision != document.revision and not self.scheduler.is_busy_with(document):
            self.workspace.recount(document, "command")
        await self.scheduler.finished(document)
        if name is None and line is not None and document.outline is not None:
            name = next(
                (f.name for f in document.outline.factories if f.first_line <= line <= f.last_line), None
            )
        if name and self._is_factory(document, name) and all(map(document.is_stale, document.anchored(name))):
            self.scheduler.request(document, name)
            await self.scheduler.finished(document)
        return document.entry_for(name, line)

    async def measure(self, params: Any) -> editor.Outcome:
        document = self.workspace.get(params.uri)
        if document is None or not document.has_models:
            return {"error": "This file has no model, or FlopLens is switched off for it"}
        if document.broken:
            return {"error": "The file has a syntax error"}
        entry = await self.current_entry(document, getattr(params, "name", None), line_of(document, params))
        if entry is None or document.outline is None or document.is_stale(entry):
            return {"error": "The model has not been counted, so there is nothing to run"}
        if entry.result.failure is not None:
            return {"error": entry.result.failure.message}
        if (key := (document.uri, entry.result.anchor)) in self._measuring:  # such as by a double click
            return {"error": None}
        self._activate(document, entry.result.anchor)
        position = document.anchored(entry.result.anchor).index(entry)
        loop, notify = asyncio.get_running_loop(), self.workspace.server.protocol.notify

        def show(message: str, fraction: float, measurement: Measurement | None) -> None:
            notify("floplens/progress", editor.Progress(uri=document.uri, message=message, fraction=fraction))
            if measurement is not None:
                entry.model = replace(entry.model, measurement=measurement)
                entry.measured_revision = entry.revision
                now = document.anchored(entry.result.anchor)[position : position + 1]
                if now and now[0].good and now[0].good is not entry:  # the file was edited meanwhile
                    document.pass_measurement(entry, now[0].good)
                self.workspace.changed(document)

        def pass_on(message: str, fraction: float, measurement: Measurement | None) -> None:
            loop.call_soon_threadsafe(show, message, fraction, measurement)

        settings, engine = document.settings, self.scheduler.engine
        job = (
            document.outline.home,
            self.scheduler.buffers(document),
            entry.result,
            entry.model.options,
            settings.measuring_device,
        )
        self._measuring.add(key)
        try:
            measured = await loop.run_in_executor(None, engine.measure, *job, pass_on)
            show("Done", 1.0, measured)
        except asyncio.CancelledError:
            engine.cancel()
            raise
        except Cancelled:
            pass
        except MeasuringFailed as error:
            return {"error": error.failure.message}
        except Unusable as error:
            return {"error": str(error)}
        finally:
            self._measuring.remove(key)
        return {"error": None}

    async def export(self, params: Any) -> editor.Outcome:
        document = self.workspace.get(params.uri)
        if document is not None and document.broken:
            return {"error": "The file has a syntax error"}
        name = getattr(params, "name", None)
        entry = document.stage_for(name) if document else None
        if document is not None and entry is None:
            entry = await self.current_entry(document, name, line_of(document, params))
        if document is None or entry is None or document.is_stale(entry):
            return {"error": "The model has not been counted, so there is nothing to export"}
        if not entry.model.has_times:
            return {"error": "There are no times to export until the target is calibrated"}
        model = replace(entry.model, wanted_advice=document.settings.advice)
        if entry.measured_revision != document.revision:
            model.measurement = None
        models = [each.model for each in entry.run.stages] if entry.run else [model]
        try:
            formats.save(params.path, Report(models, run=entry.run), document.workspace)
        except ValueError as error:
            return {"error": str(error)}
        return {"error": None}

    async def calibrate(self, params: Any) -> editor.Outcome:
        if (document := self.workspace.get(params.uri)) is None:
            return {"error": "FlopLens is switched off for this file"}
        try:
            await self.workspace.calibrate(document)
        except ValueError as error:
            return {"error": str(error)}
        return {"error": None}

    def cancel_calibration(self, params: Any) -> None:
        self.workspace.calibrations.cancel()

    async def pin(self, params: Any) -> editor.Outcome:
        document = self.workspace.get(params.uri)
        if document is None or (params.pinned and (document.broken or not document.has_models)):
            return {"error": "This file has no model, or has a syntax error"}
        try:
            await self.workspace.baselines.pin(document, params.pinned)
        except (OSError, ValueError) as error:
            return {"error": str(error)}
        return {"error": None}

    def scenarios(self, params: Any) -> editor.Scenarios | None:
        document = self.workspace.get(params.uri)
        return picker.scenarios(document, params.name) if document and document.outline else None

    def set_scenario(self, params: Any) -> editor.Outcome:
        document = self.workspace.get(params.uri)
        if document is None or document.outline is None:
            return {"error": "The file is no longer open"}
        name = picker.owner(document, params.name)
        model, inputs = getattr(params, "model", None), getattr(params, "input", None)
        if variant := getattr(params, "variant", None):
            if (way := picker.variants(document, name).get(variant)) is None:
                return {"error": f"The project no longer has the variant {variant}"}
            document.choices.choose_variant(document.path, name, way)
        elif not model and not inputs:
            document.choices.forget(document.path, name)
            for entry in document.everything():
                entry.earlier = None if name in (entry.result.anchor, *entry.result.covers) else entry.earlier
        else:
            try:
                document.choices.choose(
                    *tasks.given(document.outline, document.settings), name, model, inputs
                )
            except ValueError as error:
                return {"error": str(error)}
            document.active = name
        self.workspace.choice_changed(document)
        return {"error": None}
