"""The first stage: what the call's past decides, pre-execute policy, approval and guards."""

import math
from collections.abc import Sequence
from typing import get_args

from ..tools.definition import ToolDefinition
from ..tools.registry import RUN_CODE
from ..values.errors import ToolArgsError, ToolError, ToolFailure, ToolNotFoundError, is_a
from ..values.results import ABORTED_BEFORE_DISPATCH, ToolExecutionFailure, expired, failure_from, not_approved
from ..values.striking import struck
from .call import Call
from .classify import CLAIMS_FAILED
from .decisions import Allow, AnyApproval, ApprovalOutcome, ApprovalRequest, Ask, Cancel, Deny, Reject
from .failures import fail, fail_or_park, unless_it_waited, why_it_cannot_wait
from .hooks import GUARD, PRE_EXECUTE, call_plain_user_code, call_user_code, waterfall
from .life import ApprovalAsked, ApprovalDecided
from .outcomes import PARKED, Outcome, Parked, Parking, Settled

_ALLOW = Allow()
_MAX_APPROVALS = 10  # Of one call. Past these, a guard's reason is taken to change each time.
_NOT_APPROVED = {
    "rejected": "the user rejected it",
    "cancelled": "the request was cancelled",
    "unavailable": "no one is available to give it",
}
_NO_APPROVER = (
    'there is no approver; the host can run calls in runtime.agent("name", approver=...), or give the batch a run_id'
)


async def admit(call: Call) -> Outcome | None:
    """The outcome of a call that gets no further, or ``None`` if it may be dispatched. Raises nothing."""
    record = call.record
    try:
        if record is not None and record.must_catch_up and not await record.catch_up():
            return PARKED
    except call.scope_state.backend.Cancelled:
        return refuse(call, call.attempts.aborted_result())
    refusal = _refusal_on_entry(call)
    if record is not None and (recalled := record.recall(refusal)) is not None:
        return recalled
    if refusal is not None:
        return Settled(refusal, is_reviewed=False)
    hooks = call.scope_state.hooks
    try:
        verdict = await _judge(call) if hooks.of(PRE_EXECUTE) or hooks.of(GUARD) else None
    except BaseException as error:
        failed = fail_or_park(call, error, "policy")
        if isinstance(failed, ToolExecutionFailure) and not is_a(error, ToolError):
            failed = unless_it_waited(call, failed, "policy")
        if isinstance(failed, Parked):
            return failed
        return Settled(failed or call.attempts.aborted_result(), is_reviewed=failed is None)
    if verdict is None and call.binding.claims_error is None:
        return None
    verdict = verdict or _claims_refusal(call)
    return Settled(verdict) if isinstance(verdict, ToolExecutionFailure) else verdict


def refuse(call: Call, refusal: ToolExecutionFailure) -> Outcome:
    """The outcome of a call that its batch will not start. In a durable run, its past may give it another."""
    _refusal_on_entry(call)
    return (call.record and call.record.recall(refusal)) or Settled(refusal, is_reviewed=False)


async def ask_ahead(call: Call) -> None:
    """Open the item that a queued call of a durable run will need, if it will. Policy judges it again at its start."""
    record, definition = call.record, call.binding.look_up()
    if record is None or record.has_waited or definition is None or call.scope_state.approver is not None:
        return
    if call.obstacle() or mode_refusal(call) or call.arguments.malformed or call.arguments.violations(definition):
        return
    call.arguments.take_defaults_of(definition)
    try:
        decision = await waterfall(call.scope_state.hooks.of(PRE_EXECUTE), (call.execution,), _allow)
        decision = _ask_guards(call) if isinstance(decision, Allow) else decision
    except (Exception, call.scope_state.backend.Cancelled):  # If it fails again at the start, that counts.
        return
    except BaseException as error:
        fail(call, error, "policy")
        return
    if isinstance(decision, Ask) and not call.obstacle():
        await record.store_parking(Parked(decision))


def mode_refusal(call: Call) -> ToolExecutionFailure | None:
    """For a tool that has just been looked up: the result, if the scope offers it to programs alone."""
    if call.batch_state.parent is not None or not call.binding.is_for_programs:
        return None
    message = f"tool {call.name!r} cannot be called directly; call it from a program that you pass to {RUN_CODE}"
    return failure_from(ToolNotFoundError(message))


def arguments_refusal(call: Call, definition: ToolDefinition) -> ToolExecutionFailure | None:
    violations = call.arguments.violations(definition)
    return failure_from(ToolArgsError(f"invalid arguments: {'; '.join(violations)}")) if violations else None


def _refusal_on_entry(call: Call) -> ToolExecutionFailure | None:
    """Bind the call to its tool, and give the result of a call that enters no policy."""
    definition = call.binding.look_up()
    if definition is not None:
        if call.binding.is_for_programs and (refusal := mode_refusal(call)) is not None:
            return call.obstacle() or refusal
        call.binding.bind(definition)
    malformed = call.arguments.malformed
    if malformed is None:
        return call.obstacle()
    fault = "are not valid JSON" if malformed.text else "cannot be used"
    message = f"the arguments {fault} ({malformed.problem}); send them again as one JSON object"
    return call.obstacle() or failure_from(ToolArgsError(message))


def _claims_refusal(call: Call) -> ToolExecutionFailure | Parked | None:
    error = call.binding.claims_error
    if error is None or error.error.info is None or error.error.info.code != CLAIMS_FAILED:
        return error
    return unless_it_waited(call, error, "the claims function")


async def _allow() -> Allow:
    return _ALLOW


async def _judge(call: Call) -> ToolExecutionFailure | Parked | None:
    """Guards come last, and are asked again after each approval, until all that they ask has been approved."""
    listeners = call.scope_state.hooks.of(PRE_EXECUTE)
    decision = await waterfall(listeners, (call.execution,), _allow) if listeners else _ALLOW
    approved: list[str | None] = []
    while True:
        if decision is not _ALLOW and (refusal := await _follow(call, decision)):
            return refusal
        approved += [decision.reason] if isinstance(decision, Ask) else []
        decision = call.obstacle() or _ask_guards(call, approved)
        if not isinstance(decision, Ask):
            return decision
        if len(approved) == _MAX_APPROVALS:
            raise RuntimeError(f"a guard still asks after {_MAX_APPROVALS} approvals; keep its reason the same")


async def _follow(call: Call, decision: object) -> ToolExecutionFailure | Parked | None:
    match decision:
        case Allow():
            return None
        case Deny(reason, info):
            return ToolExecutionFailure(ToolFailure(reason, info))
        case Cancel():
            return ABORTED_BEFORE_DISPATCH
        case Ask():
            definition = call.binding.definition
            invalid = None if definition is None else arguments_refusal(call, definition)
            return call.obstacle() or invalid or _claims_refusal(call) or await _seek_approval(call, decision)
    raise TypeError(
        f"a {PRE_EXECUTE} listener returned {type(decision).__name__}; "
        "it must return await next(), Allow, Deny, Cancel or Ask"
    )


def _ask_guards(call: Call, approved: Sequence[str | None] = ()) -> ToolExecutionFailure | Ask | None:
    """The first denial, or else the first question that the reasons which have been ``approved`` do not cover."""
    ask = None
    for guard in call.scope_state.hooks.of(GUARD):
        verdict = call_plain_user_code(guard, call.execution)
        if isinstance(verdict, str):
            return ToolExecutionFailure(ToolFailure(verdict))
        if verdict is not None and not isinstance(verdict, Ask):
            raise TypeError(f"a guard returned {type(verdict).__name__}; it must return a reason, Ask or None")
        if verdict is not None and not (approved and (isinstance(verdict, AnyApproval) or verdict.reason in approved)):
            ask = ask or verdict
    return ask


async def _seek_approval(call: Call, ask: Ask) -> ToolExecutionFailure | Parked | None:
    """Each request is followed by one decision, whatever happens to the approver."""
    secrets = call.arguments.secrets()
    _enter(call, ApprovalAsked(struck(ask.reason, secrets) if secrets and ask.reason else ask.reason))
    call.note_asking(call.scope_state.stamps.wall_time())
    record, word = call.record, "cancelled"
    try:
        refusal = call.obstacle()  # The log may have failed, or a watcher may have aborted the call.
        if refusal is not None:
            return refusal
        answer = "allowed-once" if record is not None and record.is_approved(ask) else await _ask_approver(call, ask)
        word = "rejected" if isinstance(answer, Reject) else answer
        word = "unavailable" if word == "deferred" and record is None else word
    finally:
        _enter(call, ApprovalDecided(word))
    if word == "allowed-once":
        if record is not None:
            record.note_approval(ask)
        return None
    if word == "deferred":
        return Parked(ask)
    if word == "cancelled" and call.signal.aborted:
        return call.attempts.aborted_result()
    if word == "expired":
        return expired(call.name, "approval")
    return not_approved(call.name, _why_not_approved(call, answer), ask.reason)


def _why_not_approved(call: Call, answer: str | Reject) -> str:
    if isinstance(answer, Reject):
        return f"the user rejected it: {answer.message}"
    if answer != "deferred":
        return _NOT_APPROVED[answer]
    if call.scope_state.approver is not None:
        return f"the answer was deferred, but {why_it_cannot_wait(call)}"
    above = call.batch_state.parent
    return f"it would have to wait, but {why_it_cannot_wait(call)}" if above and above.has_lasting_key else _NO_APPROVER


def _enter(call: Call, step: ApprovalAsked | ApprovalDecided) -> None:
    call.enter(step)
    above = call.batch_state.parent
    while above is not None:
        for watcher in above.watchers_below:
            watcher.call_changed(call, step)
        above = above.batch_state.parent


async def _ask_approver(call: Call, ask: Ask) -> str | Reject:
    approver, backend = call.scope_state.approver, call.scope_state.backend
    if approver is None:
        return "deferred"
    request = ApprovalRequest(call.execution, ask.reason, ask.display_reason, ask.data)
    try:
        if call.record is not None:  # What a person is asked about may rest on results that are not yet stored.
            await call.record.store_results()
        answer, deadline = "expired", math.inf if ask.expires_in is None else backend.now() + ask.expires_in
        if ask.expires_in is None:
            answer = await call_user_code(approver, request)
        else:
            with backend.cancel_scope(deadline=deadline):
                answer = await call_user_code(approver, request)
        if backend.now() >= deadline:
            return "expired"
        if isinstance(answer, Reject) or (type(answer) is str and answer in get_args(ApprovalOutcome)):
            return answer
        raise TypeError(f"the approver answered {answer!r}, not a Reject or one of {get_args(ApprovalOutcome)}")
    except BaseException as error:
        failed = fail_or_park(call, error, "approver")
        if isinstance(failed, Parked):
            raise Parking(failed) from None
        return "cancelled" if failed is None or call.signal.aborted else "unavailable"
