"""Patterns over tool names."""

import fnmatch
from collections.abc import Iterable


class NamePatterns:
    """Shell-style and case-sensitive. A tool's own name always matches it, whatever characters it has."""

    def __init__(self, option: str, patterns: Iterable[str]) -> None:
        if isinstance(patterns, str):
            raise TypeError(f"{option} is a list of tool names or patterns; write [{patterns!r}]")
        self.patterns = tuple(patterns)
        if not all(isinstance(pattern, str) for pattern in self.patterns):
            raise TypeError(f"{option} is a list of tool names or patterns, as strings, not {self.patterns!r:.200}")

    def __contains__(self, name: str) -> bool:
        return any(matches(name, pattern) for pattern in self.patterns)


def matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)
