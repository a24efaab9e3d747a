"""Claims and limits across the runtimes of one store, as users meet them."""

import contextlib

import anyio
import pytest

from dsh_sched import AbortSignal, Claims, SandboxConfig, ToolCall, ToolRunContext, policies, tool
from dsh_sched.store import MemoryStore, StoreError
from dsh_sched.workspace import workspace_tools
from durable.durable_kit import SpiedStore, allow, codes
from loops import open_runtime

pytestmark = pytest.mark.loops


class Counter:
    def __init__(self):
        self.value = self.running = self.most = 0

    def tool(self, **options):
        @tool(**options)
        async def add() -> None:
            before, self.running = self.value, self.running + 1
            self.most = max(self.most, self.running)
            await anyio.sleep(0.01)
            self.value, self.running = before + 1, self.running - 1

        return add


@contextlib.asynccontextmanager
async def two_workers(store, definition, **options):
    async with open_runtime(store=store, **options) as one, open_runtime(store=store, **options) as other:
        for runtime in (one, other):
            runtime.register(definition)
        yield one, other


async def add_at_once(scopes, times):
    async with anyio.create_task_group() as group:
        for scope in scopes * times:
            group.start_soon(scope.execute, ToolCall("", "add"))


def writes_row(args):
    return Claims(writes=["row"])


async def test_two_workers_lose_no_update(store_target):
    counter = Counter()
    async with two_workers(store_target, counter.tool(claims=writes_row)) as workers:
        await add_at_once(workers, 5)
    assert (counter.value, counter.most) == (10, 1)


@pytest.mark.parametrize(("shared", "coordinate"), [(True, False), ("runtime", True)])
async def test_claims_can_be_kept_within_a_runtime(shared, coordinate):
    counter = Counter()
    definition = counter.tool(claims=lambda args: Claims(writes=["row"], shared=shared))
    async with two_workers(MemoryStore(), definition, coordinate=coordinate) as workers:
        await add_at_once(workers, 2)
    assert counter.most == 2


async def test_agents_of_one_name_share_a_limit(store_target):
    counter = Counter()
    async with two_workers(store_target, counter.tool(read_only=True)) as workers:
        agents = [worker.agent("acme") for worker in workers * 2]
        for agent in agents:
            policies.limit(agent, ["add"], concurrent=1)
        await add_at_once(agents, 2)
    assert counter.most == 1


async def test_workers_count_a_rate_together_and_an_abort_ends_the_wait():
    counter, signal = Counter(), AbortSignal()
    async with (
        two_workers(MemoryStore(), counter.tool(read_only=True)) as (one, other),
        anyio.create_task_group() as group,
    ):
        for worker in (one, other):
            policies.limit(worker, ["add"], per_second=0.001)

        async def abort_soon():
            await anyio.sleep(0.1)
            signal.abort()

        first = await one.run_batch([ToolCall("", "add")])
        group.start_soon(abort_soon)
        second = await other.run_batch([ToolCall("", "add")], signal=signal)
    assert (codes(first), codes(second), counter.value) == (["ok"], ["ABORTED_BEFORE_DISPATCH"], 1)


@pytest.mark.parametrize(("with_token", "code"), [(True, "ok"), (False, "CLAIM_DEADLOCK")])
async def test_a_nested_call_uses_what_its_parent_holds(with_token, code):
    @tool(claims=writes_row)
    async def outer(ctx: ToolRunContext) -> list[str]:
        return codes(await ctx.scope.run_batch([ToolCall("", "add")], parent=ctx.token if with_token else None))

    async with two_workers(MemoryStore(), Counter().tool(claims=writes_row)) as (one, _):
        one.register(outer)
        assert (await one.execute(ToolCall("", "outer"))).value == [code]


class FlakyStore(MemoryStore):
    is_down = False

    def locker(self):
        locker = super().locker()
        exchange = locker.exchange

        def unless_down(*args):
            if self.is_down:
                raise StoreError("the store is down")
            return exchange(*args)

        locker.exchange = unless_down
        return locker


@pytest.mark.parametrize("limit", [None, {"concurrent": 1}, {"per_second": 100}])
async def test_with_the_store_down_the_call_does_not_run_and_says_why(limit):
    counter, store = Counter(), FlakyStore()
    store.is_down = True
    async with two_workers(store, counter.tool(claims=None if limit else writes_row)) as (one, _):
        if limit:
            policies.limit(one, ["add"], **limit)
        batch = await one.run_batch([ToolCall("", "add")])
    assert (codes(batch), "the store is down" in batch.results[0].text, counter.value) == (
        ["STORE_UNAVAILABLE"],
        True,
        0,
    )


async def test_a_store_that_cannot_give_a_claim_uses_up_no_approval():
    counter, store = Counter(), FlakyStore()
    async with two_workers(store, counter.tool(claims=writes_row)) as (one, _):
        policies.permissions(one, ask=["add"])
        waiting = await one.run_batch([ToolCall("", "add")], run_id="r")
        store.is_down = True
        assert [item.kind for item in (await one.resume("r", allow(waiting))).pending] == ["blocked"]
        store.is_down = False
        assert (codes(await one.resume("r")), counter.value) == (["ok"], 1)


async def test_a_holder_that_has_lost_its_claim_is_cancelled_and_says_so():
    @tool(claims=writes_row)
    async def add() -> None:
        store.is_down = True
        await anyio.sleep_forever()

    store = FlakyStore()
    async with two_workers(store, add) as (one, _):
        batch = await one.run_batch([ToolCall("", "add")])
    assert (codes(batch), "may have had effects" in batch.results[0].text) == (["CLAIM_LOST"], True)


async def test_the_workspaces_readers_need_no_store(tmp_path):
    (tmp_path / "a.txt").write_text("text")
    store = FlakyStore()
    store.is_down = True
    async with open_runtime(store=store) as runtime:
        for definition in workspace_tools(tmp_path):
            runtime.register(definition)
        calls = [("read_file", {"path": "a.txt"}), ("glob", {"pattern": "*"}), ("grep", {"pattern": "t"})]
        assert codes(await runtime.run_batch([ToolCall("", *each) for each in calls])) == ["ok"] * 3


async def test_a_store_without_locks_is_refused_for_claims_and_limits_unless_they_stay_in_the_runtime():
    claiming = Counter().tool(claims=writes_row)
    async with open_runtime(store=SpiedStore()) as runtime:
        for attempt in (lambda: runtime.register(claiming), lambda: policies.limit(runtime, ["add"], concurrent=1)):
            with pytest.raises(StoreError, match=r"RunStore\.locker.*coordinate=False"):
                attempt()
    async with two_workers(SpiedStore(), claiming, coordinate=False) as (one, _):
        assert codes(await one.run_batch([ToolCall("", "add")], run_id="r")) == ["ok"]


async def test_a_free_place_for_a_program_goes_to_the_tenant_that_has_fewest():
    started, releases = [], {name: anyio.Event() for name in ("a1", "a2", "a3", "b1")}

    @tool
    async def hold(name: str) -> None:
        started.append(name)
        await releases[name].wait()

    async def until_started(count):
        while len(started) < count:
            await anyio.sleep(0.005)

    async with (
        open_runtime(mode="ptc", sandbox=SandboxConfig(max_programs=2)) as runtime,
        anyio.create_task_group() as group,
    ):
        runtime.register(hold)
        for count, name in enumerate(releases, 1):
            program = ToolCall("", "run_code", {"description": "Hold", "code": f"await tools.hold(name={name!r})"})
            group.start_soon(runtime.agent(name[0]).agent(name).execute, program)
            await (until_started(count) if count <= 2 else anyio.sleep(0.05))
        releases["a1"].set()
        await until_started(3)
        for release in releases.values():
            release.set()
    assert started == ["a1", "a2", "b1", "a3"]
