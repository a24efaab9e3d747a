"""One call of a durable run: what its past decides, and what is stored of it now.

Nothing is repeated in silence, because of two waits for the disk. A body runs only once its start is stored, and
its commit begins only once its outcome is. A call that is found with a start and no outcome is a question for a
person, unless it is safe to repeat.
"""

import hashlib
import json
import os
import weakref
from typing import Any

import attrs

from ..pipeline import life, output
from ..pipeline.admit import rejection
from ..pipeline.call import Call, Watcher
from ..pipeline.decisions import Ask, Reject
from ..pipeline.dispatch import unknown_tool
from ..pipeline.execution import UnparsedArguments
from ..pipeline.failures import fail
from ..pipeline.hooks import POST_EXECUTE, RESULT
from ..tools.definition import ToolDefinition
from ..tools.registry import RUN_CODE
from ..values.content import TextBlock, freeze_content
from ..values.results import SUSPENDED, ToolExecutionFailure, ToolExecutionResult, failure, is_abort
from .answers import Resolve
from .history import CallPast, Entry, Question, result_of, result_to_json
from .run import MAX_RECORD_BYTES, Run

_OUTCOME_UNKNOWN = failure(
    "the host stopped after this call started; it may have had effects, so check before repeating it",
    "InterruptedCallError",
    "TOOL_OUTCOME_UNKNOWN",
)
_RECORD_FULL = failure(
    f"the call did not start, as the record of its run is past the limit of {MAX_RECORD_BYTES // 2**20} MB",
    "RecordFullError",
    "RECORD_FULL",
)
_STARTED_EARLIER = "it had started before its run was resumed, and may have had effects"
_digests: weakref.WeakKeyDictionary[ToolDefinition, str] = weakref.WeakKeyDictionary()


def call_entry(key: str, call: Call, definition: ToolDefinition | None) -> Entry:
    call_id, name = call.call_id, call.name
    entry: Entry = {"type": "call", "key": key, "callId": call_id, "name": name, "tool": _digest(definition)}
    if call.malformed is not None:
        return {**entry, "unparsed": [call.malformed.text, call.malformed.problem]}
    arguments, shown = call.arguments, call.masked_arguments
    return (
        {**entry, "arguments": arguments} if shown is arguments else {**entry, "arguments": arguments, "shown": shown}
    )


def is_same_call(entry: Entry, name: str, arguments: Any) -> bool:
    if isinstance(arguments, UnparsedArguments):
        return [entry["name"], entry.get("unparsed", [None])[0]] == [name, arguments.text]
    return entry["name"] == name and "arguments" in entry and _canonical(entry["arguments"]) == _canonical(arguments)


class RecordedCall(Watcher):
    def __init__(self, run: Run, call: Call, past: CallPast) -> None:
        self.run = run
        self.key: str = past.entry["key"]
        self._call = call
        self._past = past
        self._is_program = call.name == RUN_CODE
        self._has_stored_start = False
        self._was_cut_short = False  # Whether its body had been told to stop when it ended.
        self._outcome: ToolExecutionResult | None = None  # As stored.
        call.record, call.defaults = self, past.defaults
        call.watchers = (self, *call.watchers)

    @property
    def idempotency_key(self) -> str:
        return f"{self.run.history.header['nonce']}-{self.key}"

    # Before it runs.

    def recall(self, refusal: ToolExecutionFailure | None) -> bool:
        call, past = self._call, self._past
        call.invoked = call.invoked or past.start is not None
        if past.ended is not None:
            self._restore_outcome(past.ended)
        elif call.signal.aborted:
            call.settle(call.aborted_result(), reviewed=False)
        elif past.start is not None and not self._may_run_again(past.start):
            self._follow_answer(past.start)
        elif refusal is not None:
            call.settle(_OUTCOME_UNKNOWN if past.start else refusal, reviewed=False)
            if self.key in self.run.history.open_questions and not is_abort(refusal):
                self._note_outcome()  # Its commit may be far off, and nobody should be asked meanwhile.
        elif past.approval is not None and past.approval.answer not in (None, "allowed-once"):
            call.enter(life.ApprovalAsked(past.approval.reason))  # So that the log has the answer.
            call.enter(life.ApprovalDecided("rejected"))
            call.settle(rejection(call, self.approval() or "rejected", past.approval.reason), reviewed=True)
        elif call.definition is None and past.approval is not None:
            call.settle(unknown_tool(call), reviewed=True)
        elif call.definition is None:
            return False
        elif self._has_tool_changed():
            message = f"tool {call.name!r} has changed since this call was made; call it again"
            call.settle(failure(message, "ToolChangedError", "TOOL_CHANGED"), reviewed=True)
        elif past.approval is not None and past.approval.answer is None:
            call.is_parked = True
        else:
            return False
        return True

    def approval(self) -> str | Reject | None:
        if self._past.is_approved:
            return "allowed-once"
        answer = self._past.approval and self._past.approval.answer
        return answer if isinstance(answer, (str, Reject)) else None

    def note_approval(self, ask: Ask, outcome: str) -> None:
        if outcome == "deferred":
            self._note_defaults()
            self._note("deferred", id=_new_id(), reason=ask.reason)
            self._call.is_parked = True
        elif outcome == "allowed-once" and self.approval() is None:
            self._note("approved")

    def park_for(self, error: BaseException) -> None:
        self._call.is_parked = True
        self.run.exception = self.run.exception or error

    def _restore_outcome(self, ended: Entry) -> None:
        call = self._call
        result = self._outcome = result_of(ended)
        call.body_result = result
        call.is_uncancellable = ended.get("uncancellable", False)
        if ended.get("hasContentHooks") and call.definition is None:  # They may be what redacts it.
            message = f"tool {call.name!r} has run, but is gone now, and its result cannot be shown without it"
            result = failure(message, "ToolChangedError", "TOOL_CHANGED")
        call.settle(result, reviewed=ended["reviewed"])

    def _may_run_again(self, start: Question) -> bool:
        if start.answer is not None:
            return start.answer == "retry"
        return self._is_repeatable() and not start.is_needed

    def _is_repeatable(self) -> bool:
        definition = self._call.definition
        return self._is_program or (definition is not None and (definition.idempotent or definition.read_only))

    def _follow_answer(self, start: Question) -> None:
        call = self._call
        if start.answer is None:
            if not start.is_needed or self.key not in self.run.history.open_questions:
                self._note("doubted")
            call.is_parked = True
        elif isinstance(start.answer, Resolve) and call.definition is not None:
            try:
                call.body_result = output.success(call, call.definition, start.answer.value)
            except BaseException as error:
                call.body_result = fail(call, error, "render")
            call.settle(call.body_result or call.aborted_result(), reviewed=True)
        else:
            call.settle(_OUTCOME_UNKNOWN, reviewed=True)

    def _has_tool_changed(self) -> bool:
        recorded = self._past.entry["tool"]
        return self.run.is_resumed and not self._is_program and recorded not in (None, _digest(self._call.definition))

    # As it runs.

    async def store_start(self) -> ToolExecutionFailure | None:
        if self.run.is_full:
            return _RECORD_FULL
        if not self._has_stored_start and not self.run.is_interrupted:
            self._has_stored_start = True
            self._note_defaults()
            self._note("started", id=_new_id(), repeatable=self._is_repeatable())
            cancellation = await self.run.flush()
            if cancellation is not None:
                raise cancellation
        if self.run.is_interrupted and not self._call.attempts:
            self._call.is_parked = True
            return SUSPENDED
        return self._call.aborted_result() if self.run.is_interrupted else None

    async def store_outcome(self) -> None:
        call = self._call
        if call.origin.fault is not None:
            self.run.interrupt()
        if self._has_stored_start and self._is_to_start_afresh():
            self._note("unstarted")
        if call.is_parked or self._past.ended is not None:
            return
        if self.run.is_interrupted and not self._has_own_outcome():
            call.is_parked = True
            return
        if self._past.start is not None and self._past.start.answer is None and not call.attempts:
            call.result = _owning_up_to_earlier_start(call.result)
        self._note_outcome()
        if call.attempts and self._is_commit_visible():
            await self.run.flush()  # The driver has heard of any cancellation.

    def _note_defaults(self) -> None:
        call = self._call
        if call.defaults is not None and call.defaults != self._past.defaults:
            shown = {name: call.shown_arguments[name] for name in call.defaults}
            self._note("defaults", defaults=call.defaults, shown=shown)

    def _note_outcome(self) -> None:
        call = self._call
        self._outcome = call.result
        self._note(
            "ended",
            result=result_to_json(call.result),
            reviewed=call.reviewed,
            uncancellable=call.is_uncancellable,
            hasContentHooks=call.project_content is not None or call.finalize_content is not None,
        )

    def call_changed(self, call: Call, event: life.CallEvent) -> None:
        if event is life.BODY_ENDED:
            self._was_cut_short = call.signal.aborted and not call.is_uncancellable
        elif isinstance(event, (life.Committed, life.Dropped)):
            changed = {} if call.result is self._outcome else {"result": result_to_json(call.result)}
            self._note("committed", **changed)

    def _is_to_start_afresh(self) -> bool:
        """Its body never ran, or raised what the scope propagates."""
        call = self._call
        return not call.attempts or (call.body_result is SUSPENDED and not self._is_program)

    def _has_own_outcome(self) -> bool:
        """A failure that follows an interruption may be no more than how the body, or policy, took it."""
        call = self._call
        if is_abort(call.result):
            return False
        if not call.attempts:
            return not (call.result.is_error and call.signal.aborted)
        if call.body_result is None:
            return False
        return not (call.body_result.is_error and (self._was_cut_short or self._is_program))

    def _is_commit_visible(self) -> bool:
        """If only a program sees the commit, the outcome can share a write with that program's next start."""
        origin = self._call.origin
        return origin.parent is None or bool(origin.site.hooks.of(POST_EXECUTE) or origin.site.hooks.of(RESULT))

    def _note(self, kind: str, **facts: Any) -> None:
        self.run.note({"type": kind, "key": self.key, **facts})


def _owning_up_to_earlier_start(result: ToolExecutionResult) -> ToolExecutionResult:
    """A bare refusal would tell the model that nothing has happened, and it might do all of it again."""
    if result.error is None or is_abort(result):
        return result
    error = attrs.evolve(result.error, message=f"{result.error.message} ({_STARTED_EARLIER})")
    return attrs.evolve(
        result, error=error, content=freeze_content([*result.content, TextBlock(f"({_STARTED_EARLIER})")])
    )


def _new_id() -> str:
    return f"p-{os.urandom(12).hex()}"


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _digest(definition: ToolDefinition | None) -> str | None:
    """Of what a tool takes and gives. New wording changes no tool."""
    if definition is None:
        return None
    if definition not in _digests:
        schemas = _without_wording([definition.parameters, definition.output.schema])
        _digests[definition] = hashlib.sha256(_canonical(schemas).encode()).hexdigest()[:16]
    return _digests[definition]


def _without_wording(node: Any) -> Any:
    if isinstance(node, list):
        return [_without_wording(item) for item in node]
    if not isinstance(node, dict):
        return node
    return {
        key: _without_wording(value)
        for key, value in node.items()
        if not (key in ("description", "title") and isinstance(value, str))
    }
