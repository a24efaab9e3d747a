"""What `@tool` makes of each kind of annotation."""

# ruff: noqa: UP006, UP007, UP035, UP045

import dataclasses
import enum
import inspect
import io
import pathlib
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import (
    Annotated,
    Any,
    Dict,
    Generic,
    List,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    Optional,
    TypedDict,
    TypeVar,
    Union,
)

import attrs
import msgspec
import pydantic
import pytest
from pydantic import BaseModel, Field
from typing_extensions import TypeAliasType

from dsh_sched import FullSchema, JsonValue, assert_supported_json_schema
from schemas.schema_kit import giving, run, taking

T = TypeVar("T")
UserId = NewType("UserId", int)
Scores = TypeAliasType("Scores", dict[str, float])
Target = TypeAliasType("Target", pathlib.Path | int)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Unit(enum.StrEnum):
    KM = "km"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Ratio(enum.Enum):
    HALF = 0.5
    WHOLE = 1.0


class Filter(TypedDict):
    field: str
    since: NotRequired[date]


class Loose(TypedDict, total=False):
    limit: int


class Pair(NamedTuple):
    left: int
    right: str = "r"


@dataclasses.dataclass
class Point:
    x: int
    y: int = 0
    tags: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Circle:
    radius: float


@dataclasses.dataclass
class Drawing:
    shapes: list[Point | Circle]


@dataclasses.dataclass
class Tree:
    label: str
    children: "list[Tree]" = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Sum:
    terms: "list[Sum | Circle]"


@dataclasses.dataclass
class Box(Generic[T]):
    item: T


@dataclasses.dataclass
class Page:
    size: Annotated[int, Field(ge=1, description="Rows on a page")]
    note: Annotated[str, "Shown above the rows"] = ""


@dataclasses.dataclass
class Job:
    folder: pathlib.Path
    output: pathlib.Path | None = None
    payload: object = None


@dataclasses.dataclass
class Span:
    start: int
    end: int

    def __post_init__(self):
        if self.end < self.start:
            raise ValueError("end is before start")


@attrs.frozen
class Account:
    owner: str
    balance: int = attrs.field(default=0, validator=attrs.validators.ge(0))


class Reading(msgspec.Struct, rename="camel"):
    taken_on: date


class Address(BaseModel):
    city: str = Field(min_length=1)
    post_code: str | None = Field(default=None, alias="postCode")


class Person(BaseModel):
    name: str
    born: date | None = None
    home: Address | None = None
    friends: "list[Person]" = []

    @pydantic.field_validator("name")
    @classmethod
    def capitalised(cls, name):
        if not name.istitle():
            raise ValueError("must be capitalised")
        return name


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Envelope(BaseModel, Generic[T]):
    body: T


class Sized(BaseModel):
    width: int

    @pydantic.computed_field
    @property
    def area(self) -> int:
        return self.width**2


@pydantic.dataclasses.dataclass
class Quota:
    count: int = Field(default=1, ge=1)


@dataclasses.dataclass
class Letter:
    to: Address
    copy_to: Address | None = None


@dataclasses.dataclass
class Scaled:
    size: int
    factor: dataclasses.InitVar[int] = 1

    def __post_init__(self, factor):
        self.size *= factor


@dataclasses.dataclass
class DayBox(Box[date]):
    label: str = ""


@dataclasses.dataclass
class Seat:
    row: int = Field(3, gt=0)


class Opaque:
    def __repr__(self):
        return "Opaque()"  # Test ids must be the same in every worker.


@dataclasses.dataclass
class HoldsOpaque:
    thing: Opaque


ID = uuid.UUID(int=7)
OSLO = Address(city="Oslo")

# The annotation; pairs of JSON and what the body gets for it; JSON that is refused.
CASES = {
    "str": (str, [("a", "a"), ("1", "1"), ("\ud800", "\ud800")], [1, None]),
    "int": (int, [(1, 1), (2.0, 2), (10**30, 10**30), (1e20, 10**20)], ["1", 1.5, True]),
    "float": (float, [(1.5, 1.5), (2, 2.0)], ["1.5", True, 10**400]),
    "bool": (bool, [(True, True)], [1, "true"]),
    "any": (Any, [({"a": [1]}, {"a": [1]}), (None, None)], []),
    "object": (object, [([1], [1])], []),
    "json value": (JsonValue, [({"a": [1, None]}, {"a": [1, None]})], []),
    "new type": (UserId, [(3, 3)], ["3"]),
    "type alias": (Scores, [({"a": 1}, {"a": 1.0})], [{"a": "1"}]),
    "type alias of a union": (Target, [("a", pathlib.Path("a")), (1, 1)], [None]),
    "bare list": (list, [([1, "a"], [1, "a"])], [{}]),
    "bare dict": (dict, [({"a": {"b": []}}, {"a": {"b": []}})], [[]]),
    "list": (List[int], [([1], [1])], [["1"], 1]),
    "list of surrogates": (list[str], [(["\ud800"], ["\ud800"])], []),
    "dict": (Dict[str, list[int]], [({"a": [1]}, {"a": [1]})], [{"a": 1}]),
    "dict with int keys": (dict[int, str], [({"1": "a"}, {1: "a"})], [{"x": "a"}]),
    "dict with enum keys": (dict[Colour, int], [({"red": 1}, {Colour.RED: 1})], [{"green": 1}]),
    "sequence": (Sequence[date], [(["2024-02-29"], [date(2024, 2, 29)])], ["2024-02-29"]),
    "iterable": (Iterable[int], [([1], [1])], [["1"]]),
    "mapping": (Mapping[str, object], [({"a": 1}, {"a": 1})], [[]]),
    "set": (set[int], [([1, 2], {1, 2})], [["a"]]),
    "frozenset": (frozenset[Colour], [(["red"], frozenset({Colour.RED}))], [["green"]]),
    "fixed tuple": (tuple[int, str], [([1, "a"], (1, "a"))], [[1], ["a", 1], [1, "a", 2]]),
    "open tuple": (tuple[int, ...], [([1, 2], (1, 2))], [["a"]]),
    "optional": (Optional[int], [(None, None), (3, 3)], ["null", []]),
    "optional str": (str | None, [("null", "null"), (None, None)], [1]),
    "union": (Union[int, str], [(1, 1), ("1", "1")], [None, 1.5]),
    "int or float": (int | float, [(1, 1), (1.5, 1.5)], ["1"]),
    "bool or int": (bool | int, [(True, True), (1, 1), (1.0, 1)], ["true"]),
    "one or many": (str | list[str], [("a", "a"), (["a"], ["a"])], [[1]]),
    "two kinds of list": (list[int] | list[str], [([1], [1]), (["1"], ["1"])], [[1, "a"]]),
    "date or str": (date | str, [("2024-01-02", date(2024, 1, 2)), ("today", "today")], [1]),
    "date or none": (date | None, [(None, None)], ["null"]),
    "str or path": (str | pathlib.Path, [("a", "a")], [1]),
    "literal": (Literal["a", "b"], [("a", "a")], ["c", None]),
    "mixed literal": (Literal["auto", 0, None], [("auto", "auto"), (0, 0), (None, None)], [False, "0"]),
    "literal true": (Literal[True], [(True, True)], [False, 1]),
    "literal or int": (Literal["all"] | int, [("all", "all"), (2, 2)], ["2"]),
    "optional literal": (Optional[Literal["a", "b"]], [("a", "a"), (None, None)], ["c"]),
    "literal or str": (Literal["all"] | str, [("x", "x")], [1]),
    "enum": (Colour, [("red", Colour.RED)], ["RED", "green"]),
    "str enum": (Unit, [("km", Unit.KM)], ["mi"]),
    "int enum": (Level, [(2, Level.HIGH), (1.0, Level.LOW)], [3, True, "2"]),
    "float enum": (Ratio, [(0.5, Ratio.HALF)], [0.25]),
    "optional enum": (Colour | None, [("red", Colour.RED), (None, None)], ["green"]),
    "two enums": (Colour | Unit, [("km", Unit.KM), ("red", Colour.RED)], ["mi"]),
    "date": (date, [("2024-02-29", date(2024, 2, 29))], ["2023-02-29", "soon", 20240229]),
    "datetime": (
        datetime,
        [
            ("2024-01-02T03:04:05Z", datetime(2024, 1, 2, 3, 4, 5, tzinfo=UTC)),
            ("2024-01-02 03:04:05", datetime(2024, 1, 2, 3, 4, 5)),
        ],
        ["noon", 0, "1700000000"],
    ),
    "time": (time, [("03:04:05", time(3, 4, 5))], ["25:00:00"]),
    "timedelta": (timedelta, [("PT90S", timedelta(seconds=90))], ["a while"]),
    "uuid": (uuid.UUID, [(str(ID), ID)], ["7"]),
    "decimal": (Decimal, [("0.10", Decimal("0.10"))], ["ten"]),
    "bytes": (bytes, [("aGk=", b"hi")], ["not base64!"]),
    "path": (pathlib.Path, [("a/b", pathlib.Path("a/b"))], [1]),
    "optional path": (pathlib.Path | None, [("a", pathlib.Path("a")), (None, None)], [1]),
    "described path": (Annotated[pathlib.Path, "Where"], [("a", pathlib.Path("a"))], [1, None]),
    "typed dict": (
        Filter,
        [({"field": "a", "since": "2024-01-02"}, {"field": "a", "since": date(2024, 1, 2)})],
        [{}, {"field": "a", "snice": "2024-01-02"}],
    ),
    "two typed dicts": (Filter | Loose, [({"limit": 1}, {"limit": 1}), ({"field": "a"}, {"field": "a"})], [{"x": 1}]),
    "named tuple": (Pair, [([1, "a"], Pair(1, "a")), ([1], Pair(1))], [[], ["a"]]),
    "dataclass": (Point, [({"x": 1}, Point(1))], [{}, {"x": "1"}, {"x": 1, "z": 2}]),
    "dataclass that checks itself": (Span, [({"start": 1, "end": 2}, Span(1, 2))], [{"start": 2, "end": 1}]),
    "recursive dataclass": (
        Tree,
        [({"label": "a", "children": [{"label": "b"}]}, Tree("a", [Tree("b")]))],
        [{"label": "a", "children": [{"label": 1}]}],
    ),
    "generic dataclass": (Box[date], [({"item": "2024-01-02"}, Box(date(2024, 1, 2)))], [{"item": 1}]),
    "generic of a union": (Box[Point | Circle], [({"item": {"x": 1}}, Box(Point(1)))], [{"item": {}}]),
    "union of records": (Point | Circle, [({"radius": 2}, Circle(2.0)), ({"x": 1}, Point(1))], [{}, {"y": 1}]),
    "optional union of records": (Point | Circle | None, [(None, None), ({"x": 1}, Point(1))], [{}]),
    "list of a union": (list[Point | Circle], [([{"x": 1}, {"radius": 1}], [Point(1), Circle(1.0)])], [[{}]]),
    "union in a record": (Drawing, [({"shapes": [{"radius": 1}]}, Drawing([Circle(1.0)]))], [{"shapes": [{}]}]),
    "recursive union": (Sum, [({"terms": [{"terms": [{"radius": 1}]}]}, Sum([Sum([Circle(1.0)])]))], [{"terms": [1]}]),
    "record or dict": (Point | dict[str, str], [({"x": 1}, Point(1)), ({"x": "a"}, {"x": "a"})], [{"z": 1}]),
    "constraint in a record": (Page, [({"size": 1}, Page(1))], [{"size": 0}]),
    "paths in a record": (
        Job,
        [({"folder": "a", "output": None, "payload": [1]}, Job(pathlib.Path("a"), None, [1]))],
        [{"folder": 1}],
    ),
    "attrs": (Account, [({"owner": "a"}, Account("a"))], [{}, {"owner": "a", "balance": -1}]),
    "struct": (Reading, [({"takenOn": "2024-01-02"}, Reading(date(2024, 1, 2)))], [{"taken_on": "2024-01-02"}]),
    "model": (Address, [({"city": "Oslo", "postCode": "1"}, Address(city="Oslo", postCode="1"))], [{"city": ""}]),
    "optional model": (Optional[Address], [(None, None), ({"city": "Oslo"}, OSLO)], [{}]),
    "described model": (Annotated[Address, "Where"], [({"city": "Oslo"}, OSLO)], [{}]),
    "described optional model": (Annotated[Address | None, "Where"], [(None, None), ({"city": "Oslo"}, OSLO)], [{}]),
    "list of models": (list[Address], [([{"city": "Oslo"}], [OSLO])], [[{}]]),
    "recursive model": (
        Person,
        [
            (
                {"name": "A", "friends": [{"name": "B", "born": "2000-01-02", "home": {"city": "Oslo"}}]},
                Person(name="A", friends=[Person(name="B", born=date(2000, 1, 2), home=OSLO)]),
            )
        ],
        [{"name": "a"}, {"name": "A", "friends": [{}]}],
    ),
    "union of models": (Cat | Dog, [({"kind": "dog"}, Dog(kind="dog"))], [{"kind": "eel"}]),
    "discriminated models": (
        Annotated[Cat | Dog, Field(discriminator="kind")],
        [({"kind": "dog"}, Dog(kind="dog"))],
        [{}],
    ),
    "generic model": (
        Envelope[Address],
        [({"body": {"city": "Oslo"}}, Envelope[Address](body=OSLO))],
        [{"body": 1}],
    ),
    "root model": (pydantic.RootModel[list[int]], [([1], pydantic.RootModel[list[int]]([1]))], [["a"]]),
    "models in a record": (Letter, [({"to": {"city": "Oslo"}, "copy_to": None}, Letter(OSLO))], [{"to": {}}]),
    "pydantic dataclass": (Quota, [({"count": 2}, Quota(2)), ({}, Quota(1))], [{"count": 0}]),
    "field bounds": (Annotated[int, Field(ge=1, lt=10)], [(1, 1)], [0, 10]),
    "field text": (Annotated[str, Field(pattern="^a", max_length=2)], [("ab", "ab")], ["b", "abc"]),
    "field items": (Annotated[list[int], Field(min_length=1)], [([1], [1])], [[]]),
    "field keys": (Annotated[dict[str, int], Field(max_length=1)], [({}, {})], [{"a": 1, "b": 2}]),
    "field on an optional": (Annotated[str | None, Field(min_length=2)], [(None, None), ("ab", "ab")], ["a"]),
    "optional of a field": (Optional[Annotated[int, Field(gt=0)]], [(None, None), (1, 1)], [0]),
    "field on a new type": (Annotated[NewType("Name", str), Field(min_length=2)], [("ab", "ab")], ["a"]),
    "field on one or many": (Annotated[str | list[str], Field(min_length=1)], [("a", "a")], ["", []]),
    "field on two kinds of list": (Annotated[list[int] | list[str], Field(min_length=1)], [([1], [1])], [[]]),
    "pydantic alias": (pydantic.PositiveInt, [(1, 1)], [0]),
    "constrained str": (pydantic.constr(min_length=2), [("ab", "ab")], ["a"]),
    "constrained list": (pydantic.conlist(int, max_length=1), [([1], [1])], [[1, 2]]),
    "meta": (Annotated[int, msgspec.Meta(ge=1)], [(1, 1)], [0]),
    "meta on items": (list[Annotated[str, msgspec.Meta(pattern="^a")]], [(["a"], ["a"])], [["b"]]),
    "aware datetime": (Annotated[datetime, msgspec.Meta(tz=True)], [], ["2024-01-02T03:04:05"]),
    "init-only field": (Scaled, [({"size": 2, "factor": 3}, Scaled(6))], [{"size": 2, "factor": "3"}]),
    "child of a generic": (DayBox, [({"item": "2024-01-02"}, DayBox(date(2024, 1, 2)))], [{"item": 1}]),
    "dict with literal keys": (dict[Literal["a"], int], [({"a": 1}, {"a": 1})], [{"b": 1}]),
    "dict with date keys": (dict[date, int], [({"2024-01-02": 1}, {date(2024, 1, 2): 1})], [{"x": 1}]),
    "dict of unions": (dict[str, Point | Circle | None], [({"a": None}, {"a": None})], [{"a": {}}]),
    "list of optionals": (list[int | None], [([1.0, None], [1, None])], [["1"]]),
    "list of floats": (list[float], [([1], [1.0])], [[True]]),
    "field as a default in a record": (Seat, [({}, Seat(3))], [{"row": 0}]),
    "bounded decimal": (Annotated[Decimal | None, Field(ge=0.1)], [("0.1", Decimal("0.1"))], ["0", "NaN"]),
    "bounded date": (Annotated[date, Field(gt=date(2020, 1, 1))], [("2020-01-02", date(2020, 1, 2))], ["2020-01-01"]),
    "keys that mean the same": (dict[float, int], [({"1": 1}, {1.0: 1})], [{"1": 1, "1.0": 2}]),
    "bare set": (set, [([1], {1})], [[[1]]]),
    "unrelated note": (Annotated[int, object()], [(1, 1)], ["1"]),
}  # fmt: skip


@pytest.mark.parametrize(("annotation", "accepted", "refused"), CASES.values(), ids=CASES)
async def test_a_body_gets_its_annotated_type_or_does_not_run(annotation, accepted, refused):
    definition, seen = taking(annotation)
    for sent, expected in accepted:
        result = await run(definition, subject=sent)
        assert not result.is_error, result.text
        received = seen.pop()
        assert (received, type(received), repr(received)) == (expected, type(expected), repr(expected))
    for sent in refused:
        result = await run(definition, subject=sent)
        assert seen == []
        assert result.error.info.code == "INVALID_ARGS"
        assert "subject" in result.text


@pytest.mark.parametrize(("annotation", "accepted", "refused"), CASES.values(), ids=CASES)
async def test_a_returned_value_becomes_json_that_reads_back_as_itself(annotation, accepted, refused):
    definition, seen = taking(annotation)
    for _, value in accepted:
        result = await run(giving(annotation, value))
        assert not result.is_error, result.text
        await run(definition, subject=result.value)
        assert seen.pop() == value


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (Point, Point(1), {"x": 1, "y": 0, "tags": []}),
        (dict[int, Colour], {1: Colour.RED}, {"1": "red"}),
        (Address, Address(city="Oslo", postCode="1"), {"city": "Oslo", "postCode": "1"}),
        (Sized, Sized(width=2), {"width": 2, "area": 4}),
        (list[date], [date(2024, 1, 2)], ["2024-01-02"]),
        (Pair, Pair(1), [1, "r"]),
        (None, None, None),
    ],
)
async def test_a_returned_value_has_the_json_form_of_its_type(annotation, value, expected):
    result = await run(giving(annotation, value))
    assert (result.is_error, result.value) == (False, expected)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (int, "1"),
        (None, 1),
        (str, date(2024, 1, 2)),
        (float, float("nan")),
        (Circle, Circle(float("inf"))),
        (Point, Circle(1.0)),
        (Point, Point("one")),
        (Point, Opaque()),
        (Colour, "green"),
        (dict[str, str], {1: "a"}),
        (list[str], [date(2024, 1, 2)]),
        (dict, {1: "a", "1": "b"}),
        (dict[int | str, str], {1: "a", "1": "b"}),
        (Any, [Box({Colour.RED: 1, "red": 2})]),
        (Any, {(1, 2): "a"}),
        (Any, {"a": Opaque()}),
        (Any, {"a": float("nan")}),
    ],
    ids=repr,
)
async def test_a_returned_value_that_breaks_its_annotation_is_invalid_output(annotation, value):
    assert (await run(giving(annotation, value))).error.info.code == "INVALID_TOOL_OUTPUT"


@pytest.mark.parametrize("annotation", [Any, object, dict, Dict, dict[str, Any], dict | None, inspect.Signature.empty])
async def test_a_value_under_a_loose_annotation_is_encoded_as_if_under_a_precise_one(annotation):
    value = {
        "rows": [{"day": date(2024, 1, 2), "total": Decimal("1.50")}],
        2024: {Colour.RED: {ID}, date(2024, 1, 2): (b"hi", pathlib.Path("a")), 0.5: Level.LOW, None: 1, True: 2},
        "records": [Point(1), Account("a"), OSLO, Reading(date(2024, 1, 2)), {"a": 1}.values(), iter([1])],
    }
    assert (await run(giving(annotation, value))).value == {
        "rows": [{"day": "2024-01-02", "total": "1.50"}],
        "2024": {"red": [str(ID)], "2024-01-02": ["aGk=", "a"], "0.5": 1, "null": 1, "true": 2},
        "records": [
            {"x": 1, "y": 0, "tags": []},
            {"owner": "a", "balance": 0},
            {"city": "Oslo", "postCode": None},
            {"takenOn": "2024-01-02"},
            [1],
            [1],
        ],
    }


async def test_a_value_that_cannot_be_decoded_is_named_by_its_path():
    result = await run(taking(list[dict[str, Filter]])[0], subject=[{}, {"a": {"field": "", "since": "soon"}}])
    assert result.text.startswith("Error: invalid arguments: arguments.subject[1].a.since: ")


INEXPRESSIBLE = [
    Opaque,
    list[Opaque],
    Opaque | None,
    int | Opaque,
    Annotated[Opaque, "described"],
    HoldsOpaque,
    Callable[[int], int],
    io.BytesIO,
    complex,
    type[int],
    dict[tuple[int, int], str],
    "NoSuchName",
    Annotated[int, pydantic.AfterValidator(abs)],
]


@pytest.mark.parametrize("annotation", INEXPRESSIBLE, ids=str)
def test_a_type_without_a_json_form_fails_at_decoration_and_names_the_parameter(annotation):
    with pytest.raises(TypeError, match="parameter 'subject' of take"):
        taking(annotation)
    with pytest.raises(TypeError, match="return type of give"):
        giving(annotation, None)


@pytest.mark.parametrize("annotation", [str, int, list[float], Literal["a", "b"], Annotated[bool, "Whether"]])
def test_simple_types_stay_within_the_subset(annotation):
    parameters = taking(annotation)[0].parameters
    assert not isinstance(parameters, FullSchema)
    assert_supported_json_schema(dict(parameters))


@pytest.mark.parametrize("annotation", [int | None, Tree, Annotated[int, Field(ge=0)], dict[str, int]])
def test_a_full_schema_is_used_where_the_type_calls_for_it(annotation):
    assert isinstance(taking(annotation)[0].parameters, FullSchema)


@pytest.mark.parametrize("base", [int, int | None, Colour, Point, Address, Point | Circle, pathlib.Path, datetime])
@pytest.mark.parametrize("note", ["The note", Field(description="The note"), msgspec.Meta(description="The note")])
def test_an_annotated_description_reaches_the_model(base, note):
    assert taking(Annotated[base, note])[0].parameters["properties"]["subject"]["description"] == "The note"


def test_descriptions_of_a_record_s_fields_reach_the_model():
    text = str(taking(Page)[0].parameters)
    assert "Rows on a page" in text
    assert "Shown above the rows" in text


async def test_two_classes_of_one_name_keep_their_own_schemas():
    first = pydantic.create_model("Item", part=(pydantic.create_model("Part", a=(int, ...)), ...))
    second = pydantic.create_model("Item", part=(pydantic.create_model("Part", b=(str, ...)), ...))
    third, fourth = dataclasses.make_dataclass("Row", [("c", int)]), dataclasses.make_dataclass("Row", [("d", str)])
    definition, _ = taking(tuple[first, second, third, fourth])
    result = await run(definition, subject=[{"part": {"a": 1}}, {"part": {"b": "x"}}, {"c": 1}, {"d": "x"}])
    assert not result.is_error, result.text


async def test_what_user_code_raises_while_a_value_is_encoded_is_not_passed_off_as_ours():
    result = await run(giving(list[date], map(date.fromisoformat, ["soon"])))
    assert (result.is_error, result.error.info) == (True, None)


@pytest.mark.parametrize("annotation", [date, time, datetime, Annotated[datetime, msgspec.Meta(tz=True)], uuid.UUID])
async def test_only_a_wrong_date_or_time_is_answered_with_how_to_write_one(annotation):
    result = await run(taking(annotation)[0], subject="next Tuesday")
    assert result.error.info.code == "INVALID_ARGS"
    assert ("2024-01-31T09:00:00Z" in result.text) == (annotation is not uuid.UUID)
