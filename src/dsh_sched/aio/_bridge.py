"""A Trio run in a thread of its own, and the two ways of talking between it and an asyncio loop.

- A *post* does not wait. Posts arrive in order, and those made in one turn of a loop cross together.
- An *ask* blocks its thread until the answer comes. While the loop's thread waits, it answers all that Trio
  asks. While Trio's waits, it answers only what is asked on behalf of its own question. So the two never wait
  for each other, and the core is re-entered only by its own callbacks, as it would be under Trio alone.
"""

import asyncio
import contextlib
import contextvars
import functools
import math
import queue
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeAlias, TypeVar

import outcome
import trio

from ._promise import Outcome, Promise, capture_in

_T = TypeVar("_T")
_Job: TypeAlias = Callable[[], object]


class Bridge(trio.abc.Instrument):
    _token: trio.lowlevel.TrioToken
    _nursery: trio.Nursery
    _posts: trio.MemorySendChannel[list[tuple[_Job, bool]]]

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._loop_thread = threading.current_thread()
        self._trio_thread = threading.Thread(target=self._run_trio, name="dsh-sched runtime", daemon=True)
        self._started, self._ended = Promise(), Promise()
        self._closed = False
        self._for_trio: list[tuple[_Job, bool]] = []
        self._for_loop: list[_Job] = []
        self._loop_inbox: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._trio_inbox: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._answering = 0  # How many of Trio's questions the loop's thread is inside.
        self._held: set[trio.Event] = set()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._trio_thread.start()
        try:
            await self._started.finish(lambda: None)
            yield
        finally:
            self._closed = True
            if not self._ended.settled.is_set():
                for release in self._held:
                    self.post_to_trio(release.set)
                self.post_to_trio(self._posts.close)
            try:
                await self._ended.finish(lambda: None)
            finally:
                self._trio_thread.join()

    # On the loop's thread.

    def post_to_trio(self, job: _Job, *, in_turn: bool = False) -> None:
        """Trio runs the tasks that wake together in random order. One woken ``in_turn`` runs before later ones."""
        if not self._for_trio:
            self.loop.call_soon(self._send_to_trio)
        self._for_trio.append((job, in_turn))

    async def run(self, function: Callable[[], Awaitable[_T]]) -> _T:
        """Await a Trio function. Cancellation passes to it, and goes on once it has ended."""
        promise = Promise()
        result: _T = await promise.finish(self._start(function, promise.settle))
        return result

    @contextlib.asynccontextmanager
    async def enter(self, manager: contextlib.AbstractAsyncContextManager[_T]) -> AsyncIterator[_T]:
        """Hold a Trio context manager open for the length of the block. If the block raises, it is cancelled."""
        entered, left, release = Promise(), Promise(), trio.Event()
        host: asyncio.Task[Any] | None = None  # While the block runs.
        interrupted = False

        async def hold() -> None:
            async with manager as value:
                self.post_to_loop(lambda: entered.settle(outcome.Value(value)))
                await release.wait()

        def on_end(result: Outcome) -> None:
            nonlocal interrupted
            self._held.discard(release)
            entered.settle(result)
            left.settle(result)
            if host is not None and isinstance(result, outcome.Error):  # Such as a SystemExit from a body.
                interrupted = host.cancel()

        cancel = self._start(hold, on_end)
        self._held.add(release)
        try:
            await entered.settled.wait()
            host = asyncio.current_task()
            try:
                yield entered.result()
            finally:
                if interrupted and host is not None:
                    host.uncancel()
                host = None
        except BaseException as error:
            cancel()
            await left.drain()
            if isinstance(error, asyncio.CancelledError):
                left.raise_failure()
            raise
        self.post_to_trio(release.set)
        await left.finish(cancel)

    def _start(self, function: Callable[[], Awaitable[object]], on_end: Callable[[Outcome], object]) -> _Job:
        if self._closed:
            raise RuntimeError("the runtime is closed; run calls inside its `async with` block")
        if threading.current_thread() is not self._loop_thread:
            raise RuntimeError("await a scope on the event loop that opened its runtime")
        scope = trio.CancelScope()
        self.post_to_trio(
            functools.partial(contextvars.copy_context().run, self.spawn, function, scope, on_end), in_turn=True
        )
        return lambda: self.post_to_trio(scope.cancel)

    def _send_to_trio(self) -> None:
        jobs, self._for_trio = self._for_trio, []
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._receive, jobs)

    def _answer_trio(self) -> None:
        while not self._loop_inbox.empty():
            self._loop_inbox.get()()

    # On any thread.

    def ask_trio(self, function: Callable[..., _T], *args: object) -> _T:
        """Call a plain function on Trio's thread or, once that has ended, here."""
        thread = threading.current_thread()
        if thread is self._trio_thread:
            return function(*args)
        inbox = self._loop_inbox if thread is self._loop_thread else queue.SimpleQueue()
        context = contextvars.copy_context()
        question = _Question(lambda: context.run(function, *args), inbox)
        if thread is self._loop_thread and self._answering:
            self._trio_inbox.put(question.answer)
        else:
            try:
                self._token.run_sync_soon(question.answer)
            except trio.RunFinishedError:
                return function(*args)
        result: _T = question.wait()
        return result

    # On Trio's thread.

    def ask_loop(self, function: Callable[[], _T]) -> _T:
        if threading.current_thread() is not self._trio_thread:  # A disposer was called after the runtime closed.
            return function()

        def counted() -> _T:
            self._answering += 1
            try:
                return function()
            finally:
                self._answering -= 1

        question = _Question(counted, self._trio_inbox)
        self._loop_inbox.put(question.answer)
        self.post_to_loop(self._answer_trio)
        self._send_to_loop()
        result: _T = question.wait()
        return result

    def post_to_loop(self, job: _Job) -> None:
        self._for_loop.append(job)

    def spawn(
        self, function: Callable[[], Awaitable[object]], scope: trio.CancelScope, on_end: Callable[[Outcome], object]
    ) -> None:
        """Start a Trio task. ``on_end`` is called on the loop."""

        async def task() -> None:
            self.post_to_loop(functools.partial(on_end, await capture_in(scope, function)))

        self._nursery.start_soon(task, name="dsh-sched caller")

    def before_io_wait(self, timeout: float) -> None:
        self._send_to_loop()

    def _send_to_loop(self) -> None:
        if self._for_loop:
            jobs, self._for_loop = self._for_loop, []
            with contextlib.suppress(RuntimeError):  # The loop was closed with the runtime open.
                self.loop.call_soon_threadsafe(_run_all, jobs)

    def _receive(self, jobs: list[tuple[_Job, bool]]) -> None:
        with contextlib.suppress(trio.ClosedResourceError):
            self._posts.send_nowait(jobs)

    def _run_trio(self) -> None:
        result = outcome.capture(lambda: trio.run(self._serve, instruments=[self]))
        for promise in (self._started, self._ended):
            self.post_to_loop(functools.partial(promise.settle, result))
        self._send_to_loop()

    async def _serve(self) -> None:
        self._token = trio.lowlevel.current_trio_token()
        self._posts, posts = trio.open_memory_channel[list[tuple[_Job, bool]]](math.inf)
        async with trio.open_nursery() as self._nursery:
            self.post_to_loop(lambda: self._started.settle(outcome.Value(None)))
            async for jobs in posts:
                for job, in_turn in jobs:
                    job()
                    if in_turn:
                        await trio.lowlevel.checkpoint()


class _Question:
    """Its answer comes through the asker's inbox, behind any questions that the asker must answer first."""

    def __init__(self, function: _Job, inbox: queue.SimpleQueue[_Job]) -> None:
        self._function = function
        self._inbox = inbox
        self._answers: list[Outcome] = []

    def answer(self) -> None:
        self._inbox.put(functools.partial(self._answers.append, outcome.capture(self._function)))

    def wait(self) -> Any:
        while not self._answers:
            self._inbox.get()()
        return self._answers.pop().unwrap()


def _run_all(jobs: list[_Job]) -> None:
    for job in jobs:
        job()
