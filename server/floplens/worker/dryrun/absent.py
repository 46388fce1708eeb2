"""Tells whether a script has failed for want of a file, and of which."""

import os
import re
import traceback
from collections.abc import Iterator
from types import FrameType

from torch.utils.data import Dataset

from floplens.source.project import is_within
from floplens.worker.machine.files import disk
from floplens.worker.machine.offline import NoWeights

_REPOSITORY = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)?")


def causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(16):
        if error is not None:
            yield error
            error = error.__cause__ or error.__context__


def _frames(error: BaseException) -> Iterator[FrameType]:
    return (frame for each in causes(error) for frame, _ in traceback.walk_tb(each.__traceback__))


def repository(error: BaseException) -> str:
    """The Hugging Face model that it was loading, if that is not in the cache."""
    names = (frame.f_locals.get("pretrained_model_name_or_path") for frame in _frames(error))
    name = next((name for name in names if isinstance(name, str) and _REPOSITORY.fullmatch(name)), "")
    is_absent = any(isinstance(each, (OSError, TypeError, ValueError)) for each in causes(error))
    return name if is_absent and not os.path.exists(name) and not _has_all(name, error) else ""


def _has_all(name: str, error: BaseException) -> bool:
    """With a config but no vocabulary, a tokenizer fails with whatever error."""
    in_tokenizer = any("tokeniz" in frame.f_globals.get("__name__", "") for frame in _frames(error))
    return not in_tokenizer and not any(isinstance(each, OSError) for each in causes(error))


def _checks_path(error: BaseException) -> bool:
    """Whether it comes from an `assert` that a file is there."""
    line = traceback.extract_tb(error.__traceback__)[-1].line or ""
    return isinstance(error, AssertionError) and bool(re.search("exists|is_?file|is_?dir", line))


def data(error: BaseException) -> str | None:
    """Words for the data that it lacks, or None if it has failed for another reason."""
    for each in causes(error):
        if isinstance(each, (FileNotFoundError, NotADirectoryError)) and each.filename:
            return os.fsdecode(each.filename)
    for frame in _frames(error):
        if frame.f_code.co_name == "load_dataset" and isinstance(name := frame.f_locals.get("path"), str):
            return name if any(isinstance(each, OSError) for each in causes(error)) else None
    values = [value for frame in _frames(error) for value in frame.f_locals.values()]
    if unread := next((value.path for value in values if isinstance(value, NoWeights) and value.path), None):
        return unread
    owners = (frame.f_locals.get("self") for frame in _frames(error) if frame.f_code.co_name == "__init__")
    roots = [
        os.path.abspath(str(vars(each).get("root") or "")) for each in owners if isinstance(each, Dataset)
    ]
    absent = [path for path, was in disk.reads.items() if was is False and "__pycache__" not in path]
    near = [path for path in absent if any(is_within(path, folder) for folder in (*roots, os.getcwd()))]
    if any(isinstance(each, OSError) for each in causes(error)) or (near and (roots or _checks_path(error))):
        return os.path.relpath(max(near[-4:], key=len)) if near else "what it would download"
    return None
