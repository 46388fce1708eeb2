"""Finds each layer's earlier self, although layers have been inserted, removed, renumbered or renamed."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

MAX_ALIGNED_PAIRS = 250_000


class Node(NamedTuple):
    path: str
    type: str
    description: str
    params: int
    flops: int

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def nameless(self) -> "Node":
        return self._replace(path="")


Pairs = Iterator[tuple[Node, Node]]
_LIKENESS: tuple[Callable[[Node], Hashable], ...] = (
    lambda node: node.nameless,
    lambda node: (node.type, node.description, node.params),
    lambda node: node.type,
)
"""From the closest to the loosest."""


def children_of(nodes: Sequence[Node]) -> dict[str, list[Node]]:
    children = defaultdict(list)
    for node in nodes:
        if node.path:
            children[node.path.rpartition(".")[0]].append(node)
    return children


def _aligned(before: Sequence[Node], after: Sequence[Node], level: int = 0) -> Pairs:
    """Keeps their order, as a diff of text does. Between two matches it tries the next looser likeness."""
    if level == len(_LIKENESS) or not before or not after:
        return
    old, new = ([_LIKENESS[level](node) for node in nodes] for nodes in (before, after))
    shorter = min(len(old), len(new))
    head = next((at for at in range(shorter) if old[at] != new[at]), shorter)
    tail = next((at for at in range(shorter - head) if old[-1 - at] != new[-1 - at]), shorter - head)
    yield from zip(before[:head], after[:head], strict=True)
    yield from zip(before[len(old) - tail :], after[len(new) - tail :], strict=True)
    before, after = before[head : len(old) - tail], after[head : len(new) - tail]
    if len(before) * len(after) > MAX_ALIGNED_PAIRS:
        yield from zip(before, after, strict=False)
        return
    matcher = SequenceMatcher(None, old[head:][: len(before)], new[head:][: len(after)], autojunk=False)
    for tag, a, a_end, b, b_end in matcher.get_opcodes():
        if tag == "equal":
            yield from zip(before[a:a_end], after[b:b_end], strict=True)
        else:
            yield from _aligned(before[a:a_end], after[b:b_end], level + 1)


def _siblings(before: Sequence[Node], after: Sequence[Node]) -> list[tuple[Node, Node]]:
    series: dict[str, tuple[list[Node], list[Node]]] = defaultdict(lambda: ([], []))
    for side, nodes in enumerate((before, after)):
        for node in nodes:
            series[node.name.rstrip("0123456789")][side].append(node)
    pairs: list[tuple[Node, Node]] = []
    for stem, (old, new) in series.items():
        named = {node.name: node for node in old}
        if stem and named.keys() == {node.name for node in new}:
            pairs += [(named[node.name], node) for node in new]
        else:
            pairs += _aligned(old, new)
    taken = [{pair[side].path for pair in pairs} for side in (0, 1)]
    renamed = defaultdict(list)
    for node in before:
        if node.path not in taken[0]:
            renamed[node.nameless].append(node)
    for node in after:
        if node.path not in taken[1] and renamed[node.nameless]:
            pairs.append((renamed[node.nameless].pop(0), node))
    return pairs


def match(before: Sequence[Node], after: Sequence[Node]) -> dict[str, Node]:
    """The earlier self of each layer that has one, by its path now. Each list starts with its model."""
    old, new = children_of(before), children_of(after)
    pairs = [(before[0], after[0])]
    for earlier, now in pairs:
        pairs += _siblings(old.get(earlier.path, ()), new.get(now.path, ()))
    return {now.path: earlier for earlier, now in pairs}
