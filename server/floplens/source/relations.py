"""Which of a file's definitions use which: the order in which to try classes, and who can build them."""

import ast
from collections.abc import Sequence
from functools import cached_property

from floplens.source.classes import (
    Definition,
    class_nodes,
    factories,
    mentions,
    needs_no_arguments,
    top_level,
)
from floplens.source.inlining import is_literal
from floplens.source.text import dotted


class Relations:
    def __init__(self, tree: ast.Module, classes: Sequence[Definition]) -> None:
        self.tree = tree
        self.classes = [cls.name for cls in classes]
        self.builds = {name: cls for name, (_, cls) in factories(tree, classes).items()}
        """The class that each factory returns."""
        self.nodes: dict[str, ast.stmt] = dict(class_nodes(tree.body))
        for node in top_level(tree.body):
            if isinstance(node, ast.FunctionDef):
                self.nodes[node.name] = node
            elif isinstance(node, (ast.Assign, ast.AnnAssign)):
                self.nodes.setdefault(
                    dotted(node.targets[0] if isinstance(node, ast.Assign) else node.target), node
                )

    @cached_property
    def _mentions(self) -> dict[str, set[str]]:
        return {
            name: (mentions(node) & self.nodes.keys())
            | {inner for inner in self.classes if inner.startswith(f"{name}.")}
            for name, node in self.nodes.items()
        }

    def reach(self, name: str, through_classes: bool = True) -> set[str]:
        """All that it mentions, directly or not."""
        seen, waiting = set[str](), [name]
        while waiting:
            for other in self._mentions.get(waiting.pop(), set()) - seen:
                seen.add(other)
                if through_classes or other not in self.classes:
                    waiting.append(other)
        return seen - {name}

    def factories_of(self, cls: str) -> list[str]:
        """The public ones first."""
        return sorted(
            (name for name, built in self.builds.items() if built == cls),
            key=lambda name: name.startswith("_"),
        )

    def is_ready(self, factory: str) -> bool:
        node = self.nodes[factory]
        return isinstance(node, ast.FunctionDef) and needs_no_arguments(node)

    def factories_containing(self, cls: str) -> list[str]:
        """Those that build another class and name this one, then those that only reach it."""
        ready = [name for name, built in self.builds.items() if built != cls and self.is_ready(name)]
        own = {
            name: len(self.reach(name, through_classes=False))
            for name in ready
            if cls in self.reach(name, False)
        }
        return sorted(own, key=lambda name: cls not in self._mentions[name])

    @cached_property
    def _nesting(self) -> dict[str, tuple[int, int]]:
        """For each class, how many others use it and, negated, how many it uses."""
        inside = {name: self.reach(name) & set(self.classes) for name in self.classes}
        for factory, built in self.builds.items():
            inside[built] |= (self.reach(factory, through_classes=False) & set(self.classes)) - {
                *self.builds.values()
            }
        return {
            name: (sum(name in inner for other, inner in inside.items() if other != name), -len(inside[name]))
            for name in self.classes
        }

    def roots_first(self) -> list[str]:
        return sorted(self.classes, key=self._nesting.__getitem__)

    def roots(self) -> list[str]:
        return [name for name in self.classes if not self._nesting[name][0]] or self.roots_first()[:1]

    def defaults(self) -> dict[str, str]:
        """The first literal that the file gives each name, as a constant, a default or a keyword."""
        found: dict[str, str] = {}

        def offer(name: str | None, value: ast.expr | None) -> None:
            if (
                name
                and value is not None
                and is_literal(value)
                and ast.unparse(value) not in ("None", "0", "-1", "[]", "{}")
            ):
                found.setdefault(name.lower(), ast.unparse(value))

        scopes = [self.tree.body, *(node.body for _, node in class_nodes(self.tree.body))]
        for node in (node for body in scopes for node in top_level(body)):
            if isinstance(node, (ast.Assign, ast.AnnAssign)):
                offer(dotted(node.targets[0] if isinstance(node, ast.Assign) else node.target), node.value)
        for part in ast.walk(self.tree):
            if isinstance(part, ast.arguments):
                for argument, default in zip(part.args[::-1], part.defaults[::-1], strict=False):
                    offer(argument.arg, default)
        return found
