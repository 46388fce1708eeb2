"""Sorts a file's top-level statements by the names that they define or change.

That lets a loader run what may bear on a model, and never the script around it.
"""

import ast
import copy
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from floplens.source.classes import Function, Imported, names_in, top_level
from floplens.source.effects import DEFINITIONS, Effects, Parts, Reader, in_scope
from floplens.source.text import dotted, last_name

_SCRIPTING = frozenset("step fit save save_image run main input".split())
_QUICK_IMPORTS = frozenset((*sys.stdlib_module_names, "torch", "yaml"))
_QUICK = frozenset(
    """int float str bool len list tuple dict set min max sum round abs range sorted get getenv copy deepcopy
    lower split ceil floor sqrt prod Path join dirname abspath resolve with_name""".split()
)


@dataclass(eq=False)
class Statement:
    node: ast.stmt
    index: int
    in_main: bool
    effects: Effects
    binds: set[str]
    changes: set[str]
    """Names whose objects it may change in place, by any path."""
    reads: set[str] = field(default_factory=set)
    """Only of an assignment, and of what writes a file."""
    in_function: bool = False
    """It is a function's assignment to a global, for a name that nothing else gives a value."""
    eager: bool = False
    """It runs whether or not a name of its is wanted, since it reaches beyond the file's names."""

    @property
    def replaces(self) -> bool:
        """It certainly binds its own names anew, so that earlier statements no longer matter to them."""
        return isinstance(self.node, (ast.Assign, ast.ImportFrom, *DEFINITIONS))

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, (ast.Import, ast.ImportFrom))

    @property
    def is_star(self) -> bool:
        return isinstance(self.node, ast.ImportFrom) and self.node.names[0].name == "*"

    @property
    def is_quick(self) -> bool:
        """It only looks things up and does arithmetic."""
        if self.is_import:
            return imported_by(self.node).module.partition(".")[0] in _QUICK_IMPORTS
        if isinstance(self.node, ast.FunctionDef):
            return not self.node.decorator_list
        calls = (part for part in ast.walk(self.node) if isinstance(part, ast.Call))
        return isinstance(self.node, ast.Assign) and all(last_name(call.func) in _QUICK for call in calls)


def imported_by(node: ast.stmt) -> Imported:
    """Of an import with one name."""
    if isinstance(node, ast.ImportFrom):
        return Imported(node.module or "", node.level, node.names[0].name)
    assert isinstance(node, ast.Import)
    return Imported(node.names[0].name, 0, "")


def is_main_guard(node: ast.stmt) -> bool:
    if not (isinstance(node, ast.If) and isinstance(node.test, ast.Compare)):
        return False
    sides = {
        dotted(side) or getattr(side, "value", None) for side in (node.test.left, *node.test.comparators)
    }
    return sides == {"__name__", "__main__"} and isinstance(node.test.ops[0], ast.Eq)


def one_by_one(node: ast.stmt) -> list[ast.stmt]:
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


def _is_script_block(node: ast.stmt) -> bool:
    return hasattr(node, "body") and any(
        (isinstance(part, ast.While) and isinstance(part.test, ast.Constant))
        or (isinstance(part, ast.Call) and last_name(part.func) in _SCRIPTING)
        for part in in_scope(node)
    )


def _set_through_global(function: Function) -> Iterator[ast.stmt]:
    declared = {name for node in function.body if isinstance(node, ast.Global) for name in node.names}
    for node in top_level(function.body) if declared else ():
        if isinstance(node, ast.Assign) and dotted(node.targets[0]) in declared:
            yield node


def _is_eager(statement: Statement) -> bool:
    effects = statement.effects
    if statement.is_import:
        # Dataclasses look for ClassVar and InitVar among the globals without asking for them.
        return imported_by(statement.node)[:2] in (("typing", 0), ("dataclasses", 0))
    if statement.in_main:
        sets_up = effects.chooses_kernels or bool(effects.changes & {"sys", "os"})
        return sets_up and not (effects.is_doubtful or effects.is_script or statement.in_function)
    return effects.is_outward or effects.registers or effects.chooses_kernels or effects.is_opaque


def statements(tree: ast.Module, is_projects: Callable[[Imported], bool]) -> list[Statement]:
    """In order, with the main block opened up."""
    nodes: list[tuple[ast.stmt, bool, bool]] = []
    for node in tree.body:
        guarded = node.body if isinstance(node, ast.If) and is_main_guard(node) else None
        nodes += [(inner, True, False) for inner in guarded] if guarded else [(node, False, False)]
    nodes += [(n, True, True) for f in tree.body if isinstance(f, Function) for n in _set_through_global(f)]
    reader, parts = Reader(tree, names_in(tree.body), is_projects), Parts()
    found: list[Statement] = []
    assigned: set[str] = set()
    for whole, in_main, in_function in nodes:
        for node in one_by_one(whole):
            effects = reader.of(node)
            effects.is_script |= _is_script_block(node)
            for inner in top_level([node]):
                parts.add(inner)
            if isinstance(node, ast.AugAssign):
                effects.changes |= parts.spread(effects.binds) - effects.binds
            # An imported name stands for a whole library, and only a part of that has changed.
            changes = parts.spread(effects.changes - reader.imports.keys())
            effects.is_outward |= any(map(reader.is_projects, changes | effects.changes))
            binds = effects.binds | effects.rebinds | (assigned if effects.is_opaque else set())
            statement = Statement(node, len(found), in_main, effects, binds, changes - reader.imports.keys())
            statement.in_function = in_function
            statement.eager = _is_eager(statement)
            if isinstance(node, ast.Assign):
                statement.reads = reader.reads(node.value)
                assigned |= effects.binds
            elif effects.writes:
                statement.reads = reader.reads(node)
            found.append(statement)
    return found
