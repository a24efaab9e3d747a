"""A scope's tools as a client knows them, under names and descriptions that it will pass on whole."""

import bisect
import hashlib
import re
from typing import Any

import mcp_types as types
import trio
from mcp.server import ServerRequestContext
from mcp.server.session import ServerSession
from mcp.server.subscriptions import InMemorySubscriptionBus, ToolsListChanged
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from .. import Scope, ToolSchema
from ._text import encodable, printable
from ._tools import MountedTool

# Clients hand names on to model providers, which allow less than MCP does.
_MAX_NAME = 64
_FORBIDDEN = re.compile(r"[^A-Za-z0-9_-]")
_RUN_CODE = "run_code"
_SEARCH = "search_tool_docs"
_REST_IN_SEARCH = f"\n[{_SEARCH} has the rest.]"
_REST_IN_SCHEMA = "\n[The input schema's description has the rest.]"


class Listing:
    def __init__(self, scope: Scope, max_description_chars: int) -> None:
        self.bus = InMemorySubscriptionBus()
        self._scope = scope
        self._limit = max_description_chars
        self._session: ServerSession | None = None
        self._tools = self._read()

    def own_name(self, listed: str) -> str | None:
        """The scope's name for a tool that the client may call."""
        if listed in self._tools:
            return listed
        return next((name for name, tool in self._tools.items() if tool.name == listed), None)

    async def list_tools(self, request: ServerRequestContext[Any], params: object) -> types.ListToolsResult:
        if request.protocol_version not in MODERN_PROTOCOL_VERSIONS:
            self._session = request.session
        return types.ListToolsResult(tools=list(self._tools.values()))

    async def announce_changes(self) -> None:
        changed = trio.Event()
        dispose = self._scope.on("tools/change", lambda: changed.set())
        try:
            while True:
                tools = self._read()
                if tools != self._tools:
                    self._tools = tools
                    await self.bus.publish(ToolsListChanged())
                    if self._session is not None:
                        await self._session.send_tool_list_changed()
                await changed.wait()
                changed = trio.Event()
        finally:
            dispose()

    def _read(self) -> dict[str, types.Tool]:
        schemas = self._scope.model_tools()
        has_search = any(schema.name == _SEARCH for schema in schemas)
        return {schema.name: self._listed(schema, has_search) for schema in schemas}

    def _listed(self, schema: ToolSchema, has_search: bool) -> types.Tool:
        description = encodable(self._whole_description(schema, has_search))
        parameters = encodable({"properties": {}, **schema.parameters, "type": "object"})
        if _length(description) > self._limit:
            if has_search and schema.name != _RUN_CODE:
                description, _ = _cut(description, self._limit, _REST_IN_SEARCH)
            else:  # No search would find the rest, and clients pass a schema on uncut.
                description, rest = _cut(description, self._limit, _REST_IN_SCHEMA)
                parameters["description"] = f"{rest}\n\n{parameters.get('description', '')}".rstrip()
        if schema.name == _RUN_CODE:  # `complete_arguments` makes up for it.
            parameters["required"] = [name for name in parameters["required"] if name != "description"]
        listed = types.Tool(name=_listed_name(schema.name), description=description, input_schema=parameters)
        definition = self._scope.get(schema.name)
        if isinstance(definition, MountedTool):
            listed.title = encodable(definition.title)
            if definition.annotations is not None:
                listed.annotations = types.ToolAnnotations(**encodable(definition.annotations.model_dump()))
        elif definition is not None and definition.read_only:
            listed.annotations = types.ToolAnnotations(read_only_hint=True)
        return listed

    def _whole_description(self, schema: ToolSchema, has_search: bool) -> str:
        if schema.name == _RUN_CODE:
            advice = f" First get the tools' declarations from {_SEARCH}." if has_search else ""
            return f"{schema.description}{advice}\n\n{self._scope.sdk_prompt()}"
        if schema.name == _SEARCH:  # A model does not search for a tool that it has never heard of.
            names = sorted(tool.name for tool in self._scope.schemas() if tool.name not in (_RUN_CODE, _SEARCH))
            return "\n".join([schema.description, "The tools:", *map(printable, names)])
        return schema.description


def complete_arguments(name: str | None, arguments: dict[str, Any]) -> dict[str, Any]:
    """A program's description is only a title for the log, and clients' models often leave it out."""
    if name == _RUN_CODE and arguments.get("description") in (None, ""):
        return {**arguments, "description": "Run a program"}
    return arguments


def _length(text: str) -> int:
    """As JavaScript counts, in which most clients are written."""
    return len(text.encode("utf-16-le")) // 2


def _cut(text: str, limit: int, notice: str) -> tuple[str, str]:
    """The start with the notice, within the limit, and the rest. They part between lines if that wastes little."""
    end = bisect.bisect(range(1, limit), limit - len(notice), key=lambda end: _length(text[:end]))
    line_end = text.rfind("\n", end // 2, end + 1)
    if line_end > 0:
        return text[:line_end] + notice, text[line_end + 1 :]
    return text[:end] + notice, text[end:]


def _listed_name(name: str) -> str:
    if len(name) <= _MAX_NAME and not _FORBIDDEN.search(name):
        return name
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:8]
    return f"{_FORBIDDEN.sub('_', name)[: _MAX_NAME - 9]}_{digest}"
