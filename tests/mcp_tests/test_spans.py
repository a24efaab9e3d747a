"""The spans that the SDK makes by itself say that a request failed, and not in whose words."""

import mcp.shared._otel
import pytest
from mcp import MCPError
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from dsh_sched import open_runtime
from mcp_tests.rig import SDK_STREAMS, call
from mcp_tests.test_served_scope import client_of

pytestmark = SDK_STREAMS


@pytest.fixture
def exporter(monkeypatch):
    """The SDK uses the global provider, which can be set only once in a process."""
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    name = mcp.shared._otel._tracer._instrumenting_module_name
    monkeypatch.setattr(mcp.shared._otel, "_tracer", provider.get_tracer(name))
    return exporter


async def test_a_servers_error_reaches_the_model_and_no_span(remote, exporter):
    async with remote.mounted() as scope:
        result = await call(scope, "s__act", do="refuse")
    assert "no such project" in result.text
    (span,) = [span for span in exporter.get_finished_spans() if "tools/call" in span.name]
    assert (span.status.status_code, span.attributes["error.type"]) == (StatusCode.ERROR, "-32602")
    assert "no such project" not in span.to_json()


async def test_the_error_of_a_served_scope_reaches_the_client_and_no_span_of_the_server(exporter):
    async with open_runtime() as runtime, client_of(runtime, "auto") as client:
        with pytest.raises(MCPError, match="unknown tool"):
            await client.call_tool("missing", {})
    (span,) = [s for s in exporter.get_finished_spans() if s.kind is SpanKind.SERVER and "tools/call" in s.name]
    assert (span.status.status_code, span.status.description) == (StatusCode.ERROR, None)
