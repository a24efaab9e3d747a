"""What a worker can do next for a driver, and the doing of it: one call's way through the pipeline's stages."""

import collections
from collections.abc import Coroutine
from typing import Any

from ..backends.interface import CancelScope
from ..pipeline import life
from ..pipeline.admit import admit, refusal_on_entry
from ..pipeline.arguments import check_off_loop, check_promptly
from ..pipeline.call import Call, Origin
from ..pipeline.classify import classify
from ..pipeline.commit import commit, log_sub_call
from ..pipeline.dispatch import dispatch
from ..pipeline.hooks import DISPATCH_LOG, LIMIT, POST_EXECUTE
from ..tools.modes import EXCLUSIVE, ToolExecutionMode
from ..values.json import TooMuchWork
from ..values.results import ABORTED_BEFORE_DISPATCH, ToolExecutionFailure
from .order import PARKED, RUNNING, WAITING, Order, Turn
from .rules import Owner, Rules
from .stopping import Stopping


class _CheckFirst(Exception):
    """The next call in line cannot be classified until a thread has worked on its arguments."""

    def __init__(self, call: Call) -> None:
        self.call = call


def mode_of(call: Call) -> ToolExecutionMode:
    """For `Order`, which asks when a slot is free for the call."""
    origin = call.origin
    definition = origin.site.layer.resolve(call.name)
    try:
        check_promptly(call, definition)
    except TooMuchWork:
        raise _CheckFirst(call) from None
    if definition is not None:
        call.take_defaults(definition)
    mode = call.context.run(classify, call, definition)
    return EXCLUSIVE if origin.stops_on_error and mode.claims and mode.claims.writes else mode


class Jobs:
    def __init__(self, origin: Origin, order: Order[Call], rules: Rules, owner: Owner, stopping: Stopping) -> None:
        self.is_held = False  # While true, no call starts.
        self.has_changed = False  # Since a worker last found nothing to do.
        self._origin = origin
        self._order = order
        self._rules = rules
        self._owner = owner
        self._stopping = stopping
        self._is_checking = False  # Whether a thread is at work on the next call's arguments.
        self._log_copies_due: collections.deque[Call] = collections.deque()  # Sub-calls that have committed.
        self._log_copies_unfinished = 0

    @property
    def has_side_work(self) -> bool:
        """Work that goes on whether or not any call is open."""
        return self._is_checking or bool(self._log_copies_unfinished)

    def workers_wanted(self) -> int:
        if not self.has_changed:
            return 0
        is_urgent = bool(self._stopping.refused or self._log_copies_due) or self._order.can_commit()
        return is_urgent + (self._order.vacancies() if self._may_start() else 0)

    def take(self, scope: CancelScope) -> tuple[Call, Coroutine[Any, Any, None]] | None:
        """The next job, and whose it is. Commits go first, so that what they change reaches the next call."""
        origin, order, stopping = self._origin, self._order, self._stopping
        self.has_changed = True
        while True:
            stopping.look_for_causes()
            is_moving = origin.run is None or not stopping.must_suspend
            if is_moving:
                while stopping.refused:
                    self._refuse(*stopping.refused.popleft())
                turn = order.commit()
                if turn is not None:
                    return turn.item, self._commit(turn)
            if self._log_copies_due:
                call = self._log_copies_due.popleft()
                return call, self._make_log_copy(call)
            if is_moving and self._may_start():
                try:
                    turn = order.start(origin.site.layer.version)
                except _CheckFirst as first:
                    self._is_checking = True
                    return first.call, self._check(first.call)
                if turn is not None:
                    return turn.item, self._run(turn, scope)
            if not (is_moving and stopping.refused):  # A classifier may have aborted the batch.
                self.has_changed = False
                return None

    def _may_start(self) -> bool:
        if self._is_checking or self.is_held or self._stopping.refusal is not None:
            return False
        return self._log_copies_unfinished < self._rules.cap

    async def _check(self, call: Call) -> None:
        try:
            await check_off_loop(call)
        finally:
            self._is_checking = False

    def _refuse(self, turn: Turn[Call], refusal: ToolExecutionFailure) -> None:
        call = turn.item
        if turn.state is PARKED and (call.signal.aborted or not call.invoked):
            call.is_parked = False
        elif turn.state is not WAITING:
            return
        refusal_on_entry(call)
        if call.record is None or not call.record.recall(refusal):
            call.settle(refusal, reviewed=False)
        self._settle(turn)

    async def _run(self, turn: Turn[Call], scope: CancelScope) -> None:
        call = turn.item
        call.mode = turn.mode or EXCLUSIVE
        if turn.waited_for is not None:
            call.waited_for, turn.waited_for = turn.waited_for.uid, None
        call.enter(life.ADMISSION_BEGAN)
        call.cancel_scope = scope
        is_admitted = await admit(call)
        self._order.admitted()
        self.has_changed = True
        if is_admitted and (call.shared_claims is not None or self._origin.site.hooks.of(LIMIT)):
            await self._rules.gate.dispatch(call)
        elif is_admitted:
            await dispatch(call)
        call.cancel_scope = None
        if call.signal.aborted:
            call.has_drained()
        if call.record is not None:
            await call.record.store_outcome()
        self._settle(turn)
        if self._is_commit_plain() and self._order.commit_if_next(turn):
            await self._commit(turn)

    def _is_commit_plain(self) -> bool:
        """Whether a commit can neither wait nor be held back, and so need not be a job of its own."""
        origin = self._origin
        if origin.run is not None or self._stopping.refused or (origin.signals and origin.signals[0].aborted):
            return False
        return not origin.site.hooks.of(POST_EXECUTE) and (origin.log is None or origin.log.error is None)

    def _settle(self, turn: Turn[Call]) -> None:
        call = turn.item
        if call.is_parked:
            return self._park(turn)
        self._order.settle(turn)
        call.enter(life.SETTLED)
        if self._rules.stop_on_error and call.result.is_error:
            self._stopping.stop_after(turn)

    def _park(self, turn: Turn[Call]) -> None:
        call = turn.item
        if turn.state is RUNNING:
            self._stopping.skip_if_behind_a_failure(turn)
        self._order.park(turn)
        if call.signal.aborted and not self._stopping.must_suspend:
            self._stopping.refused.append((turn, ABORTED_BEFORE_DISPATCH))
        else:
            call.enter(life.Parked())
            self._owner.on_park(call)

    async def _commit(self, turn: Turn[Call]) -> None:
        call = turn.item
        if not turn.has_started and self._rules.drop_unstarted and self._stopping.aborted:
            self._order.committed(turn)
            return call.enter(life.Dropped())
        call.enter(life.COMMIT_BEGAN)
        await commit(call, self._stopping.grace)
        if call.is_parked:
            return self._park(turn)
        log_copy_follows = self._origin.parent is not None and bool(self._origin.site.hooks.of(DISPATCH_LOG))
        if log_copy_follows:
            self._log_copies_due.append(call)
            self._log_copies_unfinished += 1
        self._order.committed(turn)
        call.enter(life.Committed(log_copy_follows=True) if log_copy_follows else life.COMMITTED)
        if self._rules.stop_on_error and call.result.is_error:
            self._stopping.stop_after(turn)
        self._owner.on_commit(call)
        if not log_copy_follows:
            call.release()

    async def _make_log_copy(self, call: Call) -> None:
        await log_sub_call(call, self._stopping.grace)
        self._log_copies_unfinished -= 1
        call.release()
