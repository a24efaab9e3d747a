"""Large values, handled so that no single step holds the GIL for long.

A worker thread that runs Python gives the event loop a turn every few milliseconds. One that is inside a C call
gives none, and three such calls grow with a value: encoding it, a full collection while it lives, and freeing it.
"""

import _thread
import functools
import gc
import io
import itertools
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from dsh_sandbox.lossless import (
    LARGE,
    MAX_DEPTH,
    NEVER_LARGE,
    CheckedDict,
    CheckedList,
    Freezer,
    FrozenDict,
    FrozenList,
    LargeDict,
    LargeList,
    is_large,
)
from dsh_sandbox.wire import utf8

from .json import KeptText, kept_texts, to_ascii, to_text
from .rows import ROWS_AT_ONCE, frozen_rows

_HUGE = 25 * LARGE  # From here on, collecting or freeing a value takes several milliseconds.
_GRACE_SECONDS = 0.01
_FREED_AT_ONCE = 4096
_MEMBERS_AT_ONCE = 48  # Each may be just short of large.
_CHARS_AT_ONCE = 2**18
_ALWAYS_FROZEN = frozenset([str, bool, type(None)])
_CHECKED = (CheckedDict, CheckedList)


class HugeDict(LargeDict):
    __slots__ = ()

    def __del__(self) -> None:
        free_gradually([self])


class HugeList(LargeList):
    __slots__ = ()

    def __del__(self) -> None:
        free_gradually([self])


class HostFreezer(Freezer):
    """Hides a huge value from the collector, and has it freed a little at a time."""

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
            if self.weight > LARGE:  # Early, or the rows would set off a full collection.
                list(map(_untrack(), rows))
        return enumerate(itertools.islice(copy, done, None), done)

    def finish(self, copy: FrozenDict | FrozenList[Any], weight: int) -> None:
        if self.weight > _HUGE:
            _untrack()(copy)  # Sound, as a frozen value can be no part of a cycle.
        if weight > _HUGE:
            copy.__class__ = HugeDict if isinstance(copy, dict) else HugeList
        elif weight > LARGE:
            super().finish(copy, weight)


def _as_its_base(value: Any) -> Any:
    """An instance of a subclass of ``str``, ``int`` or ``float`` as just that. None of the subclass's code runs."""
    for base, copy in ((str, str.__str__), (int, int.__int__), (float, float.__float__)):
        if issubclass(type(value), base) and type(value) not in (base, bool):
            return copy(value)
    return value


def freeze_large(value: Any, limit: int = sys.maxsize) -> Any:
    """`freeze`, for what the host's own code gives, which may be huge. Past ``limit`` it raises `TooMuchWork`."""
    kind = type(value)
    is_frozen = kind in _ALWAYS_FROZEN or (kind is int and -(2**64) < value < 2**64) or isinstance(value, _CHECKED)
    return value if is_frozen else HostFreezer(limit).freeze(value)


@functools.cache
def _untrack() -> Callable[[object], None]:
    try:
        import ctypes

        return ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))
    except (ImportError, AttributeError):  # Not every Python is built with it.
        return lambda container: None


def free_gradually(objects: list[Any], then: Callable[[], None] = lambda: None) -> None:
    """Take over a list, and let go of its contents one object at a time in a thread."""
    try:
        _thread.start_new_thread(_free, (objects, then))  # `threading` takes locks, which a finalizer must not.
    except RuntimeError:
        objects.clear()
        then()


def _free(objects: list[Any], then: Callable[[], None]) -> None:
    # Whoever gave them up may still be on the way out of a frame that refers to them.
    time.sleep(_GRACE_SECONDS)
    item = object()
    unshared = sys.getrefcount(item)
    while objects:
        item = objects.pop()
        is_small = isinstance(item, (FrozenDict, FrozenList)) and not is_huge(item)
        if not is_small and sys.getrefcount(item) == unshared:
            objects += _taken_apart(item)
    then()


def _taken_apart(item: Any) -> list[Any]:
    """What must be held so that letting go of ``item`` frees little. Nobody else can see it, so it may be emptied."""
    if type(item) in (list, HugeList) and len(item) > _FREED_AT_ONCE:
        parts = [item, *item[-_FREED_AT_ONCE:]]
        list.__delitem__(item, slice(-_FREED_AT_ONCE, None))
    elif type(item) in (dict, HugeDict) and len(item) > _FREED_AT_ONCE:
        parts = [item, *(dict.popitem(item)[1] for _ in range(_FREED_AT_ONCE))]
    else:
        parts = gc.get_referents(item)
    return [part for part in parts if type(part) not in (str, int, float)]


class _FullCollections:
    """Puts off the collector's passes over the whole heap. Young objects are collected as ever."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._threshold = 0

    def put_off(self) -> Callable[[], None]:
        """Until the function that it returns is called."""
        with self._lock:
            self._holders += 1
            if self._holders == 1:
                young, middle, self._threshold = gc.get_threshold()
                gc.set_threshold(young, middle, 2**31 - 1)
        return self._release

    def _release(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                gc.set_threshold(*gc.get_threshold()[:2], self._threshold)


full_collections = _FullCollections()


def is_huge(value: object) -> bool:
    return isinstance(value, (HugeDict, HugeList))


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
    """`to_text` of a frozen value, in short steps."""
    return "".join(_pieces(value, to_text)) if is_large(value) else to_text(value)


def to_json_bytes(value: Any) -> bytes:
    """`to_ascii` of a frozen value, in short steps."""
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
