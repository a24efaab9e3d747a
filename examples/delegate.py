"""An agent delegates to a sub-agent, which asks the user a question, needs an approval and starts a long job.

    python examples/delegate.py

Each of the three is answered by a process of its own, and the run goes on in yet another. Nothing runs twice.
The "model" is a script, so this needs no key.
"""

import asyncio
import functools
import json
import subprocess
import sys
import tempfile

from dsh_sched import Resolve, ToolCall, ToolRunContext, Wait, policies, tool
from dsh_sched.aio import open_runtime
from dsh_sched.providers import openai_chat


@tool
async def ask_user(question: str) -> str:
    """Ask the user."""
    raise Wait(question, expires_in=24 * 3600)


@tool
async def buy_dataset(region: str) -> str:
    """Buy a region's sales figures."""
    print("  bought the figures for", region)
    return f"{region}.csv"


@tool
async def build_report(file: str, ctx: ToolRunContext) -> str:
    """Build a report, which takes hours."""
    print("  started a job on", file)  # A real one is given ctx.idempotency_key, to answer under.
    raise Wait("the report is being built", data={"file": file})


async def scripted_model(history: list[dict]) -> dict:
    print("  asked the model")
    last = history[-1]["content"]
    script = [
        ("ask_user", {"question": "Which region?"}),
        ("buy_dataset", {"region": last}),
        ("build_report", {"file": last}),
    ]
    turn = sum(message["role"] == "assistant" for message in history)
    if turn == len(script):
        return {"role": "assistant", "content": f"The report is at {last}"}
    function = {"name": script[turn][0], "arguments": json.dumps(script[turn][1])}
    return {"role": "assistant", "tool_calls": [{"id": f"call_{turn}", "type": "function", "function": function}]}


@tool(resumable=True)
async def research(task: str, ctx: ToolRunContext) -> str:
    """Have a researcher do this."""
    history = [{"role": "user", "content": task}]
    with ctx.scope.agent("researcher") as researcher:
        while True:
            reply = await ctx.step("reply", functools.partial(scripted_model, history))
            turn = await openai_chat.run(researcher, reply, parent=ctx.token)
            if not turn.messages:
                return reply["content"]
            history += [turn.assistant, *turn.messages]


async def work(store: str) -> None:
    """Begin the run, or take it as far as its answers allow."""
    async with open_runtime(store=store) as runtime:
        for definition in (research, ask_user, buy_dataset, build_report):
            runtime.register(definition)
        policies.permissions(runtime, ask=["buy_dataset"])
        chat = runtime.agent("acme").agent("chat-1")
        batch = await chat.run_batch([ToolCall("c1", "research", {"task": "Report on sales"})], run_id="turn-1")
        for item in batch.pending:
            print(f"  waits for {item.kind}: {item.name} {item.arguments}")
        if not batch.suspended:
            print(" ", batch.results[0].text)


async def answer(store: str) -> None:
    """Answer what is in the inbox, as a user, a manager or a job's webhook would. This needs no tools."""
    answers = {
        "ask_user": ("the user", Resolve("north")),
        "buy_dataset": ("a manager", "allowed-once"),
        "build_report": ("the job", Resolve("reports/north.pdf")),
    }
    async with open_runtime(store=store) as runtime:
        for item in await runtime.agent("acme").inbox():
            author, given = answers[item.name]
            await runtime.answer(item.id, given, by=author)
            print(f"  {author} answered {item.name}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for number, role in enumerate(["work", *["answer", "work"] * 3], 1):
            print(f"Process {number}:", flush=True)
            subprocess.run([sys.executable, __file__, role, f"{folder}/runs.db"], check=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        asyncio.run({"work": work, "answer": answer}[sys.argv[1]](sys.argv[2]))
    else:
        main()
