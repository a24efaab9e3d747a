"""The gate, by which the template decides on each ``clone`` that a confined child attempts. This is a boundary.

A gated child has a filter that stops ``clone`` in the kernel until the holder of a *listener* answers. Whoever holds
the listener can let anything through, so the child hands it to the template, and closes its own copy, before it is
sent any program. If the listener is ever closed, the call fails.

The gate lets a thread start while its process has fewer than the limit, and a session's process be copied as
`copies` describes. It refuses every other clone. It judges by the call's flags, which are in a register, so the call
that goes on is the one that was judged.
"""

import contextlib
import errno
import fcntl
import os
import select
import socket
import struct
from typing import NamedTuple

from .copies import COPY_FLAGS, REPORT, Copies, count_threads
from .filter import AUDIT_ARCH, numbers_on

# The structs seccomp_notif, seccomp_notif_resp and seccomp_notif_addfd, and their requests, from linux/seccomp.h.
_NOTIFICATION = struct.Struct("=QIIi12x6Q")
_RESPONSE = struct.Struct("=QqiI")
_NEW_DESCRIPTOR = struct.Struct("=QIIII")
_RECEIVE, _SEND, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_CONTINUE = _AT_THAT_NUMBER = 1

# A thread shares its memory, folder, descriptors, signal handlers and process: CLONE_VM, _FS, _FILES, _SIGHAND and
# _THREAD. It may also have CLONE_SYSVSEM, _SETTLS, _PARENT_SETTID, _CHILD_CLEARTID, _DETACHED and _CHILD_SETTID.
_THREAD_FLAGS = 0x100 | 0x200 | 0x400 | 0x800 | 0x10000
_OPTIONAL_THREAD_FLAGS = 0x40000 | 0x80000 | 0x100000 | 0x200000 | 0x400000 | 0x1000000


class Attempt(NamedTuple):
    """A ``clone`` that waits for its verdict. ``thread`` is the id of the thread that called it."""

    id: int
    thread: int
    flags: int


class Gate:
    """The template's side. One serves all of its children, and does its work while the template waits in `wait`."""

    def __init__(self, control: socket.socket, max_threads: int, copies: Copies) -> None:
        machine = os.uname().machine
        self._clone = numbers_on(machine)["clone"] if machine in AUDIT_ARCH else None
        self._copies = copies
        self._control = control.fileno()
        self._max_threads = max_threads
        self._inbox, self._outbox = socket.socketpair(type=socket.SOCK_DGRAM)
        # For each listener, the threads that have been let through. The last clone of each may still be under way.
        self._starters: dict[int, set[int]] = {}
        self._poll = select.poll()
        for descriptor in (self._control, self._inbox.fileno()):
            self._poll.register(descriptor, select.POLLIN)

    def wait(self, seconds: float | None) -> bool:
        """Wait for something to happen, and answer the children. Returns whether the host has sent a request."""
        events = dict(self._poll.poll(None if seconds is None else seconds * 1000))
        for listener in events.keys() & self._starters.keys():
            if events[listener] & select.POLLIN:
                self._answer(listener)
            elif events[listener] & select.POLLHUP:  # Every process that had the filter is gone.
                self._poll.unregister(listener)
                del self._starters[listener]
                os.close(listener)
        if self._inbox.fileno() in events:
            for listener in socket.recv_fds(self._inbox, 1, 1)[1]:
                self._starters[listener] = set()
                self._poll.register(listener, select.POLLIN)
        return self._control in events

    def leave(self) -> socket.socket:
        """For a new child, which must keep nothing of the gate. It gets the socket for `hand_over`, to close."""
        for listener in self._starters:
            os.close(listener)
        self._copies.leave()
        self._inbox.close()
        return self._outbox

    def _answer(self, listener: int) -> None:
        with contextlib.suppress(OSError):  # The caller has died, or a signal has interrupted it and it will try again.
            number, thread, _, call, *arguments = _NOTIFICATION.unpack(
                fcntl.ioctl(listener, _RECEIVE, bytes(_NOTIFICATION.size))
            )

            def respond(error: int = 0) -> None:
                fcntl.ioctl(listener, _SEND, _RESPONSE.pack(number, 0, -error, 0 if error else _CONTINUE))

            def give(descriptor: int, place: int) -> None:
                request = _NEW_DESCRIPTOR.pack(number, _AT_THAT_NUMBER, descriptor, place, 0)
                fcntl.ioctl(listener, _ADD_DESCRIPTOR, request)

            if call == self._clone:
                respond(self._objection(listener, Attempt(number, thread, arguments[0])))
            elif not (tuple(arguments[:2]) == REPORT and self._copies.take_report(listener, thread, give, respond)):
                respond(errno.EPERM)

    def _objection(self, listener: int, attempt: Attempt) -> int:
        """The error with which the clone fails, or 0 if it may go on."""
        if attempt.flags == COPY_FLAGS:  # With one thread, which waits here, no other can be starting.
            is_alone = count_threads(attempt.thread) == 1
            return 0 if is_alone and self._copies.may_clone(listener, attempt.thread) else errno.EPERM
        if attempt.flags & ~_OPTIONAL_THREAD_FLAGS != _THREAD_FLAGS:
            return errno.EPERM
        # The kernel's count lacks the clones that are under way, so each other starter counts for one more. They are
        # looked up first: one that has ended by then has its thread in the count.
        tasks = f"/proc/{attempt.thread}/task"
        starters = self._starters[listener]
        starters -= {thread for thread in starters if not os.path.exists(f"/proc/{thread}")}
        under_way = sum(os.path.exists(f"{tasks}/{thread}") for thread in starters - {attempt.thread})
        threads = count_threads(attempt.thread)
        if threads < 1 or threads + under_way >= self._max_threads:
            return errno.EAGAIN
        starters.add(attempt.thread)
        return 0


def hand_over(listener: int, outbox: socket.socket) -> None:
    """The child's side, before it is confined."""
    try:
        socket.send_fds(outbox, [b"L"], [listener])
    finally:
        os.close(listener)
