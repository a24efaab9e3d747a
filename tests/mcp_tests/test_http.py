"""Many calls and cancellations over HTTP, and servers of the older transport."""

import contextlib
import http.server
import json
import math
import threading

import anyio
import httpx2
import pytest

from dsh_sched import AbortSignal, ToolCall, aio, open_runtime
from dsh_sched.mcp import ServerConfig, mount
from mcp_tests.rig import PATIENT_MS, SDK_STREAMS, call, code_of, spec, until

pytestmark = SDK_STREAMS
MANY = 110  # The HTTP library's default is 100 connections.


async def abort_when_running(scope, count, count_running):
    abort = AbortSignal()
    async with scope.open_batch(signal=abort) as batch:
        for _ in range(count):
            batch.submit(ToolCall("", "s__act", {"do": "wait"}))
        await until(lambda: count_running() == count)
        abort.abort()
    assert {code_of(result) for result in batch.results} == {"ABORTED"}


@pytest.mark.parametrize("remote", ["http-2025", "http-2026", "sse-2025"], indirect=True)
async def test_every_one_of_many_calls_runs_and_is_cancelled_and_the_next_one_works(remote):
    await remote.start()
    async with open_runtime(max_parallel=MANY) as scope, mount(scope, {"s": remote.config(parallel=True)}):
        await abort_when_running(scope, MANY, lambda: len(remote.events("call")))
        await until(lambda: len(remote.events("cancelled")) == MANY)
        assert not (await call(scope, "s__act")).is_error


class Unanswering(http.server.BaseHTTPRequestHandler):
    """A 2025 server behind a redirect. It never answers a call, and accepts no cancellation until it has them all."""

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path == "/mcp":
            return self.begin(307, "location", "/mcp/")
        match message["method"]:
            case "initialize":
                info = {"name": "unanswering", "version": "1"}
                self.answer(message, {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": info})
            case "tools/list":
                self.answer(message, {"tools": [spec("act")]})
            case "tools/call":
                if message["id"] % 2:
                    self.begin(200, "content-type", "text/event-stream")
                self.server.running.add(message["id"])
                self.rfile.read()
                self.server.running.remove(message["id"])
            case "notifications/cancelled":
                self.server.all_cancelled.wait(PATIENT_MS / 1000)
                self.server.cancelled.add(message["params"]["requestId"])
                self.begin(202, "content-length", "0")
            case _:
                self.begin(202, "content-length", "0")

    def begin(self, status, *header):
        self.send_response_only(status)
        self.send_header(*header)
        self.end_headers()

    def answer(self, message, result):
        self.begin(200, "content-type", "application/json")
        self.wfile.write(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}).encode())


@contextlib.contextmanager
def unanswering_server(count):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Unanswering) as server:
        server.running, server.cancelled, server.all_cancelled = set(), set(), threading.Barrier(count)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("leaves_at_once", [False, True])
@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_cancellations_go_out_together_and_no_cancelled_call_keeps_its_socket(backend, leaves_at_once):
    async def main(server):
        config = ServerConfig(url=f"http://127.0.0.1:{server.server_port}/mcp", legacy=True, parallel=True)
        runtime = aio.open_runtime() if backend == "asyncio" else open_runtime()
        async with runtime as scope, mount(scope, {"s": config}):
            await abort_when_running(scope, 4, lambda: len(server.running))
            if not leaves_at_once:
                await until(lambda: not server.running)
        assert len(server.cancelled) == 4

    with unanswering_server(4) as server:
        anyio.run(main, server, backend=backend)


@pytest.mark.parametrize("remote", ["sse-2025"], indirect=True)
async def test_a_server_of_the_older_transport_needs_no_type_and_may_send_a_large_result(remote):
    async with remote.mounted(sse=False) as scope:
        assert remote.problems == []
        result = await call(scope, "s__act", words="x" * 2_000_000)
    assert len(json.loads(result.value)["arguments"]["words"]) == 2_000_000


@pytest.mark.parametrize("remote", ["http-2025"], indirect=True)
async def test_a_wrong_path_is_reported_with_its_status(remote):
    await remote.start()
    async with remote.mounted(url=f"http://127.0.0.1:{remote.port}/wrong"):
        (problem,) = remote.problems
    assert "HTTP 404" in problem


@pytest.mark.parametrize("remote", ["http-2025"], indirect=True)
async def test_calls_that_meet_a_forgotten_session_run_once_in_a_new_one(remote, monkeypatch):
    monkeypatch.setattr("dsh_sched.mcp._connection._SESSION_TRUSTED_SECONDS", math.inf)  # No probe finds it out first.
    async with remote.mounted(parallel=True) as scope:
        await call(scope, "s__act")
        session = remote.events("call")[0]["headers"]["mcp-session-id"]
        async with httpx2.AsyncClient() as http:
            (await http.delete(remote.config().url, headers={"mcp-session-id": session})).raise_for_status()
        batch = await scope.run_batch([ToolCall("", "s__act", {"n": n}) for n in range(3)])
    assert [code_of(result) for result in batch.results] == [None] * 3
    assert sorted(event["arguments"]["n"] for event in remote.events("call")[1:]) == [0, 1, 2]
