"""The measured rates of a device that has no datasheet here, kept on disk so that it is measured once."""

import hashlib
import json
import os
import time
from contextlib import suppress
from pathlib import Path

import platformdirs
from cattrs import BaseValidationError

from floplens.hardware import local
from floplens.protocol.decoding import decode
from floplens.protocol.measurement import Calibration

_FORMAT = 3
DISTURBED_KEPT_S = 3600


class CalibrationFailed(ValueError):
    pass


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


def store(device: str, python: str, calibration: Calibration) -> None:
    file = _file(device, python)
    draft = file.with_suffix(f".{os.getpid()}")
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(calibration._asdict(), indent=1), encoding="utf-8")
        draft.replace(file)
