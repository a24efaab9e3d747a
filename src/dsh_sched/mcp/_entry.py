"""The entry points. The SDK is optional and slow to import, so they import it only when they run."""

import contextlib
import importlib.util
from collections.abc import AsyncIterator, Mapping
from typing import TYPE_CHECKING

from .. import Scope
from ._config import DESCRIPTION_CHARS, NEEDS_EXTRA, ServerConfig, check_names
from ._tasks import open_task_group

if TYPE_CHECKING:
    import httpx2


@contextlib.asynccontextmanager
async def mount(
    scope: Scope, servers: Mapping[str, ServerConfig], *, auth: "Mapping[str, httpx2.Auth | None] | None" = None
) -> AsyncIterator[list[str]]:
    """Register each server's tools as ``<server>__<tool>`` while the block runs, under Trio or asyncio.

    Entering waits until every server has listed its tools or failed. A server that is down, or a tool that cannot
    be used, is a warning on the ``dsh_sched.mcp`` logger; the block gets those so far, as a list. On exit the tools
    are gone, calls still running fail, and the processes have ended, also after a cancellation.

    An HTTP server whose config has no credentials uses the sign-in that `login` stored for its URL. ``auth`` gives
    servers, by name, one of the SDK's ``auth`` objects in place of that, or `None` for no sign-in at all.
    """
    check_names(servers)
    for name, config in servers.items():
        if not isinstance(config, ServerConfig):
            raise TypeError(f"MCP server {name!r} must be a ServerConfig; parse_servers makes them from plain data")
    if not isinstance(auth, Mapping | None):
        raise TypeError('auth must say which server gets the credentials, as in auth={"name": ...}')
    for name in auth or ():
        if name not in servers or servers[name].url is None:
            raise ValueError(f"auth names {name!r}, which is not among the servers that have a 'url'")
    if not servers:
        yield []
        return
    _require_sdk()
    from ._link import Link

    async with open_task_group() as tasks:
        with contextlib.ExitStack() as stack:
            links = [Link(name, config, auth or {}, scope, tasks) for name, config in servers.items()]
            for link in links:
                stack.callback(link.close)
            # Servers start together but register in order, so that a model's tool list is the same every time.
            for link in links:
                await link.start()
            yield [problem for link in links for problem in link.problems]


async def serve(
    scope: Scope, *, stdin: int, stdout: int, max_description_chars: int = DESCRIPTION_CHARS, session: bool = False
) -> None:
    """Be an MCP server on two file descriptors, under Trio, until the input ends. Nothing else may write to ``stdout``.

    Calls run in an agent below ``scope`` whose approver asks the client. At the end, or on cancellation, they are
    aborted and drained. A blocked read or write is then abandoned, so use neither descriptor again.

    No tool's description is longer than ``max_description_chars``. The rest of one is left to ``search_tool_docs``
    if the scope has that, and otherwise goes on in the description of the tool's input schema.

    With ``session``, the client's programs share their variables for as long as it is served.
    """
    if type(max_description_chars) is not int or max_description_chars < 256:
        raise ValueError(f"max_description_chars must be a whole number of at least 256, not {max_description_chars!r}")
    _require_sdk()
    from ._server import serve_descriptors

    await serve_descriptors(scope, stdin, stdout, max_description_chars, session)


async def login(name: str, server: ServerConfig | None = None) -> str:
    """Sign in to an HTTP server in the user's browser, and store the tokens for `mount`. Returns the server's host.

    Without ``server``, it is the one that last asked for a sign-in by this name. Raises `ValueError` if there is
    none, or if it takes no sign-in, and `ConnectionError` if the sign-in fails.
    """
    _require_sdk()
    from ._sign_in import SignIn

    sign_in = await SignIn.find(name, server)
    await sign_in.login()
    return sign_in.host


async def logout(name: str, server: ServerConfig | None = None) -> str:
    """Delete the tokens that `login` stored, and ask their issuer to revoke them. Returns the server's host."""
    _require_sdk()
    from ._sign_in import SignIn

    sign_in = await SignIn.find(name, server)
    await sign_in.logout()
    return sign_in.host


def _require_sdk() -> None:
    if importlib.util.find_spec("mcp") is None:
        raise ModuleNotFoundError(f"MCP {NEEDS_EXTRA}", name="mcp")
