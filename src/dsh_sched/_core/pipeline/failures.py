"""What becomes of an exception from user code.

An exception's message may hold anything, such as a URL with a key. So unless it is a `ToolError`, or the host has
said that its type may be shown, all that leaves is a reference, under which the logger has the cause.
"""

import contextlib
import logging
import traceback
from typing import TypeVar, cast

from ..values.errors import ToolError, ToolOutputError, is_a, leaves, message_of
from ..values.results import ToolExecutionFailure, ToolExecutionResult, failure, failure_from, is_abort
from ..values.striking import struck, struck_failure
from .call import Call
from .hooks import ERROR, PROPAGATE, SHOW, call_plain_user_code, logger
from .outcomes import Blocked, Parked, Parking, Wait

_R = TypeVar("_R", bound=ToolExecutionResult)

_NOT_OURS = "its task was cancelled, though the call was not"
_WITHHELD = "the call failed, and its error could not be put into words"
_NOT_DURABLE = "only a durable run can wait; the host can give the batch a run_id"
_IN_COMPOSITE = "a call beneath a composite tool can wait only if that tool has resumable=True"


def fail(call: Call, error: BaseException, culprit: str) -> ToolExecutionFailure | None:
    """The result for what user code raised, or ``None`` if that was only cancellation.

    It is safe to stop a cancellation here, as the driver has heard of it too. KeyboardInterrupt, SystemExit and
    what the scope propagates go to the batch, which drains and then raises them again.
    """
    causes = _causes_in(call, error)
    return _failure(call, error, causes, culprit, [_listeners_answer(call, each) for each in _ordinary(call, causes)])


def fail_or_park(call: Call, error: BaseException, culprit: str) -> ToolExecutionFailure | Parked | None:
    """As `fail`, at a point where a durable call can be parked. Only a body can ask to wait."""
    causes = _causes_in(call, error)
    parkings = [cause.parked for cause in causes if type(cause) is Parking]
    if call.record is not None and not any(is_a(cause, KeyboardInterrupt, SystemExit) for cause in causes):
        for cause in causes:
            if _is_propagated(call, cause):
                _listeners_answer(call, cause)  # The batch raises only one, and does not say whose. They can tell.
                return Parked(cause)
        if parkings:
            return parkings[0]
    answers = [_listeners_answer(call, cause) for cause in _ordinary(call, causes)]
    if culprit == "body" and answers and all(isinstance(answer, Wait) for answer in answers):
        return Parked(cast(Wait, answers[0])) if call.record is not None else _cannot_wait(call, str(answers[0]))
    return _failure(call, error, causes, culprit, answers)


def unless_it_waited(call: Call, failed: ToolExecutionFailure, culprit: str) -> ToolExecutionFailure | Parked:
    """A fault of this worker's must not use up the answer that a call has waited for, so such a call is blocked."""
    if call.record is None or not call.record.has_waited or call.signal.aborted or is_abort(failed):
        return failed
    return Parked(Blocked(f"{culprit} failed on the last worker that took it: {failed.error.message}"))


def why_it_cannot_wait(call: Call) -> str:
    above = call.batch_state.parent
    return _IN_COMPOSITE if above is not None and above.has_lasting_key else _NOT_DURABLE


def without_secrets(call: Call, result: _R) -> _R:
    """The result, with the secrets of the call struck from it if it is a failure."""
    if not isinstance(result, ToolExecutionFailure) or not (secrets := call.arguments.secrets()):
        return result
    return cast(_R, struck_failure(result, secrets))


def _cannot_wait(call: Call, reason: str) -> ToolExecutionFailure:
    message = f"tool {call.name!r} has run and must wait ({reason}), but {why_it_cannot_wait(call)}"
    return failure(message, "CannotWaitError", "CANNOT_WAIT")


def _causes_in(call: Call, error: BaseException) -> list[BaseException]:
    backend = call.scope_state.backend
    causes = [leaf for leaf in leaves(error) if not is_a(leaf, backend.Cancelled)]
    return causes if causes or call.signal.aborted or backend.was_cancelled() else [RuntimeError(_NOT_OURS)]


def _is_propagated(call: Call, cause: BaseException) -> bool:
    """The pipeline's own exceptions are not, however broad a class the scope has named."""
    is_named = any(is_a(cause, *kinds) for kinds in call.scope_state.hooks.of(PROPAGATE))
    return is_named and not is_a(cause, ToolOutputError, Wait, Parking)


def _for_the_batch(call: Call, causes: list[BaseException]) -> BaseException | None:
    return next(
        (each for each in causes if is_a(each, KeyboardInterrupt, SystemExit) or _is_propagated(call, each)), None
    )


def _ordinary(call: Call, causes: list[BaseException]) -> list[BaseException]:
    return causes if _for_the_batch(call, causes) is None else []


def _failure(
    call: Call, error: BaseException, causes: list[BaseException], culprit: str, answers: list[str | Wait | None]
) -> ToolExecutionFailure | None:
    if not causes:
        return None
    raised = _for_the_batch(call, causes)
    if raised is not None:
        call.batch_state.interrupt(raised)
        return call.attempts.aborted_result()
    return without_secrets(call, failure_from(*causes, messages=_explain(call, error, causes, culprit, answers)))


def explain(call: Call, error: BaseException, culprit: str) -> str:
    """What the model is told of an exception that the pipeline words into a failure of its own."""
    return _explain(call, error, [error], culprit, [_listeners_answer(call, error)])[0]


def _explain(
    call: Call, error: BaseException, causes: list[BaseException], culprit: str, answers: list[str | Wait | None]
) -> list[str]:
    """What the model is told of each of the ``causes`` in ``error``. The logger gets all that is unexpected."""
    messages = [_words_for(call, cause, answer) for cause, answer in zip(causes, answers, strict=True)]
    fault = call.batch_state.fault  # The caller is about to get that one.
    if not all(is_a(cause, ToolError) or cause is fault for cause in causes):
        report(call, error, culprit, logging.ERROR if None in messages else logging.WARNING)
    reference = f"an internal error occurred (reference {call.uid})"
    return [reference if message is None else message for message in messages]


def report(call: Call, error: BaseException, culprit: str, level: int = logging.WARNING) -> None:
    """Give the logger an exception under the call's reference. Where secrets may be in it, it gets only text."""
    headline, facts = "reference %s: the %s of a call to %r raised", (call.uid, culprit, call.name)
    try:
        if secrets := call.arguments.secrets():
            text = struck("".join(traceback.format_exception(error)), secrets)
            logger.log(level, headline + "\n%s", *facts, text)
        else:
            logger.log(level, headline, *facts, exc_info=error)
    except BaseException:  # Even formatting an exception runs its code, and a handler may fail too.
        with contextlib.suppress(Exception):
            logger.log(level, headline + " %s", *facts, type(error))


def _words_for(call: Call, error: BaseException, answer: str | Wait | None) -> str | None:
    """The words that may be shown for an exception, or ``None`` if it is to be masked."""
    if isinstance(answer, str):
        return answer
    return message_of(error) if is_a(error, ToolError) or _is_shown(call, error) else None


def _is_shown(call: Call, error: BaseException) -> bool:
    for kinds in reversed(call.scope_state.hooks.of(SHOW)):
        if not kinds or is_a(error, *kinds):
            return bool(kinds)
    return False


def _listeners_answer(call: Call, error: BaseException) -> str | Wait | None:
    """Every listener hears of the exception. The first to give words, or a `Wait` that it stands for, decides."""
    if is_a(error, Wait):
        return cast(Wait, error)
    first = None
    for listener in call.scope_state.hooks.of(ERROR):
        try:
            answer = call_plain_user_code(listener, call.execution, error)
            if answer is not None and not isinstance(answer, (str, Wait)):
                raise TypeError(f"a {ERROR} listener returned {type(answer).__name__}; it must return words or None")
        except BaseException as raised:
            report(call, raised, f"{ERROR} listener")
            answer = _WITHHELD  # It may have been the one that hides the message.
        first = answer if first is None else first
    return first
