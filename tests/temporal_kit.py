"""A runtime and its Temporal workers within a test's process, and ways to watch their workflows."""

import asyncio
import uuid
from datetime import timedelta

import pytest
from temporalio.client import WorkflowExecutionStatus, WorkflowFailureError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from dsh_sched import Ask, ToolDefinition, ToolOutputDefinition
from dsh_sched.integrations.temporal import batch_activity
from temporal_workflows import Story, Turn


def call(call_id, **arguments):
    return [call_id, "pay", arguments]


async def ask_if_marked(execution, next):
    return (
        Ask("marked", expires_in=execution.arguments.get("expires_in"))
        if execution.arguments.get("ask")
        else await next()
    )


class Service:
    """One runtime and its workers. A call with ``hang`` waits for ``go_on``, and takes a while to clean up."""

    def __init__(self, client, runtime):
        self.client, self.runtime, self.queue = client, runtime, str(uuid.uuid4())
        self.effects, self.go_on = [], asyncio.Event()
        output = ToolOutputDefinition({"type": "string"})
        runtime.register(ToolDefinition("pay", "", {"type": "object"}, output, self.pay, is_concurrency_safe=True))
        runtime.on("tools/pre-execute", ask_if_marked)

    async def pay(self, args, ctx):
        self.effects.append(ctx.call_id)
        if args.get("hang"):
            try:
                await self.go_on.wait()
            finally:
                await asyncio.sleep(0.1)
                self.effects.append("cleaned up")
        return f"paid {ctx.call_id}" + "!" * args.get("size", 0)

    def worker(self, activities=None, workflows=(Story, Turn), **options):
        return Worker(
            self.client,
            task_queue=self.queue,
            workflows=workflows,
            activities=[batch_activity(self.runtime)] if activities is None else activities,
            max_heartbeat_throttle_interval=timedelta(seconds=0.05),
            workflow_runner=UnsandboxedWorkflowRunner(),  # The workers in processes of their own have the sandbox.
            **options,
        )

    async def start(self, *batches, **plan):
        batches = [batch if isinstance(batch, dict) else {"calls": batch} for batch in batches]
        plan = {"batches": batches, **plan}
        return await self.client.start_workflow(Turn.run, plan, id=str(uuid.uuid4()), task_queue=self.queue)

    async def states(self):
        return [run.state for run in await self.runtime.runs()]

    async def codes(self):
        (run,) = await self.runtime.runs()
        return [result.error and result.error.info.code for result in (await self.runtime.resume(run.run_id)).results]


async def values(handle):
    (outcome,) = await handle.result()
    return outcome["values"]


async def activities_of(handle, state="scheduled"):
    """How many there are, less those that only watch."""
    events, name = (await handle.fetch_history()).events, f"activity_task_{state}_event_attributes"
    watches = {event.event_id for event in events if event.user_metadata.summary.data}
    ids = [getattr(getattr(e, name), "scheduled_event_id", e.event_id) for e in events if e.HasField(name)]
    return len(set(ids) - watches)


async def has_completed(handle, activities):
    return await activities_of(handle, "completed") == activities


async def is_cancelled(handle):
    with pytest.raises(WorkflowFailureError):
        await handle.result()
    return (await handle.describe()).status == WorkflowExecutionStatus.CANCELED
