"""A scope as an MCP server."""

import contextlib
import hashlib
import re
from importlib.metadata import version
from typing import Any

import anyio
import mcp_types as types
import trio
from mcp.server import NotificationOptions, Server, ServerRequestContext
from mcp.server.session import ServerSession
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from .. import Scope, TextBlock, ToolCall, ToolExecutionResult
from ._exchanges import Exchanges, ask_client
from ._tasks import open_task_group, ungrouped
from ._text import encodable

# Clients hand names on to model providers, which allow less than MCP does.
_MAX_NAME = 64
_FORBIDDEN = re.compile(r"[^A-Za-z0-9_-]")


async def serve_descriptors(scope: Scope, stdin: int, stdout: int) -> None:
    # Never closed: a thread that is blocked on one holds its lock.
    reader = open(stdin, encoding="utf-8-sig", errors="replace", closefd=False)  # noqa: SIM115
    writer = open(stdout, "w", encoding="utf-8", closefd=False)  # noqa: SIM115
    with contextlib.suppress(BrokenPipeError), ungrouped():  # The client has gone.
        async with stdio_server(_Wire(reader), _Wire(writer)) as streams:
            await serve_streams(scope, *streams)


async def serve_streams(scope: Scope, incoming: Any, outgoing: Any) -> None:
    with contextlib.closing(scope.agent("mcp", approver=ask_client)) as agent:
        await _answer(agent, incoming, outgoing)


async def _answer(scope: Scope, incoming: Any, outgoing: Any) -> None:
    async with open_task_group() as lifetime, scope.open_batch(ordered=False) as batch, open_task_group() as tasks:
        listing = _Listing(scope)
        exchanges = Exchanges(batch, tasks.start_soon, lifetime.cancel_scope.cancel)

        async def call_tool(
            request: ServerRequestContext[Any], params: types.CallToolRequestParams
        ) -> types.CallToolResult | types.InputRequiredResult:
            if params.request_state is None:
                call = ToolCall(str(request.request_id), listing.own_name(params.name), params.arguments or {})
                step = await exchanges.begin(request, call)
            else:
                step = await exchanges.resume(params.request_state, params.input_responses or {})
            return step if isinstance(step, types.InputRequiredResult) else _result(step)

        server: Server[Any] = Server(
            "dsh-sched",
            version=version("dsh-sched"),
            on_list_tools=listing.list_tools,
            on_call_tool=call_tool,
            on_subscriptions_listen=ListenHandler(listing.bus),
        )
        tasks.start_soon(listing.announce_changes)
        await server.run(
            incoming, outgoing, server.create_initialization_options(NotificationOptions(tools_changed=True))
        )
        lifetime.cancel_scope.cancel()  # A parked call has no request whose end would abort it.


class _Listing:
    """The scope's tools as the client knows them."""

    def __init__(self, scope: Scope) -> None:
        self.bus = InMemorySubscriptionBus()
        self._scope = scope
        self._session: ServerSession | None = None
        self._tools = self._read()

    def own_name(self, listed: str) -> str:
        return next((name for name, tool in self._tools.items() if tool.name == listed), listed)

    async def list_tools(self, request: ServerRequestContext[Any], params: object) -> types.ListToolsResult:
        if request.protocol_version not in MODERN_PROTOCOL_VERSIONS:
            self._session = request.session
        return types.ListToolsResult(tools=list(self._tools.values()))

    async def announce_changes(self) -> None:
        changed = trio.Event()
        dispose = self._scope.on("tools/change", lambda: changed.set())
        try:
            while True:
                if (tools := self._read()) != self._tools:
                    self._tools = tools
                    await self.bus.publish(ToolsListChanged())
                    if self._session is not None:
                        await self._session.send_tool_list_changed()
                await changed.wait()
                changed = trio.Event()
        finally:
            dispose()

    def _read(self) -> dict[str, types.Tool]:
        tools = {}
        for schema in self._scope.model_tools():
            declarations = f"\n\n{self._scope.sdk_prompt()}" if schema.name == "run_code" else ""
            tools[schema.name] = types.Tool(
                name=_listed_name(schema.name),
                description=encodable(schema.description + declarations),
                input_schema=encodable({"properties": {}, **schema.parameters, "type": "object"}),
            )
        return tools


def _listed_name(name: str) -> str:
    if len(name) <= _MAX_NAME and not _FORBIDDEN.search(name):
        return name
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:8]
    return f"{_FORBIDDEN.sub('_', name)[: _MAX_NAME - 9]}_{digest}"


def _result(result: ToolExecutionResult) -> types.CallToolResult:
    """Content only: the value would go round whatever policy has redacted or spilled."""
    blocks = [*result.content, *(block for context in result.additional_contexts for block in context.content)]
    return types.CallToolResult(
        content=[
            types.TextContent(text=encodable(block.text))
            if isinstance(block, TextBlock)
            else types.ImageContent(mime_type=encodable(block.media_type), data=encodable(block.data))
            for block in blocks
        ],
        is_error=result.is_error,
    )


class _Wire(anyio.AsyncFile[str]):
    async def readline(self, size: int = -1) -> str:
        return await trio.to_thread.run_sync(self.wrapped.readline, abandon_on_cancel=True)

    async def write(self, text: Any) -> int:
        return await trio.to_thread.run_sync(self.wrapped.write, text, abandon_on_cancel=True)

    async def flush(self) -> None:
        await trio.to_thread.run_sync(self.wrapped.flush, abandon_on_cancel=True)
