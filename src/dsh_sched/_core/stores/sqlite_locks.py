"""An exchange of locks in SQLite, within a transaction that has the database to itself. `locks` has the rules."""

import json
import sqlite3
import time
from collections.abc import Callable, Collection, Sequence

from .database import new_id
from .locks import HELD, PAUSED_LEASES, QUIET_SECONDS, Exchange, Ticket, Way, try_ticket


def exchange(
    connection: sqlite3.Connection,
    owner: tuple[int, int, float],
    asking: Sequence[Ticket],
    leaving: Collection[int] | None,
    is_alive: Callable[[int], bool],
) -> Exchange:
    """``owner`` is its id, the id of its holder, and its lease."""
    owner_id, holder, lease = owner
    now = time.time()
    connection.execute(
        "INSERT INTO dsh_sched_owners VALUES (?, ?, ?, 0, ?, ?) ON CONFLICT (owner) DO UPDATE SET renewed = ?",
        (owner_id, holder, new_id(), lease, now, now),
    )
    [(term,)] = connection.execute("SELECT term FROM dsh_sched_owners WHERE owner = ?", (owner_id,))
    if leaving is None:
        _remove(connection, now, "owner = ?", [(owner_id,)])
    elif leaving:
        _remove(connection, now, "owner = ? AND ticket = ?", [(owner_id, ticket_id) for ticket_id in leaving])
    if asking:
        _sweep(connection, now, is_alive)
    refused = {ticket.id: need for ticket in asking if (need := _try(connection, owner_id, ticket)) is not None}
    return Exchange(refused, term, 0.75 * PAUSED_LEASES * lease)


def _remove(connection: sqlite3.Connection, now: float, condition: str, values: list[tuple[int, ...]]) -> None:
    lingering = f"UPDATE dsh_sched_marks SET owner = NULL, until = ? + linger WHERE {condition} AND linger > 0"
    connection.executemany(lingering, [(now, *row) for row in values])
    connection.executemany(f"DELETE FROM dsh_sched_marks WHERE {condition}", values)


def _sweep(connection: sqlite3.Connection, now: float, is_alive: Callable[[int], bool]) -> None:
    """Remove the marks that have lingered long enough, and what silent owners may not keep."""
    connection.execute("DELETE FROM dsh_sched_marks WHERE owner IS NULL AND until <= ?", (now,))
    silent = "SELECT owner, holder, lease, renewed FROM dsh_sched_owners WHERE renewed + min(lease, ?) < ?"
    for owner, holder, lease, renewed in connection.execute(silent, (QUIET_SECONDS, now)).fetchall():
        may_keep = now < renewed + PAUSED_LEASES * lease and is_alive(holder)
        _remove(connection, now, "owner = ?" + (f" AND rank > {HELD}" if may_keep else ""), [(owner,)])
        connection.execute(
            "DELETE FROM dsh_sched_owners WHERE owner = :owner"
            " AND NOT EXISTS (SELECT 1 FROM dsh_sched_marks WHERE owner = :owner)",
            {"owner": owner},
        )


def _try(connection: sqlite3.Connection, owner: int, ticket: Ticket) -> int | None:
    def count(way: Way, below: int) -> int:
        [(found,)] = connection.execute(
            "SELECT count(*) FROM (SELECT 1 FROM json_each(?) AS clash CROSS JOIN dsh_sched_marks AS mark"
            " WHERE mark.key = clash.value AND rank < ? AND ticket NOT IN (SELECT value FROM json_each(?)) LIMIT ?)",
            (json.dumps(way.clashes), below, json.dumps(way.ignores), way.room),
        )
        return int(found)

    ours = (owner, ticket.id)
    old = connection.execute("SELECT * FROM dsh_sched_marks WHERE owner = ? AND ticket = ?", ours).fetchall()
    if any(rank == HELD for _, rank, *_ in old):
        return None
    need, ways = try_ticket(ticket, count)
    lingers = [(key, way.linger) for way in ways for key in way.keys]
    new: list[tuple[object, ...]]
    if need is None:
        new = [(key, HELD, ticket.id, owner, linger, None, None) for key, linger in lingers]
    else:  # The first mark of a waiting ticket has the ticket itself.
        texts = [json.dumps(ticket), *[None] * len(lingers)]
        new = [
            (key, ticket.rank, ticket.id, owner, 0, None, text) for (key, _), text in zip(lingers, texts, strict=False)
        ]
    if set(new) != set(old):
        if old:
            connection.execute("DELETE FROM dsh_sched_marks WHERE owner = ? AND ticket = ?", ours)
        connection.executemany("INSERT INTO dsh_sched_marks VALUES (?, ?, ?, ?, ?, ?, ?)", new)
    return need
