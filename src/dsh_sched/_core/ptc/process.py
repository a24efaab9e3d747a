"""A child as its programs use it: its socket, what it has used, and for some a CPU budget that is renewed.

A confined child cannot set a timer. So one that runs several programs, or replays one, has no timers that end it,
and the host watches its CPU clock instead. The watch goes on while the child is idle.
"""

import contextvars
import os

from dsh_sandbox.wire import MAX_THREADS, METER_INTERVAL_MS, Step, host_frame

from ..backends.interface import Undo
from . import usage
from .connection import Connection
from .frames import Ready
from .polling import Poller
from .pool import Sandbox
from .slots import Slots
from .template import PATIENCE_SECONDS, Child

_SLACK_MS = 2 * METER_INTERVAL_MS + 100  # So that Python code is stopped by the child, which can say where it was.
_MOST_AT_ONCE = min(MAX_THREADS, os.cpu_count() or MAX_THREADS)
_COPY_BUDGET_MS = 2_000
_MEMORY_STALE_NS = 1_000_000  # The peak is slow to read, and cannot have moved far in less CPU time than this.


class Process:
    def __init__(self, sandbox: Sandbox, child: Child, *, is_metered: bool) -> None:
        self.child = child
        self.connection = Connection(sandbox.backend, child.socket)
        self.poller = Poller(child.socket)  # For the first frames of a session's programs.
        self.is_ready = False
        self.has_spent_its_cpu = False
        self._sandbox = sandbox
        self._is_metered = is_metered
        self._pid = 0
        self._cpu_at_start_ns = 0
        self._cpu_at_end_ns = 0
        self._peak_memory: int | None = None
        self._cpu_at_peak_ns = 0
        self._budget_ms = 0.0
        self._stop_watching: Undo | None = None
        self._turns_to_copy: Slots | None = None  # Shared with all its copies, as the template requires.

    @classmethod
    async def start(cls, sandbox: Sandbox, *, is_metered: bool, is_of_session: bool = False) -> "Process":
        """The caller must `retire` or `reap` it."""
        process = cls(sandbox, await sandbox.take(may_be_spare=not is_metered), is_metered=is_metered)
        if is_metered:
            process.connection.unsent += host_frame(Step(is_metered=True, is_of_session=is_of_session))
        return process

    async def copy(self) -> "Process | None":
        """For a session's process, between programs. ``None`` if it cannot be copied, and it may then be `is_dead`.

        A cancellation waits for this, which `PATIENCE_SECONDS` bounds once it is this process's turn.
        """
        if self._turns_to_copy is None:
            return None
        turn = await self._turns_to_copy.take()
        try:
            child = None if self.is_dead else await self._have_copied()
        finally:
            turn.give_up()
        if child is None:
            return None
        copy = Process(self._sandbox, child, is_metered=True)
        copy.is_ready, copy._pid, copy._turns_to_copy = True, child.pid, self._turns_to_copy
        copy.begin_program(_COPY_BUDGET_MS)
        copy._watch()
        return copy

    @property
    def is_dead(self) -> bool:
        return self.child.is_stopped or self.child.gone.is_set()

    async def _have_copied(self) -> Child | None:
        backend = self._sandbox.backend
        try:
            child = self.child.template.order_copy(self.child)
        except OSError:  # Out of descriptors.
            return None
        self.begin_program(_COPY_BUDGET_MS)
        try:
            with backend.cancel_scope(deadline=backend.now() + PATIENCE_SECONDS, shield=True):
                await child.may_be_made.wait()
                self.connection.unsent += host_frame(Step(copy=True))
                await self.connection.write_all()
                if not self.connection.left_unread:
                    await child.is_settled.wait()
        except BaseException:
            self.child.kill()
            child.kill()
            raise
        self._cpu_at_end_ns = usage.cpu_ns(self._pid) or self._cpu_at_end_ns
        if child.pid:
            return child
        if not child.is_settled.is_set():  # The template then ends the order, and any copy that has not reported.
            self.child.kill()
        child.kill()
        return None

    def greeted(self, frame: Ready) -> None:
        self.is_ready = True
        self._pid, self._cpu_at_start_ns = frame.pid, frame.cpu_ns
        self._sandbox.layers = frame.layers
        if "gate" in frame.layers:
            self._turns_to_copy = Slots(self._sandbox.backend, 1)
        if self._is_metered:
            self._watch()

    def begin_program(self, budget_ms: float) -> None:
        self._budget_ms = budget_ms + _SLACK_MS
        self._cpu_at_start_ns = self._cpu_at_end_ns

    def end_program(self) -> tuple[float | None, int | None]:
        """The program's CPU time in milliseconds, and the process's peak memory. ``None`` for what is gone."""
        cpu_ns = usage.cpu_ns(self._pid) if self._pid else None
        if cpu_ns is None:
            return None, None
        self._cpu_at_end_ns = cpu_ns
        if self._peak_memory is None or cpu_ns - self._cpu_at_peak_ns > _MEMORY_STALE_NS:
            self._peak_memory, self._cpu_at_peak_ns = usage.peak_memory_bytes(self._pid), cpu_ns
        return round((cpu_ns - self._cpu_at_start_ns) / 1e6, 3), self._peak_memory

    def retire(self) -> None:
        """Have it killed, off the result's path."""
        self._unwatch()
        self._sandbox.retire(self.child)

    def kill(self) -> None:
        self.child.kill()
        self.retire()

    async def reap(self) -> None:
        self._unwatch()
        await self.child.reap()
        self.retire()

    def _watch(self) -> None:
        """It looks again when the child could have spent what is left, with each of its threads on a processor."""
        self._stop_watching = None
        cpu_ns = usage.cpu_ns(self._pid)
        if cpu_ns is None or self.child.gone.is_set():
            return
        used_ms = (cpu_ns - self._cpu_at_start_ns) / 1e6
        if used_ms > self._budget_ms:
            self.has_spent_its_cpu = True
            self.child.stop()
            return
        backend = self._sandbox.backend
        threads = _MOST_AT_ONCE if self._sandbox.config.preload else 1
        wait_ms = min(self._budget_ms - used_ms, self._sandbox.config.cpu_ms) / threads + METER_INTERVAL_MS
        # In a context of its own, or it would keep a call's context variables alive.
        self._stop_watching = contextvars.Context().run(backend.call_at, backend.now() + wait_ms / 1000, self._watch)

    def _unwatch(self) -> None:
        if self._stop_watching is not None:
            self._stop_watching()
            self._stop_watching = None
