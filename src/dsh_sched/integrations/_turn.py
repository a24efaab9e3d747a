"""One model turn in a framework: running its calls as they arrive, and finding them again when it resumes.

An adapter gives a `Turn` the framework's `Identity` for it, marks what becomes of each call's task, and runs the calls
that arrive. `Gathering` keeps them in order, `Pass` submits them, and `TurnNote` finds the run. One task at a time, the
*server*, makes passes for as long as there is something to do, so a turn that nobody waits on has no task.

The run ends when no call is left to come. One that comes even so, such as a retry, begins the turn's next run.

Many turns may share a scope. The listeners that serve them are added to it once, and find the turn in a context
variable, so that a call costs the same however many turns are under way.
"""

import asyncio
import contextvars
import weakref
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from .. import Activity, Pending, Scope, ToolCall, ToolExecution, ToolExecutionResult
from ._conversation import Identity, TurnNote, lost_turn
from ._frameworks import AnyScope, add_once, inner, loop_of, on_loop, running_loop, wait_despite_cancellation
from ._gathering import Answer, Arrival, Gathering, State, Waiting
from ._passes import Answerer, Pass, Passes, is_suspended

current_turn: contextvars.ContextVar["Turn | None"] = contextvars.ContextVar("dsh_sched_turn", default=None)
_servers: "weakref.WeakValueDictionary[object, asyncio.Task[Any]]" = weakref.WeakValueDictionary()


class Turn(Answerer):
    """A turn is durable if its scope has a store and it has an identity. It then has a ``note``."""

    # Where each call pauses by itself, one that has run must not look as if it still waited to.
    commits_in_order_when_durable = False

    def __init__(self, scope: AnyScope, identity: Identity | None) -> None:
        self.scope = inner(scope)
        self.note = None if identity is None or scope.store is None else TurnNote(self.scope, identity)
        self.pending: list[Pending] = []  # As of the end of the last pass.
        self.loop = loop_of(scope)
        self._gathering = Gathering(self.scope.execution_mode)
        self._passes = Passes(self._gathering, self)
        self._server: asyncio.Task[BaseException | None] | None = None
        self._number = 1  # Of the first run that is not known to have ended.
        self._is_found = False
        self._finding = asyncio.Lock()
        self._may_be_open = False  # Whether that run may have been left open.
        self._must_review = False  # Whether something must be stored, though no call has arrived.
        self._has_new_start = False
        self._has_failed = False  # Whether the last server did. The framework may not wait for another.
        add_once(self.scope, _add_listeners)

    # For subclasses. These are called on the scope's loop.

    def on_progress(self, activity: Activity) -> None:
        """A body of this turn has called ``ctx.progress``."""

    async def find(self, note: TurnNote) -> None:
        """Awaited before a durable turn's first pass."""
        await note.find()

    async def run_plain_batch(self, calls: Sequence[ToolCall]) -> Sequence[ToolExecutionResult]:
        """Runs the calls of `run_whole`, in a turn that is not durable."""
        return (await self.scope.run_batch(calls)).results

    def run_id(self, turn_id: str, number: int) -> str:
        return f"{turn_id}/{number}"

    # For adapters. These may be called from any thread and loop.

    def mark(self, call_id: str, state: State, call: ToolCall | None = None) -> None:
        """Say that a call is COMING, is HELD by the framework, or is GONE. The first marks give the order."""
        if running_loop() is self.loop:
            self._mark(call_id, state, call)
        elif not self.loop.is_closed():
            self.loop.call_soon_threadsafe(self._mark, call_id, state, call)

    async def leave(self, call_id: str, state: State) -> None:
        """As `mark`. If no other call is under way, this also waits for what must then be stored."""

        async def leave() -> None:
            self._mark(call_id, state, None)
            if not self._gathering.is_expecting:
                await self._rest()

        await on_loop(self.loop, leave)

    async def queue(self, call: ToolCall, task: "asyncio.Task[Any] | None" = None) -> None:
        """Wait until the framework's gates may be asked about a call. It must then be run, or be marked."""
        task = task or asyncio.current_task()
        await on_loop(self.loop, lambda: self._gathering.queue(call, task))

    async def read_note(self) -> None:
        """For an adapter that needs the turn's ``note`` before any call has arrived."""
        await on_loop(self.loop, self._find_once)

    async def run(self, call: ToolCall, task: "asyncio.Task[Any] | None" = None) -> ToolExecutionResult | Waiting:
        """``task`` is the one that the framework cancels. If cancelled, this waits until the call has drained."""
        task = task or asyncio.current_task()
        (answer,) = await on_loop(self.loop, lambda: self._join([call], task))
        if isinstance(answer, BaseException):
            raise answer
        return answer

    async def run_whole(self, calls: Sequence[ToolCall]) -> list[Answer]:
        """For a framework that hands over all calls at once. Await it on the scope's loop."""
        self._gathering.is_whole = True
        if self.note is not None:
            return await self._join(calls, asyncio.current_task())
        token = current_turn.set(self)
        try:
            return list(await self.run_plain_batch(calls))
        finally:
            current_turn.reset(token)

    async def rest(self) -> None:
        """Wait until every call that has arrived is answered, and the run is let go."""
        await on_loop(self.loop, self._rest)

    async def conclude(self) -> None:
        """End the record of a turn whose remaining calls were all refused, so that none was brought back."""

        async def conclude() -> None:
            self._may_be_open = self._must_review = True
            self._stir()
            await self._rest()

        await on_loop(self.loop, conclude)

    # For the listeners.

    def given_id(self, own_id: str) -> str:
        """The framework's id for the call that has this one in the batch."""
        arrival = self._passes.latest.get(own_id)
        return own_id if arrival is None else arrival.call_id

    def note_start(self) -> None:
        self._has_new_start = True
        self._gathering.changed.set()

    def note_raised(self, own_id: str, error: BaseException) -> None:
        arrival = self._passes.latest.get(own_id)
        if arrival is not None and arrival.raised is None:
            arrival.raised = error

    # Arriving and leaving.

    def _mark(self, call_id: str, state: State, call: ToolCall | None) -> None:
        place = self._gathering.places.get(call_id)
        is_in_batch = place is not None and place.state is State.WAITING
        if call_id in self._gathering.arrivals or (state is State.HELD and is_in_batch and call is None):
            return
        is_news = place is not None and state not in (State.COMING, place.state)
        self._gathering.mark(call_id, state, call)
        if is_news and not self._has_failed:
            self._must_review |= self.note is not None and (self._may_be_open or state is State.HELD)
            self._stir()

    async def _join(self, calls: Sequence[ToolCall], task: "asyncio.Task[Any] | None") -> list[Answer]:
        if self.note is not None and not all(call.call_id.strip() for call in calls):
            raise ValueError("the model gave a call a blank id, by which a durable turn could not find its result")
        arrivals = [self._gathering.arrive(call, task) for call in calls]
        for arrival in arrivals:
            arrival.context.run(current_turn.set, self)
        ended = asyncio.gather(*(arrival.answer for arrival in arrivals))
        self._stir()
        try:
            await asyncio.wait([ended])
        except asyncio.CancelledError:
            self._cancel(arrivals)
            await wait_despite_cancellation(ended)
            raise
        return ended.result()

    def _cancel(self, arrivals: list[Arrival]) -> None:
        """A run's cancellation must not be taken for the abort of single calls, which a durable run would record.

        It reaches the tasks one after another, but they have all been asked to stop before the first hears of it.
        """
        unanswered = self._gathering.arrivals.values()
        arrivals = [arrival for arrival in arrivals if self._gathering.arrivals.get(arrival.call_id) is arrival]
        for arrival in arrivals:
            arrival.is_cancelled = True
        is_whole_run = all(other.is_being_cancelled for other in unanswered) and all(
            task is None or task.cancelling() for task in self._gathering.queued.values()
        )
        if arrivals and self._server is not None and is_whole_run:
            if not self._server.cancelling():
                self._server.cancel()
            return
        for arrival in arrivals:
            if arrival.is_submitted:
                arrival.signal.abort("the framework cancelled the call")
            else:
                self._gathering.answer(arrival, asyncio.CancelledError())

    # Serving.

    def _stir(self) -> None:
        if self._server is None and (self._gathering.arrivals or self._must_review):
            self._server = self.loop.create_task(self._serve())
            self._server.add_done_callback(self._end_serving)

    async def _rest(self) -> None:
        while self._server is not None:
            await asyncio.wait([self._server])

    async def _serve(self) -> BaseException | None:
        gathering, note = self._gathering, self.note
        try:
            if note is not None:
                await self._find_once()
                await self._take_over(note)
            is_due, self._must_review = self._may_be_open and gathering.is_complete, False
            while is_due or gathering.arrivals:
                is_due = False
                await (self._make_plain_pass() if note is None else self._make_durable_pass(note))
            if note is not None and (self._may_be_open or not gathering.is_complete):
                await note.save()
        except BaseException as error:  # From a task of its own, SystemExit would stop the loop.
            return error
        return None

    async def _find_once(self) -> None:
        async with self._finding:
            if self.note is not None and not self._is_found:
                await self.find(self.note)
                self._is_found = True

    async def _take_over(self, note: TurnNote) -> None:
        """An earlier attempt at this turn may still be letting go of its run, which no framework waits for."""
        key = (self.loop, id(self.scope.store), self.scope.path, note.entry.turn_id)
        while (other := _servers.get(key)) is not None and not other.done():
            await asyncio.wait([other])
        assert self._server is not None
        _servers[key] = self._server

    def _end_serving(self, server: "asyncio.Task[BaseException | None]") -> None:
        error = asyncio.CancelledError() if server.cancelled() else server.result()
        self._server, self._has_failed = None, error is not None and not server.cancelled()
        is_cancelled = isinstance(error, asyncio.CancelledError)
        if is_cancelled:
            self._gathering.deliver()
        if error is not None:
            self._must_review = False
            for arrival in list(self._gathering.arrivals.values()):
                # After a cancellation or a tool's exception, the framework says whether those that are behind go on.
                is_spared = not arrival.is_submitted and (is_cancelled or (self.note is None and self._passes.latest))
                if arrival.is_being_cancelled or not is_spared:
                    self._gathering.answer(arrival, error)
        self._gathering.deliver(error)
        self._stir()

    async def _make_plain_pass(self) -> None:
        self._passes.latest.clear()
        async with self.scope.open_batch() as batch:
            await Pass(self._passes, batch).conduct(_nothing)

    async def _make_durable_pass(self, note: TurnNote) -> None:
        run_id, runs = self.run_id(note.entry.turn_id, self._number), note.entry.runs
        must_exist = run_id in runs if note.was_noted else note.identity.was_paused and self._number == 1

        async def note_run() -> None:
            """Once a body has started, the run is on the disk, and the note may say so."""
            if self._has_new_start and run_id not in runs:
                runs.append(run_id)
                await note.save()

        self._may_be_open, self._has_new_start = True, False
        try:
            async with self.scope.open_batch(run_id=run_id, ordered=self.commits_in_order_when_durable) as batch:
                this = Pass(self._passes, batch)
                is_lost = this.is_empty and must_exist
                if not is_lost:
                    await this.conduct(note_run)
                self.pending, has_ended = this.pending, this.has_ended
                if batch.record is not None and not (has_ended or this.is_empty):
                    batch.record.keep_open()
        except BaseException as error:
            if all(error is not arrival.raised for arrival in self._passes.latest.values()):
                raise  # Otherwise the call that raised it has it as its answer.
        self._may_be_open = not (has_ended or this.is_empty)
        if this.is_empty:
            await self.scope.discard_run(run_id)
        elif run_id not in runs:
            runs.append(run_id)
        if is_lost:
            raise lost_turn(run_id)
        self._number += has_ended and not this.is_empty
        if has_ended and self._gathering.is_complete:
            await note.end()


async def _nothing() -> None:
    pass


def turn_in(scope: Scope) -> Turn | None:
    """Listeners are inherited, so each serves only the turns of the very scope that it was added to."""
    turn = current_turn.get()
    return turn if turn is not None and turn.scope is scope else None


def _add_listeners(scope: Scope) -> None:
    running: dict[str, Turn] = {}  # By uid. Progress from a thread comes without the call's context variables.
    errors: dict[str, BaseException | None] = {}  # By uid, for the calls that are being dispatched.

    def on_activity(activity: Activity) -> None:
        if activity.kind == "ended":
            running.pop(activity.uid, None)
        elif activity.kind == "progress" and activity.uid in running:
            running[activity.uid].on_progress(activity)
        elif activity.kind == "started" and (turn := turn_in(scope)) is not None:
            running[activity.uid] = turn
            turn.note_start()

    def on_error(execution: ToolExecution, error: BaseException) -> None:
        if execution.uid in errors:
            errors[execution.uid] = error

    async def find_raiser(
        execution: ToolExecution, run: Callable[[], Awaitable[ToolExecutionResult]]
    ) -> ToolExecutionResult:
        """A durable batch parks each call that raises what is propagated, but raises only one, when it ends."""
        turn = turn_in(scope)
        if turn is None:
            return await run()
        errors[execution.uid] = None
        try:
            result = await run()
        finally:
            error = errors.pop(execution.uid)
        if error is not None and is_suspended(result):
            turn.note_raised(execution.root_call_id, error)
        return result

    scope.on("tools/activity", on_activity)
    if scope.store is not None:
        scope.on("tools/error", on_error)
        scope.on("tools/execute", find_raiser)
