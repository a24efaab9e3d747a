"""The store over a database: holding, fencing, leases and checksums.

- Each hold has a random token, which is in the record's row. Every write is conditional on it, in the write's own
  transaction, and taking a record replaces it. Safety rests on this fence alone.
- Leases and signs of life only decide when a record may be taken. If they err, a live holder is fenced, or a dead
  one's run waits for its lease; two holders never both write.
- The row has the number of entries and the last checksum, and each checksum covers the record's key and all before
  it. So an entry that is changed, lost or moved is noticed, and so is an append that was stored but not answered.
- Functions that are given to ``GroupCommit.run`` alone use the database and change ``_tokens``.
"""

import contextlib
import os
import threading
import time
import weakref
import zlib
from collections.abc import Sequence

from .database import Address, Append, Database, Entry, Head, decode, encode, key_of, new_id
from .group_commit import GroupCommit
from .interface import RunHold, RunStore, RunSummary, StoreError, busy_error, checked_entries, fenced_error

_TAKE_ATTEMPTS = 4


class LeasedStore(RunStore):
    def __init__(self, database: Database) -> None:
        self._database = database
        self.file_patterns = database.file_patterns
        self._commits = GroupCommit(database)
        self._tokens: dict[bytes, int] = {}
        self._stop_renewing: threading.Event | None = None
        with _stores_lock:
            _stores.add(self)
        self._commits.run(database.connect)

    def __repr__(self) -> str:
        return f"<RunStore {self._database.label}>"

    def hold(self, scope: str, name: str, *, create: bool) -> RunHold | None:
        address = Address.of(scope, name)
        token = new_id()
        head, rows = self._commits.run(lambda: self._take(address, token, create))
        is_held_elsewhere = head is not None and head.holder != self._database.holder
        if is_held_elsewhere and self._database.exit_delay:
            time.sleep(self._database.exit_delay)
            head, rows = self._commits.run(lambda: self._take(address, token, create))
        if head is None:
            return None
        if head.token != token:
            raise busy_error(name)
        damage = _find_damage(address.key, head, rows)
        if damage is not None:
            self.release(address.key, token)
            raise self._database.error(f"is damaged: the record of {name!r} (id {head.id}) {damage}")
        return _Hold(self, name, address.key, token, rows)

    def summaries(self, scope: str) -> list[RunSummary]:
        rows = self._commits.run(lambda: self._database.summaries(key_of(encode(scope))))
        found = []
        for stored_name, stored_summary, is_held in rows:
            name = self._decode(stored_name)
            summary = stored_summary[4:]
            if stored_summary != _with_checksum(summary):
                raise self._database.error(f"is damaged: the summary of {name!r} fails its checksum")
            found.append(RunSummary(name, summary, is_held))
        return found

    def scopes(self) -> list[str]:
        return sorted(self._decode(scope) for scope in self._commits.run(self._database.scopes))

    def close(self) -> None:
        def close() -> None:
            self._release(dict(self._tokens))
            self._database.is_closed = True
            self._database.close()

        # If an earlier request of the group fails, this one has not run.
        while not self._database.is_closed:
            with contextlib.suppress(StoreError):
                self._commits.run(close)

    def append(self, name: str, append: Append) -> None:
        self._check_held(name, append.key, append.token)
        try:
            if self._commits.append(append):
                return
            head = self._commits.run(lambda: self._database.head(append.key))
        except StoreError:
            self._check_held(name, append.key, append.token)  # Another thread may have closed the store.
            raise
        if head is None or head.token != append.token:
            self.release(append.key, append.token)
            raise fenced_error(name)
        if (head.length, head.checksum) != (append.length, append.checksum):
            raise self._database.error(f"stored an append to {name!r} that seemed to fail; release it and hold it anew")

    def release(self, key: bytes, token: int) -> None:
        while self._tokens.get(key) == token:
            with contextlib.suppress(StoreError):
                self._commits.run(lambda: self._release({key: token}))

    def delete(self, name: str, key: bytes, token: int) -> None:
        self._check_held(name, key, token)

        def delete() -> bool:
            # A first try may have deleted it, and lost its answer.
            is_gone = self._database.delete(key, token) or self._database.head(key) is None
            self._forget({key: token})
            return is_gone

        if not self._commits.run(delete):
            raise fenced_error(name)

    def before_fork(self) -> None:
        self._commits.in_use.acquire()
        self._database.before_fork()

    def after_fork_in_parent(self) -> None:
        self._commits.in_use.release()

    def after_fork_in_child(self) -> None:
        """The child is another holder, and holds nothing."""
        self._database.after_fork_in_child()
        self._database.holder = new_id()
        self._commits = GroupCommit(self._database)
        self._tokens = {}
        self._stop_renewing = None

    def _check_held(self, name: str, key: bytes, token: int) -> None:
        if self._tokens.get(key) != token:
            raise fenced_error(name)

    def _decode(self, name: bytes) -> str:
        try:
            return decode(name)
        except UnicodeDecodeError:
            raise self._database.error(f"is damaged: {name!r} is no name") from None

    def _take(self, address: Address, token: int, create: bool) -> tuple[Head | None, list[Entry]]:
        """Try to take the record. Returns its row, which has the token on success, and then its entries."""
        database = self._database
        head = database.head(address.key)
        for _ in range(_TAKE_ATTEMPTS):
            if head is None and create:
                database.create(address, token)
            elif head is not None and self._may_take(address.key, head):
                database.take(address.key, head.token, token)
            else:
                break
            head = database.head(address.key)
            if head is not None and head.token == token:
                return head, self._begin_hold(address.key, token)
        if head is None and create:
            raise database.error("is damaged: it does not keep a new record")
        return head, []

    def _begin_hold(self, key: bytes, token: int) -> list[Entry]:
        try:
            rows = self._database.entries(key)
            self._start_renewing()
        except BaseException:
            self._release({key: token})
            raise
        self._tokens[key] = token
        return rows

    def _may_take(self, key: bytes, head: Head) -> bool:
        if head.holder == self._database.holder:
            # The row still names this store after a release that failed.
            return self._tokens.get(key) != head.token
        return not head.is_held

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
        def renew() -> None:
            if self._tokens:
                self._database.renew(self._tokens)

        while not stop.wait(self._database.lease / 4):
            # A holder learns from its next append that the store is down, or that it has lost its run.
            with contextlib.suppress(StoreError):
                self._commits.run(renew)


class _Hold(RunHold):
    def __init__(self, store: LeasedStore, name: str, key: bytes, token: int, rows: list[Entry]) -> None:
        self._store = store
        self._name = name
        self._key = key
        self._token = token
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._length = len(rows)
        self._checksum = rows[-1].checksum if rows else 0
        self.entries = [row.data for row in rows]

    def append(self, entries: Sequence[bytes], summary: bytes | None = None) -> None:
        added = checked_entries(entries, summary)
        if self._pid != os.getpid():  # A forked child may have inherited the lock in its locked state.
            raise fenced_error(self._name)
        with self._lock:
            checksum = self._checksum
            rows = []
            for seq, data in enumerate(added, self._length):
                checksum = _next_checksum(self._key, checksum, data)
                rows.append(Entry(self._key, seq, checksum, data))
            length = self._length + len(rows)
            stored_summary = None if summary is None else _with_checksum(summary)
            append = Append(self._key, self._token, self._length, length, checksum, stored_summary, rows)
            self._store.append(self._name, append)
            self._length = length
            self._checksum = checksum
            self.entries += added

    def release(self) -> None:
        self._store.release(self._key, self._token)

    def delete(self) -> None:
        self._store.delete(self._name, self._key, self._token)


def _next_checksum(key: bytes, previous: int, data: bytes) -> int:
    return zlib.crc32(data, zlib.crc32(key, previous))


def _with_checksum(summary: bytes) -> bytes:
    """A summary as it is stored. That of a new record, four zero bytes, is the empty one."""
    return zlib.crc32(summary).to_bytes(4, "big") + summary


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


# The lock is held across a fork, so that the three hooks see the same stores.
_stores_lock = threading.Lock()
_stores: weakref.WeakSet[LeasedStore] = weakref.WeakSet()
_forking: list[LeasedStore] = []


def _before_fork() -> None:
    _stores_lock.acquire()
    for store in list(_stores):
        store.before_fork()
        _forking.append(store)


def _after_fork_in_parent() -> None:
    while _forking:
        _forking.pop().after_fork_in_parent()
    _stores_lock.release()


def _after_fork_in_child() -> None:
    while _forking:
        _forking.pop().after_fork_in_child()
    _stores_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
