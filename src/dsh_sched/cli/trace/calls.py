"""What a log says of a call: its phases, its questions, its result and its sub-calls."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import attrs

from dsh_sched import ToolResult

PhaseKind = Literal["queued", "policy", "approval", "running", "commit", "suspended", "unknown", "interrupted"]
Progress = Literal["not started", "in approval", "refused", "started"]


class Phase(NamedTuple):
    kind: PhaseKind
    start: float
    end: float


@attrs.define(eq=False)
class LoggedBatch:
    """``path`` has the names of the batch's agent and those above it, or is ``None`` if the log has only the last."""

    agent: str | None
    path: tuple[str, ...] | None
    began_at: float
    aborted_at: float | None = None
    run_id: str | None = None
    resumed: bool = False
    resumptions: int = 0

    @property
    def names(self) -> tuple[str, ...]:
        """As much of the path as the log has."""
        return self.path or (() if self.agent is None else (self.agent,))

    @property
    def agent_label(self) -> str | None:
        return "/".join(self.names) if self.names else None


@attrs.define
class Question:
    """A pending item of a durable run, and its answer if the log has one.

    A question with no ``pending_id`` is from a log that names no items. Such a log tells only when the run was
    resumed, so that is its ``answered_at``.
    """

    pending_id: str | None
    kind: str
    asked_at: float
    reason: str | None = None
    expires_at: float | None = None
    answer: str | None = None
    by: str | None = None
    answered_at: float | None = None


@attrs.define(eq=False)
class LoggedCall:
    """What the log says of one call.

    ``order`` sorts it among its siblings. ``progress`` is how far it got: only a call that has "started" may have
    had effects, by the rules of repair. A call of a durable run may pass through several processes, under one ``key``.
    ``files`` are their logs, ``later_uids`` their names for it, and ``gaps`` the times in which none had it.
    """

    uid: str
    call_id: str
    name: str
    batch: LoggedBatch
    order: tuple[float, int, str]
    phases: list[Phase]
    is_sub_call: bool
    files: list[str]
    parent_uid: str | None = None
    key: Any = None
    progress: Progress = "not started"
    is_continued: bool = False
    repaired: bool = False
    arguments: Any = None
    mode: str | None = None
    waited_for: str | None = None
    approval: str | None = None
    questions: list[Question] = attrs.Factory(list)
    result: ToolResult | None = None
    code: str | None = None
    reason: str | None = None
    sub_calls: "list[LoggedCall]" = attrs.Factory(list)
    later_uids: list[str] = attrs.Factory(list)
    gaps: list[tuple[float, float]] = attrs.Factory(list)

    @property
    def start(self) -> float:
        return self.phases[0].start

    @property
    def end(self) -> float:
        return self.phases[-1].end

    @property
    def spans(self) -> list[tuple[float, float]]:
        edges = [self.start, *(edge for gap in self.gaps for edge in gap), self.end]
        return list(zip(edges[::2], edges[1::2], strict=True))

    def seconds(self) -> dict[PhaseKind, float]:
        """The time in each kind of phase that the call went through."""
        spent: dict[PhaseKind, float] = {}
        for kind, start, end in self.phases:
            spent[kind] = spent.get(kind, 0.0) + end - start
        return spent

    @property
    def status(self) -> str:
        if self.result is None:
            return "no result"
        return self.code or ("error" if self.result.is_error else "ok")

    @property
    def suspended(self) -> bool:
        return self.code == "SUSPENDED"

    @property
    def failed(self) -> bool:
        return self.result is not None and self.result.is_error and not self.suspended

    @property
    def is_final(self) -> bool:
        """Whether the runtime gave the call its result, so that no resumption takes it up again."""
        return self.result is not None and not self.suspended and not self.repaired

    @property
    def is_in_doubt(self) -> bool:
        """Whether the call may have had effects, and the log has no outcome of it."""
        is_asked = any(question.kind == "unknown" and question.answer is None for question in self.questions)
        attempts = [phase.kind for phase in self.phases if phase.kind in ("running", "unknown")]
        return not self.is_final and (is_asked or attempts[-1:] == ["unknown"]) and not self.is_continued

    @property
    def open_state(self) -> str | None:
        """In a few words, where a call with no result stands."""
        if self.result is not None:
            return None
        return "continued" if self.is_continued else self.progress

    @property
    def code_run(self) -> str | None:
        """The program, if this is one, with its lines ending where Python ends them."""
        match self.name, self.arguments:
            case "run_code", {"code": str(code)}:
                return code.replace("\r\n", "\n").replace("\r", "\n")
        return None

    def note(self, question: Question) -> None:
        """Add a question, or add its answer. A resumption mentions again each item that the call still waits on."""
        last = self.questions[-1] if self.questions else None
        if last is None or last.answer is not None or last.kind != question.kind:
            self.questions.append(question)
        elif last.pending_id is None or last.pending_id == question.pending_id:
            last.pending_id = question.pending_id
            last.reason, last.expires_at = last.reason or question.reason, last.expires_at or question.expires_at
            last.answer, last.by, last.answered_at = question.answer, question.by, question.answered_at
        else:
            self.questions.append(question)

    def advance(self, time: float, kind: PhaseKind | None = None) -> None:
        """End the current phase at this time, and begin one of ``kind``, if given."""
        current = self.phases[-1]
        time = max(time, current.start)
        self.phases[-1] = current._replace(end=time)
        if kind is not None:
            self.phases.append(Phase(kind, time, time))


def walk(calls: Iterable[LoggedCall]) -> Iterator[tuple[LoggedCall, int]]:
    """Each call and its depth, in the order of submission, with sub-calls under their parent."""
    stack = [(call, 0) for call in _last_first(calls)]
    while stack:
        call, depth = stack.pop()
        yield call, depth
        stack += [(sub_call, depth + 1) for sub_call in _last_first(call.sub_calls)]


def _last_first(calls: Iterable[LoggedCall]) -> list[LoggedCall]:
    return sorted(calls, key=lambda call: call.order, reverse=True)
