"""What a stage of the pipeline hands back to the scheduler: the call is settled, or it is parked.

A stage never changes whether a call goes on. It returns one of these, and the scheduler applies it. Whatever a call
can wait for is a `Parked` with another cause, so an approval, a job, a sub-agent and a deployment are one state.
"""

from typing import Any, TypeAlias

import attrs

from ..values.errors import PicklableError
from ..values.pending import checked_data, checked_expiry
from ..values.results import ToolExecutionResult
from .decisions import Ask


class Wait(PicklableError):
    """Raise it from a body that has started something whose result comes later. The body never runs again.

    The call is pending as ``"input"``, under the id ``ctx.idempotency_key``, until it is answered with `Resolve` or
    `Reject`. ``data`` is JSON for whoever answers, and after ``expires_in`` seconds the call fails with ``EXPIRED``.
    """

    def __init__(self, reason: str, *, data: Any = None, expires_in: float | None = None) -> None:
        if not isinstance(reason, str):
            raise TypeError(f"the reason of a Wait must be a string, not {type(reason).__name__}")
        super().__init__(reason)
        self.reason = str.__str__(reason)
        self.data = checked_data(data)
        self.expires_in = checked_expiry(expires_in)


@attrs.frozen
class Blocked:
    """This worker cannot take the call further, though another may be able to."""

    reason: str


class Settled:
    """The call has a result. ``is_reviewed`` says whether ``project_content`` and post-execute policy apply to it."""

    __slots__ = ("is_reviewed", "result")

    def __init__(self, result: ToolExecutionResult, is_reviewed: bool = True) -> None:
        self.result = result
        self.is_reviewed = is_reviewed


@attrs.frozen(eq=False)
class Parked:
    """The call waits for its durable run to be resumed.

    An `Ask`, a `Wait` or a `Blocked` opens a pending item, and any other exception is for the batch to raise. With no
    ``cause`` there is nothing new to tell: the item is open already, calls beneath wait, or the run was interrupted.
    """

    cause: Ask | Blocked | BaseException | None = None


Outcome: TypeAlias = Settled | Parked
PARKED = Parked()


class Parking(BaseException):
    """Carries a `Parked` up through code that cannot return one, such as the body of a resumable tool.

    It is no `Exception`, so that a body's own handlers let it pass, as they do a cancellation.
    """

    def __init__(self, parked: Parked = PARKED) -> None:
        super().__init__("the call waits for its run to be resumed")
        self.parked = parked
