"""Drives one `Order`, for a batch or for a program.

`Order` decides, `Jobs` does, and `Stopping` cuts short. The driver gives them workers, and knows when all is done.
Each worker repeats one loop, `_work`: take the next job, and run it. A call that never waits thus costs no task and no
turn of the event loop, and one worker can do a whole batch. When a job does wait, more workers are summoned for
whatever could go on meanwhile.

- Every call that is added ends exactly once, whatever is cancelled or raised. It is committed; or, in an aborted
  program, dropped; or, in a durable run, suspended.
- The task that owns the driver stays in `wait`. It is told of an enclosing cancellation in the very step
  of that cancellation, so from then on no body starts and no success commits.
"""

from collections.abc import Callable, Sequence

from ..backends.interface import CancelScope, Tasks, Undo
from ..backends.latch import Latch
from ..pipeline import life
from ..pipeline.call import BatchState, BatchWatcher, Call, RunRecord
from ..pipeline.hooks import WATCH
from ..pipeline.log_watcher import LogWatcher
from ..pipeline.scope_state import ScopeState
from ..pipeline.signal import AbortSignal, subscribe
from .jobs import Jobs, mode_of
from .order import Order, Place
from .rules import Owner, Rules
from .stopping import Stopping
from .workers import Workers

# Calls that never wait still let other tasks run, and deadlines and Ctrl-C arrive, after this much.
_JOBS_PER_STEP = 64
_SECONDS_PER_STEP = 0.001


class Driver:
    """`start` it, `add` calls, `close` it and `wait`; then `conclude`. `Drivers` does all of that."""

    def __init__(
        self,
        scope_state: ScopeState,
        rules: Rules,
        owner: Owner,
        parent: Call | None,
        signal: AbortSignal | None,
        run: RunRecord | None = None,
    ) -> None:
        batch_state = self.batch_state = BatchState(
            scope_state, parent, self._interrupt, (signal,) if signal else (), run=run
        )
        batch_state.is_ordered, batch_state.stops_on_error = rules.ordered, rules.stop_on_error
        # An agent's log closes with it, and the calls that the agent then refuses go to the next log above.
        self.journal = next((journal for journal in scope_state.journals if journal.is_open), None)
        if self.journal is not None:
            if parent is None:
                self.journal.recover()
            batch_state.log = self.journal.writer
            batch_state.watchers = (LogWatcher(batch_state, batch_state.log),)
        if watchers := batch_state.watchers + scope_state.hooks.of(WATCH):
            batch_state.batch_watchers = tuple(watcher for watcher in watchers if isinstance(watcher, BatchWatcher))
        self.ended = Latch(scope_state.backend)
        self._exception: BaseException | None = None  # The first that user code raised for the batch to raise.
        self._subscriptions: list[Undo] = []
        self.find_another_call: Callable[[], bool] | None = None  # Tried before a worker rests with no call open.
        self._order = Order(rules.cap, rules.ordered, mode_of)
        self.stopping = Stopping(self.batch_state, self._order, rules, self.ended, self._wake_a_worker)
        self._jobs = Jobs(self.batch_state, self._order, rules, owner, self.stopping)
        self._owner = owner
        self._workers: Workers | None = None  # Until the owner can hear of a cancellation, no work may begin.
        self._is_closed = False

    # The driver's life.

    def start(self, tasks: Tasks) -> None:
        self._tasks = tasks
        for watcher in self.batch_state.batch_watchers:
            watcher.batch_opened(self.batch_state)

    def begin_work(self) -> None:
        if self._workers is not None or self.ended.is_set:
            return
        self._workers = Workers(self.batch_state.scope_state.backend, self._tasks, self._work, self._finish)
        for signal in self.batch_state.signals:
            self._subscriptions.append(
                subscribe(signal, self.batch_state.scope_state.backend, self.stopping.abort_by_signal)
            )
        self._wake_a_worker()

    def add(self, calls: Sequence[Call]) -> list[Place]:
        places = [self._order.add(call) for call in calls]
        for watcher in self.batch_state.batch_watchers:
            watcher.calls_added(self.batch_state, calls)
        for call in calls:
            if call.watchers:
                call.notify(life.QUEUED)
        self.stopping.apply_to(places)
        self._wake_a_worker()
        return places

    def check_open(self) -> None:
        if self._is_closed:
            raise RuntimeError("the batch is closed; submit calls inside its `async with` block")

    def hold(self, is_held: bool) -> None:
        """Pause or resume the starting of calls."""
        if is_held != self._jobs.is_held:
            self._jobs.is_held = is_held
            self._wake_a_worker()

    def close(self) -> None:
        """No more calls will be added."""
        self._is_closed = True
        if not self._order.open:
            self._finish_if_drained()
        elif self.batch_state.run is not None:
            self._wake_a_worker()

    async def wait(self) -> BaseException | None:
        """Until it is closed and drained. A cancellation cancels the calls, and is returned for raising."""
        return await self.ended.wait(self.stopping.cancel)

    def conclude(self) -> None:
        """Raise what user code raised for the batch, or the failure of the log or the store."""
        error = self._exception or self.batch_state.fault
        self._exception = None
        if error is not None:
            raise error

    def _interrupt(self, error: BaseException) -> None:
        self._exception = self._exception or error
        if self.batch_state.run is not None:
            self.batch_state.run.interrupt()
        self.stopping.abort(error)
        self._tasks.interrupt_block()

    # Finding workers.

    def _wake_a_worker(self) -> None:
        """One is enough. If its job waits, it finds others for the rest."""
        if self._workers is not None and self._order.open:
            self._workers.summon(1)

    def _find_more_workers(self) -> None:
        """A job is waiting. Find workers for whatever can be done meanwhile."""
        if self._workers is not None:
            self._workers.summon(self._jobs.workers_wanted())

    # Working.

    async def _work(self, scope: CancelScope) -> bool:
        """Do jobs until none can be done, and return true; or until this worker is cancelled."""
        backend = self.batch_state.scope_state.backend
        now = backend.now
        jobs, began = 0, now()
        while True:
            job = self._jobs.take(scope)
            if job is None and self._finds_another_call():
                job = self._jobs.take(scope)
            if job is None:
                self._on_idle()
                return True
            context, coroutine = job[0].context, job[1]
            try:
                request = context.run(coroutine.send, None)
            except StopIteration:
                jobs += 1
            else:
                await backend.job(coroutine, request, context, self._find_more_workers)
                jobs, began = 0, now()
            if jobs and (jobs >= _JOBS_PER_STEP or now() - began > _SECONDS_PER_STEP) and self._order.open:
                try:
                    await backend.let_others_run()
                except backend.Cancelled:
                    return False
                jobs, began = 0, now()
            if scope.cancel_called:
                return False

    def _finds_another_call(self) -> bool:
        is_empty = not self._order.open and not self.stopping.aborted and not self._is_closed
        return is_empty and self.find_another_call is not None and self.find_another_call()

    # Ending.

    def _on_idle(self) -> None:
        order = self._order
        if self.batch_state.run is not None and order.open and order.is_at_rest and not self._jobs.has_side_work:
            is_stalled = self.stopping.must_suspend or (order.has_parked and not self._jobs.is_held)
            if is_stalled and self._is_closed:
                self._suspend_open_calls()
            elif is_stalled:
                self._owner.on_stall()
        self._finish_if_drained()

    def _suspend_open_calls(self) -> None:
        for place in self._order.abandon():
            place.call.enter(life.Suspended(was_parked=place.call.phase is life.Phase.PARKED))
            self._owner.on_suspend(place.call)
        self.stopping.refused.clear()

    def _finish_if_drained(self) -> None:
        if self._is_closed and not self._order.open and not self._jobs.has_side_work:
            self._finish()

    def _finish(self) -> None:
        if self.ended.is_set:
            return
        workers, self._workers = self._workers, None
        if workers is not None:
            workers.dismiss()
        for unsubscribe in self._subscriptions:
            unsubscribe()
        self.ended.set()
