"""A server for tests, on the official SDK: ``python fixture_server.py FOLDER stdio|http|sse 2025|2026 [PORT]``.

It lists the tools in FOLDER/tools.json, 300 a page, and appends what happens to FOLDER/events.jsonl.
A call does what its ``do`` argument says, and otherwise gives back its name and arguments as JSON text.
"""

import json
import os
import socket
import sys
import time
from pathlib import Path

import anyio
import mcp_types as types
from mcp import MCPError, UrlElicitationRequiredError
from mcp.server import NotificationOptions, Server
from mcp.server.runner import serve_loop
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged

folder, transport, era = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
bus = InMemorySubscriptionBus()
listen = ListenHandler(bus)


def note(event, **data):
    with open(folder / "events.jsonl", "a") as file:
        file.write(json.dumps({"event": event, "pid": os.getpid(), **data}) + "\n")


async def list_tools(ctx, params):
    tools = json.loads((folder / "tools.json").read_text())
    start = int(params.cursor) if params and params.cursor else 0
    page = [types.Tool.model_validate(tool) for tool in tools[start : start + 300]]
    cursor = str(start + 300) if tools[start + 300 :] else None
    return types.ListToolsResult(tools=page, next_cursor=cursor, ttl_ms=1 if (folder / "short-ttl").exists() else 0)


async def call_tool(ctx, params):
    arguments = params.arguments or {}
    headers = dict(ctx.request.headers) if ctx.request else {}
    note("call", name=params.name, arguments=arguments, protocol=ctx.protocol_version, headers=headers)
    match arguments.get("do"):
        case "answer":
            return types.CallToolResult.model_validate(arguments["result"])
        case "refuse":
            raise MCPError(types.INVALID_PARAMS, "no such project")
        case "wait":
            for report in arguments.get("reports", ()):
                await ctx.session.report_progress(*report)
            try:
                while not (folder / "go").exists():
                    await anyio.sleep(0.01)
            except anyio.get_cancelled_exc_class():
                note("cancelled")
                raise
        case "poll" if int(params.request_state or 0) < arguments["rounds"]:
            return types.InputRequiredResult(request_state=str(int(params.request_state or 0) + 1))
        case "ask":
            asked = types.ElicitRequest.model_validate({"params": arguments["params"]})
            if era == "2025":
                raise UrlElicitationRequiredError([asked.params])
            return types.InputRequiredResult(input_requests={"q": asked})
        case "hang":
            time.sleep(600)
        case "die":
            os._exit(1)
        case "announce":
            await bus.publish(ToolsListChanged())
            if era == "2025":
                await ctx.session.send_notification(types.ToolListChangedNotification(), ctx.request_id)
        case "end-subscriptions":
            listen.close()
        case "look-around":
            arguments = {"env": dict(os.environ), "cwd": os.getcwd()}
    text = json.dumps({"name": params.name, "arguments": arguments})
    return types.CallToolResult(content=[types.TextContent(text=text)])


async def no_discovery(ctx, params):
    raise MCPError(types.METHOD_NOT_FOUND, "Method not found")


async def serve(streams):
    options = server.create_initialization_options(NotificationOptions(tools_changed=True))
    if era == "2025":
        await serve_loop(server, *streams, lifespan_state={}, init_options=options)
    else:
        await server.run(*streams, options)


async def over_stdio():
    note("started")
    async with stdio_server() as streams:
        await serve(streams)


def over_http():
    import uvicorn
    from mcp.server.sse import SseServerTransport

    sse = SseServerTransport("/messages")

    async def sse_app(scope, receive, send):
        if scope["type"] != "http":
            return
        if scope["method"] == "POST":
            return await sse.handle_post_message(scope, receive, send)
        async with sse.connect_sse(scope, receive, send) as streams:
            await serve(streams)

    app = sse_app if transport == "sse" else server.streamable_http_app()
    listener = socket.create_server(("127.0.0.1", int(sys.argv[4])))
    note("started", port=listener.getsockname()[1])
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])


server = Server("fixture", on_list_tools=list_tools, on_call_tool=call_tool, on_subscriptions_listen=listen)
if era == "2025":
    server.add_request_handler("server/discover", types.RequestParams, no_discovery)
anyio.run(over_stdio) if transport == "stdio" else over_http()
