"""Runs contenders in turns, checks that they agree, and compares their medians."""

import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
from typing import NamedTuple

from .ours import CONTENDERS as ON_EITHER_LOOP

LOOPS = ("asyncio", "trio")


class Row(NamedTuple):
    """A ``peer`` that is one of ours runs on the same loop as we do."""

    work: str
    task: int | str
    peer: str
    rounds: int
    ours: str = "plain"
    repeats: int = 1


BATCH, SMALL, IDLE = "Batch of 1,000", "Batch of 10", "`return 1` after 50 ms idle"
SEQUENCE, GATHERED, ROWS = "1,000 sub-calls in sequence", "1,000 sub-calls gathered", "10 MB result into a program"
POLICY = ", with a guard and a listener"
DURABLE, STREAM = "200 durable sub-calls in sequence", "A streamed turn of four slow calls"
MAIN = [
    Row(BATCH, 1000, "LangGraph", 11),
    Row(SMALL + POLICY, 10, "LangGraph", 41, "with policy"),
    Row(SEQUENCE, "sequence", "Monty", 11),
    Row(GATHERED, "gathered", "Monty, streaming", 11),
    Row("`return 1`, back to back in a session", "one", "Monty", 11, "in a session", 50),
    Row(IDLE, "one", "Monty", 41),
    Row("`return 1`, back to back in fresh processes", "one", "Monty", 7, repeats=50),
    Row(DURABLE + ", `read_only`", "short sequence", "LangGraph, SQLite, sync", 7, "durable, read_only"),
    Row(DURABLE, "short sequence", "LangGraph, SQLite, sync", 7, "durable"),
]
OTHERS = [
    Row(STREAM + ", `read_only`", "stream", "LangGraph", 1, "read_only"),
    Row(STREAM + ", `read_only`", "stream", "pydantic-ai", 1, "read_only"),
    Row(STREAM, "stream", "LangGraph", 1),
    Row(BATCH, 1000, "pydantic-ai", 5),
    Row("Durable batch of 10", 10, "LangGraph, SQLite, sync", 21, "durable"),
    Row(DURABLE, "short sequence", "LangGraph, SQLite", 7, "durable"),
    Row(GATHERED, "gathered", "Monty", 7),
    Row(ROWS, "rows", "Monty", 3),
    Row("Group and sort 200,000 rows", "grouping", "CPython", 5),
    Row(IDLE, "one", "CodeMode", 11),
    Row(SEQUENCE, "sequence", "CodeMode", 3),
    Row(GATHERED, "gathered", "CodeMode", 3),
    Row(BATCH, 1000, "bare tasks", 11),
    Row(BATCH + ", with a file log", 1000, "plain", 11, "with a file log"),
]


def race(rows, cores):
    """Print a table of the rows, with every process held to that many cores."""
    print("| Work | Peer | asyncio | Trio | Our ms | Their ms |\n|---|---|--:|--:|--:|--:|")
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:cores])
    try:
        with contextlib.ExitStack() as stack:

            @functools.cache
            def contender(name, loop):
                command = [sys.executable, "-m", "benchmarks.contender", name, loop]
                process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
                return stack.enter_context(process)

            for row in rows:
                ours = [contender(row.ours, loop) for loop in LOOPS]
                theirs = [contender(row.peer, loop if row.peer in ON_EITHER_LOOP else "asyncio") for loop in LOOPS]
                times = medians(row, list(dict.fromkeys(ours + theirs)))
                print(table_row(row, [times[process] for process in ours], [times[p] for p in theirs]), flush=True)
    finally:
        os.sched_setaffinity(0, allowed)


def table_row(row, ours, theirs):
    ratios = [f"{our / their:.2f}" for our, their in zip(ours, theirs, strict=True)]
    milliseconds = [
        " / ".join(f"{float(f'{seconds * 1e3:.3g}'):,g}" for seconds in dict.fromkeys(side)) for side in (ours, theirs)
    ]
    return f"| {' | '.join([row.work, row.peer, *ratios, *milliseconds])} |"


def medians(row, contenders):
    times = {process: [] for process in contenders}
    for round_ in range(-2, row.rounds):  # The first two warm up.
        answers = []
        for process in contenders[:: 1 if round_ % 2 else -1]:
            print(json.dumps([row.task, row.repeats, 0.05]), file=process.stdin, flush=True)
            seconds, answer = json.loads(process.stdout.readline())
            answers.append(answer)
            if round_ >= 0:
                times[process].append(seconds)
        if any(answer != answers[0] for answer in answers):
            raise SystemExit(f"{row.work}: the answers differ: {answers!r:.900}")
    return {process: statistics.median(times[process]) for process in contenders}
