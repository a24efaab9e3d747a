"""The life of a call: its phases, and the events that lead from one to the next.

This is the one state machine of a call. Each event names the phases that it may come ``after`` and the ``phase`` that
it leads to. `Call.enter` refuses any other step, the scheduler reads the phase to decide what may happen next, and the
diagram in ``docs/design.md`` is checked against this table. A notice tells of something and leaves the phase as it is.
"""

import enum
from typing import ClassVar

import attrs

from ..values.pending import Pending
from ..values.results import ToolExecutionResult


class Phase(enum.Enum):
    QUEUED = enum.auto()
    ADMITTING = enum.auto()
    APPROVAL = enum.auto()
    DISPATCHING = enum.auto()
    RUNNING = enum.auto()
    SETTLED = enum.auto()
    PARKED = enum.auto()
    COMMITTING = enum.auto()
    COMMITTED = enum.auto()
    SUSPENDED = enum.auto()


class CallEvent:
    """What watchers are told. An event holds only what the call itself does not."""

    __slots__ = ()


class Step(CallEvent):
    """An event that moves a call to another phase."""

    __slots__ = ()
    after: ClassVar[tuple[Phase, ...]]
    phase: ClassVar[Phase]


class AdmissionBegan(Step):
    after, phase = (Phase.QUEUED,), Phase.ADMITTING


@attrs.frozen
class ApprovalAsked(Step):
    after, phase = (Phase.ADMITTING,), Phase.APPROVAL
    reason: str | None


@attrs.frozen
class ApprovalDecided(Step):
    after, phase = (Phase.APPROVAL,), Phase.ADMITTING
    outcome: str


class DispatchBegan(Step):
    """The call has been admitted, and holds its shared claims and its places under limits."""

    after, phase = (Phase.ADMITTING,), Phase.DISPATCHING


class BodyStarted(Step):
    """This comes once for each attempt."""

    after, phase = (Phase.DISPATCHING,), Phase.RUNNING


class BodyEnded(Step):
    after, phase = (Phase.RUNNING,), Phase.DISPATCHING


class BecameSettled(Step):
    """The call has a result, which policy has not yet reviewed. An abort settles a call that is queued or parked."""

    after, phase = (Phase.DISPATCHING, Phase.ADMITTING, Phase.QUEUED, Phase.PARKED, Phase.COMMITTING), Phase.SETTLED


class BecameParked(Step):
    """The call can go no further until its durable run is resumed."""

    after, phase = (Phase.ADMITTING, Phase.DISPATCHING, Phase.QUEUED, Phase.COMMITTING), Phase.PARKED


class CommitBegan(Step):
    after, phase = (Phase.SETTLED,), Phase.COMMITTING


@attrs.frozen
class Committed(Step):
    """The call's result is final. With ``log_copy_follows``, the log waits for `LogCopyMade`."""

    after, phase = (Phase.COMMITTING,), Phase.COMMITTED
    log_copy_follows: bool = False


class Dropped(Step):
    """The call's program ended before the call had started, so nobody is left to answer."""

    after, phase = (Phase.SETTLED,), Phase.COMMITTED


@attrs.frozen
class Suspended(Step):
    """The call's batch is returning, and the call has not committed. A resumption makes a new `Call` of it."""

    after, phase = (Phase.PARKED, Phase.QUEUED, Phase.SETTLED), Phase.SUSPENDED
    was_parked: bool


STEPS: tuple[type[Step], ...] = (
    *(AdmissionBegan, ApprovalAsked, ApprovalDecided, DispatchBegan, BodyStarted, BodyEnded),
    *(BecameSettled, BecameParked, CommitBegan, Committed, Dropped, Suspended),
)


# The notices.


class Queued(CallEvent):
    """The call has been handed to its batch."""


@attrs.frozen
class Progressed(CallEvent):
    message: str | None
    done: float | None
    total: float | None


@attrs.frozen
class ItemOpened(CallEvent):
    """The call waits for the answer to a new pending item."""

    item: Pending


@attrs.frozen
class ItemAnswered(CallEvent):
    """The call is about to act on the answer to an item. ``answer`` is a word, and never a value or a message."""

    item: Pending
    answer: str
    by: str | None
    answered_at: float | None


@attrs.frozen
class LogCopyMade(CallEvent):
    result: ToolExecutionResult


# These are made once, as every call passes them.
QUEUED = Queued()
ADMISSION_BEGAN = AdmissionBegan()
DISPATCH_BEGAN = DispatchBegan()
BODY_STARTED = BodyStarted()
BODY_ENDED = BodyEnded()
BECAME_SETTLED = BecameSettled()
COMMIT_BEGAN = CommitBegan()
COMMITTED = Committed()
