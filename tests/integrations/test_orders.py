"""Seeded turns whose calls a framework's hooks delay, refuse and hold, under a limit on its tasks or none."""

import os
import random

import anyio
import pytest

from dsh_sched import Claims, policies, tool
from dsh_sched.aio import open_runtime
from integrations.framework_kit import AgentsSDK, CreateAgent, PydanticAI, call

# isort: split
import agents
from langchain.agents.middleware import wrap_tool_call
from langchain_core.messages import ToolMessage
from langgraph.types import Command, interrupt
from pydantic_ai import Agent
from pydantic_ai.capabilities import Hooks
from pydantic_ai.exceptions import ApprovalRequired, SkipToolExecution

pytestmark = pytest.mark.loops("asyncio")
SEEDS = range(int(os.environ.get("DSH_SEEDS", "6")))


class Turn:
    """``fates`` says, by id, whether the hook passes, refuses or holds a call. ``events`` has starts and ends."""

    def __init__(self, seed, scope):
        self.rng = rng = random.Random(seed)
        self.calls = [
            call(
                f"c{n}",
                rng.choice(["alone", "beside", "write", "asked_alone", "asked_beside"]),
                n=n,
                key=rng.choice("xy"),
            )
            for n in range(rng.randint(2, 6))
        ]
        self.fates = {each["id"]: rng.choice(["pass"] * 3 + ["refuse", "hold"]) for each in self.calls}
        self.is_limited, self.events = rng.random() < 0.3, []

        async def body(n: int, key: str) -> None:
            self.events.append(("start", n))
            await self.delay()
            self.events.append(("end", n))

        for prefix in ("", "asked_"):
            scope.register(tool(body, name=f"{prefix}alone"))
            scope.register(tool(body, name=f"{prefix}beside", is_concurrency_safe=True))
        scope.register(tool(body, name="write", claims=lambda args: Claims(writes=[args["key"]])))
        policies.permissions(scope, ask=["asked_*"])

    async def delay(self):
        await anyio.sleep(self.rng.choice([0, 0, 0.002, 0.02]))

    def check(self):
        ran = [each for each in self.calls if self.fates[each["id"]] != "refuse"]
        assert sorted(n for kind, n in self.events if kind == "start") == [each["args"]["n"] for each in ran]
        for place, first in enumerate(ran):
            for second in ran[place + 1 :]:
                names, keys = {first["name"], second["name"]}, {first["args"]["key"], second["args"]["key"]}
                if not (names <= {"beside", "asked_beside"} or (names == {"write"} and len(keys) == 2)):
                    ended, started = ("end", first["args"]["n"]), ("start", second["args"]["n"])
                    assert self.events.index(ended) < self.events.index(started)


async def in_create_agent(turn, scope, folder):
    @wrap_tool_call
    async def hook(request, handler):
        await turn.delay()
        fate = turn.fates[request.tool_call["id"]]
        if fate == "hold":
            interrupt("may it?")
        return ToolMessage("no", tool_call_id=request.tool_call["id"]) if fate == "refuse" else await handler(request)

    def reply(value):
        return {item["id"]: "allowed-once" for item in value} if isinstance(value, list) else "yes"

    driver = CreateAgent(scope, [turn.calls], folder)
    driver.config = {"max_concurrency": turn.rng.choice([1, 2])} if turn.is_limited else {}
    setattr(driver, turn.rng.choice(["before", "after"]), [hook])
    outcome = await driver.run()
    while outcome.is_paused:
        outcome = await driver.go(Command(resume={each.id: reply(each.value) for each in driver.interrupts}), None)
    return outcome


async def in_pydantic_ai(turn, scope, folder):
    async def hook(ctx, *, call, tool_def, args):
        await turn.delay()
        if turn.fates[call.tool_call_id] == "refuse":
            raise SkipToolExecution("no")
        if turn.fates[call.tool_call_id] == "hold" and not ctx.tool_call_approved:
            raise ApprovalRequired
        return args

    driver = PydanticAI(scope, [turn.calls], folder)
    driver.capabilities = [Hooks(before_tool_execute=hook)]
    with Agent.parallel_tool_call_execution_mode("sequential" if turn.is_limited else "parallel"):
        outcome = await driver.run()
        while outcome.is_paused:
            outcome = await driver.resume({})
    return outcome


async def in_agents_sdk(turn, scope, folder):
    async def needs_approval(context, arguments, call_id):
        await turn.delay()
        return turn.fates[call_id] == "hold"

    @agents.tool_input_guardrail
    async def guardrail(data):
        await turn.delay()
        is_refused = turn.fates[data.context.tool_call_id] == "refuse"
        output = agents.ToolGuardrailFunctionOutput
        return output.reject_content("no") if is_refused else output.allow()

    def adjust(tools):
        for each in tools:
            each.needs_approval, each.tool_input_guardrails = needs_approval, [guardrail]
        return tools

    driver = AgentsSDK(scope, [turn.calls], folder)
    limit = agents.ToolExecutionConfig(
        max_function_tool_concurrency=turn.rng.choice([1, 2]) if turn.is_limited else None
    )
    driver.adjust, driver.run_options = adjust, {"run_config": agents.RunConfig(tool_execution=limit)}
    outcome = await driver.run()
    while outcome.is_paused:
        outcome = await driver.resume({})
    # Behind a call that the SDK holds, policy is asked too late for the SDK to pause.
    turn.fates |= {id: "refuse" for id, answer in outcome.answers.items() if "nobody could be asked" in answer}
    return outcome


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("converse", [in_create_agent, in_pydantic_ai, in_agents_sdk])
async def test_each_call_that_is_let_through_runs_once_and_in_the_models_order(converse, seed, tmp_path):
    async with open_runtime(store=tmp_path / "runs.db") as runtime:
        turn = Turn(seed, runtime)
        outcome = await converse(turn, runtime, tmp_path)
        assert (outcome.output, outcome.answers.keys()) == ("done", turn.fates.keys())
        assert [run for run in await runtime.runs() if run.pending] == []
    turn.check()
