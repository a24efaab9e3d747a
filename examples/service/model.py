"""The model: a function from a scope and a history to an assistant message. By default it is a script."""

import contextlib
import json
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from dsh_sched import Scope
from dsh_sched.providers import openai_chat

Message = dict[str, Any]
Model = Callable[[Scope, list[Message]], Awaitable[Message]]

HELP = "I follow a script. Try: credit ada 20, balance ada, track 1 2 3, or total ada bob."
TOTAL = "return sum(await asyncio.gather(*(tools.balance(account=name) for name in {names!r})))"


async def scripted(scope: Scope, history: list[Message]) -> Message:
    """Turns each command of the user's into calls, and then reads their results out."""
    if history[-1]["role"] == "tool":
        results = history[-1 - [message["role"] for message in reversed(history)].index("assistant") :][1:]
        return {"role": "assistant", "content": "\n".join(result["content"] for result in results)}
    calls = [call for command in history[-1]["content"].lower().split(",") for call in _calls_for(command.split())]
    if not calls:
        return {"role": "assistant", "content": HELP}
    tool_calls = [
        {
            "id": f"call_{len(history)}_{n}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(args)},
        }
        for n, (name, args) in enumerate(calls)
    ]
    return {"role": "assistant", "content": None, "tool_calls": tool_calls}


def _calls_for(words: list[str]) -> list[tuple[str, dict[str, Any]]]:
    match [int(word) if re.fullmatch(r"\d{1,9}", word) else word for word in words]:
        case ["credit", account, amount]:
            return [("credit", {"account": account, "amount": amount})]
        case ["balance", account]:
            return [("balance", {"account": account})]
        case ["track", *parcels]:
            return [("track", {"parcel": parcel}) for parcel in parcels]
        case ["total", *names]:
            return [("run_code", {"description": "Add up the balances", "code": TOTAL.format(names=names)})]
    return []


@contextlib.asynccontextmanager
async def open_model() -> AsyncIterator[Model]:
    """With DESK_MODEL set, that model, by way of the OpenAI client's own variables."""
    name = os.environ.get("DESK_MODEL")
    if not name:
        yield scripted
        return
    from openai import AsyncOpenAI

    async def ask(scope: Scope, history: list[Message]) -> Message:
        system = {"role": "system", "content": f"You help the staff of a shop's support desk.\n\n{scope.sdk_prompt()}"}
        # A model may have written a lone surrogate, which the client could not send back.
        messages = json.loads(json.dumps([system, *history], ensure_ascii=False).encode(errors="replace"))
        reply = await client.chat.completions.create(model=name, messages=messages, tools=openai_chat.tools(scope))
        return reply.choices[0].message.to_dict()

    async with AsyncOpenAI() as client:
        yield ask
