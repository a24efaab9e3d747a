"""Lossless JSON values and their text form.

msgspec writes JSON several times as fast as the standard library, but cannot write a lone surrogate.
"""

import json

import msgspec

from dsh_sandbox.lossless import FrozenDict, FrozenList, JsonValue, NotJsonError, format_path, freeze, thaw

__all__ = [
    "FrozenDict",
    "FrozenList",
    "JsonValue",
    "NotJsonError",
    "format_path",
    "freeze",
    "thaw",
    "to_ascii",
    "to_text",
]

_encode = msgspec.json.Encoder().encode


def to_text(value: object) -> str:
    """Compact JSON, with all characters as they are."""
    try:
        return _encode(value).decode()
    except UnicodeEncodeError:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def to_ascii(value: object) -> bytes:
    """Compact JSON in which lone surrogates, line separators and all else beyond ASCII are escaped."""
    try:
        if (data := _encode(value)).isascii():
            return data
    except (UnicodeEncodeError, TypeError):  # The second is for a subclass of str.
        pass
    return json.dumps(value, allow_nan=False, separators=(",", ":")).encode()
