import asyncio
import contextvars
import functools
import inspect
import json
import threading

import attrs
import pytest

import dsh_sched
from aio.aio_support import Hang, call, codes, echo
from dsh_sched import Accept, Ask, Claims, Deny, ToolCall, ToolError, ToolRunContext, UserMessage, aio, policies, tool
from dsh_sched.aio import open_runtime

pytestmark = pytest.mark.loops("asyncio", "uvloop")

who = contextvars.ContextVar("who", default="nobody")


@tool(is_concurrency_safe=True)
async def on_loop() -> str:
    """Read the variable."""
    return who.get()


@tool(is_concurrency_safe=True)
def in_thread() -> str:
    """Read the variable."""
    return who.get()


def test_the_package_exports_little_and_takes_the_core_arguments():
    assert aio.__all__ == ["BlockingScope", "open_blocking_runtime", "open_runtime"]
    for opener in (aio.open_runtime, aio.open_blocking_runtime):
        assert inspect.signature(opener).parameters == inspect.signature(dsh_sched.open_runtime).parameters


async def test_its_scopes_are_the_core_s_own_and_it_starts_no_thread():
    before = set(threading.enumerate())
    async with open_runtime() as runtime, runtime.open_batch() as batch:
        runtime.register(echo)
        things = [runtime, runtime.agent("a"), batch, batch.submit(call("echo"))]
        await things[-1].result()
        assert set(threading.enumerate()) <= before
    assert list(map(type, things)) == [dsh_sched.Scope, dsh_sched.Agent, dsh_sched.Batch, dsh_sched.CallHandle]


async def test_misuse_raises_what_the_core_raises(caplog):
    async def not_plain(execution):
        pass

    with pytest.raises(ValueError, match="max_parallel"):
        async with open_runtime(max_parallel=0):
            pass
    with pytest.raises(TypeError, match="log must be"):
        async with open_runtime(log=3):
            pass
    async with open_runtime() as runtime:
        for misuse, message in [
            (lambda: runtime.register(print), "leave out @tool"),
            (lambda: runtime.guard(not_plain), "plain function"),
            (lambda: runtime.on("tools/result", not_plain), "plain function"),
            (lambda: runtime.on("tools/execute", None), "must be a function"),
            (lambda: runtime.on("tools/nothing", print), "unknown event"),
            (lambda: runtime.agent("a", approver="yes"), "approver must be"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                misuse()
        with pytest.raises(TypeError, match="ToolCall objects"):
            await runtime.run_batch(["echo"])
        with pytest.raises(RuntimeError, match="loop that opened"):
            await asyncio.to_thread(asyncio.run, runtime.execute(call("echo")))
        runtime.on("tools/pre-execute", lambda execution, next: None)
        assert (await runtime.execute(call("echo"))).is_error
        assert "must be an async function" in caplog.text


async def test_an_exception_in_the_block_comes_out_as_itself():
    error = KeyError("mine")
    with pytest.raises(KeyError) as caught:
        async with open_runtime() as runtime, runtime.open_batch():
            raise error
    assert caught.value is error


async def test_a_closed_runtime_refuses_calls_but_can_be_read_and_disposed_of():
    changes = []
    async with open_runtime() as runtime:
        dispose = runtime.register(echo)
        runtime.on("tools/change", lambda: changes.append(runtime.get("echo")))
        async with runtime.open_batch() as batch:
            handle = batch.submit(call("echo", text="kept"))
    assert runtime.get("echo") is echo
    assert (await handle.result()).value == "kept"
    dispose()
    assert changes == [None]
    with pytest.raises(RuntimeError, match="runtime is closed"):
        await runtime.execute(call("echo"))
    with pytest.raises(RuntimeError, match="batch is closed"):
        batch.submit(call("echo"))


async def test_agents_restrict_approve_present_and_close():
    asked = []

    async def approver(request):
        asked.append((request.execution.agent, asyncio.get_running_loop()))
        return "allowed-once" if request.execution.arguments["text"] == "yes" else "rejected"

    async def ask(execution, next):
        return Ask()

    async with open_runtime() as runtime:
        runtime.register(echo)
        runtime.on("tools/pre-execute", ask)
        parent = runtime.agent("parent", approver=approver)
        child = parent.agent("child")
        batch = await child.run_batch([call("echo", text="yes"), call("echo", text="no")])
        assert codes(batch.results) == ["ok", "NOT_APPROVED"]
        assert asked == [(child, asyncio.get_running_loop())] * 2
        lift = child.restrict(deny=["echo"])
        assert child.schemas() == []
        lift()
        child.present_as("ptc")
        assert (child.mode, [schema.name for schema in child.model_tools()]) == ("ptc", ["run_code"])
        assert "echo" in child.sdk_prompt()
        assert parent.execution_mode(call("echo")).kind == "parallel"
        parent.close()
        assert codes([await child.execute(call("echo"))]) == ["AGENT_CLOSED"]


async def test_a_composite_tool_runs_nested_calls_through_its_scope():
    seen = []

    @tool
    async def both(ctx: ToolRunContext) -> list[str]:
        """Echo twice."""
        ctx.defer_context(UserMessage("note"))
        ctx.conclude_turn()
        batch = await ctx.scope.run_batch([call("echo", text="a"), call("echo", text="b")], parent=ctx.token)
        return [result.value for result in batch.results]

    async with open_runtime(max_parallel=1) as runtime:
        runtime.register(echo)
        runtime.register(both)
        runtime.on("tools/result", lambda execution, result: seen.append((execution.root_call_id, execution.scope)))
        agent = runtime.agent("a")
        async with agent.open_batch() as batch:
            batch.submit(ToolCall("outer", "both"))
    assert batch.results[0].value == ["a", "b"]
    assert (batch.concluded, batch.aborted, batch.contexts) == (True, False, [UserMessage("note")])
    assert seen == [("outer", agent)] * 3


async def test_callbacks_run_on_the_loop_and_may_call_back_into_the_scope():
    threads = {}

    def note(name, answer=None):
        def callback(*args):
            threads[name] = threading.current_thread()
            assert runtime.get("echo") is not None
            return answer

        return callback

    def guard(execution):
        execution.scope.register(attrs.evolve(echo, name="extra"))()
        return note("guard")()

    class Sink:
        append = note("sink")

    async with open_runtime(log=Sink()) as runtime:
        output = attrs.evolve(echo.output, render=note("render", "shown"))
        runtime.register(
            attrs.evolve(echo, output=output, project_content=note("project"), finalize_content=note("final"))
        )
        runtime.on("tools/change", note("change"))
        runtime.on("tools/result", note("result"))
        runtime.guard(guard)
        assert (await runtime.execute(call("echo"))).text == "shown"
    assert threads == dict.fromkeys(
        ["sink", "guard", "change", "project", "final", "result", "render"], threading.current_thread()
    )


async def test_what_an_observer_does_reaches_the_next_call():
    async with open_runtime(max_parallel=1) as runtime:
        dispose = runtime.register(attrs.evolve(echo, is_concurrency_safe=False))
        runtime.on("tools/result", lambda execution, result: dispose())
        assert codes((await runtime.run_batch([call("echo"), call("echo")])).results) == ["ok", "UNKNOWN_TOOL"]


async def test_the_loop_threads_and_callbacks_of_two_runtimes_all_use_the_scopes_at_once():
    events = []

    async with open_runtime(log=events) as one, open_runtime() as two:

        @tool(is_concurrency_safe=True)
        def meddle(ctx: ToolRunContext) -> None:
            """Change the registry from a thread."""
            ctx.scope.register(attrs.evolve(echo, name=ctx.call_id))()

        for scope, other in ((one, two), (two, one)):
            scope.register(meddle)
            scope.guard(lambda execution, other=other: other.guard(lambda execution: None)())
            scope.on("tools/change", other.schemas)

        async def stream(scope):
            async with scope.open_batch() as batch:
                for _ in range(20):
                    batch.submit(call("meddle"))
                    await asyncio.sleep(0)
            return codes(batch.results)

        assert await asyncio.gather(*map(stream, (one, two, one, two))) == [["ok"] * 20] * 4
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))


async def test_scopes_that_name_one_sink_share_its_numbering_and_its_failure_reaches_the_caller():
    events = []

    class Full:
        def append(self, event):
            raise OSError("disk full")

    async with open_runtime(log=events) as runtime:
        runtime.register(echo)
        await runtime.execute(call("echo"))
        await runtime.agent("a", log=events).execute(call("echo"))
        with pytest.raises(OSError, match="disk full"):
            await runtime.agent("b", log=Full()).execute(call("echo"))
    assert [event["seq"] for event in events] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("events", [[], ["tools/execute"] * 3, ["tools/pre-execute", "tools/execute"]])
async def test_bodies_start_in_call_order(events):
    started = []

    @tool(is_concurrency_safe=True, timeout_ms=60_000)
    async def mark(n: int) -> None:
        """Note the start."""
        started.append(n)

    async with open_runtime() as runtime:
        runtime.register(mark)
        for event in events:
            runtime.on(event, lambda execution, next: next())
        await runtime.run_batch([call("mark", n=n) for n in range(25)])
        await asyncio.gather(*(runtime.execute(call("mark", n=n)) for n in range(25, 35)))
    assert started == list(range(35))


async def test_parallel_and_claimed_bodies_overlap_on_the_loop():
    barrier = asyncio.Barrier(3)

    @tool(claims=lambda args: Claims(writes=[args["key"]]))
    async def meet(key: str) -> None:
        """Wait for the others."""
        await barrier.wait()

    async with open_runtime() as runtime:
        runtime.register(meet)
        assert codes((await runtime.run_batch([call("meet", key=key) for key in "abc"])).results) == ["ok"] * 3


async def test_arguments_are_snapshotted_before_any_other_task_runs():
    arguments = {"text": "then"}
    async with open_runtime() as runtime:
        runtime.register(echo)
        asyncio.get_running_loop().call_soon(functools.partial(arguments.update, text="later"))
        assert (await runtime.execute(ToolCall("", "echo", arguments))).value == "then"
        assert codes([await runtime.execute(call("echo", text={1}))]) == ["INVALID_ARGS"]


async def test_a_plain_execute_runs_in_a_thread_and_what_it_returns_is_awaited_on_the_loop():
    loop, seen = asyncio.get_running_loop(), []

    def execute(arguments, ctx):
        seen.append(threading.current_thread() is threading.main_thread())
        who.set("thread")
        return rest()

    async def rest():
        seen.append(asyncio.get_running_loop() is loop)
        return who.get()

    async with open_runtime() as runtime:
        runtime.register(echo)
        agent = runtime.agent("a")
        agent.register(attrs.evolve(runtime.get("echo"), execute=execute))
        assert (await agent.execute(call("echo"))).value == "thread"
    assert seen == [False, True]


async def test_a_body_fails_with_its_own_error():
    @tool
    async def fail(how: str) -> None:
        """Fail."""
        if how == "cancelled":
            future = asyncio.Future()
            future.cancel()
            await future
        raise ToolError("no", code="MINE")

    async with open_runtime() as runtime:
        runtime.register(fail)
        policies.show_errors(runtime, RuntimeError)
        batch = await runtime.run_batch([call("fail", how="coded"), call("fail", how="cancelled")])
    assert codes(batch.results) == ["MINE", "Error: its task was cancelled, though the call was not"]


async def test_waterfalls_pass_decisions_and_one_execution_through():
    executions = []

    async def pre(execution, next):
        executions.append(execution)
        return Deny("rude") if execution.arguments["text"] == "rude" else await next()

    async def twice(execution, next):
        await next()
        first, second = await asyncio.gather(next(), next(), return_exceptions=True)
        assert "only after it has returned" in str(second)
        return first

    async def post(execution, result, next):
        assert execution in executions
        return await next() if result.is_error else Accept(value=result.value.upper())

    async with open_runtime() as runtime:
        runtime.register(echo)
        for event, listener in [("tools/pre-execute", pre), ("tools/execute", twice), ("tools/post-execute", post)]:
            runtime.on(event, listener)
        batch = await runtime.run_batch([call("echo", text="kind"), call("echo", text="rude")])
    assert [result.text for result in batch.results] == ["KIND", "Error: rude"]


async def test_a_next_that_outlives_its_listener_runs_nothing():
    kept = []

    async def keep(execution, next):
        kept.append(next)
        return await next()

    async with open_runtime() as runtime:
        runtime.on("tools/execute", keep)
        await runtime.execute(call("echo"))
        with pytest.raises(RuntimeError, match="inside the listener"):
            await kept[0]()


async def test_handles_of_an_unordered_batch_settle_as_calls_end():
    hang, signal = Hang(is_concurrency_safe=True), dsh_sched.AbortSignal()
    async with open_runtime() as runtime:
        runtime.register(echo)
        runtime.register(hang.tool)
        async with runtime.open_batch(ordered=False) as batch:
            slow, fast = batch.submit(call("hang"), signal=signal), batch.submit(call("echo", text="x"))
            assert (await fast.result()).value == "x"
            assert fast.call.call_id
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(slow.result(), 0.01)
            assert not hang.cleaning.is_set()
            signal.abort()
            assert codes([await slow.result()]) == ["ABORTED"]
    assert (batch.results, batch.aborted) == ([], False)


async def test_the_callers_variables_reach_bodies_threads_and_sub_calls():
    async def ask(runtime, name):
        who.set(name)
        program = call("run_code", description="d", code="return await tools.on_loop() + await tools.in_thread()")
        batch = await runtime.run_batch([call("on_loop"), call("in_thread"), program])
        async with runtime.open_batch() as opened:
            who.set(name.upper())
            opened.submit(call("on_loop"))
        return [result.value for result in batch.results + opened.results]

    async with open_runtime(mode="both") as runtime:
        runtime.register(on_loop)
        runtime.register(in_thread)
        assert await asyncio.gather(ask(runtime, "a"), ask(runtime, "b")) == [
            [name, name, {"logs": [], "result": name * 2}, name.upper()] for name in "ab"
        ]


@pytest.mark.parametrize("name", ["on_loop", "in_thread"])
async def test_a_listeners_variables_reach_its_own_call_alone(name):
    tokens, after = {}, []

    async def pre(execution, next):
        if execution.call_id == "marked":
            tokens[execution] = who.set("pre")
        return await next()

    async def wrapper(execution, next):
        async def in_a_task():
            who.set(f"{who.get()}+task")
            return await next()

        token = who.set(f"{who.get()}+wrapper")
        try:
            return await asyncio.create_task(in_a_task())
        finally:
            who.reset(token)

    def observer(execution, result):
        after.append(who.get())
        if execution in tokens:
            who.reset(tokens[execution])
            after.append(who.get())

    async with open_runtime() as runtime:
        runtime.register(on_loop)
        runtime.register(in_thread)
        runtime.on("tools/pre-execute", pre)
        runtime.on("tools/execute", wrapper)
        runtime.on("tools/result", observer)
        batch = await runtime.run_batch([ToolCall("marked", name), ToolCall("other", name)])
    assert [result.value for result in batch.results] == ["pre+wrapper+task", "nobody+wrapper+task"]
    assert (after, who.get()) == (["pre", "nobody", "nobody"], "nobody")


async def test_sub_calls_inherit_from_their_program_and_their_log_copy_can_be_reshaped(tmp_path):
    async def pre(execution, next):
        who.set(f"{who.get()}>{execution.name}")
        return await next()

    async def redact(dispatch, next):
        return f"{len(await next())} block for {dispatch.agent.name}"

    async with open_runtime(mode="ptc", log=tmp_path / "log.jsonl") as runtime:
        runtime.register(on_loop)
        runtime.on("tools/pre-execute", pre)
        runtime.on("tools/ptc-dispatch-log", redact)
        code = "return [await tools.on_loop() for _ in range(2)]"
        result = await runtime.agent("a").execute(call("run_code", description="d", code=code))
    assert result.value["result"] == ["nobody>run_code>on_loop"] * 2
    events = map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines())
    logged = [event["data"]["content"][0]["text"] for event in events if event["type"] == "tool/ptc-dispatch"]
    assert logged == ["1 block for a"] * 2
