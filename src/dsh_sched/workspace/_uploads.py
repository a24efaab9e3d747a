"""Files that arrive in parts, as a program's large ones do.

The parts go into a hidden file beside the target, which takes the target's place in one step, or never. Its name
follows from the target's and from a random id, so parts that policy allowed for one path can end up at no other. It is
on the disk, and so outlasts the worker of a durable run.
"""

import contextlib
import hashlib
import os
import secrets
import stat
import time

from dsh_sched import ToolExecution

from ._files import WorkspaceError, check_total_size
from ._host import when_program_ends
from ._root import Root, draft_name, is_draft

_STALE_SECONDS = 7 * 86_400  # By then the worker that left it has died, or its run will not be resumed.


def draft_of(name: str, upload: str) -> str:
    """The name of the hidden file, within its folder."""
    return draft_name(hashlib.sha256(os.fsencode(f"{upload} {name}")).hexdigest()[:16])


def stage(root: Root, execution: ToolExecution, name: str, upload: str | None, offset: int, data: bytes) -> str:
    """Put a part at its offset, which may be no further than the end of those before. Returns the upload's id."""
    check_total_size(name, offset + len(data))
    if upload is None:
        upload = secrets.token_hex(8)
        _begin(root, execution, name, draft_of(name, upload))
    with root.folder_of(name) as folder:
        try:
            descriptor = os.open(draft_of(name, upload), os.O_RDWR | os.O_NOFOLLOW, dir_fd=folder)
        except FileNotFoundError:
            raise WorkspaceError(f"the earlier parts of {name!r} are gone; write it again", code="IO_ERROR") from None
        with open(descriptor, "r+b") as file:
            if offset > os.fstat(descriptor).st_size:
                raise WorkspaceError(f"a part of {name!r} is missing before byte {offset:,}", code="IO_ERROR")
            file.seek(offset)
            file.write(data)
            file.flush()
            os.fsync(descriptor)  # A durable run will take it for done.
    return upload


def _begin(root: Root, execution: ToolExecution, name: str, draft: str) -> None:
    def discard() -> None:
        with contextlib.suppress(WorkspaceError), root.folder_of(name) as folder:
            os.unlink(draft, dir_fd=folder)

    with root.folder_of(name, create=True) as folder:
        exists = os.path.lexists(os.path.join(root.path, name))
        if exists:
            root.check_writable(name)
        when_program_ends(execution, discard)
        os.close(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if exists else 0o666, dir_fd=folder))
        for leaf, kind in root.entries(os.path.dirname(name) or "."):
            with contextlib.suppress(OSError):
                is_left = kind == stat.S_IFREG and is_draft(leaf)
                if is_left and time.time() - os.lstat(leaf, dir_fd=folder).st_ctime > _STALE_SECONDS:
                    os.unlink(leaf, dir_fd=folder)
