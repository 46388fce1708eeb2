"""Messages between a host and its workers: one JSON object a line."""

import json
from typing import IO, Any

Message = dict[str, Any]

MAX_MESSAGE_BYTES = 512 * 2**20


def encode(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":"), check_circular=False).encode() + b"\n"


def send(stream: IO[bytes], message: Message) -> None:
    stream.write(encode(message))
    stream.flush()


def receive(stream: IO[bytes]) -> Message | None:
    """The next message, or None once the other side has gone, even in the middle of one."""
    line = stream.readline(MAX_MESSAGE_BYTES)
    if len(line) == MAX_MESSAGE_BYTES:
        raise ValueError(f"a message is larger than the limit of {MAX_MESSAGE_BYTES >> 20} MiB")
    if not line.endswith(b"\n"):
        return None
    message: Message = json.loads(line)
    return message
