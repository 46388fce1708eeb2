"""A worker process as the host sees it: its start, its messages and its end."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO

from floplens.pool.job_objects import SUSPENDED, JobObject
from floplens.protocol import wire

BOOT = str(Path(__file__).parent.parent / "worker" / "boot.py")
CANCEL_GRACE_S = 1.0
"""A kept worker stops at the next layer. If it has not by then, it is killed."""
MAX_ENDING_S = 2.0
"""The wait for a process that has been killed."""
_OFFLINE = {
    **dict.fromkeys(
        ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "TORCHDYNAMO_DISABLE", "HYDRA_FULL_ERROR"), "1"
    ),
    **dict.fromkeys(("WANDB_MODE", "SWANLAB_MODE", "COMET_MODE"), "disabled"),
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "MLFLOW_TRACKING_URI": "",
    "USE_HUB_KERNELS": "0",
    "MPLBACKEND": "Agg",
}
_COUNTING = {
    "CUDA_VISIBLE_DEVICES": "-1",  # Windows takes an empty variable for none
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


class Unusable(RuntimeError):
    """The interpreter cannot run a worker at all."""


class Worker:
    def __init__(
        self, reader: IO[bytes], writer: IO[bytes], process: "subprocess.Popen[bytes] | None"
    ) -> None:
        self._reader, self._writer, self._process = reader, writer, process
        self.pid = process.pid if process else 0
        self.scratch = self.role = ""
        self._killed = False
        self._job: JobObject | None = None
        self.is_reused = False

    @classmethod
    def spawn(cls, python: str, role: str, scratch: str, handover: socket.socket | None = None) -> "Worker":
        descriptors = [handover.fileno()] if handover else []
        own = {
            "TORCHINDUCTOR_CACHE_DIR": os.path.join(scratch, "inductor")
        }  # merely importing torch makes it
        flags = 0
        if sys.platform == "win32":
            flags = subprocess.CREATE_NO_WINDOW | SUSPENDED
        try:
            process = subprocess.Popen(
                [python, BOOT, role, scratch, *map(str, descriptors)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                # Windows removes no folder in which a process is.
                cwd=scratch if sys.platform != "win32" else os.path.dirname(scratch),
                env={**os.environ, **_OFFLINE, **own, **(_COUNTING if role != "engine" else {})},
                pass_fds=descriptors,
                start_new_session=True,
                creationflags=flags,
            )
        except OSError as error:
            raise Unusable(f"{python} cannot be started: {error}") from None
        assert process.stdout is not None and process.stdin is not None
        worker = cls(process.stdout, process.stdin, process)
        worker.role = role
        if sys.platform == "win32":
            try:
                worker._job = JobObject(process._handle)  # type: ignore[attr-defined]
            except OSError as error:
                process.kill()
                worker.close()
                raise Unusable(f"{python} cannot be started in a job object: {error}") from None
        return worker

    def send(self, message: wire.Message) -> None:
        """A worker that has died shows at the next `receive`."""
        with suppress(OSError, ValueError):
            wire.send_request(self._writer, message)

    def receive(self) -> wire.Message | None:
        try:
            return wire.receive_answer(self._reader)
        except OSError:
            return None

    def await_start(self) -> "Worker":
        message = self.receive()
        if message is None or message["event"] != "ready":
            self.close()
            raise Unusable(message["message"] if message else "the worker ended while it was starting")
        self.pid, self.scratch = message.get("pid", self.pid), message.get("scratch", self.scratch)
        return self

    def cancel(self) -> None:
        """From any thread. `receive` soon gives None."""
        self.kill()

    def kill(self) -> None:
        """Ends it with its descendants. Any thread may call this, and it does not wait."""
        killed, self._killed = self._killed, True
        if self._job is not None:
            self._job.terminate()
        elif sys.platform != "win32" and self.pid and not killed:
            with suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        if self._job is not None:
            self._job.wait(MAX_ENDING_S)
        if self._process is not None:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(MAX_ENDING_S)
        for stream in (self._writer, self._reader):
            with suppress(OSError, ValueError):
                stream.close()
        if self.scratch:
            shutil.rmtree(self.scratch, ignore_errors=True)


class Loan(Worker):
    """A kept worker, for one count. Cancelling that stops it, and seldom has to kill it."""

    def __init__(self, worker: Worker, is_guarded: bool) -> None:
        self.worker, self.is_guarded = worker, is_guarded
        self.scratch, self.is_reused = worker.scratch, worker.is_reused
        self.has_begun = self.is_done = self._is_cancelled = self._is_over = False
        self._sending = threading.Lock()
        self._grace = threading.Timer(CANCEL_GRACE_S, worker.kill)
        self._grace.daemon = True

    def send(self, message: wire.Message) -> None:
        with self._sending:
            if not self._is_cancelled:
                self.has_begun = True
                self.worker.send(message)

    def receive(self) -> wire.Message | None:
        """Of a cancelled count it passes on only what was imported."""
        while self.has_begun and not self._is_over:
            message = self.worker.receive()
            if message is None or message["event"] == "done":
                self._is_over = True
                self.is_done = message is not None and message.keys().isdisjoint(("fault", "spent"))
                self._grace.cancel()
            if message is None or message["event"] == "importing" or not self._is_cancelled:
                return message
        return None

    def cancel(self) -> None:
        if not self._sending.acquire(timeout=0.01):
            self.worker.kill()
            return
        try:
            was_cancelled, self._is_cancelled = self._is_cancelled, True
            if self.has_begun and not (was_cancelled or self._is_over):
                self.worker.send({"do": "cancel"})
                self._grace.start()
        finally:
            self._sending.release()

    def kill(self) -> None:
        self.worker.kill()

    def close(self) -> None:
        self.worker.close()

    def finish(self) -> bool:
        """Returns whether the worker goes on to say if it is ready again."""
        while self._is_cancelled and self.receive() is not None:
            pass
        if not self.has_begun:
            self.worker.send({"do": "prepare", "learned": [], "imports": [], "edited": []})
        with self._sending:
            self._is_over = True
        return self.is_done or not self.has_begun
