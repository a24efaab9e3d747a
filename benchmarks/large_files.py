"""Large files in a program, beside plain CPython: ``python -m benchmarks.large_files [--megabytes 1024]``.

It needs pandas, and room on the disk for twice that size. Each time is the best of three, taken inside the program, in
turns with CPython. Meanwhile another agent makes a tiny call every millisecond. Its wait is the CPU time that the
host spends from one of those to the next, so load from other processes does not count.
"""

import argparse
import json
import pathlib
import sys
import tempfile
import time

import psutil
import trio

from dsh_sched import SandboxConfig, ToolCall, open_runtime, tool
from dsh_sched.workspace import workspace_tools

TIMED = """\
import json, time, pandas
began, cpu = time.perf_counter(), time.process_time()
rows = len(pandas.read_csv("table.csv", nrows={rows}))
print(json.dumps([time.perf_counter() - began, time.process_time() - cpu, rows]))
"""
PEAK = "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
STEPS = {
    "write": "with open('huge', 'wb') as file:\n    for _ in range({size}):\n        file.write({block})",
    "read": "file = open('huge', 'rb')\nassert sum(map(len, iter(lambda: file.read(2**20), b''))) == {size} * 2**20",
    "move": "import os\nos.rename('huge', 'moved')\nos.remove('moved')",
}
BLOCKS = {"text": "(b'x' * 63 + b'\\n') * 2**14", "binary": "bytes(range(256)) * 2**12"}


@tool(read_only=True)
async def tiny() -> None:
    """Nothing."""


def make_table(path):
    block = "".join(
        f"{n},2024-01-{1 + n % 28:02},{'north' if n % 3 else 'south'},{n * 7 % 1000},{n / 7:.4f}\n"
        for n in range(99_999)
    )
    with path.open("w") as file:
        file.write("id,day,region,units,price\n")
        file.writelines([block] * round(200e6 / len(block)))


async def run(runtime, code):
    result = await runtime.execute(ToolCall("c", "run_code", {"description": "Measure", "code": code}))
    assert not result.is_error, result.text
    return result


async def compare_tables(runtime, root):
    make_table(root / "table.csv")
    plain, ours, head = [], [], []
    for _ in range(3):
        command = [sys.executable, "-c", TIMED.format(rows=None) + PEAK]
        timing, peak = (await trio.run_process(command, cwd=root, capture_stdout=True)).stdout.splitlines()
        plain.append([*json.loads(timing)[:2], int(peak) * 1024])
        for figures, rows in ((ours, None), (head, 5)):
            host_cpu = time.process_time()
            result = await run(runtime, TIMED.format(rows=rows))
            seconds, cpu, _ = json.loads(result.value["logs"][0])
            figures.append([seconds, cpu + time.process_time() - host_cpu, result.meta["peakMemoryBytes"]])
    plain, ours, head = ([min(column) for column in zip(*each, strict=True)] for each in (plain, ours, head))
    print(f"CPython loads 200 MB of CSV in {plain[0]:.2f} s ({plain[1]:.2f} s of CPU), with {plain[2] / 1e6:.0f} MB")
    for name, (seconds, cpu, peak) in (("all of it", ours), ("its first five rows", head)):
        ratios = f"{seconds / plain[0]:.3f} of that time, {cpu / plain[1]:.3f} of the CPU with the host's"
        print(f"a program loads {name} in {ratios}, and {peak / plain[2]:.2f} of the memory")


async def beside_another_agent(runtime, name, code):
    host, longest, most = psutil.Process(), 0.0, 0
    before = host.memory_info().rss

    async def call_often():
        nonlocal longest, most
        with runtime.agent("other") as other:
            other.present_as("native")
            while True:
                last = time.process_time()
                await trio.sleep(0.001)
                await other.execute(ToolCall("t", "tiny", {}))
                longest, most = max(longest, time.process_time() - last), max(most, host.memory_info().rss)

    began = time.perf_counter()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(call_often)
        await run(runtime, code)
        nursery.cancel_scope.cancel()
    print(
        f"{name}: {time.perf_counter() - began:.1f} s; the host had {before / 1e6:.0f} MB and at most "
        f"{max(most, before) / 1e6:.0f}; another agent waited at most {longest * 1000:.0f} ms"
    )


async def main(megabytes):
    config = SandboxConfig(preload=["pandas"], memory_mb=2048)
    with tempfile.TemporaryDirectory() as folder:
        async with open_runtime(mode="ptc", sandbox=config) as runtime:
            for definition in [tiny, *workspace_tools(folder, write=True, files=True)]:
                runtime.register(definition)
            await compare_tables(runtime, pathlib.Path(folder))
            for kind, block in BLOCKS.items():
                for step, code in STEPS.items():
                    name = f"{step} {megabytes:,} MiB of {kind}"
                    await beside_another_agent(runtime, name, code.format(size=megabytes, block=block))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1024)
    trio.run(main, parser.parse_args().megabytes)
