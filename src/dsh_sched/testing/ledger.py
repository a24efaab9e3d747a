"""A log sink that checks the log."""

import collections
from collections.abc import Callable, Iterable
from typing import Any

from ..log import Event
from .rules import Breaches
from .trace import CallTrace, code_of

_STARTS = ("tool/call", "tool/ptc-dispatch-start")
_ANSWERS = ("tool/result", "tool/ptc-dispatch")


class Ledger:
    """``step`` is called after each event is stored."""

    def __init__(self, step: Callable[[str], None]) -> None:
        self._step = step
        self._events: list[Event] = []
        self._open: collections.Counter[str] = collections.Counter()
        self._unannounced: list[CallTrace] = []

    def append(self, event: Event, /) -> None:
        self._events.append(event)
        if event["type"] in (*_STARTS, *_ANSWERS):
            self._open[_id(event["data"])] += 1 if event["type"] in _STARTS else -1
        self._step(f"as {event['type']} was logged")

    def on_body(self, call: CallTrace) -> None:
        if self._open[call.call_id] < 1:
            self._unannounced.append(call)

    def breaches(self, calls: Iterable[CallTrace]) -> Breaches:
        for call in self._unannounced:
            yield "log written ahead", f"the body of {call} started before the log had the call"
        for problem in self._imbalances(calls):
            yield "balanced log", problem

    def _imbalances(self, calls: Iterable[CallTrace]) -> Iterable[str]:
        if [event["seq"] for event in self._events] != list(range(1, len(self._events) + 1)):
            yield "its events are not numbered in sequence"
        lives: dict[str, list[str]] = collections.defaultdict(list)
        names: dict[str, str] = {}
        logged: collections.Counter[tuple[str, bool, str | None]] = collections.Counter()
        for event in self._events:
            kind, data = event["type"], event["data"]
            if kind.startswith("pending/"):  # These tell of a run's items, and are no step of a call.
                continue
            for entry in data["calls"] if kind == "tool/requested" else [data] if "uid" in data else []:
                lives[entry["uid"]].append(kind)
                names[entry["uid"]] = f"{entry['name']} ({_id(entry)})"
            if kind in _ANSWERS:
                logged[_id(data), data["isError"], data.get("error", {}).get("code")] += 1
        for uid, life in lives.items():
            if life not in _SOUND_LIVES:
                yield f"{names[uid]} has the events {', '.join(life)}"
        for call in calls:
            for result in call.results:
                key = (call.call_id, result.is_error, code_of(result))
                logged[key] -= 1
                if logged[key] < 0:
                    yield f"it lacks the result that {call} committed"


_SOUND_LIVES = [
    life
    for approval in ([], ["approval/asked", "approval/decided"])
    for life in (
        ["tool/requested", "tool/call", *approval, "tool/result"],
        ["tool/ptc-dispatch-start", *approval, "tool/ptc-dispatch"],
    )
]


def _id(data: dict[str, Any]) -> str:
    call_id: str = data.get("subCallId") or data["callId"]
    return call_id
