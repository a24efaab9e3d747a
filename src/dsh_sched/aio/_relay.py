"""One async function of the user's, run as a task on their loop while the core awaits it on Trio.

- The Trio side returns only once the task has ended. It cancels the task at most once, so clean-up may await.
- All of one call's code runs in one `contextvars.Context` on the loop. So what a listener sets reaches the body,
  and a token from one listener can be reset by another. The core's context for the call only points to it.
"""

import asyncio
import contextvars
import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

import outcome
import trio

from ._bridge import Bridge
from ._promise import Outcome, Promise, capture_in, is_cancellation

_call_context: contextvars.ContextVar[tuple[object, contextvars.Context]] = contextvars.ContextVar("call_context")


def copy_of_context() -> contextvars.Context:
    """The variables of the current call or, before any of its code has run, of what made the call."""
    known = _call_context.get(None)
    return contextvars.copy_context() if known is None else known[1].copy()


def context_of(owner: object) -> contextvars.Context:
    """The one context for the code of ``owner``, which stands for the current call."""
    known = _call_context.get(None)
    if known is None or known[0] is not owner:
        known = (owner, copy_of_context())
        _call_context.set(known)
    return known[1]


class Relay:
    def __init__(
        self,
        bridge: Bridge,
        function: Callable[..., Any],
        *args: object,
        next: Callable[[], Awaitable[object]] | None = None,
    ) -> None:
        self._bridge = bridge
        self._function = function
        self._args = args if next is None else (*args, self._next_on_loop)
        self._next: Any = next
        # Trio's.
        self._news = trio.Event()
        self._request: Callable[[], Awaitable[None]] | None = None
        self._result: Outcome | None = None
        self._cancel_sent = False
        # The loop's.
        self._task: asyncio.Task[Outcome]
        self._in_next = False

    # On Trio's thread.

    async def run(self, context: contextvars.Context) -> Any:
        self._bridge.post_to_loop(functools.partial(self._start, context))
        while self._result is None:
            try:
                with trio.CancelScope(shield=self._cancel_sent):
                    await self._news.wait()
                self._news = trio.Event()
            except trio.Cancelled:
                # A turn later, so that the task first starts, or sees what its next() has just returned.
                self._cancel(lambda: self._bridge.loop.call_soon(self._task.cancel))
            while request := self._request:
                self._request = None
                await request()
        if is_cancellation(self._result):
            await trio.lowlevel.checkpoint_if_cancelled()
            raise RuntimeError("its task was cancelled, though the call was not")
        return self._result.unwrap()

    def _cancel(self, how: Callable[[], object]) -> None:
        if not self._cancel_sent:
            self._cancel_sent = True
            self._bridge.post_to_loop(how)

    async def _next_on_trio(
        self, scope: trio.CancelScope, promise: Promise, context: contextvars.Context | None
    ) -> None:
        owner, own = _call_context.get()
        token = _call_context.set((owner, own if context is None else context))
        result = await capture_in(scope, self._next)
        _call_context.reset(token)
        if is_cancellation(result) and not scope.cancel_called:
            self._cancel(lambda: self._task.cancel())  # At once, so that next() raises the only CancelledError.
        self._bridge.post_to_loop(functools.partial(promise.settle, result))

    def _on_request(self, request: Callable[[], Awaitable[None]]) -> None:
        self._request = request
        self._news.set()

    def _on_result(self, result: Outcome) -> None:
        self._result = result
        self._news.set()

    # On the loop's thread.

    def _start(self, context: contextvars.Context) -> None:
        # Not through the loop's task factory: an eager task would run before it is known here.
        self._task = asyncio.Task(self._call(), name="dsh-sched", context=context)
        self._task.add_done_callback(self._report)

    async def _call(self) -> Outcome:
        try:
            pending = self._function(*self._args)
            if not inspect.isawaitable(pending):
                raise TypeError(f"{getattr(self._function, '__qualname__', self._function)} must be an async function")
            return outcome.Value(await pending)
        except BaseException as error:  # A SystemExit that left the task would stop the loop before the drain.
            return outcome.Error(error)

    def _report(self, task: asyncio.Task[Outcome]) -> None:
        result = outcome.Error(asyncio.CancelledError()) if task.cancelled() else task.result()
        self._bridge.post_to_trio(functools.partial(self._on_result, result), in_turn=self._next is not None)

    async def _next_on_loop(self) -> Any:
        if self._in_next or self._task.done():
            raise RuntimeError("next() may be called again only after it has returned, and inside the listener")
        context = None if asyncio.current_task() is self._task else contextvars.copy_context()
        scope, promise = trio.CancelScope(), Promise()
        request = functools.partial(self._next_on_trio, scope, promise, context)
        self._bridge.post_to_trio(functools.partial(self._on_request, request), in_turn=True)
        self._in_next = True
        try:
            return await promise.finish(lambda: self._bridge.post_to_trio(scope.cancel))
        finally:
            self._in_next = False
