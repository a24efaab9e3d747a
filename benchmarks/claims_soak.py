"""Workers update shared records under claims and a limit, while they are killed and stopped at random.

    python -m benchmarks.claims_soak [--updates 10000] [sqlite] [postgres] [pooler] [none]

An update reads a record's file, waits, and writes it back with its own id added. Afterwards every update that reported
success must be in its record, and the bodies that ran at once must never have passed the limit. A stop may outlast the
lease, but through a pooler only with ``--long-stops``, since nothing there shows that a stopped worker lives.
``none`` runs with no store, to show that the checks can fail.
"""

import argparse
import collections
import contextlib
import itertools
import multiprocessing
import os
import pathlib
import random
import signal
import sys
import tempfile
import time

import anyio
from tests.postgres_server import Pooler, PostgresServer

import dsh_sched
from dsh_sched import Claims, ToolCall, aio, policies, tool
from dsh_sched.store import open_store

WORKERS = 4
CONVERSATIONS = 6
RECORDS = 20
LIMIT = 8
LEASE = 3.0


def note(folder, *words):
    """The lines of all processes are in the order in which they happened."""
    with open(folder / "events", "a") as events:
        events.write(" ".join(map(str, words)) + "\n")


async def serve(opener, target, folder):
    pid, numbers = os.getpid(), itertools.count()

    @tool(claims=lambda arguments: Claims(writes=[f"records/{arguments['record']}"]))
    async def update(record: int, update_id: str) -> str:
        """Add an id to a record."""
        note(folder, "enter", pid)
        try:
            text = (folder / str(record)).read_text()
            await anyio.sleep(random.random() / 200)
            (folder / f"draft-{pid}").write_text(f"{text} {update_id}")
            os.replace(folder / f"draft-{pid}", folder / str(record))
        finally:
            note(folder, "leave", pid)
        return "updated"

    async def converse(agent):
        while True:
            arguments = {"record": random.randrange(RECORDS), "update_id": f"{pid}-{next(numbers)}"}
            result = await agent.execute(ToolCall("c", "update", arguments))
            if result.is_error:
                note(folder, "failed", result.error.info and result.error.info.code)
            else:
                note(folder, "succeeded", arguments["update_id"])

    with open_store(target, lease=LEASE) if target else contextlib.nullcontext() as store:
        async with opener(store=store) as runtime, anyio.create_task_group() as group:
            runtime.register(update)
            policies.limit(runtime, ["update"], concurrent=LIMIT)
            for number in range(CONVERSATIONS):
                group.start_soon(converse, runtime.agent("tenant").agent(f"chat-{pid}-{number}"))


def work(loop, target, folder):
    anyio.run(serve, dsh_sched.open_runtime if loop == "trio" else aio.open_runtime, target, folder, backend=loop)


def soak(label, target, updates, longest_stop):
    context, chance, faults = multiprocessing.get_context("fork"), random.Random(1), collections.Counter()
    with tempfile.TemporaryDirectory() as name:
        folder, began = pathlib.Path(name), time.monotonic()
        for file in ["events", *map(str, range(RECORDS))]:
            (folder / file).touch()

        def start(number):
            worker = context.Process(target=work, args=[("trio", "asyncio")[number % 2], target, folder])
            worker.start()
            return worker

        def succeeded():
            return (folder / "events").read_text().count("succeeded")

        workers = [start(number) for number in range(WORKERS)]
        try:
            while (done := succeeded()) < updates:
                deadline = time.monotonic() + 120
                while succeeded() < min(done + 200, updates):
                    if time.monotonic() > deadline or not all(worker.is_alive() for worker in workers):
                        sys.exit(f"{label}: a worker has ended, or the workers make no progress")
                    time.sleep(0.1)
                number = chance.randrange(WORKERS)
                if chance.random() < 0.5:
                    faults["kills"] += 1
                    workers[number].kill()
                    workers[number].join()
                    note(folder, "dead", workers[number].pid)
                    workers[number] = start(number)
                else:
                    seconds = chance.uniform(0, longest_stop)
                    faults.update({"stops": 1, "stops past the lease": int(seconds > LEASE)})
                    os.kill(workers[number].pid, signal.SIGSTOP)
                    time.sleep(seconds)
                    os.kill(workers[number].pid, signal.SIGCONT)
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
        return report(f"{label}, {time.monotonic() - began:.0f} s, {dict(faults)}", folder)


def report(label, folder):
    inside, failures, successes, most = collections.Counter(), collections.Counter(), set(), 0
    for kind, subject in map(str.split, (folder / "events").read_text().splitlines()):
        if kind == "succeeded":
            successes.add(subject)
        elif kind == "failed":
            failures[subject] += 1
        else:
            inside[subject] = 0 if kind == "dead" else inside[subject] + (1 if kind == "enter" else -1)
            most = max(most, inside.total())
    lost = successes.difference(*((folder / str(record)).read_text().split() for record in range(RECORDS)))
    print(f"{label}: {len(successes)} succeeded, {len(lost)} of them lost; at most {most} at once, of {LIMIT}")
    print(f"  failed: {dict(failures)}", flush=True)
    return not lost and most <= LIMIT


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", nargs="*", default=["sqlite", "postgres", "pooler"])
    parser.add_argument("--updates", type=int, default=10_000)
    parser.add_argument("--long-stops", action="store_true")
    args = parser.parse_args()
    passed = []
    for kind in args.stores:
        with contextlib.ExitStack() as stack:
            target = {"none": None, "sqlite": f"{stack.enter_context(tempfile.TemporaryDirectory())}/runs.db"}.get(kind)
            if kind in ("postgres", "pooler"):
                server = stack.enter_context(PostgresServer())
                target = stack.enter_context(Pooler(server, size=4)).url if kind == "pooler" else server.url()
            longest_stop = LEASE / 2 if kind in ("pooler", "none") and not args.long_stops else 2 * LEASE
            passed.append(soak(kind, target, args.updates, longest_stop))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
