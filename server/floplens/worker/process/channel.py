"""A worker's two streams to its host, and its end when the host has gone."""

import os
import queue
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, NoReturn

from floplens.protocol import wire
from floplens.worker.process import system


class Channel:
    def __init__(self, reader: IO[bytes], writer: IO[bytes], scratch: str) -> None:
        self.reader, self.writer, self.scratch = reader, writer, scratch
        self._requests: queue.SimpleQueue[wire.Message] = queue.SimpleQueue()
        self._next: wire.Message | None = None
        self.cancelled = threading.Event()
        self.before_cleaning_up: Callable[[], None] = lambda: None

    def send(self, event: str, **fields: object) -> None:
        try:
            wire.send_answer(self.writer, {"event": event, **fields})
        except OSError:
            self.abandon()

    def has_request(self, within_s: float) -> bool:
        with suppress(queue.Empty):
            self._next = self._next or self._requests.get(timeout=within_s)
        return self._next is not None

    def next_request(self) -> wire.Message:
        request, self._next = self._next or self._requests.get(), None
        return request

    def listen(self) -> None:
        """Reads on another thread, so that the host's end is noticed while user code runs."""

        def read() -> None:
            try:
                while (message := wire.receive_request(self.reader)) is not None:
                    self.cancelled.set() if message["do"] == "cancel" else self.cancelled.clear()
                    self._requests.put(message)
            finally:
                self.abandon()

        threading.Thread(target=read, daemon=True).start()

    def abandon(self) -> NoReturn:
        """A host ends its workers before it closes their channels, so this one has died: clean up for it."""
        self.before_cleaning_up()
        shutil.rmtree(self.scratch, ignore_errors=True)
        system.end()


def take_standard_streams(scratch: str) -> Channel:
    """Moves the channel off them first: a `print` of the user's would corrupt it."""
    channel = Channel(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"), scratch)
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nothing, descriptor)
    return channel
