"""The flags that commands share, and the scope that they describe."""

import argparse
import contextlib
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from dsh_sched import Agent, Approver, ToolPresentationMode, open_runtime
from dsh_sched.log import Event, FileLog, LogSink

from .errors import InputError
from .user_tools import load_tools

__all__ = ["add_session_flags", "load_tools", "open_session"]


def add_session_flags(parser: argparse.ArgumentParser) -> None:
    """Add every flag that `open_session` reads, ``--mode`` among them."""
    add = parser.add_argument
    add("--root", metavar="DIR", default=".", help="the folder that the file tools keep to (default: here)")
    add("--write", action="store_true", help="add write_file and edit_file")
    add("--shell", action="store_true", help="add shell, which is not confined to the root")
    add("--tools", metavar="FILE.py", action="append", default=[], help="add this file's @tool functions; repeatable")
    add("--config", metavar="dsh.toml", help="read limits, policies and MCP servers from this file")
    add("--mcp-config", metavar="FILE", help="mount the servers of this mcpServers JSON file")
    add("--log", metavar="PATH", help="append every call and result to this event log")
    add("--mode", choices=("native", "ptc", "both"), help="offer tools directly, only through run_code, or both ways")


@contextlib.asynccontextmanager
async def open_session(
    args: argparse.Namespace,
    *,
    mode: ToolPresentationMode,
    approver: Approver | None,
    observer: LogSink | None = None,
) -> AsyncIterator[Agent]:
    """Yield a scope with the tools, policies, MCP servers and log that the flags and the config ask for.

    ``mode`` is the command's default: ``--mode``, and then the config's ``mode``, come before it. ``observer``
    gets each event after the log has it. Raises `InputError` for a bad flag or file. A user's tool may print,
    so a command whose standard output is spoken for enters `streams.reserved_stdout` first.
    """
    from dsh_sched.workspace import workspace_tools

    if not Path(args.root).is_dir():
        raise InputError(f"--root {args.root}: there is no such folder")
    tools = [tool for path in args.tools for tool in load_tools(path)]
    async with contextlib.AsyncExitStack() as stack:
        sinks = [] if observer is None else [observer]
        if args.log:
            sinks.insert(0, stack.enter_context(FileLog(args.log)))
        runtime = await stack.enter_async_context(
            open_runtime(mode=args.mode or mode, log=_Tee(sinks) if sinks else None)
        )
        for tool in workspace_tools(args.root, write=args.write, shell=args.shell):
            runtime.register(tool)
        scope = runtime.agent("cli", approver=approver)
        for tool in tools:
            scope.register(tool)
        yield scope


class _Tee:
    def __init__(self, sinks: Sequence[LogSink]) -> None:
        self._sinks = sinks

    def append(self, event: Event) -> None:
        for sink in self._sinks:
            sink.append(event)
