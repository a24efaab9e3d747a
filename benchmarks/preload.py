"""What preloading costs: ``python benchmarks/preload.py [PACKAGE ...]``, by default pandas and matplotlib.

A bare runtime and a preloaded one take turns, so that both meet the same load on the machine.
"""

import contextlib
import statistics
import subprocess
import sys
import time

import psutil
import trio

from dsh_sched import SandboxConfig, ToolCall, open_runtime

ROUNDS, RUNS = 5, 20
TRIVIAL = ToolCall("c", "run_code", {"description": "Nothing", "code": "return 1"})


async def run_ms(runtime, pause):
    await trio.sleep(pause)
    start = time.perf_counter()
    result = await runtime.execute(TRIVIAL)
    assert result.text == "1", result.text
    return (time.perf_counter() - start) * 1000


async def start(stack, name, preload):
    known = set(psutil.Process().children())
    began = time.perf_counter()
    runtime = await stack.enter_async_context(open_runtime(mode="ptc", sandbox=SandboxConfig(preload=preload)))
    await run_ms(runtime, 0)
    ready = time.perf_counter() - began
    (template,) = set(psutil.Process().children()) - known
    await trio.sleep(1)
    own = max(spare.memory_full_info().uss for spare in template.children())
    print(
        f"{name}: first result after {ready:.2f} s ({sum(template.cpu_times()[:2]):.2f} s of CPU); "
        f"the template has {template.memory_info().rss / 1e6:.0f} MB, and a spare {own / 1e6:.1f} MB of its own"
    )
    return runtime, template


def cpu_ms(template):
    """Of the template, and of the children that it has reaped."""
    return sum(template.cpu_times()[:4]) * 1000


async def first_results(packages):
    """Beside a CPython that imports them. A program that wants matplotlib wants its pyplot."""
    imports = "import " + ", ".join(name + ".pyplot" * (name == "matplotlib") for name in packages)
    ours, theirs = [], []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", f"{imports}, os; os._exit(0)"], check=True)
        theirs.append(time.perf_counter() - began)
        began = time.perf_counter()
        async with open_runtime(mode="ptc", sandbox=SandboxConfig(preload=packages)) as runtime:
            result = await runtime.execute(ToolCall("c", "run_code", {"description": "Import", "code": imports}))
            ours.append(time.perf_counter() - began)
        assert not result.is_error, result.text
    ours, theirs = statistics.median(ours), statistics.median(theirs)
    print(f"first result: {ours:.2f} s, and {theirs:.2f} s for CPython's imports, ratio {ours / theirs:.2f}")


async def main(packages):
    await first_results(packages)
    async with contextlib.AsyncExitStack() as stack:
        runtimes, templates = zip(
            await start(stack, "bare", []), await start(stack, "preloaded", packages), strict=True
        )
        spent = list(map(cpu_ms, templates))
        for name, pause in (("after 50 ms idle", 0.05), ("back to back", 0)):
            times = [[], []]
            for _ in range(ROUNDS):
                for runtime, found in zip(runtimes, times, strict=True):
                    await trio.sleep(0.1)
                    found += [await run_ms(runtime, pause) for _ in range(RUNS)]
            bare, preloaded = map(statistics.median if pause else statistics.mean, times)
            print(f"return 1, {name}: {bare:.2f} ms bare, {preloaded:.2f} ms preloaded, ratio {preloaded / bare:.2f}")
        await trio.sleep(1)
        bare, preloaded = (
            (cpu_ms(each) - start) / (2 * ROUNDS * RUNS) for each, start in zip(templates, spent, strict=True)
        )
        print(f"CPU from fork to exit: {bare:.2f} ms bare, {preloaded:.2f} ms preloaded, ratio {preloaded / bare:.2f}")


if __name__ == "__main__":
    trio.run(main, sys.argv[1:] or ["pandas", "matplotlib"])
