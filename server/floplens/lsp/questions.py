"""The requests that trace a model again with something changed."""

import asyncio
import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

from floplens.analysis.model import Model, Trial
from floplens.analysis.planner import Planner
from floplens.analysis.whatif import Tracer, WhatIf
from floplens.config.options import USUAL_NODE, cluster_for
from floplens.lsp.requests import Requests
from floplens.pool.counts import Cancelled
from floplens.pool.workers import Unusable
from floplens.protocol import editor
from floplens.render import plans

Answer = TypeVar("Answer")
_EXCEPTION = r"\w*(?:Error|Exception)"


def _sentence(failure: str) -> str:
    """Its first line, without the names of exceptions."""
    line = re.sub(rf"^{_EXCEPTION}(?=: |$)", "The code fails", failure.partition("\n")[0])
    return re.sub(rf"\. {_EXCEPTION}(?=: |$)", "", line)


def shown(trial: Trial) -> editor.Trial:
    return cast(editor.Trial, trial._replace(error=trial.error and _sentence(trial.error))._asdict())


class Questions:
    def __init__(self, requests: Requests) -> None:
        self._requests, self._workspace = requests, requests.workspace

    async def _answer(self, params: Any, question: Callable[[Model, Tracer], Answer]) -> Answer:
        """Raises ValueError."""
        document, name = self._workspace.get(params.uri), getattr(params, "name", None)
        entry = await self._requests.current_entry(document, name, None) if document else None
        if document is None or entry is None or not entry.model.ok:
            raise ValueError("The model must run before it can be varied")
        try:
            return await self._workspace.scheduler.ask(document, entry, question)
        except Cancelled:
            raise ValueError("The file changed meanwhile") from None
        except Unusable as error:
            raise ValueError(str(error)) from None

    async def _trials(self, params: Any, question: Callable[[WhatIf], list[Trial]]) -> editor.Sweep:
        try:
            trials = await self._answer(params, lambda *args: question(WhatIf(*args)))
        except ValueError as error:
            return {"error": str(error), "points": []}
        return {"error": None, "points": [shown(trial) for trial in trials]}

    async def remedies(self, params: Any) -> editor.Remedies:
        tried = await self._trials(params, WhatIf.remedies)
        return {"error": tried["error"], "remedies": tried["points"]}

    async def sweep(self, params: Any) -> editor.Sweep:
        return await self._trials(params, lambda asking: asking.sweep(params.axis))

    async def plan(self, params: Any) -> editor.Plans:
        loop, notify = asyncio.get_running_loop(), self._workspace.server.protocol.notify

        def show(message: str) -> None:
            progress = editor.Progress(uri=params.uri, message=message, fraction=None)
            loop.call_soon_threadsafe(notify, "floplens/progress", progress)

        def question(model: Model, trace: Tracer) -> editor.Plans:
            planner, gpus = Planner(model, trace, show), getattr(params, "gpus", None)
            in_a_node = model.options.cluster.gpus if model.options.cluster.gpus > 1 else USUAL_NODE
            found = planner.on_fewest(in_a_node) if gpus is None else planner.on(cluster_for(gpus, in_a_node))
            return {
                "error": None,
                "verdict": plans.verdict(found, model),
                "plans": [
                    {
                        "label": plan.label,
                        "fits": plan.verdict == "fits",
                        "rate": plans.rate(plan),
                        "details": _sentence(plans.details(plan)),
                    }
                    for plan in found.plans
                ],
                "assumptions": [plans.premise(model), *found.assumptions],
                "code": plans.code(found, model),
            }

        try:
            return await self._answer(params, question)
        except ValueError as error:
            return {"error": str(error), "verdict": "", "plans": [], "assumptions": [], "code": ""}
