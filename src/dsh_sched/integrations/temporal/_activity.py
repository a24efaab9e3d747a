"""The activity: one attempt takes a durable run as far as it can go.

Temporal only decides where and when to try. The store decides who may write, so an attempt may be repeated, come
late, or overlap another, and no effect is repeated. An attempt that finds the run held, or loses it, raises.

The SDK cancels an activity's task for many reasons. Only the workflow's own request aborts the run. Every other one
(a shutdown, a timeout, a pause) is passed on as a cancellation, which leaves the run to the next attempt.
"""

import asyncio
import contextlib
import contextvars
import json
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from ... import AbortSignal, AnswerConflictError, Batch, Scope, ToolCall, ToolExecution
from ..._core.durable.answers import WrongAnswerError, answer_from_json
from ...log import LogError
from ...store import RunBusyError, RunStore, StoreError
from . import _notes, _payloads
from ._beginning import begin, forget_saved
from ._payloads import Answering, Reply, Request, Watch

_SECONDS_BETWEEN_HEARTBEATS = 0.2  # The SDK sends only as many as its timeout and its worker's settings need.
_RETRY_WHEN_BUSY = timedelta(seconds=1)
_WHEN_REPEATED = (
    ". This workflow was retried or reset, and that run was its batch at this point, so these calls may repeat its "
    "effects; to run them anyway, give Batches.run a new run_id"
)
_raised_by_calls: contextvars.ContextVar[list[BaseException]] = contextvars.ContextVar("dsh_sched.temporal raised")


def batch_activity(
    scope: Scope | None = None,
    *,
    scope_for: Callable[[Any], Scope | contextlib.AbstractAsyncContextManager[Scope]] | None = None,
) -> Callable[[Any], Coroutine[Any, Any, Any]]:
    """The activity that `Batches` starts, for a worker's ``activities``.

    Batches run in ``scope``, or in the one that ``scope_for`` gives for the ``context`` that the workflow passed.
    That may be an async context manager, which lasts for one attempt, so that an agent lets go of its session.
    Its runtime must be open on the worker's event loop, with a store that all workers share.
    """
    if not (isinstance(scope, Scope) if scope_for is None else scope is None and callable(scope_for)):
        raise TypeError("give batch_activity either a scope or scope_for=")
    if scope is not None:
        _store_of(scope)

    async def run(request: Any, signal: AbortSignal) -> Reply:
        found = scope if scope_for is None else scope_for(request["context"])
        async with contextlib.AsyncExitStack() as stack:
            if isinstance(found, contextlib.AbstractAsyncContextManager):
                found = await stack.enter_async_context(found)
            if not isinstance(found, Scope):
                kind = type(found).__name__
                raise TypeError(f"scope_for must give a Scope, or an async context manager of one, not {kind}")
            if "store" in request:
                return await _store_answers(found, request)
            return await (_watch(found, request) if "watch" in request else _attempt(found, request, signal))

    @activity.defn(name=_payloads.ACTIVITY)
    async def run_batch(request: Any) -> Any:
        if "watch" in request and activity.info().attempt == 1:  # The run was looked at a moment ago.
            raise _still_waiting()
        signal = AbortSignal()
        if request.get("abort"):
            signal.abort("the workflow was cancelled")
        try:
            return await _with_heartbeats(asyncio.create_task(run(request, signal)), signal)
        except RunBusyError as error:
            benign, kind = ApplicationErrorCategory.BENIGN, type(error).__name__
            raise ApplicationError(str(error), type=kind, category=benign, next_retry_delay=_RETRY_WHEN_BUSY) from None

    return run_batch


async def save_calls(scope: Scope, calls: Iterable[ToolCall]) -> str:
    """Keep calls in the store, and out of Temporal. Returns the ``run_id`` with which `Batches.run` runs them.

    It is for an activity, such as the one that asks the model. ``scope`` is the batch's, or one above it.
    """
    run_id, text = f"{_payloads.SAVED}{uuid.uuid4()}", json.dumps(_payloads.calls_to_json(calls))
    await _notes.add(_store_of(scope), _notes.saved_calls_scope(scope.path), run_id, text)
    return run_id


async def _with_heartbeats(work: asyncio.Task[Reply], signal: AbortSignal) -> Reply:
    """They go on while the calls drain, or another attempt would begin meanwhile."""
    while not work.done():
        try:
            await asyncio.wait([work], timeout=_SECONDS_BETWEEN_HEARTBEATS)
        except asyncio.CancelledError:
            details = activity.cancellation_details()
            if details is not None and details.cancel_requested:
                signal.abort("the workflow was cancelled")
            else:
                work.cancel()
        if not work.done():
            activity.heartbeat()
    return work.result()


async def _attempt(scope: Scope, request: Request, signal: AbortSignal) -> Reply:
    """Any error but a refusal is this worker's or the store's, so another attempt follows it."""
    store = _store_of(scope)
    run_id, calls = await begin(scope, store, request) if request.get("begin") else (request["run_id"], None)
    reply = Reply(run_id=run_id, refused={})
    try:
        async with _ending_on_propagated(scope, run_id):
            if calls is None:
                batch = await _resume(scope, run_id, request, signal, reply["refused"])
            else:
                stop_on_error = request["stop_on_error"]
                batch = await scope.run_batch(calls, run_id=run_id, signal=signal, stop_on_error=stop_on_error)
    except (LogError, AnswerConflictError):  # These two are kinds of ValueError that the next attempt may not meet.
        raise
    except (ValueError, LookupError) as error:
        advice = _WHEN_REPEATED if run_id != request["run_id"] else ""
        raise _payloads.refusal(f"{error}{advice}", type(error).__name__) from error
    if calls is not None and "calls" not in request:  # The run's own record has the saved calls now.
        await forget_saved(scope, store, request["run_id"])
    if not batch.suspended:
        return {"run_id": run_id, "outcome": _payloads.outcome_to_json(batch)}
    if not batch.pending:
        raise ApplicationError("the runtime closed before the batch had ended", type="Interrupted")
    # Another worker may be able to run a blocked call at any time.
    times = [0 if item.kind == "blocked" else item.expires_at for item in batch.pending]
    if known_times := [time for time in times if time is not None]:
        reply["wake_at"] = min(known_times)
    return {**reply, "pending": _payloads.pending_to_text(batch.pending), "can_watch": _notes.has_index(store)}


async def _resume(scope: Scope, run_id: str, request: Request, signal: AbortSignal, refused: dict[str, str]) -> Batch:
    """An answer that does not fit goes into ``refused``, one that has come too late is dropped, and the rest count."""
    answers = {key: answer_from_json(data) for key, data in json.loads(request.get("answers", "{}")).items()}
    authors = dict(request.get("by", {})) if _notes.has_index(_store_of(scope)) else {}
    while True:
        try:
            while authors:
                key, author = authors.popitem()
                await scope.answer(key, answers[key], by=author)
            return await scope.resume(run_id, answers, signal=signal)
        except ValueError as error:
            key = getattr(error, "pending_id", "")
            if key not in answers:
                raise
            del answers[key]
            if isinstance(error, AnswerConflictError):
                activity.logger.warning("an answer is dropped: %s", error)
            else:
                refused[key] = str(error)[:1000]


async def _store_answers(scope: Scope, request: Answering) -> Reply:
    """A value that does not fit its tool is left for the run's next attempt, which asks again."""
    stored = []
    for key, data in json.loads(request["store"]).items():
        try:
            with contextlib.suppress(WrongAnswerError):
                await scope.answer(key, answer_from_json(data), by=request["by"])
                stored.append(key)
        except (AnswerConflictError, LookupError) as error:
            return {"conflict": str(error)}
    return {"stored": stored}


async def _watch(scope: Scope, request: Watch) -> Reply:
    """Raises for as long as the run waits for the same items. Temporal's retries add nothing to a history."""
    runs = await asyncio.to_thread(_store_of(scope).runs, scope.path, name=request["watch"])
    if any(run.state != "running" and set(request["ids"]) - {item.id for item in run.items} for run in runs):
        return {}
    raise _still_waiting()


def _still_waiting() -> ApplicationError:
    return ApplicationError("the run waits for an answer", type="Waiting", category=ApplicationErrorCategory.BENIGN)


@contextlib.asynccontextmanager
async def _ending_on_propagated(scope: Scope, run_id: str) -> AsyncIterator[None]:
    """A call that raised what its scope propagates runs again on resuming, which Temporal would do without end.

    So the run is aborted, as one that is not durable would be, and the workflow gets the error. A history is read by
    many, so it gets no message but that of an `ApplicationError`, which was written for it.
    """
    raised: list[BaseException] = []
    _raised_by_calls.set(raised)

    def note(execution: ToolExecution, error: BaseException) -> None:
        if _raised_by_calls.get(None) is raised:  # The scope may be running other batches too.
            raised.append(error)

    stop_listening = scope.on("tools/error", note)
    try:
        yield
    except BaseException as error:
        if isinstance(error, LogError | StoreError) or not any(error is each for each in raised):
            raise
        activity.logger.error("a call of the run %r raised, so the run is aborted", run_id, exc_info=error)
        await scope.abort_run(run_id)
        if isinstance(error, ApplicationError):
            raise ApplicationError(error.message, *error.details, type=error.type, non_retryable=True) from None
        kind = type(error).__name__
        raise _payloads.refusal(f"a call raised {kind}, and the run was aborted; see the worker's log", kind) from None
    finally:
        stop_listening()


def _store_of(scope: Scope) -> RunStore:
    if scope.store is None:
        raise ValueError(
            'batches on Temporal need a store that all workers share: open_runtime(store="postgresql://…")'
        )
    return scope.store
