"""Every way in which a driver stops early, and the answers that this gives to calls that have not started.

An abort may come in the middle of Trio's delivery of a cancellation, where no task may be spawned, or from user code
that `Order` has called. So all that is here only sets flags, cancels scopes and queues refusals. Workers do the rest.

A durable run that is interrupted, and not aborted, cancels its bodies in the same way. But it then commits nothing,
and all that is open is suspended.
"""

import collections
import math
from collections.abc import Callable

from ..backends.interface import protected_from_ctrl_c
from ..backends.latch import Latch
from ..pipeline.call import BatchState
from ..pipeline.grace import Grace
from ..pipeline.life import Phase
from ..values.results import ABORTED_BEFORE_DISPATCH, ToolExecutionFailure, failure
from .order import Order, Place
from .rules import Rules


class Stopping:
    def __init__(
        self, batch_state: BatchState, order: Order, rules: Rules, ended: Latch, wake_a_worker: Callable[[], None]
    ) -> None:
        self.aborted = False
        self.grace = Grace(batch_state.scope_state.backend, rules.grace_seconds)
        self.refusal: ToolExecutionFailure | None = None  # Once set, the answer to every call that has not started.
        self.refused: collections.deque[tuple[Place, ToolExecutionFailure]] = collections.deque()
        self._batch_state = batch_state
        self._order = order
        self._ended = ended
        self._wake_a_worker = wake_a_worker
        self._reason: object = None
        self._is_suspending = False
        self._first_failed = math.inf  # The index of a place, under ``stop_on_error``.

    @property
    def must_suspend(self) -> bool:
        run = self._batch_state.run
        return self._is_suspending or (run is not None and run.is_interrupted)

    @protected_from_ctrl_c
    def cancel(self, reason: object = None) -> None:
        """Stop, because what is round the batch is stopping. A durable run can then be resumed."""
        if self._batch_state.run is not None and self._batch_state.parent is None and not self._ended.is_set:
            self._batch_state.run.interrupt()
        self.abort(reason)

    def abort_by_signal(self) -> None:
        """Stop, because the batch's own signal was aborted. That ends a durable run for good."""
        if self._batch_state.run is not None and self._batch_state.parent is None and not self._ended.is_set:
            self._batch_state.run.abort()
        self.abort(self._batch_state.signals[0].reason)

    @protected_from_ctrl_c
    def abort(self, reason: object = None) -> None:
        if self.aborted or self._ended.is_set or self._is_suspending:
            return
        self.aborted, self._reason = True, reason
        self.grace.start()
        self._refuse_the_rest(ABORTED_BEFORE_DISPATCH)
        if not self.must_suspend:
            for watcher in self._batch_state.batch_watchers:
                watcher.batch_aborted(self._batch_state)
        for place in list(self._order.open.values()):
            self._abort_call(place, reason)
        self._wake_a_worker_soon()

    @protected_from_ctrl_c
    def abort_one(self, place: Place, reason: object = None) -> None:
        if place.index in self._order.open and not place.call.signal.aborted:
            self._abort_call(place, reason)
            self.grace.hurry(place.call)
            if place.call.phase is Phase.QUEUED:
                self.refused.append((place, ABORTED_BEFORE_DISPATCH))
            self._wake_a_worker_soon()

    def suspend(self) -> None:
        """For a program that waits on a parked call: start and commit nothing more, and suspend what is open."""
        self._is_suspending = True
        self._wake_a_worker()

    def apply_to(self, places: list[Place]) -> None:
        """Calls that are added after a stop get what the others got."""
        if self.aborted:
            for place in places:
                place.call.stop.abort(self._reason)
        if self.refusal is not None:
            self.refused.extend([(place, self.refusal) for place in places])

    def look_for_causes(self) -> None:
        """Find a failed log, which nobody announces, and another thread's abort, which is slow to arrive."""
        batch_state = self._batch_state
        if batch_state.signals and batch_state.signals[0].aborted and not self.aborted:
            self.abort_by_signal()
        if batch_state.log is not None and batch_state.log.error is not None:
            self._refuse_the_rest(ABORTED_BEFORE_DISPATCH)
            if batch_state.run is not None:
                batch_state.run.interrupt()

    def refusal_in_place_of_parking(self, place: Place) -> ToolExecutionFailure | None:
        """The answer to a call that is about to be parked, if its batch has stopped wanting it meanwhile."""
        if self.must_suspend:
            return None
        return ABORTED_BEFORE_DISPATCH if place.call.signal.aborted else self._skip_for(place)

    # Under ``stop_on_error``.

    def skip_the_rest(self, name: str, call_id: str) -> None:
        if self._batch_state.stops_on_error and self.refusal is None:
            message = f"skipped, because the call to {name!r} ({call_id}) failed"
            self._refuse_the_rest(failure(message, "ToolSkippedError", "SKIPPED"))

    def stop_after(self, failed: Place) -> None:
        self.skip_the_rest(failed.call.name, failed.call.call_id)
        if self._batch_state.run is not None and failed.index < self._first_failed:
            self._first_failed = failed.index
            for place in self._order.open.values():
                if place.call.phase is Phase.PARKED and (skip := self._skip_for(place)) is not None:
                    self.refused.append((place, skip))

    def _skip_for(self, place: Place) -> ToolExecutionFailure | None:
        """A call behind a failure would be skipped on resuming, so nobody is asked about it."""
        return self.refusal if place.index > self._first_failed and not place.call.attempts.was_invoked else None

    def _refuse_the_rest(self, refusal: ToolExecutionFailure) -> None:
        if self.refusal is None:
            self.refusal = refusal
            self.refused.extend(
                (place, refusal) for place in self._order.open.values() if place.call.phase is Phase.QUEUED
            )

    def _abort_call(self, place: Place, reason: object) -> None:
        place.call.stop.abort(reason)
        if place.call.phase is Phase.PARKED:
            self.refused.append((place, ABORTED_BEFORE_DISPATCH))

    def _wake_a_worker_soon(self) -> None:
        if self.refused or self._batch_state.run is not None:
            self._batch_state.scope_state.backend.call_soon(self._wake_a_worker)
