"""What the author's script does to a model between building and calling it, and around the call."""

import ast
import copy
import re
from collections.abc import Iterator, Sequence

from floplens.source.effects import REPORTING, SCRIPT_WORDS
from floplens.source.inlining import HOLE, Inliner, Vantage, is_literal
from floplens.source.text import dotted, last_name

_IGNORED = re.compile(
    r"(cuda|cpu|eval|train|compile|script|trace|load_state_dict|share_memory|watch|DataParallel|DDP"
    r"|DistributedDataParallel|append|write|stat|\w*(count|flops|profile|complexity|export|graph|num_param)\w*)$"
)
"""They change no figure: the model goes to the target, and runs there as eager code on one device."""
_USING = re.compile(r"(\w+_)?(train|fit|eval|test|valid|predict|infer|generate|sample|bench|run|main|check)")
_WRAPPING = re.compile(r"peft|lora|quantiz|convert|prepare_model|fuse|prune", re.IGNORECASE)
_NAMES_TYPE = re.compile(r"float|half|double|dtype|precision|memory_format|channels_last")


def _inner(node: ast.expr) -> ast.expr | None:
    """What an expression is made from: `m` for `m.a`, `m[0]`, `m.half()` and `wrap(m)`."""
    if isinstance(node, (ast.Attribute, ast.Subscript)):
        return node.value
    return node.func if isinstance(node, ast.Call) else None


def _following(body: Sequence[ast.stmt], call: ast.Call) -> list[ast.stmt]:
    """The statement that holds the call, and all that run after it in its function."""
    for at, node in enumerate(body):
        if node.lineno <= call.lineno <= (node.end_lineno or 0) and any(n is call for n in ast.walk(node)):
            blocks = (_following(getattr(node, part, ()), call) for part in ("body", "orelse"))
            return [*(next(filter(None, blocks), None) or [node]), *body[at + 1 :]]
    return []


class _Used(Exception):
    """The script has got to running the model, or to another one."""


class Preparation:
    def __init__(self, built: ast.Call, inliner: Inliner, vantage: Vantage) -> None:
        self._built, self._inliner, self._vantage = built, inliner, vantage
        self.variable: str | None = None
        """By which the script knows the finished model."""
        self.steps: list[tuple[int, str]] = []
        """Lines, each with code that works on `model`. What could not be followed contains HOLE."""
        self._parts: set[str] = set()
        first, *rest = _following((vantage.function or vantage.tree).body, built) or [ast.Pass()]
        if isinstance(first, (ast.Assign, ast.AnnAssign)) and first.value and self._is_model(first.value):
            target = first.targets[0] if isinstance(first, ast.Assign) else first.target
            self._know_as(dotted(target))
            try:
                for node in [ast.copy_location(ast.Assign([target], first.value), first), *rest]:
                    self.steps += [(step.lineno, ast.unparse(step)) for step in self._steps(node)]
            except _Used:
                pass

    def _know_as(self, name: str) -> None:
        self.variable = name or None
        self._parts.add(name or HOLE)
        self._inliner.replacements[name or HOLE] = "model"

    def _is_part(self, node: ast.expr | None) -> bool:
        while node is not None and node is not self._built and dotted(node) not in self._parts:
            is_call = isinstance(node, ast.Call) and dotted(node.func) in ("enumerate", "list", "reversed")
            node = node.args[0] if is_call and isinstance(node, ast.Call) and node.args else _inner(node)
        return node is not None

    def _is_model(self, node: ast.expr) -> bool:
        """The model itself, perhaps converted or wrapped on the way."""
        if node is self._built or (self.variable and dotted(node) == self.variable):
            return True
        if not isinstance(node, ast.Call) or node.func is self._built:
            return False
        verb = last_name(node.func)
        if isinstance(node.func, ast.Attribute) and self._is_model(node.func.value):
            return not _USING.match(verb) or verb in ("eval", "train")
        wraps = _WRAPPING.search(verb) or _IGNORED.match(verb) or not verb[:1].isupper()
        return bool(node.args and wraps and self._is_model(node.args[0]))

    def _without_moves(self, node: ast.expr) -> ast.expr:
        if node is self._built:
            return ast.parse(self.variable or HOLE, mode="eval").body
        if not isinstance(node, ast.Call):
            return node
        node, verb = copy.copy(node), last_name(node.func)
        if isinstance(node.func, ast.Attribute) and (
            self._is_part(node.func) or self._is_model(node.func.value)
        ):
            owner = self._without_moves(node.func.value)
            node.func = ast.Attribute(owner, verb, ast.Load())
            if verb == "to":
                node.args = [part for part in node.args if _NAMES_TYPE.search(ast.unparse(part))]
                node.keywords = [part for part in node.keywords if part.arg in ("dtype", "memory_format")]
            return owner if _IGNORED.match(verb) or (verb == "to" and not node.args + node.keywords) else node
        node.args = [*map(self._without_moves, node.args[:1]), *node.args[1:]]
        return node.args[0] if node.args and (_IGNORED.match(verb) or verb == "prepare") else node

    def _changes(self, node: ast.AST) -> bool:
        if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
            return self._is_part(node.value)
        if not (isinstance(node, ast.Expr) and isinstance(call := self._without_moves(node.value), ast.Call)):
            return False
        given = [call.func, *call.args, *(keyword.value for keyword in call.keywords)]
        return not REPORTING.match(last_name(call.func)) and any(map(self._is_part, given))

    def _uses(self, node: ast.AST) -> bool:
        if not isinstance(node, ast.Call):
            return False
        verb = last_name(node.func)
        is_mode = verb in ("eval", "train") and isinstance(node.func, ast.Attribute) and len(node.args) < 2
        about = any(map(self._is_part, [node.func, *node.args])) and not is_mode
        return dotted(node.func) == self.variable or (about and bool(_USING.match(verb) or verb == "forward"))

    def _steps(self, node: ast.stmt) -> Iterator[ast.stmt]:
        """What of the statement bears on the model, standing alone."""
        vantage = self._vantage._replace(line=node.lineno)
        if isinstance(node, ast.If):
            test = self._inliner.inline(node.test, vantage)
            if is_literal(test) and isinstance(test, ast.Constant):
                yield from (
                    step for n in (node.body if test.value else node.orelse) for step in self._steps(n)
                )
            elif not any(map(self._uses, ast.walk(node))) or not node.orelse:
                yield from self._branches(node, test)
        elif isinstance(node, (ast.With, ast.Try)):
            yield from (step for inner in node.body for step in self._steps(inner))
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            return
        elif any(self._uses(n) or last_name(n) in SCRIPT_WORDS - {"DataLoader"} for n in ast.walk(node)):
            raise _Used
        elif isinstance(node, ast.Assign) and dotted(node.targets[0]) and not self._changes(node.targets[0]):
            yield from self._assignment(node, dotted(node.targets[0]), vantage)
        else:
            before = set(self._parts)
            for loop in (n for n in ast.walk(node) if isinstance(n, ast.For)):
                if self._is_part(loop.iter):
                    self._parts |= {n.id for n in ast.walk(loop.target) if isinstance(n, ast.Name)}
            if any(map(self._changes, ast.walk(node))):
                step = ast.Expr(self._without_moves(node.value)) if isinstance(node, ast.Expr) else node
                yield ast.copy_location(self._inliner.statement(step, vantage), node)
            self._parts = before

    def _branches(self, node: ast.If, test: ast.expr) -> Iterator[ast.stmt]:
        blocks: list[list[ast.stmt]] = [[], []]
        for steps, body in zip(blocks, (node.body, node.orelse), strict=True):
            try:
                steps += (step for inner in body for step in self._steps(inner))
            except _Used:
                continue  # it may not be the branch that runs
        if any(blocks):
            yield ast.copy_location(ast.If(test, blocks[0] or [ast.Pass()], blocks[1]), node)

    def _assignment(self, node: ast.Assign, name: str, vantage: Vantage) -> Iterator[ast.stmt]:
        value = node.value
        is_wrapped = isinstance(value, ast.Call) and _WRAPPING.search(last_name(value.func))
        if self._is_model(value) and (name == self.variable or is_wrapped):
            changed = self._without_moves(value)
            if isinstance(changed, ast.Call):
                step = self._inliner.statement(ast.Expr(changed), vantage)
                yield ast.copy_location(ast.parse(f"model = {ast.unparse(step)}").body[0], node)
            self._know_as(name)
        elif name == self.variable:
            raise _Used
        elif not isinstance(value, ast.Call) and self._is_part(value):
            self._parts.add(name)

    def autocast(self) -> tuple[int, str] | None:
        """The line and the expression of the region in which the model is called."""
        tree, function, _ = self._vantage
        if self.variable is None:
            return None
        functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
        # Another function has the same model if it takes it under the same name, or finds it as a global.
        for scope in (function or tree, *functions):
            for region in (node for node in ast.walk(scope) if isinstance(node, ast.With)):
                if scope is (function or tree) and region.lineno < self._built.lineno:
                    continue
                if any(map(self._uses, ast.walk(region))):
                    owner = next(
                        (f for f in functions if f.lineno <= region.lineno <= (f.end_lineno or 0)), None
                    )
                    for item in region.items:
                        found = self._inliner.inline(item.context_expr, Vantage(tree, owner, region.lineno))
                        if "autocast" in (code := ast.unparse(found)) + ast.unparse(item.context_expr):
                            return region.lineno, re.sub(
                                rf"autocast\((device_type=)?{HOLE}[\w.]*", "autocast('cuda'", code
                            )
        return None
