"""A beam search over forks. Each branch has its own variables and files, and no quote is fetched twice."""

import asyncio
import json
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from dsh_sched import Agent, SandboxConfig, ToolCall, tool
from dsh_sched.aio import open_runtime
from dsh_sched.workspace import workspace_tools

DAYS, BEAM = 4, 3
PREPARE = """
cash, shares, day = 1000, 0, 0
open("ledger.txt", "w").close()
"""
# In an experiment, a model would propose the next programs of each branch.
STEP = """
price = await tools.quote(day=day)
change = {change}
cash, shares, day = cash - change * price, shares + change, day + 1
worth = cash + shares * await tools.quote(day=day)
with open("ledger.txt", "a") as ledger:
    print("{move} at", price, file=ledger)
"""
MOVES = {"buy": "cash // price", "hold": "0", "sell": "-shares"}
quotes_fetched = 0


class Branch(NamedTuple):
    agent: Agent
    folder: Path
    grade: float = 0


@tool
async def quote(day: int) -> int:
    """The price of a share on a day."""
    global quotes_fetched
    quotes_fetched += 1
    return [10, 14, 9, 15, 12][day]


def answer_from_record(scope, name: str) -> None:
    """Run the tool once for each set of arguments. Later calls, in any branch, get the recorded result."""
    record, lock = {}, asyncio.Lock()

    async def answer(execution, run):
        if execution.name != name:
            return await run()
        key = json.dumps(execution.arguments, sort_keys=True)
        async with lock:
            if key not in record or record[key].is_error:
                record[key] = await run()
        return record[key]

    scope.on("tools/execute", answer)


def give_workspace(agent: Agent, folder: Path) -> None:
    """On a fork, these replace the tools that it copied."""
    for each in workspace_tools(folder, write=True, files=True):
        agent.register(each)


async def run(agent: Agent, code: str) -> None:
    result = await agent.execute(ToolCall("", "run_code", {"description": "Trade", "code": code}))
    assert not result.is_error, result.text


async def grow(parent: Branch, move: str) -> Branch:
    name = f"{parent.agent.name} {move}"
    agent = await parent.agent.session.fork(name)
    folder = shutil.copytree(parent.folder, parent.folder.with_name(name))
    give_workspace(agent, folder)
    await run(agent, STEP.format(move=move, change=MOVES[move]))
    return Branch(agent, folder, grade=await agent.session.get("worth"))


async def main(folder: Path) -> None:
    async with open_runtime(mode="ptc", sandbox=SandboxConfig(seed=1)) as runtime:
        runtime.register(quote)
        answer_from_record(runtime, "quote")
        root = Branch(runtime.agent("start", session=True), folder / "start")
        root.folder.mkdir()
        give_workspace(root.agent, root.folder)
        await run(root.agent, PREPARE)

        beam, explored = [root], 0
        for _ in range(DAYS):
            grown = await asyncio.gather(*(grow(branch, move) for branch in beam for move in MOVES))
            grown.sort(key=lambda branch: -branch.grade)
            for branch in (*beam, *grown[BEAM:]):
                branch.agent.close()
            beam, explored = grown[:BEAM], explored + len(grown)

    print(f"{explored} branches, from {quotes_fetched} quotes. The best is worth {beam[0].grade}:")
    print((beam[0].folder / "ledger.txt").read_text(), end="")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(main(Path(temporary)))
