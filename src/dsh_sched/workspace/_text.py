"""Text and its lines. A line ends at LF or CRLF, and nowhere else.

One call into C holds the GIL until it returns, so a long text is split a piece at a time.
"""

import codecs
from collections.abc import Iterator

from dsh_sched import ToolArgsError

from ._files import WorkspaceError

_PIECE_CHARS = 2**16


def decode(name: str, data: bytes) -> str:
    """The text of a file, less its byte order mark."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise WorkspaceError(f"{name!r} is not UTF-8 text: {error.reason} in line {line}", code="NOT_TEXT") from None


def as_utf8(data: bytes) -> str | None:
    """Exactly, with any byte order mark; or ``None`` if the bytes are not UTF-8 text."""
    try:
        return None if b"\0" in data else data.decode()
    except UnicodeDecodeError:
        return None


def decode_as(name: str, data: bytes, encoding: str) -> str:
    """The text of a file in that codec, less its byte order mark."""
    try:
        return data.decode(checked_codec(encoding)).removeprefix("\ufeff")
    except UnicodeError as error:
        raise WorkspaceError(f"{name!r} is not {encoding} text: {error}", code="NOT_TEXT") from None


def checked_codec(encoding: str) -> str:
    try:
        "x".encode(encoding)
        # These two are for host names, and take quadratic time.
        is_for_files = codecs.lookup(encoding).name not in ("idna", "punycode")
    except (LookupError, ValueError):
        is_for_files = False
    if not is_for_files:
        raise ToolArgsError(f"invalid arguments: {encoding!r:.80} is no text encoding; try latin-1, utf-16 or base64")
    return encoding


def count_lines(text: str) -> int:
    return text.count("\n") + (text[-1:] not in ("", "\n"))


def skip_lines(text: str, count: int) -> int:
    """Where the text goes on after ``count`` lines."""
    start = 0
    while start < len(text) and (ends := text.count("\n", start, start + _PIECE_CHARS)) < count:
        start += _PIECE_CHARS
        count -= ends
    if start >= len(text):
        return len(text)
    for _ in range(count):
        start = text.index("\n", start) + 1
    return start


def lines_of(text: str) -> Iterator[str]:
    """Each line, without its ending."""
    start = 0
    while start < len(text):
        end = text.find("\n", start + _PIECE_CHARS) + 1 or len(text)
        yield from text[start:end].replace("\r\n", "\n").removesuffix("\n").split("\n")
        start = end
