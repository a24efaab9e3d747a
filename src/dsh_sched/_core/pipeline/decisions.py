"""What policy answers."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeAlias

import attrs
from attrs.validators import instance_of, optional

from ..values.content import ContentBlock, UserMessage, freeze_content, freeze_contexts
from ..values.errors import ToolErrorInfo
from ..values.json import freeze
from ..values.pending import checked_data, checked_expiry
from .execution import ToolExecution


@attrs.frozen
class Allow:
    kind: ClassVar[Literal["allow"]] = "allow"


@attrs.frozen
class Deny:
    """``reason`` is shown to the model; ``info`` is not."""

    kind: ClassVar[Literal["deny"]] = "deny"
    reason: str = attrs.field(validator=instance_of(str))
    info: ToolErrorInfo | None = attrs.field(default=None, validator=optional(instance_of(ToolErrorInfo)))


@attrs.frozen
class Cancel:
    """Gives this call ``ABORTED_BEFORE_DISPATCH``."""

    kind: ClassVar[Literal["cancel"]] = "cancel"


def _display_text(text: str | Mapping[str, str] | None) -> str | Mapping[str, str] | None:
    if not (text is None or isinstance(text, str) or (isinstance(text, dict) and "en" in text)):
        raise TypeError('display_reason must be a string, or a dict of them by locale that has "en"')
    frozen: str | Mapping[str, str] | None = freeze(text)
    return frozen


@attrs.frozen
class Ask:
    """Run only if the approver allows it. An approval covers this ``reason``, which is logged, and no other.

    ``display_reason`` and the JSON ``data`` are for whoever answers. After ``expires_in`` seconds the call fails.
    """

    kind: ClassVar[Literal["ask"]] = "ask"
    reason: str | None = attrs.field(default=None, validator=optional(instance_of(str)))
    display_reason: str | Mapping[str, str] | None = attrs.field(default=None, converter=_display_text)
    data: Any = attrs.field(default=None, converter=checked_data)
    expires_in: float | None = attrs.field(default=None, converter=checked_expiry)


class AnyApproval(Ask):
    """A guard's wish that somebody approves the call, which an approval for any other reason also meets."""

    __slots__ = ()


class _Keep:
    def __repr__(self) -> str:
        return "<unchanged>"


KEEP: Any = _Keep()


@attrs.frozen(kw_only=True)
class Accept:
    """Let the result stand, with its ``content`` or its ``value`` replaced, but not both.

    Replacing content does not hide the value from a program; replace the value, or block.
    """

    kind: ClassVar[Literal["accept"]] = "accept"
    content: Sequence[ContentBlock] | None = attrs.field(
        default=None, converter=attrs.converters.optional(freeze_content)
    )
    value: Any = KEEP
    additional_contexts: Sequence[UserMessage] = attrs.field(default=(), converter=freeze_contexts)

    def __attrs_post_init__(self) -> None:
        if self.content is not None and self.value is not KEEP:
            raise TypeError("Accept replaces content or value, not both")


@attrs.frozen
class Block:
    """Turn the result into an error that holds ``feedback``, and these contexts alone."""

    kind: ClassVar[Literal["block"]] = "block"
    feedback: Sequence[ContentBlock] = attrs.field(converter=freeze_content)
    additional_contexts: Sequence[UserMessage] = attrs.field(default=(), converter=freeze_contexts)


@attrs.frozen
class ApprovalRequest:
    execution: ToolExecution
    reason: str | None
    display_reason: str | Mapping[str, str] | None
    data: Any = None


@attrs.frozen
class Reject:
    """A refusal by an approver, or by whoever answers a pending item. ``message`` is shown to the model."""

    message: str = attrs.field(validator=instance_of(str))


PreToolDecision: TypeAlias = Allow | Deny | Cancel | Ask
PostToolDecision: TypeAlias = Accept | Block
ApprovalOutcome: TypeAlias = Literal["allowed-once", "rejected", "cancelled", "unavailable", "deferred"]
