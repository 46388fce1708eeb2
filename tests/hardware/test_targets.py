import os
import stat
import sys

import pytest

from floplens.hardware import calibration, local, targets
from floplens.hardware.calibration import CalibrationFailed
from floplens.hardware.datasheets import DEVICES
from floplens.protocol.measurement import Calibration

MEASURED = Calibration("NVIDIA GeForce RTX 4070", 12 * 2**30, 440e9, {"fp32": 2e13, "fp16": 6e13}, 8e-6, 46)


def never(device):
    raise AssertionError(f"{device} was calibrated")


@pytest.fixture
def gpu(monkeypatch):
    return lambda name: monkeypatch.setattr(local, "gpu", lambda: name and local.Gpu(name, 16 * 2**30))


@pytest.mark.parametrize(
    ("name", "dtype", "teraflops"),
    [
        ("h100", "float32", 67),
        ("h100", "tf32", 494.5),
        ("h100", "float8_e4m3fn", 1979),
        ("RTX 4090", "float16", 165.2),
        ("rtx_3090", "bfloat16", 71),
        ("a100", "float8_e4m3fn", 312),
        ("t4", "bfloat16", 8.1),
        ("V100 PCIe", "tf32", 14),
    ],
)
def test_a_rate_is_dense_and_falls_back_where_the_device_lacks_it(name, dtype, teraflops):
    assert targets.resolve(name, {}, never).peak_flops(dtype) == pytest.approx(teraflops * 1e12)


def test_an_unknown_name_gets_the_nearest_ones():
    with pytest.raises(ValueError, match=r"unknown target 'rtx4080'\. Did you mean rtx4090"):
        targets.resolve("rtx4080", {}, never)


@pytest.mark.parametrize(
    ("reported", "name"),
    [
        (None, "h100"),
        ("NVIDIA L4", "l4"),
        ("NVIDIA L40S", "l40s"),
        ("Tesla V100-PCIE-16GB", "v100-pcie"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("AMD Instinct MI300X OAM", "mi300x"),
        ("NVIDIA H100 PCIe", "local"),
        ("NVIDIA GH200", "local"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "local"),
    ],
)
def test_the_default_is_the_local_gpu(gpu, reported, name):
    gpu(reported)
    device = targets.resolve(None, {}, lambda _: MEASURED)
    assert device.name == name
    assert device.memory_bytes == (16 * 2**30 if reported else DEVICES["h100"].memory_bytes)


def test_a_local_gpu_that_torch_cannot_use_leaves_the_default(gpu):
    def failing(device):
        raise CalibrationFailed("torch finds only cpu")

    gpu("NVIDIA GeForce GTX 780")
    assert targets.resolve(None, {}, failing).name == "h100"
    with pytest.raises(ValueError, match="torch finds only cpu"):
        targets.resolve("local", {}, failing)


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a shell script")
@pytest.mark.parametrize(
    ("visible", "name"), [(None, "Tesla T4"), ("1,0", "L4"), ("GPU-b", "L4"), ("", None)]
)
def test_the_local_gpu_is_the_first_visible_one(tmp_path, monkeypatch, visible, name):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho '0, GPU-a1, Tesla T4, 15360'\necho '1, GPU-b2, L4, [N/A]'\n")
    program.chmod(stat.S_IRWXU)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = local.gpu.__wrapped__()
    assert (found and found.name) == name


def test_a_user_can_describe_a_device_or_change_one():
    custom = {
        "Orin": {"memory_gib": 64, "bandwidth_gbs": 205, "fp32_tflops": 5.3, "fp16_tflops": 43},
        "fast-host": {"like": "h100", "launch_us": 6, "label": "Our H100"},
    }
    orin, ours = (targets.resolve(name, custom, never) for name in ("orin", "fast-host"))
    assert (orin.memory_bytes, orin.bandwidth, orin.peak_flops("bfloat16")) == (64 * 2**30, 205e9, 43e12)
    assert (ours.label, ours.launch_s, ours.rates) == ("Our H100", pytest.approx(6e-6), DEVICES["h100"].rates)


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ({"memory_gib": 8}, "needs bandwidth_gbs, fp32_tflops"),
        ({"like": "h100", "memory_gb": 8}, "Did you mean memory_gib"),
        ({"like": "h100", "units": -1}, "units must be a positive number"),
        ({"like": "h100", "bandwidth_gbs": "fast"}, "bandwidth_gbs must be a positive number"),
        ({"like": "h1000"}, "Did you mean h100"),
        (7, "must be a table"),
    ],
)
def test_a_wrong_device_is_explained_and_left_off_the_list(table, complaint):
    with pytest.raises(ValueError, match=rf"\[tool.floplens.devices.mine\]: .*{complaint}"):
        targets.resolve("mine", {"mine": table}, never)
    assert {*DEVICES, "cpu"} <= {device.name for device in targets.listed({"mine": table})} - {"mine"}
    assert "mine" not in [device.name for device in targets.listed({"mine": table})]


def test_a_calibration_is_kept_for_its_device_and_interpreter(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOPLENS_CACHE", str(tmp_path))
    calibration.store("cpu", "python", MEASURED)
    assert calibration.load("cpu", "python") == MEASURED
    assert calibration.load("cpu", "another") is calibration.load("mps", "python") is None
    for damaged in ("{", "[]", '{"label": 1}'):
        next(tmp_path.iterdir()).write_text(damaged)
        assert calibration.load("cpu", "python") is None


@pytest.mark.parametrize("disturbed", [False, True])
def test_only_the_calibration_of_a_busy_machine_expires(tmp_path, monkeypatch, disturbed):
    monkeypatch.setenv("FLOPLENS_CACHE", str(tmp_path))
    calibration.store("cpu", "python", MEASURED._replace(disturbed=disturbed))
    assert calibration.load("cpu", "python").disturbed == disturbed
    os.utime(next(tmp_path.iterdir()), (0, 0))
    assert (calibration.load("cpu", "python") is None) == disturbed
