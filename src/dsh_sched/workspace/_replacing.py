"""What a new file must take over from the one that it replaces, and the lock under which it takes its place."""

import contextlib
import errno
import os
import stat
import time
from collections.abc import Iterator

_ACL = "system.posix_acl_access"
# The kernel drops or remakes these when a file's content changes.
_OF_THE_CONTENT = {"security.capability", "security.ima", "security.evm"}
_LOCK_SECONDS = 10


def copy_rights(old: int, new: int) -> None:
    """Give one open file the owner, group, attributes, ACL and mode of another. Raises if rights would change."""
    status = os.fstat(old)
    for owner in ((-1, status.st_gid), (status.st_uid, -1)):
        with contextlib.suppress(OSError):  # Few may give a file away.
            os.fchown(new, *owner)
    wanted, present = _attributes(old), _attributes(new)
    is_group_apart = _ACL in wanted or (status.st_mode >> 3 ^ status.st_mode) & 0o7
    if os.fstat(new).st_gid != status.st_gid and is_group_apart:
        raise OSError(errno.EPERM, "Its group cannot be kept, so writing it would change who may use it")
    if _ACL in present and _ACL not in wanted:  # The folder's default ACL has given it one.
        os.removexattr(new, _ACL)
    for name in sorted(wanted, key=_ACL.__eq__):  # The ACL goes last, as it may take away the right to set others.
        if present.get(name) != wanted[name]:
            os.setxattr(new, name, wanted[name])
    os.fchmod(new, stat.S_IMODE(status.st_mode))


def has_same_rights(one: int, other: int) -> bool:
    def rights(descriptor: int) -> tuple[object, ...]:
        status = os.fstat(descriptor)
        return status.st_mode, status.st_uid, status.st_gid, _attributes(descriptor)

    return rights(one) == rights(other)


def _attributes(descriptor: int) -> dict[str, bytes]:
    if not hasattr(os, "listxattr"):
        return {}
    try:
        names = os.listxattr(descriptor)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return {}
    return {name: os.getxattr(descriptor, name) for name in names if name not in _OF_THE_CONTENT}


@contextlib.contextmanager
def turn_in(folder: int) -> Iterator[None]:
    """Keep the file tools of other processes from changing a folder between a check and the change that it allows."""
    import fcntl

    deadline = time.monotonic() + _LOCK_SECONDS
    descriptor = os.open(".", os.O_RDONLY, dir_fd=folder)
    try:
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise OSError(errno.EBUSY, "Another process keeps its folder locked") from None
                time.sleep(0.001)
                continue
            except OSError:  # NFS cannot lock a folder. The check is still made.
                pass
            break
        yield
    finally:
        with contextlib.suppress(OSError):  # A child that was forked meanwhile has the descriptor too.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
