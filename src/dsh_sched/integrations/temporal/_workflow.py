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

import attrs
from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from ... import Pending, ToolCall
from . import _payloads
from ._payloads import MAX_REQUEST_BYTES, Outcome, Reply, Request, refusal

_DEFAULT_OPTIONS: dict[str, Any] = {
    "heartbeat_timeout": timedelta(seconds=10),
    "start_to_close_timeout": timedelta(days=365),  # Heartbeats find a dead worker, and tools have their own limits.
    "retry_policy": RetryPolicy(maximum_interval=timedelta(seconds=10)),  # No cap: a frozen worker swallows attempts.
}
# Temporal terminates a workflow if what one of its tasks sends comes to 4 MB. Half is left for the user's commands.
_MAX_TASK_BYTES = 2_000_000
_MAX_QUERY_BYTES = 1_000_000
_MAX_WAITING_UPDATES = 4  # Temporal takes no more updates while ten are under way.
_ANSWERS_TO = {
    "approval": '"allowed-once", "rejected" or a Reject, which is {"reject": words}',
    "unknown": '"retry", "fail" or a Resolve, which is {"resolve": value}',
}


class Batches:
    """Runs a workflow's batches, and takes the answers that they wait for. Make one, in the workflow's ``__init__``.

    ``activity_options`` are those of `workflow.start_activity`, such as ``task_queue`` and ``heartbeat_timeout``.
    """

    def __init__(self, **activity_options: Any) -> None:
        if workflow.get_update_handler(_payloads.UPDATE) is not None:
            raise RuntimeError("this workflow already has a Batches; one can run any number of batches at once")
        wait = workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED
        self._options = {**_DEFAULT_OPTIONS, **activity_options, "cancellation_type": wait}
        self._pending: dict[str, list[Pending]] = {}  # By the id that a batch began with.
        self._kinds: dict[str, str] = {}  # Of all that has ever been pending, by id.
        self._answers: dict[str, Any] = {}
        self._refusals: dict[str, str] = {}  # Why an answer was refused, by id. The store does not keep that.
        self._activities = 0  # At work.
        self._waiting_updates = 0
        self._numbers = itertools.count(1)
        self._sent = (0, 0)  # A workflow task, known by the history's length, and the bytes that it has sent.
        workflow.set_update_handler(_payloads.UPDATE, self._take_answers, validator=self._admit_answers)
        workflow.set_query_handler(_payloads.QUERY, self._list_pending)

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
        if run_id in self._pending:
            raise refusal(f"this workflow is already running {run_id!r}")
        request = Request(run_id=run_id, context=context, begin=True, stop_on_error=stop_on_error)
        if calls is not None:
            request["calls"] = _text_of(calls)
        if is_random:
            request["number"] = next(self._numbers)
        self._pending[run_id] = []
        try:
            return await self._run_to_end(request, on_pending)
        finally:
            del self._pending[run_id]

    async def _run_to_end(
        self, request: Request, on_pending: Callable[[list[Pending]], Awaitable[object]] | None
    ) -> Outcome:
        key = request["run_id"]
        while True:
            reply = await self._advance(key, request)
            request = Request(run_id=reply.get("run_id", key), context=request["context"])
            if "outcome" in reply:
                return _payloads.outcome_from_json(request["run_id"], reply["outcome"])
            new = self._note_refusals(key, reply) if "refused" in reply else self._note_pending(key, reply)
            try:
                if new and on_pending is not None:
                    await on_pending(new)
                await workflow.wait_condition(lambda: any(item.id in self._answers for item in self._pending[key]))
            except (Exception, asyncio.CancelledError):  # Nobody would ever resume it.
                await self._abort(key, request)
                raise
            request["answers"] = self._answers_for(key)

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
        self._pending[key] = []
        last: Request = {**request, "abort": True, "answers": "{}"}
        handle = None
        while handle is None:
            with contextlib.suppress(asyncio.CancelledError):
                handle = await self._start(last)
        await _wait_whatever_comes(handle)
        failure = _failure_of(handle)
        if failure is not None:
            workflow.logger.warning("run %r could not be aborted", request["run_id"], exc_info=failure)

    async def _start(self, request: Request) -> workflow.ActivityHandle[Reply]:
        size = len(json.dumps(request.get("calls") or request.get("answers")))
        while not self._has_room_for(size) and workflow.patched("dsh_sched.room"):
            await workflow.sleep(0.001)  # The shortest way to another task.
        self._count_sent(size)
        return workflow.start_activity(_payloads.ACTIVITY, request, **self._options)

    def _sent_by_this_task(self) -> int:
        task, size = self._sent
        return size if task == workflow.info().get_current_history_length() else 0

    def _has_room_for(self, size: int) -> bool:
        return self._sent_by_this_task() + min(size, _MAX_TASK_BYTES) <= _MAX_TASK_BYTES

    def _count_sent(self, size: int) -> None:
        self._sent = (workflow.info().get_current_history_length(), self._sent_by_this_task() + size)

    def _note_pending(self, key: str, reply: Reply) -> list[Pending]:
        self._pending[key] = [Pending(**item) for item in json.loads(reply["pending"])]
        new = [item for item in self._pending[key] if item.id not in self._kinds]
        self._kinds.update((item.id, item.kind) for item in new)
        return new

    def _note_refusals(self, key: str, reply: Reply) -> list[Pending]:
        """Only a worker can tell that a value does not fit its tool. The item is then asked again, with the reason."""
        self._refusals.update(reply["refused"])
        again = [self._with_refusal(item) for item in self._pending[key] if item.id in reply["refused"]]
        for item in again:
            del self._answers[item.id]
        return again

    def _with_refusal(self, item: Pending) -> Pending:
        return attrs.evolve(item, reason=self._refusals.get(item.id, item.reason))

    def _answers_for(self, key: str) -> str:
        """As many as fit in a request. Any one does."""
        answers: dict[str, Any] = {}
        room = MAX_REQUEST_BYTES
        for item in self._pending[key]:
            if item.id in self._answers:
                room -= len(json.dumps(self._answers[item.id]))
                if room < 0 and answers:
                    break
                answers[item.id] = self._answers[item.id]
        return json.dumps(answers, separators=(",", ":"))

    def _list_pending(self) -> list[dict[str, Any]]:
        unanswered = [item for items in self._pending.values() for item in items if item.id not in self._answers]
        items = [self._with_refusal(item).to_json() for item in unanswered]
        sizes = itertools.accumulate(len(json.dumps(item)) for item in items)
        return [item for item, size in zip(items, sizes, strict=True) if size <= _MAX_QUERY_BYTES]

    def _can_judge(self, answers: Any) -> bool:
        """An id is unknown only when no activity could bring it.

        An answer can overtake its question: it may arrive together with the activity's result, or its id may have
        come from the store.
        """
        return not self._activities or answers.keys() <= self._kinds.keys()

    def _admit_answers(self, answers: Any) -> None:
        """Only a few updates may wait for their questions, or stale ones would shut out every answer."""
        _check_form(answers)
        must_wait = not self._can_judge(answers) and self._waiting_updates >= _MAX_WAITING_UPDATES
        if must_wait or not self._has_room_for(len(json.dumps(answers))):
            raise ApplicationError("these answers cannot be taken yet; send them again", type=_payloads.TRY_LATER)

    async def _take_answers(self, answers: Any) -> None:
        self._count_sent(len(json.dumps(answers)))  # Accepting an update sends it back.
        self._waiting_updates += 1
        try:
            await workflow.wait_condition(lambda: self._can_judge(answers))
        finally:
            self._waiting_updates -= 1
        for pending_id, answer in answers.items():
            kind = self._kinds.get(pending_id)
            if kind is None:
                raise refusal(f"this workflow has not had the pending id {pending_id!r:.100}")
            if _payloads.kind_answered_by(answer) != kind:
                raise refusal(f"{pending_id!r} is of kind {kind!r}; give {_ANSWERS_TO[kind]}")
        for pending_id, answer in answers.items():
            self._answers.setdefault(pending_id, answer)


def _check_form(answers: Any) -> None:
    if not isinstance(answers, dict):
        raise refusal(f"answers must be an object by pending id, not {type(answers).__name__}")
    if _payloads.text_within(answers, MAX_REQUEST_BYTES) is None:
        raise refusal(f"the answers of one update may have {MAX_REQUEST_BYTES // 1000} kB")
    for answer in answers.values():
        if _payloads.kind_answered_by(answer) is None:
            raise refusal(f"{answer!r:.100} is no answer; give {'; or '.join(_ANSWERS_TO.values())}")
        try:
            _payloads.answer_from_json(answer)
        except (ValueError, TypeError) as error:
            raise refusal(str(error)) from None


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
