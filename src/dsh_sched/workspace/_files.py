"""The versions of files, their limits, and the errors that the file tools give.

A file's *version* is the SHA-256 of its content, or `ABSENT`. A change names the version that it was made for, and
takes effect only if the file still has it.
"""

import contextlib
import hashlib
import io
import os
from collections.abc import Iterator

from dsh_sched import ToolError

ABSENT = "absent"
MAX_FILE_BYTES = 32 * 2**20
MAX_TOTAL_BYTES = 8 * 2**30  # Of a file that is written in parts, or appended to.
_MAX_HASHED_BYTES = 8 * 2**20


class WorkspaceError(ToolError):
    """A path or file that a tool cannot work with."""


class ChangedError(WorkspaceError):
    """Another process has changed the file while a tool was at work on it."""

    def __init__(self, name: str) -> None:
        message = f"{name!r} has just been changed by another, and was left as it is; read it again"
        super().__init__(message, code="CHANGED")


@contextlib.contextmanager
def unless_missing() -> Iterator[None]:
    try:
        yield
    except WorkspaceError as error:
        if error.code != "NOT_FOUND":
            raise


def version_of(content: bytes | io.BufferedIOBase, status: os.stat_result) -> str:
    """A file that is read in parts is known by its identity, size and time, or each part would cost all of it."""
    if status.st_size > _MAX_HASHED_BYTES:
        return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"
    if not isinstance(content, bytes):
        content = os.pread(content.fileno(), status.st_size + 1, 0)
    return hashlib.sha256(content).hexdigest()


def checked_text(name: str, data: bytes) -> bytes:
    if b"\0" in data:
        raise WorkspaceError(f"{name!r} has NUL bytes: it is binary or UTF-16, not UTF-8 text", code="NOT_TEXT")
    return data


def check_size(name: str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        message = f"{name!r} comes to {size:,} bytes, and the limit for a file is {MAX_FILE_BYTES:,}"
        raise WorkspaceError(message, code="TOO_LARGE")


def check_total_size(name: str, size: int) -> None:
    if size > MAX_TOTAL_BYTES:
        message = f"{name!r} comes to {size:,} bytes, and the limit for a file in parts is {MAX_TOTAL_BYTES:,}"
        raise WorkspaceError(message, code="TOO_LARGE")
