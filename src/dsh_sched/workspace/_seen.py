"""What an agent has last seen of each file, so that it cannot replace what it has not seen.

A read notes the file's *version*, and so does a write, as the writer knows what it left. Replacing or removing a
file fails if it has a note and another version now. A file without a note may be replaced, unless the agent has
listed its folder and it was not there. An edit or an append replaces nothing, so it never fails for this, and keeps
a note current only if that was current before.

A note also has ``unread``, the first line that the agent has yet to see. It is set when a changed file is read only
in part, or when policy alters or withholds a read, and then the file cannot be replaced until it has been read to
its end as it is. Only the final result tells that, so a read is noted twice: by its body, and by `Seen.confirm`.
"""

import contextlib
import os
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import attrs

from dsh_sched import ToolError, ToolExecution

from ._host import find_note, latest_note, scopes_note, update_note
from ._root import ABSENT, Root, WorkspaceError


@attrs.frozen
class _Note:
    version: str
    was_read: bool = False
    unread: int | None = None
    is_withheld: bool = False  # Whether policy is the cause of ``unread``.
    is_screened: bool = False  # Whether `policies.redact` blanked a part of this version before the tool saw it.
    sent: str | None = None  # The digest of what the agent wrote, where SQLite stored that as other bytes.


class Seen:
    """For the length of one call. Only a workspace that can be written keeps its notes in the store."""

    def __init__(self, root: Root, execution: ToolExecution) -> None:
        self._root = root
        self._execution = execution

    def note_read(
        self, name: str, version: str, *, is_whole: bool = True, peek: bool = False, is_screened: bool = False
    ) -> None:
        """With ``peek`` the agent has not looked at what was read, so an earlier note stands."""

        def change(note: _Note | None) -> _Note:
            if note is None or (version == ABSENT and not peek):
                return _Note(version, was_read=version != ABSENT)
            if peek:
                return note
            unread = note.unread if version == note.version or (is_whole and note.unread is None) else 1
            return _Note(version, True, unread, note.is_withheld, sent=note.sent if version == note.version else None)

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
            return attrs.evolve(note, unread=unread, is_withheld=note.is_withheld and unread is not None)

        # This runs on the event loop, which should wait for the store only in the rare case that the note changes.
        note = self._latest(name)
        if change(note) != note:
            self._update(name, change)

    def retract(self, name: str, *, is_withheld: bool) -> None:
        """What was read has not reached the agent as it is."""
        note = self._latest(name)
        if note is None or (note.unread, note.is_withheld) != (1, is_withheld):
            self._update(name, lambda note: note and attrs.evolve(note, unread=1, is_withheld=is_withheld))

    def note_listing(self, folder: str, leaves: Iterable[str]) -> None:
        marks = " ".join(sorted(map(_mark_of, leaves)))
        update_note(self._execution, f"{self._key(folder)}/", lambda _: {"marks": marks}, stored=self._root.is_writable)

    def check(self, name: str, version: str) -> None:
        """Raise unless the agent may replace or remove this version of the file."""
        note = self._last_seen(name)
        if note is None:
            return
        if note.is_withheld or note.is_screened:
            problem = "policy hid a part of it when it was read; change it with edit_file"
        elif version == note.version:
            if note.unread is None:
                return
            problem = f"it has not been read to its end since it changed; read on from line {note.unread}"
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

    def has_written(self, name: str, sent: str, version: str) -> bool:
        """Whether this version of the file is what became of content with that digest."""
        note = self._last_seen(name)
        return note is not None and (note.sent, note.version) == (sent, version)

    def note_write(self, name: str, version: str, sent: str | None = None) -> None:
        """The agent has replaced or removed the file."""
        self._note_effect(
            name, lambda note: _Note(version, bool(note and note.was_read and version != ABSENT), sent=sent)
        )

    def note_change(self, name: str, before: str, after: str) -> None:
        """The agent has changed the file without needing to see it."""
        self._note_effect(
            name, lambda note: attrs.evolve(note, version=after, sent=None) if note and note.version == before else note
        )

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
