"""The turns in ``paused-by-0.1.zip``. With release 0.1.0 and its own tests on the path, this file writes that archive.

Each has a folder, with the store and what its framework had saved when the turn paused.
"""

import asyncio
import pathlib
import shutil
import sys
import tempfile

from dsh_sched.aio import open_runtime
from integrations.framework_kit import AgentsSDK, CreateAgent, Graph, Ledger, PydanticAI, call

# isort: split
from langchain_core.tools import tool
from langgraph.types import Command, interrupt

from dsh_sched.integrations.langchain import from_langchain

CODE = "await tools.add(n=1)\nawait tools.pay(n=2)\nawait tools.add(n=3)"
SCRIPTS = {
    "direct": [[call("a", "add", n=1), call("p", "pay", n=2), call("b", "add", n=3)]],
    "program": [[call("p", "run_code", code=CODE, description="Pay")]],
    "question": [[call("a", "add", n=1), call("x", "ask")]],
}
TURNS = [
    *((framework, "direct") for framework in (Graph, CreateAgent, PydanticAI, AgentsSDK)),
    *((framework, "program") for framework in (Graph, CreateAgent, PydanticAI)),
    *((framework, "question") for framework in (Graph, CreateAgent)),
]


@tool
def ask() -> str:
    """Ask two things."""
    return f"{interrupt('first')}, {interrupt('second')}"


async def pause_all(top):
    for framework, form in TURNS:
        folder = top / f"{framework.__name__}-{form}"
        folder.mkdir()
        async with open_runtime(store=folder / "runs.db", mode="both") as runtime:
            Ledger().install(runtime)
            runtime.register(from_langchain(ask))
            driver = framework(runtime, SCRIPTS[form], folder)
            assert (await driver.run()).is_paused
            if form == "question":
                assert (await driver.go(Command(resume="one"), None)).asked == ["second"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as top:
        asyncio.run(pause_all(pathlib.Path(top)))
        shutil.make_archive(sys.argv[1].removesuffix(".zip"), "zip", top)
