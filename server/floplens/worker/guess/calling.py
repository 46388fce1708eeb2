"""Finds how to call a model that has been built: the author's input if there is one, else a guess."""

import ast
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from floplens.source import vocabulary
from floplens.source.evidence import Use
from floplens.source.inlining import expression
from floplens.source.scenario import FOUND, GIVEN, GUESSED, Origin, Scenario, shapes_in
from floplens.worker.guess import inputs
from floplens.worker.guess.changes import Chosen, as_arrays, doubled, time_first
from floplens.worker.guess.facts import Facts
from floplens.worker.guess.guesses import FLOAT, INDEX, MASK, Argument, Guess, Option, literally, render
from floplens.worker.guess.repair import InputSearch
from floplens.worker.guess.resizing import resized
from floplens.worker.guess.signatures import signature_of
from floplens.worker.guess.trial import Found, Trials
from floplens.worker.scenario.failures import mismatch
from floplens.worker.tracing.failed_calls import failed_calls
from floplens.worker.tracing.layers import own_forward
from floplens.worker.tracing.simulation import NeedsValues

WORK_FOR_SET_UP = 15_000
_CASTS = {torch.bfloat16: "bfloat16", torch.float16: "half", torch.float64: "double"}


def weaker(*origins: Origin) -> Origin:
    return GUESSED if GUESSED in origins else FOUND if FOUND in origins else GIVEN


def _literal(node: ast.expr) -> Any:
    """Or None. A call, such as that of a config, gives its keywords."""
    if isinstance(node, ast.Call):
        return {each.arg: _literal(each.value) for each in node.keywords}
    with suppress(ValueError, TypeError):
        return ast.literal_eval(node)
    return None


def _constructor_arguments(
    scenario: Scenario, model: nn.Module, sizes: Mapping[str, Sequence[int]]
) -> dict[str, Any]:
    """The literal ones, and the defaults of those that the script does not size."""
    parameters = signature_of(type(model))[1]
    known = {parameter.name: parameter.default for parameter in parameters}
    call = expression(scenario.model)
    if isinstance(call, ast.Call):
        direct = ast.unparse(call.func).endswith(type(model).__name__)
        positional = list(zip(known, call.args, strict=False)) if direct else []
        known = known if direct else {}
        if "image_size" in sizes:
            known |= {name: list(sizes["image_size"]) for name in known if vocabulary.IMAGE_SIDE.match(name)}
        for name, node in [*positional, *((keyword.arg, keyword.value) for keyword in call.keywords)]:
            known[name or ""] = _literal(node)
    return known


def _example(model: nn.Module) -> str | None:
    example = getattr(model, "example_input_array", None)
    spread = "" if isinstance(example, Tensor) else "**" if isinstance(example, dict) else "*"
    return None if example is None else f"{spread}model.example_input_array"


def _lacks_forward(model: nn.Module) -> bool:
    """Lightning's base class has one, which only calls torch's to raise its error."""
    forward = own_forward(type(model))
    is_lightnings = getattr(forward, "__qualname__", "") == "LightningModule.forward"
    return (is_lightnings or forward is own_forward(nn.Module)) and "forward" not in vars(model)


def _has_training_step(model: nn.Module, is_users: Callable[[str], bool]) -> bool:
    step = getattr(type(model), "training_step", None)
    return inspect.isfunction(step) and is_users(inspect.unwrap(step).__code__.co_filename)


def _with_shapes(
    arguments: list[Argument], shapes: Sequence[tuple[int, ...]], facts: Facts
) -> list[Argument]:
    """The user has given shapes for the first arguments; only their types are to be worked out."""
    for position, shape in enumerate(shapes):
        argument = arguments[position] if position < len(arguments) else Argument("", False, [])
        likely = next((option.tensors[0].kind for option in argument.options if option.tensors), FLOAT)
        kinds = dict.fromkeys(
            [likely if likely in (INDEX, MASK) and len(shape) <= 2 else FLOAT, FLOAT, INDEX, MASK]
        )
        options = [
            Option("{}", (Guess(kind, shape, facts.table, fixed=True),), authors=True) for kind in kinds
        ]
        arguments[position : position + 1] = [argument._replace(options=options)]
    return [a for at, a in enumerate(arguments) if at < len(shapes) or a.options[0].template]


def _with_known(arguments: list[Argument], known: Mapping[str, str]) -> list[Argument]:
    """What the author's call passed is tried first."""
    names = {argument.name for argument in arguments}
    others = [Argument(name, True, [Option("")]) for name in known if name not in names]
    return [
        each._replace(options=[literally(known[each.name])._replace(authors=True), *each.options])
        if each.name in known
        else each
        for each in (*arguments, *others)
    ]


def _set_up_calls(model: nn.Module, facts: Facts) -> list[str]:
    calls = []
    for name in dir(type(model)):
        method = getattr(model, name) if vocabulary.SET_UP.match(name) else None
        if inspect.ismethod(method) and method.__func__.__module__ == type(model).__module__:
            needed = [p.name for p in inspect.signature(method).parameters.values() if p.default is p.empty]
            sizes = [facts.length if vocabulary.LENGTH.match(n) else vocabulary.size_for(n) for n in needed]
            if None not in sizes:
                calls.append(f"model.{name}({', '.join(map(str, sizes))})")
    return calls


def _weight_types(model: nn.Module) -> set[torch.dtype]:
    return {weight.dtype for weight in model.parameters() if weight.is_floating_point()}


def _casts(model: nn.Module, failed: Found) -> list[str]:
    """For a model that gives only some weights a type, since its author sets torch's default to the same."""
    calls = failed_calls(failed.error)
    clash = {operand.dtype for call in calls for operand in call.operands if operand.dtype.is_floating_point}
    both = clash & _weight_types(model)
    return [f"model.{_CASTS[dtype]}()" for dtype in both & _CASTS.keys() if len(both) > 1]


def _objects_in(image: Guess) -> list[Option]:
    """A detector's targets: one object in the image, with or without its mask."""
    if len(image.shape) < 3:
        return []
    height, width = image.shape[-2:]
    box = f"'boxes': torch.tensor([[0.0, 0, {width // 2}, {height // 2}]]), 'labels': torch.tensor([1])"
    mask = f", 'masks': torch.ones(1, {height}, {width}, dtype=torch.uint8)"
    return [Option(f"[{{{{{box}{more}}}}}]") for more in ("", mask)]


def _has_axes_swapped(found: Found) -> bool:
    """Whether a layer that takes time first has got one step of many samples, which also runs."""
    if found.step is None:
        return False
    for call in found.step.layers.calls:
        layer = found.step.layers.modules[call.layer]
        if (
            isinstance(layer, (nn.MultiheadAttention, nn.RNNBase))
            and call.inputs
            and len(call.inputs[0]) == 3
        ):
            return not layer.batch_first and call.inputs[0][0] == 1 < call.inputs[0][1]
    return False


class Caller:
    def __init__(self, trials: Trials, scenario: Scenario, model: nn.Module, use: Use) -> None:
        self.use, self.sizes = use, use.sizes
        self.trials = trials
        self.scenario = scenario
        self.model = model

    def _run(self, text: str, origin: Origin, train: bool = False) -> Found:
        scenario = self.scenario._replace(
            input=text, origin=weaker(self.scenario.origin, origin), resizes=None
        )
        ours = [*scenario.ours, *["input"] * (origin == GUESSED)]
        return self.trials.run(scenario._replace(ours=ours), self.model, train)

    def _run_guess(
        self, arguments: Sequence[Argument], chosen: Chosen, origin: Origin, train: bool = False
    ) -> Found:
        return self._run(render(arguments, chosen, self._float_type()), origin, train)

    def _float_type(self) -> str:
        """Of the input: that of the weights, if they all have one that is not the default."""
        dtype, *others = _weight_types(self.model) or [torch.float32]
        return str(dtype) if dtype in _CASTS and not others and dtype != torch.get_default_dtype() else ""

    def find(self, authors_inputs: Sequence[str], trusted: bool = False) -> Found:
        """With `trusted`, the inputs are those of this very model in its own file."""
        scenario = self.scenario
        shapes = None if scenario.input is None else shapes_in(scenario.input)
        if scenario.input is not None and shapes is None:
            return self._run(scenario.input, GIVEN)
        return (shapes and self._resized(shapes, authors_inputs)) or self._find(
            shapes, authors_inputs, trusted
        )

    def _resized(self, shapes: Sequence[tuple[int, ...]], authors_inputs: Sequence[str]) -> Found | None:
        """The input that the scenario would have had, at the given sizes."""
        scenario, base = self.scenario, Found(self.scenario._replace(input=self.scenario.resizes))
        if scenario.resizes is None:
            try:
                parameters = inspect.signature(getattr(self.model, scenario.method)).parameters
            except (AttributeError, TypeError, ValueError):
                return None
            if len(parameters) <= len(shapes) and not authors_inputs:
                return None
            other = Caller(self.trials, scenario._replace(input=None), self.model, self.use)
            base = other._find(None, authors_inputs)
            if base.error is not None:
                return None
            self.trials.allow(WORK_FOR_SET_UP)
        else:
            other = self
        names = self.trials.context.names(scenario.within)
        try:
            text = resized(base.scenario.input or "", shapes, partial(names.evaluate, model=other.model))
        except (Exception, NeedsValues):
            return None
        if text is None:
            return None
        resizing = base.scenario._replace(input=text, origin=scenario.origin, resizes=None)
        found = self.trials.run(resizing, other.model)
        calls = found.step.layers.calls if found.step else ()
        has_them = calls and [tuple(shape) for shape in calls[0].inputs[: len(shapes)]] == list(shapes)
        return found if found.error is None and has_them else None

    def _find(
        self, shapes: Sequence[tuple[int, ...]] | None, authors_inputs: Sequence[str], trusted: bool = False
    ) -> Found:
        scenario, model = self.scenario, self.model
        if scenario.method == "forward" and _lacks_forward(model):
            if shapes or not _has_training_step(model, self.trials.scope.has_file):
                problem = NotImplementedError(f"{type(model).__name__} has no forward method to run")
                return Found(scenario, problem)
            scenario = self.scenario = scenario._replace(method="training_step")
            authors_inputs = ()
        for text in (
            () if shapes else list(dict.fromkeys(filter(None, [*authors_inputs, _example(model)])))[:4]
        ):
            if (found := self._run(text, FOUND)).error is None:
                return found
            if trusted and not self.trials.simulation.notes and any(map(mismatch, failed_calls(found.error))):
                return found._replace(is_certain=True)
        try:
            facts = Facts(model, _constructor_arguments(scenario, model, self.sizes), self.sizes)
            arguments = inputs.arguments_for(model, scenario.method, facts)
        except (AttributeError, TypeError, ValueError) as error:
            return Found(scenario, error)
        if scenario.method == "forward":
            arguments = _with_known(arguments, self.use.arguments)
        arguments = _with_shapes(arguments, shapes, facts) if shapes else arguments
        found = self._search(arguments, facts, GIVEN if shapes else FOUND)
        if found.error is None or (scenario.setup and scenario.origin == GIVEN):
            return found
        for call in [*_casts(model, found), *_set_up_calls(model, facts)]:
            self.scenario = scenario._replace(setup=(*scenario.setup, call), origin=GUESSED)
            prepared = self.trials.build(self.scenario)
            if isinstance(prepared, nn.Module):
                self.model = prepared
                self.trials.allow(WORK_FOR_SET_UP)
                other = self._search(arguments, facts, GUESSED)
                if other.error is None:
                    return other
        return found

    def _search(self, arguments: Sequence[Argument], facts: Facts, best_origin: Origin) -> Found:
        first = [tensor.shape for each in arguments[:1] for tensor in each.options[0].tensors]
        is_stated = not self.sizes.keys().isdisjoint(("seq_len", "samples"))
        has_length = is_stated and any(facts.length in shape[1:] for shape in first)
        for keeps_length in (True, False) if has_length else (False,):
            run = partial(self._run_guess, arguments, origin=GUESSED)
            found, chosen = InputSearch(
                arguments, facts, run, lambda: self.trials.may_go_on, keeps_length
            ).find()
            if found.error is None:
                break
            self.trials.allowed = max(self.trials.allowed, self.trials.spent + WORK_FOR_SET_UP * keeps_length)
        if found.error is not None and found.progress > 0:
            found, chosen = self._otherwise(arguments, found, chosen)
        if found.error is None and _has_axes_swapped(found):
            swapped = tuple(map(time_first, chosen))
            if (other := self._run_guess(arguments, swapped, GUESSED)).error is None:
                found, chosen = other, swapped
        if all(option.authors or not option.template for option in chosen):
            origin = weaker(self.scenario.origin, best_origin)
            found = found._replace(scenario=found.scenario._replace(origin=origin, ours=self.scenario.ours))
        if found.error is None and self.trials.context.options.train and best_origin != GIVEN:
            return self._for_training(found, arguments, chosen)
        return found

    def _otherwise(self, arguments: Sequence[Argument], found: Found, best: Chosen) -> tuple[Found, Chosen]:
        """Some code squeezes a batch of one away, and some takes NumPy's arrays."""
        first = tuple(argument.options[0] for argument in arguments)
        for change, chosen in product((doubled, as_arrays), (first, best)):
            other = tuple(map(change, chosen))
            if (
                other != chosen
                and not any(t.fixed for o in chosen for t in o.tensors)
                and (ran := self._run_guess(arguments, other, GUESSED)).error is None
            ):
                return ran, other
        return found, best

    def _for_training(self, found: Found, arguments: Sequence[Argument], chosen: Chosen) -> Found:
        """Adds the labels that `forward` takes, and a second sample if batch norm cannot do with one."""
        main = next((option.tensors[0] for option in chosen if option.tensors), None)
        if main is None:
            return found
        variants = [chosen]
        for at, argument in enumerate(arguments):
            if not chosen[at].template and vocabulary.LABEL.match(argument.name) and len(argument.name) > 4:
                labels = [Guess(INDEX, main.shape[:2], main.high or 2), Guess(INDEX, main.shape[:1], 2)]
                options = [*(Option("{}", (label,)) for label in labels), *_objects_in(main)]
                variants[:0] = [(*chosen[:at], option, *chosen[at + 1 :]) for option in options]

        for variant in [*variants, *(tuple(map(doubled, variant)) for variant in variants)]:
            origin = found.scenario.origin if variant is chosen else GUESSED
            if (trained := self._run_guess(arguments, variant, origin, train=True)).error is None:
                return trained
        return found
