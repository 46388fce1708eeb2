"""Files that several windows share. Each is replaced whole, so none needs a lock."""

import hashlib
import os
import tempfile
from pathlib import Path


def digest(value: object) -> str:
    """Of a value that prints the same in every process."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def replace(path: Path, content: bytes) -> None:
    """Only its owner can read it. Raises OSError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(".draft", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
