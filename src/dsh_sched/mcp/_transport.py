"""The streams to one server, and words for the ways in which they fail."""

import contextlib
import hashlib
import os
import sys
from collections.abc import AsyncIterator, Callable
from typing import Any, TextIO, cast

import anyio
import httpx2
from mcp import StdioServerParameters, stdio_client
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError

from ._config import ServerConfig
from ._http import HttpClient
from ._tasks import first_of, open_task_group

# Marks of the servers that this process runs under. A client's own config, given to `serve`, lists `serve` too.
_ANCESTRY = "DSH_SCHED_MCP_ANCESTRY"


class Transport:
    """Calls ``on_end`` as soon as the server's side closes, which the SDK tells only to a request."""

    def __init__(
        self, config: ServerConfig, auth: Callable[[], httpx2.Auth | None], on_end: Callable[[], None]
    ) -> None:
        self._config = config
        self._auth = auth
        self._on_end = on_end
        self._http: HttpClient | None = None

    @property
    def may_be_sse(self) -> bool:
        """Whether a POST was refused as a server of the older HTTP transport would refuse it."""
        return not self._config.sse and self._refusal is not None and self._refusal.status_code in (400, 404, 405)

    @property
    def _refusal(self) -> httpx2.Response | None:
        return None if self._http is None else self._http.refusal

    @contextlib.asynccontextmanager
    async def open(self, *, sse: bool) -> AsyncIterator[tuple[Any, Any]]:
        relayed, received = anyio.create_memory_object_stream[Any]()

        async def relay(incoming: Any) -> None:
            with relayed, contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in incoming:
                    await relayed.send(message)
                self._on_end()

        with relayed, received:
            async with self._streams(sse) as (incoming, outgoing), open_task_group() as tasks:
                tasks.start_soon(relay, incoming)
                yield received, outgoing

    def explain(self, error: BaseException) -> str:
        error, command = first_of(error), self._config.command
        if command is not None and isinstance(error, OSError):
            advice = "; its arguments go in 'args'" if " " in command and error.filename == command else ""
            return f"cannot start {command!r}: {error}{advice}"
        if command is not None and isinstance(error, ConnectionClosedError):
            return "its process exited"
        if isinstance(error, httpx2.HTTPStatusError):  # Its text has the URL, which may hold a key.
            return _status(error.response)
        if isinstance(error.__cause__, httpx2.NetworkError):
            return f"{error} ({error.__cause__})"
        text = str(error) or type(error).__name__
        # The status is what tells a bad token from a bad address.
        return text if self._refusal is None else f"{text} ({_status(self._refusal)})"

    @contextlib.asynccontextmanager
    async def _streams(self, sse: bool) -> AsyncIterator[tuple[Any, Any]]:
        config = self._config
        if config.url is None:
            assert config.command is not None
            process = StdioServerParameters(
                command=os.path.expanduser(config.command),
                args=list(config.args),
                env={**config.env, _ANCESTRY: _ancestry_of(config)},
                cwd=config.cwd and os.path.expanduser(config.cwd),
            )
            # A notebook's sys.stderr has no descriptor for a child to inherit.
            async with stdio_client(process, cast(TextIO, sys.__stderr__)) as streams:
                yield streams
            return
        http = self._http = HttpClient({name: value.strip() for name, value in config.headers.items()}, self._auth())
        async with contextlib.AsyncExitStack() as stack:
            if sse:
                opening = sse_client(config.url, httpx_client_factory=lambda *_, **__: http, max_sse_event_size=None)
            else:
                await stack.enter_async_context(http)
                opening = streamable_http_client(
                    config.url, http_client=http, max_sse_event_size=None, keep_open_on_network_error=True
                )
            async with opening as streams, http.posting_cancellations():
                yield streams


def _ancestry_of(config: ServerConfig) -> str:
    mark = hashlib.sha256(ascii((config.command, list(config.args), config.cwd)).encode()).hexdigest()[:16]
    ancestors = os.environ.get(_ANCESTRY, "").split()
    if mark in ancestors:
        raise ValueError("it would start copies of itself without end; take it out of the config that it reads")
    return " ".join([*ancestors, mark])


def _status(response: httpx2.Response) -> str:
    return f"HTTP {response.status_code} {response.reason_phrase}"
