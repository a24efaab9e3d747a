"""Scopes: the root that `open_runtime` yields, and the agents below it."""

import contextlib
import os
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, TypeGuard, overload

import attrs

from ..backends.interface import protected_from_ctrl_c
from ..durable.answers import Answer, Answers
from ..durable.listing import RunInfo, RunState
from ..durable.operations import Operations
from ..durable.replay import check_batch_without_parent
from ..durable.runs import is_replayed
from ..log.journal import Journal
from ..pipeline import decisions, execution
from ..pipeline.activity import Activity, ActivityWatcher
from ..pipeline.call import BatchState, Call
from ..pipeline.classify import classify
from ..pipeline.decisions import ApprovalOutcome, PostToolDecision, PreToolDecision, Reject
from ..pipeline.execution import Deps, ToolCall, ToolExecutionToken, snapshot_of
from ..pipeline.hooks import ACTIVITY, EVENTS, GUARD, PROPAGATE, WATCH, Hooks, Listener, checked_listener
from ..pipeline.outcomes import Wait
from ..pipeline.scope_state import ScopeState
from ..pipeline.signal import AbortSignal
from ..ptc.session import SessionState
from ..scheduler.batch import Batch, Collector, checked_signal
from ..scheduler.coordination import Coordinator
from ..scheduler.rules import Rules
from ..stores.interface import RunStore
from ..tools.definition import ToolDefinition, ToolSchema, schema_of
from ..tools.modes import ToolExecutionMode
from ..tools.registry import RESERVED, RUN_CODE, Disposer, Layer, ToolPresentationMode, ToolRestriction
from ..values.content import ContentBlock
from ..values.json import thaw
from ..values.pending import Pending
from ..values.results import ToolExecutionResult
from .notes import Notes
from .services import LogTarget, Services
from .session import Session

# These hold a scope, and a scope takes functions of them. The pipeline, which makes them, knows of no scopes, so it
# is here that a type checker is told what they hold.
if TYPE_CHECKING:

    class ToolExecution(execution.ToolExecution):
        scope: "Scope"
        agent: "Agent | None"

    class ToolRunContext(execution.ToolRunContext[Deps], ToolExecution):
        scope: "Scope"
        agent: "Agent | None"

    class PtcDispatchLog(execution.PtcDispatchLog):
        exec: ToolExecution
        agent: "Agent | None"

    class ApprovalRequest(decisions.ApprovalRequest):
        execution: ToolExecution

else:
    ToolExecution = execution.ToolExecution
    ToolRunContext = execution.ToolRunContext
    PtcDispatchLog = execution.PtcDispatchLog
    ApprovalRequest = decisions.ApprovalRequest

Approver: TypeAlias = Callable[[ApprovalRequest], Awaitable[ApprovalOutcome | Reject]]
ToolGuard: TypeAlias = Callable[[ToolExecution], str | decisions.Ask | None]


class Scope:
    """A set of tools and policies, and the way to run calls under them.

    Await it on the loop that opened its runtime. Its plain methods work from any thread.
    """

    def __init__(self, services: Services, scope_state: ScopeState) -> None:
        self._services = services
        self._scope_state = scope_state
        self._children: weakref.WeakSet[Agent] = weakref.WeakSet()
        self._notes = Notes(services.notebook, scope_state.path)
        scope_state.scope = self

    @property
    def mode(self) -> ToolPresentationMode:
        """How this scope presents its tools."""
        return self._scope_state.layer.mode

    @property
    def path(self) -> tuple[str, ...]:
        """The names of the agents from the top down to this one. The root's is empty."""
        return self._scope_state.path

    @property
    def store(self) -> RunStore | None:
        """Where the runtime keeps durable runs, if anywhere."""
        return self._services.runs.store

    def register(self, definition: ToolDefinition) -> Disposer:
        """Add a tool. It shadows an inherited one of the same name."""
        coordinator = coordinator_of(self)
        if coordinator is not None and getattr(definition, "claims", None) and not definition.read_only:
            coordinator.check_locks()
        return self._open_state().layer.register(self._scope_state.interceptor.tool(definition))

    def guard(self, guard: ToolGuard) -> Disposer:
        """Add a last check before dispatch, which nothing can overrule. It returns a reason to deny, or an `Ask`."""
        scope_state = self._open_state()
        return scope_state.hooks.add(GUARD, scope_state.interceptor.listener(GUARD, checked_listener(GUARD, guard)))

    @overload
    def on(
        self,
        event: Literal["tools/pre-execute"],
        listener: Callable[[ToolExecution, Callable[[], Awaitable[PreToolDecision]]], Awaitable[PreToolDecision]],
        *,
        prepend: bool = False,
    ) -> Disposer: ...
    @overload
    def on(
        self,
        event: Literal["tools/execute"],
        listener: Callable[
            [ToolExecution, Callable[[], Awaitable[ToolExecutionResult]]], Awaitable[ToolExecutionResult]
        ],
        *,
        prepend: bool = False,
    ) -> Disposer: ...
    @overload
    def on(
        self,
        event: Literal["tools/post-execute"],
        listener: Callable[
            [ToolExecution, ToolExecutionResult, Callable[[], Awaitable[PostToolDecision]]],
            Awaitable[PostToolDecision],
        ],
        *,
        prepend: bool = False,
    ) -> Disposer: ...
    @overload
    def on(
        self,
        event: Literal["tools/ptc-dispatch-log"],
        listener: Callable[
            [PtcDispatchLog, Callable[[], Awaitable[Sequence[ContentBlock]]]],
            Awaitable[Sequence[ContentBlock]],
        ],
        *,
        prepend: bool = False,
    ) -> Disposer: ...
    @overload
    def on(
        self,
        event: Literal["tools/result"],
        listener: Callable[[ToolExecution, ToolExecutionResult], object],
        *,
        prepend: bool = False,
    ) -> Disposer: ...
    @overload
    def on(
        self, event: Literal["tools/change"], listener: Callable[[], object], *, prepend: bool = False
    ) -> Disposer: ...
    @overload
    def on(
        self, event: Literal["tools/activity"], listener: Callable[[Activity], object], *, prepend: bool = False
    ) -> Disposer: ...
    @overload
    def on(
        self,
        event: Literal["tools/error"],
        listener: Callable[[ToolExecution, BaseException], str | Wait | None],
        *,
        prepend: bool = False,
    ) -> Disposer: ...
    def on(self, event: str, listener: Listener, *, prepend: bool = False) -> Disposer:
        """Listen to the calls of this scope and those below it. ``tools/change`` hears of every scope."""
        if event not in EVENTS:
            raise ValueError(f"unknown event {event!r}; the events are {', '.join(EVENTS)}")
        hooks = self._open_state().hooks
        checked_listener(event, listener)
        if event != ACTIVITY:
            return hooks.add(event, self._scope_state.interceptor.listener(event, listener), prepend)
        watcher = ActivityWatcher(listener)
        remove = hooks.add(WATCH, watcher, prepend)

        def dispose() -> None:
            watcher.is_disposed = True  # For the calls that are under way.
            remove()

        return dispose

    def propagate(self, *errors: type[BaseException]) -> Disposer:
        """Have these exceptions of user code raised from the batch once it has drained, here and below.

        In a durable run the call is parked, and runs again on resuming. Otherwise the batch is aborted.
        """
        if not errors or not all(isinstance(error, type) and issubclass(error, BaseException) for error in errors):
            raise TypeError(f"propagate takes one or more exception classes, not {errors!r}")
        return self._open_state().hooks.add(PROPAGATE, errors)

    def reserve(self, path: str | os.PathLike[str], *, readable: bool = False) -> None:
        """Keep a file or folder from the workspace tools of the whole runtime, for good, as its store and logs are.

        The path may have ``*``, ``?`` and ``[...]``. With ``readable`` the tools may read it, and not change it.
        """
        given = os.path.abspath(path)
        folder, leaf = os.path.split(given)
        spellings = (given, os.path.join(os.path.realpath(folder), leaf), os.path.realpath(given))
        self._services.reserve(spellings, readable=readable)

    def get(self, name: str) -> ToolDefinition | None:
        """The tool that a call by this name would run."""
        return self._scope_state.layer.resolve(name)

    def schemas(self) -> list[ToolSchema]:
        """A fresh copy of the schema of every visible tool."""
        return _copies([*self._scope_state.layer.visible().values(), *self._transports()])

    def model_tools(self) -> list[ToolSchema]:
        """The schemas to send to the model in this scope's mode."""
        return _copies(self._transports()) if self.mode == "ptc" else self.schemas()

    def sdk_prompt(self) -> str:
        """System-prompt text, in Python, that says how to write a program and declares the tools to it."""
        return self._services.catalogue(self._scope_state.layer).prompt

    def execution_mode(self, call: ToolCall) -> ToolExecutionMode:
        """How the call would be scheduled now. Anything doubtful is exclusive."""
        return classify(
            Call(BatchState(self._scope_state, None, _raise), call.call_id, call.name, snapshot_of(call.arguments))
        )

    async def execute(
        self, call: ToolCall, *, signal: AbortSignal | None = None, parent: ToolExecutionToken | None = None
    ) -> ToolExecutionResult:
        """Run one call at once, whatever else is running. Cancellation is as for `run_batch`."""
        return (await self.run_batch([call], signal=signal, parent=parent)).results[0]

    @protected_from_ctrl_c
    async def run_batch(
        self,
        calls: Iterable[ToolCall],
        *,
        signal: AbortSignal | None = None,
        parent: ToolExecutionToken | None = None,
        stop_on_error: bool = False,
        run_id: str | None = None,
        answers: Answers | None = None,
    ) -> Batch:
        """Run the calls, and return with a result for each, also after ``signal`` aborts them.

        If an enclosing scope is cancelled, the calls are drained, committed and logged just the same, and
        then the cancellation goes on.

        With a ``run_id`` the batch is durable, and may return suspended. The same id and calls resume it.
        """
        rules = self._rules(stop_on_error, True)
        if _is_durable(run_id, answers, parent):
            return await self._services.runs.run_batch(
                self._scope_state, rules, calls, checked_signal(signal), run_id, answers
            )
        if parent is not None and is_replayed(parent):
            return await self._services.runs.run_nested(self._scope_state, rules, calls, signal, parent)
        if parent is None:
            check_batch_without_parent(self._scope_state)
        if isinstance(calls, list | tuple) and calls and isinstance(calls[0], ToolCall) and calls[0].name == RUN_CODE:
            self._services.sandbox.give_notice()
        collector = Collector(self._scope_state, rules, parent, signal)
        await self._services.drivers.run(collector.driver, await collector.prepare(calls))
        return collector.batch

    @contextlib.asynccontextmanager
    @protected_from_ctrl_c
    async def open_batch(
        self,
        *,
        signal: AbortSignal | None = None,
        parent: ToolExecutionToken | None = None,
        stop_on_error: bool = False,
        ordered: bool = True,
        run_id: str | None = None,
        answers: Answers | None = None,
    ) -> AsyncIterator[Batch]:
        """Start calls while more still arrive. Leaving the block waits for all; raising in it aborts them.

        With ``ordered=False``, calls commit as they end and the batch keeps none of them.
        """
        rules, runs = self._rules(stop_on_error, ordered), self._services.runs
        if _is_durable(run_id, answers, parent):
            async with runs.open_batch(self._scope_state, rules, checked_signal(signal), run_id, answers) as batch:
                yield batch
        elif parent is not None and is_replayed(parent):
            async with runs.open_nested(self._scope_state, rules, signal, parent) as batch:
                yield batch
        else:
            if parent is None:
                check_batch_without_parent(self._scope_state)
            collector = Collector(self._scope_state, rules, parent, signal)
            async with self._services.drivers.open(collector.driver):
                yield collector.batch

    async def resume(self, run_id: str, answers: Answers | None = None, *, signal: AbortSignal | None = None) -> Batch:
        """Go on with a durable run of this scope. ``answers`` are by pending id; what has none stays pending."""
        rules = self._services.batch_rules
        return await self._services.runs.run_batch(
            self._scope_state, rules, None, checked_signal(signal), run_id, answers
        )

    async def runs(
        self,
        *,
        below: bool = False,
        state: RunState | None = None,
        before: float | None = None,
        limit: int | None = None,
    ) -> list[RunInfo]:
        """This scope's durable runs, oldest first. ``below`` adds those of every agent under it, live or not.

        ``before`` is a Unix time, and keeps the runs that have not been updated since.
        """
        return await Operations(self._services.runs, self._scope_state).runs(below, state, before, limit)

    async def inbox(self, *, limit: int = 100, after: Pending | str | None = None) -> list[Pending]:
        """The pending items here and below, oldest first. ``after`` is the last item of a page, or its id."""
        return await Operations(self._services.runs, self._scope_state).inbox(limit, after)

    async def answer(self, pending_id: str, answer: Answer, *, by: str | None = None) -> None:
        """Store the answer to an item of a run here or below. Its holder or its next resumption acts on it.

        The same answer again is fine. Another, or one too late, raises `AnswerConflictError`.
        """
        await Operations(self._services.runs, self._scope_state).answer(pending_id, answer, by)

    async def purge(self, *, before: float | None = None) -> int:
        """Erase the runs and sessions here and below, and return how many there were.

        With ``before``, a Unix time, it erases only what had ended or lain idle by then. Without it, one that is held
        raises `RunBusyError`, and nothing is erased.
        """
        await self._services.sessions.finish_closing(self._scope_state.path)
        return await Operations(self._services.runs, self._scope_state).purge(before)

    async def abort_run(self, run_id: str) -> Batch:
        """End a durable run for good, with a result for each of its calls. No body runs."""
        signal = AbortSignal()
        signal.abort("the run was aborted")
        return await self.resume(run_id, signal=signal)

    async def discard_run(self, run_id: str) -> None:
        """Forget a durable run that has ended. Its id is then free."""
        await Operations(self._services.runs, self._scope_state).discard(run_id)

    def agent(
        self,
        name: str,
        *,
        approver: Approver | None = None,
        log: LogTarget | None = None,
        deps: Any = None,
        session: bool | str = False,
    ) -> "Agent":
        """Make a scope below this one. It inherits tools, policy, mode, approver, log and ``deps``.

        ``deps`` is the host's own object. Bodies get it as ``ctx.deps``, and it is never shown or logged.
        With ``session``, this agent's programs share their variables. An id keeps them in the runtime's store.
        """
        if not isinstance(session, (bool, str)) or session == "":
            raise TypeError(f"session must be True, False or an id, not {session!r}")
        if isinstance(session, str) and self.store is None:
            raise ValueError(
                "a session with an id needs open_runtime(store=...); for one in memory, write session=True"
            )
        if not isinstance(name, str):
            raise TypeError(f"an agent's name must be a string, not {name!r}")
        if approver is not None and not callable(approver):
            raise TypeError(f"approver must be an async function, not {approver!r}")
        with self._services.lock:
            above = self._open_state()
            own_journal = None if log is None else self._services.hold_journal(log)
            scope_state = attrs.evolve(
                above,
                path=(*above.path, name),
                layer=Layer(above.layer.registry, above.layer, None),
                hooks=Hooks(above.hooks),
                approver=above.interceptor.agent(approver, has_own_log=log is not None) or above.approver,
                deps=above.deps if deps is None else deps,
                journals=above.journals if own_journal is None else (own_journal, *above.journals),
            )
            agent = Agent(self, self._services, scope_state, own_journal, session)
            self._children.add(agent)
        return agent

    def _rules(self, stop_on_error: bool, ordered: bool) -> Rules:
        rules = self._services.batch_rules
        return (
            attrs.evolve(rules, stop_on_error=stop_on_error, ordered=ordered) if stop_on_error or not ordered else rules
        )

    def _transports(self) -> list[ToolDefinition]:
        return [tool for tool in map(self._scope_state.layer.resolve, RESERVED) if tool is not None]

    def _open_state(self) -> ScopeState:
        if self._scope_state.closed:
            raise RuntimeError(f"{self!r} is closed")
        return self._scope_state


class Agent(Scope):
    """A scope for one agent. Its tools, restrictions and listeners touch only itself and its descendants."""

    def __init__(
        self,
        parent: Scope,
        services: Services,
        scope_state: ScopeState,
        own_journal: Journal | None,
        session: bool | str,
    ) -> None:
        super().__init__(services, scope_state)
        self.name = scope_state.path[-1]
        self._parent = parent
        self._own_journal = own_journal
        self._session_option = session
        self._session_state: SessionState | None = None
        self.session: Session[Agent] | None = None
        if session:
            self._session_state = services.add_session(
                scope_state.layer, scope_state.path, None if session is True else session
            )
            self.session = Session(self, self._session_state, self._make_sibling)
        scope_state.agent = self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def restrict(self, allow: Iterable[str] | None = None, deny: Iterable[str] | None = None) -> Disposer:
        """Hide inherited tools: all but ``allow``, and those in ``deny``. Restrictions intersect."""
        return self._open_state().layer.restrict(ToolRestriction(allow, deny))

    def present_as(self, mode: ToolPresentationMode) -> Disposer:
        """Present tools in this mode, here and below."""
        dispose = self._open_state().layer.present_as(mode)
        if mode != "native":
            self._services.sandbox.warm_up()
        return dispose

    def close(self) -> None:
        """Refuse every call not yet started, here and below. Started calls end under the policy they had."""
        with self._services.lock:
            has_changed = not self._scope_state.closed and self._close()
        if has_changed:
            self._scope_state.layer.registry.on_change()

    def _make_sibling(self, name: str) -> tuple["Agent", SessionState, Callable[[], None]]:
        """For a fork, which may do no more than this agent may."""
        with self._services.lock:
            scope_state = self._open_state()
            sibling = self._parent.agent(
                name, approver=scope_state.approver, deps=scope_state.deps, session=self._session_option
            )
            scope_state.layer.copy_to(sibling._scope_state.layer)
            scope_state.hooks.copy_to(sibling._scope_state.hooks)
            sibling._notes.inherit(self._notes)
            if self._own_journal is not None:
                self._own_journal.hold()
                sibling._own_journal, sibling._scope_state.journals = self._own_journal, scope_state.journals
        assert sibling._session_state is not None
        return sibling, sibling._session_state, sibling.close

    def _close(self) -> bool:
        """Returns whether any tool, restriction or mode went with it."""
        changed = [child._close() for child in list(self._children)]
        scope_state = self._scope_state
        scope_state.closed = True
        scope_state.hooks.detach()
        self._parent._children.discard(self)
        if self._own_journal is not None:
            self._own_journal.release()
        if self._session_state is not None:
            self._session_state.close()
        return any(changed) or not scope_state.layer.is_empty

    def __repr__(self) -> str:
        return f"<Agent {self.name!r}>"


def open_state_of(scope: Scope) -> ScopeState:
    """For the parts of the library that add to a scope what users cannot."""
    return scope._open_state()


def notes_of(scope: Scope) -> Notes:
    return scope._notes


def reserved_files_of(scope: Scope) -> tuple[tuple[str, bool], ...]:
    return scope._services.reserved_files()


def coordinator_of(scope: Scope) -> Coordinator | None:
    gate = scope._services.batch_rules.gate
    return gate if isinstance(gate, Coordinator) else None


def sandbox_layers(scope: Scope) -> list[str]:
    return scope._services.sandbox.layers


def _is_durable(run_id: str | None, answers: Answers | None, parent: ToolExecutionToken | None) -> TypeGuard[str]:
    if run_id is None and answers:
        raise ValueError("answers are for a durable run; give its run_id too")
    if run_id is not None and parent is not None:
        raise ValueError(
            "a nested batch takes no run_id; its calls are part of the run if their tool has resumable=True"
        )
    return run_id is not None


def _copies(definitions: Iterable[ToolDefinition]) -> list[ToolSchema]:
    return [ToolSchema(tool.name, tool.description, thaw(tool.parameters)) for tool in map(schema_of, definitions)]


def _raise(error: BaseException) -> None:
    raise error
