"""The second stage, and the only one that overlaps: wrappers, and each attempt at the body."""

import difflib

import attrs

from ..backends.interface import Waiter
from ..tools.definition import ToolDefinition, defaults_for
from ..values.errors import ToolNotFoundError
from ..values.json import FrozenList
from ..values.results import SUSPENDED, ToolExecutionFailure, ToolExecutionResult, failure, failure_from, is_abort
from . import output
from .admit import arguments_refusal, mode_refusal
from .body import BodyEnding, run_body, run_watched_body
from .budget import wait_for_rates
from .call import Call
from .classify import classify
from .failures import fail_or_park
from .hooks import EXECUTE, LIMIT, Listener, waterfall
from .life import DISPATCH_BEGAN
from .outcomes import Outcome, Parked, Settled


async def dispatch(call: Call) -> Outcome:
    """Run an admitted call to its end. Raises nothing."""
    call.enter(DISPATCH_BEGAN)
    wrappers, is_reviewed, attempts = call.scope_state.hooks.of(EXECUTE), True, call.attempts
    try:
        result = await (_through_wrappers(call, wrappers) if wrappers else _attempt(call, False))
    except BaseException as error:
        result = fail_or_park(call, error, "wrapper")
        is_reviewed = result is None
    if isinstance(result, Parked):
        return result
    if result is None or call.signal.aborted:
        result = _after_abort(call, result)
    if attempts.concludes_turn and not result.is_error:
        result = attrs.evolve(result, concludes_turn=True)
    if attempts.contexts:
        result = attrs.evolve(result, additional_contexts=FrozenList((*attempts.contexts, *result.additional_contexts)))
    return Settled(result, is_reviewed)


def _after_abort(call: Call, result: ToolExecutionResult | None) -> ToolExecutionResult:
    aborted = call.attempts.aborted_result()
    if call.keeps_its_result:
        is_real = result is not None and not is_abort(result)
        if not is_real and call.attempts.result is not None and call.scope_state.hooks.of(EXECUTE):
            call.attempts.note_unwrapped()
        return (result if is_real else call.attempts.result) or aborted
    if result is None:
        return aborted
    return result if result.is_error else attrs.evolve(aborted, additional_contexts=result.additional_contexts)


async def _through_wrappers(call: Call, wrappers: tuple[Listener, ...]) -> ToolExecutionResult | Parked:
    """Once an attempt has parked the call, each ``next()`` gives ``SUSPENDED``, and no wrapper can change that."""
    latest: ToolExecutionResult | None = None
    parked: Parked | None = None
    is_open, is_attempting = True, False
    draining: Waiter | None = None
    backend = call.scope_state.backend

    async def attempt() -> ToolExecutionResult:
        nonlocal latest, parked, is_attempting
        if is_attempting or not is_open:
            raise RuntimeError("next() may be called again only after it has returned, and inside the wrapper")
        if parked is not None:
            await backend.let_others_run()  # A wrapper that retries without end must not stop the loop.
            return SUSPENDED
        call.stop.cancel_wrappers()
        await backend.raise_if_cancelled()
        is_attempting = True
        try:
            # Where the wrapper can see a cancellation, it gets that. One that shields gets a result.
            ending = await _attempt(call, True) or call.attempts.aborted_result()
            latest, parked = (SUSPENDED, ending) if isinstance(ending, Parked) else (ending, None)
        finally:
            is_attempting = False
            if draining is not None:
                draining.wake()
        call.stop.cancel_wrappers()
        return latest

    try:
        try:
            answer = await waterfall(wrappers, (call.execution,), attempt)
        finally:
            is_open = False
            if is_attempting:  # A wrapper has left next() running in another task.
                draining = backend.waiter()
                await draining.wait()
    except (Exception, backend.Cancelled):
        if parked is None:
            raise
    if parked is not None:
        return parked
    if latest is not None and answer is latest:
        return latest
    return await output.from_wrapper(call, answer, latest)


async def _attempt(call: Call, is_wrapped: bool) -> BodyEnding:
    """Run the body once."""
    scope_state = call.scope_state
    definition = call.binding.look_up()
    refusal: ToolExecutionFailure | Parked | None = call.obstacle()
    if refusal is not None:
        return None if call.signal.aborted else refusal
    if call.record is not None and (returned := call.record.take_returned()) is not None:
        return call.attempts.repeat_from_record(returned)
    if definition is None:
        return unknown_tool(call)
    if definition is not call.binding.definition:
        refusal = _change_tool(call, definition)
    refusal = refusal or arguments_refusal(call, definition)
    log = call.batch_state.log
    if refusal is None and log is not None and log.needs_flush:
        await log.flush(scope_state.backend)
        refusal = call.obstacle()
    if refusal is None and scope_state.hooks.of(LIMIT):
        async with wait_for_rates(scope_state.hooks.of(LIMIT), call.name):
            refusal = await _store_start(call)
    elif refusal is None and call.record is not None:
        refusal = await _store_start(call)
    if refusal is not None:
        return refusal
    if is_wrapped or definition.timeout_ms is not None or not definition.cancellable:
        return await run_watched_body(call, definition, is_wrapped)
    return await run_body(call, definition, call.signal)


def _change_tool(call: Call, definition: ToolDefinition) -> ToolExecutionFailure | None:
    """The call may run a tool that has replaced its own, if what it holds and what policy saw cover that too."""
    refusal = mode_refusal(call)
    if refusal is not None:
        return refusal
    binding = call.binding
    held, has_unseen_defaults = binding.shared_claims, bool(defaults_for(definition, call.arguments.whole))
    mode = classify(call)
    is_covered = binding.claims_error is None and binding.shared_claims in (None, held)
    binding.note_claims(held)
    if not is_covered or has_unseen_defaults or (call.mode.kind != "exclusive" and mode != call.mode):
        message = f"tool {definition.name!r} was replaced while the call waited; call it again"
        return failure(message, "ToolChangedError", "TOOL_CHANGED")
    binding.bind(definition)
    return None


async def _store_start(call: Call) -> ToolExecutionFailure | Parked | None:
    """This comes after every other wait, so that a crash in a long one leaves no doubt about the call."""
    refusal: ToolExecutionFailure | Parked | None = call.obstacle()
    if refusal is None and call.record is not None:
        refusal = await call.record.store_start()
    return refusal or call.obstacle()


def unknown_tool(call: Call) -> ToolExecutionFailure:
    name = call.name[:200]
    names = list(call.scope_state.layer.visible())
    close = difflib.get_close_matches(name, names[:2000], n=3)
    if close:
        advice = f"; did you mean {' or '.join(map(repr, close))}?"
    else:
        advice = f"; the tools are {', '.join(names)}" if 0 < len(names) <= 20 else ""
    return failure_from(ToolNotFoundError(f"unknown tool {name!r}{advice}"))
