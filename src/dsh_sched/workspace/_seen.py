"""What an agent has last seen of each file, so that it cannot replace what it has not seen.

A read notes the file's *version*, and so does a write, as the writer knows what it left. Replacing or removing a
file fails if it has a note and another version now. A file without a note may be replaced, unless the agent has
listed its folder and it was not there, or it has changed since somebody was asked to approve the call. An edit or an
append replaces nothing, so it never fails for this, and keeps a note current only if that was current before.

A note also has ``unread``, the first line that the agent has yet to see. It is set when a changed file is read only
in part, or when policy alters or withholds a read, and then the file cannot be replaced until it has been read to
its end as it is. Only the final result tells that, so a read is noted twice: by its body, and by `Seen.confirm`.

An agent has two memories, its model's and its session's variables, and a read refreshes only one of them or, if a
lone program makes it, neither. So a note also has the version that each memory holds. A model's write needs its own
to be current. A program's write may come from either, and needs both, unless that very program has read the file.
The agent's own changes carry a current memory along. A program that fails may be undone, so it refreshes nothing.
"""

import contextlib
import os
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import attrs

from dsh_sched import ToolError, ToolExecution

from . import _host
from ._files import ABSENT, WorkspaceError
from ._host import find_note, latest_note, scopes_note, update_note
from ._root import Root

_NO_VERSION = "altered"  # What a memory holds if a read did not reach it as it was.


@attrs.frozen
class _Note:
    version: str
    was_read: bool = False
    unread: int | None = None
    is_withheld: bool = False  # Whether policy is the cause of ``unread``.
    is_screened: bool = False  # Whether `policies.redact` blanked a part of this version before the tool saw it.
    sent: str | None = None  # The digest of what the agent wrote, where SQLite stored that as other bytes.
    model_has: str | None = None  # The version in the model's memory, if it has one.
    session_has: str | None = None  # The version in the session's variables, if they may have one.
    reader: str | None = None  # The program that last read the file.

    def moved_on(self, version: str) -> "_Note":
        """The note once the agent itself has changed the file."""
        model_has, session_has = (version if had == self.version else had for had in (self.model_has, self.session_has))
        return attrs.evolve(self, version=version, model_has=model_has, session_has=session_has, sent=None)


class Seen:
    """For the length of one call. Only a workspace that can be written keeps its notes in the store."""

    def __init__(self, root: Root, execution: ToolExecution) -> None:
        self._root = root
        self._execution = execution
        self._program = _host.caller_key(execution)
        self._is_session = self._program is not None and _host.is_in_session(execution)

    def note_read(
        self, name: str, version: str, *, is_whole: bool = True, peek: bool = False, is_screened: bool = False
    ) -> None:
        """With ``peek`` the agent has not looked at what was read, so an earlier note stands."""

        def change(note: _Note | None) -> _Note:
            if peek:
                return note or _Note(version, was_read=version != ABSENT)
            before = note or _Note(version)
            read = _Note(version, version != ABSENT, model_has=before.model_has, session_has=before.session_has)
            if version != ABSENT:
                is_behind = before.unread is None and self._held(before) not in (None, version)
                is_known = version == before.version and not is_behind
                unread = before.unread if is_known or (is_whole and before.unread is None) else 1
                sent = before.sent if version == before.version else None
                read = attrs.evolve(read, unread=unread, is_withheld=before.is_withheld, sent=sent)
            return self._taken_in(name, attrs.evolve(read, reader=self._program))

        def change_and_mark(note: _Note | None) -> _Note:
            was_screened = note is not None and note.is_screened and note.version == version and not is_whole
            changed = change(note)
            return (
                attrs.evolve(changed, is_screened=is_screened or was_screened) if is_screened or not peek else changed
            )

        self._update(name, change_and_mark)

    def confirm(self, name: str, first: int, following: int | None) -> None:
        """The lines from ``first`` up to ``following``, or to the end, have reached the agent as they are."""

        def change(note: _Note | None) -> _Note | None:
            if note is None or note.unread is None or first > note.unread:
                return note
            unread = following and max(following, note.unread)
            is_withheld = note.is_withheld and unread is not None
            return self._taken_in(name, attrs.evolve(note, unread=unread, is_withheld=is_withheld))

        note = self._latest(name)
        if note is not None and note.unread is not None:
            self._update_off_loop(name, change)

    def retract(self, name: str, *, is_withheld: bool) -> None:
        """What was read has not reached the agent as it is."""
        self._update_off_loop(
            name,
            lambda note: note and self._holding(attrs.evolve(note, unread=1, is_withheld=is_withheld), _NO_VERSION),
        )

    def note_listing(self, folder: str, leaves: Iterable[str]) -> None:
        marks = " ".join(sorted(map(_mark_of, leaves)))
        update_note(self._execution, f"{self._key(folder)}/", lambda _: {"marks": marks}, stored=self._root.is_writable)

    def check(self, name: str, version: str) -> None:
        """Raise unless the agent may replace or remove this version of the file."""
        note = self._last_seen(name)
        if note is None:
            asked_at = _host.asked_at(self._execution)
            if version == ABSENT or asked_at is None or self._root.status(name).st_ctime <= asked_at:
                return
            problem = "it was made or changed while this call waited for approval; read it first"
        elif note.is_withheld or note.is_screened:
            problem = "policy hid a part of it when it was read; change it with edit_file"
        elif version == note.version:
            if note.unread is not None:
                problem = f"it has not been read to its end since it changed; read on from line {note.unread}"
            elif version == ABSENT or self._is_remembered(note):
                return
            elif self._program is None:
                problem = "it has changed since, and only a program has read that; read it again with read_file"
            else:
                problem = "it has changed since; read it again in the program that writes it"
        elif version == ABSENT:
            if not note.was_read:  # The agent only ever wrote it, and nothing is there to lose.
                return
            problem = "it has been removed since; try to read it, and then write it anew if that is still right"
        elif note.version == ABSENT:
            problem = "it has been made since it was found missing; read it first"
        else:
            problem = "it has changed since; read it again first"
        raise WorkspaceError(f"{name!r} is not as you last saw it, and was left as it is: {problem}", code="CHANGED")

    def was_altered(self, name: str) -> bool:
        """Whether policy hid a part of the file when any call of this agent last read it."""
        note = _note_of(scopes_note(self._execution, self._key(name)))
        return note is not None and (note.is_withheld or note.is_screened)

    def mismatch(self, name: str) -> WorkspaceError:
        """The error for a file that differs from the content which the caller says that it has read."""
        cause = "policy hid a part of it" if self.was_altered(name) else "it has changed since"
        return WorkspaceError(f"{name!r} is not as it was read, and was left as it is: {cause}", code="CHANGED")

    def has_written(self, name: str, sent: str, version: str) -> bool:
        """Whether this version of the file is what became of content with that digest."""
        note = self._last_seen(name)
        return note is not None and (note.sent, note.version) == (sent, version)

    def note_write(self, name: str, version: str, sent: str | None = None) -> None:
        """The agent has replaced or removed the file."""

        def change(note: _Note | None) -> _Note:
            moved = note.moved_on(version) if note else _Note(version)
            was_read = moved.was_read and version != ABSENT
            written = attrs.evolve(
                moved, was_read=was_read, unread=None, is_withheld=False, is_screened=False, sent=sent
            )
            return self._taken_in(name, attrs.evolve(written, reader=self._program))

        self._note_effect(name, change)

    def note_change(self, name: str, before: str, after: str) -> None:
        """The agent has changed the file without needing to see it."""
        self._note_effect(name, lambda note: note.moved_on(after) if note and note.version == before else note)

    def _held(self, note: _Note) -> str | None:
        """The version in the memory that this call's reads go to."""
        return note.model_has if self._program is None else note.session_has if self._is_session else None

    def _holding(self, note: _Note, version: str) -> _Note:
        if self._program is None:
            return attrs.evolve(note, model_has=version)
        return attrs.evolve(note, session_has=version) if self._is_session else note

    def _taken_in(self, name: str, note: _Note) -> _Note:
        """The note once the caller's memory has its version. A session's old one goes only if the program succeeds."""
        program = self._execution.parent
        if note.unread is not None:
            return note
        if program is None or not self._is_session or note.session_has in (None, note.version):
            return self._holding(note, note.version)

        def keep() -> None:
            if _host.has_succeeded(program):
                self._note_effect(name, lambda last: last and self._holding(last, last.version))

        _host.before_result(program, keep)
        return note

    def _is_remembered(self, note: _Note) -> bool:
        """Whether all that the caller's new content may come from has the note's version."""
        if self._program is None:
            return (note.model_has or note.session_has) in (None, note.version)
        held = {note.model_has, note.session_has if self._is_session else None}
        return note.reader == self._program or held <= {None, note.version}

    def _update_off_loop(self, name: str, change: Callable[[_Note | None], _Note | None]) -> None:
        """For code that runs on the event loop, which must never wait for the store."""
        _host.before_result(self._execution.token, lambda: self._update(name, change))

    def _note_effect(self, name: str, change: Callable[[_Note | None], _Note | None]) -> None:
        """The effect stands even if the store fails now. The stale note can then only refuse a later write."""
        with contextlib.suppress(ToolError):
            self._update(name, change)

    def _last_seen(self, name: str) -> _Note | None:
        """A listing that lacks the file counts unless the caller is as sure to have seen the file itself."""
        folder, leaf = os.path.split(name)
        level, fields = find_note(self._execution, self._key(name), stored=self._root.is_writable)
        if fields is not None and level == 0:
            return _Note(**fields)
        listing_level, listing = find_note(self._execution, f"{self._key(folder)}/", stored=self._root.is_writable)
        if listing and _mark_of(leaf) not in listing["marks"] and (fields is None or listing_level < level):
            return _Note(ABSENT)
        return _note_of(fields)

    def _latest(self, name: str) -> _Note | None:
        return _note_of(latest_note(self._execution, self._key(name)))

    def _update(self, name: str, change: Callable[[_Note | None], _Note | None]) -> None:
        def change_json(fields: Any) -> Any:
            before = _note_of(fields)
            note = change(before)
            return fields if note is None or note is before else attrs.asdict(note)

        update_note(self._execution, self._key(name), change_json, stored=self._root.is_writable)

    def _key(self, name: str) -> str:
        """It is absolute, so that workspaces which overlap agree on it."""
        return os.path.normpath(os.path.join(self._root.path, name))


def _note_of(fields: Any) -> _Note | None:
    return None if fields is None else _Note(**fields)


def _mark_of(leaf: str) -> str:
    return f"{zlib.crc32(os.fsencode(leaf)):08x}"
