"""`Wait`, expiry, approvals that are bound to their question, and answers that are stored from elsewhere."""

import json

import anyio
import pytest

from dsh_sched import (
    Accept,
    AnswerConflictError,
    Ask,
    Reject,
    Resolve,
    RunBusyError,
    ToolCall,
    ToolRunContext,
    UserMessage,
    Wait,
    policies,
    tool,
)
from dsh_sched._core.durable import records
from dsh_sched.store import MemoryStore, StoreError
from durable.durable_kit import Bank, SpiedStore, allow, call, codes, entries_of
from loops import open_runtime

pytestmark = pytest.mark.loops

EXPORT = [ToolCall("e", "export", {"table": "orders"})]


def exporter(started, before_waiting=None, **wait):
    @tool
    async def export(table: str, ctx: ToolRunContext) -> int:
        started.append(ctx.idempotency_key)
        ctx.defer_context(UserMessage("an export was begun"))
        if before_waiting is not None:
            await before_waiting(ctx)
        raise Wait("the export is running", data={"table": table}, **wait)

    return export


@pytest.fixture
def started():
    return []


@pytest.fixture
async def runtime(started):
    async with open_runtime(store=MemoryStore(), log=[]) as runtime:
        runtime.register(exporter(started))
        yield runtime


async def test_a_waiting_call_is_pending_under_its_key_and_its_body_never_runs_again(runtime, started):
    async def double(execution, result, proceed):
        return Accept(value=result.value * 2)

    agent = runtime.agent("acme").agent("chat")
    policies.retry(agent, ["export"])
    agent.on("tools/post-execute", double)
    (item,) = (await agent.run_batch(EXPORT, run_id="r")).pending
    assert (item.id, item.kind, item.reason, item.data) == (
        started[0],
        "input",
        "the export is running",
        {"table": "orders"},
    )
    assert (item.run_id, item.path, item.expires_at) == ("r", ("acme", "chat"), None)
    assert (await agent.resume("r")).pending == await runtime.inbox() == [item]
    batch = await agent.resume("r", {item.id: Resolve(21)})
    assert (batch.results[0].value, [each.text for each in batch.contexts]) == (42, ["an export was begun"])
    assert (len(started), await runtime.inbox()) == (1, [])


async def test_a_rejected_wait_fails_with_those_words(runtime):
    (item,) = (await runtime.run_batch(EXPORT, run_id="r")).pending
    batch = await runtime.resume("r", {item.id: Reject("the table is locked")})
    assert (codes(batch), batch.results[0].text) == (["REJECTED"], "Error: the table is locked")


async def test_outside_a_durable_run_a_body_cannot_wait_and_is_not_retried(runtime, started):
    policies.retry(runtime, ["export"], delay_ms=0)
    batch = await runtime.run_batch(EXPORT)
    assert (codes(batch), "run_id" in batch.results[0].text, len(started)) == (["CANNOT_WAIT"], True, 1)


async def test_a_program_simply_awaits_it(started):
    program = [ToolCall("p", "run_code", {"description": "Export", "code": "return 1 + await tools.export(table='t')"})]
    async with open_runtime(store=MemoryStore(), mode="both") as runtime:
        runtime.register(exporter(started))
        (item,) = (await runtime.run_batch(program, run_id="r")).pending
        await runtime.answer(item.id, Resolve(2))
        assert ((await runtime.resume("r")).results[0].text, len(started)) == ("3", 1)


async def test_an_error_listener_may_take_an_exception_for_a_wait(runtime, caplog):
    @tool
    async def defer() -> int:
        raise KeyError("later")

    runtime.register(defer)
    runtime.on("tools/error", lambda execution, error: Wait("deferred") if isinstance(error, KeyError) else None)
    (item,) = (await runtime.run_batch([ToolCall("d", "defer")], run_id="r")).pending
    assert (item.kind, item.reason, caplog.records) == ("input", "deferred", [])


async def test_an_abort_of_a_waiting_call_says_that_it_has_started(runtime):
    await runtime.run_batch(EXPORT, run_id="r")
    assert (codes(await runtime.abort_run("r")), await runtime.inbox()) == (["ABORTED"], [])


async def test_what_an_item_shows_has_no_secret_of_its_call():
    @tool(secret=["card"])
    async def pay(card: str) -> None:
        raise Wait(f"confirm {card}", data={"cards": [card]})

    log = []
    async with open_runtime(store=MemoryStore(), log=log) as runtime:
        runtime.register(pay)
        (item,) = (await runtime.run_batch([ToolCall("", "pay", {"card": "4242-4242"})], run_id="r")).pending
        assert "4242-4242" not in json.dumps([item.to_json(), [each.to_json() for each in await runtime.inbox()], log])
    assert item.reason == "confirm **********"


# Bad input.


@pytest.mark.parametrize("stored", [False, True], ids=["given to resume", "stored"])
@pytest.mark.parametrize(
    ("wrong", "cause"), [("allowed-once", "does not answer"), (Resolve("x"), "not one of its tool's")]
)
async def test_a_wrong_answer_is_refused_by_a_worker_without_the_tool_and_the_run_stays(runtime, stored, wrong, cause):
    (item,) = (await runtime.run_batch(EXPORT, run_id="r")).pending
    before = list(runtime.store.runs(()))
    async with open_runtime(store=runtime.store) as bare:
        with pytest.raises(ValueError, match=cause) as caught:
            await (bare.answer(item.id, wrong) if stored else bare.resume("r", {item.id: wrong}))
    assert (caught.value.pending_id, runtime.store.runs(())) == (item.id, before)
    assert (await runtime.resume("r", {item.id: Resolve(1)})).results[0].value == 1


@pytest.mark.parametrize("make", [Wait, Ask])
def test_data_that_is_not_json_and_a_wrong_expiry_are_refused(make):
    with pytest.raises(TypeError, match=r"data\.when is of type object"):
        make("why", data={"when": object()})
    for seconds in (0, -1, float("inf"), "60", True):
        with pytest.raises(ValueError, match="expires_in"):
            make("why", expires_in=seconds)


# Answers from elsewhere.


async def test_a_stored_answer_makes_the_run_ready_and_its_author_is_logged(started):
    log = []
    async with open_runtime(store=MemoryStore(), log=log) as runtime:
        runtime.register(exporter(started))
        acme, other = runtime.agent("acme"), runtime.agent("other")
        (item,) = (await acme.agent("chat").run_batch(EXPORT, run_id="r")).pending
        assert (await other.inbox(), await runtime.runs(), await runtime.runs(below=True, state="ready")) == (
            [],
            [],
            [],
        )
        with pytest.raises(LookupError):
            await other.answer(item.id, Resolve(1))
        for _ in range(2):
            await acme.answer(item.id, Resolve(1), by="export-service")
        with pytest.raises(AnswerConflictError, match="export-service"):
            await runtime.answer(item.id, Resolve(2))
        with pytest.raises(AnswerConflictError, match="export-service"):
            await acme.agent("chat").resume("r", {item.id: Resolve(2)})
        (ready,) = await runtime.runs(below=True, state="ready")
        assert (ready.path, ready.run_id, ready.pending) == (("acme", "chat"), "r", [])
        assert (await acme.agent("chat").resume("r")).results[0].value == 1
        await acme.answer(item.id, Resolve(1))
        assert [run.state for run in await runtime.runs(below=True)] == ["finished"]
    (opened,), (answered,) = ([e["data"] for e in log if e["type"] == f"pending/{t}"] for t in ("opened", "answered"))
    assert (opened["pendingId"], opened["kind"], opened["path"]) == (item.id, "input", ["acme", "chat"])
    assert (answered["answer"], answered["by"]) == ("resolved", "export-service")
    assert answered["answeredAt"] >= answered["askedAt"] - 1


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_job_may_answer_before_its_body_has_raised_wait(started, streamed):
    async with open_runtime(store=MemoryStore()) as runtime:
        runtime.register(exporter(started, lambda ctx: runtime.answer(ctx.idempotency_key, Resolve(7))))
        if streamed:
            async with runtime.open_batch(run_id="r") as batch:
                assert (await batch.submit(EXPORT[0]).result()).value == 7
        else:
            assert (await runtime.run_batch(EXPORT, run_id="r")).results[0].value == 7
        assert ([run.state for run in await runtime.runs()], len(started)) == (["finished"], 1)


async def test_a_jobs_answer_settles_a_call_whose_host_stopped_before_it_could_wait(started):
    async def stop(ctx):
        scope.cancel()
        await anyio.sleep_forever()

    async with open_runtime(store=MemoryStore()) as runtime:
        runtime.register(exporter(started, stop))
        with anyio.CancelScope() as scope:
            await runtime.run_batch(EXPORT, run_id="r")
        assert [item.kind for item in await runtime.inbox()] == ["unknown"]
        await runtime.answer(started[0], Resolve(7))
        assert ((await runtime.resume("r")).results[0].value, len(started), await runtime.inbox()) == (7, 1, [])


async def test_the_holder_takes_an_answer_that_is_stored_while_it_runs():
    async def approve_the_other(args, ctx):
        while not (items := await ctx.scope.inbox()):
            await anyio.sleep(0.001)
        await ctx.scope.answer(items[0].id, "allowed-once")
        return "done"

    bank = Bank()
    async with bank.clerk() as clerk:
        clerk.register(bank.tool("slow", approve_the_other, is_concurrency_safe=True))
        batch = await clerk.run_batch([call("a", ask=True), call("b", "slow")], run_id="r")
    assert (codes(batch), bank.effects, bank.commits) == (["ok", "ok"], ["a"], ["a", "b"])


async def test_nothing_runs_on_an_answer_that_another_got_in_ahead_of():
    bank = Bank()
    (item,) = (await bank.run([call("a", ask=True)])).pending
    async with bank.clerk() as clerk:
        with pytest.raises(AnswerConflictError):
            async with clerk.open_batch(run_id="r") as batch:
                await clerk.answer(item.id, "rejected")
                batch.record.answer({item.id: "allowed-once"})
                batch.submit(call("a", ask=True))
        assert (codes(await clerk.resume("r")), bank.effects) == (["NOT_APPROVED"], [])


async def test_the_inbox_pages_and_a_purge_erases_one_tenant(runtime):
    for tenant, run_id in (("acme", "1"), ("other", "2"), ("acme", "3")):
        await runtime.agent(tenant).agent("chat").run_batch(EXPORT, run_id=run_id)
    first = await runtime.inbox(limit=2)
    for after in (first[-1], first[-1].id):
        assert [item.run_id for item in first + await runtime.inbox(after=after)] == ["1", "2", "3"]
    async with runtime.agent("acme").open_batch(run_id="held") as batch:
        await batch.submit(EXPORT[0]).result()
        with pytest.raises(RunBusyError, match="'held'"):
            await runtime.agent("acme").purge()
    assert (await runtime.agent("acme").purge(before=0), await runtime.agent("acme").purge()) == (0, 3)
    assert [item.run_id for item in await runtime.inbox()] == ["2"]


async def test_a_store_without_an_index_serves_runs_and_names_what_it_lacks(started):
    async with open_runtime(store=SpiedStore()) as runtime:
        runtime.register(exporter(started))
        (item,) = (await runtime.run_batch(EXPORT, run_id="r")).pending
        assert [run.pending for run in await runtime.runs()] == [[item]]
        for method, attempt in (("inbox", runtime.inbox), ("purge", runtime.purge)):
            with pytest.raises(StoreError, match=f"RunStore.{method}"):
                await attempt()
        assert (await runtime.resume("r", {item.id: Resolve(1)})).results[0].value == 1


# Expiry.


async def ask_for_a_minute(execution, proceed):
    return Ask("quickly", {"en": "Now?"}, data={"n": 1}, expires_in=60)


@pytest.mark.parametrize("kind", ["approval", "input"])
async def test_past_its_expiry_an_item_takes_no_answer_and_its_call_fails(manual_clock, started, kind):
    answer = "allowed-once" if kind == "approval" else Resolve(1)
    async with open_runtime(store=MemoryStore()) as runtime:
        runtime.register(exporter(started, expires_in=60))
        if kind == "approval":
            runtime.on("tools/pre-execute", ask_for_a_minute)
        (item,) = (await runtime.run_batch(EXPORT, run_id="r")).pending
        assert (item.kind, item.expires_at - item.asked_at) == (kind, pytest.approx(60))
        manual_clock.jump(50)
        assert (await runtime.resume("r")).pending == [item]
        manual_clock.jump(50)
        for _ in range(2):
            with pytest.raises(AnswerConflictError, match="has expired"):
                await runtime.resume("r", {item.id: answer})
            assert codes(await runtime.resume("r")) == ["EXPIRED"]
    assert len(started) == (kind == "input")


async def test_a_live_approver_gets_the_data_and_is_cut_off_at_the_expiry(virtual_clock, started):
    async def slow(request):
        seen.append((request.display_reason, request.data))
        await anyio.sleep(61)
        return "allowed-once"

    seen = []
    async with open_runtime() as runtime:
        runtime.register(exporter(started))
        runtime.on("tools/pre-execute", ask_for_a_minute)
        batch = await runtime.agent("a", approver=slow).run_batch(EXPORT)
        assert (codes(batch), anyio.current_time()) == (["EXPIRED"], pytest.approx(60, abs=0.01))
    assert (started, seen) == ([], [({"en": "Now?"}, {"n": 1})])


# Approvals.


async def test_an_approval_covers_only_the_reason_that_was_shown():
    async def resume_where_policy_asks(reason, answers):
        async def ask(execution, proceed):
            return Ask(reason)

        async with bank.clerk() as clerk:
            clerk.on("tools/pre-execute", ask)
            return await clerk.run_batch([call("a")], run_id="r", answers=answers)

    bank = Bank()
    first = await resume_where_policy_asks("over 100", None)
    second = await resume_where_policy_asks("the account is frozen", allow(first))
    assert ([item.reason for item in second.pending], bank.effects) == (["the account is frozen"], [])
    assert second.pending[0].id != first.pending[0].id
    assert (codes(await resume_where_policy_asks("the account is frozen", allow(second))), bank.effects) == (
        ["ok"],
        ["a"],
    )


async def test_asking_ahead_opens_the_items_of_exclusive_calls_in_one_round():
    bank, calls = Bank(), [call("a", "exclusive", ask=True), call("b", "exclusive"), call("c", "exclusive", ask=True)]
    async with bank.clerk() as clerk, clerk.open_batch(run_id="r") as batch:
        batch.record.ask_ahead()
        for each in calls:
            await batch.submit(each).result()
        assert list(batch.record.pending()) == ["a", "c"]
    assert (bank.effects, codes(await bank.resume(allow(batch))), bank.effects) == (
        list("abc"),
        ["ok"] * 3,
        list("abc"),
    )


# Size and cost.


async def test_arguments_that_would_take_a_record_past_its_limit_are_not_stored(monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 55_000)
    bank, calls = Bank(), [call(f"c{n}", text="x" * 10_000) for n in range(8)]
    assert codes(await bank.run(calls)) == codes(await bank.run(calls)) == ["ok"] * 5 + ["RECORD_FULL"] * 3
    assert sum(map(len, entries_of(bank.store))) < 58_000


async def test_the_work_for_a_streamed_approval_does_not_grow_with_those_before_it(monkeypatch):
    from dsh_sched._core.durable.history import History

    made, make = [], History.pending
    monkeypatch.setattr(History, "pending", lambda history, question: made.append(1) or make(history, question))
    async with Bank().clerk() as clerk, clerk.open_batch(run_id="r") as batch:
        for number in range(100):
            await batch.submit(call(f"c{number}", ask=True)).result()
    assert (len(made) <= 300, len(batch.pending)) == (True, 100)


async def test_a_read_only_call_waits_for_no_disk_but_its_result_is_stored_before_the_next_effect(manual_clock):
    def stored():
        return [json.loads(entry)["type"] for entries, _ in bank.store.appends for entry in entries]

    async def look(args, ctx):
        seen.append(stored())
        return "x"

    bank, seen = Bank(SpiedStore()), []
    async with bank.clerk() as clerk:
        clerk.register(bank.tool("read", look, read_only=True))
        clerk.register(bank.tool("write", look))
        await clerk.run_batch([call("a", "read"), call("b", "read"), call("c", "write")], run_id="r")
    assert (seen[0], seen[1], seen[2].count("ended"), stored().count("started")) == ([], [], 2, 1)
