"""Windows' counterpart of a process group: it ends a process together with all that it has started.

See https://learn.microsoft.com/windows/win32/procthread/job-objects.
"""

import ctypes
import sys
import time
import weakref
from ctypes import c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

SUSPENDED = 0x4
"""A process starts so, since a venv's `python.exe` would start the real one before it is in the job."""

_ACCOUNTING, _EXTENDED_LIMITS = 1, 9
_DIE_ON_UNHANDLED_EXCEPTION, _KILL_ON_JOB_CLOSE = 0x400, 0x2000
_SAME_ACCESS = 2
_THIS_PROCESS = c_void_p(-1)

_kernel: Any = None
_native: Any = None
if sys.platform == "win32":
    _kernel, _native = ctypes.WinDLL("kernel32", use_last_error=True), ctypes.WinDLL("ntdll")
    _kernel.CreateJobObjectW.restype = c_void_p


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION"""

    _fields_ = (
        ("times", c_uint64 * 2),
        ("flags", c_uint32),
        ("working_set", c_size_t * 2),
        ("processes", c_uint32),
        ("affinity", c_size_t),
        ("classes", c_uint32 * 2),
        ("transfers", c_uint64 * 6),
        ("memory", c_size_t * 4),
    )


class _Accounts(ctypes.Structure):
    """JOBOBJECT_BASIC_ACCOUNTING_INFORMATION"""

    _fields_ = (
        ("times", c_uint64 * 4),
        *((name, c_uint32) for name in ("faults", "total", "active", "ended")),
    )


def _checked(result: int | None) -> int:
    if not result and sys.platform == "win32":
        raise ctypes.WinError(ctypes.get_last_error())
    return result or 0


class JobObject:
    def __init__(self, process_handle: int) -> None:
        """Takes in a suspended process, and lets it run. Raises OSError."""
        job = self._handle = c_void_p(_checked(_kernel.CreateJobObjectW(None, None)))
        weakref.finalize(self, _kernel.CloseHandle, job).atexit = False
        process = c_void_p(process_handle)
        # The first keeps a crash from waiting behind a dialog.
        limits = _Limits(flags=_DIE_ON_UNHANDLED_EXCEPTION | _KILL_ON_JOB_CLOSE)
        size = ctypes.sizeof(limits)
        _checked(_kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, ctypes.byref(limits), size))
        _checked(_kernel.AssignProcessToJobObject(job, process))
        # With a handle of its own it outlives a host that is killed, and can clean up. The rest end with it.
        theirs = ctypes.byref(c_void_p())
        _checked(_kernel.DuplicateHandle(_THIS_PROCESS, job, process, theirs, 0, False, _SAME_ACCESS))
        if status := _native.NtResumeProcess(process):
            raise OSError(f"Windows would not let it run (status {status & 0xFFFFFFFF:#x})")

    def terminate(self) -> None:
        """It does not wait."""
        _kernel.TerminateJobObject(self._handle, 1)

    def wait(self, timeout_s: float) -> None:
        """Until no process is left. While one is, its files cannot be removed."""
        accounts, deadline = _Accounts(), time.monotonic() + timeout_s
        question = self._handle, _ACCOUNTING, ctypes.byref(accounts), ctypes.sizeof(accounts), None
        while (
            _kernel.QueryInformationJobObject(*question) and accounts.active and time.monotonic() < deadline
        ):
            time.sleep(0.005)
