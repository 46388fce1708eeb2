"""What following an entry point has shown of a source's classes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from floplens.source.scenario import Source


class Built(NamedTuple):
    """A model that the author's code has built."""

    name: str
    """Its class, if the source defines that."""
    model: str
    """A call that builds it again. An argument that depends on what is absent is a hole. Empty if all are."""
    contains: Sequence[str]
    """The source's classes that it is, or is made of."""
    sources: Sequence[Source]
    """The calls that led there, the innermost first."""
    inputs: Sequence[str] = ()
    precision: str | None = None
    """Of the autocast under which it was called."""
    values: Mapping[str, str] = {}
    """By their text, what the expressions in the code that goes on from `sources` stood for."""
    arguments: Mapping[str, str] = {}
    """Of a call that lacked its data, those that it had, by their names."""
    doubt: Source | None = None
    """Why the script would perhaps build another model if nothing were absent."""


class Followed(NamedTuple):
    built: Sequence[Built] = ()
    """Each comes before its parts."""
    sizes: Mapping[str, Sequence[int]] = {}
    """What the script says of its samples: `image_size`, `seq_len`, a sound's `samples`, and so on."""
    is_late: bool = False
    """Its time was up before its work was."""
