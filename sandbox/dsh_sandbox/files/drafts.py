"""A file of the workspace that is open for writing.

A draft is in memory, and reaches its path whole: when it is closed or synced, at the next access to its path, before
a tool call if it has been flushed, or when the program ends. Three kinds of close only put the draft aside. One is by
an exception, so that a program which fails halfway through a file leaves the old one. Another is of a file that is
dropped while empty, as in ``open(path, "w").write(1 / 0)``, where no exception can be seen yet. The last is by the
cyclic collector, which may run in the middle of a frame, and at another moment in a replay. What a
library closes may also wait for the end of its call, as `workspace` explains.

A large draft that cannot be read sends its beginning ahead, in parts that the host keeps out of sight.
"""

import errno
import sys
from collections.abc import Callable
from typing import Any, Protocol

from .place import Content, failure

WHOLE_BYTES = 16 * 2**20  # Up to this size a file is written by one call.
PART_BYTES = 4 * 2**20


class Store(Protocol):
    is_collecting: bool

    def store(self, draft: "Draft") -> None: ...
    def hold(self, draft: "Draft") -> bool: ...
    def stage(self, draft: "Draft", position: int, data: bytes) -> None: ...


class Draft(Content):
    """It lacks the first ``start`` bytes of its file. The last ``staged`` of those have been sent ahead."""

    def __init__(self, workspace: Store, path: str, *, may_stage: bool) -> None:
        super().__init__()
        self._workspace = workspace
        self._may_stage = may_stage
        self._error_at_open = sys.exception()
        self.path = path
        self.arguments: dict[str, Any] = {}  # Of the next ``write_file``.
        self.staged = 0
        self.is_open = True
        self.is_interrupted = False
        self.is_refused = False  # Whether a part of it has failed, after which it takes no more.
        self.is_text = False
        self.is_foreign = False  # Whether compiled code opened it, and so may hold a part of it until it closes it.
        self.is_removal = False  # Whether it stands for the file's removal.
        self.is_private = False  # Whether others find the old file at its path for as long as it is open.
        self.is_inherited = False  # Whether an earlier program of the session left it open.
        self.layers: list[Any] = []  # Kept alive, or the collector might close them before the one above has flushed.
        self.outermost: Callable[[], Any] = lambda: None

    @property
    def appends(self) -> bool:
        return self.arguments.get("action") == "append"

    @property
    def is_only_emptied(self) -> bool:
        return self.is_changed and not (self.size or self.arguments or self.is_removal)

    def write_at(self, position: int, data: memoryview) -> None:
        if self.is_refused:
            raise failure(errno.EIO, self.path, "An earlier part of this file could not be written")
        if position < self.start - self.staged:
            raise failure(errno.EINVAL, self.path, "This part of the file is stored; open it with 'r+' to change it")
        while data:
            if position < self.start:  # As when an archive goes back to fill in a header.
                piece = data[: min(PART_BYTES, self.start - position)]
                self._workspace.stage(self, position, bytes(piece))
            else:
                piece = data[:PART_BYTES]
                super().write_at(position, piece)
                if self._may_stage and not self._workspace.is_collecting:
                    self.send_ahead()
            position, data = position + len(piece), data[len(piece) :]

    def send_ahead(self, *, everything: bool = False) -> None:
        """Leave no more in memory than one call can take, or nothing."""
        while len(self.data) > (0 if everything else PART_BYTES if self.staged else WHOLE_BYTES):
            part = first_part(self.data[:PART_BYTES])
            self._workspace.stage(self, self.start, part)
            del self.changeable()[: len(part)]
            self.start += len(part)
            self.staged += len(part)

    def resize(self, size: int) -> None:
        self.write_at(self.size, memoryview(b""))  # Which raises if it takes no more.
        super().resize(size)

    def sync(self) -> None:
        self._workspace.store(self)

    def close(self) -> None:
        self.is_open = self.is_private = False
        has_met_error = sys.exception() not in (None, self._error_at_open)
        self.is_interrupted = (has_met_error or (self.is_dropped and not self.size)) and not self.appends
        if not (self._workspace.hold(self) or self.is_interrupted or self._workspace.is_collecting):
            self.sync()


def first_part(data: bytes | bytearray) -> bytes:
    """It ends with a line if one ends in its second half, so that text crosses as text, for policy to read."""
    return bytes(data[: data.rfind(b"\n", len(data) // 2) + 1 or len(data)])
