"""Telling whether a call, or a tool, is the one that the record has."""

import hashlib
import json
import weakref
from typing import Any

from ..pipeline.execution import UnparsedArguments
from ..tools.definition import ToolDefinition
from .results import Entry

_digests: weakref.WeakKeyDictionary[ToolDefinition, str] = weakref.WeakKeyDictionary()


def request_of(name: str, arguments: Any) -> str:
    """Text that is the same for two calls exactly if they ask for the same."""
    return _canonical([name, None, arguments.text] if isinstance(arguments, UnparsedArguments) else [name, arguments])


def recorded_arguments(entry: Entry) -> Any:
    return UnparsedArguments(*entry["unparsed"]) if "unparsed" in entry else entry.get("arguments", {})


def is_same_call(entry: Entry, name: str, arguments: Any) -> bool:
    if entry.get("tooLarge"):  # The record lacks its arguments, and it never runs.
        return bool(entry["name"] == name)
    return request_of(entry["name"], recorded_arguments(entry)) == request_of(name, arguments)


def is_mended_call(entry: Entry, name: str, arguments: Any) -> bool:
    """Whether this can be the recorded call as a history holds it, which takes no broken name or arguments."""
    recorded = recorded_arguments(entry)
    has_its_name = name == entry["name"] or entry["tool"] is None
    return has_its_name and (not isinstance(recorded, dict) or is_same_call(entry, entry["name"], arguments))


def digest_of(definition: ToolDefinition | None) -> str | None:
    """A digest of what a tool takes and gives. New wording changes no tool."""
    if definition is None:
        return None
    if definition not in _digests:
        schemas = _without_wording([definition.parameters, definition.output.schema])
        _digests[definition] = hashlib.sha256(_canonical(schemas).encode()).hexdigest()[:16]
    return _digests[definition]


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _without_wording(node: Any) -> Any:
    if isinstance(node, list):
        return [_without_wording(item) for item in node]
    if not isinstance(node, dict):
        return node
    return {
        key: _without_wording(value)
        for key, value in node.items()
        if not (key in ("description", "title") and isinstance(value, str))
    }
