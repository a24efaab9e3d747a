"""Moving a file or a folder, within the workspace or between two places: all of it, or none.

Rules about paths must hold for a move, so it is made of the calls that they know. Everything is first put at the
target, which within the workspace takes a second name and no copy. Only then is the source removed. If a step is
refused, those before it are undone; and if the program is killed, each file is in one place or in both.
"""

import contextlib
import errno
import functools
from collections.abc import Callable

from .place import Info, Place, digest, failure
from .workspace import Workspace


class Move:
    """``replaces`` says that a file, or an empty folder, is at the target already."""

    def __init__(
        self, workspace: Workspace, old_place: Place, old: str, new_place: Place, new: str, *, replaces: bool
    ) -> None:
        self._workspace = workspace
        self._old_place, self._old = old_place, old
        self._new_place, self._new = new_place, new
        self._replaces = replaces
        self._undo: list[Callable[[], object]] = []

    def run(self) -> None:
        # All is listed first, so that a link or a refusal further down stops the move before it has begun.
        entries = self._contents("")
        is_by_file = self._workspace.is_first_version()
        try:
            removals = []
            for suffix, info in entries:
                removal = self._put(suffix, info)
                if is_by_file and not info.is_folder:
                    removal()
                else:
                    removals.append(removal)
            for removal in reversed(removals):
                removal()
        except (OSError, MemoryError):
            # This stops at a failure, since the steps that remain would remove what could not be put back.
            with contextlib.suppress(OSError):
                for step in reversed(self._undo):
                    step()
            raise

    def _contents(self, suffix: str) -> list[tuple[str, Info]]:
        """What follows the source's path in the name of everything at or below it, each folder before its entries."""
        place, path = self._old_place, self._old + suffix
        info = place.info(path)
        if info.is_link:
            raise failure(errno.EPERM, path, "A program cannot move a symbolic link")
        found = [(suffix, info)]
        if info.is_folder:
            names = place.entries(path)
            place.check_movable(path)
            for name in names:
                found += self._contents(f"{suffix}/{name}")
        return found

    def _put(self, suffix: str, info: Info) -> Callable[[], None]:
        """Put one entry at the target. Returns the step that removes it from the source."""
        old, new, is_new = self._old + suffix, self._new + suffix, bool(suffix) or not self._replaces
        if info.is_folder:
            if is_new:
                self._new_place.make_folder(new, parents=False)
                self._undo.append(functools.partial(self._new_place.remove_folder, new))
            return functools.partial(self._remove_folder, old)
        expected = self._duplicate(self._old_place, old, self._new_place, new, info.size)
        if is_new:
            self._undo.append(functools.partial(self._new_place.remove, new))
        return functools.partial(self._remove_file, old, new, info.size, expected)

    def _duplicate(self, from_place: Place, source: str, to_place: Place, target: str, size: int) -> str | None:
        """Returns the digest of what was read, if the file was not too large for that."""
        if from_place is to_place is self._workspace and not self._workspace.is_first_version():
            return self._workspace.link(source, target, size)
        data, info = from_place.read(source)
        to_place.write(target, data, mode=info.mode, modified=info.modified)
        return digest(data)

    def _remove_file(self, old: str, new: str, size: int, expected: str | None) -> None:
        """The source goes only if the copy is exact, which it is not when a policy has redacted what was read."""
        drafts = [draft for draft in self._workspace.drafts if draft.path == old]
        self._old_place.remove(old, expect=expected)

        def follow(path: str) -> None:
            for draft in drafts:
                draft.path = path
                if draft not in self._workspace.drafts:
                    self._workspace.drafts.append(draft)

        def put_back() -> None:
            self._duplicate(self._new_place, new, self._old_place, old, size)
            follow(old)

        self._undo.append(put_back)
        if self._new_place is self._workspace:
            follow(new)

    def _remove_folder(self, old: str) -> None:
        self._old_place.remove_folder(old)
        self._undo.append(functools.partial(self._old_place.make_folder, old, parents=False))
