"""Real server processes for tests, and ways to watch them."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import anyio
import pytest

import warm
from dsh_sched import ToolCall, open_runtime
from dsh_sched.mcp import ServerConfig, mount

HERE = Path(__file__).parent
PATIENT_MS = 120_000
WIRES = ["stdio-2025", "stdio-2026", "http-2025", "http-2026"]
# The SDK drops each HTTP event stream without closing its generators. Trio closes them, and warns.
SDK_STREAMS = pytest.mark.filterwarnings("ignore:Async generator 'http(x|core)2[.]:ResourceWarning")


def spec(name, properties=None, **more):
    return {"name": name, "inputSchema": {"type": "object", "properties": properties or {}}, **more}


def code_of(result):
    return result.error and result.error.info.code


def program(code):
    return {"description": "A test", "code": code}


async def call(scope, name, /, **arguments):
    return await scope.execute(ToolCall("", name, arguments))


async def until(condition):
    with anyio.fail_after(PATIENT_MS / 1000):
        while not (value := condition()):
            await anyio.sleep(0.01)
    return value


def json_lines(path):
    """Those that have been written whole."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def odd_server(answers):
    return ServerConfig(command=sys.executable, args=[str(HERE / "odd_server.py"), json.dumps(answers)])


class Remote:
    """One fixture server. Over HTTP the test starts it; over stdio `mount` does.

    It starts warm, unless its wire ends in ``-direct``, as a test of the process itself needs.
    """

    def __init__(self, folder, wire):
        self.folder = folder
        self.transport, self.era, *direct = wire.split("-")
        flags = [] if direct else warm.python(warm.MCP)[1:]
        self.args = [*flags, str(HERE / "fixture_server.py"), str(folder), self.transport, self.era]
        self.port = 0
        self._process = None
        self.offer(spec("act"))

    def offer(self, *tools):
        (self.folder / "new.json").write_text(json.dumps(tools))
        (self.folder / "new.json").replace(self.folder / "tools.json")

    def events(self, kind):
        return [event for event in json_lines(self.folder / "events.jsonl") if event["event"] == kind]

    async def start(self):
        if self.transport != "stdio":
            self.stop()
            before = len(self.events("started"))
            self._process = subprocess.Popen([sys.executable, *self.args, str(self.port)])
            self.port = (await until(lambda: self.events("started")[before:]))[0]["port"]

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            while any(is_alive(event["pid"]) for event in self.events("started")):
                time.sleep(0.01)

    def config(self, **options):
        if self.transport == "stdio":
            place = {"command": sys.executable, "args": self.args}
        else:
            place = {"url": f"http://127.0.0.1:{self.port}/mcp", "sse": self.transport == "sse"}
        return ServerConfig(**{"connect_timeout_ms": PATIENT_MS, **place, **options})

    @contextlib.asynccontextmanager
    async def mounted(self, mode="native", **options):
        """A runtime with this server as ``s``."""
        await self.start()
        async with open_runtime(mode=mode) as scope, mount(scope, {"s": self.config(**options)}) as self.problems:
            yield scope
