"""The first stage: pre-execute policy, approval and guards."""

from typing import get_args

from ..tools.definition import ToolDefinition
from ..tools.registry import RESERVED, RUN_CODE
from ..values.errors import ToolArgsError, ToolErrorInfo, ToolFailure, ToolNotFoundError
from ..values.results import ABORTED_BEFORE_DISPATCH, SUSPENDED, ToolExecutionFailure, failure_from
from .call import Call
from .decisions import Allow, ApprovalOutcome, ApprovalRequest, Ask, Cancel, Deny, Reject
from .failures import fail
from .hooks import GUARD, PRE_EXECUTE, call_plain_user_code, call_user_code, waterfall
from .life import ApprovalAsked, ApprovalDecided

_ALLOW = Allow()
_NOT_APPROVED = {
    "rejected": "the user rejected it",
    "cancelled": "the request was cancelled",
    "unavailable": "no one is available to give it",
}
_NO_APPROVER = 'there is no approver; the host can run calls in runtime.agent("name", approver=...)'
_NOT_DURABLE = "the answer was deferred, but only a durable run can wait; the host can give the batch a run_id"
_IN_COMPOSITE = "the answer was deferred, but a call beneath a composite tool cannot wait, as that tool cannot resume"


async def admit(call: Call) -> bool:
    """Whether the call may be dispatched. If not, it is settled or parked. Raises nothing."""
    refusal = refusal_on_entry(call)
    if call.record is not None and call.record.recall(refusal):
        return False
    if refusal is not None:
        call.settle(refusal, reviewed=False)
        return False
    listeners = call.origin.site.hooks.of(PRE_EXECUTE)
    try:
        decision = await waterfall(listeners, (call.execution,), _allow) if listeners else _ALLOW
        if listeners:
            refusal = (None if decision is _ALLOW else await _decide(call, decision)) or call.obstacle()
        verdict = refusal or _ask_guards(call)
        if isinstance(verdict, Ask) and not isinstance(decision, Ask):
            verdict = await _decide(call, verdict) or call.obstacle() or _ask_guards(call)
        refusal = (None if isinstance(verdict, Ask) else verdict) or call.claims_error
    except BaseException as error:
        result = fail(call, error, "policy")
        call.settle(result or call.aborted_result(), reviewed=result is None)
        return False
    if refusal:
        call.settle(refusal, reviewed=True)
    return refusal is None


def refusal_on_entry(call: Call) -> ToolExecutionFailure | None:
    """Look up the tool, and give the result of a call that enters no policy."""
    definition = call.origin.site.layer.resolve(call.name)
    if definition is not None:
        refusal = mode_refusal(call)
        if refusal is not None:
            return call.obstacle() or refusal
        call.bind(definition)
    if call.malformed is None:
        return call.obstacle()
    message = f"the arguments are not valid JSON ({call.malformed.problem}); send them again as one JSON object"
    return call.obstacle() or failure_from(ToolArgsError(message))


def mode_refusal(call: Call) -> ToolExecutionFailure | None:
    """For a tool that exists: the result, if the scope offers it to programs alone."""
    if call.origin.parent is not None or call.origin.site.layer.mode != "ptc" or call.name in RESERVED:
        return None
    message = f"tool {call.name!r} cannot be called directly; call it from a program that you pass to {RUN_CODE}"
    return failure_from(ToolNotFoundError(message))


def arguments_refusal(call: Call, definition: ToolDefinition) -> ToolExecutionFailure | None:
    violations = call.violations(definition)
    return failure_from(ToolArgsError(f"invalid arguments: {'; '.join(violations)}")) if violations else None


def rejection(call: Call, answer: str | Reject, reason: str | None) -> ToolExecutionFailure:
    if isinstance(answer, Reject):
        return _not_approved(call, f"the user rejected it: {answer.message}", reason)
    return _not_approved(call, _NOT_APPROVED[answer], reason)


async def _allow() -> Allow:
    return _ALLOW


async def _decide(call: Call, decision: object) -> ToolExecutionFailure | None:
    match decision:
        case Allow():
            return None
        case Deny(reason, info):
            return ToolExecutionFailure(ToolFailure(reason, info))
        case Cancel():
            return ABORTED_BEFORE_DISPATCH
        case Ask():
            invalid = None if call.definition is None else arguments_refusal(call, call.definition)
            return call.obstacle() or invalid or call.claims_error or await _seek_approval(call, decision)
    raise TypeError(
        f"a {PRE_EXECUTE} listener returned {type(decision).__name__}; "
        "it must return await next(), Allow, Deny, Cancel or Ask"
    )


async def _seek_approval(call: Call, ask: Ask) -> ToolExecutionFailure | None:
    _enter(call, ApprovalAsked(ask.reason))
    refusal = call.obstacle()  # The log may have failed, or a watcher may have aborted the call.
    if refusal is not None:
        _enter(call, ApprovalDecided("cancelled"))
        return refusal
    record = call.record
    answer = (record and record.approval()) or await _ask_approver(call, ask)
    outcome = "rejected" if isinstance(answer, Reject) else answer
    cannot_wait = outcome == "deferred" and record is None
    _enter(call, ApprovalDecided("unavailable" if cannot_wait else outcome))
    if record is not None:
        record.note_approval(ask, outcome)
    if outcome == "allowed-once":
        return None
    if call.is_parked:
        return SUSPENDED
    if outcome == "cancelled" and call.signal.aborted:
        return call.aborted_result()
    if not cannot_wait:
        return rejection(call, answer, ask.reason)
    if call.origin.site.approver is None:
        return _not_approved(call, _NO_APPROVER, ask.reason)
    return _not_approved(call, _IN_COMPOSITE if _is_beneath_a_durable_call(call) else _NOT_DURABLE, ask.reason)


def _enter(call: Call, event: ApprovalAsked | ApprovalDecided) -> None:
    call.enter(event)
    above = call.origin.parent
    while above is not None:
        for watcher in above.approval_watchers:
            watcher.call_changed(call, event)
        above = above.origin.parent


async def _ask_approver(call: Call, ask: Ask) -> str | Reject:
    approver = call.origin.site.approver
    if approver is None:
        return "deferred"
    try:
        answer = await call_user_code(approver, ApprovalRequest(call.execution, ask.reason, ask.display_reason))
        if isinstance(answer, Reject) or (type(answer) is str and answer in get_args(ApprovalOutcome)):
            return answer
        raise TypeError(f"the approver answered {answer!r}, not a Reject or one of {get_args(ApprovalOutcome)}")
    except BaseException as error:
        is_cancelled = fail(call, error, "approver") is None or call.signal.aborted or call.is_parked
        return "cancelled" if is_cancelled else "unavailable"


def _is_beneath_a_durable_call(call: Call) -> bool:
    parent = call.origin.parent
    return parent is not None and (parent.record is not None or _is_beneath_a_durable_call(parent))


def _not_approved(call: Call, why: str, reason: str | None) -> ToolExecutionFailure:
    message = f"tool {call.name!r} needs approval, and {why}"
    return ToolExecutionFailure(ToolFailure(message, ToolErrorInfo("ApprovalError", "NOT_APPROVED", reason)))


def _ask_guards(call: Call) -> ToolExecutionFailure | Ask | None:
    """The first denial, or else the first guard's wish for an approval."""
    ask = None
    for guard in call.origin.site.hooks.of(GUARD):
        verdict = call_plain_user_code(guard, call.execution)
        if isinstance(verdict, str):
            return ToolExecutionFailure(ToolFailure(verdict))
        if verdict is not None and not isinstance(verdict, Ask):
            raise TypeError(f"a guard returned {type(verdict).__name__}; it must return a reason, Ask or None")
        ask = ask or verdict
    return ask
