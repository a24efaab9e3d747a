"""``dsh-sched login`` and ``logout``: sign-ins to the MCP servers that need OAuth."""

import argparse
from typing import Any

import trio

from dsh_sched.mcp import ServerConfig, login, logout

from .config import read_config, read_mcp_config
from .errors import InputError
from .escaping import escape
from .reading import suggestion


def add_parser(subparsers: Any) -> None:
    for name, action, done, summary in (
        ("login", login, "Signed in to", "sign in to an MCP server, in a browser"),
        ("logout", logout, "Signed out of", "revoke and delete the tokens of an MCP server"),
    ):
        parser = subparsers.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}. One that has asked for a sign-in needs no file.",
        )
        parser.add_argument("name", metavar="NAME", help="the server's name")
        files = parser.add_mutually_exclusive_group()
        files.add_argument("--config", metavar="dsh.toml", help="find the server in this file")
        files.add_argument("--mcp-config", metavar="FILE", help="find the server in this mcpServers JSON")
        parser.set_defaults(handler=_handle, action=action, done=done)


def _handle(args: argparse.Namespace) -> int:
    try:
        host = trio.run(args.action, args.name, _configured(args))
    except (ModuleNotFoundError, ValueError) as error:
        raise InputError(str(error)) from None
    print(escape(f"{args.done} {args.name}, at {host}."))
    return 0


def _configured(args: argparse.Namespace) -> ServerConfig | None:
    path = args.config or args.mcp_config
    if path is None:
        return None
    servers = read_config(path).servers if args.config else read_mcp_config(path)
    if args.name not in servers:
        advice = f"; {suggestion(args.name, servers)}" if servers else ""
        raise InputError(f"{path} has no MCP server {args.name!r}{advice}")
    return servers[args.name]
