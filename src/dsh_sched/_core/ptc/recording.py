"""A program's record, and the gate that keeps a replay from acting too soon. No I/O.

The record is a list of JSON entries, in the order in which the host came to know them:

    ["notes", horizon, notes]            a stretch of the child's tape
    ["call", number, name, digest]       the digest is of the arguments
    ["cancel", number]
    ["reply", number, succeeded, outcome]

Every entry follows from those before it, so any prefix is a record too. To replay one, the child gets the tape and
all the replies at once. Its calls and cancellations must then be the recorded ones, in order. Until the last of
them has come the gate is shut: a call that has its reply goes no further, and one that has none is held.
"""

import collections
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from dsh_sandbox.wire import WALL, Past, encoded

from .frames import Called, Cancelled, Failed, Frame, Noted, ProtocolError, Waiting
from .outcome import is_survivable

Entry: TypeAlias = Sequence[Any]

_MAX_NOTED_BYTES = 64 * 2**20  # An hour of reading the clock without pause.
DIVERGED = Failed("diverged", "")
_ENTRY_BYTES = 100  # About what an entry takes, apart from its notes or its value.


def digest_of(value: object) -> str:
    return hashlib.sha256(encoded(value)).hexdigest()[:32]


class Recording:
    """One attempt at a program. ``past`` is what earlier attempts recorded, with the value of every reply.

    ``is_complete`` says that the program has run to its end before, so that anything new is a divergence.
    """

    def __init__(
        self, past: Sequence[Entry], append: Callable[[Entry, int], None], *, is_complete: bool = False
    ) -> None:
        self._append = append
        self._is_complete = is_complete
        self._is_replay = is_complete or bool(past)
        self._horizon = 0
        self._notes: list[Any] = []
        self._noted_bytes = 0
        self._expected: collections.deque[tuple[Any, ...]] = collections.deque()
        self._held: list[Called | Cancelled] = []
        self.replies: list[Entry] = []
        for entry in past:
            if entry[0] == "notes":
                self._horizon = entry[1]
                self._notes += entry[2]
            elif entry[0] == "reply":
                self.replies.append(entry[1:])
            else:
                self._expected.append(tuple(entry))
        self._answered = {reply[0] for reply in self.replies}
        self._replies_sent = len(self.replies)

    @property
    def tape(self) -> Past | None:
        return (self._horizon, self._notes) if self._is_replay else None

    @property
    def earlier_attempts(self) -> int:
        """How many budgets the work to be replayed may have taken. Each new process notes the time of day."""
        return max(1, sum(kind == WALL for _, kind, _ in self._notes)) if self._is_replay else 0

    @property
    def is_gate_shut(self) -> bool:
        return bool(self._expected)

    def replied(self, number: int, succeeded: bool, outcome: object, size: int) -> None:
        """Call it before the reply is sent."""
        self._replies_sent += 1
        self._append(("reply", number, succeeded, outcome), size + _ENTRY_BYTES)

    def has_every_reply(self, frame: Waiting) -> bool:
        return frame.replies_taken == self._replies_sent

    def screen(self, frames: Iterable[Frame], on_answered: Callable[[int], None]) -> Iterator[Frame]:
        """Record the child's frames, and give those that are to be acted on now."""
        for frame in frames:
            if isinstance(frame, (Called, Cancelled)):
                yield from self._screen_act(frame, on_answered)
            elif isinstance(frame, Noted):
                if self._expected or self._is_complete:  # The child's tape has run out.
                    yield DIVERGED
                else:
                    self._note(frame)
            elif self._expected and is_survivable(frame):  # It has run to its end.
                yield DIVERGED
            else:
                yield frame

    def _screen_act(self, frame: Called | Cancelled, on_answered: Callable[[int], None]) -> Iterator[Frame]:
        entry: tuple[Any, ...] = ("cancel", frame.number)
        if isinstance(frame, Called):
            entry = ("call", frame.number, frame.name, digest_of(frame.arguments))
            if self._expected and entry != self._expected[0] and frame.name in ("read_file", "glob"):
                # A record from 0.1.0 lacks ``peek``, which the file layer adds and which changes no reply.
                earlier = {key: value for key, value in frame.arguments.items() if key != "peek"}
                entry = ("call", frame.number, frame.name, digest_of(earlier))
        if not (self._expected or self._is_complete):
            self._append(entry, _ENTRY_BYTES)
            yield frame
        elif not self._expected or entry != self._expected[0]:
            yield DIVERGED
        else:
            self._expected.popleft()
            if frame.number not in self._answered:
                self._held.append(frame)
            elif isinstance(frame, Called):
                on_answered(frame.number)
            if not (self._expected or self._is_complete):
                yield from self._held

    def _note(self, frame: Noted) -> None:
        self._noted_bytes += frame.size + _ENTRY_BYTES
        if self._noted_bytes > _MAX_NOTED_BYTES:
            raise ProtocolError(f"the notes are past the limit of {_MAX_NOTED_BYTES:,} bytes")
        self._append(("notes", frame.horizon, frame.notes), frame.size + _ENTRY_BYTES)


def is_entry(entry: object) -> bool:
    """Whether something from a store has the form of an entry with all its values."""
    match entry:
        case ["notes", int(), list(notes)]:
            return all(isinstance(note, list) and len(note) == 3 for note in notes)
        case ["call", int(), str(), str()] | ["cancel", int()] | ["reply", int(), bool(), _]:
            return True
    return False
