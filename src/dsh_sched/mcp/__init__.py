"""Mounts the tools of MCP servers in a scope. Only `mount` needs the ``mcp`` extra."""

from ._config import ServerConfig, parse_servers
from ._mount import mount

__all__ = ["ServerConfig", "mount", "parse_servers"]
