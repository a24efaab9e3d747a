"""One run of a tool's body, on the loop or in a thread."""

import contextvars
import inspect
import math
from collections.abc import Callable
from typing import Any

from ..backends.interface import ThreadUnavailable
from ..tools.definition import ToolDefinition, arguments_for_body, is_threaded, takes_context
from ..values.errors import ToolError, ToolOutputError, is_a
from ..values.results import ToolExecutionResult, failure, with_remark
from . import output
from .call import Call
from .execution import BareContext, ToolRunContext
from .failures import fail
from .hooks import call_user_code
from .life import BODY_ENDED, BODY_STARTED
from .signal import AbortSignal


class ThreadUnavailableError(ToolError):
    code = "THREAD_UNAVAILABLE"


def _nothing() -> None:
    pass


async def run_body(
    call: Call, definition: ToolDefinition, signal: AbortSignal, on_end: Callable[[], None] = _nothing
) -> ToolExecutionResult | None:
    """Gives ``None`` if it was cancelled. ``on_end`` is called as soon as the body ends, maybe in its thread."""
    context = _context_for(call, signal) if takes_context(definition) else BareContext(call)
    arguments = arguments_for_body(definition, call.arguments, call.defaults) if call.defaults else call.arguments
    call.begin_attempt()
    call.enter(BODY_STARTED)
    try:
        try:
            if is_threaded(definition):
                value = await _in_thread(call, definition, arguments, context, on_end)
            else:
                value = await call_user_code(definition.execute, arguments, context)
            call.has_returned = True
        finally:
            on_end()
            call.enter(BODY_ENDED)
        result: ToolExecutionResult | None = await output.success_without_stall(call, definition, value)
    except BaseException as error:
        result = fail(call, error, "body")
        if result is not None and is_a(error, ToolOutputError) and not definition.read_only:
            result = with_remark(result, "the tool had run to its end, and its effects stand")
    call.body_result = result
    return result


async def run_watched_body(call: Call, definition: ToolDefinition, is_wrapped: bool) -> ToolExecutionResult | None:
    """For a body that has a deadline or a shield, or that a wrapper may cancel without aborting the call."""
    backend, timeout_ms = call.origin.site.backend, definition.timeout_ms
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
            call.watch_drain()

    async def run() -> ToolExecutionResult | None:
        if signal.aborted or call.obstacle():  # While it was on its way to a task of its own.
            return None
        if not definition.cancellable:
            call.is_uncancellable = True
        return await run_body(call, definition, signal, on_end)

    attempt = backend.attempt(deadline, on_cancel, shield=not definition.cancellable, is_wrapped=is_wrapped)
    outer_scope, call.attempt = call.cancel_scope, attempt
    if not is_wrapped:  # Only the body is left to cancel, and it must not be cancelled twice.
        call.cancel_scope = None
    try:
        result = await attempt.run(run)
    finally:
        call.attempt, call.cancel_scope = None, outer_scope
        call.has_drained()
    if deadline <= stopped_at < math.inf:
        call.body_result = _timed_out(call, definition)
        return call.body_result
    if result is not None and (result.is_error or not signal.aborted):
        return result
    if is_wrapped:
        await attempt.pass_cancellation_on()
    return None


def _timed_out(call: Call, definition: ToolDefinition) -> ToolExecutionResult:
    """A bare timeout would tell the model that it may simply call again."""
    message = f"the call timed out after {definition.timeout_ms:g} ms"
    if call.has_returned and not definition.read_only:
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
    backend = call.origin.site.backend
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
