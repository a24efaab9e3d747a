"""A Trio run that can be repeated: seeded task order, virtual time, and a hook after every step.

All that the kit needs of Trio's private parts is in this module.
"""

import contextlib
import math
import os
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Protocol, TypeAlias

import trio
import trio.testing
from trio._core import _run

Stack: TypeAlias = tuple[tuple[str, int, str], ...]  # File, line and function of a task's user code, innermost first.

_trio: Any = _run
_TICK_SECONDS = 0.005
_PATIENCE_SECONDS = 30.0
_MAX_STEPS = 100_000
_LIBRARIES = (
    os.path.dirname(trio.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    contextlib.__file__,
)
_OWN_SCENARIOS = os.path.join(os.path.dirname(__file__), "generated.py")


class Stuck(Exception):
    """The run would never end. ``waiting`` is where its tasks stood."""

    def __init__(self, why: str) -> None:
        super().__init__(why)
        self.waiting = waiting_stacks()


class Observer(Protocol):
    def between_steps(self, what: str) -> None:
        """A task has yielded, or time has passed."""

    def deadlines_due(self) -> None:
        """Trio is about to cancel the scopes whose deadlines have come."""

    def idle(self) -> None:
        """Nothing can happen until the clock moves."""


class Loop(trio.abc.Clock, trio.abc.Instrument):
    """The clock jumps when all tasks wait for it alone.

    While a task waits for a thread or a descriptor, a jump would fire timeouts that real work could have met.
    Then the clock moves in short ticks, each only after as much real time has passed in silence.
    """

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._now = 0.0
        self._deadline: float | None = None  # Set while Trio sleeps with no task to run.
        self._is_real = False
        self._silent_ticks = 0
        self._steps = 0
        self._abandoned: list[trio.lowlevel.Task] = []
        self._failure: Exception | None = None

    def run(self, main: Callable[[], Awaitable[None]], seed: int) -> None:
        """Raises `Stuck` in place of hanging."""
        if trio.lowlevel.in_trio_run():
            raise RuntimeError("the kit starts Trio itself; call it from a plain `def` test, not an async one")
        try:
            with _seeded(seed):
                trio.run(main, clock=self, instruments=[self])
        except trio.TrioInternalError:
            if self._failure is None:
                raise
        for task in self._abandoned:
            _unwind(task)
        if self._failure is not None:
            raise self._failure

    def start_clock(self) -> None:
        pass

    def current_time(self) -> float:
        if self._failure is not None and not self._abandoned and not trio.lowlevel.in_trio_task():
            self._abandoned = all_tasks()
            raise self._failure  # Trio forgives an instrument's exception, but stops for its clock's.
        return self._now

    def deadline_to_sleep_time(self, deadline: float) -> float:
        if deadline <= self._now or _trio.GLOBAL_RUN_CONTEXT.runner.waiting_for_idle:
            return deadline - self._now
        self._deadline, self._is_real = deadline, _waits_for_the_world()
        return _TICK_SECONDS if self._is_real else 0

    def after_io_wait(self, timeout: float) -> None:
        deadline, self._deadline = self._deadline, None
        try:
            if deadline is not None and not trio.lowlevel.current_statistics().tasks_runnable:
                self._pass_time(deadline)
            self._observer.deadlines_due()
        except Exception as error:
            self._failure = self._failure or error

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        self._silent_ticks = 0
        self._steps += 1
        try:
            if self._steps == _MAX_STEPS:
                raise Stuck(f"it is still going after {_MAX_STEPS:,} task steps")
            self._observer.between_steps("after a task's step")
        except Exception as error:
            self._failure = self._failure or error

    def _pass_time(self, deadline: float) -> None:
        if self._is_real:
            self._now = min(deadline, self._now + _TICK_SECONDS)
            self._silent_ticks += 1
            if self._silent_ticks * _TICK_SECONDS > _PATIENCE_SECONDS:
                raise Stuck(f"no task has run for {_PATIENCE_SECONDS:g} s of real time")
            if self._silent_ticks.bit_count() == 1:  # A long wait is cut at a few moments, not at thousands.
                self._observer.between_steps("during a wait for a thread or a descriptor")
            return
        self._observer.idle()
        if deadline == math.inf:
            raise Stuck("every task waits, and nothing is left to wake one")
        self._now = deadline
        self._observer.between_steps(f"as the clock reached {deadline:g} s")


def is_cancelled(scope: trio.CancelScope) -> bool:
    """Whether code inside an active scope would meet `Cancelled`, from this scope or one round it."""
    status = scope._cancel_status
    return status is not None and status.effectively_cancelled


def all_tasks() -> list[trio.lowlevel.Task]:
    """Children before their parents."""

    def below(task: trio.lowlevel.Task) -> Iterator[trio.lowlevel.Task]:
        for nursery in task.child_nurseries:
            for child in sorted(nursery.child_tasks, key=lambda child: child._counter):
                yield from below(child)
        yield task

    root = trio.lowlevel.current_root_task()
    return [] if root is None else list(below(root))


def waiting_stacks() -> list[Stack]:
    stacks = []
    for task in all_tasks():
        frames = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in task.iter_await_frames()]
        stacks.append(tuple(at for at in frames[::-1] if at[0] == _OWN_SCENARIOS or not at[0].startswith(_LIBRARIES)))
    return list(dict.fromkeys(filter(None, stacks)))


def _waits_for_the_world() -> bool:
    io = trio.lowlevel.current_statistics().io_statistics
    waiting: int = sum(getattr(io, name) for name in dir(io) if name.startswith("tasks_waiting"))
    return waiting > 1 or trio.testing.active_thread_count() > 0  # Trio itself always waits on one socket.


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """The switch and the generator that Trio keeps for Hypothesis."""
    before = _trio._ALLOW_DETERMINISTIC_SCHEDULING, _trio._r.getstate()
    _trio._ALLOW_DETERMINISTIC_SCHEDULING = True
    _trio._r.seed(seed)
    try:
        yield
    finally:
        _trio._ALLOW_DETERMINISTIC_SCHEDULING = before[0]
        _trio._r.setstate(before[1])


def _unwind(task: trio.lowlevel.Task) -> None:
    """End a dead run's task now. Left to the collector, its clean-up would fail noisily in some later test."""
    for nursery in task.child_nurseries:
        nursery._children.clear()
    with contextlib.suppress(BaseException):
        for _ in range(100):
            task.context.run(task.coro.throw, SystemExit())
