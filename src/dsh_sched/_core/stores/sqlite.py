"""Records in a SQLite file, in WAL mode, which the processes of one machine may share."""

import contextlib
import glob
import os
import sqlite3
import stat
import threading
import time
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from . import sqlite_locks
from .database import FORMAT_VERSION, Append, Database, Mode, Rows, Statement
from .holder_files import HolderFiles
from .index import ENDED
from .interface import APPLICATION_ID, StoreError
from .locks import Exchange, Ticket
from .migration import MESSAGE_FOR_FORMAT_1, migrate

T = TypeVar("T")

LOCK_TIMEOUT = 10.0
_LONG_WORK_TIMEOUT = 600.0  # While another connection says that it migrates or compacts the file.
_APPLICATION_ID = int.from_bytes(APPLICATION_ID, "big")
_FORMAT_1 = [
    """CREATE TABLE dsh_sched_runs (
        id INTEGER PRIMARY KEY,
        key BLOB NOT NULL UNIQUE,
        scope_key BLOB NOT NULL,
        token INTEGER,
        holder INTEGER,
        expires REAL,
        length INTEGER NOT NULL DEFAULT 0,
        checksum INTEGER NOT NULL DEFAULT 0,
        scope BLOB NOT NULL,
        name BLOB NOT NULL,
        summary BLOB NOT NULL DEFAULT x'00000000'
    )""",
    "CREATE INDEX dsh_sched_runs_by_scope ON dsh_sched_runs (scope_key)",
    """CREATE TABLE dsh_sched_entries (
        key BLOB NOT NULL,
        seq INTEGER NOT NULL,
        checksum INTEGER NOT NULL,
        data BLOB NOT NULL,
        PRIMARY KEY (key, seq)
    )""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
]
_FORMAT_2 = [
    "CREATE VIEW dsh_sched_runs AS SELECT * FROM dsh_sched_records",
    *(
        f"CREATE TRIGGER dsh_sched_refuse_{action} INSTEAD OF {action} ON dsh_sched_runs"
        # A worker of format 1 puts "the store ... is damaged: " before any message.
        f" BEGIN SELECT RAISE(ABORT, 'only in the eyes of this release; {MESSAGE_FOR_FORMAT_1}'); END"
        for action in ("insert", "update", "delete")
    ),
    f"PRAGMA user_version = {FORMAT_VERSION}",
]
_OPEN_ITEM = """
    INSERT INTO dsh_sched_items (key, place, id_key, id, shown, asked_at, expires_at, listed, due)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (id_key, key) DO UPDATE SET
        is_open = 1, shown = excluded.shown, asked_at = excluded.asked_at, expires_at = excluded.expires_at,
        listed = CASE WHEN answered_at IS NULL THEN excluded.listed ELSE 0 END,
        due = coalesce(answered_at - 1e10, excluded.due)"""
_SETTLE = "UPDATE dsh_sched_items SET is_open = 0, listed = 0, due = NULL, shown = x'' WHERE key = ? AND is_open = 1"

# Closing any descriptor of a file drops all of the process's SQLite locks on it. So no thread may connect to a new
# file before the thread that made it has closed its descriptor.
_creating = threading.Lock()


class SqliteDatabase(Database):
    is_held = "(holder IS NOT NULL AND dsh_sched_is_live(holder, expires))"
    expiry = "dsh_sched_now() + :lease"
    mode_of_holds = "write"  # What loses a hold, a crash of the machine, ends every holder.

    def __init__(self, path: str, lease: float, file: os.stat_result | None = None) -> None:
        super().__init__(path, lease)
        self._path = os.path.realpath(path)
        companions = ("", "-wal", "-shm", "-journal", "-holder-*", "-lock*")
        self.file_patterns = (os.path.abspath(path), *(glob.escape(self._path) + ending for ending in companions))
        self._holders = HolderFiles(self._path)
        self._file = file
        self._connection: sqlite3.Connection | None = None
        self._syncs: bool | None = None
        self._alive: dict[int, bool] = {}  # What this transaction has found out about holders.

    def connect(self) -> None:
        try:
            with _creating, contextlib.suppress(FileExistsError):
                os.close(os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
            self._file = os.stat(self._path)
        except OSError as error:
            raise self.error(f"cannot be opened: {error.strerror}") from None
        if not stat.S_ISREG(self._file.st_mode):
            raise self.error("is not a file")
        self._use(lambda connection: None)

    def another(self, *, is_for_bulk: bool) -> Database:
        other = SqliteDatabase(self._path, self.lease, self._file)
        other.label = self.label
        return other

    def transact(self, mode: Mode, statements: Sequence[Statement]) -> list[Rows]:
        if mode == "read":
            return self._use(lambda connection: _execute(connection, statements))
        return self._write(lambda connection: _execute(connection, statements), sync=mode == "sync")

    def show_life(self) -> None:
        if not self._holders.has_announced:
            self._write(lambda connection: self._holders.announce(self.holder), sync=False)

    def append(self, appends: Sequence[Append]) -> set[int]:
        return self._write(lambda connection: {one.token for one in appends if _append(connection, one)}, sync=True)

    def exchange(self, owner: int, turn: int, asking: Sequence[Ticket], leaving: Collection[int] | None) -> Exchange:
        def exchange(connection: sqlite3.Connection) -> Exchange:
            whose = (owner, self.holder, self.lease)
            return sqlite_locks.exchange(connection, whose, asking, leaving, self._holders.is_alive)

        self.show_life()
        return self._write(exchange, sync=False)

    def compact(self) -> None:
        """Only writing the file anew will do. Even ``secure_delete`` leaves the copies of rows that have been moved."""

        def vacuum(connection: sqlite3.Connection) -> None:
            with self._holders.long_work():
                self._set_syncs(connection, True)
                connection.execute("VACUUM")

        def empty_log(connection: sqlite3.Connection) -> bool:
            with self._holders.long_work():
                [(is_busy, _, _)] = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            return not is_busy

        self._use(vacuum)
        deadline = time.monotonic() + LOCK_TIMEOUT
        while not self._use(empty_log):
            if time.monotonic() > deadline and not self._holders.is_long_work_under_way():
                raise self.error("has erased the records, but a reader keeps their bytes in its log; purge again")
            time.sleep(0.002)

    def close(self) -> None:
        self._disconnect()
        self._holders.close(remove=True)

    def before_fork(self) -> None:
        # A child inherits SQLite's memory of its locks, but not the locks. Even a new connection would have none.
        self._disconnect()

    def after_fork_in_child(self) -> None:
        self._holders.close(remove=False)

    def _is_live(self, holder: object, expires: object) -> bool:
        if not isinstance(holder, int) or not isinstance(expires, float) or expires <= time.time():
            return False
        if holder not in self._alive:
            self._alive[holder] = self._holders.is_alive(holder)
        return self._alive[holder]

    def _write(self, work: Callable[[sqlite3.Connection], T], *, sync: bool) -> T:
        def write(connection: sqlite3.Connection) -> T:
            self._set_syncs(connection, sync)
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                return work(connection)

        return self._use(write)

    def _set_syncs(self, connection: sqlite3.Connection, sync: bool) -> None:
        if sync != self._syncs:
            connection.execute("PRAGMA synchronous = FULL" if sync else "PRAGMA synchronous = NORMAL")
            self._syncs = sync

    def _use(self, work: Callable[[sqlite3.Connection], T]) -> T:
        self.check_open()
        # SQLite's own waiting backs off so far that a busy process starves the others, and some locks get none of it.
        began = waiting_since = time.monotonic()
        while True:
            try:
                self._alive.clear()
                self._check_same_file()
                if self._connection is None:
                    self._connection = self._open()
                return work(self._connection)
            except OSError as error:
                raise self.error(f"cannot be used: {error}") from None
            except UnicodeDecodeError:  # SQLite's own message quotes the damaged schema.
                raise self.error("is damaged: its schema is not text") from None
            except (sqlite3.Error, OverflowError) as error:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                now = time.monotonic()
                if LOCK_TIMEOUT / 2 < now - began < _LONG_WORK_TIMEOUT and self._holders.is_long_work_under_way():
                    waiting_since = now
                if code not in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL) or now > waiting_since + LOCK_TIMEOUT:
                    self._disconnect()
                    raise self._explain(code, error) from None
            time.sleep(0.001)

    def _check_same_file(self) -> None:
        """SQLite would go on writing to a file that has been removed, and all of that would be lost."""
        assert self._file is not None
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.stat(self._path), self._file):
                return
        raise self.error("was removed or replaced while it was open")

    def _explain(self, code: int, error: Exception) -> StoreError:
        if code == sqlite3.SQLITE_BUSY:
            return self.error(f"has been locked for {LOCK_TIMEOUT:g} s by another process, which may be stopped")
        if code == sqlite3.SQLITE_NOTADB:
            return self.error("is not a dsh-sched store, or is damaged: it is no SQLite database")
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_CONSTRAINT, sqlite3.SQLITE_ERROR):
            return self.error(f"is damaged: {error}")
        return self.error(f"cannot be used: {error}")

    def _open(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self._path, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            # Nothing is changed in a file that is not ours.
            version = self._check_format(connection)
            self._make_private()
            if connection.execute("PRAGMA journal_mode = WAL").fetchall() != [("wal",)]:
                raise self.error("is on a file system that cannot keep SQLite's write-ahead log")
            connection.execute("PRAGMA fullfsync = ON")  # On macOS, a plain fsync does not reach the disk.
            connection.execute("PRAGMA secure_delete = ON")
            connection.create_function("dsh_sched_is_live", 2, self._is_live)
            connection.create_function("dsh_sched_now", 0, time.time)
            if version < FORMAT_VERSION:
                self._migrate(connection)
                connection.execute("PRAGMA wal_checkpoint")  # The file tools know a store by the file's own header.
        except BaseException:
            connection.close()
            raise
        self._syncs = None
        return connection

    def _migrate(self, connection: sqlite3.Connection) -> None:
        """One transaction, so that a process that is killed midway leaves the old format, and another does it all."""
        connection.execute("BEGIN IMMEDIATE")
        with self._holders.long_work(), connection:
            version = self._check_format(connection)
            if version < 1:
                _execute(connection, [(statement, {}) for statement in _FORMAT_1])
            if version < 2:
                migrate(lambda statements: _execute(connection, statements), "BLOB")
                _execute(connection, [(statement, {}) for statement in _FORMAT_2])

    def _check_format(self, connection: sqlite3.Connection) -> int:
        """Returns the version, which is 0 for an empty database, and raises unless the database is that or ours."""
        [(application, version, tables)] = connection.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        )
        if not (application or version or tables):
            return 0
        if application != _APPLICATION_ID:
            raise self.error("is not a dsh-sched store, but another program's database; give it a file of its own")
        self.check_version(version)
        return int(version)

    def _make_private(self) -> None:
        """SQLite gives the database's mode to the files that it makes later."""
        for suffix in ("", "-wal", "-shm"):
            with contextlib.suppress(FileNotFoundError):
                mode = stat.S_IMODE(os.stat(self._path + suffix).st_mode)
                if mode & 0o077:
                    os.chmod(self._path + suffix, mode & 0o700)

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None


def _execute(connection: sqlite3.Connection, statements: Sequence[Statement]) -> list[Rows]:
    return [connection.execute(query, values).fetchall() for query, values in statements]


def _append(connection: sqlite3.Connection, one: Append) -> bool:
    key, place = one.address.key, one.address.place
    changed = connection.execute(
        "UPDATE dsh_sched_records SET length = ?, checksum = ?, summary = coalesce(?, summary), updated = ?"
        " WHERE key = ? AND token = ? AND length = ?",
        (one.length, one.checksum, one.summary, one.updated, key, one.token, one.old_length),
    )
    if not changed.rowcount:
        return False
    if one.state is not None:  # To set it to what it is would write a page of its index with every commit.
        query = "UPDATE dsh_sched_records SET state = :state WHERE key = :key AND state IS NOT :state"
        connection.execute(query, {"state": one.state, "key": key})
    connection.executemany("INSERT INTO dsh_sched_entries VALUES (?, ?, ?, ?)", [(key, *row) for row in one.entries])
    if one.opened:
        connection.executemany(_OPEN_ITEM, [(key, place, *row, row.expires_at) for row in one.opened])
    if one.state in ENDED:
        connection.execute(_SETTLE, (key,))
    elif one.settled:
        connection.executemany(f"{_SETTLE} AND id_key = ?", [(key, id_key) for id_key in one.settled])
    return True
