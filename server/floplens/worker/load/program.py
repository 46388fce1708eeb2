"""A project file's statements, with what is known of them from one load of it to the next."""

import __future__

import ast
import re
from collections.abc import Callable, Collection
from functools import cached_property
from types import CodeType

from floplens.source.classes import Imported, mentions
from floplens.source.effects import root_name
from floplens.source.statements import Statement, imported_by, statements

BEFORE_SETTING = "__floplens_before_setting__"
_SETS_ATTRIBUTE = re.compile(r"(?<!self)\.\w+ *[-+*|]?=[^=]|\bdel ")


class Program:
    def __init__(
        self,
        path: str,
        source: str,
        tree: ast.Module,
        files_of: Callable[[Imported], list[str]],
        acting: Collection[str],
    ) -> None:
        """`files_of` gives the project's files that an import runs, and `acting` are those that patch."""
        self.path, self.tree, self.files_of = path, tree, files_of
        self.lines = source.split("\n")
        self.statements = statements(tree, lambda imported: bool(files_of(imported)))
        self.flags = 0
        self.steps: dict[str, list[Statement]] = {}
        """For each name, the statements that bind or change it."""
        self.in_main: dict[str, Statement] = {}
        """For a name that an import would give, where the main block goes on to change it."""
        self.fallbacks: dict[str, Statement] = {}
        self.first_ran: dict[Statement, bool] = {}
        """Whether each ran to its end the first time."""
        self.stopped: dict[Statement, str] = {}
        """Why the watchdog stopped it."""
        self._code: dict[ast.stmt, CodeType] = {}
        certain = (s for s in self.statements if not s.in_main and not s.effects.is_script)
        outside_main = {name for statement in certain for name in statement.effects.binds}
        for statement in self.statements:
            for name in statement.binds | statement.changes:
                if statement.in_function:
                    self.fallbacks[name] = statement
                elif not (statement.in_main and name in outside_main):
                    self.steps.setdefault(name, []).append(statement)
                elif not statement.is_import:
                    self.in_main.setdefault(name, statement)
            if statement.is_import and not statement.in_main:
                self._add_import(statement, source, acting)
            elif isinstance(statement.node, (ast.Try, ast.If)) and acting and not statement.in_main:
                inner = (n for n in ast.walk(statement.node) if isinstance(n, (ast.Import, ast.ImportFrom)))
                statement.eager |= any(f in acting for node in inner for f in files_of(imported_by(node)))

    def _add_import(self, statement: Statement, source: str, acting: Collection[str]) -> None:
        imported = imported_by(statement.node)
        if imported.module == "__future__":
            self.flags |= getattr(getattr(__future__, imported.name, None), "compiler_flag", 0)
            return
        # An import whose name is never used is there for what it does.
        name = re.escape(next(iter(statement.binds), "*"))
        is_unused = not self.path.endswith("__init__.py") and len(re.findall(rf"{name}\b", source)) == 1
        if acting or is_unused:
            files = self.files_of(imported)
            is_module = bool(files) and (not imported.name or files[-1].endswith(f"{imported.name}.py"))
            statement.eager |= any(file in acting for file in files) or (is_unused and is_module)

    @cached_property
    def readers(self) -> dict[str, list[Statement]]:
        """For each name, the assignments that read it."""
        found: dict[str, list[Statement]] = {}
        for statement in self.statements:
            for name in statement.reads if statement.replaces and not statement.in_function else ():
                found.setdefault(name, []).append(statement)
        return found

    @cached_property
    def used_by_classes(self) -> set[str]:
        found = {name for node in self.tree.body if isinstance(node, ast.ClassDef) for name in mentions(node)}
        for statement in reversed(self.statements):
            if not found.isdisjoint(statement.binds):
                found |= statement.reads or mentions(statement.node)
        return found

    def code(self, node: ast.stmt, flags: int = 0) -> CodeType:
        """Before it sets an attribute of anything but `self`, it calls BEFORE_SETTING with the owner."""
        if node not in self._code:
            text = "\n".join(self.lines[node.lineno - 1 : node.end_lineno])
            targets = [
                (part, part.value)
                for part in (ast.walk(node) if _SETS_ATTRIBUTE.search(text) else ())
                if isinstance(part, ast.Attribute)
                and not isinstance(part.ctx, ast.Load)
                and root_name(part) != "self"
            ]
            for part, owner in targets:
                call = ast.Call(ast.Name(BEFORE_SETTING, ast.Load()), [owner, ast.Constant(part.attr)], [])
                part.value = ast.fix_missing_locations(ast.copy_location(call, owner))
            try:
                module = ast.Module([node], [])
                self._code[node] = compile(module, self.path, "exec", self.flags | flags, dont_inherit=True)
            finally:
                for part, owner in targets:
                    part.value = owner  # the tree is shared
        return self._code[node]
