"""A batch as its caller sees it, and the collecting of its results."""

import concurrent.futures
import contextvars
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import attrs

from ..backends.interface import Event, Undo, protected_from_ctrl_c
from ..pipeline.call import BatchState, Call, RunRecord, call_of
from ..pipeline.execution import ToolCall, ToolExecutionToken, snapshot_of
from ..pipeline.scope_state import ScopeState
from ..pipeline.signal import AbortSignal, subscribe
from ..values.content import UserMessage
from ..values.pending import Pending
from ..values.results import ToolExecutionResult
from .driver import Driver
from .rules import Owner, Rules
from .snapshots import checked_call, take_snapshots


@attrs.define(eq=False)
class Delivery:
    """Where a handle's result arrives."""

    has_arrived: Event
    batch_state: BatchState
    outcome: ToolExecutionResult | BaseException | None = None
    unsubscribe: Undo | None = None

    def deliver(self, outcome: ToolExecutionResult | BaseException) -> None:
        self.outcome = outcome
        self.has_arrived.set()


class CallHandle:
    """A submitted call. ``call`` has the id that is used."""

    def __init__(self, call: ToolCall, delivery: Delivery) -> None:
        self.call = call
        self._delivery = delivery

    async def result(self) -> ToolExecutionResult:
        """Wait for the commit. Cancelling the wait does not abort the call. Raises if the log has failed."""
        batch_state = self._delivery.batch_state
        if self._delivery.outcome is None and not batch_state.scope_state.backend.is_current():
            raise RuntimeError("await a handle on the event loop that opened its runtime")
        await self._delivery.has_arrived.wait()
        outcome = self._delivery.outcome
        if batch_state.log is not None and batch_state.log.needs_flush:
            outcome = await batch_state.log.flush(batch_state.scope_state.backend) or outcome
        if isinstance(outcome, BaseException):
            raise outcome
        assert outcome is not None
        return outcome


class BatchRecord(Protocol):
    """The record of an open durable batch, for an adapter whose framework brings a turn's calls back one by one."""

    calls: list[ToolCall]
    """The calls that the run had when the batch opened. They are submitted again first, in this order."""

    takes_more: bool
    """Whether calls may be submitted after those."""

    def pending(self) -> dict[str, list[Pending]]:
        """What the run waits for at this moment, by the id of the batch's own call that each item is under."""

    def answer(self, answers: Mapping[str, Any]) -> None:
        """Take answers for the calls that are submitted afterwards. One that comes too late is passed over."""

    def ask_ahead(self) -> None:
        """Once the batch stalls, ask policy about the calls behind the parked ones, and open their items too.

        Policy judges each again when it starts, and the approval holds if the reason is the same. A scope that has
        an approver is not asked ahead.
        """

    def keep_open(self) -> None:
        """Let the block end with recorded calls left out, and let a later block add calls."""


class Batch:
    """Calls that share a pool and an order. Its lists fill as calls commit; an unordered batch keeps none.

    A durable batch that is ``suspended`` has calls that are still to commit. ``pending`` is what they wait for.
    """

    def __init__(
        self,
        submit: Callable[[ToolCall, AbortSignal | None], CallHandle],
        is_aborted: Callable[[], bool],
        pending: Callable[[], list[Pending]],
    ) -> None:
        self.calls: list[ToolCall] = []
        self.results: list[ToolExecutionResult] = []
        self.contexts: list[UserMessage] = []
        self.concluded = False
        self.suspended = False
        self.record: BatchRecord | None = None  # Only from `open_batch`, with a ``run_id``.
        self._submit = submit
        self._is_aborted = is_aborted
        self._pending = pending

    @property
    def aborted(self) -> bool:
        return self._is_aborted()

    @property
    def pending(self) -> list[Pending]:
        return self._pending()

    def submit(self, call: ToolCall, *, signal: AbortSignal | None = None) -> CallHandle:
        """Add a call to an open batch. Its arguments are snapshotted now. ``signal`` aborts this call alone."""
        return self._submit(call, checked_signal(signal))


class Collector(Owner):
    """Hands a caller's calls to a driver, and fills the `Batch` with what comes back."""

    def __init__(
        self,
        scope_state: ScopeState,
        rules: Rules,
        parent: ToolExecutionToken | None,
        signal: AbortSignal | None,
        run: RunRecord | None = None,
    ) -> None:
        if parent is not None and not isinstance(parent, ToolExecutionToken):
            raise TypeError(f"parent must be an execution's token, such as ctx.token, not {parent!r}")
        signal = scope_state.interceptor.batch_signal(checked_signal(signal))
        self.driver = Driver(scope_state, rules, self, None if parent is None else call_of(parent), signal, run)
        self.batch = Batch(self.submit, self._is_aborted, self._pending)
        self._keeps_results = rules.ordered
        self.driver.batch_state.results = self.batch.results
        self._ids: set[str] = set()
        self._deliveries: dict[Call, Delivery] = {}

    async def prepare(self, calls: Iterable[ToolCall]) -> list[Call]:
        """For a batch whose calls are all known."""
        batch_state = self.driver.batch_state
        return await take_snapshots(
            batch_state.scope_state.backend,
            calls,
            lambda call, frozen: Call(batch_state, self._listed(call).call_id, call.name, frozen),
        )

    @protected_from_ctrl_c
    def submit(self, call: ToolCall, signal: AbortSignal | None) -> CallHandle:
        self.driver.check_open()
        backend = self.driver.batch_state.scope_state.backend
        if not backend.is_current():
            return self._submit_from_thread(call, signal)
        return self._submit_here(call, signal, Delivery(backend.event(), self.driver.batch_state))

    def on_commit(self, call: Call) -> None:
        self._collect(call.call_id, call.result)
        if self._deliveries:
            self._deliver(call, call.result)

    def _submit_here(self, call: ToolCall, signal: AbortSignal | None, delivery: Delivery) -> CallHandle:
        call = self._listed(checked_call(call))
        self._add(self._state_of(call, snapshot_of(call.arguments)), signal, delivery)
        return CallHandle(call, delivery)

    def _submit_from_thread(self, call: ToolCall, signal: AbortSignal | None) -> CallHandle:
        answer: concurrent.futures.Future[CallHandle] = concurrent.futures.Future()

        def submit() -> None:
            try:
                answer.set_result(context.run(self.submit, call, signal))
            except BaseException as error:
                answer.set_exception(error)

        context = contextvars.copy_context()
        if not self.driver.batch_state.scope_state.backend.call_soon(submit):
            raise RuntimeError("the batch's event loop has ended")
        return answer.result()

    def _add(self, state: Call, signal: AbortSignal | None, delivery: Delivery) -> None:
        self._deliveries[state] = delivery
        signal = state.batch_state.scope_state.interceptor.call_signal(signal)
        if signal is not None:
            state.stop.follow(signal)
        (place,) = self.driver.add([state])
        if signal is not None:
            backend = self.driver.batch_state.scope_state.backend
            delivery.unsubscribe = subscribe(
                signal, backend, lambda: self.driver.stopping.abort_one(place, signal.reason)
            )

    def _listed(self, call: ToolCall) -> ToolCall:
        """The call under the id that will be used."""
        if call.call_id in self._ids or not call.call_id.strip():
            call = attrs.evolve(call, call_id=f"call_{os.urandom(12).hex()}")
        self._ids.add(call.call_id)
        if self._keeps_results:
            self.batch.calls.append(call)
        return call

    def _state_of(self, call: ToolCall, snapshot: object) -> Call:
        return Call(self.driver.batch_state, call.call_id, call.name, snapshot)

    def _collect(self, call_id: str, result: ToolExecutionResult) -> None:
        batch = self.batch
        if result.concludes_turn:
            batch.concluded = True
        if self._keeps_results:
            batch.results.append(result)
            if result.additional_contexts:
                batch.contexts += result.additional_contexts
        else:
            self._ids.discard(call_id)

    def _deliver(self, call: Call, result: ToolExecutionResult | BaseException) -> None:
        delivery = self._deliveries.pop(call, None)
        if delivery is not None:
            delivery.deliver(call.batch_state.fault or result)
            if delivery.unsubscribe is not None:
                delivery.unsubscribe()

    def _pending(self) -> list[Pending]:
        return []

    def _is_aborted(self) -> bool:
        driver = self.driver
        if driver.stopping.aborted or driver.ended.is_set:
            return driver.stopping.aborted
        return any(signal.aborted for signal in driver.batch_state.signals)  # Its word may be on its way from a thread.


def checked_signal(signal: AbortSignal | None) -> AbortSignal | None:
    if signal is not None and not isinstance(signal, AbortSignal):
        raise TypeError(f"signal must be an AbortSignal, not {type(signal).__name__}")
    return signal
