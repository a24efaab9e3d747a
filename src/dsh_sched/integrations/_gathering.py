"""Which calls of a turn may be handed to its batch, when a framework starts each in a task of its own.

The framework's hooks may delay, change or refuse a call before it arrives, and may send it again when it has failed.
So each call has a *place*, in the model's order, and the adapter says what becomes of its task:

    COMING ──► ARRIVED ──► RUNNING ──► GONE       its task has ended, with an answer for the model
       │          │           ├──────► WAITING    the batch has it, and it waits for an answer there
       └──────────┴───────────┴──────► HELD       its task has ended without one: the framework asks, or has failed

A call that has arrived goes on once every earlier one has. It never waits for a later call, which may be unable to
start, and nothing here knows the time. Two rules look further back, at calls that it may not overlap with. It waits
while one of those is RUNNING, which lasts through that call's retries; and it is held if one of those is HELD.

A gate of the framework's may depend on what earlier calls have done. So a call that is COMING can *queue* before its
gates are asked, until those that it may not overlap with have ended or paused. The batch stays open for it meanwhile.
"""

import asyncio
import contextvars
import enum
import itertools
import posixpath
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs

from .. import AbortSignal, Claims, Pending, ToolCall, ToolExecutionMode, ToolExecutionResult

_READS_EVERYTHING = Claims(reads=["/"])


class State(enum.Enum):
    COMING = enum.auto()
    ARRIVED = enum.auto()
    RUNNING = enum.auto()
    WAITING = enum.auto()
    HELD = enum.auto()
    GONE = enum.auto()


_UNDER_WAY = (State.COMING, State.ARRIVED, State.RUNNING)


@attrs.frozen
class Waiting:
    """A call must wait for a resumption. ``pending`` is empty if it only waits behind another."""

    pending: Sequence[Pending] = ()


Answer: TypeAlias = ToolExecutionResult | Waiting | BaseException


@attrs.define(eq=False)
class Arrival:
    """One try at a call. ``call_id`` is the framework's id, and ``call`` has the id that it has in the batch.

    ``task`` is the one that the framework cancels, and ``raised`` is an exception of the body that the scope
    propagates.
    """

    call_id: str
    call: ToolCall
    task: "asyncio.Task[Any] | None"
    answer: "asyncio.Future[Answer]"
    context: contextvars.Context = attrs.Factory(contextvars.copy_context)
    signal: AbortSignal = attrs.Factory(AbortSignal)
    raised: BaseException | None = None
    is_submitted: bool = False
    is_cancelled: bool = False

    def is_subject_of(self, item: Pending) -> bool:
        """Whether a pending item is about this very call, and not about one beneath it."""
        return (item.call_id, item.name) == (self.call.call_id, self.call.name)

    @property
    def is_being_cancelled(self) -> bool:
        return self.is_cancelled or (self.task is not None and self.task.cancelling() > 0)


@attrs.define(eq=False)
class Place:
    """``call`` is the call as it was last seen, if it has been. ``tries`` counts the results that it was given."""

    state: State = State.GONE
    call: ToolCall | None = None
    mode: ToolExecutionMode | None = None
    tries: int = 0
    marked: asyncio.Event = attrs.Factory(asyncio.Event)


class Gathering:
    """All is on the scope's loop. ``changed`` is set whenever there may be something new to do."""

    def __init__(self, mode_of: Callable[[ToolCall], ToolExecutionMode]) -> None:
        self.places: dict[str, Place] = {}
        self.arrivals: dict[str, Arrival] = {}  # Those that are unanswered, by the framework's id.
        self.queued: dict[str, asyncio.Task[Any] | None] = {}  # The task of each, until it arrives or leaves.
        self.is_whole = False  # Whether the framework hands over all calls at once, with no task for each.
        self.changed = asyncio.Event()
        self._undelivered: list[tuple[Arrival, Answer]] = []
        self._mode_of = mode_of

    @property
    def is_complete(self) -> bool:
        """Whether every call that is known of has reached the batch, or never will."""
        return all(place.state in (State.RUNNING, State.GONE) for place in self.places.values())

    @property
    def is_expecting(self) -> bool:
        """Whether a call is unanswered, or has queued and will soon arrive or leave."""
        return bool(self.arrivals or self.queued)

    def mark(self, call_id: str, state: State, call: ToolCall | None = None) -> Place:
        """A call that has no place yet gets the last."""
        place = self.places.setdefault(call_id, Place())
        place.state = state
        if call is not None:
            place.call, place.mode = call, None
        if state is not State.COMING:
            self.queued.pop(call_id, None)
        place.marked.set()
        place.marked.clear()
        self.changed.set()
        return place

    async def queue(self, call: ToolCall, task: "asyncio.Task[Any] | None") -> None:
        place, self.queued[call.call_id] = self.mark(call.call_id, State.COMING, call), task
        for other in itertools.takewhile(lambda other: other is not place, list(self.places.values())):
            while other.state in _UNDER_WAY and not self._may_overlap(place, other):
                await other.marked.wait()

    def state_of(self, own_id: str) -> State:
        """The state of the call that has this id in the batch."""
        place = self.places.get(own_id) or self.places.get(own_id.rpartition("#")[0])
        return State.GONE if place is None else place.state

    def arrive(self, call: ToolCall, task: "asyncio.Task[Any] | None") -> Arrival:
        """A call that comes again after it has had a result is a new one in the batch, ``ID#2``."""
        if call.call_id in self.arrivals:
            raise RuntimeError(f"call {call.call_id!r} was sent again while it was still running")
        tries = self.mark(call.call_id, State.ARRIVED, call).tries
        own = attrs.evolve(call, call_id=f"{call.call_id}#{tries + 1}") if tries else call
        self.arrivals[call.call_id] = Arrival(call.call_id, own, task, asyncio.get_running_loop().create_future())
        return self.arrivals[call.call_id]

    def answer(self, arrival: Arrival, answer: Answer, state: State = State.RUNNING) -> None:
        """The call's task gets its answer at the next `deliver`."""
        del self.arrivals[arrival.call_id]
        self.mark(arrival.call_id, state)
        self._undelivered.append((arrival, answer))

    def deliver(self, instead: BaseException | None = None) -> None:
        undelivered, self._undelivered = self._undelivered, []
        for arrival, answer in undelivered:
            arrival.answer.set_result(answer if instead is None else instead)
            if not isinstance(arrival.answer.result(), (Waiting, BaseException)):
                self.places[arrival.call_id].tries += 1

    def ready(self) -> Iterator[tuple[Arrival, bool]]:
        """Each arrived call that need wait no longer, and whether it is held. The caller marks it before the next."""
        running: list[Place] = []
        held: list[Place] = []
        for call_id, place in list(self.places.items()) if self.arrivals else ():
            if place.state is State.ARRIVED:
                is_held = not all(self._may_overlap(place, other) for other in held)
                if is_held or all(self._may_overlap(place, other) for other in running):
                    yield self.arrivals[call_id], is_held
            if place.state in (State.COMING, State.ARRIVED):
                return
            if place.state in (State.RUNNING, State.HELD) and not self.is_whole:
                (running if place.state is State.RUNNING else held).append(place)

    def _may_overlap(self, one: Place, other: Place) -> bool:
        """The batch decides what really overlaps. An answer of ``False`` here only keeps a call from it for longer."""
        first, second = self._claims_of(one), self._claims_of(other)
        return first is not None and second is not None and not (_disturbs(first, second) or _disturbs(second, first))

    def _claims_of(self, place: Place) -> Claims | None:
        """``None`` for a call that is exclusive, or that nothing is known of."""
        if place.mode is None and place.call is not None:
            place.mode = self._mode_of(place.call)
        return None if place.mode is None or place.mode.kind == "exclusive" else place.mode.claims or _READS_EVERYTHING


def _disturbs(writer: Claims, other: Claims) -> bool:
    return any(_is_related(written, name) for written in writer.writes for name in (*other.reads, *other.writes))


def _is_related(one: str, other: str) -> bool:
    """Whether one name is the other, or lies below it."""
    paths = [posixpath.normpath("/" + name.lstrip("/")) for name in (one, other)]
    return posixpath.commonpath(paths) in paths
