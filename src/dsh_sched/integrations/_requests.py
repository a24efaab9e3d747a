"""A user's message that is sent again, as after a crash, a double click or "regenerate".

Nobody has saved the model's reply, so the model is asked again and knows nothing of what its calls have done. But a
message can be known again by its id, or by its words and its place in a conversation. So a note under that name lists
the turns that answer it, each before its first call that may have an effect, and a new *try* first reads those. If any
call of theirs may have run, the calls of its own first such turn are answered with a list of those, and do not run. Nor
does a later call that is the same as one on the list, until it has been told so. Calls that only read always run.

Two users who start from one history and say the same words look alike. So the list has arguments and results only where
the message has an id.
"""

import asyncio
import itertools
import json

from .. import RunBusyError, Scope, ToolCall, ToolExecutionResult
from ._conversation import digest, holding_note
from ._frameworks import in_thread, on_loop
from ._turn import Turn

_TRIED_BEFORE = (
    "This call did not run. The user's message was sent before, and these calls were made for it then:\n{}\n"
    "Make this call again only if it is still needed."
)
_MAX_CHARS = 2000  # Of each earlier call's arguments, and of its result.


class Request:
    """One try at answering a message. ``name`` is any JSON by which the message is known."""

    def __init__(self, name: object, *, has_id: bool) -> None:
        self._name = digest(["request", name])
        self._has_id = has_id
        self._lock = asyncio.Lock()
        self._first_turn: str | None = None
        self._turn_ids: list[str] = []  # The note, as this try last saw it.
        self._earlier: list[str] = []
        self._untold: set[str] = set()

    async def refusal(self, turn: Turn, call: ToolCall) -> str | None:
        """What to tell the model in place of running the call. Raises `RunBusyError` if another try is at work."""
        if turn.note is None or _has_no_effect(turn.scope, call):
            return None
        turn_id = turn.note.identity.turn_id
        return await on_loop(turn.loop, lambda: self._refusal(turn, turn_id, call))

    async def _refusal(self, turn: Turn, turn_id: str, call: ToolCall) -> str | None:
        async with self._lock:
            if self._first_turn is None:
                self._turn_ids = await in_thread(lambda: self._read(turn.scope))
                for earlier_id in self._turn_ids:
                    await self._end_earlier_turn(turn, earlier_id)
                self._first_turn = turn_id
            if _key(call) in self._untold or (self._earlier and turn_id == self._first_turn):
                self._untold.discard(_key(call))
                return _TRIED_BEFORE.format("\n".join(self._earlier))
            if turn_id not in self._turn_ids:
                await in_thread(lambda: self._append(turn.scope, turn_id))
            return None

    def _read(self, scope: Scope) -> list[str]:
        with holding_note(scope, self._name, create=False) as hold:
            return [] if hold is None else [entry.decode() for entry in hold.entries]

    def _append(self, scope: Scope, turn_id: str) -> None:
        with holding_note(scope, self._name, create=True) as hold:
            assert hold is not None
            if len(hold.entries) > len(self._turn_ids):
                raise RunBusyError("this message was sent twice, and the other request is making its calls")
            hold.append([turn_id.encode()])
            self._turn_ids.append(turn_id)

    async def _end_earlier_turn(self, turn: Turn, turn_id: str) -> None:
        for number in itertools.count(1):
            try:
                batch = await turn.scope.abort_run(turn.run_id(turn_id, number))
            except LookupError:  # If this is its first run, it has been discarded, or is just about to begin.
                self._earlier += ["- perhaps some calls of which there is no record"] if number == 1 else []
                return
            for call, result in zip(batch.calls, batch.results, strict=True):
                self._add(turn.scope, call, result)

    def _add(self, scope: Scope, call: ToolCall, result: ToolExecutionResult) -> None:
        definition, info = scope.get(call.name), result.error and result.error.info
        if (definition is not None and definition.read_only) or (info and info.code == "ABORTED_BEFORE_DISPATCH"):
            return
        if self._has_id:
            shown = json.dumps(definition.mask(call.arguments), default=str) if definition else "..."
            self._earlier.append(f"- {call.name}({shown[:_MAX_CHARS]}): {result.text[:_MAX_CHARS]}")
        else:
            self._earlier.append(f"- {call.name}, which {'may have run' if result.is_error else 'succeeded'}")
        self._untold.add(_key(call))


def _has_no_effect(scope: Scope, call: ToolCall) -> bool:
    definition = scope.get(call.name)
    return definition is None or definition.read_only


def _key(call: ToolCall) -> str:
    return digest([call.name, call.arguments])
