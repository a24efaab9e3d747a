"""The interface between the core and an event loop. Nothing above this package imports Trio or asyncio.

The two loops differ in how a cancellation behaves. Trio's is a state, met again at every ``await``; asyncio's is
one exception, which is lost if it is dropped. The core is written to be right under both: it never swallows a
cancellation that it still needs, and every wait that must not be cut short is a `Waiter.wait`.
"""

import contextlib
import contextvars
import math
import socket
from collections.abc import Awaitable, Callable, Coroutine
from types import TracebackType
from typing import Any, Protocol, Self, TypeAlias, TypeVar

import trio

from .job import Job

_T = TypeVar("_T")
Undo: TypeAlias = Callable[[], object]

# Under Trio, Ctrl-C is raised inside user code and waits for a safe moment in ours. asyncio ignores both marks.
protected_from_ctrl_c = trio.lowlevel.enable_ki_protection
open_to_ctrl_c = trio.lowlevel.disable_ki_protection


class ThreadUnavailable(Exception):
    """The system would start no thread, so the function was not called."""


class CancelScope(Protocol):
    """Stops the code in its block, and catches that cancellation. Shields inside it hold."""

    @property
    def deadline(self) -> float: ...
    @deadline.setter
    def deadline(self, value: float) -> None: ...
    @property
    def cancel_called(self) -> bool: ...
    @property
    def cancelled_caught(self) -> bool: ...
    def cancel(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None, /
    ) -> bool | None: ...


class Event(Protocol):
    def set(self) -> None: ...
    def is_set(self) -> bool: ...
    async def wait(self) -> object:
        """An ordinary wait, which cancellation ends."""


class Waiter(Protocol):
    """One wait of one task."""

    def wake(self) -> None:
        """End the wait. Call it at most once, and only after `wait` has begun."""

    async def wait(self, on_cancel: Callable[[], object] | None = None) -> BaseException | None:
        """Wait for `wake` alone. Returns the cancellation or Ctrl-C that came meanwhile, for the caller to raise.

        ``on_cancel`` is called in the very step in which the task is cancelled. It must not start a task.
        """


class Tasks(Protocol):
    """Tasks that the end of a block waits for."""

    def spawn(self, function: Callable[..., Awaitable[object]], *args: object, name: str) -> None: ...

    def watch(self, on_cancel: Callable[[], object], on_watching: Callable[[], object]) -> Undo:
        """Hear of a cancellation round the block before the block itself does, where the loop can tell."""

    def interrupt_block(self) -> None:
        """Cancel the block, which then ends without an exception."""


class Attempt(Protocol):
    """One run of a body that has a deadline, a shield or a wrapper of its own."""

    def cancel(self) -> None: ...

    async def run(self, function: Callable[[], Awaitable[_T]]) -> _T:
        """``function`` must catch its own cancellation."""

    async def pass_cancellation_on(self) -> None:
        """Raise the cancellation that reached the body from outside, if one did."""


class Backend(Protocol):
    """One runtime's hold on the loop that opened it. `now`, `is_current` and `call_soon` work in any thread."""

    Cancelled: type[BaseException]
    now: Callable[[], float]

    def running(self, on_shutdown: Callable[[], object]) -> contextlib.AbstractAsyncContextManager[Tasks]:
        """The block of the runtime, with the tasks that live as long as it.

        ``on_shutdown`` must stop all calls. It is called if the loop is about to close with the block still open.
        """

    def is_current(self) -> bool:
        """Whether the calling code runs on this loop."""

    def call_soon(self, function: Callable[[], object]) -> bool:
        """Have the loop call it, in order. Returns false if the loop has ended."""

    def call_at(self, time: float, function: Callable[[], object]) -> Undo: ...

    def open_tasks(self) -> contextlib.AbstractAsyncContextManager[Tasks]:
        """The block's own exception, or a lone one of any task, comes out as itself."""

    def cancel_scope(self, *, deadline: float = math.inf, shield: bool = False) -> CancelScope: ...

    def attempt(self, deadline: float, on_cancel: Callable[[], object], *, shield: bool, is_wrapped: bool) -> Attempt:
        """``on_cancel`` hears of any cancellation of the body, before the body does."""

    def event(self) -> Event: ...

    def waiter(self) -> Waiter: ...

    def job(
        self,
        coroutine: Coroutine[Any, Any, _T],
        request: object,
        context: contextvars.Context,
        on_wait: Callable[[], None],
    ) -> Job[_T]: ...

    def was_cancelled(self) -> bool:
        """For a cancellation just caught: whether it was meant for this task, and not for something it awaited."""

    async def raise_if_cancelled(self) -> None: ...

    async def let_others_run(self) -> None:
        """Let other tasks and due timers run. Only under asyncio may this raise a cancellation."""

    async def run_thread(self, function: Callable[[], _T], name: str = "dsh-sched", *, shield: bool = False) -> _T:
        """Call it in a thread, with a copy of the context variables, and wait for its end whatever is cancelled.

        A cancellation is raised before it starts (never with ``shield``), after it has ended, or at a later
        ``await``. So a function whose value must not be lost stores that value itself.
        """

    async def wait_for_store(self, function: Callable[[], _T], *, shield: bool = False) -> _T:
        """`run_thread`, for a function that blocks on the runtime's store. The test kit puts these on its clock."""

    async def wait_readable(self, sock: socket.socket) -> None: ...

    async def wait_writable(self, sock: socket.socket) -> None: ...

    def close_socket(self, sock: socket.socket) -> None:
        """The one way to close a socket that has been waited for."""
