"""The timeline in Chrome's trace event format: a process for each batch, and a thread for each call."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from .calls import LoggedBatch, LoggedCall, walk
from .previews import previews
from .words import story_with_author


def chrome_trace(calls: Sequence[LoggedCall]) -> str:
    events = ",\n".join(json.dumps(event, separators=(",", ":")) for event in _events(calls))
    return f'{{"displayTimeUnit":"ms","traceEvents":[\n{events}\n]}}\n'


def _events(calls: Sequence[LoggedCall]) -> Iterator[dict[str, Any]]:
    rows = list(walk(calls))
    origin = min((call.start for call, _ in rows), default=0.0)
    processes: dict[LoggedBatch, int] = {}
    places: dict[str, tuple[dict[str, int], LoggedCall]] = {}
    marked: set[LoggedBatch] = set()

    def tick(time: float) -> int:
        return round((time - origin) * 1e6)

    def span(name: str, category: str, start: float, end: float) -> dict[str, Any]:
        return {"ph": "X", "name": name, "cat": category, "ts": tick(start), "dur": tick(end) - tick(start)}

    for tid, (call, depth) in enumerate(rows, 1):
        batch = call.batch
        if depth == 0:
            if batch not in processes:
                pid = processes[batch] = len(processes) + 1
                title = f"batch {pid}" if batch.agent is None else f"batch {pid}, agent {batch.agent_label}"
                yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": title}}
            pid = processes[batch]
        place = {"pid": pid, "tid": tid}
        yield {"ph": "M", "name": "thread_name", **place, "args": {"name": f"{'↳ ' * depth}{call.name} {call.call_id}"}}
        yield {"ph": "M", "name": "thread_sort_index", **place, "args": {"sort_index": tid}}
        category = "barrier" if call.mode == "exclusive" else "call"
        yield span(call.name, category, call.start, call.end) | place | {"args": _facts(call)}
        for phase in call.phases:
            if tick(phase.end) > tick(phase.start):
                yield span(phase.kind, "phase", phase.start, phase.end) | place
        if batch.aborted_at is not None and batch not in marked:
            marked.add(batch)
            yield {"ph": "i", "name": "abort", "s": "t" if depth else "p", "ts": tick(batch.aborted_at), **place}
        places |= dict.fromkeys([call.uid, *call.later_uids], (place, call))
        if call.waited_for in places:
            source, blocker = places[call.waited_for]
            flow = {"name": "waited for", "cat": "claims", "id": tid}
            admitted = next((phase.start for phase in call.phases if phase.kind == "policy"), call.end)
            yield {"ph": "s", **flow, "ts": tick(min(blocker.phases[-1].start, admitted)), **source}
            yield {"ph": "f", "bp": "e", **flow, "ts": tick(admitted), **place}


def _facts(call: LoggedCall) -> dict[str, str]:
    arguments, code, text = previews(call)
    facts = {
        "callId": call.call_id,
        "uid": call.uid,
        "status": call.status,
        "state": call.open_state,
        "agent": call.batch.agent_label,
        "runId": call.batch.run_id,
        "mode": call.mode,
        "waitedFor": call.waited_for,
        "approval": call.approval,
        "questions": "; ".join(story_with_author(question, call) for question in call.questions),
        "arguments": arguments,
        "code": code,
        "result": text,
    }
    return {name: value for name, value in facts.items() if value}
