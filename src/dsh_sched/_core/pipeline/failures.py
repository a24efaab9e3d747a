"""What becomes of an exception from user code.

An exception's message may hold anything, such as a URL with a key. So unless it is a `ToolError`, or the host has
said that its type may be shown, all that leaves is a reference, under which the logger has the cause.
"""

import contextlib
import logging
import traceback

from ..values.errors import ToolError, ToolOutputError, is_a, leaves, message_of
from ..values.results import SUSPENDED, ToolExecutionFailure, failure_from
from .call import Call
from .hooks import ERROR, PROPAGATE, SHOW, call_plain_user_code, logger

_NOT_OURS = "its task was cancelled, though the call was not"
_WITHHELD = "the call failed, and its error could not be put into words"


def fail(call: Call, error: BaseException, culprit: str, *, can_park: bool = True) -> ToolExecutionFailure | None:
    """The result for what user code raised, or ``None`` if that was only cancellation.

    It is safe to stop a cancellation here, as the driver has heard of it too. KeyboardInterrupt, SystemExit and
    what the scope propagates go to the batch, which drains and then raises them again.
    """
    site = call.origin.site
    causes = [leaf for leaf in leaves(error) if not is_a(leaf, site.backend.Cancelled)]
    if not causes:
        if call.signal.aborted or site.backend.was_cancelled():
            return None
        causes = [RuntimeError(_NOT_OURS)]
    propagated = [kind for kinds in site.hooks.of(PROPAGATE) for kind in kinds]
    for cause in causes:
        if is_a(cause, ToolOutputError):  # The pipeline's own, however broad a class is propagated.
            continue
        if can_park and call.record is not None and is_a(cause, *propagated):
            call.record.park_for(cause)
            _listeners_words(call, cause)  # The batch raises only one, and does not say whose. Listeners can tell.
            return SUSPENDED
        if is_a(cause, KeyboardInterrupt, SystemExit, *propagated):
            call.origin.interrupt(cause)
            return call.aborted_result()
    if call.is_parked:
        return SUSPENDED
    return call.strike_secrets(failure_from(*causes, messages=explain(call, error, causes, culprit)))


def explain(call: Call, error: BaseException, causes: list[BaseException], culprit: str) -> list[str]:
    """What the model is told of each of the ``causes`` in ``error``. The logger gets all that is unexpected."""
    messages = [_words_for(call, cause) for cause in causes]
    fault = call.origin.fault  # The caller is about to get that one.
    if not all(is_a(cause, ToolError) or cause is fault for cause in causes):
        report(call, error, culprit, logging.ERROR if None in messages else logging.WARNING)
    reference = f"an internal error occurred (reference {call.uid})"
    return [reference if message is None else message for message in messages]


def report(call: Call, error: BaseException, culprit: str, level: int = logging.WARNING) -> None:
    """Give the logger an exception under the call's reference. Where secrets may be in it, it gets only text."""
    headline, facts = "reference %s: the %s of a call to %r raised", (call.uid, culprit, call.name)
    try:
        if call.secrets():
            text = call.without_secrets("".join(traceback.format_exception(error)))
            logger.log(level, headline + "\n%s", *facts, text)
        else:
            logger.log(level, headline, *facts, exc_info=error)
    except BaseException:  # Even formatting an exception runs its code, and a handler may fail too.
        with contextlib.suppress(Exception):
            logger.log(level, headline + " %s", *facts, type(error))


def _words_for(call: Call, error: BaseException) -> str | None:
    """The words that may be shown for an exception, or ``None`` if it is to be masked."""
    words = _listeners_words(call, error)
    if words is None and (is_a(error, ToolError) or _is_shown(call, error)):
        return message_of(error)
    return words


def _is_shown(call: Call, error: BaseException) -> bool:
    for kinds in reversed(call.origin.site.hooks.of(SHOW)):
        if not kinds or is_a(error, *kinds):
            return bool(kinds)
    return False


def _listeners_words(call: Call, error: BaseException) -> str | None:
    """Every listener hears of the exception, and the first to give words decides."""
    words = None
    for listener in call.origin.site.hooks.of(ERROR):
        try:
            answer = call_plain_user_code(listener, call.execution, error)
            if answer is not None and not isinstance(answer, str):
                raise TypeError(f"a {ERROR} listener returned {type(answer).__name__}; it must return words or None")
        except BaseException as failure:
            report(call, failure, f"{ERROR} listener")
            answer = _WITHHELD  # It may have been the one that hides the message.
        words = answer if words is None else words
    return words
