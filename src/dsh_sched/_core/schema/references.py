"""Where a schema's references lead, for the evaluator and for all that walks a schema by itself.

``referencing`` is imported on first use, so that a schema without references never loads it.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from .dialects import LATEST, URIS, draft_at


def dicts_in(value: object) -> Iterator[dict[str, Any]]:
    """Every dict in a JSON value, itself included."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            yield item
            pending += item.values()
        elif isinstance(item, list):
            pending += item


def types_of(node: Mapping[str, Any]) -> list[Any]:
    types = node.get("type", [])
    return [types] if isinstance(types, str) else list(types)


def item_schemas(node: Mapping[str, Any]) -> tuple[list[Any], Any]:
    """The schemas of an array's first items, and the one of all the rest."""
    items = node.get("items", True)
    if isinstance(items, list):  # A tuple, before draft 2020-12.
        return items, node.get("additionalItems", True)
    return node.get("prefixItems", []), items


def specification_of(draft: int) -> Any:
    from referencing.jsonschema import specification_with

    return specification_with(URIS[draft])


def root_resolver(document: Mapping[str, Any], draft: int) -> Any:
    """The resolver at a document's root. It knows the official meta-schemas too, and fetches nothing."""
    from jsonschema_specifications import REGISTRY  # type: ignore[import-untyped]

    return REGISTRY.resolver_with_root(specification_of(draft).create_resource(document))


class References:
    """The targets of the references in one schema, found by the identity of the node that refers."""

    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root

    def target(self, node: Mapping[str, Any]) -> Any:
        """What a node's ``$ref`` names. If that is outside the schema, it counts as allowing anything."""
        return self._targets.get(id(node), True) if "$ref" in node else True

    @functools.cached_property
    def _targets(self) -> dict[int, Any]:
        from referencing import Registry
        from referencing.exceptions import Unresolvable

        dialect = specification_of(draft_at(self._root.get("$schema"), LATEST))
        targets = {}
        pending: list[tuple[Any, Any]] = [
            (self._root, Registry().resolver_with_root(dialect.create_resource(self._root)))
        ]
        while pending:
            value, resolver = pending.pop()
            if isinstance(value, list):
                pending += [(item, resolver) for item in value]
            if not isinstance(value, dict):
                continue
            # This walk also meets data, such as a default, in which these keywords may hold anything.
            try:
                if value is not self._root and isinstance(value.get("$id"), str):
                    resolver = resolver.in_subresource(dialect.create_resource(value))
                if isinstance(value.get("$ref"), str):
                    targets[id(value)] = resolver.lookup(value["$ref"]).contents
            except (Unresolvable, AttributeError, TypeError, ValueError):
                pass
            pending += [(item, resolver) for item in value.values()]
        return targets
