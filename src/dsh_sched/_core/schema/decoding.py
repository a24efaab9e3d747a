"""Fresh values of annotated types, from frozen JSON that fits their schema.

Containers are walked here and not in a library, as a C call that is given all of a large value holds the GIL.
"""

import datetime
import functools
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import msgspec

from ..values.json import NEVER_LARGE, thaw
from .faults import Path
from .nodes import Node, Run

Decode: TypeAlias = Callable[[Any, "Decoding"], Any]

_HOW_TO_WRITE_TIMES = "; write a date as 2024-01-31, a time as 09:00:00, and both as 2024-01-31T09:00:00Z"


class Decoding(Run):
    """One call's decoding. Its unions share their verdicts, so that each level does not judge all below it again.

    Once a member of a union has fitted and yet failed, the next member will decode the same parts. From then on
    ``decoded`` keeps what became of each, or else the work would double with every level.
    """

    __slots__ = ("decoded",)

    def __init__(self, promptly: bool) -> None:
        super().__init__(1, promptly)
        self.decoded: dict[tuple[int, int], Any] | None = None


class DecodeError(ValueError):
    """``path`` leads to the part at fault. A decoder may also raise a plain `ValueError`, for its value as a whole."""

    def __init__(self, problem: str, path: Path = ()) -> None:
        super().__init__(problem)
        self.path = path


def located(error: ValueError, *steps: str | int) -> DecodeError:
    return DecodeError(str(error), (*steps, *(error.path if isinstance(error, DecodeError) else ())))


def as_it_is(value: Any, run: Decoding) -> Any:
    return value


def as_plain_json(value: Any, run: Decoding) -> Any:
    return thaw(value)


def as_int(value: Any, run: Decoding) -> int:
    return int(value)  # JSON Schema counts 1.0 as an integer.


def as_float(value: Any, run: Decoding) -> float:
    try:
        return float(value)
    except OverflowError:
        raise ValueError("it is too large for a float") from None


def then(decode: Decode, finish: Callable[[Any], Any]) -> Decode:
    return lambda value, run: finish(decode(value, run))


def by_msgspec(annotation: Any, decode_other: Callable[[type, Any], Any]) -> Decode:
    bare = typing.get_args(annotation)[0] if typing.get_origin(annotation) is typing.Annotated else annotation
    advice = _HOW_TO_WRITE_TIMES if bare in (datetime.date, datetime.time, datetime.datetime) else ""

    def decode(value: Any, run: Decoding) -> Any:
        try:
            return msgspec.convert(thaw(value), annotation, str_keys=True, dec_hook=decode_other)
        except msgspec.ValidationError as error:
            raise ValueError(f"{error}{advice}") from error

    return decode


def choice(options: Sequence[Any], values: Sequence[Any]) -> Decode:
    """``values`` are the options as JSON."""
    tagged = [(value, type(value) is bool) for value in values]
    return lambda given, run: options[tagged.index((given, type(given) is bool))]


def array(container: type, decode_item: Decode) -> Decode:
    def decode(value: list[Any], run: Decoding) -> Any:
        if decode_item is as_it_is and container in (list, tuple) and type(value) in NEVER_LARGE:
            return container(value)
        items: Any = set() if container in (set, frozenset) else []
        add = items.add if isinstance(items, set) else items.append
        for index, item in enumerate(value):
            try:
                add(decode_item(item, run))
            except ValueError as error:
                raise located(error, index) from None
            except TypeError as error:  # It cannot be hashed.
                raise DecodeError(str(error), (index,)) from None
        return items if type(items) is container else container(items)

    return decode


def fixed_tuple(decoders: Sequence[Decode]) -> Decode:
    return then(fields(dict(enumerate(decoders))), lambda decoded: tuple(decoded.values()))


def mapping(key_type: Any, decode_item: Decode) -> Decode:
    keyed = dict[key_type, None]

    def key_of(name: str) -> Any:
        try:
            (key,) = msgspec.convert({name: None}, keyed, str_keys=True)
        except msgspec.ValidationError as error:
            raise ValueError(str(error)) from error
        return key

    def decode(value: dict[str, Any], run: Decoding) -> Any:
        decoded = {}
        for name, item in value.items():
            try:
                key = name if key_type in (str, Any) else key_of(name)
                if key in decoded:
                    raise ValueError("an earlier key means the same")
                decoded[key] = decode_item(item, run)
            except ValueError as error:
                raise located(error, name) from None
        return decoded

    return decode


class Named:
    """The decoder of a record or an alias. It is made before the type is read, as the type may refer to itself."""

    decode_members: Decode
    build: Callable[[Any], Any] | None = None

    def decode(self, value: Any, run: Decoding) -> Any:
        # Only a container with contents has an identity of its own.
        known = run.decoded if isinstance(value, (dict, list)) and value else None
        key = (id(self), id(value))
        if known and key in known:
            if isinstance(known[key], DecodeError):
                raise located(known[key])
            return known[key]
        try:
            decoded = self.decode_members(value, run)
            if self.build is not None:
                decoded = self.build(decoded)
        except ValueError as error:
            if known is not None:
                known[key] = located(error)
            raise
        if known is not None:
            known[key] = decoded
        return decoded


def fields(decoders: Mapping[Any, Decode]) -> Decode:
    """The decoder gives a dict, from an object or from an array whose items are in the order of ``decoders``."""

    def decode(value: Any, run: Decoding) -> Any:
        decoded = {}
        for name, item in value.items() if isinstance(value, dict) else zip(decoders, value, strict=False):
            try:
                decoded[name] = decoders[name](item, run)
            except ValueError as error:
                raise located(error, name) from None
        return decoded

    return decode


def constructor(cls: type, factories: Mapping[str, Callable[[], Any]]) -> Callable[[dict[str, Any]], Any]:
    def build(given: dict[str, Any]) -> Any:
        for name, factory in factories.items():
            if name not in given:
                given[name] = factory()
        try:
            return cls(**given)
        except TypeError as error:  # The validators of attrs raise this.
            raise ValueError(str(error)) from error

    return build


def union(decoders: Sequence[Decode], exact: set[type], nodes: Callable[[], list[Node]]) -> Decode:
    """The first member that fits decodes. A value of an ``exact`` type stays, so ``float | int`` keeps an int."""
    members = functools.cache(lambda: list(zip(nodes(), decoders, strict=True)))

    def decode(value: Any, run: Decoding) -> Any:
        if type(value) in exact:
            return value
        errors = []
        for node, decode_member in members():
            if not node.check(value, run):
                try:
                    return decode_member(value, run)
                except ValueError as error:
                    errors.append(located(error))
                    if run.decoded is None:
                        run.decoded = {}
        deepest = max(errors, key=lambda error: len(error.path), default=ValueError("it fits no member of the union"))
        if len(errors) > 1 and not any(error.path for error in errors):
            raise ValueError("; ".join(dict.fromkeys(map(str, errors))))
        raise deepest

    return decode
