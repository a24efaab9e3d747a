"""Blanking the matches of patterns in text, in JSON and in a file's bytes. No I/O.

Each character of a match becomes an asterisk, and line breaks stay. So a file keeps its size, and its lines their
numbers. All patterns are matched against the original, so that none spoils another's match.

A pattern meets a whole file in one place, and a single line of it in another. So that it means the same in both, its
anchors always stand for the ends of a line, whichever line breaks the text has.

Nothing says how a file's bytes are encoded, and a guess could be wrong. So they are searched under every codec in
which a pattern could match, and whatever any of them finds is blanked.
"""

import bisect
import codecs
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

# ASCII is spelt in one of these ways in every codec. Latin-1 stands for all that have a byte for each character.
_NARROW = ("utf-8", "latin-1")
_EBCDIC = ("cp037", "cp500")
_WIDE = {
    "utf-32-le": codecs.BOM_UTF32_LE,  # This begins as UTF-16's does, and so comes first.
    "utf-32-be": codecs.BOM_UTF32_BE,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
}
_NATIONAL = (
    *(
        f"cp{number}"
        for number in (437, 737, 775, 850, 852, 855, 857, 862, 866, 874, 932, 949, 950, *range(1250, 1259))
    ),
    *(f"iso8859-{number}" for number in (*range(2, 12), *range(13, 17))),
    *("koi8-r", "koi8-u", "mac-roman", "mac-cyrillic", "gb18030", "big5hkscs", "euc-jp", "iso2022-jp"),
)
_CONTROLS = bytes([*range(0x01, 0x07), *range(0x10, 0x15), *range(0x16, 0x1A), *range(0x1C, 0x20)])
_CONTROL = re.compile(f"[{re.escape(_CONTROLS.decode())}]")
# These formats can hold compressed text without a single control character.
_PACKED = re.compile(rb"%PDF-|BZh[1-9]1AY&SY|\x28\xb5\x2f\xfd|\x78[\x9c\xda]|\x1f\x8b|PK\x03\x04")
_ESCAPE_PAST_ASCII = re.compile(r"\\(?:[uUN]|x[89a-fA-F]|[23][0-7]{2})")
_NOT_A_BREAK = re.compile(r"[^\r\n]")
_NO_PART_OF_A_LINE = re.compile(r"\A\ufeff|\r(?=\n)")
_LINE_ANCHORS = {r"\A": "^", r"\Z": "$", r"\z": "$"}


class Patterns:
    """Each method returns the very object that it was given if there is no match in it."""

    def __init__(self, patterns: Iterable[str | re.Pattern[str]]) -> None:
        if isinstance(patterns, (str, bytes, re.Pattern)):
            raise TypeError("patterns is a list of regular expressions; put this one in brackets")
        self._patterns = [_compiled(place, pattern) for place, pattern in enumerate(patterns)]
        if not self._patterns:
            raise ValueError("patterns is empty, so nothing would be redacted")
        sources = "".join(pattern.pattern for pattern in self._patterns)
        self._national = () if sources.isascii() and not _ESCAPE_PAST_ASCII.search(sources) else _NATIONAL

    def in_text(self, text: str) -> str:
        pieces: list[str] = []
        done = 0
        for start, end in self._spans(text):
            pieces += (text[done:start], _NOT_A_BREAK.sub("*", text[start:end]))
            done = end
        return "".join([*pieces, text[done:]]) if pieces else text

    def in_json(self, value: Any) -> Any:
        """Keys and whole numbers are searched too. A number with a match becomes a string."""
        if isinstance(value, str):
            return self.in_text(value)
        if isinstance(value, list):
            items = [self.in_json(item) for item in self._as_lines(value)]
            return value if all(new is old for new, old in zip(items, value, strict=True)) else items
        if isinstance(value, dict):
            return self._in_object(value)
        if value is None or isinstance(value, bool) or value % 1:  # A fraction is a measure, such as a file's time.
            return value
        digits = str(value)
        return value if (shown := self.in_text(digits)) is digits else shown

    def in_bytes(self, data: bytes) -> bytes | None:
        """``None`` if there is a match whose bytes cannot be told, as in a codec that shifts between alphabets."""
        blanked = None
        for codec in self._codecs_for(data):
            errors = "surrogateescape" if codec == "utf-8" else "replace"
            text = data.decode(codec, errors)
            done = place = 0
            for start, end in self._spans(text):
                match = text[start:end]
                place += len(text[done:start].encode(codec, errors))
                stars = b"".join(_stars(character, codec, errors) for character in match)
                if data[place : place + len(stars)].decode(codec, errors) != match:
                    return None
                blanked = blanked or bytearray(data)
                blanked[place : place + len(stars)] = stars
                done, place = end, place + len(stars)
        return data if blanked is None else bytes(blanked)

    def _as_lines(self, items: list[Any]) -> list[Any]:
        """A list of strings may be the lines of one text, as a program's output is, and a match may span them."""
        if len(items) < 2 or not all(isinstance(item, str) for item in items):
            return items
        text = "\n".join(items)
        if (clean := self.in_text(text)) is text:
            return items
        starts = itertools.accumulate((len(item) + 1 for item in items), initial=0)
        return [clean[start : start + len(item)] for start, item in zip(starts, items, strict=False)]

    def _in_object(self, value: dict[str, Any]) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        is_changed = False
        for key, item in value.items():
            new_key, new_item = self.in_text(key), self.in_json(item)
            is_changed = is_changed or new_key is not key or new_item is not item
            while new_key is not key and (new_key in entries or new_key in value):  # No entry may replace another.
                new_key = f"{new_key} ({len(entries) + 1})"
            entries[new_key] = new_item
        return entries if is_changed else value

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        """In order, and with no overlap."""
        done = 0
        for start, end in sorted([*self._matches(text), *self._matches_in_plain_lines(text)]):
            if end > max(start, done):
                yield max(start, done), end
                done = end

    def _matches(self, text: str) -> list[tuple[int, int]]:
        return [match.span() for pattern in self._patterns for match in pattern.finditer(text)]

    def _matches_in_plain_lines(self, text: str) -> list[tuple[int, int]]:
        """The matches that the text would have with LF for each line break, and with no byte order mark."""
        if "\r" not in text and not text.startswith("\ufeff"):
            return []
        spans = self._matches(text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))
        if not spans:
            return []
        gaps = [match.start() - count for count, match in enumerate(_NO_PART_OF_A_LINE.finditer(text))]
        return [(start + bisect.bisect_right(gaps, start), end + bisect.bisect_left(gaps, end)) for start, end in spans]

    def _codecs_for(self, data: bytes) -> tuple[str, ...]:
        if _is_plain_utf8(data):
            return ("utf-8",)
        marked = [codec for codec, mark in _WIDE.items() if data.startswith(mark)][:1]
        wide = marked or (_WIDE if self._national or b"\0" in data else ())
        # EBCDIC has its letters and digits past ASCII. Read so, other text would be full of false matches.
        ebcdic = _EBCDIC if 4 * len(data.translate(None, bytes(range(0x80)))) > len(data.replace(b"\x40", b"")) else ()
        return (*_NARROW, *wide, *ebcdic, *self._national)


def is_text(data: bytes) -> bool:
    """Whether a search can see what the bytes say. A NUL does not make them binary, but other controls do."""
    if _PACKED.match(data):
        return False
    if not _has_controls(data):
        return True
    for codec, mark in _WIDE.items():
        text = data.decode(codec, "replace")
        # Half of all pairs of bytes are a letter somewhere, but text also has spaces and line breaks.
        is_spaced = data.startswith(mark) or 100 * (text.count(" ") + text.count("\n")) > len(text)
        if is_spaced and "\ufffd" not in text[1:-1] and not _CONTROL.search(text):
            return True
    return False


def _has_controls(data: bytes) -> bool:
    return len(data.translate(None, _CONTROLS)) < len(data)


def _is_plain_utf8(data: bytes) -> bool:
    """Other codecs give valid UTF-8 only with a NUL, an escape or another control in it."""
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return b"\0" not in data and b"\x1b$" not in data and not _has_controls(data)


def _stars(character: str, codec: str, errors: str) -> bytes:
    """As many bytes as the character has."""
    encoded, star = character.encode(codec, errors), "*".encode(codec)
    return encoded if character in "\r\n" else star * (len(encoded) // len(star))


def _compiled(place: int, pattern: object) -> re.Pattern[str]:
    """An error does not quote the pattern, which may be the secret itself."""
    if not isinstance(pattern, (str, re.Pattern)) or not isinstance(getattr(pattern, "pattern", pattern), str):
        raise TypeError(f"patterns[{place}] must be a regular expression for text, not a {type(pattern).__name__}")
    try:
        given = re.compile(pattern)
        if "\b" in given.pattern:
            raise ValueError(f"patterns[{place}] has a backspace; for \\b, use a raw string or TOML's single quotes")
        if given.pattern.endswith(("\r", "\r\n")):
            raise ValueError(f"patterns[{place}] ends in a carriage return, as a line read from a file may; strip it")
        source = re.sub(r"\\.", lambda escape: _LINE_ANCHORS.get(escape[0], escape[0]), given.pattern)
        return re.compile(source, given.flags | re.MULTILINE)
    except re.error as error:
        raise ValueError(f"patterns[{place}] is no regular expression: {error}") from None
