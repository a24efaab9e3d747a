"""Programs among the other conversations of a runtime."""

import anyio
import attrs
import pytest

from dsh_sched import Ask, Claims, SandboxConfig, ToolCall, ToolRunContext, UserMessage, policies, tool
from loops import open_runtime
from programs.bench import open_bench, program, shared, until

pytestmark = pytest.mark.loops


@pytest.fixture(scope="module")
def sandbox_config():
    return SandboxConfig(max_programs=2)


def claiming(args):
    return Claims(writes=["record"])


@shared
async def test_shared_claims_hold_between_programs_and_native_calls(bench):
    record = {"count": 0}

    @bench.tool(claims=claiming)
    async def add() -> None:
        before = record["count"]
        await anyio.sleep(0.002)
        record["count"] = before + 1

    async def natively():
        await until(lambda: record["count"])
        await bench.scope.run_batch([ToolCall("", "add")] * 20)

    async with anyio.create_task_group() as group:
        group.start_soon(natively)
        for _ in range(2):
            group.start_soon(bench.value, "await asyncio.gather(*(tools.add() for _ in range(20)))")
    assert record == {"count": 60}


@shared
async def test_a_holders_program_starts_though_all_other_programs_wait_for_that_holder(bench):
    @bench.tool(claims=claiming)
    async def touch() -> str:
        return "touched"

    @bench.tool(claims=claiming)
    async def holder(ctx: ToolRunContext) -> str:
        bench.flag("holding").set()
        await until(lambda: len(bench.logged("tool/ptc-dispatch-start")) == 2)
        return (await ctx.scope.execute(program("return await tools.touch()"), parent=ctx.token)).text

    async def wait_for_the_claim():
        await bench.flag("holding").wait()
        assert await bench.value("return await tools.touch()") == "touched"

    with anyio.fail_after(20):
        async with anyio.create_task_group() as group:
            for _ in range(2):
                group.start_soon(wait_for_the_claim)
            assert (await bench.scope.execute(ToolCall("", "holder"))).text == "touched"


@shared
async def test_a_programs_calls_borrow_its_place_under_a_limit_of_one(bench):
    policies.limit(bench.scope, ["*"], concurrent=1)
    assert await bench.value("return await asyncio.gather(*(tools.echo(value=n) for n in range(3)))") == [0, 1, 2]


@shared
async def test_programs_that_wait_for_approval_give_up_their_slots(bench):
    asked = []

    async def approver(request):
        asked.append(request)
        await bench.flag("approved").wait()
        return "allowed-once"

    async def ask(execution, next):
        return Ask() if execution.name == "echo" else await next()

    async def wait_for_approval():
        assert (await careful.execute(program("return await tools.echo(value='yes')"))).text == "yes"

    careful = bench.scope.agent("careful", approver=approver)
    careful.on("tools/pre-execute", ask)
    async with anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(wait_for_approval)
        await until(lambda: len(asked) == 3)
        assert await bench.value("return 'not held up'") == "not held up"
        bench.flag("approved").set()

    async with anyio.create_task_group() as group:  # The cap is what it was.
        for key in "ab":
            group.start_soon(bench.value, f"await tools.hold(key='{key}')")
            await bench.flag(f"started {key}").wait()
        with anyio.move_on_after(0.2):
            await bench.run("await tools.release(key='third')")
        bench.flag("a").set()
        bench.flag("b").set()
    assert not bench.flag("third").is_set()


@shared
async def test_the_warning_about_aborted_calls_stays_when_a_wrapper_adds_a_context(bench):
    async def add_context(execution, next):
        return attrs.evolve(await next(), additional_contexts=[UserMessage("note")] * (execution.name == "run_code"))

    code = "task = asyncio.create_task(tools.hold(key='{0}')); await tools.started(key='{0}'); return 1"
    plain = await bench.run(code.format("a"))
    bench.scope.on("tools/execute", add_context)
    wrapped = await bench.run(code.format("b"))
    assert "aborted" in plain.text
    assert (wrapped.text, list(wrapped.additional_contexts)) == (plain.text, [UserMessage("note")])


@shared
async def test_a_program_that_ends_waits_for_its_uncancellable_call(bench):
    @bench.tool(cancellable=False, is_concurrency_safe=True)
    async def refund() -> str:
        bench.flag("started refund").set()
        await anyio.sleep(0.1)
        return "refunded"

    await bench.run("task = asyncio.create_task(tools.refund()); await tools.started(key='refund')")
    (settled,) = [data for data in bench.logged("tool/ptc-dispatch") if data["name"] == "refund"]
    assert settled["content"][0]["text"] == "refunded"


@pytest.mark.loops("uvloop")
async def test_programs_run_and_are_stopped_under_uvloop():
    async with open_bench() as bench:
        code = "return sum(map(len, await asyncio.gather(*(tools.echo(value='x' * 100_000) for _ in range(20)))))"
        assert await bench.value(code) == 2_000_000
        async with anyio.create_task_group() as group:
            group.start_soon(bench.run, "await tools.hold(key='a')")
            await bench.flag("started a").wait()
            group.cancel_scope.cancel()
        assert (bench.trace, await bench.value("return 1")) == (["cancelled a"], 1)


@pytest.mark.loops("asyncio")
async def test_the_search_tool_can_be_called_exactly_when_it_is_listed():
    def named(name):
        return tool(lambda: None, name=name, description="Words. " * 100)

    async def is_offered(scope):
        result = await scope.execute(ToolCall("", "search_tool_docs", {"query": "words"}))
        listed = [
            "search_tool_docs" in [schema.name for schema in each] for each in (scope.schemas(), scope.model_tools())
        ]
        answers = {not result.is_error, scope.get("search_tool_docs") is not None, *listed}
        assert len(answers) == 1
        assert ("search_tool_docs" in scope.sdk_prompt()) in answers or scope.mode == "native"
        return answers.pop()

    async with open_runtime(max_prompt_chars=2000) as runtime:
        runtime.register(named("first"))
        coder, narrow = runtime.agent("coder"), runtime.agent("narrow")
        coder.present_as("ptc")
        narrow.present_as("both")
        narrow.restrict(allow=["first"])
        assert [await is_offered(scope) for scope in (runtime, coder, narrow)] == [False, False, False]
        disposers = [runtime.register(named(f"t{number}")) for number in range(10)]
        assert [await is_offered(scope) for scope in (runtime, coder, narrow)] == [False, True, False]
        for dispose in disposers:
            dispose()
        assert not await is_offered(coder)
