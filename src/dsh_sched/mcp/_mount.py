"""`mount`."""

import contextlib
import importlib.util
from collections.abc import AsyncIterator, Mapping
from typing import TYPE_CHECKING

import anyio
import anyio.abc

from ._config import ServerConfig, check_names

if TYPE_CHECKING:
    from .. import Scope, aio


@contextlib.asynccontextmanager
async def mount(scope: "Scope | aio.Scope", servers: Mapping[str, ServerConfig]) -> AsyncIterator[list[str]]:
    """Register each server's tools as ``<server>__<tool>`` while the block runs, under Trio or asyncio.

    Entering waits until every server has listed its tools or failed. A server that is down, or a tool that cannot
    be used, is a warning on the ``dsh_sched.mcp`` logger; the block gets those so far, as a list. On exit the tools
    are gone, calls still running fail, and the processes have ended, also after a cancellation.
    """
    check_names(servers)
    for name, config in servers.items():
        if not isinstance(config, ServerConfig):
            raise TypeError(f"MCP server {name!r} must be a ServerConfig; parse_servers makes them from plain data")
    if not servers:
        yield []
        return
    if importlib.util.find_spec("mcp") is None:
        raise ModuleNotFoundError('MCP servers need the mcp extra: pip install ".[mcp]"', name="mcp")
    from ._link import Link

    async with open_task_group() as tasks:
        with contextlib.ExitStack() as stack:
            links = [Link(name, config, scope, tasks) for name, config in servers.items()]
            for link in links:
                stack.callback(link.close)
            # Servers start together but register in order, so that a model's tool list is the same every time.
            for link in links:
                await link.start()
            yield [problem for link in links for problem in link.problems]


@contextlib.asynccontextmanager
async def open_task_group() -> AsyncIterator[anyio.abc.TaskGroup]:
    """Background tasks, cancelled when the block ends. A lone exception comes out as itself."""
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
            tasks.cancel_scope.cancel()
        return
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        (error,) = group.exceptions
    raise error
