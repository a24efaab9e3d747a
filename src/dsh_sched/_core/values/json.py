"""Lossless JSON values and their text form."""

import json
import weakref
from collections.abc import Iterator
from typing import Any

from dsh_sandbox.lossless import (
    LARGE,
    NEVER_LARGE,
    CheckedDict,
    FrozenDict,
    FrozenList,
    JsonValue,
    LargeDict,
    NotJsonError,
    TooMuchWork,
    format_path,
    freeze,
    is_large,
    thaw,
)
from dsh_sandbox.wire import encoded

__all__ = [
    "LARGE",
    "NEVER_LARGE",
    "CheckedDict",
    "FrozenDict",
    "FrozenList",
    "JsonValue",
    "LargeDict",
    "NotJsonError",
    "TooMuchWork",
    "format_path",
    "freeze",
    "is_large",
    "is_same_json",
    "thaw",
    "to_ascii",
    "to_ascii_each",
    "to_ascii_line",
    "to_text",
]


class KeptText:
    """A large value's JSON, made off the loop. `to_ascii` uses it for as long as anything holds this object."""

    def __init__(self, value: object) -> None:
        self._value = value  # While the value is held, no other can take its id.
        self.utf8: bytes | None = None
        self.ascii: bytes | None = None
        kept_texts[id(value)] = self


kept_texts: weakref.WeakValueDictionary[int, KeptText] = weakref.WeakValueDictionary()


def is_same_json(one: object, other: object) -> bool:
    """Unlike ``==``, this tells ``1`` from ``True``. The order of an object's keys does not count."""
    return one is other or json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)


def to_text(value: object) -> str:
    """Compact JSON, with all characters as they are."""
    return encoded(value).decode("utf-8", "surrogatepass")


def to_ascii(value: object) -> bytes:
    """Compact JSON in which lone surrogates, line separators and all else beyond ASCII are escaped."""
    if kept_texts and _holds_kept_text(value):
        return b"".join(_pieces_with_kept_texts(value))
    return _encoded_as_ascii(value)


def to_ascii_each(values: list[object]) -> list[bytes]:
    """Apply `to_ascii` to each value that is not bytes already."""
    encode = to_ascii if kept_texts else _encoded_as_ascii
    return [value if type(value) is bytes else encode(value) for value in values]


def to_ascii_line(value: object) -> bytes:
    """Do as `to_ascii` does and add a line break, with no second copy of a large text."""
    if kept_texts and _holds_kept_text(value):
        return b"".join([*_pieces_with_kept_texts(value), b"\n"])
    return to_ascii(value) + b"\n"


def _encoded_as_ascii(value: object) -> bytes:
    try:
        if (data := encoded(value)).isascii():
            return data
    except TypeError:  # The value holds a subclass of str.
        pass
    return json.dumps(value, allow_nan=False, separators=(",", ":")).encode()


def _kept_ascii(value: object) -> bytes | None:
    kept = kept_texts.get(id(value))
    return None if kept is None else kept.ascii


def _holds_kept_text(value: object) -> bool:
    """An event or an entry is made of plain dicts and lists, with frozen values in them."""
    if type(value) is dict or type(value) is list:
        return any(map(_holds_kept_text, value.values() if type(value) is dict else value))
    return is_large(value) and _kept_ascii(value) is not None


def _pieces_with_kept_texts(value: Any) -> Iterator[bytes]:
    if type(value) is dict and value:
        for index, (name, item) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if index else b"{", to_ascii(name))
            yield from _pieces_with_kept_texts(item)
        yield b"}"
    elif type(value) is list and value:
        for index, item in enumerate(value):
            yield b"," if index else b"["
            yield from _pieces_with_kept_texts(item)
        yield b"]"
    else:
        yield _kept_ascii(value) or to_ascii(value)
