"""One connection to a server, from its opening to its end. It is never reopened.

- `run` raises nothing: whatever goes wrong retires the connection, and ``failure`` says why.
- A retired connection takes no new call, and closes once the calls that it has are over.
- After a call that got no result, the server must answer a probe before it is sent another.
"""

import contextlib
import math
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any

import anyio
import anyio.abc
import mcp_types as types
from mcp import Client, MCPError
from mcp.client.subscriptions import SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError
from mcp_types.methods import validate_server_result
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from .. import ToolError
from ._config import ServerConfig
from ._tasks import open_task_group
from ._transport import Transport

_PROBE_SECONDS = 10
# An HTTP session of the 2025 protocol can be lost without a sign, to a restart or to expiry.
_SESSION_TRUSTED_SECONDS = 1
_RELISTEN_SECONDS = 1


class McpError(ToolError):
    code = "MCP_ERROR"


class Connection:
    def __init__(
        self,
        name: str,
        config: ServerConfig,
        on_tools: Callable[[list[types.Tool]], Awaitable[None]],
        report: Callable[[str], None],
    ) -> None:
        self.failure: str | None = None
        self._name = name
        self._config = config
        self._on_tools = on_tools
        self._report = report
        self._transport = Transport(config, self._on_end)
        self._client: Client | None = None
        self._tasks: anyio.abc.TaskGroup
        self._lifetime = anyio.CancelScope()
        self._settled = anyio.Event()  # Unset while connecting or probing.
        self._closed = anyio.Event()
        self._list_changed = anyio.Event()
        self._hung_up = False
        self._calls = 0
        self._trusted_until = math.inf

    async def run(self, replaced: "Connection | None") -> None:
        try:
            if replaced is not None and not replaced._calls:
                await replaced._closed.wait()  # Its process may hold a port or a lock.
            with self._lifetime:
                try:
                    await self._hold("legacy" if self._config.legacy else "auto")
                except Exception:
                    if self._client is not None or self._config.legacy or not self._hung_up:
                        raise
                    # Some older servers exit unless their first request is the handshake.
                    await self._hold("legacy")
            self.retire(f"it did not list its tools within {self._config.connect_timeout_ms:g} ms")
        except Exception as error:
            self.retire(self._transport.explain(error))
        finally:
            self.retire("it is no longer mounted")
            self._closed.set()

    def retire(self, failure: str) -> None:
        self.failure = self.failure or failure
        self._settled.set()
        if not self._calls:
            self._lifetime.cancel()

    async def is_usable(self) -> bool:
        if self._settled.is_set() and not self.failure and anyio.current_time() > self._trusted_until:
            self._settled = anyio.Event()
            self._tasks.start_soon(self._probe)
        await self._settled.wait()
        return self.failure is None

    async def call(self, tool: str, arguments: dict[str, Any]) -> types.CallToolResult:
        """Send a call once. If this is cancelled or times out, the server is told."""
        assert self._client is not None
        self._calls += 1
        result = None
        try:
            with anyio.move_on_after(self._config.timeout_ms / 1000):
                result = await self._client.call_tool(tool, arguments)
        except ConnectionClosedError as error:
            message = f"lost MCP server {self._name!r} during the call, which may have had effects"
            raise McpError(f"{message}: {self._transport.explain(error)}", code="MCP_CONNECTION_LOST") from None
        except ValidationError as error:
            raise McpError(f"MCP server {self._name!r} gave a malformed result: {_first_fault(error)}") from None
        except MCPError as error:
            raise McpError(f"MCP server {self._name!r} gave an error: {self._transport.explain(error)}") from None
        finally:
            self._calls -= 1
            if self.failure:
                self.retire(self.failure)
            elif result is None:
                self._trusted_until = -math.inf
            elif self._trusted_until > -math.inf:
                self._trust()
        if result is None:
            message = f"MCP server {self._name!r} did not answer within {self._config.timeout_ms:g} ms"
            raise McpError(f"{message}; the call may have had effects", code="TOOL_TIMEOUT")
        return result

    async def _hold(self, mode: str) -> None:
        self._lifetime.deadline = anyio.current_time() + self._config.connect_timeout_ms / 1000
        client = Client(
            self._transport.open(),
            mode=mode,
            client_info=types.Implementation(name="dsh-sched", version=version("dsh-sched")),
            message_handler=self._on_message,
            middleware=[self._drop_malformed_tools],
            validate_tool_results=False,  # The pipeline does.
            cache=None,
        )
        async with client, open_task_group() as self._tasks:
            tools = await _list_tools(client)
            self._lifetime.deadline = math.inf
            self._client = client
            try:
                await self._on_tools(tools)
                self._trust()
                self._settled.set()
                offered = client.server_capabilities.tools
                if self._is_modern and offered and offered.list_changed:
                    self._tasks.start_soon(self._listen, client)
                await self._follow_changes(client)
            finally:
                self.retire("the connection closed")

    @property
    def _is_modern(self) -> bool:
        return self._client is not None and self._client.protocol_version in MODERN_PROTOCOL_VERSIONS

    def _trust(self) -> None:
        has_session = self._config.url is not None and not self._is_modern
        self._trusted_until = anyio.current_time() + (_SESSION_TRUSTED_SECONDS if has_session else math.inf)

    async def _probe(self) -> None:
        assert self._client is not None
        session = self._client.session
        try:
            with anyio.fail_after(min(_PROBE_SECONDS, self._config.timeout_ms / 1000)):
                await (session.send_discover(self._client.protocol_version) if self._is_modern else session.send_ping())
        except Exception as error:
            if not (isinstance(error, MCPError) and error.code == types.METHOD_NOT_FOUND):
                self.retire("it has stopped answering")
        self._trust()
        self._settled.set()

    async def _follow_changes(self, client: Client) -> None:
        while True:
            await self._list_changed.wait()
            self._list_changed = anyio.Event()
            try:
                with anyio.fail_after(self._config.connect_timeout_ms / 1000):
                    tools = await _list_tools(client)
            except Exception as error:
                self._report(f"its tools stay as they were, since listing failed: {self._transport.explain(error)}")
            else:
                await self._on_tools(tools)

    async def _listen(self, client: Client) -> None:
        delay = _RELISTEN_SECONDS
        while True:
            with contextlib.suppress(MCPError, SubscriptionLost):
                async with client.listen(tools_list_changed=True) as changes:
                    if changes.honored.tools_list_changed:
                        delay = _RELISTEN_SECONDS
                        self._list_changed.set()  # Changes from before the subscription are not replayed.
                    async for _ in changes:
                        self._list_changed.set()
            await anyio.sleep(delay)
            delay = min(2 * delay, 60)

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification) and not self._is_modern:
            self._list_changed.set()

    def _on_end(self) -> None:
        self._hung_up = True
        if self._client is not None:
            self.retire("the connection closed")

    async def _drop_malformed_tools(self, message: Any, send: Callable[[Any], Awaitable[dict[str, Any]]]) -> Any:
        """Left to the SDK, one malformed tool would fail its whole page."""
        page = await send(message)
        if message.method != "tools/list" or not isinstance(page.get("tools"), list):
            return page
        sound = []
        for tool in page["tools"]:
            if isinstance(tool, dict) and isinstance(tool.get("inputSchema"), dict):
                tool["inputSchema"].setdefault("type", "object")
            try:
                validate_server_result(message.method, message.context.protocol_version, page | {"tools": [tool]})
            except ValidationError as error:
                name = tool.get("name") if isinstance(tool, dict) else None
                self._report(f"tool {name!r} is left out: {_first_fault(error).removeprefix('tools.0.')}")
            else:
                sound.append(tool)
        return page | {"tools": sound}


async def _list_tools(client: Client) -> list[types.Tool]:
    tools: list[types.Tool] = []
    cursor: str | None = None
    seen: set[str | None] = set()
    while cursor not in seen:
        seen.add(cursor)
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            if error.code == types.METHOD_NOT_FOUND and client.server_capabilities.tools is None:
                return []
            raise
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
    raise ValueError("the pages of its tool list go round in a circle")


def _first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    return f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}"
