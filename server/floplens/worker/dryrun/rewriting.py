"""Changes the user's loops so that they report each turn, and can be ended. No line moves."""

import ast
import copy
from collections.abc import Iterator

from floplens.source import vocabulary
from floplens.source.text import dotted

HELPER = "__floplens__"
"""The builtin through which the changed code reaches `Loops`."""
_COUNTING_ALONG = ("enumerate", "zip", "reversed", "tqdm")
"""They have as many items as their first argument, and may not know it."""
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_ORDERS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)


def _helper(name: str, at: ast.AST, *arguments: ast.expr | int | str, owner: str = HELPER) -> ast.expr:
    given = [each if isinstance(each, ast.expr) else ast.Constant(each) for each in arguments]
    call = ast.Call(ast.Attribute(ast.Name(owner, ast.Load()), name, ast.Load()), given, [])
    return ast.copy_location(call, at)


def _within(node: ast.AST) -> Iterator[ast.AST]:
    """What runs as part of it, which leaves out the functions that it defines."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, _SCOPES):
            yield child
            yield from _within(child)


def _is_remainder(node: ast.AST) -> bool:
    """Of a counter, and not of a size or in a format."""
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod)):
        return False
    others = (ast.Call, ast.Subscript, ast.JoinedStr)
    return not isinstance(node.left, ast.Constant) and not any(
        isinstance(n, others) for n in ast.walk(node.left)
    )


def _accumulates(body: list[ast.AST]) -> bool:
    """Whether each of its turns runs a backward, and none a step."""
    called = [node.func for node in body if isinstance(node, ast.Call)]
    names = [getattr(function, "attr", getattr(function, "id", "")) for function in called]
    steps = any("step" in name or "update" in name for name in names) or any(map(_is_remainder, body))
    return "backward" in names and not steps


def _sized(items: ast.expr) -> ast.expr:
    if isinstance(items, ast.Call) and dotted(items.func).rpartition(".")[2] in _COUNTING_ALONG:
        if items.args and not isinstance(items.args[0], ast.Starred):
            items.args[0] = _sized(items.args[0])
    return _helper("sized", items, items)


def _operands(test: ast.expr) -> Iterator[ast.expr]:
    if isinstance(test, ast.BoolOp):
        yield from (operand for value in test.values for operand in _operands(value))
    else:
        yield test


def _is_compiled(node: ast.AST) -> bool:
    """numba compiles such a function's bytecode, so it must stay as it is."""
    decorators = map(ast.unparse, node.decorator_list if isinstance(node, ast.FunctionDef) else ())
    return any("jit" in each or "vectorize" in each for each in decorators)


class _Loops(ast.NodeTransformer):
    def __init__(self) -> None:
        self._depth = 0

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if _is_compiled(node):
            return node
        outer, self._depth = self._depth, 0
        self.generic_visit(node)
        self._depth = outer
        return node

    def _enter(self, node: ast.For | ast.While) -> tuple[int, bool, bool] | None:
        """The loop's line, and whether it yields and accumulates. None if it calls nothing."""
        body = list(_within(ast.Module(node.body, [])))
        yields = any(isinstance(each, (ast.Yield, ast.YieldFrom)) for each in body)
        facts = node.lineno, yields, _accumulates(body)
        self._depth += 1
        self.generic_visit(node)
        self._depth -= 1
        return facts if any(isinstance(each, ast.Call) for each in body) else None

    def visit_For(self, node: ast.For) -> ast.AST:
        if facts := self._enter(node):
            node.iter = _helper("over", node.iter, _sized(node.iter), *facts)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        facts, name = self._enter(node), f"__floplens_{node.lineno}__"
        if facts is None or node.orelse:
            return node
        bounds = (test for test in _operands(node.test) if isinstance(test, ast.Compare))
        if bound := next((b for b in bounds if len(b.ops) == 1 and isinstance(b.ops[0], _ORDERS)), None):
            includes_end = isinstance(bound.ops[0], (ast.LtE, ast.GtE))
            bound.left = _helper("left_is", bound.left, bound.left, owner=name)
            bound.comparators[0] = _helper("right_is", bound, bound.comparators[0], includes_end, owner=name)
        leave = ast.copy_location(ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], []), node.test)
        turns = _helper("repeat", node.test, *facts)
        return ast.copy_location(ast.For(ast.Name(name, ast.Store()), turns, [leave, *node.body], []), node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        method = node.value.func if isinstance(node.value, ast.Call) else None
        if self._depth and isinstance(method, ast.Attribute) and method.attr in ("append", "extend"):
            method.value = _helper("collecting", method.value, method.value)
        return node

    def visit_If(self, node: ast.If) -> ast.AST:
        self.generic_visit(node)
        if self._depth:
            node.test = self._periodic(node.test)
        return node

    def _periodic(self, test: ast.expr) -> ast.expr:
        """Marks `step % 100 == 0` and `not step % 100`."""
        if isinstance(test, ast.BoolOp):
            test.values = list(map(self._periodic, test.values))
        equals = (
            isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Eq) and _is_remainder(test.left)
        )
        negates = (
            isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not) and _is_remainder(test.operand)
        )
        return _helper("periodic", test, test, test.lineno) if equals or negates else test


def _remainders(test: ast.expr) -> Iterator[ast.BinOp]:
    """Those that it tests, whose divisor can be read twice."""
    for operand in _operands(test):
        tested = getattr(operand, "operand", operand.left if isinstance(operand, ast.Compare) else operand)
        if isinstance(tested, ast.BinOp) and _is_remainder(tested):
            if not any(isinstance(each, (ast.Call, ast.NamedExpr)) for each in ast.walk(tested.right)):
                yield tested


def _steps(statement: ast.If) -> bool:
    called = (dotted(each.func).lower() for each in _within(statement) if isinstance(each, ast.Call))
    return any(name.endswith("step") and ("opt" in name or "scaler" in name) for name in called)


def _counters(tree: ast.Module) -> set[ast.BinOp]:
    """The remainders by a period of accumulation, which is known by its name or by guarding a step."""
    found, periods = set[ast.BinOp](), set[str]()
    nodes: list[ast.AST] = [tree]
    for node in nodes:
        nodes += (child for child in ast.iter_child_nodes(node) if not _is_compiled(child))
        own = list(_remainders(node.test)) if isinstance(node, (ast.If, ast.IfExp)) else []
        found.update(own, _remainders(node) if isinstance(node, (ast.Compare, ast.UnaryOp)) else ())
        if own and isinstance(node, ast.If) and _steps(node):
            periods.add(ast.unparse(own[0].right))
    named = ((each, ast.unparse(each.right)) for each in found)
    return {
        each
        for each, period in named
        if period in periods or (vocabulary.ACCUMULATION.search(period) and " " not in period)
    }


def with_watched_loops(tree: ast.Module) -> ast.Module:
    counters = _counters(tree)
    _Loops().visit(tree)
    for each in counters:
        each.left = _helper("counter", each.left, each.left, each.right, each.lineno)
    return tree


def _skippable(statement: ast.stmt) -> ast.stmt:
    """Where it is the only one to give a size from the data its value, that gets a usual one."""
    if isinstance(statement, (*_SCOPES, ast.Try, ast.Global, ast.Nonlocal, ast.Import, ast.ImportFrom)):
        return statement
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
        return statement
    instead: ast.stmt = ast.Expr(_helper("skip", statement, statement.lineno))
    if isinstance(statement, ast.Assign) and vocabulary.FROM_DATA.search(
        name := dotted(statement.targets[0])
    ):
        value = vocabulary.size_for(name.rpartition(".")[2]) or vocabulary.USUAL_COUNT
        guess = _helper("skip", statement, statement.lineno, f"{name} = {value}", value)
        instead = ast.copy_location(ast.Assign(copy.deepcopy(statement.targets), guess), statement)
    handler = ast.ExceptHandler(ast.Name("Exception", ast.Load()), None, [instead])
    return ast.copy_location(ast.Try([statement], [handler], [], []), statement)


def with_failures_skipped(tree: ast.Module) -> ast.Module:
    """Each statement that fails is passed over, unless the code handles that itself."""

    def change(node: ast.AST) -> None:
        for field in ("body", "orelse") if not isinstance(node, ast.Try) else ():
            statements = getattr(node, field, [])
            for at, statement in enumerate(statements):
                change(statement)
                statements[at] = _skippable(statement)

    change(ast.fix_missing_locations(with_watched_loops(tree)))
    return tree
