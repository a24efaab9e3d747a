"""A scope's tools in the OpenAI Agents SDK."""

from .._extras import needs_extra

with needs_extra("openai-agents"):
    from ._tools import stop_when_concluded, tools

__all__ = ["stop_when_concluded", "tools"]
