"""A mounted server: its tools in a scope, and whichever connection serves them now."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import anyio
import anyio.abc
import anyio.to_thread
import httpx2
import mcp_types as types
from mcp.shared.dispatcher import ProgressFnT

from .. import Scope, ToolDefinition
from ._config import ServerConfig, logger
from ._connection import Connection, McpError, SessionLost
from ._sign_in import SignIn, can_sign_in
from ._text import printable
from ._tools import Translator

_MAX_RETRY_SECONDS = 300


class Link:
    """It connects at once, but registers nothing before `start`."""

    def __init__(
        self,
        name: str,
        config: ServerConfig,
        auth: Mapping[str, httpx2.Auth | None],
        scope: Scope,
        tasks: anyio.abc.TaskGroup,
    ) -> None:
        self.problems: dict[str, None] = {}
        self._name = name
        self._config = config
        self._given_auth = auth.get(name)
        self._sign_in = SignIn(name, config) if name not in auth and can_sign_in(config) else None
        self._scope = scope
        self._tasks = tasks
        self._translator = Translator(name, config, self._call, self._report)
        self._listed: list[ToolDefinition] = []
        self._registered: dict[ToolDefinition, Callable[[], None]] = {}
        self._is_open = False
        self._connection = self._connect(None)

    async def start(self) -> None:
        is_up = await self._connection.is_usable()
        self._is_open = True
        self._register()
        if not is_up:
            self._report(f"it is unavailable: {self._connection.failure}")
            self._tasks.start_soon(self._keep_trying)

    def close(self) -> None:
        self._is_open = False
        self._listed = []
        self._register()

    def _auth(self) -> httpx2.Auth | None:
        """A connection asks for this as it opens, so settings that the SDK refuses cost only this server."""
        return self._given_auth if self._sign_in is None else self._sign_in.auth

    def _connect(self, replaced: Connection | None) -> Connection:
        connection = Connection(self._name, self._config, self._auth, self._on_tools, self._report)
        self._tasks.start_soon(connection.run, replaced)
        return connection

    async def _usable_connection(self) -> Connection:
        """The present connection, or else one new one, which all who are waiting share."""
        connection = self._connection
        if await connection.is_usable():
            return connection
        if self._connection is connection and self._is_open:
            self._connection = self._connect(connection)
        connection = self._connection
        if await connection.is_usable():
            return connection
        message = f"MCP server {self._name!r} is unavailable, so the call was not sent: {connection.failure}"
        raise McpError(message, code="MCP_SIGN_IN_REQUIRED" if connection.needs_sign_in else "MCP_UNAVAILABLE")

    async def _keep_trying(self) -> None:
        """A server that has never listed a tool gets no call to reconnect it."""
        delay = 1
        while True:
            with anyio.move_on_after(delay):
                await (anyio.sleep_forever() if self._sign_in is None else self._sign_in.wait_for_login())
            try:
                await self._usable_connection()
            except McpError:
                delay = min(2 * delay, _MAX_RETRY_SECONDS)
            else:
                return

    async def _call(self, tool: str, arguments: Mapping[str, Any], on_progress: ProgressFnT) -> types.CallToolResult:
        with contextlib.suppress(SessionLost):  # The server refused the call unread, so a new session may have it.
            return await (await self._usable_connection()).call(tool, dict(arguments), on_progress)
        return await (await self._usable_connection()).call(tool, dict(arguments), on_progress)

    async def _on_tools(self, tools: list[types.Tool]) -> None:
        # Checking a thousand schemas would stall every other call.
        self._listed = await anyio.to_thread.run_sync(self._translator.definitions, tools)
        if self._is_open:
            self._register()

    def _register(self) -> None:
        for definition in self._registered.keys() - self._listed:
            self._registered.pop(definition)()
        for definition in self._listed:
            if definition not in self._registered:
                try:
                    self._registered[definition] = self._scope.register(definition)
                except (ValueError, RuntimeError) as error:  # The name is taken, or the scope has closed.
                    self._report(f"tool {definition.name!r} is left out: {error}")

    def _report(self, problem: str) -> None:
        problem = printable(f"MCP server {self._name!r}: {problem}")
        if problem not in self.problems:
            self.problems[problem] = None
            logger.warning("%s", problem)
