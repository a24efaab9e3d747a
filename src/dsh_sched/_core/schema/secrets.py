"""A copy of arguments that may be shown or logged, with a mask in place of each secret.

Arguments are shown whether or not they are valid. So a part is masked if any branch of the schema would call it a
secret, and also where one may have gone astray: under a key that the schema refuses, or in a value of the wrong shape.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from ..values.json import FrozenDict, FrozenList
from ..values.striking import MASK
from .keywords import checks_of
from .nodes import Graph, Node
from .subset import JsonSchemaNode

_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_IN_PLACE = ("allOf", "anyOf", "oneOf", "if", "then", "else")
_ANY_PROPERTY = ("additionalProperties", "unevaluatedProperties")
_ANY_ITEM = ("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains")


class Masker:
    """``names`` are the arguments that are secret as a whole, besides what ``schema`` marks."""

    def __init__(self, schema: JsonSchemaNode, names: Collection[str]) -> None:
        self._names = names
        self._root = _Place.of([Graph(schema, checks_of).root], {}) if _has_mark(schema) else None
        self._has_secrets = bool(names) or self._root is not None
        is_closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
        self._allowed_keys = schema.get("properties", ()) if is_closed else None

    @property
    def has_secrets(self) -> bool:
        return self._has_secrets

    def mask(self, arguments: Any) -> Any:
        """Takes frozen JSON. What holds no secret is not copied."""
        if not self.has_secrets or arguments is None:
            return arguments
        if not isinstance(arguments, dict):
            return MASK
        masked = arguments if self._root is None else self._root.mask(arguments)
        if not isinstance(masked, dict):
            return masked
        return type(masked)({name: MASK if self._hides(name) else item for name, item in masked.items()})

    def _hides(self, name: str) -> bool:
        """A key that the schema refuses may be a secret's, misspelt."""
        return name in self._names or (self._allowed_keys is not None and name not in self._allowed_keys)


class _Place:
    """All the nodes that may apply at one place in a value."""

    @classmethod
    def of(cls, nodes: Iterable[Node], known: dict[frozenset[Node], "_Place"]) -> "_Place":
        applied = frozenset(_reached(nodes, _in_place))
        return known.setdefault(applied, cls(applied, known))

    def __init__(self, nodes: frozenset[Node], known: dict[frozenset[Node], "_Place"]) -> None:
        self._nodes = [node for node in nodes if isinstance(node.schema, dict)]
        self._known = known
        self._is_refused = bool(nodes) and all(node.schema is False for node in nodes)

    @functools.cached_property
    def _is_secret(self) -> bool:
        return self._is_refused or any(_is_marked(node.schema) for node in self._nodes)

    @functools.cached_property
    def holds_secrets(self) -> bool:
        beneath = _reached(self._nodes, lambda node: [*_in_place(node), *_properties(node), *_items(node)])
        return any(_is_marked(node.schema) for node in beneath)

    @functools.cached_property
    def _by_key(self) -> "dict[str | None, _Place]":
        """``None`` stands for any other key."""
        names = {name for node in self._nodes for name in node.schema.get("properties", ())}
        return {
            name: _Place.of((member for node in self._nodes for member in _property(node, name)), self._known)
            for name in (*names, None)
        }

    @functools.cached_property
    def _item(self) -> "_Place":
        return _Place.of((member for node in self._nodes for member in _items(node)), self._known)

    def mask(self, value: Any) -> Any:
        if value is None or not (self._is_secret or self.holds_secrets):
            return value
        if self._is_secret:
            return MASK
        if isinstance(value, FrozenDict) and any(place.holds_secrets for place in self._by_key.values()):
            places = self._by_key
            return type(value)({name: places.get(name, places[None]).mask(item) for name, item in value.items()})
        if isinstance(value, FrozenList) and self._item.holds_secrets:
            return type(value)([self._item.mask(item) for item in value])
        return value if isinstance(value, bool) else MASK


def _is_marked(schema: object) -> bool:
    """As pydantic marks a ``SecretStr``."""
    return isinstance(schema, dict) and schema.get("writeOnly") is True and schema.get("format") == "password"


def _has_mark(part: object) -> bool:
    if isinstance(part, dict):
        return _is_marked(part) or any(map(_has_mark, part.values()))
    return isinstance(part, list) and any(map(_has_mark, part))


def _reached(start: Iterable[Node], next_to: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found: set[Node] = set()
    pending = list(start)
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending += next_to(node) if isinstance(node.schema, dict) else ()
    return found


def _in_place(node: Node) -> Iterator[Node]:
    yield from (node.target(keyword) for keyword in _REFERENCES if keyword in node.schema)
    yield from _under(node, _IN_PLACE)
    yield from map(node.child, node.schema.get("dependentSchemas", {}).values())


def _property(node: Node, name: str | None) -> Iterator[Node]:
    named = node.schema.get("properties", {})
    yield from [node.child(named[name])] if name in named else _under(node, _ANY_PROPERTY)
    yield from map(node.child, node.schema.get("patternProperties", {}).values())


def _properties(node: Node) -> Iterator[Node]:
    for name in (*node.schema.get("properties", ()), None):
        yield from _property(node, name)


def _items(node: Node) -> Iterator[Node]:
    return _under(node, _ANY_ITEM)


def _under(node: Node, keywords: Iterable[str]) -> Iterator[Node]:
    for keyword in keywords:
        schemas = node.schema.get(keyword, [])
        yield from map(node.child, schemas if isinstance(schemas, list) else [schemas])
