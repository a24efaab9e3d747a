"""One connection to a server, from its opening to its end. It is never reopened.

- `run` raises nothing: whatever goes wrong retires the connection, and ``failure`` says why.
- A retired connection takes no new call, and closes once the calls that it has are over.
- After a call that got no result, the server must answer a probe before it is sent another.
"""

import contextlib
import functools
import math
import random
import sys
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any

import anyio
import anyio.abc
import httpx2
import mcp_types as types
from mcp import Client, MCPError, SessionNotFoundError
from mcp.client.oauth import AuthorizationRequiredError, OAuthError
from mcp.client.subscriptions import SubscriptionLost
from mcp.shared.dispatcher import ProgressFnT
from mcp.shared.exceptions import ConnectionClosedError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from .. import ToolError
from ._config import ServerConfig
from ._replies import InputWanted, ToolList, describe, list_tools, mend_reply
from ._spans import keep_words_out_of_span
from ._tasks import first_of, open_task_group
from ._transport import Transport

_PROBE_SECONDS = 10
# An HTTP session of the 2025 protocol can be lost without a sign, to a restart or to expiry.
_SESSION_TRUSTED_SECONDS = 1
_RELISTEN_SECONDS = 1
_MAX_RELIST_BACKOFF_SECONDS = 60


class McpError(ToolError):
    code = "MCP_ERROR"


class SessionLost(McpError):
    """The server refused a call because it no longer has the connection's session. The tool did not run."""

    code = "MCP_UNAVAILABLE"


class Connection:
    def __init__(
        self,
        name: str,
        config: ServerConfig,
        auth: Callable[[], httpx2.Auth | None],
        on_tools: Callable[[list[types.Tool]], Awaitable[None]],
        report: Callable[[str], None],
    ) -> None:
        self.failure: str | None = None
        self.needs_sign_in = False
        self._name = name
        self._config = config
        self._on_tools = on_tools
        self._report = report
        self._transport = Transport(config, auth, self._on_end)
        self._client: Client | None = None
        self._tasks: anyio.abc.TaskGroup
        self._lifetime = anyio.CancelScope()
        self._settled = anyio.Event()  # Unset while connecting or probing.
        self._closed = anyio.Event()
        self._list_changed = anyio.Event()
        self._is_subscribed = False
        self._hung_up = False
        self._calls = 0
        self._trusted_until = math.inf

    async def run(self, replaced: "Connection | None") -> None:
        try:
            if replaced is not None and not replaced._calls:
                await replaced._closed.wait()  # Its process may hold a port or a lock.
            with self._lifetime:
                await self._hold_in_any_form()
            self.retire(f"it did not list its tools within {self._config.connect_timeout_ms:g} ms")
        except Exception as error:
            self.needs_sign_in = isinstance(first_of(error), AuthorizationRequiredError)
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

    async def call(self, tool: str, arguments: dict[str, Any], on_progress: ProgressFnT) -> types.CallToolResult:
        """Send a call once. If this is cancelled or times out, the server is told."""
        assert self._client is not None
        self._calls += 1
        result = None
        try:
            with anyio.move_on_after(self._config.timeout_ms / 1000):
                result = await self._client.call_tool(tool, arguments, progress_callback=on_progress)
        except ConnectionClosedError as error:
            message = f"lost MCP server {self._name!r} during the call, which may have had effects"
            raise McpError(f"{message}: {self._transport.explain(error)}", code="MCP_CONNECTION_LOST") from None
        except SessionNotFoundError:
            self.retire("it has forgotten its session")
            raise SessionLost(f"MCP server {self._name!r} refused the call, as it has forgotten its session") from None
        except OAuthError as error:
            code = "MCP_SIGN_IN_REQUIRED" if isinstance(error, AuthorizationRequiredError) else "MCP_UNAVAILABLE"
            raise McpError(f"MCP server {self._name!r} did not take the call: {error}", code=code) from None
        except InputWanted as error:
            raise McpError(f"MCP server {self._name!r} {error}", code="MCP_INPUT_REQUIRED") from None
        except ValidationError as error:
            raise McpError(f"MCP server {self._name!r} gave a malformed result: {describe(error)}") from None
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

    async def _hold_in_any_form(self) -> None:
        try:
            await self._hold(legacy=self._config.legacy, sse=self._config.sse)
        except Exception as error:
            if self._client is not None:
                raise
            if self._transport.may_be_sse:  # The specification's way to find a server of the older transport.
                first_failure = self._transport.explain(error)
                with contextlib.suppress(Exception):
                    await self._hold(legacy=True, sse=True)
                self.retire(first_failure)
            elif self._hung_up and not self._config.legacy:
                # Some older servers exit unless their first request is the handshake.
                await self._hold(legacy=True, sse=self._config.sse)
            else:
                raise

    async def _hold(self, *, legacy: bool, sse: bool) -> None:
        self._lifetime.deadline = anyio.current_time() + self._config.connect_timeout_ms / 1000
        client = Client(
            self._transport.open(sse=sse),
            mode="legacy" if legacy else "auto",
            client_info=types.Implementation(name="dsh-sched", version=version("dsh-sched")),
            message_handler=self._on_message,
            middleware=[keep_words_out_of_span, functools.partial(mend_reply, self._report)],
            validate_tool_results=False,  # The pipeline does.
            cache=None,
            input_required_max_rounds=sys.maxsize,  # A server may ask to be polled, and timeout_ms bounds that.
        )
        async with client, open_task_group() as self._tasks:
            listed = await list_tools(client, self._report, keep_part=True)
            self._lifetime.deadline = math.inf
            self._client = client
            try:
                await self._on_tools(listed.tools)
                self._trust()
                self._settled.set()
                offered = client.server_capabilities.tools
                if self._is_modern and offered and offered.list_changed:
                    self._tasks.start_soon(self._listen, client)
                await self._follow_changes(client, listed)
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

    async def _follow_changes(self, client: Client, listed: ToolList) -> None:
        """Lists the tools again when the server says that they have changed, or when the list's time has run out.

        A model may read the scope's tools at any moment, so that time has to be a timer. Many servers give a time of
        zero, so the timer backs off for as long as the list stays the same.
        """
        backoff = 1
        while True:
            with anyio.move_on_after(max(listed.fresh_seconds, backoff * random.uniform(0.9, 1))):
                await self._list_changed.wait()
            backoff = min(2 * backoff, _MAX_RELIST_BACKOFF_SECONDS)
            relies_on_notices = not self._is_modern or (self._is_subscribed and not listed.fresh_seconds)
            if relies_on_notices and not self._list_changed.is_set():
                continue
            self._list_changed = anyio.Event()
            try:
                with anyio.fail_after(self._config.connect_timeout_ms / 1000):
                    before, listed = listed, await list_tools(client, self._report, keep_part=False)
            except Exception as error:
                self._report(f"its tools stay as they were, since listing failed: {self._transport.explain(error)}")
            else:
                if listed.tools != before.tools:
                    backoff = 1
                    await self._on_tools(listed.tools)

    async def _listen(self, client: Client) -> None:
        delay = _RELISTEN_SECONDS
        while True:
            with contextlib.suppress(MCPError, OAuthError, SubscriptionLost):
                async with client.listen(tools_list_changed=True) as changes:
                    if changes.honored.tools_list_changed:
                        delay, self._is_subscribed = _RELISTEN_SECONDS, True
                        self._list_changed.set()  # Changes from before the subscription are not replayed.
                    async for _ in changes:
                        self._list_changed.set()
            self._is_subscribed = False
            await anyio.sleep(delay)
            delay = min(2 * delay, 60)

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification) and not self._is_modern:
            self._list_changed.set()

    def _on_end(self) -> None:
        self._hung_up = True
        if self._client is not None:
            self.retire("the connection closed")
