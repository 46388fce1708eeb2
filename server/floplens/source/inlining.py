"""Rewrites an expression from the middle of the author's code so that it stands alone."""

import ast
import builtins
import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from floplens.source.classes import Imported, Names, names_in, top_level
from floplens.source.effects import root_name
from floplens.source.statements import is_main_guard, statements
from floplens.source.text import dotted, last_name

HOLE = "__unknown__"
"""Stands for a value that the code gets from somewhere we cannot follow."""
MAX_DEPTH = 8
MOVES = frozenset("to cuda cpu eval train requires_grad_".split())
_ALWAYS_THERE = ("torch", "nn", "F", "partial", "SimpleNamespace", "Namespace")


class Vantage(NamedTuple):
    """Decides what a name means: the file, the function, and how far that has run."""

    tree: ast.Module
    function: ast.FunctionDef | None
    line: int


def hole() -> ast.expr:
    return ast.Name(HOLE, ast.Load())


def expression(code: str) -> ast.expr:
    return ast.parse(code, mode="eval").body


def is_literal(node: ast.AST) -> bool:
    return not any(isinstance(part, (ast.Name, ast.Call)) for part in ast.walk(node))


def unmoved(node: ast.expr) -> ast.expr:
    """`x` for `x.to(device).eval()`, unless a move also changes the type."""
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in MOVES:
        if any(
            word in ast.unparse(part)
            for part in (*node.args, *node.keywords)
            for word in ("float", "half", "long")
        ):
            break
        node = node.func.value
    return node


def _assignments(body: Sequence[ast.stmt], name: str) -> list[tuple[int, ast.expr | None]]:
    """Each line that binds the name, with the value if it is plain to see."""
    found: list[tuple[int, ast.expr | None]] = []
    for node in top_level(body):
        targets = node.targets if isinstance(node, ast.Assign) else [getattr(node, "target", None)]
        value = node.value if isinstance(node, (ast.Assign, ast.AnnAssign)) else None
        for target in targets:
            if dotted(target) == name:
                found.append((node.lineno, value))
            elif isinstance(target, (ast.Tuple, ast.List)) and name in (
                parts := list(map(dotted, target.elts))
            ):
                whole = isinstance(value, (ast.Tuple, ast.List)) and len(value.elts) == len(parts)
                found.append((node.lineno, value.elts[parts.index(name)] if whole else None))  # type: ignore[union-attr]
    return found


def default_of(function: ast.FunctionDef, name: str) -> ast.expr | None:
    arguments = function.args
    positional = [*arguments.posonlyargs, *arguments.args][::-1]
    pairs = [
        *zip(positional, arguments.defaults[::-1], strict=False),
        *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
    ]
    return next((default for argument, default in pairs if argument.arg == name), None)


@lru_cache(maxsize=64)
def calls_in(tree: ast.Module) -> list[tuple[ast.Call, ast.FunctionDef | None, ast.ClassDef | None]]:
    """Every call, with the outermost function and the class around it."""
    found: list[tuple[ast.Call, ast.FunctionDef | None, ast.ClassDef | None]] = []

    def visit(node: ast.AST, function: ast.FunctionDef | None, cls: ast.ClassDef | None) -> None:
        if isinstance(node, ast.Call):
            found.append((node, function, cls))
        elif isinstance(node, ast.FunctionDef):
            function = function or node
        elif isinstance(node, ast.ClassDef):
            cls, function = node, None
        for child in ast.iter_child_nodes(node):
            visit(child, function, cls)

    visit(tree, None, None)
    return found


@lru_cache(maxsize=64)
def imports_in(tree: ast.Module) -> Names:
    """Those inside functions too."""
    return names_in([node for node in ast.walk(tree) if isinstance(node, (ast.Import, ast.ImportFrom))])


@lru_cache(maxsize=64)
def _changed_names(tree: ast.Module) -> set[str]:
    """Those whose value is not that of their last assignment."""
    own = statements(tree, lambda imported: imported.module.partition(".")[0] != "torch")
    moves = (s for s in own if isinstance(s.node, ast.Expr) and unmoved(s.node.value) is not s.node.value)
    return {name for s in set(own) - set(moves) for name in s.changes | (s.binds - s.effects.binds)}


class Inliner:
    def __init__(
        self,
        tree: ast.Module,
        name_global: Callable[[str], str | None],
        name_import: Callable[[Imported], str],
    ) -> None:
        """`name_global` and `name_import` say how the scenario's namespace reaches a name of this file."""
        self.tree = tree
        self.name_global = name_global
        self.name_import = name_import
        self.imports = imports_in(tree)
        self.replacements: dict[str, str] = {}
        """By the text of a name, an attribute or an item."""
        self.followed: dict[int, None] = {}
        """The lines whose values it has put in."""
        self._keeps_moves = False

    def statement(self, node: ast.stmt, vantage: Vantage) -> ast.stmt:
        stored = (n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
        self._keeps_moves = True
        result = self._children(node, vantage, 0, frozenset(stored))
        self._keeps_moves = False
        assert isinstance(result, ast.stmt)
        return result

    def inline(
        self, node: ast.expr, vantage: Vantage, depth: int = 0, own: frozenset[str] = frozenset()
    ) -> ast.expr:
        """`own` has the names that a lambda or a comprehension binds."""
        node = node if self._keeps_moves and not depth else unmoved(node)
        if (
            code := ast.unparse(node) if isinstance(node, ast.Subscript) else dotted(node)
        ) in self.replacements:
            return expression(self.replacements[code])
        if depth > MAX_DEPTH:
            return hole()
        if isinstance(node, ast.Name):
            return node if node.id in own else self._name(node.id, vantage, depth)
        if isinstance(node, ast.Attribute):
            return self._attribute(node, vantage, depth, own)
        if isinstance(node, (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)):
            stored = (
                getattr(n, "id", None)
                for n in ast.walk(node)
                if isinstance(getattr(n, "ctx", None), ast.Store)
            )
            own = own | {*filter(None, stored), *(n.arg for n in ast.walk(node) if isinstance(n, ast.arg))}
        result = self._children(node, vantage, depth, own)
        assert isinstance(result, ast.expr)
        if isinstance(result, ast.BinOp) and not isinstance(result.op, (ast.Pow, ast.LShift)):
            if all(type(getattr(side, "value", None)) is int for side in (result.left, result.right)):
                with suppress(ArithmeticError, TypeError):
                    return ast.Constant(eval(ast.unparse(result)))  # of two whole numbers
        if isinstance(result, ast.Call):
            # Where the tensors live makes no difference, and `**kwargs` of unknown content adds nothing.
            result.keywords = [k for k in result.keywords if k.arg or dotted(k.value) != HOLE]
            if dotted(result.func).startswith("torch."):
                result.keywords = [k for k in result.keywords if k.arg != "device"]
        return result

    def _children(self, node: ast.AST, vantage: Vantage, depth: int, own: frozenset[str]) -> ast.AST:
        def changed(child: object) -> object:
            if isinstance(child, ast.expr):
                return self.inline(child, vantage, depth, own)
            if isinstance(child, list):
                return list(map(changed, child))
            return self._children(child, vantage, depth, own) if isinstance(child, ast.AST) else child

        result = copy.copy(node)
        for field, child in ast.iter_fields(node):
            setattr(result, field, changed(child))
        return result

    def _attribute(self, node: ast.Attribute, vantage: Vantage, depth: int, own: frozenset[str]) -> ast.expr:
        assigned = (
            self._last(_assignments((vantage.function or vantage.tree).body, dotted(node)), vantage)
            if dotted(node)
            else None
        )
        of_model = any(
            dotted(node).startswith(f"{n}.") for n, new in self.replacements.items() if new == "model"
        )
        if assigned and assigned[1] is not None and not of_model and root_name(node) not in own:
            self.followed[assigned[0]] = None
            return self.inline(assigned[1], vantage._replace(line=assigned[0]), depth + 1)
        owner = self.inline(node.value, vantage, depth, own)
        if isinstance(owner, ast.Call) and last_name(owner.func) in ("SimpleNamespace", "Namespace"):
            return next((k.value for k in owner.keywords if k.arg == node.attr), hole())
        text = ast.unparse(owner)
        return hole() if HOLE in text or "parse_" in text else ast.Attribute(owner, node.attr, ast.Load())

    @staticmethod
    def _last(
        found: list[tuple[int, ast.expr | None]], vantage: Vantage
    ) -> tuple[int, ast.expr | None] | None:
        return next((item for item in reversed(found) if item[0] < vantage.line), None)

    def _name(self, name: str, vantage: Vantage, depth: int) -> ast.expr:
        function = vantage.function
        if function is not None:
            if local := self._last(_assignments(function.body, name), vantage):
                self.followed[local[0]] = None
                return (
                    hole()
                    if local[1] is None
                    else self.inline(local[1], vantage._replace(line=local[0]), depth + 1)
                )
            if any(isinstance(n, ast.arg) and n.arg == name for n in ast.walk(function.args)):
                return self._parameter(name, function, depth)
            vantage = Vantage(self.tree, None, 10**9)
        if name in self.imports.imports:
            return expression(
                name if name in _ALWAYS_THERE else self.name_import(self.imports.imports[name][-1])
            )
        assignments = _assignments(self.tree.body, name)
        reached = self.name_global(name)
        if assigned := self._last(assignments, vantage):
            line, value = assigned
            self.followed[line] = None
            in_main = any(is_main_guard(n) and n.lineno < line <= (n.end_lineno or 0) for n in self.tree.body)
            makes_tensor = value is not None and "torch." in ast.unparse(value)
            changed = name in _changed_names(self.tree) and not makes_tensor
            if value is None:
                return hole()
            # The source's own constants stay names, so that the scenario follows their edits.
            constant = reached == name and len(assignments) == 1 and not in_main and not makes_tensor
            if reached and (changed or constant):
                return expression(reached)
            return self.inline(value, Vantage(self.tree, None, line), depth + 1)
        defined = any(getattr(node, "name", None) == name for node in top_level(self.tree.body))
        if hasattr(builtins, name) and not defined:
            return expression(name)
        return expression(reached or name)

    def _parameter(self, name: str, function: ast.FunctionDef, depth: int) -> ast.expr:
        default = default_of(function, name)
        return hole() if default is None else self.inline(default, Vantage(self.tree, None, 10**9), depth + 1)
