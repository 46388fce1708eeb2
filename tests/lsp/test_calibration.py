"""A target that needs calibrating, in the editor."""

import psutil

from lspclient import Buffer, Editor
from waiting import until

MODEL = """
# floplens: Net()(torch.randn(500, 1000))
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(1000, 1000, bias=False)

    def forward(self, x):
        return self.fc(x)
"""


def engines(editor):
    found = []
    for child in psutil.Process(editor.server.pid).children():
        try:
            found += [child] * ("engine" in child.cmdline())
        except psutil.Error:
            continue
    return found


def test_figures_come_first_and_a_cancelled_calibration_waits_to_be_asked(write, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    monkeypatch.setenv("FLOPLENS_CACHE", str(cache))
    editor = Editor(tmp_path)
    try:
        editor.configure(target="cpu")
        model = Buffer(editor, write(MODEL))
        (engine,) = until(lambda: engines(editor))
        assert editor.statuses[-1]["calibrating"] == "cpu"
        editor.ask("floplens/cancelCalibration", wait=True)
        until(lambda: not engine.is_running() and not editor.statuses[-1]["calibrating"])

        lens, view, cancelled_at = model.counted(), model.request("view"), len(editor.statuses)
        assert "1.00 GFLOPs" in lens and "peak" in lens and "time needs calibration" in lens
        assert "~" not in lens + model.lens("self.fc =") + model.hint("return") + model.hover("return")
        assert view["total"]["forecast_s"] is None and not view["target"]["is_calibrated"]
        assert "calibrated" in model.request("export", path=str(tmp_path / "out.json"))["error"]
        model.type("randn(500", "randn(1000")
        model.counted("2.00 GFLOPs")
        model.settled()
        assert not any(status["calibrating"] for status in editor.statuses[cancelled_at:])
        assert not engines(editor) and not list(cache.glob("calibration-*"))

        assert model.request("calibrate") == {"error": None}
        assert "provisional" not in model.counted(" on CPU")
        assert model.request("view")["total"]["forecast_s"] > 0
        assert len(list(cache.glob("calibration-*"))) == 1
        editor.configure(target="t4")
        assert "needs no calibration" in model.request("calibrate")["error"]
    finally:
        editor.close()
