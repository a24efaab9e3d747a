"""Puts the example service under load, with random Stops, and checks its promises from the outside.

    python -m benchmarks.service_load --conversations 200 --workers 2 --seed 1

The service runs under uvicorn and uvloop, on loopback. All conversations run at once, on three accounts. The
evidence is each conversation's history, each worker's event log and spans, and the ledger. It exits with 1 on a
violation. The seed fixes the messages and the delays, but not how the workers interleave.
"""

import argparse
import asyncio
import collections
import contextlib
import dataclasses
import json
import os
import random
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
from examples.service.tools import CARRIER_LIMIT

from dsh_sched.log import read_log

ROOT = Path(__file__).resolve().parent.parent
ACCOUNTS = ["ada", "bob", "cy"]
EXPECTED = {"ok", "ABORTED", "ABORTED_BEFORE_DISPATCH", "TOOL_TIMEOUT"}  # A starved worker times its calls out.


def traced_app():
    """The example as it is, with each worker's spans in a file."""
    from examples.service.app import app
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

    def line(span):
        events = [(event.name, event.timestamp) for event in span.events]
        return json.dumps({"uid": span.attributes.get("dsh_sched.call.uid"), "events": events}) + "\n"

    file = Path(os.environ["DESK_DATA"], f"spans-{os.getpid()}.jsonl").open("w")  # noqa: SIM115
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(out=file, formatter=line)))
    trace.set_tracer_provider(provider)
    return app


@contextlib.contextmanager
def serving(folder, workers=1, port=0, **variables):
    """Yields the service's address and its process, once every worker is up."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("DESK_", "OTEL_"))}
    with (
        socket.create_server(("127.0.0.1", port), backlog=2048) as listener,
        open(folder / "server.txt", "w") as output,
    ):
        command = [sys.executable, "-m", "uvicorn", "--factory", "benchmarks.service_load:traced_app"]
        command += ["--fd", str(listener.fileno()), "--workers", str(workers), "--loop", "uvloop", "--no-access-log"]
        command += ["--timeout-worker-healthcheck", "120"]
        server = subprocess.Popen(
            command,
            cwd=ROOT,
            env={**environment, "DESK_DATA": str(folder), **variables},
            stdout=output,
            stderr=output,
            pass_fds=[listener.fileno()],
        )
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        deadline = time.monotonic() + 120
        while (folder / "server.txt").read_text().count("startup complete") < workers:
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the service did not start:\n{(folder / 'server.txt').read_text()}")
            time.sleep(0.05)
        yield url, server
    finally:
        server.terminate()
        server.wait()


async def converse(client, rng, turns):
    """Gives the state in which one conversation ends."""
    created = await client.post("/conversations", json={"shop": "acme", "clerk": "load"})
    path, state = "/conversations/" + created.json()["id"], {"history": []}
    for _ in range(turns):
        commands = [f"credit {rng.choice(ACCOUNTS)} {rng.randint(1, 100)}" for _ in range(2)]
        parcels = " ".join(map(str, rng.sample(range(100, 1000), rng.randint(1, 3))))
        commands += [rng.choice([f"track {parcels}", f"balance {rng.choice(ACCOUNTS)}", "total ada bob"])]
        rng.shuffle(commands)
        message = {"text": ", ".join(commands)}
        (await client.put(f"{path}/messages/{len(state['history'])}", json=message)).raise_for_status()
        if rng.random() < 0.4:
            await asyncio.sleep(rng.choice([0.05, 0.5, 2]) * rng.random())
            (await client.post(f"{path}/stop")).raise_for_status()
        async with asyncio.timeout(600):
            while not (state := (await client.get(path)).json())["is_answered"]:
                await asyncio.sleep(1)
    return state


async def drive(url, conversations, turns, seed):
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)  # So that a Stop may reach any worker.
    async with httpx.AsyncClient(base_url=url, timeout=300, limits=limits, trust_env=False) as client:
        return await asyncio.gather(
            *(converse(client, random.Random(f"{seed} {n}"), turns) for n in range(conversations))
        )


@dataclasses.dataclass
class Call:
    worker: str = ""
    name: str = ""
    arguments: dict = dataclasses.field(default_factory=dict)
    logged: list = dataclasses.field(default_factory=list)  # The code of each result.
    spans: int = 0
    attempts: list = dataclasses.field(default_factory=list)  # When each body started and ended.


def read_calls(folder):
    calls = collections.defaultdict(Call)
    for path in folder.glob("calls-*.jsonl"):
        for event in read_log(path):
            data = event["data"]
            if event["type"] in ("tool/call", "tool/ptc-dispatch-start"):
                calls[data["uid"]].name, calls[data["uid"]].arguments = data["name"], data["arguments"]
            elif event["type"] in ("tool/result", "tool/ptc-dispatch"):
                calls[data["uid"]].logged.append(code_of(data))
    for path in folder.glob("spans-*.jsonl"):
        for span in map(json.loads, path.read_text().splitlines()):
            if span["uid"] is not None:
                call = calls[span["uid"]]
                times = [at for name, at in span["events"] if name in ("dsh_sched.started", "dsh_sched.ended")]
                call.worker, call.attempts = path.stem, list(zip(times[::2], times[1::2], strict=True))
                call.spans += 1
    return calls


def code_of(result):
    return result.get("error", {}).get("code", "error") if result["isError"] else "ok"


def most_at_once(calls, name, key=lambda call: 0):
    """The most bodies of one tool, and with one ``key``, that ran at any moment."""
    changes = sorted(
        (at, change, key(call))
        for call in calls.values()
        if call.name == name
        for attempt in call.attempts
        for at, change in zip(attempt, (1, -1), strict=True)
    )
    running, most = collections.Counter(), 0
    for _, change, group in changes:
        running[group] += change
        most = max(most, running[group])
    return most


def read_balances(folder):
    with contextlib.closing(sqlite3.connect(folder / "desk.db")) as database:
        return dict(database.execute("SELECT account, balance FROM ledger ORDER BY line"))


def credits_reported(states):
    """The arguments of each credit that a history says was given."""
    for history in (state["history"] for state in states):
        results = {message.get("tool_call_id"): message["content"] for message in history}
        for call in (call for message in history for call in message.get("tool_calls", ())):
            if call["function"]["name"] == "credit" and results[call["id"]].isdigit():
                yield json.loads(call["function"]["arguments"])


def violations(calls, balances, states):
    for uid, call in calls.items():
        # A sub-call that its program never started has a span, and no entry in the log.
        logged = call.logged or ["ABORTED_BEFORE_DISPATCH"] * (not call.arguments)
        if call.spans != 1 or len(logged) != 1 or logged[0] not in EXPECTED:
            yield f"call {uid} has not one span and one expected result: {call}"
    for account in ACCOUNTS:
        reported = sum(given["amount"] for given in credits_reported(states) if given["account"] == account)
        if reported != balances.get(account, 0):
            yield f"{account} was told of {reported} in credit, and has {balances.get(account, 0)}"
    if most_at_once(calls, "credit", lambda call: call.arguments["account"]) > 1:
        yield "two updates of one account overlapped"
    if most_at_once(calls, "track") > CARRIER_LIMIT:
        yield "the limit was passed"


def measure(folder, conversations, workers, turns, seed):
    with serving(folder, workers) as (url, _):
        states = asyncio.run(drive(url, conversations, turns, seed))
    return read_calls(folder), read_balances(folder), states


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for flag, default in {"--conversations": 200, "--workers": 2, "--turns": 3, "--seed": 1}.items():
        parser.add_argument(flag, type=int, default=default)
    with tempfile.TemporaryDirectory() as folder:
        calls, balances, states = measure(Path(folder), **vars(parser.parse_args()))
    stopped = sum(message["content"] == "Stopped." for state in states for message in state["history"])
    print(f"{len(states)} conversations, {stopped} turns stopped, {len(calls)} calls")
    print("by worker:", sorted(collections.Counter(call.worker for call in calls.values()).values()))
    print("results:", dict(collections.Counter(code for call in calls.values() for code in call.logged)))
    print("most at once under the limit:", most_at_once(calls, "track"))
    found = list(violations(calls, balances, states))
    print(*found[:20], f"{len(found)} violations", sep="\n")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
