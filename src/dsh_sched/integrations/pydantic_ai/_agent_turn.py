"""A turn of a pydantic-ai agent: its identity, and what an approval covers.

The turn's id comes from the model's response. The Vercel and AG-UI adapters rebuild a history without the response's
ids, and such a turn is found in its conversation by the ids of its calls.

pydantic-ai approves a call, and not a question. The same approval may be sent twice, and by then the call may have
gone on to ask something that nobody has seen. So an approval that names no pending ids answers only those with which
its call first paused. A later question needs its id, from the request's metadata. A rebuilt history comes with no
metadata, so there a later question is refused, with words that tell the model how it can be asked.

Nor does an approval say whose question it answers, and the agent's own gates let any approved call through. So they
hear of an approval only if one of them has asked about that call. Without a store, only the metadata can tell.
"""

import asyncio
import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from pydantic_ai import CustomEvent, RunContext
from pydantic_ai.exceptions import CallDeferred, UserError
from pydantic_ai.messages import ModelResponse, UserPromptPart

from ... import Activity, Pending, Reject, Resolve
from .._conversation import Identity, digest
from .._frameworks import AnyScope, read_answers
from .._gathering import Arrival, State
from .._requests import Request
from .._sending import Showing
from .._turn import Turn

_ASKS_ONCE = "nobody could be asked, as this interface asks only once about a call. Make this call again, directly"
_NOT_WAITING = "it was given a result from outside the run, but policy has not let it start"
_NAMES_NO_IDS = (
    "call {!r} has asked more than once, and an approval that names no pending ids may be an earlier one sent again. "
    "Pass the metadata back, as in requests.build_results(approve_all=True, metadata=requests.metadata)"
)


@dataclasses.dataclass(kw_only=True)
class ToolProgressEvent(CustomEvent, name="dsh_sched_progress"):
    """A body's ``ctx.progress``. ``activity`` is the JSON of the activity, which names the sub-call in a program."""

    activity: dict[str, Any]


def batch_id(call_id: str | None) -> str:
    """A batch would replace a blank id at random, and its result could not be matched with the call."""
    return call_id if call_id and call_id.strip() else f"blank_{(call_id or '').encode().hex()}"


class AgentTurn(Turn):
    """The turn of the last response in ``ctx``. ``contexts`` has the `RunContext` of each call that has arrived."""

    def __init__(self, scope: AnyScope, ctx: RunContext[Any], *, was_paused: bool, follows: str | None) -> None:
        responses = [message for message in ctx.messages if isinstance(message, ModelResponse)]
        super().__init__(scope, _identify(responses, ctx, was_paused, follows) if responses else None)
        self.response = responses[-1] if responses else ModelResponse([])
        self.showing = Showing(is_openai=getattr(ctx.model, "system", None) == "openai")
        self.contexts: dict[str, RunContext[Any]] = {}
        self.deferrals: dict[str, CallDeferred] = {}  # Those that no store keeps, by call id.
        self.outside: dict[str, Resolve | Reject] = {}  # The results that were given for calls, by call id.
        self.agent_loop = asyncio.get_running_loop()
        self._shown: set[str] = set()  # The pending ids that this very run has paused with, for its own handler.
        self._emitting: set[asyncio.Task[Any]] = set()
        for call in self.response.tool_calls:
            self.mark(batch_id(call.tool_call_id), State.GONE)

    def on_progress(self, activity: Activity) -> None:
        ctx = self.contexts.get(activity.call_id.rsplit(":ptc:", 1)[0]) or next(iter(self.contexts.values()))

        def emit() -> None:
            task = self.agent_loop.create_task(ctx.emit(ToolProgressEvent(activity=activity.to_json())))
            self._emitting.add(task)
            task.add_done_callback(self._emitting.discard)

        self.agent_loop.call_soon_threadsafe(emit)

    async def flush_progress(self) -> None:
        if self._emitting:
            await asyncio.wait(self._emitting)

    async def note_gate(self, call_id: str) -> None:
        """A gate of the agent's has asked for this call's approval."""
        if self.note is not None:
            await self.read_note()
            self.note.entry.gated[call_id] = False

    async def approves_gates(self, call_id: str, ctx: RunContext[Any]) -> bool:
        """Whether the approval that a call comes with is also for the agent's own gates."""
        answers_us = "pending" in (ctx.tool_call_metadata or {})
        if self.note is None:
            return not answers_us
        await self.read_note()
        gated = self.note.entry.gated
        if call_id in gated and not answers_us:
            gated[call_id] = True
        return gated.get(call_id, False)

    def answers_brought(self, arrival: Arrival, pending: Sequence[Pending]) -> dict[str, Any]:
        assert self.note is not None
        call_id = arrival.call_id
        if call_id in self.outside:
            return self._answers_from_outside(arrival, pending)
        ctx, entry, ids = self.contexts[call_id], self.note.entry, [item.id for item in pending]
        if not ctx.tool_call_approved:
            return {}
        if not self.note.was_noted and not self._shown:  # Version 0.1 paused it, and noted nothing.
            entry.first_asked.setdefault(call_id, ids)
        metadata = ctx.tool_call_metadata or {}
        if "answers" in metadata:
            return {id: answer for id, answer in read_answers(metadata["answers"]).items() if id in ids}
        approvals = [item.id for item in pending if item.kind == "approval"]  # No approval settles an unknown outcome.
        if "pending" in metadata:
            covered = [item["id"] for item in metadata["pending"]]
        else:
            covered = [*entry.first_asked.get(call_id, ()), *self._shown]
            left = [id for id in approvals if id not in covered]
            if left and set(left) <= set(entry.asked_again):
                raise UserError(_NAMES_NO_IDS.format(call_id))
            entry.asked_again += left
        return {id: "allowed-once" for id in approvals if id in covered}

    def answers_instead_of_waiting(self, arrival: Arrival, pending: Sequence[Pending]) -> dict[str, Any]:
        assert self.note is not None
        if arrival.call_id in self.outside:
            return self._answers_from_outside(arrival, pending)
        ctx, first_asked = self.contexts[arrival.call_id], self.note.entry.first_asked
        ids = [item.id for item in pending]
        if arrival.call_id not in first_asked and not ctx.tool_call_approved:
            first_asked[arrival.call_id] = ids
        elif not first_asked.get(arrival.call_id):  # An approval that is sent again has shown the call, and no more.
            first_asked[arrival.call_id] = [item.id for item in pending if arrival.is_subject_of(item)]
        answers: dict[str, Any] = {}
        if self.response.run_id is None and ctx.tool_call_approved and not ctx.tool_call_metadata:
            for item in pending:
                if item.kind == "unknown":
                    answers[item.id] = "fail"
                elif item.kind == "approval" and item.id not in first_asked[arrival.call_id]:
                    answers[item.id] = Reject(_ASKS_ONCE)
        self._shown.update(() if answers else ids)
        return answers

    def _answers_from_outside(self, arrival: Arrival, pending: Sequence[Pending]) -> dict[str, Any]:
        given = self.outside[arrival.call_id]
        answers: dict[str, Any] = {}
        for item in pending:
            if item.kind == "approval":
                answers[item.id] = Reject(_NOT_WAITING)
            elif arrival.is_subject_of(item) and item.kind != "blocked":
                answers[item.id] = "fail" if item.kind == "unknown" and isinstance(given, Reject) else given
        return answers


def request_of(ctx: RunContext[Any]) -> Request | None:
    """``None`` unless this run began with a message of the user's. Only a UI adapter gives that an id."""
    said, before = None, None
    for message in reversed(ctx.messages):
        if isinstance(message, ModelResponse) and message.run_id != ctx.run_id:
            before = message.timestamp
            break
        contents = [part.content for part in message.parts if isinstance(part, UserPromptPart)]
        message_id = (message.metadata or {}).get("__pydantic_ai__", {}).get("ui_message_id")
        if contents and message_id is not None:
            return Request([ctx.conversation_id, message_id, str(contents)], has_id=True)
        said = contents[-1] if contents else said
    said = ctx.prompt or said
    agent = None if ctx.agent is None else ctx.agent.name
    return None if said is None else Request([ctx.conversation_id, agent, before, str(said)], has_id=False)


def _identify(responses: list[ModelResponse], ctx: RunContext[Any], was_paused: bool, follows: str | None) -> Identity:
    """The id is from the response alone, as resuming is another agent run, and the history may have been trimmed."""
    last = responses[-1]
    conversation = f"pydantic-ai/{last.conversation_id or ctx.conversation_id}"
    uses = collections.Counter(call.tool_call_id for response in responses for call in response.tool_calls)
    keys = [digest([call.tool_call_id, uses[call.tool_call_id]]) for call in last.tool_calls]  # Some models reuse ids.
    if last.run_id is None:
        turn_id, sought = f"{conversation}/{digest(keys)[:24]}", keys
    else:
        repeats = sum(response.timestamp == last.timestamp for response in responses)  # A test's clock may stand still.
        turn_id = f"pydantic-ai/{last.conversation_id}/{last.run_id}/{last.timestamp.timestamp():.6f}-{repeats}"
        sought = [turn_id]
    return Identity(
        turn_id=turn_id,
        conversation=conversation,
        keys=[turn_id, *keys],
        sought=sought,
        lane=None if ctx.agent is None else ctx.agent.name,
        epoch=ctx.run_id,
        was_paused=was_paused,
        follows=follows,
    )
