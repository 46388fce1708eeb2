"""Which operator of the forward pass made each storage, and which ones read it."""

from collections import defaultdict
from functools import cached_property

from floplens.worker.tracing.ledger import ALIVE, Block
from floplens.worker.tracing.recording import Recording


class Dataflow:
    """Views do not show here, since a view shares its storage."""

    def __init__(self, recording: Recording, returned: set[int]) -> None:
        self.recording = recording
        self._returned = returned

    @cached_property
    def operands(self) -> dict[int, list[Block]]:
        """By row, in order."""
        operands = dict(self.recording.operands)
        for first, recipe, blocks in self.recording.followed:
            for row, places in recipe.reads:
                operands[first + row] = [*map(blocks.__getitem__, places)]
        return dict(sorted(operands.items()))

    def name(self, row: int) -> str:
        return self.recording.kernels[self.recording.row_kernel[row]].name.removeprefix("aten::")

    def rows_of(self, *names: str) -> list[int]:
        recording = self.recording
        wanted = {n for n, kernel in enumerate(recording.kernels) if kernel.name.endswith(names)}
        rows = range(recording.forward_rows if wanted else 0)
        return [row for row in rows if recording.row_kernel[row] in wanted]

    @cached_property
    def _readers(self) -> dict[int, list[int]]:
        readers = defaultdict(list)
        for row, blocks in self.operands.items():
            for block in blocks:
                readers[id(block)].append(row)
        return readers

    def readers(self, block: Block) -> list[int]:
        return self._readers.get(id(block), [])

    @cached_property
    def _results(self) -> dict[int, Block]:
        return {block.born: block for block in reversed(self.recording.blocks)}

    def result(self, row: int) -> Block | None:
        """The first, if there are several."""
        return self._results.get(row)

    def escapes(self, block: Block) -> bool:
        """Whether the model returns it, or keeps it after the call."""
        return id(block) in self._returned or block.died == ALIVE
