"""What crosses Temporal, and so stays in workflows' histories. Later releases must still read it.

Calls, results and pending items travel as JSON text, since Temporal's converter sorts the keys of objects. Temporal
refuses a payload past 2 MB, and a history past 50 MB, so all that is large stays in the store under the run's id.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NotRequired, TypedDict

import attrs
from temporalio.exceptions import ApplicationError

from ... import (
    Batch,
    Pending,
    ToolCall,
    ToolErrorInfo,
    ToolExecutionFailure,
    ToolExecutionResult,
    ToolExecutionSuccess,
    ToolFailure,
    UserMessage,
    content_from_json,
)

ACTIVITY = "dsh_sched.run_batch"
UPDATE = "dsh_sched.answer"
QUERY = "dsh_sched.pending"
TRY_LATER = "TryLater"  # The type of the error for an update that the workflow cannot take yet.
CONFLICT = "AnswerConflictError"
SAVED = "saved/"  # What the id of saved calls starts with.

MAX_REPLY_BYTES = 128_000
MAX_REQUEST_BYTES = 900_000  # Escaping it as a string may double it.
_MAX_ITEM_BYTES = 16_000
_MAX_LABEL_CHARS = 300


class Request(TypedDict):
    """The activity's argument."""

    run_id: str
    context: Any
    begin: NotRequired[bool]  # The run may not exist yet. Without ``calls``, they may have been saved.
    number: NotRequired[int]  # Among the workflow's batches whose ids are random.
    calls: NotRequired[str]
    stop_on_error: NotRequired[bool]
    answers: NotRequired[str]
    by: NotRequired[dict[str, str]]  # Who gave them, by pending id.
    abort: NotRequired[bool]


class Watch(TypedDict):
    """The activity's other argument. It ends once one of the run's items has been answered by another way."""

    watch: str  # The run's id.
    context: Any
    ids: list[str]


class Answering(TypedDict):
    """The activity's third argument. It puts answers in the store, which decides between those that compete."""

    store: str  # The answers, as JSON.
    by: str | None
    context: Any


class Reply(TypedDict, total=False):
    """The activity's result, which has an ``outcome`` unless the run waits."""

    run_id: str  # It is not the request's if an earlier run of the workflow had begun this batch.
    outcome: dict[str, Any]
    pending: str
    refused: dict[str, str]  # Why an answer was not taken, by pending id.
    wake_at: float  # The Unix time from which it is worth trying again with no answer.
    stored: list[str]  # The pending ids whose answers the store has taken.
    conflict: str  # Why the store has refused an answer.
    can_watch: bool  # Whether the store takes answers of its own.


@attrs.frozen
class Outcome:
    """A batch that has ended.

    ``call_ids``, ``results`` and ``contexts`` are `None` if they are too large for a workflow's history. In an
    activity, ``await scope.resume(run_id)`` gives the whole `Batch`, and runs nothing.
    """

    run_id: str
    concluded: bool
    aborted: bool
    call_ids: list[str] | None
    results: list[ToolExecutionResult] | None
    contexts: list[UserMessage] | None


def refusal(message: str, kind: str = "ValueError") -> ApplicationError:
    """An error that no other attempt would mend."""
    return ApplicationError(message, type=kind, non_retryable=True)


def text_within(data: object, limit: int) -> str | None:
    """As JSON, unless that is longer than ``limit``. It stops there, so a huge value is never encoded."""
    pieces = []
    try:
        for piece in json.JSONEncoder(separators=(",", ":")).iterencode(data):
            limit -= len(piece)
            if limit < 0:
                return None
            pieces.append(piece)
    except RecursionError:
        return None
    return "".join(pieces)


def calls_to_json(calls: Iterable[ToolCall]) -> list[dict[str, Any]]:
    return [_call_to_json(call) for call in calls]


def _call_to_json(call: ToolCall) -> dict[str, Any]:
    if not isinstance(call, ToolCall):
        raise TypeError(f"a batch takes ToolCall objects, not {type(call).__name__}")
    arguments = call.snapshot().arguments
    data = {"call_id": call.call_id, "name": call.name}
    if isinstance(arguments, dict | list | str | int | float | None):
        return {**data, "arguments": arguments}
    return {**data, "text": arguments.text} if arguments.text else {**data, "problem": arguments.problem}


def calls_from_text(text: str | bytes) -> list[ToolCall]:
    return [_call_from_json(data) for data in json.loads(text)]


def _call_from_json(data: dict[str, Any]) -> ToolCall:
    if "text" in data:
        return ToolCall.from_json(**data)
    return ToolCall.malformed(**data) if "problem" in data else ToolCall(**data)


def kinds_answered_by(data: object) -> tuple[str, ...]:
    """The kinds of pending item that this JSON can be an answer to. Only a worker can judge a value."""
    match data:
        case "allowed-once":
            return ("approval", "blocked")
        case "retry" | "fail":
            return ("unknown", "blocked")
        case "rejected":
            return ("approval", "input", "blocked")
        case {"reject": str(), **others} if not others:
            return ("approval", "input", "blocked")
        case {"resolve": _, **others} if not others:
            return ("input", "unknown", "blocked")
    return ()


def pending_to_text(pending: Sequence[Pending]) -> str:
    """As many as fit. The rest come when those have been answered."""
    items: list[str] = []
    room = MAX_REPLY_BYTES
    for item in pending:
        text = text_within(attrs.asdict(item, recurse=False), _MAX_ITEM_BYTES) or json.dumps(_abridged(item))
        room -= len(text) + 1
        if room < 0:
            break
        items.append(text)
    return f"[{','.join(items)}]"


def _abridged(item: Pending) -> dict[str, Any]:
    data = attrs.evolve(item, arguments=None, data=None, display_reason=None).to_json()
    return data | {name: data[name] and data[name][:_MAX_LABEL_CHARS] for name in ("call_id", "name", "reason")}


def outcome_to_json(batch: Batch) -> dict[str, Any]:
    results = [
        {"call_id": call.call_id, **_result_to_json(result)}
        for call, result in zip(batch.calls, batch.results, strict=True)
    ]
    return {"concluded": batch.concluded, "aborted": batch.aborted, "results": text_within(results, MAX_REPLY_BYTES)}


def outcome_from_json(run_id: str, data: Mapping[str, Any]) -> Outcome:
    if data["results"] is None:
        return Outcome(run_id, data["concluded"], data["aborted"], None, None, None)
    items = json.loads(data["results"])
    results = [_result_from_json(item) for item in items]
    contexts = [context for result in results for context in result.additional_contexts]
    return Outcome(run_id, data["concluded"], data["aborted"], [item["call_id"] for item in items], results, contexts)


def _result_to_json(result: ToolExecutionResult) -> dict[str, Any]:
    """This is not the form in a run's record. Histories hold this one, and every release's workflows must read it."""
    return {
        "value": result.value,
        "error": result.error and attrs.asdict(result.error),
        "content": [block.to_json() for block in result.content],
        "meta": result.meta,
        "concludes_turn": result.concludes_turn,
        "contexts": [
            {"content": [block.to_json() for block in context.content], "source": context.source}
            for context in result.additional_contexts
        ],
    }


def _result_from_json(data: Mapping[str, Any]) -> ToolExecutionResult:
    content = content_from_json(data["content"])
    contexts = [UserMessage(content_from_json(item["content"]), item["source"]) for item in data["contexts"]]
    if data["error"] is None:
        return ToolExecutionSuccess(data["value"], content, data["meta"], contexts, data["concludes_turn"])
    info = data["error"]["info"]
    error = ToolFailure(data["error"]["message"], info and ToolErrorInfo(**info))
    return ToolExecutionFailure(error, content, data["meta"], contexts)
