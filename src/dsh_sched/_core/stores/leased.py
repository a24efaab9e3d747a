"""The store over a database: holding, fencing, leases and checksums.

- Each hold has a random token, which is in the record's row. Every write is conditional on it, in the write's own
  transaction, and taking a record replaces it. Safety rests on this fence alone.
- Leases and signs of life only decide when a record may be taken. If they err, a live holder is fenced, or a dead
  one's run waits for its lease; two holders never both write.
- The row has the number of entries and the last checksum, and each checksum covers the record's key and all before
  it. So an entry that is changed, lost or moved is noticed, and so is an append that was stored but not answered.
- The store has three *lanes*, each a connection that one thread at a time uses. Holders' small writes and locks take
  the main one. Listing and answering take another, and large writes, large reads and purges a third, so that none of
  these holds up a call. The last two connect at their first use.
- Only functions that are given to the main lane change ``_tokens``.
"""

import contextlib
import itertools
import json
import os
import threading
import time
import zlib
from collections.abc import Collection, Mapping, Sequence

from . import queries
from .database import Address, Append, Database, Entry, Head, ItemRow, encode, key_of, new_id, with_checksum
from .index import AgentPath, FoundItem, IndexChange, ListedRun, ListedState, StoredAnswer
from .interface import (
    RunHold,
    RunStore,
    RunSummary,
    StoreError,
    busy_error,
    check_change,
    checked_entries,
    fenced_error,
)
from .lane import Lane
from .locks import Exchange, Locker, Standing, Ticket, Way

_LARGE_BYTES = 256 * 2**10


class LeasedStore(RunStore):
    def __init__(self, database: Database) -> None:
        self._database = database
        self.file_patterns = database.file_patterns
        self._main = Lane(database, after_fork_in_child=self._forget_holds)
        self._tokens: dict[bytes, int] = {}
        self._owners: set[int] = set()  # The owners of locks that may have tickets.
        self._turns = itertools.count(1)
        self._stop_renewing: threading.Event | None = None
        self._main.run(lambda database: database.connect())
        self._queries, self._bulk = (Lane(database.another(is_for_bulk=bulk)) for bulk in (False, True))

    def __repr__(self) -> str:
        return f"<RunStore {self._database.label}>"

    def hold(self, scope: str, name: str, *, create: bool) -> RunHold | None:
        address = Address.of(scope, name)
        token = new_id()
        found = self._main.run(lambda _: self._take(address, token, create))
        if found is not None and found[0].holder != self._database.holder and self._database.exit_delay:
            time.sleep(self._database.exit_delay)
            found = self._main.run(lambda _: self._take(address, token, create))
        if found is None:
            return None
        head, size = found
        if head.token != token:
            raise busy_error(name)
        try:
            rows = [] if size is None else self._lane_for(size).run(lambda database: database.entries(address.key))
            damage = _find_damage(address.key, head, rows)
            if damage is None:
                return _Hold(self, name, address, token, rows)
            now = self._main.run(lambda database: database.head(address.key))
            if now is None or now.token != token:  # This process was paused, and another wrote meanwhile.
                raise busy_error(name)
            raise self._database.error(f"is damaged: the record of {name!r} (id {head.id}) {damage}")
        except BaseException:
            self.release(address.key, token)
            raise

    def summaries(self, scope: str) -> list[RunSummary]:
        def read(database: Database) -> list[RunSummary]:
            rows = database.select(
                f"SELECT name, summary, {database.is_held} FROM dsh_sched_records WHERE scope_key = :key ORDER BY id",
                key=key_of(encode(scope)),
            )
            named = [(database.decode(name), summary, is_held) for name, summary, is_held in rows]
            return [RunSummary(name, database.checked_summary(name, data), bool(held)) for name, data, held in named]

        return self._queries.run(read)

    def scopes(self) -> list[str]:
        rows = self._queries.run(lambda database: database.select("SELECT DISTINCT scope FROM dsh_sched_records"))
        return sorted(self._database.decode(scope) for (scope,) in rows)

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
        return self._queries.run(lambda database: queries.list_runs(database, path, below, state, before, limit, name))

    def inbox(self, path: AgentPath, *, limit: int, after: tuple[float, str] | None = None) -> list[FoundItem]:
        return self._queries.run(lambda database: queries.list_items(database, path, limit, after))

    def item(self, path: AgentPath, item_id: str) -> FoundItem:
        return self._queries.run(lambda database: queries.find_item(database, path, item_id))[1]

    def answer(self, path: AgentPath, item_id: str, answer: bytes, by: str | None = None) -> bool:
        lane = self._bulk if len(answer) > _LARGE_BYTES else self._queries
        return lane.run(lambda database: queries.store_answer(database, path, item_id, answer, by))

    def purge(self, path: AgentPath, *, before: float | None = None) -> list[tuple[str, str]]:
        return queries.purge(self._bulk, path, before)

    def locker(self) -> Locker:
        return _Locker(self)

    def close(self) -> None:
        def close(database: Database) -> None:
            if database is self._database:
                self._release(dict(self._tokens))
                for owner in list(self._owners):
                    self._dismiss(owner)
            database.is_closed = True
            database.close()

        for lane in (self._bulk, self._queries, self._main):
            # If an earlier request of the group fails, this one has not run.
            while not lane.database.is_closed:
                with contextlib.suppress(StoreError):
                    lane.run(close)

    def append(self, name: str, append: Append) -> None:
        key = append.address.key
        self._check_held(name, key, append.token)
        pieces = [append.summary or b"", *(row.data for row in append.entries), *(row.shown for row in append.opened)]
        try:
            if self._lane_for(sum(map(len, pieces))).append(append):
                return
            head = self._main.run(lambda database: database.head(key))
        except StoreError:
            self._check_held(name, key, append.token)  # Another thread may have closed the store.
            raise
        if head is None or head.token != append.token:
            self.release(key, append.token)
            raise fenced_error(name)
        if (head.length, head.checksum) != (append.length, append.checksum):
            raise self._database.error(f"stored an append to {name!r} that seemed to fail; release it and hold it anew")

    def answers(
        self, name: str, key: bytes, token: int, own: Mapping[str, bytes | None] | None, by: str | None
    ) -> list[StoredAnswer]:
        self._check_held(name, key, token)
        lane = self._lane_for(sum(len(answer or b"") for answer in (own or {}).values()))
        return lane.run(lambda database: queries.take_answers(database, key, own, by))

    def release(self, key: bytes, token: int) -> None:
        while self._tokens.get(key) == token:
            with contextlib.suppress(StoreError):
                self._main.run(lambda _: self._release({key: token}))

    def delete(self, name: str, key: bytes, token: int, size: int) -> None:
        self._check_held(name, key, token)
        remains = self._lane_for(size).run(lambda database: database.delete([key], "token = :token", token=token))
        self._main.run(lambda _: self._forget({key: token}))
        if remains:
            raise fenced_error(name)

    def exchange(self, owner: int, asking: Sequence[Ticket], leaving: Collection[int]) -> Exchange:
        def exchange(database: Database) -> Exchange:
            self._owners.add(owner)
            return database.exchange(owner, next(self._turns), asking, leaving)

        return self._main.run(exchange)

    def standings(self) -> list[Standing]:
        query = "SELECT ticket, key, waiting FROM dsh_sched_marks WHERE owner >= 0"
        keys: dict[int, list[int]] = {}
        waiting: dict[int, Ticket] = {}
        for ticket_id, key, text in self._main.run(lambda database: database.select(query)):
            keys.setdefault(ticket_id, []).append(key)
            if text is not None:
                _, rank, needs, enclosing = json.loads(text)
                waiting[ticket_id] = Ticket(ticket_id, rank, [[Way(*way) for way in ways] for ways in needs], enclosing)
        return [Standing(ticket_id, its_keys, waiting.get(ticket_id)) for ticket_id, its_keys in keys.items()]

    def dismiss(self, owner: int) -> None:
        while owner in self._owners:
            with contextlib.suppress(StoreError):
                self._main.run(lambda _: self._dismiss(owner))

    def _forget_holds(self) -> None:
        """A forked child is another holder, and holds nothing."""
        self._database.holder = new_id()
        self._tokens = {}
        self._owners = set()
        self._stop_renewing = None

    def _lane_for(self, size: int) -> Lane:
        return self._bulk if size > _LARGE_BYTES else self._main

    def _dismiss(self, owner: int) -> None:
        self._owners.discard(owner)
        with contextlib.suppress(StoreError):
            self._database.exchange(owner, next(self._turns), [], None)

    def _check_held(self, name: str, key: bytes, token: int) -> None:
        if self._tokens.get(key) != token:
            raise fenced_error(name)

    def _take(self, address: Address, token: int, create: bool) -> tuple[Head, int | None] | None:
        """Try to take the record. Returns its row, which has the token on success, and the size of its entries."""
        for _ in range(2):  # Another may delete the record between the attempt to make it and the attempt to take it.
            found = self._database.take(address, token, self._tokens.get(address.key, token), create=create)
            if found is not None or not create:
                break
        else:
            raise self._database.error("is damaged: it does not keep a new record")
        if found is not None and found[0].token == token:
            self._tokens[address.key] = token
            try:
                self._start_renewing()
            except BaseException:
                self._release({address.key: token})
                raise
        return found

    def _release(self, tokens: dict[bytes, int]) -> None:
        self._forget(tokens)
        if tokens:
            with contextlib.suppress(StoreError):
                self._database.release(tokens)

    def _forget(self, tokens: dict[bytes, int]) -> None:
        for key, token in tokens.items():
            if self._tokens.get(key) == token:
                del self._tokens[key]
        if not self._tokens and self._stop_renewing is not None:
            self._stop_renewing.set()
            self._stop_renewing = None

    def _start_renewing(self) -> None:
        if self._stop_renewing is None:
            stop = threading.Event()
            threading.Thread(target=self._keep_renewing, args=[stop], name="dsh-sched leases", daemon=True).start()
            self._stop_renewing = stop

    def _keep_renewing(self, stop: threading.Event) -> None:
        def renew(database: Database) -> None:
            if self._tokens:
                database.renew(self._tokens.values())

        while not stop.wait(self._database.lease / 4):
            # A holder learns from its next append that the store is down, or that it has lost its run.
            with contextlib.suppress(StoreError):
                self._main.run(renew)


class _Hold(RunHold):
    def __init__(self, store: LeasedStore, name: str, address: Address, token: int, rows: list[Entry]) -> None:
        self._store = store
        self._name = name
        self._address = address
        self._token = token
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._length = len(rows)
        self._checksum = rows[-1].checksum if rows else 0
        self.entries = [row.data for row in rows]

    def append(self, entries: Sequence[bytes], summary: bytes | None = None) -> None:
        self._write(entries, summary, None)

    def commit(self, entries: Sequence[bytes], summary: bytes | None, change: IndexChange) -> None:
        check_change(change)
        self._write(entries, summary, change)

    def answers(self, own: Mapping[str, bytes | None] | None = None, by: str | None = None) -> list[StoredAnswer]:
        return self._store.answers(self._name, self._address.key, self._token, own, by)

    def release(self) -> None:
        self._store.release(self._address.key, self._token)

    def delete(self) -> None:
        self._store.delete(self._name, self._address.key, self._token, sum(map(len, self.entries)))

    def _write(self, entries: Sequence[bytes], summary: bytes | None, change: IndexChange | None) -> None:
        added = checked_entries(entries, summary)
        if self._pid != os.getpid():  # A forked child may have inherited the lock in its locked state.
            raise fenced_error(self._name)
        with self._lock:
            checksum = self._checksum
            rows = []
            for seq, data in enumerate(added, self._length):
                checksum = _next_checksum(self._address.key, checksum, data)
                rows.append(Entry(seq, checksum, data))
            append = Append(
                address=self._address,
                token=self._token,
                old_length=self._length,
                length=self._length + len(rows),
                checksum=checksum,
                summary=None if summary is None else with_checksum(summary),
                entries=rows,
                updated=time.time(),
                state=None if change is None else change.state,
                opened=[] if change is None else [ItemRow.of(item) for item in change.opened],
                settled=[] if change is None else [key_of(encode(item_id)) for item_id in change.settled],
            )
            self._store.append(self._name, append)
            self._length = append.length
            self._checksum = checksum
            self.entries += added


class _Locker(Locker):
    def __init__(self, store: LeasedStore) -> None:
        self._store = store
        self._owner = new_id()

    def exchange(self, asking: Sequence[Ticket], leaving: Collection[int]) -> Exchange:
        return self._store.exchange(self._owner, asking, leaving)

    def standings(self) -> list[Standing]:
        return self._store.standings()

    def close(self) -> None:
        self._store.dismiss(self._owner)


def _next_checksum(key: bytes, previous: int, data: bytes) -> int:
    return zlib.crc32(data, zlib.crc32(key, previous))


def _find_damage(key: bytes, head: Head, rows: list[Entry]) -> str | None:
    checksum = 0
    for seq, row in enumerate(rows):
        if row.seq != seq:
            return f"has lost entry {seq}"
        checksum = _next_checksum(key, checksum, row.data)
        if row.checksum != checksum:
            return f"has an entry, {seq}, that fails its checksum"
    if len(rows) != head.length:
        return f"has {len(rows)} entries, and should have {head.length}"
    if checksum != head.checksum:
        return "fails its checksum"
    return None
