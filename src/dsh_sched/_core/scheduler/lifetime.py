"""A driver's life inside its caller's task, and the runtime's knowledge of which are alive."""

import contextlib
from collections.abc import AsyncIterator

from ..backends.interface import Backend, Tasks, protected_from_ctrl_c
from ..pipeline.call import Call
from .driver import Driver


class Drivers:
    """The drivers at work for one runtime."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._live: dict[Driver, None] = {}
        self.is_closed = False

    def check_usable(self, parent: Call | None = None) -> None:
        if self.is_closed and not _is_in_uncancellable_body(parent):
            raise RuntimeError("the runtime is closed; run calls inside its `async with` block")
        if not self._backend.is_current():
            raise RuntimeError("await a scope on the event loop that opened its runtime")

    @protected_from_ctrl_c
    async def run(self, driver: Driver, calls: list[Call]) -> None:
        """Run a fixed list of calls. Empties the list."""
        is_empty = not calls
        self._enter(driver)
        try:
            async with self._backend.open_tasks() as tasks:
                driver.start(tasks)
                driver.add(calls)
                calls.clear()  # So that each is freed at its commit, and the collector has less to walk.
                for watcher in driver.batch_state.batch_watchers:
                    watcher.batch_closed(driver.batch_state, block_raised=False)
                driver.close()
                cancellation = await self._flush_request(driver)
                driver.begin_work()
                cancellation = await driver.wait() or cancellation
        finally:
            await self._flush_and_leave(driver)
        _conclude(driver, cancellation)
        if is_empty:
            await self._backend.let_others_run()
        if is_empty or driver.stopping.aborted:
            await self._backend.raise_if_cancelled()
        for watcher in driver.batch_state.batch_watchers:
            watcher.batch_returned(driver.batch_state)

    @contextlib.asynccontextmanager
    @protected_from_ctrl_c
    async def open(self, driver: Driver) -> AsyncIterator[Tasks]:
        """Take calls for the length of the block. If the block raises, they are cancelled and drained first."""
        self._enter(driver)
        cancellation = None
        try:
            async with self._backend.open_tasks() as tasks:
                driver.start(tasks)
                stop_watching = tasks.watch(driver.stopping.cancel, driver.begin_work)
                try:
                    yield tasks
                except BaseException:
                    for watcher in driver.batch_state.batch_watchers:
                        watcher.batch_closed(driver.batch_state, block_raised=True)
                    driver.stopping.cancel()
                    raise
                else:
                    for watcher in driver.batch_state.batch_watchers:
                        watcher.batch_closed(driver.batch_state, block_raised=False)
                finally:
                    stop_watching()
                    driver.begin_work()
                    driver.close()
                    cancellation = await driver.wait()
        except self._backend.Cancelled:
            driver.conclude()
            raise
        finally:
            await self._flush_and_leave(driver)
        _conclude(driver, cancellation)
        await self._backend.raise_if_cancelled()
        for watcher in driver.batch_state.batch_watchers:
            watcher.batch_returned(driver.batch_state)

    def cancel_all(self) -> None:
        for driver in list(self._live):
            if not _is_in_uncancellable_body(driver.batch_state.parent):
                driver.stopping.cancel("the runtime closed")
                driver.close()

    async def shut_down(self) -> BaseException | None:
        """Refuse new drivers. Cancel and drain those that tasks outside the runtime's block still run.

        Returns the cancellation that came meanwhile, for the caller to raise.
        """
        self.is_closed = True
        drivers = list(self._live)
        self.cancel_all()
        cancellation = None
        for driver in drivers:
            cancellation = await driver.ended.wait() or cancellation
        return cancellation

    def _enter(self, driver: Driver) -> None:
        self.check_usable(driver.batch_state.parent)
        self._live[driver] = None
        if driver.journal is not None:
            driver.journal.hold()

    async def _flush_request(self, driver: Driver) -> BaseException | None:
        """Have the list of calls on the disk before policy sees any. Returns the cancellation that came meanwhile."""
        log = driver.batch_state.log
        if log is not None and log.needs_flush:
            try:
                await log.flush(self._backend)
            except self._backend.Cancelled as cancellation:
                driver.stopping.cancel()
                return cancellation
        return None

    async def _flush_and_leave(self, driver: Driver) -> None:
        log = driver.batch_state.log
        try:
            if log is not None and log.needs_flush:
                await log.flush(self._backend)
        finally:
            self._leave(driver)

    def _leave(self, driver: Driver) -> None:
        del self._live[driver]
        for watcher in driver.batch_state.batch_watchers:
            watcher.batch_left(driver.batch_state)
        if driver.journal is not None:
            driver.journal.release()


def _conclude(driver: Driver, cancellation: BaseException | None) -> None:
    if not isinstance(cancellation, KeyboardInterrupt):
        driver.conclude()
    if cancellation is not None:
        raise cancellation


def _is_in_uncancellable_body(parent: Call | None) -> bool:
    """Such a body runs to its end, and so do the calls that it makes."""
    while parent is not None and not (parent.stop.is_uncancellable and parent.stop.attempt is not None):
        parent = parent.batch_state.parent
    return parent is not None
