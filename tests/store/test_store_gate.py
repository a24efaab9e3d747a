"""Claims and limits between the gates of several runtimes, on each kind of store."""

import collections
import contextlib
import random
import threading
import time

import anyio
import pytest

from dsh_sched import Claims
from dsh_sched._core.backends.choice import current_backend
from dsh_sched._core.scheduler.store_gate import DeadlockError, StoreGate
from dsh_sched._core.scheduler.tickets import Places, Starts
from dsh_sched.store import Locker, MemoryStore, StoreError, open_store


@pytest.fixture(params=["memory", "sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def connect(request, tmp_path):
    if request.param == "memory":
        store = MemoryStore()
        return lambda: store
    target = tmp_path / "runs.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url")
    return lambda: open_store(target)


class Worker:
    def __init__(self, backend, store):
        self.store, self.gate, self.lost = store, StoreGate(backend, store), anyio.Event()

    def enter(self, *, reads=(), writes=(), places=(), under=()):
        claims = Claims(reads=reads, writes=writes)
        return self.gate.enter(claims, places, ancestors=under, enclosing=under, on_lost=self.lost.set)

    async def take(self, **wants):
        request = self.enter(**wants)
        await self.gate.wait(request)
        return request

    async def line_up(self, **wants):
        """Returns a request once the store has refused it."""
        request = self.enter(**wants)
        while request.line is None:
            assert not request.decided.is_set()
            await anyio.sleep(0.002)
        return request


@contextlib.asynccontextmanager
async def workers(connect, count=2):
    backend = current_backend()
    async with backend.running(lambda: None), contextlib.AsyncExitStack() as stores:
        made = [Worker(backend, stores.enter_context(connect())) for _ in range(count)]
        try:
            with anyio.fail_after(30):
                yield made
        finally:
            for worker in made:
                await worker.gate.close()


async def test_a_name_covers_what_is_below_it_and_readers_overlap(connect):
    async with workers(connect) as (one, two):
        reader = await one.take(reads=["a/b"])
        await two.take(reads=["/a/./b/c"], writes=["a/c", "ab"])
        await one.line_up(reads=["a"])
        writer = await two.line_up(writes=["a//b/d"])
        one.gate.leave(reader)
        assert not reader.is_lost
        assert not writer.decided.is_set()


async def test_waiters_of_all_workers_are_served_in_order_of_arrival_by_one_thread_each(connect):
    async with workers(connect, 3) as crew:
        holder = await crew[0].take(reads=["k"])
        choices = random.Random(1).choices(crew, k=20)
        line = [(worker, await worker.line_up(writes=["k"])) for worker in choices]
        late_reader = await crew[0].line_up(reads=["k"])
        assert sum(thread.name == "dsh-sched locks" for thread in threading.enumerate()) == 3
        crew[0].gate.leave(holder)
        for worker, request in line:
            await worker.gate.wait(request)
            assert not late_reader.decided.is_set()
            worker.gate.leave(request)
        await crew[0].gate.wait(late_reader)


async def test_a_long_line_of_readers_is_served_together(connect):
    async with workers(connect) as (one, two):
        writer = await one.take(writes=["k"])
        readers = [two.enter(reads=["k"]) for _ in range(99)] + [await two.line_up(reads=["k"])]
        one.gate.leave(writer)
        for reader in readers:
            await two.gate.wait(reader)
        assert not two.lost.is_set()


@pytest.mark.loops
async def test_an_abandoned_wait_gives_up_its_place(connect):
    async with workers(connect) as (one, two):
        await one.take(reads=["k"])
        writer = await two.line_up(writes=["k"])
        reader = await one.line_up(reads=["k"])
        with anyio.move_on_after(0.01) as scope:
            await two.gate.wait(writer)
        assert scope.cancelled_caught
        two.gate.leave(writer)
        await one.gate.wait(reader)


async def test_one_who_waits_for_a_claim_keeps_no_place_from_others(connect):
    limit = [Places("api", 1)]
    async with workers(connect) as (one, two):
        await one.take(writes=["k"])
        await two.line_up(writes=["k"], places=limit)
        await one.take(writes=["other"], places=limit)
        await two.line_up(places=limit)


async def test_a_nested_call_uses_its_ancestors_claims_and_borrows_one_place(connect):
    limit = [Places("api", 1)]
    async with workers(connect) as (one, two):
        parent = await one.take(writes=["k"], places=limit)
        outsider = await two.line_up(writes=["k"], places=limit)
        child = await one.take(writes=["k/a"], places=limit, under=[parent])
        sibling = await one.line_up(places=limit, under=[parent])
        rival = await one.line_up(reads=["k/a"], under=[parent])
        grandchild = await one.take(writes=["k/a"], places=limit, under=[child, parent])
        one.gate.leave(grandchild)
        one.gate.leave(child)
        await one.gate.wait(sibling)
        await one.gate.wait(rival)
        one.gate.leave(parent)
        one.gate.leave(rival)
        await one.take(writes=["elsewhere"])
        assert not outsider.decided.is_set()
        one.gate.leave(sibling)
        await two.gate.wait(outsider)


async def test_a_nested_call_overtakes_only_one_who_waits_for_its_ancestor(connect):
    async with workers(connect) as (one, two):
        parent = await one.take(writes=["a"])
        await two.line_up(writes=["a", "b"])
        await one.take(writes=["b"], under=[parent])
        reader = await two.take(reads=["c"])
        writer = await two.line_up(writes=["c"])
        child = await one.line_up(reads=["c"], under=[parent])
        two.gate.leave(reader)
        await two.gate.wait(writer)
        assert not child.decided.is_set()


@pytest.mark.parametrize("kind", ["claims", "places"])
async def test_the_nested_call_that_closes_a_circle_across_workers_fails_alone(connect, kind):
    def wants(name):
        return {"writes": [name]} if kind == "claims" else {"places": [Places(name, 1)]}

    async with workers(connect) as (one, two):
        first, second = await one.take(**wants("a")), await two.take(**wants("b"))
        early = await one.line_up(**wants("b"), under=[first])
        late = two.enter(**wants("a"), under=[second])
        with pytest.raises(DeadlockError):
            await two.gate.wait(late)
        two.gate.leave(late)
        two.gate.leave(second)
        await one.gate.wait(early)


@pytest.mark.slow
async def test_a_rate_holds_across_workers(connect):
    starts = []

    async def start(worker):
        async with worker.gate.turn([Starts("api", 3)]):
            starts.append(time.monotonic())

    async with workers(connect) as crew, anyio.create_task_group() as group:
        for worker in crew * 3:
            group.start_soon(start, worker)
    assert min(later - earlier for earlier, later in zip(starts, starts[3:], strict=False)) > 0.999


class Faulty(MemoryStore):
    """``fault`` is given each outcome of an exchange, and may change it, block or raise."""

    fault = staticmethod(lambda outcome: outcome)

    def locker(self):
        store, inner = self, super().locker()

        class FaultyLocker(Locker):
            standings, close = inner.standings, inner.close

            def exchange(self, asking, leaving):
                return store.fault(inner.exchange(asking, leaving))

        return FaultyLocker()


def go_down(outcome):
    raise StoreError("the store is down")


@pytest.mark.loops
async def test_when_the_store_fails_waiters_fail_holders_are_told_and_nothing_is_left_behind():
    store = Faulty()
    async with workers(lambda: store, 1) as (worker,):
        holder = await worker.take(writes=["a"])
        store.fault = go_down
        unanswered = worker.enter(writes=["b"])
        with pytest.raises(StoreError, match="is down"):
            await worker.gate.wait(unanswered)
        assert holder.is_lost
        assert worker.lost.is_set()
        del store.fault
        with pytest.raises(StoreError, match="above this one has lost"):
            await worker.take(writes=["a"], under=[holder])
        worker.gate.leave(unanswered)
        await worker.take(writes=["b"])


@pytest.mark.slow
@pytest.mark.loops
async def test_a_holder_is_told_when_the_store_hangs_for_longer_than_it_vouched():
    store, thawed = Faulty(), threading.Event()
    async with workers(lambda: store, 1) as (worker,):
        store.fault = lambda outcome: outcome._replace(sure_for=1.0)
        holder = await worker.take(writes=["a"])
        store.fault = lambda outcome: thawed.wait(60) and outcome
        await worker.lost.wait()
        thawed.set()
        assert holder.is_lost


@pytest.mark.loops
async def test_a_holder_is_told_when_the_store_has_dropped_it():
    store = MemoryStore()
    async with workers(lambda: store, 1) as (worker,):
        holder = await worker.take(writes=["a"])
        store.close()
        await worker.lost.wait()
        assert holder.is_lost
        assert not (await worker.take(writes=["a"])).is_lost


@pytest.mark.parametrize("seed", range(2))
async def test_random_trees_of_nested_calls_all_end_and_never_share_what_they_must_not(connect, seed):
    chance, inside, ends = random.Random(seed), {}, collections.Counter()
    names, limit = ["a", "a/x", "a/y", "b", "c"], [Places("api", 2)]

    def plan(depth):
        wants = {chance.choice(["reads", "writes"]): [chance.choice(names)], "places": limit * chance.randrange(2)}
        return wants, [plan(depth + 1) for _ in range(chance.randrange(3) if depth < 2 else 0)]

    def clash(one, other):
        def touch(these, those):
            return any(f"{a}/".startswith(f"{b}/") or f"{b}/".startswith(f"{a}/") for a in these for b in those)

        return touch(one.writes, other.reads + other.writes) or touch(one.reads, other.writes)

    async def call(worker, wants, children, above):
        request = worker.enter(**wants, under=above)
        try:
            await worker.gate.wait(request)
            assert not [one for one in inside if one not in above and clash(one.lender.claims, request.lender.claims)]
            inside[request] = above
            placed = [one for one in inside if one.lender.places]
            assert len(set(placed).difference(*(inside[one] for one in placed))) <= 2
            async with anyio.create_task_group() as group:
                for child in children:
                    group.start_soon(call, worker, *child, [request, *above])
                await anyio.sleep(0.002)
            ends["served", bool(above)] += 1
        except DeadlockError:
            ends["deadlock", bool(above)] += 1
        finally:
            inside.pop(request, None)
            worker.gate.leave(request)

    async with workers(connect, 3) as crew, anyio.create_task_group() as group:
        for worker in crew * 8:
            group.start_soon(call, worker, *plan(0), [])
    assert ends["served", False] == 24
    assert ends["served", True] > ends["deadlock", True]


async def test_a_grant_that_has_gone_stale_is_asked_for_again():
    store, promises = Faulty(), iter([0.0, 0.0])
    store.fault = lambda outcome: outcome._replace(sure_for=next(promises, 3600))
    async with workers(lambda: store, 1) as (worker,):
        holder = await worker.take(writes=["a"])
        assert (list(promises), holder.is_lost, worker.lost.is_set()) == ([], False, False)
