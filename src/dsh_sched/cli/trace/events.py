"""Gathers a log's events into calls, each with its sub-calls and the phases that it went through."""

import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import attrs
import msgspec

from dsh_sched import ToolResult, content_from_json
from dsh_sched.log import Event, read_log

from ..errors import InputError
from .calls import LoggedBatch, LoggedCall, Phase, Question

_Time = Annotated[float, msgspec.Meta(ge=0, le=1e11)]  # What a date can show, which also keeps out NaN.
_STARTS = ("tool/call", "tool/ptc-dispatch-start")
_RESULTS = ("tool/result", "tool/ptc-dispatch")
_KNOWN = {"tool/requested", "approval/asked", "approval/decided", "batch/aborted", *_STARTS, *_RESULTS}
_KNOWN |= {"pending/opened", "pending/answered", "log/rotated", "log/continued"}
_REFUSALS = ("rejected", "cancelled", "unavailable", "expired")


class _Error(msgspec.Struct):
    code: str
    reason: str | None = None


class _Data(msgspec.Struct, rename="camel"):
    """The fields of every known event. The reader has checked that each event has those that it needs."""

    uid: str = ""
    call_id: str = ""
    sub_call_id: str = ""
    name: str = ""
    batch: str | None = None
    agent: str | None = None
    path: tuple[str, ...] | None = None
    key: Any = None
    parent_uid: str | None = None
    calls: "list[_Data]" = []
    arguments: Any = None
    raw_arguments: str | None = None
    mode: str | None = None
    waited_for: str | None = None
    queued_at: _Time | None = None
    started_at: _Time | None = None
    ended_at: _Time | None = None
    outcome: str | None = None
    is_error: bool = False
    content: list[Any] = []
    error: _Error | None = None
    meta: Any = None
    repaired: bool = False
    run_id: str | None = None
    resumed: bool = False
    may_have_run: bool = False
    pending_id: str | None = None
    kind: str = "approval"
    reason: str | None = None
    asked_at: _Time | None = None
    expires_at: _Time | None = None
    answer: str | None = None
    by: str | None = None
    answered_at: _Time | None = None


class _Event(msgspec.Struct):
    time: _Time
    data: _Data


@attrs.define(eq=False)
class _Family:
    """A call that has no parent in the log, and how many of it and its descendants lack a result."""

    root: LoggedCall
    unanswered: int = 0


def replay(path: str) -> Iterator[LoggedCall]:
    """Yield each outermost call once it and its sub-calls have results, and last those that the log leaves open.

    It holds only the open calls and their sub-calls.
    """
    state = _Replay(path)
    for event in read_log(path):
        if event["type"] in _KNOWN and (call := state.apply(event["type"], _checked(event, path))):
            yield call
    yield from state.leftovers()


class _Replay:
    def __init__(self, file: str) -> None:
        self._file = file
        self._open: dict[str, tuple[LoggedCall, _Family]] = {}
        self._batches: weakref.WeakValueDictionary[str | None, LoggedBatch] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._time = 0.0

    def apply(self, kind: str, event: _Event) -> LoggedCall | None:
        """Returns the outermost call that this event completes, if any."""
        data, self._time = event.data, event.time
        if kind == "tool/requested":
            for listed in data.calls:
                self._call(msgspec.structs.replace(listed, batch=data.batch, agent=data.agent, path=data.path))
            if batch := self._batches.get(data.batch):
                batch.run_id, batch.resumed = data.run_id, data.resumed
        elif kind == "log/rotated":
            for call, _ in self._open.values():
                call.is_continued = True
        elif kind == "log/continued":
            for listed in data.calls:
                self._continue(listed)
        elif kind == "batch/aborted":
            if batch := self._batches.get(data.batch):
                batch.aborted_at = event.time
        elif kind in _STARTS:
            call = self._call(data)
            call.mode, call.waited_for, call.key = data.mode, data.waited_for, data.key
            call.arguments = data.arguments if data.raw_arguments is None else data.raw_arguments
            was_skipped = data.mode is None and call.batch.aborted_at is not None and not call.is_sub_call
            is_malformed = data.raw_arguments is not None and data.arguments is None
            call.progress = "refused" if was_skipped or is_malformed else "started"
            call.advance(event.time, None if data.mode is None else "policy")  # With no mode, it never left the queue.
        elif kind in _RESULTS:
            return self._answer(self._call(data), data)
        elif data.uid in self._open and kind.startswith("approval/"):
            self._follow_approval(self._call(data), data, is_decided=kind == "approval/decided")
        elif data.uid in self._open:
            self._call(data).note(self._question(data))
        return None

    def _follow_approval(self, call: LoggedCall, data: _Data, *, is_decided: bool) -> None:
        call.approval = data.outcome or "asked"
        if not is_decided:
            call.progress = "in approval"
            call.advance(self._time, "approval")
        elif data.outcome == "deferred":
            call.progress = "in approval"
            if call.batch.path is None:  # A log that has paths also has an event for the item.
                call.note(Question(None, "approval", self._time))
            call.advance(self._time, "suspended")
        else:
            call.progress = "refused" if data.outcome in _REFUSALS else "started"
            call.advance(self._time, "policy")

    def _question(self, data: _Data) -> Question:
        asked_at = self._time if data.asked_at is None else data.asked_at
        question = Question(data.pending_id, data.kind, asked_at, data.reason, data.expires_at, data.answer, data.by)
        if data.answer is not None:
            question.answered_at = self._time if data.answered_at is None else data.answered_at
        return question

    def leftovers(self) -> Iterable[LoggedCall]:
        for call, _ in self._open.values():
            self._cut_short(call)
        return dict.fromkeys(family.root for _, family in self._open.values())

    def _continue(self, data: _Data) -> None:
        """A call that began in the file before, which may be missing."""
        is_known = data.uid in self._open
        call = self._call(data)
        call.is_continued = False
        if data.may_have_run and not is_known:
            call.progress = "started"
            call.advance(self._time, "policy")

    def _call(self, data: _Data) -> LoggedCall:
        if data.uid not in self._open:
            batch = self._batches.setdefault(data.batch, LoggedBatch(data.agent, data.path, self._time))
            queued = self._time if data.queued_at is None else data.queued_at
            parent, family = self._open.get(data.parent_uid or "", (None, None))
            # A sub-call is first logged as it starts, which claims may reorder; but a run's uids count up.
            order = (batch.began_at, next(self._numbers), "") if parent is None else (0, len(data.uid), data.uid)
            phases = [Phase("queued", queued, queued)]
            call_id = data.sub_call_id or data.call_id
            is_sub_call = bool(data.sub_call_id)
            call = LoggedCall(
                data.uid, call_id, data.name, batch, order, phases, is_sub_call, [self._file], data.parent_uid
            )
            if parent is not None:
                parent.sub_calls.append(call)
            family = family or _Family(call)
            family.unanswered += 1
            self._open[data.uid] = call, family
        return self._open[data.uid][0]

    def _answer(self, call: LoggedCall, data: _Data) -> LoggedCall | None:
        call.result = ToolResult(content_from_json(data.content), data.is_error, data.meta)
        if data.error is not None:
            call.code, call.reason = data.error.code, data.error.reason
        if call.arguments is None:
            call.arguments = data.arguments
        call.repaired = data.repaired
        if data.repaired:
            self._cut_short(call)
        else:
            if data.started_at is not None:
                call.advance(data.started_at, "running")
            if call.suspended and call.phases[-1].kind != "suspended":
                call.advance(self._time if data.ended_at is None else data.ended_at, "suspended")
            elif data.ended_at is not None and not call.suspended:
                call.advance(data.ended_at, "commit")
            call.advance(self._time)
        _, family = self._open.pop(call.uid)
        family.unanswered -= 1
        return None if family.unanswered else family.root

    def _cut_short(self, call: LoggedCall) -> None:
        """Only a result says when the body ran, so all that follows admission or approval is unknown."""
        if call.phases[-1].kind == "policy" and call.progress == "started":
            call.phases[-1] = call.phases[-1]._replace(kind="unknown")
        call.advance(self._time)


def _checked(event: Event, path: str) -> _Event:
    try:
        return msgspec.convert(event, _Event)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}, event {event['seq']}: damaged: {error}") from None
