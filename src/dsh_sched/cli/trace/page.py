"""The timeline as one HTML file. A log's text reaches the page only as JSON, which the script shows as text."""

import base64
import bisect
import hashlib
import importlib.resources
import json
import os
import string
from collections.abc import Iterable, Sequence
from typing import Any

from ..escaping import escape, one_line
from .calls import LoggedBatch, LoggedCall, Question, walk
from .previews import previews
from .words import story


def timeline_page(calls: Sequence[LoggedCall], title: str) -> str:
    folder = importlib.resources.files(__package__)
    html, style, script = ((folder / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js"))
    data = json.dumps({"title": one_line(title), **_timeline(calls)}, separators=(",", ":"))
    return string.Template(html).substitute(
        style=style,
        style_hash=_digest(style),
        script=script,
        script_hash=_digest(script),
        data=data.replace("<", "\\u003c"),
    )


class _BusyClock:
    """Milliseconds during which a process had some call, so that a wait for the model or a person takes no room."""

    def __init__(self, calls: Iterable[LoggedCall]) -> None:
        self._starts: list[float] = []
        self._ends: list[float] = []
        self._elapsed: list[float] = []
        for start, end in sorted(span for call in calls for span in call.spans):
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
            else:
                self._elapsed.append(self._elapsed[-1] + self._ends[-1] - self._starts[-1] if self._ends else 0.0)
                self._starts.append(start)
                self._ends.append(end)

    def __call__(self, time: float) -> float:
        stretch = max(bisect.bisect_right(self._starts, time) - 1, 0)
        return round((self._elapsed[stretch] + min(time, self._ends[stretch]) - self._starts[stretch]) * 1000, 3)


def _timeline(calls: Sequence[LoggedCall]) -> dict[str, Any]:
    # Batches that ran side by side are drawn one below the other.
    groups: dict[LoggedBatch, list[LoggedCall]] = {}
    for call in sorted(calls, key=lambda call: call.order):
        groups.setdefault(call.batch, []).append(call)
    rows = [row for group in groups.values() for row in walk(group)]
    clock = _BusyClock(call for call, _ in rows)
    row_numbers = {uid: number for number, (call, _) in enumerate(rows) for uid in (call.uid, *call.later_uids)}
    has_many_files = len({file for call, _ in rows for file in call.files}) > 1
    batch_numbers: dict[LoggedBatch, int] = {}
    batches: list[dict[str, Any]] = []
    drawn: list[dict[str, Any]] = []
    for call, depth in rows:
        batch = call.batch
        if batch not in batch_numbers:
            batch_numbers[batch] = len(batches)
            aborted_at = None if batch.aborted_at is None else clock(batch.aborted_at)
            batches.append(
                {
                    "agent": batch.agent_label and one_line(batch.agent_label, 400),
                    "time": call.start,
                    "abort": aborted_at,
                    "run": batch.run_id and one_line(batch.run_id),
                    "resumptions": batch.resumptions + batch.resumed,
                }
            )
        arguments, code, text = previews(call)
        texts = {
            "id": call.call_id,
            "name": call.name,
            "status": call.status,
            "state": call.open_state,
            "mode": call.mode,
            "approval": call.approval,
            "reason": call.reason,
            "arguments": arguments,
            "code": code,
            "text": text,
            "files": ", ".join(os.path.basename(file) for file in call.files) if has_many_files else None,
        }
        drawn.append(
            {
                **{name: escape(value) for name, value in texts.items() if value},
                "failed": call.failed,
                "suspended": call.suspended,
                "inDoubt": call.is_in_doubt,
                "questions": [_drawn_question(question, call) for question in call.questions],
                "seconds": {kind: round(seconds, 6) for kind, seconds in call.seconds().items()},
                "times": (call.start, call.end),
                "depth": depth,
                "batch": batch_numbers[batch],
                "waitedFor": row_numbers.get(call.waited_for or ""),
                "phases": [(phase.kind, clock(phase.start), clock(phase.end)) for phase in call.phases],
            }
        )
    return {"batches": batches, "calls": drawn}


def _drawn_question(question: Question, call: LoggedCall) -> dict[str, Any]:
    return {
        "story": story(question, call),
        "by": question.by and one_line(question.by),
        "id": question.pending_id and one_line(question.pending_id),
        "reason": question.reason and one_line(question.reason, 2_000),
        "askedAt": question.asked_at,
        "answeredAt": question.pending_id and question.answered_at,
        "expiresAt": None if question.answer else question.expires_at,
    }


def _digest(source: str) -> str:
    return base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
