"""dsh-sched as a contender: the default configuration through the public API, and the floor below it.

A contender is an async context manager that yields ``prepare(task)``. That does what is not timed, and returns
an async function that does the task and gives its answer. A task is a batch size or a program's name.
"""

import contextlib
import tempfile

import trio

import dsh_sched
import dsh_sched.aio

from . import work


@contextlib.asynccontextmanager
async def dsh(open_runtime=dsh_sched.open_runtime, **options):
    async with open_runtime(mode="both", **options) as runtime:
        for function in (work.add, work.rows):
            runtime.register(dsh_sched.tool(function, is_concurrency_safe=True))

        def prepare(task):
            if isinstance(task, int):
                calls = [dsh_sched.ToolCall(f"c{i}", "add", {"a": i, "b": 1}) for i in range(task)]

                async def run_batch():
                    return [result.text for result in (await runtime.run_batch(calls)).results]

                return run_batch
            arguments = {"description": task, "code": work.source(task, tools="tools.", ending="return ")}

            async def run_program():
                return (await runtime.execute(dsh_sched.ToolCall("p", "run_code", arguments))).value["result"]

            return run_program

        yield prepare


def dsh_asyncio():
    return dsh(dsh_sched.aio.open_runtime)


@contextlib.asynccontextmanager
async def dsh_logged():
    with tempfile.TemporaryDirectory() as folder:
        async with dsh(log=f"{folder}/calls.jsonl") as prepare:
            yield prepare


@contextlib.asynccontextmanager
async def bare_trio():
    def prepare(count):
        async def run():
            texts = [None] * count

            async def call(i):
                texts[i] = str(await work.add(i, 1))

            async with trio.open_nursery() as nursery:
                for i in range(count):
                    nursery.start_soon(call, i)
            return texts

        return run

    yield prepare


@contextlib.asynccontextmanager
async def cpython():
    def prepare(program):
        async def run():
            names = {}
            exec(work.source(program, ending="result = "), names)
            return names["result"]

        return run

    yield prepare
