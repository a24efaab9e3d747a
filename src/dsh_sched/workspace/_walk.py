"""One search's walk over a folder."""

import posixpath
import stat
import time
from collections.abc import Iterator
from typing import Annotated, TypedDict

from msgspec import Meta

from dsh_sched import AbortSignal

from ._files import WorkspaceError
from ._glob import Glob
from ._root import Root

_MAX_SECONDS = 20
MAX_SKIPPED = 100
_PACKED_TEXT = (".gz", ".bz2", ".xz", ".zst", ".zip", ".tgz", ".tar", ".log", ".txt", ".csv")


class SkippedPath(TypedDict):
    path: str
    reason: Annotated[str, Meta(description="Such as NOT_TEXT, TOO_LARGE, LINE_TOO_LONG or SYMLINK.")]


def unimportance(place: SkippedPath) -> bool:
    """A folder of pictures must not crowd out the places that may well hold text, such as a compressed log."""
    return place["reason"] == "NOT_TEXT" and not place["path"].lower().endswith(_PACKED_TEXT)


class Walk:
    """It follows no link, so all that it reads is below the folder that its call has claimed."""

    def __init__(self, root: Root, signal: AbortSignal, *, with_folders: bool = False) -> None:
        self._with_folders = with_folders
        self.root = root
        self._signal = signal
        self._deadline = time.monotonic() + _MAX_SECONDS
        self.stopped = False
        self.listings: dict[str, list[str]] = {}  # All the names in the folder where it began, if it was listed whole.
        self.skipped: list[SkippedPath] = []

    def must_stop(self) -> bool:
        self.stopped = self.stopped or self._signal.aborted or time.monotonic() > self._deadline
        return self.stopped

    def skip(self, name: str, reason: str) -> None:
        place = SkippedPath(path=name, reason=reason)
        if place in self.skipped[-1:]:
            return
        self.skipped.append(place)
        if len(self.skipped) > MAX_SKIPPED:
            self.skipped.remove(max(reversed(self.skipped), key=unimportance))

    def files(self, folder: str, glob: Glob) -> Iterator[tuple[str, int]]:
        """The name of all that matches, in order, with its type as `Root.entries` gives it."""
        stack = self._children(folder, glob)
        while stack and not self.must_stop():
            name, kind, below = stack.pop()
            if below is None:
                yield name, kind
                continue
            try:
                stack += self._children(name, below)
            except WorkspaceError as error:
                self.skip(name, error.code)

    def _children(self, folder: str, glob: Glob) -> list[tuple[str, int, Glob | None]]:
        """Last first: those that match, and the folders to enter, each with what is left to match there."""
        children: list[tuple[str, int, Glob | None]] = []
        leaves = []
        for leaf, kind in self.root.entries(folder):
            if self.must_stop():
                break
            leaves.append(leaf)
            name = leaf if folder == "." else posixpath.join(folder, leaf)
            below = glob.below(leaf) if kind == stat.S_IFDIR else None
            is_match = (self._with_folders or kind != stat.S_IFDIR) and glob.matches(leaf)
            if not (below or is_match):
                continue
            if self._with_folders and self.root.is_protected(name):
                self.skip(name, "PROTECTED")  # So that a program does not begin to move the folder.
            if self.root.is_hidden(name):
                continue
            if below:
                children.append((name, kind, below))
            if is_match:
                children.append((name, kind, None))
        if not (self.listings or self.stopped):
            self.listings[folder] = leaves
        return sorted(children, key=lambda child: child[0], reverse=True)
