"""`fixtures/released` has a project's settings and scenarios, and the report that f22ff2f saved for it."""

import json
from pathlib import Path

from floplens import cli

FOLDER = Path(__file__).parent / "fixtures" / "released"
SAVED = json.loads((FOLDER / "report.json").read_text(encoding="utf-8"))


def fields(value, path=""):
    if isinstance(value, dict):
        return {path}.union(*(fields(item, f"{path}.{name}") for name, item in value.items()))
    return {path}.union(*(fields(item, path) for item in value)) if isinstance(value, list) else {path}


def test_its_scenarios_and_settings_give_the_same_models(session):
    report = session.profile(FOLDER / "model.py", train=True).to_dict()
    assert fields(SAVED) <= fields(report)
    for then, now in zip(SAVED["models"], report["models"], strict=True):
        assert all(now[name] == then[name] for name in ("name", "target", "precision"))
        assert then["scenario"].items() <= now["scenario"].items()
        assert all(now["total"][name] == then["total"][name] for name in ("trainable_params", "macs"))


def test_its_report_can_be_compared_with_the_code():
    files = [str(FOLDER / name) for name in ("model.py", "report.json")]
    assert cli.main(["diff", *files, "--train", "--budget", "macs=+0%"]) == 0
