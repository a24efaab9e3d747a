"""A turn in a run of the SDK, and what a saved ``RunState`` carries of it.

The SDK has no id for a run, and shows a tool only the ids of the turn's other calls. So a turn's id is random, its
calls take their places as their tasks start, and a pause is written into the run's state. The only part of that which
keeps words of ours is a rejection, so a `Pause` goes there as the rejection of a tool that does not exist.
"""

import asyncio
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
from agents import Agent, RunContextWrapper, ToolApprovalItem
from agents.models.fake_id import FAKE_RESPONSES_ID

from ... import Pending, Reject, ToolExecutionResult
from .._conversation import Identity
from .._frameworks import AnyScope, inner
from .._gathering import Arrival, State, Waiting
from .._requests import Request
from .._sending import Showing, read_call
from .._turn import Turn

CANNOT_ASK = "nobody could be asked, as this agent cannot pause here. Make this call again, directly"
_CANNOT_WAIT = "it has started, but this agent cannot pause here, so its result will not come"
_PAUSE, _REASONS, _BEGUN = "dsh-sched pause", "dsh-sched reasons", "dsh-sched begun"
# Stands for the pending id of a call that the user's own approval has paused, before policy could be asked.
THE_CALL_ITSELF = "*"


def _read_note(context: RunContextWrapper[Any], name: str) -> Any:
    return json.loads(context.get_rejection_message(name, name) or "null")


def _write_note(context: RunContextWrapper[Any], name: str, value: object) -> None:
    item = ToolApprovalItem(agent=Agent(name=name), raw_item={"name": name})
    context.reject_tool(item, always_reject=True, rejection_message=json.dumps(value))


def invocations_of(context: RunContextWrapper[Any]) -> Mapping[str, Any]:
    """The SDK's own list of a run's calls. The run's contexts share it, and an agent used as a tool has its own."""
    return context._tool_invocations  # noqa: SLF001


def request_of(context: RunContextWrapper[Any], agent: str | None) -> Request | None:
    """``None`` for a run that is resumed, or whose input has no id by which to tell its conversation from another.

    A session keeps what it had of a run that died. So the same words after a run that never ended count as the first.
    """
    items: list[dict[str, Any]] = [dict(item) for item in context.turn_input]
    said = [place for place, item in enumerate(items) if item.get("role") == "user"]
    while len(said) > 1 and items[said[-1] - 1].get("role") != "assistant" and items[said[-1]] == items[said[-2]]:
        said.pop()
    if not said or _read_note(context, _BEGUN) or Pause.read(context) is not None:
        return None
    ids = [item.get("call_id") or item.get("id") for item in items[: said[-1] + 1]]
    known = [id for id in ids if id not in (None, FAKE_RESPONSES_ID)]
    if not known:
        return None
    _write_note(context, _BEGUN, True)
    # A session may give only its latest items, and some servers give every message the same id.
    return Request([known[-4:], ids[::-1].index(known[-1]), agent, items[said[-1]]], has_id=False)


@attrs.define
class Pause:
    """All is by call id. ``calls`` has, in order, the name under which each waiting call is approved.

    It is empty once they have all been answered, until the model's next turn. ``written`` has their tools and
    arguments, and ``shown`` their pending ids. Version 0.1 had neither.
    """

    run_id: str
    calls: dict[str, str | None] = attrs.Factory(dict)
    written: dict[str, list[Any]] = attrs.Factory(dict)
    shown: dict[str, list[str]] = attrs.Factory(dict)
    is_recorded: bool = True

    @classmethod
    def read(cls, context: RunContextWrapper[Any]) -> "Pause | None":
        fields = _read_note(context, _PAUSE)
        return None if fields is None else cls(**fields)

    @staticmethod
    def write(context: RunContextWrapper[Any], pause: "Pause | None") -> None:
        _write_note(context, _PAUSE, None if pause is None else attrs.asdict(pause))

    def waiting(self, context: RunContextWrapper[Any]) -> dict[str, bool]:
        """The calls that are neither rejected nor answered, and whether each is approved."""
        unanswered = (id for id in self.calls if not getattr(invocations_of(context).get(id), "completed", False))
        decisions = {
            id: bool(self.calls[id]) and context.is_tool_approved(self.calls[id] or "", id) for id in unanswered
        }
        return {id: bool(decision) for id, decision in decisions.items() if decision is not False}

    def drop(self, call_id: str) -> None:
        for by_id in (self.calls, self.written, self.shown):
            by_id.pop(call_id, None)


@attrs.define(eq=False)
class Started:
    """A call whose task the SDK has started. ``running`` gives its answer, if it was brought before it was invoked.

    Such a call may have to wait for the SDK's guardrails. It then sets ``is_admitted``, and waits for ``may_run``.
    """

    turn: "RunnerTurn"
    call_id: str
    task: "asyncio.Task[Any]"
    running: "asyncio.Task[ToolExecutionResult | Waiting] | None" = None
    result: ToolExecutionResult | None = None
    refusal: str | None = None
    may_pause: bool = False
    is_paused: bool = False
    is_approved: bool = False
    is_admitted: asyncio.Event = attrs.Factory(asyncio.Event)
    may_run: asyncio.Event | None = None


class RunnerTurn(Turn):
    """Takes up the run's pause, if it has one. ``gated`` has the tools that its programs may not call."""

    def __init__(self, scope: AnyScope, context: RunContextWrapper[Any], pause: Pause | None, lane: str | None) -> None:
        """Without ``pause``, this is a new turn."""
        before = None if pause else Pause.read(context)
        new_id = f"openai-agents/{os.urandom(12).hex()}/{context.usage.requests}"
        self.pause = pause or Pause(new_id, is_recorded=False)
        self.calls: dict[str, Started] = {}
        self._order = invocations_of(context)
        self.gated: set[str] = set()
        self._reasons: list[Any] = _read_note(context, _REASONS) or []  # Each tool and reason that has been approved.
        self.showing = Showing(is_openai=True)
        self.agent_loop = asyncio.get_running_loop()
        # The SDK names no conversation. An agent that has a session is one, as a waiting program keeps out all others.
        identity = Identity(
            turn_id=self.pause.run_id,
            conversation=None if getattr(inner(scope), "session", None) is None else "openai-agents",
            keys=[self.pause.run_id],
            sought=[self.pause.run_id],
            lane=lane,
            epoch=self.pause.run_id,
            was_paused=self.pause.is_recorded,
            follows=None if before is None else before.run_id,
        )
        super().__init__(scope, identity)
        waiting = self.pause.waiting(context)
        for call_id in self.pause.calls.keys() - waiting.keys():
            self.pause.drop(call_id)
        for call_id, is_approved in waiting.items():
            written = self.pause.written.get(call_id)
            call = None if written is None else read_call(self.scope, call_id, *written)
            self.mark(call_id, State.COMING if is_approved else State.HELD, call)
        if before is not None:
            Pause.write(context, None)

    def add_to_pause(self, call_id: str, name: str, written: list[Any]) -> None:
        """The calls pause in any order, and are listed in the model's."""
        self.pause.calls[call_id], self.pause.written[call_id], self.calls[call_id].is_paused = name, written, True
        for id in self._order:
            if id in self.pause.calls:
                self.pause.calls[id] = self.pause.calls.pop(id)

    def hold_unseen(self, call_id: str, name: str, real_name: str) -> None:
        """The SDK has paused this call by itself, so nothing is known of its arguments."""
        self.pause.calls[call_id], self.pause.written[call_id] = name, [real_name, None]
        self.pause.shown[call_id] = [THE_CALL_ITSELF]
        self.mark(call_id, State.HELD)

    def save_pause(self, context: RunContextWrapper[Any]) -> None:
        self.pause.is_recorded |= self.note is not None and bool(self.note.entry.runs)
        Pause.write(context, self.pause)
        if self._reasons:
            _write_note(context, _REASONS, self._reasons)

    def answers_brought(self, arrival: Arrival, pending: Sequence[Pending]) -> dict[str, Any]:
        if arrival.call_id in self.pause.calls.keys() - self.pause.written.keys():  # Version 0.1 has paused it.
            self.pause.shown[arrival.call_id] = [item.id for item in pending]
        return self.answers_instead_of_waiting(arrival, pending)

    def answers_instead_of_waiting(self, arrival: Arrival, pending: Sequence[Pending]) -> dict[str, Any]:
        """The SDK pauses only before a call, and shows only that. An approval answers the question it paused with.

        A call that only waited behind another had none. A tool that is always approved is never asked about again, so
        that approval covers the reasons that have been approved for it.
        """
        call, shown = self.calls[arrival.call_id], self.pause.shown.setdefault(arrival.call_id, [])
        is_saved = arrival.call_id in self.pause.calls  # Whether the user has a state from which it can be resumed.
        answers: dict[str, Any] = {}
        for item in pending:
            is_own = arrival.is_subject_of(item)
            if item.kind == "unknown":
                answers[item.id] = "fail"
            elif item.kind != "approval":
                if not (call.may_pause or is_saved):
                    answers[item.id] = Reject(_CANNOT_WAIT)
            elif is_own and call.is_approved and shown in ([THE_CALL_ITSELF], [item.id]):
                answers[item.id], shown[:] = "allowed-once", [item.id]
                self._reasons.append([item.name, item.reason])
            elif is_own and call.is_approved and not is_saved and [item.name, item.reason] in self._reasons:
                answers[item.id] = "allowed-once"
            elif not (is_own and call.may_pause):
                answers[item.id] = Reject(CANNOT_ASK)
        return answers
