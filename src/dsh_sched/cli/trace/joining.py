"""Makes one call of what several processes, or several resumptions, logged of it.

Each resumption of a durable run is a new batch in the log, perhaps in another worker's file. It lists again, under
new uids, the calls that had no final result. A *life* is what one such batch says of one call. Joining has two steps:

1. A resumed batch finds its run, by the agents' path and the run's id. An id can be used again once its run is
   discarded, so the batch takes the last such run that began before it. Some logs name only the last agent, which
   many tenants may share. There a run must also wait for the batch's first call, and be the only one that does.
2. Each life finds its call among the run's unfinished ones, by its key. A life that has no key takes the first with
   its id and name, since a resumption keeps their order. Sub-calls are joined in the same way, below their parent.

What cannot be joined with certainty stays apart. The order of the files does not matter.
"""

import collections
from collections.abc import Iterable, Iterator, Sequence

import attrs

from .calls import LoggedBatch, LoggedCall, Phase, walk


def join_resumptions(lives: Iterable[LoggedCall]) -> Iterator[LoggedCall]:
    """Yield each outermost call once. Only calls that were suspended, cut off or resumed are held until the end."""
    batches: dict[LoggedBatch, list[LoggedCall]] = {}
    for life in lives:
        if life.batch.run_id is None or (life.is_final and not life.batch.resumed):
            yield life
        else:
            batches.setdefault(life.batch, []).append(life)
    runs = _Runs()
    # Beginnings come first, as the clock of the worker that resumed a run may be behind.
    for batch in sorted(batches, key=lambda batch: (batch.resumed, batch.began_at)):
        runs.add(batch, sorted(batches[batch], key=lambda life: life.order))
    for run in runs.all:
        yield from run.calls


def with_strays_adopted(calls: Sequence[LoggedCall]) -> list[LoggedCall]:
    """Put each sub-call of an agent with a log of its own under its parent, if that is among these calls."""
    by_uid = {call.uid: call for call, _ in walk(calls)}
    outermost = []
    for call in calls:
        parent = by_uid.get(call.parent_uid or "")
        if parent is None or any(parent is below for below, _ in walk([call])):
            outermost.append(call)
        else:
            call.order = (0, len(call.uid), call.uid)
            parent.sub_calls.append(call)
    return outermost


@attrs.define(eq=False)
class _Run:
    """``batch`` is the first that the logs have of the run, and stands for all of them."""

    batch: LoggedBatch
    calls: list[LoggedCall]

    def waits_for(self, life: LoggedCall) -> bool:
        return any(
            (call.call_id, call.name) == (life.call_id, life.name)
            and not call.is_final
            and (None in (call.arguments, life.arguments) or call.arguments == life.arguments)
            for call in self.calls
        )


class _Runs:
    def __init__(self) -> None:
        self.all: list[_Run] = []
        self._by_path: dict[object, list[_Run]] = collections.defaultdict(list)
        self._by_call: dict[object, list[_Run]] = collections.defaultdict(list)  # Those whose logs have no path.

    def add(self, batch: LoggedBatch, lives: list[LoggedCall]) -> None:
        run = self._find(batch, lives[0]) if batch.resumed else None
        if run is None:
            run = _Run(batch, lives)
            self.all.append(run)
            if batch.path is None:
                for call_id in {life.call_id for life in lives}:
                    self._by_call[batch.agent, batch.run_id, call_id].append(run)
        else:
            run.batch.resumptions += 1
            run.batch.path = run.batch.path or batch.path
            run.batch.aborted_at = run.batch.aborted_at or batch.aborted_at
            for life in _join_each(run.calls, lives):
                life.batch = run.batch
        if batch.path is not None and run not in self._by_path[batch.path, batch.run_id]:
            self._by_path[batch.path, batch.run_id].append(run)

    def _find(self, batch: LoggedBatch, first: LoggedCall) -> _Run | None:
        if named := self._by_path.get((batch.path, batch.run_id)):
            return next((run for run in reversed(named) if run.batch.began_at <= batch.began_at), named[0])
        alike = self._by_call.get((batch.agent, batch.run_id, first.call_id), [])
        waiting = [run for run in alike if run.batch.began_at <= batch.began_at and run.waits_for(first)]
        return waiting[0] if len(waiting) == 1 else None


def _join_each(calls: list[LoggedCall], lives: list[LoggedCall]) -> list[LoggedCall]:
    """Join each life to its call. A life that has none is added after the calls, and is returned."""
    calls.sort(key=lambda call: call.order)
    by_key = {str(call.key): call for call in calls if call.key is not None}
    by_id: dict[tuple[str, str], collections.deque[LoggedCall]] = collections.defaultdict(collections.deque)
    for call in calls:
        if not call.is_final:
            by_id[call.call_id, call.name].append(call)
    joined: set[LoggedCall] = set()
    new = []
    for life in sorted(lives, key=lambda life: life.order):
        alike = by_id[life.call_id, life.name]
        while alike and alike[0] in joined:
            alike.popleft()
        earlier = by_key.get(str(life.key)) or next((call for call in alike if None in (call.key, life.key)), None)
        if earlier is None or earlier in joined:
            new.append(life)
        else:
            joined.add(earlier)
            _extend(earlier, life)
    for life in new:
        if life.is_sub_call:
            life.order = (life.batch.began_at, *life.order[1:])
    calls += new
    return new


def _extend(call: LoggedCall, life: LoggedCall) -> None:
    """Add a later life to a call, whose state is then that life's."""
    _take_questions(call, life)
    resumed_at = max(life.start, call.end)
    call.gaps.append((call.end, resumed_at))
    call.phases.append(Phase("suspended" if call.suspended else "interrupted", call.end, resumed_at))
    call.phases += [Phase(kind, max(start, resumed_at), max(end, resumed_at)) for kind, start, end in life.phases]
    call.later_uids.append(life.uid)
    call.files += [file for file in life.files if file not in call.files]
    if call.key is None:
        call.key = life.key
    if call.arguments is None:
        call.arguments = life.arguments
    call.mode, call.approval = life.mode or call.mode, life.approval or call.approval
    call.waited_for = call.waited_for or life.waited_for
    call.batch.aborted_at = call.batch.aborted_at or life.batch.aborted_at
    call.progress, call.is_continued, call.repaired = life.progress, life.is_continued, life.repaired
    call.result, call.code, call.reason = life.result, life.code, life.reason
    _join_each(call.sub_calls, life.sub_calls)


def _take_questions(call: LoggedCall, life: LoggedCall) -> None:
    for question in life.questions:
        call.note(question)
    last = call.questions[-1] if call.questions else None
    # A log that names no items shows an answer only as the outcome of the approval, when that is asked again.
    if last and last.pending_id is None and last.answer is None and life.approval in ("allowed-once", "rejected"):
        last.answer, last.answered_at = life.approval, life.start
