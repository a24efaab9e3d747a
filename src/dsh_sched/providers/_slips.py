"""From the arguments that a model wrote to those that it meant, where there is one possible meaning.

- A key that was sent under an alias gets its real name.
- JSON inside a string is decoded, once, where the schema rules out a string and allows what it spells.
- Null for an optional key that does not admit it means that the key was left out. Strict mode forces such nulls.

The value and the schema are walked together, once. A `_Shape` is what may stand at one place: a list of
alternatives, each a set of schemas that hold together. A keyword that is not read here counts as allowing anything,
so doubt leaves a value as it is, for the pipeline to judge.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from .. import FullSchema, validate_json_schema_value
from .._core.schema.references import References, item_schemas, types_of
from ._arguments import AmbiguousError, parse
from ._names import alias, may_be_alias

_Alternative: TypeAlias = tuple[Mapping[str, Any], ...]
_ANYTHING: list[_Alternative] = [()]
_MAX_ALTERNATIVES = 256
_TYPES = {str: "string", dict: "object", list: "array", bool: "boolean", int: "integer", type(None): "null"}


class Corrector:
    """Corrects the arguments of one tool."""

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self._parameters = parameters
        self._references = References(parameters)
        self._expanded: dict[int, list[_Alternative]] = {}
        self._shapes: dict[frozenset[frozenset[int]], _Shape] = {}

    def corrected(self, arguments: Any) -> Any:
        """Raises `AmbiguousError` if a key is given under both of its names."""
        try:
            return self._visit(arguments, self._shape([[self._parameters]]), decode=True)
        except RecursionError:
            return arguments

    def _visit(self, value: Any, shape: "_Shape", *, decode: bool) -> Any:
        if shape.allows_anything:
            return value
        if isinstance(value, dict):
            return self._visit_object(value, shape, decode=decode)
        if isinstance(value, list):
            # All items past the longest tuple have one shape.
            places = (min(index, shape.tuple_length) for index in range(len(value)))
            return [
                self._visit(item, self._child(shape, at), decode=decode) for at, item in zip(places, value, strict=True)
            ]
        if decode and isinstance(value, str) and not shape.allows("string"):
            try:
                spelt = parse(value)
            except ValueError:
                return value
            if shape.allows(_type_of(spelt)):
                return self._visit(spelt, shape, decode=False)
        return value

    def _visit_object(self, value: dict[str, Any], shape: "_Shape", *, decode: bool) -> dict[str, Any]:
        renamed = {}
        for written, item in value.items():
            key = shape.real_key(written)
            if key != written and key in value:
                raise AmbiguousError(f"the keys {key!r} and {written!r} mean the same")
            renamed[key] = item
        fitting = shape
        if len(shape.alternatives) > 1:
            fitting = self._interned(
                [one for one in shape.alternatives if _may_fit(one, renamed)] or shape.alternatives
            )
        corrected = {}
        for key, item in renamed.items():
            child = self._child(fitting, key)
            is_left_out = item is None and key in shape.keys and not fitting.requires(key) and not child.allows("null")
            if not is_left_out:
                corrected[key] = self._visit(item, child, decode=decode)
        return corrected

    def _child(self, shape: "_Shape", step: str | int) -> "_Shape":
        if step not in shape.children:
            container = "array" if isinstance(step, int) else "object"
            holders = [one for one in shape.alternatives if _allows(one, container)]
            shape.children[step] = self._shape(
                [child for node in one for child in _children(node, step)] for one in holders
            )
        return shape.children[step]

    def _shape(self, choices: Iterable[Sequence[Any]]) -> "_Shape":
        """The shape of a value that fits all the schemas of any one choice."""
        return self._interned([one for nodes in choices for one in _product([self._expand(node) for node in nodes])])

    def _interned(self, alternatives: list[_Alternative]) -> "_Shape":
        distinct = {frozenset(map(id, one)): one for one in alternatives}
        key = frozenset(distinct)
        if key not in self._shapes:
            self._shapes[key] = _Shape(list(distinct.values()) if len(distinct) <= _MAX_ALTERNATIVES else _ANYTHING)
        return self._shapes[key]

    def _expand(self, node: Any) -> list[_Alternative]:
        if not isinstance(node, dict):
            return [] if node is False else _ANYTHING
        if id(node) not in self._expanded:
            factors: list[list[_Alternative]] = [[(node,)]]
            if "$ref" in node:
                factors.append(self._expand(self._references.target(node)))
            factors += [self._expand(part) for part in node.get("allOf", ())]
            for keyword in ("anyOf", "oneOf"):
                if keyword in node:
                    factors.append([one for branch in node[keyword] for one in self._expand(branch)])
            self._expanded[id(node)] = _product(factors)
        return self._expanded[id(node)]


class _Shape:
    def __init__(self, alternatives: list[_Alternative]) -> None:
        self.alternatives = alternatives
        self.children: dict[str | int, _Shape] = {}
        nodes = [node for one in alternatives for node in one]
        self.allows_anything = not nodes
        self.tuple_length = max((len(item_schemas(node)[0]) for node in nodes), default=0)
        self.keys = {key for node in nodes for key in (*node.get("properties", ()), *_required(node))}
        self._allowed: dict[str | None, bool] = {}

    def allows(self, type_name: str | None) -> bool:
        if type_name not in self._allowed:
            self._allowed[type_name] = type_name is not None and any(
                _allows(one, type_name) for one in self.alternatives
            )
        return self._allowed[type_name]

    def requires(self, key: str) -> bool:
        objects = [one for one in self.alternatives if _allows(one, "object")]
        return all(any(key in _required(node) for node in one) for one in objects)

    def real_key(self, written: str) -> str:
        if written in self.keys or not may_be_alias(written):
            return written
        return self._keys_by_alias.get(written, written)

    @functools.cached_property
    def _keys_by_alias(self) -> dict[str, str]:
        return {alias(key): key for key in self.keys}


def _product(factors: list[list[_Alternative]]) -> list[_Alternative]:
    if math.prod(map(len, factors)) > _MAX_ALTERNATIVES:
        return _ANYTHING
    return [
        tuple({id(node): node for one in chosen for node in one}.values()) for chosen in itertools.product(*factors)
    ]


def _type_of(value: object) -> str | None:
    """None for a number that JSON lacks."""
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number" if math.isfinite(value) else None
    return next(name for kind, name in _TYPES.items() if isinstance(value, kind))


def _allows(alternative: _Alternative, type_name: str) -> bool:
    for node in alternative:
        types = types_of(node)
        if types and type_name not in types and not (type_name == "integer" and "number" in types):
            return False
        choices = _choices(node)
        if choices is not None and type_name not in map(_type_of, choices):
            return False
    return True


def _choices(node: object) -> Sequence[Any] | None:
    if not isinstance(node, dict):
        return None
    return [node["const"]] if "const" in node else node.get("enum")


def _required(node: Mapping[str, Any]) -> Sequence[str]:
    required = node.get("required")
    return required if isinstance(required, list) else ()  # In draft 3 it is a boolean.


def _may_fit(alternative: _Alternative, value: Mapping[str, Any]) -> bool:
    """False if a tag or a key rules out this member of a union."""
    for node in alternative:
        if any(key not in value for key in _required(node)):
            return False
        for key, item in value.items():
            for child in _children(node, key):
                if child is False and item is not None:
                    return False
                tags = _choices(child)
                if tags and isinstance(item, str) and all(isinstance(tag, str) for tag in tags) and item not in tags:
                    return False
    return True


def _children(node: Mapping[str, Any], step: str | int) -> Iterator[Any]:
    if isinstance(step, int):
        first, rest = item_schemas(node)
        yield first[step] if step < len(first) else rest
        return
    try:
        named = [child for pattern, child in node.get("patternProperties", {}).items() if _matches(pattern, step)]
    except TimeoutError:
        return
    if step in node.get("properties", {}):
        named.append(node["properties"][step])
    yield from named or [node.get("additionalProperties", True)]


@functools.lru_cache(maxsize=1024)
def _matches(pattern: str, key: str) -> bool:
    """The pipeline's own validator is asked, so that the two agree on what a pattern means."""
    return not validate_json_schema_value(_pattern_schema(pattern), key)


@functools.lru_cache(maxsize=256)
def _pattern_schema(pattern: str) -> FullSchema:
    return FullSchema({"pattern": pattern})
