"""A worker process: its start, and the warm parent that forks it."""

import ctypes
import gc
import os
import re
import signal
import socket
import sys
import warnings
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, NoReturn

from floplens.protocol import wire
from floplens.version import OLDEST_TORCH
from floplens.worker.process.channel import Channel, take_standard_streams

if TYPE_CHECKING:
    from floplens.worker.process.runtime import Runtime

_PR_SET_PDEATHSIG = 1


def _torch_problem() -> str | None:
    wanted = ".".join(map(str, OLDEST_TORCH))
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name == "torch":
            return f"torch is not installed in {sys.executable}. FlopLens needs torch {wanted} or newer"
        return f"torch cannot be imported in {sys.executable}: {error}"
    except Exception as error:
        return f"torch cannot be imported in {sys.executable}: {type(error).__name__}: {error}"
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < OLDEST_TORCH:
        return f"{sys.executable} has torch {torch.__version__}. FlopLens needs {wanted} or newer"
    return None


def _with_dynamo(channel: Channel) -> "type[Runtime]":
    try:
        from floplens.worker.process.dynamo import DynamoRuntime
    except Exception as error:
        channel.send("unusable", message=f"Dynamo cannot be loaded: {type(error).__name__}: {error}")
        os._exit(1)
    return DynamoRuntime


def _fork_on_request(runtime: "Runtime", channel: Channel, handover: socket.socket) -> Channel:
    """The warm parent's life. It returns only in a child, with that child's channel."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while (request := wire.receive_request(channel.reader)) is not None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        runtime.prepare(request)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:  # those that ended meanwhile
                pass
        _, (descriptor,), _, _ = socket.recv_fds(handover, 1, 1)
        gc.freeze()
        if os.fork() == 0:
            os.setsid()
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for inherited in (channel.reader, channel.writer, handover):
                inherited.close()
            return Channel(os.fdopen(descriptor, "rb"), os.fdopen(os.dup(descriptor), "wb"), channel.scratch)
        os.close(descriptor)
    return channel.abandon()


def main(role: str, scratch: str, handover: str = "") -> NoReturn:
    """`role` is "parent" (forks counting workers), "spare", "kept" or "dynamo" (is one), or "engine"."""
    channel = take_standard_streams(scratch)
    if role != "parent":
        channel.listen()
    warnings.simplefilter("ignore")
    gc.disable()
    if problem := _torch_problem():
        channel.send("unusable", message=problem)
        os._exit(1)
    from floplens.worker.process.runtime import Runtime

    job = import_module("floplens.worker.measure.engine" if role == "engine" else "floplens.worker.counting")
    if role == "dynamo":
        del os.environ["TORCHDYNAMO_DISABLE"]
    runtime = (_with_dynamo(channel) if role == "dynamo" else Runtime)(job, counting=role != "engine")
    if role == "parent":
        channel.send("ready")
        channel = _fork_on_request(runtime, channel, socket.socket(fileno=int(handover)))
        channel.listen()
    else:
        runtime.prepare(channel.next_request())
    runtime.serve(channel, is_kept=role == "kept")
