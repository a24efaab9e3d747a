"""Records in a SQLite file, in WAL mode, which the processes of one machine may share."""

import contextlib
import glob
import os
import sqlite3
import stat
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .database import FORMAT_VERSION, Address, Append, Database, Entry, Head
from .holder_files import HolderFiles
from .interface import StoreError

T = TypeVar("T")

LOCK_TIMEOUT = 10.0
_APPLICATION_ID = int.from_bytes(b"dshR", "big")
_SETUP = [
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
    f"PRAGMA user_version = {FORMAT_VERSION}",
]

# Closing any descriptor of a file drops all of the process's SQLite locks on it. So no thread may connect to a new
# file before the thread that made it has closed its descriptor.
_creating = threading.Lock()


class SqliteDatabase(Database):
    def __init__(self, path: str, lease: float) -> None:
        super().__init__(path, lease)
        self._path = os.path.realpath(path)
        companions = ("", "-wal", "-shm", "-journal", "-holder-*", "-lock*")
        self.file_patterns = (os.path.abspath(path), *(glob.escape(self._path) + ending for ending in companions))
        self._holders = HolderFiles(self._path)
        self._file: os.stat_result | None = None
        self._connection: sqlite3.Connection | None = None
        self._syncs: bool | None = None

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

    def head(self, key: bytes) -> Head | None:
        rows = self._select(
            "SELECT id, token, holder, length, checksum, expires FROM dsh_sched_runs WHERE key = ?", key
        )
        if not rows:
            return None
        number, token, holder, length, checksum, expires = rows[0]
        return Head(number, token, holder, length, checksum, self._is_live(holder, expires))

    def create(self, address: Address, token: int) -> None:
        def create(connection: sqlite3.Connection) -> None:
            self._holders.announce(self.holder)
            connection.execute(
                "INSERT OR IGNORE INTO dsh_sched_runs (key, scope_key, scope, name, token, holder, expires)"
                " VALUES (?, ?, ?, ?, ?, ?, ?)",
                (*address, token, self.holder, self._expiry()),
            )

        self._write(create, sync=False)

    def take(self, key: bytes, old_token: int | None, token: int) -> None:
        def take(connection: sqlite3.Connection) -> None:
            self._holders.announce(self.holder)
            connection.execute(
                "UPDATE dsh_sched_runs SET token = ?, holder = ?, expires = ? WHERE key = ? AND token IS ?",
                (token, self.holder, self._expiry(), key, old_token),
            )

        self._write(take, sync=False)

    def entries(self, key: bytes) -> list[Entry]:
        query = "SELECT seq, checksum, data FROM dsh_sched_entries WHERE key = ? ORDER BY seq"
        return [Entry(key, seq, checksum, self._bytes(data)) for seq, checksum, data in self._select(query, key)]

    def append(self, appends: Sequence[Append]) -> set[int]:
        def append(connection: sqlite3.Connection) -> set[int]:
            applied = set()
            for one in appends:
                changed = connection.execute(
                    "UPDATE dsh_sched_runs SET length = ?, checksum = ?, summary = coalesce(?, summary)"
                    " WHERE key = ? AND token = ? AND length = ?",
                    (one.length, one.checksum, one.summary, one.key, one.token, one.old_length),
                )
                if changed.rowcount:
                    connection.executemany("INSERT INTO dsh_sched_entries VALUES (?, ?, ?, ?)", one.entries)
                    applied.add(one.token)
            return applied

        return self._write(append, sync=True)

    def renew(self, tokens: dict[bytes, int]) -> None:
        def renew(connection: sqlite3.Connection) -> None:
            rows = [(self._expiry(), key, token) for key, token in tokens.items()]
            connection.executemany("UPDATE dsh_sched_runs SET expires = ? WHERE key = ? AND token = ?", rows)

        self._write(renew, sync=False)

    def release(self, tokens: dict[bytes, int]) -> None:
        query = "UPDATE dsh_sched_runs SET token = NULL, holder = NULL, expires = NULL WHERE key = ? AND token = ?"
        self._write(lambda connection: connection.executemany(query, tokens.items()).rowcount, sync=False)

    def delete(self, key: bytes, token: int) -> bool:
        def delete(connection: sqlite3.Connection) -> bool:
            changed = connection.execute("DELETE FROM dsh_sched_runs WHERE key = ? AND token = ?", (key, token))
            if changed.rowcount:
                connection.execute("DELETE FROM dsh_sched_entries WHERE key = ?", (key,))
            return bool(changed.rowcount)

        return self._write(delete, sync=True)

    def summaries(self, scope_key: bytes) -> list[tuple[bytes, bytes, bool]]:
        query = "SELECT name, summary, holder, expires FROM dsh_sched_runs WHERE scope_key = ? ORDER BY id"
        return [
            (self._bytes(name), self._bytes(summary), self._is_live(holder, expires))
            for name, summary, holder, expires in self._select(query, scope_key)
        ]

    def scopes(self) -> list[bytes]:
        return [self._bytes(scope) for (scope,) in self._select("SELECT scope FROM dsh_sched_runs GROUP BY scope_key")]

    def close(self) -> None:
        self._disconnect()
        self._holders.close(remove=True)

    def before_fork(self) -> None:
        # A child inherits SQLite's memory of its locks, but not the locks. Even a new connection would have none.
        self._disconnect()

    def after_fork_in_child(self) -> None:
        self._holders.close(remove=False)

    def _expiry(self) -> float:
        return time.time() + self.lease

    def _is_live(self, holder: object, expires: object) -> bool:
        if not isinstance(holder, int) or not isinstance(expires, float):
            return False
        return expires > time.time() and self._holders.is_alive(holder)

    def _bytes(self, value: object) -> bytes:
        """SQLite does not enforce a column's type."""
        if not isinstance(value, bytes):
            raise self.error(f"is damaged: it has a value of type {type(value).__name__} in place of bytes")
        return value

    def _select(self, query: str, *parameters: object) -> list[Any]:
        return self._use(lambda connection: connection.execute(query, parameters).fetchall())

    def _write(self, work: Callable[[sqlite3.Connection], T], *, sync: bool) -> T:
        """One transaction. Holds need no ``sync``, since what loses them, a crash of the machine, ends every holder."""

        def write(connection: sqlite3.Connection) -> T:
            if sync != self._syncs:
                connection.execute("PRAGMA synchronous = FULL" if sync else "PRAGMA synchronous = NORMAL")
                self._syncs = sync
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                return work(connection)

        return self._use(write)

    def _use(self, work: Callable[[sqlite3.Connection], T]) -> T:
        self.check_open()
        # SQLite's own waiting backs off so far that a busy process starves the others, and some locks get none of it.
        deadline = time.monotonic() + LOCK_TIMEOUT
        while True:
            try:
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
                if code not in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL) or time.monotonic() > deadline:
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
            is_new = self._check_format(connection)
            self._make_private()
            if connection.execute("PRAGMA journal_mode = WAL").fetchall() != [("wal",)]:
                raise self.error("is on a file system that cannot keep SQLite's write-ahead log")
            connection.execute("PRAGMA fullfsync = ON")  # On macOS, a plain fsync does not reach the disk.
            if is_new:
                with connection:
                    connection.execute("BEGIN IMMEDIATE")
                    if self._check_format(connection):
                        for statement in _SETUP:
                            connection.execute(statement)
        except BaseException:
            connection.close()
            raise
        self._syncs = None
        return connection

    def _check_format(self, connection: sqlite3.Connection) -> bool:
        """Returns whether the database is empty, and raises unless it is that or ours."""
        [(application, version, tables)] = connection.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        )
        if not (application or version or tables):
            return True
        if application != _APPLICATION_ID:
            raise self.error("is not a dsh-sched store, but another program's database; give it a file of its own")
        self.check_version(version)
        return False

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
