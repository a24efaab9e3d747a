"""Fills a trace by wrapping all user code that a scope is given, and the scope's ways of running calls.

The scenario keeps the real scope, since bodies reach it as ``ctx.scope``. No spy adds a checkpoint or a
waterfall listener, so a run takes the paths through the scheduler that it would take unwatched.
"""

import contextlib
import contextvars
import inspect
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs
import trio

from .. import (
    AbortSignal,
    Agent,
    Approver,
    Batch,
    CallHandle,
    Scope,
    ToolCall,
    ToolDefinition,
    ToolExecution,
    ToolExecutionResult,
    ToolExecutionToken,
    ToolRunContext,
)
from . import trace
from .loop import is_cancelled
from .trace import BatchTrace, CallTrace, Span

_WATERFALLS = (trace.PRE_EXECUTE, trace.WRAPPER, trace.POST_EXECUTE, trace.LOG_LISTENER)

# The scheduler hands a caller's context variables to all that runs for its calls.
_submitted_to: contextvars.ContextVar[BatchTrace | None] = contextvars.ContextVar("batch", default=None)


class Spies:
    """``step`` is called, on Trio's thread, on each way into and out of user code."""

    def __init__(
        self,
        options: Mapping[str, Any],
        way: str | None,
        step: Callable[[str], None],
        on_body: Callable[[CallTrace], None],
    ) -> None:
        self.batches: list[BatchTrace] = []
        self.outermost: list[BatchTrace] = []
        self._on_body = on_body
        self.has_submitted = False
        self._options = options
        self._way = way
        self._step = step
        self._signalled = False
        self._events = itertools.count()
        self._wrapped: set[ToolDefinition | None] = set()
        self._calls: dict[ToolExecutionToken, CallTrace] = {}
        self._programs: dict[ToolExecutionToken, BatchTrace] = {}

    def watch_root(self, runtime: Scope) -> None:
        runtime.on("tools/result", self._on_result)
        runtime.guard(self._plain(trace.GUARD, None))
        self._watch(runtime)

    def abort_by_signal(self) -> None:
        """Abort the scenario's own batches, and those that it opens from now on."""
        self._signalled = True
        for batch in self.outermost:
            assert batch.signal is not None
            batch.signal.abort()

    def _watch(self, scope: Any) -> None:
        register, guard, on, agent = scope.register, scope.guard, scope.on, scope.agent
        run_batch, open_batch = scope.run_batch, scope.open_batch

        def spy_on(event: str, listener: Any, *, prepend: bool = False) -> Any:
            return on(event, self._waiting(event, listener) if event in _WATERFALLS else listener, prepend=prepend)

        def spy_agent(name: str, *, approver: Approver | None = None, log: object = None) -> Agent:
            if log is not None:
                raise TypeError("the kit keeps the log, in order to check it; make the agent without log=")
            child: Agent = agent(name, approver=approver and self._waiting(trace.APPROVER, approver))
            self._watch(child)
            return child

        async def spy_run_batch(calls: Iterable[ToolCall], **options: Any) -> Batch:
            with self._batch(options) as batch, _submitting_to(batch):
                done: Batch = await run_batch([self._add(scope, batch, call, None) for call in calls], **options)
                batch.returned = done.results
            return done

        async def spy_execute(call: ToolCall, **options: Any) -> ToolExecutionResult:
            return (await spy_run_batch([call], **options)).results[0]

        @contextlib.asynccontextmanager
        async def spy_open_batch(**options: Any) -> AsyncIterator[Batch]:
            with self._batch(options) as batch:
                async with open_batch(**options) as opened:
                    opened.submit = self._submitter(scope, batch, opened.submit)
                    try:
                        yield opened
                    except BaseException:
                        batch.block_raised = True
                        raise
                batch.returned = opened.results

        scope.register = lambda definition: register(self._tool(definition))
        scope.guard = lambda function: guard(self._plain(trace.GUARD, function))
        scope.on, scope.agent = spy_on, spy_agent
        scope.execute, scope.run_batch, scope.open_batch = spy_execute, spy_run_batch, spy_open_batch

    @contextlib.contextmanager
    def _batch(self, options: dict[str, Any]) -> Iterator[BatchTrace]:
        batch = BatchTrace(
            self._options["max_parallel"],
            options.get("ordered", True),
            options.get("parent"),
            options.get("stop_on_error", False),
            options.get("signal"),
        )
        self.batches.append(batch)
        if _submitted_to.get() is None:
            self.outermost.append(batch)
            if self._way == "signal":
                batch.signal = options["signal"] = batch.signal or AbortSignal()
                if self._signalled:
                    batch.signal.abort()
        try:
            with batch.probe:
                yield batch
        finally:
            batch.left = next(self._events)

    def _submitter(self, scope: Scope, batch: BatchTrace, submit: Callable[..., CallHandle]) -> Any:
        def spy_submit(call: ToolCall, *, signal: AbortSignal | None = None) -> CallHandle:
            self.has_submitted = True
            if self._way == "call":
                signal = signal or AbortSignal()
            with _submitting_to(batch):
                return submit(self._add(scope, batch, call, signal), signal=signal)

        return spy_submit

    def _add(self, scope: Scope, batch: BatchTrace, call: ToolCall, signal: AbortSignal | None) -> ToolCall:
        index = len(batch.calls)
        if not call.call_id.strip() or call.call_id in batch.calls:  # The scheduler's fresh id would be random.
            call = attrs.evolve(call, call_id=f"call_{len(self.batches)}_{index}")
        has_hooks = scope.get(call.name) in self._wrapped and (batch.parent is not None or scope.mode != "ptc")
        mode = scope.execution_mode(call)
        batch.calls[call.call_id] = CallTrace(batch, index, call.call_id, call.name, mode, has_hooks, signal)
        return call

    def _call_of(self, execution: ToolExecution) -> CallTrace:
        if call := self._calls.get(execution.token):
            return call
        scope, call_id = execution.scope, execution.call_id
        mode = scope.execution_mode(ToolCall(call_id, execution.name, execution.arguments))
        has_hooks = scope.get(execution.name) in self._wrapped
        batch = self._batch_under(execution.parent)
        if batch.program is not None:
            if call_id in batch.calls:  # A wrapper is running the program again.
                assert execution.parent is not None
                del self._programs[execution.parent]
                batch = self._batch_under(execution.parent)
            number = int(call_id.rpartition(":")[2])
            batch.calls[call_id] = CallTrace(batch, number, call_id, execution.name, mode, has_hooks)
        call = self._calls[execution.token] = batch.calls[call_id]
        call.execution = execution
        call.has_hooks &= has_hooks
        if mode != call.mode:
            call.mode = None
        return call

    def _batch_under(self, parent: ToolExecutionToken | None) -> BatchTrace:
        batch = _submitted_to.get()
        if batch is not None and batch.parent is parent:
            return batch
        assert parent is not None, "a call has lost its caller's context variables"
        if parent not in self._programs:
            cap, ordered = self._options["max_parallel_sub_calls"], self._options["ordered_sub_calls"]
            self._programs[parent] = BatchTrace(cap, ordered, parent, program=self._calls[parent])
            self.batches.append(self._programs[parent])
        return self._programs[parent]

    def _begin(self, call: CallTrace, stage: str, **details: Any) -> Span:
        span = Span(stage, next(self._events), call.is_doomed(), **details)
        call.spans.append(span)
        if stage == trace.BODY:
            self._on_body(call)
        if not span.in_thread:
            self._step(f"as {call} entered {stage}")
        return span

    def _end(self, call: CallTrace, span: Span, outcome: object) -> None:
        span.outcome, span.doomed_at_end, span.end = outcome, call.is_doomed(), next(self._events)

    async def _await(self, call: CallTrace, span: Span, start: Callable[[], Awaitable[Any]]) -> Any:
        outcome: object = None
        try:
            with trio.CancelScope() as span.probe:
                outcome = await start()
            return outcome
        except BaseException as error:
            outcome = error
            raise
        finally:
            span.ended_at = trio.current_time()
            self._end(call, span, outcome)
            self._step(f"as {call} left {span.stage}")

    def _waiting(self, stage: str, function: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
        async def spy(subject: Any, *rest: object) -> Any:
            if stage == trace.LOG_LISTENER:
                call = self._batch_under(subject.exec.token).calls[subject.sub_call_id]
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
        call.aborted_unasked = execution.signal.aborted and not call.is_doomed()
        call.batch.cancelled_with_calls_open |= is_cancelled(call.batch.probe)
        self._end(call, self._begin(call, trace.RESULT), result)

    def _tool(self, definition: ToolDefinition) -> ToolDefinition:
        body = definition.execute

        async def on_trio(arguments: Any, context: ToolRunContext) -> Any:
            call = self._call_of(context)
            span = self._begin(call, trace.BODY, signal=context.signal)
            return await self._await(call, span, lambda: body(arguments, context))

        def in_thread(arguments: Any, context: ToolRunContext) -> Any:
            call = self._call_of(context)
            span = self._begin(call, trace.BODY, signal=context.signal, in_thread=True)
            try:
                value = body(arguments, context)
            except BaseException as error:
                self._end(call, span, error)
                raise
            if inspect.isawaitable(value):
                return self._await(call, span, lambda: value)
            self._end(call, span, value)
            return value

        is_async = inspect.iscoroutinefunction(body) or inspect.iscoroutinefunction(type(body).__call__)
        wrapped = attrs.evolve(
            definition,
            execute=on_trio if is_async else in_thread,
            project_content=self._plain(trace.PROJECT, definition.project_content),
            finalize_content=self._plain(trace.FINALIZE, definition.finalize_content),
        )
        self._wrapped.add(wrapped)
        return wrapped


@contextlib.contextmanager
def _submitting_to(batch: BatchTrace) -> Iterator[None]:
    token = _submitted_to.set(batch)
    try:
        yield
    finally:
        _submitted_to.reset(token)
