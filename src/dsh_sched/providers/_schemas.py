"""The copy of a tool's schema that is sent.

One schema that a server cannot read makes it refuse every request, so the copy uses only what OpenAI, Anthropic and
llama-server all take. It may be looser than the real schema, which the pipeline enforces. What is taken out is
written into the description, where the model still reads it.

| They refuse                                                            | The copy has                            |
|------------------------------------------------------------------------|-----------------------------------------|
| a root with anyOf, oneOf, allOf, enum or not (OpenAI, Anthropic)       | one object with every branch's keys     |
| an array without items (OpenAI); true or false as a schema (llama)     | items, and a schema that allows all     |
| the keywords of drafts before 2020-12 (Anthropic)                      | their present forms                     |
| keys with odd characters (Anthropic); a key named $ref (llama)         | an alias                                |
| a $ref to the root, an anchor, an escaped name or the outside (llama)  | a plain name under $defs                |
| most patterns, long repetitions and 64-bit bounds (llama's grammar)    | a note                                  |

Of patterns, only the simple and anchored ones are sent. Lengths over 1,000, bounds over 2^53, and rare or unknown
keywords such as ``not``, ``if`` and ``patternProperties`` become notes too.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from .._core.schema.references import References, dicts_in, item_schemas, types_of
from ._names import alias
from ._wire import Json

_COPIED = (
    *("type", "title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "enum", "const"),
    *("format", "contentEncoding", "contentMediaType", "multipleOf", "uniqueItems", "minProperties", "maxProperties"),
)
_REBUILT = ("$ref", "allOf", "anyOf", "oneOf", "properties", "required", "additionalProperties")
_TUPLE = ("items", "prefixItems", "additionalItems")
_OF_NO_USE = ("$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$comment", "$defs", "definitions", "discriminator")
_MAY_ADD_KEYS = {"then", "else", "dependencies", "dependentRequired", "dependentSchemas"}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
_MAX_BOUND = 2**53
_MAX_COUNT = 1000  # llama-server fails at 2,000.
_OF_A_ROOT = ("type", "title", "description", "properties", "required", "additionalProperties")

# The patterns that llama-server turns into a grammar. Others are refused, or even hang it.
_ATOM = r"(?:[A-Za-z0-9 _:/@,=#.-]|\\\.|\[\^?[A-Za-z0-9 _:/@,=#.+-]+\])(?:[*+?]|\{\d{1,3}(?:,\d{0,3})?\})?"
_SIMPLE_PATTERN = re.compile(rf"\^(?:{_ATOM}|\((?:{_ATOM})+(?:\|(?:{_ATOM})+)*\)\??)+\$", re.ASCII)


def wire_schema(parameters: Mapping[str, Any], takes_key: Callable[[str], object]) -> Json:
    return _Copier(parameters, takes_key).root()


def add_note(node: Json, keywords: Mapping[str, Any]) -> None:
    """Tell the model in words of keywords that the node cannot carry."""
    if keywords:
        note = f"Also, in JSON Schema: {json.dumps(keywords, ensure_ascii=False)}"
        node["description"] = f"{node['description']}\n{note}" if node.get("description") else note


class _Copier:
    def __init__(self, parameters: Mapping[str, Any], takes_key: Callable[[str], object]) -> None:
        self._parameters = parameters
        self._takes_key = takes_key
        self._references = References(parameters)
        self._names: dict[int, str] = {}  # Of the schemas that are referred to.
        self._uncopied: list[Json] = []

    def root(self) -> Json:
        root = self._flattened(self._parameters)
        add_note(root, {keyword: root.pop(keyword) for keyword in list(root) if keyword not in _OF_A_ROOT})
        root = {**root, "type": "object", "properties": root.get("properties", {})}
        while self._uncopied:
            target = self._uncopied.pop()
            root.setdefault("$defs", {})[self._names[id(target)]] = self._copy(target)
        return root

    def _flattened(self, node: Any) -> Json:
        """A schema of the arguments as a whole, with the keys of all that it combines."""
        if not isinstance(node, dict):
            return {}
        flat = self._plain(node)
        parts = [self._references.target(node)] if "$ref" in node else []
        for part in (*parts, *node.get("allOf", ())):
            _absorb(flat, self._flattened(part))
        for keyword in ("anyOf", "oneOf"):
            if keyword in node:
                branches = [self._flattened(branch) for branch in node[keyword]]
                _absorb(flat, _union(branches))
                add_note(flat, {keyword: [_outline(branch) for branch in branches]})
        return flat

    def _copy(self, node: Any) -> Json:
        if not isinstance(node, dict):
            return {"description": "Any JSON value."}
        copy = self._plain(node)
        if "$ref" in node:
            copy |= self._reference(node)
        if "allOf" in node:
            copy["allOf"] = [self._copy(part) for part in node["allOf"]]
        # Looser branches may overlap, and under oneOf that would refuse good values.
        unions = [node[keyword] for keyword in ("anyOf", "oneOf") if keyword in node]
        if unions:
            copy["anyOf"] = [self._copy(branch) for branch in unions[0]]
        if len(unions) > 1:
            add_note(copy, {"oneOf": node["oneOf"]})
        return copy or self._copy(True)  # llama-server reads an empty schema as "an object".

    def _plain(self, node: Mapping[str, Any]) -> Json:
        """A copy of all but the keywords that combine schemas."""
        copy: Json = {}
        noted: Json = {}
        for keyword, value in _with_numeric_bounds(node).items():
            if keyword not in (*_REBUILT, *_TUPLE, *_OF_NO_USE):
                (copy if _is_taken(keyword, value) else noted)[keyword] = value
        if "properties" in node:
            allowed = {key: child for key, child in node["properties"].items() if child is not False}
            copy["properties"] = {self._key(key): self._copy(child) for key, child in allowed.items()}
        if isinstance(node.get("required"), list):
            copy["required"] = [self._key(key) for key in node["required"]]
        rest = node.get("additionalProperties")
        if "patternProperties" in node or (rest is None and node.keys() & _MAY_ADD_KEYS):
            # Strict mode and llama-server would otherwise allow only the keys that are listed.
            copy["additionalProperties"] = True
        elif rest is not None:
            copy["additionalProperties"] = rest if isinstance(rest, bool) else self._copy(rest)
        if "array" in types_of(node) or any(keyword in node for keyword in _TUPLE):
            copy |= self._items(node)
        add_note(copy, noted)
        return copy

    def _items(self, node: Mapping[str, Any]) -> Json:
        first, rest = item_schemas(node)
        keywords: Json = {}
        choices = [self._copy(item) for item in first]
        if first:
            keywords["prefixItems"] = list(choices)
        length = node.get("maxItems", _MAX_BOUND)
        if rest is False or length <= len(first):
            keywords["maxItems"] = min(length, len(first))
        else:
            choices.append(self._copy(rest))
        # llama-server applies items to the first ones too.
        keywords["items"] = _any_of(choices) if choices else self._copy(True)
        return keywords

    def _reference(self, node: Mapping[str, Any]) -> Json:
        target = self._references.target(node)
        if not isinstance(target, dict):
            return {}
        if id(target) not in self._names:
            # llama-server's rule names keep only letters and digits, so two names must differ in those.
            name = re.sub(r"[^A-Za-z0-9]", "", node["$ref"].rpartition("/")[2]) or "Root"
            while name in self._names.values():
                name += str(len(self._names))
            self._names[id(target)] = name
            self._uncopied.append(target)
        return {"$ref": f"#/$defs/{self._names[id(target)]}"}

    def _key(self, key: str) -> str:
        return key if key != "$ref" and self._takes_key(key) else alias(key)


def _is_taken(keyword: str, value: Any) -> bool:
    if keyword == "pattern":
        return _SIMPLE_PATTERN.fullmatch(value) is not None
    if keyword in _BOUNDS:
        return bool(abs(value) <= _MAX_BOUND)
    if keyword in _COUNTS:
        return bool(value <= _MAX_COUNT)
    if keyword == "enum" and not value:
        return False
    if keyword == "examples" and not isinstance(value, list):  # Old drafts do not check it.
        return False
    # llama-server follows a "$ref" even in a default.
    return keyword in _COPIED and not any("$ref" in data for data in dicts_in(value))


def _with_numeric_bounds(node: Mapping[str, Any]) -> Json:
    """In draft 4, ``exclusiveMinimum`` is a flag on ``minimum``."""
    modern = dict(node)
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(modern.get(flag), bool):
            is_exclusive = modern.pop(flag)
            if is_exclusive and bound in modern:
                modern[flag] = modern.pop(bound)
    return modern


def _any_of(choices: list[Json]) -> Json:
    distinct = list({json.dumps(choice): choice for choice in choices}.values())
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}


def _absorb(whole: Json, part: Json) -> None:
    """Add a schema that also holds. Where both speak, one is enough, as the copy may be looser."""
    for key, child in part.get("properties", {}).items():
        properties = whole.setdefault("properties", {})
        if not properties.get(key, {}).keys() & {"type", "$ref", "anyOf", "allOf", "enum", "const"}:
            properties[key] = child
    if part.get("required"):
        whole["required"] = list(dict.fromkeys([*whole.get("required", ()), *part["required"]]))
    if part.get("description") and whole.get("description"):
        whole["description"] += "\n" + part["description"]
    for keyword, value in part.items():
        whole.setdefault(keyword, value)


def _union(branches: list[Json]) -> Json:
    choices: dict[str, list[Json]] = {}
    for branch in branches:
        for key, child in branch.get("properties", {}).items():
            choices.setdefault(key, []).append(child)
    union: Json = {"properties": {key: _any_of(children) for key, children in choices.items()}}
    required = [key for key in branches[0].get("required", ()) if all(key in b.get("required", ()) for b in branches)]
    if required:
        union["required"] = required
    return union


def _outline(branch: Json) -> Json:
    """What tells a branch from the others, once their keys are merged."""
    outline: Json = {keyword: branch[keyword] for keyword in ("description", "required") if keyword in branch}
    for key, child in branch.get("properties", {}).items():
        outline.setdefault("properties", {})[key] = {tag: child[tag] for tag in ("const", "enum") if tag in child}
    return outline
