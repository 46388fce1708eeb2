"""Jobs on several ranks, against real runs with gloo and against arithmetic."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(torch.__version__ < "2.8", reason="the job needs today's FSDP2 and pipelines")

FOLDER = Path(__file__).parent.parent / "fixtures" / "parallel"
MAIN_WAYS = "ddp zero fsdp1-original fsdp2-mixed tensor-fsdp 1f1b experts by-hand".split()
OTHER_WAYS = """ddp-views ddp-hook ddp-no-sync fsdp1 fsdp1-gradients fsdp1-hybrid fsdp2 fsdp2-kept
    fsdp2-prefetch hsdp tensor sequence gpipe interleaved zero-bubble 1f1b-fsdp pipeline-by-hand""".split()
WIDTH, DEPTH = 2048, 8
BLOCK, EMBEDDING = 12 * WIDTH**2 + 7 * WIDTH, 4 * WIDTH**2
PARAMS = DEPTH * BLOCK + 2 * EMBEDDING + 4 * WIDTH
ACTIVATION_BYTES = 4 * 8 * (WIDTH // 2) * WIDTH


def moved(stage):
    found = Counter()
    for each in stage["collectives"]:
        found[each["operator"]] += each["bytes"]
    return found


@pytest.fixture(scope="module")
def job(session):
    known = {}

    def run(way, target="h100", width=WIDTH, gpus=4, **options):
        if (key := (way, target, width, gpus, *options.items())) not in known:
            found = session.run(["train.py", way, str(width)], FOLDER, target, gpus, **options).to_dict()[
                "run"
            ]
            assert (found["error"], found["uncounted"]) == (None, []), found["output"][-2000:]
            (stage,) = found["stages"]
            known[key] = {**found, **stage["cost"], **found["memory"], "moved": moved(stage), "stage": stage}
        return known[key]

    return run


@pytest.mark.parametrize("ways", [MAIN_WAYS, pytest.param(OTHER_WAYS, marks=pytest.mark.slow)])
def test_each_way_does_what_it_does_with_gloo(job, tmp_path, ways):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "-1", "PYTHONDONTWRITEBYTECODE": "1"}
    subprocess.run([sys.executable, FOLDER / "real.py", tmp_path, *ways], env=environment, check=True)
    for way in ways:
        run = job(way, "cpu", 32)
        real = json.loads((tmp_path / f"{run['rank']}.json").read_text())[way]
        ours = {name: nbytes for name, nbytes in run["moved"].items() if name != "barrier"}
        assert {
            "macs": run["macs"],
            "collectives": ours,
            "optimizer_bytes": run["optimizer_bytes"],
        } == real, way


@pytest.mark.parametrize(
    "way",
    [
        "ddp",
        "fsdp1",
        "tensor-fsdp",
        "1f1b",
        *(pytest.param(way, marks=pytest.mark.slow) for way in ("fsdp1-original", "hsdp", "interleaved")),
    ],
)
def test_params_are_the_whole_models(job, way):
    assert job(way)["params"] == PARAMS


def test_ddp_hides_all_but_its_last_bucket(job):
    for way in ("ddp", "ddp-views", "ddp-hook"):
        run = job(way, network_gbps=400, gpus=1, nodes=4)
        (reduced,) = run["stage"]["collectives"]
        assert reduced["calls"] > 1 and 0 < run["exposed_s"] < run["communication_s"] / 3, way
        assert not any("CPU" in each["message"] for each in run["assumptions"])


def test_ddps_buckets_count_as_gradients(job):
    assert job("ddp")["peak_at"]["gradients_bytes"] >= 4 * PARAMS  # though the optimizer has dropped its own


def test_a_slow_network_cannot_be_hidden(job):
    run = job("ddp", network_gbps=1, gpus=1, nodes=4)
    wire_s = 2 * (3 / 4) * 4 * PARAMS / (1e9 / 8)
    assert wire_s < run["communication_s"] < 1.1 * wire_s
    assert run["communication_s"] < run["forecast_s"] < run["communication_s"] + job("ddp")["forecast_s"]
    assert not any("network" in each["message"] for each in run["assumptions"])
    assert any(
        "400 Gb/s of network" in each["message"] for each in job("ddp", gpus=1, nodes=4)["assumptions"]
    )


def test_tensor_parallelism_is_exposed_on_the_lines_that_cause_it(job):
    run = job("tensor")
    assert run["moved"] == {"all_reduce": 6 * DEPTH * ACTIVATION_BYTES}
    assert run["exposed_s"] == pytest.approx(run["communication_s"], rel=0.02)
    source = (FOLDER / "train.py").read_text().splitlines()
    exposed = {source[each["line"] - 1].strip(): each["cost"]["exposed_s"] for each in run["stage"]["lines"]}
    assert exposed["h = self.norm(x)"] == 0
    assert exposed["return x + self.down(F.gelu(self.up(x)))"] == pytest.approx(
        run["exposed_s"] / 3, rel=0.02
    )


@pytest.mark.slow
def test_fsdp_hides_its_collectives_and_prefetching_hides_more(job):
    plain, ahead, kept = job("fsdp2"), job("fsdp2-prefetch"), job("fsdp2-kept")
    assert ahead["exposed_s"] < plain["exposed_s"] < plain["communication_s"] / 4
    assert plain["moved"] == {"all_gather": 4 * (PARAMS + DEPTH * BLOCK), "reduce_scatter": 4 * PARAMS}
    assert kept["moved"]["all_gather"] == 4 * PARAMS and kept["peak_bytes"] > plain["peak_bytes"]


@pytest.mark.parametrize("way", ["fsdp1-offload", "fsdp2-offload"])
def test_offloading_leaves_the_optimizer_on_the_host(job, way):
    run = job(way)
    assert run["optimizer_bytes"] == 0 and run["host_peak_bytes"] >= 4 * 4 * PARAMS / 4


def test_context_parallelism_gives_each_rank_a_part_of_the_sequence(job):
    run, tokens = job("context"), 8 * WIDTH // 2 // 4
    assert run["stage"]["tokens_per_s"] * run["forecast_s"] == pytest.approx(tokens)
    products = 3 * tokens * (12 * DEPTH + 4) * WIDTH**2
    assert products < run["macs"] < products + 6 * DEPTH * tokens * (WIDTH // 2) * WIDTH
    assert run["moved"]["all_gather"] == 2 * DEPTH * ACTIVATION_BYTES


def test_a_pipeline_has_a_rank_for_each_stage_and_its_schedules_bubble(job):
    gpipe, alternating, interleaved = job("gpipe"), job("1f1b"), job("interleaved")
    assert [each["rank"] for each in gpipe["ranks"]] == [0, 1, 2, 3]
    assert (
        gpipe["peak_bytes"] == max(each["peak_bytes"] for each in gpipe["ranks"]) > alternating["peak_bytes"]
    )
    # Of 8 micro-batches on 4 stages. The last, whose figures these are, also has the head to compute.
    assert gpipe["rank"] == 3 and 0.8 * 3 / 11 < gpipe["waiting_s"] / gpipe["forecast_s"] < 3 / 11
    assert alternating["forecast_s"] == pytest.approx(gpipe["forecast_s"], rel=0.02)
    assert job("zero-bubble")["forecast_s"] < interleaved["forecast_s"] < 0.95 * alternating["forecast_s"]
    assert gpipe["stage"]["samples_per_s"] * gpipe["forecast_s"] == pytest.approx(8)


def test_stages_that_take_turns_add_up(job):
    run = job("pipeline-by-hand")
    assert run["waiting_s"] / run["forecast_s"] == pytest.approx(3 / 4, abs=0.02)


@pytest.mark.slow
def test_summary_of_a_live_job_gives_one_ranks_figures_and_leaves_the_job_as_it_was():
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "-1", "PYTHONDONTWRITEBYTECODE": "1"}
    found = json.loads(
        subprocess.check_output([sys.executable, FOLDER / "live.py"], env=environment, timeout=300)
    )
    params, ddp = 8 * 256 * 1024, found["ddp"]
    for way, model in found.items():
        assert model["total"]["params"] == params, way
        assert model["memory"]["optimizer_bytes"] == model["real_bytes"], way
        assert model["total"]["macs"] == 8 * (3 * params - params // 8) // {
            "tensor": 4,
            "tensor-fsdp": 2,
        }.get(way, 1)
    assert [(each["calls"], each["bytes"]) for each in ddp["collectives"]] == [(8, 4 * params)]
    assert (
        moved(found["fsdp1"])
        == moved(found["fsdp2"])
        == {"all_gather": 8 * params, "reduce_scatter": 4 * params}
    )
    assert moved(found["fsdp2-kept"])["all_gather"] == moved(found["fsdp2-mixed"])["all_gather"] == 4 * params
