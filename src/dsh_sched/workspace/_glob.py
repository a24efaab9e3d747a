"""Glob patterns, matched one path segment at a time. No I/O.

The state of a match is the set of pattern tails that are still alive, so no run of ``**`` can make it
backtrack, and a walk knows which folders it need not enter.
"""

import fnmatch
import re
from collections.abc import Iterable
from typing import Self

import attrs

from dsh_sched import ToolArgsError

MAX_PATTERN_CHARS = 1_000
_MAX_ALTERNATIVES = 64
_BRACES = re.compile(r"\{([^{}]*)\}")
# Folders that tools fill. A wildcard does not enter them; their own name does.
GENERATED = {
    ".git", ".hg", ".svn", ".venv", ".tox", "node_modules",
    "__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache",
}  # fmt: skip


def split_folder(pattern: str) -> tuple[str, str]:
    """The leading folders that have no wildcard, and the rest."""
    cut = pattern.rfind("/", 0, len(re.split(r"[*?\[{]", pattern, maxsplit=1)[0])) + 1
    return pattern[:cut], pattern[cut:]


@attrs.frozen
class Glob:
    """What is left to match below some folder. It is false if nothing there can match."""

    _tails: frozenset[tuple[str, ...]]

    @classmethod
    def parse(cls, pattern: str, *, anywhere: bool = False) -> Self:
        """With ``anywhere``, a pattern without a slash matches at any depth."""
        if pattern.startswith("!"):
            raise ToolArgsError("invalid arguments: a glob cannot be negated; name the files that you want")
        tails = []
        for choice in _expand(pattern):
            segments = [segment for segment in choice.split("/") if segment not in ("", ".")]
            if ".." in segments or choice.startswith("/"):
                raise ToolArgsError(f"invalid arguments: {pattern!r} must stay below the folder searched; set path")
            if anywhere and "/" not in choice.rstrip("/"):
                segments.insert(0, "**")
            if not segments or segments[-1] == "**" or choice.endswith("/"):
                segments.append("*")
            tails.append(tuple(segments))
        return cls._of(tails)

    @classmethod
    def _of(cls, tails: Iterable[tuple[str, ...]]) -> Self:
        alive = set()
        for tail in tails:
            while tail[0] == "**" == tail[1]:
                tail = tail[1:]
            alive.update([tail, tail[1:]] if tail[0] == "**" else [tail])
        return cls(frozenset(alive))

    def __bool__(self) -> bool:
        return bool(self._tails)

    def matches(self, file: str) -> bool:
        return any(len(tail) == 1 and _fits(file, tail[0]) for tail in self._tails)

    def below(self, folder: str) -> Self:
        return self._of(
            tail if tail[0] == "**" else tail[1:]
            for tail in self._tails
            if len(tail) > 1 and (folder == tail[0] if folder in GENERATED else _fits(folder, tail[0]))
        )


def _fits(name: str, segment: str) -> bool:
    # Equality, for names such as [id].tsx. fnmatch's translation does not backtrack across stars.
    return name == segment or fnmatch.fnmatchcase(name, segment)


def _expand(pattern: str) -> set[str]:
    """Every choice of ``{a,b}``. Braces without a comma stand for themselves."""
    done, pending = set(), {pattern}
    while pending:
        choice = pending.pop()
        if braces := next((found for found in _BRACES.finditer(choice) if "," in found[1]), None):
            pending.update(choice[: braces.start()] + part + choice[braces.end() :] for part in braces[1].split(","))
        else:
            done.add(choice)
        if len(done) + len(pending) > _MAX_ALTERNATIVES:
            raise ToolArgsError(f"invalid arguments: the braces give more than {_MAX_ALTERNATIVES} patterns")
    return done
