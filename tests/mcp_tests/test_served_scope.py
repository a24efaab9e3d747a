"""A served scope as the official client sees it, on both protocols, over streams in memory."""

import contextlib
import re

import anyio
import attrs
import mcp_types as types
import pytest
import trio
from mcp import Client, MCPError
from trio.testing import wait_all_tasks_blocked

from dsh_sched import (
    Accept,
    Ask,
    ImageBlock,
    ToolDefinition,
    ToolNotFoundError,
    ToolOutputDefinition,
    ToolRunContext,
    open_runtime,
    tool,
)
from dsh_sched.mcp import mount
from dsh_sched.mcp._server import serve_streams
from dsh_sched.policies import permissions
from mcp_tests.rig import odd_server, program, spec

both_eras = pytest.mark.parametrize("era", ["legacy", "auto"])


@contextlib.asynccontextmanager
async def client_of(scope, era, **options):
    @contextlib.asynccontextmanager
    async def transport():
        to_server, from_client = anyio.create_memory_object_stream()
        to_client, from_server = anyio.create_memory_object_stream(100)
        with from_server:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(serve_streams, scope, from_client, to_client)
                with to_server:
                    yield from_server, to_server

    async with Client(transport(), mode=era, cache=None, **options) as client:
        assert client.protocol_version[:4] == {"legacy": "2025", "auto": "2026"}[era]
        yield client


def named(name, render=None):
    async def execute(arguments, context):
        return name

    return ToolDefinition(name, f"About {name}.", {}, ToolOutputDefinition({"type": "string"}, render), execute)


def gate_payments(scope):
    """Adds ``bump``, and ``pay``, which needs approval. Gives the list of what has run."""
    ran = []

    @tool
    async def bump() -> None:
        ran.append("bump")

    @tool
    async def pay(amount: int, memo: str = "") -> None:
        ran.append(amount)

    async def gate(execution, next):
        return Ask("It costs money.") if execution.name == "pay" else await next()

    scope.register(bump)
    scope.register(pay)
    scope.on("tools/pre-execute", gate)
    return ran


async def accept(context, params):
    return types.ElicitResult(action="accept", content={})


async def park(client):
    return await client.session.call_tool("pay", {"amount": 1}, allow_input_required=True)


async def reply(client, parked):
    responses = dict.fromkeys(parked.input_requests, types.ElicitResult(action="accept"))
    return await client.call_tool("pay", {"amount": 1}, request_state=parked.request_state, input_responses=responses)


@both_eras
async def test_a_program_runs_once_through_approvals_that_the_client_gives_and_refuses(era):
    asked, actions = [], ["accept", "decline", "cancel"]

    async def user(context, params):
        asked.append(params.message)
        return types.ElicitResult(action=actions.pop(0))

    code = """
await tools.bump()
outcomes = await asyncio.gather(*(tools.pay(amount=n, memo="a\\n\\u202e") for n in (1, 2, 3)), return_exceptions=True)
return [outcome and outcome.code for outcome in outcomes]
"""
    async with open_runtime(mode="ptc") as scope, client_of(scope, era, elicitation_callback=user) as client:
        ran = gate_payments(scope)
        result = await client.call_tool("run_code", program(code))
    assert re.findall(r"\w+", result.content[0].text) == ["null", "NOT_APPROVED", "NOT_APPROVED"]
    assert ran == ["bump", 1]
    assert asked[0] == 'Allow pay?\nIt costs money.\n{\n  "amount": 1,\n  "memo": "a\\n\\u202e"\n}'


@both_eras
@pytest.mark.parametrize(
    "options",
    [{}, {"elicitation_callback": accept, "elicitation_capabilities": types.ElicitationCapability(url={})}],
    ids=["no elicitation", "no forms"],
)
async def test_a_client_that_cannot_ask_its_user_gets_a_denial(era, options):
    async with open_runtime() as scope, client_of(scope, era, **options) as client:
        ran = gate_payments(scope)
        result = await client.call_tool("pay", {"amount": 1})
    assert result.is_error and "needs approval" in result.content[0].text
    assert ran == []


async def test_a_parked_call_waits_for_as_long_as_it_holds_up_nothing_and_is_approved_once(autojump_clock):
    async with open_runtime() as scope, client_of(scope, "auto", elicitation_callback=accept) as client:
        ran = gate_payments(scope)
        parked = await park(client)
        await trio.sleep(3600)
        assert not (await reply(client, parked)).is_error
        with pytest.raises(MCPError, match="was answered"):
            await reply(client, parked)
    assert ran == [1]


@pytest.mark.parametrize(("arrives_at", "runs_at"), [(10, 60), (500, 500)])
async def test_an_abandoned_question_gives_way_to_the_calls_behind_it(autojump_clock, arrives_at, runs_at):
    async with open_runtime() as scope, client_of(scope, "auto", elicitation_callback=accept) as client:
        ran = gate_payments(scope)
        parked = await park(client)
        await trio.sleep(arrives_at)
        await client.call_tool("bump")
        assert trio.current_time() == runs_at
        with pytest.raises(MCPError, match="lapsed"):
            await reply(client, parked)
    assert ran == ["bump"]


async def test_a_retry_without_a_reply_is_no_approval_and_the_end_of_input_aborts_a_parked_call(autojump_clock):
    codes = []
    async with open_runtime() as scope, client_of(scope, "auto", elicitation_callback=accept) as client:
        ran = gate_payments(scope)
        scope.on("tools/result", lambda execution, result: codes.append(result.error.info.code))
        await client.call_tool("pay", {"amount": 1}, request_state=(await park(client)).request_state)
        await park(client)
    assert (ran, codes, trio.current_time()) == ([], ["NOT_APPROVED", "ABORTED_BEFORE_DISPATCH"], 0)


@both_eras
async def test_barriers_hold_across_requests_and_a_cancelled_request_aborts_only_its_call(era, autojump_clock):
    spans = {}

    async def work(label: str, seconds: int) -> None:
        start = trio.current_time()
        try:
            await trio.sleep(seconds)
        finally:
            spans[label] = (start, trio.current_time())

    async def request(name, label, seconds, patience):
        with trio.move_on_after(patience):
            await client.call_tool(name, {"label": label, "seconds": seconds})

    async with open_runtime() as scope, client_of(scope, era) as client, trio.open_nursery() as nursery:
        scope.register(tool(name="read", is_concurrency_safe=True)(work))
        scope.register(tool(name="write")(work))
        for arguments in [
            ("read", "a", 2, 99),
            ("read", "cut short", 50, 3),
            ("write", "b", 1, 99),
            ("write", "never starts", 1, 1),
            ("read", "c", 1, 99),
        ]:
            nursery.start_soon(request, *arguments)
            await wait_all_tasks_blocked()
    assert spans == {"a": (0, 2), "cut short": (0, 3), "b": (3, 4), "c": (4, 5)}


@both_eras
async def test_listed_names_suit_any_client_and_lead_to_their_own_tools(era):
    names = ["get-item", "get.item", "get_item", "get item", "é", "\ud800", "x" * 80, "x" * 81]
    async with open_runtime() as scope:
        for name in names:
            scope.register(named(name))
        async with client_of(scope, era) as client:
            listed = [tool.name for tool in (await client.list_tools()).tools]
            answers = [(await client.call_tool(name)).content[0].text for name in listed]
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in listed)
    assert (listed[0], listed[2]) == ("get-item", "get_item")
    assert answers == [name.replace("\ud800", "\\ud800") for name in names]


@both_eras
async def test_the_client_hears_once_of_a_change_and_a_large_catalogue_becomes_a_search(era):
    heard = []

    async def hear(message):
        heard.append(message.method)

    async with (
        open_runtime(mode="ptc") as scope,
        client_of(scope, era, message_handler=hear) as client,
        client.listen(tools_list_changed=True) if era == "auto" else contextlib.nullcontext(),
    ):
        scope.register(named("first"))
        await wait_all_tasks_blocked()
        (run_code,) = (await client.list_tools()).tools
        assert "async def first(self, **more: Any) -> str" in run_code.description
        heard.clear()
        scope.agent("bystander").register(named("unseen"))
        await wait_all_tasks_blocked()
        for n in range(1000):
            scope.register(named(f"big__tool{n}"))
        await wait_all_tasks_blocked()
        assert heard == ["notifications/tools/list_changed"]
        run_code, search = (await client.list_tools()).tools
        assert len(run_code.description) < 3000 and "1000 tools" in run_code.description
        assert "async def big__tool737(" in (await client.call_tool(search.name, {"query": "tool737"})).content[0].text


@both_eras
async def test_the_client_gets_a_programs_images_and_nothing_that_policy_took_out(era):
    async def redact(execution, result, next):
        return Accept(content="[redacted]") if execution.name == "run_code" else await next()

    async with open_runtime(mode="ptc") as scope, client_of(scope, era) as client:
        scope.register(named("photo", lambda arguments, value: [ImageBlock("image/png", "AAAA")]))
        scope.on("tools/post-execute", redact)
        result = await client.call_tool("run_code", program("await tools.photo()\nreturn 'secret'"))
    assert result.content == [
        types.TextContent(text="[redacted]"),
        types.ImageContent(mime_type="image/png", data="AAAA"),
    ]
    assert "secret" not in result.model_dump_json()


@both_eras
async def test_a_name_that_is_not_listed_is_a_protocol_error_but_a_tools_own_failure_is_a_result(era):
    @tool
    async def relay(n: int) -> None:
        raise ToolNotFoundError("unknown tool 'inner'")

    answered = []
    async with open_runtime() as scope:
        scope.register(relay)
        scope.on("tools/result", lambda execution, result: answered.append(execution.name))
        async with client_of(scope, era) as client:
            assert (await client.call_tool("relay", {"n": 1})).is_error
            assert (await client.call_tool("relay", {"n": []})).is_error
            with pytest.raises(MCPError, match="did you mean 'relay'") as misspelt:
                await client.call_tool("rely")
        programs_only = scope.agent("programs only")
        programs_only.present_as("ptc")
        async with client_of(programs_only, era) as client:
            with pytest.raises(MCPError, match="call it from a program") as unlisted:
                await client.call_tool("relay", {"n": 1})
    assert misspelt.value.code == unlisted.value.code == types.INVALID_PARAMS
    assert answered == ["relay", "relay", "rely", "relay"]


def javascript_length(text):
    return len(text.encode("utf-16-le")) // 2


@pytest.mark.parametrize(
    "description", ["A line.\n" * 600, "x" * 2049, "\U0001f600" * 1025], ids=["lines", "one line", "emoji"]
)
@pytest.mark.parametrize("mode", ["native", "ptc"])
async def test_without_a_search_a_long_description_goes_on_in_the_schema(mode, description):
    async with open_runtime(mode=mode) as scope:
        scope.register(attrs.evolve(named("long"), description=description))
        async with client_of(scope, "auto") as client:
            (listed,) = (await client.list_tools()).tools
        whole = description if mode == "native" else scope.sdk_prompt()
    start, _, notice = listed.description.rpartition("\n")
    assert 1000 < javascript_length(listed.description) <= 2048 and "schema's description" in notice
    assert "".join((start + listed.input_schema["description"]).split()).endswith("".join(whole.split()))


async def test_with_a_search_a_long_description_is_found_whole_and_a_short_one_is_untouched():
    async with open_runtime(mode="both", max_prompt_chars=1) as scope:
        scope.register(attrs.evolve(named("long"), description="Words. " * 500 + "The end."))
        scope.register(attrs.evolve(named("short"), description="x" * 2048))
        for n in range(200):
            scope.register(named(f"server{n}__tool"))
        async with client_of(scope, "auto") as client:
            listed = {tool.name: tool.description for tool in (await client.list_tools()).tools}
            found = await client.call_tool("search_tool_docs", {"query": "long short"})
    assert max(map(len, listed.values())) == 2048 and listed["short"] == "x" * 2048
    assert listed["long"].endswith("[search_tool_docs has the rest.]") and "search_tool_docs" in listed["run_code"]
    assert "The end." in found.content[0].text and "async def short(" in found.content[0].text


async def test_serving_ends_with_the_error_if_the_log_cannot_be_written():
    class FullDisk:
        def append(self, event):
            if event["type"] == "tool/call":
                raise OSError("no space left")

    with pytest.RaisesGroup(pytest.RaisesExc(match="no space left"), flatten_subgroups=True):
        async with open_runtime(log=FullDisk()) as scope, client_of(scope, "auto") as client:
            ran = gate_payments(scope)
            with contextlib.suppress(MCPError):
                await client.call_tool("bump")
    assert ran == []


def reports_to(heard):
    async def hear(progress, total, message):
        heard.append((round(progress, 6), total, message))

    return hear


@both_eras
async def test_progress_reaches_the_client_that_asked_and_always_rises(era):
    heard, other = [], []

    @tool(is_concurrency_safe=True)
    def index(ctx: ToolRunContext) -> None:
        ctx.progress("opening \ud800")
        ctx.progress(done=1, total=3)
        ctx.progress("a.txt")
        ctx.progress(done=3, total=3)

    async with open_runtime(mode="both") as scope:
        scope.register(index)
        async with client_of(scope, era) as client:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(client.call_tool, "index", {}, None, reports_to(heard))
                nursery.start_soon(
                    client.call_tool, "run_code", program("await tools.index()"), None, reports_to(other)
                )
                nursery.start_soon(client.call_tool, "index", {})
            await wait_all_tasks_blocked()
    assert sorted(heard) == [(0, None, "opening \\ud800"), (1, 3, None), (1.001, 3, "a.txt"), (3, 3, None)]
    assert sorted(other) == [
        (0, None, "index: opening \\ud800"),
        (0.001, None, "index: 1/3"),
        (0.002, None, "index: a.txt"),
        (0.003, None, "index: 3/3"),
    ]


@both_eras
async def test_a_flood_of_progress_after_an_approval_ends_with_its_last_report(era):
    heard = []

    @tool
    async def count(ctx: ToolRunContext) -> None:
        for done in range(1, 10_001):
            ctx.progress(done=done)

    async with open_runtime() as scope:
        scope.register(count)
        permissions(scope, ask=["count"])
        async with client_of(scope, era, elicitation_callback=accept) as client:
            assert not (await client.call_tool("count", {}, progress_callback=reports_to(heard))).is_error
            await wait_all_tasks_blocked()
    assert sorted(done for done, _, _ in heard) == list(range(9_901, 10_001))


@both_eras
async def test_a_mounted_tool_keeps_its_title_and_hints(era):
    hints = {"readOnlyHint": True, "destructiveHint": False, "idempotentHint": True, "openWorldHint": False}
    server = odd_server({"tools/list": {"tools": [spec("a", title="Look", annotations=hints), spec("b")]}})
    async with open_runtime() as scope, mount(scope, {"s": server}), client_of(scope, era) as client:
        hinted, plain = (await client.list_tools()).tools
        assert not (scope.get("s__a").read_only or scope.get("s__a").idempotent)
    assert (hinted.title, hinted.annotations.model_dump(by_alias=True, exclude_none=True)) == ("Look", hints)
    assert plain.annotations is None


@both_eras
async def test_only_a_read_only_tool_is_hinted_to_be_one(era):
    async with open_runtime(mode="both", max_prompt_chars=1) as scope, client_of(scope, era) as client:
        scope.register(attrs.evolve(named("look"), read_only=True))
        scope.register(attrs.evolve(named("poke"), is_concurrency_safe=True, idempotent=True))
        await wait_all_tasks_blocked()
        tools = (await client.list_tools()).tools
    hints = {each.name: each.annotations and each.annotations.read_only_hint for each in tools}
    assert hints == {"look": True, "poke": None, "run_code": None, "search_tool_docs": True}


async def test_a_program_needs_no_description():
    async with open_runtime(mode="ptc") as scope, client_of(scope, "auto") as client:
        assert (await client.list_tools()).tools[0].input_schema["required"] == ["code"]
        assert (await client.call_tool("run_code", {"code": "return 6 * 7"})).content[0].text == "42"
