"""The measured rates of a device that has no datasheet here, kept on disk so that it is measured once."""

import hashlib
import json
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from cattrs import BaseValidationError

from floplens import files
from floplens.hardware import local
from floplens.hardware.device import Device
from floplens.protocol.decoding import decode
from floplens.protocol.measurement import Calibration

_FORMAT = 3
DISTURBED_KEPT_S = 3600


class CalibrationFailed(ValueError):
    pass


@dataclass(frozen=True)
class Uncalibrated(Device):
    """A target with its own memory, and the rates of `placeholder`."""

    device: str = ""
    """As torch names it."""


def placeholder(device: str) -> Calibration:
    """What is known of a device without measuring it. Its rates are only the size of a usual one's."""
    if device == "cpu":
        return Calibration("CPU", local.memory()[1], 2e10, {"fp32": 5e10 * local.cores()}, 3e-6)
    gpu = local.gpu() if device != "mps" else None
    label, memory_bytes = (gpu.name, gpu.memory_bytes) if gpu else ("Apple GPU", 0)
    rates = {"fp32": 1e13, "fp16": 4e13, "bf16": 4e13}
    return Calibration(label, memory_bytes or local.memory()[1], 3e11, rates, 1.5e-5)


def cache_folder() -> Path:
    """For calibrations and locks. FLOPLENS_CACHE moves it."""
    usual = platformdirs.user_cache_path("floplens", appauthor=False, opinion=False)
    return Path(os.environ.get("FLOPLENS_CACHE") or usual)


def _file(device: str, python: str) -> Path:
    """The interpreter is part of the key, since its torch decides the kernels."""
    gpu = None if device == "cpu" else local.gpu()
    key = (_FORMAT, device, python, local.processor(), local.cores(), gpu)
    return cache_folder() / f"calibration-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.json"


def load(device: str, python: str) -> Calibration | None:
    with suppress(OSError, ValueError, TypeError, KeyError, AttributeError, BaseValidationError):
        file = _file(device, python)
        found = decode(Calibration(**json.loads(file.read_text(encoding="utf-8"))), Calibration)
        figures = (found.memory_bytes, found.bandwidth, found.launch_s, found.rates["fp32"])
        expired = found.disturbed and time.time() - file.stat().st_mtime > DISTURBED_KEPT_S
        if min(*figures, *found.rates.values()) > 0 and not expired:
            return found
    return None


def forget(device: str, python: str) -> None:
    with suppress(OSError):
        _file(device, python).unlink()


def store(device: str, python: str, calibration: Calibration) -> None:
    """Not that of a GPU that another program was using."""
    if calibration.disturbed and device != "cpu":
        return
    with suppress(OSError):
        files.replace(_file(device, python), json.dumps(calibration._asdict(), indent=1).encode())
