"""Who may start and who may commit. No I/O, and no waiting.

Each call has a `Place` in its batch. How far a call has come is its phase, which this module only reads. The rules:

- One call is in admission at a time, and one in commit.
- At most ``cap`` are running; admission counts as running.
- A call is classified when a slot is free for it, and again if the registry changes before it starts.
- An exclusive call starts when all before it have committed; nothing starts until it has committed.
- Any other call starts once no earlier call that it conflicts with is waiting or running. Of those that
  may start, the earliest goes first, so none starves.
- A parked call holds no slot, but keeps its place: it is still a barrier, or still has its claims.
- Commits follow submission order if ``ordered``, and else the order of settling.
"""

import collections
import heapq
from collections.abc import Callable

from ..pipeline.call import Call
from ..pipeline.life import Phase
from ..tools.modes import EXCLUSIVE, ToolExecutionMode
from .claims import READS_EVERYTHING, ClaimTable

_QUEUED, _SETTLED = Phase.QUEUED, Phase.SETTLED


class Place:
    """A call's place in its batch."""

    __slots__ = ("call", "has_started", "index", "mode", "waited_for")

    def __init__(self, call: Call, index: int) -> None:
        self.call = call
        self.index = index
        self.has_started = False
        self.mode: ToolExecutionMode | None = None
        self.waited_for: str | None = None  # The uid of the last conflicting call to end before this one could start.


class Order:
    def __init__(self, cap: int, ordered: bool, classify: Callable[[Call], ToolExecutionMode]) -> None:
        self._cap = cap
        self._ordered = ordered
        self._classify = classify
        self._added = 0
        self._first = 1  # The index of the oldest open call, or of the next to be added.
        self._version = -1
        self.open: dict[int, Place] = {}  # The calls that have not committed.
        self._queue: collections.deque[Place] = collections.deque()
        self._running: dict[Place, None] = {}
        self._parked: dict[Place, None] = {}
        self._settled: collections.deque[Place] = collections.deque()
        self._barrier: Place | None = None
        self._admitting = False
        self._committing: Place | None = None
        # Claimed calls leave the queue when they are classified, and wait in these. There is no table until one comes.
        self._table: ClaimTable[Place] | None = None
        self._blocked: dict[Place, None] = {}
        self._ready: list[tuple[int, Place]] = []

    def add(self, call: Call) -> Place:
        self._added += 1
        place = self.open[self._added] = Place(call, self._added)
        self._queue.append(place)
        return place

    @property
    def is_at_rest(self) -> bool:
        return not self._running and self._committing is None

    @property
    def has_parked(self) -> bool:
        return bool(self._parked)

    def queued_after(self, index: int) -> Place | None:
        """The first call behind that place in the batch which has yet to start."""
        later = (self.open.get(number) for number in range(index + 1, self._added + 1))
        return next((place for place in later if place is not None and place.call.phase is _QUEUED), None)

    def vacancies(self) -> int:
        """At most how many calls could start now."""
        if self._admitting or self._barrier is not None:
            return 0
        return min(self._cap - len(self._running), len(self._queue) + len(self._ready) + bool(self._blocked))

    def start(self, version: int) -> Place | None:
        """Begin the admission of the next call that may start. ``version`` changes when the scope's tools do."""
        if self._admitting or self._barrier is not None or len(self._running) >= self._cap:
            return None
        if version != self._version:
            self._version = version
            self._forget_modes()
        place = (self._next_freed() if self._ready else None) or self._next_queued()
        if place is not None:
            place.has_started = True
            self._running[place] = None
            self._admitting = True
        return place

    def admitted(self) -> None:
        self._admitting = False

    def settle(self, place: Place) -> None:
        """The call has just been settled: its body has ended, or will never start."""
        if place is self._committing:
            self._committing = None
        if self._parked:
            self._parked.pop(place, None)
        self._running.pop(place, None)
        while self._queue and self._queue[-1].call.phase is not _QUEUED:  # Nothing else may drop them.
            self._queue.pop()
        if not self._ordered:
            self._settled.append(place)
        if self._table is not None:
            self._blocked.pop(place, None)
            for freed in self._table.leave(place):
                if freed in self._blocked:
                    del self._blocked[freed]
                    freed.waited_for = place.call.uid
                    heapq.heappush(self._ready, (freed.index, freed))
            if not self._table:
                self._table = None

    def park(self, place: Place) -> None:
        """The call has just been parked."""
        if place is self._committing:
            self._committing = None
        self._running.pop(place, None)
        self._parked[place] = None

    def abandon(self) -> list[Place]:
        """Give up all open calls, in order. None may be running."""
        places = list(self.open.values())
        for collection in (self.open, self._queue, self._settled, self._parked, self._blocked, self._ready):
            collection.clear()
        self._first = self._added + 1
        return places

    def can_commit(self) -> bool:
        if self._committing is not None or not self.open:
            return False
        return self.open[self._first].call.phase is _SETTLED if self._ordered else bool(self._settled)

    def commit(self) -> Place | None:
        """Begin the commit of the next call that may have it."""
        if self._committing is not None or not self.open:
            return None
        if self._ordered:
            oldest = self.open[self._first]
            self._committing = oldest if oldest.call.phase is _SETTLED else None
        elif self._settled:
            self._committing = self._settled.popleft()
        return self._committing

    def commit_if_next(self, place: Place) -> bool:
        """Begin the commit of this call, which has just settled, unless another comes first."""
        is_next = place.index == self._first if self._ordered else self._settled[0] is place
        if self._committing is not None or not is_next:
            return False
        self._committing = place if self._ordered else self._settled.popleft()
        return True

    def committed(self, place: Place) -> None:
        self._committing = None
        del self.open[place.index]
        while self._first <= self._added and self._first not in self.open:
            self._first += 1
        if place is self._barrier:
            self._barrier = None

    def _next_freed(self) -> Place | None:
        while self._ready:
            place = heapq.heappop(self._ready)[1]
            if place.call.phase is _QUEUED:
                return place
        return None

    def _next_queued(self) -> Place | None:
        queue = self._queue
        while queue:
            place = queue[0]
            if place.call.phase is _QUEUED:
                mode = place.mode = place.mode or self._classify(place.call)
                if mode is EXCLUSIVE:
                    if self._running or self.open[self._first] is not place:
                        return None
                    self._barrier = place
                    return queue.popleft()
                if (mode.claims is None and self._table is None) or not self._must_wait(place):
                    return queue.popleft()
                self._blocked[place] = None
            queue.popleft()
        return None

    def _must_wait(self, place: Place) -> bool:
        table = self._open_table() if self._table is None else self._table
        return table.enter(place, (place.mode and place.mode.claims) or READS_EVERYTHING)

    def _open_table(self) -> ClaimTable[Place]:
        self._table = ClaimTable()
        for place in (*self._running, *self._parked):
            self._must_wait(place)
        return self._table

    def _forget_modes(self) -> None:
        """Put every classified call that has not started back in line. The running keep their claims."""
        returning = sorted([*self._blocked, *(place for _, place in self._ready)], key=lambda place: -place.index)
        for place in (*returning, *([self._queue[0]] if self._queue else ())):
            place.mode = None
        self._queue.extendleft(returning)
        self._blocked, self._ready, self._table = {}, [], None
        if any(place.mode and place.mode.claims for place in (*self._running, *self._parked)):
            self._open_table()
