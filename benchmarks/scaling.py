"""Costs that must not grow, each against a baseline of the same run."""

import compileall
import gc
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

import psutil
import trio

import dsh_sandbox
import dsh_sched
from dsh_sched import AbortSignal, Ask, Claims, ToolCall, ToolDefinition, ToolOutputDefinition, open_runtime, tool

from .work import add

# Forks a spinning child for each line, and times its end. The kernel's work grows with the process's size.
_SMALL = "import asyncio, decimal, json, re, statistics"
_SAME_MODULES = "import dsh_sandbox.template"
_BARE_KILL = """
import os, sys, time
for _ in sys.stdin:
    if not (pid := os.fork()):
        while True: pass
    time.sleep(0.05)
    began = time.perf_counter()
    os.kill(pid, 9)
    os.waitpid(pid, 0)
    print(time.perf_counter() - began, flush=True)
"""


def program(code):
    return ToolCall("", "run_code", {"description": "Benchmark", "code": code})


def additions(count, name="add"):
    return [ToolCall(f"c{i}", name, {"a": i, "b": 1}) for i in range(count)]


async def per_call(runtime, calls):
    gc.collect()
    began = time.perf_counter()
    batch = await runtime.run_batch(calls)
    seconds = time.perf_counter() - began
    assert [result.value for result in batch.results] == list(range(1, len(calls) + 1))
    return seconds / len(calls)


async def in_batches(runtime, name, size):
    """Always 100,000 calls, as a median of short samples would leave out noise that long ones take in."""
    return statistics.mean([await per_call(runtime, additions(size, name)) for _ in range(100_000 // size)])


async def compare(name, rounds, ours, baseline, unit="µs"):
    pairs = [(await ours(), await baseline()) for _ in range(rounds)]
    a, b = (statistics.median(side) * {"µs": 1e6, "ms": 1e3}[unit] for side in zip(*pairs, strict=True))
    print(f"| {name} | {a:.1f} {unit} / {b:.1f} {unit} = {a / b:.2f} |", flush=True)


async def abort_latency():
    spinning = []

    @tool
    async def about_to_spin(pid: int) -> None:
        spinning.append(pid)

    async def ours():
        abort = AbortSignal()
        spinning.clear()
        async with runtime.open_batch(signal=abort) as batch:
            batch.submit(program("await tools.about_to_spin(pid=asyncio.events.os.getpid())\nwhile True: pass"))
            while not spinning:
                await trio.sleep(0.01)
            await trio.sleep(0.05)
            began = time.perf_counter()
            abort.abort()
        seconds = time.perf_counter() - began
        assert not psutil.pid_exists(spinning[0])
        await trio.sleep(0.05)
        return seconds

    async def baseline():
        print(file=bare.stdin, flush=True)
        return float(bare.stdout.readline())

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    for kind, imports in {"with the same modules": _SAME_MODULES, "half the size": _SMALL}.items():
        with subprocess.Popen([sys.executable, "-c", imports + _BARE_KILL], **pipes) as bare:
            async with open_runtime(mode="ptc") as runtime:
                runtime.register(about_to_spin)
                name = f"Abort of a spinning program / bare kill and reap of a process {kind}"
                await compare(name, 41, ours, baseline, "ms")


async def batch_size():
    async def waiting_add(a: int, b: int) -> int:
        await trio.lowlevel.checkpoint()  # So that later calls find its claim held.
        return a + b

    kinds = {
        "calls": tool(add, is_concurrency_safe=True),
        "calls, claims all different": tool(waiting_add, claims=lambda args: Claims(writes=[f"f/{args['a']}"])),
        "calls, claims all the same": tool(waiting_add, claims=lambda args: Claims(writes=["f/one"])),
    }
    for kind, definition in kinds.items():
        async with open_runtime() as runtime:
            runtime.register(definition)
            large, small = (partial(in_batches, runtime, definition.name, size) for size in (100_000, 10_000))
            await compare(f"Per call, 100,000 / 10,000 {kind}", 5, large, small)


async def shared_claims():
    """Each call is a batch of its own, as in a service. All want one record, so all but one wait."""

    async def waiting_add(a: int, b: int) -> int:
        await trio.lowlevel.checkpoint()
        return a + b

    async def per_caller(name, callers):
        gc.collect()
        began = time.perf_counter()
        for _ in range(10_000 // callers):
            async with trio.open_nursery() as nursery:
                for call in additions(callers, name):
                    nursery.start_soon(runtime.execute, call)
        return (time.perf_counter() - began) / 10_000

    async with open_runtime() as runtime:
        for name in ("own", "shared"):
            claims = Claims(writes=["f/one"], shared=name == "shared")
            runtime.register(tool(waiting_add, name=name, claims=lambda args, claims=claims: claims))
        shared, own = (partial(per_call, runtime, additions(2000, name)) for name in ("shared", "own"))
        await compare("Per call in a batch, with a shared claim / one that is not", 7, shared, own)
        for callers in (100, 10_000):
            shared, own = (partial(per_caller, name, callers) for name in ("shared", "own"))
            await compare(f"The same, with {callers:,} callers waiting at once", 3, shared, own)


async def suspended_runs():
    async def ask(execution, next):
        return Ask()

    def holdings():
        gc.collect()
        process = psutil.Process()
        tasks = trio.lowlevel.current_statistics().tasks_living
        return f"{process.memory_info().rss / 1e6:.1f} MB, {tasks} tasks, {process.num_fds()} descriptors"

    with tempfile.TemporaryDirectory() as folder:
        async with open_runtime(store=f"{folder}/runs.db") as runtime:
            runtime.register(tool(add))
            runtime.on("tools/pre-execute", ask)
            held = []
            for number in range(1, 10_001):
                assert (await runtime.run_batch(additions(1), run_id=str(number))).suspended
                held += [holdings()] if number in (1000, 10_000) else []
    print(f"| Held with 1,000 / 10,000 suspended runs | {' / '.join(held)} |")


async def registry_size():
    async with open_runtime() as many, open_runtime() as few:
        for runtime, count in ((many, 10_000), (few, 10)):
            runtime.register(tool(add, is_concurrency_safe=True))
            for index in range(count - 1):
                runtime.register(ToolDefinition(f"t{index}", "", {}, ToolOutputDefinition({}), print))
        calls = additions(1000)
        name = "Per call, 10,000 / 10 tools registered"
        await compare(name, 31, lambda: per_call(many, calls), lambda: per_call(few, calls))


async def import_time():
    async def of(module):
        code = f"import time; began = time.perf_counter(); import {module}; print(time.perf_counter() - began)"
        return float((await trio.run_process([sys.executable, "-c", code], capture_stdout=True)).stdout)

    for package in (dsh_sched, dsh_sandbox):  # As pip does, unless the install is editable.
        compileall.compile_dir(package.__path__[0], quiet=1)
    await compare("`import dsh_sched` / `import trio`", 15, lambda: of("dsh_sched"), lambda: of("trio"), "ms")


async def memory():
    sizes, calls = [], additions(1000)
    async with open_runtime() as runtime:
        runtime.register(tool(add, is_concurrency_safe=True))
        for _ in range(1000):
            await runtime.run_batch(calls)
            sizes.append(psutil.Process().memory_info().rss / 1e6)
    print(f"| Resident memory after 100,000 / 1,000,000 calls | {sizes[99]:.1f} MB / {sizes[-1]:.1f} MB |")


async def processes():
    arrived, everyone = [], trio.Event()

    @tool
    async def meet() -> None:
        arrived.append(None)
        if len(arrived) == 100:
            everyone.set()
        await everyone.wait()

    async def run(index):
        assert (await runtime.execute(program(f"await tools.meet()\nreturn {index}"))).value["result"] == index

    async with open_runtime(mode="ptc") as runtime:
        runtime.register(meet)
        await runtime.execute(program("return 1"))
        await trio.sleep(1)
        (template,) = psutil.Process().children()
        private = max(spare.memory_full_info().uss for spare in template.children()) / 1e6
        print(f"| Private memory of an idle spare | {private:.1f} MB |")
        began = time.perf_counter()
        async with trio.open_nursery() as nursery:
            for index in range(100):
                nursery.start_soon(run, index)
        print(f"| 100 programs that are all alive at once | all finish, in {time.perf_counter() - began:.1f} s |")


def measure(chosen):
    print("| Measure | Result |\n|---|---|")
    for each in (
        import_time,
        abort_latency,
        processes,
        memory,
        registry_size,
        batch_size,
        shared_claims,
        suspended_runs,
    ):
        if chosen in each.__name__:
            trio.run(each)
