"""Whatever a tool or listener raises or returns, its call gets a sound result and the batch goes on."""

import asyncio
import json

import anyio
import pytest

from dsh_sched import (
    Accept,
    Allow,
    Deny,
    ImageBlock,
    TextBlock,
    ToolCall,
    ToolError,
    ToolErrorInfo,
    ToolExecutionFailure,
    ToolExecutionSuccess,
    ToolFailure,
    ToolOutputDefinition,
    policies,
)
from dsh_sched.log import read_log
from loops import open_runtime
from reference.reference_kit import AROUND, POST, PRE, answering, call, code_of, failing, make, raising, recording

pytestmark = pytest.mark.loops


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no text")

    __repr__ = __str__


class Untouchable(Exception):
    def __getattribute__(self, name):
        raise RuntimeError("no attributes")


class Frozen(Exception):
    def __setattr__(self, name, value):
        raise RuntimeError("no changes")


class Uninitialised(ToolError):
    def __init__(self):
        pass


class Base(BaseException):
    pass


class Treacherous(dict):
    def __iter__(self):
        raise RuntimeError("no keys")

    keys = items = __iter__


class Impostor:
    @property
    def __class__(self):
        raise RuntimeError("no class")


def nested(error, depth):
    for _ in range(depth):
        error = ExceptionGroup("group", [error])
    return error


def circular():
    rows = []
    rows.append(rows)
    return rows


EXCEPTIONS = {
    "unprintable": Unprintable,
    "untouchable": Untouchable,
    "frozen": Frozen,
    "uninitialised": Uninitialised,
    "base": Base,
    "stop iteration": StopIteration,
    "generator exit": GeneratorExit,
    "asyncio's cancellation": asyncio.CancelledError,
    "memory": MemoryError,
    "surrogate": lambda: ValueError("\ud800"),
    "bad code": lambda: ToolError("x", code=object()),
    "bad meta": lambda: ToolError("x", meta={1}),
    "group": lambda: nested(Unprintable(), 50),
}
PLACES = ["async body", "thread", "render", "meta", "project", "finalize", "guard", PRE, AROUND, POST]


def install(scope, place, plain, waiting):
    """Register the tool ``bad``, with a callback in ``place`` that no other tool meets."""
    options = {
        "async body": {"body": waiting},
        "thread": {"body": plain},
        "render": {"output": ToolOutputDefinition({}, plain)},
        "meta": {"output": ToolOutputDefinition({}, None, plain)},
        "project": {"project_content": plain},
        "finalize": {"finalize_content": plain},
    }
    scope.register(make("bad", "secret", is_concurrency_safe=True, **options.get(place, {})))
    if place == "guard":
        scope.guard(lambda execution: plain() if execution.name == "bad" else None)
    elif place not in options:
        scope.on(place, lambda execution, *rest: waiting() if execution.name == "bad" else rest[-1]())


async def assert_contained(path, place, plain, waiting):
    async with open_runtime(log=path) as runtime:
        runtime.register(make(is_concurrency_safe=True))
        install(runtime, place, plain, waiting)
        batch = await runtime.run_batch([ToolCall("", name, {}) for name in ("t", "bad", "t")])
    assert [result.is_error for result in batch.results] == [False, True, False]
    assert batch.results[1].text.startswith("Error: ")
    assert "secret" not in batch.results[1].text
    assert [e["data"]["isError"] for e in read_log(path) if e["type"] == "tool/result"] == [False, True, False]


@pytest.fixture(autouse=True)
def lenient_logging(monkeypatch):
    """As in production, where a record that cannot be formatted raises nothing."""
    monkeypatch.setattr("logging.raiseExceptions", False)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("error", EXCEPTIONS.values(), ids=EXCEPTIONS)
async def test_a_hostile_exception_fails_its_own_call_alone(tmp_path, place, error):
    await assert_contained(tmp_path / "log", place, raising(error()), failing(error()))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "answer", [object, Impostor, circular, lambda: Treacherous(a=1), lambda: [{1}], lambda: float("nan")]
)
async def test_a_hostile_answer_fails_its_own_call_alone(tmp_path, place, answer):
    await assert_contained(tmp_path / "log", place, lambda *_: answer(), answering(answer()))


@pytest.mark.parametrize(
    ("place", "answer"),
    [
        *((event, None) for event in (PRE, AROUND, POST)),
        (PRE, Allow),
        (PRE, True),
        (PRE, Accept()),
        (POST, Deny("wrong stage")),
        (POST, ToolExecutionSuccess("a result is no decision")),
        (POST, Accept(value={1})),
        ("guard", True),
        ("guard", False),
        ("render", None),
        ("render", [TextBlock(1)]),
        ("finalize", [ImageBlock("image/png", None)]),
        (AROUND, ToolExecutionFailure(ToolFailure("x"), [object()])),
        (AROUND, ToolExecutionFailure(ToolFailure("x"), meta={1})),
        (AROUND, ToolExecutionFailure("not a failure", [])),
        (AROUND, ToolExecutionSuccess(1, additional_contexts=["not a message"])),
    ],
)
async def test_an_answer_of_the_wrong_kind_fails_the_call(tmp_path, place, answer):
    await assert_contained(tmp_path / "log", place, lambda *_: answer, answering(answer))


async def test_a_malformed_result_still_reaches_finalize_content_once(runtime):
    seen = []
    output = ToolOutputDefinition({}, None, lambda *_: {1})
    runtime.register(make(output=output, finalize_content=lambda execution, result: seen.append(code_of(result))))
    await call(runtime)
    assert seen == ["INVALID_TOOL_OUTPUT"]


async def test_a_shown_exception_gives_only_its_message_and_its_traceback_goes_to_logging(runtime, caplog):
    error = OSError("disk full")
    policies.show_errors(runtime, OSError)
    runtime.register(make(body=failing(error)))
    assert (await call(runtime)).error == ToolFailure("disk full")
    assert [record.exc_info[1] for record in caplog.records] == [error]


async def test_an_exception_group_shows_its_real_cause(runtime):
    class QuotaError(ToolError):
        code = "QUOTA"

    async def body(args, ctx):
        async with anyio.create_task_group(), anyio.create_task_group() as group:
            group.start_soon(anyio.sleep_forever)
            group.start_soon(failing(QuotaError("over quota")))

    runtime.register(make(body=body))
    policies.show_errors(runtime, Exception)
    runtime.register(make("two", body=failing(ExceptionGroup("both", [ValueError("a"), nested(OSError("b"), 2)]))))
    assert (await call(runtime)).error == ToolFailure("over quota", ToolErrorInfo("QuotaError", "QUOTA"))
    assert (await call(runtime, "two")).text == "Error: a; b"


async def test_a_wrapper_cannot_run_the_body_after_the_call_has_ended(runtime):
    trace, kept = [], []

    async def wrapper(execution, next):
        kept.append(next)
        return ToolExecutionSuccess("cached")

    runtime.register(make(body=recording(trace)))
    runtime.on(AROUND, wrapper)
    await call(runtime)
    with pytest.raises(RuntimeError):
        await kept[0]()
    assert trace == []


async def test_listeners_that_change_the_listeners_affect_later_calls_only(runtime):
    async def once(execution, next):
        dispose()
        runtime.on(PRE, answering(Deny("later")))
        return await next()

    runtime.register(make())
    dispose = runtime.on(PRE, once)
    assert [(await call(runtime)).text for _ in range(2)] == ["ok", "Error: later"]


async def test_a_huge_invalid_argument_gets_a_short_message(runtime):
    runtime.register(
        make(parameters={"type": "object", "properties": {"rows": {"type": "array", "items": {"type": "null"}}}})
    )
    result = await call(runtime, arguments={"rows": ["x" * 10_000] * 200})
    assert code_of(result) == "INVALID_ARGS"
    assert len(json.dumps(result.text)) < 10_000
