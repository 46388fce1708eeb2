"""The scenarios that the user has given for a file, from comments and from `pyproject.toml`."""

from floplens.config.settings import Settings
from floplens.source.outline import Outline
from floplens.source.scenario import Task


def given(outline: Outline, settings: Settings) -> tuple[Outline, list[Task]]:
    """Comments come first. The outline comes back with the classes that `pyproject.toml` switches off."""
    stored = [entry for entry in settings.scenarios if entry.path == outline.home.path]
    off = outline.comments.off | {entry.owner for entry in stored if entry.scenario is None}
    tasks = [
        *outline.comments.scenarios,
        *((entry.owner, entry.scenario) for entry in stored if entry.scenario),
    ]
    return outline._replace(comments=outline.comments._replace(off=off)), [
        (owner, scenario) for owner, scenario in tasks if owner not in off
    ]
