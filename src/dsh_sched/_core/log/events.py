"""The vocabulary of the log."""

from typing import Any, Protocol, TypedDict

from ..values.results import ToolExecutionResult

VERSION = 1
HEADER = b'{"type": "log/header", "version": %d}\n' % VERSION

REQUESTED = "tool/requested"
CALL = "tool/call"
RESULT = "tool/result"
SUB_CALL = "tool/ptc-dispatch-start"
SUB_RESULT = "tool/ptc-dispatch"
APPROVAL_ASKED = "approval/asked"
APPROVAL_DECIDED = "approval/decided"
PENDING_OPENED = "pending/opened"
PENDING_ANSWERED = "pending/answered"
BATCH_ABORTED = "batch/aborted"
ROTATED = "log/rotated"
CONTINUED = "log/continued"


class Event(TypedDict):
    """One line of the log. ``time`` is in seconds since the Unix epoch."""

    seq: int
    time: float
    type: str
    data: dict[str, Any]


class LogSink(Protocol):
    def append(self, event: Event, /) -> object:
        """Store the event before returning, or raise."""


class LogError(ValueError):
    """A log cannot be used: it is damaged, of a newer format, or has another writer."""

    def __init__(self, path: object, problem: str, line: int | None = None) -> None:
        super().__init__(f"{path}{'' if line is None else f', line {line}'}: {problem}")
        self.line = line
        self._parts = (str(path), problem, line)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._parts, self.__dict__


def outcome_data(result: ToolExecutionResult) -> dict[str, Any]:
    """The durable part of a result. Its value is never logged."""
    data = {"isError": result.is_error, "content": [block.to_json() for block in result.content]}
    if result.error is not None and result.error.info is not None:
        data["error"] = result.error.info.to_json()
    if result.meta is not None:
        data["meta"] = result.meta
    return data
