"""Large values are worked on off the loop, and come out as small ones do. `benchmarks/stalls.py` times this."""

import dataclasses
import gc
import json
import random
import sys
import threading
from datetime import date
from typing import Annotated

import anyio
import pydantic
import pytest

from dsh_sandbox.lossless import Freezer
from dsh_sched import AbortSignal, Claims, ToolCall, tool
from dsh_sched._core.values import parsing
from dsh_sched._core.values.json import LARGE, NotJsonError, freeze, is_large, kept_texts, to_ascii, to_text
from dsh_sched._core.values.large import HostFreezer, freeze_large, keep_text, to_json_bytes, to_json_text
from loops import open_runtime

pytestmark = pytest.mark.loops
MANY = list(range(5 * LARGE))


def some_json(rng, depth=4):
    kind = rng.randrange(4 if depth else 2)
    if kind == 2:
        return [some_json(rng, depth - 1) for _ in range(rng.randrange(5))]
    if kind == 3:
        return {rng.choice(["a", "", ',"', "é"]): some_json(rng, depth - 1) for _ in range(rng.randrange(4))}
    return rng.choice([None, True, -1, 10**30, 1.5e-7, "", "],[", "},{", ',"', "\\", "é\U0001f600", "\ud800"])


def test_the_sliced_parser_reads_and_refuses_what_json_does(monkeypatch):
    monkeypatch.setattr(parsing, "_LONGEST_RUN", 24)
    rng, refused = random.Random(1), 0
    for _ in range(3_000):
        text = json.dumps(some_json(rng), separators=rng.choice([(",", ":"), (" , ", " :\n")]))
        if rng.random() < 0.5:
            place = rng.randrange(len(text))
            text = text[:place] + rng.choice(["", ",", "]", "}", '"', ":", "1"]) + text[place + rng.randrange(2) :]
        try:
            expected = freeze(json.loads(text))
        except ValueError:
            refused += 1
            with pytest.raises(ValueError):
                parsing.parse_frozen(text, Freezer())
        else:
            assert repr(parsing.parse_frozen(text, Freezer())) == repr(expected), text
    assert refused > 500


def test_the_sliced_encoder_writes_what_the_plain_one_does():
    rng = random.Random(2)
    rows = [some_json(rng) for _ in range(4_000)]
    value = freeze({"first": 1, "rows": [0, rows, {"é": rows}], "text": 'é"\ud800' * 500_000, "last": []})
    assert is_large(value["rows"][1])
    assert json.loads(to_json_text(value)) == json.loads(to_text(value))
    assert json.loads(to_json_bytes(value).decode("ascii")) == json.loads(to_ascii(value))


class Name(str):
    pass


class RowByRow(HostFreezer):
    freeze_in_bulk = Freezer.freeze_in_bulk


@pytest.mark.parametrize(
    "odd",
    [
        {},
        {"b": "swapped", "a": 1},
        {"a": None, "b": 2.5, "c": True},
        {"a": 2**64, "b": [{"c": ()}]},
        {"a": 10**4300, "b": ""},
        {"a": 1, "b": float("nan")},
        {"a": 1, "b": Name("x")},
        {"a": 1, "b": date.min},
        {"a": 1, Name("b"): ""},
        {"a": 1, 2: ""},
        ["a", "b"],
    ],
    ids=lambda odd: "",
)
@pytest.mark.parametrize("place", [0, 255, 256, 599])
def test_a_table_that_is_frozen_in_bulk_gets_the_verdict_of_its_rows_one_by_one(odd, place):
    def verdict(freezing):
        try:
            return freezing(table)
        except NotJsonError as error:
            return str(error)

    table = [{"a": number, "b": "text"} for number in range(600)]
    table[place] = odd
    frozen = verdict(freeze_large)
    assert frozen == verdict(RowByRow().freeze)
    assert isinstance(frozen, str) or all(type(row) not in (dict, list) for row in frozen)


def test_a_kept_text_goes_into_an_event_for_as_long_as_it_is_held():
    value, text = freeze({"rows": [["é"]] * 5_000}), "é" * 2_000_000
    held = [keep_text(value), keep_text(text)]
    event = {"seq": 1, "data": {"arguments": value, "content": [{"text": text}, {}], "name": "é", "none": []}}
    assert json.loads(to_ascii(event).decode("ascii")) == event
    held[0].ascii = b'"kept"'
    assert json.loads(to_ascii(event))["data"]["arguments"] == "kept"
    held.clear()
    assert id(value) not in kept_texts


@dataclasses.dataclass
class Row:
    day: date

    def __post_init__(self):
        self.thread = threading.get_ident()


async def test_an_async_function_runs_on_the_loop_and_its_large_arguments_and_value_are_converted_off_it():
    threads = {}

    class Noting(pydantic.BaseModel):
        @pydantic.computed_field
        def noted(self) -> int:
            threads["encode"] = threading.get_ident()
            return 1

    def render(arguments, value):
        threads["render"] = threading.get_ident()
        return "done"

    @tool(render=render)
    async def echo(rows: list[Row]):
        threads.update(decode=rows[-1].thread, body=threading.get_ident())
        return [iter([1]), rows, Noting()]

    rows = [{"day": "2024-01-02"}] * 5_000
    async with open_runtime() as runtime:
        runtime.register(echo)
        result = await runtime.execute(ToolCall("c", "echo", {"rows": rows}))
    assert result.value == [[1], rows, {"noted": 1}]
    assert {name for name, thread in threads.items() if thread == threading.get_ident()} == {"body", "render"}


@pytest.mark.parametrize("numbers", [MANY, [f"a{'b' * 3_000}" for _ in range(300)]], ids=["large", "slow to match"])
async def test_calls_that_are_checked_off_the_loop_still_overlap(numbers):
    started, both_started = [], anyio.Event()

    @tool(claims=lambda arguments: Claims(writes=[arguments["name"]]))
    async def keep(name: str, items: list[int | Annotated[str, pydantic.Field(pattern=r"^(\w\B|b)+$")]]) -> list:
        started.append(name)
        if name == "b":
            both_started.set()
        await both_started.wait()
        return items

    sent = [("a", numbers), ("b", []), ("c", [*numbers, None])]
    async with open_runtime() as runtime:
        runtime.register(keep)
        batch = await runtime.run_batch(ToolCall(name, "keep", {"name": name, "items": it}) for name, it in sent)
    assert sorted(started) == ["a", "b"]
    assert batch.results[0].value == json.loads(batch.results[0].text) == numbers
    assert f"arguments.items[{len(numbers)}]: None is not valid" in batch.results[2].text


async def test_a_generator_that_reuses_its_large_arguments_has_each_call_snapshotted():
    def calls():
        arguments = {"items": list(MANY)}
        for number in range(2):
            arguments["items"][-1] = number
            yield ToolCall(str(number), "last", arguments)

    async with open_runtime() as runtime:
        runtime.register(tool(lambda items: items[-1], name="last"))
        assert [result.value for result in (await runtime.run_batch(calls())).results] == [0, 1]


class Pausing(list):
    """Stops whoever copies it in a thread, until it is told to go on."""

    def __init__(self, items):
        super().__init__(items)
        self.is_reached, self.may_go_on = threading.Event(), threading.Event()

    def __iter__(self):
        self.is_reached.set()
        self.may_go_on.wait()
        return super().__iter__()


@pytest.mark.parametrize("options", [{}, {"cancellable": False}, {"timeout_ms": 50}], ids=str)
async def test_a_body_is_judged_by_its_own_end_while_its_large_value_is_checked(options):
    value, signal = Pausing(MANY), AbortSignal()

    @tool(**options)
    async def give() -> list[int]:
        return value

    async def interfere():
        await anyio.to_thread.run_sync(value.is_reached.wait)
        if "timeout_ms" in options:
            await anyio.sleep(0.06)
        else:
            signal.abort()
        value.may_go_on.set()

    async with open_runtime() as runtime, anyio.create_task_group() as tasks:
        runtime.register(give)
        tasks.start_soon(interfere)
        result = await runtime.execute(ToolCall("c", "give"), signal=signal)
    if options:
        assert result.value == MANY
    else:
        assert (result.error.info.code, "succeeded" in result.text) == ("ABORTED", True)


async def test_an_abort_while_large_arguments_are_checked_answers_every_call():
    signal = AbortSignal()
    async with open_runtime() as runtime:
        runtime.register(tool(lambda items: sys.exit("it ran"), name="never"))
        async with runtime.open_batch(signal=signal) as batch:
            for number in range(3):
                batch.submit(ToolCall(str(number), "never", {"items": MANY}))
            signal.abort()
    assert [result.error.info.code for result in batch.results] == ["ABORTED_BEFORE_DISPATCH"] * 3


async def test_the_collector_is_left_alone_while_a_body_holds_large_arguments():
    @tool
    async def hold(rows: list) -> list:
        return [gc.isenabled(), *gc.get_threshold()]

    usual = [gc.isenabled(), *gc.get_threshold()]
    call = ToolCall("c", "hold", {"rows": [[1]] * 100_000}).snapshot()
    async with open_runtime() as runtime:
        runtime.register(hold)
        assert (await runtime.execute(call)).value == usual
    assert gc.is_tracked(call.arguments["rows"][-1])


class Entry(pydantic.BaseModel, strict=True):
    day: date = pydantic.Field(alias="on")
    tags: list[int] | list[str] = []
    note: pydantic.SecretStr | None = None

    @pydantic.field_serializer("day")
    def year_only(self, day) -> int:
        return day.year


class Ledger(pydantic.BaseModel):
    entries: list[Entry]
    totals: dict[int, float | date]


async def test_one_large_model_is_converted_as_pydantic_itself_converts_it():
    sent = {
        "entries": [{"on": "2024-01-02", "tags": ["a"], "note": "s"}] * 6_000,
        "totals": {"1": 1, "2": "2024-01-02"},
    }
    expected = Ledger.model_validate_json(json.dumps(sent))

    @tool
    async def echo(ledger: Ledger):
        return ledger if ledger == expected else None

    async with open_runtime() as runtime:
        runtime.register(echo)
        result = await runtime.execute(ToolCall("c", "echo", {"ledger": sent}))
    assert result.value == expected.model_dump(mode="json", by_alias=True)
