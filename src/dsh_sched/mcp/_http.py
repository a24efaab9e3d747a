"""An HTTP client on which every cancellation reaches the server, however many calls are running.

On the 2025 protocols a call is one POST, and its cancellation another. Three things stand in the way:

- A cap on connections would keep a cancellation waiting behind the very calls that it should end. There is none.
- The SDK posts notifications one at a time, and drops those that have waited five seconds. So we tell it at once
  that a cancellation was accepted, and post them all together.
- A server need not answer a cancelled call, which would then hold its socket for good. So we hang up on it.
"""

import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, TypeVar, cast

import anyio
import anyio.abc
import httpx2
from mcp.client.oauth import OAuthError

from ._tasks import ungrouped

_T = TypeVar("_T")
_CANCEL_SECONDS = 5
# A cancellation that overtakes its call is ignored. Not every server shows that a call has arrived.
_ARRIVAL_SECONDS = 0.5


class HttpClient(httpx2.AsyncClient):
    """``refusal`` is the response to the last POST, if that was an error. The SDK's errors leave out its status."""

    def __init__(self, headers: Mapping[str, str], auth: httpx2.Auth | None) -> None:
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=20)
        # The config's own timeouts bound every wait.
        super().__init__(headers=headers, auth=auth, timeout=None, limits=limits)
        self.refusal: httpx2.Response | None = None
        self._open_calls: dict[object, _OpenCall] = {}
        self._endpoint: httpx2.URL | None = None  # Where the redirects that the SDK trusts have led.
        self._tasks: anyio.abc.TaskGroup | None = None

    @contextlib.asynccontextmanager
    async def posting_cancellations(self) -> AsyncIterator[None]:
        """Leaving the block waits for those under way, for `_CANCEL_SECONDS` at most."""
        with ungrouped():
            async with anyio.create_task_group() as self._tasks:
                try:
                    yield
                finally:
                    self._tasks = None

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        if request.method != "POST":
            return await super().send(request, **options)
        match json.loads(await request.aread()):
            case {"method": "notifications/cancelled", "params": {"requestId": call_id}} if self._tasks is not None:
                self._tasks.start_soon(self._cancel, request, self._open_calls.get(call_id))
                return httpx2.Response(202, request=request)
            case {"method": "tools/call", "id": call_id}:
                response = await self._send_call(call_id, request, options)
            case _:
                response = await super().send(request, **options)
        self.refusal = response if response.is_error else None
        if response.is_success:
            self._endpoint = request.url
        return response

    async def _send_call(self, call_id: object, request: httpx2.Request, options: dict[str, Any]) -> httpx2.Response:
        call = _OpenCall(lambda: self._open_calls.pop(call_id, None))
        self._open_calls[call_id] = call
        try:
            response = await call.wait_for(super().send(request, **options))
        except BaseException:
            del self._open_calls[call_id]
            raise
        call.take_over_body(response)
        return response

    async def _cancel(self, request: httpx2.Request, call: "_OpenCall | None") -> None:
        request.url = self._endpoint or request.url
        with anyio.move_on_after(_CANCEL_SECONDS, shield=True), contextlib.suppress(httpx2.HTTPError, OAuthError):
            if call is not None:
                await call.wait_until_arrived()
            await super().send(request)
        if call is not None:
            call.hang_up()


class _OpenCall(httpx2.AsyncByteStream):
    """A call's POST, and then its response's body, with a way for another task to end the wait for either."""

    def __init__(self, on_close: Callable[[], object]) -> None:
        self._on_close = on_close
        self._has_response = anyio.Event()
        self._arrives_by = anyio.current_time() + _ARRIVAL_SECONDS
        self._is_hung_up = False
        self._wait = anyio.CancelScope()

    def take_over_body(self, response: httpx2.Response) -> None:
        self._body = cast(httpx2.AsyncByteStream, response.stream)
        self._chunks = aiter(self._body)
        response.stream = self
        self._has_response.set()

    async def wait_until_arrived(self) -> None:
        with anyio.CancelScope(deadline=self._arrives_by):
            await self._has_response.wait()

    def hang_up(self) -> None:
        self._is_hung_up = True
        self._wait.cancel()

    async def wait_for(self, step: Awaitable[_T]) -> _T:
        with anyio.CancelScope() as self._wait:
            if self._is_hung_up:
                self._wait.cancel()
            return await step
        raise httpx2.ReadError("the call was cancelled")

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        return await self.wait_for(anext(self._chunks))

    async def aclose(self) -> None:
        self._on_close()
        await self._body.aclose()
