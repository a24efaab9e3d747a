"""A server's tools: their schemas, names, values and list."""

import json
import sys

import attrs
import pytest

from dsh_sched import Deny, ImageBlock, TextBlock, ToolCall, open_runtime
from dsh_sched.mcp import mount
from mcp_tests.rig import PATIENT_MS, SDK_STREAMS, call, code_of, odd_server, program, spec, until

pytestmark = SDK_STREAMS
one_wire = pytest.mark.parametrize("remote", ["stdio-2026"], indirect=True)
COUNT = {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]}


def text(words):
    return {"type": "text", "text": words}


def names(scope):
    return [schema.name for schema in scope.schemas()]


async def test_schemas_are_enforced_in_full_and_a_broken_one_spoils_only_its_tool(remote, caplog):
    node = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/Node"}}}}
    tree = spec("tree", {"root": {"$ref": "#/$defs/Node"}})
    tree["inputSchema"]["$defs"] = {"Node": node}
    remote.offer(
        tree,
        spec("dangling", {"x": {"$ref": "#/$defs/Gone"}}),
        spec("listed", {"n": {"type": ["integer", "null"]}}),
        spec("twin", {"n": {"anyOf": [{"type": "integer"}, {"type": "null"}]}}),
    )
    async with remote.mounted("both") as scope:
        (problem,) = remote.problems
        assert "'dangling' is left out" in problem and "#/$defs/Gone" in problem
        assert caplog.messages.count(problem) == 1
        assert names(scope) == ["s__tree", "s__listed", "s__twin", "run_code"]
        assert not (await call(scope, "s__tree", root={"kids": [{"kids": []}]})).is_error
        assert code_of(await call(scope, "s__tree", root={"kids": [{"kids": 1}]})) == "INVALID_ARGS"
        for name in ("s__listed", "s__twin"):
            assert [code_of(await call(scope, name, n=n)) for n in (3, None, [])] == [None, None, "INVALID_ARGS"]
            assert f"{name}(self, *, n: int | None = ...)" in scope.sdk_prompt()
    calls = remote.events("call")
    assert [event["arguments"] for event in calls[1:]] == [{"n": 3}, {"n": None}] * 2
    assert {event["protocol"][:4] for event in calls} == {remote.era}


async def test_a_program_calls_odd_names_and_stops_at_a_server_error(remote):
    odd = ["get-item", "get.item", "get_item", "class"]
    remote.offer(*map(spec, odd), spec("save"))
    async with remote.mounted("ptc") as scope:
        result = await call(scope, "run_code", **program(f"return [await tools['s__' + n]() for n in {odd}]"))
        assert [json.loads(answer)["name"] for answer in result.value["result"]] == odd

        failure = {"content": [text("quota exceeded")], "isError": True}
        code = f"answer = await tools.s__get_item(do='answer', result={failure})\nawait tools.s__save(data=answer)"
        result = await call(scope, "run_code", **program(code))
        assert "ToolCallError" in result.text and "quota exceeded" in result.text
    assert [event["name"] for event in remote.events("call")] == [*odd, "get_item"]


async def test_a_thousand_tools_load_over_pages_and_are_found_by_search(remote):
    remote.offer(
        *(spec(f"tool_{n}", description=f"Does job {n}.") for n in range(999)),
        spec("refund", {"invoice": {"type": "string"}}, description="Give a customer their money back."),
    )
    async with remote.mounted("ptc") as scope:
        assert len(names(scope)) == 1002
        assert len(scope.sdk_prompt()) < 3000 and "1000 tools" in scope.sdk_prompt()
        found = await call(scope, "search_tool_docs", query="money back")
        assert "async def s__refund(self, *, invoice: str" in found.text


async def test_the_scope_follows_the_servers_list(remote):
    remote.offer(spec("act"), spec("old"), spec("changing"))
    async with remote.mounted() as scope:
        unchanged = scope.get("s__act")
        for added in ("first", "second"):
            remote.offer(spec("act"), spec(added), spec("changing", {added: {"type": "integer"}}))
            await call(scope, "s__act", do="announce")
            await until(lambda added=added: scope.get(f"s__{added}"))
            assert sorted(names(scope)) == ["s__act", "s__changing", f"s__{added}"]
            assert code_of(await call(scope, "s__changing", **{added: "x"})) == "INVALID_ARGS"
        assert scope.get("s__act") is unchanged
        if remote.era == "2026":
            await call(scope, "s__act", do="end-subscriptions")
            remote.offer(spec("unannounced"))
            await until(lambda: names(scope) == ["s__unannounced"])


@pytest.mark.parametrize("remote", ["stdio-2025", "http-2026"], indirect=True)
async def test_the_value_is_the_structured_content_or_else_the_text(remote):
    remote.offer(spec("typed", outputSchema=COUNT), spec("plain"))
    async with remote.mounted("both") as scope:

        async def answer(name, *content, **more):
            return await call(scope, name, do="answer", result={"content": content, **more})

        assert "s__typed(self) -> STypedResult" in scope.sdk_prompt()
        assert "s__plain(self) -> str" in scope.sdk_prompt()
        for name in ("s__typed", "s__plain"):
            result = await answer(name, text("Two."), structuredContent={"count": 2})
            assert (result.value, result.text) == ({"count": 2}, "Two.")
            assert json.loads((await answer(name, structuredContent={"count": 2})).text) == {"count": 2}
        assert (await answer("s__plain", text('{"a":'), text("1}"))).value == '{"a":\n1}'
        assert (await answer("s__plain")).value == ""
        assert (await answer("s__plain", text("é" * 700_000))).value == "é" * 700_000
        assert code_of(await answer("s__typed", structuredContent={"count": "2"})) == "INVALID_TOOL_OUTPUT"
        assert code_of(await answer("s__typed", text("Two."))) == "INVALID_TOOL_OUTPUT"
        failed = await answer("s__typed", text("no access"), isError=True)
        assert (code_of(failed), failed.text) == ("MCP_TOOL_ERROR", "Error: no access")
        refused = await call(scope, "s__plain", do="refuse")
        assert code_of(refused) == "MCP_ERROR" and "no such project" in refused.text
        assert code_of(await call(scope, "s__plain", word="\ud800")) == "INVALID_ARGS"

        result = await answer(
            "s__plain",
            {"type": "image", "mimeType": "image/png", "data": "AAAA"},
            {"type": "resource", "resource": {"uri": "memo://a", "text": "A memo."}},
            {"type": "resource", "resource": {"uri": "memo://b", "mimeType": "image/gif", "blob": "BBBB"}},
            {"type": "resource", "resource": {"uri": "memo://c", "blob": "CCCC"}},
            {"type": "resource_link", "uri": "memo://d", "name": "d"},
            {"type": "audio", "mimeType": "audio/wav", "data": "EEEE"},
        )
        assert result.content == [
            ImageBlock("image/png", "AAAA"),
            TextBlock("A memo."),
            ImageBlock("image/gif", "BBBB"),
            TextBlock("[binary resource memo://c, not shown]"),
            TextBlock("[resource d: memo://d]"),
            TextBlock("[audio/wav audio, not shown]"),
        ]
    assert len(remote.events("started")) == 1


@one_wire
async def test_a_value_that_a_wrapper_redacts_is_not_shown_as_the_server_wrote_it(remote):
    async def redact(execution, next):
        return attrs.evolve(await next(), value="[redacted]")

    async with remote.mounted() as scope:
        scope.on("tools/execute", redact)
        assert (await call(scope, "s__act", password="hunter2")).text == "[redacted]"


@pytest.mark.parametrize(
    ("parallel", "kinds"),
    [
        (None, ["parallel", "exclusive"]),
        (False, ["exclusive", "exclusive"]),
        ({"write": True}, ["parallel", "parallel"]),
    ],
)
async def test_the_read_only_hint_makes_a_tool_parallel_unless_overridden_and_grants_nothing(parallel, kinds):
    async def deny(execution, next):
        return Deny("not today")

    server = odd_server({"tools/list": {"tools": [spec("read", annotations={"readOnlyHint": True}), spec("write")]}})
    async with open_runtime() as scope, mount(scope, {"s": attrs.evolve(server, parallel=parallel)}):
        assert [scope.execution_mode(ToolCall("", name)).kind for name in names(scope)] == kinds
        scope.on("tools/pre-execute", deny)
        assert (await call(scope, "s__read")).text == "Error: not today"


async def test_tools_can_be_left_out_and_a_misspelt_one_is_reported():
    server = odd_server({"tools/list": {"tools": [spec("a"), spec("b"), spec("c")]}})
    servers = {
        "x": attrs.evolve(server, include_tools=["a", "b"], exclude_tools=["b", "cc"]),
        "y": attrs.evolve(server, include_tools=[]),
    }
    async with open_runtime() as scope, mount(scope, servers) as problems:
        assert names(scope) == ["x__a"]
        assert problems == ["MCP server 'x': its config names 'cc', but it has no such tool"]


async def test_malformed_entries_and_results_spoil_only_themselves():
    tools = [
        {"name": "no_schema\x1b[2J"},
        {"name": "array", "inputSchema": {"type": "array"}},
        spec("bad_type", {"x": {"type": "text"}}),
        spec("bad_output", outputSchema={"type": "object", "$ref": "#/nowhere"}),
        7,
        {"name": "untyped", "inputSchema": {}},
        spec("untyped"),
    ]
    server = odd_server({"tools/list": {"tools": tools}, "tools/call": {"content": "words"}})
    async with open_runtime() as scope, mount(scope, {"s": server}) as problems:
        assert names(scope) == ["s__untyped"]
        assert len(problems) == 6 and all(problem.isprintable() for problem in problems)
        for _ in range(2):
            assert "gave a malformed result" in (await call(scope, "s__untyped")).text


def page(tools, cursor=None):
    return {"tools": [spec(name) for name in tools], "nextCursor": cursor}


@pytest.mark.parametrize(
    ("pages", "mounted", "problem"),
    [
        pytest.param({}, "", None, id="no tools"),
        pytest.param({None: page("a", ""), "": page("b", "2"), "2": page("c")}, "abc", None, id="empty cursor"),
        pytest.param({None: page("a", ""), "": page("a", "")}, "a", None, id="empty cursor for the end"),
        pytest.param({None: page("a", "2"), "2": page("b", ""), "": page("a", "2")}, "ab", None, id="and after pages"),
        pytest.param({None: page("a", "")}, "a", None, id="empty cursor that is refused"),
        pytest.param({None: page("", "2"), "2": page("a")}, "a", None, id="empty page"),
        pytest.param({None: page("ab", 2), "2": page("bc")}, "abc", None, id="number, and overlap"),
        pytest.param({None: page("a", "x"), "x": page("b", "x")}, "ab", "in a circle", id="cursor never changes"),
        pytest.param({None: page("a", "2")}, "a", "a page of its list failed", id="later page refused"),
        pytest.param({None: page("a", "2"), "2": {"tools": 5}}, "a", "a page of its list failed", id="or malformed"),
        pytest.param({None: "endless"}, "t", "past 1,000 pages", id="always a new cursor"),
    ],
)
async def test_paging_follows_any_cursor_and_ends_with_the_tools_so_far(pages, mounted, problem):
    answers = {f"tools/list {cursor}": answer for cursor, answer in pages.items()}
    if pages.get(None) == "endless":
        answers["tools/list"] = "endless"
    server = attrs.evolve(odd_server(answers), connect_timeout_ms=PATIENT_MS)
    async with open_runtime() as scope, mount(scope, {"s": server}) as problems:
        assert names(scope) == [f"s__{name}" for name in mounted]
        assert [problem in reported for reported in problems] == ([True] if problem else [])


async def test_a_block_that_cannot_be_read_costs_only_itself_and_a_value_needs_no_content():
    def answering(result):
        return odd_server({"tools/list": {"tools": [spec("t")]}, "tools/call": result})

    servers = {
        "blocks": answering({"content": [text("Done."), {"type": "video"}, {"type": "image"}]}),
        "value": answering({"structuredContent": {"count": 2}}),
    }
    async with open_runtime() as scope, mount(scope, servers):
        done, *unread = (await call(scope, "blocks__t")).content
        assert done == TextBlock("Done.") and ["not shown" in block.text for block in unread] == [True, True]
        assert (await call(scope, "value__t")).value == {"count": 2}


@one_wire
async def test_an_error_keeps_its_images_unless_a_wrapper_has_replaced_it(remote):
    async def redact(execution, next):
        return attrs.evolve(await next(), content=[TextBlock("[redacted]")])

    image = {"type": "image", "mimeType": "image/png", "data": "AAAA"}
    failure = {"content": [text("no such button"), image], "isError": True}
    async with remote.mounted("both") as scope:
        run = await call(scope, "run_code", **program(f"await tools.s__act(do='answer', result={failure})"))
        assert run.is_error and [shown.content for shown in run.additional_contexts] == [
            [ImageBlock("image/png", "AAAA")]
        ]
        result = await call(scope, "s__act", do="answer", result=failure)
        assert code_of(result) == "MCP_TOOL_ERROR"
        assert result.content == [TextBlock("Error: no such button"), ImageBlock("image/png", "AAAA")]
        wordless = await call(scope, "s__act", do="answer", result={"content": [image], "isError": True})
        assert wordless.is_error and wordless.content[1:] == [ImageBlock("image/png", "AAAA")]
        scope.on("tools/execute", redact)
        assert (await call(scope, "s__act", do="answer", result=failure)).content == [TextBlock("[redacted]")]


async def test_tools_register_in_the_order_of_the_config_and_a_taken_name_is_reported():
    quick = odd_server({"tools/list": {"tools": [spec("t")]}})
    late = "import runpy, sys, time; time.sleep(0.2); sys.argv.pop(0); runpy.run_path(sys.argv[0])"
    slow = attrs.evolve(quick, command=sys.executable, args=["-c", late, *quick.args])
    async with open_runtime() as scope, mount(scope, {"slow": slow, "quick": quick}):
        async with mount(scope, {"quick": quick}) as problems:
            assert "already registered" in problems[0]
        assert names(scope) == ["slow__t", "quick__t"]


async def test_a_servers_progress_becomes_activity(remote):
    heard = []

    def hear(activity):
        if activity.kind == "progress":
            heard.append((activity.name, activity.done, activity.total, activity.message))
            (remote.folder / "go").touch()

    async with remote.mounted() as scope:
        scope.on("tools/activity", hear)
        assert not (await call(scope, "s__act", do="wait", reports=[[1, 4, "cloning"]])).is_error
    assert heard == [("s__act", 1, 4, "cloning")]


@one_wire
async def test_only_the_config_makes_a_tool_idempotent(remote):
    remote.offer(spec("named"), spec("hinted", annotations={"idempotentHint": True, "readOnlyHint": True}))
    async with remote.mounted(idempotent=["named", "misspelt"]) as scope:
        assert [scope.get(name).idempotent for name in ("s__named", "s__hinted")] == [True, False]
        assert remote.problems == ["MCP server 's': its config names 'misspelt', but it has no such tool"]


async def test_a_null_in_place_of_an_empty_keyword_mounts_and_the_rest_of_the_schema_holds():
    inner = {"type": "object", "properties": [], "required": None}
    properties = {"required": {"const": None, "enum": None}, "rows": {"type": "array", "items": {"anyOf": [inner]}}}
    tool = {"name": "t", "inputSchema": {"type": "object", "properties": properties, "required": None}}
    tools = [
        tool | {"outputSchema": inner},
        {"name": "bare", "inputSchema": {"properties": None}, "outputSchema": None},
    ]
    server = odd_server({"tools/list": {"tools": tools}, "tools/call": {"structuredContent": {}}})
    async with open_runtime() as scope, mount(scope, {"s": server}) as problems:
        assert problems == []
        results = [await call(scope, "s__t", **given) for given in ({"rows": [{}]}, {"required": 1}, {"rows": [1]})]
    assert [code_of(result) for result in results] == [None, "INVALID_ARGS", "INVALID_ARGS"]


@pytest.mark.parametrize("remote", ["stdio-2026"], indirect=True)
async def test_a_list_whose_time_has_run_out_is_read_again_with_no_notice(remote):
    (remote.folder / "short-ttl").touch()
    async with remote.mounted() as scope:
        for name in ("second", "third"):  # Subscribing reads the list once more too.
            remote.offer(spec(name))
            await until(lambda name=name: scope.get(f"s__{name}"))
        assert [schema.name for schema in scope.schemas()] == ["s__third"]


@pytest.mark.parametrize("remote", ["stdio-2026"], indirect=True)
async def test_a_server_may_ask_to_be_called_again_for_as_long_as_the_timeout_allows(remote):
    async with remote.mounted() as scope:
        assert not (await call(scope, "s__act", do="poll", rounds=11)).is_error
    async with remote.mounted(timeout_ms=200) as scope:
        assert code_of(await call(scope, "s__act", do="poll", rounds=1000)) == "TOOL_TIMEOUT"


@pytest.mark.parametrize("remote", ["stdio-2025", "stdio-2026"], indirect=True)
async def test_a_request_for_input_fails_the_call_with_a_code_and_the_address_to_open(remote):
    page = {"mode": "url", "message": "Link your account.", "url": "https://example.com/link?a=1", "elicitationId": "1"}
    form = {"message": "Which one?", "requestedSchema": {"type": "object", "properties": {}}}
    async with remote.mounted() as scope:
        for params in [page] if remote.era == "2025" else [page, form]:
            result = await call(scope, "s__act", do="ask", params=params)
            assert code_of(result) == "MCP_INPUT_REQUIRED"
            assert params["message"] in result.text and params.get("url", "") in result.text
