"""One run of a tool's body, on the loop or in a thread."""

import contextvars
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeAlias

from ..backends.interface import ThreadUnavailable
from ..tools.definition import ToolDefinition, manner_of
from ..values.errors import ToolError, ToolOutputError, is_a
from ..values.results import ToolExecutionFailure, ToolExecutionResult, failure, with_remark
from . import output
from .call import Call
from .execution import BareContext, ToolRunContext
from .failures import fail_or_park
from .hooks import call_user_code
from .life import BODY_ENDED, BODY_STARTED
from .outcomes import Parked
from .signal import AbortSignal

BodyEnding: TypeAlias = ToolExecutionResult | Parked | None  # It is None if the body was cancelled.


class ThreadUnavailableError(ToolError):
    code = "THREAD_UNAVAILABLE"


def _nothing() -> None:
    pass


async def run_body(
    call: Call, definition: ToolDefinition, signal: AbortSignal, on_end: Callable[[], None] = _nothing
) -> BodyEnding:
    """``on_end`` is called as soon as the body ends, maybe in its thread."""
    is_threaded, takes_context = manner_of(definition)
    context = _context_for(call, signal) if takes_context else BareContext(call)
    arguments, attempts = call.arguments, call.attempts
    given = arguments.given if arguments.defaults is None else arguments.for_body(definition)
    has_returned = was_cut_short = False
    attempts.begin()
    replay = call.record.begin_replay() if definition.resumable and call.record is not None else None
    call.enter(BODY_STARTED)
    ending: BodyEnding
    try:
        try:
            if is_threaded:
                value = await _in_thread(call, definition, given, context, on_end)
            else:
                value = await call_user_code(definition.execute, given, context)
            has_returned = True
        finally:
            on_end()
            was_cut_short = call.signal.aborted and definition.cancellable
            call.enter(BODY_ENDED)
        ending = await output.success_without_stall(call, definition, value)
    except BaseException as error:
        ending = fail_or_park(call, error, "body")
        is_refused = is_a(error, ToolOutputError) and not definition.read_only
        if is_refused and isinstance(ending, ToolExecutionFailure):
            ending = with_remark(ending, "the tool had run to its end, and its effects stand")
    if replay is not None:
        ending = replay.conclude(ending)
    attempts.end(ending, has_returned, was_cut_short)
    return ending


async def run_watched_body(call: Call, definition: ToolDefinition, is_wrapped: bool) -> BodyEnding:
    """For a body that has a deadline or a shield, or that a wrapper may cancel without aborting the call."""
    backend, timeout_ms = call.scope_state.backend, definition.timeout_ms
    deadline = math.inf if timeout_ms is None else backend.now() + timeout_ms / 1000
    signal = AbortSignal()
    stopped_at = math.inf  # When it ended, or was cancelled if that came first.

    def on_end() -> None:
        nonlocal stopped_at
        stopped_at = min(stopped_at, backend.now())

    def on_cancel() -> None:
        if stopped_at == math.inf:  # Else it has ended, and the loop was only slow to hear of that.
            on_end()
            signal.abort(call.signal.reason)
            call.stop.watch_drain()

    async def run() -> BodyEnding:
        if signal.aborted or call.obstacle():  # That came while the body was on its way to a task of its own.
            return None
        if not definition.cancellable:
            call.stop.make_uncancellable()
        return await run_body(call, definition, signal, on_end)

    attempt = backend.attempt(deadline, on_cancel, shield=not definition.cancellable, is_wrapped=is_wrapped)
    with call.stop.attempting(attempt, is_wrapped=is_wrapped):
        ending = await attempt.run(run)
    if isinstance(ending, Parked):
        return ending
    if deadline <= stopped_at < math.inf:
        call.attempts.note_result(_timed_out(call, definition))
        return call.attempts.result
    if ending is not None and (ending.is_error or not signal.aborted):
        return ending
    if is_wrapped:
        await attempt.pass_cancellation_on()
    return None


def _timed_out(call: Call, definition: ToolDefinition) -> ToolExecutionResult:
    """A bare timeout would tell the model that it may simply call again."""
    message = f"the call timed out after {definition.timeout_ms:g} ms"
    if call.attempts.has_returned and not definition.read_only:
        message += ", but the tool then succeeded; its effects stand, and only its result was discarded"
    elif not definition.read_only:
        message += "; it may have had effects"
    return failure(message, "ToolTimeoutError", "TOOL_TIMEOUT")


def _context_for(call: Call, signal: AbortSignal) -> ToolRunContext:
    e = call.execution
    return ToolRunContext(
        e.call_id, e.root_call_id, e.name, e.arguments, e.token, e.parent, signal, e.scope, e.agent, e.schema, call
    )


async def _in_thread(
    call: Call, definition: ToolDefinition, arguments: Any, context: object, on_end: Callable[[], None]
) -> object:
    backend = call.scope_state.backend
    # Kept here, as the back end may raise a cancellation in place of either. Trio would also refuse a coroutine.
    values: list[tuple[Any, contextvars.Context]] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            values.append((definition.execute(arguments, context), contextvars.copy_context()))
        except BaseException as error:
            errors.append(error)
        if errors or not inspect.isawaitable(values[0][0]):
            on_end()

    try:
        await backend.run_thread(run, f"dsh-sched {definition.name!a}")
    except ThreadUnavailable as error:
        raise ThreadUnavailableError(f"the tool did not run, as no thread could be started for it: {error}") from None
    except backend.Cancelled:
        if values and inspect.iscoroutine(values[0][0]):
            values.pop()[0].close()
        if not values and not errors:
            raise
    if errors:
        raise errors.pop()
    value, variables = values.pop()
    if not inspect.isawaitable(value):
        return value
    rest = call_user_code(lambda: value)  # It sees the variables that the thread has set.
    try:
        request = variables.run(rest.send, None)
    except StopIteration as end:
        return end.value
    return await backend.job(rest, request, variables, _nothing)
