"""Print the cost of a call that does nothing, under Trio and under asyncio: the median of several rounds."""

import asyncio
import statistics
import time

import trio

import dsh_sched
from dsh_sched import ToolCall, aio, tool

CALLS = [ToolCall(str(number), "nothing") for number in range(200)]


@tool(is_concurrency_safe=True)
async def nothing() -> None:
    """Do nothing."""


async def one_batch(scope):
    await scope.run_batch(CALLS)


async def one_by_one(scope):
    for call in CALLS:
        await scope.execute(call)


CASES = {
    "in a batch": (one_batch, lambda scope: None),
    "in a batch, with a guard": (one_batch, lambda scope: scope.guard(lambda execution: None)),
    "in a batch, with a wrapper": (one_batch, lambda scope: scope.on("tools/execute", lambda _, next: next())),
    "in a batch, with a pre-execute listener": (one_batch, lambda s: s.on("tools/pre-execute", lambda _, next: next())),
    "alone, by execute": (one_by_one, lambda scope: None),
}


async def measure(opener, work, set_up):
    rounds = []
    async with opener() as runtime:
        runtime.register(nothing)
        set_up(runtime)
        for _ in range(9):
            start = time.perf_counter()
            await work(runtime)
            rounds.append((time.perf_counter() - start) / len(CALLS) * 1e6)
    return statistics.median(rounds)


if __name__ == "__main__":
    print("| One call | Trio | asyncio |\n|---|---|---|")
    for name, case in CASES.items():
        on_trio = trio.run(measure, dsh_sched.open_runtime, *case)
        print(f"| {name} | {on_trio:.0f} µs | {asyncio.run(measure(aio.open_runtime, *case)):.0f} µs |")
