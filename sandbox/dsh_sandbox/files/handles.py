"""Open files. Python's own buffering and text layers stand on a raw file whose bytes are a `Content`."""

import errno
import io
import itertools
import os
import sys
import weakref
from typing import Any

from .drafts import Draft
from .place import Content, failure
from .tree import TREE

FIRST_DESCRIPTOR = 2**24  # Above any real one, so that the filter can tell them apart.
_FLAGS = {
    "r": 0,
    "w": os.O_CREAT | os.O_TRUNC,
    "x": os.O_CREAT | os.O_EXCL,
    "a": os.O_CREAT | os.O_APPEND,
}
_numbers = itertools.count(FIRST_DESCRIPTOR)
_by_number: "weakref.WeakValueDictionary[int, RawFile]" = weakref.WeakValueDictionary()
_unwrapped: dict[int, "RawFile"] = {}  # Those of ``os.open``, which no file object keeps alive.


class RawFile(io.RawIOBase):
    name: Any = None
    mode: str
    is_unbuffered = False  # Whether the program itself writes to it, and so expects that to be seen at once.
    has_descriptor = False  # Whether compiled code can use the number that `fileno` gives.

    def __init__(self, content: Content, flags: int, *, owns_content: bool = True) -> None:
        self.content = content
        self.flags = flags
        self._owns_content = owns_content
        self._position = self.size if flags & os.O_APPEND else 0
        self.number = next(_numbers)
        _by_number[self.number] = self
        self.copies = 0  # How many descriptors `duplicate` has made of it that are still open.

    @property
    def size(self) -> int:
        return self.content.size

    def readable(self) -> bool:
        return not self.flags & os.O_WRONLY

    def writable(self) -> bool:
        return bool(self.flags & (os.O_WRONLY | os.O_RDWR))

    def seekable(self) -> bool:
        return True

    def fileno(self) -> int:
        """A library that could not use it is told that there is none. Programs need one for ``os.fsync``."""
        if not self.has_descriptor and sys._getframe(1).f_globals.get("__name__") not in ("__main__", "tempfile"):
            raise io.UnsupportedOperation("a program's files have no descriptor; use read() and write()")
        return self.number

    def readinto(self, buffer: Any) -> int:
        self._check(self.readable(), "not readable")
        with memoryview(buffer).cast("B") as target:
            count = self.content.read_into(self._position, target)
        self._position += count
        return count

    def readall(self) -> bytes:
        self._check(self.readable(), "not readable")
        rest = self.content.read_all(self._position)
        self._position += len(rest)
        return rest

    def write(self, data: Any) -> int:
        self._check(self.writable(), "not writable")
        if self.flags & os.O_APPEND:
            self._position = self.size
        with memoryview(data).cast("B") as added:
            self.content.write_at(self._position, added)
            self.content.is_flushed |= self.is_unbuffered
            self._position += len(added)
            return len(added)

    def truncate(self, size: int | None = None) -> int:
        self._check(self.writable(), "not writable")
        size = self._position if size is None else size
        if size < self.content.start:
            raise failure(errno.EINVAL, self.name, "To shorten a file, open it with 'r+' or 'w'")
        self.content.resize(size)
        return size

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def close(self) -> None:
        if not self.closed:
            super().close()
            _unwrapped.pop(self.number, None)
            if self._owns_content and not self.copies:
                self.content.close()

    def _dealloc_warn(self, source: object) -> None:
        """The layers of ``io`` call this when a file is finalized while still open."""
        self.content.is_dropped = True

    def _check(self, is_allowed: bool, complaint: str) -> None:
        if self.closed:
            raise ValueError("I/O operation on closed file")
        if not is_allowed:
            raise io.UnsupportedOperation(complaint)


class _Copy(RawFile):
    """What ``dup`` makes. It has the original's position, and the content is closed with the last of them."""

    def __init__(self, original: RawFile) -> None:
        self._original = original
        position = original._position
        super().__init__(original.content, original.flags, owns_content=False)
        self._position = position
        self.name = original.name
        original.copies += 1

    @property
    def _position(self) -> int:
        return self._original._position

    @_position.setter
    def _position(self, position: int) -> None:
        self._original._position = position

    def close(self) -> None:
        if not self.closed:
            super().close()
            original = self._original
            original.copies -= 1
            if original.closed and original._owns_content and not original.copies:
                self.content.close()


class _Writer(io.BufferedWriter):
    def flush(self) -> None:
        super().flush()
        _note_flush(self.raw)


class _Updater(io.BufferedRandom):
    def flush(self) -> None:
        super().flush()
        _note_flush(self.raw)


def _note_flush(raw: Any) -> None:
    raw.content.is_flushed = True


class _NullDevice(RawFile):
    def write(self, data: Any) -> int:
        return memoryview(data).nbytes


def duplicate(file: RawFile) -> int:
    return hold(_Copy(file._original if isinstance(file, _Copy) else file))


def hold(file: RawFile) -> int:
    """Keep it open until its descriptor is closed."""
    _unwrapped[file.number] = file
    return file.number


def raw_file(descriptor: Any) -> RawFile:
    number = descriptor.fileno() if hasattr(descriptor, "fileno") else descriptor
    file = _by_number.get(number)
    if file is None or file.closed:
        raise OSError(errno.EBADF, os.strerror(errno.EBADF))
    return file


def open_descriptor(path: Any, flags: int, mode: int = 0o777) -> int:
    file = _open_raw(path, flags, mode)
    if isinstance(file.content, Draft):  # So that it is closed with its program, in a session too.
        file.content.outermost = weakref.ref(file)
    return hold(file)


def open_file(
    file: Any,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: Any = None,
) -> Any:
    """``open``."""
    flags = _flags_of(mode)
    if "b" in mode and (encoding, errors, newline) != (None, None, None):
        raise ValueError("binary mode doesn't take an encoding, errors or newline argument")
    if "b" not in mode:
        io.TextIOWrapper(io.BytesIO(), encoding, errors, newline)  # A bad argument must not empty the file.
    name = file if isinstance(file, int) else os.fspath(file)
    if isinstance(name, int) or opener:
        raw = raw_file(name if isinstance(name, int) else opener(name, flags))
        if closefd:
            _unwrapped.pop(raw.number, None)
        else:
            raw = RawFile(raw.content, raw.flags, owns_content=False)
    else:
        raw = _open_raw(name, flags, 0o666)
    raw.name = name
    raw.mode = mode.strip("+bt") + "b" + "+" * ("+" in mode)
    layers: list[Any] = [raw]
    if buffering or "b" not in mode:
        buffered = _Updater if "+" in mode else io.BufferedReader if "r" in mode else _Writer
        layers.append(buffered(raw))
    if "b" not in mode:
        layers.append(io.TextIOWrapper(layers[-1], encoding, errors, newline, line_buffering=buffering == 1))
        layers[-1].mode = mode
    raw.is_unbuffered = len(layers) == 1
    if isinstance(raw.content, Draft) and closefd:
        raw.content.is_text = "b" not in mode
        raw.content.layers = layers[:-1]
        raw.content.outermost = weakref.ref(layers[-1])
    return layers[-1]


def _open_raw(given: Any, flags: int, mode: int) -> RawFile:
    place, path = TREE.locate(given)
    if path == os.devnull:
        return _NullDevice(Content(), flags)
    if flags & os.O_DIRECTORY or (flags & os.O_CREAT and os.fsdecode(given).endswith("/")):
        raise failure(errno.EISDIR, path)
    return RawFile(place.open(path, flags, mode), flags)


def _flags_of(mode: str) -> int:
    kind = mode.strip("+bt")
    if kind not in _FLAGS or len(set(mode)) < len(mode) or {"b", "t"} <= set(mode):
        raise ValueError(f"invalid mode: {mode!r}")
    return _FLAGS[kind] | (os.O_RDWR if "+" in mode else os.O_RDONLY if kind == "r" else os.O_WRONLY)
