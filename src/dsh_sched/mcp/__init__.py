"""MCP both ways: servers' tools in a scope, and a scope as a server. `mount` and `serve` need the ``mcp`` extra."""

from ._config import ServerConfig, parse_servers
from ._entry import mount, serve

__all__ = ["ServerConfig", "mount", "parse_servers", "serve"]
