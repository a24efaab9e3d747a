"""The outcome of one call."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, TypeAlias

import attrs

from .content import ContentBlock, TextBlock, UserMessage, text_of
from .errors import ToolError, ToolErrorInfo, ToolFailure, is_a, message_of
from .json import FrozenList, freeze

_NONE: FrozenList[Any] = FrozenList()


@attrs.frozen
class ToolExecutionSuccess:
    is_error: ClassVar[Literal[False]] = False
    error: ClassVar[None] = None

    value: Any
    content: Sequence[ContentBlock] = _NONE
    meta: Any = None
    additional_contexts: Sequence[UserMessage] = _NONE
    concludes_turn: bool = False

    @property
    def text(self) -> str:
        return text_of(self.content)


@attrs.frozen
class ToolExecutionFailure:
    is_error: ClassVar[Literal[True]] = True
    value: ClassVar[None] = None
    concludes_turn: ClassVar[Literal[False]] = False

    error: ToolFailure
    content: Sequence[ContentBlock] = attrs.field()
    meta: Any = None
    additional_contexts: Sequence[UserMessage] = _NONE

    @content.default
    def _error_text(self) -> Sequence[ContentBlock]:
        return FrozenList((TextBlock(f"Error: {self.error.message}"),))

    @property
    def text(self) -> str:
        return text_of(self.content)


ToolExecutionResult: TypeAlias = ToolExecutionSuccess | ToolExecutionFailure


@attrs.frozen
class ToolResult:
    """The part of a result that the log keeps, which is all that a presenter may rely on."""

    content: Sequence[ContentBlock]
    is_error: bool = False
    meta: Any = None

    @property
    def text(self) -> str:
        return text_of(self.content)


def failure(message: str, name: str, code: str) -> ToolExecutionFailure:
    return ToolExecutionFailure(ToolFailure(message, ToolErrorInfo(name, code)))


def not_approved(tool: str, why: str, reason: str | None) -> ToolExecutionFailure:
    """``reason`` is the one that policy asked with."""
    message = f"tool {tool!r} needs approval, and {why}"
    return ToolExecutionFailure(ToolFailure(message, ToolErrorInfo("ApprovalError", "NOT_APPROVED", reason)))


def expired(tool: str, kind: str) -> ToolExecutionFailure:
    """``kind`` is that of the pending item that got no answer."""
    if kind == "approval":
        message = f"tool {tool!r} needs approval, and the request expired; the tool did not run"
    else:
        message = f"tool {tool!r} has run, and the time for its answer ran out; what it began may still have effects"
    return failure(message, "ExpiredError", "EXPIRED")


def failure_from(*errors: BaseException, messages: Sequence[str] | None = None) -> ToolExecutionFailure:
    """The result for exceptions that were raised together. The first `ToolError` lends its identity."""
    message = "; ".join(dict.fromkeys(map(message_of, errors) if messages is None else messages))
    for error in errors:
        if is_a(error, ToolError):
            try:
                assert isinstance(error, ToolError)
                info = ToolErrorInfo(type(error).__name__, error.code, error.reason)
                return ToolExecutionFailure(ToolFailure(message, info), meta=freeze(error.meta))
            except BaseException:
                message += " (the error's code, reason or meta is malformed)"
                break
    return ToolExecutionFailure(ToolFailure(message))


def with_remark(result: ToolExecutionFailure, remark: str) -> ToolExecutionFailure:
    """The failure, with more words after both its message and its content."""
    error = attrs.evolve(result.error, message=f"{result.error.message} ({remark})")
    if result.content == ToolExecutionFailure(result.error).content:
        return ToolExecutionFailure(error, meta=result.meta, additional_contexts=result.additional_contexts)
    return attrs.evolve(result, error=error, content=FrozenList((*result.content, TextBlock(f"({remark})"))))


ABORTED = failure("the call was aborted after it started; it may have had effects", "AbortError", "ABORTED")
ABORTED_AFTER_SUCCESS = failure(
    "the call was aborted after the tool had succeeded; its effects stand, and only its result was discarded",
    "AbortError",
    "ABORTED",
)
ABORTED_BEFORE_DISPATCH = failure("the call was aborted before it started", "AbortError", "ABORTED_BEFORE_DISPATCH")
SUSPENDED = failure("the run is suspended, and this call has no result until it resumes", "SuspendedError", "SUSPENDED")


def is_abort(result: ToolExecutionResult) -> bool:
    """Whether the runtime, and not a tool, gave this result for an abort."""
    return any(result.error is aborted.error for aborted in (ABORTED, ABORTED_AFTER_SUCCESS, ABORTED_BEFORE_DISPATCH))
