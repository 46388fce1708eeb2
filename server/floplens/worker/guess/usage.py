"""What a function does with one of its arguments, which tells what kind of value it expects."""

import ast
import inspect
import linecache
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch

from floplens.source import text
from floplens.source.classes import class_nodes, mentions
from floplens.source.text import dotted, last_name

Path = tuple[str, ...]
_METHODS = frozenset(
    [*dir(dict), *dir(list), *dir(str), *dir(torch.nn.Module), "pop"]
) - {"type", "float", "train", "eval", "count", "index", "center"}  # fmt: skip


@dataclass
class Usage:
    attributes: list[Path] = field(default_factory=list)
    keys: list[Path] = field(default_factory=list)
    item_keys: list[str] = field(default_factory=list)
    """The keys that each of its items must have, if it is a list of dicts."""
    item_names: list[str] = field(default_factory=list)
    """What it is unpacked into."""
    strings: list[str] = field(default_factory=list)
    """What it is compared with."""
    items: int = 0
    """How many items it must have at least; 0 if it is no sequence."""
    exactly: bool = False
    rank: int | None = None
    """From unpacking its shape, or permuting its axes."""
    axes: list[str] = field(default_factory=list)
    """The names into which its shape is unpacked, in lower case."""
    called: bool = False
    builds: bool = False
    """It is called in the function itself, as a class of layer would be."""
    fed_to: list[str] = field(default_factory=list)
    """The attributes of `self` that are called with it first."""
    is_flag: bool = False
    """It stands alone as a condition."""
    tested: bool = False
    """It is compared with None."""


@lru_cache(maxsize=256)
def source_of(function: Callable[..., Any]) -> tuple[ast.FunctionDef, ast.ClassDef | None, list[str]] | None:
    """Its tree, that of its class, and the lines of its file."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    lines = linecache.getlines(code.co_filename) if code else []
    if code is None or not lines:
        return None
    try:
        tree = text.parse("".join(lines), code.co_filename)
    except SyntaxError:
        return None
    owners: list[ast.ClassDef | None] = [None, *(node for _, node in class_nodes(tree.body))]
    for owner in owners:
        for node in (owner or tree).body:
            if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
                if code.co_firstlineno in (node.lineno, *(d.lineno for d in node.decorator_list)):
                    return node, owner, lines
    return None


def _constant(node: ast.AST) -> Any:
    return node.value if isinstance(node, ast.Constant) else None


def _key_path(node: ast.AST, names: set[str]) -> Path | None:
    if dotted(node) in names:
        return ()
    if isinstance(node, ast.Subscript) and isinstance(_constant(node.slice), str):
        owner = _key_path(node.value, names)
        return None if owner is None else (*owner, _constant(node.slice))
    return None


def _read(node: ast.AST, names: set[str], usage: Usage) -> None:
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
        for name in names:
            if dotted(node).startswith(f"{name}.") and node.attr not in _METHODS:
                usage.attributes.append(tuple(dotted(node)[len(name) + 1 :].split(".")))
    elif isinstance(node, ast.Subscript):
        if path := _key_path(node, names):
            usage.keys.append(path)
        elif dotted(node.value) in names and not isinstance(node.slice, ast.Tuple):
            index = _constant(node.slice)
            usage.items = max(usage.items, index + 1 if isinstance(index, int) else 1)
    elif isinstance(node, ast.Call):
        usage.called |= dotted(node.func) in names
        if dotted(node.func).startswith("self.") and node.args and dotted(node.args[0]) in names:
            usage.fed_to.append(dotted(node.func).removeprefix("self."))
        if last_name(node.func) in ("len", "enumerate", "zip", "sum", "list", "reversed", "cat", "stack"):
            usage.items = max(usage.items, any(dotted(argument) in names for argument in node.args[:2]))
        if last_name(node.func) == "permute" and dotted(getattr(node.func, "value", None)) in names:
            usage.rank = usage.rank or (len(node.args) if len(node.args) > 1 else None)
    elif isinstance(node, (ast.For, ast.comprehension)) and dotted(node.iter) in names:
        usage.items = max(usage.items, 1)
    elif isinstance(node, (ast.If, ast.IfExp)) and dotted(getattr(node.test, "operand", node.test)) in names:
        usage.is_flag = True
    elif isinstance(node, ast.Starred) and dotted(node.value) in names:
        usage.items = max(usage.items, 1)
    elif isinstance(node, ast.Compare) and any(
        name in names
        for name in (dotted(node.left), dotted(getattr(getattr(node.left, "func", None), "value", None)))
    ):
        compared = [_constant(part) for other in node.comparators for part in ast.walk(other)]
        usage.strings += [value for value in compared if isinstance(value, str)]
        usage.tested |= isinstance(node.ops[0], (ast.Is, ast.IsNot))
    elif isinstance(node, ast.Assign) and isinstance(node.targets[0], (ast.Tuple, ast.List)):
        count, value = len(node.targets[0].elts), node.value
        if any(isinstance(part, ast.Starred) for part in node.targets[0].elts):
            return
        shaped = value.func if isinstance(value, ast.Call) and not value.args else value
        if dotted(value) in names:
            usage.items, usage.exactly = count, True
            usage.item_names = [dotted(part) for part in node.targets[0].elts]
        elif last_name(shaped) in ("shape", "size") and dotted(getattr(shaped, "value", None)) in names:
            usage.rank = usage.rank or count
            usage.axes = max(usage.axes, [dotted(part).lower() for part in node.targets[0].elts], key=len)


def _asks_rank(node: ast.stmt) -> bool:
    test = ast.unparse(node.test) if isinstance(node, ast.If) and not node.orelse else ""
    return bool(re.search(r"\.n?dim\b|len\(\w+\.(shape|size)", test))


def usage_of(function: Callable[..., Any], name: str, whole_class: bool = False) -> Usage:
    """`name` may be dotted. With `whole_class`, what other methods do with a copy on `self` counts too."""
    usage, found = Usage(), source_of(function)
    if found is None:
        return usage
    node, owner, _ = found
    kept = {
        dotted(n.targets[0]) for n in ast.walk(node) if isinstance(n, ast.Assign) and dotted(n.value) == name
    }
    kept.discard("")
    # A branch on its rank turns another form into the usual one, which the rest then describes.
    usual = (n for each in node.body if not _asks_rank(each) for n in ast.walk(each))
    rebound = (n for n in usual if isinstance(n, ast.Assign) and dotted(n.targets[0]) == name)
    until = 10**9 if whole_class else min((n.end_lineno or 0 for n in rebound), default=10**9)
    for part in ast.walk(node):
        if getattr(part, "lineno", 0) <= until:
            _read(part, {name, *kept}, usage)
    loops = (part for part in ast.walk(node) if isinstance(part, (ast.For, ast.comprehension)))
    items = {
        n.id
        for loop in loops
        if name in mentions(loop.iter)
        for n in ast.walk(loop.target)
        if isinstance(n, ast.Name)
    }
    optional = {
        _constant(n.left)
        for n in ast.walk(node)
        if isinstance(n, ast.Compare) and isinstance(n.ops[0], ast.In)
    }
    keys = (path[0] for part in ast.walk(node) if items and (path := _key_path(part, items)))
    usage.item_keys = [
        key for key in dict.fromkeys(keys) if not any(str(o).split("_")[0] in key for o in optional)
    ]
    called_here = usage.called
    for part in ast.walk(owner) if whole_class and owner and kept else ():
        _read(part, kept, usage)
    usage.builds = called_here
    return usage
