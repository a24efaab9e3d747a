"""Python values as frozen JSON, where their meaning is plain."""

import collections
import contextlib
import dataclasses
import datetime
import decimal
import enum
import pathlib
import uuid
from collections import abc
from typing import Any

import attrs
import msgspec

from ..values.json import LARGE, NotJsonError, to_text
from ..values.large import HostFreezer
from .faults import quote
from .models import looks_large
from .records import is_secret

_TEXTUAL = {datetime.date, datetime.datetime, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID}


class Encoder(HostFreezer):
    """An encoder serves one value. After `TooMuchWork` it can be given a higher ``limit`` and that value again."""

    __slots__ = ("_drained",)

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        self._drained: dict[int, tuple[object, list[Any]]] = {}

    def encode(self, value: object) -> Any:
        self.weight = 0
        return self.sealed(self.freeze(value))

    def freeze_other(self, value: Any, depth: int) -> Any:
        self.spend(16)  # A conversion is the work of many scalars.
        if isinstance(value, abc.Iterator):
            if id(value) not in self._drained:
                self._drained[id(value)] = (value, list(value))
            return self.freeze(self._drained[id(value)][1], depth)
        if hasattr(type(value), "__pydantic_serializer__") and hasattr(value, "model_dump") and looks_large(value):
            self.spend(LARGE)  # The dump would otherwise be made on the loop, and then again in a thread.
        if isinstance(value, (str, int, float)) and not isinstance(value, enum.Enum):
            return super().freeze_other(value, depth)
        return self.freeze(_one_level(value), depth)

    def with_string_keys(self, table: dict[Any, Any]) -> dict[str, Any]:
        renamed = {}
        for key, item in table.items():
            name = self.freeze(key)
            if isinstance(name, (dict, list)):
                raise NotJsonError(f"has a key of type {type(key).__name__}; JSON keys are strings")
            name = name if isinstance(name, str) else to_text(name)
            if name in renamed:
                raise NotJsonError(f"has two keys that would both be {quote(name)} in JSON")
            renamed[name] = item
        return renamed


def _one_level(value: Any) -> Any:
    """Bring a value one step nearer to JSON. Its members may need the same."""
    if type(value) in _TEXTUAL:
        return msgspec.to_builtins(value)
    if isinstance(value, enum.Enum):
        return value.value
    names = _field_names(type(value))
    if names is not None:
        members = ((name, getattr(value, name, msgspec.UNSET)) for name in names)
        return {name: member for name, member in members if member is not msgspec.UNSET}
    if hasattr(type(value), "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    if isinstance(value, pathlib.PurePath) or is_secret(type(value)):  # A secret gives its mask.
        return str(value)
    if isinstance(value, abc.Mapping):
        return dict(value)
    if isinstance(value, (set, frozenset)):  # Their own order differs from one process to the next.
        with contextlib.suppress(TypeError):
            return sorted(value)
        return sorted(value, key=repr)
    if isinstance(value, (abc.Set, abc.ValuesView, collections.deque, abc.Iterator)):
        return list(value)
    # What msgspec does not know, it hands back. That is a Struct's member, or the value itself, which has no form.
    return msgspec.to_builtins(value, str_keys=True, enc_hook=lambda other: _one_level(_unless(value, other)))


def _unless(value: object, other: object) -> object:
    if other is value:
        raise NotJsonError(f"is of type {type(value).__name__}, which JSON cannot carry")
    return other


def _field_names(cls: type) -> list[str] | None:
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    if attrs.has(cls):
        return [field.name for field in attrs.fields(cls) if not field.name.startswith("_")]
    return None
