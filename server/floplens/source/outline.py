"""All that can be read from one file before any of it runs."""

import ast
import os
import re
from typing import NamedTuple

from floplens.source import classes, comments, launches, project, text
from floplens.source.classes import Definition
from floplens.source.comments import Comments
from floplens.source.project import Home
from floplens.source.scenario import FOUND, Scenario


class Outline(NamedTuple):
    home: Home
    text: str
    classes: list[Definition]
    factories: list[Definition]
    """Those that need no arguments, or have a scenario; and in a file without classes, variables."""
    comments: Comments
    is_script: bool = False

    def scenario_of(self, factory: str) -> Scenario:
        is_function = re.search(rf"^\s*def {factory}\b", self.text, re.MULTILINE)
        return Scenario(f"{factory}()" if is_function else factory, origin=FOUND)


def _packages_above(path: str, node: ast.stmt) -> int:
    """How many of the file's folders must be packages for that statement to work."""
    if isinstance(node, ast.ImportFrom) and node.level:
        return node.level
    names = [node.module or ""] if isinstance(node, ast.ImportFrom) else []
    names += [each.name for each in node.names] if isinstance(node, ast.Import) else []
    folder = os.path.dirname(path)
    own = os.path.basename(folder)
    is_shadowed = os.path.isfile(os.path.join(folder, f"{own}.py"))
    return int(is_shadowed and any(name.startswith(f"{own}.") for name in names))


def outline(path: str, source: str, buffers: text.Buffers, workspace: str | None = None) -> Outline:
    """Raises SyntaxError."""
    tree = text.parse(source, path)
    statements = list(classes.top_level(tree.body))
    levels = max((_packages_above(path, node) for node in statements), default=0)
    home = project.home_of(path, workspace, levels)
    written = comments.read(source, tree)
    with_scenario = {name for name, _ in written.scenarios}
    found = classes.module_classes(tree, home, buffers, with_scenario)
    building = classes.factories(tree, found)
    factories = [
        classes.definition(node.name, node)
        for node in statements
        if isinstance(node, ast.FunctionDef)
        and (node.name in with_scenario or (node.name in building and classes.needs_no_arguments(node)))
    ]
    factories += [each for each in classes.library_models(tree) if not found and each not in factories]
    return Outline(home, source, found, factories, written, launches.is_script(source, tree))
