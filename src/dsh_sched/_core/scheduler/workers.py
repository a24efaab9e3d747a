"""The tasks that a batch runs on."""

from collections.abc import Awaitable, Callable

from ..backends.interface import Backend, CancelScope, Tasks, Waiter, protected_from_ctrl_c


class Workers:
    """Interchangeable tasks. A worker takes its job only once it runs, so the order of waking decides nothing.

    ``work`` does jobs inside the worker's cancel scope. It returns ``True`` when there are none left, and
    ``False`` if the worker has been cancelled; a new one then takes its place. A fresh scope for each call would
    add a fifth to its cost.
    """

    def __init__(
        self,
        backend: Backend,
        tasks: Tasks,
        work: Callable[[CancelScope], Awaitable[bool]],
        on_crash: Callable[[], None],
    ) -> None:
        self._backend = backend
        self._tasks = tasks
        self._work = work
        self._on_crash = on_crash
        self._idle: list[Waiter] = []
        self._on_their_way = 0
        self._dismissed = False

    def summon(self, count: int) -> None:
        """See that ``count`` workers will look for work at the loop's next step."""
        while self._on_their_way < count:
            self._on_their_way += 1
            if self._idle:
                self._idle.pop().wake()
            elif not self._dismissed:
                self._tasks.spawn(self._serve, name="dsh-sched worker")

    def dismiss(self) -> None:
        self._dismissed = True
        self.summon(self._on_their_way + len(self._idle))

    @protected_from_ctrl_c
    async def _serve(self) -> None:
        self._on_their_way -= 1
        if self._dismissed:
            return
        try:
            with self._backend.cancel_scope() as scope:
                while await self._work(scope) and await self._rest():
                    pass
        except BaseException:
            self._on_crash()  # Else the others would wait for ever, and the exception with them.
            raise
        if not self._dismissed:
            self._on_their_way += 1
            self._tasks.spawn(self._serve, name="dsh-sched worker")

    async def _rest(self) -> bool:
        """Wait to be summoned, also when cancelled, as calls are still to commit. Returns whether to work on."""
        if self._dismissed:
            return False
        waiter = self._backend.waiter()
        self._idle.append(waiter)
        cancellation = await waiter.wait()
        self._on_their_way -= 1
        return cancellation is None and not self._dismissed
