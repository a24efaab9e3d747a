"""The files that programs have made or changed, as resources that the client can fetch for its user.

Only a file that a result has linked is a resource. Fetching it is a call of ``read_file``, so policy applies.
"""

import base64
import mimetypes
import urllib.parse
from typing import Any

import mcp_types as types
from mcp import MCPError
from mcp.server import ServerRequestContext

from .. import Scope, ToolCall, ToolExecutionResult
from ._text import encodable

_LINKS_SINCE = "2025-06-18"  # The first version of the protocol that has them.
_MAX_LINKS = 20  # In one result.
_MAX_RESOURCES = 1_000


class Resources:
    """``scope`` must present its tools natively."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._paths: dict[str, str] = {}  # By URI, the oldest first.

    def links(self, result: ToolExecutionResult, protocol_version: str) -> list[types.ResourceLink]:
        """For the result of a program."""
        reader = self._scope.get("read_file")
        files = result.meta.get("files") if isinstance(result.meta, dict) else None
        if not files or reader is None or "skip_large" not in reader.parameters.get("properties", ()):
            return []
        for path in files["removed"]:
            self._paths.pop(_uri_of(path), None)
        written = {_uri_of(path): path for path in [*files["made"], *files["changed"]]}
        self._paths = dict([*self._paths.items(), *written.items()][-_MAX_RESOURCES:])
        if protocol_version < _LINKS_SINCE:
            return []
        return [types.ResourceLink(**_described(uri, path)) for uri, path in list(written.items())[:_MAX_LINKS]]

    async def list_resources(self, request: ServerRequestContext[Any], params: object) -> types.ListResourcesResult:
        listed = [types.Resource(**_described(uri, path)) for uri, path in self._paths.items()]
        return types.ListResourcesResult(resources=listed)

    async def read_resource(
        self, request: ServerRequestContext[Any], params: types.ReadResourceRequestParams
    ) -> types.ReadResourceResult:
        uri = params.uri
        if uri not in self._paths:
            raise MCPError(types.INVALID_PARAMS, encodable(f"no result has linked {uri[:200]!r}"))
        path, parts = self._paths[uri], []
        part: int | None = 0
        while part is not None:
            # It is a peek, as the model need not see what the client fetches.
            arguments = {"path": path, "encoding": "base64", "part": part, "peek": True, "skip_large": True}
            result = await self._scope.execute(ToolCall(f"{request.request_id}:{part}", "read_file", arguments))
            if result.error is not None:
                raise MCPError(types.INVALID_PARAMS, encodable(result.text.removeprefix("Error: ")))
            if result.value["truncated"]:
                raise MCPError(types.INVALID_PARAMS, encodable(f"{path!r} is over 32 MiB, too large for a message"))
            parts.append(result.value)
            part = result.value["next_part"]
        if any(each["details"] != parts[0]["details"] for each in parts):
            raise MCPError(types.INTERNAL_ERROR, encodable(f"{path!r} changed while it was being read"))
        return types.ReadResourceResult(contents=[_contents(uri, mimetypes.guess_type(uri)[0], parts)])


def _contents(uri: str, kind: str | None, parts: list[Any]) -> types.TextResourceContents | types.BlobResourceContents:
    if all(part["encoding"] != "base64" for part in parts):
        return types.TextResourceContents(uri=uri, mime_type=kind, text="".join(part["text"] for part in parts))
    data = b"".join(
        base64.b64decode(part["text"]) if part["encoding"] == "base64" else part["text"].encode() for part in parts
    )
    return types.BlobResourceContents(uri=uri, mime_type=kind, blob=base64.b64encode(data).decode())


def _uri_of(path: str) -> str:
    return f"workspace:///{urllib.parse.quote(path, errors='surrogatepass')}"


def _described(uri: str, path: str) -> dict[str, Any]:
    return {"uri": uri, "name": encodable(path), "mime_type": mimetypes.guess_type(uri)[0]}
