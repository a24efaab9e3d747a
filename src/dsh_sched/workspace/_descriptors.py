"""Opening and closing a file without harm to the host's own use of it.

When a process closes any descriptor of a file, it loses all its POSIX locks on that file. A mere search would thus
unlock a SQLite database that the host has open, and another process could then delete the write-ahead log under it.
So the descriptor of a locked file is put aside, used again for that file, and closed once the locks are gone.
Only Linux can tell of a process's own locks.
"""

import contextlib
import os
import struct
import sys
import threading
from collections.abc import Iterator

_FLOCK = struct.Struct("hhqqi4x")  # The type, origin, start and length of a lock, and its holder.
_put_aside: dict[int, tuple[int, int, int]] = {}  # Each descriptor's device, inode and flags.
_lock = threading.Lock()


@contextlib.contextmanager
def opened(leaf: str, flags: int, folder: int) -> Iterator[int]:
    """A descriptor for a name in an open folder. No link is followed."""
    descriptor = _take_back(leaf, flags, folder) if _put_aside else None
    if descriptor is None:
        descriptor = os.open(leaf, flags | os.O_NOFOLLOW | os.O_NOCTTY, dir_fd=folder)
    try:
        yield descriptor
    finally:
        if _is_locked(descriptor):
            status = os.fstat(descriptor)
            with _lock:
                _put_aside[descriptor] = status.st_dev, status.st_ino, flags
        else:
            os.close(descriptor)


def _take_back(leaf: str, flags: int, folder: int) -> int | None:
    status = os.lstat(leaf, dir_fd=folder)
    with _lock:
        for descriptor, identity in list(_put_aside.items()):
            if identity == (status.st_dev, status.st_ino, flags):
                del _put_aside[descriptor]
                os.lseek(descriptor, 0, os.SEEK_SET)
                return descriptor
            if not _is_locked(descriptor):
                del _put_aside[descriptor]
                os.close(descriptor)
    return None


def _is_locked(descriptor: int) -> bool:
    """By any process, since the kernel names only one holder of a lock that several share."""
    if sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError):
            found = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
            return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)
    return False
