"""The prompt is valid Python, stable, and safe against any name or description."""

import ast
import dataclasses
import random
import sys
import types
import typing
from typing import Any, Literal

import pytest

from dsh_sched import FullSchema, ToolCall, ToolDefinition, ToolOutputDefinition, open_runtime, tool


async def nothing(arguments, context):
    return None


def raw_tool(name, parameters=None, output=None, description="A tool."):
    return ToolDefinition(
        name=name,
        description=description,
        parameters=FullSchema(parameters or {"type": "object"}),
        output=ToolOutputDefinition(FullSchema(output or {})),
        execute=nothing,
    )


async def prompt_of(*tools, **options):
    async with open_runtime(**options) as runtime:
        for definition in tools:
            runtime.register(definition)
        return runtime.sdk_prompt()


@pytest.fixture
def load(monkeypatch):
    def load(prompt):
        module = types.ModuleType("stubs")
        monkeypatch.setitem(sys.modules, "stubs", module)
        exec(prompt, vars(module))
        return module

    return load


@dataclasses.dataclass
class Node:
    label: str
    children: "list[Node]"


@tool
async def prune(tree: Node, order: Literal["pre", "post"] = "pre", depth: int | None = None) -> list[Node]:
    """Cut a tree down.

    Args:
        depth: How many levels to keep.
    """
    return [tree]


async def test_arguments_and_result_are_typed_with_recursion_and_unions(load):
    stubs = load(await prompt_of(prune))
    hints = typing.get_type_hints(stubs.Tools.prune)
    node = hints.pop("tree")
    assert hints == {"order": Literal["pre", "post"], "depth": int | None, "return": list[node]}
    assert typing.get_type_hints(node) == {"label": str, "children": list[node]}
    assert stubs.Tools.prune.__kwdefaults__ == {"order": "pre", "depth": None}
    assert "Cut a tree down." in stubs.Tools.prune.__doc__
    assert "depth: How many levels to keep." in stubs.Tools.prune.__doc__


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"type": ["integer", "null"]}, int | None),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, int | None),
        ({"oneOf": [{"type": "string"}, {"type": "array", "items": {"type": "number"}}]}, str | list[float]),
        ({"type": "object", "additionalProperties": {"type": "boolean"}}, dict[str, bool]),
        ({"enum": ["a", 1, None]}, Literal["a", 1] | None),
        ({"allOf": [{"$ref": "#/$defs/Id"}], "$defs": {"Id": {"type": "string"}}}, str),
        ({"allOf": [{"$ref": "#id"}], "$defs": {"Id": {"$anchor": "id", "type": "string"}}}, str),
        ({"type": "array", "prefixItems": [{"type": "string"}], "items": {"type": "integer"}}, list[str | int]),
        ({"type": "array", "items": {"type": "string"}, "allOf": [{"minItems": 1}]}, list[str]),
        ({"not": {"type": "null"}}, Any),
    ],
    ids=str,
)
async def test_a_schema_becomes_its_python_type(load, schema, expected):
    stubs = load(await prompt_of(raw_tool("f", output=schema)))
    assert typing.get_type_hints(stubs.Tools.f)["return"] == expected


A = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
B = {"type": "object", "properties": {"b": {"type": "integer"}}, "required": ["b"]}


@pytest.mark.parametrize(
    ("schema", "signature"),
    [
        ({**A, "allOf": [B]}, "*, a: str, b: int"),
        ({**A, "$ref": "#/$defs/B", "$defs": {"B": B}}, "*, a: str, b: int"),
        ({**A, "oneOf": [B, {}]}, "*, a: str, b: int = ..."),
        ({"type": "object", "required": ["q"]}, "*, q: Any"),
        ({"type": "object"}, "**more: Any"),
    ],
)
async def test_every_argument_is_declared_however_the_schema_is_composed(schema, signature):
    assert f"async def f(self, {signature}) ->" in await prompt_of(raw_tool("f", schema))


async def test_notes_on_branches_items_and_definitions_are_kept_and_a_shared_type_is_declared_once():
    properties = {
        "day": {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]},
        "ids": {"type": "array", "items": {"type": "string", "description": "Such as U123"}},
        "colour": {"$ref": "#/$defs/Colour"},
    }
    schema = {"type": "object", "properties": properties, "$defs": {"Colour": {"enum": [1], "description": "A paint."}}}
    prompt = await prompt_of(raw_tool("f", schema), raw_tool("g", schema))
    assert [prompt.count(note) for note in ('format "date"', "Such as U123", "A paint.")] == [2, 2, 1]


async def test_the_same_tools_give_the_same_bytes_in_any_order():
    point = {"type": "object", "properties": {"at": {"type": "object", "properties": {"x": {"type": "number"}}}}}
    tools = [prune, *(raw_tool(name, point, point) for name in ("get-item", "get.item", "get_item", "class"))]
    prompts = {await prompt_of(*random.Random(seed).sample(tools, len(tools))) for seed in range(8)}
    assert len(prompts) == 1
    (prompt,) = prompts
    assert all(f"tools[{name!r}]" in prompt for name in ("get-item", "get.item", "class"))


async def test_only_the_tools_that_a_scope_sees_are_declared(load):
    async with open_runtime() as runtime:
        runtime.register(prune)
        runtime.register(raw_tool("hidden"))
        agent = runtime.agent("a")
        lift = agent.restrict(deny=["hidden"])
        assert not hasattr(load(agent.sdk_prompt()).Tools, "hidden")
        lift()
        assert hasattr(load(agent.sdk_prompt()).Tools, "hidden")


PIECES = ['"""', "'''", '"', "'", "\\", "\n", "\r", "\x0c", "\x00", "\u2028", "\u202e", "\ud800", "#", "{", ")", " "]
PIECES += ["\nboom()\n", "boom()", "class", "self", "None", "Tools", "str", "__x", "ﬁ", "é", "0", "a"]


async def test_no_name_or_description_becomes_code(load):
    rng = random.Random(0)

    def text():
        return "".join(rng.choices(PIECES, k=rng.randint(1, 4)))

    def record():
        fields = {
            text(): {"type": "string", "description": text(), "default": text()},
            text(): {"enum": [text()]},
            text(): {"type": "object", "properties": {text(): {"type": "integer", "description": text()}}},
        }
        return {"type": "object", "description": text(), "properties": fields}

    for _ in range(100):
        names = {name for name in (text(), text(), text()) if name.strip()}
        prompt = await prompt_of(*(raw_tool(name, record(), record(), text()) for name in sorted(names)))
        assert all(line.isprintable() for line in prompt.split("\n"))
        calls = {ast.unparse(node.func) for node in ast.walk(ast.parse(prompt)) if isinstance(node, ast.Call)}
        assert calls <= {"TypedDict"}
        methods = [member for member in vars(load(prompt).Tools).values() if isinstance(member, types.FunctionType)]
        assert len(methods) == len(names)
        assert all("return" in typing.get_type_hints(method) for method in methods)


async def test_past_the_budget_the_prompt_lists_servers_and_a_search_finds_a_signature(load):
    async with open_runtime(mode="ptc") as runtime:
        runtime.register(prune)
        assert [schema.name for schema in runtime.model_tools()] == ["run_code"]
        for number in range(1000):
            runtime.register(raw_tool(f"server{number % 4}__tool{number}", description=f"Handles topic{number}."))
        prompt = runtime.sdk_prompt()
        assert len(prompt) < 4000
        assert prompt.count("250 tools") == 4
        assert hasattr(load(prompt).Tools, "prune")
        assert [schema.name for schema in runtime.model_tools()] == ["run_code", "search_tool_docs"]

        async def search(query):
            return (await runtime.execute(ToolCall("", "search_tool_docs", {"query": query}))).text

        assert "async def server1__tool777(" in await search("topic777")
        assert "async def server2__tool2(" in await search("server2__tool2")
        assert "No tool matches" in await search("zebra")
