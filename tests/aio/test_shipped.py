"""The packages that ship with the runtime, on asyncio scopes."""

import asyncio
import os

import pytest

import warm
from aio.aio_support import call, codes, echo
from dsh_sched import mcp, policies, tool
from dsh_sched.aio import open_blocking_runtime, open_runtime
from dsh_sched.workspace import workspace_tools

pytestmark = pytest.mark.loops("asyncio", "uvloop")

SERVER = '''
from mcp.server import MCPServer

server = MCPServer("sums")

@server.tool()
def add(a: int, b: int) -> int:
    """Add."""
    return a + b

server.run()
'''


@pytest.fixture
def servers():
    command, *args = [*warm.python(warm.MCP), "-c", SERVER]
    return mcp.parse_servers({"sums": {"command": command, "args": args}})


async def test_workspace_tools_work_directly_and_from_a_program(tmp_path):
    async with open_runtime(mode="both") as runtime:
        for definition in workspace_tools(tmp_path, write=True, shell=True):
            runtime.register(definition)
        batch = await runtime.run_batch(
            [
                call("write_file", path="a.txt", content="needle\n"),
                call("grep", pattern="need"),
                call("shell", command="cat a.txt"),
                call("run_code", description="d", code="return await tools.read_file(path='a.txt')"),
            ]
        )
    assert codes(batch.results) == ["ok"] * 4
    assert ["needle" in result.text for result in batch.results[1:]] == [True] * 3


async def test_cancelling_a_shell_command_ends_its_process(tmp_path):
    os.mkfifo(tmp_path / "pid")
    async with open_runtime() as runtime:
        for definition in workspace_tools(tmp_path, shell=True):
            runtime.register(definition)
        task = asyncio.create_task(runtime.execute(call("shell", command="echo $$ > pid; exec sleep 100")))
        pid = int(await asyncio.to_thread((tmp_path / "pid").read_text))
        task.cancel()
        await asyncio.wait([task])
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


async def test_permissions_retry_and_spill_work_together(tmp_path):
    attempts = []

    @tool
    async def flaky() -> str:
        """Fail twice, then say a lot."""
        attempts.append(len(attempts))
        if len(attempts) < 3:
            raise ConnectionError("try again")
        return "x" * 100_000

    async def approver(request):
        return "allowed-once"

    async with open_runtime() as runtime:
        runtime.register(flaky)
        runtime.register(echo)
        policies.permissions(runtime, ask=["flaky"], deny=["echo"])
        policies.retry(runtime, ["flaky"], delay_ms=1)
        policies.spill(runtime, max_chars=5_000, directory=tmp_path)
        long, denied = (await runtime.agent("a", approver=approver).run_batch([call("flaky"), call("echo")])).results
        (stored,) = tmp_path.iterdir()
        page = await runtime.execute(call("read_spill", id=stored.stem, offset=99_990))
    assert (attempts, denied.is_error, len(long.value), page.value["text"]) == ([0, 1, 2], True, 100_000, "x" * 10)
    assert len(long.text) <= 5_000


async def test_an_mcp_server_mounts(servers):
    async with open_runtime() as runtime:
        async with mcp.mount(runtime, servers) as problems:
            assert (problems, (await runtime.execute(call("sums__add", a=1, b=2))).value) == ([], {"result": 3})
        assert runtime.schemas() == []


def test_an_mcp_server_mounts_in_the_blocking_form(servers):
    with open_blocking_runtime() as runtime, runtime.enter(mcp.mount, servers):
        assert runtime.execute(call("sums__add", a=1, b=2)).value == {"result": 3}
