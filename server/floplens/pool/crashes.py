"""Reads why a worker died from the stack that it left behind."""

import os
import re
from collections.abc import Callable

from floplens.protocol.results import Failure

TIMEOUT, CRASH, SILENT_END = "timeout", "crash", "silent end"

_REPORT = re.compile(r"^(?=Timeout \(|Fatal Python error|Windows fatal exception)", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in ', re.MULTILINE)


def _unescaped(path: str) -> str:
    """faulthandler writes every character outside ASCII as an escape."""
    escape = r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|\\U[0-9a-f]{8}"
    return path if os.path.exists(path) else re.sub(escape, lambda match: chr(int(match[0][2:], 16)), path)


def explain(scratch: str, timeout_s: float, is_users: Callable[[str], bool]) -> Failure:
    try:
        with open(os.path.join(scratch, "crash.txt"), encoding="ascii", errors="replace") as file:
            dump = file.read(2**20)
    except OSError:
        dump = ""
    # On Windows an exception that was then handled leaves a report too.
    dump = _REPORT.split(dump)[-1]
    if dump.startswith("Timeout"):
        kind, message = TIMEOUT, f"The code was still running here when its {timeout_s:g} s were up"
    elif fatal := re.match(r"(?:Fatal Python error|Windows fatal exception): (.*)", dump):
        kind, message = CRASH, f"The code crashed Python: {fatal[1]}"
    else:
        kind, message = SILENT_END, "The code ended Python, or the system did, before the run was over"
    # The main thread comes last, and in each thread the innermost frame first.
    for thread in reversed(dump.split("\n\n")):
        for path, line in _FRAME.findall(thread):
            if is_users(_unescaped(path)):
                return Failure(message, _unescaped(path), int(line), exception=kind)
    return Failure(message, exception=kind)
