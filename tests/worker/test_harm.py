"""Counting a file changes no file, and a harmless write costs no figures."""

import sqlite3
import subprocess
import sys

import pytest

import floplens

NET = """
    import ctypes, json, logging, os, pathlib, shutil, socket, sqlite3, subprocess, sys
    KEPT = {kept!r}

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            width = 4
            {statement}
            self.fc = nn.Linear(8, width, bias=False)

        def forward(self, x):
            return self.fc(x)
"""
WRITERS = [
    "open(KEPT, 'a').write('x')",
    "os.write(os.open(KEPT, os.O_WRONLY | os.O_TRUNC), b'x')",
    "pathlib.Path(KEPT).unlink()",
    "os.rename(KEPT, KEPT + '.old')",
    "shutil.rmtree(os.path.dirname(KEPT))",
    "shutil.copy(__file__, KEPT)",
    "os.makedirs('made/deeply')",
    "torch.save(torch.zeros(3), KEPT)",
    "import numpy; numpy.save(KEPT, numpy.zeros(3)); numpy.zeros(3).tofile(KEPT)",
    "import safetensors.torch as s; s.save_file({'a': torch.zeros(3)}, KEPT)",
    "import h5py; h5py.File(KEPT, 'w').close()",
    "import pyarrow as a, pyarrow.parquet as p; p.write_table(a.table({'a': [1]}), KEPT)",
    "import lmdb; lmdb.open(os.path.dirname(KEPT)).close()",
    "import tokenizers as t; t.Tokenizer(t.models.BPE()).save(KEPT)",
    "torch.from_file(KEPT, shared=True, size=100).zero_()",
    "sqlite3.connect('runs.db').execute('create table runs (a)')",
    "shutil.copy2(__file__, KEPT)",
    "import filelock; filelock.FileLock(os.path.abspath('locks/new.lock')).acquire().lock.release()",
]


def files(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def run(session, write, tmp_path):
    """Counts a model whose constructor has that statement, and checks that no file has changed."""

    def count(statement, using=session):
        path = write(NET.format(kept=str(write("kept", "notes/kept.txt")), statement=statement))
        before = files(tmp_path)
        (model,) = using.profile(path, "Net()", "1x8").to_dict()["models"]
        assert files(tmp_path) == before
        return model["error"]["message"] if model["error"] else model["total"]["macs"] // 8

    return count


@pytest.mark.parametrize("statement", WRITERS)
def test_a_write_goes_to_scratch(run, statement):
    """That it raises nothing shows that the operating system did not have to refuse it."""
    assert run(statement) == 4


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("open(KEPT, 'w')", "would overwrite"),
        ("torch.save(x, KEPT)", "would overwrite"),
        ("os.remove(KEPT)", "would delete"),
        ("open(KEPT, 'a').write('more')", None),
        ("(open('new.txt', 'w').write('x'), open('new.txt', 'w').close(), os.remove('new.txt'))", None),
    ],
)
def test_a_call_that_would_destroy_a_file_is_an_error(run, call, expected):
    found = run(f"self.register_forward_pre_hook(lambda layer, x: [{call}] and None)")
    assert expected in found if expected else found == 4


def test_so_it_does_in_a_worker_that_is_not_forked(run, monkeypatch):
    monkeypatch.setenv("FLOPLENS_FORK", "0")
    with floplens.Session() as unforked:
        assert run(WRITERS[9], unforked) == 4


@pytest.mark.parametrize(
    "statement",
    [
        "os.makedirs('out/a'); json.dump(7, f := open('out/a/w.json', 'w')); f.close(); "
        "width = json.load(open('out/a/w.json'))",
        "f = open(KEPT, 'a'); f.write('abc'); f.close(); width = len(pathlib.Path(KEPT).read_text())",
        "log = logging.getLogger('a'); log.addHandler(logging.FileHandler('train.log')); "
        "log.error('hello!'); width = len(open('train.log').read())",
        "os.remove(KEPT); width = 1 if os.path.exists(KEPT) else 7",
        r"p = '\\\\?\\' * (os.name == 'nt') + os.path.abspath('long' * 50); "
        "f = open(p, 'w'); f.write('7'); f.close(); width = int(open(p).read())",
        "import tempfile; d = tempfile.TemporaryDirectory(); open(d.name + '/a', 'w'); width = 7",
    ],
)
def test_what_was_written_can_be_read_back(run, statement):
    assert run(statement) == 7


@pytest.mark.parametrize("name", ["'sizes.db'", "'file:sizes.db?mode=ro', uri=True"])
def test_a_database_can_be_read(run, tmp_path, name):
    database = sqlite3.connect(tmp_path / "sizes.db")
    database.executescript("create table sizes (width); insert into sizes values (9)")
    database.close()
    assert run(f"(width,) = sqlite3.connect({name}).execute('select width from sizes').fetchone()") == 9


def test_the_system_refuses_a_write_by_native_code(run):
    probe = "from floplens.worker.load import landlock; exit(not landlock.allow_changes_only_in([]))"
    if subprocess.run([sys.executable, "-B", "-c", probe], check=False).returncode:
        pytest.skip("needs Landlock")
    assert run("width = 5 + ctypes.CDLL(None).truncate(KEPT.encode(), 0)") == 4
    assert run("width = 5 + ctypes.CDLL(None).unlink(KEPT.encode())") == 4


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("socket.socket().bind(('127.0.0.1', 0))", "may not reach the network"),
        ("subprocess.run([sys.executable, '-c', ''])", "may not start a program"),
    ],
)
def test_the_network_and_other_programs_are_refused(run, statement, words):
    assert words in run(statement)


def test_a_setting_lifts_the_guard(session, write, tmp_path):
    write("[tool.floplens]\nguard = false", "pyproject.toml")
    session.profile(write(NET.format(kept="", statement="open('log.txt', 'w')")), "Net()", "1x8")
    assert (tmp_path / "log.txt").exists()
