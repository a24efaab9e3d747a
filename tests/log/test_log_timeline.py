"""``dsh-sched log trace``: what the timeline says."""

import json
import re

import pytest
import trio

from dsh_sched import AbortSignal, ToolRunContext, tool
from dsh_sched.cli import main
from dsh_sched.log import FileLog, read_log, repair_log
from log.log_kit import VERSION_1, call, crash_after, open_agent, outcomes, run

NESTED = call("b", "compose", calls=[{"id": "n", "name": "echo", "arguments": {"seconds": 2}}])


def trace(path, suffix):
    output = path.with_suffix(suffix)
    assert main(["log", "trace", str(path), "-o", str(output)]) == 0
    return output


def page_data(path):
    return json.loads(re.search(r'application/json">(.*?)</script>', trace(path, ".html").read_text())[1])


def phases(path):
    """For each call, the phases that took time, in seconds."""
    seconds = {
        row["id"]: [(kind, round(start / 1000, 3), round(end / 1000, 3)) for kind, start, end in row["phases"]]
        for row in page_data(path)["calls"]
    }
    return {name: [phase for phase in spans if phase[2] > phase[1]] for name, spans in seconds.items()}


def test_each_call_shows_its_time_queued_in_policy_in_approval_running_and_waiting_to_commit(path):
    gated = call("gated", "gated", answer="allowed-once")
    run(path, [call("slow", seconds=9), gated, call("denied"), call("barrier", "alone", seconds=1), call("last")])
    assert phases(path) == {
        "slow": [("running", 0, 9)],
        "gated": [("approval", 0, 2), ("running", 2, 3), ("commit", 3, 9)],
        "denied": [("queued", 0, 2), ("policy", 2, 5), ("commit", 5, 9)],
        "barrier": [("queued", 0, 9), ("running", 9, 10)],
        "last": [("queued", 0, 10)],
    }
    assert [row["id"] for row in page_data(path)["calls"] if row["mode"] == "exclusive"] == ["barrier"]


def test_rows_follow_submission_with_sub_calls_under_their_parent_and_name_whom_they_waited_for(path):
    edits = [{"id": f"e{n}", "name": "edit", "arguments": {"name": name}} for n, name in enumerate("xxy", 1)]
    run(path, [call("a", "compose", calls=edits), NESTED])
    rows = page_data(path)["calls"]
    assert [(row["id"], row["depth"], row["waitedFor"]) for row in rows] == [
        ("a", 0, None),
        ("e1", 1, None),
        ("e2", 1, 1),
        ("e3", 1, None),
        ("b", 0, None),
        ("n", 1, None),
    ]


def test_idle_time_between_batches_takes_no_room(path):
    run(path, [call("a", seconds=1)], [call("b", seconds=2)])
    assert phases(path) == {"a": [("running", 0, 1)], "b": [("running", 1, 3)]}


async def test_agents_that_run_side_by_side_get_a_group_each_with_its_own_abort(path, autojump_clock):
    async def stream(agent, signal):
        async with agent.open_batch(signal=signal) as batch:
            for number in range(2):
                batch.submit(call(f"{agent.name}{number}", seconds=5))
                await trio.sleep(1)

    async with open_agent(path) as root, trio.open_nursery() as nursery:
        nursery.start_soon(stream, root.agent("x"), None)
        await trio.sleep(0.5)
        nursery.start_soon(stream, root.agent("y"), signal := AbortSignal())
        await trio.sleep(2.5)
        signal.abort()
    data = page_data(path)
    assert [(row["id"], row["batch"], row["status"]) for row in data["calls"]] == [
        ("x0", 0, "ok"),
        ("x1", 0, "ok"),
        ("y0", 1, "ABORTED"),
        ("y1", 1, "ABORTED"),
    ]
    assert [(batch["agent"], batch["abort"]) for batch in data["batches"]] == [
        ("main/x", None),
        ("main/y", pytest.approx(3000, abs=0.01)),
    ]


async def test_a_sub_call_whose_parent_is_in_another_log_stands_alone(path):
    @tool
    async def delegate(ctx: ToolRunContext) -> None:
        """Hand a call to an agent with a log of its own."""
        await ctx.scope.agent("helper", log=path).execute(call("orphan"), parent=ctx.token)

    async with open_agent([]) as agent:
        agent.register(delegate)
        await agent.execute(call("a", "delegate"))
    assert [(row["id"], row["depth"], row["status"]) for row in page_data(path)["calls"]] == [("orphan", 0, "ok")]


def test_a_crash_is_drawn_the_same_before_repair_after_it_and_once_the_log_has_gone_on(path):
    slow = call("b", "compose", calls=[{"id": "n", "name": "echo", "arguments": {"seconds": 9}}])
    run(path, [slow, call("g", "gated", answer="rejected"), call("c", "alone")])
    crash_after(path, "approval/decided", "g")
    drawn = {"b": [("unknown", 0, 2)], "n": [("unknown", 0, 2)], "g": [("approval", 0, 2)], "c": [("queued", 0, 2)]}
    assert phases(path) == drawn
    assert {row["status"] for row in page_data(path)["calls"]} == {"no result"}
    repair_log(path)
    assert phases(path) == drawn
    assert [row["status"] for row in page_data(path)["calls"]] == ["TOOL_OUTCOME_UNKNOWN"] * 2 + [
        "TOOL_NOT_STARTED"
    ] * 2
    run(path, [call("later")])
    assert phases(path) == {**drawn, "later": []}


@pytest.mark.slow
def test_a_log_cut_after_any_line_is_drawn_with_a_row_for_each_call_so_far(path):
    lines = VERSION_1.read_bytes().splitlines(keepends=True)
    for count in range(len(lines) + 1):
        path.write_bytes(b"".join(lines[:count]))
        rows = page_data(path)["calls"]
        events = json.loads(trace(path, ".json").read_text())["traceEvents"]
        repair_log(path)
        assert sorted(row["id"] for row in rows) == sorted(call_id for call_id, _ in outcomes(read_log(path)))
        assert sum(event.get("cat") in ("call", "barrier") for event in events) == len(rows)


def test_the_chrome_trace_has_a_slice_for_each_call_and_phase_and_a_flow_for_each_wait(path):
    run(path, [call("a", "edit", name="x"), call("b", "edit", name="x"), call("c", "alone", seconds=1)])
    events = json.loads(trace(path, ".json").read_text())["traceEvents"]

    def of(ph, *keys):
        return [tuple(round(e[k] / 1e6) if k in ("ts", "dur") else e[k] for k in keys) for e in events if e["ph"] == ph]

    assert of("X", "tid", "cat", "name", "ts", "dur") == [
        (1, "call", "edit", 0, 1),
        (1, "phase", "running", 0, 1),
        (2, "call", "edit", 0, 2),
        (2, "phase", "queued", 0, 1),
        (2, "phase", "running", 1, 1),
        (3, "barrier", "alone", 0, 3),
        (3, "phase", "queued", 0, 2),
        (3, "phase", "running", 2, 1),
    ]
    assert (of("s", "id", "tid", "ts"), of("f", "id", "tid", "ts")) == ([(2, 1, 1)], [(2, 2, 1)])
    names = [args["name"] for name, args in of("M", "name", "args") if name.endswith("_name")]
    assert names == ["batch 1, agent main", "edit a", "edit b", "alone c"]


def test_long_text_is_cut_with_a_note(path):
    run(path, [call("a", text="x" * 5_000)])
    assert page_data(path)["calls"][0]["text"] == "x" * 2_000 + "… [3,000 more characters]"


def test_the_timeline_and_repair_agree_on_which_open_calls_may_have_had_effects(path):
    lines = VERSION_1.read_bytes().splitlines(keepends=True)
    states = set()
    for count in range(len(lines)):
        path.write_bytes(b"".join(lines[:count]))
        rows = [row for row in page_data(path)["calls"] if "state" in row]
        expected = [
            (row["id"], "TOOL_OUTCOME_UNKNOWN" if row["state"] == "started" else "TOOL_NOT_STARTED") for row in rows
        ]
        assert sorted(expected) == sorted(outcomes(repair_log(path).answered))
        assert not any(row["failed"] for row in rows)
        states |= {row["state"] for row in rows}
    assert states == {"not started", "in approval", "refused", "started"}


def test_a_rotated_log_is_drawn_as_one_and_each_of_its_files_by_itself(path):
    run(events := [], [NESTED, call("g", "gated", answer="allowed-once"), call("c", "alone", seconds=1)])
    with FileLog(path, max_bytes=1_000) as rotated, FileLog(plain := path.with_name("plain")) as log:
        for event in events:
            rotated.append(event)
            log.append(event)
    assert page_data(path)["calls"] == page_data(plain)["calls"]
    assert {row["state"] for row in page_data(path.with_name("calls.jsonl.1"))["calls"]} == {"continued"}
    for part in path.parent.glob("calls.jsonl.*"):
        if part.suffix != ".html":
            part.unlink()
    assert [(row["id"], row["status"]) for row in page_data(path)["calls"]][-1] == ("c", "ok")
