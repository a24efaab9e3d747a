"""The peers as contenders, each set up as its own documentation shows, with limits raised only to fit the work."""

import contextlib
import functools
import json
import os
import tempfile

from . import work

_MONTY_LIMITS = {"max_suspensions": 10**9}


@contextlib.asynccontextmanager
async def langgraph(checkpointer=None, **options):
    from langchain_core.messages import AIMessage
    from langchain_core.tools import tool
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode

    node = ToolNode([tool(work.add), tool(work.look_up)])
    graph = StateGraph(MessagesState).add_node("tools", node).add_edge(START, "tools").compile(checkpointer)

    async def run_stream():
        """The node is given a whole message."""
        texts = [arguments async for _, name, arguments in work.streamed_calls() if not name]
        calls = [{"id": f"c{i}", "name": "look_up", "args": json.loads(text)} for i, text in enumerate(texts)]
        messages = (await graph.ainvoke({"messages": [AIMessage("", tool_calls=calls)]}))["messages"]
        return [float(message.content) for message in messages[1:]]

    def prepare(count):
        if count == "stream":
            return run_stream
        calls = [{"id": f"c{i}", "name": "add", "args": {"a": i, "b": 1}} for i in range(count)]
        state = {"messages": [AIMessage("", tool_calls=calls)]}

        async def run():
            config = new_thread() if checkpointer else None
            return [message.content for message in (await graph.ainvoke(state, config, **options))["messages"][1:]]

        return run

    yield prepare


def new_thread():
    return {"configurable": {"thread_id": os.urandom(8).hex()}}


@contextlib.asynccontextmanager
async def langgraph_with_sqlite(**options):
    """A batch is its `ToolNode`, and the short sequence is a task for each call."""
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
    from langgraph.func import entrypoint, task

    with tempfile.TemporaryDirectory() as folder:
        async with (
            AsyncSqliteSaver.from_conn_string(f"{folder}/graph.db") as saver,
            langgraph(saver, **options) as prepare_batch,
        ):
            add = task(work.add)

            @entrypoint(checkpointer=saver)
            async def sequence(count):
                return sum([await add(i, 1) for i in range(count)])

            def run_sequence():
                return sequence.ainvoke(200, new_thread(), **options)

            yield lambda job: prepare_batch(job) if isinstance(job, int) else run_sequence


@contextlib.asynccontextmanager
async def pydantic_ai(**options):
    from pydantic_ai import Agent
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import DeltaToolCall, FunctionModel

    async def stream(messages, info):
        if len(messages) > 1:
            yield "done"
            return
        async for index, name, arguments in work.streamed_calls():
            yield {index: DeltaToolCall(name, arguments or None, tool_call_id=name and f"c{index}")}

    async def run_stream():
        async with Agent(FunctionModel(stream_function=stream), tools=[work.look_up]).run_stream("go") as result:
            return [part.content for part in result.all_messages()[2].parts]

    def prepare(task):
        if task == "stream":
            return run_stream
        if isinstance(task, int):
            calls = [ToolCallPart("add", {"a": i, "b": 1}, f"c{i}") for i in range(task)]
        else:
            calls = [ToolCallPart("run_code", {"code": work.source(task)}, "p")]

        async def scripted(messages, info):
            return ModelResponse(calls if len(messages) == 1 else [TextPart("done")])

        agent = Agent(FunctionModel(scripted), tools=[work.add, work.rows], **options)

        async def run():
            returned = [part.content for part in (await agent.run("go")).all_messages()[2].parts]
            return list(map(str, returned)) if isinstance(task, int) else returned[0]

        return run

    yield prepare


def code_mode():
    from pydantic_ai_harness import CodeMode

    return pydantic_ai(capabilities=[CodeMode(max_tool_calls=10**6, resource_limits=_MONTY_LIMITS)])


@contextlib.asynccontextmanager
async def monty(**options):
    from pydantic_monty import AsyncMonty

    async with AsyncMonty(**options) as pool:

        def prepare(program):
            async def run():
                async with pool.checkout(limits=_MONTY_LIMITS) as session:
                    functions = {"add": work.add, "rows": work.rows}
                    return await session.feed_run(work.source(program), external_lookup=functions)

            return run

        yield prepare


def monty_streaming():
    return monty(stream_async_calls=True)


@contextlib.asynccontextmanager
async def cpython():
    def prepare(program):
        async def run():
            names = {}
            exec(work.source(program, ending="result = "), names)
            return names["result"]

        return run

    yield prepare


CONTENDERS = {
    "LangGraph": langgraph,
    "LangGraph, SQLite": langgraph_with_sqlite,
    "LangGraph, SQLite, sync": functools.partial(langgraph_with_sqlite, durability="sync"),
    "pydantic-ai": pydantic_ai,
    "CodeMode": code_mode,
    "Monty": monty,
    "Monty, streaming": monty_streaming,
    "CPython": cpython,
}
