"""Faults planted in the real scheduler, each of which generated scenarios must expose by name."""

import functools

import anyio
import attrs
import pytest

from dsh_sched import Claims, ToolCall, ToolRunContext, tool
from dsh_sched._core.backends import asyncio_cancellation, on_asyncio
from dsh_sched._core.pipeline import dispatch
from dsh_sched._core.pipeline import grace as grace_module
from dsh_sched._core.pipeline.attempts import Attempts
from dsh_sched._core.pipeline.budget import Rate
from dsh_sched._core.pipeline.call import Call
from dsh_sched._core.pipeline.life import Phase
from dsh_sched._core.pipeline.log_watcher import LogWatcher
from dsh_sched._core.pipeline.stop import Stop
from dsh_sched._core.scheduler import claims, driver, gate, jobs
from dsh_sched._core.scheduler.batch import Collector
from dsh_sched._core.scheduler.driver import Driver
from dsh_sched._core.scheduler.order import Order
from dsh_sched._core.scheduler.stopping import Stopping
from dsh_sched._core.tools.modes import EXCLUSIVE, PARALLEL
from dsh_sched._core.values.results import ABORTED, ABORTED_BEFORE_DISPATCH
from dsh_sched.testing import CancellationFailure, check_cancellation, generate_scenario

FAULTS = []
CAUGHT_BY = {}  # The search on the second back end begins where the first one's ended.
ANY_SEEDS = range(0, 400, 2)  # Even seeds have no threads or programs, so they replay exactly.
CONTENDED = range(4, 4000, 6)  # Those with shared claims and limits.


def fault(invariant, owner, name, *, backends=("trio", "asyncio"), seeds=ANY_SEEDS):
    """The decorated function takes the place of ``owner.name``, and gets the real one first."""

    def add(broken):
        for backend in backends:
            FAULTS.append(
                pytest.param(invariant, owner, name, broken, backend, seeds, id=f"{broken.__name__}-{backend}")
            )

    return add


@fault("barriers", Order, "settle")
def barrier_released_before_its_commit(real, order, turn):
    real(order, turn)
    if turn is order._barrier:
        order._barrier = None


@fault("barriers", driver, "mode_of")
def exclusive_call_taken_for_parallel(real, *args):
    mode = real(*args)
    return PARALLEL if mode is EXCLUSIVE else mode


@fault("one result per call", Collector, "on_commit")
def aborted_result_dropped(real, collector, call):
    real(collector, call)
    if call.result is ABORTED and collector.batch.results:
        collector.batch.results.pop()


@fault("one result per call", jobs, "commit")
async def aborted_call_committed_twice(real, call, grace):
    result = await real(call, grace)
    if result is ABORTED:
        call.phase = Phase.SETTLED
        await real(call, grace)
    return result


@fault("no start after abort", Call, "obstacle")
def abort_during_admission_overlooked(real, call):
    return None if call.stop.scope is not None else real(call)


@fault("the cap", Order, "__init__")
def cap_too_high(real, order, cap, *rest):
    real(order, cap + 1, *rest)


@fault("no needless wait", Order, "__init__")
def cap_too_low(real, order, cap, *rest):
    real(order, max(1, cap - 1), *rest)


@fault("commit order", Order, "__init__")
def commits_in_order_of_ending(real, order, cap, ordered, *rest):
    real(order, cap, False, *rest)


@fault("one admission at a time", Order, "start")
def admissions_overlap(real, order, *rest):
    turn = real(order, *rest)
    order.admitted()
    return turn


@fault("claims", claims.ClaimTable, "enter")
def claimed_reads_ignored(real, table, owner, claimed):
    return real(table, owner, attrs.evolve(claimed, reads=()))


@fault("claims", claims.ClaimTable, "enter")
def name_does_not_cover_those_below(real, table, owner, claimed):
    writes = [name.replace("/", "-") for name in claimed.writes]
    return real(table, owner, attrs.evolve(claimed, writes=writes))


@fault("no needless wait", claims.ClaimTable, "enter")
def all_writes_conflict(real, table, owner, claimed):
    return real(table, owner, attrs.evolve(claimed, writes=["/"] if claimed.writes else []))


@fault("right abort code", Attempts, "aborted_result")
def interrupted_body_reported_as_never_started(real, call):
    return ABORTED_BEFORE_DISPATCH


@fault("right abort code", jobs, "commit")
async def abort_hides_a_tools_own_error(real, call, grace):
    if call.signal.aborted:
        call.result = call.attempts.aborted_result()
    return await real(call, grace)


@fault("finalize_content once", jobs, "commit")
async def aborted_call_not_finalized(real, call, grace):
    if call.signal.aborted:
        call.binding.finalize_content = None
    return await real(call, grace)


@fault("balanced log", LogWatcher, "_write_result")
def aborted_result_not_logged(real, watcher, call, result):
    if result is not ABORTED:
        real(watcher, call, result)


@fault("abort reaches the body", Stop, "abort")
def body_not_cancelled(real, stop, reason):
    stop.signal.abort(reason)


@fault("no abort without cause", Stopping, "abort_one")
def one_calls_signal_aborts_its_siblings(real, stopping, turn, reason=None):
    stopping.abort(reason)


@fault("stop on error", Stopping, "skip_the_rest")
def failure_stops_nothing(real, *args):
    pass


@fault("commits are shielded", grace_module.Grace, "__init__")
def no_grace(real, grace, backend, seconds):
    real(grace, backend, 0)


@fault("the run ends", Driver, "close")
def aborted_batch_never_closes(real, batch_driver):
    if not batch_driver.stopping.aborted:
        real(batch_driver)


@fault("shared claims", gate.Gate, "_request_for", seeds=CONTENDED)
def shared_reads_ignored(real, the_gate, call):
    if call.binding.shared_claims is not None:
        call.binding.shared_claims = attrs.evolve(call.binding.shared_claims, reads=())
    return real(the_gate, call)


@fault("shared claims", gate.Gate, "_rivals", seeds=CONTENDED)
def nested_call_excluded_by_nobody(real, the_gate, request):
    return iter(()) if request.ancestors else real(the_gate, request)


@fault("limits", gate._Pool, "__init__", seeds=CONTENDED)
def limit_too_high(real, pool, size):
    real(pool, size + 1)


@fault("no needless wait", gate._Pool, "__init__", seeds=CONTENDED)
def limit_too_low(real, pool, size):
    real(pool, max(1, size - 1))


@fault("limits", gate._Request, "place_to_borrow", seeds=CONTENDED[60:])  # The earlier ones lack this shape.
def place_lent_twice(real, request, pool):
    return next((above.places[pool] for above in request.ancestors if pool in above.places), None)


@fault("limits", Rate, "_count_start", seeds=CONTENDED)
def starts_not_counted(real, rate):
    pass


@fault("order of arrival", gate.Gate, "_line_up_for_places", seeds=CONTENDED)
def last_come_first_served(real, the_gate, request):
    the_gate._front = {request: None, **the_gate._front}


@fault("no needless deadlock", gate.Gate, "_never_served", seeds=CONTENDED)
def every_nested_wait_taken_for_a_deadlock(real, the_gate, *, with_order):
    return set(the_gate._front)


@fault("the run ends", gate.Gate, "_never_served", seeds=CONTENDED)
def deadlock_overlooked(real, the_gate, *, with_order):
    return real(the_gate, with_order=True) if with_order else set()


@fault("no needless wait", gate.Gate, "_leave", seeds=CONTENDED)
def aborted_call_stays_in_line(real, the_gate, request):
    if request.is_held:
        real(the_gate, request)


@fault("abort ends the wait", gate.Gate, "dispatch", seeds=CONTENDED)
async def wait_for_claims_not_aborted(real, the_gate, call):
    call.stop.leave_scope()
    with anyio.CancelScope(shield=True):
        return await real(the_gate, call)


@fault("not cancellable", dispatch, "run_watched_body")
async def uncancellable_body_cancelled(real, call, definition, is_wrapped):
    return await real(call, attrs.evolve(definition, cancellable=True), is_wrapped)


@fault("not cancellable", dispatch, "_after_abort")
def uncancellable_result_discarded(real, call, result):
    return call.attempts.aborted_result() if call.stop.is_uncancellable else real(call, result)


@fault("a body gets one CancelledError", asyncio_cancellation.Task, "expect", backends=["asyncio"])
def clean_up_cancelled_again(real, *args):
    pass


@fault("every clean-up ran", asyncio_cancellation.CancelScope, "cancel", backends=["asyncio"])
def cancellation_breaks_through_shields(real, scope):
    scope._is_cancelled = True
    if scope._task is not None:
        scope._task.cancel()


@fault("no callback raises", on_asyncio.AsyncioBackend, "call_soon", backends=["asyncio"])
def callback_raises(real, backend, function):
    return real(backend, lambda: (function(), 1 / 0))


@pytest.mark.parametrize(("invariant", "owner", "name", "broken", "backend", "seeds"), FAULTS)
def test_a_planted_fault_is_caught_by_name_and_replays(monkeypatch, invariant, owner, name, broken, backend, seeds):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: broken(real, *args, **options))
    # A fault may break several promises, and which shows first depends on the scenario.
    for seed in [*CAUGHT_BY.get(broken, ()), *seeds]:
        scenario = generate_scenario(seed)
        options = {"backend": backend, **scenario.options}
        try:
            check_cancellation(scenario, seed=seed, orders=1, sample=4, **options)
        except CancellationFailure as caught:
            if caught.invariant == invariant:
                failure, CAUGHT_BY[broken] = caught, [seed]
                break
    else:
        pytest.fail(f"no scenario broke {invariant!r}")

    with pytest.raises(CancellationFailure) as again:
        check_cancellation(scenario, replay=failure.replay, **options)
    assert str(again.value) == str(failure)

    monkeypatch.undo()
    check_cancellation(scenario, replay=failure.replay, **options)


async def readers_and_a_writer_beneath_one_holder(runtime):
    @tool(claims=lambda args: Claims(**{args["verb"]: ["row"]}))
    async def use(verb: str) -> None:
        """Hold the row a while."""
        await anyio.sleep(10)

    @tool(claims=lambda args: Claims(writes=["row"]))
    async def hold(context: ToolRunContext) -> None:
        """Hold the row, and use it thrice."""
        async with anyio.create_task_group() as tasks:
            for verb in ("reads", "writes", "reads"):
                call = ToolCall("", "use", {"verb": verb})
                tasks.start_soon(functools.partial(runtime.execute, call, parent=context.token))
                await anyio.sleep(1)

    runtime.register(use)
    runtime.register(hold)
    await runtime.execute(ToolCall("c", "hold"))


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_a_nested_writer_that_readers_overtake_is_caught(monkeypatch, backend):
    """Too few generated scenarios have this shape for a quick search."""
    check_cancellation(readers_and_a_writer_beneath_one_holder, backend=backend, orders=1, sample=10)
    monkeypatch.setattr(gate._Wanted, "goes_before", lambda wanted, request: False)
    with pytest.raises(CancellationFailure, match="no starvation"):
        check_cancellation(readers_and_a_writer_beneath_one_holder, backend=backend, replay="0")
