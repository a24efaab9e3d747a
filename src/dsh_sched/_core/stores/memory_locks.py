"""The locks of a store in memory. Their owners share its process, so none of them dies or needs a lease."""

import heapq
import itertools
import math
import threading
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from .locks import HELD, Exchange, Locker, Standing, Ticket, Way, try_ticket


class _Entered(NamedTuple):
    owner: Locker
    ways: list[Way]
    waiting: Ticket | None


class MemoryLocks:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._term = 0
        self._tickets: dict[int, _Entered] = {}
        self._ranks: dict[int, dict[int, int]] = {}  # The marks, by their key and then their ticket.
        self._lingering: list[tuple[float, int, int]] = []  # A heap of the time, key and ticket of marks that linger.

    def locker(self) -> Locker:
        return _MemoryLocker(self)

    def clear(self) -> None:
        """Every owner loses all that it has."""
        with self._lock:
            self._term += 1
            for ticket_id in list(self._tickets):
                self._remove(ticket_id)

    def exchange(self, owner: Locker, asking: Sequence[Ticket], leaving: Collection[int]) -> Exchange:
        with self._lock:
            for ticket_id in leaving:
                self._remove(ticket_id)
            while self._lingering and self._lingering[0][0] <= time.monotonic():
                _, key, ticket_id = heapq.heappop(self._lingering)
                self._unmark(key, ticket_id)
            refused = {ticket.id: need for ticket in asking if (need := self._try(owner, ticket)) is not None}
            return Exchange(refused, self._term, math.inf)

    def standings(self) -> list[Standing]:
        with self._lock:
            return [
                Standing(ticket_id, [key for way in entered.ways for key in way.keys], entered.waiting)
                for ticket_id, entered in self._tickets.items()
            ]

    def remove_owner(self, owner: Locker) -> None:
        with self._lock:
            for ticket_id in [ticket_id for ticket_id, entered in self._tickets.items() if entered.owner is owner]:
                self._remove(ticket_id)

    def _try(self, owner: Locker, ticket: Ticket) -> int | None:
        if ticket.id in self._tickets and self._tickets[ticket.id].waiting is None:
            return None
        self._remove(ticket.id)
        need, ways = try_ticket(ticket, self._count)
        self._tickets[ticket.id] = _Entered(owner, ways, None if need is None else ticket)
        for way in ways:
            for key in way.keys:
                self._ranks.setdefault(key, {})[ticket.id] = HELD if need is None else ticket.rank
        return need

    def _count(self, way: Way, below: int) -> int:
        marks = (mark for key in way.clashes for mark in self._ranks.get(key, {}).items())
        in_the_way = (1 for ticket_id, rank in marks if rank < below and ticket_id not in way.ignores)
        return sum(itertools.islice(in_the_way, way.room))

    def _remove(self, ticket_id: int) -> None:
        entered = self._tickets.pop(ticket_id, None)
        if entered is None:
            return
        for key, linger in {key: way.linger for way in entered.ways for key in way.keys}.items():
            if linger and entered.waiting is None:
                heapq.heappush(self._lingering, (time.monotonic() + linger, key, ticket_id))
            else:
                self._unmark(key, ticket_id)

    def _unmark(self, key: int, ticket_id: int) -> None:
        del self._ranks[key][ticket_id]
        if not self._ranks[key]:
            del self._ranks[key]


class _MemoryLocker(Locker):
    def __init__(self, locks: MemoryLocks) -> None:
        self._locks = locks

    def exchange(self, asking: Sequence[Ticket], leaving: Collection[int]) -> Exchange:
        return self._locks.exchange(self, asking, leaving)

    def standings(self) -> list[Standing]:
        return self._locks.standings()

    def close(self) -> None:
        self._locks.remove_owner(self)
