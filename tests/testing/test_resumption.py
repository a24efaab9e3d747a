"""`check_resumption`, as a user drives it, and turned on the durable runs themselves."""

import itertools
import sys

import anyio
import attrs
import pytest

from dsh_sched import Resolve, SandboxConfig, ToolCall, ToolRunContext, policies, tool
from dsh_sched._core.durable import calls as calls_module
from dsh_sched._core.durable import decision
from dsh_sched._core.durable.calls import RecordedCall
from dsh_sched._core.pipeline.call import Call
from dsh_sched.store import MemoryStore
from dsh_sched.testing import (
    CancellationFailure,
    check_cancellation,
    check_resumption,
    generate_scenario,
    generated,
    invariant,
)
from testing.waits_scenario import FAULTS, waits_and_sub_agents

on_both = pytest.mark.parametrize("backend", ["trio", "asyncio"])
REFUNDS = [ToolCall(order, "refund", {"order": order}) for order in "AB"]


def look_it_up(pending, refunded):
    return Resolve("refunded") if pending.arguments["order"] in refunded else "retry"


def refunds(decide=look_it_up, *, calls=REFUNDS, run_id=lambda: "turn-1", remembers_keys=False, **options):
    """``decide`` answers for a call whose outcome is unknown."""

    def set_up():
        refunded, keys = [], set()
        invariant("each order is refunded once", lambda: sorted(refunded) == ["A", "B"])

        @tool(is_concurrency_safe=True, **options)
        async def refund(order: str, context: ToolRunContext) -> str:
            """Give the money back."""
            await anyio.sleep(0.002)
            if not (remembers_keys and context.idempotency_key in keys):
                refunded.append(order)
            keys.add(context.idempotency_key)
            await anyio.sleep(0.002)
            return "refunded"

        async def scenario(runtime):
            runtime.register(refund)
            policies.permissions(runtime, ask=["refund"])
            name = run_id()
            batch = await runtime.run_batch(calls, run_id=name)
            while batch.suspended:
                answers = {p.id: "allowed-once" if p.kind == "approval" else decide(p, refunded) for p in batch.pending}
                batch = await runtime.resume(name, answers)
            assert not any(result.is_error for result in batch.results)

        return scenario

    return set_up


def failure_of(set_up, **options):
    with pytest.raises(CancellationFailure) as caught:
        check_resumption(set_up, **options)
    return caught.value


@on_both
def test_a_service_that_looks_up_unknown_outcomes_passes(backend):
    asked = set()

    def decide(pending, refunded):
        answer = look_it_up(pending, refunded)
        asked.add(type(answer))
        return answer

    assert set(check_resumption(refunds(decide), backend=backend, orders=1, sample=80).outcomes) == {"ok"}
    assert asked == {str, Resolve}


@on_both
def test_a_service_that_retries_blindly_fails_and_replays(backend):
    set_up = refunds(lambda pending, refunded: "retry")
    failure = failure_of(set_up, backend=backend)
    assert failure.invariant == "each order is refunded once"
    assert str(failure_of(set_up, backend=backend, replay=failure.replay)) == str(failure)


@on_both
def test_a_body_that_is_not_cancellable_outlasts_a_redeploy_but_not_a_crash(backend):
    failure = failure_of(refunds(lambda pending, refunded: "retry", cancellable=False), backend=backend, sample=60)
    assert (failure.invariant, failure.way) == ("each order is refunded once", "crash")


def test_a_tool_that_is_called_idempotent_must_be_so():
    assert failure_of(refunds(None, idempotent=True)).invariant == "each order is refunded once"
    assert check_resumption(refunds(None, idempotent=True, remembers_keys=True), orders=1, sample=40).runs == 40


def test_a_run_id_that_changes_is_found():
    numbers = itertools.count()
    failure = failure_of(refunds(run_id=lambda: f"turn-{next(numbers)}"), replay="0:scope:3")
    assert failure.invariant == "every run is resumed"


@on_both
def test_a_program_is_resumed(backend):
    code = "await asyncio.gather(tools.refund(order='A'), tools.refund(order='B'))"
    set_up = refunds(calls=[ToolCall("p", "run_code", {"description": "Refund", "code": code})])
    sandbox = SandboxConfig(confinement="kernel" if sys.platform == "linux" else "process")
    assert check_resumption(set_up, backend=backend, orders=1, sample=3, mode="both", sandbox=sandbox).runs


def without_starts(past, facts):
    return decision.decide(attrs.evolve(past, start=None), facts)


@pytest.mark.parametrize(
    ("invariant", "owner", "name", "broken", "options"),
    [
        ("nothing is repeated in silence", calls_module, "decide", without_starts, {}),
        ("outcomes are kept", RecordedCall, "_is_own_outcome", lambda record, result: False, {"cancellable": False}),
        ("one commit per call", RecordedCall, "note_commit", lambda *args: None, {}),
        ("one idempotency key", Call, "idempotency_key", property(lambda call: call.uid), {}),
    ],
)
@on_both
def test_a_planted_fault_is_caught_by_name(monkeypatch, backend, invariant, owner, name, broken, options):
    monkeypatch.setattr(owner, name, broken)
    set_up = refunds(lambda pending, refunded: "retry", remembers_keys=True, **options)
    assert failure_of(set_up, backend=backend).invariant == invariant


def durable(seed):
    """A generated scenario whose batches are durable, and whose approvals all wait."""
    plain = generate_scenario(seed)

    async def run(scope, number, plan):
        calls = [ToolCall(call["id"], call["name"], call["plan"]) for call in plan["calls"]]
        options = {"run_id": str(number), "stop_on_error": plan["stop_on_error"]}
        if plan["style"] == "run":
            batch = await scope.run_batch(calls, **options)
        else:
            async with scope.open_batch(ordered=plan["style"] == "open", **options) as batch:
                for call, step in zip(calls, plan["calls"], strict=True):
                    await generated._pause(step["after"])
                    batch.submit(call)
        while batch.suspended:
            assert batch.pending
            batch = await scope.resume(str(number), {pending.id: answer(pending) for pending in batch.pending})
        assert not batch.aborted

    def answer(pending):
        if pending.kind == "approval":
            return pending.arguments["policy"]
        return ("retry", "fail", Resolve("found"))[len(pending.arguments["work"])]

    async def scenario(runtime):
        await attrs.evolve(plain, batches=[])(runtime)
        agent = runtime.agent("durable")
        for event, listener in plain.chosen_listeners():
            agent.on(event, listener)
        async with anyio.create_task_group() as tasks:
            for number, plan in enumerate(plain.batches):
                tasks.start_soon(run, agent, number, plan)

    return lambda: scenario, plain.options


@on_both
def test_generated_scenarios_resume_with_no_violation(backend):
    for seed in range(0, 20, 2):
        set_up, options = durable(seed)
        assert check_resumption(set_up, backend=backend, seed=seed, orders=1, sample=4, **options).runs == 4


@pytest.mark.parametrize("fault", FAULTS)
@on_both
def test_waits_expiry_and_sub_agents_go_on_under_another_deployment(backend, fault):
    """`benchmarks.resumption_sweep` makes every cut."""
    seed = FAULTS.index(fault)
    assert check_resumption(waits_and_sub_agents(fault), backend=backend, seed=seed, orders=1, sample=12).runs == 12


def test_misuse_is_named():
    async def scenario(runtime):
        await runtime.execute(ToolCall("c", "anything"))

    with pytest.raises(TypeError, match="returns the async scenario"):
        check_resumption(scenario)
    with pytest.raises(ValueError, match="give one a run_id"):
        check_resumption(lambda: scenario)
    assert "must return an async function" in str(failure_of(lambda: None))
    with pytest.raises(TypeError, match="leave out store="):
        check_resumption(refunds(), store=MemoryStore())
    with pytest.raises(TypeError, match="with check_resumption"):
        check_cancellation(scenario, store=MemoryStore())
