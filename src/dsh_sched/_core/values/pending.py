"""What a suspended run waits for."""

import math
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import attrs

from .errors import ToolError
from .json import NotJsonError, thaw
from .large import freeze_large

PendingKind: TypeAlias = Literal["approval", "input", "unknown", "blocked"]


@attrs.frozen
class Pending:
    """A question about one call. ``id`` is bound to that very call and its arguments.

    An ``"approval"`` asks whether the call may run, and an ``"input"`` for the value of a body that raised `Wait`.
    An ``"unknown"`` call started and left no outcome, and a ``"blocked"`` one needs a worker that can run it.
    ``path`` has the names of the agents down to the one whose run it is. Times are seconds since the Unix epoch.
    """

    id: str
    kind: PendingKind
    call_id: str
    name: str
    arguments: Any
    reason: str | None
    run_id: str = ""
    path: tuple[str, ...] = attrs.field(default=(), converter=tuple[str, ...])
    asked_at: float | None = None
    expires_at: float | None = None
    display_reason: str | Mapping[str, str] | None = None
    data: Any = None

    def to_json(self) -> dict[str, Any]:
        """The fields under their own names, as plain JSON."""
        fields: dict[str, Any] = thaw(attrs.asdict(self, recurse=False))
        return {**fields, "path": list(self.path)}


class NotJsonValueError(ToolError, TypeError):
    """A value that a run would have to store is not JSON. If a body lets this pass, the model is told the cause."""

    code = "INVALID_TOOL_OUTPUT"


def checked_json(value: object, name: str) -> Any:
    """A frozen copy of the value. ``name`` is what the error calls it."""
    try:
        return freeze_large(value)
    except NotJsonError as error:
        raise NotJsonValueError(error.describe(name)) from None


def checked_data(data: object) -> Any:
    return checked_json(data, "data")


def checked_expiry(seconds: float | None) -> float | None:
    if seconds is not None and (type(seconds) not in (int, float) or not 0 < seconds < math.inf):
        raise ValueError(f"expires_in must be a positive, finite number of seconds, not {seconds!r}")
    return seconds
