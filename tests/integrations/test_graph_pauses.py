"""Pauses in LangGraph, and `Middleware` among other middleware."""

import asyncio
import contextvars
from typing import Annotated

import anyio
import pytest

from dsh_sched import ToolCall, ToolRunContext, UserMessage
from dsh_sched import tool as our_tool
from dsh_sched.aio import open_blocking_runtime, open_runtime
from integrations.framework_kit import CreateAgent, Graph, Ledger, call, program

# isort: split
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ToolRetryMiddleware,
    dynamic_prompt,
    wrap_model_call,
    wrap_tool_call,
)
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, RetryPolicy, Send, interrupt

from dsh_sched.integrations.langchain import ToolNode, from_langchain

pytestmark = pytest.mark.loops("asyncio")
THREAD = {"configurable": {"thread_id": "t"}}


@pytest.fixture(params=[Graph, CreateAgent])
def framework(request):
    return request.param


@pytest.fixture
async def runtime(tmp_path):
    async with open_runtime(store=tmp_path / "runs.db", mode="both") as runtime:
        yield runtime


@tool
def ask(topic: str) -> str:
    """Ask two things."""
    return f"{interrupt(f'{topic} 1')}, {interrupt(f'{topic} 2')}"


async def converse(driver, *, by_id=False):
    """Reply to each question with its own text in capitals, and allow what is pending."""
    outcome, questions = await driver.run(), []
    while outcome.is_paused and len(questions) < 10:
        asked, *others = driver.interrupts
        is_pending = isinstance(asked.value, list)
        questions.append("approval" if is_pending else asked.value)
        reply = {item["id"]: "allowed-once" for item in asked.value} if is_pending else asked.value.upper()
        outcome = await driver.go(Command(resume={asked.id: reply} if by_id or others else reply), None)
    return questions, outcome.answers


@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize("is_parallel", [False, True])
async def test_each_tool_that_interrupts_gets_its_own_replies(framework, runtime, tmp_path, is_parallel, by_id):
    ledger = Ledger().install(runtime)
    runtime.register(from_langchain(ask, is_concurrency_safe=is_parallel))
    calls = [call("a", "add", n=1), call("x", "ask", topic="x"), call("p", "pay", n=2), call("y", "ask", topic="y")]
    questions, answers = await converse(framework(runtime, [calls], tmp_path), by_id=by_id)
    assert sorted(questions) == ["approval", "x 1", "x 2", "y 1", "y 2"]
    assert answers == {"a": "1", "x": "X 1, X 2", "p": "paid 2", "y": "Y 1, Y 2"}
    assert ledger.effects == ["add 1", "pay 2"]


async def test_a_program_can_call_tools_that_interrupt(framework, runtime, tmp_path):
    @our_tool
    async def native() -> str:
        return interrupt("native")

    runtime.register(native)
    runtime.register(from_langchain(ask))
    code = "return '; '.join([await tools.ask(topic='x'), await tools.native(), await tools.ask(topic='y')])"
    questions, answers = await converse(
        framework(runtime, [[call("p", "run_code", code=code, description="Ask")]], tmp_path)
    )
    assert questions == ["x 1", "x 2", "native", "y 1", "y 2"]
    assert "X 1, X 2; NATIVE; Y 1, Y 2" in answers["p"]


async def test_each_subgraph_in_a_tool_resumes_where_it_was(framework, runtime, tmp_path):
    begun = []
    steps = [
        ("begin", lambda state: begun.append(state["messages"][0].text)),
        ("ask", lambda state: {"messages": [interrupt(state["messages"][0].text)]}),
    ]
    subgraph = StateGraph(MessagesState).add_sequence(steps).add_edge(START, "begin").compile()

    @tool
    async def delegate(task: str) -> str:
        """Delegate."""
        return (await subgraph.ainvoke({"messages": [task]}))["messages"][-1].text

    runtime.register(from_langchain(delegate))
    script = [[call("x", "delegate", task="x"), call("y", "delegate", task="y")]]
    assert await converse(framework(runtime, script, tmp_path)) == (["x", "y"], {"x": "X", "y": "Y"})
    assert begun == ["x", "y"]


async def test_without_a_store_an_interrupt_is_refused_and_the_next_call_does_not_run(framework, tmp_path):
    async with open_runtime() as runtime:
        ledger = Ledger().install(runtime)
        runtime.register(from_langchain(ask))
        with pytest.raises(RuntimeError, match=r"cannot pause.*store="):
            await framework(runtime, [[call("x", "ask", topic="x"), call("a", "add", n=1)]], tmp_path).run()
    assert ledger.effects == []


async def test_a_command_and_an_artifact_outlast_a_pause(framework, runtime, tmp_path):
    @tool
    def sign(call_id: Annotated[str, InjectedToolCallId]) -> Command:
        """Sign."""
        ledger.effects.append("sign")
        answer = ToolMessage("signed", tool_call_id=call_id, artifact={b"raw"})
        return Command(update={"messages": [answer, HumanMessage("a copy")]})

    ledger = Ledger().install(runtime)
    runtime.register(from_langchain(sign))
    driver = framework(runtime, [[call("p", "pay", n=1)], [call("s", "sign"), call("q", "pay", n=2)]], tmp_path)
    await converse(driver)
    assert [(m.text, getattr(m, "artifact", None)) for m in driver.messages[4:6]] == [
        ("signed", {b"raw"}),
        ("a copy", None),
    ]
    assert ledger.effects == ["pay 1", "sign", "pay 2"]


@pytest.mark.parametrize("wrong", ["yes", {"p-0": "allowed-once"}, "kind"])
async def test_a_wrong_answer_raises_and_the_right_one_still_works(framework, runtime, tmp_path, wrong):
    Ledger().install(runtime)
    driver = framework(runtime, [[call("p", "pay", n=1)]], tmp_path)
    await driver.run()
    with pytest.raises(ValueError, match=r"dict by pending id|never had|does not answer"):
        await driver.go(
            Command(resume={driver.interrupts[0].value[0]["id"]: "retry"} if wrong == "kind" else wrong), None
        )
    assert (await driver.resume({"p": True})).answers == {"p": "paid 1"}


async def test_what_is_not_answered_is_asked_again(framework, runtime, tmp_path):
    ledger = Ledger().install(runtime)
    driver = framework(runtime, [[call("p", "pay", n=1), call("q", "pay", n=2)]], tmp_path)
    await driver.run()
    assert (await driver.go(Command(resume={driver.interrupts[0].value[1]["id"]: "allowed-once"}), None)).asked == ["p"]
    assert (await driver.resume({"p": True})).answers == {"p": "paid 1", "q": "paid 2"}
    assert ledger.effects == ["pay 2", "pay 1"]


async def test_a_call_that_a_cancellation_cut_short_is_asked_about(framework, runtime, tmp_path):
    started = anyio.Event()

    @our_tool
    async def ship() -> str:
        started.set()
        await anyio.sleep_forever()

    runtime.register(ship)
    driver = framework(runtime, [[call("s", "ship")]], tmp_path)
    task = asyncio.create_task(driver.run())
    await started.wait()
    task.cancel()
    await asyncio.wait([task])
    await driver.go(None, None)
    (pending,) = driver.interrupts[0].value
    assert pending["kind"] == "unknown"
    assert (await driver.go(Command(resume={pending["id"]: {"resolve": "shipped"}}), None)).answers == {"s": "shipped"}


@pytest.mark.parametrize("limit", [None, 1])
def test_a_graph_that_does_not_await_pauses_once_and_resumes(framework, tmp_path, limit):
    script = [[call("a", "add", n=1), call("p", "pay", n=2), call("b", "add", n=3)]]
    config = {**THREAD, "max_concurrency": limit}
    with open_blocking_runtime(store=tmp_path / "runs.db") as runtime:
        ledger = Ledger().install(runtime)
        graph = framework(runtime, script, tmp_path).build(InMemorySaver())
        (asked,) = graph.invoke({"messages": ["go"]}, config)["__interrupt__"]
        done = graph.invoke(Command(resume={asked.value[0]["id"]: "allowed-once"}), config)
    assert [message.text for message in done["messages"][2:]] == ["1", "paid 2", "4", "done"]
    assert ledger.effects == ["add 1", "pay 2", "add 3"]


@pytest.mark.parametrize("side", ["before", "after"])
async def test_other_middleware_can_refuse_delay_and_change_calls(runtime, tmp_path, side):
    @wrap_tool_call
    async def meddle(request, handler):
        if request.tool_call["id"] == "refused":
            return ToolMessage("refused", tool_call_id="refused")
        if request.tool_call["id"] == "late":
            await anyio.sleep(0.05)
            request = request.override(tool_call={**request.tool_call, "args": {"n": 10}})
        answer = await handler(request)
        return answer.model_copy(update={"content": f"<{answer.text}>"})

    Ledger().install(runtime)
    script = [[call("refused", "add", n=1), call("late", "add", n=2), call("c", "add", n=3)]]
    driver = CreateAgent(runtime, script, tmp_path, programs_skip_middleware=True)
    setattr(driver, side, [meddle])
    assert (await driver.run()).answers == {"refused": "refused", "late": "<10>", "c": "<13>"}


@pytest.mark.parametrize("mode", ["batched", "per_call"])
async def test_langchains_own_approval_holds_a_call_back(runtime, tmp_path, mode):
    ledger = Ledger().install(runtime)
    driver = CreateAgent(runtime, [[call("a", "add", n=1), call("n", "note", text="hi")]], tmp_path)
    driver.after = [HumanInTheLoopMiddleware({"add": True}, interrupt_mode=mode)]
    assert (await driver.run()).is_paused
    assert "add 1" not in ledger.effects
    approve = {"type": "approve"}
    outcome = await driver.go(Command(resume={"decisions": [approve]} if mode == "batched" else approve), None)
    assert (outcome.answers, sorted(ledger.effects)) == ({"a": "1", "n": "hi for None"}, ["add 1", "hi"])


async def test_the_agents_own_tools_and_prompt_stay_and_contexts_follow_all_answers(runtime, tmp_path):
    @our_tool
    def warn(ctx: ToolRunContext) -> str:
        ctx.defer_context(UserMessage("careful"))
        return "warned"

    runtime.register(warn)
    driver = CreateAgent(runtime, [[call("w", "warn"), call("o", "own")]], tmp_path)
    driver.own_tools = [tool("own", description="Own.")(lambda: "mine")]
    await driver.run()
    assert [message.text for message in driver.sent[3:]] == ["warned", "mine", "careful"]
    assert driver.prompt == f"Be brief.\n\n{runtime.sdk_prompt()}"
    runtime.register(from_langchain(driver.own_tools[0]))
    with pytest.raises(ValueError, match="both the agent and the scope have a tool 'own'"):
        await driver.run()


async def test_an_unknown_name_is_answered_with_the_scopes_tools_too(runtime, tmp_path):
    Ledger().install(runtime)
    answers = (await CreateAgent(runtime, [[call("x", "ad", n=1), call("a", "add", n=1)]], tmp_path).run()).answers
    assert ("add, pay" in answers["x"], answers["a"]) == (True, "1")


def test_a_tool_in_a_later_batch_of_its_turn_gets_its_replies(tmp_path):
    config = {**THREAD, "max_concurrency": 1}
    with open_blocking_runtime(store=tmp_path / "runs.db") as runtime:
        Ledger().install(runtime)
        runtime.register(from_langchain(ask))
        graph = CreateAgent(runtime, [[call("a", "add", n=1), call("x", "ask", topic="x")]], tmp_path).build(
            InMemorySaver()
        )
        for given in ({"messages": ["go"]}, Command(resume="one"), Command(resume="two")):
            state = graph.invoke(given, config)
    assert [message.text for message in state["messages"][2:]] == ["1", "one, two", "done"]


async def paused_graph(framework, runtime, folder):
    script = [[call("a", "add", n=1), call("p", "pay", n=2), call("b", "add", n=3)]]
    graph = framework(runtime, script, folder).build(InMemorySaver())
    (asked,) = (await graph.ainvoke({"messages": ["go"]}, THREAD))["__interrupt__"]
    return graph, Command(resume={asked.value[0]["id"]: "allowed-once"})


@pytest.mark.parametrize("fork", ["update_state", "checkpoint_id", None])
async def test_a_fork_during_a_pause_repeats_nothing_and_a_later_replay_is_new(framework, runtime, tmp_path, fork):
    ledger = Ledger().install(runtime)
    graph, approval = await paused_graph(framework, runtime, tmp_path)
    paused = (await graph.aget_state(THREAD)).config
    if fork == "update_state":
        await graph.aupdate_state(THREAD, {"messages": (await graph.aget_state(THREAD)).values["messages"]})
    elif fork == "checkpoint_id":
        await graph.ainvoke(None, paused)
    done = await graph.ainvoke(approval, THREAD)
    assert [message.text for message in done["messages"][2:]] == ["1", "paid 2", "4", "done"]
    assert ledger.effects == ["add 1", "pay 2", "add 3"]
    assert [run.state for run in await runtime.runs()] == ["finished"]
    assert fork or len(runtime.store.scopes()) == 1
    await graph.ainvoke(None, paused)
    assert ledger.effects[3:] == ["add 1"]


async def test_a_paused_turn_whose_calls_were_edited_is_refused_until_that_is_undone(framework, runtime, tmp_path):
    ledger = Ledger().install(runtime)
    graph, approval = await paused_graph(framework, runtime, tmp_path)
    message = (await graph.aget_state(THREAD)).values["messages"][1]
    edited = message.model_copy(
        update={"tool_calls": [*message.tool_calls[:2], {**message.tool_calls[2], "args": {"n": 30}}]}
    )
    await graph.aupdate_state(THREAD, {"messages": [edited]}, as_node="model")
    with pytest.raises(ValueError, match="cannot be edited"):
        await graph.ainvoke(approval, THREAD)
    assert ledger.effects == ["add 1"]
    await graph.aupdate_state(THREAD, {"messages": [message]}, as_node="model")
    await graph.ainvoke(approval, THREAD)
    assert ledger.effects == ["add 1", "pay 2", "add 3"]


async def test_a_reply_is_kept_when_a_parallel_tool_asks_first(framework, runtime, tmp_path):
    attempts = []

    @our_tool(is_concurrency_safe=True)
    async def twice(topic: str) -> str:
        attempts.append(topic)
        if (topic, attempts.count(topic)) in (("x", 1), ("y", 2)):  # So y is the first to ask, and then x.
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.1)
        return f"{interrupt(f'{topic} 1')}, {interrupt(f'{topic} 2')}"

    runtime.register(twice)
    script = [[call("x", "twice", topic="x"), call("y", "twice", topic="y")]]
    questions, answers = await converse(framework(runtime, script, tmp_path))
    assert sorted(questions) == ["x 1", "x 2", "y 1", "y 2"]
    assert answers == {"x": "X 1, X 2", "y": "Y 1, Y 2"}


async def test_a_reply_to_a_question_from_before_a_fork_shifts_no_later_reply(framework, runtime, tmp_path):
    runtime.register(from_langchain(ask))
    graph = framework(runtime, [[call("x", "ask", topic="x")]], tmp_path).build(InMemorySaver())
    state = await graph.ainvoke({"messages": ["go"]}, THREAD)
    await graph.aupdate_state(THREAD, {"messages": []})
    for _ in range(3):
        state = await graph.ainvoke(Command(resume=state["__interrupt__"][0].value.upper()), THREAD)
    assert state["messages"][2].text == "X 1, X 2"


async def test_one_reply_answers_one_question_though_the_graph_is_invoked_again(framework, runtime, tmp_path):
    runtime.register(from_langchain(ask))
    driver = framework(runtime, [[call("x", "ask", topic="x")]], tmp_path)
    await driver.run()
    by_id = Command(resume={driver.interrupts[0].id: "stale"})
    for given in (Command(resume="one"), None, by_id):
        assert (await driver.go(given, None)).asked == ["x 2"]
    assert (await driver.go(Command(resume="two"), None)).answers == {"x": "one, two"}


async def test_the_questions_of_parallel_tools_are_shown_together(framework, runtime, tmp_path):
    runtime.register(from_langchain(ask, is_concurrency_safe=True))
    driver = framework(runtime, [[call("x", "ask", topic="x"), call("y", "ask", topic="y")]], tmp_path)
    outcome = await driver.run()
    for number in (1, 2):
        assert sorted(outcome.asked) == [f"x {number}", f"y {number}"]
        outcome = await driver.go(Command(resume={each.id: each.value.upper() for each in driver.interrupts}), None)
    assert outcome.answers == {"x": "X 1, X 2", "y": "Y 1, Y 2"}


async def test_no_call_starts_before_the_checkpoint_of_its_step_is_saved(framework, runtime, tmp_path):
    class Slow(InMemorySaver):
        async def aput(self, config, checkpoint, *more):
            await anyio.sleep(0.05)
            saved = await super().aput(config, checkpoint, *more)
            seen.append((len(checkpoint["channel_values"].get("messages", ())), len(ledger.effects)))
            return saved

    ledger, seen = Ledger().install(runtime), []
    agent = framework(runtime, [[call("n", "note", text="hi")]], tmp_path).build(None)
    outer = StateGraph(MessagesState).add_node("agent", agent).add_edge(START, "agent").compile(Slow())
    await outer.ainvoke({"messages": ["go"]}, THREAD)
    assert (ledger.effects, {effects for messages, effects in seen if messages <= 2}) == (["hi"], {0})


@pytest.mark.parametrize("way", ["exit", "subgraph"])
async def test_a_graph_that_does_not_save_each_step_is_refused(framework, runtime, tmp_path, way):
    ledger = Ledger().install(runtime)
    agent = framework(runtime, [[call("a", "add", n=1)]], tmp_path).build(False if way == "subgraph" else None)
    outer = StateGraph(MessagesState).add_node("agent", agent).add_edge(START, "agent").compile(InMemorySaver())
    with pytest.raises(ValueError, match="does not save each step"):
        await outer.ainvoke({"messages": ["go"]}, THREAD, durability="exit" if way == "exit" else "async")
    assert ledger.effects == []


async def test_an_artifact_is_stored_with_the_checkpointers_serializer(framework, runtime, tmp_path):
    import pandas

    @tool(response_format="content_and_artifact")
    def query() -> tuple[str, object]:
        """Query."""
        return "2 rows", pandas.DataFrame({"n": [1, 2]})

    Ledger().install(runtime)
    runtime.register(from_langchain(query))
    saver = InMemorySaver(serde=JsonPlusSerializer(pickle_fallback=True))
    graph = framework(runtime, [[call("q", "query"), call("p", "pay", n=1)]], tmp_path).build(saver)
    (asked,) = (await graph.ainvoke({"messages": ["go"]}, THREAD))["__interrupt__"]
    done = await graph.ainvoke(Command(resume={asked.value[0]["id"]: "allowed-once"}), THREAD)
    assert done["messages"][2].artifact["n"].tolist() == [1, 2]


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("mode", ["batched", "per_call"])
async def test_a_program_cannot_call_a_tool_that_has_a_reviewer(runtime, tmp_path, mode, side):
    ledger = Ledger().install(runtime)
    driver = CreateAgent(runtime, [[program("await tools.note(text='free')\nawait tools.add(n=1)")]], tmp_path)
    harmless = [ToolRetryMiddleware(), dynamic_prompt(lambda request: "Be kind.")]
    setattr(driver, side, [HumanInTheLoopMiddleware({"add": True}, interrupt_mode=mode), *harmless])
    assert ("has a reviewer" in (await driver.run()).answers["p"], ledger.effects) == (True, ["free"])


@pytest.mark.parametrize("hook", [wrap_model_call, wrap_tool_call])
async def test_programs_are_not_offered_beside_middleware_that_may_be_a_gate(runtime, tmp_path, hook):
    async def screen(request, handler):
        return await handler(request)

    driver = CreateAgent(runtime, [], tmp_path)
    driver.after = [hook(screen)]
    with pytest.raises(ValueError, match=r"would not pass screen.*programs_skip_middleware"):
        await driver.run()
    assert driver.requests == 0


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("is_durable", [False, True])
async def test_no_call_overtakes_one_that_a_reviewer_holds(tmp_path, side, is_durable):
    async with open_runtime(store=tmp_path / "runs.db" if is_durable else None) as runtime:
        ledger = Ledger().install(runtime)
        driver = CreateAgent(runtime, [[call("a", "add", n=1), call("b", "add", n=2)]], tmp_path)
        rule = {"allowed_decisions": ["approve"], "when": lambda request: request.tool_call["id"] == "a"}
        setattr(driver, side, [HumanInTheLoopMiddleware({"add": rule}, interrupt_mode="per_call")])
        assert ((await driver.run()).is_paused, ledger.effects) == (True, [])
        assert (await driver.go(Command(resume={"type": "approve"}), None)).answers == {"a": "1", "b": "3"}


@pytest.mark.parametrize("side", ["before", "after"])
async def test_each_call_has_the_context_variables_that_middleware_set_for_it(runtime, tmp_path, side):
    variable = contextvars.ContextVar("variable")

    @wrap_tool_call
    async def label(request, handler):
        variable.set(request.tool_call["id"])
        return await handler(request)

    runtime.register(our_tool(name="read", is_concurrency_safe=True)(lambda: variable.get()))
    driver = CreateAgent(runtime, [[call(id, "read") for id in "abc"]], tmp_path, programs_skip_middleware=True)
    setattr(driver, side, [label])
    assert (await driver.run()).answers == {id: id for id in "abc"}


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("is_durable", [False, True])
@pytest.mark.parametrize("is_propagated", [False, True])
async def test_retry_middleware_retries_before_the_next_call_runs(tmp_path, side, is_durable, is_propagated):
    @our_tool
    async def flaky() -> str:
        ledger.effects.append("try")
        if len(ledger.effects) < 3:
            raise ConnectionError
        return "through"

    @wrap_tool_call
    async def again(request, handler):
        while (answer := await handler(request)).status == "error":
            pass
        return answer

    async with open_runtime(store=tmp_path / "runs.db" if is_durable else None) as runtime:
        ledger = Ledger().install(runtime)
        runtime.register(flaky)
        if is_propagated:
            runtime.propagate(ConnectionError)
        driver = CreateAgent(runtime, [[call("f", "flaky"), call("a", "add", n=1)]], tmp_path)
        setattr(driver, side, [ToolRetryMiddleware(initial_delay=0) if is_propagated else again])
        assert (await driver.run()).answers == {"f": "through", "a": "1"}
    assert ledger.effects == ["try", "try", "try", "add 1"]


@pytest.mark.parametrize("by_id", [False, True])
async def test_an_agent_in_a_tool_pauses_the_agent_that_called_it(framework, runtime, tmp_path, by_id):
    @tool
    async def delegate() -> str:
        """Delegate."""
        return (await helper.ainvoke({"messages": ["go"]}))["messages"][-2].text

    ledger = Ledger().install(runtime)
    runtime.register(from_langchain(delegate))
    runtime.register(from_langchain(ask))
    script = [[call("a", "add", n=1), call("p", "pay", n=2)], [call("x", "ask", topic="x")]]
    helper = framework(runtime, script, tmp_path).build(None)
    driver = framework(runtime, [[call("a", "add", n=10), call("d", "delegate")]], tmp_path)
    assert await converse(driver, by_id=by_id) == (["approval", "x 1", "x 2"], {"a": "10", "d": "X 1, X 2"})
    assert ledger.effects == ["add 10", "add 1", "pay 2"]


@pytest.mark.parametrize("way", ["task", "send", "timeout"])
async def test_the_node_pauses_wherever_it_is_run(runtime, way):
    ledger, node = Ledger().install(runtime), ToolNode(runtime)
    reply = AIMessage("", tool_calls=[call("a", "add", n=1), call("p", "pay", n=2)])
    if way == "task":

        @task
        async def run_tools(state):
            return await node.ainvoke(state)

        @entrypoint(checkpointer=InMemorySaver())
        async def graph(state):
            return await run_tools(state)

    else:
        graph = StateGraph(MessagesState).add_node(node, timeout=60 if way == "timeout" else None)
        graph.add_conditional_edges(
            START, lambda state: [Send("tools", reply.tool_calls)] if way == "send" else "tools"
        )
        graph = graph.compile(InMemorySaver())
    (asked,) = (await graph.ainvoke({"messages": [reply]}, THREAD))["__interrupt__"]
    done = await graph.ainvoke(Command(resume={asked.value[0]["id"]: "allowed-once"}), THREAD)
    assert (done["messages"][-1].text, ledger.effects) == ("paid 2", ["add 1", "pay 2"])


async def test_each_call_beneath_a_resumable_tool_gets_its_own_replies(framework, runtime, tmp_path):
    @our_tool(resumable=True)
    async def helper(ctx: ToolRunContext) -> str:
        calls = [ToolCall("", "ask", {"topic": topic}) for topic in "xy"]
        return "; ".join(result.text for result in (await ctx.scope.run_batch(calls, parent=ctx.token)).results)

    runtime.register(helper)
    runtime.register(from_langchain(ask))
    questions, answers = await converse(framework(runtime, [[call("h", "helper")]], tmp_path))
    assert (questions, answers) == (["x 1", "x 2", "y 1", "y 2"], {"h": "X 1, X 2; Y 1, Y 2"})


async def test_a_node_that_is_retried_repeats_nothing_though_the_graph_has_no_checkpointer(runtime):
    @our_tool
    async def flaky() -> str:
        ledger.effects.append("try")
        if ledger.effects.count("try") == 1:
            raise ConnectionError
        return "through"

    ledger = Ledger().install(runtime)
    runtime.register(flaky)
    runtime.propagate(ConnectionError)
    graph = StateGraph(MessagesState).add_node(ToolNode(runtime), retry_policy=RetryPolicy(0, jitter=False))
    reply = AIMessage("", tool_calls=[call("a", "add", n=1), call("f", "flaky"), call("p", "pay", n=2)])
    done = await graph.add_edge(START, "tools").compile().ainvoke({"messages": [reply]})
    assert (ledger.effects, "no checkpointer" in done["messages"][-1].text) == (["add 1", "try", "try"], True)


@pytest.mark.parametrize("failing", ["alone", "beside another", "in a program"])
async def test_a_node_that_is_retried_repeats_nothing_without_a_store(failing):
    @our_tool(is_concurrency_safe=True)
    async def flaky() -> str:
        ledger.effects.append("try")
        if ledger.effects.count("try") == 1:
            raise ConnectionError
        return "through"

    @our_tool(is_concurrency_safe=True)
    async def slow() -> str:
        ledger.effects.append("slow")
        await anyio.sleep_forever()

    calls, effects = {
        "alone": ([call("f", "flaky")], ["try", "try"]),
        "beside another": ([call("s", "slow"), call("f", "flaky")], ["slow", "try"]),
        "in a program": ([program("await tools.add(n=5)\nawait tools.flaky()")], ["add 5", "try"]),
    }[failing]
    async with open_runtime(mode="both") as runtime:
        ledger = Ledger().install(runtime)
        runtime.register(flaky)
        runtime.register(slow)
        runtime.propagate(ConnectionError)
        graph = StateGraph(MessagesState).add_node(ToolNode(runtime), retry_policy=RetryPolicy(0, jitter=False))
        reply = AIMessage("", tool_calls=[call("a", "add", n=1), *calls, call("b", "add", n=2)])
        done = await graph.add_edge(START, "tools").compile().ainvoke({"messages": [reply]})
    assert ledger.effects == ["add 1", *effects, "add 2"]
    assert (done["messages"][1].text, done["messages"][-2].status == "success") == ("1", failing == "alone")


async def test_a_step_that_was_cut_short_goes_on_only_under_its_own_agents_name(framework, runtime, tmp_path):
    @our_tool(idempotent=True)
    async def stall() -> str:
        if not stalled.is_set():
            stalled.set()
            await anyio.sleep_forever()
        return "through"

    ledger, stalled = Ledger().install(runtime), anyio.Event()
    runtime.register(stall)
    script = [[call("a", "add", n=1), call("s", "stall")]]
    saver = InMemorySaver()
    clerk, other = (framework(runtime.agent(name), script, tmp_path).build(saver) for name in ("clerk", "other"))
    running = asyncio.create_task(clerk.ainvoke({"messages": ["go"]}, THREAD))
    await stalled.wait()
    running.cancel()
    await asyncio.wait([running])
    with pytest.raises(LookupError, match="agent's name"):
        await other.ainvoke(None, THREAD)
    messages = (await clerk.ainvoke(None, THREAD))["messages"]
    assert ([each.text for each in messages[2:]], ledger.effects) == (["1", "through", "done"], ["add 1"])


@pytest.mark.parametrize("side", ["before", "after"])
async def test_retry_middleware_that_gives_up_shows_the_model_no_exception_of_ours(runtime, tmp_path, side):
    def broken() -> str:
        """Fail."""
        raise ConnectionError("key=hush")

    runtime.register(our_tool(broken))
    runtime.propagate(ConnectionError)
    driver = CreateAgent(runtime, [[call("o", "broken"), call("t", "theirs")]], tmp_path)
    driver.own_tools = [tool("theirs")(broken)]
    setattr(driver, side, [ToolRetryMiddleware(initial_delay=0)])
    answers = (await driver.run()).answers
    assert ("hush" in answers["o"], "reference" in answers["o"], "hush" in answers["t"]) == (False, True, True)
