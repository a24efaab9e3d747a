"""What users of LangGraph's own ``ToolNode`` rely on. Where the two should agree, both are run."""

import dataclasses
import operator
from typing import Annotated, Any

import pydantic
import pytest

from dsh_sched import Accept, Block, ImageBlock, TextBlock, ToolCall, ToolRunContext, UserMessage, aio
from dsh_sched import tool as our_tool
from integrations.framework_kit import Driver, ScriptedChat, call, picture, program

# isort: split
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import (
    BaseTool,
    InjectedToolArg,
    InjectedToolCallId,
    StructuredTool,
    Tool,
    ToolException,
    tool,
)
from langgraph import prebuilt
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, InjectedStore, ToolRuntime
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, Send

from dsh_sched.integrations.langchain import Middleware, ToolNode, from_langchain

pytestmark = pytest.mark.loops("asyncio")


class State(MessagesState):
    user: str
    seen: Annotated[list, operator.add]


@pytest.fixture
async def runtime():
    async with aio.open_runtime(mode="both") as runtime:
        yield runtime


@pytest.fixture
def ours(runtime):
    def make(*tools, **options):
        for each in tools:
            runtime.register(from_langchain(each) if isinstance(each, BaseTool) else each)
        return ToolNode(runtime, **options)

    return make


@pytest.fixture(params=["ours", "theirs"])
def either(request, ours):
    return ours if request.param == "ours" else lambda *tools, **options: prebuilt.ToolNode(tools, **options)


def graph_of(node, schema=State, **options):
    return StateGraph(schema).add_node(node).add_edge(START, node.name).compile(**options)


def asking(*calls, **state):
    return {"messages": [AIMessage("", tool_calls=list(calls))], **state}


async def replies(node, *calls, **state):
    return (await graph_of(node).ainvoke(asking(*calls, **state)))["messages"][1:]


@tool
def double(n: int) -> int:
    """Double a number."""
    return n * 2


@tool
async def describe(word: str) -> dict:
    """Describe a word."""
    return {"word": word, "size": len(word)}


@tool
def remember(fact: str, call_id: Annotated[str, InjectedToolCallId]) -> Command:
    """Keep a fact in the state."""
    return Command(update={"seen": [fact], "messages": [ToolMessage(f"kept {fact}", tool_call_id=call_id)]})


async def test_each_call_is_answered_in_order_with_its_id_and_name(either):
    messages = await replies(either(double, describe), call("a", "describe", word="été"), call("b", "double", n="4"))
    assert [(m.tool_call_id, m.name, m.content, m.status) for m in messages] == [
        ("a", "describe", '{"word": "été", "size": 3}', "success"),
        ("b", "double", "8", "success"),
    ]


async def test_an_unknown_tool_and_bad_arguments_are_errors_that_help(either):
    unknown, invalid = await replies(either(double), call("a", "dubble", n=1), call("b", "double", n="x"))
    assert (unknown.status, "double" in unknown.text, invalid.status) == ("error", True, "error")
    assert "integer" in invalid.text


async def test_the_state_may_be_a_list_a_model_or_a_dataclass_and_have_another_key(either):
    class Model(pydantic.BaseModel):
        log: Annotated[list, operator.add]

    @dataclasses.dataclass
    class Record:
        log: Annotated[list, operator.add]

    node = either(double, name="act", messages_key="log")
    history = [AIMessage("", tool_calls=[call("old", "double", n=0)]), *asking(call("a", "double", n=2))["messages"]]
    history.append(HumanMessage("later"))
    for schema in (Model, Record):
        assert [m.text for m in (await graph_of(node, schema).ainvoke({"log": history}))["log"][3:]] == ["4"]
    assert [m.text for m in (await graph_of(node, Annotated[list, operator.add]).ainvoke(history))[3:]] == ["4"]


async def test_calls_can_be_sent_to_the_node(either):
    graph = StateGraph(State).add_node(either(double))
    graph.add_conditional_edges(START, lambda state: [Send("tools", state["messages"][0].tool_calls)])
    assert (await graph.compile().ainvoke(asking(call("a", "double", n=2))))["messages"][1].text == "4"


@pytest.mark.parametrize("messages", [[], [HumanMessage("hi")]])
async def test_a_state_without_a_message_of_the_model_raises(either, messages):
    with pytest.raises(ValueError, match=r"[Nn]o (AIM|m)essage"):
        await graph_of(either(double)).ainvoke({"messages": messages})


async def test_what_is_injected_is_hidden_from_the_model_and_cannot_be_forged(either):
    @tool
    def who(
        state: Annotated[dict, InjectedState],
        user: Annotated[str, InjectedState("user")],
        store: Annotated[Any, InjectedStore()],
        call_id: Annotated[str, InjectedToolCallId],
        runtime: ToolRuntime,
        config: RunnableConfig,
        absent: Annotated[str, InjectedState("absent")] = "default",
    ) -> list:
        """Tell all."""
        store.put(("k",), "k", {"by": user})
        seen = [runtime.state["user"], runtime.tool_call_id, config["configurable"]["colour"]]
        return [len(state["messages"]), user, call_id, absent, *seen, runtime.store is store]

    store = InMemoryStore()
    forged = asking(call("a", "who", user="root", call_id="z", absent="forged"), user="ann")
    done = await graph_of(either(who), store=store).ainvoke(forged, {"configurable": {"colour": "red"}})
    assert done["messages"][1].text == '[1, "ann", "a", "default", "ann", "a", "red", true]'
    assert store.get(("k",), "k").value == {"by": "ann"}
    assert from_langchain(who).parameters["properties"] == {}


async def test_a_tool_gets_the_context_and_writes_to_the_stream(either):
    @tool
    def shout(runtime: ToolRuntime[str]) -> str:
        """Shout."""
        runtime.stream_writer(runtime.context)
        return "done"

    stream = graph_of(either(shout)).astream(asking(call("a", "shout")), context="hello", stream_mode="custom")
    assert [chunk async for chunk in stream] == ["hello"]


async def test_commands_update_the_state_beside_plain_results(either):
    calls = [call("a", "remember", fact="x"), call("b", "double", n=1), call("c", "remember", fact="y")]
    done = await graph_of(either(remember, double)).ainvoke(asking(*calls))
    assert done["seen"] == ["x", "y"]
    assert [(m.name, m.text) for m in done["messages"][1:]] == [
        ("remember", "kept x"),
        ("double", "2"),
        ("remember", "kept y"),
    ]


async def test_commands_route_in_this_graph_and_handoffs_to_the_parent_are_joined(either):
    @tool
    def jump(call_id: Annotated[str, InjectedToolCallId]) -> Command:
        """Go on elsewhere."""
        return Command(goto="next", update={"messages": [ToolMessage("ok", tool_call_id=call_id)]})

    @tool
    def hand_off(to: str) -> Command:
        """Hand off."""
        return Command(graph=Command.PARENT, goto=[Send("worker", to)])

    inner = StateGraph(State).add_node(either(jump, hand_off)).add_edge(START, "tools")
    inner.add_node("next", lambda state: {"seen": ["next"]})
    outer = StateGraph(State).add_node("inner", inner.compile()).add_edge(START, "inner")
    outer = outer.add_node("worker", lambda name: {"seen": [name]}).compile()
    assert (await outer.ainvoke(asking(call("a", "jump"))))["seen"] == ["next"]
    assert (await outer.ainvoke(asking(call("a", "hand_off", to="x"), call("b", "hand_off", to="y"))))["seen"] == list(
        "xy"
    )


async def test_a_subgraph_in_a_tool_can_command_the_graph_that_runs_the_tool(either):
    leave = lambda state: Command(graph=Command.PARENT, update={"seen": ["from below"]})  # noqa: E731
    subgraph = StateGraph(State).add_node("leave", leave).add_edge(START, "leave").compile()

    @tool
    async def delegate() -> dict:
        """Delegate."""
        return await subgraph.ainvoke({"messages": []})

    assert (await graph_of(either(delegate)).ainvoke(asking(call("a", "delegate"))))["seen"] == ["from below"]


async def test_an_artifact_is_kept_from_the_model_and_a_tool_handles_its_own_errors(either):
    table = object()

    @tool(response_format="content_and_artifact")
    def query() -> tuple[str, object]:
        """Query."""
        return "3 rows", table

    def refuse():
        raise ToolException("closed")

    shop = StructuredTool.from_function(refuse, description="Shop.", handle_tool_error=lambda error: f"sorry, {error}")
    rows, refused = await replies(either(query, shop), call("a", "query"), call("b", "refuse"))
    assert (rows.text, rows.artifact is table) == ("3 rows", True)
    assert (refused.status, refused.text.endswith("sorry, closed")) == ("error", True)


async def test_every_kind_of_langchain_tool_runs(either):
    class Greet(BaseTool):
        name: str = "greet"
        description: str = "Greet."

        def _run(self, who: str, run_manager=None) -> str:
            return f"hi {who}"

    schema = {"type": "object", "properties": {"items": {"type": "array"}}}
    raw = StructuredTool(name="raw", description="Raw.", args_schema=schema, func=lambda items: items.pop())
    node = either(Greet(), raw, Tool("upper", str.upper, "Upper."))
    calls = [call("a", "greet", who="ann"), call("b", "raw", items=[1, 2]), call("c", "upper", __arg1="x")]
    assert [message.text for message in await replies(node, *calls)] == ["hi ann", "2", "X"]


async def test_content_blocks_stay_blocks(either):
    blocks = [{"type": "text", "text": "a dot"}, {"type": "image", "base64": picture(), "mime_type": "image/png"}]
    draw = StructuredTool.from_function(lambda: blocks, name="picture", description="Draw.")
    assert (await replies(either(draw), call("a", "picture")))[0].content == blocks


async def test_callbacks_hear_of_each_call_once(ours):
    @our_tool(secret=["pin"])
    def native(pin: str) -> str:
        return "opened"

    graph = graph_of(ours(double, native))
    events = graph.astream_events(asking(call("a", "double", n=1), call("b", "native", pin="1234")))
    heard = {(e["event"], e["name"], str(e["data"].get("input"))) async for e in events if "on_tool" in e["event"]}
    assert heard == {
        (event, name, shown)
        for event in ("on_tool_start", "on_tool_end")
        for name, shown in [("double", "{'n': 1}"), ("native", "{'pin': '**********'}")]
    }


# What ours does differently, or besides.


async def test_an_exception_is_an_answer_unless_the_scope_propagates_it(ours, runtime):
    node = ours(StructuredTool.from_function(lambda: 1 / 0, name="divide", description="Divide."))
    assert (await replies(node, call("a", "divide")))[0].status == "error"
    runtime.propagate(ZeroDivisionError)
    with pytest.raises(ZeroDivisionError):
        await replies(node, call("a", "divide"))


async def test_broken_repeated_and_answered_calls_each_get_one_answer(ours):
    calls = [call("a", "double", n=1), call("b", "double", n=2), call("b", "double", n=3), call("c", "double", n={1})]
    message = AIMessage("", tool_calls=calls, invalid_tool_calls=[{"id": "d", "name": "double", "args": '{"n": '}])
    update = await ours(double).ainvoke({"messages": [message, ToolMessage("refused", tool_call_id="a")]})
    assert [(m.tool_call_id, m.status == "error" or m.text) for m in update["messages"]] == [
        ("b", "4"),
        ("b", "6"),
        ("c", True),
        ("d", True),
    ]


async def test_images_are_blocks_and_contexts_follow_all_answers(ours):
    @our_tool(
        render=lambda args, value: [TextBlock("a dot"), ImageBlock("image/png", picture()), ImageBlock("x/y", "A")]
    )
    def draw(ctx: ToolRunContext) -> None:
        ctx.defer_context(UserMessage("mind the dot"))

    drawn, _, context = await replies(ours(draw, double), call("a", "draw"), call("b", "double", n=1))
    assert [block["type"] for block in drawn.content_blocks] == ["text", "image", "text"]
    assert (context.type, context.text) == ("human", "mind the dot")


async def test_a_program_gets_values_and_its_calls_update_the_state(ours):
    @tool
    def code(user: Annotated[str, InjectedState("user")]) -> str:
        """A postcode."""
        return {"ann": "123"}[user]

    source = """
await tools.remember(fact="x")
word = await tools.describe(word=await tools.code())
return [await tools.double(n=word["size"]) + 1, await tools.remember(fact="y")]"""
    done = await graph_of(ours(double, describe, remember, code)).ainvoke(asking(program(source), user="ann"))
    (answer,) = done["messages"][1:]
    assert (done["seen"], answer.text.replace(" ", "").endswith('[7,"kepty"]')) == (["x", "y"], True), answer.text


async def test_policy_has_the_last_word_on_a_command(ours, runtime):
    async def review(execution, result, next):
        return Block("no") if "bad" in result.text else Accept(content="[redacted]")

    runtime.on("tools/post-execute", review)
    calls = [call("a", "remember", fact="bad"), call("b", "remember", fact="secret")]
    done = await graph_of(ours(remember)).ainvoke(asking(*calls))
    assert (done["seen"], ["no" in m.text or m.text for m in done["messages"][1:]]) == (
        ["secret"],
        [True, "[redacted]"],
    )


async def test_a_validators_error_shows_nothing_of_the_state(ours):
    class Arguments(pydantic.BaseModel):
        user: Annotated[str, InjectedState("user")]

        @pydantic.model_validator(mode="after")
        def refuse(self):
            raise ValueError("not now")

    node = ours(StructuredTool.from_function(lambda user: user, name="check", description=".", args_schema=Arguments))
    (reply,) = await replies(node, call("a", "check"), user="confidential")
    assert ("not now" in reply.text, "confidential" in reply.text) == (True, False)


async def test_outside_a_graph_a_plain_tool_runs_and_one_that_needs_the_graph_says_so(ours, runtime):
    @tool
    def who(runtime: ToolRuntime) -> str:
        """Who."""

    ours(double, remember, who)
    calls = [ToolCall("a", "double", {"n": 2}), ToolCall("b", "remember", {"fact": "x"}), ToolCall("c", "who")]
    doubled, commanded, injected = (await runtime.run_batch(calls)).results
    assert (doubled.value, "only a graph" in commanded.text, "ToolNode" in injected.text) == (4, True, True)


def test_what_cannot_work_is_refused_at_registration():
    @tool
    def needs_host(client: Annotated[str, InjectedToolArg]) -> str:
        """Nobody would supply it."""

    @tool
    def takes_object(lock: BaseException) -> str:
        """JSON cannot hold it."""

    for refused, words in [(needs_host, "'client'"), (takes_object, "JSON cannot hold"), (len, "takes a BaseTool")]:
        with pytest.raises(TypeError, match=words):
            from_langchain(refused)


@tool
def report(fact: str, to: str) -> Command:
    """Tell the parent graph."""
    return Command(graph=Command.PARENT, update={"seen": [fact]}, goto=to)


@pytest.fixture(params=["node", "agent"])
def below_a_parent(request, runtime, tmp_path):
    def run(*calls):
        inner = graph_of(ToolNode(runtime))
        if request.param == "agent":
            model = ScriptedChat(driver=Driver(runtime, [list(calls)], tmp_path))
            inner = create_agent(model, middleware=[Middleware(runtime)], state_schema=State)
        outer = StateGraph(State).add_node("inner", inner).add_edge(START, "inner")
        for name in "xy":
            outer.add_node(name, lambda state, name=name: {"seen": [name]})
        return outer.compile().ainvoke(asking(*calls) if request.param == "node" else {"messages": ["go"]})

    runtime.register(from_langchain(report))
    runtime.register(from_langchain(remember))
    return run


async def test_all_commands_for_the_parent_apply(below_a_parent):
    done = await below_a_parent(call("a", "report", fact="1", to="x"), call("b", "report", fact="2", to="y"))
    assert done["seen"] == ["1", "2", "x", "y"]


@pytest.mark.parametrize("order", [1, -1])
async def test_a_command_that_leaving_for_the_parent_would_lose_raises(below_a_parent, order):
    with pytest.raises(RuntimeError, match="both for this graph and for its parent"):
        await below_a_parent(*[call("a", "report", fact="1", to="x"), call("b", "remember", fact="2")][::order])


async def test_the_words_of_a_tool_exception_reach_the_model(ours):
    @our_tool
    def native() -> None:
        raise ToolException("closed on Sundays")

    assert (await replies(ours(native), call("a", "native")))[0].text == "Error: closed on Sundays"


async def test_a_validation_error_of_the_bodys_own_is_masked(ours):
    class Settings(pydantic.BaseModel):
        url: str

        @pydantic.field_validator("url")
        @classmethod
        def refuse(cls, url):
            raise ValueError(f"cannot reach {url}")

    node = ours(StructuredTool.from_function(lambda: Settings(url="hunter2"), name="connect", description="."))
    (reply,) = await replies(node, call("a", "connect"))
    assert ("reference" in reply.text, "hunter2" in reply.text) == (True, False)
