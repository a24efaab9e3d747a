"""A user's message that a browser sends again, as after a crash, a double click or "regenerate".

Nobody has saved the model's reply, so the model is asked again and knows nothing of what its calls have done. But the
message has an id. So the turns that answer it are numbered under that id, by try and by step, and a new try first reads
those of the earlier ones. If any call of theirs may have had an effect, the model's first calls are answered with a
list of those, and do not run. Nor does a later call that is the same as one on the list, until it has been told so.
"""

import itertools
import json
from collections.abc import Sequence

from pydantic_ai.messages import ModelMessage, ModelResponse, UserPromptPart

from ... import Scope, ToolCall, ToolExecutionResult
from .._conversation import digest

_TRIED_BEFORE = (
    "This call did not run. The user's message was sent before, and these calls were made for it then:\n{}\n"
    "Make this call again only if it is still needed."
)
_MAX_CHARS = 2000  # Of each earlier call's arguments, and of its result.


class Request:
    """``name`` begins the ids of its turns."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._try = self._step = 0
        self._earlier: list[str] = []
        self._untold: set[str] = set()

    @classmethod
    def of(cls, messages: Sequence[ModelMessage], conversation_id: str | None, run_id: str | None) -> "Request | None":
        """``None`` unless this run began with a message from a UI adapter."""
        for message in reversed(messages):
            if isinstance(message, ModelResponse) and message.run_id != run_id:
                return None
            message_id = (message.metadata or {}).get("__pydantic_ai__", {}).get("ui_message_id")
            said = [part.content for part in message.parts if isinstance(part, UserPromptPart)]
            if message_id is not None and said:
                return cls(f"pydantic-ai/{conversation_id}/{digest([message_id, str(said)])[:24]}")
        return None

    @property
    def turn_id(self) -> str:
        return f"{self._name}/{self._try}-{self._step}"

    def note_turn(self) -> None:
        """Call this when the turn of ``turn_id`` has left a record."""
        self._step += 1

    async def read_earlier_tries(self, scope: Scope) -> None:
        """This ends those of their turns that are open. Await it on the scope's loop."""
        for self._try in itertools.count(1):
            for step in itertools.count():
                try:
                    batch = await scope.abort_run(f"{self._name}/{self._try}-{step}/1")
                except LookupError:
                    break
                for call, result in zip(batch.calls, batch.results, strict=True):
                    self._add(scope, call, result)
            if step == 0:
                return

    def refusal(self, call: ToolCall, *, is_in_first_turn: bool) -> str | None:
        """What to tell the model in place of running the call."""
        is_repeat = _key(call) in self._untold
        self._untold.discard(_key(call))
        is_refused = is_repeat or (is_in_first_turn and bool(self._earlier))
        return _TRIED_BEFORE.format("\n".join(self._earlier)) if is_refused else None

    def _add(self, scope: Scope, call: ToolCall, result: ToolExecutionResult) -> None:
        definition, info = scope.get(call.name), result.error and result.error.info
        if (info and info.code == "ABORTED_BEFORE_DISPATCH") or (definition and definition.read_only):
            return
        shown = json.dumps(definition.mask(call.arguments), default=str) if definition else "..."
        self._earlier.append(f"- {call.name}({shown[:_MAX_CHARS]}): {result.text[:_MAX_CHARS]}")
        self._untold.add(_key(call))


def _key(call: ToolCall) -> str:
    return digest([call.name, call.arguments])
