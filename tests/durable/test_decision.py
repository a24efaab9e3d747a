"""What a call's past decides, as a table: the record's entries and today's facts, then the decision."""

import pytest

from dsh_sched._core.durable.decision import Facts, Resolved, decide
from dsh_sched._core.durable.history import History
from dsh_sched._core.pipeline.outcomes import Parked
from dsh_sched._core.values.results import ABORTED, failure

SKIPPED = failure("skipped", "ToolSkippedError", "SKIPPED")
WAIT_ID = "n-0"


def answer(item, given):
    return {"type": "answer", "id": item, "answer": given}


ASKED = [{"type": "deferred", "id": "a", "reason": "why"}]
ALLOWED = [*ASKED, answer("a", "allowed-once")]
STARTED = [{"type": "started", "id": "s", "mayWait": True}]
REPEATABLE = [{"type": "started", "id": "s", "repeatable": True, "mayWait": True}]
WAITING = [*STARTED, {"type": "waiting"}]
RESULT = {"content": [], "value": 1}
RETURNED = [*STARTED, {"type": "returned", "result": RESULT}]
ENDED = [*STARTED, {"type": "ended", "result": RESULT, "reviewed": True}]
HOOKED = [*STARTED, {"type": "ended", "result": RESULT, "reviewed": True, "hasContentHooks": True}]
BLOCKED = [*ALLOWED, {"type": "blocked", "id": "b", "reason": "no tool"}]

TABLE = [
    # A call with no past.
    ([], {}, "run"),
    ([], {"aborted": ABORTED}, "ABORTED"),
    ([], {"refusal": SKIPPED}, "SKIPPED"),
    ([], {"misfit": "gone"}, "blocked"),
    # A body whose wrappers were cut short.
    (RETURNED, {}, "run"),
    (RETURNED, {"aborted": ABORTED}, "ABORTED"),
    (RETURNED, {"refusal": SKIPPED}, "TOOL_OUTCOME_UNKNOWN"),
    ([*RETURNED, {"type": "started", "id": "t"}], {}, "park"),
    # Approvals.
    (ASKED, {}, "park"),
    (ASKED, {"misfit": "gone"}, "park"),
    (ASKED, {"refusal": SKIPPED}, "SKIPPED + ended"),
    (ASKED, {"aborted": ABORTED}, "ABORTED"),
    (ALLOWED, {}, "run"),
    (ALLOWED, {"misfit": "gone"}, "blocked"),
    ([*ASKED, answer("a", "rejected")], {"misfit": "gone"}, "NOT_APPROVED"),
    ([*ASKED, answer("a", {"reject": "no"})], {}, "NOT_APPROVED"),
    ([*ASKED, answer("a", "expired")], {}, "EXPIRED"),
    # A start with no outcome.
    (STARTED, {}, "park"),
    (STARTED, {"is_repeatable": True}, "park"),
    (STARTED, {"refusal": SKIPPED}, "park"),
    (STARTED, {"aborted": ABORTED}, "ABORTED"),
    (REPEATABLE, {"is_repeatable": True}, "run"),
    (REPEATABLE, {}, "park + doubted"),
    (REPEATABLE, {"is_repeatable": True, "refusal": SKIPPED}, "TOOL_OUTCOME_UNKNOWN"),
    ([*STARTED, {"type": "unstarted"}], {}, "run"),
    ([*STARTED, answer("s", "retry")], {}, "run"),
    ([*STARTED, answer("s", "fail")], {}, "TOOL_OUTCOME_UNKNOWN"),
    ([*STARTED, answer("s", {"resolve": 5})], {}, "value 5"),
    ([*STARTED, answer("s", {"resolve": 5})], {"value_misfit": "gone"}, "blocked"),
    # Waits.
    (WAITING, {"is_repeatable": True}, "park"),
    (WAITING, {"aborted": ABORTED}, "ABORTED"),
    ([*WAITING, answer(WAIT_ID, {"resolve": 5})], {"refusal": SKIPPED}, "value 5"),
    ([*WAITING, answer(WAIT_ID, {"reject": "no"})], {}, "REJECTED"),
    ([*WAITING, answer(WAIT_ID, "expired")], {}, "EXPIRED"),
    ([*STARTED, answer(WAIT_ID, {"resolve": 5})], {}, "value 5"),
    ([*REPEATABLE, answer(WAIT_ID, {"resolve": 5})], {"is_repeatable": True, "is_replayed": True}, "run"),
    # Outcomes.
    (ENDED, {"aborted": ABORTED}, "ok"),
    (ENDED, {"has_tool": False, "misfit": "gone"}, "ok"),
    (HOOKED, {}, "ok"),
    (HOOKED, {"has_tool": False}, "blocked"),
    (HOOKED, {"has_tool": False, "aborted": ABORTED}, "ABORTED"),
    # Blocks.
    (BLOCKED, {"misfit": "gone"}, "blocked"),
    (BLOCKED, {}, "run + unblocked"),
    ([*BLOCKED, answer("b", "retry")], {}, "run"),
    ([*BLOCKED, answer("b", "rejected")], {}, "NOT_APPROVED"),
]


def words_for(action):
    if action is None:
        return "run"
    if isinstance(action, Resolved):
        return f"value {action.value}"
    if isinstance(action, Parked):
        return "park" if action.cause is None else "blocked"
    return action.result.error.info.code if action.result.is_error else "ok"


@pytest.mark.parametrize(("entries", "facts", "expected"), TABLE)
def test_the_decision(entries, facts, expected):
    history = History("r", ())
    history.apply({"type": "run", "version": 2, "nonce": "n", "ordered": True, "stopOnError": False})
    for entry in ({"type": "call", "callId": "c", "name": "pay", "arguments": {}}, *entries):
        history.apply({"key": "0", **entry})
    before = repr(history.open_questions.keys()), history.calls["0"].ended
    action, appended = decide(history.calls["0"], Facts(**facts))
    assert " + ".join([words_for(action), *(entry["type"] for entry in appended)]) == expected
    assert (repr(history.open_questions.keys()), history.calls["0"].ended) == before
