"""What the user has picked or asked for, one small file for each thing. Nothing here is ever evicted."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgpack
import platformdirs

from floplens import files
from floplens.protocol.reads import stamp

FORMAT = 1
"""A record is a map, with this under "format". One that a later release wrote is left as it is."""

Record = TypeVar("Record")
log = logging.getLogger(__name__)


def _folder(kind: str) -> Path:
    usual = platformdirs.user_data_path("floplens", appauthor=False)
    return Path(os.environ.get("FLOPLENS_CACHE") or usual, kind)


def _file(kind: str, path: str, name: str) -> Path:
    return _folder(kind) / f"{files.digest(path)}-{files.digest(name)[:8]}.{FORMAT}.msgpack"


def write(kind: str, path: str, name: str, fields: Mapping[str, Any] | None) -> bool:
    """The record of that name for that source file. None removes it. Returns whether that worked."""
    try:
        if fields is None:
            _file(kind, path, name).unlink(missing_ok=True)
        else:
            record = {"format": FORMAT, "path": path, "name": name, **fields}
            files.replace(_file(kind, path, name), msgpack.packb(record, unicode_errors="surrogatepass"))
    except OSError as error:
        log.warning("This change to the %s of %s lasts only until the window closes: %s", kind, path, error)
        return False
    return True


def read(
    kind: str, parse: Callable[[Any], Record], path: str | None = None
) -> Iterator[tuple[str, str, Record]]:
    """Each with its source file and its name, the oldest first. With `path`, only that file's."""
    found = _folder(kind).glob(f"{files.digest(path) if path else ''}*.{FORMAT}.msgpack")
    for file in sorted(found, key=lambda file: str(stamp(str(file)))):
        try:
            record = msgpack.unpackb(file.read_bytes(), unicode_errors="surrogatepass")
            yield str(record["path"]), str(record["name"]), parse(record)
        except Exception as error:  # whatever a damaged record makes its readers raise
            log.warning("%s cannot be read, and is left as it is: %r", file, error)
