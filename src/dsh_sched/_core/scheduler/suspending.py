"""The collector of a batch in a durable run, whose calls may have results already, or get none before it returns."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from ..pipeline.call import Call, RunRecord
from ..pipeline.execution import ToolCall, ToolExecutionToken, snapshot_of
from ..pipeline.outcomes import Parking
from ..pipeline.scope_state import ScopeState
from ..pipeline.signal import AbortSignal
from ..values.pending import Pending
from ..values.results import SUSPENDED, ToolExecutionResult
from .batch import CallHandle, Collector, Delivery
from .rules import Rules
from .snapshots import checked_call


class Match(NamedTuple):
    """A call as the record has it, with its frozen arguments, and its result if it has committed."""

    call: ToolCall
    snapshot: Any
    result: ToolExecutionResult | None


class Ledger(Protocol):
    """The part of a run's record that one batch's calls are matched with."""

    @property
    def run(self) -> RunRecord: ...

    def match(self, call: ToolCall, snapshot: Any) -> Match:
        """Find the next call in the record. It may refuse the call."""

    def attach(self, state: Call, given_id: str) -> None:
        """Make the call that was just matched durable, before it is added to its driver."""

    def pending(self) -> list[Pending]: ...
    def is_aborted(self) -> bool: ...


class SuspendingCollector(Collector):
    """Calls that have committed never reach the driver, as their results come from the ledger.

    The handle of a call that cannot commit before a resumption gives ``SUSPENDED`` as soon as that is certain.
    Beneath a resumable tool it raises `Parking` instead, since the body must not act on a result that it will not
    see again, and it does so only once the batch is at rest.
    """

    def __init__(
        self,
        scope_state: ScopeState,
        rules: Rules,
        parent: ToolExecutionToken | None,
        signal: AbortSignal | None,
        ledger: Ledger,
        *,
        keeps_results: bool,
    ) -> None:
        super().__init__(scope_state, rules, parent, signal, ledger.run)
        self._keeps_results = keeps_results
        self._ledger = ledger
        self._is_nested = parent is not None
        self._count = 0
        self._indexes: dict[Call, int] = {}
        self._early: dict[int, tuple[str, ToolExecutionResult]] = {}  # These results wait for those before them.
        self._collected = 0
        self._unanswered: dict[Call, None] = {}  # These calls have a handle that has nothing to give yet.
        self._settled: set[Call] = set()  # These of them wait only for their commit.
        self._first_parked: int | None = None

    def take_all(self, calls: Iterable[tuple[ToolCall, Any]]) -> list[Call]:
        """For a batch whose calls are all known, each with its snapshot. Gives those that have yet to commit."""
        taken = [self._take(call, snapshot)[1] for call, snapshot in calls]
        return [state for state in taken if isinstance(state, Call)]

    def on_commit(self, call: Call) -> None:
        self._unanswered.pop(call, None)
        self._settled.discard(call)
        self._collect_in_order(self._indexes.pop(call), call.call_id, call.result)
        self._deliver(call, call.result)

    def on_settle(self, call: Call) -> None:
        if call in self._unanswered:
            self._settled.add(call)
            if self._first_parked is not None and self._first_parked < self._indexes[call] and not call.signal.aborted:
                self._answer_suspended([call])

    def on_park(self, call: Call) -> None:
        if self._is_nested:
            return
        self._answer_suspended([call])
        index = self._indexes[call]
        if call.batch_state.is_ordered and (self._first_parked is None or index < self._first_parked):
            self._first_parked = index
            self._answer_suspended([other for other in self._settled if self._indexes[other] > index])

    def on_stall(self) -> None:
        self._answer_suspended(list(self._unanswered))

    def on_suspend(self, call: Call) -> None:
        self.batch.suspended = True
        self._collect_in_order(self._indexes.pop(call), call.call_id, SUSPENDED)
        self._unanswered.pop(call, None)
        self._deliver(call, self._no_result())

    def _submit_here(self, call: ToolCall, signal: AbortSignal | None, delivery: Delivery) -> CallHandle:
        listed, state = self._take(checked_call(call), snapshot_of(call.arguments))
        if isinstance(state, Call):
            self._unanswered[state] = None
            self._add(state, signal, delivery)
        else:
            delivery.deliver(state)
        return CallHandle(listed, delivery)

    def _take(self, call: ToolCall, snapshot: Any) -> tuple[ToolCall, Call | ToolExecutionResult]:
        """The call under the id that is used, with its state or else its recorded result."""
        recorded, snapshot, result = self._ledger.match(call, snapshot)
        listed = self._listed(recorded)
        index, self._count = self._count, self._count + 1
        if result is not None:
            self._collect_in_order(index, listed.call_id, result)
            if result.is_error:
                self.driver.stopping.skip_the_rest(listed.name, listed.call_id)
            return listed, result
        state = self._state_of(listed, snapshot)
        self._ledger.attach(state, call.call_id)
        self._indexes[state] = index
        return listed, state

    def _collect_in_order(self, index: int, call_id: str, result: ToolExecutionResult) -> None:
        if not self._keeps_results:
            return self._collect(call_id, result)
        self._early[index] = (call_id, result)
        while self._collected in self._early:
            self._collect(*self._early.pop(self._collected))
            self._collected += 1

    def _answer_suspended(self, calls: list[Call]) -> None:
        for call in calls:
            self._settled.discard(call)
            if call in self._unanswered:
                del self._unanswered[call]
                self._deliveries[call].deliver(call.batch_state.fault or self._no_result())

    def _no_result(self) -> ToolExecutionResult | BaseException:
        return Parking() if self._is_nested else SUSPENDED

    def _pending(self) -> list[Pending]:
        return self._ledger.pending() if self.batch.suspended or not self.driver.ended.is_set else []

    def _is_aborted(self) -> bool:
        if self._is_nested:
            return super()._is_aborted()
        return self._ledger.is_aborted() or (not self.driver.ended.is_set and super()._is_aborted())
