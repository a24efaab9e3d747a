"""What a session costs: a trivial program, forks, going on after a timeout, large values, and many sessions.

python benchmarks/sessions.py [--forks N]
"""

import argparse
import asyncio
import contextlib
import os
import statistics
import tempfile
import time

import psutil

from dsh_sched import SandboxConfig, ToolCall, tool
from dsh_sched.aio import open_runtime
from dsh_sched.store import MemoryStore

AT_ONCE = 50
PREPARE = """
import time
rows = [bytes([n % 256]) * 1000 for n in range(200_000)]
while time.process_time() < 5:
    total = sum(range(10**6))
"""
REPLY = [{"id": n, "name": f"row {n}", "score": n / 7} for n in range(3700)]  # About 200 kB of JSON.


@tool
async def rows() -> object:
    return REPLY


async def execute(scope, code):
    return await scope.execute(ToolCall("", "run_code", {"description": "d", "code": code}))


async def run(scope, code):
    result = await execute(scope, code)
    assert not result.is_error, result.text
    return result.value.get("result")


async def seconds(awaitable):
    began = time.perf_counter()
    await awaitable
    return time.perf_counter() - began


async def median_ms(action, times):
    return statistics.median([await seconds(action()) for _ in range(times)]) * 1000


def children():
    return [process for process in psutil.Process().children(recursive=True) if process.ppid() != os.getpid()]


async def resources():
    """The number of children, and of the descriptors of the host and the template."""
    await asyncio.sleep(1)
    return len(children()), psutil.Process().num_fds(), children()[0].parent().num_fds()


@contextlib.asynccontextmanager
async def longest_stall(what):
    """In the CPU time of the whole host between two turns of the loop, so that other processes add nothing."""
    longest = 0

    async def watch():
        nonlocal longest
        while True:
            last = time.process_time()
            await asyncio.sleep(0.001)
            longest = max(longest, time.process_time() - last)

    watcher = asyncio.create_task(watch())
    await asyncio.sleep(0.01)
    yield
    await asyncio.sleep(0.01)
    watcher.cancel()
    print(f"{what}: the loop's longest stall was {longest * 1000:.0f} ms")


async def trivial_programs():
    with tempfile.TemporaryDirectory() as folder:
        async with open_runtime(mode="ptc", store=f"{folder}/state.db") as runtime:
            for what, session, times in (("a session", True, 3000), ("one in SQLite", "s", 300), ("none", False, 200)):
                with runtime.agent("quick", session=session) as agent:
                    median = await median_ms(lambda: run(agent, "return 1"), times)
                print(f"return 1, back to back, in {what}: {median:.3f} ms")


async def forks(count):
    async with open_runtime(mode="ptc", sandbox=SandboxConfig(cpu_ms=6000)) as runtime:
        await run(runtime, "return 1")
        before = await resources()
        with runtime.agent("base", session=True) as agent:
            prepared_ms = await seconds(run(agent, PREPARE)) * 1000
            print(f"computing for 5 s and holding 200 MB: {prepared_ms:.0f} ms")

            def report(what, milliseconds):
                print(f"  {what}: {milliseconds:.1f} ms, or {milliseconds / prepared_ms:.4f} of that")

            async def fork_and_run():
                with await agent.session.fork("fork") as fork:
                    result = await execute(fork, "return len(rows)")
                    assert (result.text, "replayCpuMs" in result.meta) == ("200000", False), result

            report("the first fork and its result", await median_ms(fork_and_run, 1))
            report("a later one, at the median", await median_ms(fork_and_run, 30))
            assert (await execute(agent, "rows.clear()\nwhile True: pass")).meta["kind"] == "timeout"
            report("the next result after a timeout", await median_ms(lambda: run(agent, "assert rows"), 1))

            async def worker(numbers):
                for _ in numbers:
                    await fork_and_run()

            numbers = iter(range(count))
            elapsed = await seconds(asyncio.gather(*(worker(numbers) for _ in range(AT_ONCE))))
            print(f"  {count:,} forks, {AT_ONCE} at a time, none of them replayed: {elapsed:.1f} s")
            with await agent.session.fork("fork") as fork:
                pid = await run(fork, "import random\nreturn random._os.getpid()")
                print(f"  a fork's own memory: {psutil.Process(pid).memory_full_info().uss / 2**20:.1f} MiB")
        print(f"  children, host's descriptors, template's descriptors: {before} before, {await resources()} after")


async def large_values():
    with tempfile.TemporaryDirectory() as folder:
        async with open_runtime(mode="ptc", store=f"{folder}/state.db") as runtime:
            runtime.register(rows)
            with runtime.agent("set", session="s") as agent:
                await run(agent, "return 1")
                async with longest_stall("set of 10 MB"):
                    await agent.session.set(rows=REPLY * 50)
                async with longest_stall("get of 10 MB"):
                    assert len(await agent.session.get("rows")) == len(REPLY) * 50
            with runtime.agent("replies", session="s") as agent:
                await run(agent, "n = sum([len(await tools.rows()) for _ in range(1000)])")
            with runtime.agent("replies", session="s") as agent:
                async with longest_stall("reading and rebuilding 1,000 replies of 200 kB"):
                    assert await run(agent, "return n") == len(REPLY) * 1000


async def many_sessions():
    async with open_runtime(mode="ptc", sandbox=SandboxConfig(max_sessions=8), store=MemoryStore()) as runtime:
        agents = [runtime.agent(str(n), session="s") for n in range(10_000)]
        times = [await seconds(agent.session.set(n=n)) for n, agent in enumerate(agents)]
        first, last = statistics.median(times[:1000]) * 1000, statistics.median(times[-1000:]) * 1000
        print(f"opening 10,000 stored sessions: {first:.2f} ms each at first, and {last:.2f} ms at last")
        assert [await run(agent, "return n") for agent in agents[:500]] == list(range(500))
        print(f"500 idle sessions, max_sessions=8: {(await resources())[0]} children, of which 2 are spares")


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forks", type=int, default=1000)
    count = parser.parse_args().forks
    await trivial_programs()
    await forks(count)
    await large_values()
    await many_sessions()


if __name__ == "__main__":
    asyncio.run(main())
