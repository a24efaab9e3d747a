"""One call from its submission to its commit, and what it belongs to.

A `Call` has its identity, its phase, and four parts that each change together: its `CallArguments`, the `Binding` to
its tool, its `Stop`, and the `Attempts` at its body. Each part changes only through its own methods, as the layout
test holds. The stages of the pipeline work on the parts and return an `Outcome`, which the scheduler alone applies.

A call shares a `BatchState` with the others of its batch or program, and a `ScopeState` with all those of its scope.
Whatever follows calls from the side is a `Watcher`. A durable run must also hold a call up, and is a `CallRecord`.
"""

import contextvars
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

import attrs

from ..backends.interface import CancelScope
from ..backends.threads import off_loop
from ..log.journal import LogWriter
from ..tools.definition import ToolSchema
from ..tools.modes import ToolExecutionMode
from ..values.results import ToolExecutionFailure, ToolExecutionResult, failure
from ..values.striking import struck
from . import life
from .attempts import Attempts
from .binding import Binding
from .call_arguments import CallArguments
from .decisions import Ask
from .execution import Steps, ToolExecution, ToolExecutionToken, owner_of
from .hooks import REDACT, WATCH
from .life import Phase
from .outcomes import Outcome, Parked, Settled
from .scope_state import ScopeState
from .signal import AbortSignal
from .stop import Stop

_QUEUED = Phase.QUEUED
_LAST_WORK_LOCK = threading.Lock()
_AGENT_CLOSED = failure("the agent was closed before the call started", "AgentClosedError", "AGENT_CLOSED")


class Watcher:
    """Hears, at once and on the loop, of each event of a call. It must not raise."""

    def call_changed(self, call: "Call", event: life.CallEvent) -> None:
        pass


class BatchWatcher(Watcher):
    """A watcher that also hears of the life of each batch."""

    def batch_opened(self, batch_state: "BatchState") -> None:
        pass

    def calls_added(self, batch_state: "BatchState", calls: Sequence["Call"]) -> None:
        pass

    def batch_aborted(self, batch_state: "BatchState") -> None:
        pass

    def batch_closed(self, batch_state: "BatchState", *, block_raised: bool) -> None:
        """The batch's caller adds no more calls, and is about to wait for them."""

    def batch_left(self, batch_state: "BatchState") -> None:
        """The batch's caller waits no longer."""

    def batch_returned(self, batch_state: "BatchState") -> None:
        """The batch's caller goes on with no exception."""


class RunRecord(Protocol):
    """A durable run, as its batches and programs see it."""

    run_id: str
    is_resumed: bool
    is_interrupted: bool  # If it is, nothing more starts or commits, and nothing is recorded as aborted.
    error: BaseException | None  # The error that the store raised, if it has failed.
    asks_ahead: bool  # Whether policy is asked about the batch's calls that only wait behind a parked one.

    def interrupt(self) -> None: ...
    def abort(self) -> None: ...


class Replay(Steps, Protocol):
    """One attempt at the body of a resumable tool, whose steps and calls are answered from the record."""

    def conclude(self, ending: ToolExecutionResult | Parked | None) -> ToolExecutionResult | Parked | None:
        """What the attempt comes to, given how its body ended. A body cannot overrule its own suspension."""


class CallRecord(Protocol):
    """What a durable run knows of one call, and the points at which it stores more."""

    key: str  # The call's place in its run, which is the same in every resumption.
    idempotency_key: str
    has_waited: bool  # Whether the call has passed policy under an earlier holder, or was put to a person there.
    first_attempt: int  # The number of the attempt that this holder begins with. Only a replayed body's is over 1.
    must_catch_up: bool  # Whether a resumable tool made the call, and has recorded calls still to make.

    @property
    def replay(self) -> Replay | None:
        """The attempt that is under way, if the tool is resumable."""

    def recall(self, refusal: ToolExecutionFailure | None) -> Outcome | None:
        """The outcome, if the call's past decides it. ``refusal`` is what the call would get in place of a start."""

    def is_approved(self, ask: Ask) -> bool: ...
    def note_approval(self, ask: Ask) -> None: ...
    def begin_replay(self) -> Replay: ...

    def take_returned(self) -> ToolExecutionResult | None:
        """Once, what the body gave to an earlier holder whose wrappers were then cut short."""

    async def catch_up(self) -> bool:
        """For a call of a resumable tool: wait until its body has made every recorded call. False if it has not."""

    async def store_results(self) -> None:
        """Return once the run's results so far are on the disk."""

    async def store_start(self) -> ToolExecutionFailure | Parked | None:
        """Return once the start is on the disk, or with the reason why the body must not run."""

    async def store_outcome(self, outcome: Outcome) -> Outcome:
        """Store what a stage returned. The outcome that counts may be another, as when the run was interrupted."""

    async def store_parking(self, parked: Parked) -> None:
        """Store the item that the call now waits for, if it is a new one."""

    def note_commit(self, result: ToolExecutionResult) -> None: ...


@attrs.define(eq=False)
class BatchState:
    """What the calls of one batch or program share. ``interrupt`` takes an exception that the batch must raise."""

    scope_state: ScopeState
    parent: "Call | None"
    interrupt: Callable[[BaseException], None]
    signals: tuple[AbortSignal, ...] = ()
    log: LogWriter | None = None
    run: RunRecord | None = None
    watchers: tuple[Watcher, ...] = ()  # Those that this batch adds to its scope's, for each of its calls.
    batch_watchers: tuple[BatchWatcher, ...] = ()
    is_ordered: bool = True
    stops_on_error: bool = False
    results: list[ToolExecutionResult] | None = None  # The list that a batch hands its caller. A program has none.

    @property
    def fault(self) -> BaseException | None:
        """The failure of the log or the store, after which nothing starts."""
        return (self.log.error if self.log else None) or (self.run.error if self.run else None)


class Call:
    """Whatever runs user code for a call does so in ``context``, so calls share no context variables."""

    __slots__ = (
        *("batch_state", "scope_state", "call_id", "name", "schema", "uid", "context", "watchers", "watchers_below"),
        *("record", "signal", "arguments", "binding", "stop", "attempts", "phase", "result", "is_reviewed", "mode"),
        *("waited_for", "asked_at", "last_work", "_execution", "_stable_key", "__weakref__"),
    )
    mode: ToolExecutionMode  # How the scheduler started the call. This and the next are set when it begins.
    waited_for: str | None  # The uid of the last conflicting call to end before this one could start.
    result: ToolExecutionResult  # It is set when the call is settled, and again at its commit.

    def __init__(
        self, batch_state: BatchState, call_id: str, name: str, snapshot: Any, schema: ToolSchema | None = None
    ) -> None:
        scope_state, parent = batch_state.scope_state, batch_state.parent
        self.batch_state = batch_state
        self.scope_state = scope_state
        self.call_id = call_id
        self.name = name
        self.schema = schema
        self.uid = scope_state.stamps.new_id()
        self.context = contextvars.copy_context()
        self.watchers: tuple[Watcher, ...] = batch_state.watchers + scope_state.hooks.of(WATCH)
        above = None if parent is None else parent.arguments
        self.arguments: CallArguments = CallArguments(snapshot, name, scope_state.layer, above)
        self.binding = Binding(name, scope_state.layer)
        self.signal = AbortSignal()
        self.stop = Stop(scope_state.backend, name, call_id, self.signal, batch_state.signals)
        self.attempts = Attempts()
        self.phase = _QUEUED
        self.is_reviewed = False
        self.record: CallRecord | None = None
        self.asked_at: float | None = None  # When somebody was first asked to approve it, by the machine's clock.
        self.watchers_below: tuple[Watcher, ...] = ()  # They hear of the approvals of every call beneath this one.
        self.last_work: tuple[Callable[[], None], ...] = ()  # It may block, and is done at the commit's end.
        self._execution: ToolExecution | None = None
        self._stable_key: str | None = None  # The idempotency key of a call beneath a composite tool in a durable run.
        if parent is not None and batch_state.run is None and parent.has_lasting_key:
            self._stable_key = parent.attempts.key_for_nested(parent.idempotency_key, name, self.arguments.given)

    # Who it is.

    @property
    def root_call_id(self) -> str:
        parent = self.batch_state.parent
        return self.call_id if parent is None else parent.root_call_id

    @property
    def execution(self) -> ToolExecution:
        """What user code sees of the call. It is made on first use, since many calls meet no code that looks."""
        if self._execution is None or self._execution.arguments is not self.arguments.whole:
            scope_state, parent = self.scope_state, self.batch_state.parent
            token = ToolExecutionToken(self) if self._execution is None else self._execution.token
            self._execution = ToolExecution(
                self.call_id, self.root_call_id, self.name, self.arguments.whole, token,
                None if parent is None else parent.execution.token, self.signal, scope_state.scope, scope_state.agent,
                self.schema,
            )  # fmt: skip
        return self._execution

    @property
    def deps(self) -> Any:
        return self.scope_state.deps

    @property
    def has_lasting_key(self) -> bool:
        return self.record is not None or self._stable_key is not None

    @property
    def idempotency_key(self) -> str:
        return self.record.idempotency_key if self.record else self._stable_key or self.uid

    def make_durable(self, record: CallRecord) -> None:
        self.record = record

    def note_asking(self, time: float | None) -> None:
        self.asked_at = self.asked_at or time

    def add_last_work(self, work: Callable[[], None]) -> None:
        """From any thread."""
        with _LAST_WORK_LOCK:
            self.last_work += (work,)

    def let_watch_below(self, watcher: Watcher) -> None:
        self.watchers_below = (watcher,)

    # Its phases.

    def enter(self, step: life.Step) -> None:
        """Take a step of the state machine, and tell the watchers."""
        assert self.phase in step.after, f"a call cannot go from {self.phase} to {step.phase}"
        self.phase = step.phase
        for watcher in self.watchers:
            watcher.call_changed(self, step)

    def notify(self, notice: life.CallEvent) -> None:
        for watcher in self.watchers:
            watcher.call_changed(self, notice)

    def begin(self, mode: ToolExecutionMode, waited_for: str | None, scope: CancelScope) -> None:
        """Begin the call's admission. Until `Stop.leave_scope`, an abort cancels ``scope``."""
        self.mode, self.waited_for = mode, waited_for
        self.enter(life.ADMISSION_BEGAN)
        self.stop.enter_scope(scope)

    def settle(self, settled: Settled) -> None:
        self.result, self.is_reviewed = settled.result, settled.is_reviewed
        self.enter(life.BECAME_SETTLED)

    def finish(self, result: ToolExecutionResult, step: life.Committed | life.Dropped) -> None:
        self.result = result
        if self.record is not None:
            self.record.note_commit(result)
        self.enter(step)

    def release(self) -> None:
        """Let go of what is large, since a call that has a token or a record is in a cycle with that."""
        del self.context, self.result
        if self._execution is not None or self.record is not None:
            self.last_work = ()
            self.attempts.release()
            self.arguments.release()

    # What stands in its way.

    @property
    def keeps_its_result(self) -> bool:
        """Whether an abort leaves a success standing."""
        return self.stop.is_uncancellable or (self.batch_state.run is not None and self.batch_state.run.is_interrupted)

    def obstacle(self) -> ToolExecutionFailure | None:
        """Why nothing more of this call may start, if there is a reason."""
        batch_state = self.batch_state
        if self.signal.aborted or (batch_state.log is not None and batch_state.log.error is not None):
            return self.attempts.aborted_result()
        for signal in self.stop.callers_signals:
            if signal.aborted:  # Another thread has aborted it, and word of that is still on its way.
                return self.attempts.aborted_result()
        return _AGENT_CLOSED if batch_state.scope_state.closed and not self.attempts.was_invoked else None

    # What a body asks for.

    async def off_loop(self, function: Callable[[], Any], *, shield: bool) -> Any:
        return await off_loop(self.scope_state.backend, function, shield=shield)

    def steps(self) -> Steps | None:
        """Where the body's steps are recorded, if anywhere. Raises unless the tool is resumable."""
        if self.binding.definition is None or not self.binding.definition.resumable:
            raise RuntimeError(f"ctx.step needs a tool with resumable=True, which {self.name!r} is not")
        return None if self.record is None else self.record.replay

    def report_progress(self, message: str | None, done: float | None, total: float | None) -> None:
        if message and (secrets := self.arguments.secrets()):
            message = struck(message, secrets)
        for redactor in self.scope_state.hooks.of(REDACT):
            message = message and redactor.in_text(message)

        def report() -> None:
            if self.phase is Phase.RUNNING:
                self.notify(life.Progressed(message, done, total))

        backend = self.scope_state.backend
        if backend.is_current():
            report()
        elif self.watchers:
            backend.call_soon(report)


def call_of(token: ToolExecutionToken) -> Call:
    return cast(Call, owner_of(token))
