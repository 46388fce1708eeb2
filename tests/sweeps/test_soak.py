"""A long day's editing in a few minutes, with the daemon's workers killed at random."""

import random
import sys
import time
from contextlib import suppress

import psutil
import pytest

from lspclient import Buffer, Editor
from waiting import until

EDITS = 1000
NET = """
    # floplens: Net()(torch.randn(10, 20))
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Linear(20, 100, bias=False)
            self.head = nn.Linear(100, WIDTH, bias=False)

        def forward(self, x):
            return self.head(self.stem(x))
"""


def living(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


@pytest.mark.skipif(sys.platform == "win32", reason="counts descriptors")
def test_a_thousand_edits_with_workers_killed_at_random(write, tmp_path, monkeypatch):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    editor, chance = Editor(tmp_path), random.Random(0)
    daemon, seen, sizes = psutil.Process(editor.server.pid), set(), []
    try:
        buffer = Buffer(editor, write(NET.replace("WIDTH", "1")))
        template = buffer.text.replace("100, 1,", "100, WIDTH,")

        def shows(width):
            hint = buffer.hint("return self.head")
            return hint.startswith(f"10×{width} ") and "stale" not in hint

        for width in range(2, EDITS + 2):
            buffer.set(template.replace("WIDTH", str(width)))
            time.sleep(chance.choice([0, 0, 0.005, 0.02, 0.05]))
            workers = living(daemon.children(recursive=True))
            seen.update(workers)
            if workers and chance.random() < 0.1:
                # The warm parent comes first, and takes seconds to replace.
                victim = workers[0] if chance.random() < 0.1 else workers[-1]
                with suppress(psutil.NoSuchProcess):
                    victim.kill()
            hint = buffer.hint("return self.head")
            assert not hint or "stale" in hint or hint.startswith(f"10×{width} ")
            if width % 4 == 0:
                until(lambda width=width: shows(width))
            if width % 100 == 0:
                sizes.append((daemon.memory_info().rss, daemon.num_fds()))
        until(lambda: shows(EDITS + 1))
        assert not buffer.diagnostics()
        assert len(living(seen)) <= 3
        assert len(list(scratch.glob("floplens-*/*"))) <= 4
    finally:
        editor.close()
    print("the daemon's MB and descriptors:", [(rss // 10**6, descriptors) for rss, descriptors in sizes])
    assert sizes[-1][0] < sizes[4][0] + 1.5e6  # the shape cache is full by then
    assert min(descriptors for _, descriptors in sizes[-3:]) <= sizes[0][1] + 2
    assert until(lambda: not living(seen))
    assert not list(scratch.iterdir())
