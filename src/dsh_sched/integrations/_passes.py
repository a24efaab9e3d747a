"""One *pass* at a turn: an open batch, to which calls are submitted as `Gathering` lets them go on.

Each call is submitted in its own context variables. A pass lasts while any call is unanswered or has queued. The last
answer is not delivered here, so that the framework never goes on while the run is held or has entries to write.

In a durable turn each pass opens the same run, whose recorded calls must be submitted again in their order. The
framework brings back only those that it has no result for and has not refused. One that it will not bring is submitted
as aborted, which gives its recorded result if it has one. One that the framework holds is not submitted, unless an open
question keeps it from running anyway. An answer reaches a call only before it is submitted, so a question that is
answered at once takes another pass.
"""

import asyncio
import collections
import contextvars
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from .. import AbortSignal, Batch, CallHandle, Pending, ToolCall, ToolExecutionResult
from ._gathering import Arrival, Gathering, State, Waiting


class Answerer:
    """Where a framework's answers come from. Each method gives answers by pending id, on the scope's loop."""

    def answers_by_id(self, pending: Sequence[Pending]) -> dict[str, Any]:
        """What the framework was told of a run's pending items, whichever calls it brings."""
        return {}

    def answers_brought(self, arrival: Arrival, pending: Sequence[Pending]) -> dict[str, Any]:
        """The answers that come with a call, to the items that were pending under it before it came."""
        return {}

    def answers_instead_of_waiting(self, arrival: Arrival, pending: Sequence[Pending]) -> dict[str, Any]:
        """For the items of a call that is about to wait. The framework may have no way to ask about them."""
        return {}


class Passes:
    """What the passes of one turn share. All is by the calls' ids in the batch."""

    def __init__(self, gathering: Gathering, answerer: Answerer) -> None:
        self.gathering = gathering
        self.answerer = answerer
        self.results: dict[str, ToolExecutionResult] = {}
        self.latest: dict[str, Arrival] = {}  # The arrival that each call was last submitted for.


class Pass:
    def __init__(self, passes: Passes, batch: Batch) -> None:
        self._passes = passes
        self._gathering = passes.gathering
        self._batch = batch
        self._record = batch.record
        self._recorded = collections.deque(batch.record.calls if batch.record else ())  # Yet to be submitted again.
        self._submitted: set[str] = set()
        self._watchers: set[asyncio.Task[None]] = set()
        self._has_waiting = self._must_restart = self._is_full = False

    @property
    def is_empty(self) -> bool:
        return not self._submitted and not self._recorded

    @property
    def has_ended(self) -> bool:
        """Whether all of the run's calls have their results, and it is to take no more."""
        is_over = self._gathering.is_complete or (self._record is not None and not self._record.takes_more)
        return is_over and not (self._recorded or self._has_waiting or self._must_restart)

    @property
    def pending(self) -> list[Pending]:
        return [item for items in self._record.pending().values() for item in items] if self._record else []

    async def conduct(self, meanwhile: Callable[[], Awaitable[None]]) -> None:
        """``meanwhile`` is awaited before each wait."""
        gathering = self._gathering
        if self._record is not None:
            self._record.ask_ahead()
        if self._record is not None and self._recorded:
            self._check_arrivals()
            if self.pending:
                self._record.answer(self._passes.answerer.answers_by_id(self.pending))
        try:
            while True:
                self._submit_ready()
                gathering.changed.clear()
                if not self._watchers and (self._must_restart or self._is_full or not gathering.is_expecting):
                    return
                if gathering.is_expecting:
                    gathering.deliver()
                await meanwhile()
                await gathering.changed.wait()
        finally:
            for watcher in self._watchers:
                watcher.cancel()

    def _check_arrivals(self) -> None:
        recorded = {call.call_id: call for call in self._recorded}
        for arrival in self._gathering.arrivals.values():
            if self._gathering.is_whole or arrival.call.call_id in recorded:
                _check_unchanged(recorded.get(arrival.call.call_id), arrival.call)

    def _submit_ready(self) -> None:
        for arrival, is_held in self._gathering.ready():
            if is_held:
                self._hold(arrival)
            elif not self._must_restart and not (self._record is None and self._batch.aborted):
                self._submit(arrival)
        while self._recorded and self._is_past(self._recorded[0]):
            self._resubmit(contextvars.copy_context())

    def _submit(self, arrival: Arrival) -> None:
        """If the call cannot be submitted yet, it stays as it is."""
        call, record = arrival.call, self._record
        if call.call_id in self._passes.results:
            return self._gathering.answer(arrival, self._passes.results[call.call_id])
        if call.call_id in self._submitted:
            self._must_restart = True
            return
        if record is not None:
            while self._recorded and (first := self._recorded[0]).call_id != call.call_id:
                state = State.GONE if self._is_past(first) else self._gathering.state_of(first.call_id)
                if state is State.RUNNING:  # It has raised, and the framework is yet to try again or to give up.
                    return
                if state is State.HELD and first.call_id not in record.pending():
                    return self._hold(arrival)
                self._resubmit(arrival.context)
            if self._recorded:
                _check_unchanged(self._recorded.popleft(), call)
                pending = record.pending().get(call.call_id, ())
                record.answer(self._passes.answerer.answers_brought(arrival, pending))
            elif not record.takes_more:
                self._is_full = not self._watchers and not self._has_waiting
                return None if self._watchers or self._is_full else self._hold(arrival)
        arrival.is_submitted, self._passes.latest[call.call_id] = True, arrival
        self._gathering.mark(arrival.call_id, State.RUNNING)
        self._watch(arrival.context.run(self._batch.submit, call, signal=arrival.signal), arrival)

    def _hold(self, arrival: Arrival) -> None:
        self._gathering.answer(arrival, Waiting(), State.HELD)

    def _is_past(self, recorded: ToolCall) -> bool:
        return recorded.call_id in self._passes.results or self._gathering.state_of(recorded.call_id) is State.GONE

    def _resubmit(self, context: contextvars.Context) -> None:
        """Submit the next recorded call, though it has not arrived."""
        call, signal = self._recorded.popleft(), AbortSignal()
        if self._gathering.state_of(call.call_id) is State.GONE:
            signal.abort("the framework did not pass this call on")
        earlier = self._passes.latest.get(call.call_id)
        self._watch((earlier.context if earlier else context).run(self._batch.submit, call, signal=signal), None)

    def _watch(self, handle: CallHandle, arrival: Arrival | None) -> None:
        async def watch() -> None:
            try:
                self._take(handle.call.call_id, await handle.result(), arrival)
            except Exception as error:  # The store or the log has failed, or an answer was refused.
                self._must_restart = True
                if arrival is not None:
                    self._gathering.answer(arrival, error)
            self._watchers.discard(watcher)
            self._gathering.changed.set()

        self._submitted.add(handle.call.call_id)
        watcher = asyncio.create_task(watch())
        self._watchers.add(watcher)

    def _take(self, own_id: str, result: ToolExecutionResult, arrival: Arrival | None) -> None:
        record = self._record
        if record is None and self._batch.aborted:  # The batch is about to raise what aborted it.
            self._must_restart = True
        elif record is None or not is_suspended(result):
            self._passes.results[own_id] = result
            if arrival is not None:
                self._gathering.answer(arrival, result)
        else:
            self._has_waiting = True
            if arrival is not None:
                self._take_waiting(arrival, record.pending().get(own_id, []))

    def _take_waiting(self, arrival: Arrival, pending: Sequence[Pending]) -> None:
        assert self._record is not None
        if arrival.raised is not None and all(item.kind != "input" for item in pending):  # Else it stood for a `Wait`.
            state = State.HELD if self._gathering.is_whole else State.RUNNING  # Only a task can try it again.
            return self._gathering.answer(arrival, arrival.raised, state)
        if self._must_restart and not pending:  # What it waits behind may just have been answered.
            return self._take_back(arrival)
        answers = self._passes.answerer.answers_instead_of_waiting(arrival, pending)
        if not answers:
            return self._gathering.answer(arrival, Waiting(pending), State.WAITING)
        self._record.answer(answers)
        self._must_restart = True
        self._take_back(arrival)

    def _take_back(self, arrival: Arrival) -> None:
        arrival.is_submitted = False
        self._gathering.mark(arrival.call_id, State.ARRIVED)


def is_suspended(result: ToolExecutionResult) -> bool:
    return result.error is not None and result.error.info is not None and result.error.info.code == "SUSPENDED"


def _check_unchanged(recorded: ToolCall | None, brought: ToolCall) -> None:
    if recorded is None or (recorded.name, recorded.arguments) != (brought.name, brought.arguments):
        raise ValueError(
            f"call {brought.call_id!r} is not as it was when its turn was recorded, and some of that turn's calls may "
            "have run. A waiting call cannot be edited, so reject it with a message that says what to change"
        )
