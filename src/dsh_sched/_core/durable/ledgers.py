"""Matching the calls of a batch with the record: those of a run's own batch, and those of a resumable tool."""

from typing import Any

import attrs

from ..pipeline.call import Call
from ..pipeline.execution import ToolCall, snapshot_of
from ..scheduler.suspending import Match
from ..values.pending import Pending
from .calls import record_call
from .fingerprints import is_mended_call, is_same_call, recorded_arguments
from .history import CallPast
from .replay import BodyReplay
from .run import Run


class RunLedger:
    """The run's own batch has the same calls each time, in the same order. One that was cut off may have more.

    A provider's history has a new id for a blank or repeated one, and mends a call that was malformed. Such a call
    stands for the recorded one, and it is the recorded one that is answered.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self._count = 0
        self._checked = 0  # So many calls are known to be the recorded ones.
        self._mended: set[int] = set()  # The numbers of those among them that came mended, from 1.

    def recorded_calls(self) -> list[ToolCall]:
        """The calls as they were first given."""
        entries = (past.entry for past in self.run.history.batch)
        return [ToolCall(_given_id(entry), entry["name"], recorded_arguments(entry)) for entry in entries]

    def check_all(self, calls: list[tuple[ToolCall, Any]]) -> None:
        """Raise unless these, each with its snapshot, are the calls of the run. Nothing has been changed then."""
        for index, (call, snapshot) in enumerate(calls):
            self._check(index, call, snapshot)
        self._check_count(len(calls))
        self._checked = len(calls)

    def trust_recorded_calls(self) -> None:
        self._checked = len(self.run.history.batch)

    def match(self, call: ToolCall, snapshot: Any) -> Match:
        if self._count >= self._checked:
            self._check(self._count, call, snapshot)
        self._count += 1
        past = self._last_past()
        if past is not None and self._count in self._mended:
            arguments = recorded_arguments(past.entry)
            call, snapshot = ToolCall(call.call_id, past.entry["name"], arguments), snapshot_of(arguments)
        return _matched(call, snapshot, past)

    def attach(self, state: Call, given_id: str) -> None:
        more = {} if given_id == state.call_id else {"givenId": given_id}
        record_call(self.run, state, str(self._count - 1), self._last_past(), **more)

    def close(self) -> None:
        """The batch has all of its calls."""
        self._check_count(self._count)
        if not self.run.history.is_closed and not self.run.is_closing:
            self.run.note({"type": "closed"})

    def pending(self) -> list[Pending]:
        return self.run.pending()

    def is_aborted(self) -> bool:
        return self.run.history.is_aborted

    def _last_past(self) -> CallPast | None:
        recorded = self.run.history.batch
        return recorded[self._count - 1] if self._count <= len(recorded) else None

    def _check(self, index: int, call: ToolCall, snapshot: Any) -> None:
        recorded = self.run.history.batch
        if index >= len(recorded):
            if self.run.history.is_closed:
                raise self._other_calls(f"it has only {len(recorded)}")
        elif call.call_id not in (_given_id(recorded[index].entry), recorded[index].entry["callId"]):
            raise self._other_calls(f"call {index + 1} has another id")
        elif not is_same_call(recorded[index].entry, call.name, snapshot):
            if not is_mended_call(recorded[index].entry, call.name, snapshot):
                raise self._other_calls(f"call {index + 1} has another tool or other arguments")
            self._mended.add(index + 1)

    def _check_count(self, count: int) -> None:
        if count < len(self.run.history.batch):
            raise self._other_calls(f"it has {len(self.run.history.batch)}, not {count}")

    def _other_calls(self, detail: str) -> ValueError:
        advice = "To go on with it, call resume. Only a new batch needs a run_id of its own"
        return ValueError(f"run {self.run.run_id!r} exists, with other calls: {detail}. {advice}")


class NestedLedger:
    """A batch that a resumable tool makes, in the scope with this ``path``."""

    def __init__(self, replay: BodyReplay, path: tuple[str, ...]) -> None:
        self.run = replay.run
        self._replay = replay
        self._path = path

    def match(self, call: ToolCall, snapshot: Any) -> Match:
        self._matched = self._replay.match(self._path, call.name, snapshot)
        return _matched(call, snapshot, self._matched[1])

    def attach(self, state: Call, given_id: str) -> None:
        key, past, more = self._matched
        record_call(self.run, state, key, past, **more).follow(self._replay)

    def pending(self) -> list[Pending]:
        return []  # Its items are those of the run's own batch.

    def is_aborted(self) -> bool:
        return False


def _given_id(entry: dict[str, Any]) -> str:
    given_id: str = entry.get("givenId", entry["callId"])
    return given_id


def _matched(call: ToolCall, snapshot: Any, past: CallPast | None) -> Match:
    if past is None:
        return Match(call, snapshot, None)
    return Match(attrs.evolve(call, call_id=past.entry["callId"]), snapshot, past.final_result())
