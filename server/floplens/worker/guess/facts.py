"""What a built model's layers and attributes tell of its input."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from floplens.source import vocabulary as words
from floplens.source.shapes import Written
from floplens.worker.guess.guesses import FLOAT, INDEX, Guess, Option, one

MAX_GUESSED_LENGTH = 4096
MAX_SCRIPTS_TOKENS = 32768
"""More are the most that a language model allows, and not what it is run on."""
_modules: Any = nn.modules


class Facts:
    """What a built model tells about its input."""

    def __init__(
        self, model: nn.Module, arguments: dict[str, Any], sizes: Mapping[str, Sequence[int]]
    ) -> None:
        """`arguments` are those of its constructor, as far as they are known, and `sizes` its script's."""
        self.model = model
        self.modules = list(model.modules())[:400]
        self.named: dict[str, Any] = {}
        holders = [arguments, *(vars(module) for module in self.modules[:12])]
        configs = [
            value
            for holder in holders[:2]
            for name, value in holder.items()
            if words.CONFIG.match(name.strip("_")) or name == "dims"
        ]
        holders[2:2] = [
            config if isinstance(config, dict) else getattr(config, "__dict__", {}) for config in configs
        ]
        holders.insert(2, getattr(model, "pretrained_cfg", None) or {})
        for name, value in (item for holder in holders for item in holder.items()):
            if type(value) in (int, tuple, list) and value:
                self.named.setdefault(str(name).lower(), value)
        self.named |= {
            name: sides[0] if len(sides) == 1 else list(sides)
            for name, sides in sizes.items()
            if name not in self.named
        }
        if any(hasattr(config, "to_diff_dict") for config in configs):
            self.named.pop("max_length", None)  # in transformers it is a setting of generation
        self.first = list(self._first_layers(self.modules))
        if (
            any(isinstance(m, nn.Conv2d) and m.in_channels == 3 for m in self.modules)
            and dict(self.first).get("2d", 0) > 16
        ):
            self.first = [("2d", 3), *self.first]  # its stem was not the first to be built
        tables = [m.num_embeddings for m in self.modules if isinstance(m, (nn.Embedding, nn.EmbeddingBag))]
        self.table = tables[0] if tables else words.USUAL_COUNT
        self.has_table = bool(tables)
        lengths = (v for k, v in self.named.items() if words.LENGTH.match(k) and type(v) is int)
        self.length = next((n for n in lengths if 1 < n <= MAX_GUESSED_LENGTH), words.USUAL_LENGTH)
        if "seq_len" in sizes and not (tables and sizes["seq_len"][0] > MAX_SCRIPTS_TOKENS):
            self.length = sizes["seq_len"][0]
        elif "samples" in sizes and not tables:
            takes_wave = self.first[:1] in ([], [("1d", 1)], [("1d", 2)])
            if takes_wave or "hop" in sizes:
                self.length = sizes["samples"][0] // (1 if takes_wave else sizes["hop"][0])
        self.sides = self._sides()
        is_series = {"seq_len", "enc_in"} <= sizes.keys()
        self.scripts = [one(FLOAT, 1, self.length, sizes["enc_in"][0])] if is_series else []
        """What its script says that the first argument is."""
        widths = [size for kind, size in self.first if kind == "features"]
        widths += [
            v for k, v in self.named.items() if type(v) is int and words.size_for(k) in (64, 512) and v > 1
        ]
        widths += [p.shape[-1] for p in model.parameters() if not nn.parameter.is_lazy(p) and p.dim()][:1]
        self.width = widths[0] if widths else words.USUAL_WIDTH
        self.channels = next(
            (size for kind, size in self.first if kind.endswith("d")), widths[0] if widths else 3
        )
        ordered = [m for m in self.modules if isinstance(m, (nn.MultiheadAttention, nn.RNNBase))]
        kinds = " ".join(type(m).__name__ for m in self.modules).lower()
        start = next((m for m in self.modules if m._parameters), None)
        # A first layer that keeps its width is fed hidden states, and those come one for each position.
        takes_states = isinstance(start, nn.Linear) and start.in_features == start.out_features
        self.sequential = bool(ordered or takes_states or re.search("att(n|ention)|transformer|token", kinds))

    @staticmethod
    def _first_layers(modules: Sequence[nn.Module]) -> Iterator[tuple[str, int]]:
        """The kind of tensor that each layer takes, with its size; each kind once, the earliest first."""
        seen = set()
        convolves = any(isinstance(m, _modules.conv._ConvNd) for m in modules)
        for m in modules:
            found = None
            if isinstance(m, _modules.conv._ConvNd):
                found = f"{len(m.kernel_size)}d", m.in_channels or 3
            elif isinstance(m, (nn.BatchNorm2d, nn.GroupNorm)) and not convolves:
                found = "2d", m.num_features if isinstance(m, nn.BatchNorm2d) else m.num_channels
            elif isinstance(m, (nn.Embedding, nn.EmbeddingBag)):
                found = "ids", m.num_embeddings
            elif isinstance(
                m,
                (nn.Linear, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention, nn.LayerNorm, nn.BatchNorm1d),
            ):
                sizes = (
                    getattr(m, name, 0) for name in ("in_features", "input_size", "embed_dim", "num_features")
                )
                found = (
                    "features",
                    next(filter(None, sizes), 0)
                    or (getattr(m, "normalized_shape", None) or [words.USUAL_WIDTH])[-1],
                )
            if found and found[0] not in seen:
                seen.add(found[0])
                yield found

    def _sides(self) -> tuple[int, int]:
        for name, value in self.named.items():
            sides = [value] * 2 if type(value) is int else list(value)[-2:]
            is_features = (
                name in ("input_size", "in_size", "inp_size")
                and type(value) is int
                and not any(k == "2d" for k, _ in self.first[:1])
            )
            if words.IMAGE_SIDE.match(name) and len(sides) == 2 and not is_features:
                if all(type(side) is int and 4 <= side <= 4096 for side in sides):
                    return sides[0], sides[1]
        return words.USUAL_SIDE, words.USUAL_SIDE

    def of_kind(self, kind: str, size: int) -> list[Option]:
        # A layer with many channels sits deep in a network, where maps are small.
        sides = self.sides if size <= 16 or self.sides != (words.USUAL_SIDE,) * 2 else (56, 56)
        # And a decoder that names a resolution means that of its output.
        maps = [(sides[0] // 8, sides[1] // 8)] * (size >= 64 and min(sides) >= 128) + [sides]
        tokens = (1, self.length)
        flat, sequence = one(FLOAT, 1, size), one(FLOAT, *tokens, size)
        return {
            "1d": [one(FLOAT, 1, size, self.length if self.length != words.USUAL_LENGTH else 1024)],
            "2d": [one(FLOAT, 1, size, *each) for each in maps],
            "3d": [one(FLOAT, 1, size, 16, *(sides if sides[0] < 112 else (112, 112)))],
            "ids": [
                one(INDEX, *tokens, high=size),
                one(INDEX, 1, high=size),
                one(INDEX, self.length, 1, high=size),
            ],
            "features": [sequence, flat] if self.sequential else [flat, sequence],
        }[kind]

    def for_layer(self, path: str) -> list[Option]:
        """For an argument that goes straight into that layer."""
        try:
            return self.for_module(self.model.get_submodule(path))
        except AttributeError:
            return []

    def for_module(self, module: nn.Module) -> list[Option]:
        first = next(self._first_layers(list(module.modules())), None)
        return self.of_kind(*first) if first else []

    def tensors(self) -> list[Option]:
        """For an argument of which nothing else is known."""
        options = [option for kind, size in self.first[:3] for option in self.of_kind(kind, size)[:2]]
        plain = [self.of_kind("2d", self.channels), self.of_kind("features", self.width)]
        featured = any(words.size_for(name) == words.USUAL_WIDTH for name in self.named)
        options += [option for kind in (plain[::-1] if featured else plain) for option in kind]
        options += [
            one(FLOAT, 1, 196, self.width),
            one(FLOAT, 1, 14, 14, self.width),
            *self.of_kind("2d", 3),
        ]
        options += [*self.of_kind("1d", self.channels), one(FLOAT, 1), *self.of_kind("3d", self.channels)]
        return options + self.of_kind("ids", self.table)[1:] + [one(FLOAT, 1, 8, self.length, 64)]

    def _size_of_axis(self, letter: str) -> int:
        """Of a clip of poses, or of a series on a graph. It is 0 if nothing names it."""
        pattern = words.SKELETON[letter]
        named = (value for name, value in self.named.items() if pattern.match(name) and type(value) is int)
        # A joint has a few coordinates, and a clip many frames. Other sizes are those of a layer further in.
        return next((value for value in named if {"c": value < 10, "t": value > 5}.get(letter, True)), 0)

    def poses(self, axes: Sequence[str]) -> list[Option]:
        """For an argument whose axes are named as in `N, C, T, V, M = x.shape`."""
        letters = [{"v": "j", "f": "t"}.get(axis, axis) for axis in axes[1:]]
        frames = words.USUAL_LENGTH if self.length == self._size_of_axis("j") else self.length
        sizes = {"t": frames, "c": 3 if "m" in letters else 2, "m": 1}
        sizes |= {letter: size for letter in words.SKELETON if (size := self._size_of_axis(letter))}
        is_known = "j" in letters and sizes.keys() >= set(letters)
        return [one(FLOAT, 1, *(sizes[letter] for letter in letters))] if is_known else []

    def _series(self) -> int | None:
        """How many channels its constructor has been told that the input has."""
        named = (value for name, value in self.named.items() if words.SERIES.match(name))
        return next((value for value in named if type(value) is int), None)

    def written(self, shape: Written, name: str) -> Option:
        sides = []
        for at, side in enumerate(word.lower().replace(" ", "_") for word in shape.sides):
            spatial = len(shape.sides) >= 4 and at >= len(shape.sides) - 2
            if side.isdigit():
                sides.append(int(side))
            elif re.fullmatch(r"b|bs|bsz|n?batch\w*|b_size", side) or (at == 0 and side == "n"):
                sides.append(1)
            elif type(self.named.get(side.removeprefix("self."))) is int:
                sides.append(self.named[side.removeprefix("self.")])
            elif re.fullmatch(r"n|v|j|\w*(node|joint)s?", side) and (nodes := self._size_of_axis("j")):
                sides.append(nodes)
            elif re.fullmatch(r"h|w|height|width", side) or (spatial and not re.match("c|d", side)):
                sides.append(
                    self.of_kind("2d", self.channels)[0].tensors[0].shape[-1 if side[0] == "w" else -2]
                )
            elif re.search(r"^(t|l|s|n)(_?\d|_in)?$|seq|len|time|tok|ctx|step|frame", side):
                sides.append((self._size_of_axis("t") or 16) if len(shape.sides) == 5 else self.length)
            elif not re.search(r"^[deh]$|dim|hid|emb|model", side) and (series := self._series()):
                sides.append(series)
            else:
                sides.append(self.channels if len(shape.sides) >= 4 and at == 1 else self.width)
        integer = shape.integer or (
            self.has_table and len(sides) <= 2 and bool(words.TOKENS.search(name) or words.LABEL.match(name))
        )
        authors = all(side.isdigit() or size == 1 for side, size in zip(shape.sides, sides, strict=True))
        guess = Guess(INDEX if integer else FLOAT, tuple(sides), self.table)
        return Option("{}", (guess,), authors and (len(sides) < 2 or max(sides) > 1))
