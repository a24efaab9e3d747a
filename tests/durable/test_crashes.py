"""Interruptions, crashes and a store that fails: nothing is repeated in silence, and nothing is lost."""

import collections
import json
import pathlib
import threading

import anyio
import pytest

from dsh_sched import Accept, Resolve, RunBusyError, ToolExecutionSuccess, policies
from dsh_sched._core.durable import records
from dsh_sched._core.stores.index import IndexChange, Item
from dsh_sched.store import MemoryStore, RunFencedError, StoreError
from durable.durable_kit import CLERKS_RUNS, Bank, SpiedStore, allow, call, codes, entries_of, store_with

pytestmark = pytest.mark.loops

VERSION_1 = pathlib.Path(__file__).with_name("record-version-1.jsonl")


async def interrupted(bank, calls):
    await bank.interrupt(lambda: bank.run(calls))
    return await bank.resume()


@pytest.mark.parametrize(
    ("answer", "text", "runs"),
    [("retry", "did a", 2), ("fail", "may have had effects", 1), (Resolve("found"), "found", 1)],
)
async def test_an_interrupted_body_is_unknown_and_one_that_ended_keeps_its_outcome(answer, text, runs):
    bank = Bank()
    await bank.interrupt(lambda: bank.run([call("z"), call("a", hang=True), call("b", "exclusive")]))
    (listed,) = await bank.runs()
    batch = await bank.resume()
    assert [(pending.kind, pending.call_id) for pending in batch.pending] == [("unknown", "a")]
    assert (listed.state, listed.pending) == ("suspended", batch.pending)
    batch = await bank.resume({batch.pending[0].id: answer})
    assert text in batch.results[1].text
    assert codes(batch) == ["ok", "TOOL_OUTCOME_UNKNOWN" if answer == "fail" else "ok", "ok"]
    assert (collections.Counter(bank.effects), bank.commits) == ({"z": 1, "a": runs, "b": 1}, ["z", "a", "b"])
    assert len(set(bank.keys)) == 3
    assert bank.is_log_balanced()


async def test_the_closing_of_a_runtime_leaves_the_runs_of_other_tasks_to_be_resumed():
    bank, batches, release = Bank(), [], anyio.Event()

    async def whole(clerk):
        batches.append(await clerk.run_batch([call("a", hang=True)], run_id="r"))

    async def streamed(clerk):
        async with clerk.open_batch(run_id="open") as batch:
            await batch.submit(call("b")).result()
            group.start_soon(whole, clerk)
            await release.wait()

    async with anyio.create_task_group() as group:
        async with bank.clerk() as clerk:
            group.start_soon(streamed, clerk)
            await bank.has_hung.wait()
        assert [(run.run_id, run.state) for run in await bank.runs()] == [("open", "interrupted"), ("r", "suspended")]
        release.set()
    assert (codes(batches[0]), batches[0].aborted, bank.commits) == (["SUSPENDED"], False, ["b"])
    assert codes(await bank.run([call("b"), call("c")], "open")) == ["ok", "ok"]


async def test_an_idempotent_tool_runs_again_unasked_with_its_key_and_its_approval():
    bank = Bank()
    first = await bank.run([call("a", "repeatable", hang=True, ask=True)])
    await bank.interrupt(lambda: bank.resume(allow(first)))
    assert [(run.state, run.pending) for run in await bank.runs()] == [("interrupted", [])]
    assert (codes(await bank.resume()), bank.effects, len(set(bank.keys))) == (["ok"], ["a", "a"], 1)


async def test_a_tool_that_is_no_longer_idempotent_is_asked_about():
    bank = Bank()
    await bank.interrupt(lambda: bank.run([call("a", "repeatable", hang=True)]))
    async with bank.clerk() as clerk:
        clerk.register(bank.tool("repeatable"))
        assert [pending.kind for pending in (await clerk.resume("r")).pending] == ["unknown"]


async def test_a_retry_that_is_interrupted_is_a_new_question():
    bank = Bank()
    (first,) = (await interrupted(bank, [call("a", hang=True)])).pending
    bank.hanging, bank.has_hung = True, anyio.Event()
    await bank.interrupt(lambda: bank.resume({first.id: "retry"}))
    (second,) = (await bank.resume({first.id: "retry"})).pending
    assert (second.id != first.id, bank.effects) == (True, ["a", "a"])


async def test_a_resolved_value_is_validated_and_passes_post_execute():
    async def shout(execution, result, next):
        return Accept(value=result.value.upper())

    bank = Bank()
    (pending,) = (await interrupted(bank, [call("a", hang=True)])).pending
    async with bank.clerk() as clerk:
        clerk.on("tools/post-execute", shout)
        with pytest.raises(ValueError, match="not one of its tool's"):
            await clerk.resume("r", {pending.id: Resolve(5)})
        assert (await clerk.resume("r", {pending.id: Resolve("ok")})).results[0].value == "OK"


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(("ending", "kinds"), [("returns", []), ("raises", ["unknown"]), ("uncancellable", [])])
async def test_what_a_body_does_after_an_interruption_counts_only_if_it_is_surely_its_outcome(ending, kinds, wrapped):
    bank, is_cancelled = Bank(), anyio.Event()

    async def stubborn(args, ctx):
        bank.effects.append("a")
        bank.has_hung.set()
        with anyio.CancelScope(shield=ending != "uncancellable"):
            await is_cancelled.wait()
        if ending == "raises":
            raise ConnectionError("closed")
        return "done"

    async with bank.clerk() as clerk:
        clerk.register(bank.tool("stubborn", stubborn, cancellable=ending != "uncancellable"))
        if wrapped:
            policies.retry(clerk, ["*"], attempts=1)
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: clerk.run_batch([call("a", "stubborn")], run_id="r"))
            await bank.has_hung.wait()
            group.cancel_scope.cancel()
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.01)
            is_cancelled.set()
        assert bank.commits == []
        batch = await clerk.resume("r")
    assert ([pending.kind for pending in batch.pending], bank.effects) == (kinds, ["a"])
    assert kinds or batch.results[0].value == "done"


@pytest.mark.parametrize("fails", [False, True])
async def test_wrappers_that_an_interruption_cuts_short_get_the_bodys_result_on_resuming(fails):
    async def review(execution, next):
        result = await next()
        if bank.hanging:
            bank.has_hung.set()
            await anyio.sleep_forever()
        return await next() if result.is_error else ToolExecutionSuccess(f"reviewed: {result.value}")

    async def run():
        async with bank.clerk() as clerk:
            clerk.on("tools/execute", review)
            return await clerk.run_batch([call("a", fails=fails)], run_id="r")

    bank = Bank()
    for _ in range(2):
        bank.hanging, bank.has_hung = True, anyio.Event()
        await bank.interrupt(run)
        assert [(each.state, each.pending) for each in await bank.runs()] == [("interrupted", [])]
    (result,) = (await run()).results
    assert (result.text, bank.effects) == (("Error: no", ["a", "a"]) if fails else ("reviewed: did a", ["a"]))


async def test_a_commit_that_an_interruption_cuts_short_is_made_on_resuming():
    async def slow_audit(execution, result, next):
        bank.has_hung.set()
        await anyio.sleep_forever()

    bank = Bank()
    async with bank.clerk(abort_grace_ms=0) as clerk:
        clerk.on("tools/post-execute", slow_audit)
        await bank.interrupt(lambda: clerk.run_batch([call("a")], run_id="r"))
    assert (codes(await bank.resume()), bank.effects, bank.commits) == (["ok"], ["a"], ["a"])


async def test_calls_beneath_a_composite_tool_keep_their_keys_when_it_runs_again():
    async def composite(args, ctx):
        await ctx.scope.run_batch([call("", "exclusive"), call("", "exclusive")], parent=ctx.token)
        return (await ctx.scope.execute(call("", hang=True), parent=ctx.token)).text

    bank = Bank()
    async with bank.clerk() as clerk:
        clerk.register(bank.tool("composite", composite, idempotent=True))
        await bank.interrupt(lambda: clerk.run_batch([call("a", "composite")], run_id="r"))
        assert codes(await clerk.resume("r")) == ["ok"]
    assert (bank.keys[:3] == bank.keys[3:], len(set(bank.keys))) == (True, 3)


async def finish(bank, calls):
    """Allow all that is asked, and fail all that is unknown."""
    batch, unknown = await bank.run(calls), []
    while batch.suspended:
        unknown += [pending.call_id for pending in batch.pending if pending.kind == "unknown"]
        batch = await bank.resume({p.id: "fail" if p.kind == "unknown" else "allowed-once" for p in batch.pending})
    return batch, unknown


@pytest.mark.slow
async def test_a_record_cut_after_any_entry_goes_on_and_repeats_no_body():
    calls = [call("a"), call("b", ask=True), call("c", fails=True), call("d", "exclusive", ask=True), call("e")]
    whole = Bank()
    expected, _ = await finish(whole, calls)
    entries = entries_of(whole.store)
    for cut in range(len(entries) + 1):
        facts = [json.loads(entry) for entry in entries[:cut]]
        started, ended, committed = (
            {calls[int(fact["key"])].call_id for fact in facts if fact["type"] == kind}
            for kind in ("started", "ended", "committed")
        )
        bank = Bank(store_with(entries[:cut]))
        batch, unknown = await finish(bank, calls)
        assert sorted(bank.effects) == sorted(set("abcde") - started)
        assert bank.commits == sorted(set("abcde") - committed)
        assert set(unknown) == started - ended
        for each, result, wanted in zip(calls, batch.results, expected.results, strict=True):
            assert result.error.info.code == "TOOL_OUTCOME_UNKNOWN" if each.call_id in unknown else result == wanted


@pytest.mark.parametrize(("memo", "is_joined"), [("one\nline", True), ("x" * 200_000, False)], ids=["small", "large"])
async def test_the_entries_of_a_write_are_stored_as_one_unless_they_are_large(memo, is_joined):
    bank = Bank()
    batch = await bank.run([call("a", ask=True, memo=memo)])
    entries, hold = entries_of(bank.store), bank.store.hold(CLERKS_RUNS, "r", create=False)
    hold.release()
    assert (len(hold.entries) < len(entries)) == is_joined
    assert (await bank.resume()).pending[0].arguments["memo"] == memo
    assert codes(await bank.resume(allow(batch))) == ["ok"]


async def test_a_start_is_stored_before_its_body_and_an_outcome_before_its_commit_and_never_on_the_loop():
    def stored():
        return [json.loads(entry)["type"] for entries, _ in bank.store.appends for entry in entries]

    async def body(args, ctx):
        seen.append(stored()[-1])
        return "x"

    threads, seen = set(), []
    bank = Bank(SpiedStore(lambda entries: threads.add(threading.current_thread())))
    async with bank.clerk() as clerk:
        clerk.register(bank.tool("look", body))
        clerk.on("tools/result", lambda execution, result: seen.append(stored()[-1]))
        await clerk.run_batch([call("a", "look")], run_id="r")
    assert (seen, stored()[-1], threading.current_thread() in threads) == (["started", "ended"], "committed", False)


@pytest.mark.parametrize("make_store", [MemoryStore, SpiedStore], ids=["with an index", "with summaries"])
async def test_a_crashed_run_lists_its_call_in_flight(make_store):
    async def crash(args, ctx):
        assert [(run.state, run.pending) for run in await ctx.scope.runs()] == [("running", [])]
        bank.store.close()
        return "lost"

    bank = Bank(make_store())
    async with bank.clerk() as clerk:
        clerk.register(bank.tool("crash", crash))
        with pytest.raises(RunFencedError):
            await clerk.run_batch([call("a", "crash", n=1)], run_id="r")
    (run,) = await bank.runs()
    assert run.pending == (await bank.resume()).pending != []


@pytest.mark.parametrize("error", [StoreError("the store is down"), RunFencedError("fenced")])
@pytest.mark.parametrize("failing", range(4))
async def test_a_store_that_fails_stops_new_calls_and_the_run_can_be_resumed(error, failing):
    def fail_once(entries):
        if len(bank.store.appends) == failing and not effects_at_failure:
            effects_at_failure.append(list(bank.effects))
            raise error

    effects_at_failure, calls = [], [call(name, "exclusive") for name in "abc"]
    bank = Bank(SpiedStore(fail_once))
    with pytest.raises((StoreError, RunBusyError)) as caught:
        await bank.run(calls)
    assert (caught.value, [bank.effects]) == (error, effects_at_failure)
    _, unknown = await finish(bank, calls)
    assert bank.effects == list("abc")
    assert unknown == [] or isinstance(error, RunFencedError)


async def test_a_log_that_fails_leaves_the_run_to_be_resumed():
    class Full(list):
        def append(self, event):
            if event["type"] == "tool/result":
                raise OSError("disk full")

    bank = Bank()
    bank.log = Full()
    with pytest.raises(OSError, match="disk full"):
        await bank.run([call("a", "exclusive"), call("b", "exclusive")])
    bank.log = []
    assert (codes(await bank.resume()), bank.effects) == (["ok", "ok"], ["a", "b"])


async def test_past_the_limit_of_a_record_no_further_call_starts(monkeypatch):
    async def large(args, ctx):
        return "x" * 5_000

    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 5_000)
    bank = Bank()
    async with bank.clerk() as clerk:
        clerk.register(bank.tool("large", large))
        assert codes(await clerk.run_batch([call("a", "large"), call("b")], run_id="r")) == ["ok", "RECORD_FULL"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda entries: [entries[0].replace(b'"version":2', b'"version":3'), *entries[1:]], "newer dsh-sched"),
        (lambda entries: [*entries[:2], b"{", *entries[3:]], "damaged at entry 3"),
        (lambda entries: [entries[0], *entries[2:]], "damaged at entry"),
    ],
)
async def test_a_damaged_or_newer_record_is_refused_and_left_as_it_is(change, message):
    whole = Bank()
    await whole.run([call("a"), call("b", ask=True)])
    entries = change(entries_of(whole.store))
    bank = Bank(store_with(entries))
    with pytest.raises(StoreError, match=message):
        await bank.resume()
    assert (entries_of(bank.store), bank.effects) == (entries, [])


async def test_an_answered_item_of_the_first_version_leaves_the_index():
    store = store_with(VERSION_1.read_bytes().splitlines())
    approval, unknown = (await Bank(store_with(entries_of(store))).resume()).pending
    hold = store.hold(CLERKS_RUNS, "r", create=False)  # The migration of a store makes such items.
    hold.commit([], None, IndexChange("suspended", [Item(each.id, b"{}", 1.0) for each in (approval, unknown)]))
    hold.release()
    bank = Bank(store)
    await bank.resume({approval.id: "allowed-once"})
    assert [(run.state, [item.id for item in run.pending]) for run in await bank.runs()] == [
        ("suspended", [unknown.id])
    ]


async def test_a_record_of_the_first_version_resumes():
    bank = Bank(store_with(VERSION_1.read_bytes().splitlines()))
    batch = await bank.resume()
    assert [(pending.kind, pending.call_id) for pending in batch.pending] == [("approval", "c"), ("unknown", "e")]
    batch = await bank.resume({batch.pending[0].id: "allowed-once", batch.pending[1].id: Resolve("found")})
    assert [result.text for result in batch.results] == ["did a", "Error: no", "did c", "did d", "found"]
    assert (bank.effects, bank.commits) == (["c"], ["c", "d", "e"])
