"""One durable scenario in two processes: the first is stopped at one step, and the second takes over its store."""

import asyncio
import collections
import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

from .. import Scope, Wait
from .._core.backends.interface import Backend
from .._core.runtime.scopes import open_state_of
from ..store import MemoryStore
from . import trace
from .leaks import Holdings
from .rules import Breaches
from .trace import CallTrace
from .trial import Scenario, Schedule, Trial

_T = TypeVar("_T")
SetUp: TypeAlias = Callable[[], Scenario]

_STORE_SECONDS = 1 / 1024


class ResumedTrial(Trial):
    """It is itself the first process. Each process has a loop and a runtime of its own.

    A crash takes the store away before it cancels, so the record has nothing of what came after that step.
    """

    def __init__(self, set_up: SetUp, schedule: Schedule, backend: str, options: Mapping[str, Any]) -> None:
        self._set_up = set_up
        self._store = MemoryStore()
        self._has_crashed = False
        options = {**options, "store": self._store, "coordinate": False}  # The store's locks wait in real time.
        super().__init__(self._run_first, schedule, backend, options)
        self._second = Trial(self._run_scenario_in, Schedule(schedule.seed), backend, options)

    @property
    def calls(self) -> list[CallTrace]:
        return super().calls + self._second.calls

    @property
    def ways(self) -> list[str]:
        return [way for way in super().ways if way in ("scope", "task")] + ["crash"]

    def run(self) -> tuple[str, str] | None:
        breach = super().run()
        if breach is not None:
            return breach
        first_calls = self.calls
        if not any(call.durable for call in first_calls) and self.schedule.way is None:
            raise ValueError("the scenario ran no durable batch; give one a run_id")
        breach = self._second.run()
        self.error = self._second.error
        if breach is not None and breach[0] == "the run ends":
            self.waiting = self._second.waiting
        if breach is not None and breach[0] in ("the run ends", "the scenario raises nothing"):
            return breach
        # These come first, as a repeat is the cause of what the scenario's own invariants then find.
        return next(_across_processes(first_calls, self._second.calls, self._has_crashed), breach)

    async def _run_first(self, runtime: Scope) -> None:
        self._process = self._set_up()
        if not callable(self._process):
            raise TypeError(f"the set-up must return an async function of a runtime, not {self._process!r}")
        self._second.invariants, self.invariants = self.invariants, []
        await self._run_scenario_in(runtime)

    async def _run_scenario_in(self, runtime: Scope) -> None:
        _put_store_on_the_clock(open_state_of(runtime).backend)
        await self._process(runtime)

    def _breaches(self, holdings: Holdings) -> Breaches:
        if self._has_crashed:
            self.error = None  # It is only how the loss of the store came out.
        return super()._breaches(holdings)

    def _cancel(self) -> bool:
        if self.schedule.way == "crash":
            self._has_crashed = True
            self._store.close()
            self._loop.cancel()
            return True
        return super()._cancel()


def _put_store_on_the_clock(backend: Backend) -> None:
    """In real threads, writes would end in no fixed order, and a run could not be replayed."""

    async def wait() -> BaseException | None:
        waiter = backend.waiter()
        backend.call_at(backend.now() + _STORE_SECONDS, waiter.wake)
        return await waiter.wait()

    async def wait_for_store(function: Callable[[], _T], *, shield: bool = False) -> _T:
        cancellation = await wait()
        value = function()
        cancellation = await wait() or cancellation
        if isinstance(cancellation, asyncio.CancelledError):  # Trio's is met again at the next await.
            raise cancellation
        return value

    backend.wait_for_store = wait_for_store  # type: ignore[method-assign]


def _across_processes(first: list[CallTrace], second: list[CallTrace], has_crashed: bool) -> Breaches:
    """A call has a trace for each time that its run was taken up before it had committed."""
    lives: dict[object, list[CallTrace]] = collections.defaultdict(list)
    for call in (*first, *second):
        if call.durable is not None:
            lives[call.durable.identity].append(call)
    forgotten = set(first) if has_crashed else set()  # The record may lack their ends.
    for traces in lives.values():
        last = traces[-1]
        yield from _repeats([call for call in traces if call.of(trace.BODY)], forgotten)
        commits = sum(len(call.results) for call in traces if call not in forgotten)
        if commits > 1:
            yield "one commit per call", f"tools/result fired {commits} times for {last}"
        was_left_open = not last.results and last.batch.parent is None and last not in second
        if was_left_open and not (last in forgotten and not any(call.of(trace.BODY) for call in traces)):
            yield "every run is resumed", f"{last} never committed; is its run_id the same in each process?"


def _repeats(ran: list[CallTrace], forgotten: set[CallTrace]) -> Breaches:
    unasked = 0
    for earlier, later in itertools.pairwise(ran):
        assert earlier.durable is not None and later.durable is not None
        if earlier.durable.idempotency_key != later.durable.idempotency_key:
            yield "one idempotency key", f"{later} ran again under another key"
        outcome = earlier.of(trace.BODY)[-1].outcome
        has_succeeded = not isinstance(outcome, BaseException) and not earlier.of(trace.WRAPPER)
        if (has_succeeded or isinstance(outcome, Wait)) and earlier not in forgotten:
            yield (
                "outcomes are kept",
                f"{later} ran again, though it had succeeded or raised Wait before its process stopped",
            )
        unasked += not (later.durable.is_idempotent or isinstance(outcome, later.durable.propagated))
        if unasked > later.durable.retries:
            yield "nothing is repeated in silence", f'{later} ran again, and nobody had answered "retry"'
