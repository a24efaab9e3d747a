"""What can be done to a scope's runs without running them: listing, answering, discarding and erasing."""

import json
import math
from collections.abc import Callable
from typing import TypeVar, get_args

from ..pipeline.scope_state import ScopeState
from ..stores.index import store_scope
from ..stores.interface import AnswerConflictError, RunStore
from ..values.pending import Pending
from .answers import Answer, Resolve, WrongAnswerError, answer_to_bytes, check_answer, check_value, is_answer
from .fingerprints import digest_of
from .history import History
from .listing import RunInfo, RunState, info_in_summary, info_of, pending_of
from .runs import Runs, check_run_id, no_such_run

_T = TypeVar("_T")


class Operations:
    """The operations of one scope. Each waits for the store in a thread."""

    def __init__(self, runs: Runs, scope_state: ScopeState) -> None:
        self._runs = runs
        self._scope_state = scope_state

    async def runs(self, below: bool, state: RunState | None, before: float | None, limit: int | None) -> list[RunInfo]:
        if state is not None and state not in get_args(RunState):
            raise ValueError(f"state must be one of {', '.join(get_args(RunState))}, not {state!r}")
        _check_time(before)
        if limit is not None:
            _check_limit(limit)
        path = self._scope_state.path

        def read(store: RunStore) -> list[RunInfo]:
            if self._runs.has_index or below or state or before is not None or limit:
                return [info_of(run) for run in store.runs(path, below=below, state=state, before=before, limit=limit)]
            return [info_in_summary(each, path) for each in store.summaries(store_scope("run", path)) if each.summary]

        return await self._with_store(read)

    async def inbox(self, limit: int, after: Pending | str | None) -> list[Pending]:
        _check_limit(limit)
        if after is not None and not isinstance(after, (Pending, str)):
            raise TypeError(f"after must be the last item of a page, or its id, not {after!r:.100}")
        path = self._scope_state.path

        def read(store: RunStore) -> list[Pending]:
            if isinstance(after, Pending) and after.asked_at is not None:
                position = (after.asked_at, after.id)
            elif after is not None:
                item = store.item(path, after if isinstance(after, str) else after.id).item
                position = (item.asked_at, item.id)
            page = store.inbox(path, limit=limit, after=None if after is None else position)
            return [pending_of(found.item, found.path, found.name) for found in page]

        return await self._with_store(read)

    async def answer(self, pending_id: str, answer: Answer, by: str | None) -> None:
        if not isinstance(pending_id, str) or not (by is None or isinstance(by, str)):
            raise TypeError("a pending item's id, and the name of whoever answers it, are strings")
        if not is_answer(answer):
            raise WrongAnswerError(f"{answer!r:.100} is no answer to a pending item", pending_id)
        scope_state = self._scope_state

        def write(store: RunStore) -> None:
            shown = store.item(scope_state.path, pending_id).item.shown
            if shown:  # An item that is settled shows nothing, and takes no new answer.
                about = json.loads(shown)
                check_answer(pending_id, about["kind"], answer, has_run=about.get("hasRun", False))
                if isinstance(answer, Resolve):
                    definition = scope_state.layer.resolve(about["name"])
                    is_its_tool = digest_of(definition) == about.get("tool")
                    check_value(pending_id, answer.value, definition if is_its_tool else None, about.get("schema"))
            data = answer_to_bytes(answer)
            assert data is not None
            store.answer(scope_state.path, pending_id, data, by)

        try:
            await self._with_store(write)
        except AnswerConflictError as error:
            error.pending_id = pending_id
            raise

    async def discard(self, run_id: str) -> None:
        check_run_id(run_id)
        path = self._scope_state.path

        def delete(store: RunStore) -> None:
            hold = store.hold(store_scope("run", path), run_id, create=False)
            if hold is None:
                raise no_such_run(path, run_id)
            try:
                if hold.entries and not History.read(run_id, path, hold.entries).has_ended:
                    raise ValueError(f"run {run_id!r} has not ended; resume it, or end it with abort_run")
                hold.delete()
            finally:
                hold.release()

        await self._with_store(delete)

    async def purge(self, before: float | None) -> int:
        _check_time(before)
        erased = await self._with_store(lambda store: store.purge(self._scope_state.path, before=before))
        return sum(scope.startswith(('["run"', '["session"')) for scope, _ in erased)

    async def _with_store(self, function: Callable[[RunStore], _T]) -> _T:
        store = self._runs.usable_store()
        return await self._scope_state.backend.wait_for_store(lambda: function(store))


def _check_time(time: object) -> None:
    if time is not None and not (isinstance(time, (int, float)) and not isinstance(time, bool) and math.isfinite(time)):
        raise TypeError(f"before must be a time in seconds since the Unix epoch, as time.time() gives, not {time!r}")


def _check_limit(limit: object) -> None:
    if type(limit) is not int or limit < 1:
        raise ValueError(f"limit must be a whole number of at least 1, not {limit!r}")
