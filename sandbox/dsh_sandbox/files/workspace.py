"""``/workspace``: each access is a blocking sub-call of ``read_file``, ``glob`` or ``write_file``.

A file that is open for writing is a `Draft`, and a large one that is open for reading a `LargeContent`.
"""

import binascii
import contextlib
import errno
import gc
import hashlib
import os
import posixpath
from collections.abc import Callable, Iterator
from typing import Any

from .drafts import PART_BYTES, WHOLE_BYTES, Draft, first_part
from .parts import LargeContent, Part
from .place import FILE_MODE, WORKSPACE, Content, Info, Place, digest, failure, memory_as_os_error

_ERRNOS = {
    "NOT_FOUND": errno.ENOENT,
    "OUTSIDE_ROOT": errno.ENOENT,
    "NOT_A_FOLDER": errno.ENOTDIR,
    "NOT_A_FILE": errno.EISDIR,
    "EXISTS": errno.EEXIST,
    "NOT_EMPTY": errno.ENOTEMPTY,
}
# For these the tool's own message says more than the system's would. Any other failure is a refusal by policy.
_EXPLAINED_ERRNOS = {
    "CHANGED": errno.ESTALE,
    "IN_USE": errno.EBUSY,
    "TOO_LARGE": errno.EFBIG,
    "IO_ERROR": errno.EIO,
    "INVALID_ARGS": errno.EINVAL,
    "TOO_MANY_SUB_CALLS": errno.EDQUOT,
}
_SENT_WITH_A_MOVE = 8 * 2**20  # Of a larger file, the host itself makes sure that it may be read.
_USES_OF_AN_INFO = 8  # Enough for the questions of one operation, yet a loop that polls a path sees it change.


class NoWorkspace(RuntimeError):
    """Not an `OSError`, which ``os.path.exists`` and ``glob`` would take to mean that there is no such file."""


class Workspace(Place):
    call: Callable[[str, dict[str, Any]], tuple[bool, Any]]
    request: Callable[..., tuple[bool, Any]]
    activity: Callable[[], int]
    # Whether this is the replay of what version 0.1.0 recorded, which must make the calls that that version made.
    is_first_version: Callable[[], bool]

    def __init__(self) -> None:
        self.drafts: list[Draft] = []
        self.failed_stores: list[OSError] = []
        self.is_collecting = False
        self._is_peeking = False
        self._protected: list[str] = []  # In the folder that was last listed.
        self._access: str | None = None
        self._digests: dict[str, Any] = {}  # Of each file that the program has read, as it has last seen or left it.
        self._infos: dict[str, list[Info | None]] = {}  # Each is used once.
        self._infos_activity = 0

    def reset(self) -> None:
        """A program has ended. The next one of a session may have other tools, and finds the files anew."""
        self.drafts.clear()
        self.failed_stores.clear()
        self._access = None
        self._digests.clear()
        self._infos.clear()

    @property
    def access(self) -> str:
        """``"none"``, ``"read"`` or ``"write"``, by the tools that the program has."""
        if self._access is None:
            self._access = str(self.request("access")[1])
        return self._access

    @contextlib.contextmanager
    def peeking(self) -> Iterator[None]:
        before, self._is_peeking = self._is_peeking, True
        try:
            yield
        finally:
            self._is_peeking = before

    def info(self, path: str) -> Info:
        self._require("read", path)
        if path == WORKSPACE:
            return Info(is_folder=True)
        for draft in self._drafts_at(path):
            return Info(False, draft.size, mode=FILE_MODE)
        remembered = self._known_infos().get(path)
        if remembered:
            found = remembered.pop()
        else:
            found = next(iter(self._glob(path, ".").values()), None)
            self._remember(path, found)
        if found is None:
            raise failure(errno.ENOENT, path)
        return found

    def entries(self, path: str) -> dict[str, Info]:
        found = self._glob(path, "*")
        for name, info in found.items():
            self._remember(f"{path}/{name}", info)
        unstored = [draft.path for draft in self.drafts if posixpath.dirname(draft.path) == path]
        return found | {posixpath.basename(each): self.info(each) for each in unstored}

    def protected_in(self, folder: str) -> list[str]:
        """The hidden and read-only names in a folder that has just been listed."""
        paths = (f"{WORKSPACE}/{name}" for name in self._protected)
        return [posixpath.basename(path) for path in paths if posixpath.dirname(path) == folder]

    def check_movable(self, folder: str) -> None:
        for name in self._protected:
            raise failure(errno.EACCES, folder, f"The folder cannot be moved, as {name!r} is hidden or read-only")

    def read(self, path: str) -> tuple[bytes, Info]:
        content, info = self.look(path)
        return content.read_all(), info

    def look(self, path: str) -> tuple[Content, Info]:
        self._store_drafts_at(path)
        pieces, infos = [], set()
        options = {} if self.is_first_version() else {"skip_large": True}
        part = 0
        while part is not None:
            try:
                value = self._look("read_file", path, encoding="base64", part=part, **options)
            except FileNotFoundError:
                self._digests.pop(path, None)  # The host knows whether the program has seen that it is gone.
                raise
            info = _info_of(value["details"])
            if value["truncated"]:
                self._digests.pop(path, None)  # The host knows which version the program has seen.
                return LargeContent(path, info, lambda number: self._fetch(path, number)), info
            pieces.append(_bytes_of(value))
            infos.add(info)
            part = value["next_part"]
        if len(infos) > 1:
            raise failure(errno.ESTALE, path, "The file changed while it was being read")
        data = b"".join(pieces)
        if self.access == "write":
            self._digests[path] = hashlib.sha256(data)
        return Content(data), info

    def open(self, path: str, flags: int, mode: int) -> Content:
        if not flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            return self.look(path)[0]
        self._require("write", path)
        if not (flags & (os.O_EXCL | os.O_APPEND) or self.is_first_version()):
            # A library may make its file, close it, and open it again to fill it. The old one stays until then.
            emptied = [each for each in self.drafts if each.path == path and each.is_interrupted and not each.size]
            if emptied and not any(each.arguments for each in emptied):
                self.drafts[:] = [each for each in self.drafts if each not in emptied]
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

    def write(
        self,
        path: str,
        data: bytes,
        *,
        mode: int | None = None,
        modified: float | None = None,
        expect: str | None = None,
    ) -> None:
        self.write_from(path, Content(data), mode=mode, modified=modified, expect=expect)

    def write_from(
        self, path: str, content: Content, *, mode: int | None, modified: float | None, expect: str | None = None
    ) -> None:
        self._prepare_to_replace(path)
        self._write(path, content, mode=mode, modified=modified, expect=expect)

    def link(self, source: str, target: str, size: int) -> str | None:
        """Give a file a second name, as the first half of a move. Returns its digest, if it was read here."""
        data = self.read(source)[0] if size <= _SENT_WITH_A_MOVE else None
        self._store_drafts_at(source)
        self._prepare_to_replace(target)
        content, encoding = (None, None) if data is None else _as_text(data)
        known = self._digests.get(target)
        expect = known and known.hexdigest()
        self._change(target, content=content, encoding=encoding, expect=expect, source=_name_of(source))
        self._digests.pop(target, None)
        return None if data is None else digest(data)

    def set_info(self, path: str, *, mode: int | None = None, modified: float | None = None) -> None:
        self._store_drafts_at(path)
        self._change(path, action="set_details", mode=mode, modified=modified)

    def make_folder(self, path: str, *, parents: bool) -> None:
        if self._peek(path):  # Nobody is asked to approve a folder that is there already.
            raise failure(errno.EEXIST, path)
        if not parents:
            self._require_parent(path)
        self._change(path, action="make_folder")
        self._remember(path, Info(is_folder=True))

    def remove(self, path: str, *, expect: str | None = None) -> None:
        self._store_drafts_at(path)
        self._change(path, action="remove", expect=expect)
        self._digests.pop(path, None)
        self.drafts[:] = [draft for draft in self.drafts if draft.path != path]

    def remove_folder(self, path: str) -> None:
        if any(posixpath.dirname(draft.path) == path for draft in self.drafts):
            raise failure(errno.ENOTEMPTY, path)
        self._change(path, action="remove_folder")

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

    def _write(
        self,
        path: str,
        content: Content,
        expect: str | None = None,
        upload: str | None = None,
        offset: int = 0,
        **arguments: Any,
    ) -> None:
        """``content`` follows the ``offset`` bytes that were sent ahead."""
        sent = 0
        while content.size - sent > (WHOLE_BYTES if upload is None else PART_BYTES) and not self.is_first_version():
            part = bytearray(PART_BYTES)
            content.read_into(sent, memoryview(part))
            data = first_part(part)
            upload = self._stage(path, upload, offset + sent, data)
            sent += len(data)
        data = content.read_all(sent)
        text, encoding = _as_text(data)
        appends = arguments.get("action") == "append"
        known = self._digests.get(path)
        if known and not appends:
            expect = expect or known.hexdigest()
        if upload is not None:
            arguments |= {"upload": upload, "offset": offset + sent}
        self._change(path, content=text, encoding=encoding, expect=expect, **arguments)
        if upload is not None:
            self._digests.pop(path, None)
        elif known and appends:
            known.update(data)
        elif known:
            self._digests[path] = hashlib.sha256(data)

    def _stage(self, path: str, upload: str | None, offset: int, data: bytes) -> str:
        content, encoding = _as_text(data)
        earlier = {} if upload is None else {"upload": upload, "offset": offset}
        return str(
            self._call("write_file", path, content=content, encoding=encoding, action="stage", **earlier)["upload"]
        )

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

    def _prepare_to_replace(self, path: str) -> None:
        self._require("write", path)
        self._store_drafts_at(path)
        self._require_parent(path)

    def _fetch(self, path: str, number: int) -> Part:
        value = _value_of("read_file", path, *self.request("part", _name_of(path), number))
        start, end = value.get("span", (0, 0))  # Without one, the file has shrunk, as its size will show.
        return Part(_bytes_of(value), start, end, _info_of(value["details"]))

    def _change(self, path: str, **arguments: Any) -> None:
        self._require("write", path)
        self._infos.pop(path, None)
        self._call("write_file", path, **{key: value for key, value in arguments.items() if value is not None})
        parent = posixpath.dirname(path)
        known = [info for info in self._known_infos().get(parent, ()) if info]
        if known:
            self._remember(parent, known[0])
        else:  # The write may have made folders.
            self._infos.clear()

    def _glob(self, path: str, pattern: str) -> dict[str, Info]:
        value = self._look("glob", path, pattern=pattern, details=True)
        if pattern == "*":
            self._protected = [place["path"] for place in value["skipped"] if place["reason"] == "PROTECTED"]
        if value["truncated"]:
            raise RuntimeError(f"{path!r} has too many entries to be listed; use tools.glob with a pattern")
        # By ``paths``, so that a policy which hides some of them hides them here too.
        details = value["details"]
        return {posixpath.basename(name): _info_of(details[name]) for name in value["paths"] if name in details}

    def _look(self, tool: str, path: str, **arguments: Any) -> Any:
        return self._call(tool, path, **arguments, **({"peek": True} if self._is_peeking else {}))

    def _call(self, tool: str, path: str, **arguments: Any) -> Any:
        self._require("read", path)
        return _value_of(tool, path, *self.call(tool, {"path": _name_of(path), **arguments}))

    def _require(self, access: str, path: str) -> None:
        if self.access == "none":
            raise NoWorkspace(
                f"{path.removeprefix(WORKSPACE + '/')!r} is out of reach: this program can use tools, and files in "
                "/tmp, which are lost when it ends. Read and write other files with tools"
            )
        if access == "write" and self.access != "write":
            raise failure(
                errno.EROFS, path, "The workspace is read-only; /tmp can be written, for the program's own use"
            )

    def _require_parent(self, path: str) -> None:
        """``write_file`` would make a missing folder, which ``open`` must not."""
        with contextlib.suppress(PermissionError), self.peeking():
            if not self.info(posixpath.dirname(path)).is_folder:
                raise failure(errno.ENOTDIR, path)

    def _peek(self, path: str) -> Info | None:
        """For a question of our own, whose refusal should not stop a write that policy allows."""
        try:
            with self.peeking():
                return self.find(path)
        except PermissionError:
            return None

    def _drafts_at(self, path: str) -> Iterator[Draft]:
        """With all that the program has written, so that it does not matter whether the collector has closed one."""
        for draft in [draft for draft in self.drafts if draft.path == path]:
            file = draft.outermost()
            if file is not None and draft.is_open:
                with contextlib.suppress(ValueError):  # It has been detached.
                    file.flush()
            yield draft

    def _store_drafts_at(self, path: str) -> None:
        for draft in self._drafts_at(path):
            self.store(draft)

    def _known_infos(self) -> dict[str, list[Info | None]]:
        if self._infos_activity != self.activity():
            self._infos_activity = self.activity()
            self._infos.clear()
        return self._infos

    def _remember(self, path: str, info: Info | None) -> None:
        self._known_infos()[path] = [info] * _USES_OF_AN_INFO

    def _on_collection(self, phase: str, details: object) -> None:
        self.is_collecting = phase == "start"


def _name_of(path: str) -> str:
    """What the tools call it."""
    return path[len(WORKSPACE) + 1 :] or "."


def _value_of(tool: str, path: str, succeeded: bool, outcome: Any) -> Any:
    """A call's value. Its failure is raised as the system would report it."""
    if succeeded:
        return outcome
    code, message = outcome
    if code == "NOT_FOUND":  # The tool's words follow the system's, and name a file that looks the same.
        words = os.strerror(errno.ENOENT)
        raise failure(errno.ENOENT, path, words + message.rpartition(words)[2] * (words in message))
    if code in _ERRNOS:
        raise failure(_ERRNOS[code], path)
    raise failure(_EXPLAINED_ERRNOS.get(code, errno.EACCES), path, f"{tool}: {message}")


def _bytes_of(value: dict[str, Any]) -> bytes:
    data: bytes = binascii.a2b_base64(value["text"]) if value["encoding"] == "base64" else value["text"].encode()
    return data


def _info_of(details: dict[str, Any]) -> Info:
    return Info(details["is_folder"], details["size"], details["modified"], details["mode"], details["is_link"])


def _as_text(data: bytes) -> tuple[str, str]:
    """Text crosses as itself, so that policy, approvers and the log can read it."""
    if b"\0" not in data:
        with contextlib.suppress(UnicodeDecodeError):
            return data.decode(), "utf-8"
    return binascii.b2a_base64(data, newline=False).decode(), "base64"
