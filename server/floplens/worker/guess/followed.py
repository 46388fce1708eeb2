"""Asks the host to follow the project's entry points, and turns what they build into ways to try."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence

from floplens.protocol.following import Built, Followed
from floplens.source.evidence import IN_PROJECT, Use
from floplens.source.launches import DOCUMENTED, Entry
from floplens.worker.process.runtime import Runtime


class Following:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._answers: dict[tuple[str, int], tuple[Entry, Followed] | bool] = {}
        self.notes: dict[str, str] = {}

    def _ask(self, name: str, rank: int, may_run: bool = True) -> tuple[Entry, Followed] | bool:
        if self._answers.get((name, rank), True) is True:
            reply = self._runtime.ask("follow", name=name, rank=rank, may_run=may_run)
            self._answers[name, rank] = reply["answer"]
        return self._answers[name, rank]

    def is_pending(self, name: str) -> bool:
        return self._ask(name, DOCUMENTED, may_run=False) is True

    def _built(self, name: str, rank: int) -> list[Built]:
        """The models that are of that class or contain it, the outermost first."""
        answer = self._ask(name, rank)
        built = () if isinstance(answer, bool) else answer[1].built
        return [each for each in built if each.model and name in each.contains]

    def sizes(self, name: str) -> Mapping[str, Sequence[int]]:
        """Of the script that builds the class. They hold however else it comes to be built."""
        if isinstance(answer := self._ask(name, DOCUMENTED), bool):
            return {}
        return answer[1].sizes if any(each.name == name for each in answer[1].built[:1]) else {}

    def is_whole(self, name: str) -> bool:
        """Whether a script's model is of that very class."""
        return any(each.name == name for each in self._built(name, DOCUMENTED)[:1])

    def uses(self, name: str, rank: int, read: Callable[[Built], Use | None]) -> Iterator[tuple[str, Use]]:
        """Each with its class. What the script then does to its model comes from `read`."""
        if isinstance(answer := self._ask(name, rank), bool):
            return
        entry, followed = answer
        if followed.is_late and not any(each.inputs for each in followed.built):
            words = f"{os.path.basename(entry.script)} could not be followed to its first batch."
            self.notes[name] = f"{words} It crashed, or took longer than the setting `timeout`."
        for each in self._built(name, rank):
            use = read(each) or Use("", [], IN_PROJECT)
            sources = [*filter(None, [entry.written]), *each.sources]
            yield (
                each.name,
                use._replace(
                    model=each.model,
                    inputs=[*each.inputs, *use.inputs * (entry.written is None)],
                    rank=IN_PROJECT,
                    sources=sources,
                    precision=each.precision,
                    sizes=followed.sizes,
                    arguments=each.arguments,
                    doubt=each.doubt,
                ),
            )
