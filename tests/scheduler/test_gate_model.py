"""Shared claims and limits over random conversations, against rules that share no code with the gate."""

import itertools
import random

import pytest

from dsh_sched.policies import limit
from scheduling import inside, open_bench, par, seeds, shared

pytestmark = pytest.mark.loops

NAMES = ["a", "a/x", "a/y", "b", "c"]
NEVER = float("inf")


def conflict(one, other):
    def touched(call):
        return [*call.arguments.get("reads", ()), *call.arguments.get("writes", ())]

    pairs = [
        pair
        for writer, rest in ((one, other), (other, one))
        for pair in itertools.product(writer.arguments.get("writes", ()), touched(rest))
    ]
    return any(f"{x}/".startswith(f"{y}/") or f"{y}/".startswith(f"{x}/") for x, y in pairs)


def random_claims(rng):
    return [rng.sample(NAMES, rng.choice([0, 1, 1, 2])) for _ in range(2)]


def predict_starts(calls, places):
    """A call is ready when earlier conflicting ones have left. Ready calls take places in order of readiness.

    No two events of a case fall at one time, except those that one causes; these keep the order of arrival.
    """
    left, starts, line, running = set(), {}, [], {}
    arrived, events = [], [(call.arguments["at"], "arrive", call) for call in calls]
    events += [(call.arguments["abort_at"], "leave", call) for call in calls if "abort_at" in call.arguments]
    while events:
        events.sort(key=lambda event: event[0])
        now, kind, call = events.pop(0)
        if kind == "arrive":
            arrived.append(call)
        else:
            left.add(call.call_id)
            running.pop(call.call_id, None)
        present = [call for call in arrived if call.call_id not in left]
        for index, call in enumerate(present):
            if call not in line and not any(conflict(earlier, call) for earlier in present[:index]):
                line.append(call)
        for call in line:
            if call in present and call.call_id not in starts and len(running) < places:
                starts[call.call_id] = running[call.call_id] = now
                events.append((now + call.arguments["seconds"], "leave", call))
    return starts


async def check_flat(rng):
    def time(most):
        return rng.randrange(1, most * 2**30) / 2**30  # Sums of these are exact.

    calls = []
    for index in range(rng.randint(2, 14)):
        at = time(10)
        aborting = {"abort_at": at + time(6)} if rng.random() < 0.25 else {}
        calls.append(shared(str(index), time(4), *random_claims(rng), at=at, **aborting))
    places = rng.choice([1, 2, 3, NEVER])
    async with open_bench() as bench:
        if places != NEVER:
            limit(bench.runtime, ["*"], concurrent=places)
        await bench.apart(*calls)
    assert bench.starts == predict_starts(calls, places)


@seeds(4)
def test_without_nesting_start_times_equal_the_model(loop, seed):
    for case in range(30):
        loop.run_virtually(check_flat, random.Random(f"{seed}/{case}"))


def random_tree(rng, calls, call_id, **arguments):
    """An id extends its parent's."""
    width = rng.choice([0, 1, 1, 2]) if len(call_id) < 3 else 0
    nested = inside(*(random_tree(rng, calls, call_id + str(n)) for n in range(width)))
    seconds = rng.choice([0, 1, 1, 2, 3])
    if len(call_id) == 1 and rng.random() < 0.6:  # Light enough for several conversations to be under way.
        calls[call_id] = shared(call_id, seconds, writes=[rng.choice(NAMES)], nested=nested, **arguments)
    elif rng.random() < 0.7:
        calls[call_id] = shared(call_id, seconds, *random_claims(rng), nested=nested, **arguments)
    else:
        calls[call_id] = par(call_id, seconds, nested=nested, **arguments)
    return calls[call_id]


async def check_nested(rng):
    calls, tops = {}, []
    for name in "ABCDEF"[: rng.randint(2, 5)]:
        at = rng.randint(0, 1)
        aborting = {"abort_at": at + rng.randint(0, 6)} if rng.random() < 0.2 else {}
        tops.append(random_tree(rng, calls, name, at=at, **aborting))
    budgets = {name: rng.randint(1, 3) for name in ("*", "shared", "parallel") if rng.random() < 0.35}
    broken = []

    def check_start(activity):
        if activity.kind != "started":
            return
        new, running = activity.call_id, {*bench.running, activity.call_id}
        broken.extend((new, old) for old in running if not new.startswith(old) and conflict(calls[new], calls[old]))
        for pattern, places in budgets.items():
            covered = [name for name in running if pattern in ("*", calls[name].name)]
            lenders = [name for name in covered if any(other != name and other.startswith(name) for other in covered)]
            if len(covered) - len(lenders) > places:
                broken.append((new, pattern))

    async with open_bench() as bench:
        for pattern, places in budgets.items():
            limit(bench.runtime, [pattern], concurrent=places)
        bench.runtime.on("tools/activity", check_start)
        await bench.apart(*tops)
        assert bench.now() <= 1 + sum(call.arguments["seconds"] for call in calls.values()), "all waited in vain"
        probe = shared("Z", writes=["/"])
        calls["Z"] = probe
        await bench.apart(probe)  # Would wait for ever for anything that was not given back.
    assert broken == []
    codes = dict(zip(bench.results, bench.outcomes_of(*bench.results), strict=True))
    assert set(codes.values()) <= {"ok", "ABORTED", "ABORTED_BEFORE_DISPATCH", "CLAIM_DEADLOCK"}
    failed = [name for name, code in codes.items() if code == "CLAIM_DEADLOCK"]
    for name in failed:
        assert len(name) > 1, "only a nested call can deadlock"
        assert any(is_waiting_beneath_a_stranger(bench, other, name) for other in calls)
    return len(failed)


def is_waiting_beneath_a_stranger(bench, other, failed):
    """A deadlock takes a second nested call, which had not started and whose parent was running."""
    now, parent = bench.commits[failed[:-1]], other[:-1]
    has_parent_run = parent in bench.starts and bench.starts[parent] <= now
    return (
        has_parent_run and not failed.startswith(parent) and bench.starts.get(other, NEVER) >= bench.starts[failed[:-1]]
    )


@seeds(4)
def test_with_nesting_nothing_overlaps_hangs_or_passes_a_limit(loop, seed):
    deadlocks = [loop.run_virtually(check_nested, random.Random(f"{seed}/{case}")) for case in range(30)]
    assert 0 < sum(map(bool, deadlocks)) < len(deadlocks)
