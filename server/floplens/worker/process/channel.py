"""A worker's two streams to its host, and its end when the host has gone."""

import os
import queue
import shutil
import signal
import sys
import threading
from collections.abc import Callable
from typing import IO, NoReturn

from floplens.protocol import wire


class Channel:
    def __init__(self, reader: IO[bytes], writer: IO[bytes], scratch: str) -> None:
        self.reader, self.writer, self.scratch = reader, writer, scratch
        self.requests: queue.SimpleQueue[wire.Message] = queue.SimpleQueue()
        self.cancelled = threading.Event()
        self.before_cleaning_up: Callable[[], None] = lambda: None

    def send(self, event: str, **fields: object) -> None:
        try:
            wire.send_answer(self.writer, {"event": event, **fields})
        except OSError:
            self.abandon()

    def listen(self) -> None:
        """Reads on another thread, so that the host's end is noticed while user code runs."""

        def read() -> None:
            try:
                while (message := wire.receive_request(self.reader)) is not None:
                    if message["do"] == "cancel":
                        self.cancelled.set()
                    else:
                        self.cancelled.clear()
                        self.requests.put(message)
            finally:
                self.abandon()

        threading.Thread(target=read, daemon=True).start()

    def abandon(self) -> NoReturn:
        """A host ends its workers before it closes their channels, so this one has died: clean up for it."""
        self.before_cleaning_up()
        shutil.rmtree(self.scratch, ignore_errors=True)
        if sys.platform != "win32" and os.getpgid(0) == os.getpid():
            os.killpg(0, signal.SIGKILL)
        os._exit(0)


def take_standard_streams(scratch: str) -> Channel:
    """Moves the channel off them first: a `print` of the user's would corrupt it."""
    channel = Channel(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"), scratch)
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nothing, descriptor)
    return channel
