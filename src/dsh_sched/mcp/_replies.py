"""A server's replies, read so that one fault in a list costs only its own entry."""

from collections.abc import Awaitable, Callable
from typing import Any

import attrs
import mcp_types as types
from mcp import Client, MCPError
from mcp.shared.exceptions import ConnectionClosedError
from mcp_types.methods import validate_server_result
from pydantic import ValidationError

from ._text import printable

_MAX_PAGES = 1000
_MAX_FRESH_MS = 86_400_000
_ASKS_FOR_INPUT = (types.URL_ELICITATION_REQUIRED, types.MISSING_REQUIRED_CLIENT_CAPABILITY)
# The keywords of JSON Schema whose value is a table of schemas, and those whose value is a schema or a list of them.
_SCHEMA_TABLES = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_SUBSCHEMAS = (
    "items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "additionalProperties",
    "unevaluatedProperties", "propertyNames", "allOf", "anyOf", "oneOf", "not", "if", "then", "else",
)  # fmt: skip


class InputWanted(Exception):
    """A server asked for something from the user or the model in place of answering a call. The text says what."""


@attrs.frozen
class ToolList:
    tools: list[types.Tool]
    fresh_seconds: float


async def list_tools(client: Client, report: Callable[[str], None], *, keep_part: bool) -> ToolList:
    pages = await _list_pages(client, report, keep_part)
    fresh_ms = min((min(page.ttl_ms, _MAX_FRESH_MS) for page in pages), default=0)
    return ToolList([tool for page in pages for tool in page.tools], fresh_ms / 1000)


async def _list_pages(client: Client, report: Callable[[str], None], keep_part: bool) -> list[types.ListToolsResult]:
    """Each page, less the tools of earlier ones. If a later page fails, ``keep_part`` gives those so far.

    A cursor is opaque, so an empty one is followed too. But some servers mean the end by it, and answer it with
    an error or with their first page again, which is no cause for a report.
    """
    pages: list[types.ListToolsResult] = []
    known: dict[str, types.Tool] = {}
    cursor: str | None = None
    followed: set[str | None] = set()
    for _ in range(_MAX_PAGES):
        followed.add(cursor)
        try:
            page = await client.list_tools(cursor=cursor)
        except ConnectionClosedError:
            raise
        except (MCPError, ValidationError) as error:
            if cursor == "" or (cursor is None and _has_no_tools(client, error)):
                return pages
            if cursor is None or not keep_part:
                raise
            report(f"some of its tools may be missing, as a page of its list failed: {describe(error)}")
            return pages
        new = [tool for tool in page.tools if known.get(tool.name) != tool]
        pages.append(page.model_copy(update={"tools": new}))
        known.update((tool.name, tool) for tool in new)
        if page.next_cursor is None:
            return pages
        if page.next_cursor in followed and not new:
            if cursor != "":
                report("some of its tools may be missing, as the pages of its list go round in a circle")
            return pages
        cursor = page.next_cursor
    report(f"some of its tools may be missing, as its list goes on past {_MAX_PAGES:,} pages")
    return pages


def _has_no_tools(client: Client, error: Exception) -> bool:
    is_unknown_method = isinstance(error, MCPError) and error.code == types.METHOD_NOT_FOUND
    return is_unknown_method and client.server_capabilities.tools is None


async def mend_reply(
    report: Callable[[str], None], message: Any, send: Callable[[Any], Awaitable[dict[str, Any]]]
) -> dict[str, Any]:
    """A middleware. Left to the SDK, one malformed tool would fail its whole page, and one block its whole result."""
    try:
        reply = await send(message)
    except MCPError as error:
        if message.method == "tools/call" and error.code in _ASKS_FOR_INPUT:
            asked = error.data.get("elicitations") if isinstance(error.data, dict) else None
            raise _input_wanted(asked if isinstance(asked, list) and asked else [{"message": error.message}]) from None
        raise

    def fault_of(part: dict[str, Any]) -> ValidationError | None:
        try:
            validate_server_result(message.method, message.context.protocol_version, reply | part)
        except ValidationError as error:
            return error
        return None

    if message.method == "tools/list" and isinstance(reply.get("tools"), list):
        if type(reply.get("nextCursor")) is int:
            reply["nextCursor"] = str(reply["nextCursor"])
        sound = []
        for tool in reply["tools"]:
            if isinstance(tool, dict) and isinstance(tool.get("inputSchema"), dict):
                tool["inputSchema"] = _mended(tool["inputSchema"])
                tool["inputSchema"].setdefault("type", "object")
                if isinstance(tool.get("outputSchema"), dict):
                    tool["outputSchema"] = _mended(tool["outputSchema"])
            fault = fault_of({"tools": [tool]})
            if fault is None:
                sound.append(tool)
            else:
                name = tool.get("name") if isinstance(tool, dict) else None
                report(f"tool {name!r} is left out: {describe(fault).removeprefix('tools.0.')}")
        reply["tools"] = sound
    elif message.method == "tools/call":
        if reply.get("resultType") == "input_required" and isinstance(reply.get("inputRequests"), dict):
            if asked := [
                request.get("params") for request in reply["inputRequests"].values() if isinstance(request, dict)
            ]:
                raise _input_wanted(asked)
        elif reply.get("content") is None and "structuredContent" in reply:
            reply["content"] = []
        if isinstance(reply.get("content"), list) and fault_of({}):
            unread = {"type": "text", "text": "[content that is malformed or of an unknown type, not shown]"}
            reply["content"] = [unread if fault_of({"content": [block]}) else block for block in reply["content"]]
    return reply


def _mended(schema: Any) -> Any:
    """Go writes an empty list or table as ``null``, and PHP an empty table as ``[]``. Both mean that it is absent."""
    if isinstance(schema, list):
        return [_mended(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    mended = {}
    for keyword, value in schema.items():
        if keyword in _SCHEMA_TABLES and isinstance(value, dict):
            mended[keyword] = {name: _mended(item) for name, item in value.items()}
        elif keyword in ("const", "default") or not (value is None or (keyword in _SCHEMA_TABLES and value == [])):
            mended[keyword] = _mended(value) if keyword in _SUBSCHEMAS else value
    return mended


def _input_wanted(requests: list[Any]) -> InputWanted:
    """A page's address is given in full and never fetched, since the user must judge it before opening it."""
    lines = ["needs input before it can answer:"]
    for request in requests:
        match request:
            case {"url": str(url), "message": str(message)}:
                lines.append(f"{message} Ask the user to open {url} if they trust it, and then call again.")
            case {"message": str(message)}:
                lines.append(f"{message} No answer can be passed on to the server.")
            case _:
                lines.append("It asks for sampling or roots, which this client does not offer.")
    return InputWanted("\n".join(map(printable, lines)))


def describe(error: MCPError | ValidationError) -> str:
    if isinstance(error, MCPError):
        return str(error)
    fault = error.errors()[0]
    return f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}"
