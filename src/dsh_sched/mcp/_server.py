"""A scope as an MCP server."""

import contextlib
from importlib.metadata import version
from typing import Any

import anyio
import mcp_types as types
import trio
from mcp import MCPError
from mcp.server import NotificationOptions, Server, ServerRequestContext
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import ListenHandler

from .. import Scope, TextBlock, ToolCall, ToolExecutionFailure, ToolExecutionResult, ToolNotFoundError
from ._config import DESCRIPTION_CHARS
from ._exchanges import Exchanges, ask_client
from ._listing import Listing, complete_arguments
from ._resources import Resources
from ._spans import keep_words_out_of_span
from ._tasks import open_task_group, ungrouped
from ._text import encodable


async def serve_descriptors(scope: Scope, stdin: int, stdout: int, max_description_chars: int, session: bool) -> None:
    # Never closed: a thread that is blocked on one holds its lock.
    reader = open(stdin, encoding="utf-8-sig", errors="replace", closefd=False)  # noqa: SIM115
    writer = open(stdout, "w", encoding="utf-8", closefd=False)  # noqa: SIM115
    with contextlib.suppress(BrokenPipeError), ungrouped():  # The client has gone.
        async with stdio_server(_Wire(reader), _Wire(writer)) as streams:
            await serve_streams(scope, *streams, max_description_chars=max_description_chars, session=session)


async def serve_streams(
    scope: Scope, incoming: Any, outgoing: Any, *, max_description_chars: int = DESCRIPTION_CHARS, session: bool = False
) -> None:
    with contextlib.closing(scope.agent("mcp", approver=ask_client, session=session)) as agent:
        await _answer(agent, Listing(agent, max_description_chars), incoming, outgoing)


async def _answer(scope: Scope, listing: Listing, incoming: Any, outgoing: Any) -> None:
    async with open_task_group() as lifetime, scope.open_batch(ordered=False) as batch, open_task_group() as tasks:
        exchanges = Exchanges(batch, tasks.start_soon, lifetime.cancel_scope.cancel)
        scope.on("tools/activity", exchanges.on_activity)
        reader = scope.agent("resources")  # It is closed with the scope.
        reader.present_as("native")
        resources = Resources(reader)

        async def call_tool(
            request: ServerRequestContext[Any], params: types.CallToolRequestParams
        ) -> types.CallToolResult | types.InputRequiredResult:
            name = listing.own_name(params.name)
            if params.request_state is None:
                # A call by an unknown name is submitted too, so that the log has it.
                arguments = complete_arguments(name, params.arguments or {})
                call = ToolCall(str(request.request_id), name or params.name, arguments)
                step = await exchanges.begin(request, call)
            else:
                step = await exchanges.resume(request, params.request_state, params.input_responses or {})
            if name is None and isinstance(step, ToolExecutionFailure):
                raise _unknown_tool(params.name, step)
            if isinstance(step, types.InputRequiredResult):
                return step
            return _result(step, resources.links(step, request.protocol_version) if name == "run_code" else [])

        server: Server[Any] = Server(
            "dsh-sched",
            version=version("dsh-sched"),
            on_list_tools=listing.list_tools,
            on_call_tool=call_tool,
            on_list_resources=resources.list_resources,
            on_read_resource=resources.read_resource,
            on_subscriptions_listen=ListenHandler(listing.bus),
        )
        server.middleware.append(keep_words_out_of_span)
        tasks.start_soon(listing.announce_changes)
        await server.run(
            incoming, outgoing, server.create_initialization_options(NotificationOptions(tools_changed=True))
        )
        lifetime.cancel_scope.cancel()  # A parked call has no request whose end would abort it.


def _unknown_tool(name: str, result: ToolExecutionFailure) -> MCPError:
    """The protocol keeps error results for the tools that it has listed."""
    has_advice = result.error.info is not None and result.error.info.code == ToolNotFoundError.code
    message = result.text.removeprefix("Error: ") if has_advice else f"unknown tool {name[:200]!r}"
    return MCPError(types.INVALID_PARAMS, encodable(message))


def _result(result: ToolExecutionResult, links: list[types.ResourceLink]) -> types.CallToolResult:
    """Content only: the value would go round whatever policy has redacted or spilled."""
    blocks = [*result.content, *(block for context in result.additional_contexts for block in context.content)]
    content = [
        types.TextContent(text=encodable(block.text))
        if isinstance(block, TextBlock)
        else types.ImageContent(mime_type=encodable(block.media_type), data=encodable(block.data))
        for block in blocks
    ]
    return types.CallToolResult(content=[*content, *links], is_error=result.is_error)


class _Wire(anyio.AsyncFile[str]):
    async def readline(self, size: int = -1) -> str:
        return await trio.to_thread.run_sync(self.wrapped.readline, abandon_on_cancel=True)

    async def write(self, text: Any) -> int:
        return await trio.to_thread.run_sync(self.wrapped.write, text, abandon_on_cancel=True)

    async def flush(self) -> None:
        await trio.to_thread.run_sync(self.wrapped.flush, abandon_on_cancel=True)
