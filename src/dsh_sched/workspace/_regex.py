"""A model's regular expression, compiled and matched within bounds."""

import re
import time

import regex

from dsh_sched import ToolArgsError

from ._files import WorkspaceError

_QUICK_SECONDS = 0.002
_BUDGET_SECONDS = 1.5
_SECONDS_PER_CHAR = 1e-6
_SHORT_LINE_CHARS = 2_000
_MAX_LINE_CHARS = 250_000
_MAX_COMPILED_SIZE = 200_000
_SPECIAL = re.compile(r"[\\.^$*+?{}\[\]|()]")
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
        self._literal = None if ignore_case or _SPECIAL.search(pattern) else pattern
        self._budget = _BUDGET_SECONDS
        # A character is compared with each member of a set in turn.
        self._cost_per_char = 1 + len(pattern.partition("[")[2].rpartition("]")[0]) // 16

    def may_match(self, text: str) -> bool:
        return self._literal is None or self._literal in text

    def can_search(self, line: str) -> bool:
        """The engine looks at its clock only every so many steps, and one step may cross the whole line."""
        return self._literal is not None or len(line) * self._cost_per_char <= _MAX_LINE_CHARS

    def find(self, line: str) -> int:
        """Where the first match starts, or -1.

        Getting the GIL back can cost far more than a line does. So a short line is first tried briefly with
        the GIL held. Other matches run without it, on a budget that the text they cover slowly refills.
        """
        if self._literal is not None:
            return line.find(self._literal)
        if len(line) * self._cost_per_char <= _SHORT_LINE_CHARS:
            try:
                found = self._search(line, concurrent=False, timeout=_QUICK_SECONDS)
                return found.start() if found else -1
            except TimeoutError:
                pass
        self._budget = min(self._budget + len(line) * _SECONDS_PER_CHAR, _BUDGET_SECONDS)
        began = time.thread_time()
        try:
            found = self._search(line, concurrent=True, timeout=max(self._budget, _QUICK_SECONDS))
        except (TimeoutError, MemoryError):
            message = "the pattern takes too long to match; anchor it, and avoid a repeat inside a repeat"
            raise WorkspaceError(message, code="PATTERN_TOO_SLOW") from None
        self._budget -= time.thread_time() - began
        return found.start() if found else -1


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
