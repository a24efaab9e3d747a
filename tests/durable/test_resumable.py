"""A resumable tool's body runs again on each resumption, and nothing that it did is repeated."""

import asyncio
import contextlib
import functools
import pathlib
import subprocess
import sys

import anyio
import pydantic
import pytest

from dsh_sched import Resolve, ToolCall, ToolError, ToolRunContext, Wait, policies, tool
from dsh_sched.providers import openai_chat
from dsh_sched.store import MemoryStore
from durable.durable_kit import allow, codes
from loops import open_runtime

pytestmark = pytest.mark.loops

DELEGATE = [ToolCall("d", "delegate")]


class Office:
    """Each turn has a runtime of its own, whose resumable tool has the body that the turn is given."""

    def __init__(self):
        self.store, self.effects = MemoryStore(), []

    def note(self, what):
        self.effects.append(what)
        return len(self.effects)

    @contextlib.asynccontextmanager
    async def worker(self, body, **options):
        @tool(is_concurrency_safe=True)
        async def mail(to: str, seconds: float = 0) -> int:
            await anyio.sleep(seconds)
            return self.note(f"mail {to}")

        @tool(is_concurrency_safe=True)
        async def pay(amount: int) -> int:
            return self.note(f"pay {amount}")

        @tool
        async def ask_user(question: str) -> str:
            raise Wait(question)

        @tool(resumable=True)
        async def delegate(ctx: ToolRunContext, depth: int = 1) -> object:
            return await (body(ctx) if depth == 1 else run(ctx, "delegate", depth=depth - 1))

        async with open_runtime(store=self.store, **options) as runtime:
            for each in (mail, pay, ask_user, delegate):
                runtime.register(each)
            policies.permissions(runtime, ask=["pay"])
            yield runtime

    async def turn(self, body, answers=None, calls=DELEGATE, **options):
        async with self.worker(body, **options) as runtime:
            return await runtime.run_batch(calls, run_id="r", answers=answers)


async def run(ctx, name, **arguments):
    result = await ctx.scope.execute(ToolCall("", name, arguments), parent=ctx.token)
    return result.text if result.is_error else result.value


@pytest.mark.parametrize("depth", [1, 2])
async def test_a_sub_agent_asks_and_needs_an_approval_and_repeats_nothing(depth):
    async def body(ctx):
        plan = await ctx.step("plan", lambda: {"number": office.note("model")})
        await run(ctx, "mail", to="ann")
        name = await run(ctx, "ask_user", question="Who?")
        return [plan, name, await run(ctx, "pay", amount=5), await ctx.step("plan", lambda: office.note("model"))]

    office, calls = Office(), [ToolCall("d", "delegate", {"depth": depth})]
    (question,) = (await office.turn(body, calls=calls)).pending
    assert (question.kind, question.name, question.reason) == ("input", "ask_user", "Who?")
    assert (await office.turn(body, calls=calls)).pending == [question]
    waiting = await office.turn(body, {question.id: Resolve("Bo")}, calls)
    assert [(item.kind, item.arguments) for item in waiting.pending] == [("approval", {"amount": 5})]
    assert (await office.turn(body, allow(waiting), calls)).results[0].value == [{"number": 1}, "Bo", 3, 4]
    assert office.effects == ["model", "mail ann", "pay 5", "model"]


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_providers_turn_in_an_agent_of_its_own_can_wait(streamed):
    def model():
        office.note("model")
        functions = [{"name": "mail", "arguments": '{"to": "ann"}'}, {"name": "pay", "arguments": '{"amount": 5}'}]
        calls = [{"index": n, "id": f"c{n}", "type": "function", "function": f} for n, f in enumerate(functions)]
        return {"role": "assistant", "content": None, "tool_calls": calls}

    async def body(ctx):
        reply = await ctx.step("reply", model)
        chunks = [{"choices": [{"index": 0, "delta": reply, "finish_reason": "tool_calls"}]}]
        with ctx.scope.agent("researcher") as agent:
            running = openai_chat.run_stream if streamed else openai_chat.run
            turn = await running(agent, chunks if streamed else reply, parent=ctx.token)
        return [message["content"] for message in turn.messages]

    office = Office()
    assert (await office.turn(body, allow(await office.turn(body)))).results[0].value == ["2", "3"]
    assert office.effects == ["model", "mail ann", "pay 5"]


async def test_a_handle_of_an_open_batch_suspends_the_body_once_the_other_calls_have_ended():
    async def body(ctx):
        async with ctx.scope.open_batch(parent=ctx.token) as batch:
            paid = batch.submit(ToolCall("", "pay", {"amount": 5}))
            batch.submit(ToolCall("", "mail", {"to": "ann", "seconds": 0.01}))
            return (await paid.result()).value

    office = Office()
    waiting = await office.turn(body)
    assert (office.effects[:], (await office.turn(body, allow(waiting))).results[0].value) == (["mail ann"], 2)


async def test_a_body_that_swallows_its_suspension_is_suspended_all_the_same():
    async def body(ctx):
        for name, arguments in (("pay", {"amount": 5}), ("mail", {"to": "ann"})):
            with contextlib.suppress(BaseException):
                await run(ctx, name, **arguments)
        return "done"

    office = Office()
    waiting = await office.turn(body)
    assert (codes(waiting), office.effects) == (["SUSPENDED"], [])
    assert (codes(await office.turn(body, allow(waiting))), office.effects) == (["ok"], ["pay 5", "mail ann"])


@pytest.mark.parametrize("native", [False, True])
async def test_a_branch_that_must_wait_lets_the_others_finish_and_they_may_come_in_any_order(loop, native):
    async def branch(ctx, name):
        await run(ctx, "mail", to=name, seconds=0.01 * (name == "b"))
        await run(ctx, "pay", amount=ord(name))

    async def body(ctx, order):
        if native and not loop.is_trio:
            await asyncio.gather(*(branch(ctx, name) for name in order))
            return
        async with anyio.create_task_group() as group:
            for name in order:
                group.start_soon(branch, ctx, name)

    office = Office()
    waiting = await office.turn(functools.partial(body, order="ab"))
    assert [item.kind for item in waiting.pending] == ["approval", "approval"]
    assert codes(await office.turn(functools.partial(body, order="ba"), allow(waiting))) == ["ok"]
    assert sorted(office.effects) == ["mail a", "mail b", "pay 97", "pay 98"]


async def usual(ctx):
    await ctx.step("plan", lambda: 1)
    await run(ctx, "mail", to="ann")
    return await run(ctx, "pay", amount=5)


async def other_arguments(ctx):
    await ctx.step("plan", lambda: 1)
    await run(ctx, "mail", to="Ann")


async def other_step(ctx):
    await ctx.step("scheme", lambda: 1 / 0)


async def skips_a_call(ctx):
    await ctx.step("plan", lambda: 1)
    with contextlib.suppress(Exception):
        await run(ctx, "pay", amount=5)


async def returns_early(ctx):
    return await ctx.step("plan", lambda: 1)


@pytest.mark.loops("asyncio")
@pytest.mark.parametrize("changed", [other_arguments, other_step, skips_a_call, returns_early])
async def test_a_body_that_goes_another_way_fails_and_nothing_more_runs(changed, monkeypatch):
    monkeypatch.setattr("dsh_sched._core.durable.replay._PATIENCE_SECONDS", 0.01)
    office = Office()
    batch = await office.turn(changed, allow(await office.turn(usual)))
    assert (codes(batch), batch.pending, office.effects) == (["REPLAY_DIVERGED"], [], ["mail ann"])
    assert 'mail {"to": "ann"' in batch.results[0].text


async def test_an_abort_reaches_the_calls_that_wait_beneath():
    office = Office()
    await office.turn(usual)
    async with office.worker(usual) as runtime:
        assert (codes(await runtime.abort_run("r")), await runtime.inbox()) == (["ABORTED"], [])
    assert office.effects == ["mail ann"]


async def test_a_step_that_failed_fails_again_so_that_the_next_of_its_name_gets_its_own_value():
    def fetch(number):
        office.note(number)
        return 10 // number

    async def body(ctx):
        values = []
        for number in (0, 2):
            try:
                values.append(await ctx.step("fetch", functools.partial(fetch, number)))
            except ZeroDivisionError as error:
                values.append(str(error))
        await run(ctx, "pay", amount=5)
        return values

    office = Office()
    failed, value = (await office.turn(body, allow(await office.turn(body)))).results[0].value
    assert ("by zero" in failed, value, office.effects) == (True, 5, [0, 2, "pay 5"])


def failures():
    class Local(Exception):
        def __init__(self, *, status):
            super().__init__(f"status {status}")
            self.status = status

    return [
        Local(status=429),
        KeyError("a"),
        FileNotFoundError(2, "No such file", "x.txt"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"),
        subprocess.CalledProcessError(3, ["make"]),
        ExceptionGroup("both", [ValueError("one"), KeyError("two")]),
        ToolError("busy", code="BUSY"),
    ]


@pytest.mark.loops("asyncio")
@pytest.mark.parametrize("index", range(len(failures())))
async def test_a_resumed_body_sees_the_exception_that_its_step_raised(index):
    def facts(error):
        attributes = [getattr(error, name, None) for name in ("status", "errno", "returncode", "code")]
        return [type(error).__name__, str(error), attributes, [facts(e) for e in getattr(error, "exceptions", ())]]

    async def body(ctx):
        failure = failures()[index]

        def fail():
            office.note("step")
            raise failure

        try:
            await ctx.step("fetch", fail)
        except type(failure) as error:
            seen.append(facts(error))
        await run(ctx, "pay", amount=5)

    office, seen = Office(), []
    assert codes(await office.turn(body, allow(await office.turn(body)))) == ["ok"]
    assert (seen, office.effects) == ([facts(failures()[index])] * 2, ["step", "pay 5"])


async def test_an_exception_that_cannot_be_rebuilt_is_of_the_same_class_on_the_first_pass_too():
    async def body(ctx):
        try:
            await ctx.step("parse", lambda: pydantic.TypeAdapter(int).validate_python("x"))
        except ValueError as error:
            seen.append((isinstance(error, pydantic.ValidationError), "valid integer" in str(error)))
        await run(ctx, "pay", amount=5)

    office, seen = Office(), []
    assert codes(await office.turn(body, allow(await office.turn(body)))) == ["ok"]
    assert seen == [(False, True)] * 2


@pytest.mark.parametrize("one_at_a_time", [False, True])
async def test_two_branches_that_share_a_steps_name_are_refused_before_either_can_get_the_others_value(one_at_a_time):
    async def branch(ctx, name, turns):
        async with turns:
            await ctx.step("reply", lambda: office.note(name))

    async def body(ctx):
        turns = anyio.Semaphore(1 if one_at_a_time else 2)
        with contextlib.suppress(Exception):
            async with anyio.create_task_group() as group:
                for name in "ab":
                    group.start_soon(branch, ctx, name, turns)
        await run(ctx, "mail", to="ann")

    office = Office()
    (result,) = (await office.turn(body)).results
    assert "give each branch names of its own" in result.text
    assert office.effects in ([], ["a"], ["b"])


@pytest.mark.parametrize(("seconds", "code"), [(0.01, "ok"), (None, "REPLAY_DIVERGED")])
async def test_a_step_that_the_body_timed_out_does_not_run_again(seconds, code):
    async def slow():
        office.note("step")
        await anyio.sleep_forever()

    async def body(ctx, seconds):
        with anyio.move_on_after(seconds):
            await ctx.step("slow", slow)
        await run(ctx, "pay", amount=5)

    office = Office()
    waiting = await office.turn(functools.partial(body, seconds=0.01))
    assert codes(await office.turn(functools.partial(body, seconds=seconds), allow(waiting))) == [code]
    assert office.effects == ["step", "pay 5"][: 1 + (code == "ok")]


async def test_retry_counts_the_attempts_of_earlier_resumptions():
    async def body(ctx):
        await run(ctx, "pay", amount=5)
        raise ToolError("flaky")

    office, answers = Office(), None
    for _ in range(3):
        async with office.worker(body) as runtime:
            policies.retry(runtime, ["delegate"], attempts=2, delay_ms=0)
            batch = await runtime.run_batch(DELEGATE, run_id="r", answers=answers)
        answers = allow(batch)
    assert (codes(batch), office.effects) == (["TOOL_ERROR"], ["pay 5", "pay 5"])


@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_worker_whose_tool_is_not_resumable_leaves_the_call_for_one_whose_tool_is(idempotent):
    @tool(idempotent=idempotent)
    async def delegate(ctx: ToolRunContext, depth: int = 1) -> object:
        return await usual(ctx)

    office = Office()
    waiting = await office.turn(usual)
    async with open_runtime(store=office.store) as runtime:
        runtime.register(delegate)
        assert [item.kind for item in (await runtime.resume("r", allow(waiting))).pending] == ["blocked"]
    assert (codes(await office.turn(usual)), office.effects) == (["ok"], ["mail ann", "pay 5"])


async def test_the_calls_within_a_recorded_step_are_not_made_again():
    async def body(ctx):
        first = await ctx.step("first", lambda: run(ctx, "pay", amount=1))
        return [first, await run(ctx, "pay", amount=2)]

    office = Office()
    batch = await office.turn(body, allow(await office.turn(body, allow(await office.turn(body)))))
    assert (batch.results[0].value, office.effects) == ([1, 2], ["pay 1", "pay 2"])


async def test_a_step_whose_value_is_not_json_names_the_cause_and_records_nothing():
    async def body(ctx):
        with pytest.raises(TypeError, match="the value of step 'reply' is of type object"):
            await ctx.step("reply", object)
        return await ctx.step("other", lambda: {"at": {1}})

    (result,) = (await Office().turn(body)).results
    assert "the value of step 'other'.at is of type set" in result.text


async def test_steps_need_a_resumable_tool_but_no_durable_run(caplog):
    @tool
    async def plain(ctx: ToolRunContext) -> int:
        return await ctx.step("one", lambda: 1)

    async with Office().worker(returns_early) as runtime:
        runtime.register(plain)
        assert codes(await runtime.run_batch([*DELEGATE, ToolCall("p", "plain")])) == ["ok", "error"]
    assert "resumable=True" in caplog.text


async def test_a_sub_agents_program_can_wait_and_so_can_a_programs_sub_agent():
    def program(code):
        return {"description": "Go", "code": code}

    async def body(ctx):
        await ctx.step("plan", lambda: office.note("model"))
        return (await run(ctx, "run_code", **program("await tools.mail(to='a')\nreturn await tools.pay(amount=5)")))[
            "result"
        ]

    office, calls = Office(), [ToolCall("p", "run_code", program("return await tools.delegate() + 1"))]
    waiting = await office.turn(body, calls=calls, mode="both")
    assert (await office.turn(body, allow(waiting), calls, mode="both")).results[0].text == "4"
    assert office.effects == ["model", "mail a", "pay 5"]


def test_the_example_is_answered_in_three_processes_and_repeats_nothing():
    example = pathlib.Path(__file__).parents[2] / "examples" / "delegate.py"
    printed = subprocess.check_output([sys.executable, example], text=True)
    counts = [printed.count(words) for words in ("asked the model", "bought the figures for north", "started a job")]
    assert (counts, printed.splitlines()[-1].strip()) == ([4, 1, 1], "The report is at reports/north.pdf")


async def test_a_record_of_the_second_version_resumes():
    async def body(ctx):
        await run(ctx, "mail", **await ctx.step("plan", lambda: 1 / 0))
        return [await run(ctx, "ask_user", question="Who?"), await run(ctx, "pay", amount=5)]

    office = Office()
    hold = office.store.hold('["run"]', "r", create=True)
    hold.append(pathlib.Path(__file__).with_name("record-version-2.jsonl").read_bytes().splitlines())
    hold.release()
    batch = await office.turn(body, allow(await office.turn(body)))
    assert (batch.results[0].value, office.effects) == (["Bo", 1], ["pay 5"])


async def test_branches_that_make_the_same_call_each_get_their_own_result_again():
    async def body(ctx):
        async def branch(who, seconds):
            await ctx.step(f"think of {who}", functools.partial(anyio.sleep, seconds))
            numbers[who] = await run(ctx, "mail", to="all")

        numbers = {}
        async with anyio.create_task_group() as group:
            group.start_soon(branch, "ann", 0.05)
            group.start_soon(branch, "bob", 0)
        seen.append(numbers)
        return await run(ctx, "pay", amount=1)

    office, seen = Office(), []
    batch = await office.turn(body)
    for _ in range(5):  # Trio wakes the branches in a random order.
        await office.turn(body)
    assert codes(await office.turn(body, allow(batch))) == ["ok"]
    assert seen == [seen[0]] * 7 and sorted(seen[0].values()) == [1, 2]


async def test_a_call_without_its_parent_is_refused_unless_a_step_covers_it(caplog):
    async def without_parent(ctx):
        return (await ctx.scope.execute(ToolCall("", "mail", {"to": "ann"}))).value

    async def in_a_step(ctx):
        await ctx.step("mail", lambda: without_parent(ctx))
        return await run(ctx, "pay", amount=1)

    office = Office()
    assert (await office.turn(without_parent)).results[0].is_error
    assert office.effects == [] and "need parent=ctx.token" in caplog.text
    office = Office()
    assert codes(await office.turn(in_a_step, allow(await office.turn(in_a_step)))) == ["ok"]
    assert office.effects == ["mail ann", "pay 1"]


async def test_an_error_with_no_message_has_none_on_resuming():
    def time_out():
        raise TimeoutError

    async def body(ctx):
        try:
            await ctx.step("slow", time_out)
        except TimeoutError as error:
            messages.append(str(error))
        return await run(ctx, "pay", amount=1)

    office, messages = Office(), []
    await office.turn(body, allow(await office.turn(body)))
    assert messages == ["", ""]
