"""What the kit saw of one run, from outside the scheduler."""

import math
from collections.abc import Iterable

import attrs
import trio

from .. import AbortSignal, ToolExecution, ToolExecutionMode, ToolExecutionResult, ToolExecutionToken
from .loop import is_cancelled

PRE_EXECUTE = "tools/pre-execute"
APPROVER = "approver"
GUARD = "guard"
WRAPPER = "tools/execute"
BODY = "body"
PROJECT = "project_content"
POST_EXECUTE = "tools/post-execute"
FINALIZE = "finalize_content"
RESULT = "tools/result"
LOG_LISTENER = "tools/ptc-dispatch-log"

ADMIT = (PRE_EXECUTE, APPROVER, GUARD)
RUN = (*ADMIT, WRAPPER, BODY)
COMMIT = (PROJECT, POST_EXECUTE, FINALIZE, RESULT)


@attrs.define(eq=False)
class Span:
    """One stay of a call in user code. ``start`` and ``end`` count events, so no two are equal."""

    stage: str
    start: int
    doomed_at_start: bool
    end: float = math.inf
    doomed_at_end: bool = False
    ended_at: float = math.inf  # On the clock; not kept for a thread.
    outcome: object = None  # What it returned or raised.
    signal: AbortSignal | None = None  # A body's.
    probe: trio.CancelScope | None = None  # Round an async body.
    in_thread: bool = False

    @property
    def is_open(self) -> bool:
        return self.end == math.inf


@attrs.define(eq=False)
class BatchTrace:
    """A batch, or the sub-calls of the program that ``program`` runs."""

    cap: int
    ordered: bool
    parent: ToolExecutionToken | None
    stop_on_error: bool = False
    signal: AbortSignal | None = None
    program: "CallTrace | None" = None
    opened_at: float = attrs.Factory(trio.current_time)
    probe: trio.CancelScope = attrs.Factory(trio.CancelScope)
    calls: dict[str, "CallTrace"] = attrs.Factory(dict)
    block_raised: bool = False
    cancelled_with_calls_open: bool = False
    left: float = math.inf
    returned: list[ToolExecutionResult] | None = None  # Set if it ended without an exception.

    def is_doomed(self) -> bool:
        """Whether its caller has asked for an abort, whatever the scheduler has made of that."""
        if self.program is not None:
            return self.program.is_doomed()
        return self.block_raised or (self.signal is not None and self.signal.aborted) or is_cancelled(self.probe)

    def in_order(self) -> list["CallTrace"]:
        return sorted(self.calls.values(), key=lambda call: call.index)


@attrs.define(eq=False)
class CallTrace:
    """``mode`` is ``None`` if it changed while the call waited, so that no rule can rest on it."""

    batch: BatchTrace
    index: int
    call_id: str
    name: str
    mode: ToolExecutionMode | None
    has_hooks: bool  # Whether its tool is one that the kit has wrapped.
    signal: AbortSignal | None = None
    execution: ToolExecution | None = None
    spans: list[Span] = attrs.Factory(list)
    results: list[ToolExecutionResult] = attrs.Factory(list)
    was_doomed: bool = False
    aborted_unasked: bool = False  # The scheduler aborted it, and no caller had asked for that.
    kept_waiting_at: float | None = None  # When it could have started, and nothing else was left to do.

    def is_doomed(self) -> bool:
        self.was_doomed = self.was_doomed or (self.signal is not None and self.signal.aborted) or self.batch.is_doomed()
        return self.was_doomed

    def of(self, *stages: str) -> list[Span]:
        return [span for span in self.spans if span.stage in stages]

    def is_in(self, *stages: str) -> bool:
        return any(span.is_open for span in self.of(*stages))

    def extent(self, stages: Iterable[str]) -> tuple[float, float] | None:
        spans = self.of(*stages)
        return (spans[0].start, max(span.end for span in spans)) if spans else None

    @property
    def started(self) -> float:
        """When it entered policy."""
        return next((span.start for span in self.of(*RUN)), math.inf)

    @property
    def committed(self) -> float:
        return next((span.start for span in self.of(RESULT)), math.inf)

    @property
    def is_exclusive(self) -> bool:
        if self.mode is None:
            return False
        writes = self.mode.claims is not None and bool(self.mode.claims.writes)
        return self.mode.kind == "exclusive" or (writes and self.batch.stop_on_error)

    def __str__(self) -> str:
        return f"{self.name} ({self.call_id})"


def code_of(result: ToolExecutionResult) -> str | None:
    return None if result.error is None or result.error.info is None else result.error.info.code
