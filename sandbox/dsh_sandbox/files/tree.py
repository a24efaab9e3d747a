"""The one tree that a program sees: which place a path belongs to, and the operations that span two."""

import errno
import os
import posixpath
from collections.abc import Callable
from typing import Any

from . import moving
from .installed import Installed
from .place import SCRATCH, WORKSPACE, Place, failure, is_within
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

    def remove(self, given: Any, *, is_foreign: bool = False) -> None:
        """``is_foreign`` says that compiled code asks for it."""
        place, path = self.locate(given)
        if place is self.workspace:
            self.workspace.unlink(path, is_foreign=is_foreign)
        else:
            place.remove(path)

    def copy(self, source: Any, target: Any, *, keep_mode: bool = False, keep_time: bool = False) -> None:
        place, path = self.locate(source)
        with place.peeking():
            content, info = place.look(path)
        place, path = self.locate(target)
        mode, modified = info.mode if keep_mode else None, info.modified if keep_time else None
        place.write_from(path, content, mode=mode, modified=modified)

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
        if not moved.is_folder:
            self.workspace.cancel_removal(new)
        replaced = new_place.find(new)
        if replaced and replaced.is_folder != moved.is_folder:
            raise failure(errno.EISDIR if replaced.is_folder else errno.ENOTDIR, new)
        if replaced and replaced.is_folder and new_place.entries(new):
            raise failure(errno.ENOTEMPTY, new)
        if old_place is new_place is self.scratch:
            self.scratch.rename(old, new)
            return
        for path, prepare in list(self.before_access.items()):
            if is_within(path, old):
                prepare()
        moving.Move(self.workspace, old_place, old, new_place, new, replaces=replaced is not None).run()


TREE = Tree()
