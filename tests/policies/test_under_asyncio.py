import asyncio
import re

from dsh_sched import ToolCall, ToolError, aio, tool
from dsh_sched.policies import permissions, retry, spill
from dsh_sched.workspace import workspace_tools


def test_the_policies_and_workspace_tools_work_under_asyncio(tmp_path):
    trace = []

    @tool
    async def flaky() -> str:
        trace.append("ran")
        if trace.count("ran") == 1:
            raise ToolError("busy")
        return "x" * 2_000

    async def approver(request):
        trace.append("asked")
        return "allowed-once"

    async def main():
        async with aio.open_runtime() as runtime:
            for definition in (flaky, *workspace_tools(tmp_path, write=True, shell=True)):
                runtime.register(definition)
            spill(runtime, max_chars=1_000, directory=tmp_path / "spill")
            retry(runtime, ["flaky"], delay_ms=1)
            permissions(runtime, ask=["flaky"], deny=["write_file"])
            agent = runtime.agent("agent", approver=approver)
            calls = [
                ToolCall("", "flaky"),
                ToolCall("", "shell", {"command": "printf kept > f"}),
                ToolCall("", "write_file", {"path": "f", "content": "lost"}),
                ToolCall("", "read_file", {"path": "f"}),
            ]
            preview, _, denied, read = (await agent.run_batch(calls)).results
            spill_id = re.search(r'id="(\w+)"', preview.text)[1]
            page = await agent.execute(ToolCall("", "read_spill", {"id": spill_id, "offset": 1_997}))
            return denied.error.info.code, read.value["text"], page.value["text"]

    assert asyncio.run(main()) == ("PERMISSION_DENIED", "kept", "xxx")
    assert trace == ["asked", "ran", "ran"]
