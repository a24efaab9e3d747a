import asyncio
import dataclasses
import json

import anyio
import attrs
import pydantic
import pytest

from dsh_sched import Allow, ImageBlock, TextBlock, ToolError, ToolRunContext, UserMessage, policies, tool
from dsh_sched.aio import open_runtime
from dsh_sched.integrations.pydantic_ai import Toolset
from integrations.framework_kit import Ledger, PydanticAI, call, picture, program

# isort: split
from pydantic_ai import (
    Agent,
    CallDeferred,
    DeferredToolResults,
    FunctionToolResultEvent,
    ModelRetry,
    ToolApproved,
    ToolFailed,
    UserError,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls, Hooks, PrepareTools
from pydantic_ai.toolsets import CombinedToolset
from pydantic_ai.ui.vercel_ai import VercelAIAdapter

pytestmark = pytest.mark.loops("asyncio")
ADDS = "await tools.note(text='free')\nawait tools.add(n=1)"


@pytest.fixture
async def runtime(tmp_path):
    async with open_runtime(store=tmp_path / "runs.db", mode="both") as runtime:
        yield runtime


async def test_images_errors_and_contexts_take_the_frameworks_form(runtime, tmp_path):
    @tool(render=lambda args, value: [TextBlock("a dot"), ImageBlock("image/png", picture())])
    def draw(fail: bool, ctx: ToolRunContext) -> None:
        ctx.defer_context(UserMessage(f"context {fail}"))
        if fail:
            raise ToolError("no ink")

    runtime.register(draw)
    script = [[call("a", "draw", fail=False), call("b", "draw", fail=True)], *[[call(id, "draw")] for id in "cde"]]
    driver = PydanticAI(runtime, script, tmp_path)
    outcome = await driver.run()
    text, image = outcome.answers["a"]
    assert (text, image.base64, image.media_type) == ("a dot", picture(), "image/png")
    assert [part.outcome for part in driver.parts if part.part_kind == "tool-return"] == ["success", *["failed"] * 4]
    prompts = [str(part.content) for part in driver.parts if part.part_kind == "user-prompt"]
    assert sorted(prompts) == ["['context False']", "context True", "go"]


async def test_the_context_of_a_failed_call_outlasts_a_pause(runtime, tmp_path):
    @tool
    def fail(ctx: ToolRunContext) -> None:
        ctx.defer_context(UserMessage("mind this"))
        raise ToolError("no")

    Ledger().install(runtime)
    runtime.register(fail)
    driver = PydanticAI(runtime, [[call("f", "fail"), call("p", "pay", n=1)]], tmp_path)
    assert (await driver.run()).asked == ["p"]
    assert (await driver.resume({})).answers == {"f": "Error: no", "p": "paid 1"}
    assert str(driver.parts).count("mind this") == 1


@pytest.mark.parametrize(("value", "output"), [({"total": 3}, 3), ("no receipt", None)])
async def test_a_concluding_value_is_the_output_if_it_fits(runtime, tmp_path, value, output):
    class Receipt(pydantic.BaseModel):
        total: int

    @tool
    def finish(ctx: ToolRunContext) -> dict[str, int] | str:
        ctx.conclude_turn()
        return value

    runtime.register(finish)
    driver = PydanticAI(runtime, [[call("f", "finish")], [call("o", "final_result", total=0)]], tmp_path)
    driver.output_type = Receipt
    assert (await driver.run()).output == Receipt(total=output or 0)


async def test_a_call_that_is_denied_while_it_waits_behind_another_does_not_run(runtime, tmp_path):
    ledger = Ledger().install(runtime)
    driver = PydanticAI(runtime, [[call("p", "pay", n=1), call("a", "add", n=2), call("b", "add", n=3)]], tmp_path)
    await driver.run()
    assert [len(each["pending"]) for each in driver.result.output.metadata.values()] == [1, 0, 0]
    assert (await driver.resume({"a": False})).answers == {"p": "paid 1", "a": "not today", "b": "3"}
    assert ledger.effects == ["pay 1", "add 3"]


async def test_a_denied_program_stops_and_what_it_unblocks_is_asked_about(runtime, tmp_path):
    code = "try:\n    await tools.pay(n=1)\nfinally:\n    await tools.add(n=1)"
    ledger = Ledger().install(runtime)
    script = [[call(id, "run_code", code=code, description="Pay") for id in "pq"]]
    driver = PydanticAI(runtime, script, tmp_path)
    await driver.run()
    assert [id[0] for id in (await driver.resume({"p": False})).asked] == ["q"]
    assert (await driver.resume({"q": False})).output == "done"
    assert (ledger.effects, [run.state for run in await runtime.runs()]) == ([], ["finished"])


@pytest.mark.parametrize("history", ["first", "latest"])
@pytest.mark.parametrize("has_metadata", [False, True])
async def test_an_approval_that_is_sent_twice_grants_nothing_new(runtime, tmp_path, has_metadata, history):
    ledger = Ledger().install(runtime)
    driver = PydanticAI(runtime, [[program("await tools.pay(n=5)\nawait tools.pay(n=90000)")]], tmp_path)
    await driver.run()
    first = driver.result
    results = first.output.build_results(approve_all=True, metadata=first.output.metadata if has_metadata else None)
    for _ in range(2):
        messages = (first if history == "first" else driver.result).all_messages()
        await driver.go(None, message_history=messages, deferred_tool_results=results)
        assert [item["arguments"] for item in driver.result.output.metadata["p"]["pending"]] == [{"n": 90000}]
    if not has_metadata:  # A loop that never names what it approves must not go on for ever.
        with pytest.raises(UserError, match=r"metadata=requests\.metadata"):
            await driver.resume({}, {})
    assert ledger.effects == ["pay 5"]
    await driver.resume({})
    assert ledger.effects == ["pay 5", "pay 90000"]


async def test_an_unknown_outcome_needs_an_answer_of_its_own(runtime, tmp_path):
    started = anyio.Event()

    @tool
    async def ship() -> str:
        ledger.effects.append("ship")
        started.set()
        await anyio.sleep_forever()

    ledger = Ledger().install(runtime)
    runtime.register(ship)
    driver = PydanticAI(runtime, [[call("p", "pay", n=1), call("s", "ship")]], tmp_path)
    await driver.run()
    task = asyncio.create_task(driver.resume({}))
    await started.wait()
    task.cancel()
    await asyncio.wait([task])
    await driver.resume({})
    (pending,) = driver.result.output.metadata["s"]["pending"]
    outcome = await driver.resume({}, {"s": {"answers": {pending["id"]: {"resolve": "shipped"}}}})
    assert (outcome.answers, ledger.effects) == ({"p": "paid 1", "s": "shipped"}, ["pay 1", "ship"])


async def test_edited_arguments_are_refused_and_nothing_runs(runtime, tmp_path):
    ledger = Ledger().install(runtime)
    driver = PydanticAI(runtime, [[call("p", "pay", n=100)]], tmp_path)
    await driver.run()
    with pytest.raises(ValueError, match="cannot be edited"):
        await driver.resume({"p": ToolApproved(override_args={"n": 1})})
    assert ledger.effects == []


async def test_a_handler_can_answer_within_the_run(runtime, tmp_path):
    ledger = Ledger().install(runtime)
    driver = PydanticAI(runtime, [[call("p", "pay", n=1), call("a", "add", n=2), call("q", "pay", n=3)]], tmp_path)
    driver.capabilities = [HandleDeferredToolCalls(lambda ctx, requests: requests.build_results(approve_all=True))]
    outcome = await driver.run()
    assert (outcome.asked, ledger.effects) == ([], ["pay 1", "add 2", "pay 3"])


async def test_wrappers_rename_and_hold_back_calls(runtime, tmp_path):
    ledger = Ledger().install(runtime)
    driver = PydanticAI(runtime, [[call("a", "my_add", n=1), call("b", "my_add", n=2)]], tmp_path)
    driver.wrap = lambda toolset: toolset.approval_required(lambda ctx, tool, args: args["n"] == 1).prefixed("my")
    await driver.run()
    assert ledger.effects == []
    assert (await driver.resume({})).answers == {"a": "1", "b": "3"}


async def test_calls_that_the_framework_runs_one_at_a_time_pause_and_resume(runtime, tmp_path):
    ledger = Ledger().install(runtime)
    driver = PydanticAI(runtime, [[call("a", "add", n=1), call("p", "pay", n=2), call("b", "add", n=3)]], tmp_path)
    with Agent.parallel_tool_call_execution_mode("sequential"):
        assert (await driver.run()).asked == ["p"]
        assert (await driver.resume({})).answers == {"a": "1", "p": "paid 2", "b": "4"}
    assert ledger.effects == ["add 1", "pay 2", "add 3"]


@pytest.mark.parametrize("is_durable", [False, True])
@pytest.mark.parametrize("mode", ["parallel", "sequential"])
async def test_a_timeout_round_one_call_aborts_it_alone(tmp_path, mode, is_durable):
    def with_timeout(toolset):
        async def call_tool(name, *more):
            with anyio.move_on_after(0.6 if name == "meet" else None):
                return await original(name, *more)
            return "too slow"

        original, toolset.call_tool = toolset.call_tool, call_tool
        return toolset

    async with open_runtime(store=tmp_path / "runs.db" if is_durable else None) as runtime:
        Ledger().install(runtime)
        driver = PydanticAI(runtime, [[call("m", "meet", first=True), call("a", "add", n=1)]], tmp_path)
        driver.wrap = with_timeout
        with Agent.parallel_tool_call_execution_mode(mode):
            assert (await driver.run()).answers == {"m": "too slow", "a": "1"}


@pytest.mark.parametrize("blank", ["", " "])
async def test_a_call_with_a_blank_id_runs_once_and_can_pause(runtime, tmp_path, blank):
    ledger = Ledger().install(runtime)
    driver = PydanticAI(runtime, [[call(blank, "add", n=1)], [call(blank + blank, "pay", n=2)]], tmp_path)
    with anyio.fail_after(20):
        assert (await driver.run()).is_paused
        assert (await driver.resume({})).output == "done"
    assert ledger.effects == ["add 1", "pay 2"]


@pytest.mark.parametrize("is_durable", [False, True])
async def test_two_toolsets_of_one_scope_share_a_batch(tmp_path, is_durable):
    async with open_runtime(store=tmp_path / "runs.db" if is_durable else None) as runtime:
        Ledger().install(runtime)
        driver = PydanticAI(runtime, [[call("a", "y_add", n=1), call("b", "x_add", n=10)]], tmp_path)
        driver.wrap = lambda toolset: CombinedToolset([toolset.prefixed("x"), Toolset(runtime).prefixed("y")])
        assert (await driver.run()).answers == {"a": "1", "b": "11"}


@pytest.mark.parametrize("mode", ["both", "ptc"])
@pytest.mark.parametrize("gate", ["approval_required", "prepared"])
async def test_a_programs_call_is_asked_about_if_the_toolset_wants_approval(runtime, tmp_path, mode, gate):
    def declare(ctx, tools):
        return [dataclasses.replace(each, kind="unapproved") if each.name == "add" else each for each in tools]

    ledger, agent = Ledger().install(runtime), runtime.agent("clerk")
    agent.present_as(mode)
    driver = PydanticAI(agent, [[call("p", "my_run_code", **program(ADDS)["args"])]], tmp_path)
    rule = declare if gate == "prepared" else lambda ctx, tool, args: tool.name == "add"
    driver.wrap = lambda toolset: getattr(toolset, gate)(rule).prefixed("my")
    await driver.run()
    (item,) = driver.result.output.metadata["p"]["pending"]
    assert (item["name"], item["arguments"], ledger.effects) == ("add", {"n": 1}, ["free"])
    assert ((await driver.resume({})).output, ledger.effects) == ("done", ["free", "add 1"])


@pytest.mark.parametrize("is_overruled", [False, True])
@pytest.mark.parametrize("gate", ["filtered", "capability", "hook", "approval_required"])
async def test_a_program_cannot_get_round_a_filter_or_a_hook(tmp_path, gate, is_overruled):
    async def refuse(ctx, *, call, tool_def, args):
        if tool_def.name == "add":
            raise ModelRetry("not that")
        return args

    async def allow(execution, next):
        return Allow()

    async with open_runtime(mode="ptc") as runtime:
        if is_overruled:
            runtime.on("tools/pre-execute", allow)
        ledger = Ledger().install(runtime)
        driver = PydanticAI(runtime, [[program(ADDS)]], tmp_path)
        if gate == "hook":
            driver.capabilities = [Hooks(before_tool_execute=refuse)]
        elif gate == "capability":
            driver.capabilities = [PrepareTools(lambda ctx, tools: [each for each in tools if each.name != "add"])]
        elif gate == "filtered":
            driver.wrap = lambda toolset: toolset.filtered(lambda ctx, tool: tool.name != "add")
        else:
            driver.wrap = lambda toolset: toolset.approval_required(lambda ctx, tool, args: tool.name == "add")
        answer = (await driver.run()).answers["p"]
    words = {"hook": "not that", "approval_required": "approval"}.get(gate, "not available")
    assert (ledger.effects, words in answer) == (["free"], True), answer


@pytest.mark.parametrize("is_durable", [False, True])
@pytest.mark.parametrize("gate", ["approval_required", "prepared"])
async def test_only_calls_that_could_overlap_pass_one_that_the_toolset_holds(tmp_path, gate, is_durable):
    def declare(ctx, tools):
        return [dataclasses.replace(each, kind="unapproved") if each.name == "held" else each for each in tools]

    async with open_runtime(store=tmp_path / "runs.db" if is_durable else None) as runtime:
        ledger = Ledger().install(runtime)
        runtime.register(attrs.evolve(runtime.get("note"), name="held"))
        script = [[call("h", "held", text="held"), call("n", "note", text="beside"), call("a", "add", n=1)]]
        driver = PydanticAI(runtime, script, tmp_path)
        rule = declare if gate == "prepared" else lambda ctx, tool, args: tool.name == "held"
        driver.wrap = lambda toolset: getattr(toolset, gate)(rule)
        await driver.run()
        assert ledger.effects == ["beside"]
        assert ((await driver.resume({})).output, ledger.effects) == ("done", ["beside", "held", "add 1"])


async def test_a_handler_can_deny_one_call_and_approve_the_one_behind_it(runtime, tmp_path):
    ledger = Ledger().install(runtime)
    driver = PydanticAI(runtime, [[call("p", "pay", n=1), call("a", "add", n=2)]], tmp_path)
    answers = {"p": False, "a": True}
    driver.capabilities = [HandleDeferredToolCalls(lambda ctx, requests: requests.build_results(approvals=answers))]
    assert ((await driver.run()).output, ledger.effects) == ("done", ["add 2"])
    assert [run.state for run in await runtime.runs()] == ["finished"]


async def test_the_words_of_a_model_retry_reach_the_model(runtime, tmp_path):
    @tool
    def picky() -> None:
        raise ModelRetry("try a smaller number")

    runtime.register(picky)
    assert "try a smaller number" in (await PydanticAI(runtime, [[call("c", "picky")]], tmp_path).run()).answers["c"]


async def test_a_message_that_a_browser_sends_again_is_answered_with_what_has_run(runtime, tmp_path):
    @tool(secret=["pin"])
    def mail(pin: str) -> str:
        sent.append(pin)
        return "posted"

    @tool(read_only=True)
    def peek() -> str:
        sent.append("peek")
        return "seen"

    async def post(message_id, *script):
        driver = PydanticAI(runtime, script, tmp_path)
        said = {"id": message_id, "role": "user", "parts": [{"type": "text", "text": "go"}]}
        body = json.dumps({"trigger": "submit-message", "id": "chat", "messages": [said]})
        events = VercelAIAdapter(driver.build(), VercelAIAdapter.build_run_input(body.encode())).run_stream_native()
        return [event.part.content async for event in events if isinstance(event, FunctionToolResultEvent)]

    sent = []
    runtime.register(mail)
    runtime.register(peek)
    assert [await post("m1", [call(id, "peek")]) for id in "ab"] == [["seen"], ["seen"]]
    assert await post("m1", [call("c", "peek")], [call("d", "mail", pin="1234")]) == ["seen", "posted"]
    told, again = await post("m1", [call("e", "mail", pin="1234")], [call("f", "mail", pin="1234")])
    assert ('- mail({"pin": "**********"}): posted' in told, "peek" in told, again) == (True, False, "posted")
    assert await post("m2", [call("g", "mail", pin="5")]) == ["posted"]
    assert sent == ["peek"] * 3 + ["1234", "1234", "5"]


@pytest.mark.parametrize("is_durable", [False, True])
@pytest.mark.parametrize("is_propagated", [False, True])
async def test_only_the_call_that_raises_call_deferred_is_deferred(tmp_path, is_durable, is_propagated):
    @tool
    def ship() -> str:
        ledger.effects.append("ship")
        raise CallDeferred({"job": 7})

    async with open_runtime(store=tmp_path / "runs.db" if is_durable else None) as runtime:
        ledger = Ledger().install(runtime)
        runtime.register(ship)
        if is_propagated:
            runtime.propagate(CallDeferred)
        driver = PydanticAI(runtime, [[call("a", "add", n=1), call("s", "ship"), call("b", "add", n=2)]], tmp_path)
        assert (await driver.run()).answers == {"a": "1"}
        requests = driver.result.output
        assert ([each.tool_call_id for each in requests.calls], requests.metadata["s"]["job"]) == (["s"], 7)
        results = requests.build_results(calls={"s": "shipped"}, approve_all=True)
        outcome = await driver.go(None, message_history=driver.result.all_messages(), deferred_tool_results=results)
        assert not is_durable or [run.state for run in await runtime.runs()] == ["finished"]
    assert (outcome.answers, ledger.effects) == ({"a": "1", "s": "shipped", "b": "3"}, ["add 1", "ship", "add 2"])


async def test_call_deferred_in_a_program_waits_for_the_value_of_that_call_alone(runtime, tmp_path):
    @tool
    def ship() -> str:
        raise CallDeferred

    runtime.register(ship)
    driver = PydanticAI(runtime, [[program("return (await tools.ship()).upper()")]], tmp_path)
    await driver.run()
    (item,) = driver.result.output.metadata["p"]["pending"]
    assert (item["kind"], driver.result.output.calls) == ("input", [])
    assert "SENT" in (await driver.resume({}, {"p": {"answers": {item["id"]: {"resolve": "sent"}}}})).answers["p"]


@pytest.mark.parametrize("is_durable", [False, True])
async def test_a_gate_is_asked_once_the_earlier_calls_have_run_and_they_are_still_one_batch(tmp_path, is_durable):
    async with open_runtime(store=tmp_path / "runs.db" if is_durable else None) as runtime:
        ledger = Ledger().install(runtime)
        driver = PydanticAI(runtime, [[call(id, "add", n=6) for id in "abc"]], tmp_path)
        driver.wrap = lambda toolset: toolset.approval_required(lambda ctx, tool, args: ledger.total > 10)
        assert (await driver.run()).answers == {"a": "6", "b": "12"}
        assert (await driver.resume({})).answers["c"] == "18"
        assert not is_durable or [run.state for run in await runtime.runs()] == ["finished"]


@pytest.mark.parametrize(("is_durable", "has_metadata"), [(True, True), (True, False), (False, True)])
async def test_approving_a_call_that_only_waited_does_not_satisfy_a_gate(tmp_path, is_durable, has_metadata):
    async with open_runtime(store=tmp_path / "runs.db" if is_durable else None) as runtime:
        ledger = Ledger().install(runtime)
        driver = PydanticAI(runtime, [[call("a", "add", n=20), call("b", "add", n=1)]], tmp_path)
        driver.wrap = lambda toolset: toolset.approval_required(lambda ctx, tool, args: ledger.total + args["n"] > 10)
        await driver.run()
        first = driver.result
        assert first.output.metadata == {"b": {"pending": []}}
        await driver.resume({}, None if has_metadata else {})
        assert ([each.tool_call_id for each in driver.result.output.approvals], ledger.total) == (["b"], 20)
        await driver.resume({}, {"b": first.output.metadata["b"]})  # The first answer comes again.
        assert ledger.total == 20
        assert (await driver.resume({})).answers == {"a": "20", "b": "21"}


async def test_a_gate_and_policy_each_ask_once_about_one_call(runtime, tmp_path):
    ledger = Ledger().install(runtime)
    driver = PydanticAI(runtime, [[call("p", "pay", n=1)]], tmp_path)
    driver.wrap = lambda toolset: toolset.approval_required()
    assert ((await driver.run()).asked, (await driver.resume({})).asked, ledger.effects) == ([], ["p"], [])
    assert (await driver.resume({})).answers == {"p": "paid 1"}


@pytest.mark.parametrize("is_durable", [False, True])
@pytest.mark.parametrize("way", ["run", "streamed", "handler"])
@pytest.mark.parametrize("given", ["label sk-123", ToolFailed("bad key sk-123"), 7], ids=["value", "failure", "misfit"])
async def test_a_result_from_outside_is_validated_and_redacted(tmp_path, given, way, is_durable):
    @tool
    def ship() -> str:
        ledger.effects.append("ship")
        raise CallDeferred

    def results_for(requests):
        return requests.build_results(calls={"s": given}, approve_all=True)

    async def converse():
        outcome = await driver.run()
        if way == "handler":
            return outcome
        results = results_for(driver.result.output)
        return await driver.go(None, message_history=driver.result.all_messages(), deferred_tool_results=results)

    async with open_runtime(store=tmp_path / "runs.db" if is_durable else None) as runtime:
        ledger = Ledger().install(runtime)
        runtime.register(ship)
        policies.redact(runtime, [r"sk-\d+"])
        script = [[call("s", "my_ship"), call("a", "my_add", n=1)]]
        driver = PydanticAI(runtime, script, tmp_path, streamed=way == "streamed")
        driver.wrap = lambda toolset: toolset.prefixed("my")
        driver.capabilities = [HandleDeferredToolCalls(lambda ctx, each: results_for(each))] * (way == "handler")
        if given == 7 and is_durable:
            with pytest.raises(ValueError, match="not one of its tool's"):
                await converse()
            assert (ledger.effects, [item.kind for item in await runtime.inbox()]) == (["ship"], ["input"])
            return
        answer = (await converse()).answers["s"]
    assert ("invalid" if given == 7 else "label" if isinstance(given, str) else "bad key") in answer
    assert ("sk-123" in str(driver.parts), ledger.effects) == (False, ["ship", "add 1"])


async def test_a_result_from_outside_does_not_approve_a_call(runtime, tmp_path):
    ledger = Ledger().install(runtime)
    driver = PydanticAI(runtime, [[call("p", "pay", n=1), call("a", "add", n=2)]], tmp_path)
    await driver.run()
    results = DeferredToolResults(calls={"p": "paid by hand", "a": 5})
    outcome = await driver.go(None, message_history=driver.result.all_messages(), deferred_tool_results=results)
    assert ("has not let it start" in outcome.answers["p"], outcome.answers["a"], ledger.effects) == (True, "5", [])


async def test_a_message_that_is_sent_again_in_its_conversation_runs_nothing_at_first(runtime, tmp_path):
    async def say(words, *script, **options):
        driver = PydanticAI(runtime, script, tmp_path)
        return (await driver.go(words, conversation_id="chat", **options)).answers, driver.result.all_messages()

    ledger = Ledger().install(runtime)
    await say("go", [call("a", "note", text="private")])
    answers, history = await say("go", [call("b", "add", n=1)], [call("c", "note", text="private")])
    assert ["note, which succeeded" in each and "private" not in each for each in answers.values()] == [True, True]
    await say("other words", [call("d", "add", n=2)])
    await say("go", [], [], [], [call("e", "add", n=3)], message_history=history)
    assert ledger.effects == ["private", "add 2", "add 3"]


async def test_of_two_requests_with_one_message_only_one_makes_its_calls(runtime, tmp_path):
    ledger = Ledger().install(runtime)
    drivers = [PydanticAI(runtime, [[call(id, "add", n=1)]], tmp_path) for id in "ab"]
    await asyncio.gather(*(each.go("go", conversation_id="chat") for each in drivers), return_exceptions=True)
    assert ledger.effects == ["add 1"]
