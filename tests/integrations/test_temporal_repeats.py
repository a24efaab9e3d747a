"""What Temporal does again, or does too much of at once, repeats no effect and loses no answer."""

import asyncio
import uuid
from datetime import timedelta

import pytest

pytest.importorskip("temporalio", reason="temporalio is not installed: pip install 'dsh-sched[temporal]'")

from temporalio import activity
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import WorkflowFailureError
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from dsh_sched import Reject, ToolCall, tool
from dsh_sched.integrations.temporal import batch_activity, get_pending, save_calls, send_answers
from temporal_kit import call, has_completed, values
from temporal_server import until
from temporal_workflows import Story, Turn, Upgraded

pytestmark = pytest.mark.loops("asyncio")
A, B = [call("a")], [call("b")]


async def tell(service, *steps, attempts=1, name=None):
    policy = RetryPolicy(initial_interval=timedelta(milliseconds=10), maximum_attempts=attempts)
    name = name or str(uuid.uuid4())
    return await service.client.start_workflow(Story.run, steps, id=name, task_queue=service.queue, retry_policy=policy)


async def reset(service, handle):
    """Takes a run of a workflow back to its start."""
    request = ResetWorkflowExecutionRequest(
        namespace=service.client.namespace,
        workflow_execution=WorkflowExecution(workflow_id=handle.id, run_id=handle.run_id or handle.result_run_id),
        workflow_task_finish_event_id=3,
        reason="a test",
        request_id=str(uuid.uuid4()),
    )
    reply = await service.client.workflow_service.reset_workflow_execution(request)
    return service.client.get_workflow_handle(handle.id, run_id=reply.run_id)


async def refusal_of(handle):
    with pytest.raises(WorkflowFailureError) as caught:
        await handle.result()
    return caught.value.cause.cause


def records_in(store, scope):
    for each in store.summaries(scope):
        hold = store.hold(scope, each.name, create=False)
        yield each.name, hold
        hold.release()


def forget_notes(store):
    for _, hold in records_in(store, '["turns"]'):
        hold.delete()


def worker(service):
    @activity.defn
    async def save(calls: list) -> str:
        return await save_calls(service.runtime, [ToolCall(*each) for each in calls])

    return service.worker([batch_activity(service.runtime), save])


STORIES = {
    "batches": ([A, A, ["fail", 2], B], "aab"),
    "saved calls": ([["save", A], ["fail", 1], ["save", B]], "ab"),
    "children": ([["child", [A]], ["child", [A]], ["fail", 1], B], "aab"),
    "continued": ([A, ["continue", [["fail", 1], A, ["fail", 2], B]]], "aab"),
}


@pytest.mark.parametrize("story", STORIES)
async def test_retries_and_resets_get_the_recorded_results_and_new_work_still_runs(service, story):
    steps, effects = STORIES[story]
    async with worker(service):
        handle = await tell(service, *steps, attempts=3)
        result = await handle.result()
        assert result[-2:] == ["paid a", "paid b"]
        assert await (await reset(service, handle)).result() == result
        forget_notes(service.runtime.store)  # As if version 0.1 had begun the batches.
        assert await (await reset(service, handle)).result() == result
    assert service.effects == list(effects)
    assert [run.state for run in await service.runtime.runs()] == ["finished"] * len(effects)
    assert service.runtime.store.summaries('["temporal-calls"]') == []


async def test_a_new_workflow_under_an_old_id_is_new_work(service):
    async with worker(service):
        for _ in range(2):
            await (await tell(service, A, name=service.queue)).result()
    assert service.effects == ["a", "a"]


async def test_a_retry_that_brings_other_calls_is_refused(service):
    async with worker(service):
        error = await refusal_of(await tell(service, ["fresh", "pay"], ["fail", 1], attempts=2))
    assert ("other calls" in error.message, "new run_id" in error.message, len(service.effects)) == (True, True, 1)


@pytest.mark.parametrize("loss", ["discarded", "purged", "another agent's"])
async def test_a_reset_whose_record_is_not_found_runs_nothing(service, loss):
    async with worker(service):
        handle = await tell(service, A)
        await handle.result()
    (run,) = await service.runtime.runs()
    if loss == "discarded":
        await service.runtime.discard_run(run.run_id)
    elif loss == "purged":
        await service.runtime.purge()
    scope = service.runtime.agent("x") if loss == "another agent's" else service.runtime
    async with service.worker([batch_activity(scope)]):
        error = await refusal_of(await reset(service, handle))
    assert (error.type, service.effects) == ("LookupError", ["a"])


async def test_a_tenants_purge_leaves_nothing_of_it_and_a_reset_still_runs_nothing(service):
    tenant, store = service.runtime.agent("acme"), service.runtime.store
    async with service.worker([batch_activity(tenant)]):
        handle = await tell(service, ["child", [A]], A, name=f"acme-{service.queue}")
        await handle.result()
        await tenant.purge()
        left = [(scope, name, hold.entries) for scope in store.scopes() for name, hold in records_in(store, scope)]
        assert "acme" not in str(left)
        with pytest.raises(WorkflowFailureError):
            await (await reset(service, handle)).result()
    assert service.effects == ["a", "a"]


async def test_a_retry_goes_on_from_batches_that_were_sent_with_no_numbers(service):
    """As version 0.1 did, the first attempt sends no numbers and leaves no notes."""
    async with service.worker(workflows=[Upgraded]):
        options = {"id": service.queue, "task_queue": service.queue}
        policy = RetryPolicy(initial_interval=timedelta(milliseconds=10))
        running = await service.client.start_workflow(Upgraded.run, retry_policy=policy, **options)
        await until(lambda: has_completed(running, 2))
        forget_notes(service.runtime.store)
        await running.signal(Upgraded.fail)
        assert await running.result() == ["paid a", "paid b", "paid c"]
    assert service.effects == ["a", "b", "c"]


async def test_a_reset_while_an_approval_waits_asks_the_same_question(service):
    async with worker(service):
        handle = await tell(service, [call("a"), call("b", ask=True)])
        (pending,) = await until(lambda: get_pending(handle))
        again = await reset(service, handle)
        assert await until(lambda: get_pending(again)) == [pending]
        await send_answers(again, {pending.id: "allowed-once"})
        assert await again.result() == await (await reset(service, again)).result()
    assert service.effects == ["a", "b"]


@pytest.mark.parametrize("error", [OSError("key=hush"), KeyError("hush"), ApplicationError("no funds", type="Poor")])
async def test_a_propagated_exception_fails_the_workflow_and_its_body_runs_once(service, error):
    @tool
    async def charge() -> None:
        service.effects.append("charge")
        raise error

    service.runtime.register(charge)
    service.runtime.propagate(Exception)
    async with worker(service):
        handle = await tell(service, [["c", "charge", {}], call("a")])
        seen = await refusal_of(handle)
        assert await (await reset(service, handle)).result() == [None, None]
    assert (seen.type, service.effects) == (getattr(error, "type", type(error).__name__), ["charge"])
    assert await service.states() == ["aborted"]
    assert "hush" not in (await handle.fetch_history()).to_json()


async def test_stale_answers_during_a_long_batch_do_not_shut_out_a_real_one(service):
    async with service.worker():
        handle = await service.start([call("a", hang=True)], [call("b", ask=True)])
        (pending,) = await until(lambda: get_pending(handle))
        stale = [asyncio.create_task(send_answers(handle, {f"p-{n}": "rejected"})) for n in range(12)]

        async def some_wait():
            events = (await handle.fetch_history()).events
            return sum(event.HasField("workflow_execution_update_accepted_event_attributes") for event in events) >= 4

        await until(some_wait)
        await send_answers(handle, {pending.id: "allowed-once"})
        await until(lambda: "b" in service.effects)
        service.go_on.set()
        assert [outcome["values"] for outcome in await handle.result()] == [["paid a"], ["paid b"]]
        assert all(await asyncio.gather(*stale, return_exceptions=True))


async def test_an_answer_outlasts_a_spell_of_failing_workflow_tasks(service):
    async def is_failing():
        return (await handle.describe()).raw_description.pending_workflow_task.attempt >= 3

    plan = {"batches": [{"calls": [call("a", ask=True)]}]}
    options = {"id": service.queue, "task_queue": service.queue, "task_timeout": timedelta(seconds=3)}
    async with service.worker(max_cached_workflows=0):
        handle = await service.client.start_workflow(Turn.run, plan, **options)
        (pending,) = await until(lambda: get_pending(handle))
    async with service.worker(workflows=[Story], max_cached_workflows=0):  # It does not know this workflow.
        await handle.signal("anything")
        await until(is_failing)
        sending = asyncio.create_task(send_answers(handle, {pending.id: "allowed-once"}))
        with pytest.raises(RPCError):
            await handle.execute_update("dsh_sched.answer", {})
    async with service.worker():
        await sending
        assert await values(handle) == ["paid a"]


@pytest.mark.parametrize("cached", [0, 10], ids=["replayed at every step", "cached"])
async def test_large_batches_and_large_answers_at_once_all_get_through(service, cached):
    async def all_pending():
        pending = await get_pending(handle)
        return len(pending) == 5 and pending

    async with service.worker(max_cached_workflows=cached):
        handle = await service.start(*({"calls": [call(name, ask=True)], "padding": 880_000} for name in "abcde"))
        pending = await until(all_pending)
    sending = asyncio.gather(*(send_answers(handle, {item.id: Reject("x" * 880_000)}) for item in pending[1:]))
    async with service.worker(max_cached_workflows=cached):
        await sending
        await send_answers(handle, {pending[0].id: "allowed-once"})
        assert len(await handle.result()) == 5
    assert service.effects == [pending[0].call_id]
