"""No unexpected exception's words reach the model, a program, activity or the log, wherever it is raised."""

import datetime
import json
import logging

import anyio
import pytest

from dsh_sched import Ask, ToolCall, ToolError, ToolRunContext, tool
from dsh_sched.policies import mask_errors, show_errors
from loops import open_runtime

pytestmark = pytest.mark.loops

SECRET = "postgresql://app:hunter2@db/shop"


def leak(*args):
    raise ValueError(SECRET)


async def leak_later(*args):
    leak()


def leak_group(*args):
    raise ExceptionGroup(SECRET, [OSError(SECRET), ExceptionGroup("inner", [KeyError(SECRET)])])


async def fine() -> str:
    return "fine"


def in_thread() -> str:
    leak()


async def on_the_loop() -> str:
    leak()


async def in_a_task_group() -> str:
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(leak_later)
        tasks.start_soon(leak_later)


def in_a_lazy_value() -> list[datetime.date]:
    return map(leak, [1])


async def in_a_nested_call(ctx: ToolRunContext) -> str:
    raise ToolError((await ctx.scope.execute(ToolCall("", "inner"), parent=ctx.token)).text)


def body(function, **options):
    return lambda scope: scope.register(tool(function, name="work", **options))


def policy(event, listener):
    async def only_work(execution, *rest):
        return await (listener() if execution.name == "work" else rest[-1]())

    return lambda scope: (body(fine)(scope), scope.on(event, only_work))


PLACES = {
    **{f.__name__: body(f) for f in (in_thread, on_the_loop, in_a_task_group, in_a_lazy_value, in_a_nested_call)},
    **{
        hook: body(fine, **{hook: leak})
        for hook in ("render", "presentation_meta", "project_content", "finalize_content")
    },
    "group in render": body(fine, render=leak_group),
    **{event: policy(event, leak_later) for event in ("tools/pre-execute", "tools/execute", "tools/post-execute")},
    "guard": lambda scope: (body(fine)(scope), scope.guard(lambda e: leak() if e.name == "work" else None)),
}


async def run(set_up, call=None, **options):
    """Runs one call in an agent. Gives its result, and all that the log and activity were told."""
    told = []
    async with open_runtime(mode="both" if call else "native", log=told) as runtime:
        runtime.on("tools/activity", lambda activity: told.append(activity.to_json()))
        runtime.register(tool(on_the_loop, name="inner"))
        agent = runtime.agent("agent", **options)
        set_up(agent)
        return await agent.execute(call or ToolCall("c1", "work")), json.dumps(told)


def reported(caplog):
    return {record.args[0]: caplog.handler.format(record) for record in caplog.records if record.levelname == "ERROR"}


@pytest.mark.parametrize("place", PLACES)
async def test_the_model_gets_a_reference_and_the_logger_the_cause(place, caplog):
    result, told = await run(PLACES[place])
    ((reference, report),) = reported(caplog).items()
    assert result.is_error
    assert result.text.count(f"an internal error occurred (reference {reference})") == 1
    assert SECRET in report
    assert reference in told
    assert "hunter2" not in told + repr(result)


async def test_a_program_that_catches_the_error_or_dies_of_it_has_only_the_reference(caplog):
    code = "try:\n    await tools.inner()\nexcept Exception as error:\n    print(repr(error), vars(error))\n    raise"
    result, told = await run(lambda scope: None, ToolCall("c1", "run_code", {"description": "Look", "code": code}))
    (reference,) = reported(caplog)
    assert result.error.info.code == "CODE_RUN_FAILED"
    assert result.text.count(reference) >= 2
    assert "hunter2" not in told + repr(result)


async def test_a_tool_error_keeps_its_words_but_not_those_of_its_cause_or_its_group(caplog):
    async def refuse() -> str:
        raise ToolError("no such order", code="NOT_FOUND") from OSError(SECRET)

    async def both() -> str:
        raise ExceptionGroup("two", [ToolError("no such order", code="NOT_FOUND"), OSError(SECRET)])

    result, told = await run(body(refuse))
    assert (result.text, reported(caplog)) == ("Error: no such order", {})
    assert "hunter2" not in told
    result, told = await run(body(both))
    (reference,) = reported(caplog)
    assert result.text == f"Error: no such order; an internal error occurred (reference {reference})"
    assert result.error.info.code == "NOT_FOUND"


async def test_an_approver_or_a_classifier_that_raises_tells_only_the_logger(caplog):
    async def ask():
        return Ask()

    result, told = await run(policy("tools/pre-execute", ask), approver=leak_later)
    assert result.error.info.code == "NOT_APPROVED"
    assert "hunter2" not in told + repr(result)
    result, told = await run(body(fine, claims=leak))
    assert result.error.info.code == "CLAIMS_FAILED"
    assert "hunter2" not in told + repr(result)
    assert [SECRET in report for report in reported(caplog).values()] == [True, True]


async def test_a_logger_that_fails_lets_nothing_out():
    def refuse_errors(record):
        return leak() if record.levelname == "ERROR" else True

    logging.getLogger("dsh_sched").addFilter(refuse_errors)
    try:
        result, told = await run(body(on_the_loop))
    finally:
        logging.getLogger("dsh_sched").removeFilter(refuse_errors)
    assert result.is_error
    assert "hunter2" not in told + repr(result)


async def test_a_listener_may_word_an_exception():
    async with open_runtime() as runtime:
        body(on_the_loop)(runtime)
        runtime.on("tools/error", lambda execution, error: "the database is down")
        assert (await runtime.execute(ToolCall("", "work"))).text == "Error: the database is down"


async def test_the_nearest_scope_decides_which_types_are_shown():
    async def shown(*scopes):
        return [SECRET in (await scope.execute(ToolCall("", "work"))).text for scope in scopes]

    async with open_runtime() as runtime:
        body(on_the_loop)(runtime)
        middle = runtime.agent("middle")
        inner = middle.agent("inner")
        show_errors(runtime, OSError)
        assert await shown(runtime, middle, inner) == [False, False, False]
        hide = show_errors(runtime, ValueError)
        unmask = mask_errors(middle)
        assert await shown(runtime, middle, inner) == [True, False, False]
        show_errors(inner, Exception)
        assert await shown(runtime, middle, inner) == [True, False, True]
        unmask()
        assert await shown(middle) == [True]
        hide()
        assert await shown(runtime, middle, inner) == [False, False, True]
        with pytest.raises(TypeError, match="exception classes"):
            show_errors(runtime)
