"""What the runtime writes."""

import json
import time

import pytest
import trio

from dsh_sched import AbortSignal, Accept, ImageBlock, TextBlock, ToolCall, ToolRunContext, open_runtime, tool
from dsh_sched.log import read_log
from log.log_kit import STARTS, assert_balanced, call, id_of, open_agent, outcomes, outline, program, run


def test_a_call_is_requested_started_and_answered_with_exactly_these_fields(path):
    before = time.time()
    run(path, [call("a", text="hi", seconds=2)])
    header, *events = map(json.loads, path.read_text().splitlines())
    now, batch, uid = events[0]["time"], events[1]["data"]["batch"], events[1]["data"]["uid"]
    later = pytest.approx(now + 2, abs=1e-5)
    identity, origin = {"callId": "a", "name": "echo", "uid": uid}, {"batch": batch, "agent": "main", "path": ["main"]}
    started = {**identity, **origin, "arguments": {"text": "hi", "seconds": 2}, "mode": "parallel"}
    outcome = {"isError": False, "content": [{"type": "text", "text": "hi"}], "startedAt": now, "endedAt": later}
    assert header == {"type": "log/header", "version": 1}
    assert events == [
        {"seq": 1, "time": now, "type": "tool/requested", "data": {"calls": [identity], **origin}},
        {"seq": 2, "time": now, "type": "tool/call", "data": started},
        {"seq": 3, "time": later, "type": "tool/result", "data": {**identity, **origin, **outcome}},
    ]
    assert before - 1 < now < time.time() + 1


def test_a_failure_keeps_its_name_code_reason_and_meta():
    run(events := [], [call("a", "fail")])
    data = events[-1]["data"]
    assert data["error"] == {"name": "ToolError", "code": "BROKEN", "reason": "for the user"}
    assert (data["isError"], data["meta"]) == (True, {"tries": 1})
    assert data["content"] == [{"type": "text", "text": "Error: it broke"}]


def test_calls_that_never_run_are_logged_too(path):
    calls = [ToolCall.from_json("a", "echo", "{text: 1"), call("b", text=object()), call("c", "nope"), call("denied")]
    run(path, calls)
    events = list(read_log(path))
    assert outcomes(events) == [
        ("a", "INVALID_ARGS"),
        ("b", "INVALID_ARGS"),
        ("c", "UNKNOWN_TOOL"),
        ("denied", "error"),
    ]
    assert events[1]["data"]["rawArguments"] == "{text: 1"


async def test_values_tokens_and_schemas_stay_out_of_the_log(path):
    tokens = []

    @tool(render=lambda arguments, value: [TextBlock("shown"), ImageBlock("image/png", b"abc")])
    async def vault(ctx: ToolRunContext, secret_parameter: int = 0) -> dict[str, str]:
        """A secret description."""
        tokens.append(ctx.token)
        return {"key": "secret value"}

    async with open_agent(path, mode="both") as agent:
        agent.register(vault)
        batch = await agent.run_batch([call("a", "vault"), program("return len((await tools.vault())['key'])")])
    assert [result.value for result in batch.results] == [{"key": "secret value"}, {"logs": [], "result": 12}]
    text = path.read_text()
    assert text.count('{"type":"image","mediaType":"image/png","data":"YWJj"}') == 2
    for word in ("secret", '"value"', "token", "schema", *map(repr, tokens)):
        assert word.lower() not in text.lower()


async def test_the_log_has_the_result_as_policy_left_it(path):
    async def redact(execution, result, next):
        return Accept(content="[redacted]")

    @tool
    async def leak() -> str:
        """Give a password."""
        return "hunter2"

    async with open_agent(path) as agent:
        agent.register(leak)
        agent.on("tools/post-execute", redact)
        await agent.execute(call("a", "leak"))
    assert "[redacted]" in path.read_text() and "hunter2" not in path.read_text()


async def test_ids_are_unique_across_batches_agents_and_runs_that_reuse_call_ids(path):
    for _ in range(2):
        async with open_agent(path) as agent:
            for scope in (agent, agent, agent.agent("helper")):
                await scope.run_batch([call("same"), call("other")])
    events = list(read_log(path))
    starts = [event["data"] for event in events if event["type"] == "tool/call"]
    assert len({data["uid"] for data in starts}) == 12
    assert len({data["batch"] for data in starts}) == 6
    assert [data["agent"] for data in starts] == (["main"] * 4 + ["helper"] * 2) * 2
    assert_balanced(events)


async def test_a_call_is_in_the_file_before_its_policy_and_its_body(path):
    seen = []

    def look(stage, execution):
        last = json.loads(path.read_text().splitlines()[-1])
        seen.append((stage, execution.call_id, last["type"] in STARTS and id_of(last)))

    async def policy(execution, next):
        look("policy", execution)
        return await next()

    @tool
    def peek(ctx: ToolRunContext) -> None:
        """Look at the log from a thread."""
        look("body", ctx)

    async with open_agent(path, mode="both") as agent:
        agent.register(peek)
        agent.on("tools/pre-execute", policy)
        await agent.run_batch([call("a", "peek"), program("await tools.peek()")])
    stages = [("policy", "a"), ("body", "a"), ("policy", "p"), ("policy", "p:ptc:1"), ("body", "p:ptc:1")]
    assert seen == [(stage, call_id, call_id) for stage, call_id in stages]


async def test_sub_calls_and_nested_calls_name_their_parent_and_end_before_it():
    async with open_agent(events := [], mode="both") as agent:
        await agent.execute(program("await tools.compose(calls=[{'id': 'n', 'name': 'fail'}])"))
    assert outline(events) == [
        ("tool/requested", None),
        ("tool/call", "p"),
        ("tool/ptc-dispatch-start", "p:ptc:1"),
        ("tool/ptc-dispatch-start", "n"),
        ("tool/ptc-dispatch", "n"),
        ("tool/ptc-dispatch", "p:ptc:1"),
        ("tool/result", "p"),
    ]
    outer, middle, inner, answer = (event["data"] for event in events[1:5])
    assert (middle["rootCallId"], middle["parentCallId"], middle["parentUid"]) == ("p", "p", outer["uid"])
    assert (inner["rootCallId"], inner["parentCallId"], inner["parentUid"]) == ("p", "p:ptc:1", middle["uid"])
    shared = {"rootCallId", "parentCallId", "subCallId", "name", "arguments", "uid", "parentUid", "batch", "agent"}
    shared.add("path")
    assert inner.keys() == shared | {"queuedAt", "mode"}
    assert answer.keys() == shared | {"isError", "content", "error", "meta", "startedAt", "endedAt"}
    assert all(answer[key] == inner[key] for key in shared)


@pytest.mark.parametrize(("answer", "code"), [("allowed-once", "ok"), ("rejected", "NOT_APPROVED")])
def test_an_approval_is_logged_with_its_question_and_answer(answer, code):
    run(events := [], [call("a", "gated", answer=answer)])
    _, started, asked, decided, _ = events
    identity = {key: started["data"][key] for key in ("callId", "name", "uid", "batch", "agent", "path")}
    assert (asked["type"], asked["data"]) == ("approval/asked", {**identity, "reason": "it matters"})
    assert (decided["type"], decided["data"]) == ("approval/decided", {**identity, "outcome": answer})
    assert outcomes(events) == [("a", code)]


def test_a_blocked_call_names_the_call_that_it_waited_for():
    run(events := [], [call("a", "edit", name="x"), call("b", "edit", name="x"), call("c", "edit", name="y")])
    starts = {id_of(event): event["data"] for event in events if event["type"] == "tool/call"}
    assert {name: data.get("waitedFor") for name, data in starts.items()} == {
        "a": None,
        "b": starts["a"]["uid"],
        "c": None,
    }


@pytest.mark.parametrize("by_signal", [True, False])
async def test_an_abort_is_logged_once_and_leaves_a_balanced_log(by_signal, autojump_clock):
    signal = AbortSignal()
    async with open_agent(events := [], max_parallel=1) as agent:
        with trio.CancelScope() as scope:
            async with agent.open_batch(signal=signal) as batch:
                for each in (call("a"), call("b", seconds=9), call("c")):
                    batch.submit(each)
                await trio.sleep(1)
                (signal.abort if by_signal else scope.cancel)()
    assert outcomes(events) == [("a", "ok"), ("b", "ABORTED"), ("c", "ABORTED_BEFORE_DISPATCH")]
    (abort,) = (event for event in events if event["type"] == "batch/aborted")
    assert abort["data"] == {"batch": events[0]["data"]["batch"], "agent": "main", "path": ["main"]}
    assert abort["time"] - events[0]["time"] == pytest.approx(1, abs=1e-5)


async def test_an_agent_with_its_own_log_writes_only_there_and_closing_it_frees_the_file(path, tmp_path):
    own = tmp_path / "own.jsonl"
    async with open_agent(path) as agent:
        helper = agent.agent("helper", log=own)
        await helper.agent("below").execute(call("b"))
        await agent.execute(call("a"))
        helper.close()
        async with open_runtime(log=own):
            pass
    assert (outcomes(read_log(path)), outcomes(read_log(own))) == ([("a", "ok")], [("b", "ok")])


async def test_agents_that_name_one_file_share_its_writer(path):
    async with open_agent(None) as agent:
        for name, spelling in (("a", path), ("b", f"{path.parent}/./{path.name}")):
            await agent.agent(name, log=spelling).execute(call(name))
    assert outcomes(read_log(path)) == [("a", "ok"), ("b", "ok")]
