"""Kill a service at random moments while it works through durable runs, and check every effect afterwards.

    python -m benchmarks.durable_soak --kills 150 [STORE ...]

With no store named, it uses a new SQLite file and a private PostgreSQL server. Runs are batches, programs and
sub-agents in turn, and the service is on asyncio and Trio in turn. Every third payment is a job that its call waits
for. The service answers an unknown outcome as a careful person would: by looking whether the effect is there.
"""

import argparse
import collections
import contextlib
import json
import os
import pathlib
import random
import signal
import tempfile
import time
import traceback

import anyio
from tests.postgres_server import PostgresServer

import dsh_sched
from dsh_sched import Ask, Claims, Resolve, ToolCall, ToolRunContext, Wait, aio, tool
from dsh_sched.store import open_store

_HAS_IT_ENDED = os.WEXITED | os.WNOHANG | os.WNOWAIT
CALLS = 12
PROGRAM = f"""
async def one(n):
    await asyncio.sleep(random.random() / 200)
    try:
        return await tools.pay(run=RUN, n=n)
    except ToolCallError:
        return None
half = await asyncio.gather(*map(one, range({CALLS} // 2)))
return half + [await one(n) for n in range({CALLS} // 2, {CALLS})]
"""


def is_refused(n):
    return n % 4 == 3


def calls_of(run):
    if run % 3 == 2:
        return [ToolCall("d", "delegate", {"run": run, "first": 0})]
    if run % 3:
        return [ToolCall("p", "run_code", {"description": "Pay", "code": f"import random\nRUN = {run}{PROGRAM}"})]
    return [ToolCall(f"c{n}", "pay", {"run": run, "n": n}) for n in range(CALLS)]


def read_effects(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


async def serve(opener, target, effects, more, ready):
    @tool(claims=lambda args: Claims(writes=[f"account/{args['n'] % 5}"]))
    async def pay(run: int, n: int, ctx: ToolRunContext) -> int:
        await anyio.sleep(random.random() / 500)
        with effects.open("a") as file:
            file.write(json.dumps([run, n, ctx.idempotency_key]) + "\n")
        await anyio.sleep(random.random() / 500)
        if n % 3 == 2:
            raise Wait("the payment is on its way")
        return n

    def plan(run, first):
        token = os.urandom(8).hex()
        with effects.with_suffix(".steps").open("a") as file:
            file.write(json.dumps([run, first, token]) + "\n")
        return token

    @tool(resumable=True)
    async def delegate(run: int, first: int, ctx: ToolRunContext) -> list[int | None]:
        """Make half of the payments, and leave the other half to a sub-agent of its own."""
        token = await ctx.step("plan", lambda: plan(run, first))
        steps = [step for step in read_effects(effects.with_suffix(".steps")) if step[:2] == [run, first]]
        assert steps[-1][2] == token, "a recorded step ran again"
        calls = [ToolCall("", "pay", {"run": run, "n": n}) for n in range(first, first + CALLS // 2)]
        values = [result.value for result in (await ctx.scope.run_batch(calls, parent=ctx.token)).results]
        if not first:
            below = ToolCall("", "delegate", {"run": run, "first": CALLS // 2})
            values += (await ctx.scope.execute(below, parent=ctx.token)).value
        return values

    async def ask_of_odd_ones(execution, next):
        return Ask() if execution.arguments.get("n", 0) % 2 else await next()

    def answer(pending):
        run, n = pending.arguments["run"], pending.arguments["n"]
        if pending.kind == "approval":
            return "rejected" if is_refused(n) else "allowed-once"
        return Resolve(n) if any(effect[:2] == [run, n] for effect in read_effects(effects)) else "retry"

    async with opener(mode="both", store=target) as runtime:
        runtime.register(pay)
        runtime.register(delegate)
        runtime.on("tools/pre-execute", ask_of_odd_ones)
        await runtime.execute(ToolCall("", "run_code", {"description": "Warm up", "code": "return 1"}))
        run = max(0, len(await runtime.runs()) - 1)
        os.write(ready, b".")
        while True:
            batch = await runtime.run_batch(calls_of(run), run_id=str(run))
            while batch.suspended:
                answers = {pending.id: answer(pending) for pending in batch.pending}
                if run % 2:
                    while answers:
                        await runtime.answer(*answers.popitem(), by="soak")
                batch = await runtime.resume(str(run), answers)
            values = [result.value for result in batch.results]
            if run % 3:
                values = values[0]["result"] if run % 3 == 1 else values[0]
            assert values == [None if is_refused(n) else n for n in range(CALLS)], batch.results
            run += 1
            if not more:
                return


def start_service(number, target, effects, more):
    """Returns its process id, once it is about to work."""
    reading, writing = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            opener, loop = (dsh_sched.open_runtime, "trio") if number % 2 else (aio.open_runtime, "asyncio")
            anyio.run(serve, opener, target, effects, more, writing, backend=loop)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    os.close(writing)
    os.read(reading, 1)
    os.close(reading)
    return pid


def wait_for_work(pid, effects, rng):
    """Until a random number of effects have been made, so that a slow machine gets as far as a quick one."""
    wanted = effects.read_bytes().count(b"\n") + rng.randrange(CALLS // 2)
    while effects.read_bytes().count(b"\n") < wanted and not os.waitid(os.P_PID, pid, _HAS_IT_ENDED):
        time.sleep(0.002)
    time.sleep(rng.random() / 50)


def recorded_starts(target):
    """The idempotency key of every start in the store, and how many outcomes were ever in doubt."""
    keys, doubts = set(), 0
    with open_store(target) as store:
        (scope,) = store.scopes()
        runs = store.summaries(scope)
        for run in runs:
            hold = store.hold(scope, run.name, create=False)
            header, *entries = map(json.loads, b"\n".join(hold.entries).splitlines())
            hold.release()
            starts = {entry["id"]: entry["key"] for entry in entries if entry["type"] == "started"}
            keys |= {f"{header['nonce']}-{key}" for key in starts.values()}
            doubts += sum(entry["type"] == "answer" and entry["id"] in starts for entry in entries)
    return len(runs), keys, doubts


def soak(target, effects, kills, rng):
    effects.touch()
    for number in range(kills):
        pid = start_service(number, target, effects, more=True)
        wait_for_work(pid, effects, rng)
        os.kill(pid, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL, "the service failed"
    assert os.waitpid(start_service(0, target, effects, more=False), 0)[1] == 0, "the service failed"

    runs, started, doubts = recorded_starts(target)
    made = read_effects(effects)
    wanted = [(run, n) for run in range(runs) for n in range(CALLS) if not is_refused(n)]
    assert collections.Counter((run, n) for run, n, _ in made) == collections.Counter(wanted), "effects are wrong"
    assert {key for _, _, key in made} <= started, "an effect has no start on record"
    return f"{kills} kills, {runs} runs, {len(made)} effects, each once and on record; {doubts} outcomes were unknown"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", nargs="*")
    parser.add_argument("--kills", type=int, default=150, help="for each store")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        targets = options.stores
        if not targets:
            targets = [f"{folder}/runs.db", stack.enter_context(PostgresServer()).new_url()]
        for number, target in enumerate(targets):
            report = soak(target, pathlib.Path(folder, f"effects-{number}"), options.kills, random.Random(options.seed))
            print(f"{'PostgreSQL' if '://' in target else 'SQLite'}: {report}", flush=True)


if __name__ == "__main__":
    main()
