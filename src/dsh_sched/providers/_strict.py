"""Strict mode, in which the API holds the model to a schema, but takes only a small part of JSON Schema.

The input is a copy from `_schemas`. A constraint that strict mode lacks becomes a note. A tool cannot be made strict
if the model could then no longer say something that the tool takes, as with a dict of any keys, or if the API would
refuse it for its size.

OpenAI requires every key, so optional ones admit null, which is taken as left out. A tool is not strict if it has:

- for either API, a value of any type, a dict of any keys, ``**kwargs``, a union at its root, or a nested ``allOf`` of
  several parts;
- for OpenAI, an optional key that admits null and has no default, since null and absence may then differ; or more than
  10 levels, 5,000 keys or 1,000 enum values, or too much text in them;
- for Anthropic, a recursive type, or no room left: a request may have 20 strict tools, with 24 optional keys and 16
  unions among them.
"""

import graphlib
from collections import Counter
from collections.abc import Iterator

import attrs

from .._core.schema.references import types_of
from ._schemas import add_note
from ._wire import Json

_STRUCTURE = ("type", "title", "description", "enum", "const", "$ref", "anyOf", "items", "properties", "required")
_FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uuid")
_SCALARS = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


class _NotStrictError(Exception):
    pass


@attrs.frozen
class _Rules:
    constraints: tuple[str, ...]
    formats: tuple[str, ...]
    requires_every_key: bool


_OPENAI = _Rules(
    ("pattern", "multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems"),
    _FORMATS,
    requires_every_key=True,
)
_ANTHROPIC = _Rules((), (*_FORMATS, "uri"), requires_every_key=False)


def for_openai(schema: Json) -> Json | None:
    """The strict form, if there is one. OpenAI's limits are on each schema."""
    strict = _strict_root(schema, _OPENAI)
    if strict is None:
        return None
    nodes = list(_nodes(strict))
    keys = [key for node, _ in nodes for key in node.get("properties", ())]
    enums = [_values(node) for node, _ in nodes]
    lengths = [sum(len(str(value)) for value in values) for values in enums]
    fits = (
        len(keys) <= 5000
        and max(depth for _, depth in nodes) <= 10
        and sum(map(len, enums)) <= 1000
        and sum(map(len, [*keys, *strict.get("$defs", ())])) + sum(lengths) <= 120_000
        and all(len(values) <= 250 or length <= 15_000 for values, length in zip(enums, lengths, strict=True))
    )
    return strict if fits else None


class AnthropicRequest:
    """Anthropic's limits are on all the strict tools of a request together. The first to come get the room."""

    def __init__(self) -> None:
        self._room = Counter(tools=20, optional_keys=24, unions=16)

    def strict(self, schema: Json) -> Json | None:
        strict = _strict_root(schema, _ANTHROPIC)
        if strict is None:
            return None
        definitions = strict.get("$defs", {})
        try:
            order = graphlib.TopologicalSorter({name: _referred(node) for name, node in definitions.items()})
            costs: dict[str, Counter[str]] = {}
            for name in order.static_order():
                costs[name] = _cost(definitions[name], costs)
        except graphlib.CycleError:  # It takes no recursive schema.
            return None
        cost = _cost({**strict, "$defs": {}}, costs) + Counter(tools=1)
        if not cost <= self._room:
            return None
        self._room -= cost
        return strict


def _cost(schema: Json, of_definitions: dict[str, Counter[str]]) -> Counter[str]:
    """A definition counts at each use, to be on the safe side."""
    cost = sum((of_definitions[name] for name in _referred(schema)), Counter[str]())
    for node, _ in _nodes(schema):
        cost["optional_keys"] += len(node.get("properties", {}).keys() - set(node.get("required", ())))
        cost["unions"] += "anyOf" in node or len(types_of(node)) > 1
    return cost


def _referred(schema: Json) -> list[str]:
    return [node["$ref"].removeprefix("#/$defs/") for node, _ in _nodes(schema) if "$ref" in node]


def _nodes(node: Json, depth: int = 0) -> Iterator[tuple[Json, int]]:
    """Each schema, with the number of objects and arrays that it is, or is in."""
    depth += "properties" in node or "items" in node
    yield node, depth
    for child in (*node.get("properties", {}).values(), *node.get("anyOf", ())):
        yield from _nodes(child, depth)
    if "items" in node:
        yield from _nodes(node["items"], depth)
    for definition in node.get("$defs", {}).values():
        yield from _nodes(definition)


def _values(node: Json) -> list[object]:
    return [node["const"]] if "const" in node else list(node.get("enum", ()))


def _strict_root(schema: Json, rules: _Rules) -> Json | None:
    root = dict(schema)
    definitions = root.pop("$defs", {})
    converter = _Converter(definitions, rules)
    try:
        strict = converter.convert(root)
        if definitions:
            strict["$defs"] = {name: converter.convert(node) for name, node in definitions.items()}
    except _NotStrictError:
        return None
    return strict


class _Converter:
    def __init__(self, definitions: Json, rules: _Rules) -> None:
        self._definitions = definitions
        self._rules = rules

    def convert(self, schema: Json) -> Json:
        node = dict(schema)
        if "allOf" in node:  # Generators use one part to put a description beside a reference.
            if len(node["allOf"]) > 1 or "anyOf" in node:
                raise _NotStrictError
            node["anyOf"] = node.pop("allOf")
        if "$ref" in node and len(node) > 1:  # A reference must stand alone.
            if "anyOf" in node:
                raise _NotStrictError
            node["anyOf"] = [{"$ref": node.pop("$ref")}]
        rest = node.pop("additionalProperties", False)
        if "anyOf" in node:
            if node.keys() & {"properties", "required", "items", "enum", "const"}:
                raise _NotStrictError
            node.pop("type", None)
            node["anyOf"] = [self.convert(branch) for branch in node["anyOf"]]
        elif "$ref" not in node:
            node["type"] = node.get("type") or _type_of_values(node)
        if any(type(value) not in _SCALARS for value in _values(node)):
            raise _NotStrictError
        noted = {keyword: node.pop(keyword) for keyword in list(node) if not self._is_taken(keyword, node[keyword])}
        if "items" in node:
            node["items"] = self.convert(node["items"])
        if "object" in types_of(node):
            is_declared = "properties" in node or "additionalProperties" in schema
            if rest is not False or not is_declared:
                raise _NotStrictError
            self._close(node)
        elif "properties" in node:
            raise _NotStrictError
        add_note(node, noted)
        return node

    def _is_taken(self, keyword: str, value: object) -> bool:
        if keyword == "format":
            return value in self._rules.formats
        return keyword in _STRUCTURE or keyword in self._rules.constraints or (keyword, value) == ("minItems", 1)

    def _close(self, node: Json) -> None:
        properties = node.get("properties", {})
        required = node.get("required", [])
        if not set(required) <= properties.keys():
            raise _NotStrictError
        node["properties"] = {key: self.convert(child) for key, child in properties.items()}
        node["additionalProperties"] = False
        if not self._rules.requires_every_key:
            return
        node["required"] = list(properties)
        for key, child in properties.items():
            if key in required:
                continue
            if not self._admits_null(child):
                node["properties"][key] = {"anyOf": [node["properties"][key], {"type": "null"}]}
            elif "default" not in child:
                # Null may mean "clear it", as in an update, and then nothing would mean "leave it".
                raise _NotStrictError

    def _admits_null(self, node: Json) -> bool:
        if "$ref" in node and not self._admits_null(self._definitions[node["$ref"].removeprefix("#/$defs/")]):
            return False
        return (
            "null" in (types_of(node) or ["null"])
            and None in (_values(node) or [None])
            and all(map(self._admits_null, node.get("allOf", ())))
            and ("anyOf" not in node or any(map(self._admits_null, node["anyOf"])))
        )


def _type_of_values(node: Json) -> str | list[str]:
    """Every schema needs a type, which ``enum`` and ``const`` imply."""
    types = list(dict.fromkeys(_SCALARS[type(value)] for value in _values(node) if type(value) in _SCALARS))
    if not types:
        raise _NotStrictError
    return types[0] if len(types) == 1 else types
