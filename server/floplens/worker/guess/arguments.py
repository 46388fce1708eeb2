"""A call of a constructor or a factory, with guesses for the arguments that nobody has given."""

import ast
import dataclasses
import inspect
import linecache
import re
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import SimpleNamespace

from torch import nn

from floplens.source import vocabulary
from floplens.source.inlining import HOLE, expression, is_literal
from floplens.source.text import dotted
from floplens.worker.guess.signatures import VARIADIC, signature_of
from floplens.worker.guess.usage import Path, Usage, usage_of
from floplens.worker.scenario.evaluation import Names
from floplens.worker.tracing.simulation import NeedsValues

_LAST_RESORTS = ["4", "64", "[64, 128, 256, 512]", "None", "False", "nn.Identity()"]


@dataclass
class Hints:
    """What the author's code says about names in general."""

    names: Names
    values: Callable[[str, Collection[str]], list[str]]
    """For a name, given the call's others: a constant, a default elsewhere, or a config's entry."""
    layers: list[str]
    """The source's own nn.Module classes, outermost first."""
    configs: list[str]
    build: Callable[[str], str | None]
    """How to build one of `layers`."""


def _similar(name: str, classes: list[str]) -> list[str]:
    word = name.replace("_", "").lower().removesuffix("cls").removesuffix("class")
    alike = [cls for cls in classes if word in cls.lower() or cls.lower() in word]
    return sorted(alike, key=lambda cls: abs(len(cls) - len(word)))


class Call:
    """A call whose guessed arguments are slots, each with values to choose from."""

    def __init__(self, hints: Hints, text: str, nesting: int = 0) -> None:
        node = expression(text)
        self.hints = hints
        self.nesting = nesting
        self.callee = ast.unparse(node.func if isinstance(node, ast.Call) else node)
        self.function, parameters = signature_of(hints.names.evaluate(self.callee))
        self.parameters = {
            parameter.name: parameter for parameter in parameters if parameter.kind not in VARIADIC
        }
        self.positional: list[str] = []
        self.given: dict[str, str] = {}
        self.slots: dict[Path, list[str]] = {}
        self.choice: dict[Path, int] = {}
        self.mappings: set[str] = set()
        self.authors: set[Path] = set()
        """Slots whose first value is the author's own."""
        self.incomplete = False
        """Some of the author's arguments could not be followed."""
        if isinstance(node, ast.Call):
            self._take(node)
        taken = list(self.parameters)[: len(self.positional)]
        spreads = any(text.startswith("*") for text in self.positional) or "**" in self.given
        for name, parameter in self.parameters.items():
            if parameter.default is parameter.empty and name not in {*self.given, *taken} and not spreads:
                self._open(name)

    def _value(self, node: ast.expr) -> str | None:
        """The argument's text, if it can be evaluated here. A computed plain value is written out."""
        text = ast.unparse(node)
        if HOLE in text:
            return None
        if is_literal(node):
            return text
        try:
            value = self.hints.names.evaluate(text.lstrip("*"))
        except (Exception, SystemExit, NeedsValues) as error:
            # A mistake inside a model that is passed along must show as one.
            own = isinstance(node, ast.Call) and dotted(node.func) in (
                *self.hints.layers,
                *self.hints.configs,
            )
            return (
                text
                if isinstance(error, NeedsValues) or (own and not isinstance(error, (OSError, ImportError)))
                else None
            )
        plain = type(value) in (int, bool, float, str, list, tuple, dict, type(None)) and text[0] != "*"
        return (
            repr(value)
            if plain
            and "(" in text
            and re.fullmatch(r"[^<]{1,300}", repr(value))
            and is_literal(expression(repr(value)))
            else text
        )

    def _take(self, call: ast.Call) -> None:
        order, by_name = list(self.parameters), False
        for position, node in enumerate(call.args):
            value = self._value(node) or self._mended(node)
            if value == "None" and position < len(order) and vocabulary.CONFIG.match(order[position]):
                value = None  # a global that the script fills in later
            by_name |= value is None
            if value is not None and not by_name:
                self.positional.append(value)
            elif value is not None and position < len(order):
                self.given[order[position]] = value
        self.incomplete |= by_name
        for keyword in call.keywords:
            value = self._value(keyword.value) or self._mended(keyword.value)
            if value is not None:
                self.given[keyword.arg or "**"] = value
            self.incomplete |= value is None and keyword.arg != "device"

    def _mended(self, node: ast.expr) -> str | None:
        """An argument that is itself a call, with its own unknown arguments guessed."""
        if not isinstance(node, ast.Call) or HOLE in ast.unparse(node.func) or self.nesting > 2:
            return None
        try:
            if not isinstance(self.hints.names.evaluate(ast.unparse(node.func)), type) or dotted(
                node.func
            ) in ("int", "list"):
                return None
            text = Call(self.hints, ast.unparse(node), self.nesting + 1).text()
        except (Exception, SystemExit):
            return None
        self.incomplete = True
        return text

    @property
    def guessed(self) -> bool:
        return self.incomplete or any(path not in self.authors or self.choice[path] for path in self.slots)

    @property
    def ours(self) -> list[str]:
        """The sizes and the parts that the author's code gives nowhere."""
        chosen = {path: options[self.choice[path]] for path, options in self.slots.items()}
        sizes = (
            (path[-1], value)
            for path, value in chosen.items()
            if re.fullmatch(r"[\d\s,()\[\]]+|nn\.(Identity|Linear)\(.*", value)
        )
        return [name for name, value in sizes if value not in self.hints.values(name, self.parameters)]

    @property
    def is_invented(self) -> bool:
        """The sizes of its data aside, more of its arguments are ours than the author's."""
        of_data = (3, vocabulary.USUAL_COUNT, vocabulary.USUAL_WORDS, vocabulary.USUAL_SIDE)
        own = [name for name in self.ours if vocabulary.size_for(name) not in of_data]
        given = len(self.positional) + sum(
            text not in ("{}", "SimpleNamespace()") for text in self.given.values()
        )
        return len(own) > given + len(self.slots) - len(self.ours)

    def _open(self, name: str) -> None:
        usage = usage_of(self.function, name, whole_class=True)
        classes = self._config_classes(name, usage)
        is_layer = vocabulary.LAYER.search(name) or usage.called
        if classes:
            self._add((name,), classes)
        elif (
            usage.keys
            or (vocabulary.CONFIG.match(name) and not usage.items)
            or (usage.attributes and not is_layer)
        ):
            self.mappings |= {name} if usage.keys else set()
            paths = dict.fromkeys(usage.keys or usage.attributes)
            self.given[name] = "{}" if usage.keys else "SimpleNamespace()"
            for path in paths:
                if not any(other[: len(path)] == path != other for other in paths):
                    self._add_field((name, *path))
        else:
            annotation = self.parameters[name].annotation
            self._add(
                (name,),
                self._options(name, usage, "" if annotation is inspect.Parameter.empty else str(annotation)),
            )

    def _add(self, path: Path, options: list[str]) -> None:
        self.slots[path], self.choice[path] = list(dict.fromkeys(options)), 0

    def _add_field(self, path: Path) -> None:
        usage = usage_of(self.function, ".".join(path), whole_class=True)
        self._add(
            path,
            ["(17,)", "(4, 84, 84)", "(3, 224, 224)"]
            if path[-1] == "shape"
            else self._options(path[-1], usage, ""),
        )

    def _config_classes(self, name: str, usage: Usage) -> list[str]:
        annotation = self.parameters[name].annotation
        candidates = re.findall(
            r"\w+", annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")
        )
        candidates = [
            c for c in candidates if vocabulary.CONFIG_CLASS.search(c) or dataclasses.is_dataclass(annotation)
        ]
        if vocabulary.CONFIG.match(name):
            declared = getattr(self.hints.names.evaluate(self.callee), "config_class", None)
            candidates += [declared.__name__] if isinstance(declared, type) else []
        if (
            isinstance(annotation, type)
            and issubclass(annotation, nn.Module)
            and annotation.__name__ not in self.hints.layers
        ):
            candidates += [annotation.__name__] * (not annotation.__module__.startswith("torch."))
        annotated = len(candidates)
        candidates += self.hints.configs if vocabulary.CONFIG.match(name) else []
        options: list[str] = []
        for position, candidate in enumerate(candidates if self.nesting < 2 else ()):
            try:
                call = Call(self.hints, candidate, self.nesting + 1)
                config = self.hints.names.evaluate(call.text())
            except (Exception, SystemExit):
                continue
            if position < annotated or sum(
                hasattr(config, path[0]) for path in usage.attributes
            ) >= 0.7 * len(usage.attributes):
                if not options and not call.guessed:
                    self.authors.add((name,))
                options.append(call.text())
        return options

    def _options(self, name: str, usage: Usage, annotation: str) -> list[str]:
        hints, size = (
            self.hints,
            vocabulary.size_for(name) or vocabulary.size_for(name.removesuffix("_list").removesuffix("s")),
        )
        options = hints.values(name, self.parameters)
        options += map(repr, usage.strings[:2])
        others = vocabulary.others_for(name)
        alike = [
            cls
            for cls in _similar(name, hints.layers) or re.findall(r"\w+", annotation)
            if cls in hints.layers and cls != self.callee
        ]
        if usage.builds or re.search(r"[Tt]ype\[", annotation):
            blocks = [
                cls
                for cls in hints.layers
                if re.search("block|bottle|layer", cls, re.IGNORECASE) and cls != self.callee
            ]
            options += [
                *(value for value in others if value.startswith("nn.") and "(" not in value),
                *alike[:2],
                *blocks[:2],
            ]
            convolutions = [cls for cls in hints.layers if "conv" in name and "conv" in cls.lower()]
            options += [*convolutions[:1], "nn.Conv2d", "nn.Linear", "nn.Identity"]
        elif (
            usage.called
            or "Module" in annotation
            or (vocabulary.LAYER.search(name) and (alike or size is None))
        ):
            options += [value for value in others if value.endswith(")")]
            # A wrapper's `model` is most likely the largest other model of its file.
            whole = (
                [cls for cls in hints.layers if cls != self.callee][:1]
                if name in ("model", "net", "network")
                else []
            )
            options += filter(None, map(hints.build, (alike or whole)[:1] if self.nesting == 0 else ()))
            options += ["nn.Identity()", f"nn.Linear({vocabulary.USUAL_WIDTH}, {vocabulary.USUAL_WIDTH})"]
        listed = bool(usage.items or re.search(r"list|tuple|sequence", annotation, re.IGNORECASE))
        lists = [] if size is None and not listed else self._lists(name, size or 64, usage)
        if "bool" in annotation or (usage.is_flag and size is None):
            options += ["False", "True"]
        options += lists if listed and not (others and others[0].startswith("(")) else []
        options += others
        if size is not None:
            options += [str(size), *lists[:1], *(str(other) for other in (64, 8, 2, 1) if other != size)]
        options += ["0.1", "1.0"] * ("float" in annotation) + ["None"] * usage.tested
        # As a count, False would get past an error by leaving the layers out.
        return options + [each for each in _LAST_RESORTS if each != "False" or size is None]

    @staticmethod
    def _lists(name: str, size: int, usage: Usage) -> list[str]:
        count = (
            usage.items if usage.exactly else 2 if vocabulary.IMAGE_SIDE.match(name) else max(usage.items, 4)
        )
        if vocabulary.IMAGE_SIDE.match(name) and usage.items == 3:
            return [f"(3, {size}, {size})"]
        growing = (
            [size * 2**step for step in range(count)]
            if 16 < size <= 64
            else [2 if size == 6 else size] * count
        )
        return [str(growing), str([size] * count), str([size] * max(usage.items, 2)), str([size] * 3)]

    def _nested(self, prefix: Path) -> str:
        if prefix in self.slots:
            return self.slots[prefix][self.choice[prefix]]
        fields = dict.fromkeys(path[len(prefix)] for path in self.slots if path[: len(prefix)] == prefix)
        if prefix[0] in self.mappings:
            return "{" + ", ".join(f"{name!r}: {self._nested((*prefix, name))}" for name in fields) + "}"
        return f"SimpleNamespace({', '.join(f'{name}={self._nested((*prefix, name))}' for name in fields)})"

    def text(self) -> str:
        named = {**self.given, **{path[0]: self._nested(path[:1]) for path in self.slots}}
        order = [*self.parameters, *named]
        keywords = [
            f"**{named[n]}" if n == "**" else f"{n}={named[n]}" for n in sorted(named, key=order.index)
        ]
        return f"{self.callee}({', '.join([*self.positional, *keywords])})"

    def learn(self, error: BaseException) -> bool:
        """Adds the field of a guessed config that the code missed."""
        missing = (
            getattr(error, "name", None) if isinstance(getattr(error, "obj", None), SimpleNamespace) else None
        )
        owners = [name for name, text in self.given.items() if text == "SimpleNamespace()"]
        if isinstance(error, KeyError) and self.mappings and error.args and isinstance(error.args[0], str):
            missing, owners = error.args[0], list(self.mappings)
        if not missing or not owners or (owners[0], missing) in self.slots:
            return False
        self._add((owners[0], missing), self._options(missing, Usage(), ""))
        return True

    def suspects(self, error: BaseException) -> list[Path]:
        """The slots to change, those named on the failing lines first. A default of None may be one."""
        lines = [
            "".join(linecache.getline(frame.f_code.co_filename, at) for at in (line - 1, line, line + 1))
            for frame, line in traceback.walk_tb(error.__traceback__)
        ]
        words = [set(re.findall(r"\w+", line)) for line in reversed(lines)]
        for name, parameter in self.parameters.items():
            unset = (
                name not in self.given
                and (name,) not in self.slots
                and name not in list(self.parameters)[: len(self.positional)]
            )
            if unset and repr(parameter.default) in ("None", "-1") and any(name in line for line in words):
                self._open(name)
                if (name,) in self.slots:
                    self._add((name,), [repr(parameter.default), *self.slots[name,]])
        ranks = {
            path: next((at for at, line in enumerate(words) if path[-1] in line), len(words))
            for path in self.slots
        }
        return sorted(self.slots, key=ranks.__getitem__)

    def equalise(self, width: int) -> None:
        """Gives every guessed width the same value, for layers whose sizes must agree."""
        for path, options in self.slots.items():
            if (
                options[self.choice[path]].isdigit()
                and vocabulary.size_for(path[-1]) in (3, 64, 128, 512, 2048)
                and "ker" not in path[-1]
            ):
                options.append(str(width))
                self.choice[path] = len(options) - 1
