"""One run of a scenario, cancelled at one step, and the verdict on it."""

import inspect
import random
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Self, TypeAlias

import attrs
import trio

from .. import Scope, open_runtime
from . import rules
from .leaks import Holdings
from .ledger import Ledger
from .loop import Loop, Stack, Stuck, all_tasks, waiting_stacks
from .spies import Spies
from .trace import CallTrace

Scenario: TypeAlias = Callable[[Scope], Awaitable[object]]

WAYS = {
    "signal": "by the batch's signal",
    "scope": "by an enclosing scope",
    "timeout": "by an enclosing timeout",
    "call": "by one call's own signal",
}
_DEFAULTS = {name: parameter.default for name, parameter in inspect.signature(open_runtime).parameters.items()}

_current: trio.lowlevel.RunVar["Trial | None"] = trio.lowlevel.RunVar("trial", default=None)


@attrs.frozen
class Schedule:
    """``seed`` orders the tasks. With no ``way``, nothing is cancelled."""

    seed: int
    way: str | None = None
    step: int = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        if match := re.fullmatch(rf"(-?\d+)(?::({'|'.join(WAYS)}):(\d+))?", text):
            return cls(int(match[1]), match[2], int(match[3] or 0))
        raise ValueError(f"replay takes what a failure printed, such as '0:signal:12', not {text!r}")

    def __str__(self) -> str:
        return f"{self.seed}:{self.way}:{self.step}" if self.way else str(self.seed)


def invariant(name: str, check: Callable[[], object]) -> None:
    """Have ``check()`` judge this run, once its runtime has closed. Call it in a scenario, before any tool call.

    The run fails if ``check`` raises, or returns anything false other than ``None``.
    """
    trial = _current.get() if trio.lowlevel.in_trio_run() else None
    if trial is None:
        raise RuntimeError("call invariant() inside a scenario that check_cancellation runs")
    if not callable(check) or inspect.iscoroutinefunction(check):
        raise TypeError(f"invariant {name!r} needs a plain function of no arguments, not {check!r}")
    if trial.spies.batches:
        raise RuntimeError(f"declare invariant {name!r} before the first tool call; a cancelled run may never get here")
    trial.invariants.append((name, check))


class Trial:
    """Steps are counted from the scenario's first batch, so its setting up is never cancelled."""

    def __init__(self, scenario: Scenario, schedule: Schedule, options: Mapping[str, Any]) -> None:
        self.schedule = schedule
        self.steps = 0
        self.moment: str | None = None  # Set once it has been cancelled.
        self.waiting: list[Stack] = []
        self.error: Exception | None = None
        self.invariants: list[tuple[str, Callable[[], object]]] = []
        self._scenario = scenario
        self._options = options
        self._ledger = Ledger(self._step)
        self._grace_seconds = (_DEFAULTS | dict(options))["abort_grace_ms"] / 1000
        self.spies = Spies(_DEFAULTS | dict(options), schedule.way, self._step, self._ledger.on_body)
        self._scope: trio.CancelScope | None = None  # Round the scenario, while it runs.
        self._must_look = False
        self._early: list[tuple[str, str]] = []
        self._stray_tasks: list[str] = []

    @property
    def calls(self) -> list[CallTrace]:
        return [call for batch in self.spies.batches for call in batch.calls.values()]

    def run(self) -> tuple[str, str] | None:
        """The first broken invariant, and the evidence."""
        holdings = Holdings()
        try:
            Loop(self).run(self._main, self.schedule.seed)
        except Stuck as stuck:
            self.waiting = stuck.waiting
            return self._early[0] if self._early else ("the run ends", str(stuck))
        return next(self._breaches(holdings), None)

    def between_steps(self, what: str) -> None:
        self._step(what)
        if self.schedule.way != "timeout":
            self._look()

    def deadlines_due(self) -> None:
        self._look()

    def idle(self) -> None:
        for batch in self.spies.batches:
            self._early += rules.when_idle(batch)

    async def _main(self) -> None:
        _current.set(self)
        before = set(all_tasks())
        async with open_runtime(log=self._ledger, **self._options) as runtime:
            self.spies.watch_root(runtime)
            try:
                with trio.CancelScope() as self._scope:
                    await self._scenario(runtime)
            except Exception as error:
                self.error = error
            self._scope = None
        self._stray_tasks = [task.name for task in all_tasks() if task not in before]

    def _step(self, what: str) -> None:
        if self._scope is not None and self.spies.batches:
            self.steps += 1
            if self.steps == self.schedule.step and self._cancel(self._scope):
                self.moment, self._must_look = what, True

    def _cancel(self, scope: trio.CancelScope) -> bool:
        match self.schedule.way:
            case "signal":
                self.spies.abort_by_signal()
            case "scope":
                scope.cancel()
            case "timeout":
                scope.deadline = trio.current_time()
            case _:
                signals = [call.signal for call in self.calls if call.signal and not call.results]
                if not signals:
                    return False
                random.Random(str(self.schedule)).choice(signals).abort()
        return True

    def _look(self) -> None:
        """Once the step is over, the task that was running has also reached the line where it will be hit."""
        if self._must_look:
            self._must_look, self.waiting = False, waiting_stacks()

    def _breaches(self, holdings: Holdings) -> rules.Breaches:
        if self.error is not None:
            yield "the scenario raises nothing", repr(self.error)
        for batch in self.spies.batches:
            yield from rules.after_run(batch, self._grace_seconds)
        yield from self._early
        yield from self._ledger.breaches(self.calls)
        for name, check in self.invariants:
            try:
                verdict = check()
            except Exception as error:
                self.error = error
                yield name, f"its check raised {error!r}"
            else:
                if verdict is not None and not verdict:
                    yield name, f"its check returned {verdict!r}"
        for name in self._stray_tasks:
            yield "no task left", f"{name} outlived the runtime"
        yield from holdings.leaks()
