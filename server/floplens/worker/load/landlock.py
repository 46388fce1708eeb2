"""Has Linux refuse every change to a file outside a few folders, whatever code attempts it.

See https://docs.kernel.org/userspace-api/landlock.html.
"""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38
_RIGHTS_SINCE_VERSION = {
    1: 1 << 1 | sum(1 << bit for bit in range(4, 13)),  # writing, removing and making
    2: 1 << 13,  # moving between folders
    3: 1 << 14,  # truncating
}


def allow_changes_only_in(folders: Iterable[str]) -> bool:
    """For good, for the calling thread and all that it starts. False where the system cannot."""
    if sys.platform != "linux":
        return False
    libc = ctypes.CDLL(None)

    def call(*arguments: int | bytes | None) -> int:
        return int(libc.syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)))

    version = call(_CREATE_RULESET, None, 0, _ASK_VERSION)
    rights = sum(bits for since, bits in _RIGHTS_SINCE_VERSION.items() if version >= since)
    rules = call(_CREATE_RULESET, struct.pack("=Q", rights), 8, 0) if rights else -1
    if rules < 0:
        return False
    for folder in filter(os.path.isdir, folders):
        descriptor = os.open(folder, os.O_PATH)
        call(_ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    restricted = call(_RESTRICT_SELF, rules, 0) == 0
    os.close(rules)
    return restricted
