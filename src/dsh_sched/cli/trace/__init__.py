"""A log as calls, and those calls as cards, as a timeline or as figures."""

from .chrome import chrome_trace
from .events import replay
from .joining import join_resumptions, with_strays_adopted
from .page import timeline_page
from .stats import statistics, statistics_text
from .transcript import transcript

__all__ = [
    "chrome_trace",
    "join_resumptions",
    "replay",
    "statistics",
    "statistics_text",
    "timeline_page",
    "transcript",
    "with_strays_adopted",
]
