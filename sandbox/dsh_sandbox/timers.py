"""A loop's timers, numbered so that a tape can say which of them fired."""

import asyncio
import heapq
import itertools
import math
from typing import Any

_serials = itertools.count(1)


class Timer(asyncio.TimerHandle):
    __slots__ = ("serial",)

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.serial = next(_serials)


class Timers:
    """Takes timers out of a loop's heap. Cancelled ones are dropped as they come to its top."""

    def __init__(self, heap: list[Timer]) -> None:
        self._heap = heap

    def __bool__(self) -> bool:
        while self._heap and self._heap[0].cancelled():
            heapq.heappop(self._heap)
        return bool(self._heap)

    def first_deadline(self) -> float:
        return self._heap[0].when() if self else math.inf

    def take_due(self, now: float) -> list[Timer]:
        due = []
        while not self.first_deadline() > now:  # Written so that a deadline of NaN is due, as it is in asyncio.
            due.append(heapq.heappop(self._heap))
        return due

    def take(self, serial: int, latest: float) -> Timer | None:
        """The timer with this number, if it is due by ``latest``."""
        passed, found = [], None
        while found is None and not self.first_deadline() > latest:
            timer = heapq.heappop(self._heap)
            if timer.serial == serial:
                found = timer
            else:
                passed.append(timer)
        for timer in passed:
            heapq.heappush(self._heap, timer)
        return found
