"""What the three places that a program can see have in common. Every path here is absolute and normalised."""

import contextlib
import errno
import hashlib
import os
from collections.abc import Iterator
from typing import NamedTuple

WORKSPACE = "/workspace"
SCRATCH = "/tmp"
FILE_MODE = 0o644
FOLDER_MODE = 0o755


class Info(NamedTuple):
    is_folder: bool
    size: int = 0
    modified: float = 0.0
    mode: int = FOLDER_MODE
    is_link: bool = False


class Content:
    """The bytes of an open file. One that is only appended to lacks the first ``start`` of them."""

    def __init__(self, data: bytes | bytearray = b"", start: int = 0) -> None:
        self.data = data
        self.start = start
        self.is_changed = False
        self.is_flushed = False  # Whether the program has asked that others see what it has written.
        self.is_dropped = False  # Whether its file was closed by losing its last reference.

    @property
    def size(self) -> int:
        return self.start + len(self.data)

    def read_into(self, position: int, target: memoryview) -> int:
        with memoryview(self.data) as data:
            count = max(0, min(len(target), len(data) - position))
            target[:count] = data[position : position + count]
        return count

    def read_all(self, position: int = 0) -> bytes:
        return bytes(self.data[position:])

    def write_at(self, position: int, data: memoryview) -> None:
        stored, start = self.changeable(), position - self.start
        stored += bytes(max(0, start - len(stored)))
        stored[start : start + len(data)] = data

    def resize(self, size: int) -> None:
        stored = self.changeable()
        stored += bytes(max(0, size - self.size))
        del stored[size - self.start :]

    def changeable(self) -> bytearray:
        self.is_changed = True
        if not isinstance(self.data, bytearray):
            self.data = bytearray(self.data)
        return self.data

    def sync(self) -> None:
        """The program wants what it has written to be kept now."""

    def close(self) -> None:
        """The last descriptor of an opening has been closed."""


def failure(number: int, path: str, message: str | None = None) -> OSError:
    return OSError(number, message or os.strerror(number), path)


@contextlib.contextmanager
def memory_as_os_error(path: str) -> Iterator[None]:
    """Storing a file takes copies of it. To lack room for them is a failed write, and is reported like any other."""
    try:
        yield
    except MemoryError:
        raise failure(errno.ENOMEM, path, "The program has too little memory left to store this file") from None


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + "/")


class Place:
    """A part of the tree. It is read-only, but for the methods that a subclass overrides."""

    def info(self, path: str) -> Info:
        raise NotImplementedError

    def entries(self, path: str) -> dict[str, Info]:
        raise NotImplementedError

    def check_movable(self, folder: str) -> None:
        """Raise if the latest `entries` of the folder had anything that must stay where it is."""

    def read(self, path: str) -> tuple[bytes, Info]:
        raise NotImplementedError

    def look(self, path: str) -> tuple[Content, Info]:
        """As `read`, but a large file is fetched only as it is used."""
        data, info = self.read(path)
        return Content(data), info

    def open(self, path: str, flags: int, mode: int) -> Content:
        if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            raise self._refusal(path)
        return self.look(path)[0]

    def write(
        self,
        path: str,
        data: bytes,
        *,
        mode: int | None = None,
        modified: float | None = None,
        expect: str | None = None,
    ) -> None:
        """Replace a whole file. ``expect`` is the `digest` that it must still have."""
        raise self._refusal(path)

    def write_from(self, path: str, content: Content, *, mode: int | None, modified: float | None) -> None:
        self.write(path, content.read_all(), mode=mode, modified=modified)

    def set_info(self, path: str, *, mode: int | None = None, modified: float | None = None) -> None:
        raise self._refusal(path)

    def make_folder(self, path: str, *, parents: bool) -> None:
        raise self._refusal(path)

    def remove(self, path: str, *, expect: str | None = None) -> None:
        raise self._refusal(path)

    def remove_folder(self, path: str) -> None:
        raise self._refusal(path)

    @contextlib.contextmanager
    def peeking(self) -> Iterator[None]:
        """What is read or asked in the block is not shown to the program, and does not count as seen by it."""
        yield

    def find(self, path: str) -> Info | None:
        try:
            return self.info(path)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _refusal(self, path: str) -> OSError:
        return failure(errno.EROFS, path, f"A program can write only below {WORKSPACE} and {SCRATCH}")


def digest(data: bytes | bytearray | None) -> str:
    """How ``write_file`` is told what a file must hold, or with ``None`` that there must be no file."""
    return "absent" if data is None else hashlib.sha256(data).hexdigest()
