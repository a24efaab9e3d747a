"""``/workspace`` as it is stored: each access is a sub-call of ``read_file``, ``glob`` or ``write_file``.

The calls block. A large file is read as a `LargeContent`, and written in parts.
"""

import binascii
import contextlib
import contextvars
import errno
import hashlib
import os
import posixpath
from collections.abc import Callable, Container, Iterator
from typing import Any

from .drafts import PART_BYTES, WHOLE_BYTES, first_part
from .parts import LargeContent, Part
from .place import WORKSPACE, Content, Info, Place, digest, failure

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
_Infos = dict[str, list[Info | None]]  # Each is used once.
# These are a thread's own, since in a replay one may wait for its turn in the middle of an operation.
_is_peeking = contextvars.ContextVar("is_peeking", default=False)
_infos_apart: contextvars.ContextVar[_Infos | None] = contextvars.ContextVar("infos_apart", default=None)


class NoWorkspace(RuntimeError):
    """Not an `OSError`, which ``os.path.exists`` and ``glob`` would take to mean that there is no such file."""


class Overtaken(Exception):
    """While a thread waited for its turn to ask about a path, another has learnt the answer."""


class StoredFiles(Place):
    call: Callable[[str, dict[str, Any]], tuple[bool, Any]]
    request: Callable[..., tuple[bool, Any]]
    activity: Callable[[], int]
    # Whether this is the replay of what version 0.1.0 recorded, which must make the calls that that version made.
    is_first_version: Callable[[], bool]

    def __init__(self) -> None:
        self._protected: list[str] = []  # In the folder that was last listed.
        self._access: str | None = None
        self._digests: dict[str, Any] = {}  # Of each file that the program has read, as it has last seen or left it.
        self._infos: _Infos = {}
        self._shared: dict[str, Info] = {}  # What has been listed, and the folders that were found or made.
        self._infos_activity = 0

    def reset(self) -> None:
        """A program has ended. The next one of a session may have other tools, and finds the files anew."""
        self._access = None
        self._digests.clear()
        self._infos.clear()
        self._shared.clear()

    @property
    def access(self) -> str:
        """``"none"``, ``"read"`` or ``"write"``, by the tools that the program has."""
        if self._access is None:
            self._access = str(self.request("access")[1])
        return self._access

    @contextlib.contextmanager
    def peeking(self) -> Iterator[None]:
        before = _is_peeking.set(True)
        try:
            yield
        finally:
            _is_peeking.reset(before)

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """For one operation of compiled code, whose threads come in another order in a replay.

        Its calls must not depend on what others have happened to ask, so it shares with them only what was listed,
        which they cannot know before the listing, and folders, for which any one of them may ask on behalf of all.
        """
        before = _infos_apart.set(None if self.is_first_version() else {})
        try:
            yield
        finally:
            _infos_apart.reset(before)

    def is_shared(self, path: str) -> bool:
        return path in self._shared and _infos_apart.get() is not None

    def info(self, path: str) -> Info:
        self._require("read", path)
        if path == WORKSPACE:
            return Info(is_folder=True)
        remembered = self._known_infos().get(path)
        if remembered:
            found = remembered.pop()
        elif self.is_shared(path):
            found = self._shared[path]
        else:
            try:
                found = next(iter(self._glob(path, ".").values()), None)
            except Overtaken:
                found = self._shared[path]
            self._remember(path, found)
            if found and found.is_folder:
                self._shared[path] = found
        if found is None:
            raise failure(errno.ENOENT, path)
        return found

    def entries(self, path: str) -> dict[str, Info]:
        found = self._glob(path, "*")
        for name, info in found.items():
            self._remember(f"{path}/{name}", info)
            self._shared[f"{path}/{name}"] = info
        return found

    def hidden_in(self, folder: str, listed: Container[str]) -> list[str]:
        """The hidden names in a folder that has just been listed."""
        paths = (f"{WORKSPACE}/{name}" for name in self._protected)
        return [name for above, name in map(posixpath.split, paths) if above == folder and name not in listed]

    def check_movable(self, folder: str) -> None:
        for name in self._protected:
            raise failure(errno.EACCES, folder, f"The folder cannot be moved, as {name!r} is hidden or read-only")

    def read(self, path: str) -> tuple[bytes, Info]:
        content, info = self.look(path)
        return content.read_all(), info

    def look(self, path: str) -> tuple[Content, Info]:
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
        self._require("write", path)
        self._require_parent(path)
        self._write(path, content, mode=mode, modified=modified, expect=expect)

    def link(self, source: str, target: str, size: int) -> str | None:
        """Give a file a second name, as the first half of a move. Returns its digest, if it was read here."""
        data = self.read(source)[0] if size <= _SENT_WITH_A_MOVE else None
        self._require("write", target)
        self._require_parent(target)
        content, encoding = (None, None) if data is None else _as_text(data)
        known = self._digests.get(target)
        expect = known and known.hexdigest()
        self._change(target, content=content, encoding=encoding, expect=expect, source=_name_of(source))
        self._digests.pop(target, None)
        return None if data is None else digest(data)

    def set_info(self, path: str, *, mode: int | None = None, modified: float | None = None) -> None:
        self._change(path, action="set_details", mode=mode, modified=modified)

    def make_folder(self, path: str, *, parents: bool) -> None:
        if self._peek(path):  # Nobody is asked to approve a folder that is there already.
            raise failure(errno.EEXIST, path)
        if not parents:
            self._require_parent(path)
        self._change(path, action="make_folder")
        self._remember(path, Info(is_folder=True))
        self._shared[path] = Info(is_folder=True)

    def remove(self, path: str, *, expect: str | None = None) -> None:
        self._change(path, action="remove", expect=expect)
        self._digests.pop(path, None)

    def remove_folder(self, path: str) -> None:
        self._change(path, action="remove_folder")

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

    def _fetch(self, path: str, number: int) -> Part:
        value = _value_of("read_file", path, *self.request("part", _name_of(path), number))
        start, end = value.get("span", (0, 0))  # Without one, the file has shrunk, as its size will show.
        return Part(_bytes_of(value), start, end, _info_of(value["details"]))

    def _change(self, path: str, **arguments: Any) -> None:
        self._require("write", path)
        self._shared.pop(path, None)
        self._known_infos().pop(path, None)
        if _infos_apart.get() is not None:
            self._infos.clear()
        self._call("write_file", path, **{key: value for key, value in arguments.items() if value is not None})
        parent = posixpath.dirname(path)
        known = [info for info in self._known_infos().get(parent, ()) if info]
        if known:
            self._remember(parent, known[0])
        else:  # The write may have made folders.
            self._known_infos().clear()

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
        return self._call(tool, path, **arguments, **({"peek": True} if _is_peeking.get() else {}))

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

    def _known_infos(self) -> _Infos:
        if self._infos_activity != self.activity():
            self._infos_activity = self.activity()
            self._infos.clear()
            self._shared.clear()
        apart = _infos_apart.get()
        return self._infos if apart is None else apart

    def _remember(self, path: str, info: Info | None) -> None:
        self._known_infos()[path] = [info] * _USES_OF_AN_INFO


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
    """The text of a large file's part has come as bytes."""
    text = value["text"]
    if value["encoding"] == "base64":
        return binascii.a2b_base64(text)
    data: bytes = text.encode() if isinstance(text, str) else text
    return data


def _info_of(details: dict[str, Any]) -> Info:
    return Info(details["is_folder"], details["size"], details["modified"], details["mode"], details["is_link"])


def _as_text(data: bytes) -> tuple[str, str]:
    """Text crosses as itself, so that policy, approvers and the log can read it."""
    if b"\0" not in data:
        with contextlib.suppress(UnicodeDecodeError):
            return data.decode(), "utf-8"
    return binascii.b2a_base64(data, newline=False).decode(), "base64"
