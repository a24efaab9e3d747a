"""Large values, handled so that no single step holds the GIL for long.

A worker thread that runs Python gives the event loop a turn every few milliseconds. One that is inside a C call
gives none, so a large value is frozen and encoded in many short calls. The garbage collector belongs to the host
program, and is left alone.
"""

import io
import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from dsh_sandbox.lossless import (
    MAX_DEPTH,
    NEVER_LARGE,
    CheckedDict,
    CheckedList,
    Freezer,
    FrozenList,
    is_large,
)
from dsh_sandbox.wire import utf8

from .json import KeptText, kept_texts, to_ascii, to_text
from .rows import ROWS_AT_ONCE, frozen_rows

_MEMBERS_AT_ONCE = 48  # Each may be just short of large.
_CHARS_AT_ONCE = 2**18
_ALWAYS_FROZEN = frozenset([str, bool, type(None)])
_CHECKED = (CheckedDict, CheckedList)


class HostFreezer(Freezer):
    """The host's freezer also takes subclasses of scalars, and freezes a table many rows at a time."""

    __slots__ = ()

    def freeze_other(self, value: Any, depth: int) -> Any:
        plain = _as_its_base(value)
        return super().freeze_other(value, depth) if plain is value else self.freeze(plain, depth)

    def with_string_keys(self, table: dict[Any, Any]) -> dict[str, Any]:
        renamed = {_as_its_base(key): item for key, item in table.items()}
        is_whole = len(renamed) == len(table) and all(type(key) is str for key in renamed)
        return renamed if is_whole else super().with_string_keys(table)

    def freeze_in_bulk(self, copy: FrozenList[Any], depth: int) -> Iterable[tuple[int, Any]]:
        done = 0
        while done < len(copy) and depth < MAX_DEPTH:
            stretch = slice(done, done + ROWS_AT_ONCE)
            frozen = frozen_rows(copy[stretch])
            if frozen is None:
                break
            rows, weight = frozen
            self.spend(weight)
            list.__setitem__(copy, stretch, rows)
            done += len(rows)
        return enumerate(itertools.islice(copy, done, None), done)


def _as_its_base(value: Any) -> Any:
    """Copy an instance of a subclass of ``str``, ``int`` or ``float`` to that type, running none of its code."""
    for base, copy in ((str, str.__str__), (int, int.__int__), (float, float.__float__)):
        if issubclass(type(value), base) and type(value) not in (base, bool):
            return copy(value)
    return value


def freeze_large(value: Any, limit: int = sys.maxsize) -> Any:
    """Freeze what the host's own code gives, which may be large. Past ``limit`` this raises `TooMuchWork`."""
    kind = type(value)
    is_frozen = kind in _ALWAYS_FROZEN or (kind is int and -(2**64) < value < 2**64) or isinstance(value, _CHECKED)
    return value if is_frozen else HostFreezer(limit).freeze(value)


def keep_text(value: Any, text: str | None = None, *, as_utf8: bool = False, as_ascii: bool = True) -> KeptText | None:
    """Encode a large value now. ``text`` is its JSON, if that is at hand. The caller must hold what it is given."""
    if not is_large(value) or not (as_utf8 or as_ascii):
        return None
    kept = kept_texts.get(id(value)) or KeptText(value)
    if as_utf8 and kept.utf8 is None:
        kept.utf8 = utf8(text or to_json_text(value))
    if as_ascii and kept.ascii is None:
        kept.ascii = text.encode() if text and text.isascii() else to_json_bytes(value)
    return kept


def to_json_text(value: Any) -> str:
    """Do as `to_text` does for a frozen value, in short steps."""
    return "".join(_pieces(value, to_text)) if is_large(value) else to_text(value)


def to_json_bytes(value: Any) -> bytes:
    """Do as `to_ascii` does for a frozen value, in short steps."""
    if not is_large(value):
        return to_ascii(value)
    data = io.BytesIO()
    for piece in _pieces(value, lambda part: to_ascii(part).decode()):
        data.write(piece.encode())
    return data.getvalue()


def _has_large(values: Collection[Any]) -> bool:
    return not NEVER_LARGE.issuperset(map(type, values)) and any(map(is_large, values))


def _pieces(value: Any, encode: Callable[[Any], str]) -> Iterator[str]:
    if not is_large(value):
        yield encode(value)
    elif isinstance(value, str):
        yield '"'
        for start in range(0, len(value), _CHARS_AT_ONCE):
            yield encode(value[start : start + _CHARS_AT_ONCE])[1:-1]
        yield '"'
    else:
        is_object = isinstance(value, dict)
        members = iter(value.items() if is_object else value)
        separator = "{" if is_object else "["
        for some in iter(lambda: list(itertools.islice(members, _MEMBERS_AT_ONCE)), []):
            group: Any = dict(some) if is_object else some
            if not _has_large(group.values() if is_object else group):
                yield separator + encode(group)[1:-1]
                separator = ","
                continue
            for member in some:
                yield f"{separator}{encode(member[0])}:" if is_object else separator
                yield from _pieces(member[1] if is_object else member, encode)
                separator = ","
        yield "}" if is_object else "]"
