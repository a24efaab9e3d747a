"""The words that the cards, the figures and the timelines share."""

from ..escaping import one_line
from .calls import LoggedCall, Question

_AWAITED = {
    "approval": "approval",
    "unknown": "a decision on its unknown outcome",
    "input": "input",
    "blocked": "a worker that can run it",
}
_ANSWERS = {"allowed-once": "allowed once", "retry": "told to retry", "fail": "told to fail"}
_LARGE_UNITS = ((172_800, 86_400, "days"), (7_200, 3_600, "h"), (600, 60, "min"))  # From, seconds in one, name.


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:,.1f} s"


def story(question: Question, call: LoggedCall) -> str:
    """How long the call waited, for what, and what came of it."""
    awaited = _AWAITED.get(question.kind) or one_line(question.kind, 40)
    if question.answer is None or question.answered_at is None:
        is_over = call.is_final or question is not call.questions[-1]
        return f"Waited for {awaited}, with no answer in the log" if is_over else f"Waiting for {awaited}"
    waited = _long_duration(max(question.answered_at - question.asked_at, 0))
    bound = "up to " if question.pending_id is None else ""
    return f"Waited {bound}{waited} for {awaited}: {_ANSWERS.get(question.answer) or one_line(question.answer, 40)}"


def story_with_author(question: Question, call: LoggedCall) -> str:
    return story(question, call) + (f" by {one_line(question.by)}" if question.by else "")


def _long_duration(seconds: float) -> str:
    for least, unit, name in _LARGE_UNITS:
        if seconds >= least:
            return f"{seconds / unit:,.1f} {name}"
    return f"{seconds:.0f} s" if seconds >= 10 else duration(seconds)
