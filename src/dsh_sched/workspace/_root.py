"""The folder that the file tools are confined to. All their file access is here.

A path is first resolved, links and all, to a *name*: a real path relative to the root. A name is then opened
one folder at a time, following no link, so a link that appears in between leads nowhere. Whatever opens a name
first asks the `Rules` about it.
"""

import contextlib
import copy
import errno
import io
import os
import secrets
import shutil
import stat
import threading
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Self

from dsh_sandbox.file_names import folded
from dsh_sched import ToolArgsError, ToolExecution

from ._descriptors import opened
from ._files import (
    ABSENT,
    MAX_FILE_BYTES,
    ChangedError,
    WorkspaceError,
    check_size,
    check_total_size,
    checked_text,
    unless_missing,
    version_of,
)
from ._host import is_store, reserved_files
from ._nearest import describe_lookalike
from ._protection import DRAFT, Protection, Rules
from ._replacing import copy_rights, has_same_rights, turn_in

_PROGRAMS_ROOT = "/workspace"
_MAX_PATH_CHARS = 4096
_CODES = {
    errno.ENOENT: "NOT_FOUND",
    errno.ENOTDIR: "NOT_A_FOLDER",
    errno.EACCES: "ACCESS_DENIED",
    errno.EPERM: "ACCESS_DENIED",
    errno.EEXIST: "EXISTS",
    errno.ENOTEMPTY: "NOT_EMPTY",
    errno.EISDIR: "NOT_A_FILE",
}
_LOCKS = [threading.Lock() for _ in range(256)]


class Root:
    """Names and claims need no call. To touch a file, use what `for_call` gives."""

    _rules: Rules

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        is_writable: bool,
        hidden: Iterable[str] | None,
        read_only: Iterable[str] | None,
    ) -> None:
        if not os.path.isdir(folder):
            raise NotADirectoryError(f"the workspace root {os.fspath(folder)!r} is not a folder")
        self.path = os.path.realpath(folder)
        self.is_writable = is_writable
        self._protection = Protection(self.path, hidden, read_only)

    def for_call(self, execution: ToolExecution) -> Self:
        """The root as this call may use it, which depends on the files that its runtime has."""
        root = copy.copy(self)
        root._rules = Rules(self._protection, reserved_files(execution))  # noqa: SLF001
        return root

    def resolve(self, path: str) -> str:
        """The name that ``path`` leads to, whether or not anything is there. The root itself is ``.``."""
        if len(path) > _MAX_PATH_CHARS:
            raise ToolArgsError(f"invalid arguments: a path has at most {_MAX_PATH_CHARS:,} characters")
        try:
            real = PurePath(os.path.realpath(self._absolute(path)))
        except (ValueError, RecursionError) as error:
            raise ToolArgsError(f"invalid arguments: {path!r} is not a usable path ({error})") from None
        if not real.is_relative_to(self.path):
            message = f"{path!r} leads outside the workspace; give a path inside it, relative to its root"
            raise WorkspaceError(message, code="OUTSIDE_ROOT")
        return str(real.relative_to(self.path))

    def resolve_folders(self, path: str) -> str:
        """The same, except that a link at the end of ``path`` stands for itself."""
        folder, leaf = os.path.split(self._absolute(path))
        if leaf in ("", ".", "..") or "\0" in leaf or os.path.join(folder, leaf) == self.path:
            return self.resolve(path)
        return os.path.normpath(os.path.join(self.resolve(os.path.dirname(path)), leaf))

    def admit(self, path: str, *, follow: bool = True, changes: bool = False) -> str:
        """The name for a path that a tool was given. A protected path is refused even if it links to a plain one."""
        name = self.resolve(path) if follow else self.resolve_folders(path)
        written = os.path.relpath(self._absolute(path), self.path)
        if written != name and written.partition("/")[0] != "..":
            self._check(written, changes=changes)
        self._check(name, changes=changes)
        return name

    def is_hidden(self, name: str) -> bool:
        return self._rules.why_hidden(name) is not None

    def is_protected(self, name: str) -> bool:
        return self._rules.why_unchangeable(name) is not None

    def resource(self, path: str, *, follow: bool = True) -> str:
        """What to claim for a path. It is absolute, so that workspaces which overlap agree on it.

        Some file systems ignore case and Unicode form. On the others, folding them costs only a needless wait.
        """
        name = self.resolve(path) if follow else self.resolve_folders(path)
        return folded(str(PurePath(self.path, name)))

    def lock(self, name: str) -> threading.Lock:
        """Claims order the calls of one runtime. This keeps the other runtimes of the process from losing an edit."""
        return _LOCKS[hash(self.resource(name, follow=False)) % len(_LOCKS)]

    def status(self, name: str) -> os.stat_result:
        with self._parent_of(name) as (folder, leaf):
            return os.lstat(leaf, dir_fd=folder)

    def is_folder(self, name: str) -> bool:
        return stat.S_ISDIR(self.status(name).st_mode)

    def entries(self, name: str) -> Iterator[tuple[str, int]]:
        """What a folder holds, hidden or not, each with its ``stat.S_IF*`` type, or 0 for a special file."""
        with self._parent_of(f"{name}/") as (folder, _), opened(".", os.O_RDONLY, folder) as listed:  # noqa: SIM117
            with os.scandir(listed) as entries:
                for entry in entries:
                    if entry.is_symlink():
                        yield entry.name, stat.S_IFLNK
                    else:
                        yield entry.name, stat.S_IFDIR if entry.is_dir() else stat.S_IFREG if entry.is_file() else 0

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[tuple[io.BufferedReader, os.stat_result]]:
        """A regular file, for reading."""
        with self._parent_of(name) as (folder, leaf):
            # Before it is opened, since merely opening a device or a pipe has effects.
            self._check_twins(name, _regular(name, os.lstat(leaf, dir_fd=folder)))
            with opened(leaf, os.O_RDONLY | os.O_NONBLOCK, folder) as descriptor:
                status = _regular(name, os.fstat(descriptor))
                _check_no_store(name, folder, leaf, descriptor)
                with open(descriptor, "rb", closefd=False) as file:
                    yield file, status

    def read_bytes(self, name: str) -> bytes:
        """The whole of a regular file that is within the size limit."""
        return self._read_whole(name)[0]

    def read_version(self, name: str) -> tuple[bytes, str]:
        """The same, with the version of those very bytes."""
        data, status = self._read_whole(name)
        return data, version_of(data, status)

    def read(self, name: str) -> bytes:
        """The whole of a file that is not binary."""
        return checked_text(name, self.read_bytes(name))

    def version(self, name: str) -> str:
        with unless_missing(), self.open(name) as (file, status):
            return version_of(file, status)
        return ABSENT

    def explained(self, error: WorkspaceError, name: str) -> WorkspaceError:
        """The error, naming what is there if a part of the name is missing only by what cannot be seen."""
        folder = "."
        with contextlib.suppress(WorkspaceError):
            for part in name.split("/") if error.code == "NOT_FOUND" else ():
                leaves = [leaf for leaf, _ in self.entries(folder)]
                if part not in leaves:
                    found = describe_lookalike(
                        part, (leaf for leaf in leaves if not self.is_hidden(f"{folder}/{leaf}"))
                    )
                    return WorkspaceError(f"{error}; {found}", code=error.code) if found else error
                folder = os.path.normpath(f"{folder}/{part}")
        return error

    def check_writable(self, name: str) -> None:
        """A rename would ask only the folder's permission."""
        with self._parent_of(name, changes=True) as (folder, leaf):
            if not (os.lstat(leaf, dir_fd=folder).st_mode & 0o222 and os.access(leaf, os.W_OK, dir_fd=folder)):
                raise WorkspaceError(f"{name!r} is read-only", code="ACCESS_DENIED")

    def write(
        self, name: str, data: bytes, version: str, mode: int | None = None, modified: float | None = None
    ) -> str:
        """Replace that version of a file in one step, or make it and its folders. Returns the new version."""
        check_size(name, len(data))
        return self._write_from(name, io.BytesIO(data), version, mode, modified)

    def write_draft(self, name: str, draft: str, version: str, mode: int | None, modified: float | None) -> str:
        """The same with a draft that lies ready in the file's folder."""
        with self.folder_of(name) as folder, self._draft(name, folder, draft, version) as file:
            return self._put_in_place(name, folder, draft, file, version, mode, modified)

    def write_link(self, name: str, source: str, source_version: str, version: str) -> str:
        """The same with that version of another file, by giving it a second name.

        It is copied where the system makes no link, or where the file that it replaces has other rights.
        """
        draft = draft_name(secrets.token_hex(8))
        with (
            self.open(source) as (content, status),
            self._parent_of(source, changes=True) as (source_folder, source_leaf),
            self._parent_of(name, changes=True, create=True) as (folder, leaf),
        ):
            if version_of(content, status) != source_version:
                raise ChangedError(source)
            may_link = version == ABSENT
            if not may_link:
                self.check_writable(name)
                with opened(leaf, os.O_RDONLY | os.O_NONBLOCK, folder) as old:
                    may_link = has_same_rights(old, content.fileno())
            try:
                if may_link:
                    os.link(source_leaf, draft, src_dir_fd=source_folder, dst_dir_fd=folder, follow_symlinks=False)
            except OSError:
                may_link = False
            if not may_link:
                return self._write_from(name, content, version, status.st_mode & 0o777, status.st_mtime, content)
            try:
                if not os.path.samestat(os.lstat(draft, dir_fd=folder), status):
                    raise ChangedError(source)
                with self._unchanged(name, folder, version):
                    os.replace(draft, leaf, src_dir_fd=folder, dst_dir_fd=folder)
            finally:
                with contextlib.suppress(FileNotFoundError):  # It stays too if both names were one file already.
                    os.unlink(draft, dir_fd=folder)
        return source_version

    def append(self, name: str, data: io.BufferedIOBase, version: str, mode: int | None, modified: float | None) -> str:
        """Add to that version of a file, in place, since others may have it open to add to it too."""
        added = data.seek(0, os.SEEK_END)
        data.seek(0)
        if version == ABSENT:
            return self._write_from(name, data, version, mode, modified)
        if self.status(name).st_nlink > 1:  # Another name of the file may be a protected one.
            check_size(name, added)
            return self.write(name, self.read_bytes(name) + data.read(), version, mode, modified)
        with self._parent_of(name, changes=True) as (folder, leaf):
            self.check_writable(name)
            with opened(leaf, os.O_RDWR | os.O_APPEND | os.O_NONBLOCK, folder) as descriptor:
                with self._unchanged(name, folder, version), open(descriptor, "rb", closefd=False) as file:
                    size = os.fstat(descriptor).st_size
                    check_total_size(name, size + added)
                    try:
                        while piece := data.read(MAX_FILE_BYTES):
                            if os.write(descriptor, piece) < len(piece):
                                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                    except OSError:
                        os.ftruncate(descriptor, size)
                        raise
                    _set_details(descriptor, mode, modified)
                    status = os.fstat(descriptor)
                    # What another has added in the same moment must not pass for seen.
                    written = version_of(file, status) if status.st_size == size + added else version
                os.fsync(descriptor)
        return written

    @contextlib.contextmanager
    def folder_of(self, name: str, *, create: bool = False) -> Iterator[int]:
        """The open folder of a name that may be changed."""
        with self._parent_of(name, changes=True, create=create) as (folder, _):
            yield folder

    def set_details(self, name: str, mode: int | None, modified: float | None) -> None:
        with self._parent_of(name, changes=True) as (folder, leaf):
            status = os.lstat(leaf, dir_fd=folder)
            if not stat.S_ISDIR(status.st_mode) and _regular(name, status).st_nlink > 1:
                message = f"{name!r} has other hard links, whose mode and time would change too"
                raise WorkspaceError(message, code="ACCESS_DENIED")
            with opened(leaf, os.O_RDONLY | os.O_NONBLOCK, folder) as descriptor:
                _set_details(descriptor, mode, modified)

    def make_folder(self, name: str) -> None:
        """With any folders above it."""
        with self._parent_of(name, changes=True, create=True) as (folder, leaf):
            os.mkdir(leaf, dir_fd=folder)

    def remove(self, name: str, version: str | None) -> None:
        """Remove that version of a file, or with ``None`` what is no regular file, such as a link."""
        with (
            self._parent_of(name, changes=True) as (folder, leaf),
            contextlib.nullcontext() if version is None else self._unchanged(name, folder, version),
        ):
            os.unlink(leaf, dir_fd=folder)

    def remove_folder(self, name: str) -> None:
        for leaf, _ in self.entries(name):  # A hidden file is in no listing, so "not empty" would be a riddle.
            self._check(os.path.normpath(f"{name}/{leaf}"), changes=False)
        with self._parent_of(name, changes=True) as (folder, leaf):
            os.rmdir(leaf, dir_fd=folder)

    def _write_from(
        self,
        name: str,
        content: io.BufferedIOBase,
        version: str,
        mode: int | None,
        modified: float | None,
        model: io.BufferedIOBase | None = None,
    ) -> str:
        """A new file gets the rights of ``model``, if there is one."""
        draft = draft_name(secrets.token_hex(8))
        first_mode = 0o666 if version == ABSENT and mode is None else 0o600
        with self.folder_of(name, create=True) as folder:
            os.close(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, first_mode, dir_fd=folder))
            with self._draft(name, folder, draft, version) as file:
                shutil.copyfileobj(content, file, 2**20)
                file.flush()
                if model is not None and version == ABSENT:
                    copy_rights(model.fileno(), file.fileno())
                return self._put_in_place(name, folder, draft, file, version, mode, modified)

    @contextlib.contextmanager
    def _draft(self, name: str, folder: int, draft: str, version: str) -> Iterator[io.BufferedRandom]:
        """The open draft of a file, which is removed if the block fails."""
        try:
            if version != ABSENT:
                self.check_writable(name)
            with open(os.open(draft, os.O_RDWR | os.O_NOFOLLOW, dir_fd=folder), "r+b") as file:
                yield file
        except BaseException:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft, dir_fd=folder)
            raise

    def _put_in_place(
        self,
        name: str,
        folder: int,
        draft: str,
        file: io.BufferedRandom,
        version: str,
        mode: int | None,
        modified: float | None,
    ) -> str:
        leaf, made = os.path.basename(name), file.fileno()
        if version != ABSENT:
            with opened(leaf, os.O_RDONLY | os.O_NONBLOCK, folder) as old:
                copy_rights(old, made)
        _set_details(made, mode, modified)
        os.fsync(made)
        written = version_of(file, os.fstat(made))
        with self._unchanged(name, folder, version):
            os.replace(draft, leaf, src_dir_fd=folder, dst_dir_fd=folder)
        return written

    def _read_whole(self, name: str) -> tuple[bytes, os.stat_result]:
        with self.open(name) as (file, status):
            check_size(name, status.st_size)
            data = file.read(status.st_size + 1)
            if len(data) > status.st_size:
                data += file.read(MAX_FILE_BYTES)
        check_size(name, len(data))
        return data, status

    @contextlib.contextmanager
    def _unchanged(self, name: str, folder: int, version: str) -> Iterator[None]:
        with turn_in(folder):
            if self.version(name) != version:
                raise ChangedError(name)
            yield

    def _absolute(self, path: str) -> str:
        """A program knows the root as ``/workspace``, and a model carries that name over to the tools."""
        if f"{path}/".startswith(f"{_PROGRAMS_ROOT}/") and not PurePath(path).is_relative_to(self.path):
            return self.path + path.removeprefix(_PROGRAMS_ROOT)
        return os.path.join(self.path, path)

    def _check(self, name: str, *, changes: bool) -> None:
        reason = self._rules.why_unchangeable(name) if changes else self._rules.why_hidden(name)
        if reason is not None:
            raise WorkspaceError(f"{name!r} {reason}", code="PROTECTED")

    def _check_twins(self, name: str, status: os.stat_result) -> None:
        twin = self._rules.hidden_twin(status)
        if twin is not None:
            message = f"{name!r} is a hard link to {twin!r}, which {self._rules.why_hidden(twin)}"
            raise WorkspaceError(message, code="PROTECTED")

    @contextlib.contextmanager
    def _parent_of(self, name: str, *, changes: bool = False, create: bool = False) -> Iterator[tuple[int, str]]:
        """The open folder that holds a name, and the name's last part. Explains any `OSError` in the block."""
        self._check(name, changes=changes)
        *parts, leaf = name.split("/")
        flags = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
        try:
            folder = os.open(self.path, flags)
            try:
                for part in parts:
                    if create:
                        with contextlib.suppress(FileExistsError):
                            os.mkdir(part, dir_fd=folder)
                    above, folder = folder, os.open(part, flags, dir_fd=folder)
                    os.close(above)
                yield folder, leaf
            finally:
                os.close(folder)
        except OSError as error:
            raise WorkspaceError(f"{name!r}: {error.strerror}", code=_CODES.get(error.errno or 0, "IO_ERROR")) from None


def draft_name(token: str) -> str:
    return f".dsh-{token}.tmp"


def is_draft(name: str) -> bool:
    return DRAFT.search(name) is not None


def _set_details(descriptor: int, mode: int | None, modified: float | None) -> None:
    if mode is not None:
        os.fchmod(descriptor, mode)
    if modified is not None:
        os.utime(descriptor, (modified, modified))


def _check_no_store(name: str, folder: int, leaf: str, descriptor: int) -> None:
    """The rules know this runtime's store by its path. That of any other has secrets too, and so has its log."""
    start = os.pread(descriptor, 100, 0)
    if leaf.endswith("-wal"):
        with contextlib.suppress(OSError), opened(leaf[:-4], os.O_RDONLY | os.O_NONBLOCK, folder) as database:
            start = os.pread(database, 100, 0)
    if is_store(start):
        raise WorkspaceError(f"{name!r} is a store of durable runs, so no file tool can use it", code="PROTECTED")


def _regular(name: str, status: os.stat_result) -> os.stat_result:
    if stat.S_ISREG(status.st_mode):
        return status
    kinds = {stat.S_IFDIR: "a folder (glob lists its files)", stat.S_IFLNK: "a symbolic link that leads to a loop"}
    kind = kinds.get(stat.S_IFMT(status.st_mode), "a pipe, socket or device")
    raise WorkspaceError(f"{name!r} is {kind}, not a regular file", code="NOT_A_FILE")
