"""What a count has read, so that it can be repeated when any of that changes."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

Stamp = bool | str
"""A file's time and size; or only whether it exists, if that is all that was asked."""


def stamp(path: str) -> Stamp:
    try:
        facts = os.stat(path)
    except (OSError, ValueError):
        return False
    return f"{facts.st_mtime_ns} {facts.st_size}"


class Reads(NamedTuple):
    files: Mapping[str, Stamp] = {}
    sought: Sequence[str] = ()
    """Words that were looked for in the whole project, in lower case."""

    def with_those_of(self, other: "Reads") -> "Reads":
        """Where both have read a file, the earlier stamp stands."""
        looked = {path: was for path, was in self.files.items() if path not in other.files}
        read = {path: was for path, was in self.files.items() if isinstance(was, str)}
        return Reads({**other.files, **looked, **read}, sorted({*self.sought, *other.sought}))

    def renewed(self) -> "Reads":
        """The same files, as they are now."""
        now = {p: stamp(p) if isinstance(was, str) else os.path.exists(p) for p, was in self.files.items()}
        return Reads(now, self.sought)

    def changed(self) -> set[str]:
        """Those of the files that are no longer as they were."""
        return {path for path, now in self.renewed().files.items() if now != self.files[path]}
