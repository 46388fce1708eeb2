"""Brings the work that a model hands to other threads into its recording, one piece after another."""

import sys
import threading
from concurrent.futures import Future
from typing import Any

import torch

from floplens.worker.machine import modes
from floplens.worker.machine.cuda import running

MAX_WAIT_S = 2.0
"""A thread that has run no operator for this long is waiting for something, and is left to itself."""


def submit_here(original: Any, pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
    future: Future[Any] = Future()
    try:
        future.set_result(function(*args, **kwargs))
    except Exception as error:
        future.set_exception(error)
    return future


def start_and_wait(original: Any, thread: threading.Thread) -> None:
    simulation, caller = running(), sys._getframe(2)
    recording = simulation.recording
    if recording is None or recording.sites.file_number(caller.f_code.co_filename) < 0:
        original(thread)
        return
    line, run, with_gradients = recording.sites.locate(caller), thread.run, torch.is_grad_enabled()

    def run_inside() -> None:
        del thread.run
        recording.sites.anchor(sys._getframe(), line)
        with modes.simulating(simulation), torch.set_grad_enabled(with_gradients):
            run()

    thread.run = run_inside  # type: ignore[method-assign]
    original(thread)
    rows = -1
    while thread.is_alive() and rows < len(recording.rows):
        rows = len(recording.rows)
        thread.join(MAX_WAIT_S)
    if thread.is_alive():
        simulation.assume("This thread went on running. Its work may be missing, or be on other lines.")


def hand_to_pool(original: Any, *args: Any, **kwargs: Any) -> Any:
    if not running().is_in_script:
        running().assume("Work in a multiprocessing pool is not counted.")
    return original(*args, **kwargs)
