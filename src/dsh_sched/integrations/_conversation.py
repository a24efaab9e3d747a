"""Which durable run a framework's turn is.

A turn's own id is made of what the framework has stored. That is not always enough to find its run again: a fork of a
LangGraph thread has another checkpoint, and a history that came back from a browser has lost its ids. Nor can an id
say that the user has moved on, or that a record once existed. So each conversation of an agent has a note in the
store, which lists its open turns. The note holds only ids, and goes when the last of them ends.

A note is a record whose last entry counts: ``{"version": 1, "turns": [...]}``, with the fields of `OpenTurn`.
"""

import contextlib
import hashlib
import json
from collections.abc import Callable, Sequence

import attrs

from .. import RunBusyError, Scope
from .._core.stores.holding import holding
from .._core.stores.index import store_scope
from ..store import RunHold, StoreError
from ._frameworks import in_thread

_VERSION = 1
_BUSY_SECONDS = 20  # Longer than the default lease, so that a dead holder is outlasted.


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def holding_note(scope: Scope, name: str, *, create: bool) -> contextlib.AbstractContextManager[RunHold | None]:
    """This blocks. Parallel branches and other workers hold a note only for a moment, and so are waited for."""
    assert scope.store is not None
    return holding(scope.store, store_scope("turns", scope.path), name, create=create, wait_seconds=_BUSY_SECONDS)


@attrs.frozen(kw_only=True)
class Identity:
    """What a framework can tell of a turn.

    The turn is noted under ``keys``, and is the same as a noted one
    that has any of ``sought``. A new turn ends the open turns of its ``lane`` that belong to another ``epoch``, since
    the conversation has gone on without them. ``was_paused`` says that the framework is resuming it, so it must be
    found. ``follows`` is the resumed turn that the model was answering when it made this one, where the framework
    would ask the model again each time that the same answer is sent.
    """

    turn_id: str
    conversation: str | None = None
    keys: Sequence[str] = ()
    sought: Sequence[str] = ()
    lane: str | None = None
    epoch: str | None = None
    was_paused: bool = False
    follows: str | None = None


@attrs.define(kw_only=True)
class OpenTurn:
    """``runs`` are the ids of the turn's runs that are known to be stored.

    ``first_asked`` has, by call, the pending ids with which that call first paused, and ``asked_again`` those that
    an approval has left unanswered as it named none. ``gated`` has the calls that a gate of the framework's has asked
    about, and whether each has been approved. A turn that was found under another id stays listed when it has ended,
    for the id ``ended_under`` alone, as the framework may yet repeat its last step.
    """

    turn_id: str
    keys: list[str] = attrs.Factory(list)
    lane: str | None = None
    epoch: str | None = None
    runs: list[str] = attrs.Factory(list)
    first_asked: dict[str, list[str]] = attrs.Factory(dict)
    asked_again: list[str] = attrs.Factory(list)
    gated: dict[str, bool] = attrs.Factory(dict)
    ended_under: str | None = None


def lost_turn(run_id: str) -> LookupError:
    return LookupError(
        f"the record of run {run_id!r} cannot be found, so its calls may have run, and none was started now. A turn "
        "is resumed with the store, the agent's name and the conversation's id that it began with, and before its run "
        "is discarded"
    )


class TurnNote:
    """One turn's entry in the note of its conversation. Its coroutines are awaited on the scope's loop."""

    def __init__(self, scope: Scope, identity: Identity) -> None:
        self.identity = identity
        self.entry = OpenTurn(turn_id=identity.turn_id)
        self.was_noted = False
        self._scope = scope
        self._stored: dict[str, object] | None = None

    async def find(self) -> None:
        """Set ``entry``. Raises `RuntimeError` for a turn that could repeat the calls of another."""
        identity = self.identity
        turns = await self._edit(None)
        found = next((turn for turn in reversed(turns) if self._is_this(turn)), None)
        if found is not None:
            self.entry, self.was_noted, self._stored = found, True, attrs.asdict(found)
        elif not identity.was_paused:
            if identity.follows is not None:
                await self._take_sequel(identity.follows)
            await self._end_others(turns)
        self.entry.keys = list(dict.fromkeys([*self.entry.keys, *identity.keys]))
        self.entry.lane, self.entry.epoch = identity.lane, identity.epoch

    async def save(self) -> None:
        state = attrs.asdict(self.entry)
        if state != self._stored:
            await self._edit(lambda turns: [*self._without(turns, [self.entry]), self.entry])
            self._stored = state

    async def end(self) -> None:
        """If another worker has the note just now, the entry stays until the next turn, which does no harm."""
        with contextlib.suppress(RunBusyError):
            if self.entry.turn_id != self.identity.turn_id:
                self.entry.ended_under = self.identity.turn_id
                await self.save()
            elif self._stored is not None:
                await self._edit(lambda turns: self._without(turns, [self.entry]))
                self._stored = None

    def _is_this(self, turn: OpenTurn) -> bool:
        if turn.ended_under not in (None, self.identity.turn_id):
            return False
        return any(key in turn.keys for key in self.identity.sought)

    async def _take_sequel(self, turn_id: str) -> None:
        """An empty run marks that a turn's results have led to more calls. Only one request can make it."""
        async with self._scope.open_batch(run_id=f"{turn_id}/sequel") as batch:
            is_first = batch.record is not None and batch.record.takes_more
        if not is_first:
            raise RuntimeError(
                "this answer was sent before, and the model went on from it with calls that may have run. Its new "
                "calls were not started, as they could repeat those. Go on from the conversation's latest state"
            )

    async def _end_others(self, turns: list[OpenTurn]) -> None:
        ended = []
        for turn in turns:
            if turn.lane == self.identity.lane and turn.epoch != self.identity.epoch:
                with contextlib.suppress(RunBusyError):  # Another request is still at work on it.
                    for run_id in () if turn.ended_under else turn.runs[-1:]:
                        with contextlib.suppress(LookupError):
                            await self._scope.abort_run(run_id)
                    ended.append(turn)
        if ended:
            await self._edit(lambda turns: self._without(turns, ended))

    @staticmethod
    def _without(turns: list[OpenTurn], unwanted: list[OpenTurn]) -> list[OpenTurn]:
        return [turn for turn in turns if all(turn.turn_id != other.turn_id for other in unwanted)]

    async def _edit(self, change: Callable[[list[OpenTurn]], list[OpenTurn]] | None) -> list[OpenTurn]:
        """The conversation's turns, after ``change``."""
        if self.identity.conversation is None:
            return []

        def edit() -> list[OpenTurn]:
            with holding_note(self._scope, digest(self.identity.conversation), create=change is not None) as hold:
                if hold is None:
                    return []
                turns = _read(hold.entries[-1]) if hold.entries else []
                if change is not None and (turns := change(turns)):
                    note = {"version": _VERSION, "turns": [attrs.asdict(turn) for turn in turns]}
                    hold.append([json.dumps(note).encode()])
                elif change is not None:
                    hold.delete()
                return turns

        return await in_thread(edit)


async def end_abandoned_turns(scope: Scope, conversation: str, lane: str | None, epoch: str | None) -> None:
    """For a new message of the user's, to which the model may reply with no call at all."""
    with contextlib.suppress(RunBusyError):  # The next turn tries again.
        await TurnNote(scope, Identity(turn_id="", conversation=conversation, lane=lane, epoch=epoch)).find()


def _read(data: bytes) -> list[OpenTurn]:
    note = json.loads(data)
    if note["version"] > _VERSION:
        raise StoreError("this conversation was paused by a newer release of dsh-sched; upgrade to go on with it")
    return [OpenTurn(**turn) for turn in note["turns"]]
