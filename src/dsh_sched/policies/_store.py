"""Where spilled text is kept: a private file for each result, under an id that cannot be guessed."""

import os
import re
import secrets
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dsh_sched import ToolError

_EXACT: dict[str, Any] = {"encoding": "utf-8", "errors": "surrogatepass", "newline": ""}
_PIECE_CHARS = 2**20
_PREFIX = "dsh-spill-"
_FILES = "[0-9a-f]" * 16 + ".txt"


class SpillStore:
    """Its methods block, and may be called from several threads. No folder is made until one is needed."""

    def __init__(self, directory: str | os.PathLike[str] | None) -> None:
        self._folder = None if directory is None else Path(directory).absolute()
        # A glob pattern for its files, and for those of other processes that store theirs alike.
        self.pattern = Path(tempfile.gettempdir(), f"{_PREFIX}*") if self._folder is None else self._folder / _FILES
        self._remove: Callable[[], object] = lambda: None
        self._lock = threading.Lock()
        self._closed = False

    def save(self, text: str) -> Path:
        """The file's stem is its id."""
        with self._lock:
            if self._closed:
                raise OSError("the spill policy was removed")
            if self._folder is None:
                self._folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
                self._remove = weakref.finalize(self, _remove_own, self._folder, os.getpid())
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            path = self._folder / f"{secrets.token_hex(8)}.txt"
            made = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with open(made, "w", **_EXACT) as file:
                file.write(text)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        return path

    def read(self, spill_id: str, offset: int, limit: int) -> tuple[str, bool]:
        """Up to ``limit`` characters, and whether more follow."""
        path = self._folder / f"{spill_id}.txt" if self._folder and re.fullmatch("[0-9a-f]{16}", spill_id) else None
        if path is None or not path.is_file():
            raise ToolError(f"no stored result has the id {spill_id!r:.80}; it may have been removed", code="NOT_FOUND")
        with open(path, **_EXACT) as file:
            while passed := len(file.read(min(offset, _PIECE_CHARS))):
                offset -= passed
            return file.read(limit), bool(file.read(1))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._remove()


def _remove_own(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child runs its parent's finalizers too.
        shutil.rmtree(folder, ignore_errors=True)
