"""One call of a durable run: gathering the facts for `decide`, and storing what the call does now.

Nothing is repeated in silence, because of two waits for the disk. A body runs only once its start is stored, and its
commit begins only once its outcome is. A call that is found with a start and no outcome is a question for a person,
unless it is safe to repeat. A ``read_only`` call has no effect to repeat, so it waits for neither; entries are stored
in order, so its outcome is on the disk before any later start or question.
"""

import os
from typing import Any

import attrs

from ..pipeline import life, output
from ..pipeline.call import Call
from ..pipeline.decisions import Ask
from ..pipeline.failures import fail
from ..pipeline.hooks import POST_EXECUTE, RESULT
from ..pipeline.outcomes import PARKED, Blocked, Outcome, Parked, Settled, Wait
from ..pipeline.redaction import fit_to_show
from ..tools.definition import ToolDefinition, argument_violations, manner_of, value_violations
from ..tools.registry import RUN_CODE
from ..values.json import FrozenList, freeze
from ..values.results import ToolExecutionFailure, ToolExecutionResult, ToolExecutionSuccess, is_abort, with_remark
from ..values.striking import MASK
from .answers import is_refusal, word_for
from .decision import RECORD_FULL, STARTED_EARLIER, Facts, Resolved, decide, ended_entry
from .fingerprints import digest_of
from .history import CallPast
from .replay import BodyReplay
from .results import Entry, result_of, result_to_json
from .run import Run


def record_call(run: Run, call: Call, key: str, past: CallPast | None, **more: Any) -> "RecordedCall":
    """Make a call durable. Without a ``past``, it is added to the record under ``key``, with ``more`` in its entry."""
    if past is None:
        arguments = call.arguments
        entry = {"type": "call", "key": key, "callId": call.call_id, "name": call.name, **more}
        entry["tool"] = digest_of(call.binding.look_up())
        if arguments.malformed is not None:
            text = MASK if arguments.malformed.text and arguments.secretive_tools() else arguments.malformed.text
            given = {"unparsed": [text, arguments.malformed.problem]}
        else:
            shown = arguments.masked() if call.scope_state.layer.registry.has_secrets else arguments.given
            given = {"arguments": arguments.given} | ({} if shown is arguments.given else {"shown": shown})
        run.note_call(entry, given)
    record = RecordedCall(run, call, run.history.calls[key], is_resumed=past is not None)
    call.make_durable(record)
    return record


class RecordedCall:
    """The `CallRecord` of a call. It ``is_resumed`` if an earlier holder of the run put it on record."""

    def __init__(self, run: Run, call: Call, past: CallPast, *, is_resumed: bool) -> None:
        self.run = run
        self.key: str = past.entry["key"]
        self.idempotency_key = run.history.idempotency_key(self.key)
        self.has_waited = bool(past.questions or past.approved_reasons or past.ended)
        self.replay: BodyReplay | None = None
        self.must_catch_up = False
        self.first_attempt = past.last_attempt
        self._call = call
        self._past = past
        self._is_resumed = is_resumed
        self._above: BodyReplay | None = None
        self._has_stored_start = False
        self._stored_result: ToolExecutionResult | None = None
        if is_resumed:
            self._restore_arguments()
            call.note_asking(past.approval.entry.get("time") if past.approval else None)

    def _restore_arguments(self) -> None:
        """The record knows what is secret even where this worker lacks the tool, or makes no sub-call again."""
        arguments, past = self._call.arguments, self._past
        if past.defaults is not None:
            arguments.keep_defaults(freeze(past.defaults["defaults"]))
        if "shown" in past.entry or past.defaults is not None:
            arguments.keep_shown(freeze(past.shown_arguments()))
        if secrets := set(past.secrets()):
            arguments.learn_secrets(secrets)

    # Before the body.

    def follow(self, above: BodyReplay) -> None:
        self._above, self.must_catch_up = above, not above.has_caught_up

    async def catch_up(self) -> bool:
        return self._above is None or await self._above.catch_up()

    def recall(self, refusal: ToolExecutionFailure | None) -> Outcome | None:
        call, past = self._call, self._past
        if refusal is None and not (self._is_resumed or past.questions or past.entry.get("tooLarge")):
            return None
        self._restore_progress()
        action, entries = decide(past, self._facts(refusal))
        self._tell_of_answers()
        for entry in entries:
            self._note(entry)
        if isinstance(action, Parked):
            self._note_parking(action)
            self._tell_of_unknown_outcome()
        elif isinstance(action, Resolved):
            action = Settled(self._rendered(action.value))
        if isinstance(action, Settled) and past.ended is not None and action.result is past.ended["result"]:
            self._stored_result = action.result
        elif isinstance(action, Settled) and past.ended is None and past.wait and "result" in past.wait.entry:
            action = _with_contexts_of(result_of(past.wait.entry), action)
        if isinstance(action, Settled) and past.approval and call.phase is life.Phase.ADMITTING:
            self._tell_of_refused_approval()
        return action

    def is_approved(self, ask: Ask) -> bool:
        return ask.reason in self._past.approved_reasons

    def note_approval(self, ask: Ask) -> None:
        if not self.is_approved(ask):
            self._note_defaults()
            self._note({"type": "approved", "reason": ask.reason})

    def _restore_progress(self) -> None:
        """Tell the call how far an earlier holder had taken it, so that an abort is worded truly."""
        call, past = self._call, self._past
        if past.start is not None or past.wait is not None:
            call.attempts.note_earlier_start()
        if past.returned is not None:
            call.attempts.note_result(result_of(past.returned))
        if past.ended is not None:
            call.attempts.note_result(result_of(past.ended))
            if past.ended.get("uncancellable"):
                call.stop.make_uncancellable()

    def _facts(self, refusal: ToolExecutionFailure | None) -> Facts:
        call, past, definition = self._call, self._past, self._call.binding.definition
        misfit = value_misfit = None
        if definition is None and (past.entry["tool"] is not None and self._is_resumed):
            misfit = value_misfit = f"the last worker that took it had no tool {call.name!r} that it could call"
            is_hidden = (
                refusal is not None and refusal.error.info is not None and refusal.error.info.code == "UNKNOWN_TOOL"
            )
            refusal = None if is_hidden else refusal
        elif definition is not None:
            misfit = None if refusal or call.signal.aborted else self._misfit(definition)
            violations = past.resolution and value_violations(definition, past.resolution.value)
            if violations:
                value_misfit = f"the value that resolves it does not fit its tool: {'; '.join(violations)}"
        return Facts(
            aborted=call.attempts.aborted_result() if call.signal.aborted else None,
            refusal=refusal,
            has_tool=definition is not None,
            is_repeatable=self._is_repeatable() or self._was_replayed() or (definition is None and misfit is not None),
            is_replayed=self._is_replayed(),
            misfit=misfit,
            value_misfit=value_misfit,
        )

    def _misfit(self, definition: ToolDefinition) -> str | None:
        """Arguments that never fitted are the model's mistake, so only a tool that has changed can block a call."""
        arguments = self._call.arguments
        if self._was_replayed() and not self._is_replayed():
            return "its tool was resumable, and on the last worker that took it is not"
        if not self._is_resumed or self._past.entry["tool"] in (None, digest_of(definition)):
            return None
        gone = [name for name in arguments.defaults or () if name not in definition.parameters.get("properties", ())]
        if gone and self.has_waited:
            return f"it was shown with a default for {gone[0]!r}, a parameter that its tool no longer has"
        for_body = arguments.for_body(definition)
        is_as_given = for_body is arguments.given
        violations = arguments.violations(definition) if is_as_given else argument_violations(definition, for_body)
        return f"its arguments no longer fit its tool: {'; '.join(violations)}" if violations else None

    def _is_replayed(self) -> bool:
        definition = self._call.binding.definition
        return self._call.name == RUN_CODE or (definition is not None and definition.resumable)

    def _was_replayed(self) -> bool:
        return bool(self._past.children) or f"{self.key}.{self._past.last_attempt}" in self.run.history.steps

    def _is_repeatable(self) -> bool:
        definition = self._call.binding.definition
        return self._is_replayed() or (definition is not None and (definition.idempotent or definition.read_only))

    def _rendered(self, value: Any) -> ToolExecutionResult:
        call = self._call
        assert call.binding.definition is not None
        result: ToolExecutionResult | None
        try:
            result = output.success(call, call.binding.definition, value)
        except BaseException as error:
            result = fail(call, error, "render")
        call.attempts.note_result(result)
        return result or call.attempts.aborted_result()

    def _tell_of_answers(self) -> None:
        for question in self._past.unheard if self._call.phase is not life.Phase.PARKED else ():
            assert question.answer is not None and question.answer_entry is not None
            by, time = question.answer_entry.get("by"), question.answer_entry.get("time")
            self._call.notify(
                life.ItemAnswered(self.run.history.pending(question), word_for(question.answer), by, time)
            )

    def _tell_of_unknown_outcome(self) -> None:
        """A start became a question when its host stopped, so only a resumption can tell the log of it."""
        question = self.run.history.open_questions.get(self._past)
        if question is not None and question is self._past.start and self._call.phase is not life.Phase.PARKED:
            self._call.notify(life.ItemOpened(self.run.history.pending(question)))

    def _tell_of_refused_approval(self) -> None:
        """The log proves by these two events that the call did not start."""
        approval = self._past.approval
        assert approval is not None
        if self._past.ended is None and (is_refusal(approval.answer) or approval.answer == "expired"):
            assert approval.answer is not None
            self._call.enter(life.ApprovalAsked(self.run.history.pending(approval).reason))
            self._call.enter(life.ApprovalDecided(word_for(approval.answer)))

    # Round the body.

    def take_returned(self) -> ToolExecutionResult | None:
        returned = self._past.returned
        return None if returned is None or self._call.attempts.count else result_of(returned)

    async def store_results(self) -> None:
        await self._flush()

    async def store_start(self) -> ToolExecutionFailure | Parked | None:
        call, run = self._call, self.run
        definition = call.binding.definition
        assert definition is not None
        if run.is_full:
            return RECORD_FULL
        if not self._has_stored_start and not run.is_interrupted and not definition.read_only:
            self._has_stored_start = True
            if not self._is_replayed():
                run.withdraw_blocks(self._past)
            self._note_defaults()
            entry = {"type": "started", "id": _new_id(), "time": run.now(), "repeatable": self._is_repeatable()}
            run.in_flight.add(self._past)
            self._note({**entry, "mayWait": True} if call.name != RUN_CODE and manner_of(definition)[1] else entry)
            await self._flush()
        if not run.is_interrupted:
            return None
        return call.attempts.aborted_result() if call.attempts.count else PARKED

    def begin_replay(self) -> BodyReplay:
        """A resumed call goes on with the attempt that it was in, and not with one that had failed."""
        attempt = self.first_attempt + self._call.attempts.count - 1
        self.replay = BodyReplay(self.run, self._call, self._past, f"{self.key}.{attempt}")
        return self.replay

    async def store_outcome(self, outcome: Outcome) -> Outcome:
        call, run, past = self._call, self.run, self._past
        attempts, log = call.attempts, call.batch_state.log
        run.land(past)
        if log is not None and log.error is not None:
            run.interrupt()
        is_waiting = isinstance(outcome, Parked) and isinstance(outcome.cause, Wait)
        is_to_run_again = attempts.has_parked and not is_waiting and not self._is_replayed()
        if self._has_stored_start and (not attempts.count or is_to_run_again):
            self._note({"type": "unstarted"})
        if isinstance(outcome, Parked):
            await self.store_parking(outcome)
            if not (is_waiting and past.wait is not None and await run.look_for_answer(past.wait)):
                return outcome
            outcome = self.recall(None) or PARKED
        if isinstance(outcome, Parked) or past.ended is not None:
            return outcome
        if run.is_interrupted and not (is_waiting or self._is_own_outcome(outcome.result)):
            return PARKED
        if run.is_interrupted and attempts.is_unwrapped:
            if past.start is not None:  # A ``read_only`` body simply runs again.
                self._note({"type": "returned", "result": result_to_json(outcome.result)})
            return PARKED
        if past.start is not None and past.start.answer is None and not attempts.count:
            outcome = self._owning_up_to_earlier_start(outcome)
        binding, self._stored_result = call.binding, outcome.result
        has_hooks = binding.project_content is not None or binding.finalize_content is not None
        self._note(ended_entry(outcome, is_uncancellable=call.stop.is_uncancellable, has_content_hooks=has_hooks))
        if self._has_stored_start and attempts.count and self._is_commit_visible():
            await run.flush()  # The driver has heard of any cancellation.
        return outcome

    async def store_parking(self, parked: Parked) -> None:
        """An item is on the disk before anyone is told of it, so that an answer from elsewhere can find it."""
        if self._note_parking(parked):
            await self.run.flush()

    def note_commit(self, result: ToolExecutionResult) -> None:
        changed = {} if result is self._stored_result else {"result": result_to_json(result)}
        self._note({"type": "committed", **changed})

    def _note_parking(self, parked: Parked) -> bool:
        """Returns whether that has added anything to the record."""
        cause, block, now = parked.cause, self._past.block, self.run.now()
        entry: Entry
        if isinstance(cause, Ask):
            self._note_defaults()
            entry = {"type": "deferred", "id": _new_id(), "reason": cause.reason}
            shown = {"reason": cause.reason, "displayReason": cause.display_reason, "data": cause.data}
        elif isinstance(cause, Wait):
            attempts, definition = self._call.attempts, self._call.binding.definition
            entry = {"type": "waiting", "schema": definition and definition.output.schema}
            shown = {"reason": cause.reason, "data": cause.data}
            if attempts.contexts or attempts.concludes_turn:
                left = ToolExecutionSuccess(None, (), None, attempts.contexts, attempts.concludes_turn)
                entry["result"] = result_to_json(left)
        elif isinstance(cause, Blocked):
            is_same = block is not None and block.answer is None  # The id that a person has been shown must last.
            if block is not None and is_same and block.is_needed and block.entry["reason"] == cause.reason:
                return False
            entry = {"type": "blocked", "id": block.id if block and is_same else _new_id(), "reason": cause.reason}
            shown, now = {"reason": cause.reason}, block.entry["time"] if block and is_same else now
        else:
            self.run.exception = self.run.exception or cause
            return False
        if not isinstance(cause, Blocked) and cause.expires_in is not None:
            entry["expiresAt"] = now + cause.expires_in
        self._note({**entry, "time": now, "shown": {name: fit_to_show(self._call, shown[name]) for name in shown}})
        return True

    def _is_own_outcome(self, result: ToolExecutionResult) -> bool:
        """A failure that follows an interruption may be no more than how the body, or policy, took that."""
        attempts = self._call.attempts
        if is_abort(result):
            return False
        if not attempts.count:
            return not (result.is_error and self._call.signal.aborted)
        if attempts.result is None:
            return False
        return not (attempts.result.is_error and (attempts.was_cut_short or self._is_replayed()))

    def _owning_up_to_earlier_start(self, settled: Settled) -> Settled:
        """A bare refusal would tell the model that nothing has happened, and it might do all of it again."""
        result, past = settled.result, self._past
        is_by_answer = (past.wait and past.wait.answer is not None) or (past.block and is_refusal(past.block.answer))
        if result.error is None or is_abort(result) or is_by_answer:
            return settled
        return Settled(with_remark(result, STARTED_EARLIER), is_reviewed=settled.is_reviewed)

    def _is_commit_visible(self) -> bool:
        """If only a program sees the commit, the outcome can share a write with that program's next start."""
        batch_state = self._call.batch_state
        if batch_state.parent is None or batch_state.parent.name != RUN_CODE:
            return True
        return bool(batch_state.scope_state.hooks.of(POST_EXECUTE) or batch_state.scope_state.hooks.of(RESULT))

    def _note_defaults(self) -> None:
        arguments, recorded = self._call.arguments, self._past.defaults
        if arguments.defaults is not None and (recorded is None or recorded["defaults"] != arguments.defaults):
            shown = arguments.masked_defaults()
            self._note(
                {"type": "defaults", "defaults": arguments.defaults, "shown": shown if isinstance(shown, dict) else {}}
            )

    def _note(self, entry: Entry) -> None:
        history, past = self.run.history, self._past
        before = history.open_questions.get(past)
        self.run.note({**entry, "key": self.key})
        question = history.open_questions.get(past)
        if question is not None and question is not before and entry["type"] != "started":
            self._call.notify(life.ItemOpened(history.pending(question)))

    async def _flush(self) -> None:
        cancellation = await self.run.flush()
        if cancellation is not None:
            raise cancellation


def _with_contexts_of(left: ToolExecutionResult, settled: Settled) -> Settled:
    """What a body had asked for before it raised `Wait` goes with the result that its answer gives it."""
    result = attrs.evolve(settled.result, additional_contexts=FrozenList(left.additional_contexts))
    if left.concludes_turn and not result.is_error:
        result = attrs.evolve(result, concludes_turn=True)
    return Settled(result, is_reviewed=settled.is_reviewed)


def _new_id() -> str:
    return f"p-{os.urandom(12).hex()}"
