"""What LangChain's real ``ChatOpenAI`` and ``ChatAnthropic`` send, to a server on loopback."""

import json

import pydantic
import pytest

from dsh_sched import FullSchema, ImageBlock, ToolDefinition, ToolOutputDefinition, tool
from dsh_sched.aio import open_runtime
from integrations.framework_kit import picture
from providers.api_server import serving
from providers.wire_formats import ANTHROPIC, CHAT

# isort: split
from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition

from dsh_sched.integrations.langchain import Middleware, ToolNode, tools
from dsh_sched.providers import anthropic

pytestmark = pytest.mark.loops("asyncio")
GO = {"messages": ["go"]}
DONE = ([], "done")


class Total(pydantic.BaseModel):
    total: int


@tool(render=lambda args, value: [ImageBlock("image/png", picture(**args))])
def draw(height: int = 1, format: str = "PNG") -> None:
    """Draw a line."""


@tool
def count(rows: dict[str, int]) -> int:
    """A dict of any keys cannot be made strict."""
    return len(rows)


@pytest.fixture
async def runtime():
    async with open_runtime() as runtime:
        runtime.register(draw)
        yield runtime


@pytest.fixture
def server(api, monkeypatch):
    with serving(api, monkeypatch) as server:
        yield server


@pytest.fixture
async def model(api, server):
    if api is CHAT:
        model = ChatOpenAI(model="gpt-4o", base_url=server.url, max_retries=0)
        client = model.root_async_client
    else:
        model = ChatAnthropic(model="claude-sonnet-4-5", base_url=server.url, max_retries=0, max_tokens=100)
        client = model._async_client
    yield model
    await client.close()


@pytest.fixture(params=["node", "agent"])
def build(request, model, runtime):
    def graph():
        async def ask(state):
            return {"messages": [await model.bind_tools(tools(runtime)).ainvoke(state["messages"])]}

        graph = StateGraph(MessagesState).add_node(ask).add_node(ToolNode(runtime)).add_edge(START, "ask")
        return graph.add_conditional_edges("ask", tools_condition).add_edge("tools", "ask").compile()

    return graph if request.param == "node" else lambda: create_agent(model, middleware=[Middleware(runtime)])


@pytest.mark.parametrize("api", [CHAT])
async def test_for_openai_an_image_follows_the_answers_in_a_users_message(build, server):
    server.script = [([("a", "draw", "{}"), ("b", "draw", '{"format": "JPEG"}')], None), DONE]
    await build().ainvoke(GO)
    first, second, images = server.requests[1]["messages"][2:]
    assert (first["content"], "its data is image/jpeg" in second["content"]) == ("[image, shown below]", True)
    assert (images["role"], images["content"][1]["image_url"]) == (
        "user",
        {"url": f"data:image/png;base64,{picture()}"},
    )


@pytest.mark.parametrize("api", [ANTHROPIC])
async def test_for_anthropic_keys_have_aliases_and_an_image_that_is_too_tall_is_a_line(build, runtime, server):
    schema = FullSchema({"type": "object", "properties": {"$filter": {"type": "string"}}})
    runtime.register(
        ToolDefinition("find", "Find.", schema, ToolOutputDefinition({}), lambda args, ctx: args["$filter"])
    )
    (alias,) = anthropic.tools(runtime)[1]["input_schema"]["properties"]
    calls = [("a", "find", json.dumps({alias: "red"})), ("b", "draw", "{}"), ("c", "draw", '{"height": 9000}')]
    server.script = [(calls, "Looking."), DONE]
    await build().ainvoke(GO)
    assert ("$" in alias, server.requests[0]["tools"]) == (False, anthropic.tools(runtime))
    found, small, tall = (block["content"] for block in server.requests[1]["messages"][2]["content"])
    assert (found, small[0]["source"]["data"], "1 by 9000 pixels" in tall) == ("red", picture(), True)


@pytest.mark.parametrize("api", [CHAT])
async def test_with_a_response_format_openai_gets_strict_tools(model, runtime, server):
    server.script = [([("a", "draw", '{"height": null, "format": null}')], None), ([], '{"total": 3}')]
    done = await create_agent(model, middleware=[Middleware(runtime)], response_format=Total).ainvoke(GO)
    assert (done["structured_response"], done["messages"][2].status) == (Total(total=3), "success")
    assert [each["function"]["strict"] for each in server.requests[0]["tools"]] == [True]


@pytest.mark.parametrize("api", [CHAT])
async def test_beside_a_tool_that_cannot_be_strict_the_response_comes_by_a_tool(model, runtime, server):
    runtime.register(count)
    server.script = [([("a", "count", '{"rows": {"x": 1}}')], None), ([("b", "Total", '{"total": 1}')], None)]
    done = await create_agent(model, middleware=[Middleware(runtime)], response_format=Total).ainvoke(GO)
    assert (done["structured_response"], done["messages"][2].text) == (Total(total=1), "1")
    with pytest.raises(ValueError, match="only strict tools, which count cannot be"):
        await create_agent(model, middleware=[Middleware(runtime)], response_format=ProviderStrategy(Total)).ainvoke(GO)
