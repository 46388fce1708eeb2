"""What a profile or a dry run returns: each model's figures, and the state of each class or of the run."""

from collections.abc import Sequence
from typing import Any

from floplens.analysis.model import Model
from floplens.analysis.runs import Run
from floplens.render import document
from floplens.source.classes import Definition


class Report:
    """`to_dict()` has the figures; printing it gives the table."""

    def __init__(
        self,
        models: Sequence[Model],
        classes: Sequence[Definition] = (),
        depth: int | None = None,
        run: Run | None = None,
    ) -> None:
        self._run = run
        self._models = list(models)
        self._classes = classes
        self._depth = depth

    def to_dict(self) -> dict[str, Any]:
        return document.of_run(self._run) if self._run else document.of_report(self._models, self._classes)

    def __rich__(self) -> Any:
        from floplens.render.terminal.tables import render, render_run

        return render_run(self._run, self._depth) if self._run else render(self._models, self._depth)

    def __str__(self) -> str:
        from floplens.render.terminal.tables import as_text

        return as_text(self)

    def __repr__(self) -> str:
        return f"<floplens.Report of {', '.join(model.result.name for model in self._models) or 'no model'}>"
