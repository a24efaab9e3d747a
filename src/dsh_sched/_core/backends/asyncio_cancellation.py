"""Cancelling on asyncio so that clean-up may await and anyio's shields hold.

Neither library gives both. ``task.cancel()`` raises once, but breaks through a shield. An anyio scope respects
shields, but raises again at every ``await``, in clean-up too. So a `CancelScope` here is two anyio scopes, one
inside the other. Cancelling the outer one lets anyio choose the moment; when anyio does cancel the task, `Task`
sees that, and turns the inner one into a shield. The code inside gets one `CancelledError`.

That code may have anyio scopes of its own. One that is cancelled lets its exception through if it sees a cancelled
scope round it, and ours would then come as a second, during clean-up. So while such a scope unwinds, ours waits
behind its shield. Ours also bears no mark of anyio's, lest such a scope take it for its own.

In the other direction, `Waiter` hears of a cancellation of its task in the step in which that is asked for,
because asyncio passes the request straight on to the future that the task awaits.

`asyncio.run` ends by cancelling every task that is left, while the loop stands still. That would break through
shields, and come on top of the caller's own cancellation. So a task that runs calls only reports it.

anyio cancels by a plain ``task.cancel(message)``, and itself knows its own cancellations only by how that message
begins. `Task` has nothing else to go by, so `check_anyio` makes sure of the wording whenever a runtime opens.
"""

import asyncio
import math
from collections.abc import Callable, Coroutine
from types import TracebackType
from typing import Any, Self

import anyio

_ANYIOS_MARK = "Cancelled via cancel scope"
_PROBE_REASON = "dsh-sched probe"


def _is_anyios(message: object) -> bool:
    return isinstance(message, str) and message.startswith(_ANYIOS_MARK)


async def check_anyio(loop: asyncio.AbstractEventLoop) -> None:
    """Have anyio cancel a task, and raise `RuntimeError` unless `Task` would recognise that and find its reason."""

    async def provoke() -> object:
        message = None
        with anyio.CancelScope() as scope:
            scope.cancel(_PROBE_REASON)
            try:
                await loop.create_future()
            except asyncio.CancelledError as error:
                message = error.args[0] if error.args else None
        return message

    waiter = Waiter(loop)
    probe = asyncio.Task(provoke(), loop=loop, name="dsh-sched anyio check")
    probe.add_done_callback(lambda task: waiter.wake())
    cancellation = await waiter.wait()
    if cancellation is not None:
        raise cancellation
    message = probe.result()
    if not (_is_anyios(message) and _PROBE_REASON in str(message)):
        raise RuntimeError(
            f"this release of anyio words its cancellations in a way that dsh-sched does not know ({message!r:.200}), "
            "so a tool's clean-up could be cut short; upgrade dsh-sched, or install an earlier anyio"
        )


class Task(asyncio.Task[Any]):
    """The loop's task factory never makes these, since an eager task would run before its maker knows of it."""

    def __init__(
        self, coroutine: Coroutine[Any, Any, Any], on_shutdown: Callable[[], object] | None, **options: Any
    ) -> None:
        self._on_shutdown = on_shutdown
        self.has_started = False  # Its coroutine sets this.
        self._undelivered: dict[str, anyio.CancelScope] = {}  # Each inner scope is under anyio's reason.
        # anyio's task groups can take back requests that were never theirs, so `cancelling` may not show these.
        self.delivered: set[str] = set()
        self._users_requests = 0  # This counts the requests of the user's anyio scopes that are still unwinding.
        super().__init__(coroutine, **options)

    def expect(self, reason: str, inner: anyio.CancelScope) -> None:
        """anyio is about to cancel this task for that reason."""
        self._undelivered[reason] = inner

    def forget(self, reason: str) -> None:
        self._undelivered.pop(reason, None)
        self.delivered.discard(reason)

    def let_users_scope_unwind(self) -> None:
        if self._users_requests:
            self._set_shields(True)

    def cancel(self, msg: Any = None) -> bool:
        if self._on_shutdown is not None and not self.get_loop().is_running() and not self.done():
            self.get_loop().call_soon(self._on_shutdown)
            return True
        if not self.has_started:  # Else none of its code would run, and what it was to do would never be done.
            self.get_loop().call_soon(self.cancel, msg)
            return True
        if _is_anyios(msg):
            msg = self._on_anyios_request(msg)
        return super().cancel(msg)

    def uncancel(self) -> int:
        """A scope takes back its requests once it has decided to catch their exception."""
        if self._users_requests:
            self._users_requests -= 1
            self._set_shields(self._users_requests > 0)
        return super().uncancel()

    def _on_anyios_request(self, message: str) -> str:
        for reason in self._undelivered:
            if reason in message:
                self._undelivered.pop(reason).shield = True
                self.delivered.add(reason)
                return reason
        self._users_requests += 1
        self._set_shields(True)
        return message

    def _set_shields(self, is_up: bool) -> None:
        for inner in list(self._undelivered.values()):
            inner.shield = is_up


class Timer:
    """This timer never fires early. A loop's own may, by the resolution of its clock."""

    def __init__(self, loop: asyncio.AbstractEventLoop, time: float, function: Callable[[], object]) -> None:
        self._loop = loop
        self._time = time
        self._function = function
        self._handle: asyncio.Handle = loop.call_at(time, self._fire)

    def cancel(self) -> None:
        self._handle.cancel()

    def _fire(self) -> None:
        remaining = self._time - self._loop.time()
        if remaining > 0:
            self._handle = self._loop.call_later(max(remaining, 0.001), self._fire)
        else:
            self._function()


class CancelScope:
    """Each `cancel` asks for one `CancelledError`. In a task that is not a `Task`, it acts as anyio's scope does."""

    def __init__(self, deadline: float = math.inf, shield: bool = False) -> None:
        self._outer = anyio.CancelScope(shield=shield)
        self._inner = anyio.CancelScope()
        self._deadline = deadline
        self._timer: Timer | None = None
        self._task: asyncio.Task[Any] | None = None
        self._cancels_before = 0
        self._is_cancelled = False
        self.cancelled_caught = False

    @property
    def deadline(self) -> float:
        return self._deadline

    @deadline.setter
    def deadline(self, value: float) -> None:
        self._deadline = value
        self._set_timer()

    @property
    def cancel_called(self) -> bool:
        """This is also true while anything else has asked to cancel the task."""
        return self._is_cancelled or (self._task is not None and self._task.cancelling() > self._cancels_before)

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._task is None:
            return
        task = self._task
        if isinstance(task, Task):
            task.expect(self._reason(), self._inner)
        self._inner.shield = False
        self._outer.cancel(self._reason())
        if isinstance(task, Task):
            task.let_users_scope_unwind()

    def __enter__(self) -> Self:
        self._outer.__enter__()
        self._inner.__enter__()
        self._task = asyncio.current_task()
        assert self._task is not None
        self._cancels_before = self._task.cancelling()
        if self._is_cancelled:
            self.cancel()
        elif self._deadline != math.inf:
            self._set_timer()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        task, self._task = self._task, None
        assert task is not None
        self._set_timer()
        if self._is_cancelled and isinstance(task, Task):
            task.forget(self._reason())
        self._inner.__exit__(None, None, None)
        self._outer.__exit__(None, None, None)  # It takes back its own requests, so any others are another's.
        if self._is_cancelled and isinstance(error, asyncio.CancelledError):
            self.cancelled_caught = task.cancelling() <= self._cancels_before
        return self.cancelled_caught

    def _reason(self) -> str:
        return f"dsh-sched scope <{id(self):x}>"

    def _set_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._task is None or self._is_cancelled or self._deadline == math.inf:
            return
        loop = self._task.get_loop()
        if self._deadline <= loop.time():
            self.cancel()
        else:
            self._timer = Timer(loop, self._deadline, self._expire)

    def _expire(self) -> None:
        if not self._is_cancelled:
            self.cancel()


class _TellingFuture(asyncio.Future[None]):
    on_cancel: Callable[[], object] | None = None

    def cancel(self, msg: Any = None) -> bool:
        is_cancelled = super().cancel(msg)
        if is_cancelled and self.on_cancel is not None:
            if self.get_loop().is_running():
                self.on_cancel()
            else:  # anyio can cancel nothing until it runs again.
                self.get_loop().call_soon(self.on_cancel)
        return is_cancelled


class Waiter:
    __slots__ = ("_future", "_is_woken", "_loop")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._is_woken = False

    def wake(self) -> None:
        self._is_woken = True
        if not self._future.done():
            self._future.set_result(None)

    async def wait(self, on_cancel: Callable[[], object] | None = None) -> BaseException | None:
        if on_cancel is None:
            self._future = self._loop.create_future()
        else:
            self._future = telling = _TellingFuture(loop=self._loop)
            telling.on_cancel = on_cancel
        try:
            await self._future
        except asyncio.CancelledError as error:
            return await self._wait_on(error)
        return None

    async def _wait_on(self, cancellation: asyncio.CancelledError) -> BaseException:
        with anyio.CancelScope(shield=True):  # An anyio scope would cancel again at every turn of the loop.
            while not self._is_woken:
                self._future = self._loop.create_future()
                try:
                    await self._future
                except asyncio.CancelledError as error:
                    cancellation = error
        return cancellation
