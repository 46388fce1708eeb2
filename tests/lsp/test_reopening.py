"""What one window has counted, picked or run is there in the next."""

import hashlib
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import msgpack
import pytest

from floplens import files
from lspclient import Buffer, Editor
from waiting import until

MODEL = """
import json, os
WIDTH = json.load(open("sizes.json"))["width"] * int(os.environ.get("WIDER", 1))

# floplens: Net()(torch.randn(1, 10))
class Net(nn.Module):
    def __init__(self, depth=1):
        super().__init__()
        self.fc = nn.Linear(10, WIDTH * depth, bias=False)

    def forward(self, x):
        return self.fc(x)
"""
TRAIN = """
from model import Net
model = Net(3).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(9):
    model(torch.randn(5, 10, device="cuda")).sum().backward()
    optimizer.step()
"""
SERVER = "from floplens.cli import main\n{}\nmain(['serve'])"
WITHOUT_WORKERS = """
from floplens.pool import workers
def refuse(*args): raise workers.Unusable("no worker")
workers.Pool.take, workers.Pool.warm = refuse, lambda pool: None
"""


@pytest.fixture
def window(tmp_path, tmp_path_factory, monkeypatch, write):
    """Opens model.py in a new server. Without `counts`, whatever it shows has come from the disk."""
    monkeypatch.setenv("FLOPLENS_CACHE", str(kept := tmp_path_factory.mktemp("kept")))
    write('{"width": 7}', "sizes.json")
    write(MODEL)

    @contextmanager
    def opened(counts=True, name="model.py"):
        editor = Editor(tmp_path, (sys.executable, "-c", SERVER.format("" if counts else WITHOUT_WORKERS)))
        try:
            buffer = Buffer(editor, tmp_path / name)
            if not counts and name == "model.py":
                until(lambda: any(status["problem"] for status in editor.statuses))
            yield buffer
        finally:
            editor.close()

    opened.kept = kept
    return opened


def from_disk(window):
    with window(counts=False) as buffer:
        return buffer.hint("return self.fc")


def test_figures_stand_until_something_that_they_came_from_changes(window, write, monkeypatch):
    with window() as buffer:
        buffer.counted()
        hint = buffer.hint("return self.fc")
    assert f"{2 * 10 * 7} FLOPs" in hint and from_disk(window) == hint
    write(MODEL)  # saved again, as by a checkout
    assert from_disk(window) == hint
    write(MODEL.replace("WIDTH * depth", "2 * WIDTH"))
    assert from_disk(window) == ""
    write(MODEL)
    with monkeypatch.context() as changed:
        changed.setenv("WIDER", "2")
        assert from_disk(window) == ""
    monkeypatch.setenv("UNRELATED", "2")
    monkeypatch.setenv("MSGPACK_PUREPYTHON", "1")
    assert from_disk(window) == hint
    write('{"width": 80}', "sizes.json")
    assert from_disk(window) == ""


def test_a_damaged_entry_is_counted_again(window):
    with window() as buffer:
        buffer.counted()
    (entry,) = (window.kept / "figures").iterdir()
    content = entry.read_bytes()
    entry.write_bytes(content[:99] + bytes([content[99] ^ 1]) + content[100:])
    assert from_disk(window) == ""
    with window() as buffer:
        buffer.counted()
    assert "140 FLOPs" in from_disk(window)


@pytest.mark.slow
def test_a_found_size_is_stale_once_the_project_has_a_new_script(window, write):
    write(MODEL.replace("# floplens", "#"))
    with window() as buffer:
        buffer.counted()
    write(TRAIN, "train.py")
    with window(counts=False) as buffer:
        assert "stale" in buffer.lens("class Net")


def test_the_baseline_stands_until_there_is_another_commit(window, write, commit):
    commit()
    write(MODEL.replace("WIDTH * depth", "2 * WIDTH"))
    with window() as buffer:
        buffer.counted("+100%")
    with window(counts=False) as buffer:
        assert "+100%" in buffer.lens("class Net")
    commit()
    with window(counts=False) as buffer:
        assert "FLOPs" in (lens := buffer.lens("class Net")) and "+100%" not in lens


def test_a_choice_outlasts_the_window_and_the_cache_until_it_is_taken_back(window):
    with window() as buffer:
        buffer.request("setScenario", name="Net", model="Net(depth=2)", input="3x10")
    shutil.rmtree(window.kept / "figures", ignore_errors=True)
    with window() as buffer:
        buffer.counted()
        assert f"{2 * 3 * 10 * 14} FLOPs" in buffer.hint("return self.fc")
        buffer.request("setScenario", name="Net")
    assert not list((window.kept / "choices").iterdir())


@pytest.mark.parametrize(("kind", "macs"), [("choices", 3 * 10 * 14), ("runs", 2 * 5 * 10 * 21)])
def test_records_of_format_1_are_read_and_damaged_ones_left_alone(window, write, tmp_path, kind, macs):
    write(TRAIN, "train.py")
    record = msgpack.unpackb((Path(__file__).parents[1] / f"fixtures/format-1/{kind}.msgpack").read_bytes())
    record["path"] = path = str(tmp_path / Path(record["path"]).name)
    record.update({"folder": str(tmp_path)} if "folder" in record else {})
    name = "-".join(hashlib.sha256(ascii(each).encode()).hexdigest()[:32] for each in (path, record["name"]))
    files.replace(window.kept / kind / f"{name[:41]}.1.msgpack", msgpack.packb(record))
    (damaged := window.kept / kind / "damaged.1.msgpack").write_bytes(b"\xc1")
    with window() as buffer:
        until(lambda: (view := buffer.request("view")) and view["total"]["macs"] == macs)
    assert damaged.exists()


def test_a_dry_run_is_shown_again_until_it_is_cleared(window, write, tmp_path):
    write(TRAIN, "train.py")
    with window(name="train.py") as script:
        assert script.request("run", command="train.py", cwd=str(tmp_path))["error"] is None
        lens = script.lens("import torch")
    with window(counts=False, name="train.py") as script:
        assert "Fits" in lens and until(lambda: script.lens("import torch") == lens)
    write('{"width": 70}', "sizes.json")
    with window(name="train.py") as script:
        until(lambda: "Fits" in script.lens("import torch"))
        assert script.request("view")["total"]["macs"] == 2 * 5 * 10 * 3 * 70
        script.request("clearRun")
    assert not list((window.kept / "runs").iterdir())
