"""A guessed input, in a form that can be changed and written as Python."""

from collections.abc import Sequence
from typing import NamedTuple

FLOAT, INDEX, MASK, FULL, RANGE = "float", "index", "mask", "full", "range"


class Guess(NamedTuple):
    """A tensor."""

    kind: str
    shape: tuple[int, ...]
    high: int = 0
    """What indices stay below, or the value of a tensor of lengths."""
    fixed: bool = False
    """The user chose the shape."""

    def text(self, float_type: str = "") -> str:
        sides = ", ".join(map(str, self.shape))
        return {
            FLOAT: f"torch.randn({sides or '()'}{f', dtype={float_type}' if float_type else ''})",
            INDEX: f"torch.randint(0, {self.high}, {self.shape})",
            MASK: f"torch.ones({sides}, dtype=torch.bool)",
            FULL: f"torch.full({self.shape}, {self.high})",
            RANGE: f"torch.arange({self.shape[-1] if self.shape else 1}){'[None]' * (len(self.shape) - 1)}",
        }[self.kind]


class Option(NamedTuple):
    """A value for one argument, with `{}` for each tensor. An empty template leaves the argument out."""

    template: str
    tensors: tuple[Guess, ...] = ()
    authors: bool = False
    """All its sizes are the author's."""

    def text(self, float_type: str = "") -> str:
        return self.template.format(*(tensor.text(float_type) for tensor in self.tensors))


class Argument(NamedTuple):
    name: str
    by_name: bool
    options: Sequence[Option]


def one(kind: str, *shape: int, high: int = 0) -> Option:
    return Option("{}", (Guess(kind, shape, high),))


def literally(code: str) -> Option:
    return Option(code.replace("{", "{{").replace("}", "}}"))


def render(arguments: Sequence[Argument], chosen: Sequence[Option], float_type: str = "") -> str:
    pairs = zip(arguments, chosen, strict=True)
    return ", ".join(
        f"{argument.name}={option.text(float_type)}" if argument.by_name else option.text(float_type)
        for argument, option in pairs
        if option.template
    )
