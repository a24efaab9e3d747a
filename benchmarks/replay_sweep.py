"""Cut each sample program's record after every entry, as a crash might, and resume it on several deployments.

    python benchmarks/replay_sweep.py [--cuts N] [--recorded-by PYTHON] [DEPLOYMENT ...]

One host runs the programs and hands over their records. It may be another Python, with any version of dsh-sched. This
one resumes every prefix, or N of each program's, and answers what is pending as an operator who knows the truth would.
A cut must go on to the program's result, or stop with nothing run and its record whole.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from dsh_sched import Resolve, SandboxConfig, ToolCall, ToolError, ToolRunContext, tool
from dsh_sched.aio import open_runtime
from dsh_sched.store import MemoryStore

SAMPLES = Path(__file__).parent.parent / "tests" / "programs" / "samples" / "durable.txt"
# Before each tool call, a preloaded module reads the clock.
PROGRAMS = {
    title: "import ticker\n" + code.replace("tools.", "ticker.tick(tools).")
    for title, code in (part.split("\n", 1) for part in SAMPLES.read_text(encoding="utf-8").split("### ")[1:])
}
TICKER = "import time\ndef tick(value):\n    for _ in range({}): time.time()\n    return value\n"
# How often that module reads the clock, and the limits.
DEPLOYMENTS = {
    "same": (5, {}),
    "fewer-readings": (0, {}),
    "more-readings": (12, {}),
    "other-limits": (5, {"max_pending_sub_calls": 8, "memory_mb": 64, "cpu_ms": 10_000, "max_frame_bytes": 10**5}),
}
RUNS = '["run", "sweep"]'
VERDICTS = ("went on", "stopped whole", "diverged", "repeated an effect", "went wrong")


@contextlib.asynccontextmanager
async def deployed(name):
    readings, limits = DEPLOYMENTS[name]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "ticker.py").write_text(TICKER.format(readings))
        sys.path.insert(0, folder)
        try:
            sandbox = SandboxConfig(preload=["ticker"], **limits)
            async with open_runtime(mode="ptc", store=MemoryStore(), sandbox=sandbox) as runtime:
                yield runtime
        finally:
            sys.path.remove(folder)


def row(key):
    return {"key": key, "size": sum(key.encode()) % 97}


async def note(ctx):
    """Bodies take a random time, so that replies race one another and the program's timers."""
    ctx.deps.append((ctx.call_id, ctx.name, ctx.arguments["key"]))
    await asyncio.sleep(ctx.arguments.get("delay") or random.random() * 0.005)


@tool(is_concurrency_safe=True)
async def read(ctx: ToolRunContext, key: str, delay: float = 0) -> dict:
    await note(ctx)
    return row(key)


@tool(is_concurrency_safe=True)
async def write(ctx: ToolRunContext, key: str, value: object) -> None:
    await note(ctx)


@tool(is_concurrency_safe=True)
async def flaky(ctx: ToolRunContext, key: str, attempt: int) -> None:
    await note(ctx)
    if attempt < 2:
        raise ToolError("try later", code="BUSY")


def truth_about(pending):
    if pending.name == "flaky" and pending.arguments["attempt"] < 2:
        return "fail"
    return Resolve(row(pending.arguments["key"]) if pending.name == "read" else None)


async def run_to_the_end(runtime, title, run_id):
    """The program's result, or ``None`` if it cannot be resumed here, and the bodies that ran."""
    ran = []
    calls = [ToolCall("p", "run_code", {"description": title, "code": PROGRAMS[title]})]
    with runtime.agent("sweep", deps=ran) as agent:
        for each in (read, write, flaky):
            agent.register(each)
        batch = await agent.run_batch(calls, run_id=run_id)
        while batch.suspended:
            assert batch.pending, f"{run_id} is suspended for nothing"
            if any(pending.kind == "blocked" for pending in batch.pending):
                return None, ran
            batch = await agent.resume(run_id, {pending.id: truth_about(pending) for pending in batch.pending})
    return batch.results[0], ran


async def record():
    records = {}
    async with deployed("same") as runtime:
        for title in PROGRAMS:
            result, _ = await run_to_the_end(runtime, title, title)
            assert not result.is_error, (title, result.text)
            entries = entries_in(runtime.store.hold(RUNS, title, create=False))
            records[title] = {"entries": entries, "result": result.value.get("result")}
    print(json.dumps(records))


def entries_in(hold):
    return b"\n".join(hold.entries).decode().splitlines()


def started_in(entries):
    """The bodies that may have run before the cut."""
    parsed = [json.loads(entry) for entry in entries]
    calls = {entry["key"]: entry for entry in parsed if entry["type"] == "call"}
    started = [calls[entry["key"]] for entry in parsed if entry["type"] == "started" and "/" in entry["key"]]
    return [(call["callId"], call["name"], call["arguments"]["key"]) for call in started]


def of_program(entries):
    """Those of the program, and of its calls."""
    return [entry for entry in map(json.loads, entries) if "." in entry.get("key", "")]


async def resume(runtime, title, recorded, cut):
    run_id, entries = f"{title}, cut at {cut}", recorded["entries"][:cut]
    hold = runtime.store.hold(RUNS, run_id, create=True)
    hold.append([entry.encode() for entry in entries])
    hold.release()
    result, ran = await run_to_the_end(runtime, title, run_id)
    hold = runtime.store.hold(RUNS, run_id, create=False)
    is_whole = not ran and of_program(entries_in(hold)) == of_program(entries)
    hold.delete()
    if result is None:
        verdict = "stopped whole" if is_whole else "went wrong"
        print(f"{run_id}: {verdict}", file=sys.stderr)
        return verdict

    ran = started_in(entries) + ran
    # No sample writes one key twice, so that would be a repeat under another number.
    effects = [call_id for call_id, _, _ in ran] + [key for _, name, key in ran if name == "write"]
    if len(effects) != len(set(effects)):
        verdict = "repeated an effect"
    elif not result.is_error and result.value.get("result") == recorded["result"]:
        return "went on"
    else:
        verdict = "diverged" if result.is_error and result.error.info.code == "REPLAY_DIVERGED" else "went wrong"
    print(f"{run_id}: {verdict}: {result.text[:300]}", file=sys.stderr)
    return verdict


async def sweep(records, most_cuts, deployment):
    chance, work, verdicts = random.Random(deployment), [], collections.Counter()
    for title, recorded in records.items():
        cuts = range(1, len(recorded["entries"]) + 1)
        work += [(title, recorded, cut) for cut in chance.sample(cuts, min(most_cuts or len(cuts), len(cuts)))]
    async with deployed(deployment) as runtime:

        async def worker():
            while work:
                verdicts.update([await resume(runtime, *work.pop())])

        await asyncio.gather(*(worker() for _ in range(4)))
    return verdicts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuts", type=int, help="for each program (default: all)")
    parser.add_argument("--recorded-by", metavar="PYTHON", default=sys.executable)
    parser.add_argument(
        "deployments", nargs="*", metavar="DEPLOYMENT", help=f"of {', '.join(DEPLOYMENTS)} (default: all)"
    )
    parser.add_argument("--record", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.record:
        return asyncio.run(record())
    records = json.loads(subprocess.check_output([args.recorded_by, __file__, "--record"]))
    is_sound = True
    for deployment in args.deployments or DEPLOYMENTS:
        verdicts = asyncio.run(sweep(records, args.cuts, deployment))
        counts = ", ".join(f"{verdicts[each]} {each}" for each in VERDICTS)
        print(f"{deployment}: {len(records)} programs, {verdicts.total()} cuts: {counts}", flush=True)
        may_stop = deployment != "same" or args.recorded_by != sys.executable
        is_sound &= verdicts["went on"] + verdicts["stopped whole"] * may_stop == verdicts.total()
    return 0 if is_sound else 1


if __name__ == "__main__":
    sys.exit(main())
