"""`floplens diff`: a source or a dry run at two revisions, or saved reports."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from floplens.api.session import Session, locate
from floplens.compare import doubts, git, snapshots
from floplens.compare.changes import Comparison, Side, side, side_of, sides_of_run
from floplens.compare.earlier import Earlier
from floplens.config import settings
from floplens.render.document import SCHEMA
from floplens.source import commands, project, text
from floplens.source.outline import outline

_OF_RUNS = ("target", "timeout_s")


def _is_report(name: str) -> bool:
    return name.lower().endswith(".json")


def _saved(path: str) -> list[Side]:
    try:
        with open(path, "rb") as file:
            report = json.load(file)
        if report["schema"] > SCHEMA:
            raise ValueError("it was saved by a newer FlopLens")
        sides = sides_of_run(report["run"]) if "run" in report else list(map(side, report["models"]))
        figures = [number for each in sides for number in each.totals.values()]
        figures += [n for each in sides for node in each.nodes for n in (node.params, node.flops)]
        if not all(isinstance(number, (int, float)) for number in figures):
            raise ValueError("one of its figures is not a number")
        return sides
    except (OSError, ValueError) as error:
        raise ValueError(f"the report {path} cannot be read: {error}") from None
    except (LookupError, TypeError):
        raise ValueError(f"{path} is not a report of 'floplens profile --json'") from None


def _by_name(before: Sequence[Side], after: Sequence[Side]) -> list[Comparison]:
    """A model with a new name is taken for one whose name is gone."""
    left, paired = list(before), dict[int, Side]()
    for fields in (("name", "model"), ("name",), ()):
        for at, now in enumerate(after):
            same = (old for old in left if all(getattr(old, key) == getattr(now, key) for key in fields))
            if at not in paired and (earlier := next(same, None)) is not None:
                paired[at], left = earlier, [old for old in left if old is not earlier]
    return [Comparison(paired.get(at), now) for at, now in enumerate(after)]


def _of_source(
    session: Session, source: str, before: str, after: str | None, options: Mapping[str, Any]
) -> list[Comparison]:
    path = text.canonical(source) if after and source.endswith((".py", ".ipynb")) else locate(source)
    folder, pool = snapshots.reach(project.home_of(path)), session._pool
    saved = _saved(before) if _is_report(before) else None
    commit = None if saved is not None else git.commit(path, before)
    later = None if after is None else git.commit(path, after)
    now = later and snapshots.of_commit(later, folder, pool.scratch(), path)
    counted = path if now is None else now.path_of(path)
    if counted is None:
        raise ValueError(f"there is no file {source} in {after}")
    asked = [
        (wanted, model)
        for wanted in options["model"] or [None]
        for model in session.profile(counted, **{**options, "model": wanted})._models
    ]
    if commit is None:
        return _by_name(saved or (), [side_of(model) for _, model in asked])
    if not any(model.ok for _, model in asked):
        return [Comparison(None, side_of(model)) for _, model in asked]
    old, today = (
        snapshots.of_commit(commit, folder, pool.scratch(), path),
        outline(counted, text.read(counted), {}),
    )
    changed = {
        file: (old.path_of(file) or "", (now.path_of(file) or "") if now else file)
        for file in commit.changed_since(later)
    }
    earlier = Earlier(
        lambda file: old.path_of(file.replace(now.folder, now.top, 1) if now else file),
        dict(pair for file, pair in changed.items() if file.endswith(".py") and file != path),
    )
    comparisons = []
    for at, (wanted, model) in enumerate(asked):
        position = 0 if wanted else sum(other.result.anchor == model.result.anchor for _, other in asked[:at])
        picked = "(" in (wanted or "")
        was = (
            earlier.model(today, model, position, picked, lambda count: count.run(pool)) if model.ok else None
        )
        comparison = Comparison(side_of(was) if was else None, side_of(model))
        doubt = doubts.missed(today, model, comparison.differs, changed, earlier.opened) if was else None
        comparisons.append(Comparison(comparison.before, comparison.after, doubt))
    return comparisons


def _of_run(
    session: Session, command: str, before: str, after: str | None, options: Mapping[str, Any]
) -> list[Comparison]:
    """Each revision runs in a copy of the repository, and so with its own configs and named runs."""
    words, here = commands.split(command), text.canonical(os.getcwd())
    if given := [name for name, value in options.items() if value is not None and name not in _OF_RUNS]:
        raise ValueError(f"a script chooses its own {given[0]}, so --{given[0]} does not apply to a run")
    path = settings.for_run(words, here, {})[0].path

    def sides(revision: str | None) -> list[Side]:
        folder = here
        if revision is not None:
            commit = git.commit(path, revision)
            copy = snapshots.of_commit(commit, commit.top, session._pool.scratch(), path)
            folder = copy.path_of(here) or ""
            try:
                is_there = bool(folder) and project.is_within(
                    settings.for_run(words, folder, {})[0].path, copy.folder
                )
            except ValueError:
                is_there = False
            if not is_there:
                if os.path.isabs(commands.parse(words).script):
                    raise ValueError("name the script by a relative path, so that each revision runs its own")
                return []
        return sides_of_run(
            session.run(words, folder, **{name: options[name] for name in _OF_RUNS}).to_dict()["run"]
        )

    if not (now := sides(after)):
        raise ValueError(f"there is no such run in {after}")
    earlier = _saved(before) if _is_report(before) else sides(before)
    failed = next((each for each in earlier if each.error), None)
    return [
        Comparison(failed or next((old for old in earlier if old.name == each.name), None), each)
        for each in now
    ]


def compare(
    names: Sequence[str], options: Mapping[str, Any], is_run: bool = False
) -> tuple[str, list[Comparison]]:
    """`names` are two reports, or a source or a command and up to two revisions. Names the earlier too."""
    first, *rest = names
    if _is_report(first) and not is_run:
        if len(rest) != 1 or not _is_report(rest[0]):
            raise ValueError("give two saved reports, or the source first and then one")
        if any(value is not None for value in options.values()):
            raise ValueError("saved reports are compared as they are, so the options of a count do not apply")
        return os.path.basename(first), _by_name(_saved(first), _saved(rest[0]))
    if len(rest) == 1 and ".." in rest[0] and not _is_report(rest[0]):
        start, dots, end = rest[0].partition("..." if "..." in rest[0] else "..")
        rest = [rest[0] if dots == "..." else start or "HEAD", end or "HEAD"]
    if len(rest) > 2:
        raise ValueError("give a source and at most two revisions")
    before, after = rest[0] if rest else "HEAD", rest[1] if len(rest) == 2 else None
    try:
        with Session() as session:
            comparisons = (_of_run if is_run else _of_source)(session, first, before, after, options)
            return before.partition("...")[0] or "HEAD", comparisons
    except OSError as error:
        raise ValueError(str(error)) from None
