"""The workflow of the Temporal tests and benchmarks. Its module is imported again in the SDK's sandbox."""

import asyncio
import json
from datetime import timedelta

from temporalio import workflow
from temporalio.exceptions import ApplicationError

with workflow.unsafe.imports_passed_through():
    from dsh_sched import ToolCall
    from dsh_sched.integrations.temporal import Batches


@workflow.defn
class Turn:
    """Runs each of ``plan["batches"]`` at once. A call is a list of its id, name and arguments, or their raw text."""

    @workflow.init
    def __init__(self, plan: dict) -> None:
        self.batches = Batches(**{name: timedelta(seconds=value) for name, value in plan.get("options", {}).items()})
        self.notices = []

    @workflow.run
    async def run(self, plan: dict) -> list:
        runs = asyncio.gather(*(self.run_one(**batch) for batch in plan["batches"]))
        return await asyncio.wait_for(runs, plan.get("timeout"))

    @workflow.query
    def noticed(self) -> list:
        return [[item.call_id for item in pending] for pending in self.notices]

    @workflow.query
    def noticed_ids(self) -> list:
        return [item.id for pending in self.notices for item in pending]

    async def run_one(self, calls=None, notice_fails=False, padding=0, **options):
        async def notice(pending):
            self.notices.append(pending)
            if notice_fails:
                await workflow.execute_activity("missing", schedule_to_close_timeout=timedelta(seconds=0.1))

        if padding:  # A workflow's input could not hold several large batches.
            calls[0][2]["note"] = "x" * padding
        calls = calls and [ToolCall.from_json(*call) if isinstance(call[2], str) else ToolCall(*call) for call in calls]
        outcome = await self.batches.run(calls, on_pending=notice, **options)
        results = outcome.results
        return {
            "run_id": outcome.run_id,
            "aborted": outcome.aborted,
            "call_ids": outcome.call_ids,
            "values": results and [result.error.info.code if result.is_error else result.value for result in results],
            "texts": results and [result.text for result in results],
        }


@workflow.defn
class Story:
    """Takes its steps in order, and returns the values of its batches.

    A step is a batch's calls, or else a word and its argument: the attempt to ``fail`` on, the calls to ``save`` first,
    or the steps of a ``child`` or to ``continue`` with. A ``fresh`` call gets a new id each time, as from a model.
    """

    def __init__(self) -> None:
        self.batches = Batches()

    @workflow.run
    async def run(self, steps: list) -> list:
        values = []
        for step in steps:
            match step:
                case ["fail", last] if workflow.info().attempt <= last:
                    raise ApplicationError("the workflow's own fault")
                case ["fail", _]:
                    pass
                case ["child", more]:
                    values += await workflow.execute_child_workflow(Story.run, more)
                case ["continue", more]:
                    workflow.continue_as_new(more)
                case ["save", calls]:
                    run_id = await workflow.execute_activity("save", calls, start_to_close_timeout=timedelta(minutes=1))
                    values += [result.value for result in (await self.batches.run(run_id=run_id)).results]
                case ["fresh", name]:
                    await self.batches.run([ToolCall(str(workflow.uuid4()), name)])
                case calls:
                    outcome = await self.batches.run([ToolCall(*call) for call in calls])
                    values += [result.value for result in outcome.results]
        return values


@workflow.defn
class Upgraded:
    """Its first attempt starts the activity as version 0.1 did, and then waits to be failed."""

    def __init__(self) -> None:
        self.batches, self.must_fail = Batches(), False

    @workflow.signal
    def fail(self) -> None:
        self.must_fail = True

    @workflow.run
    async def run(self) -> list:
        if workflow.info().attempt > 1:
            return [(await self.batches.run([ToolCall(id, "pay", {})])).results[0].value for id in "abc"]
        for id in "ab":
            request = {
                "run_id": f"{workflow.info().workflow_id}/{workflow.uuid4()}",
                "context": None,
                "begin": True,
                "stop_on_error": False,
                "calls": json.dumps([{"call_id": id, "name": "pay", "arguments": {}}]),
            }
            await workflow.execute_activity("dsh_sched.run_batch", request, start_to_close_timeout=timedelta(minutes=1))
        await workflow.wait_condition(lambda: self.must_fail)
        raise ApplicationError("the workflow's own fault")
