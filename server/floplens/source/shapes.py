"""The shapes that an author gives a function's arguments in annotations, docstrings and comments."""

import ast
import re
from typing import NamedTuple

from floplens.source.classes import class_nodes

_SIDE = r"(?:\d+|[A-Za-z_][\w.]*(?: (?:length|size|dim|len)\b)?)(?:\s*[*/+]+\s*[\w.]+)*"
_BRACKETED = re.compile(rf"[(\[]\s*({_SIDE}(?:\s*(?:,|×|\bx\b)\s*{_SIDE})*)\s*,?\s*[)\]]")
_CROSSED = re.compile(r"\b((?:\d+|[A-Z])(?:\s*[x×]\s*(?:\d+|[A-Z])){1,5})\b")
_BARE = re.compile(rf":\s*((?:[BN]|batch\w*)(?:\s*,\s*{_SIDE})+)\s*$")
_WHOLE_NUMBERS = re.compile(r"\b(long|int|integer|int64|int32|indices|ids)(tensor)?\b", re.IGNORECASE)
_NOT_SIDES = frozenset("Tensor torch.Tensor optional int float bool str list tuple None required".split())


class Written(NamedTuple):
    sides: list[str]
    """Numbers, or the author's names for them."""
    integer: bool


def _shape_in(line: str) -> Written | None:
    listed = *_BRACKETED.finditer(line), *_BARE.finditer(line)
    candidates = [re.split(r"\s*(?:,|×|\bx\b)\s*", match[1]) for match in listed]
    candidates += [re.split(r"\s*[x×]\s*", match[1]) for match in _CROSSED.finditer(line)]
    for sides in candidates:
        if not any(side in _NOT_SIDES or side.startswith("torch.") for side in sides):
            if len(sides) > 1 or sides[0].lower() in ("b", "n", "batch", "batch_size"):
                return Written(sides, bool(_WHOLE_NUMBERS.search(line)))
    return None


def _annotated(annotation: ast.expr | None) -> Written | None:
    """jaxtyping's `Float[Tensor, "batch 3 h w"]`, and torchtyping's `TensorType["batch", 3]`."""
    if not isinstance(annotation, ast.Subscript):
        return None
    kind = ast.unparse(annotation.value).rpartition(".")[2]
    parts = annotation.slice.elts if isinstance(annotation.slice, ast.Tuple) else [annotation.slice]
    values = [str(part.value) for part in parts if isinstance(part, ast.Constant) and part.value is not None]
    if kind == "TensorType" or (kind in ("Float", "Int", "Integer", "Shaped", "Float32", "Int64") and values):
        sides = [side.rpartition("=")[2].lstrip("*#") for value in values for side in value.split()]
        return Written(sides, kind.startswith("Int")) if sides else None
    return None


def _heading_comments(function: ast.FunctionDef, lines: list[str]) -> list[str]:
    start = next((node for node in function.body if not isinstance(node, ast.Expr)), function.body[-1])
    return [line.partition("#")[2] for line in lines[function.lineno - 1 : start.lineno - 1] if "#" in line]


def comments_in(tree: ast.Module, source: str) -> list[tuple[str, str]]:
    """Those that may give a shape, each with its method's name."""
    lines = source.split("\n")
    methods = (
        node for _, cls in class_nodes(tree.body) for node in cls.body if isinstance(node, ast.FunctionDef)
    )
    comments = ((method.name, words) for method in methods for words in _heading_comments(method, lines))
    return [(name, words) for name, words in comments if _shape_in(words)]


def written_shapes(
    function: ast.FunctionDef, lines: list[str], class_docstring: str = ""
) -> dict[str, Written]:
    """`lines` are those of the function's file."""
    arguments = [*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs][1:]
    comments = _heading_comments(function, lines)
    prose = [*(ast.get_docstring(function) or "").splitlines(), *comments, *class_docstring.splitlines()]
    found: dict[str, Written] = {}
    for position, argument in enumerate(arguments):
        names = re.escape(argument.arg) + ("|[Ii]nputs?" if position == 0 else "")
        about = re.compile(rf"^[\s\-*`]*(?::param\s+|[Ss]hape of )?`?(?:{names})\b(?! *x )(.*)")
        described = (_shape_in(match[1]) for line in prose if (match := about.match(line)))
        alone = sum(other.lineno == argument.lineno for other in arguments) == 1
        beside = _shape_in(lines[argument.lineno - 1].partition("#")[2]) if alone else None
        shape = _annotated(argument.annotation) or next(filter(None, described), None) or beside
        if shape is not None:
            found[argument.arg] = shape
    return found
