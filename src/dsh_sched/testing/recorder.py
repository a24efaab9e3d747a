"""Opens and closes the traces of batches and calls, from the core's events. `Spies` fills in what user code did."""

import contextvars
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from .. import ToolCall, ToolDefinition, ToolExecutionMode
from .._core.durable.calls import RecordedCall
from .._core.pipeline import life
from .._core.pipeline.call import BatchState, BatchWatcher, Call
from .._core.pipeline.hooks import LIMIT, PROPAGATE
from .stepping import Loop
from .trace import BatchTrace, CallTrace, Durable, Moment, code_of

_RANDOM_ID = re.compile("call_[0-9a-f]{24}")

# Set in each call's own context, which all of its code inherits.
running_call: contextvars.ContextVar[CallTrace | None] = contextvars.ContextVar("running_call", default=None)


class Recorder(BatchWatcher):
    def __init__(self, options: Mapping[str, Any], loop: Loop) -> None:
        self.batches: list[BatchTrace] = []
        self.calls: dict[str, CallTrace] = {}  # By uid.
        self.spied_tools: set[ToolDefinition | None] = set()
        self._options = options
        self._loop = loop
        self._count = itertools.count()
        self._batches: dict[BatchState, BatchTrace] = {}
        self._batch_states: dict[BatchTrace, BatchState] = {}

    def count(self) -> int:
        """Rises with each use, in any thread."""
        return next(self._count)

    def batch_opened(self, batch_state: BatchState) -> None:
        parent = None if batch_state.parent is None else self.calls[batch_state.parent.uid]
        if batch_state.results is None:
            cap, ordered = self._options["max_parallel_sub_calls"], self._options["ordered_sub_calls"]
            batch = BatchTrace(cap, ordered, parent, self._loop.now(), program=parent)
        else:
            batch = BatchTrace(self._options["max_parallel"], batch_state.is_ordered, parent, self._loop.now())
            batch.stop_on_error = batch_state.stops_on_error
            batch.signal = batch_state.signals[0] if batch_state.signals else None
            batch.probe = self._loop.probe() if self._loop.cancels_open_batches else None
        batch.is_durable = batch_state.run is not None
        self.batches.append(batch)
        self._batches[batch_state], self._batch_states[batch] = batch, batch_state

    def calls_added(self, batch_state: BatchState, calls: Sequence[Call]) -> None:
        batch, scope = self._batches[batch_state], batch_state.scope_state.scope
        for call in calls:
            call_id, name = call.execution.call_id, call.execution.name
            label = _RANDOM_ID.sub(f"call_{len(self.batches)}_{len(batch.calls)}", call_id)
            has_hooks = scope.get(name) in self.spied_tools and (batch.parent is not None or scope.mode != "ptc")
            traced = CallTrace(batch, call_id, label, name, _mode_of(call), has_hooks, call.context.get(running_call))
            traced.signal = (
                call.stop.callers_signals[-1] if len(call.stop.callers_signals) > len(batch_state.signals) else None
            )
            traced.durable = _durable(call)
            batch.calls.append(traced)
            self.calls[call.uid] = traced
            call.context.run(running_call.set, traced)

    def batch_closed(self, batch_state: BatchState, *, block_raised: bool) -> None:
        batch = self._batches[batch_state]
        batch.block_raised = block_raised
        if batch.probe is None and batch.program is None:
            batch.probe = self._loop.probe()

    def batch_left(self, batch_state: BatchState) -> None:
        self._batches[batch_state].left = self.count()

    def batch_returned(self, batch_state: BatchState) -> None:
        self._batches[batch_state].returned = None if batch_state.results is None else list(batch_state.results)

    def call_changed(self, call: Call, event: life.CallEvent) -> None:
        traced = self.calls[call.uid]
        match event:
            case life.AdmissionBegan():
                self._look_up_again(call, traced)
            case life.DispatchBegan():
                traced.dispatched = self._moment()
            case life.BodyStarted():
                traced.body_starts.append(self._loop.now())
                traced.is_cancellable = call.binding.definition is None or call.binding.definition.cancellable
            case life.BecameSettled():
                traced.settled, traced.settled_code = self._moment(), code_of(call.result)
                if not traced.spans:
                    self._look_up_again(call, traced)
            case life.BecameParked() | life.Suspended() if traced.settled == Moment():
                traced.settled = self._moment()
            case life.Dropped():
                traced.batch.calls.remove(traced)

    def note_guarded(self, call: CallTrace) -> None:
        """Unless a guard refuses the call, it asks for its shared claims and its places in this very step."""
        budgets = self._batch_states[call.batch].scope_state.hooks.of(LIMIT)
        call.limits = tuple(budget for budget in budgets if budget.covers(call.name))
        if call.limits or call.shared is not None:
            call.arrived = self._moment()

    def _look_up_again(self, call: Call, traced: CallTrace) -> None:
        """The scope's tools may have changed while it waited."""
        mode = _mode_of(call)
        traced.has_hooks &= call.scope_state.scope.get(traced.name) in self.spied_tools
        traced.shared = mode.claims if mode and mode.claims and mode.claims.shared else None
        if mode != traced.mode:
            traced.mode = None

    def _moment(self) -> Moment:
        return Moment(self.count(), self._loop.now())


def _durable(call: Call) -> Durable | None:
    record, scope_state = call.record, call.scope_state
    if not isinstance(record, RecordedCall):
        return None
    definition = scope_state.layer.resolve(call.execution.name)
    questions = record.run.history.questions.values()
    return Durable(
        identity=(scope_state.path, record.run.run_id, record.key),
        idempotency_key=call.idempotency_key,
        is_idempotent=definition is not None
        and (definition.idempotent or definition.read_only or definition.resumable),
        propagated=tuple(kind for kinds in scope_state.hooks.of(PROPAGATE) for kind in kinds),
        retries=sum(asked.answer == "retry" and asked.past.entry["key"] == record.key for asked in questions),
    )


def _mode_of(call: Call) -> ToolExecutionMode | None:
    """By the public method, so that a fault of the scheduler's own classifying shows."""
    execution = call.execution
    try:
        mode: ToolExecutionMode = execution.scope.execution_mode(ToolCall("", execution.name, execution.arguments))
    except BaseException:  # What a scope propagates. The scheduler meets it too, and a watcher must not raise.
        return None
    return mode
