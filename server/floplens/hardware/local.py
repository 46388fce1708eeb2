"""What this computer has, found without torch: its processor, its memory and its GPU."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

_CGROUPS = (
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", "anon"),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.stat", "total_rss"),
)


class Gpu(NamedTuple):
    name: str
    memory_bytes: int


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _output(*command: str) -> str:
    program = shutil.which(command[0])
    if program is not None:
        with suppress(OSError, subprocess.SubprocessError):
            return subprocess.run(
                [program, *command[1:]],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=10,
                check=True,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            ).stdout
    return ""


def _number(text: str, name: str) -> int:
    match = re.search(rf"^{name}:?\s+(\d+)", text, re.MULTILINE)
    return int(match[1]) if match else 0


@cache
def processor() -> str:
    if sys.platform == "darwin":
        return _output("sysctl", "-n", "machdep.cpu.brand_string").strip() or platform.machine()
    named = re.search(r"^model name\s*:\s*(.+)", _read("/proc/cpuinfo"), re.MULTILINE)
    return named[1].strip() if named else platform.processor() or platform.machine()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory() -> tuple[int, int]:
    """The bytes that a program can still get, and all that there are. A container's limit counts."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its own size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[2], status[1]
    # macOS compresses and pages on demand, so there all of it counts as free.
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    free = _number(_read("/proc/meminfo"), "MemAvailable") * 1024 or total
    for limit_file, usage_file, used in _CGROUPS:
        if (limit := _read(limit_file).strip()).isdigit():
            free = min(free, max(int(limit) - _number(_read(usage_file), used), 0))
            total = min(total, int(limit))
    return free, total


def trim_heap() -> None:
    """glibc keeps freed memory for the process until it is asked to let go."""
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            ctypes.CDLL(None).malloc_trim(0)


def _nvidia_gpus() -> list[tuple[str, str, Gpu]]:
    table = _output("nvidia-smi", "--query-gpu=index,uuid,name,memory.total", "--format=csv,noheader,nounits")
    rows = [[cell.strip() for cell in line.split(",")] for line in table.splitlines()]
    return [
        (row[0], row[1], Gpu(row[2], int(row[3]) * 2**20 if row[3].isdigit() else 0))
        for row in rows
        if len(row) == 4
    ]


def _amd_gpus() -> list[tuple[str, str, Gpu]]:
    """Only cards that ROCm can use, and that carry a product name, as the Instinct ones do."""
    cards = sorted(Path("/sys/class/drm").glob("card[0-9]*/device")) if os.path.exists("/dev/kfd") else []
    facts = [
        (_read(card / "product_name").strip(), _read(card / "mem_info_vram_total").strip()) for card in cards
    ]
    gpus = [Gpu(name, int(size)) for name, size in facts if name and size.isdigit()]
    return [(str(index), "", gpu) for index, gpu in enumerate(gpus)]


@cache
def gpu() -> Gpu | None:
    """The first one that CUDA or ROCm would use."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    gpus = (_nvidia_gpus() or _amd_gpus()) if first else []
    return next((gpu for index, uuid, gpu in gpus if first == index or uuid.startswith(first)), None)
