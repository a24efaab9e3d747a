"""Text and its lines. A line ends at LF or CRLF, and nowhere else.

One call into C holds the GIL until it returns, so a long text is split a piece at a time.
"""

from collections.abc import Iterator

from ._root import WorkspaceError

_PIECE_CHARS = 2**16


def decode(name: str, data: bytes) -> str:
    """The text of a file, less its byte order mark."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise WorkspaceError(f"{name!r} is not UTF-8 text: {error.reason} in line {line}", code="NOT_TEXT") from None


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
