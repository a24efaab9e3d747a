"""How long one agent's large or awkward input makes another agent wait.

    python -m benchmarks.stalls [--loop trio|asyncio] [--log] [WORD ...]

While the input goes through one agent, another makes a tiny call every millisecond. The wait is the CPU time that
the process spends from the end of one tiny call to the end of the next, so load from other processes does not count.
Each input runs in a process of its own. Words choose inputs by name.
"""

import argparse
import dataclasses
import gc
import pathlib
import subprocess
import sys
import tempfile
import time
from datetime import date
from typing import Annotated, Any, Literal

import anyio
import pydantic

from dsh_sched import Claims, FullSchema, ToolCall, ToolDefinition, ToolOutputDefinition, aio, open_runtime, tool


@dataclasses.dataclass
class Eq:
    value: int
    op: Literal["eq"]


@dataclasses.dataclass
class And:
    terms: "list[Eq | And | Or]"
    op: Literal["and"]


@dataclasses.dataclass
class Or:
    terms: "list[Eq | And | Or]"
    op: Literal["or"]


@dataclasses.dataclass
class Row:
    id: int
    day: date
    note: str | None


class RowModel(pydantic.BaseModel):
    id: int
    day: date
    note: str | None


class Table(pydantic.BaseModel):
    rows: list[RowModel]


def nested(depth, leaf):
    for _ in range(depth):
        leaf = {"terms": [leaf], "op": "or"}
    return leaf


def rows():
    return [{"id": number, "day": "2024-01-02", "note": "café"} for number in range(210_000)]


def taking(annotation, value):
    async def subject(x) -> None: ...

    subject.__annotations__["x"] = annotation
    return tool(subject, claims=lambda arguments: Claims(writes=["x"])), ToolCall("c", "subject", {"x": value})


def taking_raw(schema, value):
    async def body(arguments, context): ...

    parameters = FullSchema({"properties": {"x": schema}})
    definition = ToolDefinition("subject", "", parameters, ToolOutputDefinition({}), body)
    return definition, ToolCall("c", "subject", {"x": value})


def giving(annotation, value):
    async def subject():
        return value

    subject.__annotations__["return"] = annotation
    return tool(subject), ToolCall("c", "subject")


def program(definition, code):
    return definition, ToolCall("c", "run_code", {"code": code, "description": "Measure"})


UNIQUE = {"uniqueItems": True, "items": {"properties": {"day": {"pattern": "^2"}}}}
SLOW = Annotated[str, pydantic.Field(pattern=r"^(a|a)*(?=b)b\1$")]
INPUTS = {
    "union, 62 deep, one wrong leaf": lambda: taking(Eq | And | Or, nested(62, {"value": "1", "op": "eq"})),
    "union, 62 deep, tag last": lambda: taking(Eq | And | Or, nested(62, {"value": 1, "op": "eq"})),
    "200,000 ints and one None": lambda: taking(list[int], [*range(200_000), None]),
    "1,000 unique objects and a pattern": lambda: taking_raw(UNIQUE, rows()[:1_000]),
    "a pattern that backtracks without end": lambda: taking(SLOW, "a" * 40 + "cb"),
    "10 MB in: one string": lambda: taking(str, "é" * 5_000_000),
    "10 MB in: 5,000,000 ints": lambda: taking(list[int], [1] * 5_000_000),
    "10 MB in: 2,500,000 lists": lambda: taking(Any, [[1]] * 2_500_000),
    "10 MB in: 900,000 keys": lambda: taking(dict[str, int], dict.fromkeys(map(str, range(900_000)), 1)),
    "10 MB in: ints of 4,000 digits": lambda: taking(list[int], [10**3_999] * 2_500),
    "10 MB in: unique objects": lambda: taking_raw(UNIQUE, rows()),
    "10 MB in: dataclasses": lambda: taking(list[Row], rows()),
    "10 MB in: one pydantic model": lambda: taking(Table, {"rows": rows()}),
    "10 MB in: recursive unions": lambda: taking(list[Eq | And | Or], [nested(20, {"value": 1, "op": "eq"})] * 22_000),
    "10 MB out: one string": lambda: giving(str, "é" * 5_000_000),
    "10 MB out: 2,500,000 lists": lambda: giving(list[list[int]], [[1]] * 2_500_000),
    "10 MB out: dataclasses": lambda: giving(list[Row], [Row(1, date(2024, 1, 2), "café")] * 220_000),
    "10 MB out: one pydantic model": lambda: giving(Table, Table(rows=rows())),
    "program sends 3,000,000 lists": lambda: program(taking(Any, 0)[0], "await tools.subject(x=[[]] * 3_000_000)"),
    "program sends 1,300,000 ints": lambda: program(
        taking(list[int], 0)[0], "await tools.subject(x=list(range(1_300_000)))"
    ),
    "program gets 10 MB": lambda: program(giving(Any, [rows(), 2**70])[0], "return len(await tools.subject())"),
}


@tool
async def ping() -> None: ...


async def measure(opener, name, log):
    definition, call = INPUTS[name]()
    gc.collect()  # Building the input must leave no collection due.
    longest = 0.0

    async def keep_calling(agent):
        nonlocal longest
        last = time.process_time()
        while True:
            await anyio.sleep(0.001)
            await agent.execute(ToolCall("p", "ping"))
            now = time.process_time()
            longest, last = max(longest, now - last), now

    async with opener(mode="both", log=log) as runtime, anyio.create_task_group() as tasks:
        runtime.register(ping)
        runtime.register(definition)
        await runtime.run_batch([ToolCall("p", "ping"), program(None, "pass")[1]])  # Imports, and the sandbox.
        tasks.start_soon(keep_calling, runtime.agent("other"))
        await anyio.sleep(0.01)
        start = time.process_time()
        result = await runtime.execute(call)
        spent = time.process_time() - start
        outcome = result.error.info.code if result.is_error else "ok"
        del result
        await anyio.sleep(0.05)
        gc.collect(1)  # A call is a cycle, and freeing what it held is part of its cost.
        await anyio.sleep(0.05)
        tasks.cancel_scope.cancel()
    print(f"{name:40} wait {longest * 1000:4.0f} ms   in all {spent:6.2f} s   {outcome}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--loop", choices=["trio", "asyncio"], default="asyncio")
    parser.add_argument("--log", action="store_true", help="with a file log")
    parser.add_argument("words", nargs="*")
    options = parser.parse_args()
    names = [name for name in INPUTS if not options.words or any(word in name for word in options.words)]
    if len(names) == 1:
        with tempfile.TemporaryDirectory() as folder:
            log = pathlib.Path(folder, "log.jsonl") if options.log else None
            opener = open_runtime if options.loop == "trio" else aio.open_runtime
            return anyio.run(measure, opener, names[0], log, backend=options.loop)
    for name in names:
        flags = ["--loop", options.loop, *["--log"] * options.log]
        subprocess.run([sys.executable, "-m", "benchmarks.stalls", *flags, name], check=True)


if __name__ == "__main__":
    main()
