"""What a piece of code may do to the names around it, as far as its text shows."""

import ast
import builtins
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from floplens.source.classes import Imported, Names, mentions, top_level
from floplens.source.text import dotted, last_name

SCRIPT_WORDS = frozenset(
    "backward zero_grad train_step launch spawn sleep DataLoader urlretrieve download_url".split()
)
"""A function that names one of these trains, waits or fetches."""
REGISTERING = re.compile(r"(?!atexit\.).*(register|formula|custom_op|library\.|\.impl)", re.IGNORECASE)
REPORTING = re.compile(
    r"(p?print|log|debug|info|warn|error|critical|exception|show|display|plot|summar|save|dump|close|flush"
    r"|exit|quit|(\w+_)?(seed|verbosity|logg(ing|er)|style|theme))"
)
"""Functions that only tell, and those that set up what tells."""
_CHANGING = re.compile(
    r"(add|set|append|extend|update|insert|register|pop|remove|merge|sort|reverse|defrost)($|_|default|attr)"
)
_CONFIGURING = re.compile(r"(set|use|enable|disable|\w*patch|apply|replace|update|load_dotenv|parse_config)")
_SETTING_UP = re.compile(
    r"sys\.path\.|site\.addsitedir|os\.(environ\.|putenv|chdir)"
    r"|torch\.set_default_(dtype|tensor_type)"
)
_CHOOSING_KERNELS = re.compile(r"torch\.(set_float32|backends\.)")
_NOT_CONFIGURED = frozenset((*sys.stdlib_module_names, "torch", "numpy", "matplotlib", "seaborn", "pandas"))
_WRITING = frozenset("write write_text write_bytes dump mkdir makedirs touch".split())

DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_SCOPES = (*DEFINITIONS, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(eq=False)
class Effects:
    binds: set[str] = field(default_factory=set)
    rebinds: set[str] = field(default_factory=set)
    """Globals that a function which it calls may bind."""
    changes: set[str] = field(default_factory=set)
    """Names whose objects it may change in place."""
    is_outward: bool = False
    """It may change what other files see: a module, or the environment."""
    writes: bool = False
    registers: bool = False
    chooses_kernels: bool = False
    is_opaque: bool = False
    """It may bind any global, as `exec` does."""
    is_doubtful: bool = False
    """It calls something that may as well be the script."""
    is_script: bool = False


def in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but stays out of the scopes that it meets."""
    yield node
    if not isinstance(node, _SCOPES):
        for child in ast.iter_child_nodes(node):
            yield from in_scope(child)


def root_name(node: ast.AST) -> str:
    """`a` for `a.b[0].c`, for `a.get("b")` and for `vars(a)`."""
    while isinstance(node, (ast.Attribute, ast.Subscript, ast.Call, ast.Starred)):
        if not isinstance(node, ast.Call):
            node = node.value
        else:
            opens = dotted(node.func) in ("vars", "getattr", "enumerate", "zip") and node.args
            node = node.args[0] if opens else node.func
    return node.id if isinstance(node, ast.Name) else ""


class Reader:
    """Of one file's code. It follows calls into the file's own functions."""

    def __init__(self, tree: ast.Module, names: Names, is_projects: Callable[[Imported], bool]) -> None:
        self.imports, self._stars, self._is_projects = names.imports, names.stars, is_projects
        self.functions = {f.name: f for f in top_level(tree.body) if isinstance(f, ast.FunctionDef)}
        self._defined = names.bases.keys()
        self._of_functions: dict[str, Effects] = {}

    def full_name(self, node: ast.AST) -> str:
        """`os.environ.update` for `environ.update`."""
        head, dot, rest = dotted(node).partition(".")
        source = self.imports[head][-1] if head in self.imports else Imported(head, 0, "")
        return ".".join(filter(None, (source.module, source.name))) + dot + rest

    def is_projects(self, name: str) -> bool:
        return any(map(self._is_projects, self.imports.get(name, ())))

    def of(self, node: ast.stmt) -> Effects:
        effects = Effects()
        for part in in_scope(node):
            if isinstance(part, DEFINITIONS):
                effects.binds.add(part.name)
                names = (dotted(d.func if isinstance(d, ast.Call) else d) for d in part.decorator_list)
                effects.registers |= any(map(REGISTERING.match, names))
            elif isinstance(part, ast.alias) and part.name != "*":
                effects.binds.add(part.asname or part.name.partition(".")[0])
            elif isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                effects.binds.add(part.id)
            elif isinstance(part, (ast.Attribute, ast.Subscript)) and not isinstance(part.ctx, ast.Load):
                self._change(effects, part)
            elif isinstance(part, ast.Expr) and isinstance(part.value, ast.Call):
                self._call_for_effect(effects, part.value)
            elif isinstance(part, ast.Call):
                self._call(effects, part)
        effects.changes -= {""}
        return effects

    def _change(self, effects: Effects, target: ast.AST) -> None:
        root = root_name(target)
        effects.changes.add(root)
        effects.is_outward |= root in self.imports or root == "__import__"
        effects.is_opaque |= root in ("globals", "locals", "vars")
        effects.chooses_kernels |= bool(_CHOOSING_KERNELS.match(self.full_name(target)))

    def _call(self, effects: Effects, call: ast.Call) -> None:
        name = dotted(call.func)
        effects.is_script |= last_name(call.func) in SCRIPT_WORDS
        if name == "exec":
            effects.is_opaque = effects.is_doubtful = True
        elif last_name(call.func) in ("pop", "setdefault"):
            self._change(effects, call.func)
        elif name in self.functions:
            inner, function = self._of_function(name), self.functions[name]
            order = [argument.arg for argument in (*function.args.posonlyargs, *function.args.args)]
            passed = [*zip(order, call.args, strict=False), *((k.arg, k.value) for k in call.keywords)]
            for parameter, value in passed:
                if parameter in inner.changes:
                    self._change(effects, value)
            effects.rebinds |= inner.rebinds
            effects.changes |= inner.changes - inner.binds
            for flag in ("is_outward", "writes", "registers", "chooses_kernels", "is_opaque", "is_script"):
                setattr(effects, flag, getattr(effects, flag) or getattr(inner, flag))
            effects.is_doubtful = True

    def _call_for_effect(self, effects: Effects, call: ast.Call) -> None:
        """Its result is dropped, so it is there for what it does."""
        callee = call.func
        while isinstance(callee, ast.Call):
            callee = callee.func
        name, verb, root = self.full_name(callee), last_name(callee), root_name(callee)
        sources = self.imports.get(root)
        if sources is None and not (root in self._defined or root in self.functions):
            sources = self._stars if isinstance(callee, ast.Name) and not hasattr(builtins, root) else None
        effects.registers |= bool(REGISTERING.match(name))
        effects.chooses_kernels |= bool(_CHOOSING_KERNELS.match(name))
        if dotted(callee) in self.functions:
            return
        if _SETTING_UP.match(name):
            effects.is_outward = True
            effects.changes.add(root)
        elif verb in _WRITING:
            effects.writes = effects.is_doubtful = True
        elif name.endswith("random.seed"):
            effects.binds.add(root)  # so that it runs when the generator is first needed
        elif REPORTING.match(verb):
            return
        elif sources:
            is_projects = any(map(self._is_projects, sources))
            configures = name.partition(".")[0] not in _NOT_CONFIGURED and _CONFIGURING.match(verb)
            if is_projects or configures:
                effects.is_outward = effects.is_doubtful = True
                effects.changes |= {root, *map(root_name, call.args[:1] if _CONFIGURING.match(verb) else ())}
        elif isinstance(callee, ast.Attribute):
            self._change(effects, callee)
            effects.is_doubtful |= not _CHANGING.match(verb)
        elif verb in ("setattr", "delattr") and call.args:
            self._change(effects, call.args[0])

    def _of_function(self, name: str) -> Effects:
        """Its `binds` are its locals."""
        if name not in self._of_functions:
            self._of_functions[name] = Effects()  # ends a recursion
            function = self.functions[name]
            effects, parts = self.of(ast.If(ast.Constant(True), function.body, [])), Parts()
            nodes = list(top_level(function.body))
            for node in nodes:
                parts.add(node)
            declared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
            effects.is_outward |= any(
                isinstance(node, (ast.Import, ast.ImportFrom)) and self.of(node).binds & effects.changes
                for node in nodes
            )
            effects.changes = parts.spread(effects.changes)
            effects.rebinds |= declared & effects.binds
            effects.binds |= {part.arg for part in ast.walk(function.args) if isinstance(part, ast.arg)}
            effects.binds -= declared
            self._of_functions[name] = effects
        return self._of_functions[name]

    def reads(self, node: ast.AST) -> set[str]:
        """The names that it mentions, and those that the file's functions among them do."""
        found, waiting = set[str](), [node]
        while waiting:
            new = mentions(waiting.pop()) - found
            found |= new
            waiting += [self.functions[name] for name in new if name in self.functions]
        return found


def _held(value: ast.AST) -> Iterator[str]:
    """The names whose objects, or parts of them, the value may be or contain."""
    if isinstance(value, ast.Call):
        verb = last_name(value.func)
        if verb in ("get", "setdefault", "values", "items", "vars", "getattr", "enumerate", "zip") or (
            verb.startswith("add_")  # an argument group is a part of its parser
        ):
            yield root_name(value)
        elif verb == "dict" or verb[:1].isupper():
            for argument in (*value.args, *(keyword.value for keyword in value.keywords)):
                yield from _held(argument)
    elif isinstance(value, (ast.List, ast.Tuple, ast.Dict, ast.IfExp, ast.BoolOp)):
        for child in ast.iter_child_nodes(value):
            yield from _held(child)
    else:
        yield root_name(value)


class Parts:
    """Which names lead to the same objects, so that a change through one is a change of the others."""

    def __init__(self) -> None:
        self._within: dict[str, set[str]] = {}
        self._holders: dict[str, set[str]] = {}

    def add(self, node: ast.AST) -> None:
        if isinstance(node, (ast.Assign, ast.For)):
            value, targets = (
                (node.value, node.targets) if isinstance(node, ast.Assign) else (node.iter, [node.target])
            )
            is_new = isinstance(value, ast.Call) and last_name(value.func)[:1].isupper()
            for other in filter(None, _held(value)):
                for target in (inner for outer in targets for inner in getattr(outer, "elts", [outer])):
                    self._holders.setdefault(other, set()).add(root_name(target))
                    if isinstance(target, ast.Name) and not is_new:
                        self._within.setdefault(target.id, set()).add(other)

    def spread(self, changed: set[str]) -> set[str]:
        found = set(changed)
        for links in (self._within, self._holders):
            while new := {other for name in found for other in links.get(name, ())} - found:
                found |= new
        return found - {""}
