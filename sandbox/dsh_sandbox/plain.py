"""A program's values as JSON, where their meaning is plain. The forms are those that a tool's parameters take.

A package's values are recognised only if it is already loaded.
"""

import array
import base64
import collections
import dataclasses
import datetime
import decimal
import enum
import math
import os
import sys
import uuid
from collections.abc import Iterable, Mapping, MappingView, Set
from typing import Any

import msgspec

from .lossless import MAX_DEPTH, NotJsonError, freeze
from .wire import encoded

_SCALARS = (str, int, bool, type(None))
_SEQUENCES = (list, tuple, range, collections.deque, collections.UserList, array.array, MappingView)
_NAN = float("nan")


def as_arguments(value: object) -> Any:
    """Raises `NotJsonError`. A missing number is refused, as a tool should not act on it."""
    return _frozen(value, 0, _NAN)


def as_result(value: object) -> Any:
    """Raises `NotJsonError`. A missing number becomes null, and an infinite one its name."""
    return _frozen(value, 1, None)


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether it is made of JSON's own types alone, so that converting it runs none of a program's code."""
    if depth >= MAX_DEPTH:
        return False
    if type(value) is dict:
        return all(type(key) is str and is_plain(item, depth + 1) for key, item in value.items())
    if type(value) in (list, tuple):
        return all(is_plain(item, depth + 1) for item in value)
    return type(value) in _SCALARS or type(value) is float


def _frozen(value: object, depth: int, missing: object) -> Any:
    try:
        return freeze(value, depth)
    except NotJsonError:
        pass
    return freeze(_plain(value, depth, missing), depth)


def _plain(value: Any, depth: int, missing: object) -> Any:
    """What has no plain form is left as it is, for `freeze` to name."""
    if type(value) in _SCALARS:
        return value
    value = _from_packages(value)
    if isinstance(value, enum.Enum):
        return _plain(value.value, depth, missing)
    if isinstance(value, float):
        if math.isinf(value) and missing is None:
            return "Infinity" if value > 0 else "-Infinity"
        return float(value) if value == value else missing
    if isinstance(value, decimal.Decimal):
        return missing if value.is_nan() else str(value)
    if type(value) is _Pairs:
        return _object(value.pairs, depth, missing)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return _object(value.items(), depth, missing)
    if isinstance(value, _SEQUENCES):
        return [_member(index, item, depth, missing) for index, item in enumerate(_within_depth(value, depth))]
    if isinstance(value, Set):
        return _sorted(_plain(list(value), depth, missing))
    return _scalar(value)


def _scalar(value: Any) -> Any:
    if type(value) in _SCALARS:  # From a package's value.
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return msgspec.to_builtins(datetime.timedelta(value.days, value.seconds, value.microseconds))
    if isinstance(value, (uuid.UUID, collections.UserString)):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, (bytes, bytearray, memoryview)):
        return base64.b64encode(bytes(value)).decode()
    return value


def _object(pairs: Iterable[tuple[Any, Any]], depth: int, missing: object) -> dict[str, Any]:
    members = {}
    for key, item in _within_depth(pairs, depth):
        name = _plain(key, depth + 1, None)
        if type(name) is not str:
            try:
                name = encoded(freeze(name)).decode("utf-8", "surrogatepass")
            except NotJsonError:
                raise NotJsonError(f"has a key of type {type(key).__name__}; JSON keys are strings") from None
        if name in members:
            raise NotJsonError(f"has two keys that are both {name!r:.80} in JSON")
        members[name] = _member(name, item, depth, missing)
    return members


def _member(step: str | int, item: object, depth: int, missing: object) -> Any:
    try:
        return _plain(item, depth + 1, missing)
    except NotJsonError as error:
        error.path.insert(0, step)
        raise


def _within_depth(members: Any, depth: int) -> Any:
    if depth >= MAX_DEPTH:
        raise NotJsonError(f"is nested more than {MAX_DEPTH} deep, or contains itself")
    return members


def _sorted(items: list[Any]) -> list[Any]:
    try:
        return sorted(items)
    except TypeError:
        return sorted(items, key=repr)


@dataclasses.dataclass
class _Pairs:
    """An object whose keys may repeat, which a dict would hide."""

    pairs: Iterable[tuple[Any, Any]]


def _from_packages(value: Any) -> Any:
    pandas, numpy, pydantic = map(sys.modules.get, ("pandas", "numpy", "pydantic.main"))
    if pandas is not None:
        value = _from_pandas(value, pandas)
    if numpy is not None and isinstance(value, (numpy.ndarray, numpy.generic)):
        return _from_numpy(value)
    if pydantic is not None and isinstance(value, pydantic.BaseModel):
        return value.model_dump()
    return value


def _from_numpy(value: Any) -> Any:
    if value.dtype.kind not in "mM":
        return value.tolist()
    if value.ndim:
        return list(value)
    # In nanoseconds, `tolist` would give a bare count.
    if value.dtype.name.endswith(("[ns]", "[ps]", "[fs]", "[as]")):
        value = value.astype(f"{value.dtype.kind}8[us]")
    moment = value.tolist()
    return _NAN if moment is None else moment


def _from_pandas(value: Any, pandas: Any) -> Any:
    if value is pandas.NA or value is pandas.NaT:
        return _NAN
    if isinstance(value, pandas.DataFrame):
        has_labels = any(name is not None for name in value.index.names) or value.index.dtype.kind not in "iu"
        is_repeated = all(name in value.columns for name in value.index.names)
        table = value.reset_index(allow_duplicates=True) if has_labels and not is_repeated else value
        columns = list(table.columns)
        return [_Pairs(zip(columns, row, strict=True)) for row in table.itertuples(index=False, name=None)]
    if isinstance(value, pandas.Series):
        is_numbered = isinstance(value.index, pandas.RangeIndex) and value.index.name is None
        is_complete = value.index.equals(pandas.RangeIndex(len(value)))
        return value.tolist() if is_numbered and is_complete else _Pairs(value.items())
    if isinstance(value, (pandas.Index, pandas.api.extensions.ExtensionArray)):
        return list(value)
    if isinstance(value, (pandas.Period, pandas.Interval)):
        return str(value)
    return value
