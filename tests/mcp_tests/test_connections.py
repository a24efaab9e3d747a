"""Cancellation, servers that die or hang, and the end of a mount."""

import asyncio
import http.server
import json
import os
import signal
import socket
import sys
import threading

import attrs
import pytest
import trio

from dsh_sched import AbortSignal, ToolCall, aio, open_runtime
from dsh_sched.mcp import ServerConfig, mount
from mcp_tests.rig import SDK_STREAMS, call, code_of, is_alive, odd_server, spec, until

pytestmark = SDK_STREAMS
direct = pytest.mark.parametrize("remote", ["stdio-2026-direct"], indirect=True)
HEALTHY = odd_server({"tools/list": {"tools": [spec("t")]}, "tools/call": {"content": []}})


async def test_a_cancelled_call_is_cancelled_on_the_server_and_the_next_one_works(remote):
    async with remote.mounted() as scope, scope.open_batch() as batch:
        abort = AbortSignal()
        handle = batch.submit(ToolCall("", "s__act", {"do": "wait"}), signal=abort)
        await until(lambda: remote.events("call"))
        abort.abort()
        assert code_of(await handle.result()) == "ABORTED"
        await until(lambda: remote.events("cancelled"))
        assert not (await call(scope, "s__act")).is_error
    assert len(remote.events("started")) == 1


async def test_a_server_that_dies_fails_its_own_call_once_and_is_reconnected(remote):
    async with remote.mounted(parallel=True) as scope, mount(scope, {"other": HEALTHY}):
        batch = await scope.run_batch([ToolCall("", "s__act", {"do": "die"}), ToolCall("", "other__t")])
        assert [code_of(result) for result in batch.results] == ["MCP_CONNECTION_LOST", None]
        if remote.transport == "http":
            assert code_of(await call(scope, "s__act")) == "MCP_UNAVAILABLE"
        remote.offer(spec("act"), spec("new"))
        await remote.start()
        batch = await scope.run_batch([ToolCall("", "s__act") for _ in range(5)])
        assert [code_of(result) for result in batch.results] == [None] * 5
        await until(lambda: scope.get("s__new"))
    assert [event["arguments"] for event in remote.events("call")] == [{"do": "die"}] + [{}] * 5
    assert len(remote.events("started")) == 2


@pytest.mark.parametrize("remote", ["stdio-2025", "http-2025", "http-2026"], indirect=True)
async def test_a_server_that_dies_between_calls_costs_no_call(remote):
    async with remote.mounted() as scope:
        pid = remote.events("started")[0]["pid"]
        os.kill(pid, signal.SIGKILL)
        await remote.start()
        await trio.sleep(1.1)  # Past the time for which a 2025 HTTP session is trusted without a ping.
        assert not (await call(scope, "s__act")).is_error
    assert [event["pid"] != pid for event in remote.events("call")] == [True]


@pytest.mark.parametrize("remote", ["stdio-2025", "stdio-2026"], indirect=True)
async def test_a_hung_server_times_out_and_is_replaced(remote):
    async with remote.mounted(timeout_ms=1500) as scope:
        assert code_of(await call(scope, "s__act", do="hang")) == "TOOL_TIMEOUT"
        assert not (await call(scope, "s__act")).is_error
        first, second = remote.events("call")
        await until(lambda: not is_alive(first["pid"]))
        assert is_alive(second["pid"])


async def test_each_server_that_is_down_is_reported_with_its_cause_and_spoils_nothing(home):
    class Refuser(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_error(401)

    with socket.socket() as unheard, http.server.HTTPServer(("127.0.0.1", 0), Refuser) as refuser:
        unheard.bind(("127.0.0.1", 0))
        threading.Thread(target=refuser.serve_forever, args=(0.01,), daemon=True).start()
        servers = {
            "missing": ServerConfig(command="no-such-program --stdio"),
            "exits": ServerConfig(command=sys.executable, args=["-c", "pass"]),
            "silent": ServerConfig(command=sys.executable, args=["-c", "open(0).read()"], connect_timeout_ms=200),
            "unheard": ServerConfig(url=f"http://127.0.0.1:{unheard.getsockname()[1]}/?key=secret"),
            "refuser": ServerConfig(url=f"http://127.0.0.1:{refuser.server_port}/?key=secret"),
            "healthy": HEALTHY,
        }
        async with open_runtime() as scope, mount(scope, servers) as problems:
            assert not (await call(scope, "healthy__t")).is_error
        refuser.shutdown()
    causes = ["its arguments go in 'args'", "exited", "within 200 ms", "ConnectError", "dsh-sched login"]
    for name, cause, problem in zip(list(servers)[:-1], causes, problems, strict=True):
        assert repr(name) in problem and cause in problem and "secret" not in problem


async def test_a_server_that_was_down_at_first_joins_when_it_comes_up(tmp_path):
    servers = {"s": attrs.evolve(HEALTHY, cwd=str(tmp_path / "later"))}
    async with open_runtime() as scope, mount(scope, servers) as problems:
        assert "unavailable" in problems[0] and scope.schemas() == []
        (tmp_path / "later").mkdir()
        await until(lambda: scope.get("s__t"))


@direct
async def test_a_process_gets_its_own_variables_and_folder_but_not_the_hosts_secrets(remote, monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "1")
    async with remote.mounted(env={"TOKEN": "t"}, cwd=str(remote.folder)) as scope:
        seen = json.loads((await call(scope, "s__act", do="look-around")).value)["arguments"]
    assert seen["cwd"] == str(remote.folder.resolve())
    assert seen["env"]["TOKEN"] == "t" and "HOST_SECRET" not in seen["env"]


@pytest.mark.parametrize("remote", ["http-2026", "sse-2025"], indirect=True)
async def test_headers_reach_the_server(remote):
    async with remote.mounted(headers={"Authorization": "Bearer t"}) as scope:
        await call(scope, "s__act")
    assert remote.events("call")[0]["headers"]["authorization"] == "Bearer t"


@direct
async def test_an_exception_leaves_the_mount_as_itself_with_no_tool_process_or_call_left(remote):
    async with open_runtime() as scope, scope.open_batch() as batch:
        with pytest.raises(KeyError):
            async with mount(scope, {"s": remote.config()}):
                handle = batch.submit(ToolCall("", "s__act", {"do": "wait"}))
                (event,) = await until(lambda: remote.events("call"))
                raise KeyError
        assert scope.schemas() == [] and not is_alive(event["pid"])
        assert code_of(await handle.result()) == "MCP_CONNECTION_LOST"


@pytest.mark.parametrize("remote", ["stdio-2026-direct", "http-2025", "http-2026"], indirect=True)
def test_a_mount_works_under_asyncio_and_cleans_up_when_its_task_is_cancelled(remote):
    async def use(done):
        async with aio.open_runtime() as scope, mount(scope, {"s": remote.config()}):
            waiting = asyncio.create_task(call(scope, "s__act", do="wait"))
            await until(lambda: remote.events("call"))
            waiting.cancel()
            await until(lambda: remote.events("cancelled"))
            remote.offer(spec("act"), spec("new"))
            await call(scope, "s__act", do="announce")
            await until(lambda: scope.get("s__new"))
            done.set_result(await call(scope, "s__new", n=1))
            await asyncio.Event().wait()

    async def main():
        await remote.start()
        done = asyncio.get_running_loop().create_future()
        task = asyncio.create_task(use(done))
        await asyncio.wait([task, done], return_when=asyncio.FIRST_COMPLETED)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert json.loads(done.result().value) == {"name": "new", "arguments": {"n": 1}}
        assert is_alive(remote.events("started")[0]["pid"]) == (remote.transport == "http")

    asyncio.run(main())


@direct
async def test_a_server_is_not_started_by_a_process_that_runs_under_it(remote, monkeypatch):
    async with remote.mounted() as scope:
        inherited = json.loads((await call(scope, "s__act", do="look-around")).value)["arguments"]["env"]
    for name, value in inherited.items():
        monkeypatch.setenv(name, value)
    async with open_runtime() as scope, mount(scope, {"s": remote.config(), "other": HEALTHY}) as problems:
        (problem,) = problems
    assert "copies of itself" in problem and len(remote.events("started")) == 1


@pytest.mark.parametrize("remote", ["stdio-2026"], indirect=True)
async def test_legacy_opens_with_the_handshake(remote):
    async with remote.mounted(legacy=True) as scope:
        await call(scope, "s__act")
    assert remote.events("call")[0]["protocol"].startswith("2025")
