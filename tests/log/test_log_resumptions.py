"""A durable run is one story on the timeline and in the figures, however many workers and files it passed through."""

import itertools
import json
import re

import pytest
import trio

from dsh_sched import Ask, Resolve, ToolRunContext, Wait, tool
from dsh_sched.cli import main
from dsh_sched.log import FileLog, read_log
from dsh_sched.store import MemoryStore
from log.log_kit import RESUMED_1, call, open_agent, write_suspended_run

WORKERS = sorted(RESUMED_1.iterdir())


@pytest.fixture
def draw(tmp_path):
    def draw(*logs):
        assert main(["log", "trace", *map(str, logs), "-o", str(tmp_path / "out.html")]) == 0
        return json.loads(re.search(r'application/json">(.*?)</script>', (tmp_path / "out.html").read_text())[1])

    return draw


def stories(data):
    return [(row["id"], row["status"], *(question["story"] for question in row["questions"])) for row in data["calls"]]


def rewrite(source, target, alter):
    with FileLog(target) as log:
        for event in filter(None, map(alter, read_log(source))):
            log.append(event)
    return target


async def later(request):
    return "deferred"


def test_the_logs_of_four_workers_of_the_first_release_give_one_row_for_each_call_in_any_order(draw):
    data = draw(*WORKERS)
    assert [(row["id"], row["depth"], row["status"]) for row in data["calls"]] == [
        *((call_id, 0, "ok") for call_id in "zabp"),
        ("p:ptc:1", 1, "ok"),
        ("p:ptc:2", 1, "ok"),
        ("s", 0, "ok"),
    ]
    assert stories(data)[1] == ("a", "ok", "Waited up to 627 ms for approval: allowed once")
    assert stories(data)[5] == ("p:ptc:2", "ok", "Waited up to 944 ms for approval: allowed once")
    kinds = [kind for kind, _, _ in data["calls"][-1]["phases"]]
    assert kinds[-6:] == ["unknown", "interrupted", "queued", "policy", "running", "commit"]
    assert (data["title"], data["batches"][0]["resumptions"]) == ("calls-0.jsonl and 3 more", 3)
    for logs in itertools.islice(itertools.permutations(WORKERS), 1, None, 5):
        assert draw(*logs, logs[0])["calls"] == data["calls"]


def test_a_call_is_suspended_only_until_the_logs_have_its_resumption(draw):
    assert stories(draw(WORKERS[0]))[1] == ("a", "SUSPENDED", "Waiting for approval")
    assert [sum(row["suspended"] for row in draw(*WORKERS[:count])["calls"]) for count in (1, 2, 4)] == [4, 3, 0]


def test_the_figures_and_the_chrome_trace_count_a_resumed_call_once(tmp_path, capsys):
    assert main(["log", "stats", "--json", *map(str, WORKERS)]) == 0
    total = json.loads(capsys.readouterr().out)["total"]
    assert [total[name] for name in ("calls", "sub_calls", "failures", "suspended", "open")] == [7, 2, 0, 0, 0]
    assert main(["log", "trace", *map(str, WORKERS), "-o", str(tmp_path / "out.json")]) == 0
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    assert [event["args"]["status"] for event in events if event.get("cat") in ("call", "barrier")] == ["ok"] * 7


def test_the_wait_is_true_and_takes_no_room_on_the_axis(path, draw):
    write_suspended_run(path, names_items=True)
    row = draw(path)["calls"][0]
    assert row["questions"][0]["story"] == "Waited 109 s for approval: allowed once"
    assert (row["seconds"]["suspended"], row["phases"][-1][2]) == (86_399, 4_000)


def test_a_run_that_the_first_release_suspended_joins_its_resumption_by_this_one(path, tmp_path, draw):
    def of_batch(batch):
        return lambda event: event if event["data"]["batch"] == batch else None

    write_suspended_run(path)
    write_suspended_run(tmp_path / "named", names_items=True)
    old = rewrite(path, tmp_path / "old", of_batch("x-1"))
    new = rewrite(tmp_path / "named", tmp_path / "new", of_batch("y-1"))
    assert stories(draw(new, old)) == [("a", "ok", "Waited 109 s for approval: allowed once"), ("b", "ok")]


def test_a_worker_whose_clock_is_behind_still_resumes_the_run(path, tmp_path, draw):
    def set_back(event):
        return event if event["data"]["batch"] == "x-1" else {**event, "time": 0}

    write_suspended_run(path, names_items=True)
    ahead = rewrite(path, tmp_path / "ahead", lambda event: set_back({**event, "time": event["time"] + 100}))
    assert [row["status"] for row in draw(ahead)["calls"]] == ["ok", "ok"]


def test_runs_that_a_log_cannot_tell_apart_are_not_joined(path, tmp_path, draw):
    def of_another_tenant(event):
        return json.loads(json.dumps(event).replace("x-", "w-")) if event["data"]["batch"] == "x-1" else None

    write_suspended_run(path)
    other = rewrite(path, tmp_path / "other", of_another_tenant)
    assert [row["status"] for row in draw(path, other)["calls"]] == ["SUSPENDED"] * 4 + ["ok"] * 2


async def test_tenants_with_the_same_names_and_ids_each_get_their_own_answer_and_its_author(tmp_path, draw):
    store = MemoryStore()
    for worker in range(3):
        async with open_agent(tmp_path / f"worker-{worker}.jsonl", store=store) as root:
            for tenant in ("acme", "globex"):
                chat = root.agent(tenant).agent("chat", approver=later)
                batch = await chat.run_batch([call("a", "gated", answer=""), call("b")], run_id="r")
                if worker == 1:
                    await root.answer(batch.pending[0].id, "rejected", by=f"clerk of {tenant}")
    data = draw(*tmp_path.glob("worker-*"))
    assert [batch["agent"] for batch in data["batches"]] == ["main/acme/chat", "main/globex/chat"]
    assert [(row["status"], [question["by"] for question in row["questions"]]) for row in data["calls"]] == [
        ("NOT_APPROVED", ["clerk of acme"]),
        ("ok", []),
        ("NOT_APPROVED", ["clerk of globex"]),
        ("ok", []),
    ]


async def test_each_kind_of_wait_is_told_on_its_calls_row_also_beneath_a_sub_agent(path, draw):
    @tool
    async def export() -> str:
        """Start a job."""
        raise Wait("the export is running")

    @tool(resumable=True)
    async def delegate(ctx: ToolRunContext) -> None:
        """Make three calls, all with one id."""
        for name in ("export", "alone", "echo"):
            await ctx.scope.execute(call("same", name), parent=ctx.token)

    async def policy(execution, next):
        return Ask("in a hurry", expires_in=0.01) if execution.name == "alone" else await next()

    async with open_agent(path, store=MemoryStore()) as root:
        clerk = root.agent("clerk", approver=later)
        clerk.register(export)
        clerk.register(delegate)
        clerk.on("tools/pre-execute", policy)
        batch = await clerk.run_batch([call("a", "delegate")], run_id="r")
        assert stories(draw(path)) == [("a", "SUSPENDED"), ("same", "SUSPENDED", "Waiting for input")]
        await clerk.resume("r", {batch.pending[0].id: Resolve("done")})
        await trio.sleep(0.02)
        await clerk.resume("r")
    assert [
        (status, *(re.sub(r"[\d.]+ m?s ", "", line) for line in lines)) for _, status, *lines in stories(draw(path))
    ] == [
        ("ok",),
        ("ok", "Waited for input: resolved"),
        ("EXPIRED", "Waited for approval: expired"),
        ("ok",),
    ]


async def test_a_resumptions_log_alone_shows_that_an_outcome_is_unknown(path, draw):
    @tool
    async def ship() -> None:
        """Have the host stop in mid-call."""
        host.cancel()
        await trio.sleep_forever()

    store = MemoryStore()
    async with open_agent([], store=store) as agent:
        agent.register(ship)
        with trio.CancelScope() as host:
            await agent.run_batch([call("a", "ship")], run_id="r")
    async with open_agent(path, store=store) as agent:
        agent.register(ship)
        await agent.resume("r")
        await agent.resume("r")
    data = draw(path)
    assert stories(data) == [("a", "SUSPENDED", "Waiting for a decision on its unknown outcome")]
    assert data["calls"][0]["inDoubt"]


async def test_a_run_id_that_is_used_again_is_another_run(path, draw, autojump_clock):
    async with open_agent(path, store=MemoryStore()) as root:
        clerk = root.agent("clerk", approver=later)
        for answer in ("rejected", "allowed-once"):
            batch = await clerk.run_batch([call("a", "gated", answer="")], run_id="r")
            await clerk.resume("r", {batch.pending[0].id: answer})
            await clerk.discard_run("r")
            await clerk.execute(call("pause", seconds=1))
    assert [row["status"] for row in draw(path)["calls"]] == ["NOT_APPROVED", "ok", "ok", "ok"]


async def test_a_sub_call_in_another_log_goes_under_its_parent(path, tmp_path, draw):
    @tool
    async def delegate(ctx: ToolRunContext) -> None:
        """Hand a call to an agent with a log of its own."""
        await ctx.scope.agent("helper", log=tmp_path / "helper").execute(call("inner"), parent=ctx.token)

    async with open_agent(path) as agent:
        agent.register(delegate)
        await agent.execute(call("a", "delegate"))
    assert [(row["id"], row["depth"]) for row in draw(tmp_path / "helper", path)["calls"]] == [("a", 0), ("inner", 1)]
