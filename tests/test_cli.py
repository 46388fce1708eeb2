"""The `floplens` command, and the samples."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from torch.distributed import fsdp

from floplens.cli import main

SAMPLES = Path(__file__).parent.parent / "samples"


def test_json_has_the_fields_that_programs_rely_on():
    command = [sys.executable, "-m", "floplens", "profile", str(SAMPLES / "transformer.py"), "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    (model,) = report["models"]
    cost = """params trainable_params macs flops madds bytes_read bytes_written dmas output_bytes
        forecast_s measured_s"""
    assert report["schema"] == 1
    assert [cls["status"] for cls in report["classes"]] == ["ok"] * 3
    assert {"name", "status", "error", "scenario", "uncounted", "memory"} <= model.keys()
    for row in (model["total"], model["layers"][3]["cost"], model["lines"][0]["cost"]):
        assert set(cost.split()) <= row.keys()
    assert model["total"]["params"] == 124_439_808
    assert model["total"]["macs"] == 256 * (12 * (12 * 768**2 + 2 * 256 * 768) + 768 * 50257)


def test_the_table_of_a_training_step(capsys):
    options = ["--train", "--target", "RTX4090", "--remedies", "--sweep", "length=64,4096"]
    assert main(["profile", str(SAMPLES / "transformer.py"), *options]) == 0
    table = capsys.readouterr().out
    for words in (
        "0–11 Block ×12",
        "Fits on RTX 4090",
        "The largest batch that fits is",
        "Checkpoint the",
        "out of range",
    ):
        assert words in table


def test_the_exit_status_tells_a_failure_from_a_misuse(capsys, write):
    path = str(write("x = (", header=False))
    assert main(["profile", path]) == 1
    assert "model.py:1: SyntaxError" in capsys.readouterr().out
    assert main(["profile", path, "--target", "h10"]) == 2
    assert "h100" in capsys.readouterr().err


def test_targets_lists_the_devices(capsys):
    assert main(["targets"]) == 0
    assert "a100-pcie-40gb" in capsys.readouterr().out


@pytest.mark.parametrize(
    "sample",
    [path for path in sorted(SAMPLES.glob("*.py")) if "\nclass " in path.read_text("utf-8")],
    ids=lambda path: path.name,
)
@pytest.mark.parametrize("train", [False, True])
def test_every_sample_runs(session, sample, train):
    report = session.profile(sample, train=train).to_dict()
    assert {cls["status"] for cls in report["classes"]} == {"ok"}
    assert all(model["total"]["macs"] > 0 and not model["uncounted"] for model in report["models"])


def test_a_repeated_model_counts_each_side_by_side(write, capsys):
    models = ["--model", "nn.Linear(8, 100)", "--model", "nn.Linear(8, 300)"]
    assert main(["profile", str(write("\n")), *models, "--input", "2x8"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-2:]]
    assert [row[1:4] for row in rows] == [["100)", "2×8", "900"], ["300)", "2×8", "2.70K"]]


@pytest.mark.skipif(not hasattr(fsdp, "fully_shard"), reason="this torch has it elsewhere")
@pytest.mark.slow
def test_the_sharded_sample_fits_its_gpus(session):
    run = session.run("torchrun --nproc-per-node 8 sharded.py", SAMPLES, "h100").to_dict()["run"]
    assert (run["gpus"], run["memory"]["fit"]["verdict"]) == (8, "fits")
