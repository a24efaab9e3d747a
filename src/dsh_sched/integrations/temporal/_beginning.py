"""Which run a workflow's batch is, however often Temporal begins it.

A workflow draws a random id for each batch, and draws another when it is retried or reset. So a batch is known by its
*place*: the workflow's lineage, and the batch's number in it, or its id if the user chose that.
The agent's note at that place names the run that first took it, and later comers go on with that run in place of their
own. A mark at the root says that the place is taken. It holds nothing of the agent's, and so can outlast its purge.

The run's record is made before the note and the mark, and no call starts before all three. So a mark with no record
means that the record is gone, or is another agent's, and never that the run is yet to begin. Version 0.1 left no marks,
and the root's purge erases them. So where there is none, the histories of the workflow's twins are asked.
"""

import asyncio

from ... import Scope, ToolCall
from ...store import RunStore
from . import _notes, _payloads
from ._lineage import Lineage, digest, lineage
from ._payloads import Request, refusal

_GONE = (
    "this batch has begun before, and this scope has no record of it. Its calls may have run, so none runs now; to run "
    "them anyway, give Batches.run a new run_id"
)


async def begin(scope: Scope, store: RunStore, request: Request) -> tuple[str, list[ToolCall] | None]:
    """The run's id, and its calls unless they are only in its record. Raises a refusal if they must not run."""
    own_id = request["run_id"]
    text = request["calls"] if "calls" in request else await _saved_text(scope, store, own_id)
    work, place = await lineage(store), request.get("number", own_id)
    name, here, root = f"temporal/batch/{digest(work.name, place)}", _notes.scope_of(scope.path), _notes.scope_of(())
    is_marked = bool(await _notes.read(store, root, f"{name}/taken"))  # The note is made first, so it is read last.
    noted = await _notes.read(store, here, name)
    if text is None and own_id not in noted:  # The run has begun somewhere else.
        return own_id, None
    if is_marked and not noted:
        raise refusal(_GONE, "LookupError")
    if not noted:
        run_id = await _take_place(scope, store, request, name, await _earlier_id(scope, store, work, place))
    elif await _has_run(scope, store, noted[0]):
        run_id = noted[0]
    else:
        raise refusal(_GONE, "LookupError")
    if not is_marked:
        await _notes.add(store, root, f"{name}/taken", "yes")
    if "calls" not in request and own_id not in (run_id, *noted):
        # The saved calls will be deleted, and a later attempt must still get here.
        await _notes.add(store, here, name, own_id)
    return run_id, None if text is None else _payloads.calls_from_text(text)


async def _earlier_id(scope: Scope, store: RunStore, work: Lineage, place: int | str) -> str | None:
    was_taken = False
    for twin in work.twins:
        batch = await twin.batch(place)
        if batch is not None and await _has_run(scope, store, batch.run_id):
            return batch.run_id
        was_taken |= batch is not None and batch.was_taken
    if was_taken:
        raise refusal(_GONE, "LookupError")
    return None


async def _take_place(scope: Scope, store: RunStore, request: Request, name: str, earlier_id: str | None) -> str:
    """Gives the id of the run that has the place, which is another's if that came just before."""
    own_id = request["run_id"]
    if earlier_id is None:
        async with scope.open_batch(run_id=own_id, stop_on_error=request["stop_on_error"]) as batch:
            assert batch.record is not None
            batch.record.keep_open()
    run_id = await _notes.add(store, _notes.scope_of(scope.path), name, earlier_id or own_id)
    if earlier_id is None and run_id != own_id:
        await scope.abort_run(own_id)
    return run_id


async def forget_saved(scope: Scope, store: RunStore, saved_id: str) -> None:
    for place in _places_of_saved(scope):
        await _notes.delete(store, place, saved_id)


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
