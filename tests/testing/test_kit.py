"""The kit, as a user drives it from plain pytest."""

import asyncio
import gc
import inspect
import os
import subprocess
import sys
import time

import anyio
import pytest
import trio
import trio.testing

from dsh_sched import AbortSignal, Ask, ToolCall, ToolRunContext, tool
from dsh_sched.testing import CancellationFailure, check_cancellation, invariant


def calling(body, *, count=1, check=None, **options):
    """A scenario of ``count`` calls to ``body``."""

    async def scenario(runtime):
        if check:
            invariant("mine", check)
        runtime.register(tool(body, name="work", description="Work.", **options))
        await runtime.run_batch([ToolCall(f"c{number}", "work") for number in range(count)])

    return scenario


def failure_of(scenario, **options):
    with pytest.raises(CancellationFailure) as caught:
        check_cancellation(scenario, **options)
    return caught.value


async def nap() -> None:
    await trio.sleep(3600)


async def torn_write(runtime):
    pair = [0, 0]
    invariant("the halves match", lambda: pair[0] == pair[1])

    async def write() -> None:
        pair[0] += 1
        await trio.sleep(1)  # torn here
        pair[1] += 1

    await calling(write)(runtime)


def test_a_failure_names_the_invariant_the_step_the_line_and_the_seed():
    failure = failure_of(torn_write, seed=41)
    lines, first = inspect.getsourcelines(torn_write)
    place = f"{__file__}:{first + next(n for n, line in enumerate(lines) if 'torn here' in line)}"
    assert (failure.invariant, failure.way, failure.seed) == ("the halves match", "signal", 41)
    assert failure.waiting[0] == place
    for part in ("the halves match", f"at step {failure.step},", place, "torn here", f'"41:signal:{failure.step}"'):
        assert part in str(failure)


@pytest.mark.parametrize("way", ["signal", "scope", "timeout"])
def test_a_replay_fails_at_its_step_and_not_before(way):
    step = failure_of(torn_write).step
    assert failure_of(torn_write, replay=f"0:{way}:{step + 1}").way == way
    assert check_cancellation(torn_write, replay=f"0:{way}:1").runs == 1


def test_every_wait_of_a_tool_is_cancelled_in_each_way():
    seen = set()

    async def scenario(runtime):
        hit = []

        async def work() -> None:
            for number in range(4):
                try:
                    await trio.sleep(number)
                except trio.Cancelled:
                    hit.append(number)
                    raise

        way = "signal"
        try:
            await calling(work)(runtime)
        except trio.Cancelled as cancelled:
            way = cancelled.source
            raise
        finally:
            seen.update((way, number) for number in hit)

    check_cancellation(scenario, orders=1)
    assert seen == {(way, number) for way in ("signal", "explicit", "deadline") for number in range(4)}


def test_calls_of_an_open_batch_are_also_aborted_one_at_a_time():
    seen = set()

    async def scenario(runtime):
        runtime.register(tool(nap, description="Nap.", is_concurrency_safe=True))
        async with runtime.open_batch() as batch:
            for name in "ab":
                batch.submit(ToolCall(name, "nap"))
        if not batch.aborted:
            seen.add(tuple(result.is_error for result in batch.results))

    check_cancellation(scenario)
    assert seen == {(False, False), (True, False), (False, True)}


def test_a_seed_fixes_the_order_of_tasks_and_other_seeds_vary_it():
    def order_under(seed):
        woken = []

        async def work(context: ToolRunContext) -> None:
            await trio.sleep(1)
            woken.append(context.call_id)

        check_cancellation(calling(work, count=6, is_concurrency_safe=True), replay=str(seed))
        return tuple(woken)

    orders = [order_under(seed) for seed in range(5)]
    assert orders == [order_under(seed) for seed in range(5)]
    assert len(set(orders)) > 1


def test_the_report_counts_cancelled_runs_and_their_results():
    report = check_cancellation(calling(nap, count=2), orders=2, sample=30)
    assert report.runs == 60
    assert sum(report.outcomes.values()) == 120
    assert set(report.outcomes) == {"ok", "ABORTED", "ABORTED_BEFORE_DISPATCH"}


def test_an_invariant_may_assert():
    def check():
        assert 1 + 1 == 3

    failure = failure_of(calling(nap, check=check))
    assert (failure.invariant, failure.way, failure.step) == ("mine", None, None)
    assert isinstance(failure.__cause__, AssertionError)


def test_an_exception_from_the_scenario_is_a_failure_with_its_cause():
    async def scenario(runtime):
        runtime.register(tool(nap, description="Nap."))
        if (await runtime.execute(ToolCall("c", "nap"))).is_error:
            raise LookupError("no value")

    failure = failure_of(scenario)
    assert (failure.invariant, failure.way) == ("the scenario raises nothing", "signal")
    assert isinstance(failure.__cause__, LookupError)


def test_a_lock_left_held_is_reported_as_a_hang_with_its_line():
    async def scenario(runtime):
        lock = trio.Semaphore(1)

        async def work() -> None:
            with trio.CancelScope(shield=True):
                await lock.acquire()
            await trio.sleep(1)
            lock.release()

        await calling(work, count=2, is_concurrency_safe=True)(runtime)

    failure = failure_of(scenario)
    assert (failure.invariant, failure.way) == ("the run ends", "signal")
    assert "await lock.acquire()" in str(failure)
    del failure
    gc.collect()  # The abandoned tasks must raise nothing as they are collected.
    assert check_cancellation(calling(nap), sample=1).runs == 3


def test_a_run_that_spins_for_ever_is_stopped():
    async def work() -> None:
        while True:
            await trio.lowlevel.cancel_shielded_checkpoint()

    assert failure_of(calling(work)).invariant == "the run ends"


def test_a_descriptor_left_by_cancellation_is_found():
    held = []

    async def work() -> None:
        held.append(os.open(__file__, os.O_RDONLY))
        await trio.sleep(1)
        os.close(held.pop())

    failure = failure_of(calling(work))
    os.close(held.pop())
    assert (failure.invariant, failure.way) == ("no descriptor left", "signal")


def test_a_descriptor_that_is_opened_once_and_kept_is_no_leak():
    kept = []

    async def work() -> None:
        if not kept:
            kept.append(os.open(__file__, os.O_RDONLY))

    assert check_cancellation(calling(work), sample=2).runs == 6
    os.close(kept.pop())


def test_a_process_left_by_cancellation_is_found():
    children = []

    def end():
        child = children.pop()
        child.kill()
        child.wait()

    async def work() -> None:
        children.append(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]))
        await trio.sleep(1)
        end()

    failure = failure_of(calling(work))
    pid = children[0].pid
    end()
    assert (failure.invariant, failure.way) == ("no process left", "signal")
    assert str(pid) in str(failure)


def test_a_task_left_by_cancellation_is_found():
    async def heartbeat(done):
        await done.wait()

    async def work() -> None:
        done = trio.Event()
        trio.lowlevel.spawn_system_task(heartbeat, done)
        await trio.sleep(1)
        done.set()
        await trio.testing.wait_all_tasks_blocked()

    failure = failure_of(calling(work))
    assert (failure.invariant, failure.way) == ("no task left", "signal")
    assert "heartbeat" in str(failure)


def test_virtual_time_does_not_run_away_from_a_thread():
    def work() -> None:
        time.sleep(0.02)

    outcomes = check_cancellation(calling(work, timeout_ms=60_000), orders=1).outcomes
    assert set(outcomes) == {"ok", "ABORTED", "ABORTED_BEFORE_DISPATCH"}


def test_a_thread_that_polls_its_signal_still_times_out():
    def work(context: ToolRunContext) -> None:
        while not context.signal.aborted:
            time.sleep(0.001)

    outcomes = check_cancellation(calling(work, timeout_ms=20), orders=1).outcomes
    assert set(outcomes) == {"TOOL_TIMEOUT", "ABORTED", "ABORTED_BEFORE_DISPATCH"}


def test_a_scenarios_own_signals_timeouts_shields_and_ids_raise_no_false_alarm():
    async def approver(request):
        await anyio.sleep(1)
        return "allowed-once"

    async def ask(execution, proceed):
        return Ask()

    async def scenario(runtime):
        runtime.register(tool(nap, description="Nap.", is_concurrency_safe=True))
        agent, signal = runtime.agent("a", approver=approver).agent("b"), AbortSignal()
        agent.on("tools/pre-execute", ask)
        calls = [ToolCall("same", "nap"), ToolCall("same", "nap"), ToolCall.from_json("", "nap", "{")]
        with trio.move_on_after(5):
            await agent.run_batch(calls)
        with trio.CancelScope(shield=True):
            await agent.run_batch(iter(calls))
        runtime.on("tools/result", lambda execution, result: signal.abort())
        await agent.run_batch(calls, signal=signal)
        runtime.on("tools/result", lambda execution, result: agent.close())
        await agent.run_batch(calls)

    outcomes = check_cancellation(scenario, orders=1, sample=120, max_parallel=1).outcomes
    assert {"ok", "INVALID_ARGS", "AGENT_CLOSED"} <= set(outcomes)


def test_a_tool_that_needs_asyncio_is_refused_and_does_not_pass_untested():
    async def work() -> None:
        await asyncio.sleep(1)

    with pytest.raises(TypeError, match=r"the body of work \(c0\) needs asyncio"):
        check_cancellation(calling(work))


def test_an_invariant_that_a_cancelled_run_would_miss_is_refused():
    async def scenario(runtime):
        await calling(nap)(runtime)
        invariant("late", lambda: True)

    assert "before the first tool call" in str(failure_of(scenario))


def test_an_async_check_is_refused():
    assert "needs a plain function" in str(failure_of(calling(nap, check=nap)))


def test_an_invariant_outside_a_scenario_is_refused():
    with pytest.raises(RuntimeError, match="inside a scenario"):
        invariant("loose", lambda: True)


def test_a_scenario_that_calls_nothing_is_refused():
    with pytest.raises(ValueError, match="no tool call"):
        check_cancellation(calling(nap, count=0))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"orders": 0}, ValueError, "orders must be"),
        ({"sample": 0}, ValueError, "sample must be"),
        ({"replay": "0:sideways:1"}, ValueError, "what a failure printed"),
        ({"replay": "0:signal:9999"}, ValueError, "cancelled nothing"),
        ({"log": "calls.jsonl"}, TypeError, "keeps the log"),
        ({"max_parallel": 0}, ValueError, "max_parallel must be"),
        ({"max_paralel": 1}, TypeError, "max_paralel"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        check_cancellation(calling(nap), **options)


async def test_an_async_test_is_told_to_be_plain():
    with pytest.raises(RuntimeError, match="plain `def` test"):
        check_cancellation(calling(nap))
