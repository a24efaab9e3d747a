"""Keeps text from a model, tool or file from acting on a terminal."""

import re

# Controls but for tab and newline, what reorders or breaks a line, and what UTF-8 cannot encode.
_ACTIVE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape(text: str) -> str:
    """The text, with each character that a terminal would obey written as its Python escape."""
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, limit: int = 120) -> str:
    """The start of the text, escaped, with each run of white space as one space."""
    line = escape(" ".join(text[: limit * 8].split()))
    return line if len(line) <= limit and len(text) <= limit * 8 else f"{line[: limit - 1]}…"
