"""The third stage: projection, post-execute policy, finalizing, and observers.

It is shielded, so that audit and redaction finish; after an abort `Grace` bounds it. Whatever fails here
fails closed: none of the content that it was given comes out.
"""

from collections.abc import Sequence

import attrs

from ..tools.definition import ContentHook
from ..values.content import ContentBlock, freeze_content, text_of
from ..values.errors import ToolFailure
from ..values.json import FrozenList
from ..values.results import ToolExecutionFailure, ToolExecutionResult, is_abort
from . import output
from .call import Call
from .decisions import KEEP, Accept, Block
from .execution import PtcDispatchLog
from .failures import fail
from .grace import Grace
from .hooks import DISPATCH_LOG, POST_EXECUTE, REDACT, RESULT, Listener, call_plain_user_code, waterfall
from .life import LogCopyMade
from .redaction import Redaction

_ACCEPT = Accept()
_PLACEHOLDER = freeze_content("[not logged: the call was aborted before its log listeners finished]")


async def commit(call: Call, grace: Grace) -> None:
    """Make ``call.result`` final and tell the observers, unless the call is parked on the way. Raises nothing."""
    hooks, result = call.origin.site.hooks, call.result
    has_secrets = call.origin.site.layer.registry.has_secrets
    if has_secrets and result.error is not None:
        result = call.strike_secrets(result)
    redaction = Redaction(call, hooks.of(REDACT)) if hooks.of(REDACT) else None
    if redaction:
        result = await redaction.apply(result)
    if call.reviewed:
        if call.project_content is not None:
            result = _rewritten(call, result, call.project_content, "project_content")
            result = await redaction.apply(result) if redaction else result
        listeners = hooks.of(POST_EXECUTE)
        if listeners and not call.is_parked:
            result = await _reviewed(call, result, listeners, grace)
    if call.signal.aborted and not result.is_error and not call.keeps_its_result:
        result = _in_place_of(result, call.aborted_result())
    if call.finalize_content is not None and not call.is_parked:
        result = _rewritten(call, result, call.finalize_content, "finalize_content")
    if call.is_parked:
        return
    if has_secrets:
        call.hand_secrets_up()
        result = result if result.error is None else call.strike_secrets(result)
    if redaction:
        result = await redaction.apply(result)
    call.result = result
    for observer in hooks.of(RESULT):
        try:
            call_plain_user_code(observer, call.execution, result)
        except BaseException as error:
            fail(call, error, f"{RESULT} listener", can_park=False)


async def _reviewed(
    call: Call, result: ToolExecutionResult, listeners: Sequence[Listener], grace: Grace
) -> ToolExecutionResult:
    with grace.shield(call):
        try:
            result = await _decided(call, result, await waterfall(listeners, (call.execution, result), _accept))
        except BaseException as error:
            failed = fail(call, error, f"{POST_EXECUTE} listener")
            result = _cut_short(call) if failed is None else _unless_cut_short(call, result, failed)
    return result


def _cut_short(call: Call) -> ToolExecutionFailure:
    """The call of an interrupted run is parked instead, and commits on resuming."""
    run = call.origin.run
    if run is not None and run.is_interrupted:
        call.is_parked = True
    return call.aborted_result()


def _unless_cut_short(call: Call, result: ToolExecutionResult, failed: ToolExecutionFailure) -> ToolExecutionFailure:
    return _in_place_of(result, _cut_short(call) if is_abort(failed) else failed)


async def log_sub_call(call: Call, grace: Grace) -> None:
    """Log a committed sub-call, with its content as the listeners reshape it. Raises nothing."""
    assert call.origin.parent is not None
    execution, result = call.execution, call.result
    dispatch = PtcDispatchLog(
        call.origin.parent.execution,
        execution.agent,
        execution.call_id,
        execution.name,
        result.is_error,
        result.content,
    )

    async def unchanged() -> Sequence[ContentBlock]:
        return dispatch.content

    with grace.shield(call):
        try:
            content = await waterfall(call.origin.site.hooks.of(DISPATCH_LOG), (dispatch,), unchanged)
            result = attrs.evolve(result, content=freeze_content(content))
        except BaseException as error:
            if fail(call, error, f"{DISPATCH_LOG} listener", can_park=False) in (None, call.aborted_result()):
                result = attrs.evolve(result, content=_PLACEHOLDER, meta=None)
    call.enter(LogCopyMade(result))


async def _accept() -> Accept:
    return _ACCEPT


def _in_place_of(result: ToolExecutionResult, failed: ToolExecutionFailure) -> ToolExecutionFailure:
    return attrs.evolve(failed, additional_contexts=result.additional_contexts)


def _rewritten(call: Call, result: ToolExecutionResult, hook: ContentHook, name: str) -> ToolExecutionResult:
    try:
        content = call_plain_user_code(hook, call.execution, result)
        return result if content is None else attrs.evolve(result, content=freeze_content(content))
    except BaseException as error:
        return _unless_cut_short(call, result, fail(call, error, name) or call.aborted_result())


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
        if result.is_error or call.definition is None:
            raise TypeError(f"a {POST_EXECUTE} listener cannot replace the value of a failed call")
        replaced = await output.success_without_stall(call, call.definition, decision.value)
        result = attrs.evolve(replaced, concludes_turn=result.concludes_turn)
    elif decision.content is not None:
        result = attrs.evolve(result, content=decision.content)
    return attrs.evolve(result, additional_contexts=contexts)
