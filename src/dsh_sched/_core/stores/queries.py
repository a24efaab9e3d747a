"""The index of a database: listing runs and items, answering and purging. The SQL is that of both databases.

``dsh_sched_items`` has a row for every item that a record has had, so that a late answer can be told from a wrong one.
Two of its columns are what the partial indexes select by:

- ``listed`` is 0 for an item that is never listed, is answered or is settled, 1 if it is listed only while its run has
  no holder, and 2 if always.
- ``due`` is the time from which an open item makes its run ready, and NULL if there is none. For an item with an answer
  it is far in the past, so that clocks that differ cannot hide the answer.

A page must cost the same however much is stored, and no one index gives both a range of places and an order in time.
So `_source` looks first. Few rows under an agent are read by their range and sorted. Many are found soon enough by
walking the index that has the order.

A transaction that changes both a record and its items changes the record first, so that two cannot deadlock.
"""

import time
from collections.abc import Mapping

from .database import LISTED, MAX_PATH_DEPTH, Address, Database, Rows, Statement, as_list, encode, key_of, place_of
from .index import (
    ENDED,
    AgentPath,
    FoundItem,
    Item,
    ListedRun,
    ListedState,
    RecordAge,
    StoredAnswer,
    choose_for_purge,
    listed_state,
    path_of,
    store_scope,
)
from .interface import conflict_error, held_error, no_item_error, with_own_answers
from .lane import Lane

_FEW = 1000
_KEYS_AT_ONCE = 200
_ALL = 2**62
_ITEM = "item.id, item.shown, item.asked_at, item.expires_at, item.listed"
_ANSWER = "id, answer, author, answered_at"
_UNEXPIRED = "(expires_at IS NULL OR expires_at > :now)"
_UNANSWERED = "id_key = :id_key AND key = :key AND is_open = 1 AND answered_at IS NULL"
_STORE_ANSWER = """
    UPDATE dsh_sched_items SET answer = :answer, author = :author, answered_at = :now, due = :now - 1e10, listed = 0"""


def list_runs(
    database: Database,
    path: AgentPath,
    below: bool,
    state: ListedState | None,
    before: float | None,
    limit: int | None,
    name: str | None,
) -> list[ListedRun]:
    values = {**_range(path, below), "now": time.time(), "state": state, "before": before}
    values["limit"] = _ALL if limit is None else min(limit, _ALL)
    is_held = database.is_held
    is_due = "EXISTS (SELECT 1 FROM dsh_sched_items WHERE key = run.key AND due <= :now)"
    if state == "ready" and name is None:
        items = _source(database, "dsh_sched_items", "due IS NOT NULL", "item", values)
        first = "SELECT id_key FROM dsh_sched_items WHERE key = item.key AND due IS NOT NULL ORDER BY due LIMIT 1"
        source, order = f"{items} CROSS JOIN dsh_sched_records AS run", "item.due"
        conditions = ["item.due <= :now", f"item.id_key = ({first})", "run.key = item.key", f"NOT {is_held}"]
        conditions.append(_is_within("item"))
    else:
        if name is not None:
            values["key"] = Address.of(store_scope("run", path), name).key
            source = "(SELECT * FROM dsh_sched_records WHERE key = :key LIMIT 1) AS run"
        elif state == "running":
            source = "(SELECT * FROM dsh_sched_records WHERE holder >= 0 LIMIT :all) AS run"
        else:
            source = _source(database, "dsh_sched_records", "TRUE", "run", values)
        is_in_state = {
            "any": "state IS NOT NULL",
            "running": f"state NOT IN {ENDED} AND {is_held}",
            "ready": f"state NOT IN {ENDED} AND NOT {is_held} AND {is_due}",
            **dict.fromkeys(ENDED, "state = :state"),
        }.get(state or "any", f"state = :state AND NOT {is_held} AND NOT {is_due}")
        conditions, order = [_is_within("run"), is_in_state], "run.id"
    if before is not None:
        conditions.append("updated < :before")
    rows = database.select(
        f"SELECT run.key, scope, name, state, {is_held}, {is_due}, created, updated, summary FROM {source}"
        f" WHERE {' AND '.join(conditions)} ORDER BY {order} LIMIT :limit",
        **values,
    )
    runs = {}
    for key, scope, stored_name, stored_state, its_is_held, its_is_due, created, updated, summary in rows:
        its_name = database.decode(stored_name)
        its_state = state or listed_state(stored_state, is_held=its_is_held, is_due=its_is_due)
        summary = database.checked_summary(its_name, summary)
        runs[key] = ListedRun(_path(database, scope), its_name, its_state, created, updated, summary, [])
    _add_items(database, runs)
    return list(runs.values())


def list_items(database: Database, path: AgentPath, limit: int, after: tuple[float, str] | None) -> list[FoundItem]:
    values = {**_range(path, below=True), "now": time.time(), "limit": min(limit, _ALL)}
    items = _source(database, "dsh_sched_items", "listed > 0", "item", values)
    is_later = ""
    if after is not None:
        values |= {"asked_at": float(after[0]), "id_key": key_of(encode(after[1]))}
        is_later = "AND (asked_at, id_key) > (:asked_at, :id_key)"
    rows = database.select(
        f"""SELECT scope, name, {_ITEM} FROM {items} CROSS JOIN dsh_sched_records AS run
        WHERE listed > 0 AND {_is_within("item")} AND {_UNEXPIRED} {is_later}
            AND run.key = item.key AND (listed = 2 OR NOT {database.is_held})
        ORDER BY asked_at, id_key LIMIT :limit""",
        **values,
    )
    return [_found_item(database, row) for row in rows]


def find_item(database: Database, path: AgentPath, item_id: str) -> tuple[bytes, FoundItem]:
    """The key of the item's record, and the item."""
    rows = database.select(
        f"""SELECT item.key, scope, name, {_ITEM} FROM dsh_sched_items AS item CROSS JOIN dsh_sched_records AS run
        WHERE id_key = :id_key AND {_is_within("item")} AND run.key = item.key""",
        id_key=key_of(encode(item_id)),
        **_range(path, below=True),
    )
    if not rows:
        raise no_item_error(path, item_id)
    return rows[0][0], _found_item(database, rows[0][1:])


def store_answer(database: Database, path: AgentPath, item_id: str, answer: bytes, by: str | None) -> bool:
    key, found = find_item(database, path, item_id)
    values = _values_of(key, StoredAnswer(item_id, answer, by, time.time()))
    takes_it = f"{_UNANSWERED} AND {_UNEXPIRED}"
    queries = [
        "UPDATE dsh_sched_records SET updated = :now"
        f" WHERE key = :key AND EXISTS (SELECT 1 FROM dsh_sched_items WHERE {takes_it})",
        f"{_STORE_ANSWER} WHERE {takes_it}",
        f"SELECT {_ANSWER} FROM dsh_sched_items WHERE id_key = :id_key AND key = :key AND answered_at IS NOT NULL",
    ]
    rows = database.transact("sync", [(query, values) for query in queries])[-1]
    standing = _stored_answer(database, rows[0]) if rows else None
    if standing is None or standing.answer != answer:
        raise conflict_error(found.item, standing)
    return standing.at == values["now"]


def take_answers(
    database: Database, key: bytes, own: Mapping[str, bytes | None] | None, by: str | None
) -> list[StoredAnswer]:
    """The holder's own need no sync, since it acts on them only after a commit of its own."""
    statements: list[Statement] = [
        (f"{_STORE_ANSWER} WHERE {_UNANSWERED}", _values_of(key, answer)) for answer in with_own_answers([], own, by)
    ]
    select = (
        f"SELECT {_ANSWER} FROM dsh_sched_items WHERE key = :key AND due < 0 AND answered_at IS NOT NULL ORDER BY due"
    )
    rows = database.transact("write" if own else "read", [*statements, (select, {"key": key})])[-1]
    return with_own_answers([_stored_answer(database, row) for row in rows], own, by)


def purge(lane: Lane, path: AgentPath, before: float | None) -> list[tuple[str, str]]:
    """It erases a few hundred records in each transaction, so that the holders of others go on meanwhile."""
    database = lane.database
    query = f"""
        SELECT key, scope, name, state, created, updated, {database.is_held} FROM dsh_sched_records
        WHERE place >= :low AND place < :high"""
    rows = lane.run(lambda database: database.select(query, **_range(path, below=True)))
    keys = {RecordAge(database.decode(scope), database.decode(name), *facts): key for key, scope, name, *facts in rows}
    chosen = choose_for_purge(keys, before)
    if held := [record for record in chosen if record.is_held]:
        raise held_error(held, 0)
    condition = f"NOT {database.is_held}" + ("" if before is None else " AND updated < :before")

    def delete(some_keys: list[bytes]) -> set[bytes]:
        return lane.run(lambda database: database.delete(some_keys, condition, before=before))

    erased: list[RecordAge] = []
    kept: list[RecordAge] = []
    for are_runs in (True, False):
        # A run that has been taken up since it was chosen may need its agent's other records.
        in_use = {path_of(record.scope) for record in kept}
        records = [one for one in chosen if (one.state is not None) == are_runs and path_of(one.scope) not in in_use]
        for start in range(0, len(records), _KEYS_AT_ONCE):
            some = records[start : start + _KEYS_AT_ONCE]
            remaining = delete([keys[record] for record in some])
            for record in some:
                (kept if keys[record] in remaining else erased).append(record)
    if erased or before is None:  # An erasure that finds nothing may be finishing one that was cut short.
        lane.run(lambda database: database.compact())
    if kept and before is None:
        raise held_error(kept, len(erased))
    return [(record.scope, record.name) for record in erased]


def _range(path: AgentPath, below: bool) -> dict[str, object]:
    if len(path) >= MAX_PATH_DEPTH:
        raise ValueError(f"a store tells agents apart only to a depth of {MAX_PATH_DEPTH - 1}, not {len(path)}")
    place = place_of(path)
    return {"low": place, "high": place + (b"\xff" * 17 if below else b"\0"), "all": _ALL}


def _is_within(alias: str) -> str:
    """The call of ``coalesce`` keeps the database from choosing an index by this condition."""
    place = f"coalesce({alias}.place, {alias}.place)"
    return f"{place} >= :low AND {place} < :high"


def _source(database: Database, table: str, condition: str, alias: str, values: Mapping[str, object]) -> str:
    """The table, or only its rows in the range if they are few. A ``LIMIT`` has the subquery planned by itself."""
    in_range = f"FROM {table} WHERE place >= :low AND place < :high AND {condition}"
    if values["low"] or values["high"] == b"\0":
        [(count,)] = database.select(f"SELECT count(*) FROM (SELECT 1 {in_range} LIMIT {_FEW}) AS few", **values)
        if count < _FEW or values["limit"] == _ALL:
            return f"(SELECT * {in_range} LIMIT :all) AS {alias}"
    return f"{table} AS {alias}"


def _add_items(database: Database, runs: dict[bytes, ListedRun]) -> None:
    keys = [key for key, run in runs.items() if run.state not in ENDED]
    for start in range(0, len(keys), _KEYS_AT_ONCE):
        listed, values = as_list(keys[start : start + _KEYS_AT_ONCE])
        query = f"SELECT key, {_ITEM} FROM dsh_sched_items AS item WHERE key IN {listed} AND listed + 0 > 0"
        for key, *row in database.select(f"{query} AND {_UNEXPIRED}", now=time.time(), **values):
            item = _item(database, row)
            if item.listed == "always" or runs[key].state != "running":
                runs[key].items.append(item)
    for run in runs.values():
        run.items.sort(key=lambda item: item.asked_at)


def _values_of(key: bytes, answer: StoredAnswer) -> dict[str, object]:
    author = None if answer.by is None else encode(answer.by)
    return {
        "key": key,
        "id_key": key_of(encode(answer.id)),
        "answer": answer.answer,
        "author": author,
        "now": answer.at,
    }


def _path(database: Database, scope: object) -> AgentPath:
    path = path_of(database.decode(scope))
    if path is None:
        raise database.error(f"is damaged: the scope {scope!r:.100} is in the index, and is no agent's")
    return path


def _item(database: Database, row: Rows) -> Item:
    item_id, shown, asked_at, expires_at, listed = row
    return Item(database.decode(item_id), database.checked_bytes(shown), asked_at, expires_at, LISTED[listed])


def _found_item(database: Database, row: Rows) -> FoundItem:
    return FoundItem(_path(database, row[0]), database.decode(row[1]), _item(database, row[2:]))


def _stored_answer(database: Database, row: Rows) -> StoredAnswer:
    item_id, answer, author, at = row
    return StoredAnswer(database.decode(item_id), answer, None if author is None else database.decode(author), at)
