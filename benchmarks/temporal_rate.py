"""Runs a second on Temporal with one worker and with two, what a run costs each part, and the store's writes.

    python -m benchmarks.temporal_rate

A run is one workflow with one batch of ten parallel calls that do nothing. The dev server, PostgreSQL (with fsync), the
workers and the client all share this machine. It takes under a minute.
"""

import asyncio
import contextlib
import pathlib
import tempfile
import time
import uuid

import psutil
import psycopg
from tests.postgres_server import PostgresServer
from tests.temporal_server import TemporalServer
from tests.temporal_worker import QUEUE, Ledger, WorkerProcess, spy_on_commits

from dsh_sched import ToolCall, tool
from dsh_sched.aio import open_runtime
from dsh_sched.store import open_store

CALLS = 10
AT_ONCE = 32
SECONDS = 10
PLAN = {"batches": [{"calls": [[f"c{n}", "look_up", {"n": n}] for n in range(CALLS)]}]}


def cpu_seconds(pid):
    process = psutil.Process(pid)
    total = sum(process.cpu_times()[:4])  # With the children that have ended.
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:2])
    return total


async def run_for(client, seconds, at_once):
    """Returns the runs that were made, and the time that they took."""

    async def one_after_another():
        runs = 0
        while time.monotonic() < began + seconds:
            (outcome,) = await client.execute_workflow("Turn", PLAN, id=str(uuid.uuid4()), task_queue=QUEUE)
            assert outcome["values"] == list(range(CALLS))
            runs += 1
        return runs

    began = time.monotonic()
    runs = await asyncio.gather(*(one_after_another() for _ in range(at_once)))
    return sum(runs), time.monotonic() - began


async def measure_rates(temporal, postgres, ledger):
    client, url = await temporal.connect(), postgres.new_url()
    with contextlib.ExitStack() as stack, psycopg.connect(url, autocommit=True) as connection:
        parts = {"workers": [], "Temporal": [temporal.process.pid], "PostgreSQL": [postgres.pid]}

        def totals():
            [(wal,)] = connection.execute("SELECT pg_current_wal_lsn() - '0/0'")
            cpu = {f"ms of CPU in {name}": 1000 * sum(map(cpu_seconds, pids)) for name, pids in parts.items()}
            return {**cpu, "kB of WAL": int(wal) / 1000}

        for count in (1, 2):
            worker = await stack.enter_context(WorkerProcess(temporal, url, ledger, lease=15)).ready()
            parts["workers"].append(worker.pid)
            await run_for(client, 2, AT_ONCE)
            before = totals()
            runs, seconds = await run_for(client, SECONDS, AT_ONCE)
            costs = ", ".join(f"{(total - before[name]) / runs:.1f} {name}" for name, total in totals().items())
            print(f"{count} at work: {runs / seconds:.1f} runs a second; each {costs}", flush=True)
        runs, seconds = await run_for(client, 2, 1)
        print(f"a run alone takes {1000 * seconds / runs:.0f} ms")


async def count_writes(url):
    """Beside these, each activity takes the run and releases it."""

    async def nothing(n: int) -> int:
        return n

    def count(commit, entries, *details):
        appends.append(len(entries))
        commit(entries, *details)

    def program(code):
        return [ToolCall("p", "run_code", {"description": "Count writes", "code": code})]

    shapes = {
        "parallel": [ToolCall("", "parallel", {"n": n}) for n in range(CALLS)],
        "exclusive": [ToolCall("", "exclusive", {"n": n}) for n in range(CALLS)],
        "gathered in a program": program(f"await asyncio.gather(*(tools.parallel(n=n) for n in range({CALLS})))"),
        "in sequence in a program": program(f"for n in range({CALLS}): await tools.parallel(n=n)"),
    }
    with open_store(url) as store:
        spy_on_commits(store, count)
        async with open_runtime(mode="both", store=store) as runtime:
            runtime.register(tool(name="parallel", is_concurrency_safe=True)(nothing))
            runtime.register(tool(name="exclusive")(nothing))
            for name, calls in shapes.items():
                appends, runs = [], 10
                for run in range(runs):
                    batch = await runtime.run_batch(calls, run_id=f"{name} {run}")
                    assert not any(result.is_error for result in batch.results)
                commits, rows = len(appends) / runs / CALLS, sum(appends) / runs / CALLS
                print(f"{CALLS} calls, {name}: {commits:.1f} appends and {rows:.1f} rows a call")


def main():
    with tempfile.TemporaryDirectory() as folder, PostgresServer() as postgres, TemporalServer() as temporal:
        asyncio.run(measure_rates(temporal, postgres, Ledger(pathlib.Path(folder, "ledger"))))
        asyncio.run(count_writes(postgres.new_url()))


if __name__ == "__main__":
    main()
