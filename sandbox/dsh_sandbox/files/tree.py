"""The one tree that a program sees: which place a path belongs to, and the operations that span two."""

import contextlib
import errno
import os
import posixpath
from collections.abc import Callable
from typing import Any

from .installed import Installed
from .place import SCRATCH, WORKSPACE, Place, digest, failure, is_within
from .scratch import Scratch
from .workspace import Workspace


class Tree:
    def __init__(self) -> None:
        self.is_active = False  # Until then the real files are used, as the template must while it loads.
        self.cwd = WORKSPACE
        self.installed = Installed()
        self.scratch = Scratch()
        self.workspace = Workspace()
        # Python itself may be installed below /tmp or /workspace, and must still find its files there.
        self.installed_folders: list[str] = []
        self.before_access: dict[str, Callable[[], None]] = {}

    def absolute(self, given: Any) -> str:
        path = os.fsdecode(given)
        if "\0" in path:
            raise ValueError("embedded null byte")
        # Python's own tools look for the source of "<program>" and "<string>".
        if not path or (path[0] == "<" and path[-1] == ">") or path.startswith(f"{self.cwd}/<"):
            raise failure(errno.ENOENT, path)
        return "/" + posixpath.normpath(posixpath.join(self.cwd, path)).lstrip("/")

    def place_of(self, path: str) -> Place:
        if any(is_within(path, folder) for folder in self.installed_folders):
            return self.installed
        if is_within(path, WORKSPACE):
            return self.workspace
        return self.scratch if is_within(path, SCRATCH) else self.installed

    def locate(self, given: Any) -> tuple[Place, str]:
        path = self.absolute(given)
        if path in self.before_access:
            self.before_access[path]()
        if is_within(path, WORKSPACE) and not os.fsdecode(given).startswith("/"):
            return self.workspace, path
        return self.place_of(path), path

    def copy(self, source: Any, target: Any, *, keep_mode: bool = False, keep_time: bool = False) -> None:
        place, path = self.locate(source)
        with place.peeking():
            data, info = place.read(path)
        place, path = self.locate(target)
        place.write(path, data, mode=info.mode if keep_mode else None, modified=info.modified if keep_time else None)

    def rename(self, source: Any, target: Any) -> None:
        with self.workspace.peeking():
            self._rename(source, target)

    def _rename(self, source: Any, target: Any) -> None:
        old_place, old = self.locate(source)
        new_place, new = self.locate(target)
        moved = old_place.info(old)
        if old == new:
            return
        if is_within(new, old):
            raise failure(errno.EINVAL, new)
        replaced = new_place.find(new)
        if replaced and replaced.is_folder != moved.is_folder:
            raise failure(errno.EISDIR if replaced.is_folder else errno.ENOTDIR, new)
        if replaced and replaced.is_folder and new_place.entries(new):
            raise failure(errno.ENOTEMPTY, new)
        if old_place is new_place is self.scratch:
            self.scratch.rename(old, new)
            return
        # All is listed first, so that a link or a refusal further down stops the move before it has begun.
        steps = self._contents(old_place, old)
        for suffix, is_folder in steps:
            if not is_folder:
                self._move_file(old_place, old + suffix, new_place, new + suffix, is_new=bool(suffix) or not replaced)
            elif suffix or not replaced:
                new_place.make_folder(new + suffix, parents=False)
        for suffix, is_folder in reversed(steps):
            if is_folder:
                old_place.remove_folder(old + suffix)

    def _contents(self, place: Place, path: str, suffix: str = "") -> list[tuple[str, bool]]:
        """What follows ``path`` in the name of everything at or below it, and whether that is a folder."""
        info = place.info(path + suffix)
        if info.is_link:
            raise failure(errno.EPERM, path + suffix, "A program cannot move a symbolic link")
        found = [(suffix, info.is_folder)]
        if info.is_folder:
            names = place.entries(path + suffix)
            place.check_movable(path + suffix)
            for name in names:
                found += self._contents(place, path, f"{suffix}/{name}")
        return found

    def _move_file(self, old_place: Place, old: str, new_place: Place, new: str, *, is_new: bool) -> None:
        """The source goes only if the copy is exact, which it is not when a policy has redacted what was read."""
        if old in self.before_access:
            self.before_access[old]()
        data, info = old_place.read(old)
        new_place.write(new, data, mode=info.mode, modified=info.modified)
        following = [draft for draft in self.workspace.drafts if draft.path == old and new_place is self.workspace]
        try:
            old_place.remove(old, expect=digest(data))
        except OSError:
            if is_new:
                with contextlib.suppress(OSError):
                    new_place.remove(new)
            raise
        for draft in following:
            draft.path = new
            self.workspace.drafts.append(draft)


TREE = Tree()
