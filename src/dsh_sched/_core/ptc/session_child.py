"""A session's live process, and how far along the session's record it is."""

import functools
from collections.abc import Sequence
from typing import Any

import attrs

from dsh_sandbox.wire import LENGTH, Step, decoded

from ..backends.threads import off_loop
from ..pipeline.execution import ToolRunContext
from .deployment import (
    FILE_ACCESS,
    CannotReplay,
    Deployment,
    may_catch_memory_error,
    why_limits_forbid_replay,
    why_not_replayed,
)
from .durable import DurableProgram
from .frames import Failed
from .outcome import Outcome, is_survivable
from .process import Process
from .program import Host, NeverStarted, Program, deployment_in
from .recording import DIVERGED, Entry, Recording
from .session_record import LARGE_BYTES
from .session_steps import SessionStep, has_same_output, kind_of
from .slots import Slot


@attrs.define
class Replays:
    """What has come of replays, until a result reports it."""

    cpu_ms: float = 0
    changed: set[int] = attrs.Factory(set)  # The places of the programs whose output was not the recorded one.


class SessionChild:
    """Of no more use once it is not ``is_alive``."""

    def __init__(self, host: Host, process: Process) -> None:
        self.is_alive = True
        self.steps_applied = 0
        self.replay_ms = 0.0  # About how long a new process would take to get this far.
        self.replay_ms_at_copy = 0.0  # The same, when it was made by copying or last had a snapshot taken.
        self._host = host
        self._process = process
        self._programs_applied = 0
        self._may_catch = False  # Whether any program so far has code that could catch a lack of memory.

    def deployment(self, access: str) -> Deployment:
        return deployment_in(self._process, access)

    async def catch_up(
        self, steps: Sequence[SessionStep], slot: Slot, access: str, replays: Replays, *, may_retry: bool
    ) -> None:
        """Apply the steps that it has not. Raises `CannotReplay`, or `ValueError` if a step is damaged."""
        for step in steps[self.steps_applied :]:
            if not step.is_program:  # Its head is a step of the wire too.
                self._process.connection.unsent += b"%b[%b]" % (LENGTH.pack(len(step.head) + 2), step.head)
                self.steps_applied += 1
                continue
            read = functools.partial(_read, step)
            head, recording = await off_loop(self._host.sandbox.backend, read) if step.size > LARGE_BYTES else read()
            was_given = (step.deployment or {}).get(FILE_ACCESS, access)
            self._check_limits(head["code"], step.deployment or {}, self.deployment(was_given))
            outcome = self._count(await self._finish(self._program(head["code"], recording, None, slot, was_given)))
            replays.cpu_ms += (outcome.figures or {}).get("cpuMs") or 0
            if not self.is_alive or (kind_of(outcome) == "exception") != (head["ending"] == "exception"):
                self.kill()
                failure = outcome.ending if isinstance(outcome.ending, Failed) else DIVERGED
                if failure.kind == "worker-exit" and may_retry:
                    raise NeverStarted
                why = why_not_replayed(failure, step.deployment, self.deployment(was_given))
                raise CannotReplay(f"the session cannot be rebuilt here: <program {self._programs_applied}> {why}")
            if not has_same_output(head, outcome):
                replays.changed.add(self._programs_applied)

    async def run(
        self,
        source: str,
        recording: Recording,
        durable: DurableProgram | None,
        slot: Slot,
        access: str,
        context: ToolRunContext,
    ) -> Outcome:
        """Afterwards the program must become the record's next step, or this child be killed."""
        return self._count(await self._finish(self._program(source, recording, durable, slot, access), context))

    async def get(self, name: str, slot: Slot, *, may_run_code: bool) -> Outcome:
        """With ``may_run_code``, this child must be killed afterwards."""
        step = Step(get=name, may_run_code=may_run_code)
        return await self._finish(Program(self._host, slot, self._process, step, "none"))

    async def copy(self) -> "SessionChild | None":
        """``None`` if the process cannot be copied, as when it has threads, or the kernel gives no gate."""
        process = await self._process.copy() if self.is_alive else None
        if self._process.is_dead:
            self.kill()
        if process is None:
            return None
        copy = SessionChild(self._host, process)
        copy.steps_applied, copy._programs_applied = self.steps_applied, self._programs_applied
        copy._may_catch = self._may_catch
        copy.replay_ms = copy.replay_ms_at_copy = self.replay_ms
        return copy

    def kill(self) -> None:
        if self.is_alive:
            self.is_alive = False
            self._process.kill()

    def _check_limits(self, source: str, then: Deployment, now: Deployment) -> None:
        """Before the replay of a program, which may also call the functions of earlier ones."""
        why = why_limits_forbid_replay(then, now, may_have_caught=self._may_catch or may_catch_memory_error(source))
        if why is not None:
            self.kill()
            raise CannotReplay(f"the session cannot be rebuilt here: <program {self._programs_applied + 1}> {why}")

    def _program(
        self, source: str, recording: Recording, durable: DurableProgram | None, slot: Slot, access: str
    ) -> Program:
        self.steps_applied += 1
        self._programs_applied += 1
        self._may_catch = self._may_catch or may_catch_memory_error(source)
        step = Step(source=source, place=self._programs_applied)
        return Program(self._host, slot, self._process, step, access, recording, durable)

    def _count(self, outcome: Outcome) -> Outcome:
        self.replay_ms += (outcome.figures or {}).get("cpuMs") or 0
        return outcome

    async def _finish(self, program: Program, context: ToolRunContext | None = None) -> Outcome:
        self.is_alive = False  # Unless it ends well, the program sees to the process.
        outcome = await (program.run_without_calls() if context is None else program.run(context))
        self.is_alive = is_survivable(outcome.ending)
        return outcome


def _read(step: SessionStep) -> tuple[dict[str, Any], Recording]:
    return decoded(step.head), Recording(step.entries(), _no_entry, is_complete=True)


def _no_entry(entry: Entry) -> None:
    raise AssertionError("the replay of a whole program adds nothing to its record")
