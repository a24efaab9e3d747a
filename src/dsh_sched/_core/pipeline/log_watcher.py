"""What the event log says of a batch and its calls."""

from collections.abc import Sequence
from typing import Any

from ..log import events
from ..log.journal import LogWriter
from ..values.pending import Pending
from ..values.results import SUSPENDED, ToolExecutionResult
from ..values.striking import MASK
from . import life
from .call import BatchState, BatchWatcher, Call


class LogWatcher(BatchWatcher):
    """Writes the events of one batch."""

    def __init__(self, batch_state: BatchState, log: LogWriter) -> None:
        scope_state = batch_state.scope_state
        self._write = log.write
        self._now = scope_state.stamps.now
        self._is_nested = batch_state.parent is not None
        agent = scope_state.path[-1] if scope_state.path else None
        self._batch = {"batch": scope_state.stamps.new_id(), "agent": agent, "path": list(scope_state.path)}
        self._said: dict[Call, dict[str, Any]] = {}  # What a call's first event said, and its last repeats.
        self._times: dict[Call, dict[str, float]] = {}  # Noted for a call's next event.

    def calls_added(self, batch_state: BatchState, calls: Sequence[Call]) -> None:
        if self._is_nested:  # These get no event until they start.
            for call in calls:
                self._times[call] = {"queuedAt": self._now()}
        elif calls:
            data: dict[str, Any] = {"calls": [_named(call) for call in calls], **self._batch}
            if batch_state.run is not None:
                data["runId"] = batch_state.run.run_id
                if batch_state.run.is_resumed:
                    data["resumed"] = True
            self._write(events.REQUESTED, data)

    def batch_aborted(self, batch_state: BatchState) -> None:
        parent = {} if batch_state.parent is None else {"parentUid": batch_state.parent.uid}
        self._write(events.BATCH_ABORTED, {**self._batch, **parent})

    def call_changed(self, call: Call, event: life.CallEvent) -> None:
        handler = _HANDLERS.get(type(event))
        if handler is not None:
            handler(self, call, event)

    def _admission_began(self, call: Call, event: life.AdmissionBegan) -> None:
        details, waited_for = {"mode": call.mode.kind}, call.waited_for
        self._write_call(call, details if waited_for is None else {**details, "waitedFor": waited_for})

    def _approval_asked(self, call: Call, event: life.ApprovalAsked) -> None:
        self._write(events.APPROVAL_ASKED, {**_named(call), **self._batch, "reason": event.reason})

    def _approval_decided(self, call: Call, event: life.ApprovalDecided) -> None:
        self._write(events.APPROVAL_DECIDED, {**_named(call), **self._batch, "outcome": event.outcome})

    def _item_opened(self, call: Call, event: life.ItemOpened) -> None:
        details = {"reason": event.item.reason, "expiresAt": event.item.expires_at}
        self._write(events.PENDING_OPENED, {**_named(call), **self._batch, **_about(event.item), **details})

    def _item_answered(self, call: Call, event: life.ItemAnswered) -> None:
        details = {"answer": event.answer, "by": event.by, "answeredAt": event.answered_at}
        self._write(events.PENDING_ANSWERED, {**_named(call), **self._batch, **_about(event.item), **details})

    def _dispatch_began(self, call: Call, event: life.DispatchBegan) -> None:
        self._times[call] = {"startedAt": self._now()}

    def _stopped(self, call: Call, event: life.BecameSettled | life.BecameParked) -> None:
        if call in self._said:
            self._times.setdefault(call, {}).setdefault("endedAt", self._now())

    def _commit_began(self, call: Call, event: life.CommitBegan) -> None:
        if call not in self._said:
            self._write_call(call, {})

    def _committed(self, call: Call, event: life.Committed) -> None:
        if not event.log_copy_follows:
            self._write_result(call, call.result)

    def _log_copy_made(self, call: Call, event: life.LogCopyMade) -> None:
        self._write_result(call, event.result)

    def _dropped(self, call: Call, event: life.Dropped) -> None:
        self._times.pop(call, None)

    def _suspended(self, call: Call, event: life.Suspended) -> None:
        if call not in self._said:
            self._write_call(call, {})
        self._write_result(call, SUSPENDED)

    def _write_call(self, call: Call, details: dict[str, Any]) -> None:
        parent = call.batch_state.parent
        arguments = call.arguments.masked()
        if parent is None:
            kind, said = events.CALL, {**_named(call), **self._batch}
        else:
            kind = events.SUB_CALL
            said = {
                "rootCallId": call.root_call_id,
                "parentCallId": parent.call_id,
                "subCallId": call.call_id,
                "name": call.name,
                "uid": call.uid,
                **self._batch,
                "parentUid": parent.uid,
                "arguments": arguments,
            }
        self._said[call] = said
        data = {**said, "arguments": arguments, **self._times.pop(call, {})}
        malformed = call.arguments.malformed
        if malformed is not None and malformed.text:
            data["rawArguments"] = MASK if call.arguments.secretive_tools() else malformed.text
        if call.record is not None:
            data["key"] = call.record.key
        self._write(kind, data | details)

    def _write_result(self, call: Call, result: ToolExecutionResult) -> None:
        kind = events.SUB_RESULT if self._is_nested else events.RESULT
        self._write(kind, {**self._said.pop(call), **events.outcome_data(result), **self._times.pop(call, {})})


def _named(call: Call) -> dict[str, Any]:
    return {"callId": call.call_id, "name": call.name, "uid": call.uid}


def _about(item: Pending) -> dict[str, Any]:
    return {"pendingId": item.id, "kind": item.kind, "askedAt": item.asked_at}


_HANDLERS: dict[type, Any] = {
    life.AdmissionBegan: LogWatcher._admission_began,
    life.ApprovalAsked: LogWatcher._approval_asked,
    life.ApprovalDecided: LogWatcher._approval_decided,
    life.DispatchBegan: LogWatcher._dispatch_began,
    life.ItemOpened: LogWatcher._item_opened,
    life.ItemAnswered: LogWatcher._item_answered,
    life.BecameSettled: LogWatcher._stopped,
    life.BecameParked: LogWatcher._stopped,
    life.CommitBegan: LogWatcher._commit_began,
    life.Committed: LogWatcher._committed,
    life.LogCopyMade: LogWatcher._log_copy_made,
    life.Dropped: LogWatcher._dropped,
    life.Suspended: LogWatcher._suspended,
}
