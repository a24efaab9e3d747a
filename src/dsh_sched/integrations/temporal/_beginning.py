"""Which run a workflow's batch is, however often Temporal begins it.

A workflow draws a random id for each batch, and draws another when it is retried or reset. So a batch is known by its
*place*: the workflow's lineage, and the batch's number in it, or its id if the user chose that.
A note at that place names the run that first took it, and later comers go on with that run in place of their own.

The run's record is made before the note, and no call starts before both. So a note whose run has no record means that
the record is gone, or is another agent's, and never that the run is yet to begin.
"""

import asyncio

from ... import Scope, ToolCall
from ...store import RunStore
from . import _notes, _payloads
from ._lineage import digest, lineage
from ._payloads import Request, refusal


async def begin(scope: Scope, store: RunStore, request: Request) -> tuple[str, list[ToolCall] | None]:
    """The run's id, and its calls unless they are only in its record. Raises a refusal if they must not run."""
    own_id = request["run_id"]
    text = request["calls"] if "calls" in request else await _saved_text(scope, store, own_id)
    calls = None if text is None else _payloads.calls_from_text(text)
    name = f"temporal/batch/{digest(await lineage(store), request.get('number', own_id))}"
    async with _notes.holding(store, _notes.PLACES, name, create=calls is not None) as note:
        if calls is None and own_id not in note.entries:  # The run has begun somewhere else.
            return own_id, None
        if not note.entries:
            async with scope.open_batch(run_id=own_id, stop_on_error=request["stop_on_error"]) as batch:
                assert batch.record is not None
                batch.record.keep_open()
            await note.append(own_id)
            return own_id, calls
        run_id = note.entries[0]
        if not await _has_run(scope, store, run_id):
            raise refusal(
                f"this batch has begun before, as the run {run_id!r}, of which this scope has no record. Its calls may "
                "have run, so none runs now; to run them anyway, give Batches.run a new run_id",
                "LookupError",
            )
        if "calls" not in request and own_id not in note.entries:
            await note.append(own_id)  # The saved calls will be deleted, and a later attempt must still get here.
        return run_id, calls


async def forget_saved(scope: Scope, store: RunStore, saved_id: str) -> None:
    for place in _places_of_saved(scope):
        async with _notes.holding(store, place, saved_id, create=False) as note:
            await note.delete()


async def _has_run(scope: Scope, store: RunStore, run_id: str) -> bool:
    if _notes.has_index(store):
        return bool(await asyncio.to_thread(store.runs, scope.path, name=run_id))
    return any(run.run_id == run_id for run in await scope.runs())


async def _saved_text(scope: Scope, store: RunStore, saved_id: str) -> str | None:
    for place in _places_of_saved(scope):
        if entries := await _notes.read(store, place, saved_id):
            return entries[0]
    return None


def _places_of_saved(scope: Scope) -> list[str]:
    """A scope runs the calls that it or a scope above it has saved, and so never another tenant's."""
    return [_notes.saved_calls_scope(scope.path[:depth]) for depth in range(len(scope.path), -1, -1)]
