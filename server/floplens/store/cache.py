"""Figures on disk, each valid for as long as all that it was worked out from stays as it was."""

import logging
import os
import re
import sys
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeVar

from floplens import files
from floplens.hardware.calibration import cache_folder
from floplens.protocol.decoding import decode
from floplens.protocol.reads import Reads, stamp
from floplens.source import project, text
from floplens.source.listing import CONFIGURATION
from floplens.store import packing

MAX_BYTES = 2**28
"""Of all entries. Those that have been unused for longest make room."""
_LIBRARIES_VARIABLES = re.compile("PYTHON|(PY)?TORCH|CUDA|NCCL|HF_|TRANSFORMERS|ACCELERATE|TIMM|FLOPLENS")
_READS_VARIABLES = re.compile("environ|getenv|env:")

Content = TypeVar("Content")
log = logging.getLogger(__name__)


class Premises(NamedTuple):
    reads: Reads
    """Of the files that were not open."""
    texts: Mapping[str, str]
    """The digest of each that was, since saving a file changes no figure."""
    environment: str = ""


def premises(reads: Reads, open_files: Collection[str], buffers: text.Buffers) -> Premises:
    """`buffers` are those that the count was given."""
    texts = {path: files.digest(_text(path, buffers)) for path in open_files if path in reads.files}
    return Premises(reads._replace(files={p: was for p, was in reads.files.items() if p not in texts}), texts)


def _text(path: str, buffers: text.Buffers) -> str:
    with suppress(OSError, SyntaxError):
        return text.read(path, buffers)
    return ""


def _environment(known: Premises, buffers: text.Buffers) -> str:
    """The variables that those files name, and those of the libraries."""
    paths = (*known.reads.files, *known.texts)
    sources = (
        _text(path, buffers) for path in paths if path.lower().endswith((".py", ".ipynb", *CONFIGURATION))
    )
    words = {word for each in filter(_READS_VARIABLES.search, sources) for word in re.findall(r"\w\w+", each)}
    return files.digest(
        sorted(v for v in os.environ.items() if v[0] in words or _LIBRARIES_VARIABLES.match(v[0]))
    )


@cache
def _own_code() -> str:
    return files.digest(
        [(str(path), stamp(str(path))) for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    )


def _path(key: object) -> Path:
    versions = _own_code(), sys.executable, sys.version, project.installed_packages()
    return cache_folder() / "figures" / files.digest((key, versions))


def _make_room(folder: Path) -> None:
    with os.scandir(folder) as entries:
        found = sorted(((each.stat(), each.path) for each in entries), key=lambda each: -each[0].st_mtime_ns)
    used_bytes = 0
    for facts, path in found:
        used_bytes += facts.st_size
        if used_bytes > MAX_BYTES:
            Path(path).unlink(missing_ok=True)


def keep(key: object, known: Premises, buffers: text.Buffers, content: object) -> None:
    known = known._replace(environment=_environment(known, buffers))
    try:
        # zlib is here for its checksum as much as for the room.
        files.replace(path := _path(key), zlib.compress(packing.pack([known, packing.pack(content)]), 1))
        _make_room(path.parent)
    except OSError as error:
        log.info("the figures could not be kept: %s", error)


def _holds(known: Premises, buffers: text.Buffers) -> bool:
    return (
        all(files.digest(_text(path, buffers)) == was for path, was in known.texts.items())
        and buffers.keys().isdisjoint(known.reads.files)
        and not known.reads.changed()
        and known.environment == _environment(known, buffers)
    )


def recall(key: object, buffers: text.Buffers, kind: type[Content]) -> tuple[Content, Reads] | None:
    """With all that it has read, as that is now. None if it is absent, damaged or outdated."""
    try:
        (reads, *rest), content = packing.unpack(zlib.decompress((path := _path(key)).read_bytes()))
    except (OSError, zlib.error, ValueError, TypeError):
        return None
    if not _holds(known := Premises(Reads(*reads), *rest), buffers):
        return None
    with suppress(OSError):
        path.touch()
    now = Reads({each: stamp(each) for each in known.texts})
    return decode(packing.unpack(content), kind), known.reads.with_those_of(now)
