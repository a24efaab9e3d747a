"""A Temporal worker in a process of its own, for tests and benchmarks. `WorkerProcess` starts one.

Its tools note what they do in a ledger, a file of JSON lines that outlives it. Each line is an event, the process id,
and the event's own facts.
"""

import asyncio
import functools
import json
import os
import pathlib
import random
import subprocess
import sys
from datetime import timedelta

from dsh_sched import Ask, Claims, ToolRunContext, tool
from dsh_sched.aio import open_runtime
from dsh_sched.store import RunFencedError, open_store

QUEUE = "tools"


class Ledger:
    def __init__(self, path):
        self.path = pathlib.Path(path)
        self.path.touch()

    def note(self, event, *facts):
        with self.path.open("a") as file:
            file.write(json.dumps([event, os.getpid(), *facts]) + "\n")

    def read(self, event):
        lines = self.path.read_text().split("\n")[:-1]
        return [json.loads(line)[1:] for line in lines if line.startswith(f'["{event}"')]


class WorkerProcess(subprocess.Popen):
    def __init__(self, server, store_url, ledger, *, lease):
        self._ledger = ledger
        settings = [server.address, server.namespace, store_url, str(ledger.path), lease]
        with open(ledger.path.with_suffix(".log"), "ab") as log:
            command = [sys.executable, "-X", "faulthandler", __file__]
            super().__init__(command, stdin=subprocess.PIPE, stdout=log, stderr=log)
        with self.stdin:
            self.stdin.write(json.dumps(settings).encode())

    def __exit__(self, *exc_info):
        self.kill()
        self.wait()

    def is_ready(self):
        log = self._ledger.path.with_suffix(".log")
        assert self.poll() is None, f"{log.read_text()[-20_000:]}\nthe worker ended with status {self.returncode}"
        return [self.pid] in self._ledger.read("ready")

    async def ready(self):
        while not self.is_ready():
            await asyncio.sleep(0.05)
        return self


def register_tools(runtime, ledger):
    @tool(claims=lambda args: Claims(writes=[f"account/{args['n'] % 3}"]))
    async def pay(run: int, n: int, ctx: ToolRunContext, ask: bool = False, then_signal: int = 0) -> int:
        await asyncio.sleep(random.random() / 10)
        ledger.note("effect", run, n, ctx.idempotency_key)
        if then_signal:
            os.kill(os.getpid(), then_signal)
        await asyncio.sleep(random.random() / 10)
        return n

    @tool(is_concurrency_safe=True)
    async def look_up(n: int) -> int:
        return n

    async def ask_if_marked(execution, next):
        return Ask() if execution.arguments.get("ask") else await next()

    async def note_entry_and_exit(execution, next):
        if execution.name != "pay":
            return await next()
        ledger.note("entered", execution.arguments["run"], execution.arguments["n"])
        try:
            return await next()
        finally:
            ledger.note("left", execution.arguments["run"], execution.arguments["n"])

    runtime.register(pay)
    runtime.register(look_up)
    runtime.on("tools/pre-execute", ask_if_marked)
    runtime.on("tools/execute", note_entry_and_exit)


def spy_on_commits(store, spy):
    """``spy(commit, entries, *details)`` is called in place of each commit to a run."""
    take = store.hold

    def hold(scope, name, *, create):
        taken = take(scope, name, create=create)
        if taken is not None:
            taken.commit = functools.partial(spy, taken.commit)
        return taken

    store.hold = hold


async def serve(address, namespace, store_url, ledger_path, lease):
    from temporalio.client import Client
    from temporalio.worker import PollerBehaviorSimpleMaximum, Worker

    from dsh_sched.integrations.temporal import batch_activity
    from temporal_workflows import Turn

    def note_fencing(commit, *arguments):
        try:
            commit(*arguments)
        except RunFencedError:
            ledger.note("fenced")
            raise

    ledger, parent = Ledger(ledger_path), os.getppid()
    with open_store(store_url, lease=lease) as store:
        spy_on_commits(store, note_fencing)
        async with open_runtime(mode="both", store=store) as runtime:
            register_tools(runtime, ledger)
            async with Worker(
                await Client.connect(address, namespace=namespace),
                task_queue=QUEUE,
                workflows=[Turn],
                activities=[batch_activity(runtime)],
                # Each poll that a frozen worker has open swallows a task, until that times out.
                activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
                workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(2),
                max_heartbeat_throttle_interval=timedelta(seconds=1),
                sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
            ):
                ledger.note("ready")
                while os.getppid() == parent:
                    await asyncio.sleep(1)


if __name__ == "__main__":
    asyncio.run(serve(*json.load(sys.stdin)))
