"""The enforced subset, the DSL that compiles to it, and `FullSchema` inside both."""

import pytest

from dsh_sched import (
    FullSchema,
    JsonSchemaError,
    ToolOutputDefinition,
    assert_object_json_schema,
    assert_supported_json_schema,
    define_tool,
    parameter_schema_spec_to_json_schema,
    validate_args,
    validate_json_schema_value,
    value_schema_spec_to_json_schema,
)
from schemas.schema_kit import run

INTEGER, NUMBER = {"type": "integer"}, {"type": "number"}


@pytest.mark.parametrize(
    ("node", "keyword"),
    [
        ({"type": "integer", "minimum": 0}, "minimum"),
        ({"type": ["integer", "null"]}, "type"),
        ({"type": "json"}, "type"),
        ({"enum": [1]}, "enum"),
        ({"oneOf": [INTEGER]}, "oneOf"),
        ({"type": "integer", "oneOf": [{}, {}]}, "oneOf"),
        ({"type": "string", "items": {}}, "items"),
        ({"type": "array", "const": []}, "const"),
        ({"type": "integer", "enum": [True]}, "enum"),
        ({"type": "integer", "const": 1.5}, "const"),
        ({"type": "object", "required": ["a"]}, "required"),
        ({"type": "object", "additionalProperties": {}}, "additionalProperties"),
        ({"title": 1}, "title"),
        ({"default": {1}}, "default"),
    ],
)
def test_the_subset_refuses_what_it_does_not_enforce_with_its_path(node, keyword):
    with pytest.raises(JsonSchemaError, match=rf"schema\.items\.{keyword}"):
        assert_supported_json_schema({"type": "array", "items": node})


def test_a_schema_error_lists_every_fault_and_points_to_full_schema():
    with pytest.raises(JsonSchemaError, match="FullSchema") as caught:
        assert_supported_json_schema({"oneOf": [{"pattern": "a"}, {"anyOf": []}]})
    assert [fault.split()[0] for fault in caught.value.violations] == [
        "schema.oneOf[0].pattern",
        "schema.oneOf[1].anyOf",
    ]


def test_an_object_root_is_required_only_on_request():
    assert_supported_json_schema(INTEGER)
    assert_object_json_schema({"type": "object"})
    with pytest.raises(JsonSchemaError, match="object"):
        assert_object_json_schema(INTEGER)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"description": "Anything", "default": 1, "examples": [2]}, [None, {"a": []}], [{1}, float("nan")]),
        ({"oneOf": [INTEGER, NUMBER]}, [1.5], [1, "a"]),
        ({"type": "object", "properties": {"a": INTEGER}}, [{"b": 1}], [{"a": True}]),
        ({"type": "object", "additionalProperties": False}, [{}], [{"b": 1}]),
        ({"type": "number", "enum": [1]}, [1, 1.0], [True, 2]),
        (FullSchema({"type": "string", "format": "date"}), ["no date"], [1]),
        (
            {"type": "array", "items": FullSchema({"type": "array", "maxItems": 1, "items": {"$ref": "#"}})},
            [[[], [[]]]],
            [[[[[], []]]]],
        ),
    ],
)
def test_values_are_judged_by_the_schema(schema, valid, invalid):
    assert [value for value in valid + invalid if not validate_json_schema_value(schema, value)] == valid


def test_every_violation_is_returned_with_its_path():
    violations = validate_args({"rows": {"type": "array", "items": INTEGER}}, {"rows": ["a"] * 30, "extra": 1})
    assert [violation.path for violation in violations] == [("rows", index) for index in range(30)]
    assert violations[0].startswith("arguments.rows[0]: ")


def test_the_dsl_compiles_to_an_open_object_of_the_subset():
    row = {"type": "object", "additionalProperties": False, "properties": {"required": {**INTEGER, "required": True}}}
    spec = {"any": {"type": "json", "title": "T", "required": True}, "rows": {"type": "array", "items": row}}
    compiled_row = {**row, "properties": {"required": INTEGER}, "required": ["required"]}
    assert parameter_schema_spec_to_json_schema(spec) == {
        "type": "object",
        "properties": {"any": {"title": "T"}, "rows": {"type": "array", "items": compiled_row}},
        "required": ["any"],
    }


@pytest.mark.parametrize(
    "spec",
    [
        {},
        {"type": "object"},
        {**INTEGER, "required": True},
        {**INTEGER, "enum": ["a"]},
        {"type": "json", "const": 1},
        {"oneOf": [INTEGER]},
    ],
)
def test_the_dsl_refuses_a_malformed_spec(spec):
    with pytest.raises(JsonSchemaError):
        value_schema_spec_to_json_schema(spec)


@pytest.mark.parametrize(
    "schema", [{"$ref": "#/$defs/gone"}, {"$ref": "other.json"}, {"type": "int"}, {"pattern": "("}]
)
def test_a_full_schema_is_refused_if_it_is_malformed_or_refers_outside_itself(schema):
    with pytest.raises(JsonSchemaError):
        FullSchema(schema)


async def test_define_tool_checks_arguments_and_output():
    definition = define_tool(
        name="less",
        description="",
        parameters={"n": {**INTEGER, "required": True}},
        output=ToolOutputDefinition(FullSchema({"minimum": 0})),
        execute=lambda args, ctx: args["n"] - 1,
    )
    results = [await run(definition, n=n) for n in (1, "1", 0)]
    assert [r.error.info.name if r.is_error else r.value for r in results] == [0, "ToolArgsError", "ToolOutputError"]
