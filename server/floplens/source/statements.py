"""Sorts a file's top-level statements by the names that they define or change.

That lets a loader run only what a model turns out to need, and never the script around it.
"""

import ast
import copy
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

from floplens.source.classes import Function, top_level
from floplens.source.text import dotted, last_name

_CHANGING = re.compile(
    r"(add|set|append|extend|update|insert|register|pop|remove|merge|sort|reverse|defrost)($|_|default)"
)
_REGISTERING = re.compile(r"register|formula|custom_op|library\.|\.impl", re.IGNORECASE)
_SETTING_UP = re.compile(r"sys\.path\.|site\.addsitedir|torch\.set_default_(dtype|tensor_type)")
_CHOOSING_KERNELS = re.compile(r"torch\.set_float32|(torch\.)?backends\.|cudnn\.")
_SCRIPTING = frozenset(
    "backward step fit train_step save save_image zero_grad launch spawn run main sleep input".split()
)
_DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_SCOPES = (*_DEFINITIONS, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(eq=False)
class Statement:
    node: ast.stmt
    index: int
    in_main: bool
    binds: set[str] = field(default_factory=set)
    changes: set[str] = field(default_factory=set)
    """Names whose objects it changes in place."""
    replaces: bool = False
    """It certainly binds its names anew, so that earlier statements no longer matter to them."""
    eager: bool = False
    """It runs whether or not a name of its is wanted: it registers something or sets torch up."""

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, (ast.Import, ast.ImportFrom))

    @property
    def is_star(self) -> bool:
        return isinstance(self.node, ast.ImportFrom) and self.node.names[0].name == "*"


def is_main_guard(node: ast.stmt) -> bool:
    if not (isinstance(node, ast.If) and isinstance(node.test, ast.Compare)):
        return False
    sides = {
        dotted(side) or getattr(side, "value", None) for side in (node.test.left, *node.test.comparators)
    }
    return sides == {"__name__", "__main__"} and isinstance(node.test.ops[0], ast.Eq)


def in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but stays out of the scopes that it meets."""
    yield node
    if not isinstance(node, _SCOPES):
        for child in ast.iter_child_nodes(node):
            yield from in_scope(child)


def root_name(node: ast.AST) -> str:
    """`a` for `a.b[0].c`."""
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def _split(node: ast.stmt) -> list[ast.stmt]:
    """One import for each name, and no annotation that would need names of its own."""
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        parts: list[ast.stmt] = []
        for alias in node.names:
            part = copy.copy(node)
            part.names = [alias]
            parts.append(part)
        return parts
    if isinstance(node, ast.AnnAssign):
        return [ast.copy_location(ast.Assign([node.target], node.value), node)] if node.value else []
    return [node]


def _is_script(node: ast.stmt) -> bool:
    if not hasattr(node, "body") or isinstance(node, _DEFINITIONS):
        return False
    return any(
        isinstance(part, ast.While) or (isinstance(part, ast.Call) and last_name(part.func) in _SCRIPTING)
        for part in in_scope(node)
    )


def _describe(statement: Statement) -> None:
    node, chooses_kernels = statement.node, False
    for part in in_scope(node):
        if isinstance(part, _DEFINITIONS):
            statement.binds.add(part.name)
        elif isinstance(part, ast.alias) and part.name != "*":
            statement.binds.add(part.asname or part.name.partition(".")[0])
        elif isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
            statement.binds.add(part.id)
        elif isinstance(part, (ast.Attribute, ast.Subscript)) and isinstance(part.ctx, ast.Store):
            statement.changes.add(root_name(part))
            chooses_kernels |= bool(_CHOOSING_KERNELS.match(dotted(part)))
        elif isinstance(part, ast.Expr) and isinstance(part.value, ast.Call):
            callee = part.value.func
            if isinstance(callee, ast.Attribute) and _CHANGING.match(callee.attr):
                statement.changes.add(root_name(callee))
            elif dotted(callee) == "setattr" and part.value.args:
                statement.changes.add(root_name(part.value.args[0]))
            while isinstance(callee, ast.Call):
                callee = callee.func
            name = dotted(callee)
            chooses_kernels |= bool(_CHOOSING_KERNELS.match(name))
            statement.eager |= bool(
                _SETTING_UP.match(name) or (_REGISTERING.search(name) and name != "atexit.register")
            )
    if isinstance(node, _DEFINITIONS):
        names = (dotted(d.func if isinstance(d, ast.Call) else d) for d in node.decorator_list)
        statement.eager = any(_REGISTERING.search(name) and name != "atexit.register" for name in names)
    elif isinstance(node, ast.ImportFrom):
        # Dataclasses look for ClassVar and InitVar among the globals without asking for them.
        statement.eager = not node.level and node.module in ("typing", "dataclasses")
    elif isinstance(node, ast.Import):
        statement.eager = node.names[0].name in ("typing", "dataclasses")
    statement.eager &= not statement.in_main or "sys" in statement.changes
    statement.eager |= chooses_kernels
    statement.replaces = isinstance(node, (ast.Assign, ast.ImportFrom, *_DEFINITIONS))


def _set_through_global(function: Function) -> Iterator[ast.stmt]:
    declared = {name for node in function.body if isinstance(node, ast.Global) for name in node.names}
    for node in top_level(function.body) if declared else ():
        if isinstance(node, ast.Assign) and dotted(node.targets[0]) in declared:
            yield node


def statements(tree: ast.Module) -> list[Statement]:
    """In order, with the main block opened up and without the loops that train, save or wait."""
    nodes: list[tuple[ast.stmt, bool]] = []
    for node in tree.body:
        guarded = node.body if isinstance(node, ast.If) and is_main_guard(node) else None
        nodes += [(inner, True) for inner in guarded] if guarded else [(node, False)]
    nodes += [(node, True) for f in tree.body if isinstance(f, Function) for node in _set_through_global(f)]
    found: list[Statement] = []
    imported: set[str] = set()
    parts_of: dict[str, str] = {}
    for node, in_main in nodes:
        for part in [] if _is_script(node) else _split(node):
            statement = Statement(part, len(found), in_main)
            _describe(statement)
            if statement.is_import:
                imported |= statement.binds
            elif not isinstance(part, ast.Assign) and not statement.eager:
                statement.changes -= imported  # `os.remove(...)` and `wandb.update(...)` are the script's
            statement.changes -= {"", *(statement.changes & imported & sys.stdlib_module_names)}
            # An argument group is a part of its parser: what changes the one changes the other.
            statement.changes |= {parts_of[name] for name in statement.changes if name in parts_of}
            if isinstance(part, ast.Assign) and isinstance(part.value, ast.Call):
                if last_name(part.value.func).startswith("add_"):
                    parts_of.update(dict.fromkeys(statement.binds, root_name(part.value.func)))
            found.append(statement)
    return found
