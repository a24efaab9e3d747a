"""The work that every contender is given."""

import json

import anyio

GROUPING = """\
rows = [{"id": i, "group": f"g{i * 7919 % 1000}", "score": i * 104729 % 10007} for i in range(200_000)]
groups = {}
for row in rows:
    groups.setdefault(row["group"], []).append(row)
best = []
for name, members in groups.items():
    members.sort(key=lambda row: (-row["score"], row["id"]))
    best.append([name, members[0]["id"], sum(row["score"] for row in members)])
best.sort(key=lambda entry: (-entry[2], entry[0]))
answer = best[:3]
"""

# The statements, then the expression that is the answer. ``{tools}`` is how a contender names its tools.
PROGRAMS = {
    "one": ("", "1"),
    "sequence": ("total = 0\nfor i in range(1000):\n    total += await {tools}add(a=i, b=1)\n", "total"),
    "short sequence": ("total = 0\nfor i in range(200):\n    total += await {tools}add(a=i, b=1)\n", "total"),
    "gathered": ("import asyncio\n", "sum(await asyncio.gather(*[{tools}add(a=i, b=1) for i in range(1000)]))"),
    "rows": ("table = await {tools}rows()\n", "[len(table), table[-1]]"),
    "grouping": (GROUPING, "answer"),
}

_TABLE = [{"id": i, "name": f"row {i:040}", "score": i / 2, "kept": True, "tag": "abc"} for i in range(100_000)]


def source(program, *, tools="", ending=""):
    statements, answer = PROGRAMS[program]
    return f"{statements}{ending}{answer}".replace("{tools}", tools)


async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def rows() -> list[dict]:
    """A table of 100,000 rows, 10 MB as JSON."""
    return _TABLE


# A streamed turn: the model takes this long to write each call, and each tool takes as long as is listed.
SECONDS_PER_CALL = 0.15
LOOK_UPS = [0.6, 0.2, 0.4, 0.1]


async def look_up(seconds: float) -> float:
    """Read something from a slow service."""
    await anyio.sleep(seconds)
    return seconds


async def streamed_calls():
    """The index of each call, with first its name and then its arguments, as a model would stream them."""
    for index, seconds in enumerate(LOOK_UPS):
        yield index, "look_up", ""
        await anyio.sleep(SECONDS_PER_CALL)
        yield index, None, json.dumps({"seconds": seconds})
