"""A scenario: Python that builds a model, and the arguments of one call."""

import ast
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from floplens.source.text import dotted

Origin = Literal["given", "found", "guessed"]
GIVEN: Origin = "given"
FOUND: Origin = "found"
GUESSED: Origin = "guessed"

PRECISIONS = ("fp32", "tf32", "bf16", "fp16", "amp-bf16", "amp-fp16")

_RETURNS_ITSELF = frozenset(
    "cuda cpu half float bfloat16 double to eval train type requires_grad_ apply".split()
)
_SIDES = re.compile(r"\d+(\s*[x×X*]\s*\d+)+")


class Source(NamedTuple):
    """A line of the author's, with some words about it."""

    file: str
    line: int
    text: str


class Scenario(NamedTuple):
    model: str
    """An expression, or only a name when the arguments are to be worked out."""
    input: str | None = None
    """An argument list or shapes; None when it is to be worked out."""
    method: str = "forward"
    setup: Sequence[str] = ()
    loss: str | None = None
    origin: Origin = GIVEN
    line: int = 0
    """Of its comment, if it has one."""
    within: str | None = None
    """The file whose names it uses, if that is not the source."""
    variations: Sequence[tuple[str, int]] = ()
    """Pairs such as ("batch", 8), for a question of the form "what if"."""
    precision: str | None = None
    """Such as "amp-bf16" for a call under autocast. A setting comes before it."""
    resizes: str | None = None
    """The arguments that `input`, which is shapes, gives other sizes."""
    sources: Sequence[Source] = ()
    """Where its values were found, each with that line's code."""
    notes: Sequence[Source] = ()
    """What the search for it had to leave out."""
    ours: Sequence[str] = ()
    """The names of the sizes that we made up. "input" is the input's."""
    is_invented: bool = False
    """Most of the model's own sizes are among them."""
    is_from_a_test: bool = False

    @property
    def label(self) -> str:
        """Its origin, with what is ours."""
        named = ", ".join([*self.ours[:3], *"…" * (len(self.ours) > 3)])
        if self.is_from_a_test and self.origin == FOUND:
            return "a test's sizes"
        return f"{self.origin} {named}" if named and self.origin == GUESSED else self.origin

    @property
    def label_of_input(self) -> str:
        """For where the input stands before it."""
        return self.origin if list(self.ours) == ["input"] else self.label

    @property
    def call(self) -> tuple[object, ...]:
        """What runs, whatever its origin."""
        return self.model, self.input, self.method, tuple(self.setup), self.loss, self.precision, self.resizes

    @property
    def is_built(self) -> bool:
        return not all(part.isidentifier() for part in self.model.strip().split("."))

    @property
    def is_whole(self) -> bool:
        """Nothing of it is to be worked out."""
        return self.is_built and self.input is not None and shapes_in(self.input) is None

    def with_input(self, text: str | None) -> "Scenario":
        """Shapes resize the input that it has, and arguments replace it."""
        resizes = text and shapes_in(text) and self.input and not shapes_in(self.input)
        return self._replace(input=text, resizes=self.input if resizes else None)

    def expression(self) -> str:
        model = self.model if self.is_built else f"{self.model}(...)"
        method = "" if self.method == "forward" else f".{self.method}"
        return (
            model
            if self.input is None and not method
            else f"{model}{method}({'...' if self.input is None else self.input})"
        )

    def comment_lines(self) -> list[str]:
        parts = [("setup", line) for code in self.setup for line in code.split("\n")]
        parts += [("loss", self.loss or ""), ("precision", self.precision or "")]
        return [
            f"# floplens: {self.expression()}",
            *(f"# floplens.{kind}: {code}" for kind, code in parts if code),
        ]


Task = tuple[str, Scenario]
"""A scenario, with the class or function that it belongs to."""


def _is_open(call: ast.Call) -> bool:
    only = call.args[0] if len(call.args) == 1 and not call.keywords else None
    return isinstance(only, ast.Constant) and only.value is Ellipsis


def arguments_text(call: ast.Call) -> str:
    return ", ".join(ast.unparse(part) for part in (*call.args, *call.keywords))


def parse_expression(text: str, what: str) -> ast.expr:
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError) as error:
        raise ValueError(f"{what} is not a Python expression: {getattr(error, 'msg', error)}") from None


def parse_model(text: str) -> str:
    node = parse_expression(text, f"the model {text.strip()!r}")
    return ast.unparse(node.func if isinstance(node, ast.Call) and _is_open(node) else node)


def parse(text: str) -> Scenario:
    """The first call builds and the second runs. Raises ValueError."""
    node = parse_expression(text, "the scenario")
    if not isinstance(node, ast.Call):
        if not isinstance(node, (ast.Name, ast.Attribute, ast.Subscript, ast.IfExp)):
            raise ValueError("a scenario looks like Net(10)(torch.randn(1, 3, 32, 32))")
        return Scenario(ast.unparse(node))
    callee, method = node.func, "forward"
    if isinstance(callee, ast.Attribute) and isinstance(callee.value, ast.Call):
        if callee.attr in _RETURNS_ITSELF:
            return Scenario(ast.unparse(node))
        method, callee = callee.attr, callee.value
    if not isinstance(callee, ast.Call):
        return Scenario(parse_model(text))
    return Scenario(
        parse_model(ast.unparse(callee)), None if _is_open(node) else arguments_text(node), method
    )


def shapes_in(text: str) -> list[tuple[int, ...]] | None:
    """The shapes of `1x3x32x32`, `(1, 3, 32, 32)`, `1,24` or several such; None for any other input."""
    bracketed = _SIDES.sub(lambda sides: f"({','.join(re.findall(r'[0-9]+', sides[0]))})", text.strip())
    try:
        value = ast.literal_eval(bracketed)
    except (SyntaxError, ValueError, TypeError, RecursionError):
        return None

    def is_shape(item: object) -> bool:
        return (
            isinstance(item, (tuple, list))
            and bool(item)
            and all(type(side) is int and side >= 0 for side in item)
        )

    if type(value) is int or is_shape(value):
        return [(value,) if type(value) is int else tuple(value)]
    if isinstance(value, (tuple, list)) and value and all(map(is_shape, value)):
        return [tuple(item) for item in value]
    return None


def check_input(text: str) -> str | None:
    """The input as it is to be kept. Raises ValueError."""
    text = text.strip()
    if text == "...":
        return None
    if shapes_in(text) is None:
        node = parse_expression(f"_({text}\n)", f"the input {text!r} is not a shape such as 1x3x224x224, and")
        if not isinstance(node, ast.Call) or dotted(node.func) != "_":
            raise ValueError(f"the input {text!r} is neither a shape nor a list of arguments")
    return text
