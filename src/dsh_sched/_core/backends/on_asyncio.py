"""The back end for asyncio. The core runs on the caller's loop, with no thread of its own."""

import asyncio
import contextlib
import contextvars
import functools
import math
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from types import TracebackType
from typing import Any, Self, TypeVar

import anyio.lowlevel
import outcome
import trio

from . import interface
from .asyncio_cancellation import CancelScope, Task, Timer, Waiter, check_anyio
from .job import Job

_T = TypeVar("_T")


class AsyncioBackend:
    Cancelled: type[BaseException] = asyncio.CancelledError

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.now: Callable[[], float] = self._loop.time
        self._readers: dict[int, asyncio.Future[None]] = {}
        self._writers: dict[int, asyncio.Future[None]] = {}
        self._on_shutdown: Callable[[], object] | None = None

    @contextlib.asynccontextmanager
    async def running(self, on_shutdown: Callable[[], object]) -> AsyncIterator[interface.Tasks]:
        await check_anyio(self._loop)
        self._on_shutdown = on_shutdown
        # These tasks may outlive every call, so only their own cancellation would end them.
        async with _Tasks(self._loop, None) as tasks:
            yield tasks

    def is_current(self) -> bool:
        try:
            return asyncio.get_running_loop() is self._loop
        except RuntimeError:
            return False

    def call_soon(self, function: Callable[[], object]) -> bool:
        try:
            self._loop.call_soon_threadsafe(function)
        except RuntimeError:
            return False
        return True

    def call_at(self, time: float, function: Callable[[], object]) -> interface.Undo:
        return Timer(self._loop, time, function).cancel

    def open_tasks(self) -> contextlib.AbstractAsyncContextManager[interface.Tasks]:
        return _Tasks(self._loop, self._on_shutdown)

    def cancel_scope(self, *, deadline: float = math.inf, shield: bool = False) -> interface.CancelScope:
        return CancelScope(deadline, shield)

    def attempt(
        self, deadline: float, on_cancel: Callable[[], object], *, shield: bool, is_wrapped: bool
    ) -> interface.Attempt:
        return _Attempt(self._loop, deadline, on_cancel, self._on_shutdown, shield, is_wrapped)

    def event(self) -> interface.Event:
        return asyncio.Event()

    def waiter(self) -> interface.Waiter:
        return Waiter(self._loop)

    def job(
        self,
        coroutine: Coroutine[Any, Any, _T],
        request: object,
        context: contextvars.Context,
        on_wait: Callable[[], None],
    ) -> Job[_T]:
        return Job(coroutine, request, context, on_wait)

    def was_cancelled(self) -> bool:
        task = asyncio.current_task(self._loop)
        return task is not None and (task.cancelling() > 0 or (isinstance(task, Task) and bool(task.delivered)))

    async def raise_if_cancelled(self) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()

    async def let_others_run(self) -> None:
        await asyncio.sleep(0)
        await asyncio.sleep(0)  # In each turn of the loop, the timers that have fallen due come after the tasks.

    async def run_thread(self, function: Callable[[], _T], name: str = "dsh-sched", *, shield: bool = False) -> _T:
        waiter = Waiter(self._loop)
        outcomes: list[outcome.Outcome[_T]] = []

        def deliver(result: outcome.Outcome[_T]) -> None:
            outcomes.append(result)
            self.call_soon(waiter.wake)

        # Trio's cache of threads needs no Trio run. The loop's executor has a cap, and would queue behind it.
        try:
            trio.lowlevel.start_thread_soon(functools.partial(contextvars.copy_context().run, function), deliver, name)
        except RuntimeError as error:
            raise interface.ThreadUnavailable(str(error)) from None
        cancellation = await waiter.wait()
        if cancellation is not None:
            raise cancellation
        return outcomes.pop().unwrap()

    async def wait_for_store(self, function: Callable[[], _T], *, shield: bool = False) -> _T:
        return await self.run_thread(function, "dsh-sched store", shield=shield)

    async def wait_readable(self, sock: socket.socket) -> None:
        """The socket stays registered until it is readable with nobody waiting, which saves two system calls."""
        descriptor = sock.fileno()
        if descriptor not in self._readers:
            self._loop.add_reader(descriptor, self._on_readable, descriptor)
        future = self._readers[descriptor] = self._loop.create_future()
        await future

    async def wait_writable(self, sock: socket.socket) -> None:
        descriptor = sock.fileno()
        self._loop.add_writer(descriptor, self._on_writable, descriptor)
        future = self._writers[descriptor] = self._loop.create_future()
        await future

    def close_socket(self, sock: socket.socket) -> None:
        descriptor = sock.fileno()
        for waiting, remove in ((self._readers, self._loop.remove_reader), (self._writers, self._loop.remove_writer)):
            future = waiting.pop(descriptor, None)
            if future is not None:
                remove(descriptor)
                if not future.done():
                    future.set_exception(ConnectionAbortedError("the socket was closed"))
        sock.close()

    def _on_readable(self, descriptor: int) -> None:
        future = self._readers[descriptor]
        if future.done():
            del self._readers[descriptor]
            self._loop.remove_reader(descriptor)
        else:
            future.set_result(None)

    def _on_writable(self, descriptor: int) -> None:
        future = self._writers.pop(descriptor)
        self._loop.remove_writer(descriptor)
        if not future.done():
            future.set_result(None)


class _Tasks:
    """Unlike a task group it cancels none of its tasks, and its block may be left by another task."""

    def __init__(self, loop: asyncio.AbstractEventLoop, on_shutdown: Callable[[], object] | None) -> None:
        self._loop = loop
        self._on_shutdown = on_shutdown
        self._tasks: set[Task] = set()
        self._errors: list[BaseException] = []
        self._owner: asyncio.Task[Any] | None = None  # This is set only while the block runs.
        self._cancels_before = 0
        self._is_interrupted = False
        self._joining: Waiter | None = None

    async def __aenter__(self) -> Self:
        self._owner = asyncio.current_task(self._loop)
        assert self._owner is not None
        self._cancels_before = self._owner.cancelling()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        owner, self._owner = self._owner, None
        assert owner is not None
        cancellation = None
        if self._tasks:
            self._joining = Waiter(self._loop)
            cancellation = await self._joining.wait()
        is_own = self._is_interrupted and owner.uncancel() <= self._cancels_before
        if self._errors:
            raise self._errors[0]
        if error is None and cancellation is not None and not is_own:
            raise cancellation
        return is_own and isinstance(error, asyncio.CancelledError)

    def spawn(self, function: Callable[..., Awaitable[object]], *args: object, name: str) -> None:
        self._tasks.add(Task(self._run(function, args), self._on_shutdown, loop=self._loop, name=name))

    def watch(self, on_cancel: Callable[[], object], on_watching: Callable[[], object]) -> interface.Undo:
        """A cancellation may be meant for a timeout inside the block, so it counts only once it leaves the block."""
        on_watching()
        return lambda: None

    def interrupt_block(self) -> None:
        if self._owner is not None and not self._is_interrupted:
            self._is_interrupted = self._owner.cancel()

    async def _run(self, function: Callable[..., Awaitable[object]], args: tuple[object, ...]) -> None:
        task = asyncio.current_task(self._loop)
        assert isinstance(task, Task)
        task.has_started = True
        try:
            await function(*args)
        except asyncio.CancelledError:
            pass
        except BaseException as error:  # A SystemExit that left the task would stop the loop before the drain.
            self._errors.append(error)
            self.interrupt_block()
        self._tasks.remove(task)
        if not self._tasks and self._joining is not None:
            self._joining.wake()
            self._joining = None


class _Attempt:
    """A wrapped body gets a task of its own, as a wrapper may cancel natively, or again and again."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        deadline: float,
        on_cancel: Callable[[], object],
        on_shutdown: Callable[[], object] | None,
        shield: bool,
        is_wrapped: bool,
    ) -> None:
        self._loop = loop
        self._deadline = deadline
        self._on_cancel = on_cancel
        self._on_shutdown = on_shutdown
        self._shield = shield
        self._is_wrapped = is_wrapped
        self._scope = CancelScope()
        self._is_cancelled = False
        self._from_outside: BaseException | None = None

    def cancel(self) -> None:
        if not self._is_cancelled:
            self._is_cancelled = True
            self._on_cancel()
            self._scope.cancel()

    async def run(self, function: Callable[[], Awaitable[_T]]) -> _T:
        timer = None if self._deadline == math.inf else Timer(self._loop, self._deadline, self.cancel)
        try:
            return await (self._in_own_task(function) if self._is_wrapped else self._in_scope(function))
        finally:
            if timer is not None:
                timer.cancel()

    async def pass_cancellation_on(self) -> None:
        if self._from_outside is not None:
            raise self._from_outside
        await anyio.lowlevel.checkpoint_if_cancelled()

    async def _in_scope(self, function: Callable[[], Awaitable[_T]]) -> _T:
        with self._scope:
            value = await function()
        return value

    async def _in_own_task(self, function: Callable[[], Awaitable[_T]]) -> _T:
        waiter = Waiter(self._loop)
        outcomes: list[outcome.Outcome[_T]] = []

        async def run() -> None:
            task.has_started = True
            outcomes.append(await outcome.acapture(self._in_scope, function))
            waiter.wake()

        context = contextvars.copy_context()
        task = Task(run(), self._on_shutdown, loop=self._loop, name="dsh-sched body", context=context)
        self._from_outside = await waiter.wait(None if self._shield else self.cancel)
        for variable, value in context.items():  # The body's settings hold as if it had run in this task.
            if variable.get(waiter) is not value:
                variable.set(value)
        return outcomes.pop().unwrap()
