"""The processes that hold sessions' variables, and the cap on their number.

Each has applied some prefix of its session's steps, and replays the rest when it is needed. So any of them can be
dropped at an idle moment, at the cost of time alone.

A session's *child* runs its programs. A *snapshot* is a copy of a child that runs nothing, and is only copied again.
It is how a session gets a new child quickly after a program has lost the last one, and how a fork gets its first. A
session shares its snapshot with its forks, until each takes a later one.
"""

from collections.abc import Sequence

from .process import Process
from .program import Host
from .session_child import Replays, SessionChild
from .session_record import LARGE_BYTES
from .session_steps import SessionStep
from .slots import Slot

_SLOW_REPLAY_MS = 100  # A session that replays faster than this takes no snapshot for undoing.
_LONGEST_TAIL_MS = 25  # Any other takes a new one once this much would have to be replayed on top of the last.
_COPY_MS = 3  # About what a copy takes.
_CHANCE_OF_UNDOING = 0.1


class ProcessCap:
    """Keeps the idle processes of a runtime's sessions within ``max_sessions``."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._held: dict[SessionProcesses | Snapshot, None] = {}  # The least recently used first.

    def note_use(self, *holders: "SessionProcesses | Snapshot") -> None:
        """Of the half that have been idle longest, those that are cheapest to do without make room."""
        for holder in holders:
            self._held.pop(holder, None)
            self._held[holder] = None
        while len(self._held) > self._most and (idle := [holder for holder in self._held if holder.is_idle]):
            min(idle[: len(idle) // 2 + 1], key=lambda holder: holder.worth_ms).drop()

    def note_drop(self, holder: "SessionProcesses | Snapshot") -> None:
        self._held.pop(holder, None)

    def drop_all(self) -> None:
        for holder in list(self._held):
            holder.drop()


class Snapshot:
    def __init__(self, cap: ProcessCap, child: SessionChild) -> None:
        self.child = child
        self.users: set[SessionProcesses] = set()
        self._cap = cap

    @property
    def is_idle(self) -> bool:
        return all(user.is_idle for user in self.users)

    @property
    def worth_ms(self) -> float:
        is_needed = any(user.child is None for user in self.users)
        return self.child.replay_ms * (1 if is_needed else _CHANCE_OF_UNDOING)

    def drop(self) -> None:
        self.child.kill()
        self._cap.note_drop(self)
        while self.users:
            self.users.pop().snapshot = None


class SessionProcesses:
    """One session's child and snapshot. The session says when it ``is_idle``, and calls `rest` as it becomes so."""

    def __init__(self, host: Host, cap: ProcessCap) -> None:
        self.is_idle = True
        self.child: SessionChild | None = None
        self.snapshot: Snapshot | None = None
        self.replays = Replays()
        self._host = host
        self._cap = cap
        self._steps_when_refused = -1  # How far the session had come when a copy last could not be made.

    @property
    def worth_ms(self) -> float:
        """How long it would take to get the child back."""
        assert self.child is not None
        return self.child.replay_ms - (self.snapshot.child.replay_ms - _COPY_MS if self.snapshot else 0)

    async def up_to_date_child(
        self, steps: Sequence[SessionStep], slot: Slot, access: str, *, may_retry: bool
    ) -> SessionChild:
        """Raises as `SessionChild.catch_up` does."""
        if self.child is None or not self.child.is_alive:
            self.drop()
            self.child = await self._copy_of_snapshot() or SessionChild(
                self._host, await Process.start(self._host.sandbox, is_metered=True, is_of_session=True)
            )
            self._cap.note_use(self)
        child = self.child
        if child.steps_applied < len(steps):
            await child.catch_up(steps, slot, access, self.replays, may_retry=may_retry)
        return child

    @property
    def is_slow_to_undo(self) -> bool:
        child = self.child
        assert child is not None
        return child.replay_ms > _SLOW_REPLAY_MS and child.replay_ms > child.replay_ms_at_copy + _LONGEST_TAIL_MS

    def needs_snapshot_for_fork(self, steps: Sequence[SessionStep]) -> bool:
        """Whether a fork would have anything to replay that a new snapshot could spare it."""
        tail = steps[self.snapshot.child.steps_applied if self.snapshot else 0 :]
        is_worth_it = any(step.is_program or (self.snapshot and step.size > LARGE_BYTES) for step in tail)
        return is_worth_it and len(steps) != self._steps_when_refused

    async def take_snapshot(self) -> None:
        """Of the child as it is now, if it can be copied. The child may die of the attempt."""
        child = self.child
        assert child is not None
        if self.snapshot is not None and self.snapshot.child.steps_applied == child.steps_applied:
            return
        child.replay_ms_at_copy = child.replay_ms
        copy = await child.copy()
        if copy is None:
            self._steps_when_refused = child.steps_applied
        else:
            self.use(Snapshot(self._cap, copy))

    def use(self, snapshot: Snapshot | None) -> None:
        """Go over to a snapshot, which has applied a prefix of this session's steps."""
        last, self.snapshot = self.snapshot, snapshot
        if last is not None:
            last.users.remove(self)
            if not last.users:
                last.drop()
        if snapshot is not None:
            snapshot.users.add(self)
            self._cap.note_use(snapshot)

    def rest(self) -> None:
        if self.child is not None and not self.child.is_alive:
            self.drop()
        self._cap.note_use(*[self] * (self.child is not None), *[self.snapshot] if self.snapshot else [])

    def drop(self) -> None:
        """Kill the child."""
        if self.child is not None:
            self.child.kill()
            self.child = None
            self._cap.note_drop(self)

    def forget(self) -> None:
        """The steps that the processes have applied are no longer the session's."""
        self.drop()
        self.use(None)
        self.replays, self._steps_when_refused = Replays(), -1

    async def _copy_of_snapshot(self) -> SessionChild | None:
        snapshot = self.snapshot
        copy = None if snapshot is None else await snapshot.child.copy()
        if snapshot is not None and not snapshot.child.is_alive:
            snapshot.drop()
        return copy
