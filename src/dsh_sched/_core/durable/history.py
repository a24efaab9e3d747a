"""The record of a run, and what follows from it. No I/O.

A record is a list of JSON objects that only grows, and every prefix of it is sound. Those of one write may be stored
together, a line each.

A call's ``key`` is its index in the batch. The calls of a program or of a resumable tool have the keys
``<attempt>/<number>``, where an *attempt* is ``<the key of that call>.<number of the attempt>``.

=============  ==============================================================================================
``run``        First. ``version``, ``nonce`` (for idempotency keys), ``ordered`` and ``stopOnError``
``upgraded``   A record of version 1 goes on in this ``version``, from this ``time``
``call``       ``key``, ``callId``, ``name``, ``arguments`` and ``tool``, a digest of the tool's schemas. Maybe
               ``givenId``, ``shown`` (the arguments with secrets masked), or for `replay` the ``agent`` and
               ``after``. In place of arguments it has ``unparsed``, or ``tooLarge`` if they would pass the limit
``closed``     The batch has all of its calls
``defaults``   The ``defaults`` that policy saw for the parameters that ``key`` leaves out, also as ``shown``
``deferred``   ``key`` waits under ``id`` for an approval of ``reason``
``approved``   A live approver has allowed ``key`` for ``reason``
``started``    The body of ``key`` is about to run. If no outcome follows, it is pending under ``id``, unless it is
               ``repeatable``. If it ``mayWait``, its idempotency key takes an answer from now on
``doubted``    ``key`` is no longer repeatable
``unstarted``  That start had no effect after all, or is to be made again
``returned``   The body of ``key`` gave this ``result``, and its wrappers were cut short. They get it on resuming
``waiting``    The body of ``key`` has raised `Wait`, for a value of this ``schema``. A ``result`` has its contexts
``blocked``    No holder so far could take ``key`` further, so it is pending under ``id``
``unblocked``  A holder is trying ``key`` again
``answer``     The ``answer`` to ``id``, given ``by`` someone at a ``time``. It may be ``"expired"``
``ended``      The ``result`` of ``key`` before its commit, and how that commit is to treat it
``committed``  The commit of ``key`` has run. It has a ``result`` if that is not the one of ``ended``
``program``    An ``entry`` of the program whose attempt is ``key``
``step``       An entry of the resumable tool whose attempt is ``key``, as `replay` describes
``aborted``    The run is to end for good
=============  ==============================================================================================

An entry that opens a question has its ``time``, and may have ``expiresAt`` and what is ``shown`` of it. Version 1 had
no times, and only the entries that an approval and an unknown outcome need.
"""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from ..values.errors import ToolFailure
from ..values.json import freeze
from ..values.pending import Pending, PendingKind
from ..values.results import ToolExecutionFailure, ToolExecutionResult
from ..values.striking import secrets_in
from .answers import Resolve, StandingAnswer, answer_from_json
from .records import check_version, damaged, lines_of
from .results import Entry, result_from_json, result_of

VERSION = 2
_PENDING_FIELDS = attrs.fields_dict(Pending).keys()
_MASKED = ToolFailure("an internal error occurred (its cause is in the run's record)")
_UNKNOWN = "its body started, and the run stopped before the outcome was stored"


@attrs.define(eq=False)
class Question:
    """Something about a call that can be answered once. While it ``is_needed``, the call cannot go on without that."""

    id: str
    kind: PendingKind
    past: "CallPast"
    entry: Entry  # The entry that opened it.
    is_needed: bool = True
    answer: StandingAnswer | None = None
    answer_entry: Entry | None = None

    @property
    def takes_an_answer(self) -> bool:
        """A job may answer before its `Wait` is raised, and a person may reject a call that is being tried again."""
        past = self.past
        if self.answer is not None or past.is_over:
            return False
        is_early = self is past.wait and past.start is not None and past.ended is None
        return is_early or self is past.block or self is past.open_question()


@attrs.define(eq=False)
class CallPast:
    """All that the record says of one call."""

    entry: Entry  # The ``call`` entry.
    parent: "CallPast | None" = None
    children: list["CallPast"] = attrs.Factory(list)
    last_attempt: int = 1  # The last attempt at its body that made a call or a step.
    defaults: Entry | None = None
    questions: list[Question] = attrs.Factory(list)
    approval: Question | None = None  # The latest.
    approved_reasons: tuple[str | None, ...] = ()
    start: Question | None = None  # The latest start of its body that stands.
    earlier_start: Question | None = None
    returned: Entry | None = None  # What came of that start, if its wrappers have yet to finish.
    wait: Question | None = None
    block: Question | None = None
    resolution: Resolve | None = None
    unheard: tuple[Question, ...] = ()  # These have been answered since the call last moved.
    ended: Entry | None = None
    committed: Entry | None = None
    is_over: bool = False  # Whether it has committed, or the call above it has ended.

    def open_question(self) -> Question | None:
        """The one question that the call waits for now."""
        if self.is_over:
            return None
        has_waited = self.wait is not None and (self.wait.is_needed or self.wait.answer is not None)
        in_turn = (self.block,) if self.ended else (self.block, self.approval, self.wait if has_waited else self.start)
        for question in in_turn:
            if question is not None and question.is_needed and question.answer is None:
                return question
        return None

    def final_result(self) -> ToolExecutionResult | None:
        if self.committed is None:
            return None
        return result_of(self.committed if "result" in self.committed else self.ended or {})

    def shown_arguments(self) -> Any:
        shown = self.entry.get("shown", self.entry.get("arguments"))
        return {**shown, **self.defaults["shown"]} if self.defaults and isinstance(shown, dict) else shown

    def secrets(self) -> Iterator[str]:
        """The spellings of the secret arguments of this call, and of those beneath it."""
        if "shown" in self.entry:
            yield from secrets_in(self.entry["arguments"], self.entry["shown"])
        if self.defaults is not None and self.defaults["shown"]:
            yield from secrets_in(self.defaults["defaults"], self.defaults["shown"])
        for child in self.children:
            yield from child.secrets()

    def lineage(self) -> Iterator["CallPast"]:
        """This call, and each call above it."""
        yield self
        if self.parent is not None:
            yield from self.parent.lineage()


class History:
    """The fold of a record's entries. ``touched`` gathers the calls whose questions may have changed."""

    def __init__(self, run_id: str, path: tuple[str, ...]) -> None:
        self.run_id = run_id
        self.path = path
        self.header: Entry = {}
        self.calls: dict[str, CallPast] = {}
        self.batch: list[CallPast] = []
        self.programs: dict[str, list[Any]] = {}  # By attempt.
        self.steps: dict[str, list[Entry]] = {}  # By attempt.
        self.questions: dict[str, Question] = {}
        self.open_questions: dict[CallPast, Question] = {}
        self.blocked: set[CallPast] = set()
        self.last_answered: Question | None = None
        self.touched: dict[CallPast, None] = {}
        self.is_closed = False
        self.is_aborted = False
        self._uncommitted = 0

    @classmethod
    def read(cls, run_id: str, path: tuple[str, ...], stored: Iterable[bytes]) -> "History":
        history = cls(run_id, path)
        for number, data in enumerate(lines_of(stored), 1):
            try:
                entry = json.loads(data)
                if number == 1 or entry["type"] == "upgraded":
                    check_version(f"run {run_id!r}", entry["version"], VERSION)
                history.apply(entry)
                if "result" in entry:  # It is rebuilt now, since this is off the loop.
                    entry["result"] = result_from_json(entry["result"])
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                raise damaged(f"run {run_id!r}", f"at entry {number}") from None
        return history

    @property
    def has_ended(self) -> bool:
        return (self.is_closed or self.is_aborted) and not self._uncommitted

    def idempotency_key(self, key: str) -> str:
        return f"{self.header['nonce']}-{key}"

    def needed_questions(self, at_most: int | None = None) -> list[Question]:
        """The open questions, in the order of their calls."""
        needed = itertools.islice(self.open_questions.values(), at_most)
        return sorted(needed, key=lambda question: _numbers_of(question.past.entry["key"]))

    def pending(self, question: Question) -> Pending:
        return pending_from(self.fields_of(question), self.path, self.run_id)

    def fields_of(self, question: Question) -> dict[str, Any]:
        """Those fields of its `Pending` that are not the run's own, as JSON."""
        past, entry = question.past, question.entry
        shown = entry.get("shown") or {"reason": _UNKNOWN if question.kind == "unknown" else entry.get("reason")}
        return {
            "id": question.id,
            "kind": question.kind,
            "call_id": past.entry["callId"],
            "name": past.entry["name"],
            "arguments": past.shown_arguments(),
            "reason": shown["reason"],
            "asked_at": entry.get("time", self.header.get("time")),
            "expires_at": entry.get("expiresAt"),
            "display_reason": shown.get("displayReason"),
            "data": shown.get("data"),
        }

    def apply(self, entry: Entry) -> None:
        match entry["type"]:
            case "run":
                self.header = {name: entry[name] for name in ("version", "nonce", "ordered", "stopOnError")}
            case "upgraded":
                self.header |= {"version": entry["version"], "time": entry["time"]}
                for past in self.calls.values():
                    _mask_exception_of_version_1(past)
            case "call":
                self._add_call(entry)
            case "closed":
                self.is_closed = True
            case "aborted":
                self.is_aborted = True
            case "program":
                self.programs.setdefault(entry["key"], []).append(entry["entry"])
            case "step":
                self._parent_of(entry["key"])
                self.steps.setdefault(entry["key"], []).append(entry)
            case "answer":
                self._answer(self.questions[entry["id"]], entry)
            case _:
                self._advance(self.calls[entry["key"]], entry)

    def _add_call(self, entry: Entry) -> None:
        attempt = entry["key"].rpartition("/")[0]
        past = self.calls[entry["key"]] = CallPast(entry, self._parent_of(attempt) if attempt else None)
        if past.parent is None:
            self.batch.append(past)
            self._uncommitted += 1
        else:
            past.parent.children.append(past)

    def _parent_of(self, attempt: str) -> CallPast:
        key, _, number = attempt.rpartition(".")
        parent = self.calls[key]
        parent.last_attempt = max(parent.last_attempt, int(number))
        return parent

    def _answer(self, question: Question, entry: Entry) -> None:
        past, answer = question.past, answer_from_json(entry["answer"])
        question.answer, question.answer_entry, self.last_answered = answer, entry, question
        past.unheard += (question,)
        if isinstance(answer, Resolve):
            past.resolution = answer
        elif question.kind == "approval" and answer == "allowed-once":
            past.approved_reasons += (question.entry["reason"],)
        self._review(past)

    def _advance(self, past: CallPast, entry: Entry) -> None:
        match entry["type"]:
            case "defaults":
                past.defaults = entry
            case "deferred":
                past.approval = self._ask(entry["id"], "approval", past, entry)
            case "approved":
                if "reason" in entry:  # Version 1 did not say what had been shown, so that is asked again.
                    past.approved_reasons += (entry["reason"],)
            case "started":
                past.earlier_start, past.start = past.start, self._ask(entry["id"], "unknown", past, entry)
                past.start.is_needed, past.returned = not entry.get("repeatable"), None
                if entry.get("mayWait"):
                    self._wait_of(past, entry)
            case "doubted" if past.start is not None:
                past.start.is_needed = True
            case "returned" if past.start is not None:
                past.start.is_needed, past.returned = False, entry
            case "unstarted":
                past.start = past.earlier_start
            case "waiting":
                wait = self._wait_of(past, entry)
                wait.entry, wait.is_needed = entry, True
            case "blocked":
                if past.block is None or past.block.id != entry["id"]:
                    past.block = self._ask(entry["id"], "blocked", past, entry)
                past.block.entry, past.block.is_needed = entry, True
            case "unblocked" if past.block is not None:
                past.block.is_needed = False
            case "ended":
                past.ended = entry
                for child in past.children:
                    self._end(child)
            case "committed":
                past.committed = entry
                self._end(past)
                self._uncommitted -= past.parent is None
            case other:
                raise ValueError(other)
        past.unheard = ()
        self._review(past)

    def _ask(self, question_id: str, kind: PendingKind, past: CallPast, entry: Entry) -> Question:
        question = self.questions[question_id] = Question(question_id, kind, past, entry)
        past.questions.append(question)
        return question

    def _wait_of(self, past: CallPast, entry: Entry) -> Question:
        if past.wait is None:
            past.wait = self._ask(self.idempotency_key(entry["key"]), "input", past, entry)
            past.wait.is_needed = False
        return past.wait

    def _end(self, past: CallPast) -> None:
        if not past.is_over:
            past.is_over = True
            self._review(past)
            for child in past.children:
                self._end(child)

    def _review(self, past: CallPast) -> None:
        if not past.questions:
            return
        self.touched[past] = None
        question = past.open_question()
        if question is None:
            self.open_questions.pop(past, None)
        else:
            self.open_questions[past] = question
        if question is not None and question is past.block:
            self.blocked.add(past)
        else:
            self.blocked.discard(past)


def pending_from(fields: dict[str, Any], path: tuple[str, ...], run_id: str) -> Pending:
    known = {name: freeze(value) for name, value in fields.items() if name in _PENDING_FIELDS}
    return Pending(**{**known, "path": path, "run_id": run_id})


def _mask_exception_of_version_1(past: CallPast) -> None:
    """That version stored an exception's own words. Unless they have committed, the model has yet to see them."""
    if past.ended is not None and past.start is not None and past.committed is None:
        result = result_of(past.ended)
        if result.error is not None and result.error.info is None:
            masked = ToolExecutionFailure(_MASKED, additional_contexts=result.additional_contexts)
            past.ended = {**past.ended, "result": masked}


def _numbers_of(key: str) -> list[int]:
    return [int(number) for number in key.replace("/", ".").split(".")]
