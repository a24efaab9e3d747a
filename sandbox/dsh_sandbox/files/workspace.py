"""``/workspace`` as a program sees it: the stored files, and over them the drafts that have yet to be stored.

Asking about a path is answered from its draft. Any other access to the path first stores the draft, so the calls
that policy sees come in the order in which the program acted.

A library cannot be taken at its word when it closes or removes a file, since it does both as it fails. So if it is
compiled, is handling an exception or has only emptied the file, the draft is *held* until the program's call of the
library has ended. It is stored then, unless the call has raised: the old file stays. A removal is held as a draft too.
"""

import contextlib
import errno
import gc
import os
import posixpath
from collections.abc import Callable, Iterator

from .drafts import WHOLE_BYTES, Draft
from .library_calls import LibraryCalls
from .place import FILE_MODE, WORKSPACE, Content, Info, digest, failure, memory_as_os_error
from .stored import StoredFiles

_MAX_NOTES = 3


class Workspace(StoredFiles):
    tell: Callable[[str], None]  # Prints a note for the model.

    def __init__(self) -> None:
        super().__init__()
        self.drafts: list[Draft] = []
        self.failed_stores: list[OSError] = []
        self.is_collecting = False
        self.is_archiving = False
        self.library_calls = LibraryCalls(self._release)

    def reset(self) -> None:
        super().reset()
        self.drafts.clear()
        self.failed_stores.clear()

    def info(self, path: str) -> Info:
        for draft in self._drafts_at(path):
            if draft.is_removal:
                raise failure(errno.ENOENT, path)
            return Info(False, draft.size, mode=FILE_MODE)
        return super().info(path)

    def entries(self, path: str) -> dict[str, Info]:
        self._store_removals_in(path)
        unstored = [draft.path for draft in self._drafts_in(path)]
        found = super().entries(path)
        for name in self.hidden_in(path, found) if self.is_archiving else ():
            self.tell(f"[{path}/{name} is hidden, and is not in the archive.]\n")
        return found | {posixpath.basename(each): self.info(each) for each in unstored}

    def look(self, path: str) -> tuple[Content, Info]:
        self._store_drafts_at(path)
        return super().look(path)

    def open(self, path: str, flags: int, mode: int) -> Content:
        if not flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            return self.look(path)[0]
        self._require("write", path)
        if flags & os.O_CREAT and not flags & os.O_APPEND and self.cancel_removal(path):
            flags = flags & ~os.O_EXCL | os.O_TRUNC
        if not (flags & (os.O_EXCL | os.O_APPEND) or self.is_first_version()):
            # A library may make its file, and then open it again to fill it. The old one stays until then.
            for each in list(self._drafts_at(path)):
                if each.is_only_emptied and (flags & os.O_TRUNC or not each.is_open):
                    each.is_changed = False
                    self.library_calls.forget(each)
                    flags |= os.O_TRUNC
        self._store_drafts_at(path)
        draft = self._new_draft(path, flags)
        if mode != 0o666 and flags & os.O_EXCL:
            draft.arguments["mode"] = mode & 0o755
        if self._on_collection not in gc.callbacks:
            gc.callbacks.append(self._on_collection)
        self.drafts.append(draft)
        return draft

    def store(self, draft: Draft) -> None:
        """A failure is reported once, and the draft is then given up."""
        if draft not in self.drafts:
            return
        if not draft.is_open:
            self.drafts.remove(draft)
        if not draft.is_changed:
            return
        if draft.is_removal:
            with self._giving_up_at_failure(draft):
                return super().remove(draft.path)
        with self._giving_up_at_failure(draft), memory_as_os_error(draft.path):
            self._write(draft.path, Content(draft.data), offset=draft.staged, **draft.arguments)
        draft.is_changed = draft.is_flushed = False
        if draft.appends or draft.staged:  # It goes on from what is stored.
            draft.start, draft.data, draft.arguments = draft.size, b"", {"action": "append"}
        else:
            draft.arguments = {}
        draft.staged = 0

    def stage(self, draft: Draft, position: int, data: bytes) -> None:
        """Send ahead the part of a draft that begins at that position of its file."""
        if draft not in self.drafts:  # Its file has been removed, so its bytes go nowhere.
            return
        draft.is_changed = True
        with self._giving_up_at_failure(draft), memory_as_os_error(draft.path):
            offset = position - (draft.start - draft.staged)
            draft.arguments["upload"] = self._stage(draft.path, draft.arguments.get("upload"), offset, data)

    def hold(self, draft: Draft) -> bool:
        """False if it need not be held, or cannot."""
        calls = self.library_calls
        is_in_doubt = draft.is_foreign or calls.is_handling_error() or (draft.is_only_emptied and calls.is_in_library())
        if not is_in_doubt or draft.appends or self.is_first_version() or not calls.hold(draft):
            return False
        # One call may write more files than fit in memory.
        is_crowded = sum(len(each.data) for each in self.drafts if not each.is_open) > WHOLE_BYTES
        if is_crowded and draft.is_changed and not (draft.is_open or self.is_collecting):
            draft.send_ahead(everything=True)
        return True

    def unlink(self, path: str, *, is_foreign: bool) -> None:
        """A removal that the program or a library asks for. It may be held, as a step of a move never is."""
        removal = Draft(self, path, may_stage=False)
        removal.is_removal, removal.is_foreign, removal.is_open = True, is_foreign, False
        if not self.hold(removal):
            return self.remove(path)
        self._require("write", path)
        unstored = [draft for draft in self._drafts_at(path) if not draft.is_removal]
        self.drafts[:] = [draft for draft in self.drafts if draft not in unstored]
        try:
            with self.peeking():
                found = self.find(path)
        except PermissionError:
            found = Info(is_folder=False)
        if found is None and not unstored:
            raise failure(errno.ENOENT, path)
        if found is not None and found.is_folder and not found.is_link:
            raise failure(errno.EISDIR, path)
        if found is not None:
            removal.is_changed = True
            self.drafts.append(removal)

    def cancel_removal(self, path: str) -> bool:
        """For a file that is about to be replaced, which then takes one step. Says whether one was held."""
        removals = [draft for draft in self.drafts if draft.path == path and draft.is_removal]
        self.drafts[:] = [draft for draft in self.drafts if draft not in removals]
        return bool(removals)

    def write_from(
        self, path: str, content: Content, *, mode: int | None, modified: float | None, expect: str | None = None
    ) -> None:
        self._store_drafts_at(path)
        super().write_from(path, content, mode=mode, modified=modified, expect=expect)

    def link(self, source: str, target: str, size: int) -> str | None:
        self._store_drafts_at(source)
        self._store_drafts_at(target)
        return super().link(source, target, size)

    def set_info(self, path: str, *, mode: int | None = None, modified: float | None = None) -> None:
        self._store_drafts_at(path)
        super().set_info(path, mode=mode, modified=modified)

    def remove(self, path: str, *, expect: str | None = None) -> None:
        self._store_drafts_at(path)
        super().remove(path, expect=expect)
        self.drafts[:] = [draft for draft in self.drafts if draft.path != path]

    def remove_folder(self, path: str) -> None:
        self._store_removals_in(path)
        if self._drafts_in(path):
            raise failure(errno.ENOTEMPTY, path)
        super().remove_folder(path)

    def _release(self, held: list[Draft], has_failed: bool) -> None:
        """The call has ended. The drafts are taken by path, as threads close them in another order in a replay."""
        drafts = sorted((draft for draft in held if draft in self.drafts), key=lambda draft: draft.path)
        if has_failed:
            self.drafts[:] = [draft for draft in self.drafts if draft not in drafts]
            paths = list(dict.fromkeys(draft.path for draft in drafts if draft.is_changed))
            for path in paths[:_MAX_NOTES]:
                self.tell(f"[{path} is left as it was, as the call that was changing it failed.]\n")
            if paths[_MAX_NOTES:]:
                self.tell(f"[So are {len(paths) - _MAX_NOTES:,} more files.]\n")
            return
        errors = []
        for draft in drafts:
            try:
                if not (draft.is_open or draft.is_interrupted or self.is_collecting):
                    self.store(draft)
            except OSError as error:
                errors.append(error)
        if errors:  # The end of the program reports the others.
            raise errors[0]

    def _new_draft(self, path: str, flags: int) -> Draft:
        if path == WORKSPACE:
            raise failure(errno.EISDIR, path)
        self._require_parent(path)
        draft = Draft(self, path, may_stage=not (flags & os.O_RDWR or self.is_first_version()))
        draft.is_changed = True
        if flags & os.O_EXCL:
            if self._peek(path):
                raise failure(errno.EEXIST, path)
            draft.arguments["expect"] = digest(None)
        elif flags & os.O_APPEND and not flags & (os.O_RDWR | os.O_TRUNC):
            found = self._peek(path)
            draft.start = found.size if found else 0
            draft.is_changed = found is None
            draft.arguments["action"] = "append"
        elif not flags & os.O_TRUNC:
            try:
                draft.data = self.read(path)[0]
                draft.is_changed = False
            except FileNotFoundError:
                if not flags & os.O_CREAT:
                    raise
                draft.arguments["expect"] = digest(None)
        return draft

    @contextlib.contextmanager
    def _giving_up_at_failure(self, draft: Draft) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failed_stores.append(error)
            draft.is_changed = False
            draft.is_refused = draft.staged > 0 or len(draft.data) > WHOLE_BYTES
            draft.arguments = {"expect": "0" * 64}  # No later write may pass for the whole file.
            raise

    def _store_removals_in(self, folder: str) -> None:
        for draft in self._drafts_in(folder):
            if draft.is_removal:
                self.store(draft)

    def _drafts_in(self, folder: str) -> list[Draft]:
        return [draft for draft in self.drafts if posixpath.dirname(draft.path) == folder and not draft.is_private]

    def _drafts_at(self, path: str) -> Iterator[Draft]:
        """With all that the program has written, so that it does not matter whether the collector has closed one."""
        for draft in [draft for draft in self.drafts if draft.path == path and not draft.is_private]:
            file = draft.outermost()
            if file is not None and draft.is_open:
                with contextlib.suppress(ValueError):  # It has been detached.
                    file.flush()
            yield draft

    def _store_drafts_at(self, path: str) -> None:
        for draft in self._drafts_at(path):
            self.store(draft)

    def _on_collection(self, phase: str, details: object) -> None:
        self.is_collecting = phase == "start"
