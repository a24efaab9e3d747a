"""Sessions: an agent's programs share their variables.

A session is a record and, while it is in use or recently was, live processes. The record is the truth. A process has
applied some prefix of its steps, and before a program runs it is brought up to date: by replay, with no tool run.
`session_processes` keeps that replay short.

A program is added to the record only once it has ended with its process sound. Otherwise the child is dropped, and
the next one is rebuilt without that program, which is how the variables come to be as they were before it.

A suspended program is not in the record either. It belongs to its durable run, and the session is only marked as
busy, so that the program finds the same variables when it is replayed.
"""

import contextlib
import contextvars
import functools
import os
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from dsh_sandbox.wire import Step, decoded, encoded

from ..backends.interface import Tasks
from ..backends.threads import off_loop
from ..durable.records import MAX_RECORD_BYTES
from ..durable.runs import Runs
from ..pipeline.call import Call, call_of
from ..pipeline.execution import ToolRunContext
from ..stores.interface import RunBusyError, StoreError
from ..tools.registry import Layer
from .deployment import CannotReplay, Deployment
from .durable import SUSPENDED, DurableProgram
from .environment import file_access
from .frames import Failed
from .outcome import Outcome, is_survivable
from .pool import SandboxUnavailable
from .program import ATTEMPTS, Host, NeverStarted
from .recording import Recording, digest_of
from .session_child import Replays, SessionChild
from .session_processes import ProcessCap, SessionProcesses
from .session_record import SessionRecord, StoredAt
from .session_steps import Draft, SessionStep
from .session_values import ask_for_value, step_of_values, value_in
from .slots import Slot, Slots

_T = TypeVar("_T")

_ROLLED_BACK = "[The session's variables are as they were before this program. Its tool calls stand.]"
_LEFT_EMPTY = "[The session has no variables: fresh erased them, and this program left none. Its tool calls stand.]"
_OUTPUT_CHANGED = (
    "[The session was rebuilt by running its programs again, with no tool run. This time {} printed, showed, "
    "returned or raised something else, so variables may differ from what you saw. Check those that matter.]"
)
_IS_FULL = Failed(
    "session-limit",
    f"The session's record is past its limit of {MAX_RECORD_BYTES // 2**20} MiB. Start fresh, and fetch less.",
)
_HAS_CHANGED = Failed("diverged", "The session is no longer as it was when the program began.")

# The sessions whose programs made the call that this code is a part of.
_enclosing: contextvars.ContextVar[tuple["SessionState", ...]] = contextvars.ContextVar(
    "dsh_sched.sessions", default=()
)


def _undoing_remark(draft: Draft) -> str:
    """What the model is told of a program that was not added to its session."""
    return _LEFT_EMPTY if draft.is_fresh else _ROLLED_BACK


class Sessions:
    """The sessions of one runtime, and the cap on their children."""

    def __init__(self, host: Host, runs: Runs, tasks: Tasks) -> None:
        self.host = host
        self.runs = runs
        self.by_layer: weakref.WeakKeyDictionary[Layer, SessionState] = weakref.WeakKeyDictionary()
        # The programs that were stopped, and what the model is to be told of each.
        self.cut_short: weakref.WeakKeyDictionary[Call, str] = weakref.WeakKeyDictionary()
        self.cap = ProcessCap(host.sandbox.config.max_sessions)
        self._is_closed = False
        self._tasks = tasks
        self._holders: dict[StoredAt, list[SessionState]] = {}  # Those that may hold a record in the store.

    def note_hold(self, session: "SessionState", place: StoredAt) -> list["SessionState"]:
        """It is about to take its record. Returns the others that may hold that."""
        others = [other for other in self._holders.get(place, ()) if other is not session]
        self._holders[place] = [*others, session]
        return others

    async def finish_closing(self, path: tuple[str, ...]) -> None:
        """Wait until the closed, idle sessions at this path and below have let go of their records."""
        for place, holders in list(self._holders.items()):
            if place.path[: len(path)] == path:
                for holder in list(holders):
                    await holder.dispose_if_closed()

    def dispose_soon(self, session: "SessionState") -> None:
        """From any thread."""

        async def dispose() -> None:
            await session.dispose()
            if session.place is not None and session in self._holders.get(session.place, ()):
                self._holders[session.place].remove(session)
                if not self._holders[session.place]:
                    del self._holders[session.place]

        def spawn() -> None:
            if not self._is_closed:
                self._tasks.spawn(dispose, name="dsh-sched session")

        contextvars.Context().run(self.host.sandbox.backend.call_soon, spawn)

    async def shut_down(self) -> BaseException | None:
        """Once no program runs. Returns the cancellation that came meanwhile."""
        self._is_closed, cancellation = True, None
        self.cap.drop_all()
        for session in [each for holders in self._holders.values() for each in holders]:
            try:
                await session.dispose()
            except self.host.sandbox.backend.Cancelled as error:
                cancellation = error
        return cancellation


class SessionState:
    """With an id, it is kept in the runtime's store."""

    def __init__(self, sessions: Sessions, layer: Layer, path: tuple[str, ...], session_id: str | None) -> None:
        store = sessions.runs.store
        self.place = None if session_id is None or store is None else StoredAt(store, path, session_id)
        self.is_closed = False
        self._sessions = sessions
        self._layer = weakref.ref(layer)
        self._path = path
        self._host = sessions.host
        self._backend = sessions.host.sandbox.backend
        self._record = SessionRecord(self._backend, self.place)
        self._turns = Slots(self._backend, 1)
        self.processes = SessionProcesses(self._host, sessions.cap)

    @property
    def is_idle(self) -> bool:
        return self.processes.is_idle

    @property
    def sources(self) -> list[str]:
        return [decoded(step.head)["code"] for step in self._record.steps if step.is_program]

    # For the host.

    async def set(self, values: dict[str, object]) -> None:
        self._check_usable()
        step = await step_of_values(self._backend, values)
        most = self._host.sandbox.config.max_frame_bytes
        if step.size > most:
            raise ValueError(f"the values are {step.size:,} bytes of JSON, and max_frame_bytes is {most:,}")
        async with self._turn():
            await self._record.store_unstored()
            await self._check_not_suspended(None)
            if step.size > self._record.room:
                raise ValueError(f"the session's record would pass its limit of {MAX_RECORD_BYTES:,} bytes; reset it")
            await self._record.append([step])

    async def get(self, name: str) -> Any:
        self._check_usable()
        async with self._turn():
            await self._record.store_unstored()
            answer = await self._with_child(functools.partial(ask_for_value, name))
        return await value_in(self._backend, name, answer)

    async def reset(self) -> None:
        self._check_usable()
        async with self._turn(must_read=False):
            await self._clear()

    async def copy_to(self, other: "SessionState", name: str) -> None:
        """From one of this session's own tool calls too, where the copy is without the program under way."""
        self._host.drivers.check_usable()
        is_within_program = self._is_waiting_for_caller()
        async with contextlib.nullcontext() if is_within_program else self._turn():
            if self.is_closed:
                raise RuntimeError("the session's agent is closed")
            if not is_within_program:
                await self._record.store_unstored()
                await self._record.prove_hold()
                await self._prepare_fork()
            steps = list(self._record.steps)
            other.processes.use(self.processes.snapshot)
            other.processes.replays.changed |= self.processes.replays.changed
        fixed_seed = self._host.sandbox.config.seed
        seed = os.urandom(32).hex() if fixed_seed is None else f"{fixed_seed} {len(steps)} {digest_of(name)}"
        await other.start_from([*steps, SessionStep(encoded(Step(seed=seed, is_for_numpy_too=True)))])

    async def _prepare_fork(self) -> None:
        """If this fails the fork replays, and its first program says what is wrong."""

        async def take_snapshot(child: SessionChild, slot: Slot) -> None:
            await self.processes.take_snapshot()

        if self.processes.needs_snapshot_for_fork(self._record.steps):
            with contextlib.suppress(CannotReplay, SandboxUnavailable):
                await self._with_child(take_snapshot)

    async def start_from(self, steps: list[SessionStep]) -> None:
        async with self._turn():
            if self._record.steps:
                raise ValueError(f"the store already has this session of {self._path[-1]!r}; fork under another name")
            await self._record.append(steps)

    def close(self) -> None:
        """From any thread. A program that has begun ends first."""
        self.is_closed = True
        self._sessions.dispose_soon(self)

    async def dispose(self) -> None:
        with self._backend.cancel_scope(shield=True):
            slot = await self._turns.take()
            try:
                self.processes.forget()
                await self._record.close()
            finally:
                slot.give_up()

    async def dispose_if_closed(self) -> None:
        """One that has just been closed may not yet have let go. A program that is under way is not waited for."""
        if self.is_closed and self.is_idle:
            await self.dispose()

    def _check_usable(self) -> None:
        self._host.drivers.check_usable()
        if self.is_closed:
            raise RuntimeError("the session's agent is closed")
        if self._is_waiting_for_caller():
            raise RuntimeError("a session cannot be read or changed by a tool that its own program is waiting for")

    def _is_waiting_for_caller(self) -> bool:
        """Whether to wait for a turn would be to wait for oneself."""
        return self in _enclosing.get() and not self.is_idle

    @contextlib.asynccontextmanager
    async def _turn(self, *, must_read: bool = True) -> AsyncIterator[None]:
        slot = await self._turns.take()
        self.processes.is_idle = False
        try:
            if not self._record.is_open:
                await self._open_record(must_read)
            yield
        finally:
            self.processes.is_idle = True
            slot.give_up()
            self.processes.rest()

    async def _open_record(self, must_read: bool) -> None:
        assert self.place is not None
        if self.is_closed:
            raise RunBusyError("the session's agent is closed")
        for holder in self._sessions.note_hold(self, self.place):
            await holder.dispose_if_closed()
        known = self._record.steps
        try:
            if must_read:
                await self._record.open()
        finally:
            if self._record.steps is not known:
                self.processes.forget()

    async def _clear(self) -> None:
        self.processes.forget()
        await self._record.clear()

    async def _check_not_suspended(self, durable: DurableProgram | None) -> None:
        """The run is asked, as it can be aborted from anywhere. Its own programs go on, as they run in turn."""
        run_id = self._record.suspended_run
        if run_id is None or (durable is not None and durable.record.run.run_id == run_id):
            return
        if not await self._sessions.runs.has_ended(self._path, run_id):
            raise RunBusyError(
                f"the session is busy: a program of run {run_id!r} is suspended in it, until that run is "
                "resumed or aborted"
            )
        await self._record.mark(None)

    # For programs.

    async def run(
        self, source: str, context: ToolRunContext, durable: DurableProgram | None, *, fresh: bool
    ) -> Outcome:
        """Raises `RunBusyError`, `StoreError`, `CannotReplay` or `SandboxUnavailable` if nothing of it ran."""
        async with self._turn():
            await self._check_not_suspended(durable)
            if fresh and (durable is None or durable.base is None):
                await self._clear()
            await self._record.store_unstored()
            draft = Draft(source, self._record.room, is_fresh=fresh)
            if durable is not None and durable.base is not None:
                if not await self._record.is_at(durable.base):
                    return durable.outcome or await self._conclude(draft, Outcome(_HAS_CHANGED), None, durable)
                await off_loop(self._backend, lambda: draft.extend(durable.entries))
            if durable is not None and durable.outcome is not None:
                if durable.base is None:
                    return durable.outcome
                return await self._conclude(draft, durable.outcome, durable.deployment, durable)
            steps_before = len(self._record.steps)
            token = _enclosing.set((*_enclosing.get(), self))

            async def run(child: SessionChild, slot: Slot) -> tuple[Outcome, Deployment]:
                access = self._file_access() if durable is None else durable.access_or(self._file_access())
                deployment = child.deployment(access)
                if durable is None:
                    recording = Recording((), draft.append)
                else:
                    durable.begin_on(await self._record.digest())
                    recording = durable.recording(deployment, draft.append)
                return await child.run(source, recording, durable, slot, access, context), deployment

            try:
                return await self._conclude(draft, *await self._with_child(run), durable)
            except self._backend.Cancelled:
                if len(self._record.steps) <= steps_before:
                    self._sessions.cut_short[call_of(context.token)] = _undoing_remark(draft)
                raise
            finally:
                _enclosing.reset(token)

    async def _with_child(self, use: Callable[[SessionChild, Slot], Awaitable[_T]]) -> _T:
        """Give it a child that has applied every step, of a record that is still the store's."""
        async with self._host.sandbox.slot(self._path) as slot:
            for attempt in range(ATTEMPTS):
                with contextlib.suppress(NeverStarted):
                    child = await self._up_to_date_child(slot, may_retry=attempt < ATTEMPTS - 2)
                    if self.processes.is_slow_to_undo:
                        await self.processes.take_snapshot()
                    await self._record.prove_hold()
                    if child.is_alive:
                        return await use(child, slot)
        raise SandboxUnavailable("each process made for the program ended before it could read it")

    async def _up_to_date_child(self, slot: Slot, *, may_retry: bool) -> SessionChild:
        try:
            return await self.processes.up_to_date_child(
                self._record.steps, slot, self._file_access(), may_retry=may_retry
            )
        except ValueError:
            raise self._record.damage() from None

    def _file_access(self) -> str:
        layer = self._layer()
        return "none" if layer is None else file_access(layer.visible())

    async def _conclude(
        self, draft: Draft, outcome: Outcome, deployment: Deployment | None, durable: DurableProgram | None
    ) -> Outcome:
        """Bring the record in line with how the program ended. A child that is then ahead of it is dropped."""
        steps_before = len(self._record.steps)
        if draft.is_too_large and is_survivable(outcome.ending):
            outcome = outcome._replace(ending=_IS_FULL)
        try:
            if durable is not None and outcome.ending is not SUSPENDED:
                outcome = await durable.store_end(outcome)
            remarks = await self._note_ending(draft, outcome, deployment, durable)
        except (StoreError, RunBusyError) as error:
            remarks = [f"[The session could not be stored, so this program's variables may be lost: {error}]"]
        finally:
            if len(self._record.steps) == steps_before:
                self.processes.drop()
        return outcome if outcome.ending is SUSPENDED else self._with_replays(outcome).with_remarks(*remarks)

    async def _note_ending(
        self, draft: Draft, outcome: Outcome, deployment: Deployment | None, durable: DurableProgram | None
    ) -> list[str]:
        if outcome.ending is SUSPENDED:
            assert durable is not None
            if not durable.record.run.is_interrupted:  # Nobody may ever come back for an interrupted one.
                await self._record.mark(durable.record.run.run_id)
            return []
        if is_survivable(outcome.ending):
            deployment = deployment or self._record.deployment
            step = draft.step(outcome, deployment, is_new_deployment=deployment != self._record.deployment)
            await self._record.append_program(step)
            return []
        await self._record.mark(None)
        return [] if outcome.ending is _HAS_CHANGED else [_undoing_remark(draft)]

    def _with_replays(self, outcome: Outcome) -> Outcome:
        """Count what replays have cost since the last result, and tell the model of what went otherwise in them."""
        replays = self.processes.replays
        if not (replays.cpu_ms or replays.changed):
            return outcome
        self.processes.replays = Replays()
        figures = outcome.figures or {}
        costs = {
            "cpuMs": round((figures.get("cpuMs") or 0) + replays.cpu_ms, 3),
            "replayCpuMs": round(replays.cpu_ms, 3),
        }
        outcome = outcome._replace(figures=figures | costs)
        places = ", ".join(f"<program {place}>" for place in sorted(replays.changed)[:20])
        return outcome.with_remarks(_OUTPUT_CHANGED.format(places)) if places else outcome
