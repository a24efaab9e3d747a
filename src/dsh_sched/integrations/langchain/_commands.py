"""Applying all the commands of a turn, when some are for the parent graph.

LangGraph applies only the first command for the parent that it meets, and leaves this graph with it, dropping whatever
else the step has written. So a turn's commands for the parent are made one. They cannot go with commands for this
graph.
"""

import dataclasses
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from langgraph.types import Command, Send

_MIXED = (
    "the calls of one turn returned commands both for this graph and for its parent. The first would be lost on "
    "leaving for the parent, so none was applied, though the calls have run"
)


class _Updates(list[tuple[str, Any]]):
    """Reading these fails once the turn is known to be mixed, since a command that holds them may have left by then."""

    is_mixed = False

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        if self.is_mixed:
            raise RuntimeError(_MIXED)
        return super().__iter__()


class Handoff:
    """The calls may add their commands in any order, and from any thread. Each gets the same one for the parent."""

    def __init__(self) -> None:
        self._by_place: dict[int, list[Command[Any]]] = {}
        self._has_local = False
        self._updates = _Updates()
        self._targets: list[Any] = []
        self._lock = threading.Lock()

    def add(self, place: int, outputs: Sequence[Any]) -> list[Any]:
        """The outputs of the call at this place in the turn, as the node is to return them."""
        commands = [output for output in outputs if isinstance(output, Command)]
        leaving = [command for command in commands if command.graph == Command.PARENT]
        with self._lock:
            self._has_local |= len(leaving) < len(commands)
            if leaving:
                self._by_place[place] = leaving
                self._join()
            if self._has_local and self._by_place:
                self._updates.is_mixed = True
                raise RuntimeError(_MIXED)
        joined = dataclasses.replace(leaving[0], update=self._updates, goto=self._targets) if leaving else None
        return list(outputs) if joined is None else [*(each for each in outputs if each not in leaving), joined]

    def _join(self) -> None:
        commands = [command for _, commands in sorted(self._by_place.items()) for command in commands]
        self._updates[:] = [pair for command in commands for pair in command._update_as_tuples()]  # noqa: SLF001
        self._targets[:] = [
            target
            for command in commands
            for target in ([command.goto] if isinstance(command.goto, (str, Send)) else command.goto)
        ]
