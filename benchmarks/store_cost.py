"""What a store's appends and claims cost, beside the plainest synced commit of the same database.

python -m benchmarks.store_cost
"""

import asyncio
import concurrent.futures
import contextlib
import gc
import os
import sqlite3
import statistics
import tempfile
import time
import tracemalloc

from tests.postgres_server import PostgresServer, why_unavailable

from dsh_sched import Claims, ToolCall, aio, tool
from dsh_sched.store import open_store

ENTRY = os.urandom(200)
ROUNDS = 3000
THREADS = 32
RELEASED = 10_000


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


@tool(claims=lambda arguments: Claims(writes=[f"accounts/{arguments['account']}"]))
async def credit(account: int) -> str:
    """Do nothing, under a claim."""
    return "done"


async def measure_claim(label, store, bare_commit):
    """A claim's cost is what a call takes with the store's locks, less what it takes without.

    Calls come ten in a row, so that each also pays for giving back the claim of the one before it.
    """

    async def ten_calls(runtime):
        start = time.perf_counter()
        for account in range(10):
            assert not (await runtime.execute(ToolCall("c", "credit", {"account": account}))).is_error
        return (time.perf_counter() - start) / 10

    def ten_commits():
        return sum(seconds(bare_commit) for _ in range(10)) / 10

    async with aio.open_runtime(store=store) as shared, aio.open_runtime(store=store, coordinate=False) as alone:
        shared.register(credit)
        alone.register(credit)
        rounds = [(await ten_calls(shared), await ten_calls(alone), ten_commits()) for _ in range(ROUNDS // 10)]
    with_store, without, bare = (statistics.median(times) * 1e6 for times in zip(*rounds, strict=True))
    claim = with_store - without
    print(f"{label}: a claim {claim:.0f} µs, a bare commit {bare:.0f} µs, ratio {claim / bare:.2f}")


def measure(label, target, bare_commit):
    with open_store(target) as store:
        hold = store.hold("s", "lone", create=True)
        # In turns, so that both meet the same noise.
        pairs = [(seconds(hold.append, [ENTRY]), seconds(bare_commit)) for _ in range(ROUNDS)]
        lone, bare = (statistics.median(times) * 1e6 for times in zip(*pairs, strict=True))
        print(f"{label}: a lone append {lone:.0f} µs, a bare commit {bare:.0f} µs, ratio {lone / bare:.2f}")
        asyncio.run(measure_claim(label, store, bare_commit))

        def write(hold):
            for _ in range(200):
                hold.append([ENTRY])

        holds = [store.hold("s", f"thread {number}", create=True) for number in range(THREADS)]
        with concurrent.futures.ThreadPoolExecutor(THREADS) as threads:
            each = seconds(lambda: list(threads.map(write, holds))) / (200 * THREADS) * 1e6
        print(f"{label}: from {THREADS} threads {each:.0f} µs for each append, ratio {each / bare:.2f}")

        def visit(number):
            store.hold("s", str(number), create=True).release()

        each = statistics.median(seconds(visit, -number) for number in range(1, 301)) * 1e6
        print(f"{label}: to hold and release {each:.0f} µs, ratio {each / bare:.2f}")
        tracemalloc.start()
        for number in range(RELEASED):
            visit(number)
        gc.collect()
        print(f"{label}: {RELEASED} released runs keep {tracemalloc.get_traced_memory()[0] / 1000:.0f} kB")
        tracemalloc.stop()


def main():
    with tempfile.TemporaryDirectory() as folder:
        bare = sqlite3.connect(f"{folder}/bare.db", isolation_level=None)
        with contextlib.closing(bare):
            bare.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE bare (data BLOB)")
            measure("SQLite", f"{folder}/runs.db", lambda: bare.execute("INSERT INTO bare VALUES (?)", [ENTRY]))
    if why_unavailable():
        print(why_unavailable())
        return

    import psycopg

    with PostgresServer() as server, psycopg.connect(server.url(), autocommit=True) as bare:
        bare.execute("CREATE TABLE bare (data bytea)")
        measure("PostgreSQL", server.url(), lambda: bare.execute("INSERT INTO bare VALUES (%s)", [ENTRY]))


if __name__ == "__main__":
    main()
