"""The symbolic links below a root whose own names are protected, so that their targets can be protected too.

Nothing leads from a file to the links that point at it, so the tree is searched, from the top down. A folder is listed
again only when it may have changed. A small tree is checked at every call. A larger one is checked when its top has
changed, and otherwise after a pause that grows with its size. No file tool can make a link in between.
"""

import contextlib
import os
import time
from collections.abc import Callable
from typing import NamedTuple

from ._glob import GENERATED

_FEW_FOLDERS = 64
_PAUSE_SECONDS_A_FOLDER = 0.001


class _Listing(NamedTuple):
    changed_ns: int | None  # It is ``None`` if the folder may change again without a new time.
    folders: list[str]
    links: list[str]


class ProtectedLinks:
    """Its method may be called from several threads."""

    def __init__(self, root: str, is_protected: Callable[[str], bool]) -> None:
        self._root = root
        self._is_protected = is_protected
        self._listings: dict[str, _Listing] = {}
        self._found: tuple[float, list[str]] = (0.0, [])  # The end of the pause, and the links.

    def names(self) -> list[str]:
        top = self._listing("")
        known = self._listings.get("")
        if known is not None and top[1:] == known[1:] and time.monotonic() < self._found[0]:
            return self._found[1]
        listings, folders = {"": top}, list(top.folders)
        for folder in folders:
            listings[folder] = self._listing(folder)
            folders += listings[folder].folders
        links = [link for listing in listings.values() for link in listing.links]
        pause = len(folders) * _PAUSE_SECONDS_A_FOLDER if len(folders) > _FEW_FOLDERS else 0
        self._found, self._listings = (time.monotonic() + pause, links), listings
        return links

    def _listing(self, folder: str) -> _Listing:
        """The name of a folder ends with a slash, and that of the root is empty."""
        path, known = os.path.join(self._root, folder), self._listings.get(folder)
        with contextlib.suppress(OSError):
            changed = os.stat(path).st_ctime_ns
            if known is not None and known.changed_ns == changed:
                return known
            listing = _Listing(changed if is_past(changed, time.time_ns()) else None, [], [])
            with os.scandir(path) as entries:
                for entry in entries:
                    name = folder + entry.name
                    if entry.is_symlink():
                        listing.links.extend(filter(self._is_protected, [name]))
                    elif entry.name == ".git":
                        listing.folders.append(f"{name}/hooks/")
                    elif entry.name not in GENERATED and entry.is_dir():
                        listing.folders.append(f"{name}/")
            return listing
        return _Listing(None, [], [])


def is_past(changed_ns: int, now_ns: int) -> bool:
    """A file system's clock is coarse, so a later change may bear the same time as a recent one."""
    return changed_ns < now_ns - 2 * 10**9
