"""Waits for what other processes do. A slow system, such as Wine, needs more `PATIENCE_S`."""

import os
import time

import psutil

PATIENCE_S = int(os.environ.get("PATIENCE_S", 120))


def until(condition):
    """Its first true value."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
