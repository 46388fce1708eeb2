"""Lets a script go on without its data and its packages: what a failed statement would bind is `Absent`."""

import ast
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, cast

HELPER = "__floplens_follow__"
_VALUE = "__floplens_value__"
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_IMMOVABLE = (ast.Starred, ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)
_OUTWARD = frozenset(
    """tkinter PyQt5 PyQt6 PySide2 PySide6 pygame gradio streamlit open3d pyautogui serial sounddevice pyaudio
    ray submitit wandb mlflow comet_ml clearml visdom tensorboardX""".split()
)
"""They show windows, reach devices or start jobs, and build no model. To a script they are absent."""
_UNCHANGED = (ast.Raise, ast.Global, ast.Nonlocal, ast.Pass, ast.Break, ast.Continue)


class Absent:
    """So is all that is taken from it. It is false, empty and a path to nothing. Most arithmetic fails."""

    on_call: Callable[..., object] = staticmethod(lambda *args, **kwargs: None)
    on_compared: Callable[[FrameType], object] = staticmethod(lambda frame: None)

    def __getattr__(self, name: str) -> "Absent":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and (inspect.isfunction(args[0]) or inspect.isclass(args[0])):
            return args[0]  # it is a decorator
        Absent.on_call(*args, **kwargs)
        return self

    def __getitem__(self, key: object) -> "Absent":
        return self

    __add__ = __radd__ = __getitem__

    def __fspath__(self) -> str:
        return "absent"

    def __setattr__(self, name: object, value: object = None, *rest: object) -> None:
        pass

    __setitem__ = __exit__ = __setattr__

    def __enter__(self) -> "Absent":
        return self

    def __bool__(self, *other: object) -> bool:
        return False

    __instancecheck__ = __subclasscheck__ = __bool__

    def __eq__(self, other: object) -> bool:
        Absent.on_compared(sys._getframe(1))
        return self is other

    def __contains__(self, item: object) -> bool:
        Absent.on_compared(sys._getframe(1))
        return False

    __hash__ = object.__hash__

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __mro_entries__(self, bases: object) -> tuple[()]:
        return ()

    def __deepcopy__(self, memo: object) -> "Absent":
        return self


ABSENT = Absent()


def _helper(name: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(ast.Attribute(ast.Name(HELPER, ast.Load()), name, ast.Load()), list(arguments), [])


def _tried(node: ast.stmt, *instead: ast.stmt) -> ast.stmt:
    failures = ast.Attribute(ast.Name(HELPER, ast.Load()), "FAILURES", ast.Load())
    handler = ast.ExceptHandler(failures, None, [ast.Expr(_helper("skip")), *instead])
    return ast.copy_location(ast.Try([node], [handler], [], []), node)


def _absent() -> ast.expr:
    return ast.Attribute(ast.Name(HELPER, ast.Load()), "ABSENT", ast.Load())


def _deferred(value: ast.expr) -> ast.expr:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), value)


def _targets(node: ast.AST) -> Iterator[ast.expr]:
    if isinstance(node, (ast.Tuple, ast.List)):
        yield from (target for each in node.elts for target in _targets(each))
    elif isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)):
        yield node
    elif isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign)):
        own = node.targets if isinstance(node, ast.Assign) else [node.target]
        yield from (target for each in own for target in _targets(each))
    elif isinstance(node, (ast.Import, ast.ImportFrom)):
        names = (each.asname or each.name.partition(".")[0] for each in node.names if each.name != "*")
        yield from (ast.Name(name, ast.Store()) for name in names)
    elif isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
        yield ast.Name(node.name, ast.Store())


def _is_strict(function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    """Python goes by what a special method raises, and half a forward pass gives wrong shapes."""
    is_special = function.name.startswith("__") and function.name not in (
        "__init__",
        "__call__",
        "__post_init__",
        "__getitem__",
        "__iter__",
    )
    return is_special or function.name == "forward"


def _header(node: ast.stmt, value: ast.expr) -> ast.stmt:
    target = ast.Name(_VALUE, ast.Store())
    return _tried(ast.copy_location(ast.Assign([target], value), node), ast.Assign([target], _absent()))


def _unpacking(target: ast.expr, loop: ast.For) -> list[ast.stmt]:
    return _statement(ast.copy_location(ast.Assign([target], ast.Name(_VALUE, ast.Load())), loop))


def _measures_data(node: ast.expr) -> bool:
    """As `len(data.classes)` and `x[0].shape[1]` do. Nothing in it minds being inside a lambda."""
    parts = list(ast.walk(node))
    called = {
        each.func.id for each in parts if isinstance(each, ast.Call) and isinstance(each.func, ast.Name)
    }
    is_plain = called <= {"len", "int", "max", "min"} and not any(
        isinstance(each, _IMMOVABLE) for each in parts
    )
    return is_plain and (bool(called) or any(isinstance(each, (ast.Subscript, ast.BinOp)) for each in parts))


def _with_arguments_attempted(node: ast.stmt) -> None:
    """So that a model is still built if one of its sizes cannot be worked out."""

    def attempted(value: ast.expr) -> ast.expr:
        return _helper("attempt", _deferred(value)) if _measures_data(value) else value

    if isinstance(call := getattr(node, "value", None), ast.Call):
        while isinstance(inner := getattr(call.func, "value", None), ast.Call):
            call = inner
        call.args = list(map(attempted, call.args))
        for keyword in call.keywords:
            keyword.value = attempted(keyword.value) if keyword.arg else keyword.value


class _Unraised(ast.NodeTransformer):
    """A data set that refuses to be empty still knows its classes and its transforms."""

    def visit_Raise(self, node: ast.Raise) -> ast.stmt:
        return ast.copy_location(ast.Assert(ast.Constant(False), node.exc), node)


def _left_in(target: ast.expr, failed: ast.stmt) -> ast.expr:
    """A model outlives a failure to wrap or move it, as in `net, opt = amp.initialize(net, opt)`."""
    name, value = ast.unparse(target), getattr(failed, "value", None)
    is_used = isinstance(value, ast.Call) and any(
        isinstance(each, type(target)) and ast.unparse(each) == name for each in ast.walk(value)
    )
    return _helper("model_in", _deferred(ast.parse(name, mode="eval").body)) if is_used else _absent()


def _statement(node: ast.stmt) -> list[ast.stmt]:
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    if is_text or isinstance(node, _UNCHANGED) or getattr(node, "module", None) == "__future__":
        return [node]
    if isinstance(node, (ast.Import, ast.ImportFrom)) and len(node.names) > 1:
        kept = {"module": node.module, "level": node.level} if isinstance(node, ast.ImportFrom) else {}
        parts = (cast(ast.stmt, type(node)(names=[name], **kept)) for name in node.names)  # type: ignore[arg-type]
        return [each for part in parts for each in _statement(ast.copy_location(part, node))]
    if isinstance(node, (ast.Import, ast.ImportFrom)) and not getattr(node, "level", 0):
        if (getattr(node, "module", None) or node.names[0].name).partition(".")[0] in _OUTWARD:
            own = [ast.copy_location(ast.Assign([each], _absent()), node) for each in _targets(node)]
            return [*own, ast.Pass()]
    if isinstance(node, ast.ClassDef):
        methods = [each for each in node.body if isinstance(each, _FUNCTIONS)]
        is_data_set = any(each.name == "__getitem__" for each in methods)
        for method in methods:
            _statement(_Unraised().visit(method) if is_data_set and method.name == "__init__" else method)
    elif isinstance(node, _FUNCTIONS):
        node.body = node.body if _is_strict(node) else _block(node.body)
    elif isinstance(node, ast.Try):
        names = {getattr(each.type, "id", "") for each in node.handlers}
        node.body = _block(node.body) if names <= {"KeyboardInterrupt"} else node.body
    elif isinstance(node, ast.With):
        node.body = node.body if "suppress(" in ast.unparse(node.items[0]) else _block(node.body)
    elif isinstance(node, (ast.If, ast.For, ast.While)):
        node.body = _block(node.body)
    if isinstance(node, ast.If):
        test, node.test, node.orelse = node.test, ast.Name(_VALUE, ast.Load()), _block(node.orelse)
        return [_header(node, ast.UnaryOp(ast.Not(), ast.UnaryOp(ast.Not(), test))), node]
    if isinstance(node, ast.For):
        node.iter = _helper("turns", node.iter)
        if isinstance(node.target, (ast.Tuple, ast.List)):  # an absent batch has any number of parts
            node.body[:0] = _unpacking(node.target, node)
            node.target = ast.Name(_VALUE, ast.Store())
    if isinstance(node, ast.While):
        node.test = ast.BoolOp(ast.And(), [_helper("turn", ast.Constant(id(node))), node.test])
    _with_arguments_attempted(node)
    if isinstance(node, ast.Return):
        node.value = node.value and _helper("returning", node.value)
        return [_tried(node, ast.Return(_absent()))]
    return [_tried(node, *(_tried(ast.Assign([each], _left_in(each, node))) for each in _targets(node)))]


def _block(body: list[ast.stmt]) -> list[ast.stmt]:
    return [each for node in body for each in _statement(node)]


def tolerant(tree: ast.Module) -> ast.Module:
    """Its loops also ask the helper for each turn. The code's own `try` or `suppress` keeps its part."""
    tree.body = _block(tree.body)
    return tree
