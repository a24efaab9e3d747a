"""Against Temporal's dev server. These workers share the test's process; `test_temporal_workers` has others."""

import asyncio
import contextlib
import json
import pathlib
import subprocess
import sys

import pytest

pytest.importorskip("temporalio", reason="temporalio is not installed: pip install 'dsh-sched[temporal]'")

from temporalio.client import WorkflowFailureError, WorkflowHistory, WorkflowUpdateStage
from temporalio.testing import ActivityEnvironment
from temporalio.worker import Replayer

from dsh_sched import (
    AnswerConflictError,
    ImageBlock,
    Reject,
    Resolve,
    TextBlock,
    ToolCall,
    ToolDefinition,
    ToolError,
    ToolOutputDefinition,
    UserMessage,
)
from dsh_sched.aio import open_runtime
from dsh_sched.integrations.temporal import _payloads, batch_activity, get_pending, save_calls, send_answers
from temporal_kit import activities_of, call, has_completed, is_cancelled, values
from temporal_server import until
from temporal_workflows import Turn

pytestmark = pytest.mark.loops("asyncio")
HISTORIES = pathlib.Path(__file__).with_name("temporal-histories")
ANSWERS = {"approval": "allowed-once", "unknown": {"resolve": "found"}}


async def test_a_batch_is_one_activity_and_broken_arguments_get_their_result(service):
    async with service.worker():
        handle = await service.start([call("a"), call("b"), ["c", "pay", '{"cut'], ["", "nothing", {}]])
        (outcome,) = await handle.result()
    assert outcome["values"] == ["paid a", "paid b", "INVALID_ARGS", "UNKNOWN_TOOL"]
    assert outcome["call_ids"] == [made.call_id for made in (await service.runtime.resume(outcome["run_id"])).calls]
    assert await activities_of(handle) == 1


@pytest.mark.parametrize("cached", [0, 10], ids=["replayed at every step", "cached"])
async def test_a_waiting_workflow_holds_no_worker_and_another_takes_its_answers(service, cached):
    async with service.worker(max_cached_workflows=cached):
        handle = await service.start([call("a", ask=True), call("b"), call("c", ask=True)])
        first, second = await until(lambda: get_pending(handle))
    assert (first.kind, first.call_id, first.arguments, first.reason) == ("approval", "a", {"ask": True}, "marked")
    assert await has_completed(handle, await activities_of(handle))
    assert (await service.states(), service.effects) == (["suspended"], ["b"])

    async with service.worker(max_cached_workflows=cached):
        await send_answers(handle, {second.id: Reject("too much")})
        await send_answers(handle, {second.id: Reject("too much")})
        with pytest.raises(AnswerConflictError, match="another answer"):
            await send_answers(handle, {first.id: "rejected", second.id: "allowed-once"})
        assert await get_pending(handle) == [first]
        await send_answers(handle, {first.id: "allowed-once"})
        (outcome,) = await handle.result()
        assert await handle.query(Turn.noticed) == [["a", "c"]]
    assert outcome["values"] == ["paid a", "paid b", "NOT_APPROVED"]
    assert "too much" in outcome["texts"][2]
    assert service.effects == ["b", "a"]


async def test_a_wrong_answer_is_refused_whole_and_the_workflow_goes_on(service):
    async with service.worker():
        handle = await service.start([call("a", ask=True), call("b", ask=True)])
        good, other = await until(lambda: get_pending(handle))
        for wrong, message in [
            ({"p-typo": "rejected"}, "has not had the pending id 'p-typo'"),
            ({other.id: "retry"}, "is of kind 'approval'"),
            ({other.id: "yes"}, "'yes' is no answer"),
            ({other.id: {"reject": 5}}, "is no answer"),
            ({other.id: Reject("x" * 1_000_000)}, "900 kB"),
        ]:
            with pytest.raises(ValueError, match=message):
                await send_answers(handle, {good.id: "rejected", **wrong})
        await send_answers(handle, {good.id: "allowed-once", other.id: "allowed-once"})
        assert await values(handle) == ["paid a", "paid b"]


async def test_an_answer_that_overtakes_its_question_is_taken(service):
    async def listed():
        return [item for run in await service.runtime.runs() for item in run.pending]

    async with service.worker():
        handle = await service.start([call("a", ask=True), call("b", hang=True)])
        (pending,) = await until(listed)
        assert await get_pending(handle) == []
        accepted = WorkflowUpdateStage.ACCEPTED
        update = await handle.start_update("dsh_sched.answer", {pending.id: "allowed-once"}, wait_for_stage=accepted)
        service.go_on.set()
        await update.result()
        assert await values(handle) == ["paid a", "paid b"]


async def test_batches_run_at_once_each_in_the_scope_of_its_context(service):
    async def both_pending():
        pending = await get_pending(handle)
        return len(pending) == 2 and pending

    async with service.worker([batch_activity(scope_for=service.runtime.agent)]):
        handle = await service.start(*({"calls": [call(name, ask=True)], "context": name} for name in ("ann", "bob")))
        answers = {"ann": "allowed-once", "bob": "rejected"}
        await send_answers(handle, {item.id: answers[item.call_id] for item in await until(both_pending)})
        ann, bob = await handle.result()
    assert (ann["values"], bob["values"]) == (["paid ann"], ["NOT_APPROVED"])
    assert [run.run_id for run in await service.runtime.agent("bob").runs()] == [bob["run_id"]]


async def test_an_agent_that_lasts_for_one_attempt_hands_its_session_on(service):
    @contextlib.asynccontextmanager
    async def scope_for(chat):
        with service.runtime.agent("analyst", session=chat) as agent:
            yield agent

    def program(code):
        return {"calls": [["p", "run_code", {"description": "Go on", "code": code}]], "context": "chat-7"}

    async with service.worker([batch_activity(scope_for=scope_for)]):
        handle = await service.start(program("kept = 'with ' + await tools.pay(ask=True)"))
        (pending,) = await until(lambda: get_pending(handle))
        await send_answers(handle, {pending.id: "allowed-once"})
        await handle.result()
        (value,) = await values(await service.start(program("return kept")))
    assert value["result"] == "with paid p:ptc:1"


@pytest.mark.parametrize("cached", [0, 10], ids=["replayed at every step", "cached"])
async def test_cancelling_a_workflow_aborts_its_run_and_waits_for_it_to_drain(service, cached):
    async with service.worker(max_cached_workflows=cached):
        handle = await service.start([call("a", hang=True), call("b", ask=True)])
        await until(lambda: service.effects)
        await handle.cancel()
        assert await is_cancelled(handle)
        assert (service.effects, await service.states()) == (["a", "cleaned up"], ["aborted"])
    assert await service.codes() == ["ABORTED", "ABORTED_BEFORE_DISPATCH"]


@pytest.mark.parametrize("cause", ["cancel", "timeout", "notice"])
async def test_a_suspended_run_is_aborted_when_its_workflow_stops_waiting(service, cause):
    batch = {"calls": [call("a"), call("b", ask=True)], "notice_fails": cause == "notice"}
    async with service.worker():
        handle = await service.start(batch, timeout=2 if cause == "timeout" else None)
        if cause == "cancel":
            await until(lambda: get_pending(handle))
            await handle.cancel()
        assert await is_cancelled(handle) == (cause == "cancel")
    assert await service.states() == ["aborted"]
    assert (await service.codes())[1] == "ABORTED_BEFORE_DISPATCH"


async def test_a_run_that_is_cancelled_before_any_worker_took_it_can_never_start(service):
    async with service.worker(activities=[]):
        handle = await service.start({"calls": [call("a")], "run_id": "r"})
        await until(lambda: activities_of(handle))
        await handle.cancel()

        async def is_aborting():
            return await activities_of(handle) == 2

        await until(is_aborting)
    async with service.worker():
        assert await is_cancelled(handle)
    late = await service.runtime.run_batch([ToolCall(*call("a"))], run_id="r")
    assert (late.aborted, service.effects) == (True, [])


async def test_a_workers_shutdown_leaves_the_run_to_another_and_a_value_that_does_not_fit_is_asked_again(service):
    async with service.worker():
        handle = await service.start([call("a", hang=True), call("b", ask=True)])
        await until(lambda: service.effects)
    assert (service.effects, await service.states()) == (["a", "cleaned up"], ["suspended"])

    async with service.worker():
        unknown, approval = await until(lambda: get_pending(handle))
        assert (unknown.kind, approval.kind) == ("unknown", "approval")
        await send_answers(handle, {unknown.id: Resolve(5), approval.id: "allowed-once"})
        await until(lambda: has_completed(handle, 2))
        (again,) = await get_pending(handle)
        assert again.id == unknown.id
        assert "is not one of its tool's" in again.reason
        await send_answers(handle, {unknown.id: Resolve("found it")})
        assert await values(handle) == ["found it", "paid b"]
    assert service.effects == ["a", "cleaned up", "b"]


@pytest.mark.parametrize("cached", [0, 10], ids=["replayed at every step", "cached"])
async def test_each_refused_value_keeps_its_reason_while_other_items_are_answered(service, cached):
    async with service.worker(max_cached_workflows=cached):
        handle = await service.start([call("a", hang=True), call("b", hang=True), call("c", ask=True)])
        await until(lambda: len(service.effects) == 2)

    async with service.worker(max_cached_workflows=cached):
        first, second, approval = await until(lambda: get_pending(handle))
        await send_answers(handle, {first.id: Resolve(5), second.id: Resolve(6)})
        await until(lambda: has_completed(handle, 2))
        refused = (await get_pending(handle))[:2]
        assert all(item.id in item.reason and "is not one of its tool's" in item.reason for item in refused)

        await send_answers(handle, {approval.id: "rejected"})
        await until(lambda: has_completed(handle, 3))
        assert await get_pending(handle) == refused

        await send_answers(handle, {first.id: Resolve("found it"), second.id: Resolve("this too")})
        assert await values(handle) == ["found it", "this too", "NOT_APPROVED"]


async def test_an_attempt_that_times_out_leaves_the_run_to_the_next(service):
    async with service.worker():
        handle = await service.start([call("a", hang=True)], options={"start_to_close_timeout": 1})
        (pending,) = await until(lambda: get_pending(handle))
        assert pending.kind == "unknown"
        await send_answers(handle, {pending.id: Resolve("found it")})
        assert await values(handle) == ["found it"]
    assert service.effects == ["a", "cleaned up"]


async def test_heartbeats_keep_an_attempt_that_outlasts_their_timeout(service):
    async with service.worker():
        handle = await service.start([call("a", hang=True)], options={"heartbeat_timeout": 2})
        await until(lambda: service.effects)
        await asyncio.sleep(2.5)
        (attempt,) = (await handle.describe()).raw_description.pending_activities
        assert attempt.attempt == 1
        service.go_on.set()
        assert await values(handle) == ["paid a"]


async def test_a_run_that_is_held_is_tried_again_and_other_calls_under_its_id_fail_the_workflow(service):
    async def last_failure():
        attempts = (await handle.describe()).raw_description.pending_activities
        return attempts and attempts[0].last_failure.application_failure_info.type

    held = asyncio.create_task(service.runtime.run_batch([ToolCall(*call("a", hang=True))], run_id="r"))
    await until(lambda: service.effects)
    async with service.worker():
        handle = await service.start({"run_id": "r"})
        assert await until(last_failure) == "RunBusyError"
        service.go_on.set()
        await held
        assert await values(handle) == ["paid a"]
        for batch, message in [({"calls": [call("b")], "run_id": "r"}, "other calls"), ({"run_id": "x"}, "no run")]:
            with pytest.raises(WorkflowFailureError) as caught:
                await (await service.start(batch)).result()
            assert message in caught.value.cause.cause.message
    assert service.effects == ["a", "cleaned up"]


async def test_large_calls_pending_items_and_results_stay_out_of_the_history(service):
    size = 3_000_000
    run_id = await save_calls(service.runtime, [ToolCall(*call("a", ask=True, note="x" * size, size=size))])
    async with service.worker():
        handle = await service.start({"run_id": run_id})
        (pending,) = await until(lambda: get_pending(handle))
        (run,) = await service.runtime.runs()
        assert (pending.arguments, len(run.pending[0].arguments["note"])) == (None, size)
        await send_answers(handle, {pending.id: "allowed-once"})
        assert await values(handle) is None

        with pytest.raises(WorkflowFailureError) as caught:
            await (await service.start([call("b", note="x" * 950_000)])).result()
        assert "use save_calls" in caught.value.cause.message
    assert (await service.runtime.resume(run_id)).results[0].value == "paid a" + "!" * size
    assert len((await handle.fetch_history()).to_json()) < 50_000
    assert (service.effects, service.runtime.store.scopes()) == (["a"], ['["run"]', '["turns"]'])


async def test_saved_calls_are_their_agents_own(service):
    run_id = await save_calls(service.runtime.agent("ann"), [ToolCall(*call("a"))])
    assert service.runtime.store.scopes() == ['["temporal-calls", "ann"]']
    async with service.worker([batch_activity(scope_for=lambda name: service.runtime.agent(name).agent("chat"))]):
        with pytest.raises(WorkflowFailureError):
            await (await service.start({"run_id": run_id, "context": "bob"})).result()
        assert await values(await service.start({"run_id": run_id, "context": "ann"})) == ["paid a"]
    assert service.effects == ["a"]


async def test_more_pending_items_than_fit_are_asked_in_rounds(service):
    calls = [ToolCall(*call(f"c{n}", ask=True, note="x" * 15_000)) for n in range(12)]
    async with service.worker():
        handle = await service.start({"run_id": await save_calls(service.runtime, calls)})
        for count in (8, 4):
            pending = await until(lambda: get_pending(handle))
            assert len(pending) == count
            await send_answers(handle, {item.id: "allowed-once" for item in pending})
        assert await values(handle) == [f"paid c{n}" for n in range(12)]


async def test_calls_and_results_cross_whole_and_with_their_keys_in_order():
    async def body(args, ctx):
        ctx.defer_context(UserMessage("note", source={"from": ctx.call_id}))
        if "fails" in args:
            raise ToolError("no", code="MINE", reason="why", meta=[1])
        ctx.conclude_turn()
        return args

    output = ToolOutputDefinition(
        {"type": "object"},
        lambda args, value: [TextBlock("see"), ImageBlock("image/png", b"\x89")],
        lambda *_: {"m": 1},
    )
    calls = [
        ToolCall("a", "echo", {"z": "\ud800é", "a": [2**53, 1.0, None]}),
        ToolCall("b", "echo", {"fails": True}),
        ToolCall.from_json("c", "echo", "{'cut"),
        ToolCall.malformed("d", "echo", "cut off"),
        ToolCall("e", "echo", {"set": {1}}),
        ToolCall("f", "echo", None),
    ]
    crossed = _payloads.calls_from_text(json.dumps(_payloads.calls_to_json(calls)))
    assert crossed == [made.snapshot() for made in calls]
    async with open_runtime() as runtime:
        runtime.register(ToolDefinition("echo", "", {"type": "object"}, output, body))
        batch = await runtime.run_batch(crossed)
    outcome = _payloads.outcome_from_json("r", json.loads(json.dumps(_payloads.outcome_to_json(batch), sort_keys=True)))
    assert (outcome.results, outcome.contexts, outcome.concluded) == (batch.results, batch.contexts, True)
    assert list(outcome.results[0].value) == ["z", "a"]


async def test_misuse_raises_when_the_worker_is_made():
    async with open_runtime() as runtime:
        with pytest.raises(ValueError, match="need a store"):
            batch_activity(runtime)
        with pytest.raises(TypeError, match="either a scope or scope_for"):
            batch_activity()
        with pytest.raises(TypeError, match="scope_for="):
            batch_activity(lambda context: runtime)


@pytest.mark.parametrize("name", ["answered", "cancelled", "waiting"])
async def test_a_history_of_the_first_version_replays(name):
    history = WorkflowHistory.from_json(name, (HISTORIES / f"{name}.json").read_text())
    assert (await Replayer(workflows=[Turn]).replay_workflow(history)).replay_failure is None


async def test_the_next_activities_of_a_workflow_of_the_first_version_finish_its_runs(service):
    """The history and the records are of one workflow. No server takes a history, so this plays the workflow's part."""
    for run_id, record in json.loads((HISTORIES / "waiting-records.json").read_text()).items():
        hold = service.runtime.store.hold('["run"]', run_id, create=True)
        hold.append([entry.encode() for entry in record["entries"]], record["summary"].encode())
        hold.release()
    events = WorkflowHistory.from_json("waiting", (HISTORIES / "waiting.json").read_text()).events
    runs, results = {}, []
    for event in events:
        for payload in event.activity_task_scheduled_event_attributes.input.payloads:
            runs[event.event_id] = json.loads(payload.data)["run_id"]
        completed = event.activity_task_completed_event_attributes
        for payload in completed.result.payloads:
            if pending := json.loads(json.loads(payload.data).get("pending", "[]")):
                answers = {item["id"]: ANSWERS[item["kind"]] for item in pending}
                request = {
                    "run_id": runs[completed.scheduled_event_id],
                    "context": None,
                    "answers": json.dumps(answers),
                }
                reply = await ActivityEnvironment().run(batch_activity(service.runtime), request)
                results += [result.text for result in _payloads.outcome_from_json("", reply["outcome"]).results]
    assert sorted(results) == ['["paid p:ptc:1","paid p:ptc:2"]', "found", "paid a", "paid c"]
    assert sorted(service.effects) == ["c", "p:ptc:2"]


def test_importing_it_without_its_extra_says_what_to_install():
    code = "import sys; sys.modules['temporalio'] = None; import dsh_sched.integrations.temporal"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'dsh-sched[temporal]'" in done.stderr
