"""Parking, suspension and answers."""

import time

import anyio
import pytest

from dsh_sched import AbortSignal, Accept, AnswerConflictError, Reject, Resolve, RunBusyError, ToolCall, UserMessage
from dsh_sched.providers import openai_chat
from durable.durable_kit import Bank, allow, call, codes, open_runtime

pytestmark = pytest.mark.loops

SUSPENDED, BEFORE = "SUSPENDED", "ABORTED_BEFORE_DISPATCH"


async def test_all_that_can_be_asked_is_asked_together_and_each_call_runs_and_commits_once():
    bank = Bank()
    calls = [call("a"), call("b", ask=True), call("c"), call("d", ask=True), call("e", "exclusive", ask=True)]
    batch = await bank.run(calls)
    assert (batch.suspended, batch.aborted, codes(batch)) == (True, False, ["ok", *[SUSPENDED] * 4])
    asked = {"kind": "approval", "name": "parallel", "arguments": {"ask": True}, "reason": "marked", "run_id": "r"}
    asked |= {"path": ["clerk"], "expires_at": None, "display_reason": None, "data": None}
    assert [pending.to_json() for pending in batch.pending] == [
        {"id": pending.id, "call_id": i, "asked_at": pytest.approx(time.time(), abs=60), **asked}
        for pending, i in zip(batch.pending, "bd", strict=True)
    ]
    assert (sorted(bank.effects), bank.commits) == (["a", "c"], ["a"])
    assert [(run.run_id, run.state, run.pending) for run in await bank.runs()] == [("r", "suspended", batch.pending)]

    batch = await bank.resume(allow(batch))
    assert (codes(batch), [pending.call_id for pending in batch.pending]) == (["ok"] * 4 + [SUSPENDED], ["e"])
    batch = await bank.run(calls, answers=allow(batch))
    assert (batch.suspended, batch.pending) == (False, [])
    assert [result.value for result in batch.results] == [f"did {i}" for i in "abcde"]
    assert (sorted(bank.effects), bank.commits) == (list("abcde"), list("abcde"))
    assert bank.is_log_balanced()

    again = await bank.run(calls)
    assert (again.results, again.calls, len(bank.effects), len(bank.commits)) == (batch.results, calls, 5, 5)
    assert [run.state for run in await bank.runs()] == ["finished"]


async def test_a_parked_call_frees_its_slot_and_keeps_its_claims_and_its_barrier():
    bank = Bank()
    calls = [call("a", "claimed", key="x", ask=True), call("b", "claimed", key="x"), call("c", "claimed", key="y")]
    async with bank.clerk(max_parallel=1) as clerk:
        await clerk.run_batch(calls, run_id="claims")
        await clerk.run_batch([call("d", "exclusive", ask=True), call("e")], run_id="barrier")
        await clerk.run_batch([call("f", ask=True), call("g", "claimed", key="z")], run_id="reads everything")
    assert bank.effects == ["c"]


async def test_what_is_not_answered_stays_pending_and_the_first_answer_stands():
    asked = []

    async def later(request):
        asked.append(request.execution.call_id)
        return "deferred"

    bank = Bank()
    async with bank.clerk(later) as clerk:
        first = await clerk.run_batch([call("a", ask=True), call("b", ask=True)], run_id="r")
        a, b = first.pending
        assert (await clerk.resume("r", {b.id: Reject("too much")})).pending == [a]
        with pytest.raises(AnswerConflictError, match="another answer") as caught:
            await clerk.resume("r", {a.id: "allowed-once", b.id: "allowed-once"})
        assert (caught.value.pending_id, bank.effects) == (b.id, [])
        batch = await clerk.resume("r", {a.id: "allowed-once", b.id: Reject("too much")})
    assert (codes(batch), bank.effects, asked) == (["ok", "NOT_APPROVED"], ["a"], ["a", "b"])
    assert "too much" in batch.results[1].text


async def test_a_call_passes_policy_again_and_a_rejection_holds_when_policy_no_longer_asks():
    bank = Bank()
    a, b = (await bank.run([call("a", ask=True), call("b", ask=True)])).pending
    async with open_runtime(store=bank.store) as runtime:
        runtime.register(bank.tool("parallel", is_concurrency_safe=True))
        runtime.guard(lambda execution: "frozen" if execution.call_id == "a" else None)
        batch = await runtime.agent("clerk").resume("r", {a.id: "allowed-once", b.id: "rejected"})
    assert (batch.results[0].text, codes(batch)[1], bank.effects) == ("Error: frozen", "NOT_APPROVED", [])


@pytest.mark.parametrize("wrong", ["retry", Resolve("x"), True, "yes"])
async def test_a_wrong_answer_raises_and_none_of_the_answers_is_taken(wrong):
    bank = Bank()
    batch = await bank.run([call("a", ask=True), call("b", ask=True)])
    a, b = batch.pending
    with pytest.raises(ValueError, match="does not answer"):
        await bank.resume({a.id: "allowed-once", b.id: wrong})
    with pytest.raises(ValueError, match="never had the pending id 'p-0'"):
        await bank.resume({a.id: "allowed-once", "p-0": "rejected"})
    assert ((await bank.resume()).pending, bank.effects) == (batch.pending, [])


async def test_an_id_belongs_to_its_own_run_and_a_run_to_its_agents_path():
    bank, calls = Bank(), [call("a", ask=True)]
    one = await bank.run(calls, "one")
    await bank.run(calls, "two")
    with pytest.raises(ValueError, match="never had"):
        await bank.resume(allow(one), "two")
    async with bank.clerk() as clerk:
        assert await clerk.agent("clerk").runs() == []
        with pytest.raises(LookupError, match="agent 'clerk/clerk' has no run 'one'"):
            await clerk.agent("clerk").resume("one")
        with pytest.raises(LookupError, match="no run 'three'"):
            await clerk.run_batch(calls, run_id="three", answers=allow(one))
        assert [run.run_id for run in await clerk.runs()] == ["one", "two"]


@pytest.mark.parametrize(
    "other",
    [
        [],
        [call("a", ask=True, n=1)] * 2,
        [call("b", ask=True, n=1)],
        [call("a", "exclusive", ask=True, n=1)],
        [call("a", ask=True, n=True)],
        [ToolCall.malformed("a", "parallel", "cut off")],
    ],
)
@pytest.mark.parametrize("streamed", [False, True])
async def test_other_calls_under_the_same_id_raise_and_lose_nothing(other, streamed):
    bank = Bank()
    batch = await bank.run([call("a", ask=True, n=1)])
    async with bank.clerk() as clerk:
        with pytest.raises(ValueError, match="exists, with other calls"):
            if not streamed:
                await clerk.run_batch(other, run_id="r")
            async with clerk.open_batch(run_id="r") as opened:
                for each in other:
                    opened.submit(each)
    assert codes(await bank.run([call("a", n=1, ask=True)], answers=allow(batch))) == ["ok"]


async def test_replaced_ids_and_broken_arguments_are_the_same_on_resuming():
    bank = Bank()
    calls = [call("", ask=True), call("x"), call("x"), ToolCall.from_json("y", "parallel", "{")]
    first = await bank.run(calls)
    second = await bank.run(calls, answers=allow(first))
    assert [c.call_id for c in second.calls] == [c.call_id for c in first.calls]
    assert codes(second) == codes(await bank.resume()) == ["ok", "ok", "ok", "INVALID_ARGS"]


async def test_a_recorded_result_is_whole_and_as_policy_left_it():
    async def body(args, ctx):
        ctx.defer_context(UserMessage("note", source={"k": [1]}))
        ctx.conclude_turn()
        return "secret"

    async def redact(execution, result, next):
        return await next() if result.is_error else Accept(value="***")

    bank, calls = Bank(), [call("a", "last"), call("b", fails=True)]
    async with bank.clerk() as clerk:
        clerk.register(bank.tool("last", body))
        clerk.on("tools/post-execute", redact)
        first = await clerk.run_batch(calls, run_id="r")
    again = await bank.resume()
    assert (again.results, again.contexts, again.concluded) == (first.results, first.contexts, True)
    assert again.results[0].value == "***"


@pytest.mark.parametrize("ordered", [True, False])
async def test_a_handle_gives_suspended_while_its_batch_is_open(ordered):
    bank = Bank()
    async with bank.clerk() as clerk, clerk.open_batch(run_id="r", ordered=ordered) as batch:
        handles = [batch.submit(c) for c in (call("a", ask=True), call("b"), call("c", "exclusive"))]
        seen = [(await handle.result()).is_error for handle in handles]
        assert (await batch.submit(call("d")).result()).error.info.code == SUSPENDED
    assert (seen, bank.effects) == ([True, ordered, True], ["b"])
    resumed = await bank.resume(allow(batch))
    assert [result.value for result in resumed.results] == [f"did {i}" for i in "abcd"]
    assert sorted(bank.commits) == list("abcd")


async def test_a_failure_before_the_suspension_still_stops_the_rest():
    bank = Bank()
    batch = await bank.run([call("a", ask=True), call("b", fails=True), call("c", "exclusive")], stop_on_error=True)
    assert codes(await bank.resume(allow(batch))) == ["ok", "MINE", "SKIPPED"]


async def test_an_abort_ends_a_run_for_good():
    bank, signal = Bank(), AbortSignal()
    async with bank.clerk() as clerk, clerk.open_batch(run_id="r", signal=signal) as batch:
        await batch.submit(call("a", ask=True)).result()
        batch.submit(call("b", hang=True))
        await bank.has_hung.wait()
        signal.abort()
    assert (codes(batch), batch.suspended, batch.aborted, batch.pending) == ([BEFORE, "ABORTED"], False, True, [])
    again = await bank.resume()
    assert (again.results, again.aborted, bank.effects, bank.commits) == (batch.results, True, ["b"], ["a", "b"])


async def test_a_suspended_run_can_be_aborted_and_only_an_ended_one_discarded():
    bank, calls = Bank(), [call("a"), call("b", ask=True), call("c")]
    suspended = await bank.run(calls)
    async with bank.clerk() as clerk:
        with pytest.raises(ValueError, match="has not ended"):
            await clerk.discard_run("r")
        batch = await clerk.abort_run("r")
        assert codes(batch) == ["ok", BEFORE, "ABORTED"]
        assert "had succeeded" in batch.results[2].text
        with pytest.raises(AnswerConflictError, match="no longer waits"):
            await clerk.resume("r", allow(suspended))
        assert (await clerk.resume("r")).results == batch.results
        assert [(run.state, run.pending) for run in await clerk.runs()] == [("aborted", [])]
        await clerk.discard_run("r")
        assert await clerk.runs() == []
        with pytest.raises(LookupError):
            await clerk.discard_run("r")
    assert (sorted(bank.effects), bank.commits) == (["a", "c"], ["a", "b", "c"])


async def test_a_run_has_one_holder_at_a_time():
    bank = Bank()
    async with bank.clerk() as clerk, clerk.open_batch(run_id="r") as batch:
        await batch.submit(call("a")).result()
        with pytest.raises(RunBusyError):
            await bank.resume()
        assert [run.state for run in await bank.runs()] == ["running"]


async def test_only_a_durable_call_can_wait_and_the_message_says_why():
    async def later(request):
        return "deferred"

    async def composite(args, ctx):
        return (await ctx.scope.execute(call("inner", ask=True), parent=ctx.token)).text

    bank = Bank()
    async with bank.clerk(later) as clerk:
        clerk.register(bank.tool("composite", composite))
        assert "run_id" in (await clerk.execute(call("a", ask=True))).text
        batch = await clerk.run_batch([call("b", "composite")], run_id="r")
    assert (batch.suspended, "beneath a composite tool" in batch.results[0].value) == (False, True)


async def test_an_error_listener_hears_whose_exception_has_parked_a_call():
    async def pausing(args, ctx):
        raise KeyError(ctx.call_id)

    bank, heard = Bank(), []
    async with bank.clerk() as clerk:
        clerk.register(bank.tool("pausing", pausing, is_concurrency_safe=True))
        clerk.propagate(KeyError)
        clerk.on("tools/error", lambda execution, error: heard.append((execution.call_id, *error.args)))
        with pytest.raises(KeyError):
            await clerk.run_batch([call("a", "pausing"), call("b", "pausing")], run_id="r")
    assert sorted(heard) == [("a", "a"), ("b", "b")]


async def test_a_propagated_exception_parks_its_call_and_the_others_go_on():
    class Pause(Exception):
        pass

    async def pausing(args, ctx):
        bank.keys.append(ctx.idempotency_key)
        if len(bank.effects) == 0:
            raise Pause
        return "went on"

    bank = Bank()
    async with bank.clerk() as clerk:
        clerk.register(bank.tool("pausing", pausing, is_concurrency_safe=True))
        clerk.propagate(Pause)
        await clerk.run_batch([], run_id="empty")
        with pytest.raises(Pause):
            async with clerk.open_batch(run_id="r") as batch:
                await batch.submit(call("a", "pausing")).result()
                batch.submit(call("b"))
        assert [(run.state, run.pending) for run in await clerk.runs()] == [("finished", []), ("suspended", [])]
        assert codes(await clerk.resume("r")) == ["ok", "ok"]
    assert (bank.effects, bank.keys[0] == bank.keys[2] != bank.keys[1]) == (["b"], True)


async def test_activity_tells_of_each_suspended_call_once():
    bank, heard = Bank(), []
    async with bank.clerk() as clerk:
        clerk.on("tools/activity", lambda event: heard.append((event.call_id, event.kind)))
        await clerk.run_batch([call("a", ask=True), call("b", "exclusive")], run_id="r")
    assert heard == [("a", "queued"), ("b", "queued"), ("a", "approval"), ("a", "suspended"), ("b", "suspended")]


async def test_misuse_raises_and_names_the_way_out():
    async with open_runtime() as runtime:
        assert runtime.store is None
        with pytest.raises(ValueError, match="need a store"):
            await runtime.run_batch([], run_id="r")
        with pytest.raises(ValueError, match="give its run_id"):
            await runtime.run_batch([], answers={"p": "rejected"})
    bank = Bank()
    batch = await bank.run([call("a", ask=True)])
    async with bank.clerk() as clerk:
        clerk.close()
        with pytest.raises(RuntimeError, match="is closed"):
            await clerk.resume("r", allow(batch))
    assert (await bank.resume()).pending == batch.pending


def chat_reply(*arguments):
    calls = [
        {"index": n, "id": f"c{n}", "type": "function", "function": {"name": "parallel", "arguments": text}}
        for n, text in enumerate(arguments)
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls}


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_suspended_turn_has_no_messages_and_the_same_reply_resumes_it(streamed):
    async def run(reply, **options):
        if not streamed:
            return await openai_chat.run(clerk, reply, run_id="r", **options)
        chunks = [{"choices": [{"index": 0, "delta": reply, "finish_reason": "tool_calls"}]}]
        return await openai_chat.run_stream(clerk, chunks, run_id="r", **options)

    bank, reply = Bank(), chat_reply('{"ask": true}', "{}")
    async with bank.clerk() as clerk:
        turn = await run(reply)
        assert (turn.messages, turn.batch.suspended) == ([], True)
        with pytest.raises(ValueError, match="other calls"):
            await run(chat_reply('{"ask": true}', '{"n": 1}'))
        turn = await run(reply, answers=allow(turn.batch))
    assert [message["content"] for message in turn.messages] == ["did c0", "did c1"]


async def test_a_broken_stream_ends_its_run_with_every_call_answered():
    async def chunks():
        yield {"choices": [{"index": 0, "delta": chat_reply('{"ask": true}', "{")}]}
        await anyio.sleep(0.01)
        raise ConnectionError

    bank = Bank()
    async with bank.clerk() as clerk:
        with pytest.raises(Exception, match="the stream broke") as caught:
            await openai_chat.run_stream(clerk, chunks(), run_id="r")
        assert [run.pending for run in await clerk.runs()] == [[]]
    turn = caught.value.turn
    assert (len(turn.messages), bank.effects) == (len(turn.assistant["tool_calls"]), [])
