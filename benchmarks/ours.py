"""dsh-sched as a contender: the default configuration through the public API, and the floor below it.

A contender is an async context manager that yields ``prepare(task)``. That does what is not timed, and returns
an async function that does the task and gives its answer. A task is a batch size, a program's name, or "stream".
"""

import asyncio
import contextlib
import functools
import itertools
import tempfile

import trio

import dsh_sched
import dsh_sched.aio
from dsh_sched.providers import openai_chat

from . import work


async def let_through(execution, next):
    return await next()


async def chunks():
    async for index, name, arguments in work.streamed_calls():
        call = {"index": index, "function": {"arguments": arguments}}
        if name:
            call |= {"id": f"c{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        yield {"choices": [{"index": 0, "delta": {"tool_calls": [call]}}]}
    yield {"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls"}]}


@contextlib.asynccontextmanager
async def dsh(*, policy=False, log=False, session=False, durable=False, read_only=False):
    open_runtime = dsh_sched.open_runtime if trio.lowlevel.in_trio_task() else dsh_sched.aio.open_runtime
    run_ids = map(str, itertools.count()) if durable else itertools.repeat(None)
    with tempfile.TemporaryDirectory() as folder:
        files = {"log": f"{folder}/calls.jsonl" if log else None, "store": f"{folder}/runs.db" if durable else None}
        async with open_runtime(mode="both", **files) as runtime:
            for function in (work.add, work.rows, work.look_up):
                runtime.register(dsh_sched.tool(function, is_concurrency_safe=True, read_only=read_only))
            if policy:
                runtime.guard(lambda execution: None)
                runtime.on("tools/pre-execute", let_through)
            scope = runtime.agent("a", session=True) if session else runtime

            async def run_stream():
                return [result.value for result in (await openai_chat.run_stream(scope, chunks())).batch.results]

            def prepare(task):
                if task == "stream":
                    return run_stream
                if isinstance(task, int):
                    calls = [dsh_sched.ToolCall(f"c{i}", "add", {"a": i, "b": 1}) for i in range(task)]
                else:
                    code = work.source(task, tools="tools.", ending="return ")
                    calls = [dsh_sched.ToolCall("p", "run_code", {"description": task, "code": code})]

                async def run():
                    results = (await scope.run_batch(calls, run_id=next(run_ids))).results
                    return [result.text for result in results] if isinstance(task, int) else results[0].value["result"]

                return run

            yield prepare


@contextlib.asynccontextmanager
async def bare_tasks():
    def prepare(count):
        async def call(texts, i):
            texts[i] = str(await work.add(i, 1))

        async def on_trio():
            texts = [None] * count
            async with trio.open_nursery() as nursery:
                for i in range(count):
                    nursery.start_soon(call, texts, i)
            return texts

        async def on_asyncio():
            texts = [None] * count
            async with asyncio.TaskGroup() as group:
                for i in range(count):
                    group.create_task(call(texts, i))
            return texts

        return on_trio if trio.lowlevel.in_trio_task() else on_asyncio

    yield prepare


CONTENDERS = {
    "plain": dsh,
    "with policy": functools.partial(dsh, policy=True),
    "with a file log": functools.partial(dsh, log=True),
    "in a session": functools.partial(dsh, session=True),
    "durable": functools.partial(dsh, durable=True),
    "read_only": functools.partial(dsh, read_only=True),
    "durable, read_only": functools.partial(dsh, durable=True, read_only=True),
    "bare tasks": bare_tasks,
}
