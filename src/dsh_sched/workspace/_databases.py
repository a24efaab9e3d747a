"""SQLite files that something else has open.

A connection in write-ahead mode keeps its ``-wal`` file for as long as it is open, and one in rollback mode has a
``-journal`` while it writes. Were the database replaced under either, SQLite would apply the old pages to the new
file, and commits would vanish, so that is refused. An idle connection in rollback mode would go on with the old
file. There the new content is put into the same file by SQLite itself, under its own locks.
"""

import contextlib
import os
import signal
import sys

from ._files import ChangedError, WorkspaceError, unless_missing, version_of
from ._root import Root

_HEADER = b"SQLite format 3\0"
_COMPANIONS = ("-wal", "-shm", "-journal")
_FORMAT_VERSIONS = slice(18, 20)  # Of the header.
HEADER_BYTES = _FORMAT_VERSIONS.stop  # As many as `needs_sqlite` looks at.
_ROLLBACK = b"\1\1"


def check_not_in_use(root: Root, name: str) -> None:
    """Raise if the name is that of a database which is in use, or of one of its companions."""
    database = next((name.removesuffix(ending) for ending in _COMPANIONS if name.endswith(ending)), name)
    for ending in ("-wal", "-journal"):
        if not os.path.lexists(os.path.join(root.path, database + ending)):
            continue
        # Some journal modes keep the file between transactions, empty or with its header zeroed.
        is_live = ending == "-wal" or _start_of(root, database + ending)[:1].strip(b"\0")
        if is_live and _start_of(root, database).startswith(_HEADER):
            raise WorkspaceError(
                f"{database!r} is in use, as its {ending} file shows, and was left as it is. Whatever has the "
                "database open must close it; after a crash, opening and closing it once will do",
                code="IN_USE",
            )


def check_is_whole(root: Root, name: str) -> None:
    """Raise if a copy of this file alone would lack rows of a database, or have half a transaction."""
    for ending in ("-wal", "-journal"):
        if os.path.lexists(os.path.join(root.path, name + ending)) and _start_of(root, name + ending)[:1].strip(b"\0"):
            check_not_in_use(root, name)


def needs_sqlite(root: Root, name: str, data: bytes) -> bool:
    """Whether ``data`` would replace a database that an idle connection may have open."""
    if not (_is_in_rollback_mode(data) and _is_in_rollback_mode(_start_of(root, name))):
        return False
    with root.open(name) as (file, status):
        return status.st_nlink == 1 and _may_be_open_elsewhere(file.fileno())


def write_through_sqlite(root: Root, name: str, data: bytes, version: str) -> str:
    """Replace that version of a database. Returns the new one, whose header has other counters than ``data`` has."""
    import sqlite3

    root.check_writable(name)
    # Closing any descriptor of the file would drop SQLite's locks, so this one outlives the connection.
    with root.open(name) as (file, _):
        try:
            with (
                contextlib.closing(sqlite3.connect(":memory:")) as source,
                contextlib.closing(sqlite3.connect(os.path.join(root.path, name), isolation_level=None)) as target,
            ):
                source.deserialize(data)
                target.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
                status = os.fstat(file.fileno())
                if not status.st_nlink or version_of(file, status) != version:
                    raise ChangedError(name)
                source.backup(target)
                return version_of(file, os.fstat(file.fileno()))
        except sqlite3.Error as error:
            code = "IN_USE" if error.sqlite_errorcode == sqlite3.SQLITE_BUSY else "IO_ERROR"
            raise WorkspaceError(f"{name!r} is open elsewhere, and was left as it is: {error}", code=code) from None


def _is_in_rollback_mode(data: bytes) -> bool:
    return data.startswith(_HEADER) and data[_FORMAT_VERSIONS] == _ROLLBACK


def _start_of(root: Root, name: str) -> bytes:
    with unless_missing(), root.open(name) as (file, _):
        return file.read(HEADER_BYTES)
    return b""


def _may_be_open_elsewhere(descriptor: int) -> bool:
    """Linux grants a write lease only on a file that has no other descriptor. In any doubt, it may have one."""
    if sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # The default, SIGIO, would end the process.
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            return False
    return True
