import asyncio
import contextlib
import dataclasses
import gc
import weakref

import anyio
import pytest

from dsh_sched import Ask, ImageBlock, Resolve, TextBlock, ToolRunContext, UserMessage, Wait, tool
from dsh_sched.aio import open_runtime
from integrations.framework_kit import AgentsSDK, Ledger, call, picture, program

# isort: split
import agents
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

from dsh_sched.integrations import openai_agents

pytestmark = pytest.mark.loops("asyncio")


@pytest.fixture
async def runtime(tmp_path):
    async with open_runtime(store=tmp_path / "runs.db", mode="both") as runtime:
        yield runtime


def guarded(tools):
    @agents.tool_input_guardrail
    async def check(data):
        if data.context.tool_call_id == "refused":
            return agents.ToolGuardrailFunctionOutput.reject_content("refused")
        await anyio.sleep(0.05 * (data.context.tool_call_id == "late"))
        return agents.ToolGuardrailFunctionOutput.allow()

    for each in tools:
        each.tool_input_guardrails.append(check)
    return tools


async def test_images_and_contexts_are_parts_of_the_output(runtime, tmp_path):
    @tool(render=lambda args, value: [TextBlock("a dot"), ImageBlock("image/png", picture())])
    def draw(ctx: ToolRunContext) -> None:
        ctx.defer_context(UserMessage("mind the dot"))

    runtime.register(draw)
    assert (await AgentsSDK(runtime, [[call("a", "draw")]], tmp_path).run()).answers["a"] == [
        {"type": "input_text", "text": "a dot"},
        {"type": "input_image", "image_url": f"data:image/png;base64,{picture()}"},
        {"type": "input_text", "text": "mind the dot"},
    ]


@pytest.mark.parametrize("is_durable", [False, True])
async def test_guardrails_refuse_and_delay_calls_and_the_order_holds(tmp_path, is_durable):
    async with open_runtime(store=tmp_path / "runs.db" if is_durable else None) as runtime:
        Ledger().install(runtime)
        script = [[call("refused", "add", n=1), call("late", "add", n=2), call("c", "add", n=3)]]
        driver = AgentsSDK(runtime, script, tmp_path)
        driver.adjust = guarded
        assert (await driver.run()).answers == {"refused": "refused", "late": "2", "c": "5"}


async def test_in_a_program_only_the_approver_can_allow_a_call(runtime, tmp_path):
    async def approver(request):
        return "allowed-once" if request.execution.arguments["n"] == 1 else "deferred"

    ledger = Ledger().install(runtime)
    script = [[call("p", "run_code", code="await tools.pay(n=1)\nawait tools.pay(n=2)", description="Pay")]]
    outcome = await AgentsSDK(runtime.agent("clerk", approver=approver), script, tmp_path).run()
    assert (ledger.effects, outcome.output, "cannot pause here" in outcome.answers["p"]) == (["pay 1"], "done", True)


@pytest.mark.parametrize(
    ("calls", "effects", "answer"),
    [
        ([call("q", "pay", n=2), call("p", "pay", n=1)], ["pay 2", "pay 1"], "paid 2"),
        ([call("p", "pay", n=1), call("q", "pay", n=2)], ["pay 2", "pay 1"], "paid 2"),
        ([call("p", "pay", n=1), call("q", "add", n=2)], ["pay 1"], "an earlier one waits"),
    ],
)
async def test_an_approved_call_runs_unless_it_would_overtake_an_undecided_one(
    runtime, tmp_path, calls, effects, answer
):
    ledger = Ledger().install(runtime)
    driver = AgentsSDK(runtime, [calls], tmp_path)
    await driver.run()
    await driver.resume({"p": None})
    assert (driver.waiting, ledger.effects) == (["p"], effects[:-1])
    answers = (await driver.resume({})).answers
    assert (answers["p"], answer in answers["q"], ledger.effects) == ("paid 1", True, effects)
    assert [run.state for run in await runtime.runs()] == ["finished"]


async def test_a_state_that_is_resumed_twice_runs_its_call_once(runtime, tmp_path):
    ledger = Ledger().install(runtime)
    driver = AgentsSDK(runtime, [[call("p", "pay", n=1)]], tmp_path)
    await driver.run()
    assert [(await driver.resume({})).answers for _ in range(2)] == [{"p": "paid 1"}] * 2
    assert ledger.effects == ["pay 1"]


async def test_a_tool_that_is_always_approved_does_not_pause_again(runtime, tmp_path):
    ledger = Ledger().install(runtime)
    driver = AgentsSDK(runtime, [[call("p", "pay", n=1)], [call("a", "add", n=2), call("q", "pay", n=3)]], tmp_path)
    await driver.run()
    assert (await driver.resume({}, always=True)).output == "done"
    assert ledger.effects == ["pay 1", "add 2", "pay 3"]


async def test_calls_that_the_sdk_runs_one_at_a_time_pause_and_resume(runtime, tmp_path):
    ledger = Ledger().install(runtime)
    driver = AgentsSDK(runtime, [[call("a", "add", n=1), call("p", "pay", n=2), call("b", "add", n=3)]], tmp_path)
    limit = agents.ToolExecutionConfig(max_function_tool_concurrency=1)
    driver.run_options = {"run_config": agents.RunConfig(tool_execution=limit)}
    await driver.run()
    assert (await driver.resume({})).answers == {"a": "1", "p": "paid 2", "b": "4"}
    assert ledger.effects == ["add 1", "pay 2", "add 3"]


async def test_the_tools_keep_nothing_of_a_run_that_has_ended(runtime, tmp_path):
    Ledger().install(runtime)
    agent = AgentsSDK(runtime, [[call("a", "add", n=1)]], tmp_path).build()
    usage = weakref.ref((await agents.Runner.run(agent, "go")).context_wrapper.usage)
    await anyio.wait_all_tasks_blocked()
    gc.collect()
    assert usage() is None


async def test_a_call_with_a_blank_id_is_refused_in_a_durable_turn(runtime, tmp_path):
    ledger = Ledger().install(runtime)
    with anyio.fail_after(20), pytest.raises(Exception, match=r"blank id|non-empty"):
        await AgentsSDK(runtime, [[call(" ", "add", n=1)]], tmp_path).run()
    assert ledger.effects == []


def changing(name, **fields):
    return lambda tools: [dataclasses.replace(each, **fields) if each.name == name else each for each in tools]


@pytest.mark.parametrize("is_durable", [False, True])
async def test_no_call_overtakes_one_that_the_sdks_own_approval_holds(tmp_path, is_durable):
    async def only_the_first(context, arguments, call_id):
        await anyio.sleep(0.01)
        return call_id == "a"

    async with open_runtime(store=tmp_path / "runs.db" if is_durable else None) as runtime:
        ledger = Ledger().install(runtime)
        driver = AgentsSDK(runtime, [[call("a", "add", n=1), call("b", "add", n=2)]], tmp_path)
        driver.adjust = changing("add", needs_approval=only_the_first)
        await driver.run()
        assert (driver.waiting, ledger.effects) == (["a", "b"], [])
        assert (await driver.resume({})).answers == {"a": "1", "b": "3"}


@pytest.mark.parametrize(
    "adjust",
    [
        lambda tools: [each for each in tools if each.name != "add"],
        changing("add", needs_approval=True),
        changing("add", is_enabled=False),
        lambda tools: [
            *guarded([each for each in tools if each.name == "add"]),
            *(e for e in tools if e.name != "add"),
        ],
    ],
)
async def test_a_program_cannot_call_a_tool_that_the_agent_lacks_or_checks(runtime, tmp_path, adjust):
    ledger = Ledger().install(runtime)
    driver = AgentsSDK(runtime, [[program("await tools.note(text='free')\nawait tools.add(n=1)")]], tmp_path)
    driver.adjust = adjust
    assert ("call it directly" in (await driver.run()).answers["p"], ledger.effects) == (True, ["free"])


async def test_agents_that_run_as_tools_and_use_one_call_id_get_their_own_answers(runtime):
    both = asyncio.Barrier(2)

    @tool(is_concurrency_safe=True)
    async def echo(text: str) -> str:
        await both.wait()
        return text

    def helper(name):
        def repeat(request):
            return [assistant_message(request.input[-1]["output"])]

        steps = [[function_call("echo", {"text": name}, call_id="call_0")], ModelStep.respond(repeat)]
        return agents.Agent(name=name, model=ScriptedModel(steps), tools=shared).as_tool(name, "Helps.")

    runtime.register(echo)
    shared = openai_agents.tools(runtime)
    steps = [[function_call(name, {"input": "go"}, call_id=name) for name in "xy"], [assistant_message("done")]]
    result = await agents.Runner.run(
        agents.Agent(name="boss", model=ScriptedModel(steps), tools=[*map(helper, "xy")]), "go"
    )
    assert [item["output"] for item in result.to_input_list() if "output" in item] == ["x", "y"]


@pytest.mark.parametrize("is_approved", [False, True])
async def test_a_tool_in_a_namespace_is_approved_or_rejected_like_any_other(runtime, tmp_path, is_approved):
    ledger = Ledger().install(runtime)
    calls = [call("p", "pay", n=1), call("a", "add", n=2)]
    driver = AgentsSDK(runtime, [[{**each, "namespace": "bank"} for each in calls]], tmp_path)
    driver.adjust = lambda tools: agents.tool_namespace(name="bank", description="Money.", tools=tools)
    await driver.run()
    assert (await driver.resume({"p": is_approved})).answers["a"] == "2"
    assert ledger.effects == [*["pay 1"] * is_approved, "add 2"]


async def test_the_sdks_timeout_holds_in_a_durable_turn(runtime, tmp_path):
    Ledger().install(runtime)
    driver = AgentsSDK(runtime, [[call("m", "meet", first=True), call("a", "add", n=1)]], tmp_path)
    driver.adjust = changing("meet", timeout_seconds=0.05)
    answers = (await driver.run()).answers
    assert ("timed out after 0.05" in answers["m"], answers["a"]) == (True, "1")
    assert [run.state for run in await runtime.runs()] == ["finished"]


@pytest.mark.parametrize("is_approved", [False, True])
async def test_a_call_that_waits_once_it_is_invoked_goes_on_from_a_saved_state_or_fails(runtime, tmp_path, is_approved):
    @tool
    async def export() -> str:
        raise Wait("the export is running")

    runtime.register(export)
    driver = AgentsSDK(runtime, [[call("e", "export")]], tmp_path)
    driver.adjust = changing("export", needs_approval=is_approved, timeout_seconds=60)
    outcome = await driver.run()
    if is_approved:
        with pytest.raises(agents.UserError, match="the export is running"):
            await driver.resume({})
        (item,) = await runtime.inbox()
        await runtime.answer(item.id, Resolve("the report"))
        outcome = await driver.resume({})
    assert ("the report" if is_approved else "its result will not come") in outcome.answers["e"]


@pytest.mark.parametrize("always", [False, True])
async def test_approving_a_call_that_only_waited_behind_another_grants_no_later_question(runtime, tmp_path, always):
    ledger = Ledger().install(runtime)
    runtime.guard(lambda execution: Ask("after a payment") if execution.name == "add" and ledger.effects else None)
    script = [[call("p", "pay", n=1), call("a", "add", n=2)], *[[call("b", "add", n=3)]] * always]
    driver = AgentsSDK(runtime, script, tmp_path)
    await driver.run()
    answers = (await driver.resume({}, always=always)).answers
    assert ("nobody could be asked" in answers["a"], ledger.effects) == (True, ["pay 1"])


@pytest.mark.parametrize("checks_first", [False, True])
@pytest.mark.parametrize("is_approved", [False, True])
async def test_no_call_overtakes_one_that_the_sdk_pauses_for_its_blank_arguments(
    runtime, tmp_path, is_approved, checks_first
):
    @tool
    def reset() -> None:
        ledger.effects.append("reset")

    ledger = Ledger().install(runtime)
    runtime.register(reset)
    driver = AgentsSDK(runtime, [[{**call("r", "reset"), "args": ""}, call("a", "add", n=1)]], tmp_path)
    execution = agents.ToolExecutionConfig(pre_approval_tool_input_guardrails=checks_first)
    driver.run_options = {"run_config": agents.RunConfig(tool_execution=execution)}
    await driver.run()
    assert (driver.waiting, ledger.effects) == (["r", "a"], [])
    await driver.resume({"r": is_approved})
    assert ledger.effects == [*["reset"] * is_approved, "add 1"]


@pytest.mark.parametrize("is_durable", [False, True])
async def test_the_users_approval_rule_sees_what_earlier_calls_have_done(tmp_path, is_durable):
    async with open_runtime(store=tmp_path / "runs.db" if is_durable else None) as runtime:
        ledger = Ledger().install(runtime)
        driver = AgentsSDK(runtime, [[call(id, "add", n=6) for id in "abcd"]], tmp_path)
        driver.adjust = changing("add", needs_approval=lambda context, arguments, id: ledger.total > 10)
        await driver.run()
        assert (driver.waiting, ledger.total) == (["c", "d"], 12)
        assert (await driver.resume({})).answers["d"] == "24"


async def test_approving_a_call_that_only_waited_does_not_satisfy_the_users_rule(runtime, tmp_path):
    ledger = Ledger().install(runtime)
    driver = AgentsSDK(runtime, [[call("p", "pay", n=1), call("a", "add", n=2)]], tmp_path)
    driver.adjust = changing("add", needs_approval=lambda context, arguments, id: bool(ledger.effects))
    await driver.run()
    assert ("needs approval" in (await driver.resume({})).answers["a"], ledger.effects) == (True, ["pay 1"])


@pytest.mark.parametrize("has_died", [False, True])
async def test_the_same_words_in_a_session_are_sent_again_only_if_their_run_never_ended(runtime, tmp_path, has_died):
    class Crash(agents.RunHooks):
        async def on_tool_end(self, *arguments):
            raise ConnectionError

    async def say(words, each, **options):
        driver = AgentsSDK(runtime, [[each]], tmp_path)
        return await driver.go(driver.build(), words, session=session, **options)

    ledger, session = Ledger().install(runtime), agents.SQLiteSession("chat")
    await say("hello", call("h", "note", text="hello"))
    with pytest.raises(agents.UserError) if has_died else contextlib.nullcontext():
        await say("go", call("a", "add", n=1), hooks=Crash() if has_died else None)
    answer = (await say("go", call("b", "add", n=1))).answers["b"]
    session.close()
    assert ("add, which succeeded" in answer, ledger.total) == ((True, 1) if has_died else (False, 2))
