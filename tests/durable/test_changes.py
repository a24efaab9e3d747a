"""Tools and policy change, and calls fail, while a run waits. Nobody is asked in vain, and no model is misled."""

import json
import threading

import anyio
import pytest

from dsh_sched import Ask, Deny, Reject, ToolCall
from dsh_sched._core.durable import history
from durable.durable_kit import Bank, SpiedStore, allow, ask_if_marked, call, codes
from loops import open_runtime

pytestmark = pytest.mark.loops

EARLIER = "may have had effects"


async def test_nobody_is_asked_anew_about_a_tool_that_is_gone():
    bank = Bank()
    waiting = await bank.run([call("a", ask=True)])
    async with open_runtime(store=bank.store) as runtime:
        runtime.on("tools/pre-execute", ask_if_marked)
        batch = await runtime.agent("clerk").resume("r")
    assert (codes(batch), batch.pending) == (["SUSPENDED"], waiting.pending)


@pytest.mark.parametrize("event", ["tools/pre-execute", "tools/execute"])
async def test_a_listener_that_fails_because_of_an_interruption_does_not_fail_its_call(event):
    bank = Bank()

    async def look_up(execution, next):
        bank.has_hung.set()
        try:
            await anyio.sleep_forever()
        except BaseException:
            raise ConnectionError("the policy service has gone") from None

    async def work():
        async with bank.clerk() as clerk:
            clerk.on(event, look_up)
            await clerk.run_batch([call("a")], run_id="r")

    await bank.interrupt(work)
    assert (codes(await bank.resume()), bank.effects) == (["ok"], ["a"])


async def test_the_log_has_a_refusal_that_came_as_an_answer():
    bank = Bank()
    first, second = (await bank.run([call("a", ask=True), call("b", ask=True)])).pending
    await bank.resume({first.id: "rejected", second.id: Reject("no")})
    decisions = [event["data"]["outcome"] for event in bank.log if event["type"] == "approval/decided"]
    assert decisions == ["deferred", "deferred", "rejected", "rejected"]


@pytest.mark.parametrize("change", ["denied", "gone"])
async def test_a_program_that_cannot_go_on_is_said_to_have_started(change):
    async def deny(execution, next):
        return Deny("not today")

    bank = Bank()
    code = "await tools.parallel()\nawait tools.parallel(ask=True)"
    async with bank.clerk(mode="both") as clerk:
        calls = [ToolCall("p", "run_code", {"description": "Pay", "code": code}), call("a")]
        waiting = await clerk.run_batch(calls, run_id="r")
    async with bank.clerk(mode="both" if change == "denied" else "native") as clerk:
        if change == "denied":
            clerk.on("tools/pre-execute", deny)
        batch = await clerk.resume("r", allow(waiting))
        if change == "gone":
            batch = await clerk.resume("r", {item.id: "rejected" for item in batch.pending})
        program, never_started = batch.results
    assert EARLIER in program.text
    assert EARLIER in program.error.message
    assert EARLIER not in never_started.text


async def test_an_open_approval_and_a_new_doubt_are_asked_in_turn():
    async def ask(execution, next):
        return Ask()

    async def resume_where_it_is_not_idempotent(answers):
        async with bank.clerk() as clerk:
            clerk.register(bank.tool("repeatable"))
            return await clerk.resume("r", answers)

    bank = Bank()
    await bank.interrupt(lambda: bank.run([call("a", "repeatable", hang=True)]))
    async with bank.clerk() as clerk:
        clerk.on("tools/pre-execute", ask)
        await clerk.resume("r")
    approval = await resume_where_it_is_not_idempotent({})
    doubt = await resume_where_it_is_not_idempotent(allow(approval))
    assert [item.kind for item in approval.pending + doubt.pending] == ["approval", "unknown"]
    assert codes(await resume_where_it_is_not_idempotent({doubt.pending[0].id: "retry"})) == ["ok"]


@pytest.mark.parametrize("is_slow", [False, True], ids=["parked before the failure", "parked after it"])
async def test_nobody_is_asked_about_a_call_that_a_failure_has_stopped(is_slow):
    has_failed = anyio.Event()

    async def later(request):
        if is_slow and request.execution.call_id == "c":
            await has_failed.wait()
            await anyio.sleep(0.02)
        return "deferred"

    bank = Bank()
    async with bank.clerk(later) as clerk:
        clerk.on("tools/activity", lambda activity: activity.kind == "ended" and has_failed.set())
        calls = [call("a", ask=True), call("b", fails=True), call("c", ask=True)]
        alone = await clerk.run_batch(calls[1:], run_id="alone", stop_on_error=True)
        waiting = await clerk.run_batch(calls, run_id="r", stop_on_error=True)
    assert (codes(alone), alone.suspended) == (["MINE", "SKIPPED"], False)
    assert [item.call_id for item in waiting.pending] == ["a"]
    assert codes(await bank.resume(allow(waiting))) == ["ok", "MINE", "SKIPPED"]
    assert bank.is_log_balanced()


async def test_the_writes_of_a_run_do_not_grow_with_all_that_it_has_pending():
    bank = Bank(SpiedStore())
    await bank.run([call(f"c{n}", ask=n < 150) for n in range(160)])
    *passing, last = [len(json.loads(summary)["pending"]) for _, summary in bank.store.appends]
    assert (max(passing), last) == (100, 150)


async def test_recorded_results_are_rebuilt_once_and_off_the_loop(monkeypatch):
    def spy(data):
        threads.append(threading.current_thread())
        return rebuild(data)

    bank, threads, rebuild = Bank(), [], history.result_from_json
    waiting = await bank.run([call("a"), call("b", ask=True), call("c")])
    monkeypatch.setattr(history, "result_from_json", spy)
    await bank.resume(allow(waiting))
    assert len(threads) == 2
    assert threading.current_thread() not in threads
