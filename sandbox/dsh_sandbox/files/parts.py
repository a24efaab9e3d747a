"""The content of a large file of the workspace, fetched a part at a time as it is needed."""

import errno
import io
from collections.abc import Callable
from typing import NamedTuple

from ..file_parts import open_part_at
from .place import Content, Info, failure

_PARTS_KEPT = 3  # A reader of columns goes to and fro.


class Part(NamedTuple):
    data: bytes
    start: int
    end: int
    info: Info


class LargeContent(Content):
    """It is read-only. Every part must come from the file as it was when it was opened."""

    def __init__(self, path: str, info: Info, fetch: Callable[[int], Part]) -> None:
        super().__init__()
        self._path = path
        self._info = info
        self._fetch = fetch
        self._kept: dict[int, Part] = {}  # By number, the least recently used first.

    @property
    def size(self) -> int:
        return self._info.size

    def read_into(self, position: int, target: memoryview) -> int:
        done = 0
        while done < len(target) and position + done < self.size:
            part = self._part_at(position + done)
            piece = memoryview(part.data)[position + done - part.start :][: len(target) - done]
            target[done : done + len(piece)] = piece
            done += len(piece)
        return done

    def read_all(self, position: int = 0) -> bytes:
        if position:
            rest = bytearray(max(0, self.size - position))
            self.read_into(position, memoryview(rest))
            return bytes(rest)
        whole = io.BytesIO()  # It gives its bytes up without a copy.
        number, end = 0, 0
        while end < self.size:
            part = self._checked(number)
            whole.write(part.data)
            number, end = number + 1, part.end
        return whole.getvalue()

    def close(self) -> None:
        self._kept.clear()

    def _part_at(self, position: int) -> Part:
        number = next((number for number, part in self._kept.items() if part.start <= position < part.end), None)
        if number is None:
            number = open_part_at(position)
            if position < self._part(number).start:
                number -= 1
        return self._part(number)

    def _part(self, number: int) -> Part:
        part = self._kept.pop(number, None)
        if part is None:
            if len(self._kept) == _PARTS_KEPT:
                del self._kept[next(iter(self._kept))]
            part = self._checked(number)
        if len(part.data) != part.end - part.start:
            advice = "Policy has changed the length of this large file, so it can only be read whole, with read()"
            raise failure(errno.EIO, self._path, advice)
        self._kept[number] = part
        return part

    def _checked(self, number: int) -> Part:
        part = self._fetch(number)
        if (part.info.size, part.info.modified) != (self._info.size, self._info.modified):
            raise failure(errno.ESTALE, self._path, "The file changed while it was being read")
        return part
