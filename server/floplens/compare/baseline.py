"""A fresh count beside its baseline, for views that ask about single layers."""

from collections.abc import Sequence
from functools import cached_property

from floplens.analysis.costs import Cost, Figures
from floplens.analysis.model import Model
from floplens.compare.changes import Comparison, side_of
from floplens.render import units

_SUMMED = ("params", "flops", "macs")


def growths(before: Cost, after: Cost) -> dict[str, str]:
    """A layer's time is left out: it shifts a little with every change to the launches around it."""
    return {name: units.growth(getattr(before, name), getattr(after, name)) for name in _SUMMED}


class Baseline:
    def __init__(self, label: str, model: Model, now: Model, commit: str = "") -> None:
        self.label, self.model, self._now, self.commit = label, model, now, commit

    def beside(self, now: Model) -> "Baseline":
        return Baseline(self.label, self.model, now, self.commit)

    @cached_property
    def comparison(self) -> Comparison:
        return Comparison(side_of(self.model), side_of(self._now))

    @cached_property
    def _numbers(self) -> dict[str, int]:
        trace = self.model.result.trace
        return {layer.path: number for number, layer in enumerate(trace.layers if trace else ())}

    def _earlier(self, figures: Figures, layers: Sequence[int]) -> list[int]:
        nodes = (self.comparison.earlier.get(figures.trace.layers[layer].path) for layer in layers)
        return [self._numbers[node.path] for node in nodes if node is not None]

    def of_definition(self, figures: Figures, layers: Sequence[int]) -> dict[str, str] | None:
        """The growth of the layers that one line builds. None if they are new."""
        old = self.model.figures
        if old is None or self.comparison.obstacle:
            return {}
        earlier = set(self._earlier(figures, layers))
        if not earlier:
            return None
        # The line may have built more of them then.
        together = (built for built in old.definitions.values() if earlier <= set(built))
        before = min(together, key=len, default=list(earlier)) if len(layers) > 1 else list(earlier)
        return growths(old.of_layers(before), figures.of_layers(layers))

    def of_class(self, name: str, cost: Cost) -> dict[str, str]:
        old = self.model.figures
        layers = old.instances(name) if old and not self.comparison.obstacle else []
        return growths(old.of_layers(layers), cost) if old and layers else {}
