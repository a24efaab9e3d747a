"""The checks of a store's locks."""

import contextlib
import functools
import hashlib
import itertools
import os
import secrets
import signal
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

from ..interface import RunStore
from ..locks import PAUSED_LEASES, QUIET_SECONDS, Locker, Ticket, Way
from .trial import PATIENCE, Trial, answer_from, expect, race

_ranks = itertools.count(10)


def _key(scope: str, name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{scope} {name}".encode()).digest()[:7])


def _way(scope: str, name: str, room: int = 1, **facts: Any) -> Way:
    return Way((_key(scope, name),), (_key(scope, name),), room, **facts)


def _ticket(*ways: Way) -> Ticket:
    return Ticket(secrets.randbits(63), next(_ranks), [(way,) for way in ways])


def _locker(trial: Trial, store: RunStore) -> Locker:
    return trial.cleanup.enter_context(contextlib.closing(store.locker()))


def _ask(locker: Locker, *tickets: Ticket, leaving: Sequence[Ticket] = ()) -> list[int | None]:
    """The index of the need that each ticket is refused for, or `None` for one that is held."""
    refused = locker.exchange(tickets, [ticket.id for ticket in leaving]).refused
    return [refused.get(ticket.id) for ticket in tickets]


def _wait_for(locker: Locker, ticket: Ticket, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while _ask(locker, ticket) != [None]:
        if time.monotonic() > deadline:
            raise AssertionError(f"the ticket is still refused after {seconds:g} s")
        time.sleep(0.02)


def _a_ticket_gets_all_of_its_needs_or_none(trial: Trial) -> None:
    ours, theirs = _locker(trial, trial.store), _locker(trial, trial.other)
    a, b = _way(trial.scope, "a"), _way(trial.scope, "b")
    holder, both = _ticket(b), _ticket(a, b)
    expect((_ask(ours, holder), _ask(theirs, both), _ask(ours, holder)), ([None], [1], [None]))
    overtaker = _ticket(a._replace(yields=False))
    expect(_ask(ours, overtaker), [None])
    expect((_ask(ours, leaving=[holder]), _ask(theirs, both)), ([], [0]))
    expect((_ask(ours, leaving=[overtaker]), _ask(theirs, both)), ([], [None]))
    expect(_ask(ours, _ticket(a), _ticket(b)), [0, 0])


def _tickets_are_served_by_rank_and_within_their_room(trial: Trial) -> None:
    ours, theirs = _locker(trial, trial.store), _locker(trial, trial.other)
    first, second, third, fourth = (_ticket(_way(trial.scope, "pool", 2)) for _ in range(4))
    expect((_ask(ours, first, second, fourth), _ask(theirs, third)), ([None, None, 0], [0]))
    expect((_ask(ours, fourth, leaving=[first]), _ask(theirs, third)), ([0], [None]))
    expect(_ask(ours, fourth, leaving=[second]), [None])


def _only_marks_that_clash_are_in_the_way(trial: Trial) -> None:
    locker = _locker(trial, trial.store)
    read, write = _key(trial.scope, "read"), _key(trial.scope, "write")
    reading, writing = Way((read,), (write,)), Way((write,), (read, write))
    one, two = _ticket(reading), _ticket(reading)
    expect(_ask(locker, one, two), [None, None])
    blocked = _ticket(writing._replace(ignores=(one.id,)))
    expect(_ask(locker, blocked, _ticket(reading)), [0, 0])
    expect(_ask(locker, blocked, leaving=[two]), [None])


def _a_need_takes_the_first_of_its_ways_that_is_free(trial: Trial) -> None:
    locker, other = _locker(trial, trial.store), _locker(trial, trial.other)
    ways = (_way(trial.scope, "a"), _way(trial.scope, "b"))
    first, second, third = (Ticket(secrets.randbits(63), next(_ranks), [ways], [7]) for _ in range(3))
    expect(_ask(locker, first, second, third), [None, None, 0])
    standings = {one.id: one for one in other.standings()}
    expect([(list(standings[one.id].keys), standings[one.id].waiting) for one in (first, second)], [
        (list(way.keys), None) for way in ways
    ])  # fmt: skip
    expect(_plain(standings[third.id].waiting), _plain(third))


def _plain(value: object) -> object:
    return [_plain(part) for part in value] if isinstance(value, (tuple, list)) else value


def _marks_linger_after_a_holder_and_not_after_a_waiter(trial: Trial) -> None:
    ours, theirs = _locker(trial, trial.store), _locker(trial, trial.other)
    way = _way(trial.scope, "rate", linger=0.3)
    first, impatient, last = _ticket(way), _ticket(way._replace(linger=3600)), _ticket(way._replace(linger=0))
    expect(_ask(ours, first, impatient), [None, 0])
    start = time.monotonic()
    _ask(ours, leaving=[first, impatient])
    _wait_for(theirs, last, PATIENCE / 10)
    expect(time.monotonic() - start > 0.29, True)


def _closing_frees_an_owners_tickets(trial: Trial) -> None:
    way = _way(trial.scope, "a")
    for is_whole_store in (False, True):
        ours, ticket = _locker(trial, trial.store), _ticket(way)
        expect(_ask(ours, _ticket(way), _ticket(way)), [None, 0])
        (trial.store if is_whole_store else ours).close()
        with contextlib.closing(trial.other.locker()) as theirs:
            expect(_ask(theirs, ticket), [None])


def _racing_owners_never_pass_a_limit(trial: Trial) -> None:
    lockers = [_locker(trial, store) for store in [trial.store, trial.other] * 2]
    for number in range(10):
        tickets = [_ticket(_way(trial.scope, f"pool {number}", 2, yields=False)) for _ in lockers]
        outcomes = race([functools.partial(_ask, *pair) for pair in zip(lockers, tickets, strict=True)])
        expect(outcomes.count([None]), 2)


def _hold_and_wait(connect: Callable[[], RunStore], scope: str, pipe: Connection) -> None:
    """Holds ``a`` and stands in line for ``b``. Asked, it says whether the store has kept its term."""
    locker = connect().locker()
    tickets = [Ticket(secrets.randbits(63), 1, [(_way(scope, name),)]) for name in "ab"]
    term = locker.exchange(tickets, []).term
    pipe.send("held")
    while not pipe.poll(0.1):
        locker.exchange([], [])
    pipe.send(locker.exchange([], []).term == term)
    time.sleep(PATIENCE)


def _a_killed_owners_tickets_go(trial: Trial) -> None:
    locker, ticket = _locker(trial, trial.store), _ticket(_way(trial.scope, "a"))
    pid, _ = trial.start(_hold_and_wait)
    expect(_ask(locker, ticket), [0])
    os.kill(pid, signal.SIGKILL)
    _wait_for(locker, ticket, 2 * trial.lease + QUIET_SECONDS + 2)


def _a_paused_owner_loses_its_place_in_line_and_learns_of_any_other_loss(trial: Trial) -> None:
    locker = _locker(trial, trial.store)
    blocker, for_a, for_b = (_ticket(_way(trial.scope, name)) for name in "bab")
    expect(_ask(locker, blocker), [None])
    pid, pipe = trial.start(_hold_and_wait)
    os.kill(pid, signal.SIGSTOP)
    _ask(locker, leaving=[blocker])
    _wait_for(locker, for_b, PAUSED_LEASES * trial.lease)
    time.sleep(trial.lease)
    has_kept = _ask(locker, for_a) == [0]
    os.kill(pid, signal.SIGCONT)
    pipe.send("how is it")
    expect(answer_from(pipe), has_kept)


CHECKS = [
    _a_ticket_gets_all_of_its_needs_or_none,
    _tickets_are_served_by_rank_and_within_their_room,
    _only_marks_that_clash_are_in_the_way,
    _a_need_takes_the_first_of_its_ways_that_is_free,
    _marks_linger_after_a_holder_and_not_after_a_waiter,
    _closing_frees_an_owners_tickets,
    _racing_owners_never_pass_a_limit,
]
PROCESS_CHECKS = [_a_killed_owners_tickets_go, _a_paused_owner_loses_its_place_in_line_and_learns_of_any_other_loss]
