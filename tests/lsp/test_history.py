"""What the editor shows depends on the files as they are, and not on how they came to be."""

import json
import os
import textwrap
import time

import pytest

from lspclient import Buffer, Editor
from waiting import until

CIFAR = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 6, 5)
        self.conv2 = nn.Conv2d(6, 16, 5)
        self.fc1 = nn.Linear(16 * 5 * 5, 120)
        self.fc2 = nn.Linear(120, 10)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2)
        x = torch.flatten(x, 1)
        x = F.relu(self.fc1(x))
        return self.fc2(x)
"""
NET = """
    class Net(nn.Module):
        def __init__(self, width=10):
            super().__init__()
            self.fc = nn.Linear(10, width, bias=False)

        def forward(self, x):
            return self.fc(x)
"""
TRAIN = "from model import Net\n\nmodel = Net(width=30)\nmodel(torch.randn(4, 10))\n"


def problems(buffer):
    lenses = [title for title in buffer.settled() if "Fails" in title or "No figures yet:" in title]
    return lenses + [found for found in buffer.diagnostics() if found["severity"] <= 3]


@pytest.mark.parametrize("train", [False, True])
def test_a_network_typed_line_by_line_is_never_blamed(show, editor, train):
    editor.configure(train=train)
    buffer = show("\n")
    start, lines = buffer.text, CIFAR.split("\n")
    for count in range(4, len(lines)):
        if lines[count - 1].rstrip()[-1:] not in ("", ":"):
            buffer.set(start + "\n".join(lines[:count]))
            buffer.save()  # so that nothing is held back for the typing
            until(lambda: not (view := buffer.request("view")) or not view["stale"] or view["error"])
            until(lambda: not editor.statuses[-1]["busy"] and "Counting" not in buffer.lens("class Net"))
            assert "Fails" not in buffer.lens("class Net") and "yet:" not in buffer.lens("class Net")
            assert [found for found in buffer.diagnostics() if found["severity"] <= 3] == []
    assert "×3×32×32 (guessed)" in buffer.counted("×32×32")
    buffer.type("Conv2d(3,", "Conv2d(1,")
    buffer.counted("×1×32×32 (guessed)")
    assert problems(buffer) == []


def test_a_class_that_was_never_saved_may_use_names_that_it_lacks(show):
    buffer = show("\n")
    buffer.set(buffer.text + CIFAR.replace("self.fc2(x)", "self.fc(x)"))
    assert buffer.counted("No figures") == "No figures yet | ▶ Profile"
    buffer.set(buffer.text.replace("class Net", "# floplens: Net()((1, 3, 32, 32))\nclass Net"))
    buffer.save()
    buffer.type("120, 10", "120, 11")
    assert "no attribute 'fc'" in until(buffer.diagnostics)[0]["message"]


def test_the_call_in_another_file_is_followed_and_linked(show, editor, write):
    train = write(TRAIN, "train.py")
    buffer = show(NET)
    assert buffer.counted("300 params").startswith("4×10 (found) | ")
    assert f"]({train.as_uri()}#L6) " in buffer.hover("class Net")
    script = show(train)
    script.type("width=30", "width=50")
    buffer.counted("500 params")
    script.type("model = ", "# A remark\nmodel = ")
    assert buffer.request("view")["scenario"]["sources"][0]["place"] == {"uri": script.uri, "line": 6}
    script.close()
    buffer.counted("300 params")
    train.unlink()
    editor.file_changed(train)
    buffer.counted("100 params")
    editor.file_changed(write(TRAIN.replace("30", "70"), "tools/fit.py"))
    buffer.counted("700 params")


@pytest.mark.parametrize("name", ["sizes.json", "sizes.anything"])
def test_a_file_that_the_model_reads_is_followed_though_the_editor_reports_nothing(show, write, name):
    write('{"width": 20}', f"configs/{name}")
    top = f"\n    import json\n    WIDTH = json.load(open('configs/{name}'))['width']"
    buffer = show(top + NET.replace("width=10", "width=WIDTH"), "models/net.py")
    buffer.counted("200 params")
    write('{"width": 400}', f"configs/{name}")
    buffer.counted("4.00K params")


def test_nothing_is_counted_again_while_nothing_changes(show, editor):
    buffer = show(NET)
    buffer.counted()
    before = editor.counts_started()
    buffer.save()
    editor.file_changed(buffer.path)
    time.sleep(4.5)  # two looks at the disk
    assert editor.counts_started() == before


def test_a_shape_comment_is_followed(show):
    buffer = show(NET.replace("(self, x):", "(self, x):\n            # x: (4, 7, 10)"))
    buffer.counted("4×7×10")
    buffer.type("(4, 7,", "(4, 9,")
    buffer.counted("4×9×10")


@pytest.mark.slow
def test_an_upgraded_package_is_followed(write, tmp_path, monkeypatch):
    def install(width):
        write(f"WIDTH = {width}", "site-packages/sizes/__init__.py", header=False)
        write("", f"site-packages/sizes-{width}.dist-info/METADATA")

    install(20)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"), prepend=os.pathsep)
    path = write("\n    from sizes import WIDTH" + NET.replace("width=10", "width=WIDTH"), "project/model.py")
    editor = Editor(path.parent)
    try:
        buffer = Buffer(editor, path)
        buffer.counted("200 params")
        buffer.type("self.fc(x)", "self.fc(x) + 1")
        buffer.counted("200 params")
        install(300)
        buffer.counted("3.00K params")
    finally:
        editor.close()


def test_a_factory_in_the_panel_stays_fresh_and_gets_a_largest_batch(show, editor, tmp_path):
    editor.configure(train=True, target="t4")
    buffer = show(NET + "\n    def small(): return Net(20)\n    def large(): return Net(500)")
    buffer.counted(piece="def large")
    assert buffer.request("view", name="large")["total"]["params"] == 5000
    buffer.type("Net(500)", "Net(600)")

    def shown():
        view = buffer.request("view", name="large")
        return not view["stale"] and view["fit"]["largest_batch"] and view

    assert until(shown)["total"]["params"] == 6000
    buffer.request("export", name="large", path=str(tmp_path / "out.json"))
    assert json.loads((tmp_path / "out.json").read_text())["models"][0]["total"]["params"] == 6000
    buffer.type("def large(): return Net(600)", "")
    assert "large" not in [model["name"] for model in buffer.request("view")["models"]]


def test_an_edit_during_a_profile_keeps_the_measurement_beside_the_new_forecast(show, editor, tmp_path):
    waiting = f"""
        import os, time
        def wait(x):
            while os.path.exists({str(tmp_path / "hold")!r}) and not x.is_cuda:
                time.sleep(0.01)
    """
    source = textwrap.dedent(waiting)
    buffer = show(source + textwrap.dedent(NET).replace("return self", "wait(x)\n        return self"))
    buffer.counted()
    (tmp_path / "hold").touch()
    editor.start("floplens/measure", uri=buffer.uri, name="Net")
    until(lambda: editor.progress)
    buffer.type("width=10", "width=20")
    buffer.counted("200 params")
    (tmp_path / "hold").unlink()
    lens = until(lambda: "on CPU (stale)" in (lens := buffer.lens("class Net")) and lens)
    assert "200 params" in lens and "on H100" in lens
    until(lambda: buffer.request("view")["measurement"]["final"])


def test_a_large_mixture_of_experts_is_sent_folded(show):
    buffer = show(
        """
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.experts = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.ReLU()) for _ in range(64))

            def forward(self, x):
                return torch.cat([expert(x[: 1 + at % 3]) for at, expert in enumerate(self.experts)])

        # floplens: Net()(torch.randn(4, 8))
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.blocks = nn.Sequential(*(Block() for _ in range(20)))

            def forward(self, x):
                return self.blocks(x)
        """
    )
    buffer.counted()
    view = buffer.request("view", name="Net")
    assert [layer["name"] for layer in view["layers"]] == [
        "Net",
        "blocks",
        "0–19",
        "experts",
        "0–63",
        "0",
        "1",
    ]
    linear = view["layers"][5]
    assert linear["folded"] == {"siblings": 1, "members": 20 * 64}
    assert (linear["cost"]["macs"], linear["cost"]["params"]) == (
        view["total"]["macs"],
        20 * 64 * (8 * 8 + 8),
    )
    assert len(json.dumps(view)) < 100_000
