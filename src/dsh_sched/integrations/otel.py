"""Spans and a duration metric for tool calls, by OpenTelemetry's GenAI conventions.

A span follows its call's activity, since that alone tells of every call: it starts at ``queued``, which is heard
in the caller's context, and ends at ``committed`` or ``suspended``. The other listeners add what activity leaves
out. Each call has a copy of the context variables that ends with it, so a span that is made current there is
never detached.

No span gets an exception's message. With content, a failure's text is the one that the model gets.
"""

import json
import time
import traceback
from collections.abc import Awaitable, Callable
from importlib.metadata import version

import attrs

from dsh_sched import Activity, PreToolDecision, Scope, ToolExecution, ToolExecutionResult

from ._extras import needs_extra

with needs_extra("otel"):
    from opentelemetry import context, metrics, trace

__all__ = ["instrument"]

_BUCKETS = [0.01 * 2**step for step in range(14)]  # As the conventions advise.
_OTHER = "_OTHER"
_MAX_NAME = 200
_CURRENT_CALL = context.create_key("dsh_sched.call")
# By the providers and the call's uid, so that a call has one span even if several scopes above it are instrumented.
_open_spans: dict[tuple[object, str], "_OpenSpan"] = {}


def instrument(
    scope: Scope,
    *,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
    include_content: bool = False,
) -> Callable[[], None]:
    """Give every call of ``scope``, and of those below it, an ``execute_tool`` span. Returns its disposer.

    The providers default to the global ones. Arguments and results are recorded only with ``include_content``.
    After the disposer, calls that are under way still end their spans.
    """
    if not isinstance(include_content, bool):
        raise TypeError(f"include_content must be True or False, not {include_content!r}")
    tracer = trace.get_tracer("dsh_sched", version("dsh-sched"), tracer_provider)
    durations = metrics.get_meter("dsh_sched", version("dsh-sched"), meter_provider).create_histogram(
        "gen_ai.execute_tool.duration",
        unit="s",
        description="The time from a tool call's submission to its result.",
        explicit_bucket_boundaries_advisory=_BUCKETS,
    )
    providers = (tracer_provider or trace.get_tracer_provider(), meter_provider or metrics.get_meter_provider())
    return _Tracing(scope, providers, tracer, durations, include_content).dispose


@attrs.define(eq=False)
class _OpenSpan:
    span: trace.Span
    uid: str
    tool_name: str  # For the metric.
    start_ns: int
    include_content: bool
    is_described: bool = False
    errors: list[tuple[int, BaseException]] = attrs.Factory(list)  # Of the latest attempt, each with its time.

    def make_current(self) -> None:
        if context.get_value(_CURRENT_CALL) != self.uid:
            context.attach(context.set_value(_CURRENT_CALL, self.uid, trace.set_span_in_context(self.span)))


class _Tracing:
    def __init__(
        self, scope: Scope, providers: object, tracer: trace.Tracer, durations: metrics.Histogram, include_content: bool
    ) -> None:
        self._providers = providers
        self._tracer = tracer
        self._durations = durations
        self._include_content = include_content
        self._open: dict[str, _OpenSpan] = {}
        self._is_disposed = False
        self._disposers = [
            scope.on("tools/activity", self._on_activity, prepend=True),
            scope.on("tools/pre-execute", self._on_admission, prepend=True),
            scope.on("tools/error", self._on_error),
            scope.on("tools/result", self._on_result),
        ]

    def dispose(self) -> None:
        self._is_disposed = True
        self._leave_if_done()

    def _leave_if_done(self) -> None:
        if self._is_disposed and not self._open:
            for dispose in self._disposers:
                dispose()

    def _on_activity(self, activity: Activity) -> None:
        if activity.kind == "queued" and not self._is_disposed:
            return self._start(activity)
        call = self._open.get(activity.uid)
        if call is None:
            return
        if activity.kind in ("committed", "suspended"):
            del self._open[activity.uid], _open_spans[self._providers, activity.uid]
            self._leave_if_done()
            self._end(call, activity.result)
        elif activity.kind != "progress":
            call.span.add_event(f"dsh_sched.{activity.kind}")
        if activity.kind == "started":
            call.errors.clear()
            call.make_current()  # A listener ahead of ours may have admitted the call by itself.

    async def _on_admission(
        self, execution: ToolExecution, proceed: Callable[[], Awaitable[PreToolDecision]]
    ) -> PreToolDecision:
        call = self._open.get(execution.uid)
        if call is not None:
            call.make_current()
            self._describe(call, execution)
        return await proceed()

    def _on_error(self, execution: ToolExecution, error: BaseException) -> None:
        if execution.uid in self._open:
            self._open[execution.uid].errors.append((time.time_ns(), error))

    def _on_result(self, execution: ToolExecution, result: ToolExecutionResult) -> None:
        if execution.uid in self._open:
            self._describe(self._open[execution.uid], execution)

    def _start(self, activity: Activity) -> None:
        key = (self._providers, activity.uid)
        if key in _open_spans:
            _open_spans[key].include_content |= self._include_content
            return
        name = _exportable(activity.name[:_MAX_NAME])
        attributes: dict[str, str | list[str]] = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": name,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": _exportable(activity.call_id[:_MAX_NAME]),
            "dsh_sched.call.uid": activity.uid,
        }
        if activity.agent is not None:  # Not gen_ai.agent.name, which must have few values.
            attributes["dsh_sched.agent.name"] = _exportable(activity.agent)
            attributes["dsh_sched.agent.path"] = [_exportable(name) for name in activity.path]
        start_ns = time.time_ns()
        span = self._tracer.start_span(
            f"execute_tool {name}", self._parent_context(activity), attributes=attributes, start_time=start_ns
        )
        self._open[activity.uid] = _open_spans[key] = _OpenSpan(
            span, activity.uid, name, start_ns, self._include_content
        )

    def _parent_context(self, activity: Activity) -> context.Context | None:
        """The current one, unless a nested call is submitted from outside its parent's body."""
        parent = self._open.get(activity.parent_uid or "")
        if parent is None or context.get_value(_CURRENT_CALL) == parent.uid:
            return None
        return trace.set_span_in_context(parent.span)

    def _describe(self, call: _OpenSpan, execution: ToolExecution) -> None:
        if call.is_described:
            return
        call.is_described = True
        definition = execution.scope.get(execution.name)
        if definition is None:
            # A model can make up any number of names, and nothing says which of such a call's arguments are secret.
            call.tool_name = _OTHER
        elif call.span.is_recording():
            call.span.set_attribute("gen_ai.tool.description", _exportable(definition.description))
            if call.include_content and execution.arguments is not None:
                arguments = json.dumps(execution.masked_arguments, ensure_ascii=False)
                call.span.set_attribute("gen_ai.tool.call.arguments", _exportable(arguments))

    def _end(self, call: _OpenSpan, result: ToolExecutionResult | None) -> None:
        span, end_ns = call.span, max(time.time_ns(), call.start_ns)
        dimensions = {"gen_ai.tool.name": call.tool_name, "gen_ai.tool.type": "function"}
        if result is None:
            span.set_attribute("dsh_sched.suspended", True)
        elif result.error is not None:
            cause = _type_name(call.errors[0][1]) if call.errors else _OTHER
            dimensions["error.type"] = _exportable(result.error.info.code) if result.error.info else cause
            span.set_attribute("error.type", dimensions["error.type"])
            span.set_status(trace.StatusCode.ERROR, _exportable(result.text) if call.include_content else None)
            if span.is_recording():
                for time_ns, error in call.errors:
                    span.add_event("exception", _exception_attributes(error), time_ns)
        elif call.include_content and span.is_recording():
            # The text, as the value would go round whatever policy has redacted or spilled.
            span.set_attribute("gen_ai.tool.call.result", _exportable(result.text))
        span.end(end_ns)
        self._durations.record((end_ns - call.start_ns) / 1e9, dimensions, trace.set_span_in_context(span))


def _exception_attributes(error: BaseException) -> dict[str, str]:
    """Its class and where it was raised. Its message may hold a key, and so may a line of source."""
    frames = [
        f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}\n'
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    return {"exception.type": _type_name(error), "exception.stacktrace": _exportable("".join(frames))}


def _type_name(error: BaseException) -> str:
    kind = type(error)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


def _exportable(text: str) -> str:
    """One lone surrogate would fail the export of a whole batch of spans."""
    return text.encode(errors="backslashreplace").decode()
