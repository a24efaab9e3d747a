"""The calls that a log leaves open, and the answer that the log supports for each.

A call is said not to have started only where the log proves it. Each event is written before the step that it
announces, so the proof is one of these:

- it has no start event;
- it waits for approval, or was refused it;
- its arguments were not JSON;
- its start event has no mode and follows its batch's abort, which is how a call that never left the queue is logged.
"""

from collections.abc import Iterable
from typing import Any

import attrs

from ..values.results import failure
from . import events
from .events import Event, outcome_data

_CALL_FIELDS = ("callId", "name", "uid", "batch", "agent")
_SUB_CALL_FIELDS = ("rootCallId", "parentCallId", "subCallId", "name", "uid", "batch", "agent", "parentUid")
_REFUSALS = ("rejected", "cancelled", "unavailable", "deferred", "expired")


@attrs.define
class _OpenCall:
    data: dict[str, Any]
    may_have_run: bool = False
    is_aborted: bool = False

    @property
    def is_sub_call(self) -> bool:
        return "subCallId" in self.data

    def identity(self) -> dict[str, Any]:
        fields = {field: self.data.get(field) for field in (_SUB_CALL_FIELDS if self.is_sub_call else _CALL_FIELDS)}
        return fields | ({"path": self.data["path"]} if "path" in self.data else {})


class OpenCalls:
    """Follows a log's events, and holds only the calls that have no result yet."""

    def __init__(self) -> None:
        self._calls: dict[str, _OpenCall] = {}
        self._time = 0.0

    def follow(self, event: Event) -> None:
        kind, data, self._time = event["type"], event["data"], event["time"]
        if kind in (events.RESULT, events.SUB_RESULT):
            self._calls.pop(data["uid"], None)
        elif kind in (events.CALL, events.SUB_CALL):
            queued = self._calls.get(data["uid"])
            was_skipped = queued is not None and queued.is_aborted and "mode" not in data
            is_malformed = "rawArguments" in data and data.get("arguments") is None
            self._calls[data["uid"]] = _OpenCall(data, not (was_skipped or is_malformed))
        elif kind == events.REQUESTED:
            for listed in data["calls"]:
                self._calls[listed["uid"]] = _OpenCall(data | listed)
        elif kind in (events.APPROVAL_ASKED, events.APPROVAL_DECIDED) and data["uid"] in self._calls:
            is_allowed = kind == events.APPROVAL_DECIDED and data.get("outcome") not in _REFUSALS
            self._calls[data["uid"]].may_have_run = is_allowed
        elif kind == events.BATCH_ABORTED:
            for call in self._calls.values():
                call.is_aborted |= call.data.get("batch") == data.get("batch")
        elif kind == events.CONTINUED:
            for listed in data["calls"]:
                self._calls[listed["uid"]] = _OpenCall(listed, listed["mayHaveRun"])

    def summary(self) -> list[dict[str, Any]]:
        """What the next file must know of them. Arguments are left out, or each rotation would copy them again."""
        return [{**call.identity(), "mayHaveRun": call.may_have_run} for call in self._calls.values()]

    def answers(self, cause: str) -> Iterable[Event]:
        """A result for each open call, sub-calls first. ``cause`` is what happened, as a clause."""
        not_started = _repaired(f"{cause} before this call started; it had no effect", "TOOL_NOT_STARTED")
        unknown = _repaired(
            f"{cause} after this call started; it may have had effects, so check before repeating it",
            "TOOL_OUTCOME_UNKNOWN",
        )
        sub_calls = [call for call in reversed(self._calls.values()) if call.is_sub_call]
        for call in sub_calls + [call for call in self._calls.values() if not call.is_sub_call]:
            kind, data = events.RESULT, call.identity()
            if call.is_sub_call:
                kind, data["arguments"] = events.SUB_RESULT, call.data.get("arguments")
            yield Event(seq=0, time=self._time, type=kind, data=data | (unknown if call.may_have_run else not_started))


def _repaired(message: str, code: str) -> dict[str, Any]:
    return {**outcome_data(failure(message, "InterruptedCallError", code)), "repaired": True}
