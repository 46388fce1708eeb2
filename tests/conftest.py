import re
import shutil
import subprocess
import textwrap

import pytest

import floplens

HEADER = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n"


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    """Keeps calibrations out of the home folder, and tables from wrapping."""
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("FLOPLENS_CACHE", str(tmp_path_factory.mktemp("cache")))
        environment.setenv("COLUMNS", "200")
        yield


@pytest.fixture(scope="session")
def session():
    with floplens.Session() as warm:
        yield warm


@pytest.fixture
def write(tmp_path):
    """Writes a file of a small project. A Python file gets the usual imports unless told otherwise."""
    (tmp_path / ".git").mkdir()

    def write_file(source, name="model.py", header=True):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        start = HEADER if header and name.endswith(".py") and source else ""
        path.write_text(start + textwrap.dedent(source), encoding="utf-8", newline="\n")
        return path

    return write_file


@pytest.fixture
def check(session, write):
    """Profiles a source with one model, checks what its lines expect, and returns that model.

    After `#=` a line expects `macs=2 * 3; calls=1`, or `assumed: words`, or `error: words`. A source with
    no such error must run, and one with no such assumption must need none on its lines.
    """

    def check_source(source, model=None, input=None, **options):
        path = write(source)
        (counted,) = session.profile(path, model, input, **options).to_dict()["models"]
        lines = path.read_text(encoding="utf-8").splitlines()
        expected = [(at, m[1]) for at, line in enumerate(lines, 1) if (m := re.search(r"#= (.*)", line))]
        rows = {row["line"]: row for row in counted["lines"] if row["file"] == str(path)}
        if not any(words.startswith("error:") for _, words in expected):
            assert counted["error"] is None
        assumed = [(note["line"], note["message"]) for note in counted["assumptions"] if note["line"]]
        assert {at for at, _ in assumed} == {at for at, words in expected if words.startswith("assumed:")}
        for at, words in expected:
            kind, _, rest = words.partition(": ")
            if kind == "error":
                assert (counted["error"]["line"], counted["status"]) == (at, "error")
                assert rest in counted["error"]["message"]
            elif kind == "assumed":
                assert any(line == at and rest in message for line, message in assumed), assumed
            else:
                for name, _, arithmetic in (part.strip().partition("=") for part in words.split(";")):
                    found = rows[at]["calls"] if name == "calls" else rows[at]["cost"][name]
                    assert found == eval(arithmetic), f"{name} on line {at}"
        return counted

    return check_source


@pytest.fixture
def commit(write, tmp_path):
    """Commits all the files of the small project."""
    if shutil.which("git") is None:
        pytest.skip("git is not on PATH")

    def commit_all():
        git = [
            "git",
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.invalid",
            "-c",
            "commit.gpgsign=false",
        ]
        for command in (["init"], ["add", "--all"], ["commit", "--message=change"]):
            subprocess.run([*git, *command], cwd=tmp_path, check=True, capture_output=True)

    return commit_all
