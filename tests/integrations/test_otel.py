"""Spans and metrics as the real SDK collects them, on Trio and on asyncio."""

import contextlib
import contextvars
import json
import subprocess
import sys

import anyio
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode, get_current_span

from dsh_sched import AbortSignal, Accept, Allow, ToolCall, ToolError, ToolRunContext, tool
from dsh_sched.integrations.otel import instrument
from dsh_sched.policies import mask_errors, permissions, retry
from dsh_sched.store import MemoryStore
from loops import open_runtime

pytestmark = pytest.mark.loops


class Telemetry:
    def __init__(self):
        self._exporter, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.providers = {
            "tracer_provider": TracerProvider(shutdown_on_exit=False),
            "meter_provider": MeterProvider([self._reader], shutdown_on_exit=False),
        }
        self.providers["tracer_provider"].add_span_processor(SimpleSpanProcessor(self._exporter))
        self.span = self.providers["tracer_provider"].get_tracer("test").start_as_current_span

    @contextlib.asynccontextmanager
    async def runtime(self, *tools, include_content=False, **options):
        async with open_runtime(**options) as runtime:
            for definition in tools:
                runtime.register(definition)
            self.dispose = instrument(runtime, include_content=include_content, **self.providers)
            yield runtime

    @property
    def spans(self):
        return self._exporter.get_finished_spans()

    def of(self, call_id):
        (span,) = [span for span in self.spans if span.attributes.get("gen_ai.tool.call.id") == call_id]
        return span

    def paths(self):
        by_id = {span.context.span_id: span for span in self.spans}

        def path(span):
            above = f"{path(by_id[span.parent.span_id])} > " if span.parent else ""
            return above + span.name.removeprefix("execute_tool ")

        return sorted(map(path, self.spans))

    def metric(self):
        (metric,) = self._reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        return metric

    def everything(self):
        return "".join(span.to_json() for span in self.spans)


@pytest.fixture
def otel(caplog):
    yield Telemetry()
    complaints = [
        r for r in caplog.get_records("call") if r.name.startswith("opentelemetry") or "listener" in r.message
    ]
    assert complaints == []


@tool(is_concurrency_safe=True)
async def double(n: int) -> int:
    """Twice a number."""
    await anyio.lowlevel.checkpoint()
    return 2 * n


@tool
async def crash() -> None:
    raise ConnectionError("the database is down")


def program(code):
    return ToolCall("p", "run_code", {"description": "A test", "code": code})


def exceptions(span):
    return [dict(event.attributes) for event in span.events if event.name == "exception"]


async def test_a_span_and_its_metric_follow_the_conventions(otel):
    uids = []

    async with otel.runtime(double) as runtime:
        runtime.on("tools/result", lambda execution, result: uids.append(execution.uid))
        await runtime.agent("chat-7").execute(ToolCall("c1", "double", {"n": 4}))
    (span,) = otel.spans
    assert (span.name, span.kind, span.status.status_code) == (
        "execute_tool double",
        SpanKind.INTERNAL,
        StatusCode.UNSET,
    )
    assert dict(span.attributes) == {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "double",
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": "c1",
        "gen_ai.tool.description": "Twice a number.",
        "dsh_sched.call.uid": uids[0],
        "dsh_sched.agent.name": "chat-7",
        "dsh_sched.agent.path": ("chat-7",),
    }
    assert [event.name for event in span.events] == ["dsh_sched.started", "dsh_sched.ended"]
    metric = otel.metric()
    (point,) = metric.data.data_points
    assert (metric.name, metric.unit) == ("gen_ai.execute_tool.duration", "s")
    assert dict(point.attributes) == {"gen_ai.tool.name": "double", "gen_ai.tool.type": "function"}
    assert (point.count, point.sum) == (1, (span.end_time - span.start_time) / 1e9)
    assert (point.explicit_bounds[0], point.explicit_bounds[-1], len(point.explicit_bounds)) == (0.01, 81.92, 14)


async def test_spans_nest_from_the_caller_through_programs_and_composites_to_bodies(otel):
    @tool(is_concurrency_safe=True)
    def threaded() -> None:
        with otel.span("sql"):
            pass

    @tool(is_concurrency_safe=True, timeout_ms=60_000)
    async def composite(ctx: ToolRunContext) -> None:
        with otel.span("step"):
            await ctx.scope.execute(ToolCall("", "threaded"), parent=ctx.token)
        async with ctx.scope.open_batch(parent=ctx.token) as batch:
            contextvars.Context().run(batch.submit, ToolCall("", "double", {"n": 1}))

    async def conversation(runtime, name, call):
        with otel.span(name) as request:
            await runtime.agent(name).run_batch([call, ToolCall("", "threaded")])
            assert get_current_span() is request

    async with (
        otel.runtime(double, threaded, composite, mode="both") as runtime,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(conversation, runtime, "a", ToolCall("", "composite"))
        tasks.start_soon(
            conversation, runtime, "b", program("await asyncio.gather(tools.threaded(), tools.double(n=1))")
        )
    assert otel.paths() == [
        "a",
        "a > composite",
        "a > composite > double",
        "a > composite > step",
        "a > composite > step > threaded",
        "a > composite > step > threaded > sql",
        "a > threaded",
        "a > threaded > sql",
        "b",
        "b > run_code",
        "b > run_code > double",
        "b > run_code > threaded",
        "b > run_code > threaded > sql",
        "b > threaded",
        "b > threaded > sql",
    ]


async def test_the_spans_of_policy_nest_and_a_body_does_even_if_a_listener_ahead_admits_it(otel):
    @tool
    async def work() -> None:
        with otel.span("body"):
            pass

    async def approver(request):
        with otel.span("question"):
            return "allowed-once"

    async def allow(execution, next):
        return Allow()

    async with otel.runtime(work) as runtime:
        stop_asking = permissions(runtime, ask=["work"])
        await runtime.agent("a", approver=approver).execute(ToolCall("", "work"))
        stop_asking()
        runtime.on("tools/pre-execute", allow, prepend=True)
        await runtime.execute(ToolCall("", "work"))
    assert otel.paths() == ["work", "work", "work > body", "work > body", "work > question"]


async def test_every_call_that_is_refused_or_fails_has_one_span_with_its_cause(otel):
    stop = AbortSignal()

    @tool
    async def hang() -> None:
        stop.abort()
        await anyio.sleep_forever()

    calls = {
        "PERMISSION_DENIED": ("denied", {}),
        "NOT_APPROVED": ("asked", {}),
        "_OTHER": ("guarded", {}),
        "UNKNOWN_TOOL": ("made up \ud800" * 100, {}),
        "INVALID_ARGS": ("double", {"n": object()}),
        "ConnectionError": ("crash", {}),
        "ABORTED": ("hang", {}),
        "ABORTED_BEFORE_DISPATCH": ("double", {"n": 1}),
    }

    refused = [tool(lambda: None, name=name) for name in ("denied", "asked", "guarded")]
    async with otel.runtime(double, crash, hang, *refused) as runtime:
        permissions(runtime, deny=["denied"], ask=["asked"])
        runtime.guard(lambda execution: "no" if execution.name == "guarded" else None)
        await runtime.run_batch([ToolCall(cause, *call) for cause, call in calls.items()], signal=stop)
    assert len(otel.spans) == len(calls)
    for cause in calls:
        assert (otel.of(cause).attributes["error.type"], otel.of(cause).status.status_code) == (cause, StatusCode.ERROR)
    assert len(otel.of("UNKNOWN_TOOL").name.encode()) < 400
    counted = {p.attributes["error.type"]: p.attributes["gen_ai.tool.name"] for p in otel.metric().data.data_points}
    assert counted == {cause: "_OTHER" if cause == "UNKNOWN_TOOL" else name for cause, (name, _) in calls.items()}


async def test_the_calls_that_a_program_leaves_behind_end_their_spans(otel):
    @tool
    async def hang() -> None:
        await anyio.sleep_forever()

    async with otel.runtime(hang, mode="ptc") as runtime:
        await runtime.execute(
            program("t = [asyncio.ensure_future(tools.hang()) for _ in 'ab']\nawait asyncio.sleep(0.05)")
        )
    assert otel.paths() == ["run_code", "run_code > hang", "run_code > hang"]


async def test_a_span_has_the_class_and_place_of_its_exception_and_none_that_a_retry_got_past(otel):
    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError

    failures = [OSError("busy")]

    @tool
    async def flaky() -> None:
        if failures:
            raise failures.pop()

    @tool
    async def odd() -> None:
        raise Unprintable

    async with otel.runtime(crash, flaky, odd) as runtime:
        mask_errors(runtime)
        retry(runtime, ["*"], delay_ms=0)
        await runtime.run_batch([ToolCall(name, name) for name in ("crash", "flaky", "odd")])
    (exception,) = exceptions(otel.of("crash"))
    assert exception["exception.type"] == "ConnectionError"
    assert "the database is down" not in otel.everything()
    assert "in crash" in exception["exception.stacktrace"]
    assert [event.name for event in otel.of("flaky").events] == ["dsh_sched.started", "dsh_sched.ended"] * 2
    assert otel.of("flaky").status.status_code is StatusCode.UNSET
    assert exceptions(otel.of("odd"))[0]["exception.type"].endswith(".Unprintable")


@pytest.mark.parametrize("include_content", [False, True])
async def test_content_is_recorded_only_when_asked_for_and_never_past_masking_or_redaction(otel, include_content):
    @tool(secret=["card"])
    async def pay(card: str, memo: str) -> str:
        if memo == "private-refused":
            raise ToolError(f"cannot pay for {memo}")
        return "unredacted"

    async def redact(execution, result, next):
        return await next() if result.is_error else Accept(content="private-receipt")

    async with otel.runtime(pay, include_content=include_content, mode="both") as runtime:
        runtime.on("tools/post-execute", redact)
        calls = [
            ToolCall("paid", "pay", {"card": "card-number", "memo": "private-é"}),
            ToolCall("refused", "pay", {"card": "card-number", "memo": "private-refused"}),
            ToolCall("invalid", "pay", {"card": ["card-number"], "memo": ["private-list"]}),
            ToolCall("misspelt", "pai", {"card": "card-number"}),
            program("print('private-output')\n1 / 0"),
        ]
        await runtime.run_batch(calls)
    assert "card-number" not in otel.everything()
    assert "unredacted" not in otel.everything()
    assert ("private-" in otel.everything()) is include_content
    assert exceptions(otel.of("refused"))[0]["exception.type"].endswith("ToolError")
    if include_content:
        assert json.loads(otel.of("paid").attributes["gen_ai.tool.call.arguments"])["memo"] == "private-é"
        assert otel.of("paid").attributes["gen_ai.tool.call.result"] == "private-receipt"
        assert otel.of("refused").status.description == "Error: cannot pay for private-refused"


async def test_a_call_under_two_instrumented_scopes_has_one_span_and_is_counted_once(otel):
    async with otel.runtime(double) as runtime:
        agent = runtime.agent("watched")
        instrument(agent, include_content=True, **otel.providers)
        await agent.execute(ToolCall("below", "double", {"n": 1}))
        await runtime.execute(ToolCall("above", "double", {"n": 1}))
    assert otel.of("below").attributes["gen_ai.tool.call.result"] == "2"
    assert "gen_ai.tool.call.result" not in otel.of("above").attributes
    assert [point.count for point in otel.metric().data.data_points] == [2]


async def test_a_suspended_call_has_a_span_that_is_no_error_and_another_when_it_resumes(otel):
    @tool
    async def pay() -> None: ...

    def spans():
        return sorted((s.name.split()[1], "dsh_sched.suspended" in s.attributes, s.status.is_ok) for s in otel.spans)

    async with otel.runtime(double, pay, mode="both", store=MemoryStore()) as runtime:
        permissions(runtime, ask=["pay"])
        calls = [program("await tools.double(n=1)\nawait tools.pay()"), ToolCall("behind", "double", {"n": 1})]
        (pending,) = (await runtime.run_batch(calls, run_id="r")).pending
        first = [("double", False, True), ("double", True, True), ("pay", True, True), ("run_code", True, True)]
        assert spans() == first
        await runtime.resume("r", {pending.id: "allowed-once"})
        assert spans() == sorted([*first, *((name, False, True) for name in ("double", "pay", "run_code"))])


async def test_after_the_disposer_a_call_under_way_ends_its_span_and_no_other_gets_one(otel):
    @tool
    async def dispose() -> None:
        otel.dispose()

    async with otel.runtime(dispose, double) as runtime:
        await runtime.execute(ToolCall("", "dispose"))
        await runtime.execute(ToolCall("", "double", {"n": 1}))
    assert otel.paths() == ["dispose"]


def test_importing_without_the_extra_says_what_to_install():
    code = "import sys; sys.modules['opentelemetry'] = None; import dsh_sched.integrations.otel"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'dsh-sched[otel]'" in done.stderr.splitlines()[-1]
