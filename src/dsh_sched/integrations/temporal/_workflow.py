"""The workflow's side: start the activity, wait for answers, and start it again. All of this is replayed.

A change to the commands that this gives, or to their order, breaks the workflows that are waiting. It needs
`workflow.patched`.
"""

import asyncio
import contextlib
import itertools
import json
from collections.abc import Awaitable, Callable, Iterable
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from ... import Pending, ToolCall
from . import _payloads
from ._payloads import MAX_REQUEST_BYTES, Answering, Outcome, Reply, Request, Watch, refusal
from ._questions import Questions, check_form

_DEFAULT_OPTIONS: dict[str, Any] = {
    "heartbeat_timeout": timedelta(seconds=10),
    "start_to_close_timeout": timedelta(days=365),  # Heartbeats find a dead worker, and tools have their own limits.
    "retry_policy": RetryPolicy(maximum_interval=timedelta(seconds=10)),  # No cap: a frozen worker swallows attempts.
}
_WATCH_OPTIONS: dict[str, Any] = {
    "retry_policy": RetryPolicy(timedelta(seconds=2), backoff_coefficient=1.5, maximum_interval=timedelta(minutes=5)),
    "cancellation_type": workflow.ActivityCancellationType.TRY_CANCEL,
    "schedule_to_close_timeout": None,
    "schedule_to_start_timeout": None,
    "start_to_close_timeout": timedelta(minutes=1),
    "summary": "waits for an answer",
}
# Temporal terminates a workflow if what one of its tasks sends comes to 4 MB. Half is left for the user's commands.
_MAX_TASK_BYTES = 2_000_000
_MAX_WAITING_UPDATES = 4  # Temporal takes no more updates while ten are under way.
_MAX_SECONDS_BETWEEN_TRIES = 3600
_MAX_TIMER_SECONDS = 365 * 86_400


class Batches:
    """Runs a workflow's batches, and takes the answers that they wait for. Make one, in the workflow's ``__init__``.

    ``activity_options`` are those of `workflow.start_activity`, such as ``task_queue`` and ``heartbeat_timeout``.
    """

    def __init__(self, **activity_options: Any) -> None:
        if workflow.get_update_handler(_payloads.UPDATE) is not None:
            raise RuntimeError("this workflow already has a Batches; one can run any number of batches at once")
        wait = workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED
        self._options = {**_DEFAULT_OPTIONS, **activity_options, "cancellation_type": wait}
        self._questions = Questions()
        self._activities = 0  # At work.
        self._waiting_updates = 0
        self._storing_updates = 0
        self._contexts: dict[str, Any] = {}  # Of the batches whose stores take answers, by key.
        self._numbers = itertools.count(1)
        self._sent = (0, 0)  # A workflow task, known by the history's length, and the bytes that it has sent.
        workflow.set_update_handler(_payloads.UPDATE, self._take_answers, validator=self._admit_answers)
        workflow.set_query_handler(_payloads.QUERY, self._questions.unanswered)

    async def run(
        self,
        calls: Iterable[ToolCall] | None = None,
        *,
        run_id: str | None = None,
        context: Any = None,
        stop_on_error: bool = False,
        on_pending: Callable[[list[Pending]], Awaitable[object]] | None = None,
    ) -> Outcome:
        """Run a batch to its end, however long its answers take. If this is cancelled, it aborts and drains first.

        Without ``calls``, ``run_id`` is one from `save_calls`, or that of a run which has begun. ``context`` is JSON
        for the activity's ``scope_for``. ``on_pending`` is awaited with the items that have newly become pending.
        """
        is_random = run_id is None or (calls is None and run_id.startswith(_payloads.SAVED))
        if run_id is None:
            if calls is None:
                raise TypeError("give the calls, or the run_id that save_calls returned")
            run_id = f"{workflow.info().workflow_id}/{workflow.uuid4()}"
        if run_id in self._questions.pending:
            raise refusal(f"this workflow is already running {run_id!r}")
        request = Request(run_id=run_id, context=context, begin=True, stop_on_error=stop_on_error)
        if calls is not None:
            request["calls"] = _text_of(calls)
        if is_random:
            request["number"] = next(self._numbers)
        self._questions.pending[run_id] = []
        try:
            return await self._run_to_end(request, on_pending)
        finally:
            del self._questions.pending[run_id]
            self._contexts.pop(run_id, None)

    async def _run_to_end(
        self, request: Request, on_pending: Callable[[list[Pending]], Awaitable[object]] | None
    ) -> Outcome:
        key, questions = request["run_id"], self._questions
        pause = 1
        while True:
            reply = await self._advance(key, request)
            request = Request(run_id=reply.get("run_id", key), context=request["context"])
            if reply.get("can_watch"):
                self._contexts[key] = request["context"]
            if "outcome" in reply:
                if self._storing_updates:  # Their answers may have ended the run, and their senders are yet to hear.
                    await workflow.wait_condition(lambda: not self._storing_updates)
                return _payloads.outcome_from_json(request["run_id"], reply["outcome"])
            new = questions.note(key, reply)
            pause = 1 if new else min(2 * pause, _MAX_SECONDS_BETWEEN_TRIES)
            try:
                if new and on_pending is not None:
                    await on_pending(new)
                await self._wait_for_news(key, request, reply, pause)
            except (Exception, asyncio.CancelledError):  # Nobody would ever resume it.
                await self._abort(key, request)
                raise
            questions.add_answers(key, request)

    async def _wait_for_news(self, key: str, request: Request, reply: Reply, pause: float) -> None:
        """Waits for an answer, sent here or put in the store, or else until it is time to try again.

        That takes at least ``pause``, which grows while tries change nothing, as for a call that no worker can run.

        The reply says whether to watch and when to wake, so a history from before there were either replays as it was.
        """
        watch = None
        if reply.get("can_watch") and not self._questions.has_answer_for(key):
            ids = [item.id for item in self._questions.pending[key]]
            argument = Watch(watch=request["run_id"], context=request["context"], ids=ids)
            watch = workflow.start_activity(_payloads.ACTIVITY, argument, **self._options | _WATCH_OPTIONS)
            watch.add_done_callback(_failure_of)  # Its cancellation is no error for the loop to report.

        def has_news() -> bool:
            return self._questions.has_answer_for(key) or (watch is not None and watch.done())

        timeout = max(reply["wake_at"] - workflow.time(), pause) if "wake_at" in reply else None
        try:
            with contextlib.suppress(TimeoutError):
                await workflow.wait_condition(has_news, timeout=timeout and min(timeout, _MAX_TIMER_SECONDS))
        finally:
            if watch is not None:
                watch.cancel()

    async def _advance(self, key: str, request: Request) -> Reply:
        handle = None
        self._activities += 1
        try:
            handle = await self._start(request)
            await workflow.wait([handle])  # Awaiting the handle loses a cancellation if the activity succeeds.
        except asyncio.CancelledError:
            if handle is not None:
                handle.cancel()
                await _wait_whatever_comes(handle)
            # It may never have heard, or its worker may have died.
            if handle is None or _failure_of(handle) is not None or "outcome" not in handle.result():
                await self._abort(key, request)
            raise
        finally:
            self._activities -= 1
        return handle.result()

    async def _abort(self, key: str, request: Request) -> None:
        """A run that has not begun is recorded as aborted too, so that an attempt which comes late starts nothing."""
        self._questions.pending[key] = []
        last: Request = {**request, "abort": True, "answers": "{}", "by": {}}
        handle = None
        while handle is None:
            with contextlib.suppress(asyncio.CancelledError):
                handle = await self._start(last)
        await _wait_whatever_comes(handle)
        failure = _failure_of(handle)
        if failure is not None:
            workflow.logger.warning("run %r could not be aborted", request["run_id"], exc_info=failure)

    async def _start(self, request: Request | Answering, **options: Any) -> workflow.ActivityHandle[Reply]:
        size = len(json.dumps(request.get("calls") or request.get("answers") or request.get("store")))
        while not self._has_room_for(size) and workflow.patched("dsh_sched.room"):
            await workflow.sleep(0.001)  # The shortest way to another task.
        self._count_sent(size)
        return workflow.start_activity(_payloads.ACTIVITY, request, **self._options | options)

    def _sent_by_this_task(self) -> int:
        task, size = self._sent
        return size if task == workflow.info().get_current_history_length() else 0

    def _has_room_for(self, size: int) -> bool:
        return self._sent_by_this_task() + min(size, _MAX_TASK_BYTES) <= _MAX_TASK_BYTES

    def _count_sent(self, size: int) -> None:
        self._sent = (workflow.info().get_current_history_length(), self._sent_by_this_task() + size)

    def _can_judge(self, answers: Any) -> bool:
        """An id is unknown only when no activity could bring it.

        An answer can overtake its question: it may arrive together with the activity's result, or its id may have
        come from the store.
        """
        return not self._activities or self._questions.has_had(answers)

    def _admit_answers(self, answers: Any, by: Any = None) -> None:
        """Only a few updates may wait for their questions, or stale ones would shut out every answer."""
        check_form(answers, by)
        must_wait = not self._can_judge(answers) and self._waiting_updates >= _MAX_WAITING_UPDATES
        if must_wait or not self._has_room_for(len(json.dumps(answers))):
            raise ApplicationError("these answers cannot be taken yet; send them again", type=_payloads.TRY_LATER)

    async def _take_answers(self, answers: Any, by: Any = None) -> None:
        self._count_sent(len(json.dumps(answers)))  # Accepting an update sends it back.
        self._waiting_updates += 1
        try:
            await workflow.wait_condition(lambda: self._can_judge(answers))
        finally:
            self._waiting_updates -= 1
        self._questions.check(answers)
        if self._contexts and workflow.patched("dsh_sched.stored"):
            self._storing_updates += 1
            try:
                await self._store(answers, by)
            finally:
                self._storing_updates -= 1
        self._questions.take(answers, by)

    async def _store(self, answers: dict[str, Any], by: str | None) -> None:
        """The store may have another answer, of which the workflow has not heard. The sender must hear of that."""
        new = [(self._questions.new_answers(key, answers), context) for key, context in self._contexts.items()]
        for own, context in new:
            if own:
                request = Answering(store=json.dumps(own, separators=(",", ":")), by=by, context=context)
                reply = await (await self._start(request, summary="stores an answer"))
                if "conflict" in reply:
                    raise refusal(reply["conflict"], _payloads.CONFLICT)
                self._questions.stored.update(reply["stored"])


def _text_of(calls: Iterable[ToolCall]) -> str:
    text = _payloads.text_within(_payloads.calls_to_json(calls), MAX_REQUEST_BYTES)
    if text is None:
        raise refusal(f"calls of more than {MAX_REQUEST_BYTES // 1000} kB must pass by reference; use save_calls")
    return text


async def _wait_whatever_comes(handle: workflow.ActivityHandle[Reply]) -> None:
    """For a caller that is about to raise anyway, so that a second cancellation need not cut the draining short."""
    while not handle.done():
        try:
            await workflow.wait([handle])
        except asyncio.CancelledError:
            continue


def _failure_of(handle: workflow.ActivityHandle[Reply]) -> BaseException | None:
    return asyncio.CancelledError() if handle.cancelled() else handle.exception()
