"""What listing and answering cost in a large store, beside a small one.

    python -m benchmarks.store_scale [--runs 100000] [--copy] [sqlite] [postgres]

An agent has ten runs, and a tenant ten agents. Half of the runs have finished, three in ten wait for an approval, and
two in ten have their answer. Each is a copy of a run that the runtime made, written through the store's own methods.
With ``--copy``, PostgreSQL is given the same rows by ``COPY``, without their entries, which takes far less time.
The two stores are measured in turns, through a runtime, so that both meet the same noise.
"""

import argparse
import asyncio
import concurrent.futures
import contextlib
import json
import random
import statistics
import tempfile
import time

from tests.postgres_server import PostgresServer

from dsh_sched import Ask, ToolCall, aio, tool
from dsh_sched._core.stores.database import Address, ItemRow, with_checksum
from dsh_sched.store import IndexChange, MemoryStore, open_store

SMALL = 1000
ROUNDS = 50


@tool
async def refund(order: str, amount: int) -> str:
    """Refund an order."""
    return "refunded"


async def ask(execution, next):
    return Ask("a refund needs approval")


async def model_run():
    """The entries, the summary and the item of a suspended run, and the bytes of an answer to it."""
    store = MemoryStore()
    async with aio.open_runtime(store=store) as runtime:
        runtime.register(refund)
        runtime.on("tools/pre-execute", ask)
        await runtime.run_batch([ToolCall("c", "refund", {"order": "A-1", "amount": 5})], run_id="model")
        [run] = store.runs(())
        await runtime.answer(run.items[0].id, "allowed-once")
    hold = store.hold('["run"]', "model", create=False)
    return hold.entries, run.summary, run.items[0], hold.answers()[0].answer


def fill(store, count, model):
    entries, summary, item, answer = model
    agents = count // 10

    def add(number):
        agent, turn = number % agents, number // agents
        hold = store.hold(json.dumps(["run", f"tenant-{agent // 10}", f"chat-{agent}"]), f"turn-{turn}", create=True)
        items = [item._replace(id=f"p-{number}", asked_at=time.time())]
        hold.commit(entries, summary, IndexChange("suspended" if turn % 2 else "finished", items))
        if turn in (3, 7):
            hold.answers({f"p-{number}": answer})
        hold.release()

    with concurrent.futures.ThreadPoolExecutor(16) as threads:
        list(threads.map(add, range(count)))


def fill_by_copy(url, count, model):
    import psycopg

    _, summary, item, answer = model
    agents, now, records, items = count // 10, time.time(), [], []
    for number in range(count):
        agent, turn, at = number % agents, number // agents, now - count + number
        address = Address.of(json.dumps(["run", f"tenant-{agent // 10}", f"chat-{agent}"]), f"turn-{turn}")
        records.append((*address, "suspended" if turn % 2 else "finished", with_checksum(summary)))
        row = ItemRow.of(item._replace(id=f"p-{number}", asked_at=at, shown=item.shown if turn % 2 else b""))
        answered = (answer, at, at - 1e10) if turn in (3, 7) else (None, None, None)
        items.append((address.key, address.place, *row[:-1], 2 * (turn in (1, 5, 9)), turn % 2, *answered))
    tables = {
        "dsh_sched_records (key, scope_key, scope, name, place, state, summary)": records,
        "dsh_sched_items (key, place, id_key, id, shown, asked_at, expires_at, listed, is_open, answer, answered_at,"
        " due)": items,
    }
    with psycopg.connect(url) as connection:
        for table, rows in tables.items():
            with connection.cursor().copy(f"COPY {table} FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(row)


async def measure(label, targets, large, *, copies=False):
    model, sides = await model_run(), []
    async with contextlib.AsyncExitStack() as stack:
        for target, count in zip(targets, (SMALL, large), strict=True):
            store = stack.enter_context(open_store(target))
            if copies:
                fill_by_copy(target, count, model)
            else:
                fill(store, count, model)
            unanswered = [f"p-{number}" for number in range(count) if number // (count // 10) in (1, 5, 9)]
            waiting = random.Random(1).sample(unanswered, ROUNDS)
            runtime = await stack.enter_async_context(aio.open_runtime(store=store))
            sides.append((runtime, runtime.agent("tenant-3"), waiting))
        middle = {runtime: (await runtime.inbox(limit=150))[-1] for runtime, _, _ in sides}
        operations = {
            "inbox(), 100 items": lambda runtime, tenant, waiting: runtime.inbox(),
            "inbox(after=...)": lambda runtime, tenant, waiting: runtime.inbox(after=middle[runtime]),
            "a tenant's inbox()": lambda runtime, tenant, waiting: tenant.inbox(),
            "runs(ready), 100 runs": lambda runtime, *_: runtime.runs(below=True, state="ready", limit=100),
            "a tenant's runs(ready)": lambda runtime, tenant, waiting: tenant.runs(below=True, state="ready"),
            "answer()": lambda runtime, tenant, waiting: runtime.answer(waiting.pop(), "allowed-once", by="ada"),
        }
        for name, operation in operations.items():
            times = [[], []]
            for _ in range(ROUNDS):
                for side, its_times in zip(sides, times, strict=True):
                    start = time.perf_counter()
                    await operation(*side)
                    its_times.append(time.perf_counter() - start)
            few, many = (statistics.median(its_times) * 1e3 for its_times in times)
            print(f"{label}: {name}: {few:.2f} ms, and {many:.2f} ms with {large} runs; ratio {many / few:.2f}")
        start = time.perf_counter()
        erased = await sides[1][1].purge()
        print(f"{label}: to purge a tenant's {erased} runs of {large}: {time.perf_counter() - start:.2f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", nargs="*", default=["sqlite", "postgres"])
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--copy", action="store_true")
    args = parser.parse_args()
    if "sqlite" in args.stores:
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(measure("SQLite", [f"{folder}/small.db", f"{folder}/large.db"], args.runs))
    if "postgres" in args.stores:
        # Filling would take too long with a sync for each run. Of what is measured, only an answer would have one.
        with PostgresServer(fsync=False) as server:
            asyncio.run(measure("PostgreSQL", [server.new_url(), server.new_url()], args.runs, copies=args.copy))


if __name__ == "__main__":
    main()
