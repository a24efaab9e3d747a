"""A program's part of a durable run."""

from typing import Any

from ..pipeline.call import Call
from ..pipeline.outcomes import Blocked, Parked, Parking
from ..values.results import ToolExecutionResult
from .calls import RecordedCall, record_call
from .fingerprints import is_same_call
from .history import CallPast
from .results import result_of


class ProgramRecord:
    """For one attempt at one ``run_code`` call. ``past`` is what earlier holders of the run appended for it."""

    def __init__(self, program: Call, record: RecordedCall) -> None:
        self.run = record.run
        self.has_waited = record.has_waited
        self._key = f"{record.key}.{program.attempts.count}"
        self.past: list[Any] = self.run.history.programs.get(self._key, [])

    @classmethod
    def of(cls, program: Call) -> "ProgramRecord | None":
        return cls(program, program.record) if isinstance(program.record, RecordedCall) else None

    def append(self, entry: Any) -> None:
        """Store JSON, in order with all else of the run. It is on the disk before any later body starts."""
        self.run.store({"type": "program", "key": self._key, "entry": entry})

    def committed(self, number: int) -> ToolExecutionResult | None:
        """A sub-call's result as policy left it, if its commit is on record. Such a call is not submitted again."""
        past = self.run.history.calls.get(f"{self._key}/{number}")
        return None if past is None else past.final_result()

    def has_started(self, number: int) -> bool:
        past = self.run.history.calls.get(f"{self._key}/{number}")
        return past is not None and (past.start is not None or self._has_succeeded(past))

    @staticmethod
    def _has_succeeded(past: CallPast) -> bool:
        """The start of a ``read_only`` call is not stored."""
        return past.ended is not None and not result_of(past.ended).is_error

    def shown_call(self, number: int) -> tuple[str, Any]:
        """A recorded sub-call's tool, and its arguments with secrets masked."""
        entry = self.run.history.calls[f"{self._key}/{number}"].entry
        return entry["name"], entry.get("shown", entry.get("arguments"))

    def attach(self, sub_call: Call, number: int) -> bool:
        """Make a sub-call durable, before it is added to its driver. False if the record has another in its place."""
        key = f"{self._key}/{number}"
        past = self.run.history.calls.get(key)
        if past is not None and (
            past.committed or not is_same_call(past.entry, sub_call.name, sub_call.arguments.given)
        ):
            return False
        record_call(self.run, sub_call, key, past)
        return True

    def suspension(self, cause: Exception | None = None) -> Parking:
        """What the program's body raises to park its call. The batch then raises ``cause``, if there is one."""
        return Parking(Parked(cause))

    def blocked(self, reason: str) -> Parking:
        """What the body raises on a worker that cannot take the program further. Its call stays pending."""
        return Parking(Parked(Blocked(reason)))
