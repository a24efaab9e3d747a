"""What is stored beside a record, so that runs and their items can be listed and answered without reading it.

A store with an index keeps the run's state and an `Item` for each question that takes an answer. `Listing` works out
what each write must change there. A store without one has only the run's summary, which then holds the items too.
"""

import json
from typing import Any, Literal, TypeAlias

import attrs

from ..stores.index import AgentPath, IndexChange, Item, ListedRun, StoredState
from ..stores.interface import RunSummary
from ..values.json import to_ascii
from ..values.pending import Pending
from .history import VERSION, CallPast, History, Question, pending_from
from .records import check_version, damaged

RunState: TypeAlias = Literal["running", "ready", "suspended", "interrupted", "finished", "aborted"]
_Listed: TypeAlias = Literal["always", "unheld", "never"]

# A call in flight is an item only if the holder dies, so its arguments are not worth storing twice if they are large.
_MAX_PASSING_BYTES = 4096
# Every write repeats the summary, so until the run is let go it has only so many items.
_MAX_PASSING_ITEMS = 100


@attrs.frozen
class RunInfo:
    """One durable run, of the agent with this ``path``. One that is ``ready`` or ``interrupted`` is to be resumed.

    ``created`` and ``updated`` are seconds since the Unix epoch, or ``None`` in a store that has no index.
    """

    run_id: str
    state: RunState
    pending: list[Pending]
    path: tuple[str, ...] = ()
    created: float | None = None
    updated: float | None = None


class Listing:
    """Keeps the index in step with a run."""

    def __init__(self, history: History, in_flight: set[CallPast]) -> None:
        self._history = history
        self._in_flight = in_flight
        self._kept_ready: Question | None = None
        self._briefs: dict[Question, bytes] = {}
        # What the index has, with the entry that each item was made from. The last holder left it so.
        self._indexed: dict[Question, tuple[_Listed, object]] = {}
        is_current = history.header.get("version") == VERSION
        self._change_items(is_written=False)
        for question in history.open_questions.values():
            # The last holder may have had it in flight, and the items of an earlier version lack what is shown now.
            if question.kind == "unknown" or not is_current:
                self._indexed[question], history.touched[question.past] = ("unheld", None), None

    def change(self, state: StoredState) -> IndexChange:
        return IndexChange(state, *self._change_items(is_written=True))

    def note_stored_answer(self, question: Question) -> None:
        """The index has this item open, whatever the record says."""
        self._indexed.setdefault(question, ("never", None))
        self._history.touched[question.past] = None

    def summary(self, state: StoredState, *, with_items: bool, is_last: bool) -> bytes:
        items: list[bytes] = []
        if with_items and is_last:
            items = [to_ascii(self._history.fields_of(question)) for question in self._history.needed_questions()]
        elif with_items:
            questions = self._history.needed_questions(_MAX_PASSING_ITEMS)
            self._briefs = {each: self._briefs.get(each) or _brief(self._history.fields_of(each)) for each in questions}
            items = list(self._briefs.values())
        return b'{"version":%d,"state":"%s","pending":[%s]}' % (VERSION, state.encode(), b",".join(items))

    def _change_items(self, *, is_written: bool) -> tuple[list[Item], list[str]]:
        history = self._history
        # A worker that can take a blocked call further must find its run ready, so one answer stays unsettled.
        kept_ready = history.last_answered if history.blocked else None
        if kept_ready is not self._kept_ready:
            history.touched.update((each.past, None) for each in (kept_ready, self._kept_ready) if each is not None)
            self._kept_ready = kept_ready
        opened, settled = [], []
        for past in history.touched:
            for question in past.questions:
                listed = self._how_listed(question)
                if listed is None:
                    if self._indexed.pop(question, None) is not None:
                        settled.append(question.id)
                elif self._indexed.get(question) != (listed, id(question.entry)):
                    self._indexed[question] = (listed, id(question.entry))
                    opened += [self._item(question, listed)] if is_written else []
        history.touched.clear()
        return opened, settled

    def _how_listed(self, question: Question) -> _Listed | None:
        if question is self._kept_ready:
            return "never"
        if not question.takes_an_answer:
            return None
        if question is not self._history.open_questions.get(question.past):
            return "never"
        return "unheld" if question.past in self._in_flight else "always"

    def _item(self, question: Question, listed: _Listed) -> Item:
        past, entry = question.past, question.entry
        about = {"tool": past.entry["tool"], "hasRun": past.start is not None}
        if listed == "always":
            shown = to_ascii({**self._history.fields_of(question), **about, "schema": entry.get("schema")})
        elif listed == "unheld":
            shown = _brief({**self._history.fields_of(question), **about})
        else:
            shown = to_ascii({"kind": question.kind, "name": past.entry["name"], **about})
        return Item(
            question.id, shown, entry.get("time") or self._history.header["time"], entry.get("expiresAt"), listed
        )


def _brief(fields: dict[str, Any]) -> bytes:
    data = to_ascii(fields)
    return data if len(data) <= _MAX_PASSING_BYTES else to_ascii({**fields, "arguments": None})


def pending_of(item: Item, path: AgentPath, run_id: str) -> Pending:
    try:
        fields = json.loads(item.shown) | {"asked_at": item.asked_at, "expires_at": item.expires_at}
        return pending_from(fields, path, run_id)
    except (ValueError, LookupError, TypeError):
        raise damaged(f"run {run_id!r}", "in a pending item") from None


def info_of(run: ListedRun) -> RunInfo:
    pending = [pending_of(item, run.path, run.name) for item in run.items]
    return RunInfo(run.name, run.state, pending, run.path, run.created, run.updated)


def info_in_summary(stored: RunSummary, path: AgentPath) -> RunInfo:
    try:
        data = json.loads(stored.summary)
        check_version(f"run {stored.name!r}", data["version"], VERSION)
        state, pending = data["state"], [pending_from(fields, path, stored.name) for fields in data["pending"]]
    except (ValueError, LookupError, TypeError):
        raise damaged(f"run {stored.name!r}", "in its summary") from None
    if stored.is_held and state not in ("finished", "aborted"):  # Its calls in flight are in no doubt yet.
        return RunInfo(stored.name, "running", [item for item in pending if item.kind != "unknown"], path)
    return RunInfo(stored.name, state, pending, path)
