"""What the history of a workflow's run says of it. One that Temporal has deleted is empty here."""

import contextlib
import re
from collections.abc import AsyncGenerator

import attrs
from temporalio import activity
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.history.v1 import HistoryEvent, WorkflowExecutionStartedEventAttributes
from temporalio.api.workflowservice.v1 import GetWorkflowExecutionHistoryRequest
from temporalio.service import RPCError, RPCStatusCode

from . import _payloads

_RANDOM_ID = re.compile(r".*/[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.DOTALL)


@attrs.frozen
class BegunBatch:
    """``was_taken`` says that a worker is known to have taken its activity."""

    run_id: str
    was_taken: bool


@attrs.frozen
class WorkflowRun:
    namespace: str
    workflow_id: str
    run_id: str

    def sibling(self, run_id: str) -> "WorkflowRun":
        return attrs.evolve(self, run_id=run_id)

    async def start(self) -> WorkflowExecutionStartedEventAttributes | None:
        async with contextlib.aclosing(self._events(page_size=1)) as events:
            first = await anext(events, None)
        return None if first is None else first.workflow_execution_started_event_attributes

    async def bases(self) -> list["WorkflowRun"]:
        """The runs that were reset to make this one."""
        failures = [event.workflow_task_failed_event_attributes async for event in self._events()]
        return [self.sibling(each.base_run_id) for each in failures if each.base_run_id]

    async def with_retries(self) -> list["WorkflowRun"]:
        attempts = [self]
        while (later := await attempts[-1]._successor()) and (start := await later.start()) and start.attempt > 1:  # noqa: SLF001
            attempts.append(later)
        return attempts

    async def continuation(self) -> "WorkflowRun | None":
        later = await self._successor()
        return later if later and (start := await later.start()) and start.attempt == 1 else None

    async def number_of_child(self, event_id: int) -> int | None:
        """How many children it had started by that event. The event's own id varies from attempt to attempt."""
        return next((number for number, id in enumerate(await self._children(), 1) if id == event_id), None)

    async def child(self, number: int) -> "WorkflowRun | None":
        children = list((await self._children()).values())
        return children[number - 1] if number <= len(children) else None

    async def batch(self, place: int | str) -> BegunBatch | None:
        """The batch with this number, or with this id. Version 0.1 sent no numbers, so its random ids are counted."""
        numbers: dict[str, int] = {}
        found: tuple[int, str] | None = None
        async for event in self._events():
            if found is not None and event.activity_task_started_event_attributes.scheduled_event_id == found[0]:
                return BegunBatch(found[1], True)
            scheduled = event.activity_task_scheduled_event_attributes
            if found is None and scheduled.activity_type.name == _payloads.ACTIVITY:
                (request,) = await activity.client().data_converter.decode(scheduled.input.payloads)
                if request.get("begin"):
                    run_id = request["run_id"]
                    if run_id.startswith((f"{self.workflow_id}/", _payloads.SAVED)) and _RANDOM_ID.fullmatch(run_id):
                        numbers.setdefault(run_id, request.get("number", len(numbers) + 1))
                    found = (event.event_id, run_id) if place in (run_id, numbers.get(run_id)) else None
        return None if found is None else BegunBatch(found[1], False)

    async def _successor(self) -> "WorkflowRun | None":
        run_id = ""
        async for event in self._events():
            details = getattr(event, event.WhichOneof("attributes") or "", None)
            run_id = getattr(details, "new_execution_run_id", "")
        return self.sibling(run_id) if run_id else None

    async def _children(self) -> dict[int, "WorkflowRun | None"]:
        """In order, by the id of the event that asked for each."""
        children: dict[int, WorkflowRun | None] = {}
        async for event in self._events():
            if event.HasField("start_child_workflow_execution_initiated_event_attributes"):
                children[event.event_id] = None
            elif event.HasField("child_workflow_execution_started_event_attributes"):
                started = event.child_workflow_execution_started_event_attributes
                ids = started.workflow_execution
                children[started.initiated_event_id] = WorkflowRun(
                    started.namespace or self.namespace, ids.workflow_id, ids.run_id
                )
        return children

    async def _events(self, page_size: int = 1000) -> AsyncGenerator[HistoryEvent, None]:
        request = GetWorkflowExecutionHistoryRequest(
            namespace=self.namespace,
            execution=WorkflowExecution(workflow_id=self.workflow_id, run_id=self.run_id),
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
