"""A long JSON text as a frozen value, with no C call that is given more than a short stretch of it.

A container is read in runs of members. Where a run ends is a guess, and a run that parses in brackets of its own
proves the guess right. After a wrong guess one member is read by itself, and the next run is shorter, so that
what is wasted stays in proportion to what is read.
"""

import json
import re
from typing import Any

from dsh_sandbox.lossless import (
    CHARS_PER_UNIT,
    CONTAINER_WEIGHT,
    MAX_DEPTH,
    Freezer,
    FrozenDict,
    FrozenList,
    NotJsonError,
)

_LONGEST_RUN = 2**15
_SHORTEST_RUN = 16
_SPACE = re.compile(r"[ \t\n\r]*")
_read_scalar = json.JSONDecoder().raw_decode
# By the first character of a member: what stands between two of its like, and where the comma is in that.
_BOUNDARIES = {"{": ("},{", 1), "[": ("],[", 1), '"': (',"', 0)}


def parse_frozen(text: str, freezer: Freezer, depth: int = 0) -> Any:
    """Text that is not JSON raises `ValueError`, and work past the freezer's limit raises `TooMuchWork`."""
    parser = _Parser(text, freezer)
    value = parser.value(depth)
    if parser.next_character():
        raise ValueError("there is text after the value")
    return value


class _Parser:
    def __init__(self, text: str, freezer: Freezer) -> None:
        self._text = text
        self._freezer = freezer
        self._position = 0
        self._run_length = _LONGEST_RUN

    def next_character(self) -> str:
        space = _SPACE.match(self._text, self._position)
        assert space is not None
        self._position = space.end()
        return self._text[self._position : self._position + 1]

    def value(self, depth: int) -> Any:
        if self.next_character() in ("[", "{"):
            return self._container(depth)
        scalar, self._position = _read_scalar(self._text, self._position)
        self._freezer.spend(1 + (len(scalar) // CHARS_PER_UNIT if type(scalar) is str else 0))
        return self._freezer.freeze(scalar)

    def _take(self, allowed: str) -> str:
        character = self.next_character()
        if not character or character not in allowed:
            raise ValueError(f"expected one of {allowed} at {self._position}")
        self._position += 1
        return character

    def _container(self, depth: int) -> Any:
        if depth >= MAX_DEPTH:
            raise NotJsonError(f"is nested more than {MAX_DEPTH} deep")
        opening = self._take("[{")
        closing = "]" if opening == "[" else "}"
        container: Any = FrozenList() if opening == "[" else FrozenDict()
        add: Any = list.extend if opening == "[" else dict.update
        start = self._freezer.weight
        self._freezer.spend(CONTAINER_WEIGHT)
        is_ended = self.next_character() == closing
        if is_ended:
            self._take(closing)
        while not is_ended:
            add(container, self._run(opening, closing, depth) or self._member(opening, depth))
            is_ended = self._take("," + closing) == closing
        self._freezer.finish(container, self._freezer.weight - start)
        return container

    def _run(self, opening: str, closing: str, depth: int) -> Any:
        boundary, offset = _BOUNDARIES.get(self.next_character(), (",", 0))
        end = self._text.rfind(boundary, self._position, self._position + self._run_length)
        try:
            members = end > self._position and json.loads(opening + self._text[self._position : end + offset] + closing)
        except (ValueError, RecursionError):
            self._run_length = max(self._run_length // 2, _SHORTEST_RUN)
            return None
        self._run_length = min(self._run_length * 2 if members else self._run_length + 1, _LONGEST_RUN)
        if not members:
            return None
        self._position = end + offset
        return self._freezer.freeze(members, depth)

    def _member(self, opening: str, depth: int) -> Any:
        if opening == "[":
            return [self.value(depth + 1)]
        name = self.value(depth + 1)
        if type(name) is not str:
            raise ValueError(f"expected a key at {self._position}")
        self._take(":")
        return {name: self.value(depth + 1)}
