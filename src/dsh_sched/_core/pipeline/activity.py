"""Live activity: the public account of a call's life."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import attrs

from ..log.events import outcome_data
from ..values.results import ToolExecutionResult
from . import life
from .call import Call, Watcher
from .failures import report
from .hooks import ACTIVITY, call_plain_user_code

ActivityKind: TypeAlias = Literal["queued", "approval", "started", "progress", "ended", "suspended", "committed"]

_KINDS: dict[type, ActivityKind] = {
    life.Queued: "queued",
    life.ApprovalAsked: "approval",
    life.BodyStarted: "started",
    life.Progressed: "progress",
    life.BodyEnded: "ended",
    life.BecameParked: "suspended",
    life.Suspended: "suspended",
    life.Committed: "committed",
    life.Dropped: "committed",
}


@attrs.frozen(kw_only=True)
class Activity:
    """One step of one call. ``time`` is Unix time, and ``agent`` is the last of the agents' names in ``path``.

    ``message``, ``done`` and ``total`` belong to ``progress``; an ``approval`` has its reason as ``message``.
    Only ``committed`` has a ``result``, which is the one that policy left.
    """

    kind: ActivityKind
    uid: str
    parent_uid: str | None
    call_id: str
    name: str
    agent: str | None
    path: tuple[str, ...] = ()
    time: float
    message: str | None = None
    done: float | None = None
    total: float | None = None
    result: ToolExecutionResult | None = None

    def to_json(self) -> dict[str, Any]:
        """The fields under their own names. A result is as the log has it, without its value."""
        data = {**attrs.asdict(self, recurse=False), "path": list(self.path)}
        if self.result is not None:
            data["result"] = outcome_data(self.result)
        for name in ("message", "done", "total", "result"):
            if data[name] is None:
                del data[name]
        return data


class ActivityWatcher(Watcher):
    """Tells one listener, until it is disposed of."""

    def __init__(self, listener: Callable[[Activity], object]) -> None:
        self._listener = listener
        self.is_disposed = False

    def call_changed(self, call: Call, event: life.CallEvent) -> None:
        kind = _KINDS.get(type(event))
        if kind is None or self.is_disposed or (isinstance(event, life.Suspended) and event.was_parked):
            return
        parent, path = call.batch_state.parent, call.scope_state.path
        activity = Activity(
            kind=kind,
            uid=call.uid,
            parent_uid=None if parent is None else parent.uid,
            call_id=call.call_id,
            name=call.name,
            agent=path[-1] if path else None,
            path=path,
            time=call.scope_state.stamps.now(),
            **_details(call, event),
        )
        try:
            call_plain_user_code(self._listener, activity)
        except (KeyboardInterrupt, SystemExit) as error:
            call.batch_state.interrupt(error)
        except BaseException as error:
            report(call, error, f"{ACTIVITY} listener")


def _details(call: Call, event: life.CallEvent) -> dict[str, Any]:
    match event:
        case life.Progressed():
            return {"message": event.message, "done": event.done, "total": event.total}
        case life.ApprovalAsked():
            return {"message": event.reason}
        case life.Committed() | life.Dropped():
            return {"result": call.result}
    return {}
