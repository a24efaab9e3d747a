"""Which earlier calls a claimed call must wait for.

This is multi-granularity locking, granted in order of arrival. A claim on ``a/b`` takes a READ or WRITE lock
there, and marks ``a`` and the root as read or written below. A call waits at each lock that clashes with one
of its own until all who held it before have left. Entering and leaving cost the depth of the names, however
many calls there are.
"""

import collections
import posixpath
from typing import Generic, TypeAlias, TypeVar

from ..tools.modes import Claims

_T = TypeVar("_T")
Key: TypeAlias = tuple[int, int]  # The hash of a name, and a lock. Names that collide would only wait needlessly.

# Keys in a store are made with these numbers too, so they must never change.
READ, WRITE, READ_BELOW, WRITE_BELOW = range(4)
CLASHES = {
    READ: (WRITE, WRITE_BELOW),
    WRITE: (READ, WRITE, READ_BELOW, WRITE_BELOW),
    READ_BELOW: (WRITE,),
    WRITE_BELOW: (READ, WRITE),
}
_MAX_DEPTH = 1024  # A deeper name counts as its ancestor at this depth, which covers it.
READS_EVERYTHING = Claims(reads=["/"])


class _Ticket(Generic[_T]):
    __slots__ = ("blockers", "keys", "number", "owner")

    def __init__(self, owner: _T, number: int, keys: tuple[Key, ...]) -> None:
        self.owner = owner
        self.number = number
        self.keys = keys
        self.blockers = 0


class ClaimTable(Generic[_T]):
    """The calls whose bodies have not ended, and what they claim."""

    def __init__(self) -> None:
        self._tickets: dict[_T, _Ticket[_T]] = {}
        self._issued = 0
        # Ticket numbers, oldest first. A plain dict finds its first key slowly once many have been removed.
        self._holders: dict[Key, collections.OrderedDict[int, None]] = {}
        self._waiters: dict[Key, collections.deque[_Ticket[_T]]] = {}

    def __len__(self) -> int:
        return len(self._tickets)

    def enter(self, owner: _T, claims: Claims) -> bool:
        """Add a call behind all others. Returns whether it has to wait."""
        return self.enter_with_keys(owner, keys_of(claims))

    def enter_with_keys(self, owner: _T, keys: tuple[Key, ...]) -> bool:
        self._issued += 1
        ticket = self._tickets[owner] = _Ticket(owner, self._issued, keys)
        holders = self._holders
        for name, lock in ticket.keys:
            for clash in CLASHES[lock]:
                if (name, clash) in holders:
                    self._waiters.setdefault((name, clash), collections.deque()).append(ticket)
                    ticket.blockers += 1
        for key in ticket.keys:
            if key not in holders:
                holders[key] = collections.OrderedDict()
            holders[key][ticket.number] = None
        return ticket.blockers > 0

    def leave(self, owner: _T) -> list[_T]:
        """Remove a call, if it is here. Returns those that no longer have to wait, in order of arrival."""
        ticket = self._tickets.pop(owner, None)
        if ticket is None:
            return []
        freed: list[_Ticket[_T]] = []
        for key in ticket.keys:
            holders = self._holders[key]
            del holders[ticket.number]
            if not holders:
                del self._holders[key]
            if waiters := self._waiters.get(key):
                oldest = next(iter(holders), self._issued)
                while waiters and waiters[0].number <= oldest:
                    waiter = waiters.popleft()
                    waiter.blockers -= 1
                    if not waiter.blockers:
                        freed.append(waiter)
                if not waiters:
                    del self._waiters[key]
        if len(freed) > 1:
            freed.sort(key=lambda waiter: waiter.number)
        return [waiter.owner for waiter in freed]


def keys_of(claims: Claims) -> tuple[Key, ...]:
    keys: dict[Key, None] = {}
    for names, here, below in ((claims.reads, READ, READ_BELOW), (claims.writes, WRITE, WRITE_BELOW)):
        for name in names:
            path = posixpath.normpath("/" + name.lstrip("/")).rstrip("/")
            hashed = 0
            for segment in path.split("/", _MAX_DEPTH + 1)[1 : _MAX_DEPTH + 1]:
                keys[hashed, below] = None
                hashed = hash((hashed, segment))
            keys[hashed, here] = None
    return tuple(keys)


def clashes_with(keys: tuple[Key, ...]) -> list[Key]:
    return [(name, clash) for name, lock in keys for clash in CLASHES[lock]]
