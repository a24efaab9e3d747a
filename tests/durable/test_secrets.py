"""What is secret stays so when a run is resumed, whatever the worker knows."""

import dataclasses
from pathlib import Path

import pydantic
import pytest

from dsh_sched import Resolve, ToolCall, ToolRunContext, Wait, policies, tool
from dsh_sched.store import MemoryStore
from durable.durable_kit import store_with
from loops import open_runtime

pytestmark = pytest.mark.loops

SECRET = "made-up-4242-secret"


@tool(secret=["card", "key"])
async def charge(card: str = "none", key: str = f"default-{SECRET}") -> str:
    return "charged"


@tool
async def vault() -> str:
    return SECRET


@tool
async def confirm() -> None:
    pass


@tool(resumable=True)
async def checkout(ctx: ToolRunContext) -> None:
    await ctx.scope.execute(ToolCall("", "charge", {"card": SECRET}), parent=ctx.token)
    await ctx.scope.execute(ToolCall("", "confirm"), parent=ctx.token)
    raise ValueError(f"declined: {SECRET}")


def program(code):
    return ToolCall("p", "run_code", {"description": "A test", "code": code})


def set_up(runtime, asked_about):
    for each in (charge, vault, confirm, checkout):
        runtime.register(each)
    policies.permissions(runtime, ask=[asked_about])
    policies.show_errors(runtime, ValueError)


@pytest.mark.parametrize("ending", ["abort_run", "resume"])
@pytest.mark.parametrize(
    "call",
    [
        ToolCall("c", "charge", {"card": SECRET}),
        program(f"await tools.charge(card={SECRET!r})"),
    ],
    ids=["direct", "program"],
)
async def test_a_worker_that_lacks_the_tool_shows_no_secret(call, ending):
    store, log, seen = MemoryStore(), [], []
    broken = ToolCall.from_json("b", "charge", f'{{"card": "{SECRET}')
    async with open_runtime(mode="both", store=store) as runtime:
        set_up(runtime, "charge")
        (item,) = (await runtime.run_batch([call, broken], run_id="r")).pending
        await runtime.answer(item.id, "allowed-once")
    async with open_runtime(mode="both", store=store, log=log) as runtime:
        runtime.on("tools/result", lambda execution, result: seen.append(execution.masked_arguments))
        batch = await getattr(runtime, ending)("r")
    assert any(event["type"] == "tool/call" for event in log)
    assert SECRET not in repr([log, seen, batch.pending, batch.results])


@pytest.mark.parametrize(
    "call",
    [
        program("card = await tools.vault()\nawait tools.charge(card=card)\nawait tools.confirm()\nint(card)"),
        ToolCall("c", "checkout"),
    ],
    ids=["program", "sub-agent"],
)
async def test_the_secret_of_a_call_that_is_answered_from_the_record_is_still_struck(call):
    async with open_runtime(mode="both", store=MemoryStore()) as runtime:
        set_up(runtime, "confirm")
        (item,) = (await runtime.run_batch([call], run_id="r")).pending
        (result,) = (await runtime.resume("r", {item.id: "allowed-once"})).results
    assert result.is_error and "**********" in result.text and SECRET not in result.text


async def test_the_default_of_a_secret_is_not_declared_to_the_model():
    async with open_runtime(mode="both") as runtime:
        runtime.register(charge)
        assert SECRET not in repr(runtime.model_tools()) + runtime.sdk_prompt()
        assert runtime.model_tools()[0].parameters["properties"].keys() == {"card", "key"}
        assert (await runtime.execute(ToolCall("", "charge"))).text == "charged"


@dataclasses.dataclass
class Login:
    user: str
    token: pydantic.SecretStr


async def test_a_value_is_resolved_as_a_body_would_return_it():
    login = Login("ann", pydantic.SecretStr(SECRET))

    @tool
    async def sign_in(wait: bool) -> Login:
        if wait:
            raise Wait("the user is signing in")
        return login

    async with open_runtime(store=MemoryStore()) as runtime:
        runtime.register(sign_in)
        calls = [ToolCall("", "sign_in", {"wait": wait}) for wait in (False, True)]
        (item,) = (await runtime.run_batch(calls, run_id="r")).pending
        returned, resolved = (await runtime.resume("r", {item.id: Resolve(login)})).results
    assert resolved.value == returned.value == {"user": "ann", "token": "**********"}


async def test_an_exception_that_version_1_stored_and_had_not_shown_is_masked():
    """In that record `fetch` has raised, and `check` has raised a `ToolError`, behind a call that waits."""
    entries = (Path(__file__).parent / "failing-version-1.jsonl").read_bytes().splitlines()
    assert b"made-up-key" in b"".join(entries)
    store, log = store_with(entries), []
    async with open_runtime(store=store, log=log) as runtime:
        for name in ("ask", "fetch", "check"):
            runtime.register(tool(lambda: None, name=name, is_concurrency_safe=True))
        clerk = runtime.agent("clerk")
        (item,) = (await clerk.resume("r")).pending
        for _ in range(2):  # The second time, it has ended and is only read.
            _, fetched, checked = (await clerk.resume("r", {item.id: "allowed-once"})).results
            assert "an internal error occurred" in fetched.text and checked.text == "Error: no such order"
            assert "made-up-key" not in repr([fetched, log])
