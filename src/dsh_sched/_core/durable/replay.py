"""One attempt at the body of a resumable tool, which runs again from its first line on each resumption.

The record answers what the body has done before. A call is matched by what it asks for, and a step by its name, each
in the order in which they were begun. So branches that run side by side may come in another order than they did.
That is why two branches may not share a step's name: each use must come after the last in its own context. Equal calls
are told apart by what they come ``after``, which is the last call or step that was begun in their context.

- Nothing new starts until the body has *caught up*: it has asked again for all that had got anywhere. Otherwise a body
  that went another way could repeat an effect under other arguments. A branch that is behind needs only a few turns of
  the loop, as its answers are at hand, so if none comes for `_PATIENCE_SECONDS` the body has diverged.
- A batch that stalls suspends the body, but only once its other batches and steps are at rest, since the exception that
  unwinds the body would cut those short. Whatever the body makes of that exception, it is parked.

The entries of type ``step`` have a ``number``. The first has the step's ``name``. The second has ``within``: the calls
and steps of its function, which are not made again. It also has the step's ``value``, or else what the body went on
from: an ``error``, or the seconds ``cancelledAfter`` which the body itself cancelled it.
"""

import collections
import contextlib
import contextvars
import json
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, NoReturn

from ..backends.interface import Event
from ..pipeline.call import Call
from ..pipeline.outcomes import PARKED, Parked, Parking, Wait
from ..pipeline.scope_state import ScopeState
from ..values.errors import ToolError
from ..values.json import freeze
from ..values.results import ToolExecutionResult, failure_from
from .decision import RECORD_FULL
from .fingerprints import recorded_arguments, request_of
from .history import CallPast
from .results import Entry
from .run import Run
from .step_errors import error_from_json, error_to_json

_PATIENCE_SECONDS = 1.0
_MAX_CALLS_LISTED = 50


class ReplayDivergedError(ToolError):
    code = "REPLAY_DIVERGED"


class _Work:
    """A batch or a step that is under way. ``within`` gathers the keys and numbers of what is begun inside it."""

    def __init__(self) -> None:
        self.within: list[str | int] = []


_enclosing: contextvars.ContextVar[tuple[_Work, ...]] = contextvars.ContextVar("dsh_sched.work", default=())
# How often this branch, and those that it came from, have used each name of a step. The key has the attempt too.
_uses: contextvars.ContextVar[Mapping[tuple[object, str], int]] = contextvars.ContextVar("dsh_sched.steps")
_last_begun: contextvars.ContextVar[str | int | None] = contextvars.ContextVar("dsh_sched.last_begun", default=None)
_innermost: contextvars.ContextVar["BodyReplay | None"] = contextvars.ContextVar("dsh_sched.body", default=None)


class BodyReplay:
    def __init__(self, run: Run, call: Call, past: CallPast, attempt: str) -> None:
        self.run = run
        self._call = call
        self._backend = call.scope_state.backend
        self._attempt = attempt
        self._past = past
        earlier = self._own_calls()
        self._calls_made = len(earlier)
        steps: dict[int, Entry] = {}
        for entry in run.history.steps.get(attempt, ()):
            steps[entry["number"]] = steps.get(entry["number"], {}) | entry
        self._steps_made = len(steps)
        covered = {inner for step in steps.values() for inner in step.get("within", ())}
        self._calls: dict[str, collections.deque[CallPast]] = collections.defaultdict(collections.deque)
        self._steps: dict[str, collections.deque[Entry]] = collections.defaultdict(collections.deque)
        self._expected: dict[str | int, str] = {}  # What the body has yet to ask for again, by key or number.
        for child in earlier:
            entry = child.entry
            if entry["key"] not in covered:
                self._calls[_request(entry["agent"], entry["name"], recorded_arguments(entry))].append(child)
                if child.questions or child.ended or child.committed:
                    self._expected[entry["key"]] = f"its call to {entry['name']!r}"
        for number, step in steps.items():
            if number not in covered:
                self._steps[step["name"]].append(step)
                if "within" in step:
                    self._expected[number] = f"its step {step['name']!r}"
        self._failed_steps: list[Entry] = []  # They are stored only if the body goes on from them.
        self._uses: collections.Counter[str] = collections.Counter()
        self._identity = object()
        self._awaiting_cancellation = 0
        self._busy: set[_Work] = set()
        self._changed: Event | None = None
        self._is_suspended = False
        self._is_closed = False
        self._divergence: ReplayDivergedError | None = None
        self._work_above = _enclosing.get()
        _innermost.set(self)

    # Calls.

    def match(self, path: tuple[str, ...], name: str, arguments: Any) -> tuple[str, CallPast | None, Entry]:
        """The key of a call that the body makes, its past if it has one, and what its entry needs to be matched."""
        self._check_open()
        past, after = None, _last_begun.get()
        if recorded := self._calls and self._calls.get(_request(list(path), name, arguments)):
            past = next((each for each in recorded if each.entry.get("after") == after), recorded[0])
            recorded.remove(past)
        if past is None:
            self._store_failed_steps()
            self._calls_made += 1
        key: str = f"{self._attempt}/{self._calls_made - 1}" if past is None else past.entry["key"]
        self._note_begun(key)
        return key, past, {"agent": list(path), "after": after}

    def check_batch_without_parent(self, scope_state: ScopeState) -> None:
        """Within a step or another call it is covered by their records. Elsewhere each resumption would repeat it."""
        is_own = scope_state.stamps is self._call.scope_state.stamps and _enclosing.get() == self._work_above
        if is_own and not self._is_closed:
            raise RuntimeError(
                f"tool {self._call.name!r} is resumable, so its calls need parent=ctx.token, or they would run again "
                "on resuming"
            )

    @property
    def has_caught_up(self) -> bool:
        return not self._expected

    async def catch_up(self) -> bool:
        """Wait until new work may start. False if it never may."""
        while self._expected and self._divergence is None and not self._is_closed:
            behind = len(self._expected)
            with self._backend.cancel_scope(deadline=self._backend.now() + _PATIENCE_SECONDS) as patience:
                await self._next_change()
            if patience.cancelled_caught:
                await self._backend.let_others_run()  # The loop itself may have been held up.
                if len(self._expected) == behind and not self._awaiting_cancellation:
                    self._diverge("it asked for something new")
        return not self._expected and self._divergence is None

    @contextlib.contextmanager
    def working(self) -> Iterator[_Work]:
        """The block is a batch or a step, which a suspension waits for."""
        self._check_open()
        work = _Work()
        self._busy.add(work)
        token = _enclosing.set((*_enclosing.get(), work))
        try:
            yield work
        finally:
            _enclosing.reset(token)
            self._busy.discard(work)
            self._announce_change()

    async def suspend(self) -> NoReturn:
        """Unwind the body, one of whose batches has stalled. Whatever encloses that batch has stalled with it."""
        self._is_suspended = True
        self._busy.difference_update(_enclosing.get())
        self._announce_change()
        while self._busy:
            await self._next_change()
        self._is_closed = True
        raise self._divergence or Parking()

    # Steps.

    async def step(self, name: str, compute: Callable[[], Awaitable[Any]]) -> Any:
        with self.working() as work:
            self._check_own_name(name)
            step = self._steps[name].popleft() if self._steps.get(name) else await self._new_step(name)
            self._note_begun(step["number"], but_for=work)
            if "error" in step:
                raise error_from_json(step["error"])
            if "cancelledAfter" in step:
                await self._await_cancellation(name, step["cancelledAfter"])
            if "within" in step:
                return freeze(step["value"])
            ending = {"type": "step", "key": self._attempt, "number": step["number"], "within": work.within}
            began = self._backend.now()
            try:
                value = await compute()
            except Exception as error:
                self._failed_steps.append({**ending, "error": error_to_json(error)})
                replayed = error_from_json(self._failed_steps[-1]["error"])
                if isinstance(replayed, type(error)):
                    raise
                raise replayed from error  # The body must not come to rely on a class that a resumption cannot give it.
            except self._backend.Cancelled:
                if not (self._call.signal.aborted or self.run.is_interrupted):
                    self._failed_steps.append({**ending, "cancelledAfter": self._backend.now() - began})
                raise
            finally:
                _last_begun.set(step["number"])  # A replay begins nothing within it.
            self._check_open()
            self.run.note({**ending, "value": value})
            cancellation = await self.run.flush()
            if cancellation is not None:
                raise cancellation
            return value

    def _check_own_name(self, name: str) -> None:
        known, key = _uses.get({}), (self._identity, name)
        if known.get(key, 0) != self._uses[name]:
            self._stop(
                f"tool {self._call.name!r} uses the step {name!r} in two tasks, which could get each other's values "
                "on resuming; give each branch names of its own"
            )
            self._check_open()
        self._uses[name] += 1
        _uses.set({**known, key: self._uses[name]})

    async def _await_cancellation(self, name: str, seconds: float) -> NoReturn:
        """The body's own timeout ended this step, so it must do so again. The function does not run."""
        self._awaiting_cancellation += 1
        try:
            with self._backend.cancel_scope(deadline=self._backend.now() + 2 * seconds + _PATIENCE_SECONDS):
                await self._backend.event().wait()
        finally:
            self._awaiting_cancellation -= 1
            self._announce_change()
        self._stop(f"{self._went_another_way()}: it did not cancel its step {name!r} again")
        assert self._divergence is not None
        raise self._divergence

    async def _new_step(self, name: str) -> Entry:
        await self.catch_up()
        self._check_open()
        if self.run.is_full:
            raise ToolError(RECORD_FULL.error.message, code="RECORD_FULL")
        self._store_failed_steps()
        step = {"type": "step", "key": self._attempt, "number": self._steps_made, "name": name}
        self._steps_made += 1
        self.run.note(step)
        return step

    def _store_failed_steps(self) -> None:
        for entry in self._failed_steps:
            self.run.note(entry)
        self._failed_steps.clear()

    # The end.

    def conclude(self, ending: ToolExecutionResult | Parked | None) -> ToolExecutionResult | Parked | None:
        self._is_closed = True
        self._announce_change()
        is_stopped = ending is None or self._call.signal.aborted or self.run.is_interrupted
        if self._expected and not (is_stopped or self._is_suspended or isinstance(ending, Parked)):
            self._diverge("it failed" if ending is not None and ending.is_error else "it returned")
        if self._divergence is not None:
            return failure_from(self._divergence)
        is_raising = isinstance(ending, Parked) and type(ending.cause) is not Wait
        return PARKED if self._is_suspended and not is_raising else ending

    def _diverge(self, how: str) -> None:
        self._stop(f"{self._went_another_way()}: {how} before {next(iter(self._expected.values()))}")

    def _went_another_way(self) -> str:
        return f"tool {self._call.name!r} went another way when its run was resumed"

    def _stop(self, cause: str) -> None:
        if self._divergence is None:
            ran = [_as_line(child) for child in self._own_calls() if child.start is not None]
            ran[_MAX_CALLS_LISTED:] = [f"- and {len(ran) - _MAX_CALLS_LISTED} more"] * (len(ran) > _MAX_CALLS_LISTED)
            self._divergence = ReplayDivergedError(
                f"{cause}. It has been stopped, and no call was repeated.\n"
                + "\n".join(["These of its calls did run, and stand:", *ran] if ran else ["None of its calls had run."])
            )
            self._announce_change()

    def _own_calls(self) -> list[CallPast]:
        return [child for child in self._past.children if child.entry["key"].startswith(f"{self._attempt}/")]

    def _check_open(self) -> None:
        if self._divergence is not None:
            raise self._divergence
        if self._is_closed or self.run.error is not None:
            self._is_suspended = True
            raise Parking

    def _note_begun(self, which: str | int, but_for: _Work | None = None) -> None:
        _last_begun.set(which)
        for work in _enclosing.get():
            if work is not but_for and work in self._busy:
                work.within.append(which)
        if self._expected.pop(which, None) is not None:
            self._announce_change()

    async def _next_change(self) -> None:
        if self._changed is None:
            self._changed = self._backend.event()
        await self._changed.wait()

    def _announce_change(self) -> None:
        if self._changed is not None:
            self._changed.set()
            self._changed = None


def check_batch_without_parent(scope_state: ScopeState) -> None:
    if (replay := _innermost.get()) is not None:
        replay.check_batch_without_parent(scope_state)


def _request(path: list[str], name: str, arguments: Any) -> str:
    return json.dumps(path) + request_of(name, arguments)


def _as_line(call: CallPast) -> str:
    return f"- {call.entry['name']} {json.dumps(call.shown_arguments(), ensure_ascii=False):.200}"
