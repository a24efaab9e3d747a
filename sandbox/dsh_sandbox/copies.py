"""How the template lets a session's process be copied. This is a boundary: the process may be hostile throughout.

1. The host gives the template an *order*, with a socket for the copy, and then tells the original to clone itself.
2. The gate lets one clone through, if the original has a single thread and the flags are exactly `COPY_FLAGS`. They
   share nothing, and make the copy the template's own child. The filter allows no shared memory.
3. The copy *reports*, with the ``prctl`` that makes it die with the template. While the gate holds that call, the
   copy's socket takes the place of the original's. It is killed if it then has any other descriptor that it could share
   with the original, or a second thread, which could still be reading the old socket.

An original whose clone fails reports too, which ends the order. If nobody reports, the host has the original killed.
Whenever an order fails, so are the template's children that no order accounts for, so a copy cannot hide.

The processes that descend from one child of the template share a listener. The host has one order at a time for such a
family, so a stranger that reports on that listener can only be the copy.
"""

import contextlib
import dataclasses
import os
import signal
from collections.abc import Callable

COPY_FLAGS = 0x8000 | signal.SIGCHLD  # CLONE_PARENT, and the signal at its exit.
REPORT = (1, signal.SIGKILL)  # PR_SET_PDEATHSIG


@dataclasses.dataclass
class _Order:
    number: int
    socket: int
    listener: int | None = None  # It is known once the clone has been let through.


class Copies:
    """``children`` has the pid of each of the template's children by its number, and gains the copies.

    ``link`` is the descriptor at which each child has its socket. ``on_done`` is given an order's number, and the
    copy's pid or else 0.
    """

    def __init__(self, children: dict[int, int], link: int, on_done: Callable[[int, int], None]) -> None:
        self._children = children
        self._link = link
        self._on_done = on_done
        self._orders: dict[int, _Order] = {}  # By the pid of the original.

    def order(self, original: int, number: int, socket: int) -> None:
        self._orders[original] = _Order(number, socket)

    def may_clone(self, listener: int, caller: int) -> bool:
        """For a caller that has one thread, and asks with `COPY_FLAGS`."""
        order = self._orders.get(caller)
        if order is None or any(other.listener == listener for other in self._orders.values()):
            return False
        order.listener = listener
        return True

    def take_report(
        self, listener: int, caller: int, give: Callable[[int, int], None], let_through: Callable[[], None]
    ) -> bool:
        """Returns whether the call has been dealt with. ``give`` puts a descriptor in the caller, at a number."""
        if caller in self._orders:
            self.fail(caller)
            return False
        original = next((pid for pid, order in self._orders.items() if order.listener == listener), None)
        if original is None or not self._is_stranger(caller):
            return False
        try:
            is_alone = count_threads(caller) == 1  # First, or a thread could hide a descriptor and then end.
            give(self._orders[original].socket, self._link)
            others = set(os.listdir(f"/proc/{caller}/fd")) - {str(self._link)}
            is_apart = is_alone and all(_is_everyones(caller, name) for name in others)
            if is_apart:
                let_through()
        except OSError:
            is_apart = False
        if is_apart:
            self._children[self._orders[original].number] = caller
            self._finish(original, caller)
        else:
            reap(caller)
            self._finish(original, 0)
        return True

    def fail(self, original: int) -> None:
        """End the order for this process, if it has one. It must be dead, or past its clone."""
        if original in self._orders:
            if self._orders[original].listener is not None:
                # The copy of another order may be on its way to report. It still has the socket of its original.
                others = [pid for pid, order in self._orders.items() if pid != original and order.listener is not None]
                expected = set(map(self._socket_of, others)) - {None}
                for pid in filter(self._is_stranger, [int(name) for name in os.listdir("/proc") if name.isdigit()]):
                    if self._socket_of(pid) not in expected:
                        reap(pid)
            self._finish(original, 0)

    def leave(self) -> None:
        """For a new child of the template, which must not keep the sockets of others."""
        for order in self._orders.values():
            os.close(order.socket)

    def _finish(self, original: int, pid: int) -> None:
        order = self._orders.pop(original)
        os.close(order.socket)
        self._on_done(order.number, pid)

    def _socket_of(self, pid: int) -> str | None:
        """The name of the socket that a process has as its link. No process can get that of another family."""
        with contextlib.suppress(OSError):
            name = os.readlink(f"/proc/{pid}/fd/{self._link}")
            return name if name.startswith("socket:") else None
        return None

    def _is_stranger(self, pid: int) -> bool:
        """Whether it is a child of the template, as no thread is, and has no number."""
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            return pid not in self._children.values()
        return False


def count_threads(pid: int) -> int:
    """The number of threads in the process of this thread, or 0 if that is unknown."""
    try:
        return os.stat(f"/proc/{pid}/task").st_nlink - 2  # A listing could miss threads while others end.
    except OSError:
        return 0


def reap(pid: int) -> int:
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _is_everyones(pid: int, descriptor: str) -> bool:
    """Whether a process has this from the template, as all children do. All eventfds and epolls look alike."""
    theirs, ours = (os.readlink(f"/proc/{owner}/fd/{descriptor}") for owner in (pid, "self"))
    return theirs == ours and not theirs.startswith("anon_inode:")
