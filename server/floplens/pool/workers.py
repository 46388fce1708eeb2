"""The two ways of having a clean worker ready: forking a warm one, and keeping the last."""

import logging
import os
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures import TimeoutError as FutureTimeout
from contextlib import suppress

from floplens.pool.processes import Loan, Unusable, Worker
from floplens.protocol import wire
from floplens.source.project import installed_packages

__all__ = ["DYNAMO", "KEPT", "Pool", "Unusable", "Worker", "forks"]

DYNAMO = "dynamo"
"""The role of a counting worker in which Dynamo can run. It starts from nothing, and only when needed."""
KEPT = "kept"
"""The role of one that makes itself clean after a count. It is for systems that cannot fork."""
MAX_LEARNED_BYTES = 2**21
"""Of the latest shapes, kept for a worker that starts from nothing."""
PAUSE_BEFORE_A_SPARE_S = 2.0
"""A spare takes a core for seconds. While the kept worker serves, that waits for a pause in the typing."""

log = logging.getLogger(__name__)


def forks() -> bool:
    """Forking is safe only on Linux. FLOPLENS_FORK=0 takes the other systems' way there too."""
    return sys.platform == "linux" and os.environ.get("FLOPLENS_FORK") != "0"


class Pool:
    """Keeps one fresh worker ready. Where that takes seconds, it also keeps the one that last counted."""

    def __init__(self, python: str, role: str = "spare") -> None:
        self.python, self._role = python, role
        self._forks = forks() and role != DYNAMO
        self._preparer = ThreadPoolExecutor(1, "floplens-pool")
        self._lock = threading.Lock()
        self._turn = threading.RLock()
        """Several threads may take workers and retire them."""
        self._next: Future[Worker] | None = None
        self._starting: Worker | None = None
        self._spare: Worker | None = None
        """Without fork, the one that `_next` gives, once it has started."""
        self._kept: tuple[Worker, bool] | None = None
        """With whether its last count had the guard, which Linux cannot lift again."""
        self._parent: tuple[Worker, socket.socket] | None = None
        self._scratch: str | None = None
        self._learned: deque[str] = deque()
        self._untold: list[str] = []
        """The part of `_learned` that the warm parent lacks."""
        self._imports: dict[str, None] = {}
        self._imported = 0
        self._spare_at = 0.0
        self._shut = self._is_stopping = False
        self.packages = installed_packages()
        """As the workers know them."""
        self.followed: dict[object, object] = {}
        """What `following.py` has learned of entry points."""
        self.edited: set[str] = set()
        """Installed files that are being edited, and so must not be imported ahead of time."""

    def scratch(self) -> str:
        with self._lock:
            if self._scratch is None or not os.path.isdir(self._scratch):
                self._scratch = tempfile.mkdtemp(prefix="floplens-")
            return self._scratch

    def _start(self, role: str, handover: socket.socket | None = None) -> Worker:
        if self._shut or self._is_stopping:
            raise Unusable("FlopLens is shutting down")
        self._starting = Worker.spawn(self.python, role, self.scratch(), handover)
        return self._starting

    def _lesson(self, from_nothing: bool) -> wire.Message:
        with self._lock:
            learned, self._untold = list(self._learned) if from_nothing else self._untold, []
            imports = list(self._imports)[0 if from_nothing else self._imported :]
            self._imported = len(self._imports)
        return {"do": "prepare", "learned": learned, "imports": imports, "edited": sorted(self.edited)}

    def _fork(self) -> Worker:
        is_new = self._parent is None
        if self._parent is None:
            ours, theirs = socket.socketpair()
            with theirs:
                try:
                    self._parent = self._start("parent", theirs).await_start(), ours
                except Unusable:
                    ours.close()
                    raise
        parent, handover = self._parent
        parent.send(self._lesson(is_new))
        ours, theirs = socket.socketpair()
        with ours, theirs, suppress(OSError):
            worker = Worker(ours.makefile("rb"), ours.makefile("wb"), None)
            socket.send_fds(handover, [b"w"], [theirs.fileno()])
        try:
            return worker.await_start()
        except Unusable:
            # It was killed, or an import ahead of time took it down.
            self._end_parent()
            self._imports.clear()
            raise

    def _prepare(self) -> Worker:
        if self._forks:
            return self._fork()
        while (
            self._spare is None
            and time.monotonic() < self._spare_at
            and not (self._shut or self._is_stopping)
        ):
            time.sleep(0.02)
        spare, self._spare = self._spare, None
        worker = spare or self._start(self._role)
        worker.send(self._lesson(from_nothing=spare is None))
        try:
            self._spare = worker.await_start()
        except Unusable:
            if not self._is_stopping:
                self._imports.clear()  # one of them may have taken it down
            raise
        return worker

    def warm(self, anew: bool = False) -> None:
        """It never blocks: a thread that is taking a worker has begun to start one.

        With `anew`, a spare that is ready takes in the latest lessons.
        """
        if self._turn.acquire(blocking=False):
            try:
                if anew or self._next is None:
                    self._next = self._preparer.submit(self._prepare)
            finally:
                self._turn.release()

    def take(self) -> Worker:
        """A fresh one. Raises Unusable."""
        with self._turn:
            self._notice_installs()
            return self._take()

    def take_for_count(self, guarded: bool) -> Worker:
        """One that is as good as fresh. Raises Unusable."""
        with self._turn:
            self._notice_installs()
            if self._forks:
                return self._take()
            self._role = KEPT
            pause_s = PAUSE_BEFORE_A_SPARE_S if self._kept is None else 0.0
            worker = self._take_kept(guarded) or self._take(pause_s)
            return Loan(worker, guarded) if worker.role == KEPT else worker

    def _take_kept(self, guarded: bool) -> Worker | None:
        if self._kept is None:
            return None
        worker, was_guarded = self._kept
        try:
            if guarded or not was_guarded:
                worker.await_start().is_reused = True
                return worker
        except Unusable as reason:
            log.info("a worker is replaced: %s", reason)
        finally:
            self._kept = None
        worker.close()
        return None

    def _notice_installs(self) -> None:
        if (packages := installed_packages()) != self.packages:
            self.stop()  # what is warm has imported the old ones
            self.packages = packages
            with self._lock:
                self._learned.clear()
                self.followed.clear()

    def _take(self, pause_s: float = 0.0) -> Worker:
        self._spare_at = 0.0
        for last_try in (False, True):
            self.warm()
            ready, self._next = self._next, None
            try:
                assert ready is not None
                worker, self._spare = ready.result(), None
                break
            except Unusable:
                if last_try or self._shut:
                    raise
        if not self._forks and self._role != DYNAMO:
            self._spare_at = time.monotonic() + pause_s
            self.warm()
        return worker

    def retire(self, worker: Worker, learned: str, imports: Sequence[str]) -> None:
        if isinstance(worker, Loan) and worker.finish() and self._kept is None and not self._shut:
            self._kept = worker.worker, worker.is_guarded
        else:
            worker.close()
        with self._lock:
            is_news = not self._imports.keys() >= set(imports)
            is_served = isinstance(worker, Loan) and self._kept is not None and not is_news
            self._spare_at = time.monotonic() + PAUSE_BEFORE_A_SPARE_S * is_served
            if learned:
                self._learned.append(learned)
                self._untold.append(learned)
            while len(self._learned) > 1 and sum(map(len, self._learned)) > MAX_LEARNED_BYTES:
                self._learned.popleft()
            del self._untold[: -len(self._learned)]
            self._imports.update(dict.fromkeys(imports))
        if not self._shut and self._role != DYNAMO:
            self.warm(anew=is_news and not self._forks)

    def _end_parent(self) -> None:
        parent, self._parent = self._parent, None
        if parent is not None:
            parent[0].close()
            parent[1].close()

    def interrupt(self) -> None:
        """Ends whatever is starting, from any thread."""
        for worker in (self._starting, self._parent and self._parent[0], self._kept and self._kept[0]):
            if worker:
                worker.kill()

    def shut_down(self) -> None:
        """From any thread: makes a `take` that is waiting fail, and starts nothing more."""
        self._shut = True
        self.interrupt()

    def stop(self) -> None:
        """Ends every process. The next `take` starts afresh, with what has been learned."""
        waiting, self._next = self._next, None
        kept, self._kept = self._kept, None
        if kept is not None:
            kept[0].close()
        self._is_stopping = True
        while waiting is not None:
            self.interrupt()
            with suppress(Unusable):
                try:
                    waiting.result(0.05).close()
                except FutureTimeout:
                    continue
            break
        self._is_stopping = False
        self._end_parent()
        self._starting = self._spare = None

    def close(self) -> None:
        self.stop()
        with self._lock:
            scratch, self._scratch = self._scratch, None
        if scratch is not None:
            shutil.rmtree(scratch, ignore_errors=True)
