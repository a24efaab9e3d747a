"""Tools and shorthands for the log's tests."""

import contextlib
import json
import subprocess
from pathlib import Path

import trio
import trio.testing

import warm
from dsh_sched import Ask, Claims, Deny, ToolCall, ToolError, ToolRunContext, open_runtime, tool
from dsh_sched.log import FileLog

ROOT = Path(__file__).parents[2]
VERSION_1 = Path(__file__).with_name("version-1.jsonl")
RESUMED_1 = Path(__file__).with_name("resumed-1")  # One run through four workers of 0.1.0. The third one crashed.
STARTS = ("tool/call", "tool/ptc-dispatch-start")
RESULTS = ("tool/result", "tool/ptc-dispatch")


@tool(is_concurrency_safe=True)
async def echo(text: str = "", seconds: float = 0) -> str:
    """Wait, and give the text back."""
    await trio.sleep(seconds)
    return text


@tool
async def alone(seconds: float = 0) -> str:
    """Run as a barrier."""
    await trio.sleep(seconds)
    return "done"


@tool(claims=lambda args: Claims(writes=[args["name"]]))
async def edit(name: str) -> str:
    """Write to a resource for a second."""
    await trio.sleep(1)
    return "edited"


@tool(is_concurrency_safe=True)
async def gated(answer: str) -> str:
    """Needs approval, which takes two seconds and gives this answer."""
    await trio.sleep(1)
    return "passed"


@tool
async def fail() -> str:
    """Fail with a code."""
    raise ToolError("it broke", code="BROKEN", reason="for the user", meta={"tries": 1})


@tool(is_concurrency_safe=True)
async def compose(calls: list[dict], ctx: ToolRunContext) -> int:
    """Run nested calls."""
    nested = [ToolCall(call["id"], call["name"], call.get("arguments", {})) for call in calls]
    return len((await ctx.scope.run_batch(nested, parent=ctx.token)).results)


async def _policy(execution, next):
    if execution.name == "gated":
        return Ask("it matters")
    if execution.call_id == "denied":
        await trio.sleep(3)
        return Deny("no")
    return await next()


async def _approve(request):
    await trio.sleep(2)
    return request.execution.arguments["answer"]


@contextlib.asynccontextmanager
async def open_agent(log, **options):
    async with open_runtime(log=log, **options) as runtime:
        for definition in (echo, alone, edit, gated, fail, compose):
            runtime.register(definition)
        runtime.on("tools/pre-execute", _policy)
        yield runtime.agent("main", approver=_approve)


def run(log, *batches, **options):
    """Run the batches on a virtual clock, with an hour between them."""

    async def main():
        async with open_agent(log, **options) as agent:
            for calls in batches:
                await agent.run_batch(calls)
                await trio.sleep(3600)

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))


def call(call_id, name="echo", /, **arguments):
    return ToolCall(call_id, name, arguments)


def program(code, call_id="p"):
    return call(call_id, "run_code", description="A program", code=code)


def id_of(event):
    return event["data"].get("subCallId") or event["data"].get("callId")


def outline(events):
    return [(event["type"], id_of(event)) for event in events]


def outcomes(events):
    """The id of each answered call, and its error code or "ok"."""
    return [
        (id_of(event), event["data"].get("error", {"code": "error"})["code"] if event["data"]["isError"] else "ok")
        for event in events
        if event["type"] in RESULTS
    ]


def assert_balanced(events):
    opened = {c["uid"] for event in events if event["type"] == "tool/requested" for c in event["data"]["calls"]}
    opened |= {event["data"]["uid"] for event in events if event["type"] in STARTS}
    assert sorted(event["data"]["uid"] for event in events if event["type"] in RESULTS) == sorted(opened)


def crash_after(path, kind, call_id):
    """Cut the log after the first such event, in the middle of the next line."""
    lines = path.read_bytes().splitlines(keepends=True)
    kept = outline(map(json.loads, lines[1:])).index((kind, call_id)) + 2
    path.write_bytes(b"".join(lines[:kept]) + lines[kept][:25])


def write_suspended_run(path, *, names_items=False):
    """Call a is deferred and b waits behind it. A day later both run. The log is 0.1.0's, unless it names items."""

    def start(time, name, uid):
        return time, "tool/call", {"callId": name, "name": "pay", "uid": uid, "arguments": {}, "mode": "exclusive"}

    def end(time, name, uid, text, **more):
        content = [{"type": "text", "text": text}]
        return (
            time,
            "tool/result",
            {"callId": name, "name": "pay", "uid": uid, "isError": False, "content": content, **more},
        )

    def requested(time, *uids, **more):
        calls = [{"callId": name, "name": "pay", "uid": uid} for name, uid in zip("ab", uids, strict=True)]
        return time, "tool/requested", {"calls": calls, "runId": "chat-7", **more}

    suspended = {"isError": True, "error": {"name": "SuspendedError", "code": "SUSPENDED"}}
    first = [
        requested(0, "x-2", "x-3"),
        start(0, "a", "x-2"),
        (0, "approval/asked", {"uid": "x-2"}),
        (1, "approval/decided", {"uid": "x-2", "outcome": "deferred"}),
        end(3, "a", "x-2", "suspended", **suspended),
        start(3, "b", "x-3"),
        end(3, "b", "x-3", "suspended", **suspended),
    ]
    second = [
        requested(86_400, "y-2", "y-3", resumed=True),
        start(86_400, "a", "y-2"),
        (86_400, "approval/decided", {"uid": "y-2", "outcome": "allowed-once"}),
        end(86_401, "a", "y-2", "paid", startedAt=86_400, endedAt=86_401),
        start(86_401, "b", "y-3"),
        end(86_403, "b", "y-3", "paid", startedAt=86_401, endedAt=86_403),
    ]
    agent = {"agent": "clerk"}
    if names_items:
        agent["path"], item = ["acme", "clerk"], {"pendingId": "p-1", "kind": "approval", "askedAt": 1}
        first.insert(4, (1, "pending/opened", {"uid": "x-2", **item}))
        answer = {"answer": "allowed-once", "by": "<b>kim</b>", "answeredAt": 110}
        second.insert(2, (86_400, "pending/answered", {"uid": "y-2", **item, **answer}))
    with FileLog(path) as log:
        for batch, events in (("x-1", first), ("y-1", second)):
            for time, kind, data in events:
                log.append({"seq": 0, "time": time, "type": kind, "data": {**data, "batch": batch, **agent}})


async def write_delegation(path):
    """Two sub-agents' calls under one tool."""

    @tool
    async def delegate(ctx: ToolRunContext) -> None:
        """Hand a call to each of two agents."""
        for name in ("reader", "writer"):
            await ctx.scope.agent(name).execute(call("c1", seconds=1), parent=ctx.token)

    async with open_agent(path) as agent:
        agent.register(delegate)
        await agent.execute(call("a", "delegate"))


def python(*arguments, **options):
    return subprocess.run([*warm.python(), *map(str, arguments)], capture_output=True, encoding="utf-8", **options)
