"""Secret arguments reach the body and policy, and nothing that is shown or logged."""

import dataclasses
import types
from typing import Annotated

import pydantic
import pytest
from pydantic import Field, SecretStr

from dsh_sched import Ask, GenericCallView, ToolCall, call_view, tool
from dsh_sched.store import MemoryStore
from loops import open_runtime
from schemas.schema_kit import taking

pytestmark = pytest.mark.loops
MASK = "**********"


@dataclasses.dataclass
class Login:
    user: str
    password: SecretStr | None
    spare: "Login | None" = None


@dataclasses.dataclass
class Guest:
    name: str


class Token(pydantic.BaseModel):
    text: SecretStr

    @pydantic.field_validator("text")
    @classmethod
    def known(cls, text):
        raise ValueError("it has expired")


@tool(secret=["card"], present_call=lambda arguments: GenericCallView(f"Pay with {arguments['card']}"))
async def pay(card: Annotated[str, Field(pattern="^4")], amount: int = 1, token: Token | None = None) -> bool:
    return card == "4242"


@pytest.mark.parametrize(
    ("annotation", "sent", "shown"),
    [
        (SecretStr, "4242", MASK),
        (SecretStr, {"a": "4242"}, MASK),
        (SecretStr | None, None, None),
        (dict[str, list[SecretStr]], {"a": ["4242"]}, {"a": [MASK]}),
        (
            Login,
            {"user": "a", "password": None, "spare": {"user": "b", "password": "4242"}},
            {"user": "a", "password": None, "spare": {"user": "b", "password": MASK}},
        ),
        (Login | Guest, {"name": "a"}, {"name": "a"}),
        (Login, {"user": "a", "pasword": "4242"}, {"user": "a", "pasword": MASK}),
        (Login, '{"password": "4242"}', MASK),
        (Login, [{"password": "4242"}], MASK),
        (list[Login], {"password": "4242"}, MASK),
        (Token, {"text": "4242"}, {"text": MASK}),
    ],
)
def test_a_marked_secret_is_masked_at_any_depth_and_where_it_has_gone_astray(annotation, sent, shown):
    assert taking(annotation)[0].mask({"subject": sent}) == {"subject": shown}


def test_a_tool_without_secrets_gives_its_arguments_back():
    arguments = {"subject": "4242"}
    assert taking(str)[0].mask(arguments) is arguments


def test_a_name_that_would_mask_nothing_is_refused():
    with pytest.raises(ValueError, match="'crad'"):
        tool(lambda card: None, secret=["crad"])
    with pytest.raises(TypeError, match="list"):
        tool(lambda card: None, secret="card")


def test_a_card_is_made_from_the_masked_arguments_live_and_from_the_log():
    for card in ("4242", MASK):
        assert call_view(pay, "pay", {"card": card}).title == f"Pay with {MASK}"
    assert call_view(pay, "pay", {"card": "4242", "amount": "x"}).raw_input == {"card": MASK, "amount": "x"}


async def test_only_the_body_and_policy_see_a_secret_however_the_call_ends():
    events, guarded, shown = [], [], []
    calls = [
        ToolCall("fine", "pay", {"card": "4242", "amount": 7}),
        ToolCall("pattern", "pay", {"card": "x4242"}),
        ToolCall("model", "pay", {"card": "4", "token": {"text": "4242"}}),
        ToolCall("union", "pay", {"card": "4", "token": ["4242"]}),
        ToolCall("array", "pay", ["4242"]),
        ToolCall.from_json("broken", "pay", '{"card": "4242'),
    ]
    async with open_runtime(log=types.SimpleNamespace(append=events.append)) as runtime:
        dispose = runtime.register(pay)
        runtime.guard(lambda execution: guarded.append(execution.arguments))
        runtime.on("tools/result", lambda execution, result: shown.append(execution.masked_arguments))
        first, *refused = (await runtime.run_batch(calls)).results
        restricted = runtime.agent("restricted")
        restricted.restrict(deny=["pay"])
        hidden = await restricted.execute(calls[0])
        async with runtime.open_batch() as batch:
            gone = batch.submit(calls[0])
            dispose()
        codes = [result.error.info.code for result in (*refused, hidden, await gone.result())]
    assert (first.value, guarded[0]) == (True, {**calls[0].arguments, "token": None})
    assert codes == ["INVALID_ARGS"] * 5 + ["UNKNOWN_TOOL"] * 2
    assert shown[-1] == shown[-2] == {"card": MASK, "amount": 7}
    assert shown[0] == {**shown[-1], "token": None}
    assert f"arguments.card: '{MASK}' does not match" in refused[0].text
    said = [[event["data"].get(key) for key in ("arguments", "rawArguments", "content")] for event in events]
    assert "'amount': 7" in str(said)
    assert "4242" not in str([said, shown, [result.text for result in refused]])


async def test_a_pending_item_is_masked_and_the_resumed_body_gets_the_secret():
    async def ask(execution, next):
        return Ask()

    async with open_runtime(store=MemoryStore()) as runtime:
        runtime.register(pay)
        runtime.on("tools/pre-execute", ask)
        (pending,) = (await runtime.run_batch([ToolCall("c", "pay", {"card": "4242"})], run_id="r")).pending
        (listed,) = await runtime.runs()
        assert pending.arguments == listed.pending[0].arguments == {"card": MASK, "amount": 1, "token": None}
        assert (await runtime.resume("r", {pending.id: "allowed-once"})).results[0].value is True


@pytest.mark.parametrize("astray", [{"Card": "4242"}, {"card_number": "4242"}, {"arguments": {"card": "4242"}}])
def test_a_named_secret_is_masked_under_a_key_that_the_schema_refuses(astray):
    @tool(secret=["card"])
    def charge(card: str, amount: int) -> None: ...

    assert charge.mask({"amount": 7, **astray}) == {"amount": 7, **dict.fromkeys(astray, MASK)}
