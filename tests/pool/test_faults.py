"""Misbehaving or oddly saved code gets a clear answer, and the next profile is untouched."""

import codecs
import os
import subprocess
import sys
import venv

import psutil
import pytest

import floplens
from waiting import has_ended, until

NET = """
    import os, sys, time

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(24, 7)  # couche entraînée

        def forward(self, x):
            {}
            return self.fc(x)
"""
CRASH = "import faulthandler; faulthandler._sigsegv()"
HEALTHY = NET.format("pass")


def macs(session, path, shape="torch.randn(1, 24)"):
    (model,) = session.profile(path, "Net()", shape).to_dict()["models"]
    return model["error"] or model["total"]["macs"]


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("raise ValueError('not yet')", "ValueError: not yet"),
        ("while True: pass", "still running"),
        ("sum(range(10**12))", "still running"),
        ("self(x)", "RecursionError"),
        ("sys.exit(3)", "sys.exit(3)"),
        ("input()", "waits for input"),
        ("x = = 1", "SyntaxError"),
        (CRASH, "crashed Python"),
    ],
)
def test_a_failure_is_on_its_line(check, statement, words):
    check(
        NET.format(f"{statement}  #= error: {words}"),
        "Net()",
        "1x24",
        timeout_s=2 if "running" in words else 30,
    )
    assert check(HEALTHY, "Net()", "1x24")["total"]["macs"] == 24 * 7


@pytest.mark.parametrize(
    "statement",
    ["os.write(1, b'x' * 300_000)", "torch.zeros(10**6, 10**6)", "nn.Linear = None"],
)
def test_nothing_of_one_run_reaches_the_next(session, write, statement):
    assert macs(session, write(NET.format(statement))) == macs(session, write(HEALTHY)) == 24 * 7


def test_a_spare_process_does_what_a_fork_does(write, monkeypatch):
    monkeypatch.setenv("FLOPLENS_FORK", "0")
    with floplens.Session() as session:
        assert macs(session, write(NET.format(CRASH)))["line"] == 13
        assert macs(session, write(HEALTHY)) == 24 * 7


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("crlf.py", lambda text: text.replace("\n", "\r\n").encode()),
        ("bom.py", lambda text: codecs.BOM_UTF8 + text.encode()),
        ("latin.py", lambda text: f"# coding: latin-1\n{text}".encode("latin-1")),
        ("mes modèles/réseau v2.final.py", str.encode),
        ("types.py", str.encode),
    ],
)
def test_files_as_people_save_them(session, write, name, encode):
    path = write(HEALTHY, name)
    path.write_bytes(encode(path.read_text(encoding="utf-8")))
    assert macs(session, path) == 24 * 7


def test_a_source_that_cannot_be_loaded_is_one_failed_model(session, write, tmp_path):
    path = write(HEALTHY)
    path.write_bytes(path.read_text(encoding="utf-8").encode("latin-1"))
    assert "UTF-8" in macs(session, path)["message"]
    assert "there is no file" in macs(session, tmp_path / "absent.py")["message"]
    assert "there is no module" in macs(session, "absent.module")["message"]
    assert "is a folder" in macs(session, tmp_path)["message"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precision": "bf61"}, "Did you mean bf16"),
        ({"input": "torch.randn(1,"}, "not a Python expression"),
        ({"timeout_s": 0}, "positive number"),
    ],
)
def test_a_wrong_argument_names_itself(session, write, options, words):
    with pytest.raises(ValueError, match=words):
        session.profile(write(HEALTHY), **options)


SLEEPER = "__import__('subprocess').Popen([sys.executable, '-c', 'import time; time.sleep(600)'])"


def test_a_program_that_the_code_starts_ends_with_its_worker(session, write, tmp_path):
    write("[tool.floplens]\nguard = false", "pyproject.toml")
    assert (
        macs(session, write(NET.format(f"print({SLEEPER}.pid, file=open('pid', 'w'), flush=True)"))) == 24 * 7
    )
    until(lambda: has_ended(int((tmp_path / "pid").read_text())))


def test_killing_the_host_leaves_no_process_and_no_file(write, tmp_path):
    """In a virtual environment, whose Python on Windows only starts the real one."""
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    write("[tool.floplens]\nguard = false", "pyproject.toml")
    path = write(NET.format(f"{SLEEPER}; open(os.environ['TMPDIR'] + '/running', 'w'); time.sleep(600)"))
    builder = venv.EnvBuilder(symlinks=os.name != "nt")
    builder.create(tmp_path / "env")
    code = (
        "import floplens, os; print(os.getpid(), flush=True); "
        f"floplens.Session().profile({str(path)!r}, 'Net()', 'torch.randn(1, 24)', timeout_s=600)"
    )
    environment = {**os.environ, "TMPDIR": str(scratch), "PYTHONPATH": os.pathsep.join(sys.path)}
    python = builder.ensure_directories(tmp_path / "env").env_exe
    with subprocess.Popen([python, "-c", code], env=environment, stdout=subprocess.PIPE) as launched:
        host = psutil.Process(int(launched.stdout.readline()))
        try:
            until(lambda: list(scratch.rglob("running")))
            descendants = host.children(recursive=True)
            assert len(descendants) >= 3
        finally:
            host.kill()
    until(lambda: all(has_ended(each.pid) for each in descendants) and not list(scratch.glob("floplens-*")))
