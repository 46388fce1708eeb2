"""How the author builds and calls a class: in its file, the project, tests, docstrings and the README."""

import ast
import doctest
import os
import re
import sys
import textwrap
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from statistics import mode
from typing import NamedTuple

from floplens.source import project, text
from floplens.source.classes import Imported, method, names_in, needs_no_arguments, top_level
from floplens.source.inlining import HOLE, Inliner, Vantage, calls_in, imports_in, unmoved
from floplens.source.preparation import Preparation
from floplens.source.project import Home
from floplens.source.scenario import Source, arguments_text
from floplens.source.text import dotted

MAX_FILES_PARSED = 40
"""For each class that is looked for."""

# From the most trusted to the least.
IN_FILE, IN_FUNCTION, IN_PROJECT, IN_DOCS, IN_TESTS = range(5)

_FENCE = re.compile(r"```[^\n`]*\n(.*?)```", re.DOTALL)
_CONFIG_PATH = re.compile(
    r"(config|cfg|hparams|hyper|options|params|settings|defaults).*\.py$|\.(json|ya?ml)$", re.IGNORECASE
)
_FIELD = re.compile(r"\b(?:args|opt|cfg|config|hparams)\.(\w+ = [-\d\[(].*)")
_VALUE = r"""(\[[-\d.,\s\[\]]*\]|\([-\d.,\s]*\)|[-\w.]+|"[^"\n]*"|'[^'\n]*')(?=[ \t]*([,)}#\n]|$))"""
_NEAR = 400
"""Characters, which is about a section of a config file."""


class Use(NamedTuple):
    model: str
    """A call. An argument that could not be followed contains HOLE."""
    inputs: list[str]
    rank: int
    sources: Sequence[Source] = ()
    steps: Sequence[Source] = ()
    """What the script then does to the model, as code that may contain HOLE."""
    autocast: Source | None = None
    precision: str | None = None
    sizes: Mapping[str, Sequence[int]] = {}
    """What a script that was followed says of its samples."""
    arguments: Mapping[str, str] = {}
    """Those of `forward` that are known, where its whole input is not."""
    doubt: Source | None = None
    """Why this may not be the variant that the script builds."""


NO_USE = Use("", [], IN_TESTS)


class Owner(NamedTuple):
    """A class in another file that builds the one asked about."""

    path: str
    name: str


def _examples(document: str) -> Iterator[ast.Module]:
    """The code in a docstring or a Markdown page."""
    blocks = [textwrap.dedent(block) for block in _FENCE.findall(document)]
    if ">>>" in document:
        try:
            blocks.append(
                "".join(e.source for e in doctest.DocTestParser().get_examples(document.replace("```", "\n")))
            )
        except ValueError:
            blocks += ["\n".join(re.findall(r">>> (.*)", document))]
    for block in blocks:
        try:
            yield text.parse(block, "<example>")
        except SyntaxError:
            continue


class Evidence:
    def __init__(
        self,
        home: Home,
        buffers: text.Buffers,
        module_name: Callable[[str], str],
        mentioning: Callable[[str], Mapping[str, str]],
    ) -> None:
        """`mentioning` gives the text of each project file that has a word."""
        self._mentioning = mentioning
        self.home = home
        self.buffers = buffers
        self.module_name = module_name
        self.tree = text.parse_file(home.path, buffers) or ast.Module([], [])
        self.sources_of_inputs: dict[str, list[Source]] = {}
        self._defined = {name for node in top_level(self.tree.body) if (name := getattr(node, "name", None))}

        self._imported = names_in(self.tree.body).imports.keys()

    def _project(self, *words: str) -> dict[str, str]:
        found = (item for word in words for item in self._mentioning(word).items())
        return {path: source for path, source in found if path != self.home.path}

    def _trees_naming(self, names: Collection[str]) -> Iterator[tuple[str, ast.Module]]:
        pattern = re.compile(rf"(?<!class )\b(?:{'|'.join(map(re.escape, names))})\b")
        naming = ((path, source) for path, source in self._project(*names).items() if pattern.search(source))
        for path, source in islice(naming, MAX_FILES_PARSED):
            if path.endswith(".md"):
                yield from ((path, tree) for tree in _examples(source))
            elif path.endswith(".py") and (tree := text.parse_file(path, self.buffers)):
                yield path, tree

    def _sources(self, path: str, tree: ast.Module, lines: Collection[int]) -> list[Source]:
        """The lines of an example count from its own start, and so are looked for by their text."""
        content = text.read(path, self.buffers).split("\n")
        if path.endswith(".md") or tree is not text.parse_file(path, self.buffers):
            starts = [ast.unparse(node).partition("(")[0] + "(" for node in tree.body if node.lineno in lines]
            lines = [at for at, line in enumerate(content, 1) if any(start in line for start in starts)][:1]
        return [Source(path, line, content[line - 1].strip()) for line in lines]

    def _leads_here(self, importer: str, source: Imported, name: str, depth: int = 0) -> bool:
        """Whether importing `name` from that module gives the source's own."""
        folders = [os.path.dirname(importer), *self.home.first, *self.home.last]
        path = project.find_import(importer, source.module, source.level, folders)
        if path == self.home.path or path is None or depth > 3:
            return path == self.home.path
        tree = text.parse_file(path, self.buffers)
        if tree is None or any(getattr(node, "name", None) == name for node in tree.body):
            return False
        names = names_in(tree.body)
        return any(
            self._leads_here(path, s, name, depth + 1) for s in names.imports.get(name) or names.stars[:60]
        )

    def _own_name(self, callee: str, path: str, tree: ast.Module, names: Collection[str]) -> str | None:
        """The source's name for what another file calls `callee`, with what follows it."""
        known = imports_in(tree)
        head, *rest = callee.split(".")
        for source in known.imports.get(head, ()):
            parts = [*filter(None, [source.name]), *rest]
            at = next((at for at, part in enumerate(parts) if part in names), None)
            if at is not None:
                module = ".".join(filter(None, [source.module, *parts[:at]]))
                if self._leads_here(path, Imported(module, source.level, ""), parts[at]):
                    return ".".join(parts[at:])
        if (
            head in names
            and head not in known.imports
            and not any(getattr(n, "name", None) == head for n in tree.body)
        ) and (
            (path.endswith(".md") and not known.stars)
            or any(self._leads_here(path, s, head) for s in known.stars)
        ):
            return callee
        return None

    def _inliner(self, path: str, tree: ast.Module) -> Inliner:
        def name_import(source: Imported) -> str:
            if source.name in self._defined and (
                path == self.home.path or self._leads_here(path, source, source.name)
            ):
                return source.name
            module, top = source.module, source.module.partition(".")[0]
            if source.level or not (top == "torch" or top in sys.stdlib_module_names):
                folders = [os.path.dirname(path), *self.home.first, *self.home.last]
                found = project.find_import(path, module, source.level, folders)
                inner = source.name and project.find_import(
                    path, f"{module}.{source.name}".lstrip("."), source.level, folders
                )
                if inner and not (found and source.name in text.read(found, self.buffers)):
                    return f"import_module({self.module_name(inner)!r})"
                module = self.module_name(found) if found else module
            prefix = (
                module
                if top == "torch" or (top == module and top in sys.stdlib_module_names)
                else f"import_module({module!r})"
            )
            return f"{prefix}.{source.name}" if source.name else prefix

        def name_global(name: str) -> str | None:
            if tree is self.tree:
                return name
            if path.endswith(".md") or path == self.home.path:
                return None
            return f"import_module({self.module_name(path)!r}).{name}"

        inliner = Inliner(tree, name_global, name_import)
        if tree is self.tree:
            inliner.replacements = {name: name for name in self._imported}
        return inliner

    def _uses_in(
        self, path: str, tree: ast.Module, names: Collection[str], rank: int, values: Mapping[str, str] = {}
    ) -> Iterator[Use]:
        for call, function, cls in calls_in(tree):
            callee = dotted(call.func)
            if not callee or (cls is not None and method(cls, "forward")):
                continue
            if tree is self.tree and function and function.name in names and needs_no_arguments(function):
                continue  # such a factory is itself the better way to build it
            if path == self.home.path:
                own = (
                    callee
                    if callee.partition(".")[0] in names and not (function and function.name == callee)
                    else None
                )
            else:
                possible = set(callee.split(".")) & set(names) or callee[:1].isupper()
                own = self._own_name(callee, path, tree, names) if possible else None
            if own is None or own.endswith(("__init__", "apply", "forward")):
                continue
            inliner, vantage = self._inliner(path, tree), Vantage(tree, function, call.lineno)
            inliner.replacements.update(values)
            built = inliner.inline(ast.Call(ast.Name(HOLE, ast.Load()), call.args, call.keywords), vantage)
            assert isinstance(built, ast.Call)
            lines = list(dict.fromkeys([call.lineno, *inliner.followed]))
            prepared = Preparation(call, inliner, vantage)
            steps = [Source(path, *step) for step in prepared.steps]
            region = prepared.autocast()
            inputs = list(self._inputs(path, call, prepared.variable, inliner, vantage))
            nested = rank == IN_FILE and function is not None and not inputs
            lines += [step.line for step in steps] + ([region[0]] if region else [])
            yield Use(
                f"{own}({arguments_text(built)})",
                inputs,
                IN_FUNCTION if nested else rank,
                self._sources(path, tree, dict.fromkeys(lines)),
                steps,
                region and Source(path, *region),
            )

    def _inputs(
        self, path: str, built: ast.Call, variable: str | None, inliner: Inliner, vantage: Vantage
    ) -> Iterator[str]:
        """The arguments with which that model is then called, where all of them can be followed."""
        for call, function, _ in calls_in(vantage.tree):
            # A test builds it as `self.model` in one method, and calls it in others.
            shared = variable is not None and variable.startswith("self.")
            if (function is not vantage.function and not shared) or call.lineno < built.lineno:
                continue
            here, callee = Vantage(vantage.tree, function, call.lineno), unmoved(call.func)
            found, inliner.followed = None, {call.lineno: None}
            if callee is built or (variable and dotted(callee) in (variable, f"{variable}.forward")):
                arguments = inliner.inline(
                    ast.Call(ast.Name("print", ast.Load()), call.args, call.keywords), here
                )
                found = arguments_text(arguments) if isinstance(arguments, ast.Call) else None
            if (
                found
                and HOLE not in found
                and "torch." in found
                and "load" not in found
                and "Dataset" not in found
            ):
                self.sources_of_inputs.setdefault(found, self._sources(path, vantage.tree, inliner.followed))
                yield found

    def in_file(self, names: Collection[str]) -> list[Use]:
        uses = list(self._uses_in(self.home.path, self.tree, names, IN_FILE))
        for node in (self.tree, *self.tree.body):
            if isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef)):
                document = ast.get_docstring(node) or ""
                for tree in _examples(document) if any(f"{name}(" in document for name in names) else ():
                    uses += self._uses_in(self.home.path, tree, names, IN_DOCS)
        return uses

    def at(self, sources: Sequence[Source], names: Collection[str], values: Mapping[str, str]) -> Use | None:
        """The call on one of those lines of a script that was followed, and there had those values."""
        for path in dict.fromkeys(source.file for source in sources):
            tree = text.parse_file(path, self.buffers) or ast.Module([], [])
            for use in self._uses_in(path, tree, names, IN_PROJECT, values):
                if use.sources and use.sources[0] in sources:
                    return use
        return None

    def in_project(self, names: Collection[str]) -> list[Use]:
        uses: list[Use] = []
        for path, tree in self._trees_naming(names):
            test = project.TEST_PATH.search(os.path.relpath(path, self.home.root))
            uses += self._uses_in(
                path, tree, names, IN_DOCS if path.endswith(".md") else IN_TESTS if test else IN_PROJECT
            )
        return uses

    def owners(self, name: str) -> list[Owner]:
        found: dict[Owner, None] = {}
        for path, tree in self._trees_naming([name]):
            for call, _, cls in calls_in(tree) if path.endswith(".py") else ():
                callee = dotted(call.func)
                if cls is not None and method(cls, "forward") and name in callee.split("."):
                    if self._own_name(callee, path, tree, [name]) and not project.TEST_PATH.search(
                        os.path.relpath(path, self.home.root)
                    ):
                        found[Owner(path, cls.name)] = None
        return list(found)

    def _configurations(self, name: str) -> str:
        """The text of the project's files of settings that have the name, the nearest first."""
        files = self._project(name).items()
        chosen = [
            source
            for path, source in files
            if not path.endswith(".md") and _CONFIG_PATH.search(os.path.relpath(path, self.home.root))
        ]
        fields = (line for path, source in files if path.endswith(".py") for line in _FIELD.findall(source))
        return "\n".join([*chosen[:40], *fields])

    def configured(self, name: str, beside: Collection[str]) -> tuple[list[str], int]:
        """The literal that config files, or assignments to a config's field, give that name.

        It is the commonest of those that stand near the most of the other names; also gives how many that is.
        """
        entry = rf"""(?<![\w-])["']?{re.escape(name)}["']?[ \t]*[:=][ \t]*{_VALUE}"""
        settings, found = self._configurations(name), defaultdict(list)
        for match in islice(re.finditer(entry, settings, re.IGNORECASE), 200):
            with suppress(ValueError, SyntaxError):
                plain = re.sub(r"""^["'](\d+|true|false)["']$""", r"\1", match[1], flags=re.IGNORECASE)
                value = repr(ast.literal_eval({"true": "True", "false": "False"}.get(plain.lower(), plain)))
                near = set(re.findall(r"\w+", settings[max(match.start() - _NEAR, 0) : match.end() + _NEAR]))
                found[len(near.intersection(beside) - {name})].append(value)
        return ([mode(found[max(found)])], max(found)) if found else ([], 0)
