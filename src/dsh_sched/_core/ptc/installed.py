"""The files of Python and of the preloaded packages, as the host serves them to a child.

This is a boundary. A path from a child is only ever a key into the index, which the template made before any
program ran. It is not normalised or joined to anything, and all that is not a member gets the same answer.
"""

import functools
import json
import os
import stat
import sysconfig

from dsh_sandbox.wire import host_frame

PIECE_BYTES = 2**17  # Read on the event loop, so it is kept small.
_MISSING = host_frame(0, False, None)


class InstalledFiles:
    """Each method gives the frame that answers a request."""

    def __init__(self, index: bytes) -> None:
        self._index = index
        self._listings: dict[str, bytes] = {}

    def listing(self, folder: str) -> bytes:
        if folder not in self._tree:
            return _MISSING
        if folder not in self._listings:
            facts = {name: self._facts(os.path.join(folder, name)) for name in self._tree[folder]}
            self._listings[folder] = host_frame(0, True, {name: each for name, each in facts.items() if each})
        return self._listings[folder]

    def read(self, path: str, offset: int) -> bytes:
        folder, _, name = path.rpartition("/")
        if not path.startswith("/") or name not in self._tree.get(folder or "/", ()):
            return _MISSING
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            return _MISSING
        try:
            piece = os.pread(descriptor, PIECE_BYTES, offset)
        except OSError:  # It is a folder.
            return _MISSING
        finally:
            os.close(descriptor)
        return host_frame(0, True, (piece, len(piece) == PIECE_BYTES))

    @functools.cached_property
    def loose_modules(self) -> list[str]:
        """The modules that lie outside Python's own folders, as those of a project do."""
        homes = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
        folders = (folder for folder in self._tree if not folder.startswith(homes))
        return [
            f"{folder}/{name}" for folder in folders for name in self._tree[folder] if name.endswith((".py", ".pyc"))
        ]

    @functools.cached_property
    def _tree(self) -> dict[str, list[str]]:
        """The names in each folder. Many a runtime never needs them."""
        tree: dict[str, list[str]] = json.loads(self._index)
        return tree

    def _facts(self, path: str) -> tuple[bool, int, float, int] | None:
        """Nothing is told of a folder, whose size and time depend on what else it holds."""
        try:
            status = os.stat(path)
        except OSError:
            return None
        if path in self._tree:
            return True, 0, 0.0, 0o555
        return (False, status.st_size, status.st_mtime, 0o444) if stat.S_ISREG(status.st_mode) else None
