"""A module whose top-level statements run only when one of their names is looked up.

Python asks a module's builtins for any global that the module lacks, and the module's `__getattr__` for
any attribute. Both lead here.
"""

import __future__

import ast
import builtins
import copy
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, cast

from floplens.protocol.trace import Line
from floplens.source import text
from floplens.source.statements import Statement, imported_by
from floplens.source.text import dotted
from floplens.worker.load.program import BEFORE_SETTING, Program
from floplens.worker.load.watchdog import IsScript

_ABSENT: Any = object()
_END = sys.maxsize
_UNCHANGING = (int, float, str, bytes, type(None), ModuleType, FunctionType)


class CannotReload(BaseException):
    """A statement that has run fails the second time, as where a library's registry refuses a duplicate."""


class Surroundings(NamedTuple):
    note: Callable[[str, Line], None]
    stand_in: Callable[[str, Line, ast.Assign, BaseException | None], Any]
    """Gives a value, or None, for a global whose statement failed or was in no branch that ran."""
    at_top_level: Callable[[bool], AbstractContextManager[Any]]
    """Around each statement, whenever it runs. It is told whether the statement needs the watchdog."""
    before_setting: Callable[[Any, str], Any]


def _exported(module: ModuleType, name: str) -> Any:
    public = not name.startswith("_") or name in getattr(module, "__all__", ())
    return getattr(module, name, _ABSENT) if public else _ABSENT


def _let_go_of_frames(value: object) -> None:
    """A statement may run inside `forward`, whose tensors an exception that it keeps would keep alive."""
    seen = set()
    while issubclass(type(value), BaseException) and id(value) not in seen:
        seen.add(id(value))
        value = cast(BaseException, value).with_traceback(None).__context__


class _Builtins(dict[str, Any]):
    def __init__(self, module: "LazyModule", before_setting: Callable[[Any, str], Any]) -> None:
        super().__init__(vars(builtins))
        self["setattr"] = lambda owner, name, value: setattr(before_setting(owner, name), name, value)
        self[BEFORE_SETTING] = before_setting
        for name in self.keys() & module.steps.keys():
            del self[name]
        self.module = module

    def __missing__(self, name: str) -> Any:
        value = self.module.look_up(name, KeyError)
        return vars(builtins)[name] if value is _ABSENT else value


class LazyModule:
    def __init__(self, module: ModuleType, program: Program, surroundings: Surroundings) -> None:
        self.module, self.program, self._around = module, program, surroundings
        self.steps = dict(program.steps)
        self._stars = [statement for statement in reversed(program.statements) if statement.is_star]
        self._results: dict[Statement, dict[str, Any] | BaseException] = {}
        self._position = _END
        self._asking: set[str] = set()
        self._rebound = [name for name, steps in self.steps.items() if len(steps) > 1]
        self._own_getattr = self.steps.pop("__getattr__", None)
        vars(module).update(
            __builtins__=_Builtins(self, surroundings.before_setting),
            __getattr__=self._attribute,
            __doc__=ast.get_docstring(program.tree),
            __floplens_lazy__=self,
        )

    def start(self) -> None:
        for statement in self.program.statements:
            # An assignment that is the script has nothing left to say: its names are the script's too.
            if statement.eager and not (statement.effects.is_script and statement.effects.binds):
                self._try(statement)
            elif statement.effects.writes and not (statement.in_main or statement.replaces):
                # A model may read the file back. One that holds the script's results is not for that.
                if not statement.effects.is_script and self._has_inputs(statement):
                    with suppress(Exception, SystemExit, IsScript):
                        self._run(statement, watched=True)

    def complete(self) -> None:
        """Runs every definition and project import, for code that finds them in a registry or `globals()`."""
        for statement in self.program.statements:
            node = statement.node
            literal = isinstance(node, ast.Assign) and not any(
                isinstance(n, ast.Call) for n in ast.walk(node)
            )
            defines = isinstance(node, (ast.ClassDef, ast.FunctionDef)) or literal
            if not statement.in_main and (
                defines or (statement.is_import and self.program.files_of(imported_by(node)))
            ):
                with suppress(Exception):
                    self._run(statement)
        # What failed for lack of them gets another try.
        self._results = {s: result for s, result in self._results.items() if isinstance(result, dict)}

    def _note_skipped(self, statement: Statement, reason: object) -> None:
        line = statement.node.lineno
        code, file = self.program.lines[line - 1].strip(), os.path.basename(self.program.path)
        code = code if len(code) <= 60 else f"{code[:59]}…"
        where = text.line_name(self.program.path, line, {self.program.path: "\n".join(self.program.lines)})
        self._around.note(f"`{code}` on {where} of {file} was skipped: {reason}", (self.program.path, line))

    def _try(self, statement: Statement) -> dict[str, Any]:
        """For a statement that the model can do without. If it does not run, a note says so."""
        reason: object = self.program.stopped.get(statement)
        if statement.effects.is_script:
            reason = "it is a part of the script"
        try:
            if reason is None:
                return self._run(statement, statement.effects.is_doubtful and not statement.effects.registers)
        except IsScript as stop:
            reason = self.program.stopped[statement] = str(stop)
        except (Exception, SystemExit) as error:
            # What only sets up a library that is absent cannot bear on a model that runs without it.
            if isinstance(error, ModuleNotFoundError) and statement.eager and not statement.is_import:
                return {}
            reason = f"{type(error).__name__}: {error}"[:200]
        self._note_skipped(statement, reason)
        return {}

    def settle_readers(self, names: set[str], before: int = _END) -> None:
        """These are about to change, so what an import would have worked out from them comes first."""
        for reader in (reader for name in names for reader in self.program.readers.get(name, ())):
            if reader.index < before and reader not in self._results and not reader.effects.is_script:
                may_bear = before != _END and not reader.binds.isdisjoint(self.program.used_by_classes)
                if may_bear or self._is_ready(reader):
                    with suppress(Exception):
                        self._run(reader)

    def _is_ready(self, statement: Statement) -> bool:
        return statement in self._results or (statement.is_quick and self._has_inputs(statement))

    def _has_inputs(self, statement: Statement) -> bool:
        """Whether all that it reads has run, or runs in no time."""
        needed = (
            s for name in statement.reads for s in self.steps.get(name, ()) if s.index < statement.index
        )
        return all(map(self._is_ready, needed))

    def _attribute(self, name: str) -> Any:
        value = self.look_up(name, AttributeError)
        if value is _ABSENT and self._own_getattr and not name.startswith("__"):
            return self._run(self._own_getattr[-1])["__getattr__"](name)
        if value is _ABSENT:
            raise AttributeError(f"module {self.module.__name__!r} has no attribute {name!r}")
        return value

    def look_up(self, name: str, swallowed: type[Exception]) -> Any:
        """Its value at the statement now running. Python takes `swallowed` to mean that there is none."""
        try:
            return self._value(name)
        except swallowed as error:
            raise RuntimeError(f"{type(error).__name__}: {error}").with_traceback(
                error.__traceback__
            ) from None

    def _value(self, name: str) -> Any:
        every = self.steps.get(name, [])
        steps = [step for step in every if step.index < self._position]
        if every and not steps and self._position not in [step.index for step in every]:
            steps = every  # a function that an earlier statement calls may be used by a later one too
        replacing = (at for at, step in enumerate(steps) if step.replaces and name in step.effects.binds)
        start, value = max(replacing, default=0), _ABSENT
        for step in steps[start:]:
            if name in step.effects.binds and (step.replaces or not step.effects.is_script):
                value = self._bound(step, name, value)
            elif value is not _ABSENT or not step.effects.is_script:
                value = self._from_stars(name) if value is _ABSENT else value
                value = self._try(step).get(name, value)
        if value is _ABSENT and not name.startswith("__") and not hasattr(builtins, name):
            value = self._from_stars(name)
        if value is _ABSENT and name in self.program.fallbacks:
            value = self._run(self.program.fallbacks[name]).get(name, _ABSENT)
        if (
            value is not _ABSENT
            and len(steps) == len(every)
            and not any(self._results.get(s) is _RUNNING for s in steps)
        ):
            vars(self.module)[name] = value
            if name in self.program.in_main:
                self._note_skipped(self.program.in_main[name], "an import does not run the main block")
            if not issubclass(type(value), _UNCHANGING):
                self.settle_readers({name})
        return value

    def _bound(self, step: Statement, name: str, earlier: Any) -> Any:
        """If a choice between data sets fails or takes no branch, the first branch's constant stands in."""
        constants = [
            node
            for node in (ast.walk(step.node) if isinstance(step.node, ast.If) and earlier is _ABSENT else ())
            if isinstance(node, ast.Assign)
            and dotted(node.targets[0]) == name
            and isinstance(node.value, ast.Constant)
        ]
        try:
            value = self._run(step).get(name, earlier)
        except Exception:
            if not constants:
                raise
            value = _ABSENT
        if value is _ABSENT and constants:
            first = min(constants, key=lambda node: node.lineno)
            return self._around.stand_in(name, (self.program.path, first.lineno), first, None)
        return value

    def _star_module(self, statement: Statement) -> ModuleType:
        assert isinstance(statement.node, ast.ImportFrom)
        name = "." * statement.node.level + (statement.node.module or "")
        return importlib.import_module(name, self.module.__package__)

    def defines(self, name: str) -> bool:
        return any(name in step.effects.binds and not step.is_import for step in self.steps.get(name, ()))

    def _from_stars(self, name: str) -> Any:
        """A module that defines the name comes before one that only imports it, perhaps from this one."""
        if name in self._asking:
            return _ABSENT
        self._asking.add(name)
        failure, sources = None, []
        try:
            for star in self._stars:
                try:
                    sources.append(self._star_module(star))
                except ImportError as error:
                    failure = failure or error
                    continue
                lazy = vars(sources[-1]).get("__floplens_lazy__")
                if lazy is None or lazy.defines(name):
                    if (value := _exported(sources.pop(), name)) is not _ABSENT:
                        return value
            for source in reversed(sources):
                if (value := _exported(source, name)) is not _ABSENT:
                    return value
        finally:
            self._asking.remove(name)
        if failure is not None:
            raise failure
        return _ABSENT

    @contextmanager
    def _at(self, statement: Statement) -> Iterator[None]:
        """Hides what later statements have bound, and afterwards what this one binds only for a while."""
        namespace = vars(self.module)
        later = [
            name
            for name in self._rebound
            if name in namespace and self.steps[name][-1].index >= statement.index
        ]
        hidden = {name: namespace.pop(name) for name in {*later, *statement.binds} if name in namespace}
        position, self._position = self._position, statement.index
        try:
            yield
        finally:
            self._position = position
            for name in statement.binds:
                if self.steps.get(name, [None])[-1] is not statement:
                    namespace.pop(name, None)
                elif name in namespace:
                    hidden.pop(name, None)
            namespace.update(hidden)

    def _run(self, statement: Statement, watched: bool = False) -> dict[str, Any]:
        """The values that it binds. It runs once, and a failure is raised again each time."""
        result, effects = self._results.get(statement), statement.effects
        if result is None:
            self._results[statement] = _RUNNING
            try:
                self.settle_readers(statement.changes | effects.changes, statement.index)
                with self._at(statement), self._around.at_top_level(watched):
                    namespace = vars(self.module)
                    for name in statement.binds - effects.binds if effects.is_opaque else ():
                        if all(
                            self._is_ready(s) for s in self.steps.get(name, ()) if s.index < self._position
                        ):
                            if (value := self._value(name)) is not _ABSENT:
                                namespace[name] = value  # it may look for it among `globals()`
                    self._execute(statement)
                    result = {name: namespace[name] for name in statement.binds if name in namespace}
                    for value in result.values():
                        _let_go_of_frames(value)
            except (Exception, SystemExit) as error:
                result = error
            finally:
                del self._results[statement]
            self._results[statement] = result
            ran = isinstance(result, dict)
            if self.program.first_ran.setdefault(statement, ran) and not ran:
                raise CannotReload
        if isinstance(result, BaseException):
            raise result
        return result

    def _execute(self, statement: Statement) -> None:
        node = statement.node
        try:
            if statement.is_star:
                self._star_module(statement)
            else:
                exec(self.program.code(node), vars(self.module))
        except Exception as error:
            if isinstance(node, (ast.ClassDef, ast.FunctionDef)) and isinstance(error, ImportError):
                bare = self._without_missing_decorators(node)
                exec(self.program.code(bare, __future__.annotations.compiler_flag), vars(self.module))
            elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
                name = node.targets[0].id
                value = self._around.stand_in(name, (self.program.path, node.lineno), node, error)
                if value is None:
                    raise
                vars(self.module)[name] = value
            else:
                raise

    def _without_missing_decorators(self, node: ast.ClassDef | ast.FunctionDef) -> ast.stmt:
        """A registry or a type checker from a package that is not installed does not change the model."""
        node = copy.copy(node)
        node.decorator_list = [decorator for decorator in node.decorator_list if self._can_import(decorator)]
        if isinstance(node, ast.ClassDef):
            node.body = [
                self._without_missing_decorators(f) if isinstance(f, ast.FunctionDef) else f
                for f in node.body
            ]
        return node

    def _can_import(self, decorator: ast.expr) -> bool:
        try:
            for part in ast.walk(decorator):
                if isinstance(part, ast.Name):
                    self._value(part.id)
        except ImportError as error:
            message = f"@{ast.unparse(decorator)[:60]} was left out: {error}"
            self._around.note(message, (self.program.path, decorator.lineno))
            return False
        return True


_RUNNING: dict[str, Any] = {}
