"""A child as its programs use it: its socket, what it has used, and for some a CPU budget that is renewed.

A confined child cannot set a timer. So one that runs several programs, or replays one, has no timers that end it,
and the host watches its CPU clock instead. The watch goes on while the child is idle.
"""

import contextvars
import os

from dsh_sandbox.wire import MAX_THREADS, METER_INTERVAL_MS, host_frame

from ..backends.interface import Undo
from . import usage
from .connection import Connection
from .frames import Ready
from .polling import Poller
from .pool import Sandbox
from .template import Child

_SLACK_MS = 2 * METER_INTERVAL_MS + 100  # So that Python code is stopped by the child, which can say where it was.
_MOST_AT_ONCE = min(MAX_THREADS, os.cpu_count() or MAX_THREADS)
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
        if is_metered:
            self.connection.unsent += host_frame({"is_metered": True})

    @classmethod
    async def start(cls, sandbox: Sandbox, *, is_metered: bool) -> "Process":
        """The caller must `retire` or `reap` it."""
        return cls(sandbox, await sandbox.take(may_be_spare=not is_metered), is_metered=is_metered)

    def greeted(self, frame: Ready) -> None:
        self.is_ready = True
        self._pid, self._cpu_at_start_ns = frame.pid, frame.cpu_ns
        self._sandbox.layers = frame.layers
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
