"""What holds alike in LangGraph, ``create_agent``, pydantic-ai and the Agents SDK."""

import asyncio
import contextlib
import functools
import runpy
import subprocess
import sys
import threading
from pathlib import Path

import anyio
import attrs
import pytest

import warm
from dsh_sched import Ask, Resolve, ToolCall, ToolError, ToolRunContext, Wait, tool
from dsh_sched.aio import open_blocking_runtime, open_runtime
from integrations.framework_kit import AgentsSDK, CreateAgent, Graph, Ledger, PydanticAI, call, program

# isort: split
import agents

pytestmark = pytest.mark.loops("asyncio")
PROGRAM = "a = await tools.add(n=1)\nb = await tools.add(n=a + 1)\nreturn b * 10"


@pytest.fixture(params=[Graph, CreateAgent, PydanticAI, AgentsSDK])
def framework(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def drive(request, framework, tmp_path):
    return functools.partial(framework, folder=tmp_path, streamed=request.param)


@pytest.fixture(params=[False, True], ids=["plain", "durable"])
def store(request, tmp_path):
    return tmp_path / "runs.db" if request.param else None


@contextlib.asynccontextmanager
async def restarted(ledger, folder, mode="native"):
    async with open_runtime(store=folder / "runs.db", mode=mode) as runtime:
        ledger.install(runtime)
        yield runtime


async def test_exclusive_calls_lose_no_update_and_parallel_ones_overlap(drive, store):
    adds = [call(f"a{n}", "add", n=n) for n in (1, 2, 3)]
    script = [adds, [call("m1", "meet", first=True), call("m2", "meet", first=False)]]
    async with open_runtime(store=store) as runtime:
        Ledger().install(runtime)
        outcome = await drive(runtime, script).run()
        assert not store or [run.state for run in await runtime.runs()] == ["finished"] * 2
    assert (outcome.answers, outcome.output) == ({"a1": "1", "a2": "3", "a3": "6", "m1": "met", "m2": "met"}, "done")


async def test_a_program_runs_and_the_model_is_told_how_to_write_one(drive, store):
    async with open_runtime(mode="ptc", store=store) as runtime:
        Ledger().install(runtime)
        driver = drive(runtime, [[call("p", "run_code", code=PROGRAM, description="Add twice")]])
        assert "30" in (await driver.run()).answers["p"]
        assert list(driver.offered) == ["run_code"]
        assert (driver.prompt + driver.offered["run_code"]).count(runtime.sdk_prompt().strip()) == 1


@pytest.mark.parametrize("is_allowed", [True, False])
async def test_an_approval_survives_a_restart_and_nothing_runs_twice(drive, tmp_path, is_allowed):
    ledger = Ledger()
    script = [[call("a", "add", n=1), call("p", "pay", n=5), call("n", "note", text="beside"), call("b", "add", n=2)]]
    async with restarted(ledger, tmp_path) as runtime:
        assert (await drive(runtime, script).run()).asked == ["p"]
    assert ledger.effects == ["add 1", "beside"]
    async with restarted(ledger, tmp_path) as runtime:
        outcome = await drive(runtime, script).resume({"p": is_allowed})
        assert [run.state for run in await runtime.runs()] == ["finished"]
    assert ledger.effects == ["add 1", "beside", *["pay 5"] * is_allowed, "add 2"]
    assert ("paid 5" if is_allowed else "not today") in outcome.answers.pop("p")
    assert (outcome.answers, outcome.output) == ({"a": "1", "n": "beside for None", "b": "3"}, "done")


async def test_approvals_that_can_be_asked_together_are_and_later_turns_can_pause_too(framework, tmp_path):
    ledger, script = Ledger(), [[call("p", "pay", n=1), call("q", "pay", n=2)], [call("r", "pay", n=3)]]
    async with restarted(ledger, tmp_path) as runtime:
        assert (await framework(runtime, script, tmp_path).run()).asked == ["p", "q"]
        assert (await framework(runtime, script, tmp_path).resume({"p": False, "q": True})).asked == ["r"]
        assert (await framework(runtime, script, tmp_path).resume({"r": False})).output == "done"
        assert {run.state for run in await runtime.runs()} == {"finished"}
    assert ledger.effects == ["pay 2"]


@pytest.mark.parametrize("framework", [Graph, CreateAgent, PydanticAI])
async def test_a_program_pauses_at_each_of_its_approvals(framework, tmp_path):
    code = "await tools.add(n=1)\nreturn [await tools.pay(n=1), await tools.pay(n=2)]"
    ledger, script = Ledger(), [[call("p", "run_code", code=code, description="Pay twice")]]
    async with restarted(ledger, tmp_path, "both") as runtime:
        assert (await framework(runtime, script, tmp_path).run()).is_paused
    for effects in (["add 1", "pay 1"], ["add 1", "pay 1", "pay 2"]):
        async with restarted(ledger, tmp_path, "both") as runtime:
            outcome = await framework(runtime, script, tmp_path).resume({"p": True})
        assert ledger.effects == effects
    assert "paid 2" in outcome.answers["p"]


async def test_exclusive_calls_that_need_approval_are_asked_about_once_and_together(framework, tmp_path):
    ledger, script = Ledger(), [[call(f"p{n}", "pay", n=n) for n in (1, 2, 3)]]
    async with restarted(ledger, tmp_path) as runtime:
        agent = runtime.agent("clerk")
        agent.register(attrs.evolve(runtime.get("pay"), is_concurrency_safe=False))
        assert (await framework(agent, script, tmp_path).run()).asked == ["p1", "p2", "p3"]
        assert (
            await framework(agent, script, tmp_path).resume(dict.fromkeys(["p1", "p2", "p3"], True))
        ).output == "done"
    assert ledger.effects == ["pay 1", "pay 2", "pay 3"]


async def test_an_approval_does_not_answer_a_question_with_another_reason(framework, tmp_path):
    async def ask(execution, next):
        return Ask(reason)

    ledger, reason = Ledger(), "it is small"
    async with restarted(ledger, tmp_path) as runtime:
        runtime.on("tools/pre-execute", ask, prepend=True)
        driver = framework(runtime, [[call("p", "pay", n=1)]], tmp_path)
        await driver.run()
        reason = "it is fraud"
        outcome = await driver.resume({"p": True})
    assert (outcome.is_paused or "cannot pause here" in outcome.answers["p"], ledger.effects) == (True, [])


async def test_a_worker_whose_policy_fails_uses_up_no_approval(framework, tmp_path):
    ledger, script = Ledger(), [[call("p", "pay", n=1)]]
    async with restarted(ledger, tmp_path) as runtime:
        driver = framework(runtime, script, tmp_path)
        await driver.run()
        remove = runtime.guard(lambda execution: 1 / 0)
        with pytest.raises(agents.UserError, match="waits for") if framework is AgentsSDK else contextlib.nullcontext():
            assert (await driver.resume({"p": True})).is_paused
        remove()
        assert ((await driver.resume({"p": True})).answers, ledger.effects) == ({"p": "paid 1"}, ["pay 1"])


@pytest.mark.parametrize("as_program", [False, True])
async def test_a_tool_that_waits_pauses_its_turn_until_its_value_comes(framework, tmp_path, as_program):
    @tool
    async def export(ctx: ToolRunContext) -> str:
        ledger.effects.append("export")
        keys.append(ctx.idempotency_key)
        raise Wait("the export is running")

    ledger, keys = Ledger(), []
    first = program("return await tools.export()", "e") if as_program else call("e", "export")
    async with restarted(ledger, tmp_path, "both") as runtime:
        runtime.register(export)
        driver = framework(runtime, [[first, call("a", "add", n=1)]], tmp_path)
        assert ((await driver.run()).is_paused, ledger.effects) == (True, ["export"])
        await runtime.answer(keys[0], Resolve("the report"))
        outcome = await (driver.go(None, None) if isinstance(driver, Graph) else driver.resume({}))
    assert ("the report" in outcome.answers["e"], ledger.effects) == (True, ["export", "add 1"])


@pytest.mark.parametrize("framework", [Graph, CreateAgent, PydanticAI])
async def test_a_call_beneath_a_resumable_tool_pauses_the_turn(framework, tmp_path):
    @tool(resumable=True)
    async def helper(ctx: ToolRunContext) -> str:
        calls = [ToolCall("a", "add", {"n": 1}), ToolCall("h", "pay", {"n": 2})]
        return (await ctx.scope.run_batch(calls, parent=ctx.token)).results[1].text

    ledger = Ledger()
    async with restarted(ledger, tmp_path) as runtime:
        runtime.register(helper)
        driver = framework(runtime, [[call("h", "helper")]], tmp_path)
        assert (await driver.run()).is_paused
        assert ((await driver.resume({"h": True})).answers, ledger.effects) == ({"h": "paid 2"}, ["add 1", "pay 2"])


@pytest.mark.parametrize("framework", [CreateAgent, PydanticAI])
async def test_a_new_message_aborts_the_paused_turn_though_the_model_calls_nothing(framework, tmp_path):
    async with restarted(Ledger(), tmp_path) as runtime:
        driver = framework(runtime, [[call("p", "pay", n=1)]], tmp_path)
        await driver.run()
        driver.script = []
        await (
            driver.run()
            if framework is CreateAgent
            else driver.go("no", message_history=driver.result.all_messages()[:1])
        )
        assert ([run.state for run in await runtime.runs()], await runtime.inbox()) == (["aborted"], [])


async def test_conversations_with_the_same_call_ids_share_nothing(framework, tmp_path):
    ledger = Ledger()
    async with restarted(ledger, tmp_path) as runtime:
        for user in ("ann", "bob"):
            await framework(runtime, [[call("call_0", "add", n=1)]], tmp_path).run(user)
    assert ledger.total == 2


async def test_without_a_store_the_approver_decides_and_nothing_pauses(framework, tmp_path):
    async def approver(request):
        return "allowed-once" if request.execution.arguments["n"] == 1 else "deferred"

    async with open_runtime() as runtime:
        ledger = Ledger().install(runtime)
        script = [[call("p", "pay", n=1), call("q", "pay", n=2)]]
        outcome = await framework(runtime.agent("clerk", approver=approver), script, tmp_path).run()
    assert (ledger.effects, outcome.output, "run_id" in outcome.answers["q"]) == (["pay 1"], "done", True)


async def test_each_turn_runs_in_the_scope_that_scope_for_gives(framework, tmp_path, store):
    def scope_for(context):
        agent = runtime.agent(framework.user_of(context), deps=framework.user_of(context))
        agent.restrict(deny=["add"])
        return agent

    async with open_runtime(store=store) as runtime:
        Ledger().install(runtime)
        for user in ("ann", "bob"):
            driver = framework(runtime, [[call("n", "note", text="hi")]], tmp_path, scope_for=scope_for)
            assert (await driver.run(user)).answers == {"n": f"hi for {user}"}
            assert set(driver.offered) == {"pay", "note", "meet"}


async def test_failures_are_answers_and_slips_and_aliases_are_undone(framework, tmp_path):
    @tool(name="files.read")
    def read(n: int) -> str:
        if n:
            raise ToolError("no such file")
        return " \ud800"

    async with open_runtime() as runtime:
        runtime.register(read)
        runtime.register(attrs.evolve(read, name="blank", execute=lambda args, ctx: ""))
        driver = framework(runtime, [], tmp_path)
        await driver.run("first")
        alias = next(iter(driver.offered))
        script = [[call("a", alias, n="0"), call("b", alias, n=1), call("c", alias, n="x"), call("d", "blank", n=0)]]
        answers = (await framework(runtime, script, tmp_path).run()).answers
    assert "." not in alias
    assert "arguments.n" in answers.pop("c")
    assert answers == {"a": " \ufffd", "b": "Error: no such file", "d": "(no output)"}


async def test_a_tool_can_conclude_the_run(drive):
    @tool
    def finish(ctx: ToolRunContext) -> str:
        ctx.conclude_turn()
        return "the end"

    async with open_runtime() as runtime:
        runtime.register(finish)
        driver = drive(runtime, [[call("f", "finish")]])
        assert ((await driver.run()).output, driver.requests) == ("the end", 1)


@pytest.mark.parametrize("framework", [Graph, CreateAgent, PydanticAI])
async def test_progress_goes_to_the_stream_of_its_own_run(framework, tmp_path):
    both = threading.Barrier(2, timeout=20)

    @tool
    def work(name: str, ctx: ToolRunContext) -> None:
        both.wait()
        ctx.progress(name)

    async with open_runtime() as runtime:
        runtime.register(work)
        drivers = []
        for name in "ab":
            (tmp_path / name).mkdir()
            drivers.append(framework(runtime, [[call("w", "work", name=name)]], tmp_path / name, streamed=True))
        await asyncio.gather(*(driver.run() for driver in drivers))
    assert [driver.progress for driver in drivers] == [["a"], ["b"]]


async def test_cancelling_the_run_drains_its_calls(framework, tmp_path, store):
    started, drained, heard = anyio.Event(), anyio.Event(), []

    @tool
    async def slow() -> None:
        started.set()
        try:
            await anyio.sleep_forever()
        finally:
            await asyncio.sleep(0.1)
            drained.set()

    async with open_runtime(store=store) as runtime:
        ledger = Ledger().install(runtime)
        runtime.register(slow)
        runtime.on("tools/result", lambda execution, result: heard.append(result.error.info.code))
        task = asyncio.create_task(framework(runtime, [[call("s", "slow"), call("a", "add", n=1)]], tmp_path).run())
        await started.wait()
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        if framework is AgentsSDK:  # It does not wait for its tools.
            await asyncio.wait([each for each in asyncio.all_tasks() if "_FunctionToolBatchExecutor" in repr(each)])
        assert drained.is_set()
    assert (drained.is_set(), ledger.effects) == (True, [])
    assert heard[:1] == ([] if store else ["ABORTED"])


def test_a_blocking_scope_serves_a_run_that_does_not_await(framework, tmp_path, store):
    script = [[call(f"a{n}", "add", n=n) for n in (1, 2, 3)]]
    with open_blocking_runtime(store=store) as runtime:
        Ledger().install(runtime)
        assert framework(runtime, script, tmp_path).run_sync().answers == {"a1": "1", "a2": "3", "a3": "6"}


async def test_a_blocking_scope_serves_an_async_run_and_its_pause(framework, tmp_path):
    script = [[call("a", "add", n=1), call("p", "pay", n=2)]]
    with open_blocking_runtime(store=tmp_path / "runs.db") as runtime:
        Ledger().install(runtime)
        assert (await framework(runtime, script, tmp_path).run()).asked == ["p"]
        assert (await framework(runtime, script, tmp_path).resume({"p": True})).answers == {"a": "1", "p": "paid 2"}


@pytest.mark.parametrize("framework", [Graph, CreateAgent])
async def test_invoke_with_a_scope_that_must_be_awaited_says_what_to_do(framework, tmp_path):
    async with open_runtime() as runtime:
        Ledger().install(runtime)
        with pytest.raises(TypeError, match=r"ainvoke.*open_blocking_runtime"):
            framework(runtime, [[call("a", "add", n=1)]], tmp_path).run_sync()


async def test_what_is_no_scope_is_refused(framework, tmp_path):
    with pytest.raises(TypeError, match="must be a Scope or a BlockingScope, not list"):
        await framework([], [], tmp_path).run()


@pytest.mark.parametrize(
    ("module", "library", "extra"),
    [
        ("langchain", "langchain_core", "langchain"),
        ("pydantic_ai", "pydantic_ai", "pydantic-ai"),
        ("openai_agents", "agents", "openai-agents"),
    ],
)
def test_importing_without_the_extra_says_what_to_install(module, library, extra):
    code = f"import sys; sys.modules[{library!r}] = None; import dsh_sched.integrations.{module}"
    done = subprocess.run([*warm.python(), "-c", code], capture_output=True, text=True)
    assert f"pip install 'dsh-sched[{extra}]'" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", ["langgraph_graph", "langchain_agent", "pydantic_ai_agent", "openai_agents_run"])
def test_an_example_runs_without_a_key(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    path = Path(__file__).parents[2] / "examples" / f"{name}.py"
    monkeypatch.syspath_prepend(path.parent)
    monkeypatch.delitem(sys.modules, "bank", raising=False)  # It has the balance that the last example left.
    runpy.run_path(str(path), run_name="__main__")
    printed = capsys.readouterr().out
    assert "Approve withdraw" in printed
    assert printed.endswith("Balance: 70\n")
