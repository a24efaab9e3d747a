"""The record of a run, version 1, and what follows from it. No I/O.

A record is a list of JSON objects that only grows. A crash may cut it after any entry, and every such prefix
is sound. A call's ``key`` is its index in the batch; a sub-call's is ``<program's key>.<attempt>/<number>``.

=============  ==============================================================================================
``run``        First. ``version``, ``nonce`` (for idempotency keys), ``ordered`` and ``stopOnError``
``call``       ``key``, ``callId``, ``name``, ``arguments`` and ``tool``, a digest of the tool's schemas. Maybe
               ``givenId``, ``shown`` (the arguments with secrets masked), or ``unparsed`` in place of arguments
``closed``     The batch has all of its calls
``defaults``   The ``defaults`` that policy saw for the parameters that ``key`` leaves out, and how they are ``shown``
``deferred``   ``key`` waits for an approval, under ``id``, for ``reason``
``approved``   ``key`` was allowed by a live approver
``started``    The body of ``key`` is about to run. If no outcome follows, it is pending under ``id``, unless it is
               ``repeatable``
``doubted``    ``key`` is no longer repeatable
``unstarted``  That start had no effect after all, or is to be made again
``answer``     ``answer`` to ``id``
``ended``      The ``result`` of ``key`` before its commit, and how that commit is to treat it
``committed``  The commit of ``key`` has run. It has a ``result`` if that is not the one of ``ended``
``program``    An ``entry`` of the program whose sub-calls have keys under ``key``
``aborted``    The run is to end for good
=============  ==============================================================================================
"""

import itertools
import json
from collections.abc import Iterable
from typing import Any, Literal, TypeAlias

import attrs

from ..stores.interface import StoreError
from ..values.content import UserMessage, content_from_json, freeze_content
from ..values.errors import ToolErrorInfo, ToolFailure
from ..values.json import FrozenList, freeze
from ..values.pending import Pending
from ..values.results import ToolExecutionFailure, ToolExecutionResult, ToolExecutionSuccess
from .answers import Answer, answer_from_json

VERSION = 1
Entry: TypeAlias = dict[str, Any]


@attrs.define(eq=False)
class Question:
    """Something that a person may have to answer."""

    id: str
    kind: Literal["approval", "unknown"]
    call: "CallPast"
    reason: str | None
    is_needed: bool = True  # False for a call that can simply run again.
    answer: Answer | None = None

    def pending(self) -> Pending:
        entry = self.call.entry
        shown, defaults = entry.get("shown", entry.get("arguments")), self.call.shown_defaults
        shown = freeze({**shown, **defaults} if defaults and isinstance(shown, dict) else shown)
        return Pending(self.id, self.kind, entry["callId"], entry["name"], shown, self.reason)


@attrs.define(eq=False)
class CallPast:
    entry: Entry  # The ``call`` entry.
    approval: Question | None = None
    is_approved: bool = False
    defaults: Any = None
    shown_defaults: Any = None
    start: Question | None = None  # The latest start of its body that stands.
    earlier_start: Question | None = None
    ended: Entry | None = None
    committed: Entry | None = None

    def final_result(self) -> ToolExecutionResult | None:
        if self.committed is None:
            return None
        return result_of(self.committed if "result" in self.committed else self.ended or {})


class History:
    def __init__(self) -> None:
        self.header: Entry = {}
        self.calls: dict[str, CallPast] = {}
        self.batch: list[CallPast] = []
        self.programs: dict[str, list[Any]] = {}
        self.questions: dict[str, Question] = {}
        self.open_questions: dict[str, Question] = {}  # By the key of their call.
        self.is_closed = False
        self.is_aborted = False
        self._uncommitted = 0

    @classmethod
    def read(cls, run_id: str, entries: Iterable[bytes]) -> "History":
        history = cls()
        for number, data in enumerate(entries, 1):
            try:
                entry = json.loads(data)
                if number == 1:
                    check_version(run_id, entry["version"])
                history.apply(entry)
                if "result" in entry:  # Now, since this is off the loop.
                    entry["result"] = _result_from_json(entry["result"])
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                raise StoreError(f"the record of run {run_id!r} is damaged at entry {number}") from None
        return history

    @property
    def has_ended(self) -> bool:
        return (self.is_closed or self.is_aborted) and not self._uncommitted

    def needed_questions(self, at_most: int | None = None) -> list[Question]:
        """In the order of their calls."""
        needed = (question for question in self.open_questions.values() if question.is_needed)
        return sorted(itertools.islice(needed, at_most), key=lambda question: _numbers_of(question.call.entry["key"]))

    def apply(self, entry: Entry) -> None:
        match entry["type"]:
            case "run":
                self.header = {name: entry[name] for name in ("nonce", "ordered", "stopOnError")}
            case "call":
                self._add_call(entry)
            case "closed":
                self.is_closed = True
            case "aborted":
                self.is_aborted = True
            case "program":
                self.programs.setdefault(entry["key"], []).append(entry["entry"])
            case "answer":
                question = self.questions[entry["id"]]
                question.answer = answer_from_json(entry["answer"])
                self.open_questions.pop(question.call.entry["key"], None)
            case _:
                self._advance(self.calls[entry["key"]], entry)

    def _add_call(self, entry: Entry) -> None:
        call = self.calls[entry["key"]] = CallPast(entry)
        if "/" not in entry["key"]:
            self.batch.append(call)
            self._uncommitted += 1

    def _advance(self, call: CallPast, entry: Entry) -> None:
        key = entry["key"]
        match entry["type"]:
            case "deferred":
                call.approval = self._ask(key, Question(entry["id"], "approval", call, entry["reason"]))
            case "defaults":
                call.defaults, call.shown_defaults = freeze(entry["defaults"]), entry["shown"]
            case "approved":
                call.is_approved = True
            case "started":
                question = Question(entry["id"], "unknown", call, _UNKNOWN, not entry.get("repeatable"))
                call.earlier_start, call.start = call.start, self._ask(key, question)
            case "doubted" if call.start is not None:
                call.start.is_needed = True
                self.open_questions.setdefault(key, call.start)  # An approval that is open comes first.
            case "unstarted":
                del self.open_questions[key]
                call.start = call.earlier_start
                if call.start is not None and call.start.answer is None:
                    self.open_questions[key] = call.start
            case "ended":
                call.ended = entry
                self._drop_questions(key)
            case "committed":
                call.committed = entry
                self._drop_questions(key)
                self._uncommitted -= "/" not in key
            case other:
                raise ValueError(other)

    def _ask(self, key: str, question: Question) -> Question:
        self.questions[question.id] = self.open_questions[key] = question
        return question

    def _drop_questions(self, key: str) -> None:
        """Those about a call, and about the sub-calls of a program."""
        self.open_questions.pop(key, None)
        if self.calls[key].entry["name"] == "run_code":
            for other in [other for other in self.open_questions if other.startswith(f"{key}.")]:
                del self.open_questions[other]


_UNKNOWN = "its body started, and the run stopped before the outcome was stored"


def _numbers_of(key: str) -> list[int]:
    return [int(number) for number in key.replace("/", ".").split(".")]


def check_version(run_id: str, version: object) -> None:
    if version != VERSION:
        raise StoreError(
            f"the record of run {run_id!r} has format version {version}, and this dsh-sched reads version "
            f"{VERSION}; a newer record needs a newer dsh-sched"
        )


def result_to_json(result: ToolExecutionResult) -> Entry:
    data: Entry = {"content": [block.to_json() for block in result.content]}
    if result.error is None:
        data["value"] = result.value
    else:
        data["error"] = {"message": result.error.message, "info": result.error.info and result.error.info.to_json()}
    if result.meta is not None:
        data["meta"] = result.meta
    if result.concludes_turn:
        data["concludesTurn"] = True
    if result.additional_contexts:
        data["contexts"] = [
            {"content": [block.to_json() for block in message.content], "source": message.source}
            for message in result.additional_contexts
        ]
    return data


def result_of(entry: Entry) -> ToolExecutionResult:
    result: Entry | ToolExecutionResult = entry["result"]
    return _result_from_json(result) if isinstance(result, dict) else result


def _result_from_json(data: Entry) -> ToolExecutionResult:
    content, meta = freeze_content(content_from_json(data["content"])), freeze(data.get("meta"))
    contexts = FrozenList(
        UserMessage(content_from_json(message["content"]), message["source"]) for message in data.get("contexts", ())
    )
    if "error" not in data:
        return ToolExecutionSuccess(freeze(data["value"]), content, meta, contexts, data.get("concludesTurn", False))
    info = data["error"]["info"]
    error = ToolFailure(data["error"]["message"], info and ToolErrorInfo(**info))
    return ToolExecutionFailure(error, content, meta, contexts)
