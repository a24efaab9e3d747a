"""A model's regular expression, compiled and matched within bounds."""

import re
import time

import regex

from dsh_sched import ToolArgsError

from ._root import WorkspaceError

_QUICK_SECONDS = 0.002
_SLOW_SECONDS = 2.0
_MAX_COMPILED_SIZE = 200_000
_REPEAT = re.compile(r"(\)?)(?:\+|\{(\d+)[,}])")


class LineMatcher:
    def __init__(self, pattern: str, ignore_case: bool) -> None:
        if "\n" in pattern:
            raise ToolArgsError("invalid arguments: pattern is matched against one line, so it cannot hold a newline")
        if _compiled_size(pattern) > _MAX_COMPILED_SIZE:
            raise ToolArgsError("invalid arguments: pattern repeats too much; use smaller counts, or *")
        try:
            compiled = regex.compile(pattern, regex.IGNORECASE if ignore_case else 0, cache_pattern=False)
        except Exception as error:  # Its parser raises several kinds.
            raise ToolArgsError(f"invalid arguments: pattern is not a regular expression: {error}") from None
        self._search = compiled.search
        self._slow_seconds = _SLOW_SECONDS

    def find(self, line: str) -> int | None:
        """Where the first match starts.

        Getting the GIL back can cost a thousand times what a line does. So a match first runs briefly with
        the GIL held, and only a slow one runs again without it, on a budget that all lines share.
        """
        try:
            found = (
                self._search(line, concurrent=False, timeout=_QUICK_SECONDS) if len(line) < 2_000 else self._slow(line)
            )
        except (TimeoutError, MemoryError):
            found = self._slow(line)
        return None if found is None else found.start()

    def _slow(self, line: str) -> regex.Match[str] | None:
        began = time.thread_time()
        try:
            return self._search(line, concurrent=True, timeout=max(self._slow_seconds, _QUICK_SECONDS))
        except (TimeoutError, MemoryError):
            message = "the pattern takes too long to match; anchor it, and avoid a repeat inside a repeat"
            raise WorkspaceError(message, code="PATTERN_TOO_SLOW") from None
        finally:
            self._slow_seconds -= time.thread_time() - began


def _compiled_size(pattern: str) -> int:
    """An upper bound. The compiler copies what a repeat must match, with the GIL held and no timeout."""
    longest, nested = 1, 1
    for group, least in _REPEAT.findall("".join(pattern.split())):
        copies = int(least or 1) + 1
        if group:
            nested *= copies
        else:
            longest = max(longest, copies)
    return len(pattern) * longest * nested
