"""Taking what a scope's redactors find out of every part of a result.

A post-execute listener could not do this. It cannot change an error's message or ``meta``, and it does not see every
result. So `commit` redacts a result before any other code sees it, and again whenever that code has changed a part.
"""

import functools
from collections.abc import Sequence
from typing import Any, Protocol

import attrs

from ..backends.threads import finish_off_loop
from ..tools.registry import RUN_CODE
from ..values.content import ContentBlock, UserMessage, freeze_content
from ..values.errors import ToolFailure
from ..values.json import NEVER_LARGE, FrozenList, freeze, is_large, to_text
from ..values.large import freeze_large
from ..values.results import ToolExecutionResult, ToolExecutionSuccess
from ..values.striking import struck_json
from .call import Call
from .decisions import Accept, Block
from .failures import fail
from .hooks import REDACT, Listener, call_user_code


class Redactor(Protocol):
    """Each method returns the very object that it was given if nothing in it must go. It may raise a `ToolError`."""

    def in_text(self, text: str) -> str: ...
    def in_json(self, value: Any) -> Any: ...
    def in_block(self, block: ContentBlock) -> ContentBlock: ...


class Redaction:
    """The redaction of one call's result. A part that it has seen is not searched again."""

    def __init__(self, call: Call, redactors: Sequence[Redactor]) -> None:
        self._call = call
        self._redactors = redactors
        self._clean: ToolExecutionResult | None = None

    async def apply(self, result: ToolExecutionResult) -> ToolExecutionResult:
        """Raises nothing. If a redactor fails, so does the call, and nothing of this result comes out."""
        if result is not self._clean:
            try:
                self._clean = self._in_rest(await self._in_value(result))
            except BaseException as error:
                self._clean = fail(self._call, error, "redaction") or self._call.attempts.aborted_result()
        assert self._clean is not None
        return self._clean

    def around(self, listeners: Sequence[Listener]) -> list[Listener]:
        """The listeners, with the content that each gives redacted before the next can store it or cut it."""
        searched: object = self._call.result.content

        def cleaned(content: Any) -> Any:
            nonlocal searched
            if content is not None and content is not searched:
                content = searched = self._in_content(freeze_content(content))
            return content

        async def listen(listener: Listener, *arguments: object) -> Any:
            answer = await call_user_code(listener, *arguments)
            if isinstance(answer, Accept):
                return attrs.evolve(answer, content=cleaned(answer.content))
            if isinstance(answer, Block):
                return attrs.evolve(answer, feedback=cleaned(answer.feedback))
            return cleaned(answer) if isinstance(answer, (str, list, tuple)) else answer

        return [functools.partial(listen, listener) for listener in listeners]

    async def _in_value(self, result: ToolExecutionResult) -> ToolExecutionResult:
        if result.error is not None or (self._clean is not None and result.value is self._clean.value):
            return result
        search = functools.partial(self._in_json, result.value)
        if type(result.value) not in NEVER_LARGE and is_large(result.value):
            value = await finish_off_loop(self._call.scope_state.backend, search)
        else:
            value = search()
        if value is result.value:
            return result
        try:
            return self._rendered_again(result, value)
        except Exception:  # The value may no longer fit the tool's schema.
            return attrs.evolve(result, value=value, content=_plain(value), meta=None)

    def _rendered_again(self, result: ToolExecutionSuccess, value: Any) -> ToolExecutionSuccess:
        """A match cannot be found in the old text, where it may have been escaped, numbered by line or cut short."""
        assert self._call.binding.definition is not None
        output, arguments = self._call.binding.definition.output, self._call.arguments.whole

        def rendered(value: Any) -> Sequence[ContentBlock]:
            return _plain(value) if output.render is None else freeze_content(output.render(arguments, value))

        if self._clean is None and self._call.name != RUN_CODE:
            content = rendered(value)
        else:  # What a program's result has besides, or a listener has put in the text's place, must stay.
            old = rendered(result.value)
            is_rendered = list(result.content[: len(old)]) == list(old)
            content = FrozenList((*rendered(value), *result.content[len(old) :])) if is_rendered else result.content
        meta = result.meta if output.presentation_meta is None else freeze(output.presentation_meta(arguments, value))
        return attrs.evolve(result, value=value, content=content, meta=meta)

    def _in_rest(self, result: ToolExecutionResult) -> ToolExecutionResult:
        contexts = FrozenList(
            UserMessage(self._in_content(each.content), self._in_json(each.source))
            for each in result.additional_contexts
        )
        is_searched = self._clean is not None and result.content is self._clean.content
        content = result.content if is_searched else self._in_content(result.content)
        clean = attrs.evolve(result, content=content, meta=self._in_json(result.meta), additional_contexts=contexts)
        if clean.error is not None:
            info = clean.error.info
            if info is not None and info.reason is not None:
                info = attrs.evolve(info, reason=self._in_text(info.reason))
            error = ToolFailure(self._in_text(clean.error.message), info)
            clean = clean if error == clean.error else attrs.evolve(clean, error=error)
        return result if clean == result else clean

    def _in_text(self, text: str) -> str:
        for redactor in self._redactors:
            text = redactor.in_text(text)
        return text

    def _in_json(self, value: Any) -> Any:
        clean = value
        for redactor in self._redactors:
            clean = redactor.in_json(clean)
        return value if clean is value else freeze_large(clean)

    def _in_content(self, content: Sequence[ContentBlock]) -> Sequence[ContentBlock]:
        for redactor in self._redactors:
            content = [redactor.in_block(block) for block in content]
        return freeze_content(content)


def _plain(value: Any) -> Sequence[ContentBlock]:
    return freeze_content(value if isinstance(value, str) else to_text(value))


def fit_to_show(call: Call, value: Any) -> Any:
    """JSON that a pending item shows about the call, without the call's secrets and what the scope redacts."""
    if secrets := call.arguments.secrets():
        value = struck_json(value, secrets)
    try:
        for redactor in call.scope_state.hooks.of(REDACT):
            value = redactor.in_json(value)
    except Exception:
        return None
    return value
