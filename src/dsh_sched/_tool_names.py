"""Patterns over tool names, which the policies and the command's settings share."""

import difflib
import fnmatch
import re
from collections.abc import Collection, Iterable


class NamePatterns:
    """Shell-style and case-sensitive. A tool's own name always matches it, whatever characters it has."""

    def __init__(self, option: str, patterns: Iterable[str]) -> None:
        if isinstance(patterns, str):
            raise TypeError(f"{option} is a list of tool names or patterns; write [{patterns!r}]")
        self.patterns = tuple(patterns)
        if not all(isinstance(pattern, str) for pattern in self.patterns):
            raise TypeError(f"{option} is a list of tool names or patterns, as strings, not {self.patterns!r:.200}")
        for pattern in self.patterns:
            if pattern != pattern.strip("\ufeff").strip():
                raise ValueError(f"{option} has {pattern!r}, which would match no tool; strip what is round the name")

    def __contains__(self, name: str) -> bool:
        return any(_matches(name, pattern) for pattern in self.patterns)


def misspelling(pattern: str, tools: Collection[str], also_known: Collection[str]) -> str | None:
    """What to say of a pattern that looks misspelt, and would leave its tool unguarded.

    One with a wildcard may be meant for tools to come. It counts only if its case keeps it from a tool, or two letters
    that have changed places.
    """
    known = [*tools, *also_known]
    if any(_matches(tool, pattern) for tool in known):
        return None
    lower = pattern.lower()
    swaps = (lower[:at] + lower[at + 1] + lower[at] + lower[at + 2 :] for at in range(len(lower) - 1))
    near = [lower, *(swap for at, swap in enumerate(swaps) if lower[at : at + 2].isalpha())]
    meant = [tool for tool in known if any(_matches(tool.lower(), each) for each in near)]
    if not meant and re.search(r"[*?[]", pattern):
        return None
    nearest = difflib.get_close_matches(lower, meant or tools, n=1, cutoff=0)
    return f"{pattern!r}, which is no tool" + "".join(f"; the nearest is {name!r}" for name in nearest)


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)
