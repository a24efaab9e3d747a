"""Which work a run of a workflow does, so that a run which does it again can be told from one that does new work.

Temporal gives a new run id to a retry and to a reset, which repeat work, and also to a continuation, a cron run and a
child, which do not. A run's *lineage* is a name that is the same for all the runs that do the same work:

- a run that a client started has its own id, which a reset keeps as the original one;
- a retry has the lineage of the run that failed;
- a continuation has one made from its predecessor's, and a child from its parent's and its number among the children.

The first event of a history says which of these a run is. Temporal deletes old histories, so a lineage that was made
from another is kept in the store, which also keeps the way back short.
"""

import contextlib
import hashlib
import json
from collections.abc import AsyncGenerator

import attrs
from temporalio import activity
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflowservice.v1 import GetWorkflowExecutionHistoryRequest
from temporalio.service import RPCError, RPCStatusCode

from ...store import RunStore
from . import _notes
from ._payloads import refusal


@attrs.frozen
class _Run:
    namespace: str
    workflow_id: str
    run_id: str

    @property
    def note_name(self) -> str:
        return f"temporal/run/{self.run_id}"


async def lineage(store: RunStore) -> str:
    """The lineage of the workflow that started this activity."""
    info = activity.info()
    assert info.workflow_id is not None and info.workflow_run_id is not None
    run = _Run(info.namespace, info.workflow_id, info.workflow_run_id)
    way_back: list[tuple[_Run, str | None]] = []  # Each run, and what it adds to the lineage of the next.
    attempt = 1
    while True:
        if way_back and (noted := await _notes.read(store, _notes.PLACES, run.note_name)):
            name = noted[0]
            break
        first = await _first_event(run)
        if first is None:
            if attempt > 2:
                raise refusal("Temporal has deleted earlier attempts of this workflow, which may have run these calls")
            name = run.run_id
            break
        start = first.workflow_execution_started_event_attributes
        attempt, name = start.attempt, start.original_execution_run_id
        if start.continued_execution_run_id:
            way_back.append((run, None if attempt > 1 else "continued"))
            run = attrs.evolve(run, run_id=start.continued_execution_run_id)
        elif start.HasField("parent_workflow_execution"):
            ids = start.parent_workflow_execution
            parent = _Run(start.parent_workflow_namespace, ids.workflow_id, ids.run_id)
            way_back.append((run, f"child {await _number_of_child(parent, start.parent_initiated_event_id, name)}"))
            run = parent
        else:
            way_back += [] if name == run.run_id else [(run, None)]
            break
    for run, step in reversed(way_back):
        name = await _notes.first(store, _notes.PLACES, run.note_name, name if step is None else digest(name, step))
    return name


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


async def _first_event(run: _Run) -> HistoryEvent | None:
    async with contextlib.aclosing(_events(run, page_size=1)) as events:
        return await anext(events, None)


async def _number_of_child(parent: _Run, event_id: int, otherwise: str) -> int | str:
    """How many children the parent had started by that event. The event's own id varies from attempt to attempt."""
    number = 0
    async with contextlib.aclosing(_events(parent, page_size=1000)) as events:
        async for event in events:
            number += event.event_type == EventType.EVENT_TYPE_START_CHILD_WORKFLOW_EXECUTION_INITIATED
            if event.event_id == event_id:
                return number
    return otherwise


async def _events(run: _Run, page_size: int) -> AsyncGenerator[HistoryEvent, None]:
    """A run's history, which is empty once Temporal has deleted it."""
    request = GetWorkflowExecutionHistoryRequest(
        namespace=run.namespace,
        execution=WorkflowExecution(workflow_id=run.workflow_id, run_id=run.run_id),
        maximum_page_size=page_size,
    )
    while True:
        try:
            page = await activity.client().workflow_service.get_workflow_execution_history(request, retry=True)
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND:
                return
            raise
        for event in page.history.events:
            yield event
        if not page.next_page_token:
            return
        request.next_page_token = page.next_page_token
