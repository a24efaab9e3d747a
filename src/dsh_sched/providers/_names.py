"""Tool names that all three APIs take. An alias depends on nothing but the name that it stands for."""

import hashlib
import re

from .. import Scope, ToolSchema
from ._wire import sendable

_FORBIDDEN = re.compile(r"[^A-Za-z0-9_-]")
_ALIAS = re.compile(r".*_[0-9a-f]{8}")
_MAX_LENGTH = 64


def wire_name(name: str) -> str:
    if len(name) <= _MAX_LENGTH and not _FORBIDDEN.search(name):
        return name
    digest = hashlib.sha256(name.encode("utf-8", "surrogatepass")).hexdigest()[:8]
    return f"{_FORBIDDEN.sub('_', name)[: _MAX_LENGTH - 9]}_{digest}"


def real_name(scope: Scope, name: str) -> str:
    if not _ALIAS.fullmatch(name) or scope.get(name) is not None:
        return name
    return next((schema.name for schema in scope.schemas() if wire_name(schema.name) == name), name)


def declared(scope: Scope) -> list[ToolSchema]:
    """The scope's tools for the model, under their wire names, each with parameters of type object."""
    tools: dict[str, ToolSchema] = {}
    for tool in scope.model_tools():
        name = wire_name(tool.name)
        if name in tools:
            raise ValueError(f"two tools would both be sent as {name!r}; rename one of them")
        parameters = {**tool.parameters, "type": "object", "properties": tool.parameters.get("properties", {})}
        tools[name] = ToolSchema(name, sendable(tool.description), sendable(parameters))
    return list(tools.values())
