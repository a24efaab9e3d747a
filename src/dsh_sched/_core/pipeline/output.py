"""From what user code gave back to a result that is frozen, valid and safe to log."""

import functools
from collections.abc import Sequence
from typing import Any

import attrs

from ..backends.threads import finish_off_loop
from ..tools.definition import ToolDefinition, value_violations
from ..values.content import ContentBlock, TextBlock, freeze_content, freeze_contexts
from ..values.errors import ToolFailure, ToolOutputError, is_a
from ..values.json import LARGE, FrozenList, NotJsonError, TooMuchWork, freeze, to_text
from ..values.large import freeze_large, keep_text, to_json_text
from ..values.results import ToolExecutionFailure, ToolExecutionResult, ToolExecutionSuccess
from .call import Call
from .failures import explain
from .hooks import EXECUTE, PROPAGATE


@attrs.frozen
class Remarked:
    """A body's value, with what does not follow from it: more for the model to read, and ``meta``."""

    value: object
    remark: str
    meta: object
    text: str | None = None  # In the place of what the tool renders.


def success(call: Call, definition: ToolDefinition, value: Any) -> ToolExecutionSuccess:
    """Snapshot, validate and render a value, or raise `ToolOutputError`."""
    return _rendered(call, definition, _checked(definition, value, promptly=False), None)


async def success_without_stall(call: Call, definition: ToolDefinition, value: Any) -> ToolExecutionSuccess:
    """The same, with the work on a large value off the loop. The tool's own callbacks stay on it."""
    if type(value) is Remarked:
        result = await success_without_stall(call, definition, value.value)
        content = result.content if value.text is None else freeze_content(value.text)
        if value.remark:
            content = FrozenList((*content, TextBlock(value.remark)))
        return ToolExecutionSuccess(result.value, content, freeze(value.meta))
    try:
        frozen, text = _checked(definition, value, promptly=True), None
    except TooMuchWork:
        prepare = functools.partial(_checked_and_encoded, call, definition, value)
        frozen, text = await finish_off_loop(call.scope_state.backend, prepare)
    return _rendered(call, definition, frozen, text)


def _checked(definition: ToolDefinition, value: Any, *, promptly: bool) -> Any:
    try:
        value = freeze_large(value, LARGE) if promptly else freeze_large(value)
    except NotJsonError as error:
        raise ToolOutputError(f"tool {definition.name!r} gave an invalid value: {error}") from None
    violations = value_violations(definition, value, promptly=promptly)
    if violations:
        raise ToolOutputError(f"tool {definition.name!r} gave an invalid value: {'; '.join(violations)}")
    return value


def _checked_and_encoded(call: Call, definition: ToolDefinition, value: Any) -> tuple[Any, str | None]:
    value = _checked(definition, value, promptly=False)
    text = to_json_text(value) if definition.output.render is None and type(value) is not str else None
    is_recorded = call.record is not None
    is_sub_call = call.schema is not None  # Its value goes to a program, perhaps as JSON.
    call.attempts.keep(keep_text(value, text, as_utf8=is_sub_call, as_ascii=is_recorded))
    if is_recorded or call.batch_state.log is not None:  # They hold the content, which is this unless the tool renders.
        call.attempts.keep(keep_text(value if type(value) is str else text))
    return value, text


def _rendered(call: Call, definition: ToolDefinition, value: Any, text: str | None) -> ToolExecutionSuccess:
    name, output, arguments = definition.name, definition.output, call.arguments.whole
    part = "render"
    try:
        if output.render is None:
            shown = value if type(value) is str else text or to_text(value)
            content: Sequence[ContentBlock] = FrozenList((TextBlock(shown),))
        else:
            content = freeze_content(output.render(arguments, value))
        part = "presentation_meta"
        meta = None if output.presentation_meta is None else freeze(output.presentation_meta(arguments, value))
    except Exception as error:
        if any(is_a(error, *kinds) for kinds in call.scope_state.hooks.of(PROPAGATE)):
            raise
        raise ToolOutputError(f"the {part} of tool {name!r} failed: {explain(call, error, part)}") from None
    return ToolExecutionSuccess(value, content, meta)


async def from_wrapper(call: Call, result: object, latest: ToolExecutionResult | None) -> ToolExecutionResult:
    """Check a result that a wrapper made itself. ``latest`` is what its last ``next()`` gave."""
    if isinstance(result, ToolExecutionFailure) and isinstance(result.error, ToolFailure):
        content, contexts = freeze_content(result.content), freeze_contexts(result.additional_contexts)
        return ToolExecutionFailure(result.error, content, freeze(result.meta), contexts)
    if not isinstance(result, ToolExecutionSuccess):
        raise TypeError(
            f"a {EXECUTE} wrapper returned {type(result).__name__}; it must return await next() or a result"
        )
    if call.binding.definition is None:
        raise ToolOutputError("a wrapper gave a value for an unknown tool, so there is no schema to check it by")
    if latest is None or latest.is_error or latest.value is not result.value:
        latest = await success_without_stall(call, call.binding.definition, result.value)
    return attrs.evolve(
        latest,
        additional_contexts=freeze_contexts(result.additional_contexts),
        concludes_turn=result.concludes_turn is True,
    )
