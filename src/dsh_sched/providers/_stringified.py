"""Objects and arrays that a model wrote as JSON text inside its arguments.

A string is decoded only where the schema rules out a string and allows what it spells. A keyword that is not
read here counts as allowing anything, so doubt leaves a string as it is.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

_Path: TypeAlias = tuple[str | int, ...]
_TYPE_NAMES: dict[type, str] = {str: "string", dict: "object", list: "array"}


def decoded(arguments: Any, parameters: Mapping[str, Any]) -> Any:
    """The arguments with such strings decoded. What comes out of a string is not looked into again."""

    def visit(value: Any, path: _Path) -> Any:
        if isinstance(value, dict):
            return {key: visit(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [visit(item, (*path, index)) for index, item in enumerate(value)]
        if not isinstance(value, str) or not value.lstrip().startswith(("{", "[")):
            return value
        try:
            spelt = json.loads(value)
        except ValueError:
            return value
        return spelt if not _allows(parameters, path, str) and _allows(parameters, path, type(spelt)) else value

    try:
        return visit(arguments, ())
    except RecursionError:
        return arguments


def _allows(parameters: Mapping[str, Any], path: _Path, kind: type) -> bool:
    """Whether a value of this kind may stand at ``path``."""
    from referencing import Registry, Resource
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012, specification_with

    if not path:
        return kind is dict
    dialect = specification_with(parameters.get("$schema", ""), default=DRAFT202012)

    def allows(node: Any, path: _Path, resolver: Any) -> bool:
        if not isinstance(node, dict):
            return node is not False
        resolver = resolver.in_subresource(dialect.create_resource(node))
        if "$ref" in node:
            try:
                target = resolver.lookup(node["$ref"])
            except Unresolvable:
                return True
            if not allows(target.contents, path, target.resolver):
                return False
        here = kind if not path else dict if isinstance(path[0], str) else list
        return (
            _is_of_kind(node, here)
            and all(allows(part, path, resolver) for part in node.get("allOf", ()))
            and all(any(allows(part, path, resolver) for part in node.get(key, [True])) for key in ("anyOf", "oneOf"))
            and (not path or all(allows(child, path[1:], resolver) for child in _children(node, path[0])))
        )

    root: Resource[Any] = dialect.create_resource(parameters)
    return allows(parameters, path, Registry().resolver_with_root(root))


def _is_of_kind(node: Mapping[str, Any], kind: type) -> bool:
    name = _TYPE_NAMES[kind]
    types = node.get("type", name)
    choices = [node["const"]] if "const" in node else node.get("enum", [kind()])
    return name in ([types] if isinstance(types, str) else types) and any(isinstance(c, kind) for c in choices)


def _children(node: Mapping[str, Any], step: str | int) -> Iterator[Any]:
    if isinstance(step, int):
        first, rest = node.get("prefixItems", ()), node.get("items", True)
        if isinstance(rest, list):  # The tuple form of draft 7.
            first, rest = rest, node.get("additionalItems", True)
        yield first[step] if step < len(first) else rest
        return
    named = [child for pattern, child in node.get("patternProperties", {}).items() if re.search(pattern, step)]
    if step in node.get("properties", {}):
        named.append(node["properties"][step])
    yield from named or [node.get("additionalProperties", True)]
