"""MCP both ways: servers' tools in a scope, and a scope as a server. It needs the ``mcp`` extra."""

from ._config import ServerConfig
from ._entry import login, logout, mount, serve
from ._parsing import parse_servers

__all__ = ["ServerConfig", "login", "logout", "mount", "parse_servers", "serve"]
