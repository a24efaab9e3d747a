"""Schemas that use the whole JSON Schema standard.

``jsonschema`` decides whether one is well formed. It is imported on first use, as that takes about as long as
importing Trio does.
"""

import graphlib
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

from ..values.errors import JsonSchemaError
from ..values.json import FrozenDict, NotJsonError, format_path, freeze, thaw
from .dialects import LATEST, URIS, draft_at, drafts_meant_by
from .patterns import compile_pattern
from .references import root_resolver, specification_of


class FullSchema(FrozenDict):
    """A frozen JSON Schema, enforced in full.

    The dialect is the one that ``$schema`` names, or 2020-12. ``format`` is an annotation. A ``$ref`` must
    lead into this schema or to a standard meta-schema; none is fetched.
    """

    __slots__ = ()

    def __init__(self, schema: Mapping[str, Any] | bool) -> None:
        if isinstance(schema, bool):
            schema = {} if schema else {"not": {}}
        try:
            frozen = freeze(schema)
        except NotJsonError as error:
            raise JsonSchemaError([error.describe("schema")]) from None
        if not isinstance(frozen, dict):
            raise JsonSchemaError(["schema must be an object or a boolean"])
        try:
            frozen = _with_standard_dialect(frozen)
            faults = list(_malformations(frozen)) or list(_bad_references(frozen))
        except RecursionError:
            faults = ["schema is nested too deeply to be checked"]
        except (AttributeError, TypeError):  # The libraries trip over some forms that only draft 3 allows.
            faults = ["schema has a form that cannot be checked"]
        if faults:
            raise JsonSchemaError(faults)
        super().__init__(frozen)

    def __reduce__(self) -> tuple[Any, ...]:
        return FullSchema, (dict(self),)


def embed(schema: FullSchema, path: tuple[str | int, ...]) -> dict[str, Any]:
    """A copy of ``schema`` that means the same when placed at ``path`` in a larger one."""
    if _draft(schema) != LATEST:
        raise JsonSchemaError([f"{format_path('schema', path)}: a nested FullSchema must be of draft 2020-12"])
    prefix = "".join("/" + quote(str(step).replace("~", "~0").replace("/", "~1")) for step in path)
    copy: dict[str, Any] = thaw(schema)
    copy.pop("$schema", None)
    nodes, specification = [copy], specification_of(LATEST)
    while nodes:
        node = nodes.pop()
        if isinstance(node, dict) and "$id" not in node:
            for keyword in ("$ref", "$dynamicRef"):
                target = node.get(keyword, "")
                if target == "#" or target.startswith("#/"):
                    node[keyword] = f"#{prefix}{target[1:]}"
            nodes.extend(specification.subresources_of(node))
    return copy


def _with_standard_dialect(schema: dict[str, Any]) -> dict[str, Any]:
    """With ``$schema`` spelt as every other reader of the schema expects."""
    name = schema.get("$schema", URIS[LATEST])
    if draft_at(name, 0):
        return schema
    readings = [FrozenDict({**schema, "$schema": URIS[draft]}) for draft in drafts_meant_by(name)]
    if not readings:
        raise JsonSchemaError([f"schema.$schema names an unknown dialect, {name!r}"])
    return next((reading for reading in readings if not any(_malformations(reading))), readings[0])


def _draft(schema: Mapping[str, Any]) -> int:
    return draft_at(schema.get("$schema"), LATEST)


def _malformations(schema: Mapping[str, Any]) -> Iterator[str]:
    import regex
    from jsonschema import FormatChecker
    from jsonschema.exceptions import best_match
    from jsonschema.validators import validator_for

    dialect = validator_for({"$schema": URIS[_draft(schema)]})
    formats = FormatChecker([])
    formats.checks("regex", regex.error)(lambda text: not isinstance(text, str) or bool(compile_pattern(text)))
    checker = dialect(dialect.META_SCHEMA, format_checker=formats)
    errors = (best_match([error]) for error in checker.iter_errors(schema))
    yield from dict.fromkeys(f"{format_path('schema', e.absolute_path)}: {e.message:.200}" for e in errors)


def _bad_references(schema: Mapping[str, Any]) -> Iterator[str]:
    import regex
    from referencing.exceptions import Unresolvable

    specification = specification_of(_draft(schema))
    pending = [(specification.create_resource(schema), root_resolver(schema, _draft(schema)))]
    seen: dict[int, set[int]] = {}  # For each node, those that judge the same value on its behalf.
    while pending:
        resource, resolver = pending.pop()
        node = resource.contents
        if not isinstance(node, dict) or id(node) in seen:
            continue
        same_value = seen[id(node)] = set(map(id, _applied_in_place(node)))
        for name in node.get("patternProperties", ()):
            try:
                compile_pattern(name)
            except regex.error as error:
                yield f"the key {name!r} of patternProperties is not a pattern: {error}"
        pending.extend((child, resolver.in_subresource(child)) for child in resource.subresources())
        for target in (node[keyword] for keyword in ("$ref", "$dynamicRef") if keyword in node):
            try:
                found = resolver.lookup(target)
            except (Unresolvable, AttributeError, TypeError, ValueError):
                yield f"the reference {target!r} leads nowhere in the schema, and none is fetched"
                continue
            if not isinstance(found.contents, (dict, bool)):
                yield f"the reference {target!r} leads to something that is not a schema"
            elif isinstance(found.contents, FrozenDict):
                if target == node.get("$ref"):
                    same_value.add(id(found.contents))
                # It may lie under an unknown keyword, where the walk would not reach its own references.
                pending.append((specification.create_resource(found.contents), found.resolver))
    try:
        graphlib.TopologicalSorter(seen).prepare()
    except graphlib.CycleError:
        yield "its references go round in a loop without entering the value"


def _applied_in_place(node: Mapping[str, Any]) -> Iterator[object]:
    yield from (node[keyword] for keyword in ("not", "if", "then", "else") if keyword in node)
    for keyword in ("allOf", "anyOf", "oneOf"):
        yield from node.get(keyword, ())
