"""Tells whether a holder of a SQLite store is alive.

Each keeps one empty file locked, beside the database, and the kernel frees that lock when the process dies. Unlike a
process id, this is never reused, and means the same in every container that shares the folder.

One more such file is locked while the database is migrated or compacted, so that others know to wait longer.
"""

import contextlib
import glob
import io
import os
from collections.abc import Iterator

import portalocker

# Shared, so that two who ask at once do not take each other for the holder. On Windows that would need pywin32.
_PROBE = portalocker.LOCK_EX if os.name == "nt" else portalocker.LOCK_SH
_LONG_WORK = "at-work"


class HolderFiles:
    def __init__(self, database_path: str) -> None:
        self._prefix = f"{database_path}-holder-"
        self._own: io.FileIO | None = None

    @property
    def has_announced(self) -> bool:
        return self._own is not None

    def announce(self, holder: int) -> None:
        """Lock this holder's file, and remove those of the dead.

        Call it in a write transaction, so that nobody removes a file that is made and not yet locked.
        """
        if self._own is not None:
            return
        for path in glob.glob(glob.escape(self._prefix) + "[0-9a-f]" * 16):
            if not _is_locked(path):
                _remove(path)
        file = _create(self._path_of(holder))
        try:
            portalocker.lock(file.fileno(), portalocker.LOCK_EX)
        except portalocker.LockException as error:
            file.close()
            raise OSError(f"{file.name} cannot be locked") from error
        self._own = file

    def is_alive(self, holder: int) -> bool:
        return _is_locked(self._path_of(holder))

    @contextlib.contextmanager
    def long_work(self) -> Iterator[None]:
        """This is only advice, so the work goes on if another has the file."""
        with _create(self._prefix + _LONG_WORK) as file:
            try:
                portalocker.lock(file.fileno(), portalocker.LOCK_EX | portalocker.LOCK_NB)
            except portalocker.LockException:
                is_ours = False
            else:
                is_ours = True
            try:
                yield
            finally:
                if is_ours:
                    _remove(self._prefix + _LONG_WORK)

    def is_long_work_under_way(self) -> bool:
        return _is_locked(self._prefix + _LONG_WORK)

    def close(self, *, remove: bool) -> None:
        """Closing does not unlock the file while a forked parent has it open too."""
        if self._own is not None:
            self._own.close()
            if remove:
                _remove(str(self._own.name))
            self._own = None

    def _path_of(self, holder: int) -> str:
        return f"{self._prefix}{holder:016x}"


def _create(path: str) -> io.FileIO:
    return io.FileIO(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600))


def _is_locked(path: str) -> bool:
    try:
        with io.FileIO(path) as file:
            portalocker.lock(file.fileno(), _PROBE | portalocker.LOCK_NB)
    except FileNotFoundError:
        return False
    except (OSError, portalocker.LockException):
        return True  # In doubt it is alive, and the lease decides.
    return False


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
