"""Answers to what is pending, as a caller gives them and as they are stored."""

import json
import sys
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import attrs

from ..pipeline.decisions import Reject
from ..schema.encoding import Encoder
from ..schema.full import FullSchema
from ..schema.validate import Validator
from ..tools.definition import ToolDefinition, value_violations


def _snapshot(value: object) -> Any:
    return Encoder(sys.maxsize).encode(value)


@attrs.frozen
class Resolve:
    """The answer that a call which waits, or is of unknown outcome, has succeeded. The value is as a body gives it."""

    value: Any = attrs.field(converter=_snapshot)


Answer: TypeAlias = Literal["allowed-once", "rejected", "retry", "fail"] | Reject | Resolve
Answers: TypeAlias = Mapping[str, Answer]
StandingAnswer: TypeAlias = Answer | Literal["expired"]  # Nobody can give "expired"; the holder of a run finds it.

_WORDS = {
    "approval": ("allowed-once", "rejected"),
    "input": ("rejected",),
    "unknown": ("retry", "fail"),
    "blocked": ("retry", "rejected", "allowed-once", "fail"),
}
_CLASSES = {"approval": (Reject,), "input": (Resolve, Reject), "unknown": (Resolve,), "blocked": (Reject,)}


class WrongAnswerError(ValueError):
    """An answer does not fit its item, or names none. ``pending_id`` is the id that it was given under."""

    def __init__(self, message: str, pending_id: str | None = None) -> None:
        super().__init__(message)
        self.pending_id = pending_id


def check_answer(pending_id: str, kind: str, answer: object, *, has_run: bool = False) -> None:
    """A call that is blocked after its body ``has_run`` can also be given its value."""
    words, classes = _WORDS[kind], (*_CLASSES[kind], Resolve) if kind == "blocked" and has_run else _CLASSES[kind]
    if not isinstance(answer, classes) and not (isinstance(answer, str) and answer in words):
        choices = [*map(repr, words[:2]), *(f"a {each.__name__}" for each in classes)]
        raise WrongAnswerError(
            f"{answer!r:.100} does not answer {pending_id!r}, which is of kind {kind!r}; "
            f"give {', '.join(choices[:-1])} or {choices[-1]}",
            pending_id,
        )


def check_value(pending_id: str, value: Any, definition: ToolDefinition | None, schema: Any) -> None:
    """Check the value of a `Resolve` by its tool, or else by its tool's output schema. With neither, it passes."""
    if definition is not None:
        violations = value_violations(definition, value)
    else:
        violations = [] if schema is None else Validator(FullSchema(schema)).violations(value, "value")
    if violations:
        message = f"the value that resolves {pending_id!r} is not one of its tool's: {'; '.join(violations)}"
        raise WrongAnswerError(message, pending_id)


def is_answer(answer: object) -> bool:
    return isinstance(answer, (Reject, Resolve)) or (isinstance(answer, str) and answer in _WORDS["blocked"])


def is_refusal(answer: StandingAnswer | None) -> bool:
    return isinstance(answer, Reject) or answer in ("rejected", "fail")


def word_for(answer: StandingAnswer) -> str:
    """What the log says of an answer, which is never a value or a message."""
    return answer if isinstance(answer, str) else "rejected" if isinstance(answer, Reject) else "resolved"


def answer_to_json(answer: object) -> Any:
    """Spell an answer in JSON. Anything else is left as it is, for whoever checks answers to refuse."""
    if isinstance(answer, Reject):
        return {"reject": answer.message}
    if isinstance(answer, Resolve):
        return {"resolve": answer.value}
    return str.__str__(answer) if isinstance(answer, str) else answer


def answer_from_json(data: object) -> Any:
    """Read what `answer_to_json` wrote. Data of any other shape raises `WrongAnswerError`."""
    match data:
        case str():
            return data
        case {"reject": str(message), **others} if not others:
            return Reject(message)
        case {"resolve": value, **others} if not others:
            return Resolve(value)
    raise WrongAnswerError(f"{data!r:.100} is not an answer")


def answer_to_bytes(answer: StandingAnswer) -> bytes | None:
    """An answer as a store keeps it. Answers that are the same have the same bytes, and an expiry has none."""
    return None if answer == "expired" else json.dumps(answer_to_json(answer), sort_keys=True).encode()


def answer_from_bytes(data: bytes | None) -> Any:
    return "expired" if data is None else answer_from_json(json.loads(data))
