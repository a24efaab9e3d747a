"""The user's files as text."""

import sys
from pathlib import Path

from .errors import InputError

STDIN = "-"


def label(path: str) -> str:
    """What messages call the file."""
    return "standard input" if path == STDIN else path


def read_text(path: str) -> str:
    """The UTF-8 text of a file, or of standard input for ``-``, without its byte order mark."""
    data = sys.stdin.buffer.read() if path == STDIN else Path(path).read_bytes()
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{label(path)}, line {line}: this is not UTF-8 text; save the file as UTF-8") from None
