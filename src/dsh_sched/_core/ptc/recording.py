"""A program's record, and the gate that keeps a replay from acting too soon. No I/O.

The record is a list of JSON entries, in the order in which the host came to know them:

    ["attempt", deployment]              in a durable run, before all else that one process adds
    ["tape", notes]                      a stretch of the child's tape
    ["notes", horizon, notes]            the same as version 0.1.0 stored it, up to ``horizon`` observations
    ["call", number, name, digest]       the digest is of the arguments
    ["cancel", number]
    ["part", path, number, digest]       a read that is too large to be kept, as in `large_reads`
    ["reply", number, succeeded, outcome]

Every entry follows from those before it, so any prefix is a record too. To replay one, the child gets the tape and
all the replies. Its calls and cancellations, the *acts*, must then be the recorded ones, in order. Until the last of
them has come the gate is shut: a call that has its reply goes no further, and one that has none is held.

Nothing outside an unfinished program has seen what it did after its last act, and no act could show that a replay of
that part had gone astray. So the notes of that part are left out, and the program lives through it again.
"""

import collections
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from dsh_sandbox.wire import ACT, END, LENGTH, WALL, Past, digest_of_call, encoded, host_frame

from .frames import Called, Cancelled, Failed, Frame, Noted, ProtocolError, Waiting
from .outcome import is_survivable

Entry: TypeAlias = Sequence[Any]

_MAX_NOTED_BYTES = 64 * 2**20  # An hour of reading the clock without pause.
_FILE_TOOLS = ("read_file", "glob", "write_file")
DIVERGED = Failed("diverged", "")
_ENTRY_BYTES = 100  # About what an entry takes, apart from its notes.


def digest_of(value: object) -> str:
    return hashlib.sha256(encoded(value)).hexdigest()[:32]


class Recording:
    """One attempt at a program. ``past`` is what earlier attempts recorded, with the value of every reply.

    A reply may also be ``("reply", number, the child's message as JSON)``. ``is_complete`` says that the program has
    run to its end before, so that anything new is a divergence.
    """

    def __init__(self, past: Iterable[Entry], append: Callable[[Entry], None], *, is_complete: bool = False) -> None:
        self._append = append
        self._is_complete = is_complete
        self._noted_bytes = 0
        self._expected: collections.deque[tuple[Any, ...]] = collections.deque()
        self._held: list[Called | Cancelled] = []
        self._replies: collections.deque[Entry] = collections.deque()
        self._parts: dict[tuple[str, int], collections.deque[str]] = {}  # The digests that a replay has yet to meet.
        self.tape: Past | None = None
        self.earlier_attempts = 0  # How many budgets the work to be replayed may have taken.
        if past or is_complete:
            self._read(past)
        self._answered = {reply[1] for reply in self._replies}
        self._replies_sent = len(self._replies)

    def _read(self, past: Iterable[Entry]) -> None:
        old_notes: list[Any] = []
        notes: list[Any] = []
        since_last_act: list[Any] = []
        parts_since_last_act: list[Entry] = []
        horizon, is_old = 0, False

        def reach(kind: str) -> None:
            (old_notes if is_old else notes).extend([*since_last_act, (horizon if is_old else 0, kind, 0)])
            since_last_act.clear()
            for _, path, number, digest in parts_since_last_act:
                self._parts.setdefault((path, number), collections.deque()).append(digest)
            parts_since_last_act.clear()

        for entry in past:
            if entry[0] == "attempt":
                self.earlier_attempts += 1
                since_last_act.clear()
                parts_since_last_act.clear()
                is_old = False
            elif entry[0] == "part":
                parts_since_last_act.append(entry)
            elif entry[0] == "tape":
                since_last_act += entry[1]
            elif entry[0] == "notes":
                horizon, is_old = entry[1], True
                old_notes += notes  # Acts that came before any observation.
                notes.clear()
                since_last_act += entry[2]
                self.earlier_attempts += sum(note[1] == WALL for note in entry[2])  # Each process noted the time.
            elif entry[0] == "reply":
                self._replies.append(entry)
            else:
                self._expected.append(tuple(entry))
                reach(ACT)
        if self._is_complete:
            reach(END)
        if old_notes or notes:
            calls = [(act[1], act[3]) for act in self._expected if act[0] == "call" and act[2] in _FILE_TOOLS]
            self.tape = Past(old_notes=old_notes, notes=notes, replies=len(self._replies), file_calls=calls)
        self.earlier_attempts = max(self.earlier_attempts, 1) if self.tape else 0

    @property
    def is_gate_shut(self) -> bool:
        return bool(self._expected)

    @property
    def has_replies_to_send(self) -> bool:
        return bool(self._replies)

    def take_reply_frames(self, about_bytes: float) -> bytes:
        """The next of the recorded replies, for the child."""
        frames = bytearray()
        while self._replies and len(frames) < about_bytes:
            _, *reply = self._replies.popleft()
            frames += host_frame(*reply) if len(reply) == 3 else LENGTH.pack(len(reply[1])) + reply[1]
        return bytes(frames)

    def replied(self, number: int, succeeded: bool, outcome: object) -> None:
        """Call it before the reply is sent."""
        self._replies_sent += 1
        self._append(("reply", number, succeeded, outcome))

    def takes_part(self, path: str, number: int, digest: str) -> bool:
        """Record a large read. In a replay, say whether it gave what it did before."""
        if not (self._expected or self._is_complete):
            self._count_noted(len(encoded(path)))
            self._append(("part", path, number, digest))
            return True
        digests = self._parts.get((path, number))
        # The last stays, since a library's threads need not ask for a part as often as they did.
        return digests is not None and digest == (digests.popleft() if len(digests) > 1 else digests[0])

    def has_every_reply(self, frame: Waiting) -> bool:
        return frame.replies_taken == self._replies_sent

    def screen(self, frames: Iterable[Frame], on_answered: Callable[[int], None]) -> Iterator[Frame]:
        """Record the child's frames, and give those that are to be acted on now."""
        for frame in frames:
            if isinstance(frame, (Called, Cancelled)):
                yield from self._screen_act(frame, on_answered)
            elif isinstance(frame, Noted):
                if self._expected or self._is_complete:  # The child takes itself for live.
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
            entry = ("call", frame.number, frame.name, digest_of_call(frame.name, frame.arguments))
            if self._expected and entry != self._expected[0] and frame.name in _FILE_TOOLS:
                # A record from 0.1.0 lacks ``peek``, which the file layer adds and which changes no reply.
                # Its digests cover the bytes of binary files too.
                earlier = {key: value for key, value in frame.arguments.items() if key != "peek"}
                entry = ("call", frame.number, frame.name, digest_of(earlier))
        if not (self._expected or self._is_complete):
            self._append(entry)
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
        self._count_noted(frame.size)
        self._append(("tape", frame.notes))

    def _count_noted(self, size: int) -> None:
        self._noted_bytes += size + _ENTRY_BYTES
        if self._noted_bytes > _MAX_NOTED_BYTES:
            raise ProtocolError(f"the notes are past the limit of {_MAX_NOTED_BYTES:,} bytes")


def is_entry(entry: object) -> bool:
    """Whether something from a store has the form of an entry with all its values."""
    match entry:
        case ["tape", list(notes)] | ["notes", int(), list(notes)]:
            return all(isinstance(note, list) and len(note) == 3 for note in notes)
        case ["attempt", dict()] | ["call", int(), str(), str()] | ["cancel", int()] | ["reply", int(), bool(), _]:
            return True
        case ["part", str(), int(), str()]:
            return True
    return False
