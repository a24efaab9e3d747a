"""One run, from the host's side: the conversation with the child, and how it ended."""

import contextvars
import functools
import itertools
import math
import signal
from collections.abc import Iterator
from typing import NamedTuple

import attrs

from dsh_sandbox.wire import EXIT_MEMORY, EXIT_STUCK, EXIT_TIMEOUT, Step, host_frame, utf8

from ..backends.interface import CancelScope
from ..backends.threads import off_loop
from ..pipeline.call import call_of
from ..pipeline.execution import ToolRunContext
from ..scheduler.lifetime import Drivers
from ..scheduler.rules import Rules
from ..values.content import ImageBlock
from . import leftovers
from .changed_files import ChangedFiles
from .deployment import FILE_ACCESS, Deployment
from .durable import STOPPED, SUSPENDED, DurableProgram
from .frames import (
    Called,
    Cancelled,
    Cut,
    Done,
    Failed,
    Frame,
    FrameParser,
    Pictured,
    Printed,
    ProtocolError,
    Ready,
    Requested,
    Unfinished,
    Waiting,
)
from .large_reads import PartReader, digest_of_answer, frames_of_answer
from .long_frames import LongFrame
from .outcome import Outcome, is_survivable
from .polling import Poller
from .pool import START_SECONDS, Sandbox, SandboxUnavailable
from .process import Process
from .recording import DIVERGED, Recording
from .slots import Slot
from .sub_calls import Attachments, SubCalls
from .wall_clock import WallClock

ATTEMPTS = 4  # Enough to pass over every spare of a template that has just died.
_REPLAY_ALLOWANCE = 2  # The same work does not always take the same time.
_REPLY_BYTES_AT_ONCE = 2**18
_CRASH = (
    "A package's compiled code crashed, as some does when it runs out of memory. If the data is large, take fewer "
    "columns, or work through it in batches."
)
_ENDLESS_WAIT = (
    "It waited for another thread, which could never answer. Work given to a thread pool runs at once, in turn, so "
    "do not wait on a queue or a lock for it; and tell a library to use one thread (such as use_threads=False)."
)


class NeverStarted(Exception):
    """The child died before it had read the program, so another may run it."""


class Host(NamedTuple):
    """What every program of a runtime runs on."""

    sandbox: Sandbox
    drivers: Drivers
    rules: Rules


class Program:
    """Runs one ``step`` in a child. One of a session leaves the process alive if its variables are sound.

    ``access`` is what the program is told that it can do with the workspace.
    """

    def __init__(
        self,
        host: Host,
        slot: Slot,
        process: Process,
        step: Step,
        access: str,
        recording: Recording | None = None,
        durable: DurableProgram | None = None,
    ) -> None:
        config = host.sandbox.config
        replay_budgets = 0 if recording is None else _REPLAY_ALLOWANCE * recording.earlier_attempts
        process.begin_program(config.cpu_ms * (1 + replay_budgets))
        # Sent first, so that the child is at work while the rest is set up.
        self._connection = process.connection
        self._connection.unsent += _first_frames(step, recording, config.cpu_ms * replay_budgets)
        self._connection.write()
        self._host = host
        self._process = process
        self._access = access
        self._recording = recording
        self._durable = durable
        self._is_in_session = "place" in step or "get" in step
        if "get" in step:  # A variable goes to the host, and not to a model.
            config = attrs.evolve(config, max_output_bytes=config.max_frame_bytes)
        self._parser = FrameParser(config, is_recorded=recording is not None, is_ready=process.is_ready)
        self._frames: Iterator[Frame] = iter(())
        self._clock = WallClock(host.sandbox.backend, config.wall_ms / 1000 * (1 + bool(replay_budgets)), slot)
        if process.is_ready:
            self._clock.start()
        self._printed: list[str] = []
        self._pictures: list[ImageBlock] = []
        self._unfinished = ""
        self._parts = PartReader()
        self._files = ChangedFiles()
        self._is_listening = False  # Whether it waits for bytes, with every frame so far dealt with.
        self._is_first_wait = process.is_ready
        self._caught_failure: Failed | None = None

    async def run(self, context: ToolRunContext) -> Outcome:
        """However this ends, every sub-call has drained, and a child that is not left alive is dead or about to be."""
        call = call_of(context.token)
        bindings = call.scope_state.layer.visible()
        attachments = Attachments(context, self._durable)
        self._files = attachments.files
        outcome = None
        try:
            first = await self._converse_until_a_call()
            if isinstance(first, Called):  # A program that makes no call needs no scheduler.
                call.let_watch_below(self._clock)
                sub_calls = SubCalls(
                    context, self._host.rules, bindings, attachments, self._parser.answered, self._recording,
                    self._durable,
                )  # fmt: skip
                outcome = await self._with_sub_calls(sub_calls, first)
            else:
                outcome = await self._outcome_of(first, None)
            return outcome
        finally:
            attachments.pass_on()
            try:
                await self._finish(outcome)
            finally:
                is_suspended = outcome is not None and outcome.ending is SUSPENDED
                if not (is_suspended or (self._durable is not None and self._durable.record.run.is_interrupted)):
                    await leftovers.discard_all(self._host.sandbox.backend, call)

    async def run_without_calls(self) -> Outcome:
        """For a step that may run no tool, such as the replay of a whole program."""
        outcome = None
        try:
            last = await self._converse_until_a_call()
            outcome = await self._outcome_of(DIVERGED if isinstance(last, Called) else last, None)
            return outcome
        finally:
            await self._finish(outcome)

    async def _finish(self, outcome: Outcome | None) -> None:
        self._clock.stop()
        if not self._leaves_process_alive(outcome):
            if outcome is not None and isinstance(outcome.ending, Done):
                self._process.retire()
            else:
                await self._process.reap()

    def _leaves_process_alive(self, outcome: Outcome | None) -> bool:
        return self._is_in_session and outcome is not None and is_survivable(outcome.ending)

    async def _converse_until_a_call(self) -> Done | Failed | Called | None:
        recording = self._recording
        if not (self._connection.unsent or (recording is not None and recording.has_replies_to_send)):
            return await self._converse(None)
        # The rest of a long source, or of the replies to replay. The child may have to write before it reads them.
        backend = self._host.sandbox.backend
        writing = backend.cancel_scope()
        async with backend.open_tasks() as tasks:
            tasks.spawn(self._write_all, writing, name="dsh-sched program")
            try:
                first = await self._converse(None)
            finally:
                writing.cancel()
        if recording is not None and isinstance(first, Called):  # The recorded replies go ahead of any new one.
            self._connection.unsent += recording.take_reply_frames(math.inf)
        return first

    async def _write_all(self, scope: CancelScope) -> None:
        with scope:
            await self._connection.write_all()
            while self._recording is not None and self._recording.has_replies_to_send:
                self._connection.unsent += self._recording.take_reply_frames(_REPLY_BYTES_AT_ONCE)
                await self._connection.write_all()
                await self._host.sandbox.backend.let_others_run()

    async def _with_sub_calls(self, sub_calls: SubCalls, first: Called) -> Outcome:
        outcome = None
        async with self._host.drivers.open(sub_calls.driver) as tasks:
            sub_calls.start(self._connection, tasks)
            catch = functools.partial(self._catch_next_call, Poller(self._process.child.socket), sub_calls)
            sub_calls.driver.find_another_call = functools.partial(contextvars.copy_context().run, catch)
            try:
                self._frames = itertools.chain([first], self._frames)
                ending = await self._converse(sub_calls)
                assert not isinstance(ending, Called)
                outcome = await self._outcome_of(ending, sub_calls)
            finally:
                sub_calls.finish(outcome)
                is_done = outcome is not None and isinstance(outcome.ending, Done)
                if (sub_calls.driver.stopping.aborted or not is_done) and not self._leaves_process_alive(outcome):
                    self._process.child.kill()  # The drain may be long.
        return outcome or Outcome(STOPPED)  # If the driver has cut the block short, it raises instead.

    async def _converse(self, sub_calls: SubCalls | None) -> Done | Failed | Called | None:
        """The last frame, or ``None`` if the child died without one. Without ``sub_calls``, stops at a call."""
        with self._clock.new_scope():
            try:
                while sub_calls is None or sub_calls.driver.batch_state.fault is None:
                    for frame in self._frames:
                        if isinstance(frame, Called) and sub_calls:
                            if not sub_calls.submit(frame):
                                return DIVERGED
                        elif isinstance(frame, Waiting) and sub_calls and sub_calls.leave_it_waiting(frame):
                            return SUSPENDED
                        elif isinstance(frame, (Called, Done, Failed)):
                            return frame
                        elif isinstance(frame, LongFrame):
                            await off_loop(self._host.sandbox.backend, frame.parse)
                        elif isinstance(frame, Requested) and frame.kind == "part":
                            if not await self._answer_with_part(frame):
                                return Failed("diverged", f"{frame.path!r} cannot be read as it was then.")
                        elif isinstance(frame, Requested):
                            await self._answer(frame)
                        else:
                            self._note(frame, sub_calls)
                    self._is_listening = True
                    try:
                        data = await self._connection.receive(likely_there=self._has_likely_spoken())
                    finally:
                        self._is_listening = False
                    if self._caught_failure is not None:
                        return self._caught_failure
                    if not data:
                        return None
                    self._frames = self._frames_in(data)
            except ProtocolError as error:
                return Failed("protocol", f"{error}.")
            if self._durable is not None:  # The log or the store has failed, which the batch raises.
                self._durable.record.run.interrupt()
                return SUSPENDED
            return Failed("worker-exit", "The program was stopped, as the log cannot be written.")
        if not self._parser.is_ready:
            return Failed("sandbox-unavailable", f"No process was ready within {START_SECONDS:g} s.")
        return self._caught_failure or Failed("wall", "")

    def _has_likely_spoken(self) -> bool:
        """Only a program's first frames are read with no turn for other tasks, so it cannot keep them waiting."""
        if not self._parser.is_ready:
            return True
        is_first_wait, self._is_first_wait = self._is_first_wait, False
        return is_first_wait and bool(self._process.poller.peek())

    def _frames_in(self, data: bytes) -> Iterator[Frame]:
        frames = self._parser.feed(data)
        return frames if self._recording is None else self._recording.screen(frames, self._parser.answered)

    def _may_catch(self) -> bool:
        if self._recording is not None and self._recording.is_gate_shut:
            return False
        is_idle = self._is_listening and self._parser.is_between_frames and not self._connection.unsent
        return is_idle and self._caught_failure is None

    def _catch_next_call(self, poller: Poller, sub_calls: SubCalls) -> bool:
        """For a worker that has nothing left to do. Returns whether there is a call for it now."""
        data = poller.catch_call() if self._may_catch() and sub_calls.driver.batch_state.fault is None else None
        if data is None:
            return False
        try:
            frame = next(self._frames_in(data))
        except ProtocolError as error:
            frame = Failed("protocol", f"{error}.")
        if isinstance(frame, Called) and sub_calls.submit(frame):
            return True
        self._caught_failure = frame if isinstance(frame, Failed) else DIVERGED
        self._clock.end_wait()
        return False

    async def _answer(self, request: Requested) -> None:
        """Nothing more is read until the answer has gone, so a child that asks and does not listen costs nothing."""
        installed = self._process.child.template.installed
        if request.kind == "access":
            self._connection.unsent += host_frame(0, True, self._access)
        elif request.kind == "list":
            self._connection.unsent += installed.listing(request.path)
        else:
            self._connection.unsent += installed.read(request.path, request.offset)
        await self._connection.write_all()
        await self._host.sandbox.backend.let_others_run()

    async def _answer_with_part(self, request: Requested) -> bool:
        """False if this is a replay, and the part is not the one that the program had."""
        answer = await self._parts.read(request.path, request.offset, self._parser.calls_made)
        if self._recording is not None:
            digest = await off_loop(self._host.sandbox.backend, lambda: digest_of_answer(answer))
            if not self._recording.takes_part(request.path, request.offset, digest):
                return False
        for frame in frames_of_answer(answer):
            self._connection.unsent += frame
            await self._connection.write_all()
        await self._parts.read_ahead(answer)
        return True

    def _note(self, frame: Frame, sub_calls: SubCalls | None) -> None:
        if isinstance(frame, Printed):
            self._printed.append(frame.text)
        elif isinstance(frame, Cut):
            limit = self._host.sandbox.config.max_output_bytes
            start = utf8("".join(self._printed))[: limit - limit // 2].decode("utf-8", "ignore").removesuffix("\n")
            self._printed = [f"{start}\n[{frame.left_out:,} bytes are left out here: the limit is {limit:,}]\n"]
        elif isinstance(frame, Ready):
            self._process.greeted(frame)
            self._clock.start()
        elif isinstance(frame, Pictured):
            self._pictures.append(frame.image)
        elif isinstance(frame, Unfinished):
            self._unfinished = frame.text
        elif isinstance(frame, Cancelled) and sub_calls:
            sub_calls.cancel(frame.number)

    async def _outcome_of(self, ending: Done | Failed | None, sub_calls: SubCalls | None) -> Outcome:
        if isinstance(ending, Failed) and ending.kind == "sandbox-unavailable":
            raise SandboxUnavailable(ending.detail.removesuffix("."))
        cpu_ms, peak_memory = self._process.end_program()  # While the process is still there.
        figures = {
            "cpuMs": cpu_ms,
            "peakMemoryBytes": peak_memory,
            "subCalls": self._parser.calls_made,
        }
        if ending is None:
            await self._process.child.reap()
            ending = self._cause_of_death(self._process.child.exit_code)
        if self._durable and self._recording and self._recording.is_gate_shut and isinstance(ending, Failed):
            ending = self._durable.judge_failed_replay(ending, deployment_in(self._process, self._access))
        running, queued = (0, 0) if sub_calls is None else sub_calls.count_unfinished()
        queued += ending.unsent if isinstance(ending, Done) else 0
        remarks = []
        if running or queued:
            remarks.append(
                f"[The program ended before its tool calls did: {running} running were aborted, "
                f"and {queued} queued were dropped. Await every call that must finish.]"
            )
        if self._unfinished:
            remarks.append(f"[The program ended with work never awaited: {self._unfinished}.]")
        remarks += self._files.as_remarks()
        return Outcome(ending, self._logs(), remarks, figures | self._files.as_meta(), self._pictures)

    def _logs(self) -> list[str]:
        text = "".join(self._printed)
        lines = text.removesuffix("\n").split("\n") if text else []
        if self._parser.print_budget < 0:
            lines.append(f"[output truncated: the limit is {self._host.sandbox.config.max_output_bytes:,} bytes]")
        return lines

    def _cause_of_death(self, code: int | None) -> Failed:
        if not self._parser.has_spoken and (self._connection.left_unread or not self._parser.is_ready):
            raise NeverStarted
        if self._process.has_spent_its_cpu or code in (EXIT_TIMEOUT, -signal.SIGVTALRM, -signal.SIGXCPU):
            return Failed("timeout", "")
        if code in (-signal.SIGSYS, EXIT_STUCK):
            return Failed("worker-exit", _ENDLESS_WAIT)
        if code == EXIT_MEMORY:
            return Failed("memory", "")
        try:
            self._parser.end()
        except ProtocolError as error:
            return Failed("protocol", f"{error}.")
        if code is None:
            return Failed("worker-exit", "The sandbox's template process was killed.")
        if code in (-signal.SIGSEGV, -signal.SIGABRT) and self._host.sandbox.config.preload:
            return Failed("worker-exit", _CRASH)
        return Failed("worker-exit", f"Signal {-code} ended it." if code < 0 else f"Its exit code was {code}.")


def deployment_in(process: Process, access: str) -> Deployment:
    return {**process.child.template.deployment, FILE_ACCESS: access}


def _first_frames(step: Step, recording: Recording | None, replay_cpu_ms: float) -> bytes:
    if recording is None:
        return host_frame(step.get("source", step))
    step["recorded"] = True
    if recording.tape is None:
        return host_frame(step)
    step["past"], step["replay_cpu_ms"] = recording.tape, replay_cpu_ms
    return host_frame(step) + recording.take_reply_frames(_REPLY_BYTES_AT_ONCE)
