"""A limit on how many calls run at once, and on how many start in a second."""

import collections
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Protocol

from ..backends.interface import Backend, Event


class Rate:
    """At most ``per_second`` starts in any second. Calls pass one at a time, in order of arrival."""

    def __init__(self, backend: Backend, per_second: float) -> None:
        self.per_second = per_second
        self._backend = backend
        self._window = max(1.0, 1 / per_second)
        self._allowed = max(1, int(per_second))
        self._starts: collections.deque[float] = collections.deque()
        self._line: collections.OrderedDict[Event, None] = collections.OrderedDict()

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """The start is counted as the block ends, since the body starts only then."""
        is_first = self._backend.event()
        self._line[is_first] = None
        try:
            if len(self._line) > 1:
                await is_first.wait()
            if len(self._starts) == self._allowed:
                await self._sleep_until(self._starts[0] + self._window)
            yield
            self._count_start()
        finally:
            del self._line[is_first]
            if self._line:
                next(iter(self._line)).set()

    async def _sleep_until(self, time: float) -> None:
        if self._backend.now() < time:
            is_time = self._backend.event()
            cancel_timer = self._backend.call_at(time, is_time.set)
            try:
                await is_time.wait()
            finally:
                cancel_timer()

    def _count_start(self) -> None:
        now = self._backend.now()
        while self._starts and (len(self._starts) == self._allowed or self._starts[0] + self._window <= now):
            self._starts.popleft()
        self._starts.append(now)


class AnyRate(Protocol):
    """A `Rate`, or one that a store counts."""

    per_second: float

    def turn(self) -> contextlib.AbstractAsyncContextManager[None]: ...


class Budget:
    """One limit, for the tools whose names it ``covers``. The scheduler's gate hands out its ``concurrent`` places.

    In a store, limits of one ``name`` are one limit.
    """

    def __init__(self, name: str, covers: Callable[[str], bool], concurrent: int | None, rate: AnyRate | None) -> None:
        self.name = name
        self.covers = covers
        self.concurrent = concurrent
        self.rate = rate


@contextlib.asynccontextmanager
async def wait_for_rates(budgets: Iterable[Budget], name: str) -> AsyncIterator[None]:
    """Every call lists its budgets in one order, outer scopes first, so two cannot wait for each other."""
    async with contextlib.AsyncExitStack() as turns:
        for budget in budgets:
            if budget.rate is not None and budget.covers(name):
                await turns.enter_async_context(budget.rate.turn())
        yield
