"""pydantic validates its own models.

It does so in one call that holds the GIL. It also tries every member of a union in full, so a recursive union takes
twice as long with each level. Where either matters, the model's core schema is rebuilt with two changes that alter
no result: a union whose members have distinct tags goes by the tag, and each item of a large value passes through a
Python function, where other threads get their turn.

Compiling that schema takes pydantic's private ``_use_prebuilt``. Where it is missing, the model's own validator serves.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ..values.json import LARGE, is_large
from ..values.large import to_json_bytes
from .decoding import Decode, DecodeError, Decoding
from .faults import MAX_REPORTED

_NOT_SCHEMAS = ("default", "metadata", "serialization", "config", "expected", "members")
_FLAT = frozenset([str, int, float, bool, type(None)])


def by_pydantic(model: Any) -> Decode:
    import pydantic

    rebuilt = functools.cache(functools.partial(_rebuilt_validator, model))

    def validate(value: Any) -> Any:
        text = to_json_bytes(value)  # A strict model takes dates and enums only from JSON text.
        validator = rebuilt(is_large(value))
        if validator is not None:
            try:
                return validator.validate_json(text)
            except pydantic.ValidationError as error:
                if all(detail["type"] != "union_tag_not_found" for detail in _details(error)):
                    raise
        return model.model_validate_json(text)

    def decode(value: Any, run: Decoding) -> Any:
        try:
            return validate(value)
        except pydantic.ValidationError as error:
            # Its own message quotes the input, which may hold a secret.
            details = _details(error)[:MAX_REPORTED]
            if len(details) == 1:
                raise DecodeError(details[0]["msg"], details[0]["loc"]) from None
            raise ValueError("; ".join(f"{'.'.join(map(str, d['loc']))}: {d['msg']}" for d in details)) from None

    return decode


def _details(error: Any) -> list[dict[str, Any]]:
    return list(error.errors(include_url=False, include_context=False, include_input=False))


def looks_large(instance: Any) -> bool:
    """Whether a model holds many objects. It stops counting as soon as it can tell."""
    count, pending = 0, [instance]
    while pending:
        part = pending.pop()
        part = vars(part) if hasattr(type(part), "__pydantic_fields__") and hasattr(part, "__dict__") else part
        if isinstance(part, (dict, list, tuple, set, frozenset)):
            count += len(part)
            if count > LARGE:
                return True
            pending += [item for item in (part.values() if isinstance(part, dict) else part) if type(item) not in _FLAT]
    return False


def _rebuilt_validator(model: Any, is_for_large: bool) -> Any:
    """The result is `None` if there is nothing to gain, or if the model or this pydantic does not allow it."""
    import pydantic
    import pydantic_core

    if inspect.getattr_static(model, "model_validate_json") is not vars(pydantic.BaseModel)["model_validate_json"]:
        return None
    schema = model.__pydantic_core_schema__
    definitions = {each["ref"]: each for each in schema.get("definitions", ())}
    tagged_unions = []

    def pausing(member: Any) -> Any:
        return pydantic_core.core_schema.no_info_after_validator_function(lambda item: item, member)

    def changed(node: dict[str, Any]) -> dict[str, Any]:
        tagged = _by_tag(node, definitions) if node["type"] == "union" else None
        if tagged:
            tagged_unions.append(tagged)
        return tagged or (_with_members(node, pausing) if is_for_large else node)

    schema = _rebuilt(schema, changed)
    if not (is_for_large or (definitions and tagged_unions)):
        return None
    try:
        # Without the flag, each model would be checked by its own validator, and not by the rebuilt one.
        return pydantic_core.SchemaValidator(schema, _use_prebuilt=False)
    except (TypeError, pydantic_core.SchemaError):
        return None


def _rebuilt(node: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """A copy of a core schema, with each of its schemas changed from the innermost out."""
    if isinstance(node, list):
        return [_rebuilt(item, change) for item in node]
    if not isinstance(node, dict):
        return node
    if not isinstance(node.get("type"), str):  # It is no schema, but may hold some, as fields by name do.
        return {key: _rebuilt(item, change) for key, item in node.items()}
    return change({key: item if key in _NOT_SCHEMAS else _rebuilt(item, change) for key, item in node.items()})


def _with_members(node: dict[str, Any], wrap: Callable[[Any], Any]) -> dict[str, Any]:
    if node["type"] not in ("list", "set", "frozenset", "dict"):
        return node
    return node | {key: wrap(node[key]) for key in ("items_schema", "values_schema") if key in node}


def _by_tag(union: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any] | None:
    tags = [_tags_of(choice, definitions) for choice in union["choices"]]
    for name in tags[0]:
        if all(name in each for each in tags):
            pairs = [(tag, choice) for each, choice in zip(tags, union["choices"], strict=True) for tag in each[name]]
            if len(dict(pairs)) == len(pairs):
                reference = {"ref": union["ref"]} if "ref" in union else {}
                return {"type": "tagged-union", "choices": dict(pairs), "discriminator": name, **reference}
    return None


def _tags_of(choice: Any, definitions: dict[str, Any]) -> dict[str, list[str]]:
    """Find a model's fields that allow only certain strings. It has none if its own code sees the input first."""
    while isinstance(choice, dict) and choice["type"] in ("definition-ref", "function-after"):
        choice = definitions.get(choice["schema_ref"]) if "schema_ref" in choice else choice["schema"]
    if not isinstance(choice, dict) or choice["type"] != "model" or choice.get("custom_init"):
        return {}
    tags = {}
    for name, field in choice["schema"].get("fields", {}).items():
        schema = field["schema"]["schema"] if field["schema"]["type"] == "default" else field["schema"]
        is_tag = schema["type"] == "literal" and all(isinstance(tag, str) for tag in schema["expected"])
        if is_tag and field.get("validation_alias", name) == name:
            tags[name] = schema["expected"]
    return tags
