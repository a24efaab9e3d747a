"""A scope's tools in a pydantic-ai agent."""

from .._extras import needs_extra

with needs_extra("pydantic-ai"):
    from ._agent_turn import ToolProgressEvent
    from ._toolset import Toolset

__all__ = ["ToolProgressEvent", "Toolset"]
