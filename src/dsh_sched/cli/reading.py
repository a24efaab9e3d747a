"""The user's files as text and as JSON, with errors that name the file and the line."""

import bisect
import difflib
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import attrs

from .errors import InputError

STDIN = "-"
_SPACE = re.compile(r"[ \t\r\n]*")


@attrs.frozen
class Source:
    """A file's text, under the name that messages call it by."""

    name: str
    text: str

    def error(self, problem: str, position: int | None = None) -> InputError:
        """An error about the file, or about the line that holds the character at ``position``."""
        line = "" if position is None else f", line {self.text.count(chr(10), 0, position) + 1}"
        return InputError(f"{self.name}{line}: {problem}")

    def syntax_error(self, language: str, problem: str, position: int) -> InputError:
        found = _quote(self.text, position)
        return self.error(f"not valid {language}: {problem} at {found}", min(position, len(self.text.rstrip())))

    def json_values(self) -> Iterator[tuple[int, Any]]:
        """Each value of a JSON or JSON Lines file, with its position."""
        position = self._skip_space(0)
        while position < len(self.text):
            value, end = self._decode(position)
            yield position, value
            position = self._skip_space(end)

    def json_items(self, position: int, count: int) -> Iterator[tuple[int, Any]]:
        """Each item of the array that `json_values` found at ``position``, with its own position."""
        for _ in range(count):
            start = self._skip_space(position + 1)
            item, end = self._decode(start)
            yield start, item
            position = self._skip_space(end)

    def commented_json(self) -> Any:
        """The one value of a file that may have comments and trailing commas, or ``None`` if it has none."""
        try:
            import jsonc
        except ModuleNotFoundError:
            raise self.error('MCP needs the mcp extra: pip install ".[mcp]"') from None

        try:
            return jsonc.loads(self.text, object_pairs_hook=_without_repeats)
        except json.JSONDecodeError as error:
            if not error.doc.strip():
                return None
            problem = f"not valid JSON: {error.msg.removesuffix(' at')} at {_quote(error.doc, error.pos)}"
            raise self.error(problem, _position_with_comments(self.text, error.pos)) from None
        except ValueError as error:
            raise self.error(str(error)) from None
        except RecursionError:
            raise self.error("the JSON is nested too deeply") from None

    def _skip_space(self, position: int) -> int:
        space = _SPACE.match(self.text, position)
        assert space is not None
        return space.end()

    def _decode(self, position: int) -> tuple[Any, int]:
        try:
            return _DECODER.raw_decode(self.text, position)
        except json.JSONDecodeError as error:
            before, rest = self.text[: error.pos].rstrip(), self.text[error.pos :]
            if rest.startswith(("//", "/*", "#")):
                raise self.error("JSON has no comments; remove this one", error.pos) from None
            if trailing := re.match(r",\s*(?=[]}])", rest):  # Python 3.13 points at the comma, others past it.
                before, rest = self.text[: error.pos + 1], rest[trailing.end() :]
            if before.endswith(",") and rest.startswith(("]", "}")):
                raise self.error(f"JSON allows no comma before {rest[0]}; remove it", len(before) - 1) from None
            raise self.syntax_error("JSON", error.msg.removesuffix(" at"), error.pos) from None
        except ValueError as error:
            raise self.error(str(error), position) from None
        except RecursionError:
            raise self.error("the JSON is nested too deeply", position) from None


def read_source(path: str) -> Source:
    """A UTF-8 file, or standard input for ``-``, without its byte order mark and with Unix line ends."""
    name = "standard input" if path == STDIN else path
    with open(0 if path == STDIN else path, "rb", closefd=path != STDIN) as file:
        data = file.read()
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}: this is not UTF-8 text; save the file as UTF-8") from None
    source = Source(name, re.sub(r"\r\n?", "\n", text))
    if "\0" in source.text:
        raise source.error("this is not text, or not UTF-8: it holds a zero byte", source.text.index("\0"))
    return source


def suggestion(key: str, known: Collection[str]) -> str:
    """For a key that is not ``known``: the likeliest that is, or else all of them."""
    key = key.lower()
    close = (
        difflib.get_close_matches(key, known, cutoff=0.75)
        or [name for name in known if key.startswith(name) or key.endswith(name)]
        or difflib.get_close_matches(key, known)
    )
    return f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(known)}"


def _quote(text: str, position: int) -> str:
    """What was found at a syntax error, in a form that shows up characters that cannot be seen."""
    rest = text[position : position + 30]
    return repr(rest.partition("\n")[0]) if rest.strip() and rest[0] != "\n" else "the end of the line"


def _position_with_comments(text: str, position: int) -> int:
    """The library counts positions after it has cut out the comments. This finds the line that it means."""
    import jsonc

    def reaches(end: int) -> bool:
        try:
            jsonc.loads(text[:end])
        except json.JSONDecodeError as error:
            return error.pos >= position and len(error.doc.rstrip()) > position
        return False

    line_ends = [match.end() for match in re.finditer("$", text.rstrip(), re.MULTILINE)]
    return line_ends[bisect.bisect_left(line_ends, True, hi=len(line_ends) - 1, key=reaches)]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice in one object")
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)
