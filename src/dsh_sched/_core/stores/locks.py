"""Locks that hold across all users of a store: what is asked for, and the one rule by which a store grants it.

A store knows nothing of claims, limits or nesting. It keeps *marks*, each of a numeric key and a ticket, and counts
them. A ticket has needs, and is granted all of them at once or none. Each need can be met in one of several ways, and
a way is free if few enough marks of other tickets are in it. A ticket that is refused leaves marks too, with its rank,
so that later tickets give way to it. Only its owner's asking again can grant it, so a stopped process is given nothing.

Marks go when their ticket leaves, or when their owner is gone. An owner that has been silent for `QUIET_SECONDS` loses
its places in line. It loses what it holds if it is dead, or if its lease has run out and the store cannot tell whether
it lives. One that is known to live, and is only paused, keeps what it holds for `PAUSED_LEASES` leases: nothing can
fence a tool's own writes, so to take a lock from it could lose an update.
"""

import abc
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

HELD = 0  # The rank of a mark that is held, which comes before that of every ticket.
QUIET_SECONDS = 1.0
PAUSED_LEASES = 20


class Way(NamedTuple):
    """One way to meet a need, by marking ``keys``. Keys and ids are numbers of 63 bits.

    It is free if fewer than ``room`` marks on ``clashes`` are held by other tickets, those in ``ignores`` aside. If it
    ``yields``, the marks of waiting tickets of a lower rank count too. Once it is held, its marks stay for ``linger``
    seconds after their ticket has left, which makes a rate.
    """

    keys: Sequence[int]
    clashes: Sequence[int]
    room: int = 1
    ignores: Sequence[int] = ()
    yields: bool = True
    linger: float = 0.0


class Ticket(NamedTuple):
    """A request. ``rank`` is above zero. ``enclosing`` are the held tickets that cannot leave until this one has."""

    id: int
    rank: int
    needs: Sequence[Sequence[Way]]
    enclosing: Sequence[int] = ()


class Standing(NamedTuple):
    """The keys that a ticket has marked. ``waiting`` is the ticket as it was last asked for, unless it is held."""

    id: int
    keys: Sequence[int]
    waiting: Ticket | None


class Exchange(NamedTuple):
    """``refused`` has, for each ticket that was asked for and is not held, the index of its first unmet need.

    Whatever was granted under another ``term`` has been lost. Whatever is held cannot be lost until ``sure_for``
    seconds after this exchange began, unless an exchange fails.
    """

    refused: dict[int, int]
    term: int
    sure_for: float


class Locker(abc.ABC):
    """One owner of tickets. One thread at a time uses it, and exchanges four times a second while it has any."""

    @abc.abstractmethod
    def exchange(self, asking: Sequence[Ticket], leaving: Collection[int]) -> Exchange:
        """In one transaction: show that this owner lives, remove the tickets that leave, and try the others in order.

        A ticket that is held stays as it is. Any other loses its marks, and marks the first free way of each need. At
        a need that has none it marks all the ways, goes no further, and is refused. If it has no such need, it is held.
        After a `StoreError` it is unknown whether all this was done, but it is never done after a later exchange.
        """

    @abc.abstractmethod
    def standings(self) -> list[Standing]:
        """The tickets of all owners, at one moment."""

    @abc.abstractmethod
    def close(self) -> None:
        """Remove this owner's tickets. This never fails: if the store is down, they go as a dead owner's do."""


def try_ticket(ticket: Ticket, count: Callable[[Way, int], int]) -> tuple[int | None, list[Way]]:
    """Returns the index of the first need that is not met, if any, and the ways whose keys the ticket is to mark.

    ``count(way, rank)`` is the number of marks in the way that have a lower rank, and may stop at ``way.room``.
    A ticket stands in no line beyond its first unmet need, so one that waits for a claim keeps no place from others.
    """
    chosen: list[Way] = []
    for index, ways in enumerate(ticket.needs):
        free = next((way for way in ways if count(way, ticket.rank if way.yields else HELD + 1) < way.room), None)
        if free is None:
            return index, [*chosen, *ways]
        chosen.append(free)
    return None, chosen
