"""One reply of the model. Each provider's subclass knows its shapes, and does no I/O.

A call is *released* when it is put in ``requests``. From then on it may run, so it must be answered, and neither its
name nor its arguments may change. A whole reply releases all its calls at once. A stream is fed event by event, which
releases nothing; `Reply.release_early` takes the calls that no later event can change, and `Reply.release_rest` those
that are left at the end.
"""

import abc
import json
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

from .. import Scope, ToolCall, ToolExecutionResult, UserMessage
from ._arguments import AmbiguousError, canonical, parse
from ._names import real_name, wire_name
from ._slips import Corrector
from ._wire import Json, expect, sendable

_A = TypeVar("_A")
Answered: TypeAlias = Sequence[tuple[Json, ToolExecutionResult]]

CUT_OFF = "the reply was cut off before they were complete"
FILTERED = "the reply was cut off by a content filter, so this call did not run"


class Reply(abc.ABC, Generic[_A]):
    id_key: ClassVar[str]

    def __init__(self, scope: Scope) -> None:
        self.finished = False
        self.stop_reason: str | None = None
        # In order, each with the part of the assistant message that holds its id.
        self.requests: list[tuple[Json, ToolCall]] = []
        self._scope = scope
        self._correctors: dict[str, Corrector] = {}
        self._seen: set[tuple[object, ...]] = set()

    @abc.abstractmethod
    def read(self, message: Any) -> None:
        """Take a whole reply."""

    @abc.abstractmethod
    def feed(self, event: Json) -> None: ...

    @abc.abstractmethod
    def release_early(self, with_effects: bool) -> None:
        """Without ``with_effects``, only up to the first call that is not ``read_only``."""

    @abc.abstractmethod
    def release_rest(self) -> None:
        """If the reply is not finished, only the calls that arrived whole."""

    @property
    @abc.abstractmethod
    def is_withdrawn(self) -> bool:
        """Whether the reply ended in a way that says that none of its calls is to run."""

    @abc.abstractmethod
    def assistant(self) -> _A:
        """What has arrived, less all that a request may not hold."""

    @abc.abstractmethod
    def answers(self, answered: Answered, contexts: Sequence[UserMessage]) -> list[Json]: ...

    def is_read_only(self, name: object) -> bool:
        definition = self._scope.get(real_name(self._scope, str(name)))
        return definition is not None and definition.read_only

    def takes_arguments(self, name: str) -> bool:
        """Whether ``{}`` could be a placeholder for this tool's arguments."""
        definition = self._scope.get(real_name(self._scope, name))
        if definition is None:
            return False
        parameters = definition.parameters
        return bool(parameters.get("properties")) or parameters.get("additionalProperties") is not False

    def is_repeat(self, call_id: object, name: object, text: str) -> bool:
        """Whether the stream has sent this very call before. Each call is asked about once."""
        key = (str(call_id), str(name), canonical(text))
        repeated = bool(call_id) and key in self._seen
        self._seen.add(key)
        return repeated

    def release(self, part: Json, holder: Json, text: str, problem: str | None) -> None:
        """``holder`` is the dict in ``part`` that has the name. With a ``problem``, the call is only answered."""
        call_id = expect(part.get(self.id_key) or "", str, f"a tool call's {self.id_key}")
        written = expect(holder.get("name"), str, "a tool call's name")
        holder["name"] = wire_name(written)  # A name that the model made up may be one that a request cannot hold.
        name = real_name(self._scope, written)
        call = ToolCall.malformed(call_id, name, problem) if problem else self._call(call_id, name, text)
        self.requests.append((part, call))

    def _call(self, call_id: str, name: str, text: str) -> ToolCall:
        try:
            return ToolCall(call_id, name, self._corrected(name, _arguments_in(text)))
        except AmbiguousError as error:
            return ToolCall.malformed(call_id, name, str(error))
        except ValueError:
            return ToolCall.from_json(call_id, name, text)  # This keeps the text, for the log.

    def _corrected(self, name: str, arguments: Any) -> Any:
        definition = self._scope.get(name)
        if definition is None:
            return arguments
        if name not in self._correctors:
            self._correctors[name] = Corrector(definition.parameters)
        return self._correctors[name].corrected(arguments)


def _arguments_in(text: str) -> Any:
    arguments = parse(text) if text.strip() else None
    if isinstance(arguments, str) and arguments.lstrip().startswith("{"):  # The whole was encoded twice.
        try:
            return parse(arguments)
        except ValueError:
            return arguments
    return {} if arguments is None else arguments


def history_object(text: str) -> Json:
    """The arguments for the history, where servers take nothing but a JSON object."""
    try:
        arguments = ToolCall("", "", _arguments_in(text)).snapshot().arguments
    except ValueError:
        return {}
    return sendable(arguments) if isinstance(arguments, dict) else {}


def history_text(text: str) -> str:
    """The same as text. The model's own is kept if it is sound, so that a server's prompt cache still fits."""
    arguments = history_object(text)
    try:
        if json.loads(text) == arguments:
            return text
    except (ValueError, RecursionError):
        pass
    return json.dumps(arguments, ensure_ascii=False)
