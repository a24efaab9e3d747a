"""A store in this process's memory. It is also the plainest statement of what the index of a store does."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence

import attrs

from .index import (
    ENDED,
    AgentPath,
    FoundItem,
    IndexChange,
    Item,
    ListedRun,
    ListedState,
    RecordAge,
    StoredAnswer,
    StoredState,
    choose_for_purge,
    listed_state,
    path_of,
)
from .interface import (
    RunHold,
    RunStore,
    RunSummary,
    busy_error,
    check_change,
    checked_entries,
    conflict_error,
    fenced_error,
    held_error,
    no_item_error,
    with_own_answers,
)
from .locks import Locker
from .memory_locks import MemoryLocks


@attrs.define(eq=False)
class _Record:
    scope: str
    name: str
    path: AgentPath | None
    created: float
    updated: float
    entries: list[bytes] = attrs.Factory(list)
    summary: bytes = b""
    holder: RunHold | None = None
    state: StoredState | None = None
    items: dict[str, Item] = attrs.Factory(dict)
    open_ids: set[str] = attrs.Factory(set)
    answers: dict[str, StoredAnswer] = attrs.Factory(dict)

    def apply(self, change: IndexChange) -> None:
        self.state = change.state
        for item in change.opened:
            self.items[item.id] = item
            self.open_ids.add(item.id)
        for item_id in set(self.open_ids) if change.state in ENDED else self.open_ids.intersection(change.settled):
            self.open_ids.remove(item_id)
            self.items[item_id] = self.items[item_id]._replace(shown=b"")

    def takes_answer(self, item_id: str, now: float) -> bool:
        expires_at = self.items[item_id].expires_at
        return item_id in self.open_ids and item_id not in self.answers and (expires_at is None or expires_at > now)

    def listed_items(self, now: float) -> list[Item]:
        listed = ("always",) if self.holder is not None else ("always", "unheld")
        waiting = (self.items[item_id] for item_id in self.open_ids if self.takes_answer(item_id, now))
        return sorted((item for item in waiting if item.listed in listed), key=_age_of)

    def age(self) -> RecordAge:
        return RecordAge(self.scope, self.name, self.state, self.created, self.updated, self.holder is not None)


def _age_of(item: Item) -> tuple[float, str]:
    return item.asked_at, item.id


class MemoryStore(RunStore):
    """A store for tests. `close` ends its holds and keeps its records, so it can stand for one that is reopened."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._records: dict[tuple[str, str], _Record] = {}
        self._locks = MemoryLocks()

    def hold(self, scope: str, name: str, *, create: bool) -> RunHold | None:
        key, now = (scope, name), time.time()
        with self._lock:
            if key not in self._records and not create:
                return None
            record = self._records.setdefault(key, _Record(scope, name, path_of(scope), now, now))
            if record.holder is not None:
                raise busy_error(name)
            record.holder = _MemoryHold(self._lock, self._records, record)
            return record.holder

    def summaries(self, scope: str) -> list[RunSummary]:
        with self._lock:
            return [
                RunSummary(record.name, record.summary, record.holder is not None)
                for record in self._records.values()
                if record.scope == scope
            ]

    def scopes(self) -> list[str]:
        with self._lock:
            return sorted({scope for scope, _ in self._records})

    def close(self) -> None:
        with self._lock:
            for record in self._records.values():
                record.holder = None
        self._locks.clear()

    def runs(
        self,
        path: AgentPath,
        *,
        below: bool = False,
        state: ListedState | None = None,
        before: float | None = None,
        limit: int | None = None,
        name: str | None = None,
    ) -> list[ListedRun]:
        found, now = [], time.time()
        with self._lock:
            for its_path, record in self._under(path):
                is_wanted = (below or its_path == path) if name is None else (its_path, record.name) == (path, name)
                if record.state is None or not is_wanted:
                    continue
                is_due = not all(record.takes_answer(item_id, now) for item_id in record.open_ids)
                its_state = listed_state(record.state, is_held=record.holder is not None, is_due=is_due)
                if state in (None, its_state) and (before is None or record.updated < before):
                    facts = (record.created, record.updated, record.summary, record.listed_items(now))
                    found.append(ListedRun(its_path, record.name, its_state, *facts))
        return found[:limit]

    def inbox(self, path: AgentPath, *, limit: int, after: tuple[float, str] | None = None) -> list[FoundItem]:
        now = time.time()
        with self._lock:
            found = [
                FoundItem(its_path, record.name, item)
                for its_path, record in self._under(path)
                for item in record.listed_items(now)
                if after is None or _age_of(item) > after
            ]
        return sorted(found, key=lambda one: _age_of(one.item))[:limit]

    def item(self, path: AgentPath, item_id: str) -> FoundItem:
        with self._lock:
            its_path, record = self._with_item(path, item_id)
            return FoundItem(its_path, record.name, record.items[item_id])

    def answer(self, path: AgentPath, item_id: str, answer: bytes, by: str | None = None) -> bool:
        with self._lock:
            _, record = self._with_item(path, item_id)
            now = time.time()
            if record.takes_answer(item_id, now):
                record.answers[item_id] = StoredAnswer(item_id, answer, by, now)
                record.updated = now
                return True
            standing = record.answers.get(item_id)
            if standing is None or standing.answer != answer:
                raise conflict_error(record.items[item_id], standing)
            return False

    def purge(self, path: AgentPath, *, before: float | None = None) -> list[tuple[str, str]]:
        with self._lock:
            chosen = choose_for_purge((record.age() for _, record in self._under(path)), before)
            held = [record for record in chosen if record.is_held]
            if held:
                raise held_error(held, 0)
            for record in chosen:
                del self._records[record.scope, record.name]
        return [(record.scope, record.name) for record in chosen]

    def locker(self) -> Locker:
        return self._locks.locker()

    def _under(self, path: AgentPath) -> Iterator[tuple[AgentPath, _Record]]:
        for record in self._records.values():
            if record.path is not None and record.path[: len(path)] == path:
                yield record.path, record

    def _with_item(self, path: AgentPath, item_id: str) -> tuple[AgentPath, _Record]:
        for its_path, record in self._under(path):
            if item_id in record.items:
                return its_path, record
        raise no_item_error(path, item_id)


class _MemoryHold(RunHold):
    def __init__(self, lock: threading.Lock, records: dict[tuple[str, str], _Record], record: _Record) -> None:
        self._lock = lock
        self._records = records
        self._record = record
        self.entries = list(record.entries)

    def append(self, entries: Sequence[bytes], summary: bytes | None = None) -> None:
        self._write(entries, summary, None)

    def commit(self, entries: Sequence[bytes], summary: bytes | None, change: IndexChange) -> None:
        check_change(change)
        self._write(entries, summary, change)

    def answers(self, own: Mapping[str, bytes | None] | None = None, by: str | None = None) -> list[StoredAnswer]:
        record = self._record
        with self._lock:
            self._check_fence()
            for answer in with_own_answers([], own, by):
                if answer.id in record.open_ids:
                    record.answers.setdefault(answer.id, answer)
            return with_own_answers([one for one in record.answers.values() if one.id in record.open_ids], own, by)

    def release(self) -> None:
        with self._lock:
            if self._record.holder is self:
                self._record.holder = None

    def delete(self) -> None:
        with self._lock:
            self._check_fence()
            self._record.holder = None
            del self._records[self._record.scope, self._record.name]

    def _write(self, entries: Sequence[bytes], summary: bytes | None, change: IndexChange | None) -> None:
        added = checked_entries(entries, summary)
        with self._lock:
            self._check_fence()
            self._record.entries += added
            self._record.updated = time.time()
            self.entries += added
            if summary is not None:
                self._record.summary = summary
            if change is not None:
                self._record.apply(change)

    def _check_fence(self) -> None:
        if self._record.holder is not self:
            raise fenced_error(self._record.name)
