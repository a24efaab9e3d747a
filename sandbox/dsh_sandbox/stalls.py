"""How the template finds a child whose threads all wait for each other.

The short filter kills a child at its first wait with no timeout. A child that may have threads must be allowed such
waits, so the template looks at it now and then. This is no boundary: the wall clock ends what is missed here.
"""

import os

from .clocks import REAL
from .filter import numbers_on

INTERVAL_SECONDS = 0.5
_LOOKS = 4  # A child is stuck once it has been found idle this many times in a row.
_BUSY_NS = 20_000_000  # Of CPU time between two looks. A thread that waits for Python's lock wakes up, and uses less.
_WAITS = ("futex", "epoll_wait", "epoll_pwait", "restart_syscall")


class Stalls:
    def __init__(self) -> None:
        numbers = numbers_on(os.uname().machine)
        self._futex = str(numbers["futex"])
        self._waits = {str(numbers[name]) for name in _WAITS if name in numbers}
        self._next_look = 0.0
        # For each idle child: what its first thread waits for, its CPU time, and how often it has been seen so.
        self._idle: dict[int, tuple[list[str], int, int]] = {}

    def find(self, pids: list[int]) -> list[int]:
        """Those of the children that are stuck. It may be called at any time, and looks only when that is due."""
        now = REAL["monotonic"]()
        if now < self._next_look:
            return []
        self._next_look = now + INTERVAL_SECONDS
        before, self._idle = self._idle, {}
        for pid in pids:
            try:
                wait = self._endless_wait(pid)
                if wait is not None:
                    cpu_ns = REAL["clock_gettime_ns"]((~pid << 3) | 2)  # The clock that clock_getcpuclockid names.
                    last_wait, last_cpu_ns, looks = before.get(pid, (None, 0, 0))
                    is_same = wait == last_wait and cpu_ns - last_cpu_ns < _BUSY_NS
                    self._idle[pid] = wait, cpu_ns, looks + 1 if is_same else 1
            except OSError:  # It has ended, or this system does not tell.
                continue
        return [pid for pid, (_, _, looks) in self._idle.items() if looks >= _LOOKS]

    def _endless_wait(self, pid: int) -> list[str] | None:
        """The first thread's call, if that is a wait with no timeout, and no thread works, sleeps or asks the host."""
        call = _call_of(pid, pid)
        if call[0] != self._futex or int(call[4], 16):
            return None
        are_waiting = all(_call_of(pid, int(thread))[0] in self._waits for thread in os.listdir(f"/proc/{pid}/task"))
        return call if are_waiting else None


def _call_of(pid: int, thread: int) -> list[str]:
    """The number and arguments of the system call that a thread is blocked in, or ``["running"]``."""
    with open(f"/proc/{pid}/task/{thread}/syscall") as file:
        return file.read().split()
