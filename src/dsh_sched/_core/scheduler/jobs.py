"""What a worker can do next for a driver, and the doing of it: one call's way through the pipeline's stages.

The stages return an `Outcome`, and `Jobs._apply` is the one place where a call becomes settled or parked.
"""

import collections
from collections.abc import Coroutine
from typing import Any

from ..backends.interface import CancelScope
from ..pipeline import life
from ..pipeline.admit import admit, ask_ahead, refuse
from ..pipeline.call import BatchState, Call
from ..pipeline.classify import check_off_loop, classify
from ..pipeline.commit import commit, log_sub_call
from ..pipeline.dispatch import dispatch
from ..pipeline.hooks import DISPATCH_LOG, LIMIT, POST_EXECUTE
from ..pipeline.life import Phase
from ..pipeline.outcomes import Outcome, Parked, Settled
from ..tools.modes import EXCLUSIVE, ToolExecutionMode
from ..values.json import TooMuchWork
from ..values.results import ToolExecutionFailure
from .order import Order, Place
from .rules import Owner, Rules
from .stopping import Stopping


class _CheckFirst(Exception):
    """The next call in line cannot be classified until a thread has worked on its arguments."""

    def __init__(self, call: Call) -> None:
        self.call = call


def mode_of(call: Call) -> ToolExecutionMode:
    """Classify a call for `Order`, which asks when a slot is free for it."""
    try:
        mode = call.context.run(classify, call, True)
    except TooMuchWork:
        raise _CheckFirst(call) from None
    return EXCLUSIVE if call.batch_state.stops_on_error and mode.claims and mode.claims.writes else mode


class Jobs:
    def __init__(self, batch_state: BatchState, order: Order, rules: Rules, owner: Owner, stopping: Stopping) -> None:
        self.is_held = False  # While this is true, no call starts.
        self._has_changed = False  # Whether anything has happened since a worker last found nothing to do.
        self._batch_state = batch_state
        self._order = order
        self._rules = rules
        self._owner = owner
        self._stopping = stopping
        self._is_preparing = False  # Whether a job is at work on a call that is still queued.
        self._asked_ahead = 0  # The last place that policy was asked about ahead of its turn.
        self._log_copies_due: collections.deque[Call] = collections.deque()  # These sub-calls have committed.
        self._log_copies_unfinished = 0
        self._version = (-1, 0)  # The version of the scope's tools, after the count of the registry's changes then.

    @property
    def has_side_work(self) -> bool:
        """Whether work goes on that does not count as any call's running."""
        return self._is_preparing or bool(self._log_copies_unfinished)

    def workers_wanted(self) -> int:
        if not self._has_changed:
            return 0
        is_urgent = bool(self._stopping.refused or self._log_copies_due) or self._order.can_commit()
        return is_urgent + (self._order.vacancies() if self._may_start() else 0)

    def take(self, scope: CancelScope) -> tuple[Call, Coroutine[Any, Any, None]] | None:
        """The next job, and whose it is. Commits go first, so that what they change reaches the next call."""
        batch_state, order, stopping = self._batch_state, self._order, self._stopping
        self._has_changed = True
        while True:
            stopping.look_for_causes()
            is_moving = batch_state.run is None or not stopping.must_suspend
            if is_moving:
                while stopping.refused:
                    self._refuse(*stopping.refused.popleft())
                place = order.commit()
                if place is not None:
                    return place.call, self._commit(place)
            if self._log_copies_due:
                call = self._log_copies_due.popleft()
                return call, self._make_log_copy(call)
            if is_moving and self._may_start():
                layer = batch_state.scope_state.layer
                if layer.registry.changes != self._version[0]:
                    self._version = (layer.registry.changes, layer.version)
                try:
                    place = order.start(self._version[1])
                except _CheckFirst as first:
                    self._is_preparing = True
                    return first.call, self._check(first.call)
                if place is not None:
                    return place.call, self._run(place, scope)
                if batch_state.run is not None and batch_state.run.asks_ahead and (place := self._next_to_ask_ahead()):
                    self._is_preparing, self._asked_ahead = True, place.index
                    return place.call, self._ask_ahead(place.call, scope)
            if not (is_moving and stopping.refused):  # A classifier may have aborted the batch.
                self._has_changed = False
                return None

    def _may_start(self) -> bool:
        if self._is_preparing or self.is_held or self._stopping.refusal is not None:
            return False
        return self._log_copies_unfinished < self._rules.cap

    def _next_to_ask_ahead(self) -> Place | None:
        is_stalled = self._batch_state.parent is None and self._order.is_at_rest and self._order.has_parked
        return self._order.queued_after(self._asked_ahead) if is_stalled else None

    # The jobs.

    async def _check(self, call: Call) -> None:
        try:
            await check_off_loop(call)
        finally:
            self._is_preparing = False

    async def _ask_ahead(self, call: Call, scope: CancelScope) -> None:
        call.stop.enter_scope(scope)
        await ask_ahead(call)
        call.stop.leave_scope()
        self._is_preparing = False

    async def _run(self, place: Place, scope: CancelScope) -> None:
        call = place.call
        call.begin(place.mode or EXCLUSIVE, place.waited_for, scope)
        outcome = await admit(call)
        self._order.admitted()
        self._has_changed = True
        if outcome is None:
            is_shared = call.binding.shared_claims is not None or call.scope_state.hooks.of(LIMIT)
            outcome = await (self._rules.gate.dispatch(call) if is_shared else dispatch(call))
        call.stop.leave_scope()
        if call.record is not None:
            outcome = await call.record.store_outcome(outcome)
        self._apply(place, outcome)
        if self._is_commit_plain() and self._order.commit_if_next(place):
            await self._commit(place)

    def _is_commit_plain(self) -> bool:
        """Whether a commit can neither wait nor be held back, and so need not be a job of its own."""
        batch_state = self._batch_state
        signals, log = batch_state.signals, batch_state.log
        if batch_state.run is not None or self._stopping.refused or (signals and signals[0].aborted):
            return False
        return not batch_state.scope_state.hooks.of(POST_EXECUTE) and (log is None or log.error is None)

    async def _commit(self, place: Place) -> None:
        call = place.call
        if not place.has_started and self._rules.drop_unstarted and self._stopping.aborted:
            self._order.committed(place)
            return call.finish(call.result, life.Dropped())
        result = await commit(call, self._stopping.grace)
        if isinstance(result, Parked):
            assert call.record is not None
            await call.record.store_parking(result)
            return self._apply(place, result)
        log_copy_follows = self._batch_state.parent is not None and bool(call.scope_state.hooks.of(DISPATCH_LOG))
        if log_copy_follows:
            self._log_copies_due.append(call)
            self._log_copies_unfinished += 1
        self._order.committed(place)
        call.finish(result, life.Committed(log_copy_follows=True) if log_copy_follows else life.COMMITTED)
        if self._rules.stop_on_error and result.is_error:
            self._stopping.stop_after(place)
        self._owner.on_commit(call)
        if not log_copy_follows:
            call.release()

    async def _make_log_copy(self, call: Call) -> None:
        await log_sub_call(call, self._stopping.grace)
        self._log_copies_unfinished -= 1
        call.release()

    # Applying outcomes.

    def _refuse(self, place: Place, refusal: ToolExecutionFailure) -> None:
        """A call that is at work is stopped by its signal. One that may have had effects stays parked until that."""
        call = place.call
        is_unwanted = call.signal.aborted or not call.attempts.was_invoked
        if call.phase is Phase.QUEUED or (call.phase is Phase.PARKED and is_unwanted):
            self._apply(place, refuse(call, refusal))

    def _apply(self, place: Place, outcome: Outcome) -> None:
        call = place.call
        if type(outcome) is Parked and (refusal := self._stopping.refusal_in_place_of_parking(place)):
            if call.phase is not Phase.COMMITTING:
                outcome = refuse(call, refusal)
            elif call.signal.aborted:  # A commit that is made again could be parked again, without end.
                outcome = Settled(call.attempts.aborted_result(), is_reviewed=False)
        if isinstance(outcome, Settled):
            call.settle(outcome)
            self._order.settle(place)
            if self._rules.stop_on_error and outcome.result.is_error:
                self._stopping.stop_after(place)
            if call.record is not None:
                self._owner.on_settle(call)
        elif call.phase is not Phase.PARKED:
            self._order.park(place)
            call.enter(life.BecameParked())
            self._owner.on_park(call)
