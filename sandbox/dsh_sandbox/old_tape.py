"""Replays the tapes that version 0.1.0 stored.

That format counts every reading, sleep and poll of a program as one observation, and a note's position is the count
so far. It has no note for a timeout: a poll without ``"replies"`` ran out. A replay that counts differently would
therefore take a wait that was answered for one that timed out. So this reader lets no difference pass. The count must
be the recorded one at each act and at the end, each reply must fall on a poll, and the clock must bear out each long
wait. The host gives it nothing past the last act of an unfinished program, so every timeout has a check still to come.
"""

import collections
from collections.abc import Callable
from typing import Any, NoReturn

from .wire import ACT, END

REPLIES = "replies"
_LONG_WAIT_SECONDS = 1  # The kernel lets such a wait run a millisecond over, which the next reading would note.


class OldTape:
    def __init__(
        self, notes: list[list[Any]], apply: Callable[[str, Any], None], diverge: Callable[[], NoReturn]
    ) -> None:
        self._apply = apply
        self._diverge = diverge
        self._notes = collections.deque(note for note in notes if note[1] not in (ACT, END))
        self._checks = collections.deque((count, kind) for count, kind, _ in notes if kind in (ACT, END))
        self._count = 0
        self._replies = 0
        self._recall()

    def observe(self) -> None:
        """Count a reading or a sleep."""
        if self.poll(0):
            self._diverge()

    def poll(self, timeout: float | None) -> int:
        """How many replies to take. With none, the timeout has run out."""
        self._recall()
        replies, self._replies = self._replies, 0
        self._count += 1
        if self._count > self._checks[0][0]:
            self._diverge()
        if not replies and (timeout is None or (timeout >= _LONG_WAIT_SECONDS and self._is_reply_next())):
            self._diverge()
        return replies

    def reach(self, kind: str) -> bool:
        """The program has come to an act, or to its end. Returns whether that is the last on this tape."""
        if self._checks.popleft() != (self._count, kind):
            self._diverge()
        return not self._checks

    def _is_reply_next(self) -> bool:
        """Whether the next thing known is a reply, with no act before it and no time gone by."""
        return bool(self._notes) and self._notes[0][1] == REPLIES and self._notes[0][0] < self._checks[0][0]

    def _recall(self) -> None:
        while self._notes and self._notes[0][0] <= self._count:
            _, kind, value = self._notes.popleft()
            if kind == REPLIES:
                self._replies = value
            else:
                self._apply(kind, value)
