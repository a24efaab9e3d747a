"""What a call's past decides: whether it runs, is settled or is parked. This is a pure function.

The rules come in this order, and the first that applies decides.

1. A person's rejection of a blocked call stands.
2. An outcome that is on record stands.
3. An abort ends the call.
4. A body that has raised `Wait` never runs again. Its answer is its outcome.
5. A body that started and left no result runs again only if that is safe, or somebody has said so.
6. A call that its batch refuses does not start.
7. An approval that was refused, has expired or is still open holds, whatever policy says today.
8. A worker that cannot run the call leaves it blocked, and uses up no answer.
"""

from typing import Any, NamedTuple

import attrs

from ..pipeline.decisions import Reject
from ..pipeline.outcomes import PARKED, Blocked, Outcome, Parked, Settled
from ..values.results import ToolExecutionFailure, expired, failure, is_abort, not_approved, with_remark
from .answers import Resolve, StandingAnswer, is_refusal
from .history import CallPast
from .records import MAX_RECORD_BYTES
from .results import Entry, result_of, result_to_json

STARTED_EARLIER = "it had started before its run was resumed, and may have had effects"
OUTCOME_UNKNOWN = failure(
    "the host stopped after this call started; it may have had effects, so check before repeating it",
    "InterruptedCallError",
    "TOOL_OUTCOME_UNKNOWN",
)
RECORD_FULL = failure(
    f"the call did not start, as the record of its run has reached the limit of {MAX_RECORD_BYTES // 2**20} MB",
    "RecordFullError",
    "RECORD_FULL",
)


class Facts(NamedTuple):
    """What is true of a call today, on this worker."""

    aborted: ToolExecutionFailure | None = None  # Its result, if it has been aborted.
    refusal: ToolExecutionFailure | None = None  # What its batch would give it in place of a start.
    has_tool: bool = True
    is_repeatable: bool = False  # Whether its body can run again unasked.
    is_replayed: bool = False  # Whether it is a program or a resumable tool, whose body runs again in any case.
    misfit: str | None = None  # Why this worker cannot run it.
    value_misfit: str | None = None  # Why this worker cannot take the value that it was resolved with.


@attrs.frozen
class Resolved:
    """The call is settled with this value, once its tool has rendered it."""

    value: Any


class Decision(NamedTuple):
    """With no ``action`` the call goes on to policy, and may run. ``entries`` lack only the call's key."""

    action: Outcome | Resolved | None
    entries: tuple[Entry, ...] = ()


def decide(past: CallPast, facts: Facts) -> Decision:
    decision = _decide(past, facts)
    is_blocked = isinstance(decision.action, Parked) and decision.action.cause is not None
    if past.block is not None and past.block is past.open_question() and not is_blocked:
        return Decision(decision.action, ({"type": "unblocked"}, *decision.entries))
    return decision


def ended_entry(settled: Settled, *, is_uncancellable: bool = False, has_content_hooks: bool = False) -> Entry:
    return {
        "type": "ended",
        "result": result_to_json(settled.result),
        "reviewed": settled.is_reviewed,
        "uncancellable": is_uncancellable,
        "hasContentHooks": has_content_hooks,
    }


def _decide(past: CallPast, facts: Facts) -> Decision:
    start, wait, approval = None if past.returned else past.start, past.wait, past.approval
    if past.block is not None and is_refusal(past.block.answer):
        return Decision(Settled(_given_up(past), is_reviewed=past.ended is None))
    if past.ended is not None:
        return _after_its_end(past, past.ended, facts)
    if facts.aborted is not None:
        return Decision(Settled(facts.aborted, is_reviewed=False))
    if wait is not None and (wait.is_needed or (wait.answer is not None and not facts.is_replayed)):
        return _by_answer_to_wait(past, wait.answer, facts)
    if start is not None and start.answer is None and (start.is_needed or not facts.is_repeatable):
        return Decision(PARKED, () if start.is_needed else ({"type": "doubted"},))
    if start is not None and start.answer not in (None, "retry"):
        return _resolved(past, facts) if isinstance(start.answer, Resolve) else Decision(Settled(OUTCOME_UNKNOWN))
    refusal = facts.refusal or (RECORD_FULL if past.entry.get("tooLarge") else None)
    if refusal is not None:
        settled = Settled(refusal if past.start is None else OUTCOME_UNKNOWN, is_reviewed=False)
        # Its commit may be far off, and nobody should be asked about it meanwhile.
        is_asked_in_vain = past.open_question() is not None and not is_abort(refusal)
        return Decision(settled, (ended_entry(settled),) if is_asked_in_vain else ())
    if approval is not None and approval.answer != "allowed-once":
        return _by_refused_approval(past, approval.answer, approval.entry["reason"])
    return Decision(None) if facts.misfit is None else _blocked(facts.misfit)


def _after_its_end(past: CallPast, ended: Entry, facts: Facts) -> Decision:
    if facts.has_tool or not ended.get("hasContentHooks"):
        return Decision(Settled(result_of(ended), is_reviewed=ended["reviewed"]))
    if facts.aborted is not None:  # The hooks may be what redacts the result, so it is not shown without them.
        return Decision(Settled(facts.aborted, is_reviewed=False))
    return _blocked(f"tool {past.entry['name']!r} has run, and the last worker lacked it, so could not show its result")


def _by_answer_to_wait(past: CallPast, answer: StandingAnswer | None, facts: Facts) -> Decision:
    if answer is None:
        return Decision(PARKED)
    if isinstance(answer, Resolve):
        return _resolved(past, facts)
    if answer == "expired":
        return Decision(Settled(expired(past.entry["name"], "input")))
    message = (
        answer.message if isinstance(answer, Reject) else f"what tool {past.entry['name']!r} waited for was refused"
    )
    return Decision(Settled(failure(message, "RejectedError", "REJECTED")))


def _resolved(past: CallPast, facts: Facts) -> Decision:
    assert past.resolution is not None
    return Decision(Resolved(past.resolution.value)) if facts.value_misfit is None else _blocked(facts.value_misfit)


def _by_refused_approval(past: CallPast, answer: StandingAnswer | None, reason: str | None) -> Decision:
    if answer is None:
        return Decision(PARKED)
    name = past.entry["name"]
    return Decision(
        Settled(expired(name, "approval") if answer == "expired" else not_approved(name, _no(answer), reason))
    )


def _given_up(past: CallPast) -> ToolExecutionFailure:
    assert past.block is not None
    message = f"tool {past.entry['name']!r} could not go on, and {_no(past.block.answer)}"
    result = failure(message, "ApprovalError", "NOT_APPROVED")
    return result if past.start is None else with_remark(result, STARTED_EARLIER)


def _no(answer: StandingAnswer | None) -> str:
    return f"the user rejected it: {answer.message}" if isinstance(answer, Reject) else "the user rejected it"


def _blocked(reason: str) -> Decision:
    return Decision(Parked(Blocked(reason)))
