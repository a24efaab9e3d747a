"""``mmap.mmap`` for a process that can share no memory, on which ``numpy.memmap`` is built.

Every mapping is a private copy. For one that should write through to its file, the blocks that have changed are
copied back whenever anything could look: at a flush, at its end, at the next access to the path, before a tool call,
and when the program ends.
"""

import hashlib
import mmap
import weakref
from typing import Any, Self

from .. import files
from ..files import handles
from ..files.tree import TREE

_BLOCK_BYTES = 2**16
_real = mmap.mmap
_live: "weakref.WeakValueDictionary[int, _Mapping]" = weakref.WeakValueDictionary()  # By descriptor, so in order.


class _Mapping(_real):
    _file: handles.RawFile | None = None  # A descriptor of its own, if it writes through.
    _offset: int
    _path: str | None
    _digests: list[bytes]

    def __new__(
        cls,
        fileno: int,
        length: int,
        flags: int = mmap.MAP_SHARED,
        prot: int = mmap.PROT_READ | mmap.PROT_WRITE,
        access: int = mmap.ACCESS_DEFAULT,
        offset: int = 0,
    ) -> Self:
        make: Any = _real.__new__
        is_plain = access == mmap.ACCESS_DEFAULT
        writes_through = flags & mmap.MAP_SHARED and prot & mmap.PROT_WRITE if is_plain else access == mmap.ACCESS_WRITE
        self: Self
        if fileno == -1:
            self = make(cls, -1, length, mmap.MAP_PRIVATE, prot)
        elif not writes_through:
            self = make(cls, fileno, length, flags, prot, access, offset)
        else:
            file = handles.raw_file(fileno)
            if not (file.readable() and file.writable()):
                raise PermissionError("to write through a memory map, open the file with 'r+b'")
            self = make(cls, fileno, length, access=mmap.ACCESS_COPY, offset=offset)
            self._attach(file, offset)
        return self

    def flush(self, *region: int | None) -> None:
        self.copy_back()
        if self._file is not None:
            self._file.content.sync()

    def close(self) -> None:
        self.copy_back()
        super().close()
        self._detach()

    def __exit__(self, *details: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.copy_back()
        self._detach()

    def copy_back(self) -> None:
        if self._file is None:
            return
        before, self._digests = self._digests, self._digest_blocks()
        position = self._file.tell()
        for block, digest in enumerate(self._digests):
            if digest != before[block]:
                self._file.content.is_flushed = True
                self._file.seek(self._offset + block * _BLOCK_BYTES)
                self._file.write(self[block * _BLOCK_BYTES : (block + 1) * _BLOCK_BYTES])
        self._file.seek(position)

    def _attach(self, file: handles.RawFile, offset: int) -> None:
        self._offset, self._digests = offset, self._digest_blocks()
        self._file = handles.raw_file(handles.duplicate(file))
        _live[self._file.number] = self
        self._path = TREE.absolute(file.name) if isinstance(file.name, (str, bytes)) else None
        if self._path is not None:
            TREE.before_access[self._path] = _copy_all_back

    def _detach(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            _live.pop(file.number, None)
            if self._path is not None and all(other._path != self._path for other in _live.values()):
                TREE.before_access.pop(self._path, None)
            file.close()

    def _digest_blocks(self) -> list[bytes]:
        starts = range(0, len(self), _BLOCK_BYTES)
        return [hashlib.sha256(self[start : start + _BLOCK_BYTES]).digest() for start in starts]


def install() -> None:
    vars(mmap)["mmap"] = _Mapping
    files.BEFORE_STORING.append(_copy_all_back)


def _copy_all_back() -> None:
    for mapping in list(_live.values()):
        mapping.copy_back()
