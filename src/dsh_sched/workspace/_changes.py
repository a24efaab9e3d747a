"""The ways in which a file gets new content, each with the checks that keep another's update from being lost."""

import contextlib
import hashlib
import io
import os
from collections.abc import Awaitable, Callable
from typing import NotRequired, TypedDict, TypeVar

import anyio.to_thread
import attrs

from dsh_sched import ToolArgsError, ToolCall, ToolRunContext

from ._databases import HEADER_BYTES, check_not_in_use, needs_sqlite, write_through_sqlite
from ._files import ABSENT, MAX_FILE_BYTES, ChangedError, WorkspaceError, unless_missing
from ._host import may_alter_results
from ._root import Root
from ._seen import Seen

_MAX_ATTEMPTS = 50
_MAX_SENT_BYTES = 8 * 2**20  # A file up to this size is moved together with its content.
_T = TypeVar("_T")


class FileWritten(TypedDict):
    path: str
    bytes: int
    created: bool
    upload: NotRequired[str]


@attrs.frozen
class Change:
    """One call's change of one file. The caller holds the file's lock."""

    root: Root
    seen: Seen
    name: str
    expect: str | None
    mode: int | None
    modified: float | None

    def checked_version(self) -> str:
        """The version of the file as it is about to be changed."""
        root, name, expected = self.root, self.name, self.expect
        check_not_in_use(root, name)
        version = root.version(name)
        if expected is None or expected == version or self.seen.has_written(name, expected, version):
            return version
        if expected == ABSENT:
            raise WorkspaceError(f"{name!r} exists already, and was left as it is", code="EXISTS")
        with unless_missing(), root.open(name) as (file, _):  # The version of a large file is not its digest.
            if hashlib.file_digest(file, "sha256").hexdigest() == expected:
                return version
        raise self.seen.mismatch(name)

    def write(self, data: bytes, version: str) -> FileWritten:
        root, name = self.root, self.name
        self.seen.check(name, version)
        if needs_sqlite(root, name, data):
            written = write_through_sqlite(root, name, data, version)
            self.seen.note_write(name, written, hashlib.sha256(data).hexdigest())
        else:
            self.seen.note_write(name, root.write(name, data, version, self.mode, self.modified))
        return FileWritten(path=name, bytes=len(data), created=version == ABSENT)

    def append(self, data: io.BufferedIOBase, version: str) -> FileWritten:
        self.seen.note_change(self.name, version, self.root.append(self.name, data, version, self.mode, self.modified))
        return self._written(version)

    def complete(self, draft: str, *, appends: bool) -> FileWritten:
        """Write or append the parts that were staged. They are gone afterwards, whether or not that succeeds."""
        root, name = self.root, self.name
        with root.folder_of(name) as folder, open(os.open(draft, os.O_NOFOLLOW, dir_fd=folder), "rb") as parts:
            try:
                if appends:
                    return until_undisturbed(lambda: self.append(parts, self.checked_version()))
                version = self.checked_version()
                if needs_sqlite(root, name, os.pread(parts.fileno(), HEADER_BYTES, 0)):
                    return self._write_database(parts, version)
                self.seen.check(name, version)
                self.seen.note_write(name, root.write_draft(name, draft, version, self.mode, self.modified))
                return self._written(version)
            finally:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(draft, dir_fd=folder)

    def link(self, source: str, source_version: str) -> FileWritten:
        """Take the content of another file, which the agent has been allowed to read as it is."""
        root, name = self.root, self.name
        version = self.checked_version()
        check_not_in_use(root, source)
        with root.open(source) as (file, _):
            if needs_sqlite(root, name, os.pread(file.fileno(), HEADER_BYTES, 0)):
                return self._write_database(file, version)
        self.seen.check(name, version)
        self.seen.note_write(name, root.write_link(name, source, source_version, version))
        return self._written(version)

    def _write_database(self, content: io.BufferedReader, version: str) -> FileWritten:
        """SQLite is given the content in memory, so there is a limit to its size."""
        data = content.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise WorkspaceError(
                f"{self.name!r} may be open elsewhere, and was left as it is: a database over 32 MiB can replace "
                "it only once it is closed",
                code="IN_USE",
            )
        return self.write(data, version)

    def _written(self, version: str) -> FileWritten:
        return FileWritten(path=self.name, bytes=self.root.status(self.name).st_size, created=version == ABSENT)


def move_here(
    change: Change, context: ToolRunContext, source: str, content: bytes | None
) -> FileWritten | Awaitable[FileWritten]:
    """The first half of a move, which gives the source a second name. The caller then removes the first.

    A move must not be a way round a rule about reading the source. Whoever sends its exact ``content`` has read it,
    and policy has seen that content on its way to the new path. A large file is read here, by calls that pass policy.
    """
    root = change.root

    def link(version: str) -> FileWritten:
        change.seen.check(source, version)
        with root.lock(change.name):
            return change.link(source, version)

    async def read_and_link(version: str) -> FileWritten:
        part: int | None = 0
        while part is not None:
            arguments = {"path": source, "encoding": "base64", "part": part, "peek": True}
            call = ToolCall(f"{context.call_id}:part:{part}", "read_file", arguments)
            result = await context.scope.execute(call, signal=context.signal, parent=context.token)
            if result.error is not None:
                raise WorkspaceError(f"{source!r} cannot be moved: {result.error.message}", code="ACCESS_DENIED")
            part = result.value["next_part"] if may_alter_results(context) else None
        return await anyio.to_thread.run_sync(link, version)

    if content is None:
        if root.status(source).st_size <= _MAX_SENT_BYTES:
            raise ToolArgsError("invalid arguments: a source of up to 8 MiB needs its content")
        return read_and_link(root.version(source))
    data, version = root.read_version(source)
    if data != content:
        raise change.seen.mismatch(source)
    return link(version)


def until_undisturbed(change: Callable[[], _T]) -> _T:
    """An edit or an append suits any version of its file, so it is made again if another process got there first."""
    for _ in range(_MAX_ATTEMPTS - 1):
        with contextlib.suppress(ChangedError):
            return change()
    return change()
