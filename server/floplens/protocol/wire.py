"""Messages between a host and its workers.

Requests are pickled, so that a worker has the host's records as they are. Answers are one JSON object a
line: a worker has run the user's code, and the host unpickles nothing of it.
"""

import json
import pickle
from typing import IO, Any

Message = dict[str, Any]

MAX_MESSAGE_BYTES = 512 * 2**20
_PICKLE_PROTOCOL = 5


def send_request(stream: IO[bytes], message: Message) -> None:
    stream.write(pickle.dumps(message, _PICKLE_PROTOCOL))
    stream.flush()


def receive_request(stream: IO[bytes]) -> Message | None:
    """The next one, or None once the host has gone."""
    try:
        message: Message = pickle.load(stream)
    except (EOFError, pickle.UnpicklingError):
        return None
    return message


def encode(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":"), check_circular=False).encode() + b"\n"


def send_answer(stream: IO[bytes], message: Message) -> None:
    stream.write(encode(message))
    stream.flush()


def receive_answer(stream: IO[bytes]) -> Message | None:
    """The next one, or None once the worker has gone, even in the middle of one."""
    line = stream.readline(MAX_MESSAGE_BYTES)
    if len(line) == MAX_MESSAGE_BYTES:
        raise ValueError(f"a message is larger than the limit of {MAX_MESSAGE_BYTES >> 20} MiB")
    if not line.endswith(b"\n"):
        return None
    message: Message = json.loads(line)
    return message
