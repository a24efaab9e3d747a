"""What holds with no option and no policy set."""

import datetime
import enum
import json
import threading
import urllib.parse

import anyio
import pydantic
import pytest

from dsh_sched import (
    Ask,
    Block,
    Claims,
    Deny,
    FullSchema,
    ToolCall,
    ToolDefinition,
    ToolError,
    ToolOutputDefinition,
    ToolRunContext,
    policies,
    tool,
)
from dsh_sched.store import MemoryStore
from loops import open_runtime

pytestmark = pytest.mark.loops

CARD = 'né 4242"4242\\4242/42&42'


async def run_one(definition, arguments=None, set_up=lambda runtime: None, **options):
    async with open_runtime(**options) as runtime:
        runtime.register(definition)
        set_up(runtime)
        return await runtime.execute(ToolCall("c", definition.name, arguments or {}))


def raising(make_error):
    @tool(secret=["card"])
    async def pay(card: str) -> None:
        raise make_error(card)

    return pay


@pytest.mark.parametrize(
    "make_error",
    [
        int,
        lambda card: ToolError(f"declined: {card}", reason=card, meta={"cards": [card]}),
        lambda card: OSError(f"https://bank.test/?card={urllib.parse.quote_plus(card)}"),
        lambda card: ValueError(json.dumps({"card": card})),
        lambda card: ValueError(card.encode()),
        lambda card: ValueError(f"{card[:12]}...{card[-9:]}"),
    ],
)
async def test_a_secret_is_struck_from_an_error_wherever_that_goes(make_error, caplog):
    told = []

    def set_up(runtime):
        policies.show_errors(runtime, Exception)
        runtime.on("tools/activity", lambda activity: told.append(activity.to_json()))

    result = await run_one(raising(make_error), {"card": CARD}, set_up, log=told)
    assert "**********" in result.text
    assert "4242" not in repr(result).replace(told[0]["data"]["batch"][:16], "")
    assert '4242"' not in caplog.text and "4242/" not in caplog.text and "4242%" not in caplog.text
    assert [event["data"]["content"][0]["text"] for event in told if event.get("type") == "tool/result"] == [
        result.text
    ]


@pytest.mark.parametrize(("event", "decision"), [("tools/pre-execute", Deny), ("tools/post-execute", Block)])
async def test_a_secret_is_struck_from_what_policy_says(event, decision):
    async def listener(execution, *rest):
        return decision(f"not with {execution.arguments['card']}")

    result = await run_one(raising(ToolError), {"card": CARD}, lambda runtime: runtime.on(event, listener))
    assert result.error.message == "not with **********"


async def test_a_secret_is_struck_from_the_errors_of_calls_above_and_below():
    @tool
    async def inner(text: str) -> None:
        raise ToolError(f"bad {text}")

    @tool(secret=["pin"])
    async def outer(pin: int, ctx: ToolRunContext) -> None:
        await ctx.scope.execute(ToolCall("", "inner", {"text": str(pin)}), parent=ctx.token)
        await ctx.scope.execute(ToolCall("", "pay", {"card": CARD}), parent=ctx.token)
        raise ToolError(f"{CARD} failed 1234 times")

    log = []
    result = await run_one(
        outer, {"pin": 123}, lambda runtime: [runtime.register(each) for each in (inner, raising(ToolError))], log=log
    )
    texts = [event["data"]["content"][0]["text"] for event in log if event["type"] == "tool/ptc-dispatch"]
    assert texts == ["Error: bad **********", "Error: **********"]
    assert result.text == "Error: ********** failed 1234 times"


async def test_a_secret_sent_to_a_misspelt_tool_is_not_logged():
    log = []
    async with open_runtime(log=log) as runtime:
        runtime.register(raising(ToolError))
        await runtime.execute(ToolCall("c", "pya", {"card": CARD}))
    assert [event["data"]["arguments"] for event in log if event["type"] == "tool/call"] == [{"card": "**********"}]


async def test_fifty_conversations_credit_one_account(virtual_clock):
    balances = {"a": 0}

    @tool(claims=lambda args: Claims(writes=[f"account/{args['account']}"]))
    async def credit(account: str) -> None:
        before = balances[account]
        await anyio.sleep(1)
        balances[account] = before + 1

    async with open_runtime() as runtime, anyio.create_task_group() as group:
        runtime.register(credit)
        for number in range(50):
            group.start_soon(runtime.agent(f"chat-{number}").execute, ToolCall("", "credit", {"account": "a"}))
    assert balances == {"a": 50}


async def test_a_claims_function_gets_the_execution_only_if_it_needs_a_second_argument():
    async def body() -> None:
        pass

    async with open_runtime() as runtime:
        runtime.register(tool(body, name="two", claims=lambda args, execution: Claims(writes=[execution.deps])))
        runtime.register(tool(body, name="own", claims=lambda args, table="orders": Claims(writes=[table])))
        agent = runtime.agent("a", deps="acme")
        modes = [agent.execution_mode(ToolCall("", name)) for name in ("two", "own")]
    assert [mode.claims.writes for mode in modes] == [("acme",), ("orders",)]


async def test_a_claims_function_may_refuse_in_its_own_words_and_nobody_is_asked():
    def claims(args):
        raise ToolError("that is outside", code="OUTSIDE")

    result = await run_one(
        tool(lambda: None, name="t", claims=claims), set_up=lambda runtime: policies.permissions(runtime, default="ask")
    )
    assert (result.error.info.code, result.text) == ("OUTSIDE", "Error: that is outside")


async def ask_if_live(execution, proceed):
    return Ask("live") if execution.arguments.get("stage") == "live" else await proceed()


def deploy_tool(default, how="plain"):
    async def deploy(stage: str = default) -> str:
        return stage

    async def made(stage: str = pydantic.Field(default_factory=lambda: default)) -> str:
        return stage

    async def mounted(args, ctx):
        return args.get("stage", default)

    if how == "schema":
        schema = FullSchema({"type": "object", "properties": {"stage": {"type": "string", "default": default}}})
        return ToolDefinition("deploy", "", schema, ToolOutputDefinition({}), mounted)
    return tool(deploy if how == "plain" else made, name="deploy")


@pytest.mark.parametrize("how", ["plain", "factory", "schema"])
async def test_policy_sees_a_default_and_the_resumed_call_keeps_it(how):
    store = MemoryStore()

    async def turn(default, answers=None):
        async with open_runtime(store=store) as runtime:
            runtime.register(deploy_tool(default, how))
            runtime.on("tools/pre-execute", ask_if_live)
            return await runtime.run_batch([ToolCall("c", "deploy")], run_id="r", answers=answers)

    (item,) = (await turn("live")).pending
    assert item.arguments == {"stage": "live"}
    assert (await turn("live" if how != "factory" else "canary", {item.id: "allowed-once"})).results[0].text == "live"


async def test_read_only_calls_overlap(virtual_clock):
    @tool(read_only=True)
    async def look() -> None:
        await anyio.sleep(1)

    async with open_runtime() as runtime:
        runtime.register(look)
        await runtime.run_batch([ToolCall("", "look")] * 5)
        assert anyio.current_time() == pytest.approx(1, abs=0.01)


async def test_a_thread_that_succeeds_after_its_timeout_is_said_to_have_had_its_effects():
    @tool(timeout_ms=50)
    def pay(ctx: ToolRunContext) -> str:
        while not ctx.signal.aborted:
            threading.Event().wait(0.001)
        return "paid"

    result = await run_one(pay)
    assert result.error.info.code == "TOOL_TIMEOUT"
    assert "its effects stand" in result.text


async def test_a_tool_whose_value_is_refused_is_said_to_have_had_its_effects():
    @tool
    async def pay() -> str:
        return datetime.date(2024, 1, 2)

    result = await run_one(pay)
    assert result.error.info.code == "INVALID_TOOL_OUTPUT"
    assert "its effects stand" in result.text


class Text(str):
    def __str__(self):
        return "other"


class Ratio(float):
    pass


Level = enum.IntEnum("Level", "LOW")


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (str, Text("hi"), "hi"),
        (dict[str, list[str]], {Text("k"): [Text("v")]}, {"k": ["v"]}),
        (float, Ratio(0.5), 0.5),
        (int, Level.LOW, 1),
        (object, [Text("hi"), Ratio(0.5)], ["hi", 0.5]),
    ],
)
async def test_a_subclass_of_a_scalar_is_given_as_that_scalar(annotation, value, expected):
    async def give() -> annotation:
        return value

    result = await run_one(tool(give))
    assert repr(result.value) == repr(expected)


async def test_a_secret_is_struck_from_a_progress_message():
    @tool(secret=["card"])
    async def pay(card: str, ctx: ToolRunContext) -> None:
        ctx.progress(f"using {card}")

    heard = []
    await run_one(pay, {"card": CARD}, lambda runtime: runtime.on("tools/activity", heard.append))
    assert [activity.message for activity in heard if activity.kind == "progress"] == ["using **********"]
