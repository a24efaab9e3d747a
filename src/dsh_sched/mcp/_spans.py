"""Keeping the words of errors out of the spans that the MCP SDK makes by itself.

The SDK gives every request a span, and puts in it a server's error message, or an exception with its traceback.
Either may quote an argument or a key. The SDK has no setting for that, but runs middleware while its span is the
current one. So the two methods that take the words are replaced, on that one span, and its status and codes stay.
"""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from opentelemetry.trace import Status, StatusCode, get_current_span

_T = TypeVar("_T")
_SDK_TRACER = "mcp-python-sdk"


async def keep_words_out_of_span(ctx: Any, call_next: Callable[[Any], Awaitable[_T]]) -> _T:
    """Middleware for a client or a server."""
    span: Any = get_current_span()
    tracer = getattr(span, "instrumentation_scope", None)
    if tracer is not None and tracer.name == _SDK_TRACER:
        set_status = span.set_status

        def set_bare_status(status: Status | StatusCode, description: str | None = None) -> None:
            set_status(status.status_code if isinstance(status, Status) else status)

        def record_type(exception: BaseException, *details: object, **options: object) -> None:
            span.add_event("exception", {"exception.type": type(exception).__qualname__})

        span.set_status, span.record_exception = set_bare_status, record_type
    return await call_next(ctx)
