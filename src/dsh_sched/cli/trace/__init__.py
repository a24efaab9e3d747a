"""A log as calls, and those calls as cards or as a timeline."""

from .calls import replay
from .chrome import chrome_trace
from .page import timeline_page
from .transcript import transcript

__all__ = ["chrome_trace", "replay", "timeline_page", "transcript"]
