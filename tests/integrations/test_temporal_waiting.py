"""Each way for a workflow to wait: for a job, in a sub-agent, until an expiry, and for a worker with the tool."""

import pytest

pytest.importorskip("temporalio", reason="temporalio is not installed: pip install 'dsh-sched[temporal]'")

from temporalio import activity
from temporalio.exceptions import ApplicationError

from dsh_sched import AnswerConflictError, Ask, Reject, Resolve, ToolCall, ToolRunContext, Wait, tool
from dsh_sched.aio import open_runtime
from dsh_sched.integrations.temporal import batch_activity, get_pending, send_answers
from dsh_sched.store import MemoryStore, RunStore
from temporal_kit import Service, call, has_completed, values
from temporal_server import until

pytestmark = pytest.mark.loops("asyncio")
both = pytest.mark.parametrize("cached", [0, 10], ids=["replayed at every step", "cached"])


@pytest.fixture
def jobs(service):
    """The callback ids of the exports that were started."""
    started = []

    @tool(is_concurrency_safe=True)
    async def export(ctx: ToolRunContext, expires_in: float | None = None, size: int = 1) -> int:
        started.append(ctx.idempotency_key)
        raise Wait("the export is running", data={"table": "t" * size}, expires_in=expires_in)

    service.runtime.register(export)
    return started


def record_of(service, outcome):
    hold = service.runtime.store.hold('["run"]', outcome["run_id"], create=False)
    hold.release()
    return b"".join(hold.entries)


async def test_a_wait_is_pending_with_its_fields_and_takes_a_value_or_a_rejection(service, jobs):
    async with service.worker():
        handle = await service.start([["a", "export", {}], ["b", "export", {"size": 20_000, "expires_in": 1e12}]])
        first, large = await until(lambda: get_pending(handle))
        assert first in await service.runtime.inbox()
        assert (first.kind, first.id, first.data) == ("input", jobs[0], {"table": "t"})
        assert (large.data, large.run_id, large.expires_at > 1e12) == (None, first.run_id, True)
        with pytest.raises(ValueError, match="is of kind 'input'"):
            await send_answers(handle, {first.id: "allowed-once"})
        await send_answers(handle, {first.id: Resolve("no number")}, by="a typo")
        (again, _) = await until(lambda: pending_count(handle, 2))
        assert "is not one of its tool's" in again.reason
        await send_answers(handle, {first.id: Resolve(7), large.id: Reject("it failed")}, by="the exporter")
        (outcome,) = await handle.result()
    assert (outcome["values"], len(jobs)) == ([7, "REJECTED"], 2)
    assert (record_of(service, outcome).count(b'"the exporter"'), b"a typo" in record_of(service, outcome)) == (
        2,
        False,
    )


async def pending_count(handle, count):
    pending = await get_pending(handle)
    return len(pending) == count and pending


@both
async def test_the_workflow_notices_an_answer_that_was_only_stored(service, jobs, cached):
    program = ["p", "run_code", {"description": "Export", "code": "return await tools.export() + 1"}]
    async with service.worker(max_cached_workflows=cached):
        handle = await service.start([program])
        await until(lambda: get_pending(handle))
        await service.runtime.answer(jobs[0], Resolve(41), by="webhook")
        (value,) = await values(handle)
    assert (value["result"], len(jobs)) == (42, 1)


async def test_an_answer_in_the_store_makes_a_later_one_to_the_workflow_raise(service):
    """The workflow never hears of the stored answer here, as its watch is never answered."""

    @activity.defn(name="dsh_sched.run_batch")
    async def without_watches(request: dict) -> dict:
        if "watch" in request:
            raise ApplicationError("not now")
        return await batch_activity(service.runtime)(request)

    async with service.worker([without_watches]):
        handle = await service.start([call("a", ask=True)])
        (pending,) = await until(lambda: get_pending(handle))
        await service.runtime.answer(pending.id, "rejected", by="ann")
        with pytest.raises(AnswerConflictError, match="another answer already, by 'ann'"):
            await send_answers(handle, {pending.id: "allowed-once"})
        await send_answers(handle, {pending.id: "rejected"})
        assert await values(handle) == ["NOT_APPROVED"]
    assert service.effects == []


class PlainStore(RunStore):
    """A store with no more than the methods that every store must have."""

    def __init__(self):
        self.inner = MemoryStore()

    def hold(self, scope, name, *, create):
        return self.inner.hold(scope, name, create=create)

    def summaries(self, scope):
        return self.inner.summaries(scope)

    def scopes(self):
        return self.inner.scopes()

    def close(self):
        self.inner.close()


@both
async def test_an_item_expires_on_the_workflows_timer_and_takes_no_answer_after(service, cached):
    """With this store nothing watches the run, so only a timer can end the wait."""
    async with open_runtime(store=PlainStore()) as runtime:
        plain = Service(service.client, runtime)
        async with plain.worker(max_cached_workflows=cached):
            handle = await plain.start([call("a", ask=True, expires_in=0.5), call("b", ask=True)])
            await until(lambda: has_completed(handle, 2))
            (waiting,) = await get_pending(handle)
            with pytest.raises(AnswerConflictError, match="no longer waits"):
                await send_answers(handle, {(await handle.query("noticed_ids"))[0]: "allowed-once"})
            await send_answers(handle, {waiting.id: "allowed-once"}, by="ann")
            assert await values(handle) == ["EXPIRED", "paid b"]
    assert plain.effects == ["b"]


async def test_an_approval_does_not_cover_another_reason(service):
    reasons = ["it is large"]

    async def ask(execution, next):
        return Ask(reasons[-1])

    service.runtime.on("tools/pre-execute", ask)
    async with service.worker():
        handle = await service.start([call("a")])
        (first,) = await until(lambda: get_pending(handle))
        reasons.append("the account is frozen")
        await send_answers(handle, {first.id: "allowed-once"})
        (second,) = await until(lambda: get_pending(handle))
        assert (second.reason, service.effects) == ("the account is frozen", [])
        await send_answers(handle, {second.id: "allowed-once"})
        assert await values(handle) == ["paid a"]


async def test_a_sub_agents_calls_wait_in_the_workflow(service):
    @tool(resumable=True)
    async def delegate(ctx: ToolRunContext) -> list[str]:
        async def think():
            service.effects.append("thought")
            return [call("a"), call("b", ask=True)]

        calls = [ToolCall(*each) for each in await ctx.step("plan", think)]
        batch = await service.runtime.agent("clerk").run_batch(calls, parent=ctx.token)
        return [result.value for result in batch.results]

    service.runtime.register(delegate)
    async with service.worker():
        handle = await service.start([["d", "delegate", {}]])
        (pending,) = await until(lambda: get_pending(handle))
        await send_answers(handle, {pending.id: "allowed-once"})
        assert await values(handle) == [["paid a", "paid b"]]
    assert service.effects == ["thought", "a", "b"]


@pytest.mark.parametrize("end", ["a worker has it", "rejected"])
async def test_a_call_that_a_worker_lacks_the_tool_for_keeps_its_approval(service, end):
    async with service.worker():
        handle = await service.start([call("a", ask=True)])
        (approval,) = await until(lambda: get_pending(handle))
    async with open_runtime(store=service.runtime.store) as lacking, service.worker([batch_activity(lacking)]):
        await send_answers(handle, {approval.id: "allowed-once"})
        (blocked,) = await until(lambda: get_pending(handle))
        assert blocked.kind == "blocked"
        if end == "rejected":
            await send_answers(handle, {blocked.id: "rejected"})
            assert await values(handle) == ["NOT_APPROVED"]
            return
    async with service.worker():
        assert await values(handle) == ["paid a"]
