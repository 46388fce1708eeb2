"""`floplens doctor`: tries each part of the set-up in turn, and says how to mend what is broken."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import NamedTuple

from floplens.api.session import Session, locate
from floplens.config import settings
from floplens.hardware import local
from floplens.pool.workers import Unusable, forks
from floplens.render import wording
from floplens.version import OLDEST_TORCH, __version__

OK, NOTE, BROKEN = "ok", "note", "BROKEN"
_PROBE = "from torch import nn\n\n\nclass Probe(nn.Linear):\n    pass\n"


class Check(NamedTuple):
    state: str
    subject: str
    finding: str
    remedy: str = ""


def _install(requirement: str) -> str:
    return f'Run: "{sys.executable}" -m pip install "{requirement}"'


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _libraries() -> Iterator[Check]:
    for package, requirement, use in (("rich", "rich>=13", "profile"), ("pygls", "pygls>=2.1.1,<3", "serve")):
        found = _version(package)
        if found is None or (package == "pygls" and not found.startswith("2.")):
            problem = f"{found or 'not installed'}; 'floplens {use}' needs {requirement}"
            yield Check(BROKEN, package, problem, _install(requirement))
        else:
            yield Check(OK, package, found)


def _counting(session: Session, folder: str) -> Check:
    path = os.path.join(folder, "probe.py")
    with open(path, "w", encoding="utf-8") as file:
        file.write(_PROBE)
    try:
        (model,) = session.profile(path, "Probe(64, 32)", "torch.randn(8, 64)", target="h100")._models
    except Unusable as error:
        remedy = _install("torch>=" + ".".join(map(str, OLDEST_TORCH)))
        return Check(BROKEN, "torch", str(error), f"{remedy}, or use the interpreter that has your torch")
    if model.figures is None or not model.ok or model.figures.total.macs != 8 * 64 * 32:
        problem = wording.failure(model) or "the count of a linear layer is wrong"
        return Check(BROKEN, "torch", problem, "docs/limits.md lists the versions that are tested")
    way = "forked from a warm process" if forks() else "kept across counts"
    return Check(OK, "torch", f"{_version('torch')}, counting works, with workers {way}")


def _measuring(session: Session, folder: str) -> Check:
    gpu, path = local.gpu(), os.path.join(folder, "probe.py")
    (model,) = session.profile(
        path, "Probe(64, 32)", "torch.randn(8, 64)", target="h100", measure=True
    )._models
    if model.measurement is None:
        return Check(BROKEN, "Profile", wording.failure(model), "The setting `device` chooses another device")
    device = model.measurement.device
    if gpu is not None and gpu.name.split()[-1] not in device:
        remedy = "Install a build of torch for it, and check CUDA_VISIBLE_DEVICES"
        return Check(NOTE, "Profile", f"measures on {device}, since torch cannot use the {gpu.name}", remedy)
    return Check(OK, "Profile", f"measures on {device}")


def _project(session: Session, source: str | None) -> Iterator[Check]:
    try:
        path = locate(source) if source else os.path.abspath("any.py")
        mistakes = settings.for_file(path).mistakes
        yield from (Check(BROKEN, "Settings", str(mistake)) for mistake in mistakes)
        if not mistakes:
            yield Check(OK, "Settings", "no mistake")
        models = session.profile(path)._models if source and not mistakes else None
    except (OSError, ValueError) as error:
        yield Check(BROKEN, "Source", str(error))
        return
    if models == []:
        yield Check(NOTE, "Source", "it defines no nn.Module class")
    for model in models or ():
        scenario, failure = model.result.scenario, model.result.failure
        if failure is None:
            yield Check(OK, model.result.name, f"{scenario.expression()} ({scenario.label})")
        else:
            remedy = f"Correct our guess in a comment above the class: {scenario.comment_lines()[0]}"
            yield Check(BROKEN, model.result.name, wording.failure(model), remedy * failure.ours)


def _checks(source: str | None) -> Iterator[Check]:
    yield Check(OK, "FlopLens", f"{__version__}, in {os.path.dirname(__file__)}")
    yield Check(OK, "Python", f"{sys.version.split()[0]}, {sys.executable}")
    yield from _libraries()
    if shutil.which("git") is None:
        yield Check(NOTE, "git", "not on PATH, so there is no comparison with a revision")
    try:
        scratch = tempfile.TemporaryDirectory(prefix="floplens-")
    except OSError as error:
        yield Check(BROKEN, "Scratch", str(error), "Set TMPDIR to a folder that you can write to")
        return
    with scratch as folder, Session() as session:
        yield (counting := _counting(session, folder))
        if counting.state == OK:
            yield _measuring(session, folder)
            yield from _project(session, source)


def examine(source: str | None, say: Callable[[str], object]) -> bool:
    """Returns whether nothing is broken."""
    states = set()
    for state, subject, finding, remedy in _checks(source):
        states.add(state)
        say(wording.printable(f"{state:<7}{subject:<10} {finding}" + f"\n{'':<18}{remedy}" * bool(remedy)))
    return BROKEN not in states
