"""The scheduler's promises, stated over a trace. Each check yields the name of a broken one, and the evidence.

They are written from the documented contract and share no code with the scheduler.

These are all the invariants of the kit, with those that its other modules check.

- "one result per call": `tools/result` fires once for each call, and the batch holds those results.
- "finalize_content once": It runs exactly once for each call.
- "review what entered policy": `project_content` runs after a body, unless a wrapper raised, and never for a call that
  entered no policy.
- "commit order", "admission order": Call order, where the batch promises it.
- "one admission at a time", "one commit at a time": Within a batch, neither stage overlaps itself.
- "barriers": Nothing overlaps an exclusive call, up to its commit.
- "the cap": No more calls run at once than the limit.
- "claims": A call enters policy only after the earlier calls that it conflicts with have ended.
- "shared claims": In all batches together, no two conflicting calls overlap, unless one is beneath the other.
- "limits": No more calls run at once, or start in a second, than `policies.limit` allows. A place is lent to one nested
  call at a time.
- "order of arrival", "no starvation": A call does not overtake one that waits for the same claim or place. Only a
  nested call may, and not its own siblings.
- "no needless deadlock": `CLAIM_DEADLOCK` is given only where a chain of waits leads back to the call.
- "abort ends the wait": An aborted call stops waiting for shared claims and limits.
- "not cancellable": A body with `cancellable=False` is never told to stop, and its real result commits.
- "no needless wait": A call that may start or commit does so before the clock moves.
- "stop on error": Nothing starts after a failure has committed.
- "no start after abort": No call enters policy, and no body starts.
- "abort reaches the body": A running body is cancelled, and its `ctx.signal` says so.
- "no abort without cause": One call's abort leaves its siblings alone.
- "right abort code": The code tells whether the body was invoked, no success commits after an abort, and a call's own
  failure stays.
- "started work is drained": A call commits after its body has ended, and before its batch returns.
- "commits are shielded": No commit listener is cut off before `abort_grace_ms` could have passed.
- "cancellation goes on": A batch in a cancelled scope raises once it has drained.
- "log written ahead", "balanced log": Each call is logged before its body starts, and answered once with the result
  that it committed.
- "no task left", "no process left", "no descriptor left": Nothing outlives the runtime. Any new descendant of the test
  counts, so start a server that forks as a daemon.
- "the run ends": No deadlock, no more than 100,000 task steps, and no 30 s of real time without one.
- "no callback raises": On asyncio, no exception reaches the loop's handler from a callback.
- "the scenario raises nothing": Its own assertions hold in every run that reaches them.

A durable batch may leave calls open. So it is not held to the rules on how and when each call ends, but to these:

- "nothing is repeated in silence": A body runs again only if it was answered `"retry"`, its tool is idempotent,
  `read_only` or resumable, or it raised what the scope propagates.
- "outcomes are kept": A body that succeeded or raised `Wait` before a redeploy does not run again.
- "one commit per call": `tools/result` fires once in both processes together. After a crash it may fire once in each.
- "one idempotency key": It is the same whenever the body runs.
- "every run is resumed": The second process takes up each run that the first left open.
"""

import asyncio
import itertools
import math
import posixpath
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import trio

from .. import Claims, Deny, ToolError, ToolExecutionFailure
from . import trace
from .trace import BatchTrace, CallTrace, Span, code_of

Breaches: TypeAlias = Iterator[tuple[str, str]]

_ABORT_CODES = ("ABORTED", "ABORTED_BEFORE_DISPATCH")
_CANCELLATIONS = (trio.Cancelled, asyncio.CancelledError)
_READS_EVERYTHING = Claims(reads=["/"])


def after_run(batch: BatchTrace, grace_seconds: float) -> Breaches:
    if not batch.is_durable:  # Its calls may stay open, so their ends are judged over the whole run.
        yield from _ends(batch, grace_seconds)
    yield from _order(batch)


def _ends(batch: BatchTrace, grace_seconds: float) -> Breaches:
    calls = batch.calls
    for call in calls:
        if len(call.results) != 1:
            yield "one result per call", f"tools/result fired {len(call.results)} times for {call}"
            return
    if batch.returned is not None:
        if batch.ordered and sorted(map(id, batch.returned)) != sorted(id(call.results[0]) for call in calls):
            yield "one result per call", f"the batch's {len(batch.returned)} results are not its {len(calls)} calls'"
        if batch.cancelled_with_calls_open:
            yield "cancellation goes on", "a batch returned normally from inside a cancelled scope"
    for call in calls:
        yield from _stages(call, grace_seconds)
        yield from _abort(call)


def _order(batch: BatchTrace) -> Breaches:
    calls = batch.calls
    for earlier, later in itertools.combinations(calls, 2):
        yield from _pair(earlier, later)
    results = [result for call in calls for result in call.results]
    if batch.ordered and not batch.is_durable and batch.returned not in (None, results):
        yield "commit order", "the batch's results are not in call order"
    for name, stages, limit in (
        ("the cap", trace.RUN, batch.cap),
        ("one admission at a time", trace.ADMIT, 1),
        ("one commit at a time", trace.COMMIT, 1),
    ):
        crowd = _crowd(calls, stages, limit)
        if crowd:
            yield name, f"{', '.join(map(str, crowd))} overlapped, and the limit is {limit}"
    if batch.stop_on_error:
        failed = min((call.committed for call in calls if call.results and call.results[0].is_error), default=math.inf)
        for call in calls:
            if failed < call.started < math.inf:
                yield "stop on error", f"{call} started after a failure had committed"


def when_idle(batch: BatchTrace, now: float) -> Breaches:
    """Every task is waiting for the clock, so all that the scheduler could do, it must have done."""
    if batch.is_durable:  # It may be waiting for its store.
        return
    calls = [call for call in batch.calls if not call.results]
    for call in calls:
        for body in call.of(trace.BODY) if call.is_cancellable and call.is_doomed() else ():
            if body.is_open and not _has_been_told(body):
                yield "abort reaches the body", f"{call} was aborted, and its body has not been told"
    if not any(call.is_in(*trace.COMMIT) for call in calls):
        for call in calls[:1] if batch.ordered else calls:
            if call.started < math.inf and not call.is_at_work:
                yield "no needless wait", f"{call} had ended, and nothing stood in the way of its commit"
    due = _next_to_start(batch, calls)
    if due is not None and due.kept_waiting_at is None:
        due.kept_waiting_at = now  # Judged after the run: a refused call never shows that it started.


def _has_been_told(body: Span) -> bool:
    return bool(body.signal and body.signal.aborted and body.probe and body.probe.may_be_cancelled())


def _next_to_start(batch: BatchTrace, uncommitted: list[CallTrace]) -> CallTrace | None:
    if (
        sum(call.is_at_work for call in uncommitted) >= batch.cap
        or any(call.is_in(*trace.ADMIT, trace.LOG_LISTENER) for call in batch.calls)
        or any(call.mode is None for call in uncommitted)
    ):
        return None
    unfinished: list[CallTrace] = []
    for call in uncommitted:
        is_waiting = not call.spans
        if call.is_exclusive:
            return call if is_waiting and call is uncommitted[0] else None
        may_pass = _claims(call) is not _READS_EVERYTHING or all(other.spans for other in unfinished)
        if is_waiting and may_pass and not any(_conflict(other, call) for other in unfinished):
            return call
        if is_waiting or call.is_at_work:
            unfinished.append(call)
    return None


def _stages(call: CallTrace, grace_seconds: float) -> Breaches:
    for span in call.of(*trace.RUN):
        if span.end > call.committed:
            yield "started work is drained", f"{call} committed before its {span.stage} had ended"
    if call.committed > call.batch.left:
        yield "started work is drained", f"{call} committed after its batch had returned"
    if call.kept_waiting_at is not None and call.mode is not None and call.started < math.inf:
        yield "no needless wait", f"{call} could have started at {call.kept_waiting_at:g} s"
    finalized, projected = len(call.of(trace.FINALIZE)), len(call.of(trace.PROJECT))
    if finalized > 1 or (call.has_hooks and not finalized):
        yield "finalize_content once", f"it ran {finalized} times for {call}"
    must_review = call.has_hooks and bool(call.of(trace.BODY)) and not any(map(_raised, call.of(trace.WRAPPER)))
    if not must_review <= projected <= (call.started < math.inf):
        yield "review what entered policy", f"project_content ran {projected} times for {call}"
    for stage in (trace.POST_EXECUTE, trace.LOG_LISTENER):
        for outermost in call.of(stage)[:1]:
            if _was_cancelled(outermost) and outermost.ended_at < call.batch.opened_at + grace_seconds - 1e-9:
                yield "commits are shielded", f"a {stage} listener of {call} was cut off within the grace period"


def _abort(call: CallTrace) -> Breaches:
    running, result = call.of(*trace.RUN), call.results[0]
    if running and running[0].doomed_at_start:
        yield "no start after abort", f"{call} entered policy after the abort"
    bodies = call.of(trace.BODY)
    for body in bodies:
        if _began_doomed(call, body):
            yield "no start after abort", f"the body of {call} started after the abort"
    if call.aborted_unasked and call.batch.program is None:
        yield "no abort without cause", f"{call} was aborted, though neither it nor its batch was"
    code, last = code_of(result), max(running, key=lambda span: span.end, default=None)
    if bodies and not call.is_cancellable:
        yield from _uncancellable(call, bodies)
    elif not result.is_error and call.of(trace.FINALIZE, trace.RESULT)[0].doomed_at_start:
        yield "right abort code", f"{call} committed a success after the abort"
    if code not in _ABORT_CODES or any(_raised_code(span) == code for span in call.spans):
        return
    if (call.has_hooks or not running) and (code == "ABORTED") != bool(bodies):
        yield "right abort code", f"{call} got {code}, and its body {'had' if bodies else 'had not'} been invoked"
    if last and _failed_by_itself(call, last) and not any(map(_was_cancelled, call.of(trace.POST_EXECUTE))):
        yield "right abort code", f"{code} took the place of the failure that {call} got from its {last.stage}"


def _uncancellable(call: CallTrace, bodies: list[Span]) -> Breaches:
    for body in bodies:
        if (_was_cancelled(body) and body.maybe_doomed_at_end) or (body.signal and body.signal.aborted):
            yield "not cancellable", f"the body of {call} was told to stop"
    code = code_of(call.results[0])
    is_explained = any(map(_was_cancelled, [*bodies, *call.of(trace.POST_EXECUTE)]))
    if code in _ABORT_CODES and not is_explained and not any(_raised_code(span) == code for span in call.spans):
        yield "not cancellable", f"{code} took the place of the result that the body of {call} gave"


def _began_doomed(call: CallTrace, body: Span) -> bool:
    """A thread shows itself some time after it is started, so it is judged by the event before."""
    if not body.in_thread:
        return body.doomed_at_start
    before = call.spans[call.spans.index(body) - 1]
    return before.doomed_at_end if before.end < body.start else before.doomed_at_start


def _failed_by_itself(call: CallTrace, span: Span) -> bool:
    outcome = span.outcome
    if span.stage == trace.BODY and _was_cancelled(span):
        return not span.maybe_doomed_at_end and call.batch.program is None  # It timed out.
    if isinstance(outcome, ToolExecutionFailure):
        return code_of(outcome) not in _ABORT_CODES
    if span.stage == trace.APPROVER:
        return outcome == "rejected"
    return isinstance(outcome, (Exception, Deny)) or (span.stage == trace.GUARD and outcome is not None)


def _pair(earlier: CallTrace, later: CallTrace) -> Breaches:
    if earlier.batch.ordered and later.committed < earlier.committed:
        yield "commit order", f"{later} committed before {earlier}"
    ran = earlier.extent(trace.RUN)
    if later.started == math.inf:
        return
    if (later.is_exclusive or (earlier.is_exclusive and ran)) and later.started < earlier.committed:
        yield "barriers", f"{later} started before {earlier} had committed"
    elif ran and earlier.mode and later.mode:
        if _conflict(earlier, later) and later.started < ran[1]:
            yield "claims", f"{later} started before {earlier}, with which it conflicts, had ended"
        if later.started < ran[0] and _claims(earlier) is _claims(later) is _READS_EVERYTHING:
            yield "admission order", f"{later} was admitted before {earlier}"


def _crowd(calls: Iterable[CallTrace], stages: tuple[str, ...], limit: int) -> list[CallTrace]:
    """The first calls to be in these stages together, more than ``limit`` of them."""
    return next((inside for inside in gatherings(calls, stages) if len(inside) > limit), [])


def gatherings(calls: Iterable[CallTrace], stages: tuple[str, ...]) -> Iterator[list[CallTrace]]:
    """Who is in these stages, each time that a call has entered them. That call is the last."""
    extents = {call: call.extent(stages) or (math.inf, math.inf) for call in calls}
    inside: list[CallTrace] = []
    for call in sorted(extents, key=extents.__getitem__):
        start = extents[call][0]
        if start < math.inf:
            inside = [other for other in inside if extents[other][1] > start] + [call]
            yield inside


def _claims(call: CallTrace) -> Claims:
    return (call.mode and call.mode.claims) or _READS_EVERYTHING


def _conflict(one: CallTrace, other: CallTrace) -> bool:
    return claims_conflict(_claims(one), _claims(other))


def claims_conflict(one: Claims, other: Claims) -> bool:
    return any(
        _covers(written, used) or _covers(used, written)
        for writer, user in ((one, other), (other, one))
        for written in writer.writes
        for used in (*user.reads, *user.writes)
    )


def _covers(outer: str, inner: str) -> bool:
    above, below = ([part for part in posixpath.normpath(f"/{name}").split("/") if part] for name in (outer, inner))
    return below[: len(above)] == above


def _was_cancelled(span: Span) -> bool:
    outcome = span.outcome
    if isinstance(outcome, BaseExceptionGroup):
        return outcome.split(_CANCELLATIONS)[1] is None
    return isinstance(outcome, _CANCELLATIONS)


def _raised(span: Span) -> bool:
    return isinstance(span.outcome, BaseException) and not _was_cancelled(span)


def _raised_code(span: Span) -> str | None:
    """A composite tool may hand on the code of a nested call."""
    return span.outcome.code if isinstance(span.outcome, ToolError) else None
