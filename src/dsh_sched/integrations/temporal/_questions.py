"""What a workflow's batches wait for, and the answers that it has been sent. All of this is replayed."""

import itertools
import json
from typing import Any

import attrs
from temporalio import workflow

from ... import Pending
from ..._core.durable.answers import answer_from_json
from . import _payloads
from ._payloads import MAX_REQUEST_BYTES, Reply, Request, refusal

_MAX_QUERY_BYTES = 1_000_000
_MAX_AUTHOR_CHARS = 300
_REJECT, _RESOLVE = 'a Reject, which is {"reject": words}', 'a Resolve, which is {"resolve": value}'
_ANSWERS_TO = {
    "approval": f'"allowed-once", "rejected" or {_REJECT}',
    "input": f"{_RESOLVE}, or {_REJECT}",
    "unknown": f'"retry", "fail" or {_RESOLVE}',
    "blocked": f'"retry", "rejected" or {_REJECT}',
}


class Questions:
    """A batch is known here by its ``key``, which is the run id that it began with."""

    def __init__(self) -> None:
        self.pending: dict[str, list[Pending]] = {}
        self._kinds: dict[str, str] = {}  # Of all that has ever been pending, by id.
        self._answers: dict[str, Any] = {}
        self.stored: set[str] = set()  # The ids whose answers the store has, so that no request need carry them.
        self._authors: dict[str, str] = {}
        self._refusals: dict[str, str] = {}  # Why an answer was refused, by id. The store does not keep that.

    def note(self, key: str, reply: Reply) -> list[Pending]:
        """Returns the items that are new, and those that are asked again because a worker refused their answers."""
        if "pending" in reply:
            self.pending[key] = [Pending(**item) for item in json.loads(reply["pending"])]
        refused = reply.get("refused", {})
        self._refusals.update(refused)
        for pending_id in refused:
            del self._answers[pending_id]
            self._authors.pop(pending_id, None)
        new = [item for item in self.pending[key] if item.id in refused or item.id not in self._kinds]
        self._kinds.update((item.id, item.kind) for item in new)
        return [self._with_refusal(item) for item in new]

    def has_answer_for(self, key: str) -> bool:
        return any(item.id in self._answers for item in self.pending[key])

    def add_answers(self, key: str, request: Request) -> None:
        """Adds as many as fit in a request. Any one does."""
        answers: dict[str, Any] = {}
        room = MAX_REQUEST_BYTES
        for item in self.pending[key]:
            if item.id in self._answers and item.id not in self.stored:
                room -= len(json.dumps(self._answers[item.id]))
                if room < 0 and answers:
                    break
                answers[item.id] = self._answers[item.id]
        request["answers"] = json.dumps(answers, separators=(",", ":"))
        request["by"] = {pending_id: self._authors[pending_id] for pending_id in answers if pending_id in self._authors}

    def unanswered(self) -> list[dict[str, Any]]:
        """As many as fit in a query's result."""
        items = [self._with_refusal(item).to_json() for item in self._open().values()]
        sizes = itertools.accumulate(len(json.dumps(item)) for item in items)
        return [item for item, size in zip(items, sizes, strict=True) if size <= _MAX_QUERY_BYTES]

    def has_had(self, answers: dict[str, Any]) -> bool:
        return answers.keys() <= self._kinds.keys()

    def new_answers(self, key: str, answers: dict[str, Any]) -> dict[str, Any]:
        """Those that are for this batch, and have not been taken."""
        return {
            item.id: answers[item.id]
            for item in self.pending[key]
            if item.id in answers and item.id not in self._answers
        }

    def check(self, answers: dict[str, Any]) -> None:
        """Raises unless all of the answers can be taken."""
        still_open = self._open()
        for pending_id, answer in answers.items():
            kind = self._kinds.get(pending_id)
            if kind is None:
                raise refusal(f"this workflow has not had the pending id {pending_id!r:.100}")
            if kind not in _payloads.kinds_answered_by(answer):
                raise refusal(f"{pending_id!r} is of kind {kind!r}; give {_ANSWERS_TO[kind]}")
            is_late = pending_id not in still_open and self._answers.get(pending_id) != answer
            if is_late and workflow.patched("dsh_sched.conflicts"):
                cause = "has another answer already" if pending_id in self._answers else "no longer waits for an answer"
                raise refusal(f"the pending item {pending_id!r} {cause}", _payloads.CONFLICT)

    def take(self, answers: dict[str, Any], by: str | None) -> None:
        for pending_id in [pending_id for pending_id in answers if pending_id not in self._answers]:
            self._answers[pending_id] = answers[pending_id]
            if by is not None:
                self._authors[pending_id] = by

    def _open(self) -> dict[str, Pending]:
        return {
            item.id: item
            for items in self.pending.values()
            for item in items
            if item.id not in self._answers and (item.expires_at is None or workflow.time() < item.expires_at)
        }

    def _with_refusal(self, item: Pending) -> Pending:
        return attrs.evolve(item, reason=self._refusals.get(item.id, item.reason))


def check_form(answers: Any, by: Any) -> None:
    if not isinstance(answers, dict):
        raise refusal(f"answers must be an object by pending id, not {type(answers).__name__}")
    if not (by is None or (isinstance(by, str) and len(by) <= _MAX_AUTHOR_CHARS)):
        raise refusal(f"by must be a string of at most {_MAX_AUTHOR_CHARS} characters")
    if _payloads.text_within(answers, MAX_REQUEST_BYTES) is None:
        raise refusal(f"the answers of one update may have {MAX_REQUEST_BYTES // 1000} kB")
    for answer in answers.values():
        if not _payloads.kinds_answered_by(answer):
            words = '"allowed-once", "rejected", "retry" or "fail"'
            raise refusal(f"{answer!r:.100} is no answer; give {words}; {_REJECT}; or {_RESOLVE}")
        try:
            answer_from_json(answer)
        except (ValueError, TypeError) as error:
            raise refusal(str(error)) from None
