"""What a script says of its samples, where its data is not here to show them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from torch import nn

from floplens.source import vocabulary
from floplens.worker.machine.patching import Patch

MAX_DEPTH = 4
MAX_FIELDS = 300
USUAL_RATE = 16000
_FOR_TESTING = re.compile(r"test|val|eval|infer")
_SIDE_OF_A_DATA_SET = {"CIFAR": 32, "SVHN": 32, "MNIST": 28, "STL10": 96}
_SECONDS = re.compile(r"^(segment|duration|seg_len|seconds|chunk_sec\w*)$")
_SAMPLES = re.compile(r"^(segment|chunk|audio|sample|cut)_(size|len(gth)?|samples)$")
_HOP = re.compile(r"^hop_(size|len(gth)?|samples)$")
_RATE = re.compile(r"^(sampl(e|ing)_rate|sr)$")
_RESIZES, _SIZE = re.compile("Crop|Resiz|Rescal|Scale"), re.compile(r"(^|output_|crop_|im\w+_)size$")
_HEIGHT = re.compile(r"(|(?:im|input|crop|train)\w*?)(height|(?<=.)h)")
_WIDTHS = {"height": "width", "h": "w"}
_PATCH = re.compile(r"patch_?size$|^train_ps$")
MOST_OF_A_TOKEN = 32
"""A larger patch is a training sample."""
# From the most telling to the least.
_TRANSFORM, _DATA_SET, _NAMED, _NAMED_FOR_TESTING = range(4)


def _fields(value: Any) -> Iterator[tuple[str, Any]]:
    is_settings = isinstance(value, type) and vocabulary.CONFIG.match(
        value.__name__.replace("Config", "_config")
    )
    is_opaque = isinstance(value, (nn.Module, type(re))) or (callable(value) and not is_settings)
    with suppress(Exception):
        fields = value if isinstance(value, Mapping) else {} if is_opaque else vars(value)
        for key in islice(list(fields), MAX_FIELDS):
            if isinstance(key, str) and key[:1] != "_":
                yield key.lower(), fields[key]


def _sides(value: Any) -> list[int]:
    sides = [value] * 2 if type(value) is int else list(value)[-2:] if isinstance(value, Sequence) else []
    return sides if len(sides) == 2 and all(type(side) is int and 8 <= side <= 8192 for side in sides) else []


def _pairs(fields: Mapping[str, Any]) -> Iterator[list[int]]:
    for name, height in fields.items():
        if (found := _HEIGHT.fullmatch(name)) and (width := fields.get(found[1] + _WIDTHS[found[2]])):
            yield from filter(None, [_sides([height, width])])


class Sizes:
    def __init__(self) -> None:
        self._found: dict[str, tuple[int, list[int]]] = {}
        self.sample_rate = USUAL_RATE

    @property
    def found(self) -> dict[str, list[int]]:
        return {name: sizes for name, (_, sizes) in self._found.items()}

    def _offer(self, name: str, rank: int, sizes: list[int]) -> None:
        if sizes and (name not in self._found or rank < self._found[name][0]):
            self._found[name] = rank, sizes

    def patches(self) -> list[Patch]:
        transforms = "torchvision.transforms.transforms torchvision.transforms.v2._container"
        return [
            Patch(transforms, "Compose.__init__", self._of_transforms, "It sizes the images"),
            Patch(
                "torchvision.datasets.vision",
                "VisionDataset.__init__",
                self._of_data_set,
                "Some have one size",
            ),
        ]

    def _of_transforms(self, original: Any, whole: object, transforms: Sequence[Any]) -> None:
        original(whole, transforms)
        self._of_steps(transforms)

    def _of_steps(self, transforms: Sequence[Any]) -> None:
        """The last that crops or resizes decides."""
        steps = (step for step in transforms if _RESIZES.search(type(step).__name__))
        own = [dict(_fields(getattr(step, "__dict__", {}))) for step in steps]
        named = (_sides(value) for fields in own for name, value in fields.items() if _SIZE.search(name))
        sizes = [*filter(None, named), *(sides for fields in own for sides in _pairs(fields))]
        self._offer("image_size", _TRANSFORM, sizes[-1] if sizes else [])

    def of_sample(self, sides: Sequence[int] | int) -> None:
        """Only the shorter one, where the other is up to the data."""
        self._offer("image_size", _DATA_SET, _sides(sides))

    def _of_data_set(self, original: Any, data: object, *args: Any, **kwargs: Any) -> None:
        sides = [side for name, side in _SIDE_OF_A_DATA_SET.items() if name in type(data).__name__]
        self._offer("image_size", _DATA_SET, sides[:1] * 2)
        original(data, *args, **kwargs)

    def of_variables(self, variables: Mapping[str, Any]) -> None:
        """And of their fields, the shallowest first."""
        waiting, seen = [("", 0, variables)], set[int]()
        for path, depth, holder in waiting:
            fields = dict(_fields(holder))
            rank = _NAMED_FOR_TESTING if _FOR_TESTING.search(path) else _NAMED
            numbers = {name: value for name, value in fields.items() if type(value) in (int, float)}
            rates = [int(rate) for name, rate in numbers.items() if _RATE.match(name) and rate > 1000]
            self.sample_rate = rates[0] if rates else self.sample_rate
            for sides in _pairs(numbers):
                self._offer("image_size", rank, sides)
            for name, value in fields.items():
                if type(value).__name__.endswith("Compose") and not _FOR_TESTING.search(f"{path} {name}"):
                    lists = (
                        each for each in getattr(value, "__dict__", {}).values() if isinstance(each, list)
                    )
                    self._of_steps(next(lists, []))
                if vocabulary.SCRIPTS_SIDE.match(name):
                    self._offer("image_size", rank, _sides(value))
                if vocabulary.LENGTH.match(name) and type(value) is int and value > 1:
                    self._offer("seq_len", rank, [value])
                if vocabulary.SKELETON["t"].match(name) and type(value) is int and value > 1:
                    self._offer("frames", rank, [value])
                if vocabulary.SERIES.match(name) and type(value) is int and name != "in_channels":
                    self._offer("enc_in", rank, [value])
                if _SECONDS.match(name) and 0 < numbers.get(name, 0) < 100:
                    self._offer("samples", rank, [round(value * rate) for rate in rates[:1]])
                if rates and _SAMPLES.match(name) and numbers.get(name, 0) > 1000:
                    self._offer("samples", rank, [int(value)])
                if _HOP.match(name) and type(value) is int and value > 1:
                    self._offer("hop", rank, [value])
                if _PATCH.search(name) and numbers.get(name, 0) > MOST_OF_A_TOKEN:
                    self._offer("image_size", rank, _sides(value))
                if (
                    depth < MAX_DEPTH
                    and id(value) not in seen
                    and name not in numbers
                    and len(waiting) < 5000
                ):
                    seen.add(id(value))
                    waiting.append((f"{path} {name}", depth + 1, value))
