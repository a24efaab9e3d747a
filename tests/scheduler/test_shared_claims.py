"""Claims that hold across the batches, programs and agents of a runtime."""

import tracemalloc

import anyio
import pytest

from dsh_sched import Ask, Claims, ToolCall
from loops import open_runtime
from scheduling import claim, exc, inside, open_bench, outcomes, par, plain_tool, shared

pytestmark = pytest.mark.loops

BEFORE = "ABORTED_BEFORE_DISPATCH"


async def test_they_hold_across_batches_streams_and_bare_calls_in_order_of_arrival(virtual_clock):
    async with open_bench() as bench, anyio.create_task_group() as group:
        group.start_soon(bench.runtime.agent("x").run_batch, [shared("batch", 9, writes=["k"])])
        await anyio.sleep(1)
        group.start_soon(bench.runtime.execute, shared("bare", 1, writes=["k/below"]))
        await anyio.sleep(1)
        async with bench.runtime.agent("y").open_batch() as batch:
            batch.submit(shared("stream", 1, reads=["k"]))
            batch.submit(shared("elsewhere", 1, writes=["other"]))
    assert bench.starts == {"batch": 0, "elsewhere": 2, "bare": 9, "stream": 10}


async def test_they_do_not_hold_against_other_calls_or_another_runtime(virtual_clock):
    async with open_bench() as bench, open_bench() as other, anyio.create_task_group() as group:
        group.start_soon(other.apart, shared("other", 1, writes=["k"], at=1))
        await bench.apart(shared("a", 9, writes=["k"]), claim("b", 1, writes=["k"], at=1), exc("c", at=2))
    assert (bench.starts, other.starts) == ({"a": 0, "b": 1, "c": 2}, {"other": 1})


async def test_readers_overlap_and_a_stream_of_them_does_not_starve_a_writer(virtual_clock):
    readers = [shared(f"r{n}", 3, reads=["k"], at=n) for n in range(20)]
    async with open_bench() as bench:
        await bench.apart(*readers, shared("writer", 1, writes=["k"], at=1.5))
    assert [bench.starts[name] for name in ("r0", "r1", "writer", "r2", "r3")] == [0, 1, 4, 5, 5]


async def test_they_are_taken_all_at_once_so_opposite_orders_cannot_deadlock(virtual_clock):
    calls = [shared("a", 5, writes=["x"]), shared("b", 7, writes=["y"])]
    calls += [shared("xy", 1, writes=["x", "y"], at=1), shared("yx", 1, writes=["y", "x"], at=2)]
    async with open_bench() as bench:
        await bench.apart(*calls)
    assert (bench.starts["xy"], bench.starts["yx"]) == (7, 8)


async def test_they_are_taken_after_admission_and_given_back_before_the_commit(virtual_clock):
    async def ask(execution, next):
        return Ask() if execution.call_id == "asked" else await next()

    async def approver(request):
        await anyio.sleep(10)
        return "allowed-once"

    async def audit(execution, result, next):
        await anyio.sleep(100)
        return await next()

    async with open_bench() as bench:
        bench.runtime = bench.runtime.agent("all", approver=approver)
        bench.runtime.on("tools/pre-execute", ask)
        bench.runtime.on("tools/post-execute", audit)
        await bench.apart(shared("asked", 1, writes=["k"]), shared("later", 20, writes=["k"], at=1))
    assert bench.starts == {"later": 1, "asked": 21}


async def test_they_hold_for_a_call_that_is_exclusive_in_its_batch(virtual_clock):
    async with open_bench() as bench, anyio.create_task_group() as group:
        group.start_soon(bench.apart, shared("first", 5, writes=["k"]), shared("last", writes=["k"], at=2))
        await anyio.sleep(1)
        await bench.runtime.run_batch([shared("exclusive", 3, writes=["k"]), par("behind")], stop_on_error=True)
    assert bench.starts == {"first": 0, "exclusive": 5, "behind": 8, "last": 8}


async def test_an_aborted_waiter_leaves_the_line_at_once_and_frees_those_behind_it(virtual_clock):
    calls = [shared("r1", 9, reads=["k"]), shared("w", writes=["k"], at=1, abort_at=3), shared("r2", reads=["k"], at=2)]
    async with open_bench() as bench:
        await bench.apart(*calls)
    assert (bench.outcomes_of("w"), bench.commits["w"], bench.starts) == ([BEFORE], 3, {"r1": 0, "r2": 3})


@pytest.mark.parametrize("ending", ["abort", "timeout", "error"])
async def test_a_holder_keeps_them_until_its_body_has_really_ended(virtual_clock, ending):
    arguments = {"seconds": 9, "shield": True, "fails": ending == "error"} | (
        {"abort_at": 1} if ending == "abort" else {}
    )
    options = {
        "claims": lambda _: Claims(writes=["k"]),
        "timeout_ms": 1000 if ending == "timeout" else None,
    }
    async with open_bench() as bench:
        bench.runtime.register(plain_tool("holder", bench.body, **options))
        await bench.apart(ToolCall("a", "holder", arguments), shared("b", writes=["k"], at=2))
    assert bench.results["a"].is_error
    assert bench.starts["b"] == 9


async def test_the_wait_is_no_part_of_the_timeout(virtual_clock):
    async with open_bench() as bench:
        claims = Claims(writes=["k"])
        bench.runtime.register(plain_tool("timed", bench.body, claims=lambda _: claims, timeout_ms=2000))
        await bench.apart(shared("a", 9, writes=["k"]), ToolCall("b", "timed", {"seconds": 1, "at": 1}))
    assert (bench.outcomes_of("b"), bench.ends["b"]) == (["ok"], 10)


async def test_closing_the_runtime_or_the_agent_answers_a_waiter_without_running_it(virtual_clock):
    async with anyio.create_task_group() as group, open_bench() as bench:
        closing = bench.runtime.agent("closing")
        group.start_soon(closing.execute, shared("first", 2, writes=["k"]))
        group.start_soon(bench.apart, shared("holder", 9, writes=["k"], at=1.5), shared("waiter", writes=["k"], at=3))
        await anyio.sleep(1)
        group.start_soon(closing.execute, shared("orphan", writes=["k"]))
        await anyio.sleep(0.2)
        closing.close()
        await anyio.sleep(4)
    assert bench.outcomes_of("first", "orphan", "holder", "waiter") == ["ok", "AGENT_CLOSED", "ABORTED", BEFORE]


async def test_a_nested_call_uses_what_its_ancestors_hold_ahead_of_those_who_wait_for_them(virtual_clock):
    child = par("child", nested=inside(shared("grandchild", 1, writes=["k/x"])))
    async with open_bench() as bench:
        await bench.apart(shared("top", 2, writes=["k"], nested=inside(child)), shared("rival", writes=["k"], at=1))
    assert bench.starts == {"top": 0, "child": 2, "grandchild": 2, "rival": 3}


async def test_cousins_exclude_each_other_though_their_ancestor_holds_the_claim(virtual_clock):
    children = [par(name, n, nested=inside(shared(f"{name}1", 5, writes=["k"]))) for n, name in enumerate("ab")]
    async with open_bench() as bench:
        await bench.apart(shared("top", writes=["k"], nested=inside(*children)))
    assert (bench.starts["a1"], bench.starts["b1"]) == (0, 5)


async def test_a_nested_write_waits_for_those_who_read_beside_its_ancestor(virtual_clock):
    top = shared("top", 1, reads=["k"], nested=inside(shared("write", 1, writes=["k"])))
    async with open_bench() as bench:
        await bench.apart(top, shared("reader", 5, reads=["k"]), shared("late", reads=["k"], at=2))
    assert (bench.starts["write"], bench.starts["late"]) == (5, 6)


async def test_a_stream_of_nested_readers_does_not_starve_a_writer(virtual_clock):
    readers = [shared(f"t{n}", writes=[f"own/{n}"], at=n, nested=inside(shared(f"r{n}", 3, ["k"]))) for n in range(20)]
    async with open_bench() as bench:
        await bench.apart(*readers, shared("writer", 1, writes=["k"], at=1.5))
    assert bench.starts["writer"] == 4


@pytest.mark.parametrize("ring", [2, 3, 7])
async def test_the_wait_that_closes_a_ring_fails_and_all_others_go_on(virtual_clock, ring):
    inner = [shared(f"inner{n}", 1, writes=[str((n + 1) % ring)]) for n in range(ring)]
    async with open_bench() as bench:
        await bench.apart(*(shared(f"top{n}", n + 1, writes=[str(n)], nested=inside(inner[n])) for n in range(ring)))
    assert bench.outcomes_of(*(call.call_id for call in inner)) == ["ok"] * (ring - 1) + ["CLAIM_DEADLOCK"]
    assert bench.commits[inner[-1].call_id] == ring


async def test_of_two_readers_that_both_go_on_to_write_the_second_fails(virtual_clock):
    calls = [shared(f"r{n}", n, reads=["k"], nested=inside(shared(f"w{n}", writes=["k"]))) for n in (1, 2)]
    async with open_bench() as bench:
        await bench.apart(*calls)
    assert bench.outcomes_of("w1", "w2") == ["ok", "CLAIM_DEADLOCK"]


async def test_a_nested_call_without_the_token_fails_and_is_told_of_it(virtual_clock):
    async with open_bench() as bench:
        await bench.apart(shared("top", writes=["k"], without_token=True, nested=inside(shared("in", writes=["k"]))))
    assert bench.outcomes_of("top", "in") == ["ok", "CLAIM_DEADLOCK"]
    assert "parent=ctx.token" in bench.results["in"].text


@pytest.mark.parametrize("broken", [lambda: 1 / 0, lambda: None], ids=["raises", "no claims"])
async def test_a_call_whose_claims_cannot_be_computed_fails_whatever_came_before(broken):
    def claims(args):
        return broken() if args.get("broken") else Claims(writes=["k"])

    async with open_bench() as bench:
        bench.runtime.register(plain_tool("t", bench.body, claims=claims))
        calls = [ToolCall(name, "t", {"broken": name in "zb"}) for name in "zabc"]
        assert outcomes((await bench.runtime.run_batch(calls)).results) == ["CLAIMS_FAILED", "ok"] * 2
    assert list(bench.starts) == ["a", "c"]


async def test_a_tool_that_is_replaced_while_its_call_waits_does_not_run_under_the_old_claims(virtual_clock):
    def claiming(name):
        return plain_tool("t", bench.body, claims=lambda _: Claims(writes=[name]))

    async with open_bench() as bench, anyio.create_task_group() as group:
        dispose = bench.runtime.register(claiming("k"))
        group.start_soon(bench.apart, shared("a", 5, writes=["k"]), ToolCall("b", "t", {"at": 1}))
        await anyio.sleep(2)
        dispose()
        bench.runtime.register(claiming("other"))
    assert bench.outcomes_of("b") == ["TOOL_CHANGED"]


@pytest.mark.parametrize("kind", [claim, shared])
async def test_a_name_of_25_000_segments_takes_little_memory_and_still_conflicts(virtual_clock, kind):
    name = "/".join(["part"] * 25_000)
    async with open_bench() as bench:
        tracemalloc.start()
        try:
            await bench.runtime.run_batch(
                [kind("a", 1, writes=[name]), kind("b", 1, reads=[name]), kind("c", 1, ["z"])]
            )
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert bench.starts == {"a": 0, "b": 1, "c": 0}
    assert peak < 10 * 2**20


@pytest.mark.loops("trio", "asyncio", "uvloop")
async def test_fifty_conversations_lose_no_update():
    balances = {"a": 0, "b": 0}

    async def add(args, ctx):
        before = balances[args["to"]]
        await anyio.lowlevel.checkpoint()
        balances[args["to"]] = before + 1

    async with open_runtime() as runtime, anyio.create_task_group() as group:
        runtime.register(plain_tool("add", add, claims=lambda args: Claims(writes=[args["to"]])))
        for number in range(50):
            group.start_soon(runtime.agent(str(number)).run_batch, [ToolCall("", "add", {"to": to}) for to in "aba"])
    assert balances == {"a": 100, "b": 50}
