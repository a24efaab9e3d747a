"""The third stage: projection, post-execute policy, finalizing, and observers.

It is shielded, so that audit and redaction finish; after an abort `Grace` bounds it. Whatever fails here
fails closed: none of the content that it was given comes out.
"""

from collections.abc import Sequence

import attrs

from ..backends.threads import finish_off_loop
from ..tools.definition import ContentHook
from ..values.content import ContentBlock, freeze_content, text_of
from ..values.errors import ToolError, ToolFailure, is_a
from ..values.json import FrozenList
from ..values.results import ToolExecutionFailure, ToolExecutionResult, is_abort
from . import output
from .call import Call
from .decisions import KEEP, Accept, Block
from .execution import PtcDispatchLog
from .failures import fail, fail_or_park, unless_it_waited, without_secrets
from .grace import Grace
from .hooks import DISPATCH_LOG, POST_EXECUTE, REDACT, RESULT, Listener, call_plain_user_code, waterfall
from .life import COMMIT_BEGAN, LogCopyMade
from .outcomes import Parked, Parking
from .redaction import Redaction

_ACCEPT = Accept()
_PLACEHOLDER = freeze_content("[not logged: the call was aborted before its log listeners finished]")


async def commit(call: Call, grace: Grace) -> ToolExecutionResult | Parked:
    """The final result of a settled call, of which the observers have been told. Raises nothing."""
    call.enter(COMMIT_BEGAN)
    hooks, binding, result = call.scope_state.hooks, call.binding, call.result
    has_secrets = call.scope_state.layer.registry.has_secrets
    redaction = Redaction(call, redactors) if (redactors := hooks.of(REDACT)) else None
    result = without_secrets(call, result) if has_secrets else result
    result = await redaction.apply(result) if redaction else result
    try:
        if call.is_reviewed and binding.project_content is not None:
            result = _rewritten(call, result, binding.project_content, "project_content")
            result = await redaction.apply(result) if redaction else result
        if call.is_reviewed and hooks.of(POST_EXECUTE):
            listeners = hooks.of(POST_EXECUTE)
            result = await _reviewed(call, result, redaction.around(listeners) if redaction else listeners, grace)
        if call.signal.aborted and not result.is_error and not call.keeps_its_result:
            result = _in_place_of(result, call.attempts.aborted_result())
        if binding.finalize_content is not None:
            result = _rewritten(call, result, binding.finalize_content, "finalize_content")
        if call.last_work:
            result = await _after_last_work(call, result)
    except Parking as parking:
        return parking.parked
    if has_secrets:
        call.arguments.hand_secrets_up()
        result = without_secrets(call, result)
    result = await redaction.apply(result) if redaction else result
    for observer in hooks.of(RESULT):
        try:
            call_plain_user_code(observer, call.execution, result)
        except BaseException as error:
            fail(call, error, f"{RESULT} listener")
    return result


async def _reviewed(
    call: Call, result: ToolExecutionResult, listeners: Sequence[Listener], grace: Grace
) -> ToolExecutionResult:
    with grace.shield(call):
        try:
            result = await _decided(call, result, await waterfall(listeners, (call.execution, result), _accept))
        except BaseException as error:
            result = _after_failure(call, result, error, f"{POST_EXECUTE} listener")
    return result


async def _after_last_work(call: Call, result: ToolExecutionResult) -> ToolExecutionResult:
    try:
        await finish_off_loop(call.scope_state.backend, lambda: [work() for work in call.last_work])
    except BaseException as error:
        return _after_failure(call, result, error, "finalize_content")
    return result


def _after_failure(call: Call, result: ToolExecutionResult, error: BaseException, culprit: str) -> ToolExecutionFailure:
    """What takes the place of the result when user code fails. Raises `Parking` if the commit is to be made again."""
    failed, run = fail_or_park(call, error, culprit), call.batch_state.run
    if failed is None or (isinstance(failed, ToolExecutionFailure) and is_abort(failed)):
        if run is not None and run.is_interrupted:
            raise Parking
        aborted = call.attempts.aborted_result()
        return aborted if failed is None else _in_place_of(result, aborted)
    if isinstance(failed, ToolExecutionFailure) and not is_a(error, ToolError):
        failed = unless_it_waited(call, failed, f"the {culprit}")
    if isinstance(failed, Parked):
        raise Parking(failed)
    return _in_place_of(result, failed)


async def log_sub_call(call: Call, grace: Grace) -> None:
    """Log a committed sub-call, with its content as the listeners reshape it. Raises nothing."""
    assert call.batch_state.parent is not None
    execution, result = call.execution, call.result
    dispatch = PtcDispatchLog(
        call.batch_state.parent.execution,
        execution.agent,
        execution.call_id,
        execution.name,
        result.is_error,
        result.content,
    )

    async def unchanged() -> Sequence[ContentBlock]:
        return dispatch.content

    hooks = call.scope_state.hooks
    listeners: Sequence[Listener] = hooks.of(DISPATCH_LOG)
    if hooks.of(REDACT):
        listeners = Redaction(call, hooks.of(REDACT)).around(listeners)
    with grace.shield(call):
        try:
            content = await waterfall(listeners, (dispatch,), unchanged)
            result = attrs.evolve(result, content=freeze_content(content))
        except BaseException as error:
            if fail(call, error, f"{DISPATCH_LOG} listener") in (None, call.attempts.aborted_result()):
                result = attrs.evolve(result, content=_PLACEHOLDER, meta=None)
    call.notify(LogCopyMade(result))


async def _accept() -> Accept:
    return _ACCEPT


def _in_place_of(result: ToolExecutionResult, failed: ToolExecutionFailure) -> ToolExecutionFailure:
    return attrs.evolve(failed, additional_contexts=result.additional_contexts)


def _rewritten(call: Call, result: ToolExecutionResult, hook: ContentHook, name: str) -> ToolExecutionResult:
    try:
        content = call_plain_user_code(hook, call.execution, result)
        return result if content is None else attrs.evolve(result, content=freeze_content(content))
    except BaseException as error:
        return _after_failure(call, result, error, name)


async def _decided(call: Call, result: ToolExecutionResult, decision: object) -> ToolExecutionResult:
    if decision is _ACCEPT:
        return result
    if isinstance(decision, Block):
        error = ToolFailure(text_of(decision.feedback) or "the result was blocked by policy")
        return ToolExecutionFailure(error, decision.feedback, None, decision.additional_contexts)
    if not isinstance(decision, Accept):
        raise TypeError(
            f"a {POST_EXECUTE} listener returned {type(decision).__name__}; "
            "it must return await next(), Accept or Block"
        )
    contexts = FrozenList((*result.additional_contexts, *decision.additional_contexts))
    if decision.value is not KEEP:
        if result.is_error or call.binding.definition is None:
            raise TypeError(f"a {POST_EXECUTE} listener cannot replace the value of a failed call")
        replaced = await output.success_without_stall(call, call.binding.definition, decision.value)
        result = attrs.evolve(replaced, concludes_turn=result.concludes_turn)
    elif decision.content is not None:
        result = attrs.evolve(result, content=decision.content)
    return attrs.evolve(result, additional_contexts=contexts)
