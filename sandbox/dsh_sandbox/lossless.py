"""What counts as lossless JSON. It lives here because host and child must agree on it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, TypeVar

if TYPE_CHECKING:
    JsonValue: TypeAlias = "bool | int | float | str | Sequence[JsonValue] | Mapping[str, JsonValue] | None"
else:
    JsonValue = Any  # So that it can be used in annotations that are evaluated, such as a tool's.

MAX_DEPTH = 128
_INT_LIMIT = 10**4300  # CPython refuses to print or parse more digits.
_NEGATIVE_LIMIT = -_INT_LIMIT
_T = TypeVar("_T")


class NotJsonError(ValueError):
    """A value that JSON cannot carry without loss. ``path`` leads to the part at fault."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem
        self.path: list[str | int] = []

    def describe(self, root: str) -> str:
        return f"{format_path(root, self.path)} {self.problem}"

    def __str__(self) -> str:
        return self.describe("value")


def format_path(root: str, path: Sequence[str | int]) -> str:
    """Spell a path as ``root.rows[0]['odd key']``, with the middle of a long one left out."""
    steps = [
        f".{step}" if isinstance(step, str) and step.isidentifier() and len(step) < 80 else f"[{step!r:.80}]"
        for step in path
    ]
    if len(steps) > 16:
        steps[8:-8] = ["..."]
    return root + "".join(steps)


def _refuse(self: object, *args: object, **kwargs: object) -> NoReturn:
    raise TypeError("this value is frozen; change a copy.deepcopy() of it")


class FrozenDict(dict[str, Any]):
    """A dict that refuses mutation. Copies of it are plain dicts."""

    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class FrozenList(list[_T]):
    """A list that refuses mutation. Copies of it are plain lists."""

    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def freeze(value: object, depth: int = 0) -> Any:
    """Return a frozen deep copy, or raise `NotJsonError`. Nothing is coerced."""
    kind = type(value)
    item: Any
    if isinstance(value, dict):
        copy: Any = FrozenDict(value)
        for name in copy:
            if type(name) is not str:
                raise NotJsonError(f"has a key of type {type(name).__name__}; JSON keys are strings")
        members, replace = copy.items(), dict.__setitem__
    elif isinstance(value, (list, tuple)):
        copy = FrozenList(value)
        members, replace = enumerate(copy), list.__setitem__  # type: ignore[assignment]
    else:
        return _scalar(value)
    if depth >= MAX_DEPTH:
        raise NotJsonError(f"is nested more than {MAX_DEPTH} deep, or contains itself")
    for key, item in members:
        # Good scalars are passed over here, as a call for each would double the cost of a large value.
        kind = type(item)
        if (
            kind is str
            or (kind is int and _NEGATIVE_LIMIT < item < _INT_LIMIT)
            or (kind is float and item - item == 0.0)
            or kind is bool
            or item is None
        ):
            continue
        try:
            replace(copy, key, freeze(item, depth + 1))
        except NotJsonError as error:
            error.path.insert(0, key)
            raise
    return copy


def _scalar(value: Any) -> Any:
    kind = type(value)
    if kind is int:
        if not _NEGATIVE_LIMIT < value < _INT_LIMIT:
            raise NotJsonError("is an integer of more than 4,300 digits")
    elif kind is float:
        if value - value != 0.0:
            raise NotJsonError(f"is {value}, which JSON cannot carry")
    elif not (kind is str or kind is bool or value is None):
        raise NotJsonError(f"is of type {kind.__name__}, which JSON cannot carry")
    return value


def thaw(value: Any) -> Any:
    """Return a plain, mutable deep copy of a frozen value."""
    if isinstance(value, dict):
        copy: Any = dict(value)
        members: Any = value.items()
    elif isinstance(value, list):
        copy, members = list(value), enumerate(value)
    else:
        return value
    for key, item in members:
        if isinstance(item, (dict, list)):
            copy[key] = thaw(item)
    return copy
