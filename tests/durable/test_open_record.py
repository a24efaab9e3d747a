"""A durable batch whose calls come back one by one, as they do from a framework."""

import pytest

from dsh_sched import ToolCall, policies, tool
from dsh_sched.aio import open_runtime
from dsh_sched.store import MemoryStore

pytestmark = pytest.mark.loops("asyncio")
CALLS = [ToolCall(name, "pay", {"to": name}) for name in "abc"]


@pytest.fixture
def paid():
    return []


@pytest.fixture
async def runtime(paid):
    @tool(is_concurrency_safe=True)
    async def pay(to: str) -> None:
        paid.append(to)

    async with open_runtime(store=MemoryStore()) as runtime:
        runtime.register(pay)
        policies.permissions(runtime, ask=["pay"])
        yield runtime


async def test_only_the_calls_that_are_submitted_again_run(runtime, paid):
    await runtime.run_batch(CALLS, run_id="r")
    async with runtime.open_batch(run_id="r") as batch:
        assert (batch.record.calls, batch.record.takes_more) == (CALLS, False)
        batch.record.answer({item.id: "allowed-once" for (item,) in batch.record.pending().values()})
        assert batch.record.pending() == {}
        batch.submit(CALLS[0])
        batch.record.keep_open()
    assert paid == ["a"]
    await runtime.resume("r")
    assert sorted(paid) == ["a", "b", "c"]


async def test_a_batch_that_was_kept_open_takes_more_calls(runtime, paid):
    for count in (1, 2, 3):
        async with runtime.open_batch(run_id="r") as batch:
            assert (batch.record.calls, batch.record.takes_more) == (CALLS[: count - 1], True)
            for call in CALLS[:count]:
                batch.submit(call)
            batch.record.keep_open()
    (run,) = await runtime.runs()
    assert (run.state, [item.call_id for item in run.pending], paid) == ("suspended", ["a", "b", "c"], [])


async def test_the_items_of_a_program_are_listed_under_its_call(runtime):
    agent = runtime.agent("coder")
    agent.present_as("both")
    program = ToolCall("p", "run_code", {"code": "await tools.pay(to='x')", "description": "Pay"})
    await agent.run_batch([program], run_id="r")
    async with agent.open_batch(run_id="r") as batch:
        assert {id: [item.name for item in items] for id, items in batch.record.pending().items()} == {"p": ["pay"]}
        batch.record.keep_open()
