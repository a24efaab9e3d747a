"""Counts, times and sizes of logged calls, by tool and by agent."""

import array
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from rich.cells import cell_len

from ..escaping import one_line
from .calls import LoggedCall, walk
from .words import duration

_HEADINGS = ("Calls", "Failed", "Suspended", "Open", "Running", "Median", "p95", "Max", "Characters shown")


class _Tally:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._errors: Counter[str] = Counter()
        self._waited = {"queued": 0.0, "approval": 0.0, "suspended": 0.0}
        self._running = array.array("d")

    def add(self, call: LoggedCall) -> None:
        characters = 0 if call.result is None or call.suspended or call.repaired else len(call.result.text)
        self._counts.update(
            calls=1,
            sub_calls=call.is_sub_call,
            failures=call.failed,
            suspended=call.suspended,
            open=call.result is None,
            characters=characters,
            characters_shown=0 if call.is_sub_call else characters,
        )
        if call.failed:
            self._errors[call.status] += 1
        for kind, seconds in call.seconds().items():
            if kind == "running":
                self._running.append(seconds)
            elif kind in self._waited:
                self._waited[kind] += seconds

    def to_json(self) -> dict[str, Any]:
        running = sorted(self._running)
        seconds = {
            "running": math.fsum(running),
            "median": _percentile(running, 50),
            "p95": _percentile(running, 95),
            "max": _percentile(running, 100),
            **self._waited,
        }
        names = ("calls", "sub_calls", "failures", "suspended", "open", "characters", "characters_shown")
        return {
            **{name: int(self._counts[name]) for name in names},
            "errors": dict(self._errors.most_common()),
            "seconds": {name: None if value is None else round(value, 6) for name, value in seconds.items()},
        }


def statistics(calls: Iterable[LoggedCall]) -> dict[str, Any]:
    """The figures as JSON. Tools and agents come in order of their number of calls."""
    total = _Tally()
    tools: dict[str | None, _Tally] = defaultdict(_Tally)
    agents: dict[str | None, _Tally] = defaultdict(_Tally)
    for root in calls:
        for call, _ in walk([root]):
            for tally in (total, tools[call.name], agents[call.batch.agent_label]):
                tally.add(call)
    return {"total": total.to_json(), "tools": _ranked(tools), "agents": _ranked(agents)}


def statistics_text(figures: dict[str, Any]) -> Iterator[str]:
    rows = [
        ("Tool", *_HEADINGS),
        *map(_row, figures["tools"]),
        (),
        ("Agent", *_HEADINGS),
        *map(_row, figures["agents"]),
        (),
        _row({"name": "All", **figures["total"]}),
    ]
    widths = [max(map(cell_len, column)) for column in zip(*filter(None, rows), strict=True)]
    for row in rows:
        cells = [cell.rjust(width) for cell, width in zip(row, widths, strict=False)]
        if row:
            cells[0] = row[0] + " " * (widths[0] - cell_len(row[0]))
        yield "  ".join(cells)
    errors = [f"{count:,} {one_line(code, 40)}" for code, count in figures["total"]["errors"].items()]
    if errors:
        yield f"\nFailures: {', '.join(errors)}"


def _percentile(ordered: list[float], percent: int) -> float | None:
    """By nearest rank, so it is a time that some call took."""
    return ordered[math.ceil(len(ordered) * percent / 100) - 1] if ordered else None


def _ranked(tallies: dict[str | None, _Tally]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [{"name": name, **tally.to_json()} for name, tally in tallies.items()]
    return sorted(rows, key=lambda row: (-row["calls"], row["name"] or ""))


def _row(figures: dict[str, Any]) -> tuple[str, ...]:
    times = (figures["seconds"][name] for name in ("running", "median", "p95", "max"))
    return (
        "(root scope)" if figures["name"] is None else one_line(figures["name"], 40),
        *(f"{figures[name]:,}" for name in ("calls", "failures", "suspended", "open")),
        *("-" if seconds is None else duration(seconds) for seconds in times),
        f"{figures['characters_shown']:,}",
    )
