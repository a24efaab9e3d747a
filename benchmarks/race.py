"""Runs contenders in turns, checks that they agree, and compares their medians."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
from typing import NamedTuple

US = "dsh-sched"


class Row(NamedTuple):
    work: str
    task: int | str
    peer: str
    rounds: int
    target: float | None = None
    ours: str = US
    repeats: int = 1


BATCH, SMALL, ONE = "Batch of 1,000", "Batch of 10", "`return 1` after 50 ms idle"
SEQUENCE, GATHERED, ROWS = "1,000 sub-calls in sequence", "1,000 sub-calls gathered", "10 MB result into a program"
TARGETS = [
    Row(BATCH, 1000, "LangGraph", 11, 0.14),
    Row(BATCH, 1000, "pydantic-ai", 11, 0.25),
    Row(SMALL, 10, "LangGraph", 41, 0.20),
    Row(ONE, "one", "Monty", 101, 1.5),
    Row(SEQUENCE, "sequence", "Monty", 15, 1.0),
    Row(GATHERED, "gathered", "Monty", 15, 0.6),
    Row(ROWS, "rows", "Monty", 7, 0.5),
    Row("Group and sort 200,000 rows", "grouping", "CPython", 15, 1.15),
]
OTHERS = [
    Row("`return 1`, back to back", "one", "Monty", 7, repeats=50),
    Row(SEQUENCE, "sequence", "Monty, streaming", 9),
    Row(GATHERED, "gathered", "Monty, streaming", 9),
    Row(ONE, "one", "CodeMode", 21),
    Row(SEQUENCE, "sequence", "CodeMode", 5),
    Row(GATHERED, "gathered", "CodeMode", 5),
    Row(ROWS, "rows", "CodeMode", 3),
    Row(BATCH, 1000, "bare Trio tasks", 15),
    Row(BATCH, 1000, "LangGraph", 7, ours="dsh-sched, asyncio"),
    Row(SMALL, 10, "LangGraph", 21, ours="dsh-sched, asyncio"),
    Row(ONE, "one", "Monty", 41, ours="dsh-sched, asyncio"),
    Row(SEQUENCE, "sequence", "Monty", 7, ours="dsh-sched, asyncio"),
    Row(GATHERED, "gathered", "Monty", 7, ours="dsh-sched, asyncio"),
    Row(BATCH, 1000, US, 21, 2.0, ours="dsh-sched, file log"),
    Row(GATHERED, "gathered", US, 11, 2.0, ours="dsh-sched, file log"),
]


def race(rows, cores):
    """Print a table of the rows, with every process held to that many cores."""
    print("| Work | Ours | Peer | Our ms | Their ms | Ratio | Target |\n|---|---|---|--:|--:|--:|--:|")
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:cores])
    try:
        with contextlib.ExitStack() as stack:
            processes = {}
            for row in rows:
                for name in {row.ours, row.peer} - processes.keys():
                    command = [sys.executable, "-m", "benchmarks.contender", name]
                    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
                    processes[name] = stack.enter_context(process)
                ours, theirs = medians(row, processes[row.ours], processes[row.peer])
                verdict = (
                    "" if row.target is None else f"{row.target}{'' if ours / theirs <= row.target else ' MISSED'}"
                )
                figures = f"{ours * 1e3:.2f} | {theirs * 1e3:.2f} | {ours / theirs:.2f}"
                print(f"| {row.work} | {row.ours} | {row.peer} | {figures} | {verdict} |", flush=True)
        for name, process in processes.items():
            if process.returncode:
                print(f"{name} gave its answers, and then exited with code {process.returncode}.", file=sys.stderr)
    finally:
        os.sched_setaffinity(0, allowed)


def medians(row, *contenders):
    times = {process: [] for process in contenders}
    for round_ in range(-2, row.rounds):  # The first two warm up.
        answers = []
        for process in contenders[:: 1 if round_ % 2 else -1]:
            print(json.dumps([row.task, row.repeats, 0.05]), file=process.stdin, flush=True)
            seconds, answer = json.loads(process.stdout.readline())
            answers.append(answer)
            if round_ >= 0:
                times[process].append(seconds)
        if answers[0] != answers[1]:
            raise SystemExit(f"{row.work}: the answers differ: {answers[0]!r:.300} and {answers[1]!r:.300}")
    return [statistics.median(times[process]) for process in contenders]
