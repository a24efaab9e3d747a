"""A program in a durable run: what earlier attempts left in the run's record, and what this one adds.

Beside the entries of `recording`, in which a reply that succeeded has no value as the run holds that, there are

    ["base", text]        first, in a session: the state of the session that the program began on
    ["ended", outcome]    last, if the program's end has consequences before its own call has an outcome

The end aborts the calls that the program left open. Were it replayed after that, a program that had run out of
time might see those aborts, and answer them by trying again. The end also adds the program to its session.
"""

from collections.abc import Callable
from typing import Any

from ..durable.programs import ProgramRecord
from ..stores.interface import StoreError
from ..values.json import to_text
from ..values.results import ToolExecutionResult
from .deployment import FILE_ACCESS, CannotReplay, Deployment, why_not_replayed
from .frames import Failed
from .outcome import Outcome
from .recording import Entry, Recording, is_entry

SUSPENDED = Failed("suspended", "")
STOPPED = Failed("worker-exit", "Its caller stopped it.")
_MAX_CALLS_LISTED = 200


class DurableProgram:
    """Raises `StoreError` if the program's entries are damaged."""

    def __init__(self, call_id: str, record: ProgramRecord) -> None:
        self.record = record
        self.base: str | None = None
        self.outcome: Outcome | None = None
        self.entries: list[Entry] = []
        self.results: dict[int, ToolExecutionResult] = {}  # Of the sub-calls that have committed, by number.
        self.deployment: Deployment | None = None  # Of the last attempt.
        self._call_id = call_id
        try:
            for entry in record.past:
                self._read(entry)
        except (ValueError, LookupError, TypeError):
            raise StoreError(f"the record of run {record.run.run_id!r} is damaged, in a program's entries") from None

    def access_or(self, todays: str) -> str:
        """The access to files that a replay must be told of. Each access is a call, which today's policy judges."""
        return str((self.deployment or {}).get(FILE_ACCESS, todays))

    def recording(self, deployment: Deployment, also: Callable[[Entry], None] | None = None) -> Recording:
        unannounced = [("attempt", deployment)]  # An attempt that cannot replay the record adds nothing to it.

        def append(entry: Entry) -> None:
            if unannounced:
                append(unannounced.pop())
            self.record.append(entry[:2] if entry[0] == "reply" and entry[2] else entry)
            if also is not None:
                also(entry)

        return Recording(self.entries, append)

    def begin_on(self, base: str) -> None:
        if self.base is None:
            self.base = base
            self.record.append(["base", base])

    def judge_failed_replay(self, failure: Failed, deployment: Deployment) -> Failed:
        """The replay has ended short of its recorded calls. Raises `CannotReplay` if another worker may do better."""
        if failure.kind == "diverged" and deployment == self.deployment:
            return failure
        raise CannotReplay(f"it {why_not_replayed(failure, self.deployment, deployment)}")

    def end(self, outcome: Outcome) -> None:
        if self.outcome is None:
            self.outcome = outcome
            self.record.append(["ended", outcome.to_json()])

    async def store_end(self, outcome: Outcome) -> Outcome:
        """Wait until the end is on the disk. If the store has failed, the program counts as suspended."""
        self.end(outcome)
        cancellation = await self.record.run.flush()
        if cancellation is not None:
            raise cancellation
        return outcome if self.record.run.error is None else Outcome(SUSPENDED)

    def calls_that_ran(self) -> str:
        lines = []
        for number in (entry[1] for entry in self.entries if entry[0] == "call"):
            if self.record.has_started(number):
                name, arguments = self.record.shown_call(number)
                lines.append(f"- {self._call_id}:ptc:{number} {name} {to_text(arguments):.200}: {self._fate(number)}")
        if len(lines) > _MAX_CALLS_LISTED:
            half = _MAX_CALLS_LISTED // 2
            lines[half:-half] = [f"- and {len(lines) - 2 * half:,} more"]
        return "\n".join(["These of its calls did run, and stand:", *lines]) if lines else "None of its calls had run."

    def _fate(self, number: int) -> str:
        if number not in self.results:
            return "started, and may have had its effect"
        return "failed" if self.results[number].is_error else "succeeded"

    def _read(self, entry: Any) -> None:
        match entry:
            case ["base", str(base)]:
                self.base = base
            case ["ended", data]:
                self.outcome = Outcome.from_json(data)
            case ["reply", int(number)]:
                self.entries.append(("reply", number, True, self.results[number].value))
            case _ if is_entry(entry):
                self.entries.append(entry)
                if entry[0] == "attempt":
                    self.deployment = entry[1]
                result = self.record.committed(entry[1]) if entry[0] == "call" else None
                if result is not None:
                    self.results[entry[1]] = result
            case _:
                raise ValueError(entry)
