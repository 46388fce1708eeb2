"""What a worker asks of the operating system about itself: its limits, its memory and its end."""

import ctypes
import faulthandler
import os
import signal
import sys
from contextlib import suppress
from typing import IO, Any, NoReturn

MAX_EXTRA_MEMORY_BYTES = 8 * 2**30
MAX_FILE_BYTES = 2**30
_TIME_FOR_THE_STACK_S = 0.5
_LONGEST_TIMER_MS = 2**32 - 2
_THIS_PROCESS = ctypes.c_void_p(-1)

_kernel: Any = None
if sys.platform == "win32":
    _kernel = ctypes.WinDLL("kernel32")
    # Looked up now, since the guard takes that for the user's use of native code.
    for (
        _name
    ) in "TerminateProcess CreateTimerQueueTimer DeleteTimerQueueTimer K32GetProcessMemoryInfo".split():
        getattr(_kernel, _name)


def _status_bytes(name: str) -> int:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(name)) * 1024


def limit_resources() -> None:
    if sys.platform != "win32":
        import resource

        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_FSIZE, (MAX_FILE_BYTES, resource.RLIM_INFINITY))
        with suppress(OSError, ValueError, StopIteration):  # only Linux tells, and holds mappings to it
            limit = _status_bytes("VmData") + MAX_EXTRA_MEMORY_BYTES
            resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))


def peak_memory_bytes() -> int:
    """The most that this process has had in physical memory."""
    if sys.platform == "win32":
        counters = (ctypes.c_size_t * 9)(72)  # PROCESS_MEMORY_COUNTERS, which starts with its own size
        _kernel.K32GetProcessMemoryInfo(_THIS_PROCESS, counters, ctypes.sizeof(counters))
        return int(counters[1])
    import resource

    with suppress(OSError, StopIteration):
        return _status_bytes("VmHWM")  # on Linux the other starts from the parent's
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def end() -> NoReturn:
    """At once, from any thread, with its descendants."""
    if sys.platform == "win32":
        # A plain exit unloads torch, which on another thread than the main one may never finish.
        _kernel.TerminateProcess(_THIS_PROCESS, 0)
    elif os.getpgid(0) == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(0)


class Alarm:
    """When it goes off, the stack goes to a file and the process ends, whatever it is doing."""

    def __init__(self, file: IO[str]) -> None:
        self._file, self._timer = file, ctypes.c_void_p()

    def set(self, seconds: float) -> None:
        faulthandler.dump_traceback_later(seconds, exit=sys.platform != "win32", file=self._file)
        if sys.platform == "win32":
            # The system calls `TerminateProcess` itself, since Python may not get a turn. See `end`.
            self._delete_timer()
            due = ctypes.c_ulong(min(int((seconds + _TIME_FOR_THE_STACK_S) * 1000), _LONGEST_TIMER_MS))
            timer = ctypes.byref(self._timer)
            _kernel.CreateTimerQueueTimer(timer, None, _kernel.TerminateProcess, _THIS_PROCESS, due, 0, 0)

    def cancel(self) -> None:
        faulthandler.cancel_dump_traceback_later()
        self._delete_timer()

    def _delete_timer(self) -> None:
        if self._timer:
            _kernel.DeleteTimerQueueTimer(None, self._timer, None)
            self._timer.value = None
