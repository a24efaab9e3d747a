"""Type hints as JSON Schema, and values to and from those types.

msgspec does the work. This module teaches it what it lacks: constraints written for other libraries, unions
whose members look alike in JSON, paths and pydantic models.
"""

import datetime
import functools
import json
import operator
import pathlib
import types
import typing
from collections import abc
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, Literal

import msgspec

from ..values.json import freeze, thaw
from .full import FullSchema
from .subset import JsonSchemaNode, in_subset
from .validate import Validator

_UNIONS = (typing.Union, types.UnionType)
_CONTAINERS = (list, tuple, set, frozenset, dict, abc.Sequence, abc.Mapping, abc.Collection, abc.Set)
_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", types.NoneType: "null"}
_CONSTRAINTS = {
    "gt": "exclusiveMinimum",
    "ge": "minimum",
    "lt": "exclusiveMaximum",
    "le": "maximum",
    "multiple_of": "multipleOf",
    "pattern": "pattern",
    "description": "description",
}


class _Choice(type):
    """Stands in for a union that msgspec refuses. A value becomes the first member that it fits."""

    members: tuple["Hint", ...]

    def __instancecheck__(cls, instance: object) -> bool:
        return True


class Hint:
    """One annotation. Raises `TypeError` or the like if JSON cannot express it."""

    def __init__(self, annotation: Any) -> None:
        self.type = _adapted(annotation)
        self.is_json = _is_json(annotation)
        schemas_for([self])

    def decode(self, value: Any) -> Any:
        """A fresh value of this type, from JSON that fits its schema. Raises `ValueError`."""
        if type(value) is self.type:
            return value
        try:
            # Not strict, since JSON Schema counts 1.0 as an integer.
            return msgspec.convert(thaw(value), self.type, strict=False, dec_hook=_decode_custom)
        except msgspec.ValidationError as error:
            raise ValueError(str(error)) from error

    def encode(self, value: object) -> object:
        """The JSON form of a value of this type. Where the type is JSON already, nothing is coerced."""
        return value if self.is_json else to_json(value)

    @functools.cached_property
    def validator(self) -> Validator:
        (schema,), definitions = schemas_for([self], closed=True)
        return Validator(assembled(schema, definitions))


def to_json(value: object) -> object:
    return msgspec.to_builtins(value, str_keys=True, enc_hook=_encode_custom)


def schemas_for(
    hints: Iterable[Hint], *, closed: bool = False, output: bool = False
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """A schema for each hint, and the ``$defs`` that they share. ``closed`` records refuse unknown keys."""
    foreign: dict[str, Any] = {}

    def nested(schema: dict[str, Any], definitions: dict[str, Any], owner: str) -> dict[str, Any]:
        """Move a foreign schema's definitions to the root, under names that cannot clash."""
        text = json.dumps([schema, definitions]).replace('"$ref": "#/$defs/', f'"$ref": "#/$defs/{owner}.')
        moved, definitions = json.loads(text)
        foreign.update({f"{owner}.{name}": node for name, node in definitions.items()})
        return dict(moved)

    def custom(cls: Any) -> dict[str, Any]:
        if isinstance(cls, _Choice):
            branches, definitions = schemas_for(cls.members, closed=closed, output=output)
            return nested({"anyOf": branches}, definitions, cls.__name__)
        if hasattr(cls, "model_json_schema"):
            schema = cls.model_json_schema(mode="serialization" if output else "validation")
            definitions = schema.pop("$defs", {})
            return nested(schema, definitions, cls.__name__)
        if isinstance(cls, type) and issubclass(cls, pathlib.PurePath):
            return {"type": "string"}
        raise TypeError(f"{getattr(cls, '__name__', cls)} has no JSON form")

    schemas, definitions = msgspec.json.schema_components(
        [hint.type for hint in hints], schema_hook=custom, ref_template="#/$defs/{name}"
    )
    for node in (*schemas, *definitions.values()):
        kinds = {_SCALARS[type(option)] for option in node.get("enum", ())}
        if len(kinds) == 1:
            node.setdefault("type", *kinds)
    if closed:
        for node in definitions.values():
            if "properties" in node:
                node.setdefault("additionalProperties", False)
    return list(schemas), definitions | foreign


def assembled(schema: dict[str, Any], definitions: dict[str, Any]) -> JsonSchemaNode:
    """A whole schema: plain where the subset suffices, else a `FullSchema`."""
    if definitions:
        schema = {**schema, "$defs": definitions}
    return freeze(schema) if in_subset(schema) else FullSchema(schema)


def _adapted(annotation: Any) -> Any:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is object:
        return Any
    if annotation is datetime.datetime:
        return Annotated[annotation, msgspec.Meta(extra_json_schema={"format": "date-time"})]
    if origin is Annotated:
        base, notes = _adapted(arguments[0]), arguments[1:]
        native = [note for note in notes if isinstance(note, msgspec.Meta)]
        keywords = _keywords([note for note in notes if not isinstance(note, msgspec.Meta)], arguments[0])
        if isinstance(base, _Choice) or hasattr(base, "model_json_schema"):
            # msgspec skips the schema hook of a custom type that has extra schema.
            return Annotated[base, msgspec.Meta(description=keywords.get("description"))]
        return Annotated[(base, *native, msgspec.Meta(extra_json_schema=keywords))]
    if origin in _UNIONS:
        union = functools.reduce(operator.or_, map(_adapted, arguments))
        try:
            msgspec.json.Decoder(union)
        except TypeError:
            name = "Or".join(getattr(member, "__name__", "Other") for member in arguments)
            return _Choice(name, (), {"members": tuple(map(Hint, arguments))})
        return union
    if origin in _CONTAINERS and arguments:
        return origin[tuple(a if a is ... else _adapted(a) for a in arguments)]
    return annotation


def _keywords(notes: Sequence[Any], base: Any) -> dict[str, Any]:
    """Schema keywords from plain strings, annotated-types constraints and pydantic's ``Field``."""
    members = typing.get_args(base) if typing.get_origin(base) in _UNIONS else (base,)
    kinds = {typing.get_origin(member) or member for member in members}
    unit = "Length" if str in kinds else "Properties" if kinds & {dict, abc.Mapping} else "Items"
    names = _CONSTRAINTS | {"min_length": f"min{unit}", "max_length": f"max{unit}"}
    keywords: dict[str, Any] = {}
    for note in notes:
        if isinstance(note, str):
            keywords["description"] = note
            continue
        keywords |= _keywords(getattr(note, "metadata", ()), base)
        if hasattr(note, "func"):
            raise TypeError(f"{type(note).__name__} runs code, which a schema cannot; check it in the tool")
        for attribute, keyword in names.items():
            if (value := getattr(note, attribute, None)) is not None:
                keywords[keyword] = getattr(value, "pattern", value)
    return keywords


def _is_json(annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is None:
        return annotation in (Any, object, None, ..., list, dict, tuple, *_SCALARS)
    if origin is Literal:
        return all(type(option) in _SCALARS for option in arguments)
    if origin is Annotated:
        return _is_json(arguments[0])
    if origin is dict and arguments and arguments[0] is not str:
        return False
    return origin in (*_UNIONS, list, tuple, dict) and all(map(_is_json, arguments))


def _decode_custom(cls: Any, value: Any) -> Any:
    if isinstance(cls, _Choice):
        problems = []
        for member in cls.members:
            if not member.validator.violations(value, "value", limit=1):
                try:
                    return member.decode(value)
                except ValueError as error:
                    problems.append(str(error))
        raise ValueError("; ".join(problems) or "fits no member of the union")
    # By way of JSON text, so that a strict model still takes dates and enums.
    parse: Callable[[str], Any] | None = getattr(cls, "model_validate_json", None)
    return parse(json.dumps(value)) if parse else cls(value)


def _encode_custom(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    if isinstance(value, pathlib.PurePath):
        return str(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")
