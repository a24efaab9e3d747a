"""What a program observes of the world, noted so that another process can be made to observe the same.

A program is a function of its *events* and its *readings*. An event is a turn of the loop at which replies were
taken or timers fired, or an *act*: a call or a cancellation, which the host hears of. A reading is a look at a clock.
A note is ``[position, kind, value]``, and its position is counted from the last event:

    [1, "wait", [2007, 2, 14]]      the loop was idle until 2,007 ms, took two replies, and fired timer 14
    [5, "poll", [2007, 1]]          the loop was busy, and its fifth turn took a reply
    [position, "clock", 2003]       at this reading, the clock had moved on to 2,003 ms

The notes go to the host ahead of each act, and the host puts a note for each act among those that it gives back.
A replay must meet the same events in the same order, or it has diverged. So a timer fires only where a note names
it, whatever the clock says.

Another version of a module may take more or fewer readings. So a reading's position counts the program's own and
asyncio's in its high bits, and those that modules have taken since in its low bits. What the modules' readings add to
the clock is noted as *drift*. The program's own readings are then the recorded ones whatever modules do. A module's
reading may get the time of its neighbour, so if the clock jumped between two, their number is noted and must match.

After its last recorded act a replay is *live*: it reads the world and takes notes. The replay of a session's
finished program never is.

The clock moves in whole milliseconds, and by a microsecond at each reading. It is never behind a sleep or a timer
that has run out, and it stands still between two processes, except between two programs of a session.
"""

import collections
import gc
import math
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from . import clocks, entropy
from .old_tape import OldTape
from .timers import Timer, Timers
from .wire import ACT, CLOCK, CPU, DRIFT, END, POLL, READINGS, SEED, STREAM, WAIT, WALL, Past

_MS = 1_000_000
_READING_NS = 1_000
_SLACK_NS = 100 * _MS  # How far a replay's reading may be from the recorded one, if it takes more or fewer.
_WALL_DRIFT_NS = 1_000 * _MS  # Past this, someone has set the machine's clock.
_LONGEST_WAIT_SECONDS = 86_400.0
_NOTES_IN_A_FRAME = 1_000
_OWN_READING = 2**20  # In a position.
_DRIFT_IS_NOTED_UP_TO = 32 * _OWN_READING  # Or a busy loop would take a note at each reading.

_Note = list[Any]


class Tape:
    """``send`` queues a frame. ``on_live`` is called when a replay is over."""

    def __init__(
        self,
        fixed_seed: int | None,
        send: Callable[..., None],
        on_live: Callable[[], None],
        on_diverged: Callable[[], NoReturn],
    ) -> None:
        self._fixed_seed = fixed_seed
        self._send = send
        self._on_live = on_live
        self.diverge = on_diverged
        self.old: OldTape | None = None  # The part of the past that is in the first format, until it is replayed.
        self.recorded_replies = 0  # The host sends this many ahead.
        self._is_live = False
        self._is_seeded = False
        self._is_collecting = False
        self._notes: list[tuple[int, str, object]] = []
        # In a replay: each event to come, after the notes of the readings that lead up to it.
        self._past: collections.deque[tuple[collections.deque[_Note], _Note]] = collections.deque()
        self._count_from_here()
        self._drift_ns = 0  # What modules' readings have added to the clock since the program's own last one.
        self._now_ns = 1_000 * _MS
        self._cpu_ns = 0
        self._wall_offset_ns = 0
        self._real_offset_ns = 0
        self._cpu_offset_ns = 0
        clocks.pin(self)
        gc.callbacks.append(self._on_collection)

    def begin(self, past: Past | None) -> None:
        """Start on a program: afresh, or with what earlier processes noted."""
        self._count_from_here()
        self.recorded_replies = 0
        if past is None:
            if not self._is_live:
                self._go_live(count_the_gap=self._is_seeded)
            return
        self._is_live = False
        self.recorded_replies = past["replies"]
        of_readings: collections.deque[_Note] = collections.deque()
        for note in past["notes"]:
            if note[1] in (WAIT, POLL, ACT, END):
                self._past.append((of_readings, note))
                of_readings = collections.deque()
            else:
                of_readings.append(note)
        if past["old_notes"]:
            self.old = OldTape(past["old_notes"], self._apply_old, self.diverge)
        else:
            self._start_stretch()

    def act(self) -> None:
        """The program is about to send a call or a cancellation."""
        self._reach(ACT)
        self._start_stretch()

    def end(self) -> None:
        self._reach(END)

    def seed(self, seed: str) -> None:
        self._apply(SEED, seed)

    def forget_process(self) -> None:
        """For a copy of the process, which has a CPU clock of its own and must not draw what the original does."""
        self._is_live = False

    # The loop.

    def turn(self, is_idle: bool, timers: Timers, wait: Callable[[float | None], int]) -> tuple[int, list[Timer]]:
        """How many replies to take, and which timers to fire. ``wait`` counts the replies that come within a time."""
        self._turns += 1
        if self._is_live:
            replies, now_ns = self._wait(is_idle, timers.first_deadline(), wait)
            due = timers.take_due(now_ns / 1e9)
            if not (replies or due):
                return 0, due
            self._note_readings()
            milliseconds = now_ns // _MS
            serials = [timer.serial for timer in due]
            self._keep(self._turns, WAIT if is_idle else POLL, [milliseconds, replies, *serials])
            self._apply(CLOCK, milliseconds)
        else:
            position, kind, _ = self._past[0][1]
            if not (is_idle or (kind == POLL and position <= self._turns)):
                return 0, []
            milliseconds, replies, *serials = self._recall_event(WAIT, POLL)
            self._apply(CLOCK, milliseconds)
            latest = (self._now_ns + _SLACK_NS) / 1e9
            due = [timers.take(serial, latest) or self.diverge() for serial in serials]
        for timer in due:
            self._now_ns = max(self._now_ns, math.ceil(max(0, timer.when()) * 1e9))
        self._start_stretch()
        return replies, due

    def old_poll(self, timeout: float | None) -> int:
        """In place of `turn`, for as long as there is an `old` part."""
        assert self.old is not None
        replies = self.old.poll(timeout)
        if not replies:
            self._now_ns += int((timeout or 0) * 1e9)
        return replies

    def _wait(self, is_idle: bool, deadline: float, wait: Callable[[float | None], int]) -> tuple[int, int]:
        """The number of replies, and the time in nanoseconds."""
        while True:
            timeout = None if is_idle else 0.0
            if is_idle and deadline != math.inf:
                timeout = min(max(0, deadline - self._real_now_ns() / 1e9), _LONGEST_WAIT_SECONDS)
            replies = wait(timeout)
            now_ns = self._real_now_ns()
            if replies or not (is_idle and deadline > now_ns / 1e9):
                return replies, now_ns

    # The clocks.

    def sleep(self, seconds: float, /) -> None:
        if not seconds >= 0 or self._is_collecting:
            clocks.REAL["sleep"](seconds)  # Raises, if the length is wrong.
            return
        if self.old is not None:
            self.old.observe()
        elif self._is_live:
            clocks.REAL["sleep"](seconds)
        self._now_ns += int(seconds * 1e9)

    def monotonic_ns(self) -> int:
        return self._read(self._look_at_clock)

    def time_ns(self) -> int:
        return self._read(self._look_at_wall) + self._wall_offset_ns

    def process_time_ns(self) -> int:
        self._read(self._look_at_cpu)
        return self._cpu_ns

    def sqlite_time_ns(self) -> int:
        """The first format did not count SQLite's readings."""
        return self.time_ns() if self.old is None else self._now_ns + self._wall_offset_ns

    def _read(self, look: Callable[[], None]) -> int:
        # Finalizers run when the collector pleases, and some log. What they read is not counted.
        if self._is_collecting:
            pass
        elif self.old is not None:
            self.old.observe()
            self._now_ns += _READING_NS
        elif _is_modules_reading():
            self._count_reading(1, self._position + 1, look)
            self._drift_ns += _READING_NS
        else:
            self._count_reading(0, (self._position // _OWN_READING + 1) * _OWN_READING, look)
            if self._position > _DRIFT_IS_NOTED_UP_TO:
                self._now_ns += self._drift_ns
            elif self._is_live and self._drift_ns:
                self._note(DRIFT, self._drift_ns)
            self._now_ns += _READING_NS
            self._drift_ns = 0
        return self._now_ns + self._drift_ns

    def _count_reading(self, whose: int, position: int, look: Callable[[], None]) -> None:
        self._readings[whose] += 1
        self._position = position
        if self._is_live:
            look()
        else:
            self._recall_readings()

    def _real_now_ns(self) -> int:
        real_ns: int = clocks.REAL["monotonic_ns"]() + self._real_offset_ns
        return max(real_ns, self._now_ns)

    def _look_at_clock(self) -> None:
        milliseconds = (clocks.REAL["monotonic_ns"]() + self._real_offset_ns) // _MS
        if milliseconds * _MS > self._now_ns + self._drift_ns:
            self._note_jump(milliseconds * _MS - self._now_ns)
            self._note(CLOCK, milliseconds)

    def _look_at_wall(self) -> None:
        self._look_at_clock()
        offset_ns = clocks.REAL["time_ns"]() - self._now_ns
        if abs(offset_ns - self._wall_offset_ns) > _WALL_DRIFT_NS:
            self._note_jump(_WALL_DRIFT_NS)
            self._note(WALL, offset_ns // _MS)

    def _look_at_cpu(self) -> None:
        milliseconds = (clocks.REAL["process_time_ns"]() + self._cpu_offset_ns) // _MS
        if milliseconds * _MS > self._cpu_ns:
            self._note_jump(milliseconds * _MS - self._cpu_ns)
            self._note(CPU, milliseconds)

    def _note_jump(self, nanoseconds: int) -> None:
        own, of_modules = divmod(self._position, _OWN_READING)
        if (of_modules or own) > 1:  # What the first of a row of readings sees, all of them see.
            self._jumped_ns[of_modules > 0] += nanoseconds

    def _on_collection(self, phase: str, info: object) -> None:
        self._is_collecting = phase == "start"

    # From one event to the next.

    def _reach(self, kind: str) -> None:
        """The program has come to an act, or to its end."""
        if self.old is not None:
            if self.old.reach(kind):
                self.old = None
        elif self._is_live:
            self._note_readings()
            self._send_notes()
        else:
            self._recall_event(kind)

    def _count_from_here(self) -> None:
        self._turns = 0
        self._position = 0
        self._readings: list[int] = [0, 0]  # The program's own, and those of modules.
        self._jumped_ns: list[int] = [0, 0]  # How far the clocks have jumped between two of each.

    def _start_stretch(self) -> None:
        self._count_from_here()
        if self._is_live or self.old is not None:
            return
        if self._past:
            self._recall_readings()
        else:
            self._go_live(count_the_gap=False)

    def _recall_readings(self) -> None:
        notes = self._past[0][0] if self._past else None
        while notes and notes[0][0] <= self._position and notes[0][1] != READINGS:
            self._apply(*notes.popleft()[1:])

    def _recall_event(self, *kinds: str) -> Any:
        """The value of the next event, which must be of one of these kinds."""
        of_readings, (_, kind, value) = self._past.popleft()
        if kind not in kinds:
            self.diverge()
        for position, of_reading, seen in of_readings:
            if of_reading != READINGS:
                self._apply(of_reading, seen)
            elif position != self._readings[seen]:
                self.diverge()
        return value

    def _go_live(self, *, count_the_gap: bool) -> None:
        self._is_live = True
        wall_ns = clocks.REAL["time_ns"]()
        if count_the_gap and wall_ns - self._wall_offset_ns > self._now_ns + _MS:
            self._note(CLOCK, (wall_ns - self._wall_offset_ns) // _MS)
        self._note(WALL, (wall_ns - self._now_ns) // _MS)
        self._real_offset_ns = self._now_ns - clocks.REAL["monotonic_ns"]()
        self._cpu_offset_ns = self._cpu_ns - clocks.REAL["process_time_ns"]()
        if not self._is_seeded:
            self._note(SEED, entropy.new_seed() if self._fixed_seed is None else str(self._fixed_seed))
        elif self._fixed_seed is None:  # Or a copy of the record would foretell the program's next secrets.
            self._note(STREAM, entropy.new_seed())
        self._on_live()

    # Notes.

    def _note_readings(self) -> None:
        for whose, jumped_ns in enumerate(self._jumped_ns):
            if jumped_ns > _SLACK_NS:
                self._keep(self._readings[whose], READINGS, whose)

    def _note(self, kind: str, value: object) -> None:
        self._keep(self._position, kind, value)
        self._apply(kind, value)

    def _keep(self, position: int, kind: str, value: object) -> None:
        self._notes.append((position, kind, value))
        if len(self._notes) >= _NOTES_IN_A_FRAME:
            self._send_notes()

    def _send_notes(self) -> None:
        if self._notes:
            notes, self._notes = self._notes, []
            self._send("notes", notes)

    def _apply(self, kind: str, value: Any) -> None:
        if kind == CLOCK:
            if value * _MS < self._now_ns - _SLACK_NS:  # The replay has slept where the program did not.
                self.diverge()
            gain_ns = max(0, value * _MS - self._now_ns)
            self._now_ns += gain_ns
            self._drift_ns = max(0, self._drift_ns - gain_ns)
        elif kind == DRIFT:
            self._now_ns += value
        elif kind == WALL:
            self._wall_offset_ns = value * _MS
        elif kind == CPU:
            self._cpu_ns = value * _MS
        else:
            entropy.pin_stream(value)
            if kind == SEED:
                entropy.seed_generators(value)
                self._is_seeded = True

    def _apply_old(self, kind: str, value: Any) -> None:
        if kind == CLOCK and value * _MS <= self._now_ns:  # It was noted only when it moved forwards.
            self.diverge()
        self._apply(kind, value)


def _is_modules_reading() -> bool:
    """Whether a clock's caller is other than the program and asyncio, whose readings follow from the source."""
    frame: Any = sys._getframe(3)
    while (module := frame.f_globals.get("__name__")) == clocks.__name__ or module == __name__:
        frame = frame.f_back
    return not str(module).startswith(("__main__", "asyncio."))
