"""The requests about dry runs."""

import asyncio
import os
from collections.abc import Sequence
from typing import Any

from floplens.analysis import reruns
from floplens.analysis.model import Trial
from floplens.analysis.runs import Run
from floplens.config.settings import Settings
from floplens.hardware import targets
from floplens.lsp.questions import shown
from floplens.lsp.runs import Asked
from floplens.lsp.workspace import Workspace
from floplens.pool.counts import Cancelled
from floplens.pool.workers import Unusable
from floplens.protocol import editor
from floplens.render import runs
from floplens.source import commands, launches, listing, project

MOST_OFFERS = 40


class RunRequests:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._runs = workspace, workspace.runs

    def launches(self, params: Any) -> list[editor.OfferedLaunch]:
        """The first is the script with no arguments."""
        if (document := self._workspace.get(params.uri)) is None:
            return []
        path, root = document.path, project.home_of(document.path, document.workspace).root
        found = {(commands.join([os.path.relpath(path, root)]), root): ""}
        for name, run in document.settings.runs.items():
            if os.path.splitext(os.path.basename(path))[0] in commands.parse(run.words).script:
                found[commands.join([name]), run.folder] = f"pyproject.toml: {commands.join(run.words)}"
        for each in launches.starting(
            path, root, listing.project_files(root, path, launches.LAUNCHERS).files
        ):
            found.setdefault((each.command, each.folder), f"{os.path.relpath(each.file, root)}:{each.line}")
        offers = list(found.items())[:MOST_OFFERS]
        return [{"command": command, "cwd": cwd, "origin": origin} for (command, cwd), origin in offers]

    async def run(self, params: Any) -> editor.DryRunOutcome:
        notify = self._workspace.server.protocol.notify
        progress = editor.Progress(uri=params.uri, message="", fraction=None)
        self._runs.on_update = lambda message: notify("floplens/progress", {**progress, "message": message})
        try:
            if (document := self._workspace.get(params.uri)) and document.broken:
                raise ValueError("The file has a syntax error")
            run = await self._runs.start(
                Asked(commands.split(params.command), params.cwd), getattr(params, "fetch", False)
            )
        except asyncio.CancelledError:
            self._runs.cancel()
            raise
        except Cancelled:
            return {"error": None, "missing_repository": ""}
        except (ValueError, Unusable) as error:
            return {"error": str(error), "missing_repository": ""}
        return {"error": None, "missing_repository": run.result.missing_repository}

    async def vary_run(self, params: Any) -> editor.Sweep:
        def question(run: Run, settings: Settings, rerun: reruns.Rerun) -> Sequence[Trial]:
            if getattr(params, "compiled", False):
                return reruns.compiled(run)
            if not (argument := getattr(params, "argument", "")):
                return reruns.on_gpus(run, targets.listed(settings.devices), rerun)
            found = reruns.largest(run, argument, rerun)
            return [Trial(f"Largest {argument}", found.value, error=runs.largest(found))]

        try:
            trials = await self._runs.vary(question)
        except Cancelled:
            return {"error": "The script changed meanwhile", "points": []}
        except (ValueError, Unusable) as error:
            return {"error": str(error), "points": []}
        return {"error": None, "points": [shown(trial) for trial in trials]}

    def run_output(self, params: Any) -> str:
        return self._runs.run.output if self._runs.run else ""

    def clear_run(self, params: Any) -> None:
        self._runs.clear()
