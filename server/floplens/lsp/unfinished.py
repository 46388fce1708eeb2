"""Tells a model that is still being written from one that has a mistake."""

import ast
from collections.abc import Callable, Collection

from floplens.protocol.results import Result
from floplens.source import text
from floplens.source.classes import class_nodes
from floplens.source.outline import Outline
from floplens.source.relations import Relations

_MISSING_NAMES = ("NameError", "UnboundLocalError", "AttributeError", "TypeError")


def _gives_nothing(cls: ast.ClassDef, method: str) -> bool:
    methods = {node.name: node for node in cls.body if isinstance(node, ast.FunctionDef)}
    if method not in methods:
        return methods.keys() <= {"__init__"} and [text.last_name(base) for base in cls.bases] == ["Module"]
    return not any(isinstance(node, ast.Return) and node.value for node in ast.walk(methods[method]))


def is_unfinished(result: Result, source: Outline, saved: Callable[[], Collection[str]]) -> bool:
    """`saved` gives the file's classes on disk. Any other may use names that it has yet to get."""
    tree, failure = text.parse(source.text, source.home.path), result.failure
    nodes = dict(class_nodes(tree.body))
    if result.anchor in nodes and _gives_nothing(nodes[result.anchor], result.scenario.method):
        return True
    if failure is None or not result.anchor:
        return False
    parts = {result.anchor, *Relations(tree, source.classes).reach(result.anchor)}
    parts &= nodes.keys() & {cls.name for cls in source.classes}
    if failure.exception in _MISSING_NAMES and not parts <= set(saved()):
        return True
    lacks_output = failure.exception in (*_MISSING_NAMES, "NotImplementedError")
    return lacks_output and any(_gives_nothing(nodes[name], "forward") for name in parts - {result.anchor})
