"""The state of one call from its submission to its commit, and what that state points to.

A `Call` belongs to an `Origin` (its batch or program), which belongs to a `Site` (its scope). Whatever follows
calls from the side is a `Watcher`. The record of a durable run must also hold a call up, and is a `CallRecord`.
"""

import collections
import contextvars
import hashlib
import json
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

import attrs

from ..backends.interface import Attempt, Backend, CancelScope, Undo
from ..backends.threads import off_loop
from ..log.journal import Journal, LogWriter
from ..schema.validate import Violation
from ..tools.definition import ContentHook, ToolDefinition, ToolSchema, argument_violations, defaults_for
from ..tools.modes import EXCLUSIVE, Claims, ToolExecutionMode
from ..tools.registry import Layer
from ..values.content import UserMessage
from ..values.json import FrozenDict, KeptText
from ..values.results import (
    ABORTED,
    ABORTED_AFTER_SUCCESS,
    ABORTED_BEFORE_DISPATCH,
    ToolExecutionFailure,
    ToolExecutionResult,
    failure,
)
from ..values.striking import secrets_in, struck, struck_failure
from .decisions import Ask, Reject
from .execution import ToolExecution, ToolExecutionToken, UnparsedArguments, owner_of
from .hooks import REDACT, WATCH, Hooks, Listener, logger
from .interceptor import Interceptor
from .life import CallEvent, CallIdentity, Phase, Progressed
from .signal import AbortSignal
from .stamps import Stamps

SLOW_DRAIN_SECONDS = 2.0

_AGENT_CLOSED = failure("the agent was closed before the call started", "AgentClosedError", "AGENT_CLOSED")
_contexts_lock = threading.Lock()


class Watcher:
    """Hears, at once and on the loop, of batches and of each step of their calls. It must not raise."""

    def batch_opened(self, origin: "Origin") -> None:
        pass

    def calls_added(self, origin: "Origin", calls: Sequence["Call"]) -> None:
        pass

    def batch_aborted(self, origin: "Origin") -> None:
        pass

    def batch_closed(self, origin: "Origin", *, block_raised: bool) -> None:
        """Its caller adds no more calls, and is about to wait for them."""

    def batch_ended(self, origin: "Origin") -> None:
        pass

    def batch_left(self, origin: "Origin") -> None:
        """Its caller waits no longer."""

    def batch_returned(self, origin: "Origin") -> None:
        """Its caller goes on with no exception."""

    def call_changed(self, call: "Call", event: CallEvent) -> None:
        pass


class RunRecord(Protocol):
    """A durable run, as its batch and its programs see it."""

    run_id: str
    is_resumed: bool
    is_interrupted: bool  # Nothing more starts or commits, and nothing is recorded as aborted.

    @property
    def error(self) -> BaseException | None:
        """The store's."""

    def interrupt(self) -> None: ...
    def abort(self) -> None: ...


class CallRecord(Protocol):
    """What a durable run knows of one call."""

    @property
    def idempotency_key(self) -> str: ...

    def recall(self, refusal: ToolExecutionFailure | None) -> bool:
        """Settle or park the call if its past decides that. ``refusal`` is what it would get instead of a start."""

    def approval(self) -> str | Reject | None:
        """The answer that this call has already had."""

    def note_approval(self, ask: Ask, outcome: str) -> None: ...

    def park_for(self, error: BaseException) -> None:
        """Have the call run again on resuming, and the batch raise ``error``."""

    async def store_start(self) -> ToolExecutionFailure | None:
        """Returns once the start is on the disk, or with the reason why the body must not run."""

    async def store_outcome(self) -> None:
        """Store the settled result. If the run was interrupted before there was one, park the call."""


@attrs.define(eq=False, kw_only=True)
class Site:
    """What the pipeline needs of a scope."""

    scope: Any = None
    agent: Any = None
    path: tuple[str, ...] = ()  # The names of the agents, from the root down to this one.
    backend: Backend
    stamps: Stamps
    layer: Layer
    hooks: Hooks
    interceptor: Interceptor = attrs.Factory(Interceptor)
    approver: Listener | None = None
    deps: Any = None
    journals: tuple[Journal, ...] = ()  # Its own and those that it inherits, nearest first.
    closed: bool = False

    @property
    def journal(self) -> Journal | None:
        """An agent's log closes with it, and the calls that it then refuses go to the next."""
        for journal in self.journals:
            if journal.is_open:
                return journal
        return None


@attrs.define(eq=False)
class Origin:
    """What the calls of one batch share. ``interrupt`` takes an exception that the batch must raise."""

    site: Site
    parent: "Call | None"
    interrupt: Callable[[BaseException], None]
    signals: tuple[AbortSignal, ...] = ()
    log: LogWriter | None = None
    run: RunRecord | None = None
    watchers: tuple[Watcher, ...] = ()
    is_ordered: bool = True
    stops_on_error: bool = False
    results: list[ToolExecutionResult] | None = None  # Those that a batch hands its caller. A program has none.

    def batch_watchers(self) -> tuple[Watcher, ...]:
        return self.watchers + self.site.hooks.of(WATCH)

    @property
    def fault(self) -> BaseException | None:
        """The failure of the log or the store, after which nothing starts."""
        return (self.log.error if self.log else None) or (self.run.error if self.run else None)


@attrs.define(eq=False, repr=False)
class Call:
    """Whatever runs user code for a call does so in ``context``, so calls share no context variables.

    ``arguments`` must be a snapshot already.
    """

    origin: Origin
    call_id: str
    name: str
    arguments: Any
    schema: ToolSchema | None
    uid: str = attrs.field(init=False)
    context: contextvars.Context = attrs.field(init=False)
    watchers: tuple[Watcher, ...] = attrs.field(init=False)
    phase: Phase = Phase.QUEUED
    _execution: ToolExecution | None = None
    definition: ToolDefinition | None = None
    project_content: ContentHook | None = None
    finalize_content: ContentHook | None = None
    malformed: UnparsedArguments | None = None
    record: CallRecord | None = None
    stable_key: str | None = None  # Of a call beneath a composite tool in a durable run.
    _nested_calls: collections.Counter[str] | None = None
    approval_watchers: tuple[Watcher, ...] = ()  # They hear of the approvals of every call beneath this one.

    # How it is scheduled.
    mode: ToolExecutionMode = EXCLUSIVE
    shared_claims: Claims | None = None
    claims_error: ToolExecutionFailure | None = None
    waited_for: str | None = None  # The uid of the last conflicting call to end before this one could start.

    # What aborts it, and what that cancels.
    signal: AbortSignal = attrs.Factory(AbortSignal)
    callers_signals: tuple[AbortSignal, ...] = ()
    cancel_scope: CancelScope | None = None  # Round admission and dispatch.
    attempt: Attempt | None = None  # Round the body, inside any wrapper's shield.
    _is_told_to_stop: bool = False
    _stop_drain_timer: Undo | None = None

    # What has come of it.
    attempts: int = 0
    invoked: bool = False  # In a durable run, maybe before it was resumed.
    is_uncancellable: bool = False  # Its body has started, and its tool has ``cancellable=False``.
    is_parked: bool = False
    has_returned: bool = False
    body_result: ToolExecutionResult | None = None  # Of the last attempt that ended by itself.
    contexts: list[UserMessage] | None = None
    concludes_turn: bool = False
    reviewed: bool = False  # Whether project_content and post-execute apply.
    result: ToolExecutionResult = attrs.field(init=False)

    # What is known of its arguments.
    was_checked_off_loop: bool = False
    kept_texts: tuple[KeptText | None, ...] = ()  # Also of its value. Holding them keeps them.
    _secretive_tools: Sequence[ToolDefinition] = ()  # As at submission, since they may be gone when it is logged.
    _masked: tuple[list[ToolDefinition], Any] | None = None
    defaults: Any = None  # The values of the top-level parameters that the caller left out.
    secrets_below: set[str] | None = None
    _checked: tuple[ToolDefinition, list[Violation]] | None = None

    def __attrs_post_init__(self) -> None:
        origin = self.origin
        site = origin.site
        self.uid = site.stamps.new_id()
        self.context = contextvars.copy_context()
        self.callers_signals = origin.signals
        self.watchers = origin.watchers + site.hooks.of(WATCH)
        if site.layer.registry.has_secrets:
            self._secretive_tools = site.layer.with_secrets(self.name)
        if type(self.arguments) is UnparsedArguments:
            self.malformed, self.arguments = self.arguments, None

    @property
    def root_call_id(self) -> str:
        parent = self.origin.parent
        return self.call_id if parent is None else parent.root_call_id

    @property
    def identity(self) -> CallIdentity:
        parent, path = self.origin.parent, self.origin.site.path
        parent_uid, agent = None if parent is None else parent.uid, path[-1] if path else None
        return CallIdentity(self.uid, parent_uid, self.call_id, self.root_call_id, self.name, agent)

    @property
    def execution(self) -> ToolExecution:
        """What user code sees of the call. It is made on first use, since many calls meet no code that looks."""
        if self._execution is None:
            site, parent = self.origin.site, self.origin.parent
            token, above = ToolExecutionToken(self), None if parent is None else parent.execution.token
            self._execution = ToolExecution(
                self.call_id, self.root_call_id, self.name, self.with_defaults(self.arguments), token, above,
                self.signal, site.scope, site.agent, self.schema,
            )  # fmt: skip
        return self._execution

    @property
    def deps(self) -> Any:
        return self.origin.site.deps

    @property
    def idempotency_key(self) -> str:
        return self.record.idempotency_key if self.record else self.stable_key or self.uid

    @property
    def masked_arguments(self) -> Any:
        if not self.origin.site.layer.registry.has_secrets:
            return self.arguments
        tools = self.secretive_tools()
        if self._masked is None or self._masked[0] != tools:
            masked = self.arguments
            for definition in tools:
                masked = definition.mask(masked)
            self._masked = (tools, masked)
        return self._masked[1]

    @property
    def shown_arguments(self) -> Any:
        """What policy sees, with a mask for each secret."""
        defaults = self.defaults
        for definition in self.secretive_tools() if defaults else ():
            defaults = definition.mask(defaults)
        masked = self.masked_arguments
        return FrozenDict({**masked, **defaults}) if isinstance(masked, dict) and isinstance(defaults, dict) else masked

    def with_defaults(self, arguments: Any) -> Any:
        return type(arguments)({**arguments, **self.defaults}) if self.defaults else arguments

    def take_defaults(self, definition: ToolDefinition) -> None:
        """Fix the defaults that policy sees and the body gets. Those that the call has already stay."""
        defaults = defaults_for(definition, self.with_defaults(self.arguments))
        if defaults:
            self.defaults, self._execution = FrozenDict({**(self.defaults or {}), **defaults}), None

    def secrets(self) -> set[str]:
        """The spellings of the secrets that an error of this call may quote: its own, and those above and below it."""
        if not self.origin.site.layer.registry.has_secrets:
            return set()
        above = set() if self.origin.parent is None else self.origin.parent.secrets_from_above()
        return {*above, *self._own_secrets(), *(self.secrets_below or ())}

    def secrets_from_above(self) -> set[str]:
        parent = self.origin.parent
        return {*self._own_secrets(), *(() if parent is None else parent.secrets_from_above())}

    def _own_secrets(self) -> set[str]:
        return set(secrets_in(self.with_defaults(self.arguments), self.shown_arguments))

    def hand_secrets_up(self) -> None:
        parent = self.origin.parent
        if parent is not None and self.origin.site.layer.registry.has_secrets:
            if parent.secrets_below is None:
                parent.secrets_below = set()
            parent.secrets_below.update(self._own_secrets(), self.secrets_below or ())

    def without_secrets(self, text: str) -> str:
        return struck(text, self.secrets())

    def strike_secrets(self, result: ToolExecutionFailure) -> ToolExecutionFailure:
        secrets = self.secrets()
        return struck_failure(result, secrets) if secrets else result

    def secretive_tools(self) -> list[ToolDefinition]:
        """The tools with secrets that the model may have meant, whether or not it can call them."""
        return list(dict.fromkeys([*self._secretive_tools, *self.origin.site.layer.with_secrets(self.name)]))

    async def off_loop(self, function: Callable[[], Any], *, shield: bool) -> Any:
        return await off_loop(self.origin.site.backend, function, shield=shield)

    @property
    def keeps_its_result(self) -> bool:
        """Whether an abort leaves a success standing."""
        return self.is_uncancellable or (self.origin.run is not None and self.origin.run.is_interrupted)

    def key_for_nested(self, name: str, arguments: Any) -> str | None:
        """In a durable run, a composite tool that runs again and makes the same call gets the same key for it."""
        if self.record is None and self.stable_key is None:
            return None
        if self._nested_calls is None:
            self._nested_calls = collections.Counter()
        request = json.dumps([name, arguments], sort_keys=True)
        self._nested_calls[request] += 1
        seed = f"{self.idempotency_key} {self._nested_calls[request]} {request}"
        return hashlib.sha256(seed.encode()).hexdigest()[:32]

    def begin_attempt(self) -> None:
        if self.attempts:
            self.concludes_turn, self.body_result, self._nested_calls = False, None, None
        self.has_returned = False
        self.attempts += 1
        self.invoked = True

    def enter(self, event: CallEvent) -> None:
        """The one way in which a call changes its phase."""
        self.phase = event.phase
        for watcher in self.watchers:
            watcher.call_changed(self, event)

    def bind(self, definition: ToolDefinition) -> None:
        """Take this as the tool to run. Content hooks that the call already has stay."""
        self.definition = definition
        if definition.project_content is not None:
            self.project_content = self.project_content or definition.project_content
        if definition.finalize_content is not None:
            self.finalize_content = self.finalize_content or definition.finalize_content

    def violations(self, definition: ToolDefinition, *, promptly: bool = False) -> list[Violation]:
        if self._checked is None or self._checked[0] is not definition:
            self._checked = (definition, argument_violations(definition, self.arguments, promptly=promptly))
        return self._checked[1]

    def settle(self, result: ToolExecutionResult, *, reviewed: bool) -> None:
        self.result = result
        self.reviewed = reviewed

    def release(self) -> None:
        """Let go of what is large. A call and its token, if it has one, point to each other."""
        del self.context, self.result
        self.body_result = None
        self.kept_texts = ()

    # Aborting.

    def abort(self, reason: object) -> None:
        if self._is_told_to_stop:  # Under asyncio, a second cancellation would cut its clean-up short.
            return
        self._is_told_to_stop = True
        self.signal.abort(reason)
        if self.attempt is not None and not self.is_uncancellable:
            self.attempt.cancel()
        if self.cancel_scope is not None:
            self.cancel_scope.cancel()
        if self.cancel_scope is not None or self.attempt is not None:
            self.watch_drain()

    def watch_drain(self) -> None:
        """Warn if the call, which has been told to stop, is still at work a while from now."""
        if self._stop_drain_timer is None and not self.is_uncancellable:
            backend = self.origin.site.backend
            self._stop_drain_timer = backend.call_at(backend.now() + SLOW_DRAIN_SECONDS, self._warn_of_slow_drain)

    def has_drained(self) -> None:
        if self._stop_drain_timer is not None:
            self._stop_drain_timer()
            self._stop_drain_timer = None

    def aborted_result(self) -> ToolExecutionFailure:
        if not self.invoked:
            return ABORTED_BEFORE_DISPATCH
        return ABORTED if self.body_result is None or self.body_result.is_error else ABORTED_AFTER_SUCCESS

    def obstacle(self) -> ToolExecutionFailure | None:
        """Why nothing more of this call may start, if there is a reason."""
        origin = self.origin
        if self.signal.aborted or (origin.log is not None and origin.log.error is not None):
            return self.aborted_result()
        for signal in self.callers_signals:
            if signal.aborted:  # By another thread, whose word is still on its way.
                return self.aborted_result()
        return _AGENT_CLOSED if origin.site.closed and not self.invoked else None

    def _warn_of_slow_drain(self) -> None:
        logger.warning(
            "tool %r (call %r) is still running %g s after it was cancelled; waiting for it to end",
            self.name,
            self.call_id,
            SLOW_DRAIN_SECONDS,
        )

    # What a body asks for, from any thread.

    def defer_contexts(self, contexts: Sequence[UserMessage]) -> None:
        with _contexts_lock:
            if self.contexts is None:
                self.contexts = []
            self.contexts += contexts

    def conclude_turn(self) -> None:
        self.concludes_turn = True

    def report_progress(self, message: str | None, done: float | None, total: float | None) -> None:
        for redactor in self.origin.site.hooks.of(REDACT):
            message = message and redactor.in_text(message)

        def report() -> None:
            if self.phase is Phase.RUNNING:
                self.enter(Progressed(message, done, total))

        backend = self.origin.site.backend
        if backend.is_current():
            report()
        elif self.watchers:
            backend.call_soon(report)


def call_of(token: ToolExecutionToken) -> Call:
    return cast(Call, owner_of(token))
