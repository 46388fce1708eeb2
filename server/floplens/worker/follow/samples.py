"""A loader's first batch: one real sample, or else what the data set's own code makes of blank files."""

import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import DataLoader, default_collate

from floplens.worker.follow.tolerance import ABSENT
from floplens.worker.guess.sizes import Sizes
from floplens.worker.machine import modes
from floplens.worker.machine.patching import Patch

BLANKS = ((1111, 1423), (1607, 1259))
"""Heights and widths. A tensor whose shape differs between the two takes its size from the data."""
_OF_ONE_SIZE = {"cityscapes": (1024, 2048), "gopro": (720, 1280), "nyu": (480, 640)}
"""Public data sets, by a word in their class's name."""
SOUND_IN_A_ROW = 200
"""Of samples, for each row of the blank. That makes ten seconds or more."""


def _batched(value: Any) -> Any:
    is_numpys = type(value).__module__ == "numpy" and value.dtype.kind in "biuf"
    if is_numpys or type(value) in (int, float):
        value = torch.as_tensor(value.copy() if is_numpys else value)
    return value[None] if isinstance(value, Tensor) else value


def _has_tensor(batch: Any) -> bool:
    return any(isinstance(each, Tensor) for each in tree_leaves(batch))


class Samples:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self.blank: tuple[int, int] | None = None
        """Of the image that stands in for an absent file, while a data set is being asked."""

    def _read(self, make: Callable[..., Any], original: Any, *args: Any, **kwargs: Any) -> Any:
        """`make` gets the blank's sides, and the reader's arguments but the file."""
        if self.blank is None:
            return original(*args, **kwargs)
        with suppress(Exception):
            if (found := original(*args, **kwargs)) is not None:
                return found
        return make(self.blank, *args[1:], **kwargs)

    def _readers(self) -> list[tuple[str, str, Callable[..., Any]]]:
        """Each with what it gives in the place of a file."""

        def pixels(sides: tuple[int, int], flags: object = 1, *_: Any, **__: Any) -> Any:
            return import_module("numpy").ones((*sides, *[3] * (flags != 0)), "uint8")

        def wave(sides: tuple[int, int], *_: Any, sr: int | None = None, **__: Any) -> tuple[Any, int]:
            samples = import_module("numpy").ones(sides[0] * SOUND_IN_A_ROW, "float32")
            return samples, sr or self._sizes.sample_rate

        def empty(sides: tuple[int, int], mode: str = "r", *_: Any, **__: Any) -> io.BytesIO:
            if mode != "rb":
                raise FileNotFoundError
            return io.BytesIO()

        # fmt: off
        return [
            ("builtins", "open", empty),
            ("PIL.Image", "open", lambda sides, *_, **__: import_module("PIL.Image").new("RGB", sides[::-1])),
            ("cv2 skimage.io._io imageio imageio.v2 imageio.v3", "imread imdecode", pixels),
            ("numpy", "load", lambda sides, *_, **__: pixels(sides)),
            ("torchvision.io", "read_image decode_image",
             lambda sides, *_, **__: torch.ones(3, *sides, dtype=torch.uint8)),
            ("librosa.core.audio", "load", wave),
            ("soundfile", "read", wave),
            ("scipy.io.wavfile", "read", lambda sides, *_, **__: wave(sides)[::-1]),
            ("torchaudio", "load",
             lambda sides, *_, **__: (torch.tensor(wave(sides)[0])[None], wave(sides)[1])),
        ]
        # fmt: on

    def _agreed(self, first: Any, second: Any) -> Any:
        if not isinstance(first, Tensor):
            return first
        is_same = first.shape == second.shape
        if first.dim() == 4 and (side := min(first.shape[2:])) == min(second.shape[2:]):
            self._sizes.of_sample(first.shape[2:] if is_same else side)
        return first if is_same else ABSENT

    def _sample(self, loader: DataLoader[Any], blank: tuple[int, int]) -> Any:
        self.blank = blank
        try:
            sample = loader.dataset[0]
            if loader.collate_fn is not default_collate and loader.batch_size:
                with suppress(Exception):
                    if _has_tensor(batch := loader.collate_fn([sample])):
                        return batch
            return ABSENT if sample is None else tree_map(_batched, sample)
        finally:
            self.blank = None

    def _of_blanks(self, loader: DataLoader[Any]) -> Any:
        """What cannot be known is absent, so that the script still gets to call its model."""
        dataset = loader.dataset
        with suppress(Exception):
            empty = [name for name, own in vars(dataset).items() if isinstance(own, list) and not own]
            vars(dataset).update(dict.fromkeys(empty, ABSENT))
            known = [sides for word, sides in _OF_ONE_SIZE.items() if word in type(dataset).__name__.lower()]
            return tree_map(self._agreed, *(self._sample(loader, blank) for blank in known[:1] * 2 or BLANKS))
        return ABSENT

    def _build(self, original: Any, loader: DataLoader[Any], dataset: Any, *args: Any, **kwargs: Any) -> None:
        """Only how it collates bears on a batch of one."""
        size = None if kwargs.get("batch_size", 1) is None else 1
        original(loader, dataset, size, collate_fn=kwargs.get("collate_fn"))

    def _batches(self, original: Any, loader: DataLoader[Any]) -> Iterator[Any]:
        """One sample is small, and its transforms may need its values."""
        with modes.suspended():
            with suppress(Exception):
                if _has_tensor(batch := next(original(loader))):
                    return iter([batch])
            return iter([self._of_blanks(loader)])

    def patches(self) -> list[Patch]:
        # fmt: off
        return [
            Patch("torch.utils.data", "DataLoader.__init__", self._build, "It would refuse to be empty"),
            Patch("torch.utils.data", "DataLoader.__iter__", self._batches, "One sample shows the shapes"),
            Patch("torch.utils.data", "DataLoader.__len__", lambda original, loader: 1, "Likewise"),
            *(Patch(modules, names, partial(self._read, make), "A blank stands in for an absent file")
              for modules, names, make in self._readers()),
        ]
        # fmt: on
