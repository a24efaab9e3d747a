"""The copy of a schema that is sent, strict or not, and the way back from it."""

import json
import re
from typing import Annotated, NotRequired, TypedDict

import jsonschema
import pytest
from pydantic import Field

from dsh_sched import FullSchema, ToolCall, open_runtime, tool
from providers.sample_tools import BY_ID, BY_NAME, NUMBER, TEXT, Point, holding, samples, taking
from providers.wire_formats import ANTHROPIC, CHAT, RESPONSES, assert_fits, checked, codes, defined

SAMPLES = samples()


async def sent(api, *definitions, **options):
    async with open_runtime() as runtime:
        for definition in definitions:
            runtime.register(definition)
        tools = api.provider.tools(runtime, **options)
    assert_fits(list[api.tool_type], tools)
    return api.schemas(tools)


def nodes_of(node):
    yield node
    children = [*node.get("properties", {}).values(), *node.get("$defs", {}).values()]
    children += [child for keyword in ("anyOf", "allOf", "prefixItems") for child in node.get(keyword, ())]
    children += [node["items"]] if "items" in node else []
    children += [node["additionalProperties"]] if isinstance(node.get("additionalProperties"), dict) else []
    for child in children:
        yield from nodes_of(child)


def with_nulls(value, node, root):
    """What a model would write under OpenAI's strict mode."""
    if "$ref" in node:
        return with_nulls(value, root["$defs"][node["$ref"].rpartition("/")[2]], root)
    for branch in node.get("anyOf", ()):
        filled = with_nulls(value, branch, root)
        if jsonschema.Draft202012Validator({**branch, "$defs": root.get("$defs", {})}).is_valid(filled):
            return filled
    if isinstance(value, list) and "items" in node:
        return [with_nulls(item, node["items"], root) for item in value]
    if isinstance(value, dict) and "properties" in node:
        return value | {key: with_nulls(value.get(key), child, root) for key, child in node["properties"].items()}
    return value


@pytest.mark.parametrize("name", SAMPLES)
async def test_the_copy_has_nothing_that_a_server_refuses_and_admits_good_arguments(api, name):
    definition, good = SAMPLES[name]
    ((schema, is_strict),) = await sent(api, definition)
    jsonschema.Draft202012Validator.check_schema(schema)
    jsonschema.validate(good, schema)
    assert (schema["type"], "properties" in schema, is_strict) == ("object", True, False)
    assert not schema.keys() & {"anyOf", "oneOf", "allOf", "enum", "not", "$ref", "$schema"}
    for node in nodes_of(schema):
        assert isinstance(node, dict)
        assert "items" in node or "array" not in node.get("type", ())
        assert "$ref" not in node or node["$ref"].removeprefix("#/$defs/") in schema["$defs"]
        assert re.fullmatch(r"\^[^\\]*\$", node.get("pattern", "^$"))
        if api is ANTHROPIC:
            assert all(re.fullmatch(r"[\w.-]{1,64}", key, re.ASCII) for key in node.get("properties", ()))


async def test_a_schema_that_every_server_takes_is_sent_as_it_is(api):
    definition = taking("f", Annotated[list[Point], Field(max_length=5, description="Corners")])
    assert await sent(api, definition) == [(definition.parameters, False)]


async def test_the_model_is_told_what_the_copy_lacks_and_the_pipeline_enforces_it(api, run):
    async with open_runtime() as runtime:
        for name in ("mixed", "unanchored", "root_any_of"):
            runtime.register(SAMPLES[name][0])
        _, (pattern, _), (union, _) = api.schemas(api.provider.tools(runtime))
        assert '"pattern": "\\\\d"' in pattern["properties"]["x"]["description"]
        assert (list(union["properties"]), union["required"]) == (["kind", "id", "name"], ["kind"])
        assert '["kind", "name"]' in union["description"]
        calls = [("a", "mixed", '{"x": ["a", "b"]}'), ("b", "unanchored", '{"x": "a"}')]
        assert codes(await run(runtime, [*calls, ("c", "root_any_of", '{"kind": "id"}')])) == ["INVALID_ARGS"] * 3


async def test_an_aliased_key_is_mapped_back_before_policy():
    inner = {"type": "object", "properties": {"a[b]": NUMBER}}
    schema = {"properties": {"$filter": {"type": "array", "items": inner}, "free": {}}, "required": ["$filter"]}
    seen = []
    async with open_runtime() as runtime:
        runtime.register(defined("f", FullSchema(schema)))
        runtime.guard(lambda execution: seen.append(execution.arguments))
        ((copy, _),) = ANTHROPIC.schemas(ANTHROPIC.provider.tools(runtime))
        (outer,) = copy["required"]
        (nested,) = copy["properties"][outer]["items"]["properties"]
        written = {outer: [{nested: "1"}], "free": {outer: 2}}
        calls = [("a", "f", json.dumps(written)), ("b", "f", json.dumps({outer: [], "$filter": [{}]}))]
        turn = await ANTHROPIC.provider.run(runtime, ANTHROPIC.reply(calls))
        assert CHAT.schemas(CHAT.provider.tools(runtime))[0][0]["required"] == ["$filter"]
    assert seen == [{"$filter": [{"a[b]": 1}], "free": {outer: 2}}]
    assert ANTHROPIC.arguments([turn.assistant])[0] == written
    assert "mean the same" in checked(ANTHROPIC, turn)[1]


async def test_more_tools_than_chat_completions_takes_get_a_warning():
    definitions = [defined(f"t{number}", {}) for number in range(129)]
    assert len(await sent(CHAT, *definitions[1:])) == 128
    assert len(await sent(RESPONSES, *definitions)) == 129
    with pytest.warns(UserWarning, match=r"129 tools.*at most 128.*restrict.*ptc"):
        assert len(await sent(CHAT, *definitions)) == 129


@pytest.mark.parametrize("name", SAMPLES)
async def test_a_strict_tool_keeps_the_rules_and_runs_what_they_force_and_another_is_sent_as_usual(api, name):
    definition, good = SAMPLES[name]
    ((schema, is_strict),) = await sent(api, definition, strict=True)
    if not is_strict:
        assert [(schema, False)] == await sent(api, definition)
        return
    for node in nodes_of(schema):
        assert node.keys() & {"type", "anyOf"} or list(node) == ["$ref"]
        assert not node.keys() & {"default", "oneOf", "allOf", "prefixItems", "uniqueItems", "maxLength"}
        assert api is not ANTHROPIC or not node.keys() & {"minimum", "maximum", "maxItems"}
        if "object" in node.get("type", ()):
            assert node["additionalProperties"] is False
            assert api is ANTHROPIC or node["required"] == list(node["properties"])
    written = good if api is ANTHROPIC else with_nulls(good, schema, schema)
    jsonschema.validate(written, schema)
    async with open_runtime() as runtime:
        runtime.register(definition)
        turn = await api.provider.run(runtime, api.reply([("a", name, json.dumps(written))]))
    assert (codes(turn), turn.batch.calls[0].arguments) == (["ok"], good)


class Update(TypedDict):
    due: NotRequired[str | None]


async def test_a_tool_is_strict_unless_the_model_could_then_not_say_all_that_it_takes(api):
    expected = {"pair": True, "literal": True, "union": True, "typed_dict": True, "root_all_of": True}
    expected |= {"list": False, "dict": False, "any": False, "root_any_of": False, "pattern_keys": False}
    expected |= {"recursive": api is not ANTHROPIC}
    definitions = [SAMPLES[name][0] for name in expected]
    definitions += [defined("open", {}), taking("update", Update)]
    is_strict = [is_strict for _, is_strict in await sent(api, *definitions, strict=True)]
    assert is_strict == [*expected.values(), False, api is ANTHROPIC]


@pytest.mark.parametrize(
    ("schema", "room"),
    [
        (holding(TEXT, required=["x"]), 20),
        ({"properties": dict.fromkeys("abcde", TEXT)}, 4),
        (holding({"type": ["string", "null"]}, required=["x"]), 16),
    ],
)
async def test_anthropics_limits_on_a_request_are_kept(schema, room):
    definitions = [defined(f"t{number}", FullSchema(schema)) for number in range(22)]
    is_strict = [is_strict for _, is_strict in await sent(ANTHROPIC, *definitions, strict=True)]
    assert is_strict == [True] * room + [False] * (22 - room)


async def test_openais_limits_on_a_schema_are_kept():
    def nested(depth):
        return holding(nested(depth - 1)) if depth else TEXT

    schemas = [nested(10), nested(11), holding({"enum": list(range(1000))}), holding({"enum": list(range(1001))})]
    definitions = [defined(f"t{number}", FullSchema(schema)) for number, schema in enumerate(schemas)]
    assert [is_strict for _, is_strict in await sent(CHAT, *definitions, strict=True)] == [True, False, True, False]


async def test_slips_are_corrected_before_policy_and_only_for_the_providers(api, run):
    @tool
    async def find(query: str, limit: int = 10, exact: bool = False, after: str | None = "start") -> list:
        """Find."""
        return [query, limit, exact, after]

    seen = []
    written = [{"query": "5", "limit": "5", "exact": "true"}, {"query": "q", "limit": None, "after": None}]
    written += [{"query": None}, {"query": "q", "unknown": None}]
    async with open_runtime() as runtime:
        runtime.register(find)
        runtime.guard(lambda execution: seen.append(execution.arguments))
        turn = await run(runtime, [(f"c{n}", "find", json.dumps(one)) for n, one in enumerate(written)])
        assert (await runtime.execute(ToolCall("p", "find", written[1]))).is_error
    assert checked(api, turn)[:2] == ['["5",5,true,"start"]', '["q",10,false,null]']
    corrected = [{"query": "5", "limit": 5, "exact": True}, {"query": "q", "after": None}, *written[2:]]
    assert seen[:4] == [{"limit": 10, "exact": False, "after": "start", **arguments} for arguments in corrected]
    assert codes(turn)[2:] == ["INVALID_ARGS"] * 2


async def test_a_tag_says_which_member_of_a_union_judges_a_slip():
    other = {"properties": {"kind": {"const": "other"}, "id": {"type": ["string", "null"]}}}
    schema = holding({"type": "array", "items": {"anyOf": [BY_ID, BY_NAME, other]}})
    written = [{"kind": "id", "id": "1", "name": "n"}, {"kind": "other", "id": "1"}, {"kind": "other", "id": None}]
    async with open_runtime() as runtime:
        runtime.register(defined("f", FullSchema(schema)))
        (call,) = CHAT.provider.calls(runtime, CHAT.reply([("a", "f", json.dumps({"x": written}))]))
    assert call.arguments == {"x": [{**written[0], "id": 1}, *written[1:]]}


async def test_a_slip_deep_in_a_recursive_union_is_found_without_trying_every_path():
    branch = holding({"$ref": "#/$defs/e"})
    schema = {**branch, "$defs": {"e": {"anyOf": [NUMBER, *({**branch, "title": title} for title in "abc")]}}}
    async with open_runtime() as runtime:
        runtime.register(defined("f", FullSchema(schema)))
        (call,) = CHAT.provider.calls(runtime, CHAT.reply([("a", "f", '{"x": ' * 60 + '"5"' + "}" * 60)]))
    assert json.dumps(call.arguments) == '{"x": ' * 60 + "5" + "}" * 60
