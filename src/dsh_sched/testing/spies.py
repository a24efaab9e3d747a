"""Notes when user code really runs, by wrapping all that the scenario's scopes are given.

No spy adds a checkpoint, a cancel scope or a waterfall listener, so a run takes the paths through the scheduler that
it would take unwatched.
"""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

import attrs

from .. import AbortSignal, Scope, ToolDefinition, ToolExecution, ToolExecutionResult, ToolRunContext
from .._core.pipeline.hooks import WATCH, Listener
from .._core.pipeline.interceptor import Interceptor
from .._core.runtime.scopes import open_state_of
from .._core.tools.definition import manner_of
from . import trace
from .recorder import Recorder, running_call
from .stepping import Loop
from .trace import CallTrace, Span

_WATERFALLS = (trace.PRE_EXECUTE, trace.WRAPPER, trace.POST_EXECUTE, trace.LOG_LISTENER)


class Spies(Interceptor):
    """``step`` is called, on the loop's thread, on each way into and out of user code."""

    def __init__(
        self,
        recorder: Recorder,
        loop: Loop,
        way: str | None,
        step: Callable[[str], None],
        on_body: Callable[[CallTrace], None],
    ) -> None:
        self.has_submitted = False
        self._recorder = recorder
        self._loop = loop
        self._way = way
        self._step = step
        self._on_body = on_body
        self._signals: list[AbortSignal] = []  # Of the scenario's own batches.
        self._has_signalled = False

    def watch(self, runtime: Scope) -> None:
        scope_state = open_state_of(runtime)
        scope_state.interceptor = self
        scope_state.hooks.add(WATCH, self._recorder)
        runtime.on("tools/result", self._on_result)
        runtime.guard(lambda execution: self._recorder.note_guarded(self._call_of(execution)))

    def abort_by_signal(self) -> None:
        """Abort the scenario's own batches, and those that it opens from now on."""
        self._has_signalled = True
        for signal in self._signals:
            signal.abort()

    # What the scopes are given.

    def tool(self, definition: ToolDefinition) -> ToolDefinition:
        if not isinstance(definition, ToolDefinition):
            return definition  # The scope says what is wrong with it.
        spied = attrs.evolve(
            definition,
            execute=(self._threaded if manner_of(definition)[0] else self._body)(definition.execute),
            project_content=self._plain(trace.PROJECT, definition.project_content),
            finalize_content=self._plain(trace.FINALIZE, definition.finalize_content),
        )
        self._recorder.spied_tools.add(spied)
        return spied

    def listener(self, event: str, listener: Listener) -> Listener:
        if event == trace.GUARD:
            return self._plain(event, listener)
        return self._waiting(event, listener) if event in _WATERFALLS else listener

    def agent(self, approver: Listener | None, *, has_own_log: bool) -> Listener | None:
        if has_own_log:
            raise TypeError("the kit keeps the log, in order to check it; make the agent without log=")
        return approver and self._waiting(trace.APPROVER, approver)

    def batch_signal(self, signal: AbortSignal | None) -> AbortSignal | None:
        if self._way != "signal" or running_call.get() is not None:
            return signal
        signal = signal or AbortSignal()
        self._signals.append(signal)
        if self._has_signalled:
            signal.abort()
        return signal

    def call_signal(self, signal: AbortSignal | None) -> AbortSignal | None:
        self.has_submitted = True
        return AbortSignal() if signal is None and self._way == "call" else signal

    # The spies.

    def _body(self, body: Callable[..., Any]) -> Callable[..., Any]:
        async def spy(arguments: Any, context: ToolRunContext) -> Any:
            call = self._call_of(context)
            span = self._begin(call, trace.BODY, signal=context.signal, probe=self._loop.probe())
            return await self._await(call, span, lambda: body(arguments, context))

        return spy

    def _threaded(self, body: Callable[..., Any]) -> Callable[..., Any]:
        async def finish(call: CallTrace, span: Span, pending: Awaitable[Any]) -> Any:
            span.probe = self._loop.probe()
            return await self._await(call, span, lambda: pending)

        def spy(arguments: Any, context: ToolRunContext) -> Any:
            call = self._call_of(context)
            span = self._begin(call, trace.BODY, signal=context.signal, in_thread=True)
            try:
                value = body(arguments, context)
            except BaseException as error:
                self._end(call, span, error)
                raise
            if inspect.isawaitable(value):
                return finish(call, span, value)
            self._end(call, span, value)
            return value

        return spy

    def _waiting(self, stage: str, function: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
        async def spy(subject: Any, *rest: object) -> Any:
            if stage == trace.LOG_LISTENER:
                call = running_call.get()
                assert call is not None
            else:
                call = self._call_of(subject.execution if stage == trace.APPROVER else subject)
            return await self._await(call, self._begin(call, stage), lambda: function(subject, *rest))

        return spy

    def _plain(self, stage: str, function: Callable[..., Any] | None) -> Callable[..., Any]:
        def spy(execution: ToolExecution, *rest: object) -> Any:
            call = self._call_of(execution)
            span, outcome = self._begin(call, stage), None
            try:
                outcome = function and function(execution, *rest)
                return outcome
            finally:
                self._end(call, span, outcome)

        return spy

    def _on_result(self, execution: ToolExecution, result: ToolExecutionResult) -> None:
        call = self._call_of(execution)
        call.results.append(result)
        is_propagating = isinstance(execution.signal.reason, BaseException)
        call.aborted_unasked = execution.signal.aborted and not call.may_be_doomed() and not is_propagating
        call.batch.cancelled_with_calls_open |= call.batch.is_cancelled()
        self._end(call, self._begin(call, trace.RESULT), result)

    # Spans.

    def _call_of(self, execution: ToolExecution) -> CallTrace:
        return self._recorder.calls[execution.uid]

    def _begin(self, call: CallTrace, stage: str, **details: Any) -> Span:
        span = Span(stage, self._recorder.count(), call.is_doomed(), **details)
        call.spans.append(span)
        if stage == trace.BODY:
            self._on_body(call)
        if not span.in_thread:
            self._step(f"as {call} entered {stage}")
        return span

    def _end(self, call: CallTrace, span: Span, outcome: object) -> None:
        span.outcome, span.doomed_at_end, span.maybe_doomed_at_end = outcome, call.is_doomed(), call.may_be_doomed()
        span.end = self._recorder.count()

    async def _await(self, call: CallTrace, span: Span, start: Callable[[], Awaitable[Any]]) -> Any:
        outcome: object = None
        try:
            outcome = await start()
            return outcome
        except BaseException as error:
            outcome = error
            raise
        finally:
            span.ended_at = self._loop.now()
            self._end(call, span, outcome)
            self._step(f"as {call} left {span.stage}")
