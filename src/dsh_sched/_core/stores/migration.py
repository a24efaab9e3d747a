"""Brings a store of format 1 to format 2, within the caller's transaction. A new store is made in format 1 first.

Format 2 adds the index and the locks. The table of records gets a new name, and each database leaves a view under
the old one, so that a worker of format 1 that has the store open gets an error that says what happened.

A summary of format 1 may have only a run's first hundred items, some without their arguments. So the items of a run
that has not ended are read from its entries, by this module's own account of a format that can no longer change.
Format 1 kept no times, so every record and item is dated to the migration, in the order of the records.
"""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from .database import ItemRow, Rows, Statement, place_of
from .index import ENDED, Item, path_of

Execute: TypeAlias = Callable[[Sequence[Statement]], list[Rows]]

MESSAGE_FOR_FORMAT_1 = "a newer dsh-sched has upgraded it to format 2, which this one cannot write; upgrade dsh-sched"

_TABLES = """
    ALTER TABLE dsh_sched_runs RENAME TO dsh_sched_records;
    ALTER TABLE dsh_sched_records ADD COLUMN place {bytes};
    ALTER TABLE dsh_sched_records ADD COLUMN state text;
    ALTER TABLE dsh_sched_records ADD COLUMN created double precision NOT NULL DEFAULT {now};
    ALTER TABLE dsh_sched_records ADD COLUMN updated double precision NOT NULL DEFAULT {now};
    CREATE TABLE dsh_sched_items (
        id_key {bytes} NOT NULL,
        key {bytes} NOT NULL,
        place {bytes},
        is_open smallint NOT NULL DEFAULT 1,
        listed smallint NOT NULL,
        asked_at double precision NOT NULL,
        expires_at double precision,
        answered_at double precision,
        due double precision,
        id {bytes} NOT NULL,
        author {bytes},
        answer {bytes},
        shown {bytes} NOT NULL,
        PRIMARY KEY (id_key, key)
    );
    CREATE TABLE dsh_sched_owners (
        owner bigint PRIMARY KEY,
        holder bigint NOT NULL,
        term bigint NOT NULL,
        turn bigint NOT NULL,
        lease double precision NOT NULL,
        renewed double precision NOT NULL
    );
    CREATE TABLE dsh_sched_marks (
        key bigint NOT NULL,
        rank bigint NOT NULL,
        ticket bigint NOT NULL,
        owner bigint,
        linger double precision NOT NULL,
        until double precision,
        waiting text
    )"""

_INDEXES = """
    CREATE INDEX dsh_sched_records_by_place ON dsh_sched_records (place);
    CREATE INDEX dsh_sched_records_by_state ON dsh_sched_records (state, id);
    CREATE INDEX dsh_sched_records_by_holder ON dsh_sched_records (holder) WHERE holder IS NOT NULL;
    CREATE INDEX dsh_sched_items_by_record ON dsh_sched_items (key, due);
    CREATE INDEX dsh_sched_items_listed ON dsh_sched_items (asked_at, id_key, place) WHERE listed > 0;
    CREATE INDEX dsh_sched_items_listed_by_place ON dsh_sched_items (place) WHERE listed > 0;
    CREATE INDEX dsh_sched_items_due ON dsh_sched_items (due, place) WHERE due IS NOT NULL;
    CREATE INDEX dsh_sched_items_due_by_place ON dsh_sched_items (place) WHERE due IS NOT NULL;
    CREATE INDEX dsh_sched_marks_by_key ON dsh_sched_marks (key, rank);
    CREATE INDEX dsh_sched_marks_by_owner ON dsh_sched_marks (owner, ticket)"""

_ADD_ITEM = """
    INSERT INTO dsh_sched_items (id_key, key, place, is_open, listed, asked_at, id, shown)
    VALUES (:id_key, :key, :place, :is_open, :listed, :asked_at, :id, :shown)"""
_STATE = re.compile(rb'\{"version":\d+,"state":"(suspended|interrupted|finished|aborted)"')
_UNKNOWN = "its body started, and the run stopped before the outcome was stored"
_STATEMENTS_AT_ONCE = 500


def statements_of(script: str) -> list[Statement]:
    """The statements of a script in which a semicolon is only ever between them."""
    return [(statement, {}) for statement in script.split(";")]


def migrate(execute: Execute, type_of_bytes: str) -> None:
    now = time.time()
    execute(statements_of(_TABLES.format(bytes=type_of_bytes, now=now)))
    [records] = execute([("SELECT key, scope, substr(summary, 5, 50) FROM dsh_sched_records ORDER BY id", {})])
    pending: list[Statement] = []
    count = 0
    for key, scope, summary in records:
        path = path_of(scope.decode("utf-8", "surrogateescape"))
        if path is None:
            continue
        values = {"key": key, "place": place_of(path), "state": _state_of(scope, summary)}
        pending.append(("UPDATE dsh_sched_records SET place = :place, state = :state WHERE key = :key", values))
        if values["state"] not in (None, *ENDED):
            [entries] = execute([("SELECT data FROM dsh_sched_entries WHERE key = :key ORDER BY seq", values)])
            for item, is_open in _items_of(data for (data,) in entries):
                count += 1
                row = ItemRow.of(item._replace(asked_at=now + count * 1e-6))
                pending.append((_ADD_ITEM, {**values, **row._asdict(), "is_open": int(is_open)}))
        if len(pending) >= _STATEMENTS_AT_ONCE:
            execute(pending)
            pending = []
    execute(pending + statements_of(_INDEXES))


def _state_of(scope: bytes, summary: bytes) -> str | None:
    """A run whose summary is damaged is still listed, so that the listing reports the damage."""
    if not summary or not scope.startswith((b'["run"]', b'["run",')):
        return None
    found = _STATE.match(summary)
    return found[1].decode() if found else "interrupted"


def _items_of(entries: Iterable[bytes]) -> list[tuple[Item, bool]]:
    """Every item that a record has had, and whether it is open. A damaged record has none, and cannot be held."""
    try:
        return list(_fold([json.loads(entry) for entry in entries]))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return []


def _fold(entries: list[dict[str, Any]]) -> Iterator[tuple[Item, bool]]:
    calls: dict[str, dict[str, Any]] = {}
    asked: dict[str, dict[str, Any]] = {}  # The ``deferred`` and ``started`` entries, by their ids.
    starts: dict[str, list[dict[str, Any]]] = {}
    is_open: dict[str, dict[str, Any]] = {}  # The one of those that is open, by the key of its call.
    for entry in entries:
        key = entry.get("key", "")
        match entry["type"]:
            case "call":
                calls[key], starts[key] = entry, []
            case "deferred":
                asked[entry["id"]] = is_open[key] = entry
            case "started":
                asked[entry["id"]] = is_open[key] = entry
                starts[key].append(entry)
            case "doubted" if starts[key]:
                starts[key][-1]["repeatable"] = False
                is_open.setdefault(key, starts[key][-1])
            case "unstarted":
                del is_open[key], starts[key][-1]
                if starts[key] and "answer" not in starts[key][-1]:
                    is_open[key] = starts[key][-1]
            case "answer":
                asked[entry["id"]]["answer"] = entry["answer"]
                is_open.pop(asked[entry["id"]]["key"], None)
            case "ended" | "committed":
                is_open.pop(key, None)
                if calls[key]["name"] == "run_code":
                    is_open = {other: one for other, one in is_open.items() if not other.startswith(f"{key}.")}
    for entry in sorted(asked.values(), key=lambda entry: [int(n) for n in re.split("[./]", entry["key"])]):
        if is_open.get(entry["key"]) is entry and not entry.get("repeatable"):
            yield _open_item(entry, calls[entry["key"]]), True
        elif entry["type"] == "deferred" or "answer" in entry:
            yield Item(entry["id"], b"", 0.0, listed="never"), False


def _open_item(entry: dict[str, Any], call: dict[str, Any]) -> Item:
    is_approval = entry["type"] == "deferred"
    shown = {
        "id": entry["id"],
        "kind": "approval" if is_approval else "unknown",
        "call_id": call["callId"],
        "name": call["name"],
        "arguments": call.get("shown", call.get("arguments")),
        "reason": entry["reason"] if is_approval else _UNKNOWN,
    }
    return Item(entry["id"], json.dumps(shown).encode(), 0.0, listed="always" if is_approval else "unheld")
