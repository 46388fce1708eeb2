"""A dry run in the editor."""

from waiting import until

TOP = "import torch"
MODEL = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(1000, 1000, bias=False)

    def forward(self, x):
        return self.fc(x)
"""
TRAIN = """
import json, sys
from model import Net
model = Net().cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
size = json.load(open("sizes.json"))["scale"] * int(sys.argv[2])
for step in range(999):
    loss = model(torch.randn(size, 1000, device="cuda")).sum()
    loss.backward()
    optimizer.step()
with torch.no_grad():
    model(torch.randn(7, 1000, device="cuda"))
"""


def start(editor, show, write, tmp_path, batch=500):
    editor.configure(target="t4")
    write('{"scale": 1}', "sizes.json")
    model, script = show(MODEL), show(TRAIN, "train.py")
    assert script.request("run", command=f"train.py --batch {batch}", cwd=str(tmp_path))["error"] is None
    return model, script


def test_opening_a_script_offers_a_run_and_starts_none(show, write):
    write("python train.py --batch 64", "README.md")
    script = show(TRAIN, "train.py")
    assert "▶ Dry run" in script.lens(TOP) and script.request("view") is None
    assert [each["command"] for each in script.request("launches")] == [
        "train.py",
        "python train.py --batch 64",
    ]


def test_the_script_and_the_models_file_show_the_run_and_follow_edits(editor, show, write, tmp_path):
    model, script = start(editor, show, write, tmp_path)
    assert "Fits on T4" in script.lens(TOP) and "2.00 GFLOPs" in script.hover("loss = model")
    assert "% of time" in script.hint("loss = model")
    assert "Dry run of train.py" in model.lens(TOP) and "500×1000" in model.hint("self.fc(x)")
    assert "Training step of train.py" in model.lens("class Net")
    assert [each["name"] for each in script.request("view")["models"]] == ["Forward", "Training step"]

    model.type("1000, 1000", "1000, 2000")
    assert "stale" in script.hint("loss = model")
    until(
        lambda: "4.00 GFLOPs" in script.hover("loss = model") and "stale" not in script.hint("loss = model")
    )
    write('{"scale": 2}', "sizes.json")
    until(lambda: "1000×2000" in model.hint("self.fc(x)"))

    assert script.request("view", name="Forward")["scenario"]["shapes"] == "7×1000"
    assert "7×2000" in model.hint("self.fc(x)")
    script.request("clearRun")
    assert "Training step" not in model.counted() and not script.hint("loss = model")


def test_running_out_of_memory_and_failing_are_marked_on_their_lines(editor, show, write, tmp_path):
    model, script = start(editor, show, write, tmp_path, batch=3_000_000)
    until(lambda: any("Memory runs out here on T4" in each["message"] for each in model.diagnostics()))
    (answer,) = script.request("varyRun", argument="batch")["points"]
    assert 1_000_000 < answer["value"] < 2_000_000

    script.type("size, 1000", "size, 999")
    until(lambda: "⚠ Fails" in script.lens(TOP))
    until(
        lambda: (
            [each["range"]["start"]["line"] for each in script.diagnostics()] == [script.line("loss = model")]
        )
    )
    script.request("clearRun")
