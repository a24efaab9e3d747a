"""The reference back end. Nurseries and cancel scopes carry the semantics, so most of this is a thin layer."""

import contextlib
import contextvars
import functools
import math
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, NoReturn, TypeVar

import trio

from .interface import Attempt, CancelScope, Event, Tasks, ThreadUnavailable, Undo, Waiter, protected_from_ctrl_c
from .job import Job

_T = TypeVar("_T")


def is_running() -> bool:
    return trio.lowlevel.in_trio_task()


class TrioBackend:
    Cancelled: type[BaseException] = trio.Cancelled

    def __init__(self) -> None:
        self.now: Callable[[], float] = trio.lowlevel.current_clock().current_time
        self._token = trio.lowlevel.current_trio_token()
        self._timers = _Timers()

    @contextlib.asynccontextmanager
    @protected_from_ctrl_c
    async def running(self, on_shutdown: Callable[[], object]) -> AsyncIterator[Tasks]:
        async with self.open_tasks() as tasks:
            tasks.spawn(self._timers.serve, name="dsh-sched timers")
            try:
                yield tasks
            finally:
                self._timers.close()

    def is_current(self) -> bool:
        return trio.lowlevel.in_trio_run() and trio.lowlevel.current_trio_token() is self._token

    def call_soon(self, function: Callable[[], object]) -> bool:
        try:
            self._token.run_sync_soon(function)
        except trio.RunFinishedError:
            return False
        return True

    def call_at(self, time: float, function: Callable[[], object]) -> Undo:
        return self._timers.add(time, function)

    @contextlib.asynccontextmanager
    async def open_tasks(self) -> AsyncIterator[Tasks]:
        own_group = None
        try:
            async with trio.open_nursery() as nursery:
                try:
                    yield _Tasks(nursery)
                except ExceptionGroup as group:  # The nursery would pass on a copy.
                    own_group = group
                    raise
        except BaseExceptionGroup as group:
            real = [error for error in group.exceptions if not _is_cancellation(error)]
            if len(real) > 1:
                raise
            error = own_group or (real or group.exceptions)[0]
        else:
            return
        context = error.__context__
        try:
            raise error
        finally:
            error.__context__ = context
            del error, context, own_group

    def cancel_scope(self, *, deadline: float = math.inf, shield: bool = False) -> CancelScope:
        return trio.CancelScope(deadline=deadline, shield=shield)

    def attempt(self, deadline: float, on_cancel: Callable[[], object], *, shield: bool, is_wrapped: bool) -> Attempt:
        return _Attempt(trio.CancelScope(deadline=deadline, shield=shield), on_cancel)

    def event(self) -> Event:
        return trio.Event()

    def waiter(self) -> Waiter:
        return _Waiter()

    def job(
        self,
        coroutine: Coroutine[Any, Any, _T],
        request: object,
        context: contextvars.Context,
        on_wait: Callable[[], None],
    ) -> Job[_T]:
        return _Job(coroutine, request, context, on_wait)

    def was_cancelled(self) -> bool:
        return True

    async def raise_if_cancelled(self) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()

    async def let_others_run(self) -> None:
        await trio.lowlevel.cancel_shielded_checkpoint()

    async def run_thread(self, function: Callable[[], _T], name: str = "dsh-sched", *, shield: bool = False) -> _T:
        has_begun = False

        def run() -> _T:
            nonlocal has_begun
            has_begun = True
            return function()

        try:
            with trio.CancelScope(shield=True) if shield else contextlib.nullcontext():
                value = await trio.to_thread.run_sync(run, thread_name=name, limiter=_NO_LIMIT)
        except RuntimeError as error:
            if has_begun:
                raise
            raise ThreadUnavailable(str(error)) from None
        return value

    async def wait_for_store(self, function: Callable[[], _T], *, shield: bool = False) -> _T:
        return await self.run_thread(function, "dsh-sched store", shield=shield)

    async def wait_readable(self, sock: socket.socket) -> None:
        await trio.lowlevel.wait_readable(sock)

    async def wait_writable(self, sock: socket.socket) -> None:
        await trio.lowlevel.wait_writable(sock)

    def close_socket(self, sock: socket.socket) -> None:
        trio.lowlevel.notify_closing(sock)
        sock.close()


def _is_cancellation(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_cancellation, error.exceptions))
    return isinstance(error, trio.Cancelled)


class _Waiter:
    __slots__ = ("_interruption", "_on_cancel", "_task")

    def wake(self) -> None:
        trio.lowlevel.reschedule(self._task)

    @protected_from_ctrl_c
    async def wait(self, on_cancel: Callable[[], object] | None = None) -> BaseException | None:
        self._task = trio.lowlevel.current_task()
        self._on_cancel = on_cancel
        self._interruption: BaseException | None = None
        await trio.lowlevel.wait_task_rescheduled(self._stay_parked)
        return self._interruption

    def _stay_parked(self, raise_cancel: Callable[[], NoReturn]) -> trio.lowlevel.Abort:
        try:
            raise_cancel()
        except (trio.Cancelled, KeyboardInterrupt) as error:  # The main task hears of Ctrl-C this way.
            self._interruption = error.with_traceback(None)
        if self._on_cancel is not None:
            self._on_cancel()
        return trio.lowlevel.Abort.FAILED


class _Watcher:
    """A task that does nothing but sleep, since Trio tells a sleeping task of a cancellation at once."""

    def __init__(self, nursery: trio.Nursery, on_cancel: Callable[[], object], on_watching: Callable[[], object]):
        self._waiter: _Waiter | None = None
        self._is_stopped = False
        nursery.start_soon(self._watch, on_cancel, on_watching, name="dsh-sched watcher")

    def stop(self) -> None:
        self._is_stopped = True
        if self._waiter is not None:
            self._waiter.wake()

    @protected_from_ctrl_c
    async def _watch(self, on_cancel: Callable[[], object], on_watching: Callable[[], object]) -> None:
        def unless_stopped() -> None:
            if not self._is_stopped:
                on_cancel()

        if not self._is_stopped:
            self._waiter = _Waiter()
            on_watching()
            await self._waiter.wait(unless_stopped)


class _Tasks:
    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery

    def spawn(self, function: Callable[..., Awaitable[object]], *args: object, name: str) -> None:
        self._nursery.start_soon(function, *args, name=name)

    def watch(self, on_cancel: Callable[[], object], on_watching: Callable[[], object]) -> Undo:
        return _Watcher(self._nursery, on_cancel, on_watching).stop

    def interrupt_block(self) -> None:
        self._nursery.cancel_scope.cancel()


class _Attempt:
    def __init__(self, scope: trio.CancelScope, on_cancel: Callable[[], object]) -> None:
        self._scope = scope
        self._on_cancel = on_cancel

    def cancel(self) -> None:
        self._scope.cancel()

    async def run(self, function: Callable[[], Awaitable[_T]]) -> _T:
        with self._scope:
            async with trio.open_nursery() as nursery:
                watcher = _Watcher(nursery, self._on_cancel, lambda: None)
                try:
                    value = await function()
                finally:
                    watcher.stop()
        return value

    async def pass_cancellation_on(self) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()


class _Job(Job[_T]):
    __slots__ = ("_task", "_tasks_context")

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._task = trio.lowlevel.current_task()
        self._tasks_context = self._task.context

    def _step(self, value: object) -> object:
        if self._task.context is self._tasks_context:
            return self._context.run(self._coroutine.send, value)
        return self._coroutine.send(value)  # `trio.from_thread.run` has lent the task its thread's context.


class _Timers:
    """One task serves them all, so a timer can be set where no task may be started."""

    def __init__(self) -> None:
        self._due: dict[object, tuple[float, Callable[[], object]]] = {}
        self._sleep = trio.CancelScope(shield=True)
        self._is_closed = False

    def add(self, time: float, function: Callable[[], object]) -> Undo:
        key = object()
        self._due[key] = (time, function)
        self._sleep.deadline = min(self._sleep.deadline, time)
        return functools.partial(self._due.pop, key, None)

    def close(self) -> None:
        self._is_closed = True
        self._sleep.cancel()

    @protected_from_ctrl_c
    async def serve(self) -> None:
        while not self._is_closed:
            with self._sleep:
                await trio.sleep_forever()
            self._sleep = trio.CancelScope(shield=True)
            now = trio.current_time()
            ripe = [key for key, (time, _) in self._due.items() if time <= now]
            for key in sorted(ripe, key=lambda key: self._due[key][0]):
                if key in self._due:
                    self._due.pop(key)[1]()
            self._sleep.deadline = min((time for time, _ in self._due.values()), default=math.inf)


class _NoLimit:
    """The pool is the limit. Trio's limiter would also yield, and so let a thread start after an abort."""

    async def acquire_on_behalf_of(self, borrower: object) -> None:
        pass

    def release_on_behalf_of(self, borrower: object) -> None:
        pass


_NO_LIMIT: Any = _NoLimit()
